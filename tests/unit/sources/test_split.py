import numpy as np
import pytest
import torch
from toys import Counting, Jitter, frozen, ids, run, write_hdf5

import datapipe as dp
from datapipe.readers import HDF5Reader

SHARES = {"train": 0.6, "val": 0.2, "test": 0.2}


def steps_of(reader):
    (batch,) = dp.DataLoader(reader, len(reader))
    return set(torch.cat([batch["input", "u"], batch["target", "u"]], 1).flatten().tolist())


@pytest.fixture
def trajectories(tmp_path):
    """Five files of two trajectories. Step t of trajectory n has the value 100 n + t."""
    for file in range(5):
        write_hdf5(tmp_path / f"{file}.h5", {"u": 100 * np.arange(2 * file, 2 * file + 2)[:, None] + np.arange(20)})
    return HDF5Reader(tmp_path, sample_axis=0, time_window={"inputs": 2, "axis": 1})


def test_samples_are_dealt_out_once_by_seed_and_draw_as_in_the_whole():
    whole = Counting(11)
    splits = dp.split(whole, SHARES)
    assert [len(part) for part in splits.values()] == [7, 2, 2]
    assert sorted(index for part in splits.values() for index in ids(dp.DataLoader(part))) == list(range(11))
    assert {name: part.indices.tolist() for name, part in splits.items()} == {
        "train": [2, 3, 4, 5, 6, 7, 8],
        "val": [1, 9],
        "test": [0, 10],
    }
    assert dp.split(whole, SHARES, seed=1)["train"].indices.tolist() != splits["train"].indices.tolist()
    data, metadata = splits["val"][1]
    assert frozen(data) == frozen(whole[metadata["index"]][0])


