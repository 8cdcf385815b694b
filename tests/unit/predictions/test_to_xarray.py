"""Targets that go through `to_xarray` equal their source, as xarray reads it."""

import h5py
import numpy as np
import pytest
import torch
import xarray as xr
from example_runs import write_well
from tensordict import TensorDict
from weather_files import era5, iso, saved

import datapipe as dp
from datapipe.readers import open_reader

STATE, STATIC, GRID = ["temperature", "t2m"], ["orography"], ["latitude", "longitude"]
WINDOW = {"inputs": 2, "targets": 2, "axis": "time"}
HOURS = np.timedelta64(1, "h")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return saved(era5(), tmp_path_factory.mktemp("era5") / "era5.nc")


def batches(reader, size=3, transforms=None, **options):
    dataset = reader if isinstance(reader, dp.Dataset) else dp.Dataset(reader, transforms=transforms)
    with dp.DataLoader(dataset, size, collate_metadata=True, num_workers=0, **options) as loader:
        yield from loader


def first(*arguments, **options):
    return next(batches(*arguments, **options))


def truth(source, forecast):
    """The source at the forecast's dates."""
    wanted = forecast.time + forecast.prediction_timedelta if forecast.time.dtype.kind == "M" else forecast.valid_time
    return source[list(forecast)].rename(time="valid_time").sel(valid_time=wanted)


def test_the_targets_of_a_split_are_the_source_with_its_levels_dates_and_attributes(path):
    window = dp.TimeWindow(2, 3, axis="time", step="12h", lead="6h", stride="12h")
    reader = open_reader(path, fields=STATE + STATIC, select={"level": [850, 500]}, dates=True, time_window=window)
    test = dp.split(reader, {"train": [None, "2019-01-02"], "test": ["2019-01-02", None]})["test"]
    forecast = xr.concat([dp.to_xarray(batch, metadata, test) for batch, metadata in batches(test)], "time")

    assert forecast.temperature.dims == ("time", "prediction_timedelta", "level", *GRID)
    assert iso(forecast.time) == test.dates
    assert (forecast.prediction_timedelta / HOURS).values.tolist() == [6, 18, 30]
    xr.testing.assert_identical(forecast, truth(era5().sel(level=[850, 500]), forecast))


@pytest.mark.parametrize("calendar", ["standard", "proleptic_gregorian", "noleap", "all_leap", "360_day", "julian"])
@pytest.mark.parametrize("suffix", [".nc", ".zarr"])
def test_every_calendar_survives_being_written_and_opened(tmp_path, calendar, suffix):
    source = era5("2000-02-26", 8, "1D", calendar, shape=(2, 2))[["t2m"]]
    source.time.encoding["calendar"] = calendar
    reader = open_reader(saved(source, tmp_path / "source.nc"), time_window=WINDOW)
    forecast = dp.to_xarray(*first(reader, 5, shuffle=True), reader)
    with xr.open_dataset(
        saved(forecast, tmp_path / f"out{suffix}"), **{"consolidated": False} if suffix == ".zarr" else {}
    ) as opened:
        assert opened.time.encoding["calendar"] == calendar
        assert sorted(iso(opened.time)) == iso(source.time[1:6])
        assert (opened.prediction_timedelta / HOURS).values.tolist() == [24, 48]
        assert iso(opened.valid_time.sortby("time")[:, 1]) == iso(source.time[3:])
        np.testing.assert_array_equal(opened.t2m, truth(source, forecast).t2m)
        assert opened.t2m.attrs == source.t2m.attrs


def test_batches_are_appended_to_a_zarr_store(path, tmp_path):
    reader = open_reader(path, fields=["t2m"], time_window=WINDOW, select={"time": {"stop": "2018-12-30T06"}})
    for number, (batch, metadata) in enumerate(batches(reader, 1)):
        saved(dp.to_xarray(batch, metadata, reader), tmp_path / "out.zarr", append_dim="time" if number else None)
    with xr.open_zarr(tmp_path / "out.zarr", consolidated=False, chunks=None) as opened:
        assert iso(opened.time) == reader.dates
        xr.testing.assert_equal(opened, truth(era5(), opened))


