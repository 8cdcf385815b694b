import itertools

import pytest
import torch
from toys import Jitter, Simulation, frozen, ids, run

import datapipe as dp
from datapipe.testing import check_reader


def make(reader=None, **options):
    reader = reader or Simulation(coordinated_subsampling={"n_points": 3, "target_keys": ["row"]})
    return dp.DataLoader(dp.Dataset(reader, transforms=Jitter()), 2, **{"shuffle": True} | options)


def test_a_stream_iterates_and_passes_the_authors_checks():
    assert [(int(data["id"]), metadata) for data, metadata in Simulation(2)] == [
        (i, {"step": i, "index": i}) for i in (0, 1)
    ]
    check_reader(Simulation())


@pytest.mark.parametrize("workers", [0, 3])
def test_each_epoch_is_a_new_shuffle_of_every_sample_on_any_backend(workers):
    with (
        make(backend="threads", num_workers=workers) as threads,
        make(backend="torch", num_workers=workers) as processes,
    ):
        first, second = list(threads), list(threads)
        assert [run(processes), run(processes)] == [run(first), run(second)]
    assert sorted(ids(first)) == sorted(ids(second)) == list(range(23))
    assert list(range(23)) != ids(first) != ids(second)


@pytest.mark.parametrize("options", [{}, {"steps_per_epoch": 7}])
@pytest.mark.parametrize(("backend", "workers"), [("threads", 0), ("threads", 3), ("torch", 3)])
def test_a_resume_from_any_point_replays_to_the_next_batch(backend, workers, options):
    with (
        make(backend=backend, num_workers=workers, **options) as saver,
        make(backend=backend, num_workers=workers, **options) as other,
    ):
        run(saver)
        saved = [(frozen(batch), saver.state_dict()) for batch in saver]
        following = run(saver)
        for done, (_, state) in enumerate(saved, 1):
            other.load_state_dict(state)
            assert run(other) == ([batch for batch, _ in saved[done:]] or following)


def test_ranks_share_a_stream_and_endless_epochs_reach_its_tail():
    ranks = [make(Simulation(24), rank=rank, world_size=2, steps_per_epoch=2, shuffle=False) for rank in (0, 1)]
    assert sorted(index for loader in ranks for _ in range(3) for index in ids(loader)) == list(range(24))
    assert len(ranks[0]) == 2


def test_a_state_from_another_topology_is_refused():
    with pytest.raises(dp.DataError, match="workers is 1 there and 2 here"):
        make(num_workers=2).load_state_dict(make().state_dict())


def test_a_failing_stream_is_an_error_and_not_a_short_epoch():
    class Broken(Simulation):
        def _iter_samples(self):
            yield from itertools.islice(super()._iter_samples(), 4)
            raise OSError("cut")

    batches = iter(make(Broken(), shuffle=False))
    assert ids(itertools.islice(batches, 2)) == [0, 1, 2, 3]
    with pytest.raises(dp.SampleError, match=r"sample 4 from Broken.*cut"):
        next(batches)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 0, "world_size": 2}, "steps_per_epoch"),
        ({"shuffle": dp.Shuffle()}, "no indices"),
        ({"reader": Simulation(0)}, "no samples"),
        ({"reader": Simulation(1), "rank": 1, "world_size": 2, "steps_per_epoch": 1}, "fewer ranks"),
    ],
)
def test_what_a_stream_cannot_do_is_refused(options, message):
    with pytest.raises(dp.DataError, match=message):
        list(make(**options))


@pytest.mark.parametrize("shards_itself", [False, True])
def test_an_iterable_torch_dataset_gives_each_item_once_on_workers(shards_itself):
    class Pairs(torch.utils.data.IterableDataset):
        def __iter__(self):
            info = torch.utils.data.get_worker_info() if shards_itself else None
            return ((index, -index) for index in range(info.id if info else 0, 9, info.num_workers if info else 1))

    with dp.DataLoader(Pairs(), 2, num_workers=2) as loader:
        assert sorted(index for x, y in loader for index in x.tolist()) == list(range(9))


def test_a_stream_that_shuffles_itself_still_gives_each_sample_once():
    class Keyed(dp.StreamReader):
        def _iter_samples(self):
            return ({"id": index} for index in self.rng.permutation(20))

    class Global(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ({"id": index} for index in torch.randperm(20))

    for source in (Keyed(), Global()):
        with dp.DataLoader(source, 3, num_workers=2) as loader:
            assert sorted(ids(loader)) == list(range(20))


def test_check_reader_finds_parts_that_overlap():
    class Overlapping(Simulation):
        def _iter_part(self, part, parts, order):
            return itertools.islice(self._iter_samples(), 0, None, parts)

    with pytest.raises(AssertionError, match="parts repeat or miss"):
        check_reader(Overlapping(6))


@pytest.mark.parametrize(
    ("size", "options", "message"),
    [
        (4, {"drop_last": True, "num_workers": 4}, "each of the 4 workers .* fewer than 2 samples.*num_workers"),
        (1, {"drop_last": True}, "the stream has fewer than 2 samples"),
        (0, {"num_workers": 2}, "no samples in epoch 0"),
    ],
)
def test_an_epoch_with_no_batch_is_an_error(size, options, message):
    with make(Simulation(size), backend="threads", **options) as loader, pytest.raises(dp.DataError, match=message):
        list(loader)


@pytest.mark.parametrize("workers", [0, 2])
def test_consecutive_endless_epochs_do_not_read_earlier_passes_again(workers):
    passes = []

    class Watched(Simulation):
        def _iter_samples(self):
            passes.append(None)
            return super()._iter_samples()

    with make(Watched(8), steps_per_epoch=4, backend="threads", num_workers=workers) as loader:
        passes.clear()
        for epoch in range(20):
            loader.set_epoch(epoch)
            assert sorted(ids(loader)) == list(range(8))
    assert len(passes) == 20 * max(1, workers)