@pytest.mark.parametrize(("by", "unit", "counts"), [("auto", 100, [6, 2, 2]), ("file", 200, [3, 1, 1])])
def test_no_trajectory_or_file_is_in_two_splits(trajectories, by, unit, counts):
    owned = [{step // unit for step in steps_of(part)} for part in dp.split(trajectories, SHARES, by=by).values()]
    assert [len(units) for units in owned] == counts
    assert len(set.union(*owned)) == sum(counts)


def test_time_ranges_are_consecutive_and_share_no_step(trajectories):
    def times(fractions):
        return [
            sorted({step % 100 for step in steps_of(part)})
            for part in dp.split(trajectories, fractions, by="time").values()
        ]

    assert times(SHARES) == [list(range(12)), list(range(12, 16)), list(range(16, 20))]
    assert times({"late": [15, None], "early": [2, 6]}) == [list(range(15, 20)), [2, 3, 4, 5]]


def test_one_lone_trajectory_is_split_in_time_and_a_split_can_be_split_again(tmp_path):
    reader = HDF5Reader(write_hdf5(tmp_path / "a.h5", {"u": np.arange(40)}), time_window={"inputs": 1, "axis": 0})
    late = dp.split(reader, {"early": 0.5, "late": 0.5})["late"]
    assert steps_of(dp.split(late, {"val": 0.5, "test": 0.5})["test"]) == set(range(30, 40))


def test_a_split_of_files_can_be_window_shuffled(trajectories):
    train = dp.split(trajectories, SHARES)["train"]
    loader = dp.DataLoader(train, 7, shuffle=dp.WindowShuffle(1), collate_metadata=True)
    assert sorted(item["index"] for _, metadata in loader for item in metadata) == train.indices.tolist()


@pytest.mark.parametrize(
    ("fractions", "by", "message"),
    [
        ({"train": 0.99, "val": 0.01}, "auto", "'val' .* selects no samples"),
        ({"train": 0.9, "val": 0.1}, "time", "'val' .* selects no samples.*window must fit"),
        ({"train": 0.8, "val": 0.1}, "auto", "add up to 1"),
        ({"train": [0, 10], "val": [9, 20]}, "time", "overlap"),
        ({"train": ["1979", "2015"]}, "time", "have no dates"),
        ([0.5, 0.5], "auto", "must be a dict"),
    ],
)
def test_a_split_that_cannot_work_is_an_error(trajectories, fractions, by, message):
    with pytest.raises(dp.DataError, match=message):
        dp.split(trajectories, fractions, by=by)


def test_a_multi_dataset_runs_each_members_transforms_then_its_own():
    negated = dp.Dataset(Counting(2), transforms=lambda data: data.set("id", -1 - data["id"]))
    both = dp.MultiDataset(Counting(3), negated, transforms=Jitter())
    batch, metadata = next(iter(dp.DataLoader(both, 5, collate_metadata=True)))
    assert batch["id"].tolist() == [0, 1, 2, -1, -2]
    assert [(item["dataset_index"], item["index"]) for item in metadata] == [(0, 0), (0, 1), (0, 2), (1, 0), (1, 1)]
    assert len(batch["draw"].unique()) == len(batch["jitter"].unique()) == 5
    assert frozen(both[-1][0]) == frozen(batch[4])
    with dp.DataLoader(both, 2, shuffle=True, num_workers=2) as workers:
        assert run(workers) == run(dp.DataLoader(both, 2, shuffle=True))


def test_weights_give_each_dataset_its_share():
    both = dp.MultiDataset(Counting(90), Counting(10))
    _, metadata = next(
        iter(dp.DataLoader(both, 2000, shuffle=dp.Weighted(both.weights([1, 3]), 2000), collate_metadata=True))
    )
    assert np.mean([item["dataset_index"] for item in metadata]) == pytest.approx(0.75, abs=0.03)


def test_a_members_batch_transforms_are_not_silently_dropped():
    with pytest.raises(dp.DataError, match="Dataset 1 has batch_transforms"):
        dp.DataLoader(dp.MultiDataset(Counting(), dp.Dataset(Counting(), batch_transforms=Jitter())))


@pytest.mark.parametrize("by", ["trajectory", "file"])
def test_a_window_too_long_for_some_trajectories_does_not_change_the_deal(tmp_path, by):
    for file in range(10):
        write_hdf5(tmp_path / f"{file}.h5", {"u": 100 * file + np.arange(3 if file < 2 else 9)})
    short, long = (
        dp.split(HDF5Reader(tmp_path, time_window={"inputs": 1, "targets": n, "axis": 0}), {"a": 0.5, "b": 0.5}, by=by)
        for n in (1, 5)
    )
    assert all(steps_of(long[name]) <= steps_of(short[name]) for name in "ab")


@pytest.mark.parametrize("by", ["auto", "time"])
def test_the_reader_of_a_multi_dataset_is_split_without_leaks(tmp_path, by):
    files = [write_hdf5(tmp_path / f"{n}.h5", {"u": 100 * n + np.arange(20)}) for n in range(2)]
    both = dp.MultiDataset(*(HDF5Reader(file, time_window={"inputs": 2, "axis": 0}) for file in files))
    first, second = map(steps_of, dp.split(both.reader, {"a": 0.5, "b": 0.5}, by=by).values())
    assert len(first) == len(second) == 20 and not first & second


def test_a_range_beyond_the_data_is_refused_with_the_range_that_exists(trajectories):
    for reader, steps in [(trajectories, 20), (Counting(366), 366)]:
        with pytest.raises(dp.DataError, match=rf"'val' \(\[400, 700\]\) .* time steps \[0, {steps}\]"):
            dp.split(reader, {"train": [0, 300], "val": [400, 700]}, by="time")


def test_a_seed_warns_where_a_split_draws_nothing(trajectories, tmp_path, recwarn):
    dp.split(trajectories, SHARES, by="time")
    dp.split(trajectories, SHARES, seed=3)
    assert not recwarn
    lone = HDF5Reader(write_hdf5(tmp_path / "lone.h5", {"u": np.arange(20)}), time_window={"inputs": 2, "axis": 0})
    for reader, by in [(trajectories, "time"), (lone, "auto")]:
        with pytest.warns(UserWarning, match="seed=3 has no effect"):
            dp.split(reader, SHARES, by=by, seed=3)


def test_a_mix_takes_a_list_of_datasets_as_torchs_does_and_a_list_of_paths_as_one(tmp_path):
    np.savez(path := tmp_path / "a.npz", id=np.arange(3))
    for given in (
        [dp.Dataset(path), dp.Dataset(path)],
        (path, HDF5Reader(write_hdf5(tmp_path / "b.h5", {"id": np.arange(3)}))),
    ):
        mix = dp.MultiDataset(given)
        assert (len(mix.datasets), ids(dp.DataLoader(mix, 4))) == (2, [0, 1, 2] * 2)
    assert len(dp.MultiDataset([torch.utils.data.TensorDataset(torch.arange(3))] * 2)) == 6
    assert len(dp.MultiDataset([path]).datasets) == 1
