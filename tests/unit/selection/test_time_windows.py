import math

import cftime
import numpy as np
import pytest
import torch
import zarr
from toys import frozen, write_hdf5

import datapipe as dp
from datapipe.readers import HDF5Reader, ZarrReader

PAIRS = {"inputs": 1, "axis": "time"}


def write_series(path, times, units="hours since 2020-01-01", values=None):
    group = zarr.open_group(path, mode="w")
    values = np.asarray(times if values is None else values, float)
    group.create_array("u", data=values[:, None] * np.ones(2), dimension_names=["time", "x"])
    group.create_array("x", data=np.array([10, 20]), dimension_names=["x"])
    group.create_array("time", data=np.asarray(times), dimension_names=["time"], attributes={"units": units})
    return path


def windows(reader):
    (batch,) = dp.DataLoader(reader, len(reader))
    assert frozen(batch[-1]) == frozen(reader[-1][0])
    frames = torch.cat([batch["input", "u"], batch["target", "u"]], 1)
    return frames.reshape(*frames.shape[:2], -1)[..., 0].tolist()


def test_101_steps_with_ten_in_and_one_out_make_91_windows(tmp_path):
    reader = HDF5Reader(write_hdf5(tmp_path / "a.h5", {"u": np.arange(101)}), time_window=dp.TimeWindow(10, axis=0))
    assert len(reader) == 91
    assert windows(reader)[-1] == list(range(90, 101))
    assert reader.field_names == ["input/u", "target/u"]


def test_step_lead_and_stride_space_the_frames(tmp_path):
    window = {"inputs": 2, "targets": 2, "axis": 0, "step": 2, "lead": 3, "stride": 4}
    assert windows(HDF5Reader(write_hdf5(tmp_path / "a.h5", {"u": np.arange(12)}), time_window=window)) == [
        [0, 2, 5, 7],
        [4, 6, 9, 11],
    ]


def test_trajectories_constants_and_static_fields_take_their_places(tmp_path):
    arrays = {"u": np.arange(8).reshape(2, 4), "nu": [0.1, 0.2], "a": np.arange(6).reshape(2, 3), "x": np.arange(5)}
    path = write_hdf5(tmp_path / "a.h5", arrays)
    with pytest.raises(dp.DataError, match=r"number of time steps.*\(a: 3, u: 4\).*constant_fields"):
        HDF5Reader(path, time_window={"inputs": 2, "axis": 1}, static_fields=["x"])
    reader = HDF5Reader(path, time_window={"inputs": 2, "axis": 1, "constant_fields": ["a"]}, static_fields=["x"])
    assert windows(reader) == [[0, 1, 2], [1, 2, 3], [4, 5, 6], [5, 6, 7]]
    data, metadata = reader[3]
    assert (data["nu"], data["a"].tolist(), len(data["x"])) == (0.2, [3, 4, 5], 5)
    assert (metadata["source_index"], metadata["time_index"]) == (1, 1)


def test_no_window_spans_a_gap(tmp_path):
    path = write_series(tmp_path / "a.zarr", [0, 6, 12, 24, 30])
    reader = ZarrReader(path, time_window=PAIRS)
    assert windows(reader) == [[0, 6], [6, 12], [24, 30]]
    assert reader[0][0]["x"].tolist() == [10, 20]
    assert windows(ZarrReader(path, fields=["u"], time_window=PAIRS | {"axis": 0})) == windows(reader)
    for max_gap in (12, math.inf):
        assert len(ZarrReader(path, time_window=PAIRS | {"max_gap": max_gap})) == 4


def test_months_of_unequal_length_are_not_gaps(tmp_path):
    assert len(ZarrReader(write_series(tmp_path / "a.zarr", [0, 31, 59, 90, 151, 181]), time_window=PAIRS)) == 4


