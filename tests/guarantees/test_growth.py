"""Costs grow with the job and no faster. They are counted in calls, reads and bytes, and never timed."""

import os
import shutil
import sys
import tracemalloc

import h5py
import numpy as np
import pytest
import torch
import zarr
from hypothesis import given
from hypothesis import strategies as st
from toys import ON_LINUX, write_hdf5

import datapipe as dp
from datapipe.base.rng import hashed
from datapipe.plan import permutation
from datapipe.readers import HDF5Reader, NumpyReader, ZarrReader
from datapipe.readers.zarr.reader import ZarrFormat


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def calls(work):
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += event in ("call", "c_call")

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.skipif(not ON_LINUX, reason="counts descriptors")
@pytest.mark.parametrize(
    ("options", "room"),
    [({"shuffle": dp.WindowShuffle(lanes=16)}, 128), ({"shuffle": True, "batch_size": 128, "num_workers": 4}, 48)],
)
def test_many_shards_stay_within_the_descriptor_limit(options, room):
    import resource

    np.save("a.npy", np.arange(600.0))
    dp.write_shards("a.npy", "shards", samples_per_shard=2, num_workers=0)
    limits, used = resource.getrlimit(resource.RLIMIT_NOFILE), len(os.listdir("/dev/fd"))
    resource.setrlimit(resource.RLIMIT_NOFILE, (2 * used + room, limits[1]))
    try:
        with dp.DataLoader("shards", **{"batch_size": 16} | options) as loader:
            assert sorted(torch.cat([batch["data"] for batch in loader]).tolist()) == list(range(600))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert loader.stats.unbatched == 0


@pytest.mark.parametrize("stored", ["chunks", "lzf", "time last", "files"])
def test_a_long_window_is_read_as_a_run(tmp_path, stored):
    series = np.arange(40_000, dtype=np.float32)[:, None] * np.ones(4, np.float32)
    write_hdf5(tmp_path / "chunks.h5", {"u": series}, chunks=(4096, 4))
    write_hdf5(tmp_path / "lzf.h5", {"u": series}, chunks=(4096, 4), compression="lzf")
    write_hdf5(tmp_path / "time last.h5", {"u": series.T})
    for number, part in enumerate(np.split(series, 16)):
        write_hdf5(tmp_path / "files.h5" / f"{number}.h5", {"u": part})

    def cost(steps):
        window = {"inputs": steps, "axis": int(stored == "time last"), "across_files": stored == "files"}
        reader = HDF5Reader(f"{stored}.h5", sample_axis=None, time_window=window)
        loader = dp.DataLoader(reader, 32, shuffle=True, num_workers=0, steps_per_epoch=1, collate_metadata=True)
        ((batch, metadata),) = loader
        starts = np.array([item["index"] for item in metadata])
        assert np.array_equal(batch["input", "u"], series[starts[:, None] + np.arange(steps)])
        assert np.array_equal(batch["target", "u"][:, 0], series[starts + steps])
        return calls(lambda: list(loader))

    assert cost(1000) < 2 * cost(20)


def test_a_new_file_in_a_store_of_groups_costs_one_walk_and_a_rewritten_array_is_seen(monkeypatch):
    zarr.open_group("cases.zarr", mode="w").create_array("case_0/u", data=np.ones(4))
    for case in range(1, 20):
        shutil.copytree("cases.zarr/case_0", f"cases.zarr/case_{case}")
    loader, walks, walk = dp.DataLoader(ZarrReader("cases.zarr", sample_groups="case_*"), 4), [], ZarrFormat.open
    zarr.create_array("cases.zarr/case_7/u", data=np.full(4, 7.0), chunks=(2,), overwrite=True)
    assert torch.cat([batch["u"] for batch in loader])[7].tolist() == [7] * 4
    monkeypatch.setattr(ZarrFormat, "open", lambda *given: walks.append(1) or walk(*given))
    os.utime("cases.zarr", (1, 1))
    assert len(list(loader)) == 5 and len(walks) == 1


def test_groups_that_are_not_chosen_cost_nothing_for_each_sample():
    def cost(count):
        with h5py.File(f"{count}.h5", "w") as file:
            file["shared/mesh/x"], file["shared"].attrs["nu"] = np.ones(2), 0.5
            for case in range(count):
                file[f"train/{case}/u"] = file[f"test/{case}/u"] = np.zeros(2)
        reader = HDF5Reader(f"{count}.h5", sample_groups="train/*", fields=["u", "shared/mesh", "shared/nu"])
        assert reader.field_names == ["u", "shared/mesh/x", "shared/nu"]
        return calls(lambda: list(reader))

    assert cost(280) < 5 * cost(70)


@pytest.mark.parametrize("work", ["normalize", "windows", "statistics"])
def test_many_listed_fields_cost_in_proportion(work):
    def cost(count):
        names = [f"f{number}" for number in range(count)]
        np.savez(f"{count}.npz", **dict.fromkeys(names, np.ones((2, 3))))

        def job():
            window = {"inputs": 1, "axis": 1} if work == "windows" else None
            reader = NumpyReader(f"{count}.npz", fields=names, time_window=window)
            if work == "statistics":
                return dp.compute_stats(reader, names, num_workers=0)
            return list(dp.DataLoader(dp.Dataset(reader, transforms=dp.Normalize(names, 0, 1)), 2, num_workers=0))

        return calls(job)

    cost(1)
    assert cost(400) < 11 * cost(40)


@pytest.mark.parametrize("window", [None, {"inputs": 8, "axis": 0}])
def test_a_long_series_needs_no_table_and_a_split_only_its_indices(window):
    zarr.create_array("series.zarr", shape=(2_000_000, 4), dtype="f4", chunks=(4096, 4))
    reader = ZarrReader("series.zarr", time_window=window)
    assert peak_bytes(lambda: ZarrReader("series.zarr", time_window=window)) < 1e6
    assert peak_bytes(lambda: dp.split(reader, {"train": 0.8, "val": 0.2})) < 14 * len(reader)


@given(size=st.integers(65_537, 10**8), bits=st.integers(0, 2**64 - 1))
def test_a_permutation_by_tables_is_the_one_by_hashing(size, bits):
    positions = (hashed(bits, np.arange(50)) % np.uint64(size)).astype(np.int64)
    tabulated = permutation.permute(positions, size, bits)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(permutation, "_TABULATED_UP_TO", 0)
        assert np.array_equal(permutation.permute(positions, size, bits), tabulated)
