"""HDF5's variable-length datasets."""

import h5py
import netCDF4
import numpy as np
import pytest
from format_checks import arrays, as_url, same

import datapipe as dp
from datapipe.cli.inspection import describe_reader
from datapipe.readers import open_reader

LENGTHS = [2, 0, 5]


def write_rows(path, dtype="f4", **others):
    with h5py.File(path, "w") as file:
        rows = file.create_dataset("p", (3,), h5py.vlen_dtype(np.dtype(dtype)))
        for number in (0, 2):
            rows[number] = np.arange(LENGTHS[number], dtype=dtype) + 10 * number
        file.update(others)
    return path


@pytest.mark.parametrize("dtype", ["<f4", ">f4", ">i2", "u1"])
def test_each_sample_has_its_own_row(tmp_path, dtype):
    for path in (write_rows(tmp_path / "a.h5", dtype), as_url(tmp_path / "a.h5")):
        reader = open_reader(path)
        for number, length in enumerate(LENGTHS):
            same(arrays(reader, number)["p"], np.arange(length, dtype=dtype.strip("<>")) + 10 * number)
        assert reader.schema["p"].shape == (None,)
        assert describe_reader(reader, 2)["fields"]["p"]["shape"] == [5]


@pytest.mark.parametrize(("backend", "workers"), [("threads", 2), ("torch", 1)])
def test_rows_are_batched_beside_plain_and_static_fields(tmp_path, backend, workers):
    path = write_rows(tmp_path / "a.h5", id=[[7], [8], [9]], grid=[1, 2])
    reader = open_reader([path, path], fields=["p", "id", "grid"], static_fields=["grid"], sample_axis=0)
    with dp.DataLoader(reader, 4, collate_fn=dp.ConcatCollator(["p"]), backend=backend, num_workers=workers) as loader:
        batch = next(iter(loader))
    assert batch["p"].tolist() == [0, 1, 20, 21, 22, 23, 24, 0, 1]
    assert (batch["id"].tolist(), batch["grid"].tolist()) == ([[7], [8], [9], [7]], [[1, 2]] * 4)


def test_rows_are_subsampled_each_within_its_length(tmp_path):
    group = {"n_points": 3, "target_keys": ["p"], "if_short": "pad"}
    (batch,) = dp.DataLoader(open_reader(write_rows(tmp_path / "a.h5"), coordinated_subsampling=group), 3)
    assert batch["p_mask"].sum(1).tolist() == [2, 0, 3] and set(batch["p"][2].tolist()) < set(range(20, 25))


def test_beside_other_numbers_they_load_only_when_named(tmp_path):
    assert open_reader(write_rows(tmp_path / "a.h5", id=[7, 8, 9])).field_names == ["id"]


@pytest.mark.parametrize("options", [{"sample_axis": None}, {"time_window": {"inputs": 1, "axis": 0}}])
def test_rows_can_only_be_samples(tmp_path, options):
    with pytest.raises(dp.DataError, match=r"'p' has rows of varying length.*sample_axis=0"):
        open_reader(write_rows(tmp_path / "a.h5"), **options)


def test_netcdf_rows_are_unpacked_alone_and_as_a_part(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("cast", 2)
        rows = file.createVariable("t", file.createVLType("i2", "profile"), ["cast"])
        rows[0], rows[1] = np.array([2], "i2"), np.array([4, 6], "i2")
        rows.scale_factor = 0.5
    assert open_reader(tmp_path / "a.nc", sample_axis="cast")[1][0]["t"].tolist() == [2, 3]
    assert open_reader({"a": tmp_path / "a.nc"})[1][0]["a", "t"].tolist() == [2, 3]