def test_samples_without_a_window_lie_along_time(path):
    reader = open_reader(path, sample_axis="time", select={"level": 500})
    batch, metadata = first(reader, 4)
    source = era5().isel(time=slice(4)).sel(level=500)[STATE]
    xr.testing.assert_identical(dp.to_xarray(batch.select(*STATE, "time", "latitude"), metadata, reader), source)


def test_normalization_is_undone_level_by_level_in_float32(path):
    reader = open_reader(path, fields=STATE, time_window=WINDOW)
    normalize = dp.Normalize(STATE, stats=dp.compute_stats(reader, STATE, channel_axis="level"))
    again = dp.Normalize(["t2m"], 1.0, 2.0)
    batch, metadata = first(reader, transforms=[normalize, again])
    half = batch["target"].apply(lambda values: values.bfloat16().requires_grad_())
    forecast = dp.to_xarray(half, metadata, reader, normalize=[normalize, again])
    assert forecast.t2m.dtype == np.float32
    xr.testing.assert_allclose(forecast, truth(era5(), forecast), rtol=2e-3)


def test_the_result_shares_no_memory_with_the_prediction(path):
    reader = open_reader(path, fields=["t2m"], time_window=WINDOW)
    batch, metadata = first(reader)
    forecast = dp.to_xarray(batch["target", "t2m"], metadata, reader)
    batch["target", "t2m"].zero_()
    xr.testing.assert_equal(forecast, truth(era5(), forecast))


@pytest.mark.parametrize(("targets", "step"), [(1, 2), (0, 2), (0, "12h")])
@pytest.mark.parametrize("inputs", [1, 2])
def test_a_rollout_goes_on_past_the_window_at_its_step(path, inputs, targets, step):
    reader = open_reader(path, fields=["t2m"], time_window=dp.TimeWindow(inputs, targets, axis="time", step=step))
    forecast = dp.to_xarray(torch.zeros(3, 6, 8), reader[-1][1], reader)
    assert iso(forecast.time) == reader.dates[-1:]
    assert (forecast.prediction_timedelta / HOURS).values.tolist() == [12, 24, 36]
    assert (forecast.valid_time == forecast.time + forecast.prediction_timedelta).all()


def test_one_step_needs_no_axis(path):
    reader = open_reader(path, fields=STATE, time_window=WINDOW)
    batch, metadata = first(reader)
    forecast = dp.to_xarray(batch["target", "t2m"][:, 0].numpy(), metadata, reader, like="t2m")
    assert forecast.t2m.shape == (3, 1, 6, 8)
    xr.testing.assert_equal(forecast, truth(era5(), forecast))


def test_months_are_counted_in_steps_and_keep_their_true_dates(tmp_path):
    source = era5("2019-01-01", 8, "MS")[["t2m"]]
    reader = open_reader(saved(source, tmp_path / "months.nc"), time_window=WINDOW)
    sample, metadata = reader[0]
    forecast = dp.to_xarray(sample, metadata, reader)
    assert forecast.prediction_timedelta.values.tolist() == [1, 2]
    assert iso(forecast.valid_time) == ["2019-03-01T00:00:00", "2019-04-01T00:00:00"]
    with pytest.raises(dp.DataError, match=r"unevenly spaced.*with_window\(targets=3\)"):
        dp.to_xarray(torch.zeros(3, 6, 8), metadata, reader)


def test_the_ranks_together_give_each_date_once(path):
    reader = open_reader(path, fields=["t2m"], time_window=WINDOW, select={"time": {"stop": "2018-12-30"}})
    pieces = [
        dp.to_xarray(batch, metadata, reader)
        for rank in range(3)
        for batch, metadata in batches(reader, 2, rank=rank, world_size=3)
    ]
    assert sum(piece.sizes["time"] for piece in pieces) == len(reader) == 5
    (empty,) = [dp.to_xarray(*pair, reader) for pair in batches(reader, 1, rank=5, world_size=6)]
    assert empty.t2m.shape == (0, 2, 6, 8)
    forecast = xr.concat([*pieces, empty], "time").sortby("time")
    assert iso(forecast.time) == reader.dates
    xr.testing.assert_equal(forecast, truth(era5(), forecast))


