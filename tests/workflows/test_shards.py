import errno
import itertools
import json
import os
import signal
import sys
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from servers import WebServer
from toys import Counting, Jitter, Listed, Simulation, frozen, ids, run

import datapipe as dp
from datapipe.base.field_names import flatten
from datapipe.base.memory import TORCH_DTYPES, raw_bytes
from datapipe.readers import TensorShardsReader
from datapipe.storage.local import LocalBlob
from datapipe.storage.location import Blob

DTYPES = [*TORCH_DTYPES.values(), torch.bfloat16, torch.float8_e4m3fn]


def bits(data):
    return {name: (v.dtype, v.shape, raw_bytes(v.contiguous()).tobytes()) for name, v in flatten(data).items()}


def files(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.fixture
def sixty(tmp_path):
    return dp.write_shards(Counting(60), tmp_path / "sixty", samples_per_shard=7)


@given(st.data())
def test_nested_and_ragged_samples_of_every_dtype_round_trip_bit_for_bit(data):
    names = data.draw(st.lists(st.sampled_from(["a", "g/b", "g/h/c", "é d", "__metadata__", "shapes/a"]), unique=True))
    samples, rng = [{} for _ in range(data.draw(st.integers(1, 5)))], np.random.default_rng(0)
    for name in names:
        dtype, ndim, ragged = data.draw(st.tuples(st.sampled_from(DTYPES), st.integers(0, 3), st.booleans()))
        shape = None
        for sample in samples:
            shape = data.draw(st.tuples(*[st.integers(0, 3)] * ndim)) if ragged or shape is None else shape
            sample[name] = torch.empty(shape, dtype=dtype)
            raw_bytes(sample[name])[:] = rng.integers(0, 2 if dtype == torch.bool else 256, sample[name].nbytes)
    with tempfile.TemporaryDirectory() as folder:
        dp.write_shards(Listed(samples), folder, samples_per_shard=data.draw(st.integers(1, 4)))
        with dp.DataLoader(folder, 3, collate_fn=list) as loader:
            assert [bits(data) for batch in loader for data, _ in batch] == list(map(bits, samples))
            assert [bits(data) for data, _ in loader.dataset] == list(map(bits, samples))


def test_metadata_survives_and_a_shard_is_plain_safetensors(tmp_path):
    metadata = [{"case": "a", "speed": np.float32(2), "box": [1, 2]}, {"case": "a", "path": Path("b"), "none": None}]
    dp.write_shards(Listed([{"g": {"x": [1, 2]}}, {"g": {"x": [3, 4]}}], metadata), tmp_path)
    assert [metadata for _, metadata in TensorShardsReader(tmp_path)] == [
        {"case": "a", "speed": 2.0, "box": [1, 2], "original_index": 0, "index": 0},
        {"case": "a", "path": "b", "none": None, "original_index": 1, "index": 1},
    ]
    assert safetensors.torch.load_file(next(tmp_path.glob("*.safetensors")))["values/g/x"].tolist() == [[1, 2], [3, 4]]


def test_the_frozen_shards_of_version_1_open_whole():
    reader = TensorShardsReader(Path(__file__).parents[1] / "fixtures/shards-v1")
    reader.verify()
    for index, (data, metadata) in enumerate(reader):
        assert frozen(data) == {
            "id": (torch.int64, (), index),
            "cloud/xyz": (torch.bfloat16, (index + 1, 3), [[index] * 3] * (index + 1)),
            "wave": (torch.complex128, (1,), [1j * index]),
        }
        assert metadata == {"case": "frozen", "original_index": index, "index": index} | (
            {"odd": True} if index == 1 else {}
        )
    assert len(reader) == 3


@pytest.mark.parametrize("workers", [0, 2])
def test_a_view_is_stored_after_its_transforms_on_any_workers(tmp_path, workers):
    reader = dp.split(Counting(coordinated_subsampling={"n_points": 3, "target_keys": "row"}), {"a": 0.5, "b": 0.5})[
        "a"
    ]
    dataset = dp.Dataset(reader, batch_transforms=Jitter())
    dp.write_shards(dataset, tmp_path, samples_per_shard=2, num_workers=workers, progress=True)
    assert run(dp.DataLoader(tmp_path, 3)) == run(dp.DataLoader(dataset, 3))


def test_streams_and_torch_datasets_can_be_stored(tmp_path):
    assert ids(dp.DataLoader(dp.write_shards(Simulation(7), tmp_path / "a", samples_per_shard=3))) == list(range(7))
    pairs = TensorShardsReader(dp.write_shards([(torch.ones(2), 7), (torch.zeros(2), 8)], tmp_path / "b"))
    assert frozen(pairs[1][0]) == {"0": (torch.float32, (2,), [0, 0]), "1": (torch.int64, (), 8)}


def test_samples_and_points_can_be_shuffled_and_floats_lowered(tmp_path):
    samples = [{"id": index, "row": np.arange(50), "p": np.arange(50.0), "t": np.float16(1)} for index in range(20)]
    dp.write_shards(
        Listed(samples), tmp_path, samples_per_shard=6, shuffle=True, shuffle_points=["row", "p"], precision="float32"
    )
    (batch,) = dp.DataLoader(tmp_path, 20)
    assert sorted(ids([batch])) == list(range(20)) != ids([batch])
    assert [batch[name].dtype for name in ("p", "row", "t")] == [torch.float32, torch.int64, torch.float16]
    assert torch.equal(batch["p"].long(), batch["row"])
    assert batch["row"].sort().values.tolist() == [list(range(50))] * 20
    assert len(batch["row"].unique(dim=0)) == 20


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        ([{"p": 1e5}], {"precision": "float16"}, "100000, which float16 can't hold"),
        ([{"p": 1}], {"precision": {"p": "float16"}}, "not a float"),
        ([{"p": [1, 2], "q": [1]}], {"shuffle_points": ["p", "q"]}, "share their first axis"),
        ([{"p": 1}, {"p": 1.0}], {"samples_per_shard": 1}, "same fields and dtypes"),
        ([{"p": 1}, {"p": [1]}], {}, "number of axes"),
        ([], {}, "no samples"),
    ],
)
def test_what_cannot_be_stored_is_an_error_and_leaves_no_index(tmp_path, samples, options, message):
    with pytest.raises(dp.DataError, match=message):
        dp.write_shards(Listed(samples), tmp_path, **options)
    assert not (tmp_path / "shards.json").exists()