@pytest.mark.parametrize(
    ("times", "message"), [([0, 1, 2.3, 4], "steps are uneven"), ([0, 1, 1, 2], "repeat or are out of order")]
)
def test_times_whose_gaps_cannot_be_told_are_an_error(tmp_path, times, message):
    with pytest.raises(dp.DataError, match=f"a.zarr: .*{message}.*max_gap"):
        ZarrReader(write_series(tmp_path / "a.zarr", times), time_window=PAIRS)


def test_an_unnamed_time_coordinate_can_be_named(tmp_path):
    path = write_hdf5(tmp_path / "a.h5", {"u": [0, 1, 2, 3], "t": [0.0, 0.1, 0.3, 0.4]})
    assert windows(HDF5Reader(path, time_window={"inputs": 1, "axis": 0, "coordinate": "t"})) == [[0, 1], [2, 3]]


def test_yearly_files_of_8_and_12_steps_join_into_19_pairs(tmp_path):
    write_series(tmp_path / "2019.zarr", range(8), "days since 2019-12-24")
    write_series(tmp_path / "2020.zarr", np.arange(12) * 24, "hours since 2020-1-1 00:00:00.0", values=range(8, 20))
    assert windows(ZarrReader(tmp_path, fields=["u"], time_window=PAIRS | {"across_files": True})) == [
        [t, t + 1] for t in range(19)
    ]
    assert len(ZarrReader(tmp_path, time_window=PAIRS)) == 18


@pytest.mark.parametrize("calendar", ["standard", "proleptic_gregorian"])
@pytest.mark.parametrize("origin", ["1-1-1 00:00:0.0", "1500-02-28", "1500-03-01", "1582-10-04", "1582-10-15"])
def test_a_file_that_counts_from_a_julian_date_joins_without_a_gap(tmp_path, calendar, origin):
    for first, units in [(0, f"hours since {origin}"), (2, "days since 1800-01-01")]:
        dates = [cftime.datetime(2000, 1, 1 + day, calendar=calendar) for day in (first, first + 1)]
        path = write_series(tmp_path / f"{first}.zarr", cftime.date2num(dates, units), units, [first, first + 1])
        zarr.open_array(path / "time").attrs["calendar"] = calendar
    assert windows(ZarrReader(tmp_path, time_window=PAIRS | {"across_files": True})) == [[0, 1], [1, 2], [2, 3]]


def test_a_missing_file_is_a_gap(tmp_path):
    write_series(tmp_path / "1.zarr", [0, 1]), write_series(tmp_path / "3.zarr", [4, 5])
    assert windows(ZarrReader(tmp_path, time_window=PAIRS | {"across_files": True})) == [[0, 1], [4, 5]]


