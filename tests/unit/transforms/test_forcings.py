"""Forcings and latitude weights equal their published formulas, on every kind of grid."""

import numpy as np
import pytest
import torch
import xarray as xr
from toys import frozen, write_hdf5
from weather_files import era5, saved

import datapipe as dp
from datapipe.base.field_names import flatten
from datapipe.readers import HDF5Reader, open_reader

NAMES = ["year_sin", "year_cos", "day_sin", "day_cos", "cos_zenith"]
WINDOW = {"inputs": 2, "axis": "time"}


def batch_of(reader, size=None, collate_fn=None, **options):
    dataset = dp.Dataset(reader, **options)
    with dp.DataLoader(dataset, size or len(reader), num_workers=0, collate_fn=collate_fn) as loader:
        return next(iter(loader))


def almanac(seconds, latitude, longitude):
    """The cosine of the sun's zenith angle by the Astronomical Almanac's short formulas, good to 0.01 degrees."""
    days = seconds / 86400 - 10957.5
    anomaly, tilt = np.radians(357.528 + 0.9856003 * days), np.radians(23.439 - 4e-7 * days)
    ecliptic = np.radians(280.460 + 0.9856474 * days + 1.915 * np.sin(anomaly) + 0.020 * np.sin(2 * anomaly))
    ascension = np.arctan2(np.cos(tilt) * np.sin(ecliptic), np.cos(ecliptic))
    declination = np.arcsin(np.sin(tilt) * np.sin(ecliptic))
    hour, latitude = np.radians(280.46061837 + 360.98564736629 * days + longitude) - ascension, np.radians(latitude)
    return np.maximum(np.sin(latitude) * np.sin(declination) + np.cos(latitude) * np.cos(declination) * np.cos(hour), 0)


def seconds_of(data):
    return (data.time - np.datetime64("1970-01-01")) / np.timedelta64(1, "s")


def test_the_sun_is_right_to_a_hundredth_over_three_centuries(tmp_path):
    times = np.sort(np.random.default_rng(0).integers(-120 * 365 * 24, 180 * 365 * 24, 3000)).astype("M8[h]")
    coords = {"time": np.unique(times), "lat": np.linspace(90, -90, 13), "lon": np.arange(-180, 180, 30)}
    data = xr.Dataset({"t": (list(coords), np.zeros([len(v) for v in coords.values()], "f4"))}, coords)
    reader = open_reader(saved(data, tmp_path / "a.nc"), fields=["t"], dates=True)
    found = batch_of(reader, transforms=dp.Forcings(reader, ["cos_zenith"]))["cos_zenith"]
    assert found.dtype == torch.float32 and found.min() == 0
    np.testing.assert_allclose(found, almanac(seconds_of(data), data.lat, data.lon).transpose(*coords), atol=0.01)


@pytest.mark.parametrize(
    ("calendar", "year"),
    [("standard", 365.24219), ("noleap", 365), ("366_day", 366), ("360_day", 360), ("julian", 365.25)],
)
def test_the_phases_are_graphcasts_in_the_calendars_own_year(tmp_path, calendar, year):
    data = era5("2300-02-27", 6, "7h", calendar if calendar != "standard" else "gregorian")[["t2m"]]
    reader = open_reader(saved(data, tmp_path / "a.nc"), fields=["t2m"], dates=True, time_window=WINDOW)
    batch = batch_of(reader, transforms=dp.Forcings(names=NAMES))
    cftime = pytest.importorskip("cftime")
    days = cftime.date2num(data.time.values, "hours since 1970-01-01", calendar) / 24
    phases = {"year": days / year, "day": days[:, None] + data.longitude.values / 360}
    for name in NAMES[:4]:
        expected = getattr(np, name[-3:])(2 * np.pi * phases[name[:-4]])
        np.testing.assert_allclose(batch["input", name][:, 1], expected[1:-1], atol=1e-7)
        np.testing.assert_allclose(batch["target", name][:, 0], expected[2:], atol=1e-7)
    # Late in February the south pole has day, and the north pole night.
    assert batch["input", "cos_zenith"][..., -1, :].mean() > batch["input", "cos_zenith"][..., 0, :].mean() > 0


def on_grid(kind):
    """The field "north" holds each cell's latitude, and "east" its longitude."""
    data, rng = era5(steps=4, frequency="5h", shape=(6, 6))[["t2m"]], np.random.default_rng(0)
    if kind == "longitude first":
        data = data.transpose("time", "longitude", "latitude")
    if kind in ("curvilinear", "moving"):
        dims, shape = (("y", "x"), (6, 6)) if kind == "curvilinear" else (("time", "y", "x"), (4, 6, 6))
        data = data.drop_vars(["latitude", "longitude"]).rename(latitude="y", longitude="x")
        data = data.assign_coords(
            latitude=(dims, rng.uniform(-90, 90, shape)), longitude=(dims, rng.uniform(0, 360, shape))
        )
    if kind == "cells":
        data = data.stack(cell=["latitude", "longitude"]).reset_index("cell")
    places = {"north": data.latitude, "east": data.longitude}
    return data.assign({name: own.broadcast_like(data.t2m).transpose(*data.t2m.dims) for name, own in places.items()})


