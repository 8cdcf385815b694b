"""Choosing by the values of coordinates, against xarray."""

import numpy as np
import pytest
import xarray as xr
import zarr
from weather_files import era5, iso, saved

import datapipe as dp
from datapipe.arrays import Array, MemoryArray
from datapipe.arrays.boxes import Boxes
from datapipe.arrays.stored.merged import MergedArray
from datapipe.arrays.stored.selected import SelectedArray
from datapipe.readers import open_reader

pytestmark = pytest.mark.filterwarnings("error::UserWarning:datapipe")
DATA = era5(steps=8, shape=(12, 16))


@pytest.fixture(scope="module", params=["chunked.zarr", "plain.nc"])
def store(request, tmp_path_factory):
    encoding = {"temperature": {"chunks": (1, 1, 12, 16)}} if request.param.endswith("zarr") else None
    return saved(DATA, tmp_path_factory.mktemp("select") / request.param, encoding=encoding)


def whole(reader):
    (batch,) = dp.DataLoader(reader, len(reader), num_workers=0)
    for name, values in reader[-1][0].items():
        np.testing.assert_array_equal(values, batch[name][-1])
    return batch


@pytest.mark.parametrize(
    ("select", "same"),
    [
        ({"level": [850, 250]}, None),
        ({"level": 500}, None),
        ({"level": [500.0]}, {"level": [500]}),
        ({"latitude": {"start": -30, "stop": 52.5}}, {"latitude": slice(52.5, -30)}),
        (
            {"latitude": {"start": 52.5, "stop": -30}, "level": [1000, 500]},
            {"latitude": slice(52.5, -30), "level": [1000, 500]},
        ),
        ({"longitude": [348.75, 11.25, 56.25], "latitude": [7.5, 82.5]}, None),
        ({"longitude": {"start": 300}, "level": 850}, {"longitude": slice(300, None), "level": 850}),
        ({"time": {"start": "2018-12-29T12", "stop": "2018-12-30"}}, {"time": slice("2018-12-29T12", "2018-12-30")}),
        ({"time": ["2018-12-30T06", "2018-12-29T00"]}, None),
    ],
)
def test_select_equals_xarrays(store, select, same):
    wanted = DATA.sel(same or select)
    reader = open_reader(
        store, fields=["temperature", "geopotential", "t2m", "land"], select=select, sample_axis="time"
    )
    batch = whole(reader)
    for name in ("temperature", "geopotential", "t2m"):
        np.testing.assert_array_equal(batch[name], wanted[name], strict=True)
    np.testing.assert_array_equal(batch["land"][0], wanted["land"])
    assert reader.schema["temperature"].dims == wanted["temperature"].dims[1:] and reader.dates == iso(wanted.time)
    for dim in wanted["temperature"].dims[1:]:
        assert (
            reader.coords[dim].tolist() == wanted[dim].values.tolist() == list(reader.schema["temperature"].labels[dim])
        )


def test_select_combines_with_a_window_and_a_crop(store):
    options = {
        "time_window": {"inputs": 2, "axis": "time"},
        "crop": {"size": [3, 4], "axes": ["latitude", "longitude"]},
    }
    select = {"level": [850, 250], "longitude": {"start": 100, "stop": 300}}
    data, metadata = open_reader(store, fields=["temperature"], select=select, **options)[3]
    y, x = metadata["crop_start"]
    wanted = DATA.temperature.sel(level=[850, 250], longitude=slice(100, 300))[3:5, :, y : y + 3, x : x + 4]
    np.testing.assert_array_equal(data["input", "temperature"], wanted)


def test_levels_that_are_stored_in_another_order_are_safe(tmp_path):
    saved(DATA.isel(time=slice(4)), tmp_path / "a.nc")
    saved(DATA.isel(time=slice(4, None), level=slice(None, None, -1)), tmp_path / "b.nc")
    reader = open_reader(tmp_path, fields=["temperature"], select={"level": [500, 1000]}, sample_axis="time")
    np.testing.assert_array_equal(whole(reader)["temperature"], DATA.temperature.sel(level=[500, 1000]))
    assert reader.coords["time"].tolist() == list(range(0, 48, 6))
    late = open_reader(tmp_path, fields=["t2m"], select={"time": {"start": "2018-12-30T06"}}, sample_axis="time")
    assert late.dates == iso(DATA.time[5:])


