"""Statistics by level, by cell, by area and of tendencies, against xarray."""

from pathlib import Path

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from weather import era5, saved

import datapipe as dp
from datapipe.readers import open_reader

FIXTURE = Path(__file__).parents[1] / "fixtures" / "stats-v2.json"
STATE, STATIC, GRID = ["temperature", "t2m", "sst"], ["orography", "land"], ["latitude", "longitude"]
DATA = era5()


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return saved(DATA, tmp_path_factory.mktemp("era5") / "era5.nc")


def windows(path, inputs=2, targets=1, *, window=None, fields=STATE + STATIC, **options):
    return open_reader(
        path, fields=fields, time_window=dp.TimeWindow(inputs, targets, axis="time", **window or {}), **options
    )


def changes(values, step="6h"):
    """xarray subtracts by date, so there is a change only where both frames exist."""
    values = values.astype("f8")
    return values - values.assign_coords(time=values.time + np.timedelta64(int(step[:-1]), "h"))


def assert_equal_to_xarray(found, values, deltas=None, kept=("level",), weights=None):
    kept = [dim for dim in kept if dim in values.dims]

    def reduced(array, statistic, weighed=True):
        array, dims = array.astype("f8"), [dim for dim in array.dims if dim not in kept]
        return getattr(array.weighted(weights) if weighed and weights is not None else array, statistic)(dims)

    expected = {"mean": reduced(values, "mean"), "std": reduced(values, "std")}
    expected |= {name: reduced(values, name, False) for name in ("min", "max", "count") if weights is None}
    if deltas is None:
        assert found.delta_mean is None and found.delta_std is None
    else:
        expected |= {"delta_mean": reduced(deltas, "mean"), "delta_std": reduced(deltas, "std")}
    for name, array in expected.items():
        np.testing.assert_allclose(getattr(found, name), array.transpose(*kept), rtol=1e-10, atol=1e-9, err_msg=name)


def test_the_forecasting_snippet_gives_what_xarray_does(tmp_path):
    data = era5("2018-12-29", 100, "1h")
    reader = windows(
        saved(data, tmp_path / "era5.zarr"),
        window={"step": "6h", "stride": "6h"},
        select={"level": [850, 500]},
        dates=True,
    )
    parts = dp.split(reader, {"train": ["1979", "2019"], "val": ["2019", None]}, by="time")
    stats = dp.compute_stats(parts["train"], STATE + STATIC, channel_axis="level", tendencies=True)
    train = data.sel(level=[850, 500], time=slice(None, "2018")).isel(time=slice(None, None, 6))
    assert (stats.samples, stats["temperature"].labels) == (12, {"level": [850, 500]})
    for name in STATE:
        assert_equal_to_xarray(stats[name], train[name], changes(train[name]))
    for name in STATIC:
        assert_equal_to_xarray(stats[name], train[name].expand_dims(time=12))

    sample, _ = dp.Dataset(parts["val"], transforms=dp.Normalize(STATE + STATIC, stats=stats))[0]
    over = ["time", *GRID]
    for name in STATE:
        scaled = (data[name].sel(time="2019-01-01T12") - train[name].mean(over)) / train[name].std(over)
        scaled = scaled.sel(level=[850, 500]) if "level" in scaled.dims else scaled
        np.testing.assert_allclose(sample["target", name][0], scaled, atol=1e-4)
    assert abs(sample["orography"].mean()) < 1e-5


def test_normalize_picks_levels_by_value_and_names_one_that_was_not_measured(path):
    stats = dp.compute_stats(windows(path, select={"level": [250, 500, 850]}), STATE, channel_axis="level")
    normalize = dp.Normalize(STATE, stats=stats)
    whole, some = (
        dp.Dataset(windows(path, select={"level": levels}), transforms=normalize)[3][0]["input", "temperature"]
        for levels in ([250, 500, 850], [850, 250])
    )
    assert torch.equal(some, whole[:, [2, 0]])
    with pytest.raises(dp.DataError, match=r"level 1000, which its statistics lack.*250, 500, 850"):
        dp.Dataset(windows(path), transforms=normalize)


def test_entries_are_picked_for_a_field_and_a_static_one_has_no_tendencies(path):
    stats = dp.compute_stats(windows(path), channel_axis="level", tendencies=True)
    schema = windows(path, select={"level": [1000, 500]}).schema
    picked = stats["temperature"].entries("delta_std", schema["target/temperature"])
    assert picked.shape == (2, 1, 1)
    assert picked.flatten().tolist() == [stats["temperature"].delta_std[place] for place in (3, 1)]
    with pytest.raises(dp.DataError, match="no delta_std of 'land'"):
        stats["land"].entries("delta_std", schema["land"])


@pytest.mark.parametrize("front", [(), (5,), (2, 3, 1)])
def test_a_prediction_with_plain_names_and_some_fields_gets_its_units_back(path, front):
    stats = dp.compute_stats(windows(path), channel_axis="level")
    reader, normalize = windows(path, select={"level": [850, 250]}), dp.Normalize(STATE + STATIC, stats=stats)
    scaled = dp.Dataset(reader, transforms=normalize)[0][0]["target", "temperature"][0]
    prediction = TensorDict(temperature=scaled.expand(*front, *scaled.shape), other=torch.ones(1))
    expected = DATA.temperature.sel(level=[850, 250])[2].values
    for restored in (normalize.inverse(prediction, schema=reader.schema), normalize.inverse(prediction)):
        np.testing.assert_allclose(restored["temperature"], np.broadcast_to(expected, (*front, 2, 6, 8)), rtol=1e-6)
        assert restored["other"] == 1
