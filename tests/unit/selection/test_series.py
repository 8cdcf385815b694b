"""How the frames of a series are found, in the layouts that models and archives write."""

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr

import datapipe as dp
from datapipe.readers import open_reader

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

PAIRS = {"inputs": 1, "axis": "time"}
SERIES = PAIRS | {"across_files": True}


def write(path, times, values=None, **attrs):
    values = np.asarray(times if values is None else values, float)
    attrs = {"units": "hours since 2000-01-01"} | attrs
    xr.Dataset({"u": ("time", values)}, {"time": ("time", np.asarray(times), attrs)}).to_netcdf(path)
    return path


def windows(path, window, key="u", **options):
    reader = open_reader(path, fields=[key], time_window=window, **options)
    (batch,) = dp.DataLoader(reader, len(reader), num_workers=0)
    frames = np.concatenate([batch[part, key] for part in ("input", "target") if part in batch.keys()], 1)  # noqa: SIM118
    assert np.array_equal(reader[-1][0]["input", key], batch["input", key][-1])
    return frames.reshape(*frames.shape[:2], -1)[..., 0].tolist()


def test_a_stride_keeps_its_hours_after_a_gap(tmp_path):
    found = windows(write(tmp_path / "a.nc", np.delete(np.arange(37), 15)), PAIRS | {"step": 6, "stride": 6})
    assert found == [[0, 6], [6, 12], [18, 24], [24, 30], [30, 36]]


def test_a_stride_keeps_its_month_after_a_gap_of_years(tmp_path):
    months = np.delete(np.arange(120), range(30, 70))
    days = (np.datetime64("2000-01") + months).astype("M8[D]") - np.datetime64("2000-01-01")
    path = write(tmp_path / "a.nc", days.astype(int), months, units="days since 2000-01-01")
    assert [first for first, _ in windows(path, PAIRS | {"stride": 12})] == [0, 12, 24, 72, 84, 96, 108]


@pytest.mark.parametrize(("calendar", "days"), [("noleap", 365), ("360_day", 360), ("all_leap", 366), ("julian", 366)])
def test_files_of_any_calendar_may_count_from_their_own_year(tmp_path, calendar, days):
    write(tmp_path / "1.nc", [days - 2, days - 1], [0, 1], units="days since 2000-01-01", calendar=calendar)
    write(tmp_path / "2.nc", [0, 24, 72], [2, 3, 5], units="hours since 2001-01-01T00:00:00Z", calendar=calendar)
    assert windows(tmp_path, SERIES) == [[0, 1], [1, 2], [2, 3]]


@pytest.mark.parametrize(
    "times",
    [
        [200011, 200012, 200101, 200103],
        [20001230, 20001231, 20010101, 20010103],
        [20001231.25, 20001231.75, 20010101.25, 20010102.25],
        [2000123112, 2000123118, 2001010100, 2001010112],
    ],
)
def test_times_written_as_digits_run_on_into_the_next_year(tmp_path, times):
    assert windows(write(tmp_path / "a.nc", times, range(4), units="date"), PAIRS) == [[0, 1], [1, 2]]


@pytest.mark.parametrize("clock", ["XTIME", "Times", "time_centered"])
def test_times_that_are_not_the_dimensions_own_show_a_missing_file(tmp_path, clock):
    for hour in (0, 3, 6, 12, 15):
        with netCDF4.Dataset(tmp_path / f"{hour}.nc", "w") as file:
            file.createDimension("Time", None), file.createDimension("letters", 19)
            file.createVariable("u", "f4", ["Time"])[0] = hour
            if clock == "Times":
                file.createVariable(clock, "S1", ["Time", "letters"])[0] = list(f"2020-01-01_{hour:02}:00:00")
                continue
            file.createVariable(clock, "f4", ["Time"])[0] = 60 * hour
            file[clock].units, file["u"].coordinates = "minutes since 2020-01-01 00:00:00", clock
            if clock == "time_centered":  # As NEMO writes it.
                file.createVariable("Time", "f4", ["Time"])[0] = 0
    assert windows(tmp_path, SERIES | {"axis": "Time"}) == [[0, 3], [3, 6], [12, 15]]
    assert windows(tmp_path, SERIES | {"axis": None}) == [[0, 3], [3, 6], [12, 15]]