@pytest.mark.parametrize(
    "collate",
    [
        torch.utils.data.default_collate,
        lambda entries: {key: [entry[key] for entry in entries] for key in entries[0]},
        lambda entries: TensorDict(
            {key: torch.tensor([e[key] for e in entries]) for key in ("index", "crop_start", "padding")}
        ),
    ],
)
def test_collated_metadata_gives_what_a_list_does(path, collate):
    reader = open_reader(path, fields=["t2m"], time_window=WINDOW, crop=dp.Crop((2, 3), axes=GRID))
    batch, metadata = first(reader, 2)
    metadata[1]["padding"] = True
    xr.testing.assert_identical(dp.to_xarray(batch, collate(metadata), reader), dp.to_xarray(batch, metadata, reader))


def test_random_patches_lie_where_they_were_cut(path):
    crop = dp.Crop((5, 2), axes=GRID[::-1], periodic=[True, False])
    reader = open_reader(path, fields=STATE, time_window=WINDOW, crop=crop, dates=True)
    batch, metadata = first(reader, 6)
    assert max(entry["crop_start"][0] for entry in metadata) > 3  # One of them wraps.
    forecast = dp.to_xarray(batch, metadata, reader)
    assert (forecast.t2m.count(GRID) == 10).all()
    xr.testing.assert_equal(forecast, truth(era5(), forecast).sel(forecast[GRID].coords).where(forecast.notnull()))
    for place, entry in enumerate(metadata):
        patch = dp.to_xarray(batch[place], entry, reader)
        assert patch.longitude.values.tolist() == batch["longitude"][place].tolist()
        xr.testing.assert_equal(patch, truth(era5(), patch).sel(patch[GRID].coords))


def test_the_tiles_of_several_dates_are_joined(path):
    crop = dp.Crop((4, 5), axes=GRID, mode="tiles", overlap=2, periodic=[False, True])
    reader = open_reader(path, fields=STATE, time_window=WINDOW, crop=crop, dates=True)
    forecast = dp.to_xarray(*first(reader, 12), reader)
    assert forecast.temperature.shape == (2, 2, 4, 6, 8)
    xr.testing.assert_identical(forecast, truth(era5(), forecast))
    with pytest.raises(dp.DataError, match=r"Samples 6 to 11 are the 6 tiles .* \[2, 6\] are absent.*batch_size=6"):
        dp.to_xarray(*first(reader, 11), reader)


