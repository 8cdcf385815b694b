"""Whole weather jobs, in Python and from a config alone, equal the same work in xarray and resume on other ranks."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray as xr
from hydra.utils import instantiate
from omegaconf import OmegaConf
from weather_files import era5 as made_up
from weather_files import saved

import datapipe as dp
from datapipe.readers import ZarrReader, open_reader

STATE, STATIC = ["temperature", "geopotential", "t2m", "sst"], ["orography", "land"]
PERIODS = {"train": ["1979", "2019"], "val": ["2019", "2020"], "test": ["2020", None]}
FORCINGS = ["year_sin", "year_cos", "day_sin", "day_cos", "cos_zenith"]
NAMES = ["t2m", "sst", "orography"]
HOURS = np.timedelta64(1, "h")

FORECASTING = """
state: [temperature, geopotential, t2m, sst]
fields: [temperature, geopotential, t2m, sst, orography, land]
spec:
  _target_: datapipe.DataSpec
  _recursive_: false
  source: era5.zarr
  reader_options:
    fields: ${fields}
    select: {level: [500, 850]}
    dates: true
    time_window: {inputs: 2, targets: 1, axis: time, step: 6h, stride: 6h}
  splits: {train: ["1979", "2019"], val: ["2019", "2020"], test: ["2020", null]}
  windows: {train: {targets: 3}}
  normalize: {input_keys: "${fields}", channel_axis: level, tendencies: true}
  normalized_transforms:
    - {_target_: datapipe.FillNaN, input_keys: [sst], mask_key: ocean}
    - {_target_: datapipe.Forcings, names: [year_sin, year_cos, day_sin, day_cos, cos_zenith]}
    - _target_: datapipe.Channels
      fields: ${state}
      extra: [orography, land, year_sin, year_cos, day_sin, day_cos, cos_zenith]
      grid: [latitude, longitude]
  loader: {batch_size: 8, shuffle: false, collate_metadata: true}