def test_shards_are_replaced_only_on_overwrite_even_from_themselves(sixty):
    (sixty / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        dp.write_shards(Counting(3), sixty)
    dp.write_shards(sixty, sixty, samples_per_shard=30, overwrite=True)
    assert ids(dp.DataLoader(sixty, 8)) == list(range(60))
    assert len(files(sixty)) == 4


def die_at_file_operation(number):
    calls = itertools.count()

    def fatal(real):
        return lambda *args: os.kill(os.getpid(), signal.SIGKILL) if next(calls) == number else real(*args)

    os.fsync, os.replace, os.unlink = map(fatal, (os.fsync, os.replace, os.unlink))


@pytest.mark.skipif(sys.platform == "win32", reason="forks")
@pytest.mark.parametrize("overwrite", [False, True])
def test_a_writer_killed_at_any_step_and_rerun_gives_the_same_files(tmp_path, overwrite):
    def write(folder):
        return dp.write_shards(Counting(5), folder, samples_per_shard=2, shuffle=True, overwrite=overwrite)

    wanted = files(write(tmp_path / "unbroken"))
    for step in itertools.count():
        folder = tmp_path / str(step)
        if overwrite:
            dp.write_shards(Counting(1), folder)
        if not (child := os.fork()):
            die_at_file_operation(step)
            try:
                write(folder)
            finally:
                os._exit(0)
        if os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0:
            break
        if (folder / "shards.json").exists() or overwrite:
            TensorShardsReader(folder).verify()
        assert files(write(folder)) == wanted
    assert step > 20


def test_a_full_disk_leaves_nothing_complete_and_a_rerun_reads_only_what_is_left(tmp_path, monkeypatch):
    read, calls = [], itertools.count()

    class Recording(Counting):
        def _load_sample(self, index):
            read.append(index)
            return super()._load_sample(index)

    def fsync(descriptor):
        if next(calls) == 7:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="No space"):
        dp.write_shards(Recording(), tmp_path, samples_per_shard=2)
    with pytest.raises(FileNotFoundError, match="did not finish"):
        TensorShardsReader(tmp_path)
    read.clear()
    dp.write_shards(Recording(), tmp_path, samples_per_shard=2)
    assert set(read) == {0, 1, 6, 7, 8, 9}  # The first shard shows that the source is the same.
    assert ids(dp.DataLoader(tmp_path)) == list(range(10))


