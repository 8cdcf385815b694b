"""Ragged samples and mixes are read straight into the batch, and give what their samples give one by one."""

import gc
import os
import tempfile
import weakref
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from toys import Listed, frozen, run, write_hdf5

import datapipe as dp
from datapipe.base.memory import Memory
from datapipe.readers import HDF5Reader, NumpyReader, TensorShardsReader


def write_groups(path, samples):
    return write_hdf5(path, {f"case_{n}/{name}": v for n, sample in enumerate(samples) for name, v in sample.items()})


@settings(max_examples=150)
@given(data=st.data())
def test_any_mix_of_ragged_sources_equals_its_samples_collated(data):
    axis, timed = data.draw(st.integers(0, 1)), data.draw(st.booleans())
    dtype = data.draw(st.sampled_from(["<f4", ">f4", "u1", "<c8"]))
    options = {"time_window": {"inputs": 2, "axis": 0}} if timed else {}
    if short := data.draw(st.sampled_from([None, "keep", "pad"])):
        method = data.draw(st.sampled_from(["block", "uniform"]))
        group = {"n_points": 3, "target_keys": ["u"], "axis": data.draw(st.integers(0, 1)), "method": method}
        options["coordinated_subsampling"] = group | {"if_short": short}
    groups = ["input/u", "target/u"] if timed else ["u"]
    collate = data.draw(st.sampled_from([dp.ConcatCollator, lambda *a, **k: dp.PadCollator(*a, **k, pad_value=7)]))
    collate, rng = collate(groups, axis=axis + timed), np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        members = []
        for number in range(data.draw(st.integers(1, 3))):
            lengths = data.draw(st.lists(st.integers(0, 5), min_size=1, max_size=3))
            shapes = [(*[4] * timed, *np.roll([length, 2], axis)) for length in lengths]
            samples = [{"u": rng.integers(1, 99, shape).astype(dtype), "id": rng.random()} for shape in shapes]
            path = write_groups(Path(folder, f"{number}.h5"), samples)
            if data.draw(st.booleans()):
                members.append(HDF5Reader(path, sample_groups="case_*", **options))
            else:
                stored = dp.write_shards(HDF5Reader(path, sample_groups="case_*"), f"{folder}/{number}")
                members.append(TensorShardsReader(stored, **options))
        dataset = dp.MultiDataset(*members) if len(members) > 1 else dp.Dataset(members[0])
        order = data.draw(st.permutations(range(len(dataset))))
        with dp.DataLoader(dataset, len(order), sampler=order, collate_fn=collate, num_workers=0) as loader:
            assert run(loader) == [frozen(collate([dataset[index] for index in order]))]
        assert loader.stats.unbatched == 0


def allocated(monkeypatch, loader):
    """The bytes of all buffers that the first batch takes, over those of the batch."""
    sizes = []
    for name in ("empty", "empty_tensor"):
        real = getattr(Memory, name)
        monkeypatch.setattr(Memory, name, lambda *given, real=real: (out := real(*given), sizes.append(out.nbytes))[0])
    batch = next(iter(loader))
    return sum(sizes) / batch["u"].nbytes


@pytest.mark.parametrize("kind", [dp.PadCollator, dp.ConcatCollator])
def test_ragged_samples_are_read_into_the_buffer_that_is_handed_over(tmp_path, monkeypatch, kind):
    path = write_groups(tmp_path / "a.h5", [{"u": np.ones((3 + n, 2))} for n in range(4)])
    loader = dp.DataLoader(HDF5Reader(path, sample_groups="case_*"), 4, collate_fn=kind(), num_workers=0)
    assert allocated(monkeypatch, loader) == 1


def test_the_members_of_a_mix_fill_one_buffer(tmp_path, monkeypatch):
    paths = [write_hdf5(tmp_path / f"{n}.h5", {"u": np.full((4, 2), n)}) for n in range(3)]
    mix = dp.MultiDataset(paths[0], dp.MultiDataset(*paths[1:]))
    assert allocated(monkeypatch, dp.DataLoader(mix, 12, shuffle=True, num_workers=0)) == 1


