"""Channels packs what xarray would stack, and gives it back."""

import pickle

import numpy as np
import pytest
import torch
import xarray as xr
from example_runs import write_well
from toys import frozen, write_hdf5
from weather_files import era5, saved

import datapipe as dp
from datapipe.base.field_names import flatten
from datapipe.readers import HDF5Reader, WellReader, ZarrReader, open_reader
from datapipe.shards.digest import digest

STATE, STATIC, GRID = ["temperature", "t2m", "sst"], ["orography", "land"], ["latitude", "longitude"]
FORCINGS = ["year_sin", "year_cos", "day_sin", "day_cos", "cos_zenith"]
NAMES = ["temperature_850", "temperature_500", "t2m", "sst"]
WINDOW = dp.TimeWindow(2, 1, axis="time", step="6h", stride="6h")
DATA = era5(steps=20)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """Longitude comes first, as in WeatherBench 2's regridded stores."""
    return saved(DATA.transpose(..., "longitude", "latitude"), tmp_path_factory.mktemp("era5") / "era5.zarr")


def opened(store, **options):
    usual = {"fields": STATE + STATIC, "select": {"level": [850, 500]}, "dates": True, "time_window": WINDOW}
    return ZarrReader(store, **usual | options)


@pytest.fixture(scope="module")
def reader(store):
    return opened(store)


def stacked(data, names):
    """(time, channel, latitude, longitude), by xarray."""
    data = data.sel(level=[850, 500])
    fields = {name: data[name].broadcast_like(data.t2m) for name in names}
    return xr.Dataset(fields).to_stacked_array("channel", ["time", *GRID]).transpose("time", "channel", *GRID).values


def first_batch(reader, size=3, **options):
    with dp.DataLoader(dp.Dataset(reader, **options), size, num_workers=0) as loader:
        return next(iter(loader))


def test_the_forecasting_recipe_equals_xarray_on_a_split_with_a_longer_rollout(reader):
    parts = dp.split(reader, {"train": ["2018", "2019"], "val": ["2019", None]}, by="time")
    stats = dp.compute_stats(parts["train"], STATE + STATIC, channel_axis="level")
    forcings = dp.Forcings(reader, FORCINGS)
    channels = dp.Channels(reader, STATE, extra=STATIC + forcings.names, grid=GRID)
    steps = [dp.Normalize(STATE + STATIC, stats=stats), dp.FillNaN(["sst"], mask_key="ocean"), forcings, channels]

    batch = first_batch(parts["val"].with_window(targets=3), transforms=steps)

    assert channels.names == NAMES + STATIC + FORCINGS
    assert set(flatten(batch)) == {f"{p}/{n}" for p in ("input", "target") for n in ("x", "date")} | {
        "ocean/input/sst",
        "ocean/target/sst",
    }
    assert batch["input", "x"].shape == (3, 2, 11, 6, 8) and batch["target", "x"].is_contiguous()
    mean, std = (channels.vector(stats, name)[:6, None, None].numpy() for name in ("mean", "std"))
    expected = np.nan_to_num((stacked(DATA.sel(time="2019"), STATE + STATIC) - mean) / std)
    found = torch.cat([batch["input", "x"], batch["target", "x"]], 1)
    for sample in range(3):
        np.testing.assert_allclose(found[sample, :, :6], expected[sample : sample + 5], atol=1e-5)
    alone = first_batch(parts["val"].with_window(targets=3), transforms=[forcings])["target"]
    assert torch.equal(batch["target", "x"][:, :, 6], alone["year_sin"][..., None, None].expand(-1, -1, 6, 8))
    assert torch.equal(batch["target", "x"][:, :, 8], alone["day_sin"][:, :, None].expand(-1, -1, 6, 8))
    assert torch.equal(batch["target", "x"][:, :, 10], alone["cos_zenith"].mT)