def test_a_rerun_with_other_transforms_does_not_mix_with_the_unfinished_one(tmp_path):
    with pytest.raises(dp.SampleError):
        dp.write_shards(
            dp.Dataset(Counting(), transforms=lambda d: d if d["id"] < 6 else None), tmp_path, samples_per_shard=2
        )
    dp.write_shards(dp.Dataset(Counting(), transforms=lambda d: d.set("id", -d["id"])), tmp_path, samples_per_shard=2)
    assert ids(dp.DataLoader(tmp_path)) == list(range(0, -10, -1))


def test_batches_cross_shards_and_windows_and_match_on_every_backend(sixty):
    loader = dp.DataLoader(sixty, 8, shuffle=True, backend=dp.TensorShardsLoader(2, 1, 1))
    batches = list(loader)
    assert [len(batch) for batch in batches] == [8] * 7 + [4]
    assert sorted(ids(batches)) == list(range(60))
    assert len({index // 7 for index in ids(batches)[:11]}) == 2
    for backend in ("threads", "torch"):
        assert run(dp.DataLoader(sixty, 8, shuffle=dp.WindowShuffle(2), backend=backend)) == run(batches)


def test_a_state_carries_the_window_and_its_lanes_to_other_ranks(sixty):
    savers = [dp.DataLoader(sixty, 3, shuffle=dp.WindowShuffle(2), rank=rank, world_size=2) for rank in (0, 1)]
    batches = [iter(loader) for loader in savers]
    for rank in batches:
        next(rank)
    resumed = dp.DataLoader(sixty, 6, shuffle=True)
    resumed.load_state_dict(json.loads(json.dumps(savers[0].state_dict())))
    assert resumed.backend == "shards"
    assert [sorted(ids([step])) for step in resumed] == [sorted(ids(step)) for step in zip(*batches, strict=True)]
    with pytest.warns(UserWarning, match=r"2 lanes, which 4 ranks can't divide.* 2 times"):
        dp.DataLoader(sixty, shuffle=True, rank=0, world_size=4).load_state_dict(savers[0].state_dict())
    with pytest.raises(dp.DataError, match=r"'shards_per_window': 2.* there .*'shards_per_window': 3"):
        dp.DataLoader(sixty, shuffle=dp.WindowShuffle(3)).load_state_dict(savers[0].state_dict())


def test_a_window_that_contradicts_the_order_is_an_error(sixty):
    with pytest.raises(dp.DataError, match="contradicts"):
        dp.DataLoader(sixty, shuffle=dp.WindowShuffle(3), backend=dp.TensorShardsLoader(2))


def test_one_shard_on_two_ranks_of_two_workers_is_split_by_sample(tmp_path):
    dp.write_shards(Counting(12), tmp_path)
    ranks = [dp.DataLoader(tmp_path, 2, shuffle=True, rank=rank, world_size=2, num_workers=2) for rank in (0, 1)]
    assert sorted(index for loader in ranks for index in ids(loader)) == list(range(12))
    assert len(ranks[0]) == len(dp.DataLoader(tmp_path, 2, rank=0, world_size=2, num_workers=0)) == 3


@pytest.fixture(scope="module")
def sixty_six_shards(tmp_path_factory):
    return dp.write_shards(Counting(655, points=5000), tmp_path_factory.mktemp("shards"), samples_per_shard=10)


@pytest.mark.parametrize("world_size", [1, 2, 4])
def test_an_epoch_reads_little_more_than_the_stored_bytes_on_any_ranks(sixty_six_shards, world_size):
    stored, seen = sum(map(len, files(sixty_six_shards).values())), []
    with WebServer(sixty_six_shards) as server:
        for rank in range(world_size):
            with dp.DataLoader(
                server.url, 4, shuffle=True, rank=rank, world_size=world_size, mask_key="real"
            ) as loader:
                seen += ids(batch[batch["real"]] for batch in loader)
        assert sorted(seen) == list(range(655))
        assert stored <= server.sent <= 1.1 * stored


def test_memory_does_not_grow_with_ten_times_the_data(tmp_path, monkeypatch):
    monkeypatch.setattr(LocalBlob, "whole", Blob.whole)  # Hold shards in the process's own memory, as for a URL.
    peaks = []
    for shards in (10, 100):
        folder = dp.write_shards(Counting(8 * shards, points=4000), tmp_path / str(shards), samples_per_shard=8)
        with dp.DataLoader(folder, 1, shuffle=True, backend=dp.TensorShardsLoader(2, 1), num_workers=1) as loader:
            tracemalloc.start()
            assert sum(1 for _ in loader) == 8 * shards
        described, peak = tracemalloc.get_traced_memory()  # The description of each shard stays.
        peaks.append((peak - described) / (8 * 4000 * 8))
        tracemalloc.stop()
    assert 3 <= min(peaks) <= max(peaks) < 8  # In shards: two windows of two, and what is in flight.


def test_verify_lists_every_damaged_shard(sixty):
    first, second, *_ = sorted(sixty.glob("*.safetensors"))
    first.write_bytes(first.read_bytes()[:-1] + b"\xff")
    second.unlink()
    with pytest.raises(dp.DataError, match=f"{first.name}, .*{second.name}"):
        TensorShardsReader(sixty).verify()


def test_a_truncated_shard_is_an_error_or_is_replaced_also_between_epochs(sixty):
    loader = dp.DataLoader(sixty, 8)
    list(loader)
    os.truncate(shard := sorted(sixty.glob("*.safetensors"))[2], 300)
    with pytest.raises(dp.SampleError, match=f"sample 14 from .*{shard.name}.*truncated"):
        list(loader)
    replaced = ids(dp.DataLoader(sixty, 8, on_error="replace"))
    assert replaced == ids(dp.DataLoader(sixty, 8, on_error="replace", backend="threads"))
    assert (len(replaced), set(replaced) & set(range(14, 21))) == (60, set())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "Upgrade"),
        ('"shard-00000', '"../shard-00000', "names the file"),
        ('"samples": 60', '"samples": 61', "add up"),
    ],
)
def test_an_index_that_cannot_be_trusted_is_refused(sixty, old, new, message):
    (sixty / "shards.json").write_text((sixty / "shards.json").read_text().replace(old, new))
    with pytest.raises(dp.DataError, match=f"shards.json: .*{message}"):
        TensorShardsReader(sixty)


def test_folders_join_and_fields_can_be_chosen(tmp_path):
    for name in "ab":
        dp.write_shards(Counting(2), tmp_path / f"part_{name}")
    for path in ([tmp_path / "part_a", tmp_path / "part_b"], tmp_path / "part_*"):
        assert run(dp.DataLoader(TensorShardsReader(path, fields=["id"]), 4)) == [
            {"id": (torch.int64, (4,), [0, 1, 0, 1])}
        ]
    with pytest.raises(dp.DataError, match="Did you mean 'row'"):
        TensorShardsReader(tmp_path / "part_a", fields=["rows"])


@pytest.mark.skipif(sys.platform == "win32", reason="forks")
def test_a_loader_that_has_run_still_works_in_a_forked_child(sixty):
    loader = dp.DataLoader(
        TensorShardsReader(sixty / "shards.json"), 2, backend=dp.TensorShardsLoader(1, 0), timeout=20
    )
    list(loader)
    if not (child := os.fork()):
        try:
            os._exit(ids(loader) != list(range(60)))
        finally:
            os._exit(2)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