def test_each_group_goes_by_its_own_times(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        for name, times in [("about", [0, 1, 2, 3]), ("run_1", [0, 1, 3, 4])]:
            group = file.createGroup(name)
            group.createDimension("time", 4)
            group.createVariable("time", "f8", ["time"])[:] = times
        group.createVariable("u", "f8", ["time"])[:] = times
    assert windows(tmp_path / "a.nc", PAIRS, sample_groups="run_*") == [[0, 1], [3, 4]]


@pytest.mark.parametrize(("which", "values"), [("first", [0, 1, 2, 13, 14]), ("last", [0, 11, 12, 13, 14])])
def test_duplicates_settles_the_steps_that_a_restart_repeats(tmp_path, which, values):
    write(tmp_path / "1.nc", [0, 1, 2]), write(tmp_path / "2.nc", [1, 2, 3, 4], [11, 12, 13, 14])
    with pytest.raises(dp.DataError, match=r'2.nc: time goes from 2 to 1.*duplicates="first"'):
        open_reader(tmp_path, time_window=SERIES)
    window = SERIES | {"inputs": 2, "duplicates": which}
    assert windows(tmp_path, window) == [values[start : start + 3] for start in range(3)]


def test_a_missing_date_is_in_no_window_even_of_one_frame(tmp_path):
    group = zarr.open_group(tmp_path / "a.zarr", mode="w", zarr_format=2)
    group["u"], group["dates"] = np.array([np.nan, 1, np.nan, 3]), np.datetime64("2020-01-01T00", "h") + np.arange(4)
    group.attrs["missing_dates"] = ["2020-01-01T00", "2020-01-01T02"]
    assert windows(tmp_path / "a.zarr", {"inputs": 1, "targets": 0, "axis": 0}) == [[1], [3]]


def test_a_file_that_gives_no_window_is_named(tmp_path):
    write(tmp_path / "1.nc", range(24)), write(tmp_path / "2.nc", range(24, 60, 6))
    with pytest.warns(UserWarning, match=r"^[^,]*2.nc: too few time steps"):
        assert len(open_reader(tmp_path, time_window=SERIES)) == 24


def test_trajectories_with_other_time_steps_get_a_warning(tmp_path):
    write(tmp_path / "1.nc", [0, 0.1, 0.2], units="s"), write(tmp_path / "2.nc", [0, 0.2, 0.4], units="s")
    with pytest.warns(UserWarning, match=r"2.nc: time steps are 0.2 s apart, and in .*1.nc 0.1 s"):
        assert len(open_reader(tmp_path, time_window=PAIRS)) == 4


@pytest.mark.parametrize("suffix", [".nc", ".zarr", ".h5", ".npz"])
@pytest.mark.parametrize("axis", [None, "time"])
def test_files_with_a_scalar_time_are_one_frame_each(tmp_path, suffix, axis):
    for hour in (0, 1, 2, 4, 5):
        path, u = tmp_path / f"{hour}{suffix}", np.full((3, 4), hour)
        if suffix == ".npz":
            np.savez(path, u=u, time=hour)
        elif suffix == ".h5":
            with h5py.File(path, "w") as file:
                file.create_dataset("u", data=u, compression="gzip")
                file["time"] = hour
        else:
            data = xr.Dataset({"u": (("y", "x"), u)}, {"time": 0, "valid_time": hour, "x": np.arange(4)})
            data.to_netcdf(path) if suffix == ".nc" else data.to_zarr(path, consolidated=False)
    window = SERIES | {"axis": axis}
    assert windows(tmp_path, window) == windows(tmp_path, window, crop={"size": 2}) == [[0, 1], [1, 2], [4, 5]]
    sample = open_reader(tmp_path, time_window=window)[0][0]
    assert sample["input", "u"].shape == (1, 3, 4) and (suffix in (".h5", ".npz") or sample["x"].shape == (4,))


def test_frames_may_hold_several_trajectories(tmp_path):
    for step in range(3):
        np.savez(tmp_path / f"{step}.npz", u=step + np.array([[0], [10]]))
    assert windows(tmp_path, SERIES | {"axis": None}, sample_axis=0) == [[0, 1], [1, 2], [10, 11], [11, 12]]


def test_a_file_of_several_steps_is_not_taken_for_one_frame(tmp_path):
    write(tmp_path / "1.nc", [0, 1]), write(tmp_path / "2.nc", [2, 3])
    with pytest.raises(dp.DataError, match="2 steps along 'time'"):
        open_reader(tmp_path, time_window=SERIES | {"axis": None})
    with pytest.raises(dp.DataError, match="Did you mean 'time'"):
        open_reader(tmp_path, time_window=SERIES | {"axis": "tme"})


def test_cell_corners_do_not_decide_the_sample_axis(tmp_path):
    fields = {"sst": (("time", "j", "i"), np.ones((5, 3, 6))), "corners": (("j", "i", "vertex"), np.ones((3, 6, 4)))}
    xr.Dataset(fields, {"lat": (("j", "i"), np.ones((3, 6)), {"bounds": "corners"})}).to_netcdf(tmp_path / "a.nc")
    reader = open_reader(tmp_path / "a.nc")
    assert len(reader) == 5 and reader[0][0]["corners"].shape == (3, 6, 4)


@pytest.mark.parametrize("stem", ["", "traj_", "train/"])
def test_numbered_arrays_are_cases_and_are_not_read_across(tmp_path, stem):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for run in range(12):
            file[f"{stem}{run}"] = np.full((2 + run, 3), run)
    with pytest.raises(dp.DataError, match="12 numbered arrays") as caught:
        open_reader(tmp_path / "a.h5")
    pattern = str(caught.value).split('"')[1]
    reader = open_reader(tmp_path / "a.h5", sample_groups=pattern)
    assert [data["data"].tolist() for data, _ in reader] == [[[run] * 3] * (2 + run) for run in range(12)]
    assert len(windows(tmp_path / "a.h5", {"inputs": 1, "axis": 0}, "data", sample_groups=pattern)) == sum(range(13))


def test_numbered_fields_stay_fields(tmp_path):
    np.savez(tmp_path / "few.npz", np.ones(4), np.ones(4), x1=np.ones(4), x2=np.ones(4), x3=np.ones(4))
    assert len(open_reader(tmp_path / "few.npz")) == 4
    np.savez(tmp_path / "many.npz", *np.ones((9, 4)))
    with pytest.warns(UserWarning, match="9 numbered arrays"):
        assert len(open_reader(tmp_path / "many.npz")) == 4
