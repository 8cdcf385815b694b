"""A batch's bytes are requested all at once and ahead of need, and the batches stay the same."""

import errno
import io
import itertools
import mmap
import os
import tarfile
import threading

import h5py
import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from servers import WebServer
from slow_storage import NetworkMount, Overlap, eventually
from toys import ON_LINUX, run, write_hdf5

import datapipe as dp
from datapipe import readers
from datapipe.arrays.boxes import Boxes
from datapipe.pipeline.reading import Read
from datapipe.storage import local, mounts, waiting
from datapipe.storage.waiting import side_by_side

pytestmark = pytest.mark.filterwarnings("ignore:.*a shuffled sample decodes")
on_linux = pytest.mark.skipif(not ON_LINUX, reason="only Linux tells of its mounts and takes advice")
SHAPE = (8, 6, 40, 30)
U = np.arange(np.prod(SHAPE), dtype=np.float32).reshape(SHAPE)


def zarr_store(path, names="uv", values=U, **options):
    group = zarr.open_group(path, mode="w")
    for name in names:
        group.create_array(name, data=values, **options)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    write_hdf5(folder / "plain.h5", {"u": U, "v": -U})
    write_hdf5(folder / "gzip.h5", {"u": U, "v": -U}, chunks=(1, 2, 16, 30), compression="gzip")
    with h5py.File(folder / "packed.h5", "w") as file:
        file.create_dataset("u", data=(U % 999).astype(">i2")).attrs["scale_factor"] = 0.5
    np.save(folder / "fortran.npy", np.asfortranarray(U))
    zarr_store(folder / "chunks.zarr", chunks=(1, 3, 20, 30))
    zarr_store(folder / "sharded.zarr", chunks=(1, 3, 20, 30), shards=(2, 6, 40, 30))
    (folder / "loose").mkdir()
    with tarfile.open(folder / "members.tar", "w") as tar:
        for number, values in enumerate(U):
            write_hdf5(folder / "files" / f"{number}.h5", {"u": values, "v": -values})
            np.savez_compressed(folder / f"{number}.npz", u=values, v=-values)
            np.save(folder / "loose" / f"{number}.npy", values)
            np.save(content := io.BytesIO(), values)
            member = tarfile.TarInfo(f"{number}.npy")
            member.size = content.tell()
            tar.addfile(member, io.BytesIO(content.getvalue()))
    dp.write_shards(folder / "plain.h5", folder / "shards", samples_per_shard=1)
    return folder


@pytest.fixture
def server(stored):
    with WebServer(stored) as server:
        yield server


def opener(kind, name, **options):
    return lambda root, **more: getattr(readers, f"{kind}Reader")(f"{root}/{name}", **options | more)


FORMATS = {
    "plain": opener("HDF5", "plain.h5"),
    "gzip": opener("HDF5", "gzip.h5"),
    "packed": opener("HDF5", "packed.h5", decode_cf=True),
    "fortran": opener("Numpy", "fortran.npy"),
    "zarr": opener("Zarr", "chunks.zarr"),
    "sharded": opener("Zarr", "sharded.zarr"),
}
ACCESSES = {
    "rows": {},
    "later axis": {"sample_axis": 2},
    "windows": {"time_window": {"inputs": 2, "axis": 1, "lead": 2}},
    "wrapped crop": {"crop": {"size": [2, 7, 9], "periodic": True}},
    "cropped windows": {"time_window": {"inputs": 2, "axis": 1, "step": 2}, "crop": {"size": [7, 9]}},
}
OTHERS = {
    "files": opener("HDF5", "files"),
    "across files": opener("HDF5", "files", time_window={"inputs": 8, "axis": 0, "across_files": True}),
    "uniform": opener("HDF5", "files", coordinated_subsampling={"n_points": 5, "target_keys": ["u"], "axis": 1}),
    "npz": opener("Numpy", "{0..7}.npz"),
    "tar": opener("Tar", "members.tar"),
    "loose": opener("File", "loose"),
    "shards": opener("TensorShards", "shards"),
    "mix": lambda root: dp.MultiDataset(FORMATS["zarr"](root), dp.split(OTHERS["files"](root), {"a": 1})["a"]),
}
CASES = OTHERS | {
    f"{format} {access}": lambda root, format=format, access=access: FORMATS[format](root, **ACCESSES[access])
    for format, access in itertools.product(FORMATS, ACCESSES)
}


def three_batches(source, **options):
    with dp.DataLoader(source, 3, shuffle=dp.Shuffle(), steps_per_epoch=3, **options) as loader:
        return [{name: value.numpy().tobytes() for name, value in b.flatten_keys("/").items()} for b in loader]