@pytest.mark.parametrize("stage", ["transforms", "batch_transforms"])
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(
    "crop", [None, {"size": [4, 3], "axes": GRID}, {"size": [4, 4], "axes": GRID, "mode": "tiles"}]
)
def test_without_a_reader_it_gives_the_same_in_a_batch_and_alone(store, stage, last, crop):
    def steps(reader):
        extra = [*STATIC, *FORCINGS, "ocean/sst"]
        channels = dp.Channels(reader, STATE, extra=extra, grid=GRID, channels_last=last)
        return [dp.FillNaN("sst", mask_key="ocean"), dp.Forcings(reader, FORCINGS), channels]

    reader = opened(store, crop=crop)
    dataset = dp.Dataset(reader, **{stage: (free := steps(None))})
    alone = dp.Dataset(reader, transforms=steps(reader))
    with dp.DataLoader(dataset, 3, num_workers=0) as loader:
        assert [frozen(sample) for sample in next(iter(loader))] == [frozen(alone[index][0]) for index in range(3)]
    assert free[-1].names == [*NAMES, *STATIC, *FORCINGS, "ocean/sst"]
    assert {name: (info.shape, info.dtype) for name, info in alone.schema.items()} == {
        name: (value.shape, value.dtype) for name, value in flatten(alone[0][0]).items()
    }
    assert alone.schema["input/x"].dims == (("time", *GRID, "channel") if last else ("time", "channel", *GRID))


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("lead", [(), (0,), (0, 1)])
def test_unpack_gives_the_stored_shapes_from_all_channels_or_those_of_fields(reader, last, lead):
    channels = dp.Channels(reader, ["temperature", "t2m"], extra=STATIC, grid=GRID, channels_last=last)
    packed, stored = (
        first_batch(reader, transforms=[channels])["input", "x"][lead],
        first_batch(reader)["input"][lead[:1]],
    )
    whole, state = channels.unpack(packed), channels.unpack(packed.narrow(-1 if last else -3, 0, 3))
    assert (list(whole.keys()), list(state.keys())) == (channels.fields + STATIC, channels.fields)
    assert whole.batch_size == packed.shape[:-3] and whole["land"].shape[-2:] == (8, 6)
    for name in channels.fields:
        assert torch.equal(whole[name], stored[name][lead[1:]]) and torch.equal(state[name], whole[name])
    assert channels.schema["temperature"].dims == ("level", "longitude", "latitude")
    assert channels.schema["temperature"].labels == {"level": (850, 500)}
    assert channels.slices["t2m"] == slice(2, 3)


def test_direct_calls_on_a_sample_or_a_batch_give_what_a_dataset_does(tmp_path):
    reader = opened(
        saved(era5(steps=5, shape=(4, 4)).transpose(..., "latitude"), tmp_path / "a.zarr"), fields=STATE[:2]
    )
    forcings, channels = dp.Forcings(reader, FORCINGS), dp.Channels(reader, STATE[:2], extra=FORCINGS, grid=GRID)
    longer = reader.with_window(targets=2)
    expected = first_batch(longer, transforms=[forcings, channels])
    assert frozen(channels(forcings(first_batch(longer)))) == frozen(expected)
    assert frozen(channels(forcings(longer[1][0]))) == frozen(expected[1])


def test_gradients_pass_through_packing_and_unpacking(reader):
    channels, sample = dp.Channels(reader, ["temperature", "t2m"], extra=["land"], grid=GRID), reader[0][0]
    values = sample["input", "temperature"].requires_grad_()
    (channels.unpack(channels(sample)["input", "x"])["temperature"] * 3).sum().backward()
    assert torch.all(values.grad == 3)


def test_a_vector_picks_statistics_by_level_and_leaves_extras_without_any_unscaled(store, reader):
    stats = dp.compute_stats(opened(store, select=None), STATE + STATIC, channel_axis="level", tendencies=True)
    channels = dp.Channels(reader, STATE, extra=["orography", "day_sin"])
    wide = DATA.astype("f8")
    for name, data, tail in [("std", wide, [float(wide.orography.std()), 1]), ("delta_std", wide.diff("time"), [1, 1])]:
        expected = [*data.temperature.sel(level=[850, 500]).std(["time", *GRID]), data.t2m.std(), data.sst.std(), *tail]
        np.testing.assert_allclose(channels.vector(stats, name), np.array(expected), rtol=1e-5)
    assert channels.vector(stats, "mean")[-1] == 0