def test_names_axis_numbers_and_rounded_floats(tmp_path):
    values = np.arange(24).reshape(2, 3, 4)
    coords = {"channel": ["u10", "v10", "t2m"], "x": np.arange(4, dtype="f4") * np.float32(0.1)}
    saved(xr.Dataset({"u": (("n", "channel", "x"), values)}, coords), tmp_path / "a.nc")
    reader = open_reader(tmp_path / "a.nc", fields=["u"], select={"channel": ["t2m", "u10"], "x": [0.3]})
    assert whole(reader)["u"].tolist() == values[:, [2, 0], 3:].tolist()
    assert reader.coords["channel"].tolist() == ["t2m", "u10"]
    np.save(tmp_path / "a.npy", values)
    for key in (1, "1", -2):
        assert (
            whole(open_reader(tmp_path / "a.npy", select={key: [2, 0]}))["data"].tolist() == values[:, [2, 0]].tolist()
        )


def test_only_the_selected_chunks_are_read(tmp_path):
    zarr.create_array(tmp_path / "a.zarr", data=np.arange(1, 25).reshape(2, 4, 3), chunks=(1, 1, 3))
    for chunk in (tmp_path / "a.zarr/c").glob("*/[12]/0"):
        chunk.write_bytes(b"damaged")
    assert whole(open_reader(tmp_path / "a.zarr", select={1: [3, 0]}))["data"][1].tolist() == [
        [22, 23, 24],
        [13, 14, 15],
    ]


@pytest.mark.parametrize(
    ("select", "message"),
    [
        ({"level": [500, 700]}, r"700, which 'level' lacks. The nearest are .*500, 850.* It has 250, 500, 850, 1000"),
        ({"levle": 500}, "Did you mean 'level'"),
        ({"level": "high"}, "'level' holds numbers: 250, 500"),
        ({"latitude": {"start": 100, "stop": 120}}, "nothing from 100 to 120: 'latitude' has 82.5, "),
        ({"time": {"start": "2030"}}, "has 2018-12-29T00:00:00, "),
        ({"time": "2018-12-29T03"}, "nearest are 2018-12-29T00:00:00, 2018-12-29T06"),
        ({"level": []}, "is empty"),
        ({"level": {"from": 1}}, "'from' is not an option"),
        ([500], "must be a dict"),
    ],
)
def test_what_is_absent_is_an_error_that_shows_what_exists(store, select, message):
    with pytest.raises(dp.DataError, match=message):
        open_reader(store, select=select)


class Recording(MemoryArray):
    def add_needs(self, boxes, needs):
        for low, high in zip(*boxes, strict=True):
            needs.update(self._values[tuple(map(slice, low, high))].ravel().tolist())


def random_selection(rng, shape):
    selection = [slice(*sorted(rng.choice(length + 1, 2, replace=False).tolist())) for length in shape]
    if shape and rng.random() < 0.4:
        axis = rng.integers(len(shape))
        selection[axis] = np.sort(rng.choice(shape[axis], rng.integers(1, shape[axis] + 1), replace=False))
    return tuple(selection)


def assert_reads_as(rng, view: Array, wanted):
    np.testing.assert_array_equal(view.load(), wanted)
    part = wanted[selection := random_selection(rng, wanted.shape)]
    view.read(selection, out := np.empty(np.shape(part), int))
    np.testing.assert_array_equal(out, part)
    if all(type(rows) is slice for rows in selection):
        corners = (np.array([[getattr(rows, end) for rows in selection]], int) for end in ("start", "stop"))
        view.add_needs(Boxes(*corners), needs := set())
        assert needs == set(np.ravel(part).tolist())
    depth = rng.integers(wanted.ndim + 1)
    flat = wanted.reshape(-1, *wanted.shape[depth:])
    slabs, places = rng.integers(len(flat), size=3), rng.permutation(3) if rng.random() < 0.5 else None
    view.gather(depth, slabs, out := np.empty_like(flat[slabs]), places)
    np.testing.assert_array_equal(out if places is None else out[places], flat[slabs])


