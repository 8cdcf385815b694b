"""XarrayReader gives what xarray gives, from memory, from a backend and from dask."""

import pickle

import dask.array
import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from weather_files import era5, iso, saved

import datapipe as dp
from datapipe.arrays import MemoryArray
from datapipe.readers import XarrayReader, ZarrReader, open_reader

WINDOW = {"inputs": 2, "targets": 1, "axis": "time", "step": "12h"}
HOLDERS = {
    "memory": lambda data, folder: data,
    "fortran": lambda data, folder: data.map(lambda array: array.copy(data=np.asfortranarray(array))),
    "dask": lambda data, folder: data.chunk(time=5, level=3),
    "netcdf": lambda data, folder: xr.open_dataset(saved(data, folder / "a.nc")),
    "zarr": lambda data, folder: xr.open_zarr(
        saved(data.chunk(time=4), folder / "a.zarr"), chunks=None, consolidated=False
    ),
}


def everything(source, **options):
    with dp.DataLoader(source, 1000, **options) as loader:
        (batch,) = loader
    return batch


def rows(count=6, width=4):
    return xr.Dataset({"u": (("case", "x"), np.arange(count, dtype="f4")[:, None] * np.ones(width, "f4"))})


@pytest.mark.parametrize("holder", HOLDERS)
def test_windows_of_selected_levels_and_regions_equal_xarrays(holder, tmp_path):
    data = era5(steps=14)
    select = {"level": [850, 250], "latitude": {"start": -20, "stop": 50}}
    fields = ["temperature", "sst", "orography"]
    reader = XarrayReader(HOLDERS[holder](data, tmp_path), fields=fields, select=select, time_window=WINDOW, dates=True)
    expected = data.sel(level=[850, 250], latitude=slice(50, -20))

    assert reader.dates == iso(data.time[2:-2]) and reader.coords["level"].tolist() == [850, 250]
    assert reader.schema["input/temperature"].dims == ("time", "level", "latitude", "longitude")
    for batch in everything(reader), everything(pickle.loads(pickle.dumps(reader))):
        for name in ("temperature", "sst"):
            np.testing.assert_array_equal(batch["input", name][:, 1], expected[name][2:-2])
            np.testing.assert_array_equal(batch["target", name][:, 0], expected[name][4:])
        np.testing.assert_array_equal(batch["orography"][3], expected.orography)
        assert iso(batch["target", "date"].numpy().astype("M8[s]")) == iso(data.time[4:])


@pytest.mark.parametrize("holder", ["dask", "netcdf", "zarr"])
@pytest.mark.parametrize(
    "cut",
    [
        {"crop": {"size": [3, 4], "axes": ["latitude", "longitude"]}},
        {"coordinated_subsampling": {"n_points": 3, "target_keys": ["t2m"], "axis": "longitude"}},
    ],
)
def test_crops_and_draws_on_threads_are_those_from_memory(holder, cut, tmp_path):
    data, batches = era5(steps=12), []
    for source in (data, HOLDERS[holder](data, tmp_path)):
        with dp.DataLoader(XarrayReader(source, fields=["t2m"], **cut), 3, shuffle=True, num_workers=3) as loader:
            batches.append(torch.cat([batch["t2m"] for batch in loader]))
    assert batches[0].equal(batches[1])


@pytest.mark.parametrize("calendar", ["noleap", "360_day", "julian", "all_leap"])
def test_cftime_dates_keep_their_calendar(calendar):
    data = era5("2020-02-26", steps=8, frequency="1D", calendar=calendar)
    reader = open_reader(data, fields=["t2m"], time_window={"inputs": 1, "axis": "time", "step": "1d"}, dates=True)
    assert reader.dates == iso(data.time[:-1]) and reader.schema["input/date"].calendar == calendar
    assert dp.split(reader, {"train": [None, "2020-03"], "val": ["2020-03", None]})["val"].dates[0][:10] == "2020-03-01"


@pytest.mark.filterwarnings("ignore:DatetimeIndex.values")
def test_dates_with_a_time_zone_count_in_utc():
    times = pd.date_range("2020-01-01T02", periods=6, freq="6h", tz="Etc/GMT-2")
    assert XarrayReader(rows().assign_coords(case=times)).dates[0] == "2020-01-01T00:00:00"


def test_a_forecasts_frames_are_dated_by_start_and_lead():
    coords = {"time": pd.date_range("2020-01-01", periods=2), "lead": pd.to_timedelta([0, 6, 12], "h")}
    data = xr.DataArray(np.arange(6.0).reshape(2, 3), coords, name="u")
    reader = open_reader(data, sample_axis="time", time_window={"inputs": 1, "axis": "lead", "step": "12h"})
    assert reader.dates == iso(coords["time"].values) and everything(reader)["target", "u"].tolist() == [[2], [5]]


def test_values_are_not_decoded_twice(tmp_path):
    packing = {"u": {"dtype": "int16", "scale_factor": 0.5, "add_offset": 1.0, "_FillValue": -99}}
    path = saved(rows(3), tmp_path / "a.nc", encoding=packing)
    assert everything(xr.open_dataset(path))["u"][:, 0].tolist() == [0, 1, 2]
    packed = xr.open_dataset(path, mask_and_scale=False)
    assert everything(packed)["u"][:, 0].tolist() == [-2, 0, 2]
    assert everything(XarrayReader(packed, decode_cf=True))["u"][:, 0].tolist() == [0, 1, 2]


def test_loaders_and_datasets_take_datasets_and_data_arrays_unasked():
    data = rows()
    assert type(open_reader(data)) is type(dp.Dataset(data).reader) is type(open_reader([data.u])) is XarrayReader
    assert (
        everything(data.u)["u"].tolist() == everything(data.u.rename(None))["data"].tolist() == data.u.values.tolist()
    )
    assert len(open_reader([data, data], sample_axis="case")) == 12


