import itertools
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from toys import BACKENDS, Counting, frozen, ids, run, write_hdf5

import datapipe as dp
from datapipe.readers import HDF5Reader


def make(size=20, batch_size=2, **options):
    return dp.DataLoader(Counting(size), batch_size, **{"shuffle": True} | options)


def after(loader, steps):
    list(itertools.islice(loader, steps))
    return json.loads(json.dumps(loader.state_dict()))


@pytest.mark.parametrize(("backend", "workers"), BACKENDS)
@pytest.mark.parametrize("epoch", [0, 2])
def test_five_batches_with_prefetch_resume_at_the_sixth(backend, workers, epoch):
    unbroken = make()
    wanted = [run(unbroken) for _ in range(epoch + 2)]
    with make(backend=backend, num_workers=workers) as first, make(backend=backend, num_workers=workers) as second:
        first.set_epoch(epoch)
        second.load_state_dict(after(first, 5))
        assert second.epoch == epoch
        second.set_epoch(epoch)
        assert [run(second), run(second)] == [wanted[epoch][5:], wanted[epoch + 1]]


def test_a_new_loader_at_epoch_five_matches_an_unbroken_run():
    unbroken, fresh = make(), make()
    fresh.set_epoch(5)
    assert run(fresh) == [run(unbroken) for _ in range(6)][5]


@pytest.mark.parametrize("options", [{}, {"drop_last": True, "batch_size": 3}, {"steps_per_epoch": 3}])
@pytest.mark.parametrize("inside_the_loop", [True, False])
def test_a_state_from_an_epochs_end_loses_and_repeats_nothing(options, inside_the_loop):
    unbroken, saver = make(**options), make(**options)
    wanted = [run(unbroken) for _ in range(3)]
    state = after(saver, len(saver) if inside_the_loop else None)

    def resumed():
        loader = make(**options)
        loader.load_state_dict(state)
        assert loader.epoch == 1
        assert loader.state_dict() == state
        return loader

    loader = resumed()
    assert [run(loader), run(loader)] == wanted[1:]
    for first, expected in [(1, wanted[1:]), (0, [[], *wanted[1:]])]:
        loader = resumed()
        assert [loader.set_epoch(epoch) or run(loader) for epoch in range(first, 3)] == expected


def test_set_epoch_warns_when_it_discards_a_restored_position():
    loader = make()
    loader.load_state_dict(after(make(), 3))
    with pytest.warns(UserWarning, match="discards the restored position in epoch 0"):
        loader.set_epoch(4)
    assert len(run(loader)) == 10


def test_looking_at_a_batch_after_a_restore_keeps_the_position_and_the_loader_still_pickles():
    loader = make()
    loader.load_state_dict(after(make(), 3))
    next(iter(loader))
    loader = pickle.loads(pickle.dumps(loader))
    loader.set_epoch(loader.epoch)
    assert run(loader) == run(make())[3:]
    loader.set_epoch(0)
    assert run(loader) == run(make())


def test_iterating_again_after_a_break_starts_the_next_epoch():
    unbroken, loader = make(), make()
    run(unbroken)
    after(loader, 2)
    assert run(loader) == run(unbroken)


def test_loading_a_state_reads_nothing():
    class Unreadable(Counting):
        def _load_sample(self, index):
            pytest.fail("read")

    loader = dp.DataLoader(Unreadable(20), 2, shuffle=True)
    loader.load_state_dict(after(make(), 7))
    assert loader.state_dict()["position"] == 14


@given(
    st.integers(1, 30),
    st.lists(st.tuples(st.integers(1, 4), st.integers(1, 3), st.integers(1, 3)), min_size=2, max_size=4),
)
def test_restarts_on_any_ranks_and_batch_sizes_yield_each_sample_once(size, restarts):
    state, seen = None, []
    for number, (batch_size, world_size, steps) in enumerate(restarts):
        ranks = [make(size, batch_size, rank=r, world_size=world_size, mask_key="real") for r in range(world_size)]
        for loader in ranks if state else ():
            loader.load_state_dict(state)
        if ranks[0].epoch:
            break
        taken = [list(itertools.islice(loader, steps if number < len(restarts) - 1 else None)) for loader in ranks]
        assert len({tuple(len(batch) for batch in batches) for batches in taken}) == 1
        seen += ids(batch[batch["real"]] for batches in taken for batch in batches)
        state = ranks[0].state_dict()
        assert all(loader.state_dict() == state for loader in ranks)
    assert sorted(seen) == list(range(size))


