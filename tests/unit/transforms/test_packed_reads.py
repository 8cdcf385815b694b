"""Fields are read into their channels and changed there, and come out with the bits that they have anywhere else."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from toys import frozen, write_hdf5
from weather_files import era5, saved

import datapipe as dp
from datapipe.arrays.stored import chunked, contiguous
from datapipe.base.memory import Memory
from datapipe.readers import HDF5Reader, open_reader
from datapipe.transforms.packing import Member

STATE, GRID = ["temperature", "t2m", "sst"], ["latitude", "longitude"]
PACKED = {"dtype": "int16", "scale_factor": 0.01, "add_offset": 270.0, "_FillValue": -32767}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, data = tmp_path_factory.mktemp("packed"), era5(steps=7)[[*STATE, "orography"]]
    chunks = {name: {"chunks": (1, *data[name].shape[1:])} for name in STATE}
    return [
        saved(data, folder / "steps.zarr", encoding=chunks),
        saved(data, folder / "plain.nc"),
        saved(data.transpose(..., "longitude", "latitude"), folder / "turned.zarr"),
        saved(data.transpose(..., "level"), folder / "levels last.nc"),
        saved(data, folder / "scaled.nc", encoding={"sst": PACKED, "temperature": PACKED}),
    ]


def batches(dataset, size):
    with dp.DataLoader(dataset, size, num_workers=0) as loader:
        return list(loader)


@settings(max_examples=25)
@given(st.data())
def test_a_batch_equals_its_samples_packed_one_by_one(files, data):
    def draw(*options):
        return data.draw(st.sampled_from(options))

    path, other = draw(*files), draw(None, None, *files[:2])
    options = {
        "fields": [*STATE, "orography"],
        "dates": True,
        "select": draw(None, {"level": [850, 250, 500]}, {"level": 500}),
        "time_window": draw(
            None, {"inputs": 2, "axis": "time"}, {"inputs": 1, "targets": 2, "step": 2, "axis": "time"}
        ),
        "crop": draw(None, None, {"size": [4, 5], "axes": GRID}),
    }
    means = 250.3 if options["select"] == {"level": 500} else [[0.1, 2, 3], [0.1, 2, 3, 4]][not options["select"]]
    steps = [
        dp.Normalize(["temperature"], means, 0.7, channel_axis=None if means == 250.3 else "level"),
        dp.Normalize(["sst", "orography"], 280, 3),
        dp.FillNaN(["sst"], -1, mask_key=draw(None, "ocean")),
        dp.Forcings(names=["day_sin", "cos_zenith"]),
        dp.Cast(draw("float32", "float64", "float16")),
    ]
    extra = ["orography", "day_sin", "cos_zenith"]
    channels = dp.Channels(
        fields=STATE, extra=extra, grid=draw(GRID, GRID[::-1]), channels_last=draw(False, False, True)
    )
    steps = [*data.draw(st.permutations(steps)), dp.Cast(draw("float32", "float64")), channels]
    steps += draw([], [dp.Normalize(["x"], 1, 3)])
    readers = [open_reader(path, **options), *([open_reader(other, **options)] if other and path in files[:2] else [])]
    dataset = draw(
        lambda: dp.MultiDataset(*readers, transforms=steps) if readers[1:] else dp.Dataset(*readers, transforms=steps),
        lambda: dp.MultiDataset(*[dp.Dataset(reader, transforms=steps) for reader in readers]),
    )()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("datapipe.transforms.arithmetic.CACHED_BYTES", draw(1, 500, 1 << 21))
        patch.setattr("datapipe.base.destinations._LARGE_FRAME", draw(1, 1, 300, 1 << 15))
        found = batches(dataset, draw(1, 3, 4))
    assert all(value.is_contiguous() for batch in found for value in batch.values(True, True))
    assert [frozen(sample) for batch in found for sample in batch] == [frozen(sample) for sample, _ in dataset]


class Work:
    """The buffers that a loader takes, the copies that its reads make, and the fields that Channels copies."""

    def __init__(self, patch):
        self.buffers, self.reads, self.packed = [], [], []
        empty, copy, as_packed = Memory.empty, chunked.copy_selection, Member.as_packed
        patch.setattr(Memory, "empty", lambda *given: self.buffers.append(empty(*given)) or self.buffers[-1])
        patch.setattr(Member, "as_packed", lambda own, *given: self.packed.append(own.name) or as_packed(own, *given))
        for module in (chunked, contiguous):
            patch.setattr(module, "copy_selection", lambda *given: self.reads.append(given[-1]) or copy(*given))


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("order", [GRID, GRID[::-1]])
def test_the_weather_recipe_takes_one_buffer_and_packs_only_what_it_broadcasts(tmp_path, monkeypatch, order, mixed):
    data = era5(steps=4, shape=(96, 96))[STATE].transpose(..., *order)
    path = saved(data, tmp_path / "a.zarr", encoding={name: {"chunks": (1, *data[name].shape[1:])} for name in STATE})
    reader = open_reader(
        path, fields=STATE, select={"level": [250, 850]}, dates=True, time_window={"inputs": 2, "axis": 0}
    )
    forcings = dp.Forcings(reader, ["year_sin", "cos_zenith"])
    channels = dp.Channels(reader, STATE, extra=forcings.names, grid=GRID)
    dataset = dp.Dataset(reader, transforms=[dp.Normalize(STATE, 280, 10), dp.FillNaN("sst"), forcings, channels])
    work = Work(monkeypatch)

    (batch,) = batches(dp.MultiDataset(dataset) if mixed else dataset, 2)

    (buffer,) = [own for own in work.buffers if own.nbytes > 100]
    assert buffer.shape == (6, 6, 96, 96) and work.packed == ["year_sin"] * 2
    assert all(np.shares_memory(batch[part, "x"].numpy(), buffer) for part in ("input", "target"))
    assert work.reads and all(np.shares_memory(out, buffer) for out in work.reads)
    assert sum(out.nbytes for out in work.reads) <= buffer[:, :4].nbytes
    assert np.array_equal(batch["target", "x"][:, 0, 3], ((data.sst[2:] - 280) / 10).fillna(0).transpose(..., *GRID))


@pytest.mark.parametrize("window", [None, {"inputs": 1, "axis": 0}])
def test_a_few_channels_of_a_contiguous_array_are_gathered_in_one_copy(tmp_path, monkeypatch, window):
    stored, chosen = np.random.default_rng(0).random((5, 73, 8, 16), "f4"), [0, 1, 2, 9, 20, 21, 40, 72]
    write_hdf5(tmp_path / "a.h5", {"fields": stored})
    reader = HDF5Reader(tmp_path / "a.h5", select={1: chosen}, time_window=window)
    dataset = dp.Dataset(reader, transforms=[dp.Normalize(["fields"], 1, 2), dp.Channels(reader, grid=[-2, -1])])
    work, gathers, gather = Work(monkeypatch), [], contiguous.ContiguousArray.gather
    monkeypatch.setattr(contiguous.ContiguousArray, "gather", lambda *given: gathers.append(given[3]) or gather(*given))

    (batch,) = batches(dataset, 5)

    (buffer,), (out,) = work.buffers, gathers
    assert not work.packed and not work.reads and out.nbytes == buffer.nbytes and np.shares_memory(out, buffer)
    found = batch["input", "x"][:, 0] if window else batch["x"]
    assert np.shares_memory(found.numpy(), buffer) and np.array_equal(found, (stored[: len(found), chosen] - 1) / 2)


def test_a_cast_writes_into_the_channels(tmp_path, monkeypatch):
    write_hdf5(tmp_path / "a.h5", {"u": np.full((2, 3, 4), 1.5), "v": np.full((2, 3, 4), 2.5)})
    work = Work(monkeypatch)
    (batch,) = batches(dp.Dataset(tmp_path / "a.h5", transforms=[dp.Cast("float32"), dp.Channels()]), 2)
    assert not work.packed and batch["x"][0, :, 0, 0].tolist() == [1.5, 2.5]


def test_fields_that_are_made_twice_do_not_overwrite_what_was_packed(files):
    steps = [dp.Forcings(names=["cos_zenith"]), dp.Normalize(["cos_zenith"], 5, 1)]
    steps += [
        dp.Channels(fields=["t2m", "cos_zenith"]),
        steps[0],
        dp.Channels(fields=["sst", "cos_zenith"], output_key="y"),
    ]
    (batch,) = batches(dp.Dataset(open_reader(files[1], fields=["t2m", "sst"], dates=True), transforms=steps), 7)
    assert torch.equal(batch["x"][:, 1], batch["y"][:, 1] - 5)


@pytest.mark.parametrize("stage", ["transforms", "batch_transforms"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_fill_nan_fills_only_nan_and_marks_where_there_were_numbers(tmp_path, stage, dtype):
    write_hdf5(tmp_path / "a.h5", {"u": [[1, np.nan, np.inf], [np.nan, 2, 3]], "v": [np.nan, 1]})
    dataset = dp.Dataset(tmp_path / "a.h5", **{stage: [dp.Cast(dtype), dp.FillNaN(["u", "v"], -4, "valid")]})
    (batch,) = batches(dataset, 2)
    assert batch["u"].tolist() == [[1, -4, np.inf], [-4, 2, 3]] and batch["v"].tolist() == [-4, 1]
    assert batch["valid", "u"].tolist() == [[True, False, True], [False, True, True]]
    assert frozen(dataset[1][0]) == frozen(batch[1]) and dataset.schema["valid/v"].dtype == torch.bool


def test_fill_nan_leaves_the_callers_sample_as_it_was(files):
    sample = open_reader(files[1])[0][0]
    assert not dp.FillNaN("sst")(sample)["sst"].isnan().any() and sample["sst"].isnan().any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["date"], "not real floats"),
        (["sst", 1e300], "can't hold"),
        (["sst", np.nan], "finite number"),
        (["sst", [1, 2]], "one number"),
        (["sst", 0, "t2m"], "'t2m' is a field already"),
    ],
)
def test_fill_nan_refuses_what_it_cannot_do_when_the_dataset_is_built(files, arguments, message):
    with pytest.raises(dp.DataError, match=f"FillNaN: .*{message}"):
        dp.Dataset(open_reader(files[1], dates=True), transforms=[dp.FillNaN(*arguments)])