"""
DOWNSCALING = """
_target_: datapipe.readers.open_reader
path: {lo: era5.zarr, hi: hrrr/*.nc}
align: time
crop: {size: [8, 8], axes: [y, x], coarser: {lo: 4}}
"""
PRETRAINING = """
members:
  _target_: datapipe.MultiDataset
  _args_:
    - {_target_: datapipe.Dataset, reader: 0.nc, transforms: "${channels}"}
    - {_target_: datapipe.Dataset, reader: 1.nc, transforms: "${channels}"}
    - {_target_: datapipe.Dataset, reader: 2.nc, transforms: "${channels}"}
channels: {_target_: datapipe.Channels, vocabulary: [t2m, sst, orography]}
order: {_target_: datapipe.BySource, shares: [2, 1, 1]}
loader: {_target_: datapipe.DataLoader, dataset: "${members}", batch_size: 8, shuffle: "${order}", steps_per_epoch: 12}
"""


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    """Steps of 3 hours around two new years, a finer series that overlaps them in part, and three unlike data sets."""
    folder = tmp_path_factory.mktemp("archive")
    data = made_up(steps=160, frequency="3h")
    data["time"] = np.r_[
        tuple(np.datetime64(day, "ns") + 3 * HOURS * np.arange(80) for day in ("2018-12-25", "2019-12-29"))
    ]
    data = data.transpose("time", "level", "longitude", "latitude")
    saved(data, folder / "era5.zarr")
    times = np.datetime64("2018-12-24", "ns") + 2 * HOURS * np.arange(96)
    rain = np.random.default_rng(0).random((96, 32, 24), "f4")
    fine = xr.Dataset({"rain": (("time", "y", "x"), rain)}, {"time": times, "y": np.arange(32.0), "x": np.arange(24.0)})
    for number, start in enumerate((0, 48)):
        saved(fine.isel(time=slice(start, start + 48)), folder / "hrrr" / f"{number}.nc")
    members = []
    for number, (fields, shape) in enumerate([(["t2m"], (4, 4)), (["sst", "t2m"], (2, 6)), (["sst"], (3, 3))]):
        members.append(made_up(steps=10 + number, shape=shape, seed=number)[fields].fillna(0).reset_coords(drop=True))
        saved(members[-1], folder / f"{number}.nc")
    return folder, data, fine, members


@pytest.fixture(autouse=True)
def in_archive(archive, monkeypatch):
    monkeypatch.chdir(archive[0])


def forecasting(rollout=3):
    state, static = STATE, STATIC
    window = dp.TimeWindow(2, 1, axis="time", step="6h", stride="6h")
    era5 = ZarrReader("era5.zarr", fields=state + static, select={"level": [500, 850]}, dates=True, time_window=window)
    parts = dp.split(era5, PERIODS, by="time")
    stats = dp.compute_stats(parts["train"], state + static, channel_axis="level", tendencies=True)
    forcings = dp.Forcings(era5, FORCINGS)
    channels = dp.Channels(era5, state, extra=static + forcings.names, grid=["latitude", "longitude"])
    normalize = dp.Normalize(state + static, stats=stats)
    steps = [normalize, dp.FillNaN(["sst"], mask_key="ocean"), forcings, channels]
    train = dp.Dataset(parts["train"].with_window(targets=rollout), transforms=steps)
    return train, dp.Dataset(parts["test"], transforms=steps), channels, normalize


def forecasting_by_config():
    data = instantiate(OmegaConf.create(FORECASTING).spec).build()
    return data.train.dataset, data.test.dataset, data.channels, data.normalize


def downscaling():
    crop = dp.Crop((8, 8), axes=["y", "x"], coarser={"lo": 4})
    return open_reader({"lo": "era5.zarr", "hi": "hrrr/*.nc"}, align="time", crop=crop)


def downscaling_by_config():
    return instantiate(OmegaConf.create(DOWNSCALING))


def pretraining(size=8, **options):
    readers = [open_reader(f"{number}.nc") for number in range(3)]
    mixed = dp.MultiDataset(*[dp.Dataset(r, transforms=[dp.Channels(r, vocabulary=NAMES)]) for r in readers])
    return dp.DataLoader(mixed, size, shuffle=dp.BySource([2, 1, 1]), steps_per_epoch=12, **options)


def pretraining_by_config(size=8, **options):
    return instantiate(OmegaConf.create(PRETRAINING).loader, batch_size=size, **options)


@pytest.mark.parametrize("job", [forecasting, forecasting_by_config])
def test_forecasting_batches_equal_xarrays(archive, job):
    train, _, channels, _ = job()
    frames = archive[1].sel(level=[500, 850], time=slice(None, "2018")).isel(time=slice(None, None, 2)).astype("f8")
    others = {name: [dim for dim in frames[name].dims if dim != "level"] for name in frames}
    scaled = frames.map(lambda field: (field - field.mean(others[field.name])) / field.std(others[field.name])).fillna(
        0
    )
    days = (frames.time - np.datetime64("1970-01-01")) / (24 * HOURS)
    year, day = 2 * np.pi * days / 365.24219, 2 * np.pi * (days % 1 + frames.longitude / 360)
    planes = [scaled[name].sel(level=level, drop=True) for name in STATE[:2] for level in (500, 850)]
    planes += [*(scaled[name] for name in STATE[2:] + STATIC), np.sin(year), np.cos(year), np.sin(day), np.cos(day)]
    wanted = np.stack([plane.transpose("time", "latitude", "longitude") for plane in xr.broadcast(*planes)], 1)

    (batch,) = dp.DataLoader(train, 100)

    windows = torch.cat([batch["input", "x"], batch["target", "x"]], 1)
    assert channels.names[:2] == ["temperature_500", "temperature_850"] and channels.names[-1] == "cos_zenith"
    assert windows.shape == (len(wanted) - 4, 5, 13, 6, 8)
    np.testing.assert_allclose(windows[:, :, :-1], [wanted[t : t + 5] for t in range(len(windows))], atol=2e-5)


@pytest.mark.parametrize("job", [forecasting, forecasting_by_config])
def test_a_perfect_forecast_comes_back_as_the_archive(archive, job):
    _, test, channels, normalize = job()
    batches = dp.DataLoader(test, 8, collate_metadata=True)
    parts = [
        dp.to_xarray(batch["target", "x"][:, :, :6], metadata, test.reader, channels=channels, normalize=normalize)
        for batch, metadata in batches
    ]
    forecast = xr.concat(parts, "time")
    assert forecast.time.values[0] == np.datetime64("2020-01-01T06") and forecast.sizes["time"] == len(test)
    wanted = archive[1].sel(level=[500, 850], time=forecast.time + forecast.prediction_timedelta)
    for name in STATE:
        known = wanted[name].transpose(*forecast[name].dims).values
        np.testing.assert_allclose(forecast[name].values[~np.isnan(known)], known[~np.isnan(known)], rtol=1e-5)
        assert forecast[name].attrs["units"] == wanted[name].attrs["units"]


def test_a_forecast_from_a_specs_shards_comes_back_through_its_readers(archive, tmp_path):
    spec = instantiate(OmegaConf.create(FORECASTING).spec)
    spec.materialize.path, spec.windows = str(tmp_path), {"test": {"targets": 2, "lead": "12h"}}
    with spec.build() as data:
        batch, metadata = next(iter(data.test))
        back = {"channels": data.channels, "normalize": data.normalize}
        forecast = dp.to_xarray(batch["target", "x"], metadata, data.readers["test"], **back)
    assert data.test.backend == "shards" and (forecast.prediction_timedelta / HOURS).values.tolist() == [12, 18]
    wanted = archive[1].t2m.rename(time="valid_time").sel(valid_time=forecast.valid_time)
    np.testing.assert_allclose(forecast.t2m, wanted, rtol=1e-5)


@pytest.mark.parametrize("job", [downscaling, downscaling_by_config])
def test_downscaling_patches_equal_xarrays(archive, job):
    coarse, fine = xr.align(archive[1], archive[2], exclude=["level"])
    pairs = job()
    assert len(pairs) == coarse.sizes["time"] == 28
    for step, (data, metadata) in enumerate(pairs[index] for index in range(len(pairs))):
        y, x = metadata["crop_start"]
        assert np.array_equal(data["hi", "rain"], fine.rain[step, y : y + 8, x : x + 8])
        assert np.array_equal(data["lo", "t2m"], coarse.t2m[step, y // 4 : y // 4 + 2, x // 4 : x // 4 + 2])


@pytest.mark.parametrize("job", [pretraining, pretraining_by_config])
def test_each_pretraining_step_equals_one_members_samples(archive, job):
    seen = set()
    for batch, metadata in job(collate_metadata=True):
        (member,) = {item["dataset_index"] for item in metadata}
        wanted = archive[3][member].to_dataarray().isel(time=[item["index"] for item in metadata])
        assert [NAMES[number] for number in batch["channel_ids"][0]] == wanted["variable"].values.tolist()
        assert np.array_equal(batch["x"], wanted.transpose("time", ...))
        seen.add(member)
    assert seen == {0, 1, 2}


def test_the_manuals_specs_give_packed_batches():
    page = (Path(__file__).parents[2] / "docs/integrations/specs.md").read_text()
    forecasts, mix = (dp.DataSpec.from_yaml(text) for text in re.findall(r"```yaml\n(.*?)```", page, re.DOTALL))
    with forecasts.build() as data:
        assert next(iter(data.test))[0]["target", "x"].shape == (8, 4, 6, 8, 6)
    with mix.build() as data:
        assert [batch["x"].shape for batch in data.val] == [(2, 1, 4, 4), (2, 2, 2, 6)]


def shuffled(source):
    return lambda size, **ranks: dp.DataLoader(source, size, shuffle=True, drop_last=True, **ranks)


@pytest.mark.parametrize(
    ("make", "key"),
    [
        (lambda: shuffled(forecasting()[0]), ("target", "x")),
        (lambda: shuffled(forecasting_by_config()[0]), ("target", "x")),
        (lambda: shuffled(forecasting()[1]), ("input", "x")),
        (lambda: shuffled(downscaling()), ("hi", "rain")),
        (lambda: shuffled(downscaling_by_config()), ("lo", "t2m")),
        (lambda: pretraining, "x"),
        (lambda: pretraining_by_config, "x"),
    ],
)
def test_each_job_resumes_exactly_on_another_number_of_ranks(make, key):
    loader_of = make()
    with loader_of(6) as unbroken:
        wanted = [sorted(batch[key].flatten(1).tolist()) for batch in unbroken]
    with loader_of(3, rank=0, world_size=2) as first:
        next(iter(first))
        state = json.dumps(first.state_dict())
    ranks = []
    for rank in range(3):
        with loader_of(2, rank=rank, world_size=3) as loader:
            loader.load_state_dict(json.loads(state))
            ranks.append([batch[key] for batch in loader])
    assert len(wanted) > 2
    assert [sorted(torch.cat(step).flatten(1).tolist()) for step in zip(*ranks, strict=True)] == wanted[1:]