@pytest.mark.parametrize("kind", ["regular", "longitude first", "curvilinear", "moving", "cells"])
@pytest.mark.parametrize("mode", [None, "random", "tiles"])
def test_forcings_follow_the_cells_of_any_grid_through_a_crop(tmp_path, kind, mode):
    data = on_grid(kind)
    axes = list(data.t2m.dims[1:])
    crop = mode and {"size": [4, 3][: len(axes)], "axes": axes, "mode": mode}
    path = saved(data, tmp_path / "a.nc")
    reader = open_reader(path, fields=["north", "east"], dates=True, time_window=WINDOW, crop=crop)
    steps = [dp.Forcings(names=NAMES), dp.Channels(fields=["north", "east"], extra=NAMES)]
    batch = batch_of(reader, transforms=steps)
    assert frozen(batch) == frozen(batch_of(reader, batch_transforms=steps))
    for part in ("input", "target"):
        north, east, _, _, day_sin, _, zenith = batch[part, "x"].numpy().swapaxes(0, 2).swapaxes(1, 2)
        seconds = batch[part, "date"].numpy()[(..., *[None] * len(axes))]
        np.testing.assert_allclose(zenith, almanac(seconds, north, east), atol=0.01)
        np.testing.assert_allclose(day_sin, np.sin(2 * np.pi * (seconds / 86400 + east / 360)), atol=1e-6)
    dataset = dp.Dataset(reader, transforms=steps[:1])
    assert {name: info.shape for name, info in dataset.schema.items()} == {
        name: value.shape for name, value in flatten(dataset[0][0]).items()
    }