class TestDownscaling:
    @pytest.fixture
    def fine(self):
        rng, grid = np.random.default_rng(0), ("y", "x")
        coords = {"time": era5().time[4:12:2], "y": np.arange(12.0), "x": np.arange(16.0), "crs": ((), 0, {"a": 1.5})}
        coords |= {name: (grid, rng.random((12, 16))) for name in ("lat", "lon")}
        fields = {name: (("time", *grid), rng.random((4, 12, 16)), {"units": name}) for name in ("rain", "t2m")}
        data = xr.Dataset(fields, coords, {"title": "Fine"})
        data.rain.encoding["grid_mapping"] = "crs"
        return data

    @pytest.fixture
    def pairs(self, path, fine, tmp_path):
        crop = dp.Crop((8, 8), axes=["y", "x"], coarser={"lo": 2}, mode="tiles", overlap=2)
        return open_reader({"lo": path, "hi": saved(fine, tmp_path / "fine.nc")}, align="time", crop=crop)

    def test_like_picks_the_part_with_its_curvilinear_coordinates(self, pairs, fine, tmp_path):
        batch, metadata = first(pairs, len(pairs))
        for prediction in (batch, batch["hi"], {"rain": batch["hi", "rain"], "hi/t2m": batch["hi", "t2m"]}):
            xr.testing.assert_identical(result := dp.to_xarray(prediction, metadata, pairs, like="hi"), fine)
        with xr.open_dataset(saved(result, tmp_path / "out.nc"), decode_coords="all") as opened:
            xr.testing.assert_identical(opened, fine)
        coarse = dp.to_xarray(batch["lo"].select(*STATE), metadata, pairs, like="lo")
        xr.testing.assert_identical(coarse, era5()[STATE].sel(time=fine.time.values))

    def test_coarse_fields_and_new_ones_take_the_fine_grid(self, pairs, fine):
        batch, metadata = first(pairs, len(pairs))
        finer = batch["lo", "temperature"].repeat_interleave(2, -1).repeat_interleave(2, -2)
        result = dp.to_xarray({"temperature": finer, "snow": -batch["hi", "rain"]}, metadata, pairs, like="hi")
        assert (result.temperature.dims, result.temperature.units) == (("time", "level", "y", "x"), "K")
        assert set(result.coords) == {"level", *fine.coords}
        np.testing.assert_array_equal(result.temperature[..., ::2, 1::2], era5().temperature[4:12:2])
        xr.testing.assert_equal(result.snow, -fine.rain)

    def test_a_name_that_two_parts_have_needs_like(self, pairs):
        batch, metadata = first(pairs, 6)
        with pytest.raises(dp.DataError, match=r"'t2m' may be 'lo/t2m' or 'hi/t2m'. Name its part in like"):
            dp.to_xarray(batch["hi"], metadata, pairs)
        with pytest.raises(dp.DataError, match=r"like='high' is no part or field.*Did you mean 'hi'"):
            dp.to_xarray(batch["hi"], metadata, pairs, like="high")
        both = dp.to_xarray(batch.select(("lo", "t2m"), ("hi", "t2m")), metadata, pairs)
        assert (both.lo_t2m.shape, both.hi_t2m.shape) == ((1, 6, 8), (1, 12, 16))


def test_packed_files_with_their_own_origins_give_plain_values(tmp_path):
    source = era5(steps=8)[["t2m"]]
    source.t2m.attrs |= {"valid_range": np.array([-32000, 32000], "i2"), "code": 167}
    for half in range(2):
        encoding = {"t2m": {"dtype": "i2", "scale_factor": 0.01, "add_offset": 280.0 + half, "_FillValue": -32767}}
        saved(source.isel(time=slice(4 * half, 4 * half + 4)), tmp_path / "in" / f"{half}.nc", encoding=encoding)
    reader = open_reader(tmp_path / "in", fields=["t2m"], time_window=WINDOW | {"across_files": True})
    with xr.open_dataset(saved(dp.to_xarray(*first(reader, 5), reader), tmp_path / "out.nc")) as opened:
        xr.testing.assert_allclose(opened, truth(source, opened), atol=0.006, rtol=0)
        assert opened.t2m.attrs == {"units": "K", "long_name": "2 metre temperature", "code": 167}


def test_attributes_that_only_zarr_can_hold_are_written_to_netcdf(tmp_path):
    source = era5(steps=4)[["t2m"]].assign_attrs(
        recipe={"a": [1, None]}, final=True, rows=[[1], [2, 3]], names=["a", "b"]
    )
    reader = open_reader(saved(source, tmp_path / "in.zarr"), time_window=WINDOW)
    with xr.open_dataset(saved(dp.to_xarray(*reader[0], reader), tmp_path / "out.nc")) as opened:
        texts = {"recipe": '{"a": [1, null]}', "final": "true", "rows": "[[1], [2, 3]]"}
        assert opened.attrs == {"title": "Made up", "names": ["a", "b"], **texts}


def test_an_archive_of_ensemble_forecasts_keeps_each_samples_start_and_member(tmp_path):
    coords = {"init": era5().time.values[:2], "member": ["a", "b"], "step": np.arange(3) * 6 * HOURS, "x": [1.0]}
    source = xr.Dataset({"u": (list(coords), np.arange(12.0).reshape(2, 2, 3, 1))}, coords)
    path, options = saved(source, tmp_path / "ensemble.nc"), {"fields": ["u"], "sample_axis": ["init", "member"]}
    reader = open_reader(path, time_window={"inputs": 2, "axis": "step"}, **options)
    forecast = dp.to_xarray(*first(reader, 4), reader)
    assert forecast.member.values.tolist() == ["a", "b", "a", "b"]
    assert (forecast.valid_time - forecast.init == 12 * HOURS).all()
    assert forecast.u.values.ravel().tolist() == [2, 5, 8, 11]

    whole = open_reader(path, **options)
    result = dp.to_xarray(*first(whole, 4), whole)
    result = result.assign_coords(init=result.time).set_index(time=["init", "member"]).unstack()
    xr.testing.assert_equal(result.transpose(*coords), source)


