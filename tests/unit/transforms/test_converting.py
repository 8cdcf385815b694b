"""Conversions that follow the read work in its buffer, and give the bits that they give anywhere else."""

import numpy as np
import pytest
import torch
import xarray
from hypothesis import given
from hypothesis import strategies as st
from toys import frozen, write_hdf5

import datapipe as dp
from datapipe.base.memory import Memory
from datapipe.readers import HDF5Reader, NetCDFReader


@given(st.data())
def test_a_batch_equals_its_samples_converted_one_by_one(tmp_path_factory, data):
    shape = data.draw(st.sampled_from([(), (3,), (1500, 3), (20, 17)]))
    dtype = data.draw(st.sampled_from(["f2", "f4", "f8", ">f4"]))
    stored = np.random.default_rng(0).standard_normal((5, 4, *shape)).astype(dtype)
    write_hdf5(path := tmp_path_factory.mktemp("converted") / "a.h5", {"u": stored})
    reader = HDF5Reader(path, time_window=data.draw(st.sampled_from([None, {"inputs": 2, "axis": 1, "lead": 0}])))
    means = np.linspace(0.1, 0.9, shape[-1]) if shape and data.draw(st.booleans()) else 0.3
    steps = st.sampled_from([dp.Normalize(["u"], means, 0.7), *map(dp.Cast, ["float32", "float64", "bfloat16"])])
    dataset = dp.Dataset(reader, transforms=data.draw(st.lists(steps, min_size=1, max_size=3)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("datapipe.transforms.arithmetic.CACHED_BYTES", data.draw(st.sampled_from([1, 1 << 21])))
        found = [frozen(sample) for batch in dp.DataLoader(dataset, 2, num_workers=0) for sample in batch]
    assert found == [frozen(dataset[index][0]) for index in range(len(dataset))]


@pytest.mark.parametrize(
    ("transforms", "buffers"),
    [
        ([dp.Normalize(["u"], 1, 2)], 1),
        ([dp.Cast("float32"), dp.Normalize(["u"], 1, 2)], 2),
        ([dp.Normalize(["u"], 1, 2), dp.ConcatFields(["u"], "u")], 2),
    ],
)
def test_the_result_lies_in_the_memory_that_is_pinned(tmp_path, monkeypatch, transforms, buffers):
    write_hdf5(tmp_path / "a.h5", {"u": np.full((4, 20_000), 5.0)})
    made, empty = [], Memory.empty
    monkeypatch.setattr(Memory, "empty", lambda *given: made.append(empty(*given)) or made[-1])
    (batch,) = dp.DataLoader(dp.Dataset(tmp_path / "a.h5", transforms=transforms), 4)
    assert np.shares_memory(batch["u"].numpy(), made[-1]) and len(made) == buffers
    assert torch.all(batch["u"] == 2)


def test_a_custom_readers_array_under_two_names_is_not_overwritten():
    class Twice(dp.Reader):
        def __len__(self):
            return 2

        def _load_sample(self, index):
            return {"u": np.ones(3), "raw": np.ones(3)}

        def _load_batch(self, request):
            (out := request.empty((len(request.indices), 3), np.float64))[...] = 1
            return {"u": out, "raw": out}

    (batch,) = dp.DataLoader(dp.Dataset(Twice(), transforms=dp.Normalize(["u"], 1, 2)), 2)
    assert torch.all(batch["u"] == 0) and torch.all(batch["raw"] == 1)


def test_an_overflow_after_normalizing_names_its_own_sample(tmp_path):
    write_hdf5(tmp_path / "a.h5", {"u": np.array([10.0, 1.0, 1e4])})
    dataset = dp.Dataset(tmp_path / "a.h5", transforms=[dp.Normalize(["u"], 0, 0.01), dp.Cast("float16")])
    with pytest.raises(dp.SampleError, match="sample 2 from"):
        list(dp.DataLoader(dataset, 3))


@pytest.mark.parametrize("block", [8, 100, 1000])
@pytest.mark.parametrize("dtype", ["i2", "f4"])
def test_unpacking_block_by_block_gives_xarrays_values(tmp_path, monkeypatch, block, dtype):
    values = np.random.default_rng(0).random((6, 5, 7))
    values[2, 3] = np.nan
    packing = {"dtype": dtype, "scale_factor": np.float32(0.001), "add_offset": np.float32(0.5), "_FillValue": -999}
    xarray.Dataset({"u": (("t", "y", "x"), values)}).to_netcdf(tmp_path / "a.nc", encoding={"u": packing})
    monkeypatch.setattr("datapipe.arrays.stored.cf.CACHED_BYTES", block)
    (batch,) = dp.DataLoader(NetCDFReader(tmp_path / "a.nc"), 6)
    assert batch["u"].numpy().tobytes() == xarray.load_dataset(tmp_path / "a.nc")["u"].values.tobytes()
