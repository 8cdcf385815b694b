"""Statistics by level, by cell, by area and of tendencies, against xarray."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray as xr
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf
from tensordict import TensorDict
from weather_files import era5, saved

import datapipe as dp
from datapipe.readers import XarrayReader, open_reader
from datapipe.readers.zarr.chunks import Chunks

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


@pytest.mark.parametrize("stage", ["transforms", "batch_transforms"])
def test_a_map_is_nan_over_land_and_follows_the_grid_into_another_order(path, tmp_path, stage):
    axes = OmegaConf.create(["level", "longitude", "latitude"])
    stats = dp.compute_stats(windows(path), STATE, channel_axis=axes, tendencies=True, output=tmp_path / "maps.json")
    for name in STATE:
        assert_equal_to_xarray(stats[name], DATA[name], changes(DATA[name]), kept=list(axes))
    assert np.isnan(stats["sst"].mean).any() and dp.Stats.load(tmp_path / "maps.json") == stats

    turned = DATA[STATE].transpose("time", "longitude", "level", "latitude").isel(latitude=slice(None, 1, -1))
    normalize = dp.Normalize(STATE, stats_file=tmp_path / "maps.json")
    dataset = dp.Dataset(XarrayReader(turned, fields=STATE, sample_axis="time"), **{stage: normalize})
    (batch,) = dp.DataLoader(dataset, 40)
    for name, values in turned.astype("f8").items():
        np.testing.assert_allclose(batch[name], (values - values.mean("time")) / values.std("time"), atol=1e-5)
        np.testing.assert_allclose(normalize.inverse(batch)[name], values, rtol=1e-6)


def test_a_map_is_refused_for_a_patch_whose_place_it_cannot_know(path):
    normalize = dp.Normalize("t2m", stats=dp.compute_stats(windows(path), "t2m", channel_axis=GRID))
    with pytest.raises(dp.DataError, match="after a crop"):
        dp.Dataset(windows(path, crop=dp.Crop((2, 2), axes=GRID)), transforms=normalize)


def test_weights_are_lined_up_by_name_on_a_square_grid_and_nan_counts_for_nothing():
    data = era5(shape=(4, 4))[STATE]
    area = xr.DataArray(np.arange(16.0).reshape(4, 4), dims=GRID[::-1]).where(lambda area: area != 5)
    data = data.assign(area=area, co2=data.t2m.mean(GRID))
    reader = XarrayReader(data, time_window=dp.TimeWindow(1, 1, axis="time"))
    stats = dp.compute_stats(reader, [*STATE, "co2"], channel_axis="level", tendencies=True, weights="area")
    for name in STATE:
        assert_equal_to_xarray(stats[name], data[name], changes(data[name]), weights=area.fillna(0))
    assert_equal_to_xarray(stats["co2"], data.co2, changes(data.co2))
    assert stats["t2m"].count == 40 * 14
    by_key = dp.compute_stats(reader, STATE, tendencies=True, weights=OmegaConf.create({"t2m": "area"}))
    assert by_key["t2m"] == stats["t2m"]
    assert_equal_to_xarray(by_key["sst"], data.sst, changes(data.sst))


@pytest.mark.parametrize("name", ["latitude", "lat"])
def test_latitude_weighs_each_row_by_its_area_though_the_latitudes_are_a_field_too(name):
    data = DATA[STATE].transpose(..., "longitude", "latitude").assign(co2=DATA.t2m.mean(GRID)).rename(latitude=name)
    areas = np.sin(np.radians(data[name] + 15)) - np.sin(np.radians(data[name] - 15))
    areas = (areas / areas.mean()).astype("f4").astype("f8")
    reader = XarrayReader(data, time_window=dp.TimeWindow(2, 1, axis="time"))
    stats = dp.compute_stats(reader, [*STATE, "co2"], channel_axis="level", tendencies=True, weights="latitude")
    for field in STATE:
        assert_equal_to_xarray(stats[field], data[field], changes(data[field]), weights=areas)
    assert_equal_to_xarray(stats["co2"], data.co2, changes(data.co2))


def test_a_mask_that_varies_in_time_is_taken_from_each_frame():
    data = DATA[["t2m"]].assign(warm=DATA.t2m > 280)
    reader = XarrayReader(data, time_window=dp.TimeWindow(2, 1, axis="time"))
    found, warm = (
        dp.compute_stats(reader, tendencies=True, masks={"t2m": "warm"}, keys="t2m"),
        data.t2m.where(data.warm),
    )
    assert_equal_to_xarray(found["t2m"], warm, changes(warm))


@settings(max_examples=20)
@given(
    absent=st.sets(st.integers(1, 28), max_size=2),
    cuts=st.sets(st.integers(1, 29), min_size=2, max_size=2),
    lengths=st.tuples(*[st.integers(1, 3)] * 3, st.integers(0, 2)),
    by_time=st.booleans(),
    batch_size=st.integers(1, 5),
)
def test_each_frame_counts_once_and_no_change_crosses_a_gap_a_split_or_a_trajectory(
    absent, cuts, lengths, by_time, batch_size
):
    hours, (step, stride, inputs, targets), (stop, start) = sorted({*range(30)} - absent), lengths, sorted(cuts)
    times = np.datetime64("2020-01-01T00") + np.arange(30).astype("m8[h]")
    u = xr.DataArray(np.random.default_rng(0).random((2, 30)), {"time": times}, ("run", "time"))
    distances = {"step": f"{step}h", "stride": f"{stride}h"} if by_time else {"step": step, "stride": stride}
    window = dp.TimeWindow(inputs, targets, axis="time", **distances)
    data = xr.Dataset({"u": u, "hour": ("time", np.arange(30))}).isel(time=hours)
    try:
        periods = [[None, str(times[stop])], [str(times[start]), None]]
        part = dp.split(XarrayReader(data, sample_axis="run", time_window=window), {"train": periods})["train"]
    except dp.DataError:
        assume(False)
    held = {hour for sample, _ in part for own in window.lengths for hour in sample[own, "hour"].tolist()}
    pairs = [
        (hour - step, hour)
        for hour in held
        if hour - step in held and (hour < stop) == (hour - step < stop)
        if by_time or absent.isdisjoint(range(hour - step, hour))
    ]
    if not pairs:
        with pytest.raises(dp.DataError, match="one step apart"):
            dp.compute_stats(part, "u", tendencies=True)
        return
    found = dp.compute_stats(part, "u", tendencies=True, batch_size=batch_size, num_workers=0)["u"]
    deltas = xr.DataArray([u.values[:, after] - u.values[:, before] for before, after in pairs])
    assert_equal_to_xarray(found, u.isel(time=sorted(held)), deltas)


def test_each_frame_of_a_split_is_read_once_and_no_other(tmp_path, monkeypatch):
    store = saved(DATA[["t2m"]], tmp_path / "era5.zarr", encoding={"t2m": {"chunks": (1, 6, 8)}})
    part = dp.split(windows(store, 3, 2, fields=["t2m"]), {"train": [None, "2019"]})["train"]
    fetched, fetch = [], Chunks._fetch
    monkeypatch.setattr(Chunks, "_fetch", lambda self, cells: fetched.extend(cells) or fetch(self, cells))
    dp.compute_stats(part, tendencies=True, batch_size=5)
    assert sorted(cell[0] for cell in fetched if len(cell) == 3) == list(range(12))


@pytest.mark.parametrize("layout", ["one file", "a file a sample", "yearly files", "aligned"])
def test_tendencies_skip_a_missing_step_in_every_layout(tmp_path, layout):
    data = DATA[["t2m", "orography"]].isel(time=[8, 9, 10, 11, 12, 14, 15])
    if layout == "one file":
        reader = open_reader(saved(data, tmp_path / "a.nc"), sample_axis="time")
    elif layout == "a file a sample":
        files = [saved(data.isel(time=step), tmp_path / f"{step}.nc") for step in range(7)]
        reader = open_reader(files, fields=list(data), static_fields=["orography"])
    elif layout == "yearly files":
        files = [saved(own, tmp_path / f"{year}.nc") for year, own in data.groupby("time.year")]
        reader = windows(files, 1, 1, window={"across_files": True}, fields=list(data))
    else:
        parts = {"a": saved(data[["t2m"]], tmp_path / "a.nc"), "b": saved(data[["orography"]], tmp_path / "b.nc")}
        reader = dp.Dataset(
            open_reader(parts, align="time"), transforms=dp.Rename({"a/t2m": "t2m", "b/orography": "orography"})
        )
    stats = dp.compute_stats(reader, list(data), tendencies=True)
    assert_equal_to_xarray(stats["t2m"], data.t2m, changes(data.t2m))
    assert stats["orography"].delta_std is None


@pytest.mark.parametrize("batch_size", [1, 8])
def test_a_frame_of_another_shape_is_an_error_that_names_its_file(tmp_path, batch_size):
    for step, size in enumerate([3, 3, 4]):
        np.savez(tmp_path / f"{step}.npz", u=np.ones(size))
    reader = open_reader(tmp_path, time_window=dp.TimeWindow(1, 0, across_files=True), on_mismatch="ignore")
    with pytest.raises(dp.DataError, match=r"2\.npz.*'input/u' has the shape \(1, 4\), and \(1, 3\) a step before"):
        dp.compute_stats(reader, tendencies=True, batch_size=batch_size)


def test_months_of_different_lengths_are_one_step_apart():
    data = era5("2019-01-01", 14, "MS", calendar="noleap")[["t2m"]]
    found = dp.compute_stats(XarrayReader(data, fields=["t2m"], sample_axis="time"), tendencies=True)
    assert_equal_to_xarray(found["t2m"], data.t2m, data.t2m.astype("f8").diff("time"))


@pytest.mark.parametrize(
    "options",
    [
        {"crop": dp.Crop((3, 3), axes=GRID)},
        {"crop": dp.Crop((4, 4), axes=GRID, mode="tiles", overlap=2)},
        {"coordinated_subsampling": {"n_points": 2, "target_keys": ["t2m"]}},
    ],
)
def test_tendencies_take_whole_frames_in_place_of_random_patches_and_tiles(path, options):
    part = dp.split(windows(path, fields=["t2m"], **options), {"train": [None, "2019"]})["train"]
    before, train = part[3][0], DATA.t2m.sel(time="2018")
    assert_equal_to_xarray(dp.compute_stats(part, tendencies=True)["t2m"], train, changes(train))
    assert (part[3][0] == before).all()


def test_tendencies_keep_a_central_crop(path):
    reader, inner = windows(path, crop=dp.Crop((2, 4), axes=GRID, mode="center")), DATA.t2m[:, 2:4, 2:6]
    assert_equal_to_xarray(dp.compute_stats(reader, "t2m", tendencies=True)["t2m"], inner, changes(inner))


def test_tendencies_of_packed_and_normalized_channels_are_the_fields_own_in_deviations(path):
    reader = windows(path, select={"level": [850, 500]}, dates=True)
    stats = dp.compute_stats(reader, STATE, channel_axis="level", tendencies=True)
    channels = dp.Channels(reader, STATE)
    packed = dp.Dataset(reader, transforms=[dp.Normalize(STATE, stats=stats), channels])
    found = dp.compute_stats(packed, "x", channel_axis="channel", tendencies=True)["x"]
    assert found.labels == {"channel": ["temperature_850", "temperature_500", "t2m", "sst"]}
    expected = channels.vector(stats, "delta_std") / channels.vector(stats, "std")
    np.testing.assert_allclose(found.delta_std, expected, rtol=1e-5)


def test_a_mix_has_each_members_transforms_and_no_change_between_members(path):
    mix = dp.MultiDataset(windows(path), dp.Dataset(windows(path), transforms=dp.Scale("t2m", 2)))
    both = xr.concat([DATA.t2m, DATA.t2m * 2], "member")
    assert_equal_to_xarray(dp.compute_stats(mix, "t2m", tendencies=True)["t2m"], both, changes(both))


def test_a_mix_of_other_levels_gets_a_warning(path):
    mix = dp.MultiDataset(*(windows(path, select={"level": levels}) for levels in ([500, 850], [850, 500])))
    with pytest.warns(UserWarning, match="one dataset has 500, 850 there and another 850, 500"):
        dp.compute_stats(mix, "temperature", channel_axis="level")


def _measured(path, **options):
    axes = {"temperature": "level", "sst": GRID}
    reader = windows(path, window={"step": 2})
    return dp.compute_stats(reader, channel_axis=axes, tendencies=True, weights="orography", **options)


def _rank(rank, path, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=3)
    _measured(path, output=folder / "shared.json")
    torch.distributed.destroy_process_group()


def test_ranks_workers_and_batch_size_change_no_bit_of_the_tendencies(path, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if Path("/sys/class/net/lo").exists() else "lo0")
    monkeypatch.setattr("datapipe.stats.compute._BLOCKS", 14)
    alone = _measured(path, num_workers=0, batch_size=1)
    assert _measured(path, batch_size=7) == _measured(path, backend="torch", num_workers=2, batch_size=3) == alone
    torch.multiprocessing.start_processes(_rank, (path, tmp_path), nprocs=3, start_method="fork")
    assert ((shared := dp.Stats.load(tmp_path / "shared.json")), shared.samples) == (alone, 40)


def test_the_maps_of_finished_blocks_are_not_all_kept():
    data = xr.Dataset({"u": (("time", "y", "x"), np.ones((256, 32, 32), "f4"))})
    reader, one_summary = XarrayReader(data, sample_axis="time"), 5 * 8 * 32 * 32
    tracemalloc.start()
    try:
        dp.compute_stats(reader, channel_axis=["y", "x"], num_workers=0, batch_size=1)
        assert tracemalloc.get_traced_memory()[1] < 64 * one_summary
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("stored", [False, True])
def test_a_spec_measures_what_compute_stats_does_and_keeps_each_setting_apart(path, tmp_path, stored):
    options = {"fields": STATE + STATIC, "time_window": {"inputs": 2, "axis": "time"}}
    train = dp.split(open_reader(path, **options), {"train": [None, "2019"]})["train"]
    for asked in [{}, {"tendencies": True}, {"tendencies": True, "weights": "orography"}]:
        asked["channel_axis"] = ["level"] if stored else "level"
        spec = dp.DataSpec(
            path,
            reader_options=options,
            splits={"train": [None, "2019"]},
            normalize={"input_keys": STATE, "cache_dir": tmp_path, **asked},
            materialize={"path": tmp_path / "shards" if stored else None},
            loader={"shuffle": False, "batch_size": 1, "num_workers": 0},
        )
        with dp.DataSpec.from_yaml(spec.to_yaml()).build() as data:
            assert data.stats == dp.compute_stats(train, STATE, **asked)
            restored = data.normalize.inverse(next(iter(data.train)))["target", "temperature"]
            np.testing.assert_allclose(restored[0, 0], DATA.temperature[2], rtol=1e-6)
    with pytest.raises(dp.DataError, match="tendencies has no effect with stats_file"):
        dp.DataSpec(path, normalize={"input_keys": STATE, "stats_file": "stats.json", "tendencies": True})


def with_targets(data):
    return data.set("residual", data["target", "t2m"] - data["input", "t2m"])


class Undated(dp.Reader):
    def __len__(self):
        return 2

    def _load_sample(self, index):
        return {"t2m": np.ones(2)}


MEMBERS = DATA[["t2m"]].expand_dims(member=2, axis=1)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (windows, {"channel_axis": "levle"}, "no dimension 'levle'"),
        (windows, {"channel_axis": ["latitude", "levle"]}, "no dimension 'levle'"),
        (windows, {"channel_axis": {"t2m": "level"}}, "no dimension 'level'"),
        (windows, {"channel_axis": ["longitude", -1]}, "twice"),
        (windows, {"channel_axis": []}, "is empty"),
        (windows, {"channel_axis": "time"}, "is the window's time"),
        (windows, {"keys": "target/t2m"}, "without their part"),
        (windows, {"weights": "aera"}, "'aera' is not a field"),
        (windows, {"weights": {"sst": "land"}}, "weights key 'sst'"),
        (windows, {"weights": {"t2m": np.ones(6)}}, "does not take numbers"),
        (windows, {"weights": {"t2m": "temperature"}}, "fits no axis"),
        (lambda path: dp.Dataset(windows(path), transforms=dp.Scale("land", -1)), {"weights": "land"}, "negative"),
        (lambda path: dp.Dataset(windows(path), transforms=dp.AddNoise("input/t2m", 1)), {}, "is random"),
        (lambda path: dp.Dataset(windows(path), transforms=with_targets), {}, "one whole frame at a time"),
        (lambda path: windows(path, 1, 0, window={"stride": 2}), {}, "no two of the samples' 20 frames"),
        (lambda path: open_reader(path, sample_axis=None), {}, "many time steps"),
        (lambda _: XarrayReader(MEMBERS, sample_axis=["time", "member"]), {}, "several samples have one date"),
        (lambda _: Undated(), {"tendencies": False, "weights": "latitude"}, "need a regular grid"),
        (
            lambda path: windows(path, crop=dp.Crop((2, 2), axes=GRID, mode="center")),
            {"weights": "latitude"},
            "after a crop",
        ),
        (lambda _: Undated(), {}, "Undated does not know which"),
    ],
)
def test_what_cannot_be_measured_is_explained(path, source, options, message):
    with pytest.raises(dp.DataError, match=message):
        dp.compute_stats(source(path), **{"keys": "t2m", "tendencies": True} | options)


def test_version_2_is_still_written_and_read(tmp_path):
    steps = np.array([0.0, 1, 4])
    fields = {"t": (("time", "level"), steps[:, None] * [3, 6]), "sst": (("time", "y", "x"), np.full((3, 1, 2), 7.0))}
    data = xr.Dataset(fields | {"height": 2.0}, {"level": [500, 850], "x": [0.5, 1.5]})
    data["sst"][:, 0, 1] = np.nan
    reader = XarrayReader(data, fields=list(data), time_window=dp.TimeWindow(1, 1, axis="time"))
    axes = {"t": "level", "sst": ["y", "x"]}
    stats = dp.compute_stats(reader, channel_axis=axes, tendencies=True, output=tmp_path / "new.json")
    assert json.loads((tmp_path / "new.json").read_text()) == json.loads(FIXTURE.read_text())
    assert dp.Stats.load(FIXTURE) == stats


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 2', '"version": 1', "'delta_mean'"),
        ("[500, 850]", "[500]", "labels for 'level'"),
        ('["y", "x"]', '["x"]', "a name or null for each"),
        ("[-2, -1]", "[-1, -1]", "channel_axis"),
        ('"delta_std": [3.0, 6.0]', '"delta_std": [3.0, null]', "finite number"),
        ('"delta_std": [3.0, 6.0]', '"delta_std": [3.0, -6.0]', "negative std"),
        ('"delta_std": [3.0, 6.0],', "", "lacks 'delta_std'"),
        ('"mean": [[7.0, null]]', '"mean": [[7.0], [null]]', "each channel"),
    ],
)
def test_a_damaged_file_of_version_2_is_an_error_that_names_it(tmp_path, old, new, message):
    (tmp_path / "s.json").write_text(FIXTURE.read_text().replace(old, new))
    with pytest.raises(dp.DataError, match=rf"s\.json: .*{message}"):
        dp.Stats.load(tmp_path / "s.json")
