"""What torch's training loops do with `loader.sampler`."""

import copy
import gc
import itertools
import pickle
import weakref

import numpy as np
import pytest
import torch
from toys import Counting, ids, run

import datapipe as dp


class Rotating(torch.utils.data.Sampler):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 4

    def __iter__(self):
        return ((index + self.epoch) % 10 for index in range(4))


class Stream(dp.StreamReader):
    def _iter_samples(self):
        return ({"id": np.int64(index)} for index in range(5))


ORDERS = [
    {},
    {"shuffle": True},
    {"shuffle": dp.Weighted(np.ones(10), 7)},
    {"sampler": [3, 1]},
    {"sampler": Rotating()},
    {"sampler": torch.utils.data.RandomSampler(range(10))},
]


@pytest.mark.parametrize("order", ORDERS)
def test_it_has_the_length_and_the_indices_of_the_epoch_on_all_ranks(order):
    whole, part = dp.DataLoader(Counting(), 3, **order), dp.DataLoader(Counting(), rank=1, world_size=2, **order)
    for loader in (whole, part):
        loader.sampler.set_epoch(3)
    assert list(part.sampler) == list(whole.sampler) == (seen := ids(whole))
    assert len(part.sampler) == len(seen)


@pytest.mark.parametrize("order", ORDERS)
def test_its_set_epoch_chooses_the_order_and_the_draws(order):
    told, plain = dp.DataLoader(Counting(), 3, **order), dp.DataLoader(Counting(), 3, **order)
    told.sampler.set_epoch(2)
    assert run(told) == [run(plain) for _ in range(3)][2]


def test_endless_epochs_show_the_pass_that_they_start_in():
    loader = dp.DataLoader(Counting(), 5, shuffle=True, steps_per_epoch=4)
    loader.set_epoch(1)
    assert list(loader.sampler) == ids(loader)[:10]


def test_attributes_are_the_given_samplers_to_read_and_to_set():
    given = torch.utils.data.WeightedRandomSampler([1, 0, 0], 2)
    loader = dp.DataLoader(Counting(3), sampler=given)
    assert (loader.sampler.num_samples, list(loader.sampler)) == (2, [0, 0])
    loader.sampler.weights = torch.tensor([0.0, 0, 1])
    assert (given.weights.tolist(), ids(loader)) == ([0, 0, 1], [2, 2])
    assert not hasattr(loader.sampler, "absent")


def test_with_no_sampler_an_attribute_is_an_error_and_is_never_set_in_vain():
    with pytest.raises(AttributeError, match="given no sampler"):
        dp.DataLoader(Counting()).sampler.weights = [1]


def test_a_stream_takes_epochs_but_has_no_indices():
    loader = dp.DataLoader(Stream())
    loader.sampler.set_epoch(2)
    assert loader.sampler and loader.epoch == 2
    with pytest.raises(TypeError, match="no indices"):
        len(loader.sampler)


def test_it_can_be_copied_and_pickled():
    sampler = dp.DataLoader(Counting(), sampler=[3, 1]).sampler
    assert list(copy.copy(sampler)) == list(pickle.loads(pickle.dumps(sampler))) == [3, 1]


def test_a_dropped_loader_is_freed_without_the_garbage_collector():
    loader = dp.DataLoader(Counting())
    loader.sampler.set_epoch(1)
    alive = weakref.ref(loader)
    gc.disable()
    try:
        del loader
        assert alive() is None
    finally:
        gc.enable()


def resumed_after(steps):
    saver, loader = (dp.DataLoader(Counting(), 2, shuffle=True) for _ in range(2))
    list(itertools.islice(saver, steps))
    loader.load_state_dict(saver.state_dict())
    saver.set_epoch(0)
    return loader, [run(saver) for _ in range(3)]


def test_a_trainer_whose_count_ran_ahead_misses_no_batch():
    loader, epochs = resumed_after(2)
    assert [loader.sampler.set_epoch(count) or run(loader) for count in (1, 2)] == [epochs[0][2:], epochs[1]]


def test_another_state_ends_the_allowance_for_a_trainers_count():
    loader, epochs = resumed_after(2)
    state = loader.state_dict()
    loader.sampler.set_epoch(1)
    loader.load_state_dict(state)
    assert [loader.sampler.set_epoch(count) or run(loader) for count in (0, 1)] == [epochs[0][2:], epochs[1]]


def test_a_look_at_a_batch_after_resuming_at_an_epochs_end_shifts_no_epoch():
    loader, epochs = resumed_after(5)
    loader.sampler.set_epoch(1)
    next(iter(loader))
    assert [loader.sampler.set_epoch(count) or run(loader) for count in (1, 2)] == epochs[1:]