def test_a_vector_takes_statistics_of_the_packed_field_by_channel_name(store):
    reader = opened(store, time_window=None)
    packed = dp.Dataset(reader, transforms=[dp.Channels(reader, ["temperature", "t2m"], grid=GRID)])
    stats = dp.compute_stats(packed, ["x"], channel_axis="channel")
    found = dp.Channels(reader, ["t2m", "temperature"], grid=GRID).vector(stats, "mean")
    np.testing.assert_allclose(found, stacked(DATA, ["t2m", "temperature"]).mean((0, 2, 3), "f8"), rtol=1e-6)


def test_a_vector_refuses_maps_and_absent_statistics(reader):
    channels = dp.Channels(reader, ["t2m"])
    with pytest.raises(dp.DataError, match="vary over the grid"):
        channels.vector(dp.compute_stats(reader, ["t2m"], channel_axis="latitude"))
    with pytest.raises(dp.DataError, match=r"no statistics for 't2m'.*sst"):
        channels.vector(stats := dp.compute_stats(reader, ["sst"]))
    with pytest.raises(dp.DataError, match="tendencies=True"):
        dp.Channels(reader, ["sst"]).vector(stats, "delta_std")


def test_by_default_a_window_packs_what_varies_in_time_and_a_sample_all_but_its_coordinates(store):
    assert dp.Channels(opened(store, fields=None)).fields == ["geopotential", "sst", "t2m", "temperature"]
    plain = dp.Channels(opened(store, fields=None, time_window=None))
    assert sorted(plain.fields) == sorted(DATA.data_vars) and plain.schema["t2m"].dims == ("longitude", "latitude")


def test_members_of_a_mix_number_their_channels_by_one_vocabulary(store, tmp_path):
    write_well(tmp_path / "flow.hdf5", np.ones((1, 4, 8, 6), "f4"))
    readers = [
        WellReader(tmp_path / "flow.hdf5", time_window={"inputs": 2}),
        opened(store, fields=["temperature", "t2m"]),
    ]
    names = sorted({name for reader in readers for name in dp.Channels(reader).names})
    mixed = dp.MultiDataset(*[dp.Dataset(r, transforms=[dp.Channels(r, vocabulary=names)]) for r in readers])
    for index, reader in [(0, readers[0]), (-1, readers[1])]:
        sample = mixed[index][0]
        assert [names[place] for place in sample["channel_ids"]] == dp.Channels(reader).names
        assert sample["input", "x"].shape == (2, len(sample["channel_ids"]), 8, 6)
        assert sample["channel_ids"].dtype == torch.int64
    assert "pressure" in names


@pytest.mark.parametrize("components_last", [False, True])
def test_axes_without_names_are_told_apart_by_their_lengths_and_flattened_row_major(tmp_path, components_last):
    rng = np.random.default_rng(0)
    first = {"velocity": rng.random((3, 2, 5, 4)), "p": rng.random((3, 5, 4)), "D": rng.random((3, 2, 2, 5, 4))}
    stored = {k: np.moveaxis(v, (-2, -1), (1, 2)) if components_last else v for k, v in first.items()}
    write_hdf5(tmp_path / "a.h5", stored | {"nu": rng.random(3)})
    reader = HDF5Reader(tmp_path / "a.h5")
    channels = dp.Channels(reader, list(first), extra=["nu"])
    batch = first_batch(reader, transforms=[channels])
    assert channels.names == ["velocity_0", "velocity_1", "p", "D_0_0", "D_0_1", "D_1_0", "D_1_1", "nu"]
    assert np.array_equal(batch["x"][:, :7], np.concatenate([v.reshape(3, -1, 5, 4) for v in first.values()], 1))
    unpacked = channels.unpack(batch["x"])
    assert all(np.array_equal(unpacked[name], values) for name, values in stored.items())
    assert torch.equal(unpacked["nu"], first_batch(reader)["nu"])