def test_one_crop_serves_inputs_targets_and_coordinates(tmp_path):
    group = zarr.open_group(tmp_path / "a.zarr", mode="w")
    grid = np.arange(6)[:, None] * 100 + np.arange(8)
    group.create_array("u", data=np.stack([grid] * 3), dimension_names=["time", "lat", "lon"])
    group.create_array("lon", data=np.arange(8), dimension_names=["lon"])
    reader = ZarrReader(tmp_path / "a.zarr", time_window=PAIRS, crop=dp.Crop([2, 3], periodic=[False, True]))
    batch = next(iter(dp.DataLoader(reader, 200, steps_per_epoch=1)))
    patches = batch["input", "u"][:, 0]
    assert torch.equal(patches, batch["target", "u"][:, 0])
    assert torch.equal(patches[:, 0] % 100, batch["lon"])
    assert set((patches[:, 0, 0] // 100).tolist()) == set(range(5))
    assert {tuple(row) for row in batch["lon"].tolist()} == {(i, (i + 1) % 8, (i + 2) % 8) for i in range(8)}
    centre = ZarrReader(tmp_path / "a.zarr", crop={"size": 2, "axes": "lon", "mode": "center"})
    assert centre[0][0]["lon"].tolist() == [3, 4]


def test_only_the_selected_chunks_are_read(tmp_path):
    zarr.create_array(tmp_path / "a.zarr", data=np.arange(1, 37).reshape(6, 6), chunks=(1, 2))
    for chunk in (tmp_path / "a.zarr/c").glob("*/*"):
        if (chunk.parent.name, chunk.name) not in [("2", "1"), ("4", "1")]:
            chunk.write_bytes(b"damaged")
    reader = ZarrReader(
        tmp_path / "a.zarr", time_window={"inputs": 1, "lead": 2, "axis": 0}, crop={"size": 2, "mode": "center"}
    )
    assert reader[2][0]["target", "data"].tolist() == [[27, 28]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time_window": {"inputs": 9, "axis": 0}}, "spans 10 time steps.*longest has 4"),
        ({"time_window": {"inputs": 1}}, "needs an axis"),
        ({"time_window": {"input": 1, "axis": 0}}, "Did you mean 'inputs'"),
        ({"time_window": {"inputs": 1, "axis": 0}, "sample_axis": 0}, "can't share an axis"),
        ({"time_window": {"inputs": 1, "axis": 0, "max_gap": 2}}, "max_gap needs times"),
        ({"crop": {"size": 9}}, r"a crop of 9 along axis 0.*u: \(6,\)"),
        ({"crop": {"size": [2, 2]}}, "a crop of 2 along axis 0"),
        ({"crop": {"size": 2, "keys": ["v"]}}, "crop key 'v' is not a field"),
        ({"crop": {"size": [2, 2], "axes": [0]}}, "one distinct axis"),
        ({"crop": {"size": 2}, "coordinated_subsampling": {"n_points": 1, "target_keys": "u"}}, "twice"),
    ],
)
def test_a_selection_that_cannot_work_is_an_error(tmp_path, options, message):
    with pytest.raises(dp.DataError, match=message):
        HDF5Reader(write_hdf5(tmp_path / "a.h5", {"u": np.zeros((4, 6))}), **options)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_rounding_does_not_push_a_step_past_max_gap_and_times_may_be_a_column(tmp_path, dtype):
    times = np.delete(np.arange(101) * 0.1, 50).astype(dtype)
    path = write_hdf5(tmp_path / "a.h5", {"u": np.arange(100), "t": times[:, None]})
    assert len(HDF5Reader(path, time_window={"inputs": 1, "axis": 0, "coordinate": "t", "max_gap": 0.1})) == 98


def test_one_short_step_does_not_turn_all_others_into_gaps(tmp_path):
    with pytest.raises(dp.DataError, match="uneven, from 3 to 6"):
        ZarrReader(write_series(tmp_path / "a.zarr", [0, 3, 6, 12, 18, 24, 30]), time_window=PAIRS)


def test_anemois_dates_are_times_and_its_missing_ones_are_gaps(tmp_path):
    group = zarr.open_group(tmp_path / "a.zarr", mode="w", zarr_format=2)
    group.create_array("u", data=np.array([0, 1, np.nan, 3, 4, 6]))
    group.create_array("dates", data=np.datetime64("2020-01-01", "s") + 21600 * np.array([0, 1, 2, 3, 4, 6]))
    group.attrs["missing_dates"] = ["2020-01-01T12:00:00"]
    assert windows(ZarrReader(tmp_path / "a.zarr", time_window={"inputs": 1, "axis": 0})) == [[0, 1], [3, 4]]


def test_windows_keep_to_arcos_valid_days(tmp_path):
    path = write_series(tmp_path / "a.zarr", np.arange(0, 120, 12))
    zarr.open_group(path).attrs.update(valid_time_start="2020-01-02", valid_time_stop="2020-01-03")
    assert windows(ZarrReader(path, time_window=PAIRS)) == [[24, 36], [36, 48], [48, 60]]
    zarr.open_group(path).attrs["valid_time_stop"] = "soon"
    with pytest.raises(dp.DataError, match=r"soon.*not dates.*max_gap"):
        ZarrReader(path, time_window=PAIRS)