@pytest.mark.parametrize("case", CASES)
def test_once_a_batch_is_fetched_decoding_it_asks_for_nothing(stored, server, monkeypatch, case):
    wanted, decode, late = three_batches(CASES[case](stored), num_workers=0), Read._decode, []

    def watched(stage, batch):
        before = len(server.requests)
        decode(stage, batch)
        late.extend(server.requests[before:])

    monkeypatch.setattr(Read, "_decode", watched)
    assert three_batches(CASES[case](server.url), num_workers=0) == wanted
    assert late == []


@on_linux
@pytest.mark.parametrize("case", CASES)
def test_a_network_mount_gives_the_batches_of_a_disk(stored, monkeypatch, case):
    wanted = three_batches(CASES[case](stored), num_workers=0)
    NetworkMount(monkeypatch, stored)
    assert three_batches(CASES[case](stored), num_workers=1, prefetch_factor=1) == wanted


@pytest.mark.parametrize("backend", [{"num_workers": 0}, {"num_workers": 1}, {"backend": "torch", "num_workers": 1}])
@pytest.mark.parametrize(("case", "at_once"), [("zarr rows", 64), ("files", 7), ("loose", 8), ("mix", 64)])
def test_the_fields_and_files_of_one_batch_are_requested_together(server, case, at_once, backend):
    source = CASES[case](server.url)
    with dp.DataLoader(source, 16, **backend) as loader:
        list(loader if case == "mix" else ())  # Its files are opened in a round of their own.
        server.before_reply = overlap = Overlap(at_once)
        (batch,) = loader
    assert len(batch) == len(source) and overlap.peak >= at_once


@on_linux
@pytest.mark.parametrize(("case", "at_once"), [("zarr rows", 32), ("files", 7), ("loose", 8)])
def test_on_a_network_mount_the_files_of_one_batch_open_together(stored, monkeypatch, case, at_once):
    mount = NetworkMount(monkeypatch, stored)
    loader = dp.DataLoader(CASES[case](stored), 8, num_workers=0)
    mount.before_open = overlap = Overlap(at_once)
    assert len(list(loader)) == 1 and overlap.peak >= at_once


def test_files_that_must_be_counted_open_together(server):
    readers.HDF5Reader(f"{server.url}/files/0.h5")
    overlap = Overlap(7)
    server.before_reply = lambda request: request.path.endswith(tuple(f"{n}.h5" for n in range(1, 8))) and overlap()
    assert len(readers.HDF5Reader(f"{server.url}/files", sample_axis=0)) == 48 and overlap.peak == 7


@pytest.fixture
def long_store(tmp_path):
    zarr_store(tmp_path / "long.zarr", "u", np.arange(1, 201.0)[:, None] * np.ones(12_500), chunks=(1, 12_500))
    with WebServer(tmp_path) as server:
        reader = readers.ZarrReader(f"{server.url}/long.zarr")
        server.reset()
        yield server, reader


def test_requests_run_ahead_of_the_workers_and_none_is_made_twice(long_store):
    server, reader = long_store
    with dp.DataLoader(reader, 2, num_workers=1, prefetch_factor=1) as loader:
        batches = iter(loader)
        taken = list(itertools.islice(batches, 6))
        assert eventually(lambda: len(server.requests) >= 2 * 20)
        assert [value for batch in [*taken, *batches] for value in batch["u"][:, 0].tolist()] == list(range(1, 201))
    assert len(server.requests) == 200 and loader.stats.fetched == 100


def test_read_ahead_keeps_to_the_budget(long_store):
    server, reader = long_store
    with dp.DataLoader(reader, 2, num_workers=1, prefetch_factor=1, memory_budget="4MB") as loader:
        leads = [len(server.requests) - 2 * number for number, _ in enumerate(loader, 1)]
    assert max(leads) * 100_000 <= 1_000_000 and len(server.requests) == 200


def test_a_shards_index_is_read_once(server):
    with dp.DataLoader(FORMATS["sharded"](server.url), 1, shuffle=True) as loader:
        assert sum(len(list(loader)) for _ in range(3)) == 24
    assert sum(request.headers.get("Range", "").startswith("bytes=-") for request in server.requests) == 8


def test_a_shard_that_is_rewritten_or_newly_written_has_its_index_read_again(tmp_path):
    array = zarr.create_array(tmp_path / "a.zarr", shape=(8, 50), dtype="f8", chunks=(1, 50), shards=(4, 50))
    array[:4] = 1
    loader = dp.DataLoader(tmp_path / "a.zarr", 8)
    assert next(iter(loader))["data"][:, 0].tolist() == [1] * 4 + [0] * 4
    array[:] = values = np.random.default_rng(0).random((8, 50))
    assert np.array_equal(next(iter(loader))["data"], values)