def test_the_default_grid_is_never_one_that_turns_latitudes_into_channels(reader):
    forcings, channels = dp.Forcings(names=FORCINGS), dp.Channels()
    assert first_batch(reader, transforms=[forcings, channels])["input", "day_sin"].shape == (3, 2, 8)
    assert channels.names == NAMES
    with pytest.raises(dp.DataError, match=r"unclear which axes are the grid.*put the rest in extra"):
        dp.Dataset(reader, transforms=[forcings, dp.Channels(fields=["t2m", "day_sin"])])


def test_an_axis_of_named_variables_is_no_part_of_the_default_grid(tmp_path):
    data = DATA[["t2m", "sst"]].to_dataarray().to_dataset(name="data").transpose("time", ...)
    assert dp.Channels(open_reader(saved(data, tmp_path / "a.nc"), fields=["data"])).names == ["data_t2m", "data_sst"]


def test_labels_are_spelt_as_they_were_meant(tmp_path):
    coords = {"depth": np.array([0.1, 500], "f4"), "kind": ["rain", "snow"]}
    data = xr.Dataset({"q": (("case", "depth", "kind", "x"), np.zeros((1, 2, 2, 3)))}, coords)
    reader = open_reader(saved(data, tmp_path / "a.nc"), fields=["q"])
    assert dp.Channels(reader, grid="x").names == ["q_0.1_rain", "q_0.1_snow", "q_500_rain", "q_500_snow"]


def test_a_field_that_a_function_makes_is_packed_in_the_stored_order_of_the_grid(reader):
    def doubled(data):
        return data.update({part: {"twice": data[part, "t2m"] * 2} for part in ("input", "target")})

    channels = dp.Channels(fields=["t2m", "twice"], grid=GRID)
    packed = first_batch(reader, transforms=[doubled, channels])["target", "x"]
    assert torch.equal(packed[:, :, 1], packed[:, :, 0] * 2) and channels.names == ["t2m", "twice"]


def test_each_part_of_a_window_may_have_channels_of_its_own(reader):
    steps = [dp.Channels(reader, ["input/t2m"], extra=STATIC), dp.Channels(reader, ["target/t2m"], output_key="y")]
    batch = first_batch(reader, transforms=steps)
    assert (batch["input", "x"].shape, batch["target", "y"].shape) == ((3, 2, 3, 8, 6), (3, 1, 1, 8, 6))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fields": ["t2n"]}, "'t2n' is not a field. Did you mean 't2m'"),
        ({"fields": STATE, "extra": ["day_sine"]}, "extra 'day_sine' is not a field"),
        ({"fields": STATE, "extra": ["sst"]}, "both fields and extra"),
        ({"fields": STATE, "grid": ["lat", "longitude"]}, "lacks the grid's 'lat'. Dimensions: latitude"),
        ({"fields": STATE, "grid": ["level", *GRID]}, "'t2m' is not on the whole grid.*extra"),
        ({"fields": STATE, "grid": [-1, "latitude"]}, "twice"),
        ({"fields": STATE, "extra": ["date"]}, "differ in dtype.*Cast"),
        ({"fields": ["t2m", "input/sst"]}, "'sst' is not in the window's target"),
        ({"fields": ["t2m"], "output_key": "sst"}, "would replace the field 'input/sst'"),
        ({"fields": STATE, "vocabulary": NAMES[1:]}, "vocabulary lacks temperature_850"),
        ({"fields": ["t2m"], "vocabulary": ["t2m", "t2m"]}, "'t2m' twice"),
        ({"fields": []}, "empty"),
    ],
)
@pytest.mark.parametrize("with_reader", [False, True])
def test_a_mistake_is_an_error_by_the_time_the_dataset_is_built(reader, options, message, with_reader):
    with pytest.raises(dp.DataError, match=f"Channels: .*{message}"):
        dp.Dataset(reader, transforms=[dp.Channels(reader if with_reader else None, **options)])


