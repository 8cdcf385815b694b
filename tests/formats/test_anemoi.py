"""Anemoi's stores have variables by name, dates and their own statistics."""

import numpy as np
import pytest
import zarr
from held_stores import VARIABLES, write_anemoi
from weather_files import era5

import datapipe as dp
from datapipe.readers import ZarrReader, open_reader

PAIRS = {"inputs": 1, "axis": "time"}


@pytest.fixture(scope="module", params=[True, False], ids=["named", "unnamed"])
def store(request, tmp_path_factory):
    return write_anemoi(tmp_path_factory.mktemp("anemoi") / "a.zarr", missing=[5], named=request.param)


def everything(reader, *transforms):
    with dp.DataLoader(dp.Dataset(reader, transforms=list(transforms)), 100) as loader:
        (batch,) = loader
    return batch


def test_variables_are_selected_by_name_in_the_order_given(store):
    reader = open_reader(store, fields=["data"], select={"variable": ["z_850", "2t"], "ensemble": 0})
    assert reader.coords["variable"].tolist() == ["z_850", "2t"]
    assert reader.schema["data"].dims == ("variable", "cell")
    assert reader.schema["data"].labels["variable"] == ("z_850", "2t")
    assert reader[3][0]["data"].tolist() == [[203] * 5, [3] * 5]


def test_an_absent_variable_is_an_error_that_lists_the_others(store):
    with pytest.raises(dp.DataError, match=r"z_50.*z_500"):
        ZarrReader(store, select={"variable": ["z_50"]})


@pytest.mark.parametrize("decode_cf", [None, True])
def test_zeros_are_values(store, decode_cf):
    sample, _ = ZarrReader(store, decode_cf=decode_cf)[0]
    assert sample["latitudes"][2] == sample["longitudes"][0] == sample["mean"][0] == sample["data"][0, 0, 0] == 0


def test_a_missing_date_is_no_sample(store):
    reader = ZarrReader(store, fields=["data"], dates=True)
    assert everything(reader)["data"][:, 0, 0, 0].tolist() == [0, 1, 2, 3, 4, 6, 7, 8, 9, 10, 11]
    assert reader.dates[4:6] == ["2020-01-02T00:00:00", "2020-01-02T12:00:00"] and reader.dropped == 1


def test_durations_find_frames_on_either_side_of_a_missing_date(store):
    reader = ZarrReader(store, fields=["data"], time_window=PAIRS | {"step": "12h"}, dates=True)
    batch = everything(reader)
    assert batch["input", "data"][:, 0, 0, 0, 0].tolist() == [0, 1, 2, 4, 6, 7, 8, 9]
    assert (batch["target", "date"] - batch["input", "date"]).unique().tolist() == [12 * 3600]
    assert batch["latitudes"][0].tolist() == [60, 30, 0, -30, -60]


def test_dates_select_and_split(store):
    reader = ZarrReader(store, fields=["data"], select={"time": {"start": "2020-01-02"}}, time_window=PAIRS)
    parts = dp.split(reader, {"train": [None, "2020-01-03"], "val": ["2020-01-03", None]})
    assert [everything(part)["input", "data"][:, 0, 0, 0, 0].tolist() for part in parts.values()] == [[6], [8, 9, 10]]


def test_stores_with_variables_in_other_orders_are_joined_by_name_or_refused(tmp_path):
    write_anemoi(tmp_path / "1.zarr", steps=4)
    write_anemoi(tmp_path / "2.zarr", VARIABLES[::-1], "2020-01-02", steps=4)
    options = {"fields": ["data"], "time_window": PAIRS | {"across_files": True}}
    reader = open_reader(tmp_path, select={"variable": ["2t", "lsm"]}, **options)
    assert everything(reader)["target", "data"][2:5, 0, :, 0, 0].tolist() == [[3, 303], [0, 300], [1, 301]]
    for select in (None, {"ensemble": 0}):
        with pytest.raises(dp.DataError, match=r"another order.*Name the variables in select"):
            open_reader(tmp_path, select=select, **options)


def test_aligned_stores_lose_the_missing_dates_of_each(tmp_path):
    parts = {name: write_anemoi(tmp_path / f"{name}.zarr", steps=5, missing=[n]) for name, n in [("a", 1), ("b", 3)]}
    reader = open_reader(parts, align="time", fields=["a/data", "b/data"], select={"variable": ["z_500"]})
    batch = everything(reader, dp.Normalize(**reader.normalization()))
    assert batch["a", "data"][:, 0, 0, 0].tolist() == batch["b", "data"][:, 0, 0, 0].tolist() == [0, 1, 2]