def test_a_simulation_without_dates_has_its_stored_times_and_trajectories(tmp_path):
    pressure = np.arange(8.0).reshape(2, 4, 1, 1) * np.ones((3, 5))
    write_well(tmp_path / "flow/data/train/a.hdf5", pressure, np.stack([pressure, -pressure], -1))
    reader = open_reader(tmp_path / "flow", format="well", split="train", time_window={"inputs": 2})
    batch, metadata = first(reader, 4)
    result = dp.to_xarray(batch["target"].select("pressure", "velocity"), metadata, reader)
    assert result.velocity.dims == ("time", "prediction_timedelta", "x", "y", "dim_2")
    assert (result.time.values.tolist(), result.trajectory.values.tolist()) == ([1, 2, 1, 2], [0, 0, 1, 1])
    assert result.y.values.tolist() == [0, 1, 2, 3, 4]
    assert (result.pressure == result.valid_time + 4 * result.trajectory).all()


def test_arrays_with_no_names_count_steps_samples_and_cells(tmp_path):
    with h5py.File(tmp_path / "u.h5", "w") as file:
        file["u"] = np.arange(8.0)[:, None] * 100 + np.arange(6)
    reader = open_reader(
        tmp_path / "u.h5", time_window={"inputs": 2, "axis": 0, "lead": 3}, crop={"size": [2], "mode": "center"}
    )
    result = dp.to_xarray(*first(reader), reader)
    assert (result.prediction_timedelta.values.tolist(), result.dim_0.values.tolist()) == ([3], [2, 3])
    assert (result.u == result.valid_time * 100 + result.dim_0).all()
    rows = open_reader(tmp_path / "u.h5")
    assert dp.to_xarray(*rows[5], rows).u.sel(sample=5)[0] == 500


def test_a_mix_and_shards_lead_back_to_the_reader_of_their_samples(path, tmp_path):
    other = era5("2001-01-01", 4, shape=(2, 3))
    readers = [open_reader(own, fields=["t2m"], time_window=WINDOW) for own in (saved(other, tmp_path / "b.nc"), path)]
    mixed = dp.MultiDataset(*readers)
    for index, source in [(0, other), (3, era5())]:
        forecast = dp.to_xarray(*mixed[index], mixed)
        xr.testing.assert_equal(forecast, truth(source, forecast))
    with pytest.raises(dp.DataError, match="come from the datasets 0, 1 of a mix"):
        dp.to_xarray(torch.zeros(2), [mixed[0][1], mixed[1][1]], mixed)

    dp.write_shards(readers[1], tmp_path / "shards", shuffle=True)
    batch, metadata = first(shards := open_reader(tmp_path / "shards"))
    forecast = dp.to_xarray(batch, metadata, readers[1])
    xr.testing.assert_equal(forecast, truth(era5(), forecast))
    with pytest.raises(dp.DataError, match="pass the reader that they were written from"):
        dp.to_xarray(batch, metadata, shards)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda b, m, r: (b[:2], m, r), r"metadata is of 3 samples, but .* has the shape \(2,"),
        (lambda b, m, r: (b["target", "t2m"], m, r), "A bare tensor may be any of temperature, t2m"),
        (lambda b, m, r: ({"t2n": b["target", "t2m"]}, m, r), "'t2n' is not a field.*Did you mean 't2m'"),
        (lambda b, m, r: ({"t2m": b["target", "t2m"].mT}, m, r), r"where \(batch, steps, 6, 8\) is expected"),
        (lambda b, m, r: (b["input"], m, r), "date is 2018-12-29T00:00:00 where the metadata gives 2018-12-29T12"),
        (lambda b, m, r: (b.select("input"), m, r), "is an input of the window"),
        (lambda b, m, r: (b, m, r.with_window(stride=1)), "Sample 1 has the time_index 8 in the metadata and 1"),
        (lambda b, m, r: (b, [e | {"index": 99} for e in m], r), "is of sample 99, but the reader has 5"),
        (lambda b, m, r: (b, [{}] * 3, r), "has no 'index'"),
        (lambda b, m, r: (b, None, r), "collate_metadata=True"),
        (lambda b, m, r: ([1, 2, 3], m, r), "must be a tensor"),
    ],
)
def test_what_does_not_belong_together_is_refused(path, change, message):
    reader = open_reader(path, fields=STATE, dates=True, time_window=WINDOW | {"stride": 8})
    batch, metadata = first(reader)
    with pytest.raises(dp.DataError, match=message):
        dp.to_xarray(*change(batch, metadata, reader))