@on_linux
def test_bytes_fetched_from_a_shard_never_meet_the_index_of_its_replacement(tmp_path, monkeypatch):
    options = {"shape": (8, 50), "dtype": "f8", "chunks": (1, 50), "shards": (8, 50), "compressors": None}
    array, values = zarr.create_array(tmp_path / "a.zarr", **options), np.arange(1, 9.0)[:, None] * np.ones(50)
    array[1:] = values[1:]
    NetworkMount(monkeypatch, tmp_path)
    decode = Read._decode

    def rewritten_first(stage, batch):
        array[:] = values  # Every chunk moves along by one.
        decode(stage, batch)

    monkeypatch.setattr(Read, "_decode", rewritten_first)
    assert np.array_equal(next(iter(dp.DataLoader(tmp_path / "a.zarr", 8, num_workers=0)))["data"], values)


def test_a_remote_shard_or_chunk_that_was_absent_is_asked_for_again(tmp_path):
    array = zarr.create_array(tmp_path / "a.zarr", shape=(8, 50), dtype="f8", chunks=(1, 50), shards=(4, 50))
    array[0] = 1
    with WebServer(tmp_path) as server:
        reader = readers.ZarrReader(f"{server.url}/a.zarr")
        assert [float(reader[row][0]["data"][0]) for row in (0, 1, 5)] == [1, 0, 0]
        array[1] = array[5] = 2
        assert reader[5][0]["data"][0] == 2
        with pytest.raises(dp.DataError, match="changed"):
            reader[1]