@pytest.mark.parametrize("mixed", [False, True])
def test_windows_of_several_files_share_a_series_that_has_no_sample_axis(tmp_path, mixed):
    for number, steps in enumerate((4, 5)):
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            file["t"] = 100.0 * number + np.arange(steps)
            file["u"] = file["t"][()] + 10 * np.arange(3)[:, None]
            file["t"].dims[0].label, file["u"].dims[0].label, file["u"].dims[1].label = "step", "run", "step"
    options = {"sample_axis": "run", "time_window": {"inputs": 2, "axis": "step"}}
    members = [HDF5Reader(path, **options) for path in sorted(tmp_path.iterdir())]
    dataset = dp.MultiDataset(*members) if mixed else dp.Dataset(HDF5Reader(tmp_path, **options))
    with dp.DataLoader(dataset, len(dataset)) as loader:
        assert run(loader) == [frozen(torch.stack([data for data, _ in dataset]))]
    assert loader.stats.unbatched == 0


def test_samples_that_differ_on_two_axes_or_in_dtype_are_still_read_whole(tmp_path):
    samples = [{"u": np.full((1 + n, 3 + n), n, "f8" if n % 2 else "f4")} for n in range(4)]
    reader = HDF5Reader(write_groups(tmp_path / "a.h5", samples), sample_groups="case_*")
    steps = [dp.Cast("float32"), dp.FieldSlice({"u": {0: [0], 1: [0]}})]
    with dp.DataLoader(dp.Dataset(reader, transforms=steps), 4) as loader:
        assert next(iter(loader))["u"].flatten().tolist() == [0, 1, 2, 3]
    assert loader.stats.unbatched == 0


def test_a_file_is_checked_for_changes_once_before_a_batch_and_once_after(tmp_path, monkeypatch):
    path = write_groups(tmp_path / "a.h5", [{"u": np.ones(2)}] * 8)
    with dp.DataLoader(HDF5Reader(path, sample_groups="case_*"), 8, collate_metadata=True, num_workers=0) as loader:
        list(loader)
        calls, stat = [], os.stat
        monkeypatch.setattr(os, "stat", lambda path, **options: calls.append(path) or stat(path, **options))
        list(loader)
        assert calls == [str(path)] * 2


def test_small_samples_of_a_rewritten_file_are_read_anew(tmp_path):
    path = write_groups(tmp_path / "a.h5", [{"u": np.zeros(1 + n)} for n in range(2)])
    loader = dp.DataLoader(HDF5Reader(path, sample_groups="case_*"), 2, collate_fn=dp.ConcatCollator())
    assert next(iter(loader))["u"].tolist() == [0] * 3
    os.replace(write_groups(tmp_path / "b.h5", [{"u": np.ones(2 + n)} for n in range(2)]), path)
    assert next(iter(loader))["u"].tolist() == [1] * 5


def test_a_readers_own_ragged_batch_is_a_list():
    class Whole(Listed):
        def _load_batch(self, request):
            return {"u": [self.samples[index]["u"] for index in request.indices]}

    with dp.DataLoader(Whole([{"u": np.arange(n)} for n in (1, 3)]), 2, collate_fn=dp.ConcatCollator()) as loader:
        assert next(iter(loader))["u"].tolist() == [0, 0, 1, 2]
    assert loader.stats.unbatched == 0


def test_a_subclass_can_build_on_a_built_in_readers_batch(tmp_path):
    class Negated(NumpyReader):
        def _load_batch(self, request):
            return {name: -values for name, values in super()._load_batch(request).items()}

    np.save(tmp_path / "a.npy", np.arange(3))
    assert next(iter(dp.DataLoader(Negated(tmp_path / "a.npy"), 3)))["data"].tolist() == [0, -1, -2]


def test_a_mix_within_a_mix_can_be_measured(tmp_path):
    np.save(rows := tmp_path / "rows.npy", np.arange(8.0).reshape(4, 2))
    assert dp.compute_stats(dp.MultiDataset(rows, rows, dp.MultiDataset(rows, rows)))["data"].mean == 3.5


def test_a_collator_keeps_no_memory_once_its_loader_is_closed(monkeypatch):
    blocks, empty = [], Memory.empty
    monkeypatch.setattr(Memory, "empty", lambda *given: (out := empty(*given), blocks.append(weakref.ref(out.base)))[0])
    reader = Listed([{"u": torch.ones(50_000 + n)} for n in range(2)])
    with dp.DataLoader(reader, 2, collate_fn=dp.PadCollator()) as loader:
        assert sum(1 for _ in loader) == 1
    gc.collect()
    assert blocks and not any(block() for block in blocks)
