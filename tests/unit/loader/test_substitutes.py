"""What takes an unreadable sample's place: never one that is held out, nor one of another member of a mix."""

import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, RandomSampler, Subset, SubsetRandomSampler, WeightedRandomSampler
from toys import BACKENDS, ids

import datapipe as dp
from datapipe.plan.substitutes import UsedSamples


class Holed(dp.Reader):
    """Sample i has the id `start + i`, unless it is bad."""

    def __init__(self, size, bad=(), start=0):
        super().__init__()
        self.size, self.bad, self.start = size, bad, start

    def __len__(self):
        return self.size

    def _load_sample(self, index):
        if index in self.bad:
            raise OSError("cut")
        return {"id": np.int64(self.start + index), "draw": self.rng.random()}


class Moving:
    """Pass n uses the samples 10 n to 10 n + 9."""

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 10

    def __iter__(self):
        return iter(range(10 * self.epoch, 10 * self.epoch + 10))


def replacing(source, batch_size=4, **options):
    return dp.DataLoader(source, batch_size, on_error="replace", **options)


def first_ten(size):
    return [1.0] * 10 + [0.0] * (size - 10)


ORDERS = {
    "list": lambda size: {"sampler": list(range(10))},
    "subset": lambda size: {"sampler": SubsetRandomSampler(range(10))},
    "random": lambda size: {"sampler": RandomSampler(range(10), replacement=True)},
    "torch's weights": lambda size: {"sampler": WeightedRandomSampler(first_ten(size), 10)},
    "weights": lambda size: {"shuffle": dp.Weighted(first_ten(size), 10)},
    "endless weights": lambda size: {"shuffle": dp.Weighted(first_ten(size), 10), "steps_per_epoch": 3},
}


@pytest.mark.parametrize("size", [20, 100_000])
@pytest.mark.parametrize("order", ORDERS)
def test_a_substitute_is_a_sample_that_the_order_uses(order, size):
    loader = replacing(Holed(size, {3, 5, 7}), **ORDERS[order](size))
    assert {index for _ in range(5) for index in ids(loader)} == {0, 1, 2, 4, 6, 8, 9}
    assert loader.stats.replaced > 5


@pytest.mark.parametrize("sampler", [RandomSampler(range(4), True, 1), WeightedRandomSampler([1, 1, 1, 1], 1)])
def test_a_sample_that_torchs_sampler_missed_by_chance_may_stand_in(sampler):
    loader = replacing(Holed(4, {0, 1, 2}), sampler=sampler)
    assert [ids(loader) for _ in range(4)] == [[3]] * 4


@pytest.mark.parametrize(("backend", "workers"), BACKENDS)
def test_substitutes_follow_a_sampler_from_pass_to_pass_on_any_backend_and_ranks(backend, workers):
    def rows(batch_size, **options):
        reader = Holed(1000, range(0, 1000, 3))
        with replacing(reader, batch_size, sampler=Moving(), steps_per_epoch=4, **options) as loader:
            batches = [batch for _ in range(2) for batch in loader]
        return list(zip(ids(batches), torch.cat([batch["draw"] for batch in batches]).tolist(), strict=True))

    wanted = rows(4)
    assert [index // 10 for index, _ in wanted] == [position // 10 for position in range(32)]
    assert rows(2, rank=1, world_size=2, backend=backend, num_workers=workers) == wanted[1::2]


def test_a_substitute_that_the_order_uses_is_the_one_chosen_without_a_sampler():
    free, limited = (ids(replacing(Holed(60, range(20)), sampler=range(count)))[:20] for count in (60, 40))
    kept = [(before, after) for before, after in zip(free, limited, strict=True) if before < 40]
    assert 5 < len(kept) < 20
    assert all(before == after for before, after in kept)


def members():
    return Holed(3, {1}, 100), Holed(200, {5, 150}, 1000), Holed(4, {0, 1, 2}, 10_000)


def nested():
    small, large, last = members()
    return dp.MultiDataset(large, dp.MultiDataset(small, last))


MIXES = {
    "flat": lambda: dp.MultiDataset(*members()),
    "nested": nested,
    "of splits": lambda: dp.MultiDataset(*(dp.split(one, {"a": [0, 160]}, by="time")["a"] for one in members())),
    "split": lambda: dp.split(nested().reader, {"a": [100, None]}, by="time")["a"],
    "torch's mix": lambda: ConcatDataset(members()),
    "torch's split": lambda: Subset(nested(), [-1, 5, 201, 203, 202, 7, 204, 150, 200, 205]),
}


@pytest.mark.parametrize("mix", MIXES)
def test_a_substitute_comes_from_the_same_member_of_a_mix(mix):
    source = MIXES[mix]()
    loader = replacing(source, 300)
    found = [[len(str(index)) for index in ids(loader)] for _ in range(4)]
    assert loader.stats.replaced >= 4 * 5
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Holed, "_load_sample", lambda self, index: {"id": np.int64(self.start)})
        assert found == [[len(str(index)) for index in ids(dp.DataLoader(source, 300))]] * 4


def test_a_substitute_in_a_mix_is_also_one_that_the_order_uses():
    assert ids(replacing(dp.MultiDataset(*members()), sampler=[1, 2, 8, 9])) == [102, 102, 1006, 1006]


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (dp.MultiDataset(Holed(5), Holed(2, {0, 1})), {}, "sample 0 of dataset 1 .* place in its member of the mix"),
        (Holed(9, {1, 2}), {"sampler": [1, 2]}, "sample 1 from .* place among those that the order uses"),
    ],
)
def test_with_no_sound_substitute_the_error_says_where_none_was_found(source, options, message):
    with pytest.raises(dp.SampleError, match=message):
        list(replacing(source, **options))


def late(reader):
    return dp.split(reader, {"late": [6, 8]}, by="time")["late"]


@pytest.mark.parametrize(
    ("wrap", "where"), [(late, ""), (lambda reader: dp.MultiDataset(Holed(3), late(reader)), " of dataset 1")]
)
def test_a_bad_sample_is_numbered_as_its_metadata_would_number_it(wrap, where, caplog):
    ((_, metadata),) = replacing(wrap(Holed(10, {7})), 9, collate_metadata=True)
    assert (metadata[-1]["replaced_index"], metadata[-1]["index"]) == (7, 6)
    assert f"load sample 7{where} from Holed: OSError: cut Sample 6{where} takes" in caplog.text
    with pytest.raises(dp.SampleError, match=f"load sample 7{where} from"):
        list(dp.DataLoader(wrap(Holed(10, {7}))))


def test_a_members_failing_transform_is_an_error_that_numbers_the_sample_alike():
    with pytest.raises(dp.SampleError, match="transform sample 6 of dataset 1 from"):
        list(replacing(dp.MultiDataset(Holed(3), dp.Dataset(late(Holed(10)), transforms=lambda _: 1 / 0))))


def test_the_used_samples_travel_to_a_worker_in_few_bytes():
    indices = np.arange(300, 1_000_000)
    assert len(sent := pickle.dumps(UsedSamples(indices))) < 20_000
    assert np.array_equal(pickle.loads(sent).indices, indices)