def test_text_is_metadata_and_python_objects_are_left_out_with_the_reason():
    data = rows(2).assign(name=("case", ["a", "b"]), extra=("case", [{}, {}])).assign_attrs(title="Two")
    sample, metadata = XarrayReader(data)[1]
    assert list(sample.keys()) == ["u"] and (metadata["name"], metadata["title"]) == ("b", "Two")
    with pytest.raises(dp.DataError, match=r"xarray.Dataset\(u, name, extra\).*'extra'.*objects of the type dict"):
        XarrayReader(data, fields=["extra"])


def test_a_stacked_dimension_is_a_sample_axis():
    data = era5(steps=3)[["temperature"]].stack(case=["time", "level"])
    reader = XarrayReader(data, fields=["temperature"], sample_axis="case")
    np.testing.assert_array_equal(everything(reader)["temperature"], data.temperature.transpose("case", ...))


@pytest.mark.parametrize("first", ["lo", "hi", "ground"])
def test_datasets_stores_and_files_are_aligned_by_time(first, tmp_path):
    lo, hi = era5(steps=8)[["t2m"]], era5("2018-12-30", steps=12, frequency="3h", seed=1)[["sst"]]
    parts = {"lo": lo, "hi": saved(hi, tmp_path / "hi.nc"), "ground": era5().orography}
    reader = open_reader({first: parts[first]} | parts, align="time", fields=["lo/t2m", "hi/sst", "ground/orography"])
    batch = everything(reader)
    assert reader.dates == iso(lo.time[4:])
    np.testing.assert_array_equal(batch["lo", "t2m"], lo.t2m[4:])
    np.testing.assert_array_equal(batch["hi", "sst"], hi.sst[:8:2])
    np.testing.assert_array_equal(batch["ground", "orography"][2], era5().orography)


def test_a_list_of_datasets_is_checked_as_files_are():
    data = era5(steps=8)[["t2m"]]
    window = {"inputs": 1, "axis": "time", "across_files": True}
    early, late = data.isel(time=slice(4)), data.isel(time=slice(4, None))
    np.testing.assert_array_equal(
        everything(open_reader([early, late], time_window=window))["target", "t2m"][:, 0], data.t2m[1:]
    )
    with pytest.raises(dp.DataError, match=r"(?s)at \[1\].*latitude.*at \[0\]"):
        open_reader([early, late.sortby("latitude")], time_window=window)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: XarrayReader("era5.nc"), "this is a path"),
        (lambda: XarrayReader(np.zeros(3)), "takes a Dataset or a DataArray.*ndarray"),
        (lambda: XarrayReader(xr.DataTree(rows())), "to_dataset"),
        (lambda: ZarrReader(rows()), "open_reader"),
        (lambda: XarrayReader(rows(), file_pattern="*.nc"), "apply to paths"),
        (lambda: XarrayReader(rows(), feilds=["u"]), "Did you mean"),
    ],
)
def test_a_mistake_is_refused_with_the_way_out(build, message):
    with pytest.raises(dp.DataError, match=message):
        build()


@pytest.mark.parametrize("window", [None, {"inputs": 2, "axis": "time"}])
def test_a_batch_from_memory_is_gathered_in_one_call_a_field(window, monkeypatch):
    reader, calls = XarrayReader(era5(), fields=["t2m", "temperature"], time_window=window), []
    with dp.DataLoader(reader, 16, shuffle=True, num_workers=0) as loader:
        gather = MemoryArray.gather
        monkeypatch.setattr(MemoryArray, "gather", lambda *given: calls.append(gather(*given)))
        monkeypatch.setattr(MemoryArray, "read", None)
        next(iter(loader))
    assert len(calls) == 2


def test_dask_computes_nothing_until_a_batch_and_then_each_needed_chunk_once():
    computed = []

    def noted(block):
        computed.append(int(block[0, 0]))
        return block

    data = rows(12).chunk(case=4)
    data["u"].data = dask.array.map_blocks(noted, data.u.data, meta=np.empty((0, 0), "f4"))
    reader = XarrayReader(data)
    assert reader.schema["u"].shape == (4,) and computed == []
    with dp.DataLoader(reader, 6, num_workers=0) as loader:
        assert next(iter(loader))["u"][:, 0].tolist() == [0, 1, 2, 3, 4, 5]
    assert sorted(computed) == [0, 4]


def test_a_lazy_dataset_stays_lazy(tmp_path):
    data = xr.open_dataset(saved(rows(), tmp_path / "a.nc"))
    everything(XarrayReader(data, sample_axis=None))
    assert "..." in repr(data)


@pytest.mark.parametrize("options", [{}, {"sample_axis": None}, {"time_window": {"inputs": 1, "axis": "time"}}])
def test_neither_transforms_nor_the_user_change_the_dataset(options):
    data, names = era5(steps=4), ["t2m", "orography"]
    reader = XarrayReader(data, fields=names, **options)
    for transforms in ([dp.Normalize(names, 1, 2)], [lambda sample: sample.zero_()]):
        dataset = dp.Dataset(reader, transforms=transforms)
        everything(dataset).zero_()
        dataset[0][0].zero_()
    reader[0][0].zero_()
    reader.coords["latitude"][:] = 0
    xr.testing.assert_identical(data, era5(steps=4))


def test_a_variable_that_is_replaced_later_does_not_reach_the_reader():
    reader = XarrayReader(data := rows(3))
    data["u"] = -data.u
    assert everything(reader)["u"][:, 0].tolist() == [0, 1, 2]