def test_endless_epochs_resume_with_another_batch_size_without_a_gap():
    saver = make(batch_size=2, steps_per_epoch=4, shuffle=False)
    saver.set_epoch(1)
    resumed = make(batch_size=5, steps_per_epoch=4, shuffle=False)
    resumed.load_state_dict(after(saver, 1))
    seen = [index for epoch in (1, 2) for index in resumed.set_epoch(epoch) or ids(resumed)]
    assert seen == [position % 20 for position in range(10, 40)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 21}, "size is 20 there and 21 here"),
        ({"seed": 1}, "seed is 0 there and 1 here"),
        ({"shuffle": False}, "'shuffle'} there and {'kind': 'sequential'} here"),
        ({"steps_per_epoch": 3}, "endless is False there and True here"),
    ],
)
def test_a_state_from_another_dataset_or_order_is_refused_with_both_values(options, message):
    with pytest.raises(dp.DataError, match=message):
        make(**options).load_state_dict(after(make(), 1))


@pytest.mark.parametrize("backend", ["auto", "threads", dp.TensorShardsLoader(2)])
def test_a_full_shuffle_carries_on_where_shuffle_true_means_windows(tmp_path, backend):
    dp.write_shards(Counting(20), tmp_path, samples_per_shard=2)
    unbroken, saver = (dp.DataLoader(tmp_path, 2, shuffle=dp.Shuffle()) for _ in range(2))
    with unbroken, saver, dp.DataLoader(tmp_path, 2, shuffle=True, backend=backend) as resumed:
        assert resumed.state_dict()["order"]["kind"] == "window"
        resumed.load_state_dict(state := after(saver, 3))
        assert resumed.state_dict() == state
        assert [run(resumed), run(resumed)] == [run(unbroken)[3:], run(unbroken)]


def test_a_refused_state_or_a_named_order_keeps_the_windows(tmp_path):
    dp.write_shards(Counting(20), tmp_path, samples_per_shard=2)
    for shuffle, saver in [(dp.WindowShuffle(), make()), (True, make(seed=1))]:
        loader = dp.DataLoader(tmp_path, 2, shuffle=shuffle)
        with pytest.raises(dp.DataError, match="another dataset or order"):
            loader.load_state_dict(saver.state_dict())
        assert loader.state_dict()["order"]["kind"] == "window"


def test_a_sampler_that_changed_is_refused():
    state = after(make(shuffle=False, sampler=[1, 2, 3, 4]), 1)
    with pytest.raises(dp.DataError, match="sampler gives other indices"):
        make(shuffle=False, sampler=[4, 3, 2, 1]).load_state_dict(state)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3), st.lists, max_leaves=3
)


@given(st.sampled_from(["version", "epoch", "position", "stop", "seed", "size", "order", "endless"]), JSON)
def test_a_damaged_state_is_refused_or_is_a_sound_one(key, value):
    loader = make()
    state = after(make(), 3) | {key: value}
    try:
        loader.load_state_dict(state)
    except dp.DataError:
        assert len(ids(loader)) == 20
    else:
        assert loader.state_dict() == state


def test_something_else_is_not_taken_for_a_state():
    with pytest.raises(dp.DataError, match="not a datapipe loader state"):
        make().load_state_dict({"model": 1})


def test_the_frozen_state_of_version_1_resumes():
    loader = make(size=10, batch_size=4, seed=7)
    loader.load_state_dict(json.loads((Path(__file__).parents[1] / "fixtures/loader-state-v1.json").read_text()))
    assert ids(loader) == [6, 9, 1, 5, 3, 2]


def by_source(batch_size, **options):
    mixed = dp.MultiDataset(Counting(7), Counting(4))
    return dp.DataLoader(mixed, batch_size, shuffle=dp.BySource([1, 2]), seed=7, steps_per_epoch=4, **options)


def by_chunk(folder, batch_size, **options):
    path = write_hdf5(folder / "steps.h5", {"id": np.arange(14)}, chunks=(3,))
    reader = HDF5Reader(path, time_window=dp.TimeWindow(1, 1, axis=0))
    return dp.DataLoader(reader, batch_size, shuffle=dp.WindowShuffle(2, by="chunk"), seed=7, **options)


def frozen_state(name):
    return json.loads((Path(__file__).parents[1] / "fixtures/loader-state-v1-orders.json").read_text())[name]


def test_the_frozen_state_of_one_source_a_step_resumes_on_one_rank():
    loader = by_source(4)
    loader.load_state_dict(frozen_state("by source"))
    assert [(int(batch["dataset_index"][0]), ids([batch])) for batch in loader] == [
        (1, [1, 3, 2, 0]),
        (1, [2, 0, 3, 1]),
        (0, [3, 1, 0, 6]),
    ]


def test_the_frozen_state_of_a_shuffle_by_chunk_resumes_on_one_rank_with_another_batch_size(tmp_path):
    with by_chunk(tmp_path, 5) as loader:
        loader.load_state_dict(frozen_state("by chunk"))
        assert ids(batch["input"] for batch in loader) == [9, 7, 11, 0, 3, 1, 4, 8, 5]


def test_a_newer_iteration_ends_the_older_with_an_error():
    loader = make()
    older = iter(loader)
    first = frozen(next(older))
    assert run(loader)[0] != first
    with pytest.raises(RuntimeError, match="ended by a newer one"):
        next(older)