@pytest.mark.parametrize("kind", [dp.PadCollator, dp.ConcatCollator])
@pytest.mark.parametrize("stage", ["transforms", "batch_transforms"])
def test_lists_of_cells_may_differ_in_length(tmp_path, kind, stage):
    for count in (5, 9):
        cells = on_grid("cells").isel(time=[count // 4], cell=slice(count)).drop_vars(["north", "east"])
        saved(cells, tmp_path / f"{count}.nc")
    readers = [open_reader(tmp_path / f"{count}.nc", fields=["t2m"], dates=True) for count in (5, 9)]
    steps = [dp.Forcings(names=NAMES), dp.Channels(fields=["t2m"], extra=NAMES, channels_last=True)]
    grouped = ["x" if stage == "transforms" else "t2m", "latitude", "longitude"]
    (batch,) = dp.DataLoader(dp.MultiDataset(*readers, **{stage: steps}), 2, collate_fn=kind(grouped), num_workers=0)
    rows = batch["x"][batch["point_mask", "points"]] if kind is dp.PadCollator else batch["x"]
    assert torch.equal(rows, torch.cat([dp.Dataset(reader, transforms=steps)[0][0]["x"] for reader in readers]))


@pytest.mark.parametrize("shape", [(3, 5), (4, 4)])
def test_values_stand_in_where_a_file_has_no_coordinates(tmp_path, shape):
    write_hdf5(tmp_path / "2018.h5", {"fields": np.zeros((3, 2, *shape), "f4")})
    window = {"inputs": 1, "axis": 0, "first_date": "name", "frequency": "6h"}
    north, east = np.linspace(90, -90, shape[0]), np.linspace(0, 300, shape[1])
    forcings = dp.Forcings(names=NAMES, latitude=north.tolist(), longitude=torch.tensor(east))
    steps = [forcings, dp.Channels(extra=NAMES, grid=[-2, -1])]
    target = batch_of(HDF5Reader(tmp_path / "2018.h5", time_window=window, dates=True), transforms=steps)["target"]
    expected = almanac(target["date"].numpy()[..., None, None], north[:, None], east)
    np.testing.assert_allclose(target["x"][:, :, -1], expected, atol=0.01)

    cropped = HDF5Reader(tmp_path / "2018.h5", time_window=window, dates=True, crop={"size": [2, 2, 2]})
    with pytest.raises(dp.DataError, match="Only coordinates that are fields follow a crop"):
        dp.Dataset(cropped, transforms=steps)


def test_of_two_grids_one_must_be_named(tmp_path):
    paths = {
        name: saved(era5(steps=2, shape=(n, n))[["t2m"]], tmp_path / f"{name}.nc") for name, n in [("lo", 2), ("hi", 4)]
    }
    for crop in (None, {"size": [2, 2], "axes": ["latitude", "longitude"], "coarser": {"lo": 2}}):
        reader = open_reader(paths, fields=["lo/t2m", "hi/t2m"], align="time", dates=True, crop=crop)
        with pytest.raises(dp.DataError, match="may be any of lo/latitude, hi/latitude"):
            dp.Forcings(reader, NAMES)
        sample = dp.Forcings(reader, NAMES, latitude="hi/latitude", longitude="hi/longitude")(reader[0][0])
        assert sample["cos_zenith"].shape == sample["hi", "t2m"].shape


def test_torch_computes_what_numpy_does(tmp_path, monkeypatch):
    reader = open_reader(saved(on_grid("longitude first"), tmp_path / "a.nc"), dates=True, time_window=WINDOW)
    expected = batch_of(reader, batch_transforms=dp.Forcings(names=NAMES))
    monkeypatch.setattr("datapipe.transforms.forcings.as_arrays", lambda *tensors: list(tensors))
    torch.testing.assert_close(flatten(batch_of(reader, batch_transforms=dp.Forcings(names=NAMES))), flatten(expected))


@pytest.mark.parametrize(
    ("reading", "options", "message"),
    [
        ({"dates": False}, {}, "dates=True"),
        ({}, {"names": ["cos_zenit"]}, "Did you mean 'cos_zenith'"),
        ({}, {"names": None}, "list the fields to add"),
        ({}, {"latitude": "north"}, "finds no latitude.*named north"),
        ({}, {"latitude": "longitude"}, "degrees from -90 to 90"),
        ({}, {"latitude": [0, 100]}, "degrees from -90 to 90"),
        ({}, {"names": ["year_sin"], "latitude": "lat"}, "does not depend on the latitude"),
    ],
)
def test_a_mistake_is_an_error_at_once(tmp_path, reading, options, message):
    reader = open_reader(saved(era5(steps=2), tmp_path / "a.nc"), fields=["t2m"], **{"dates": True} | reading)
    with pytest.raises(dp.DataError, match=f"Forcings: .*{message}"):
        dp.Forcings(reader, **{"names": NAMES} | options)


def test_a_mix_of_calendars_needs_forcings_for_each_member(tmp_path):
    paths = [saved(era5(steps=2, calendar=name), tmp_path / f"{name}.nc") for name in ("noleap", "360_day")]
    with pytest.raises(dp.DataError, match="give each member its own Forcings"):
        dp.MultiDataset(*[open_reader(path, dates=True) for path in paths], transforms=dp.Forcings(names=NAMES))


GAUSSIAN = np.degrees(np.arcsin(np.polynomial.legendre.leggauss(32)[0]))


@pytest.mark.parametrize(
    "latitudes", [np.linspace(-90, 90, 721), np.linspace(-89.75, 90, 720), np.linspace(-87.1875, 87.1875, 32), GAUSSIAN]
)
def test_a_global_grids_weights_reach_the_poles_in_either_direction(latitudes):
    areas = np.diff(np.sin(np.radians([-90, *(latitudes[1:] + latitudes[:-1]) / 2, 90])))
    np.testing.assert_allclose(dp.latitude_weights(latitudes), areas / areas.mean(), rtol=1e-6)
    assert torch.equal(dp.latitude_weights(latitudes[::-1]), dp.latitude_weights(latitudes.tolist()).flip(0))


@pytest.mark.parametrize("latitudes", [np.arange(58, 49.9, -0.25), np.arange(40, 81, 10), np.array([12])])
def test_a_regional_grid_ends_half_a_cell_out_so_its_weights_are_cosines(latitudes):
    cosines = np.cos(np.radians(latitudes))
    np.testing.assert_allclose(dp.latitude_weights(torch.tensor(latitudes)), cosines / cosines.mean(), rtol=1e-6)


@pytest.mark.parametrize("latitudes", [[], [0, 0, 10], [10, 30, 20], [[0, 1], [2, 3]], [0, 120], [0, np.nan], "lat", 3])
def test_weights_are_refused_for_what_are_no_rows_of_a_grid(latitudes):
    with pytest.raises(dp.DataError, match="latitude_weights"):
        dp.latitude_weights(latitudes)


@pytest.mark.parametrize("kind", ["regular", "curvilinear", "moving"])
@pytest.mark.parametrize("stage", ["transforms", "batch_transforms"])
def test_coordinates_that_were_normalized_are_refused_and_forcings_may_come_first(tmp_path, kind, stage):
    reader = open_reader(saved(on_grid(kind), tmp_path / "a.nc"), dates=True, time_window=WINDOW)
    stats = dp.compute_stats(reader)
    normalize, forcings = dp.Normalize(list(stats), stats=stats), dp.Forcings(names=["cos_zenith"])
    stages = {"transforms": [normalize], "batch_transforms": []}
    stages[stage].append(forcings)
    with pytest.raises(dp.DataError, match=r"the latitude 'latitude' has been normalized.*put Forcings before it"):
        batch_of(reader, **stages)
    found, plain = (batch_of(reader, transforms=steps) for steps in ([forcings, normalize], [forcings]))
    assert torch.equal(found["target", "cos_zenith"], plain["target", "cos_zenith"])


def test_shards_remember_that_their_coordinates_were_normalized(tmp_path):
    reader = open_reader(saved(on_grid("curvilinear"), tmp_path / "a.nc"), dates=True, time_window=WINDOW)
    dp.write_shards(dp.Dataset(reader, transforms=dp.Normalize(["longitude"], 180, 100)), tmp_path / "shards")
    with pytest.raises(dp.DataError, match="the longitude 'longitude' has been normalized"):
        dp.Forcings(open_reader(tmp_path / "shards"), ["day_sin"])