def test_a_compressed_member_of_many_samples_is_downloaded_once(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", u=np.random.default_rng(0).random((64, 2000)))
    with WebServer(tmp_path) as server, dp.DataLoader(f"{server.url}/a.npz", 2, num_workers=4) as loader:
        assert len(list(loader)) == 32
    assert server.sent < 1.1 * (tmp_path / "a.npz").stat().st_size


@on_linux
def test_a_file_that_is_being_written_is_refused_on_a_network_mount(tmp_path, monkeypatch):
    import fcntl

    write_hdf5(tmp_path / "a.h5", {"u": U}, chunks=True)
    NetworkMount(monkeypatch, tmp_path)
    with open(tmp_path / "a.h5") as file, pytest.raises(dp.DataError, match="open for writing"):
        fcntl.flock(file, fcntl.LOCK_EX)
        readers.HDF5Reader(tmp_path / "a.h5")


def test_calls_are_still_made_when_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(waiting, "_POOL", waiting._Pool())
    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert side_by_side(abs, [-1, -2, -3], waits=True) == [1, 2, 3]


def cut(path):
    os.truncate(path, 3000)


def replace(path):
    path.with_suffix(".new").write_bytes(b"something else")
    os.replace(path.with_suffix(".new"), path)


@on_linux
@pytest.mark.parametrize("damage", [cut, replace, os.remove])
def test_a_file_damaged_after_it_was_read_ahead_is_a_named_error_at_its_own_batch(tmp_path, monkeypatch, damage):
    for number in range(40):
        write_hdf5(tmp_path / f"{number}.h5", {"u": np.full(2000, number)})
    mount, seen = NetworkMount(monkeypatch, tmp_path), []
    with dp.DataLoader(tmp_path, 1, num_workers=1, prefetch_factor=1) as loader:
        with pytest.raises(dp.SampleError, match=r"sample 15 from .*15\.h5"):
            for batch in loader:
                seen.append(int(batch["u"][0, 0]))
                if len(seen) == 6:
                    assert eventually(lambda: any(name == "15.h5" for name, *_ in mount.advised))
                    damage(tmp_path / "15.h5")
        assert seen == list(range(15)) and loader.state_dict()["position"] == 15


@pytest.mark.parametrize("damage", [cut, replace, os.remove])
def test_a_remote_file_that_fails_under_read_ahead_is_a_named_error_at_its_own_batch(tmp_path, damage):
    for number in range(30):
        np.save(tmp_path / f"{number}.npy", np.full(2000, number))
    seen = []
    with WebServer(tmp_path) as server, dp.DataLoader(server.url + "/{0..29}.npy", 1, num_workers=2) as loader:
        list(loader)
        damage(tmp_path / "15.npy")
        with pytest.raises(dp.SampleError, match=r"sample 15 from .*15\.npy"):
            seen.extend(int(batch["data"][0, 0]) for batch in loader)
    assert seen == list(range(15))


@on_linux
def test_the_system_is_told_of_just_the_rows_to_come_and_only_while_they_are_not_cached(tmp_path, monkeypatch):
    np.save(tmp_path / "a.npy", np.zeros((300, 4096), np.float32))
    mount = NetworkMount(monkeypatch, tmp_path)
    monkeypatch.setattr("datapipe.pipeline.fetching._LOOK_EVERY", 1e9)
    loader = dp.DataLoader(tmp_path / "a.npy", 1, sampler=range(0, 300, 3), num_workers=0)
    list(loader)
    assert mount.advised == [("a.npy", 128 + 16384 * row, 128 + 16384 * (row + 1)) for row in range(0, 300, 3)]
    mount.advised, mount.cached = [], True
    list(loader)
    assert len(mount.advised) == 16 and loader.stats.fetched == 100


@on_linux
def test_a_warm_disk_costs_no_fetching_and_a_cold_one_gets_it(stored, monkeypatch):
    advised = []
    monkeypatch.setattr(os, "posix_fadvise", lambda *arguments: advised.append(arguments))
    assert len(list(dp.DataLoader(stored / "plain.h5"))) == 8 and not advised
    monkeypatch.setattr(mounts, "cache_misses", itertools.count().__next__)
    assert len(list(loader := dp.DataLoader(stored / "plain.h5"))) == loader.stats.fetched == 8 and advised
    assert len(list(loader := dp.DataLoader(stored / "files"))) == 8 and loader.stats.fetched == 0


@on_linux
def test_touching_a_page_of_a_file_that_has_shrunk_does_not_kill_the_process(tmp_path):
    (tmp_path / "a").write_bytes(bytes(1 << 20))
    blob = local.LocalLocation(str(tmp_path / "a")).blob()
    blob.touch(900_000)
    os.truncate(tmp_path / "a", 10)
    with pytest.raises((OSError, ValueError, dp.DataError)):
        blob.touch(900_000)


@on_linux
def test_links_and_virtual_datasets_are_followed_on_a_network_mount(tmp_path, monkeypatch):
    write_hdf5(tmp_path / "source.h5", {"g/u": U[0]})
    layout = h5py.VirtualLayout(SHAPE[1:], "f4")
    layout[:] = h5py.VirtualSource("source.h5", "g/u", SHAPE[1:])
    with h5py.File(tmp_path / "virtual.h5", "w") as file:
        file.create_virtual_dataset("u", layout)
    for name, target in {"u": "g/u", "g": "g"}.items():
        with h5py.File(tmp_path / f"link_{name}.h5", "w") as file:
            file[name] = h5py.ExternalLink("source.h5", target)
    NetworkMount(monkeypatch, tmp_path)
    for name, key in {"virtual": "u", "link_u": "u", "link_g": ("g", "u")}.items():
        assert np.array_equal(next(iter(dp.DataLoader(tmp_path / f"{name}.h5", 6)))[key], U[0])


@pytest.mark.parametrize("case", ["plain rows", "plain cropped windows", "files", "uniform", "shards"])
def test_a_file_that_cannot_be_mapped_is_read_by_offset(stored, monkeypatch, case):
    wanted = run(dp.DataLoader(CASES[case](stored), 4, steps_per_epoch=1))

    class Refusing(mmap.mmap):
        def __new__(cls, *_, **__):
            raise OSError(errno.ENODEV, "No such device")

    monkeypatch.setattr(local, "FileMap", Refusing)
    assert run(loader := dp.DataLoader(CASES[case](stored), 4, steps_per_epoch=1)) == wanted
    assert loader.stats.unbatched == 0


@given(st.data())
def test_boxes_name_each_chunk_that_they_touch_once(data):
    chunks = data.draw(st.lists(st.integers(1, 4), max_size=3))
    edges = st.lists(st.lists(st.integers(0, 9), min_size=2, max_size=2), min_size=len(chunks), max_size=len(chunks))
    boxes = data.draw(st.lists(edges, max_size=4))
    corners = np.array(boxes, np.int64).reshape(len(boxes), len(chunks), 2)
    points = (point for box in boxes for point in itertools.product(*(range(*edge) for edge in box)))
    wanted = {tuple(at // size for at, size in zip(point, chunks, strict=True)) for point in points}
    assert list(map(tuple, Boxes(corners[..., 0], corners[..., 1]).cells(chunks).tolist())) == sorted(wanted)


def test_calls_side_by_side_may_nest_raise_the_first_error_and_leave_no_threads():
    def inner(outer):
        return sum(side_by_side(lambda item: outer * item, range(70), waits=True))

    assert side_by_side(inner, range(70), waits=True) == [outer * 2415 for outer in range(70)]
    with pytest.raises(KeyError, match="3"):
        side_by_side(dict.fromkeys(range(3)).__getitem__, range(50), waits=True)
    assert eventually(lambda: not any(thread.name == "datapipe-fetch" for thread in threading.enumerate()))