def test_a_normalize_of_other_fields_is_refused(path):
    reader = open_reader(path, fields=["t2m"], time_window=WINDOW)
    with pytest.raises(dp.DataError, match="normalize scales sst, and the prediction has t2m"):
        dp.to_xarray(*reader[0], reader, normalize=dp.Normalize(["sst"], 0.0, 1.0))


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("crop", [None, dp.Crop((4, 4), axes=GRID, mode="tiles", overlap=1)])
def test_packed_channels_come_back_in_their_stored_order_and_units(tmp_path, channels_last, crop):
    source = era5(steps=8).transpose("time", "level", "longitude", "latitude")
    state, options = [*STATE, "sst"], {"select": {"level": [850, 250]}, "time_window": WINDOW, "crop": crop}
    reader = open_reader(saved(source, tmp_path / "a.nc"), fields=state + STATIC, dates=True, **options)
    normalize = dp.Normalize(state + STATIC, stats=dp.compute_stats(reader, state + STATIC, channel_axis="level"))
    forcings = dp.Forcings(reader, ["year_sin", "cos_zenith"])
    channels = dp.Channels(reader, state, extra=STATIC + forcings.names, grid=GRID, channels_last=channels_last)
    batch, metadata = first(reader, 6, [normalize, dp.FillNaN(["sst"], mask_key="ocean"), forcings, channels])
    packed = batch["target", "x"]
    for prediction in (batch, batch["target"], packed, packed.narrow(-1 if channels_last else 2, 0, 4)):
        forecast = dp.to_xarray(prediction, metadata, reader, channels=channels, normalize=normalize)
        forecast["sst"] = forecast.sst.where(source.land == 0)
        assert list(forecast) == state
        xr.testing.assert_allclose(forecast, truth(source.sel(level=[850, 250]), forecast))
    if crop:
        whole = normalize.inverse(dp.stitch(packed, metadata, reader, channels=channels), schema=reader.schema)
        np.testing.assert_allclose(whole["t2m"], source.t2m[2:4], rtol=1e-6)


def test_a_field_in_a_group_keeps_the_groups_name_unless_like_gives_it(tmp_path):
    with h5py.File(tmp_path / "u.h5", "w") as file:
        file["t/hybrid"], file["t/surface"] = np.zeros((2, 3)), np.ones((2, 3))
    reader = open_reader(tmp_path / "u.h5")
    assert list(dp.to_xarray(*reader[0], reader)) == ["t_hybrid", "t_surface"]
    assert list(dp.to_xarray(*reader[0], reader, like="t")) == ["hybrid", "surface"]


@pytest.mark.parametrize("window", [WINDOW, None])
def test_channels_of_other_levels_than_the_readers_are_refused(path, window):
    loaded, other = (
        open_reader(path, fields=STATE, select={"level": levels}, time_window=window)
        for levels in ([500, 850], [850, 500])
    )
    channels = dp.Channels(loaded)
    with pytest.raises(dp.DataError, match="'temperature' at level 500, 850, and the reader at 850, 500"):
        dp.to_xarray(*first(loaded, 2, channels), other, channels=channels)