def test_name_to_index_names_the_variables(tmp_path):
    path = write_anemoi(tmp_path / "a.zarr", name_to_index={"lsm": 3, "2t": 0, "z_850": 2, "z_500": 1})
    del zarr.open_group(path).attrs["variables"]
    assert ZarrReader(path, fields=["data"], select={"variable": "z_850"})[0][0]["data"].tolist() == [[200] * 5]


def test_too_few_names_are_refused(tmp_path):
    zarr.open_group(path := write_anemoi(tmp_path / "a.zarr")).attrs["variables"] = ["2t"]
    with pytest.raises(dp.DataError, match=r"a\.zarr.*4 variables.*\['2t'\]"):
        ZarrReader(path)


@pytest.mark.parametrize("window", [None, PAIRS])
@pytest.mark.parametrize(
    ("select", "expected"),
    [
        (None, [2, 1, 2 / 3, 1 / 2]),
        ({"variable": ["lsm", "z_500"], "ensemble": 0}, [1 / 2, 1]),
        ({"variable": "z_500"}, [1]),
    ],
)
def test_normalization_scales_each_selected_variable_by_its_own_statistics(store, select, expected, window):
    reader = ZarrReader(store, fields=["data"], select=select, time_window=window)
    values = everything(reader, dp.Normalize(**reader.normalization()))[("input", "data") if window else "data"]
    np.testing.assert_allclose(values[2, ..., 0].ravel(), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "hours"),
    [
        ({}, 6),
        ({"time_window": PAIRS | {"step": 2}}, 12),
        ({"time_window": PAIRS | {"step": "24h"}}, 24),
        ({"time_window": PAIRS, "select": {"time": ["2020-01-01T00", "2020-01-01T12", "2020-01-02T00"]}}, 12),
    ],
)
def test_tendencies_are_those_over_the_readers_own_step(store, options, hours):
    select = {"variable": ["z_850", "2t"]} | options.get("select", {})
    found = ZarrReader(store, fields=["data"], **options | {"select": select}).normalization(tendencies=True, min_std=7)
    assert found["means"] == {"data": [2 * hours, 0]} and found["stds"] == {"data": [hours + 2, max(7, hours)]}


def test_tendencies_of_aligned_parts_are_those_between_the_common_dates(store):
    parts = {"a": store, "b": era5("2020-01-01", steps=4, frequency="12h")}
    reader = open_reader(parts, align="time", fields=["a/data", "b/t2m"], time_window=PAIRS)
    assert reader.normalization(tendencies=True)["stds"] == {"a/data": [12, 13, 14, 15]}


def test_a_step_without_stored_tendencies_is_an_error_that_lists_the_others(store):
    with pytest.raises(dp.DataError, match=r"a\.zarr.*over 18h.*6h, 12h, 1d.*compute_stats"):
        ZarrReader(store, fields=["data"], time_window=PAIRS | {"step": 3}).normalization(tendencies=True)


def test_variables_become_channels_and_come_back_by_name_in_physical_units(store):
    select = {"variable": ["z_500", "2t"], "ensemble": 0}
    reader = ZarrReader(store, fields=["data"], select=select, time_window=PAIRS, dates=True)
    normalize, forcings = dp.Normalize(**reader.normalization()), dp.Forcings(reader, ["cos_zenith"])
    channels = dp.Channels(reader, ["data"], extra=forcings.names, grid=["cell"])
    with dp.DataLoader(
        dp.Dataset(reader, transforms=[normalize, forcings, channels]), 2, collate_metadata=True
    ) as loader:
        batch, metadata = next(iter(loader))
    forecast = dp.to_xarray(batch["target", "x"], metadata, reader, channels=channels, normalize=normalize)
    assert channels.names == ["data_z_500", "data_2t", "cos_zenith"]
    assert forecast["data"].sel(variable="z_500").values[:, 0, 0].tolist() == [101, 102]


def test_normalization_is_refused_for_other_stores():
    with pytest.raises(dp.DataError, match=r"Anemoi.*compute_stats"):
        ZarrReader(zarr.create_array({}, data=np.zeros(3))).normalization()