def test_views_read_as_numpy_indexes():
    rng = np.random.default_rng(0)
    for _ in range(150):
        shape = (*rng.integers(1, 6, rng.integers(1, 4)), rng.choice([3, 700], p=[0.9, 0.1]))
        values = wanted = np.arange(np.prod(shape)).reshape(shape)
        axes = rng.choice(len(shape), rng.integers(1, len(shape) + 1), replace=False).tolist()
        dropped = [axis for axis in axes if rng.random() < 0.3]
        entries = {axis: rng.integers(shape[axis], size=1 if axis in dropped else rng.integers(1, 5)) for axis in axes}
        for axis, rows in entries.items():
            wanted = wanted.take(rows, axis)
        stored = Recording(values, dims=list("abcd")[: len(shape)])
        assert_reads_as(rng, SelectedArray(stored, entries, dropped), wanted.squeeze(tuple(dropped)))
        repeated = np.moveaxis(values, axes, range(len(axes)))[None].repeat(2, 0)
        lengths = {"other": 2} | {"abcd"[axis]: shape[axis] for axis in axes}
        assert_reads_as(rng, MergedArray(stored, "n", lengths), repeated.reshape(-1, *repeated.shape[len(lengths) :]))


@pytest.mark.parametrize(
    ("stored", "start", "stop", "wanted"),
    [
        (range(0, 360, 45), -50, 50, [315, 0, 45]),
        (range(0, 360, 45), 310, 410, [315, 0, 45]),
        (range(-180, 180, 45), 100, 230, [135, -180, -135]),
        (range(-180, 180, 45), 0, 360, [0, 45, 90, 135, -180, -135, -90, -45]),
        (range(230, 310, 10), -110, -100, [250, 260]),
        (range(230, 310, 10), 260, 250, [250, 260]),
        (range(315, -45, -45), 100, 40, [90, 45]),
    ],
)
def test_a_range_of_longitudes_finds_its_region_however_the_file_counts(stored, start, stop, wanted):
    data = era5(steps=2).assign_coords(longitude=list(stored))
    reader = open_reader(data, fields=["t2m"], select={"longitude": {"start": start, "stop": stop}})
    assert reader.coords["longitude"].tolist() == wanted
    assert np.array_equal(reader[1][0]["t2m"], data.t2m[1].sel(longitude=wanted))


def test_a_range_that_may_go_either_way_round_the_earth_is_refused():
    with pytest.raises(dp.DataError, match=r"either way round.*start of -50"):
        open_reader(era5(steps=2), fields=["t2m"], select={"longitude": {"start": 310, "stop": 50}})


@pytest.mark.parametrize("chunk", [1, 2, 3, 7])
@pytest.mark.parametrize("suffix", [".zarr", ".nc"])
def test_entries_that_lie_apart_are_read_from_chunks_of_any_length(tmp_path, suffix, chunk):
    values = np.arange(4 * 7 * 4000, dtype="f4").reshape(4, 7, 4000)
    encoding = {"chunks": (2, chunk, 4000)} if suffix == ".zarr" else {"chunksizes": (2, chunk, 4000), "zlib": True}
    path = saved(xr.Dataset({"u": (("time", "z", "x"), values)}), tmp_path / f"a{suffix}", encoding={"u": encoding})
    reader = open_reader(path, select={"z": [0, 3, 5, 6]}, crop=dp.Crop([2], axes=["z"]))
    for batch, metadata in dp.DataLoader(reader, 4, collate_metadata=True):
        wanted = [values[t, [0, 3, 5, 6]][item["crop_start"][0] :][:2] for t, item in enumerate(metadata)]
        assert np.array_equal(batch["u"], wanted)
    assert np.array_equal(open_reader(path, select={"z": [0, 3, 5, 6]})[3][0]["u"], values[3, [0, 3, 5, 6]])