def test_channels_of_one_reader_refuse_samples_whose_levels_differ(store, reader):
    with pytest.raises(dp.DataError, match=r"temperature_850, temperature_500.*temperature_500, temperature_850"):
        dp.Dataset(opened(store, select={"level": [500, 850]}), transforms=[dp.Channels(reader, STATE)])


def test_without_a_reader_names_are_refused_until_they_are_known_and_where_datasets_differ(store, reader):
    channels = dp.Channels(fields=STATE)
    before = digest(channels)
    with pytest.raises(dp.DataError, match="not known yet"):
        channels.unpack(torch.zeros(4, 8, 6))
    first_batch(reader, transforms=[channels])
    assert pickle.loads(pickle.dumps(channels)).names == NAMES and digest(channels) == before
    assert first_batch(opened(store, select=None), transforms=[channels])["input", "x"].shape[2] == 6
    with pytest.raises(dp.DataError, match="different channels"):
        _ = channels.names


def test_grids_whose_coordinates_differ_are_not_packed_together(tmp_path):
    paths = {"a": saved(DATA[["t2m"]], tmp_path / "a.nc")}
    paths["b"] = saved(DATA[["sst"]].isel(latitude=slice(None, None, -1)), tmp_path / "b.nc")
    with pytest.raises(dp.DataError, match="Nothing is regridded"):
        dp.Channels(open_reader(paths, align="time", on_mismatch="ignore"), ["a/t2m", "b/sst"])


def test_a_later_file_with_other_channels_is_an_error_that_names_it(tmp_path):
    for name, count in [("a", 2), ("b", 1)]:
        write_hdf5(tmp_path / f"{name}.h5", {"u": np.zeros((count, 4)), "p": np.zeros(4)})
    with pytest.raises(dp.SampleError, match=r"b\.h5.*'u' has the shape \(1, 4\)"):
        first_batch(HDF5Reader(tmp_path), 2, transforms=[dp.Channels(fields=["u", "p"])])


def test_unpack_refuses_a_tensor_of_another_layout(reader):
    with pytest.raises(dp.DataError, match=r"\(\.\.\., 6 or 4 channels, latitude, longitude\), not of \(5, 6, 8\)"):
        dp.Channels(reader, STATE, extra=STATIC, grid=GRID).unpack(torch.zeros(5, 6, 8))


def test_a_list_in_the_place_of_the_reader_is_an_error_that_shows_the_way():
    with pytest.raises(dp.DataError, match="pass fields= by name"):
        dp.Channels(["u", "v"])


def test_a_two_method_reader_is_packed_by_its_shapes():
    class Flow(dp.Reader):
        def __len__(self):
            return 2

        def _load_sample(self, index):
            return {"u": np.full((2, 3, 4), index, "f4"), "p": np.full((3, 4), 7, "f4")}

    for channels in (dp.Channels(Flow()), dp.Channels()):
        assert first_batch(Flow(), 2, transforms=[channels])["x"][..., 0, 0].tolist() == [[0, 0, 7], [1, 1, 7]]
        assert channels.names == ["u_0", "u_1", "p"]


def test_the_steps_give_the_same_before_and_after_shards(store, tmp_path):
    reader = opened(saved(era5(steps=6, calendar="noleap"), tmp_path / "noleap.zarr"))
    steps = [dp.FillNaN("sst"), dp.Forcings(names=FORCINGS), dp.Channels(fields=STATE, extra=STATIC + FORCINGS)]
    expected = frozen(first_batch(reader, transforms=steps))
    dp.write_shards(reader, tmp_path / "before")
    dp.write_shards(dp.Dataset(reader, transforms=steps), tmp_path / "after")
    assert frozen(first_batch(tmp_path / "before", transforms=steps)) == expected
    assert frozen(first_batch(tmp_path / "after")) == expected
    assert list(open_reader(tmp_path / "after").schema["input/x"].labels["channel"]) == steps[-1].names


