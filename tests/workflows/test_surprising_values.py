"""Where the reference library's value is kept though it surprises, the user is told; and statistics harm no data."""

import json

import netCDF4
import numpy as np
import pytest
import zarr
from typer.testing import CliRunner
from weather_files import era5, saved

import datapipe as dp
from datapipe.cli.commands import app
from datapipe.readers import open_reader

pytestmark = pytest.mark.filterwarnings("error::UserWarning:datapipe")


def inspected(*arguments):
    return CliRunner().invoke(app, ["inspect", *map(str, arguments)], catch_exceptions=False).output


@pytest.mark.parametrize(
    ("dtype", "packing"), [("f4", {}), ("f8", {}), ("i2", {"scale_factor": 0.5, "add_offset": 1.0})]
)
def test_netcdfs_default_fill_is_told_of(tmp_path, dtype, packing):
    with netCDF4.Dataset(path := tmp_path / "a.nc", "w") as file:
        file.createDimension("time", 4)
        for name, hidden in [("u", 1), ("sound", 9)]:
            file.createVariable(name, dtype, ["time"]).setncatts(packing)
            file[name][:] = np.ma.masked_equal([1, 2, 3, 4], hidden)
    with pytest.warns(UserWarning, match=r"a.nc: 'u' holds .*default fill.*_FillValue") as told:
        dp.compute_stats(dp.MultiDataset(open_reader(path, time_window={"inputs": 1, "axis": "time"})))
    assert len(told) == 1 and dp.compute_stats(path, ["sound"])["sound"].mean == 2.5
    assert "default fill" in inspected(path) and not json.loads(inspected(path, "--sample", 1, "--json"))["cautions"]


def test_a_fill_of_zero_is_told_of_with_the_way_out(tmp_path):
    store = zarr.open_group(path := tmp_path / "a.zarr", mode="w", zarr_format=2)
    store.create_array("rain", data=np.array([[0, 1.5], [0, 0]]), attributes={"_ARRAY_DIMENSIONS": ["time", "x"]})
    with pytest.warns(UserWarning, match=r"every zero is read as NaN.*decode_cf=False"):
        dp.compute_stats(path)
    assert dp.compute_stats(open_reader(path, decode_cf=False))["rain"].mean == 0.375
    assert "decode_cf=False" in inspected(path)


@pytest.mark.parametrize("name", ["a.npy", "link.json", "b.zarr/zarr.json", "b.zarr/c/0"])
def test_statistics_never_replace_data(tmp_path, name):
    np.save(tmp_path / "a.npy", np.ones((4, 2)))
    zarr.create_array(tmp_path / "b.zarr", data=np.ones(3))
    (tmp_path / "link.json").symlink_to(tmp_path / "a.npy")
    before = (tmp_path / name).read_bytes()
    with pytest.raises(dp.DataError, match="something else than statistics"):
        dp.compute_stats(tmp_path / "a.npy", output=tmp_path / name)
    assert (tmp_path / name).read_bytes() == before
    for _ in range(2):
        dp.compute_stats(tmp_path / "a.npy", output=tmp_path / "stats.txt")


def test_a_channel_axis_that_is_time_is_refused_for_any_window(tmp_path):
    np.savez(tmp_path / "a.npz", t=np.ones((10, 3, 4, 8)), t2m=np.ones((10, 4, 8)))
    reader = open_reader(tmp_path / "a.npz", time_window={"inputs": 2, "targets": 2, "axis": 0})
    with pytest.raises(dp.DataError, match=r"'input/t2m'.* is the window's time"):
        dp.compute_stats(reader, ["t", "t2m"], channel_axis=-3)


def test_inspect_shows_the_period_the_step_the_gaps_and_the_levels(tmp_path):
    shown = inspected(saved(era5("2020-01-01", 12).drop_isel(time=[4, 5]), tmp_path / "a.zarr"))
    assert "From 2020-01-01T00:00:00 to 2020-01-03T18:00:00" in shown and "a sample every 6h" in shown
    assert "1 gap:" in shown and "from 2020-01-01T18:00:00 to 2020-01-02T12:00:00" in shown
    assert "250, 500, 850, 1000" in shown
