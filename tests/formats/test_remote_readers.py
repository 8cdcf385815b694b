"""Every format gives the same batches from a server as from disk."""

import gzip
import json
import pickle
import shutil
import subprocess
import sys
import tarfile
import textwrap
import traceback

import h5py
import numpy as np
import pytest
import torch
import zarr
from mds_files import write_mds
from servers import S3Server, WebServer

import datapipe as dp
from datapipe.base.field_names import flatten
from datapipe.readers import HDF5Reader, ZarrReader, open_reader
from datapipe.storage.remote import transfers

ROWS, ROW_BYTES = 12, 1 << 16
U = np.random.default_rng(0).integers(0, 1 << 30, (ROWS, ROW_BYTES // 4), np.int32)
U[:, :1000] = np.arange(ROWS)[:, None]  # Compressible enough for no filter to be skipped.
ZARRS = ["v2.zarr", "v3.zarr", "sharded.zarr", "zipped.zarr.zip"]
BY_ROW = [*ZARRS, "contiguous.h5", "gzip.h5", "lzf.h5", "u.npy", "u.npz", "mds", "shards", "u.tar"]
NAMES = [*BY_ROW, "mds_zstd", "cases"]


@pytest.fixture(autouse=True)
def short_pauses_and_own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user cache"))
    monkeypatch.setattr(transfers, "_FIRST_PAUSE", 0.001)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root, row = tmp_path_factory.mktemp("served"), (1, U.shape[1])
    for name, version, shards in [("v2", 2, None), ("v3", 3, None), ("sharded", 3, (4, U.shape[1]))]:
        group = zarr.open_group(root / f"{name}.zarr", mode="w", zarr_format=version)
        group.create_array("u", data=U, chunks=row, shards=shards)
    shutil.make_archive(root / "zipped.zarr", "zip", root / "v3.zarr")
    for name, options in [("contiguous", {}), *((c, {"compression": c, "chunks": row}) for c in ("gzip", "lzf"))]:
        with h5py.File(root / f"{name}.h5", "w") as file:
            file.create_dataset("u", data=U, **options)
    np.save(root / "u.npy", U)
    np.savez(root / "u.npz", u=U)
    (root / "cases").mkdir()
    for number in range(ROWS):
        np.save(root / "cases" / f"run_{number}.npy", U[number])
    with tarfile.open(root / "u.tar", "w") as archive:
        for number in range(ROWS):
            archive.add(root / "cases" / f"run_{number}.npy", f"{number}.npy")
    (root / "u.tar.gz").write_bytes(gzip.compress((root / "u.tar").read_bytes(), 1))
    dp.write_shards(open_reader(root / "u.npz"), root / "shards", samples_per_shard=4)
    samples = [{"u": values.tobytes()} for values in U]
    for name, compression in [("mds", None), ("mds_zstd", "zstd")]:
        write_mds(root / name, {"u": (f"ndarray:int32:{U.shape[1]}", ROW_BYTES)}, samples, 4, compression)
    return root


@pytest.fixture(scope="module")
def bucket(root):
    with S3Server() as server:
        server.upload(root)
        yield server


@pytest.fixture
def web(root):
    with WebServer(root) as server:
        yield server


@pytest.fixture(params=["web", "bucket"])
def server(request):
    server = request.getfixturevalue(request.param)
    server.reset()
    return server


def remote(server, name, **options):
    return open_reader(f"{server.url}/{name}", storage_options=server.options | options)


def batches(reader, **options):
    with dp.DataLoader(reader, 5, shuffle=True, seed=3, **options) as loader:
        return [flatten(batch) for batch in loader]


def assert_same_as_disk(reader, path, **options):
    found = batches(reader, **options)
    torch.testing.assert_close(found, batches(open_reader(path)), rtol=0, atol=0)
    assert sorted(int(row[0]) for batch in found for values in batch.values() for row in values) == list(range(ROWS))


@pytest.mark.parametrize("name", NAMES)
def test_batches_equal_those_from_disk_through_503s_and_dropped_connections(server, root, name, caplog):
    if isinstance(server, WebServer):
        server.fail(*["503", "", "drop", "", "", "cut", "", ""] * 6)
    reader = remote(server, name, retries=20)
    if isinstance(server, S3Server):  # Its client pauses for up to a second, so it gets few.
        server.fail("cut", "cut", ["503", "drop"][NAMES.index(name) % 2], match=f"/{name}")
    assert_same_as_disk(reader, root / name)
    assert isinstance(server, WebServer) or not server.faults
    assert "one sample at a time" not in caplog.text


@pytest.mark.parametrize("name", BY_ROW)
def test_a_sample_costs_little_more_than_its_own_bytes(server, name):
    reader = remote(server, name)
    reader[4]
    assert name == "u.tar" or server.sent < U.nbytes / 3  # Indexing a tar reads through small members.
    server.reset()
    (values,) = reader[6][0].values()
    assert np.array_equal(values, U[6])
    assert server.sent < 1.3 * ROW_BYTES


def test_a_block_of_points_fetches_only_its_chunks(tmp_path):
    zarr.create_array(tmp_path / "a.zarr", data=np.arange(4000), chunks=(100,))
    block = {"n_points": 100, "target_keys": ["data"], "method": "block"}
    with WebServer(tmp_path) as web:
        reader = ZarrReader(f"{web.url}/a.zarr", sample_axis=None, coordinated_subsampling=block)
        web.reset()
        rows = reader[0][0]["data"].tolist()
    assert {request.path for request in web.requests} == {f"/a.zarr/c/{row // 100}" for row in rows}


@pytest.mark.parametrize("name", NAMES)
def test_a_server_that_ignores_ranges_gives_the_same_batches(root, name):
    with WebServer(root, ranges=False) as web:
        assert_same_as_disk(remote(web, name), root / name)


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("name", ["v2.zarr", "v3.zarr", "mds"])
def test_a_store_is_read_from_a_server_that_lists_no_folders(root, tmp_path, name):
    shutil.copytree(root / name, tmp_path / name)
    with WebServer(tmp_path, listing=False) as web:
        if name != "mds":
            with pytest.raises(FileNotFoundError, match="consolidate"):
                remote(web, name)
            zarr.consolidate_metadata(tmp_path / name)
        assert_same_as_disk(remote(web, name), root / name)


def test_a_compressed_tar_streams_the_same_samples(server, root):
    found = [int(data["npy"][0]) for data, _ in remote(server, "u.tar.gz")]
    assert found == [int(data["npy"][0]) for data, _ in open_reader(root / "u.tar.gz")] == list(range(ROWS))


def test_an_absent_chunk_is_filled_and_a_refused_one_is_an_error(tmp_path):
    zarr.create_array(tmp_path / "a.zarr", data=np.array([7, 1]), chunks=(1,), fill_value=7)
    with WebServer(tmp_path) as web:
        reader = remote(web, "a.zarr", retries=1)
        assert [reader[n][0]["data"] for n in range(2)] == [7, 1]
        for fault in ("503", "403", "drop"):
            web.fail(fault, forever=True)
            with pytest.raises(dp.SampleError, match=r"a\.zarr/c/[01]"):
                batches(reader)


@pytest.mark.parametrize("name", ["v3.zarr", "zipped.zarr.zip", "gzip.h5", "u.npz", "mds", "u.tar", "shards"])
def test_a_failure_of_any_request_is_reported_as_that_and_not_as_damage(web, name):
    remote(web, name)[5]
    web.reset()
    remote(web, name)[5]
    for sound in range(len(web.requests)):
        web.fail(*[""] * sound, *["503"] * 99)
        with pytest.raises((OSError, dp.DataError), match="503") as caught:
            remote(web, name, retries=0)[5]
        assert "damaged" not in str(caught.value)
        web.reset()


@pytest.mark.parametrize(
    ("server", "name"), [("bucket", "v3.zarr"), ("web", "lzf.h5"), ("web", "mds_zstd")], indirect=["server"]
)
def test_forked_workers_and_pickled_copies_read_after_the_parent_has(server, root, name):
    reader = remote(server, name)
    reader[0]
    assert_same_as_disk(reader, root / name, backend=dp.TorchLoader(start_method="fork"), num_workers=2)
    assert_same_as_disk(reader, root / name)
    assert_same_as_disk(pickle.loads(pickle.dumps(reader)), root / name)


def test_forked_workers_fill_one_cache_that_a_later_run_reads(web, root, tmp_path):
    workers = {"backend": dp.TorchLoader(start_method="fork"), "num_workers": 2}
    assert_same_as_disk(remote(web, "sharded.zarr", cache_dir=tmp_path), root / "sharded.zarr", **workers)
    web.reset()
    assert_same_as_disk(remote(web, "sharded.zarr", cache_dir=tmp_path), root / "sharded.zarr")
    assert web.sent < 2000


def test_credentials_are_in_no_metadata_state_repr_or_loader_error(root):
    with WebServer(root, query="sig=hunter2") as web:
        url = f"http://me:hunter2@{web.address}/lzf.h5?sig=hunter2"
        reader = HDF5Reader(url, storage_options={"headers": {"X-Key": "hunter2"}})
        with dp.DataLoader(reader, 2, collate_metadata=True, num_workers=0) as loader:
            _, metadata = next(iter(loader))
            shown = [repr(reader), repr(loader), repr(metadata), json.dumps(loader.state_dict())]
            web.fail("403", forever=True)
            with pytest.raises(dp.SampleError, match="403") as caught:
                list(loader)
    assert metadata[0]["source_file"] == f"{web.url}/lzf.h5"
    assert "hunter2" not in "".join([*shown, *traceback.format_exception(caught.value)])


def test_a_script_with_a_spawned_worker_exits_silently_without_closing_anything(web, bucket, tmp_path):
    bucket.reset()
    script = f"""
        import datapipe as dp
        from datapipe.readers import HDF5Reader, ZarrReader

        if __name__ == "__main__":
            hdf5 = HDF5Reader("{web.url}/lzf.h5")
            store = ZarrReader("{bucket.url}/v3.zarr", storage_options={bucket.options})
            spawned = dp.DataLoader(store, 12, backend=dp.TorchLoader(start_method="spawn"), num_workers=1)
            unfinished = iter(dp.DataLoader(hdf5, 2))
            print(next(iter(spawned))["u"][:, 0].sum().item(), next(unfinished)["u"][1, 0].item())
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(script))
    command = [sys.executable, "-W", "always::ResourceWarning", tmp_path / "train.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stdout, done.stderr) == (0, "66 1\n", "")