def test_a_spec_stores_packed_samples_once_and_a_worker_process_gives_the_same(store, tmp_path):
    def first(backend="threads", **options):
        steps = [
            {"_target_": "datapipe.FillNaN", "input_keys": ["sst"]},
            {"_target_": "datapipe.Forcings", "names": FORCINGS},
            {"_target_": "datapipe.Channels", "fields": STATE, "extra": STATIC + FORCINGS, "grid": GRID},
        ]
        reading = {"fields": STATE + STATIC, "dates": True, "time_window": {"inputs": 2, "axis": "time"}}
        loader = {"batch_size": 3, "shuffle": False, "num_workers": 1, "backend": backend}
        with dp.DataSpec(
            str(store), reader_options=reading, transforms=steps, loader=loader, **options
        ).build() as data:
            return frozen(next(iter(data.train))), data.train.dataset.transforms

    (expected, _), kept = first("torch"), {"path": str(tmp_path)}
    assert first(materialize=kept) == (expected, [])
    written = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.safetensors")}
    assert first(materialize=kept) == (expected, [])
    assert written and written == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.safetensors")}


def test_the_digest_follows_the_options_and_not_the_readers_object(store, reader):
    assert digest(dp.Channels(reader, STATE)) == digest(dp.Channels(opened(store), STATE))
    assert digest(dp.Channels(fields=STATE)) != digest(dp.Channels(fields=STATE[::-1]))
    assert digest(dp.Forcings(names=["day_sin"])) != digest(dp.Forcings(names=["day_sin"], longitude="lon"))


@pytest.mark.parametrize("curved", [False, True])
def test_a_group_leaves_out_the_coordinates_that_dates_bring_along(tmp_path, curved):
    data = DATA[["t2m"]]
    if curved:
        north, east = (own.values.astype("f4") for own in xr.broadcast(data.latitude, data.longitude))
        data = data.drop_vars(GRID).rename(latitude="y", longitude="x")
        data = data.assign_coords(latitude=(("y", "x"), north), longitude=(("y", "x"), east))
    crop = dp.Crop((4, 4), axes=data.t2m.dims[1:])
    reader = open_reader({"hi": saved(data, tmp_path / "a.nc")}, fields=["hi/t2m"], align="time", dates=True, crop=crop)
    channels = dp.Channels(reader, ["hi"])
    batch = first_batch(reader, transforms=channels)
    assert channels.names == ["hi/t2m"] and batch["x"].shape == (3, 1, 4, 4) and "hi/latitude" in flatten(batch)
    assert dp.Channels(reader, ["hi"], extra=["hi/latitude"]).names == ["hi/t2m", "hi/latitude"]


@pytest.mark.parametrize(
    ("levels", "words"),
    [
        ([100000.00000001, 92500.0, 100.00000001], ["100000", "92500", "100"]),
        ([0.1, float(np.float32(0.2)), 123456789.0], ["0.1", "0.2", "123456789"]),
        ([1.0, 1.00000001, 2.0], ["1", "1.00000001", "2"]),
    ],
)
def test_names_leave_out_the_rounding_of_levels_unless_it_tells_them_apart(levels, words):
    data = DATA[["temperature"]].isel(level=[0, 1, 2]).assign_coords(level=levels)
    reader = open_reader(data, sample_axis="time")
    assert dp.Channels(reader, grid=GRID).names == [f"temperature_{word}" for word in words]


def test_a_forcing_that_was_not_made_yet_says_what_makes_it(reader):
    with pytest.raises(dp.DataError, match="Put a Forcings that makes 'day_sin' first"):
        dp.Dataset(reader, transforms=[dp.Channels(reader, STATE, extra=["day_sin"]), dp.Forcings(reader, ["day_sin"])])
