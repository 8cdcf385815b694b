"""ZarrReader on zarr-python's own objects, on Icechunk and on kerchunk's references."""

import json
import multiprocessing
import pickle

import fsspec
import numpy as np
import pytest
import xarray as xr
import zarr
from held_stores import in_icechunk, in_memory, references
from omegaconf import OmegaConf
from servers import WebServer
from weather_files import era5, iso, saved

import datapipe as dp
from datapipe.readers import ZarrReader, open_reader

pytestmark = pytest.mark.filterwarnings("ignore:.*Zarr (format 3|version 3|V3)")
DATA = era5(steps=10)[["temperature", "sst", "orography"]]
SHARDED = {"temperature": {"chunks": (1, 2, 6, 8), "shards": (5, 4, 6, 8)}}
DEFLATED = {"temperature": {"zlib": True, "shuffle": True, "chunksizes": (2, 1, 6, 8)}}


def zipped(folder):
    with zarr.storage.ZipStore(folder / "a.zip", mode="w") as store:
        for key, value in in_memory(DATA)._store_dict.items():
            zarr.core.sync.sync(store.set(key, value))
    return zarr.storage.ZipStore(folder / "a.zip", mode="r")


def reference_system(folder):
    return fsspec.filesystem("reference", fo=references(DATA, folder / "a.nc", encoding=DEFLATED), asynchronous=True)


STORES = {
    "memory-2": lambda folder: in_memory(DATA, zarr_format=2),
    "memory-sharded": lambda folder: in_memory(DATA, encoding=SHARDED),
    "inner-group": lambda folder: zarr.open_group(in_memory(DATA, group="a/b"), mode="r")["a/b"],
    "local": lambda folder: zarr.storage.LocalStore(saved(DATA, folder / "a.zarr")),
    "local-group": lambda folder: zarr.open_group(saved(DATA, folder / "a.zarr", group="g"), mode="r")["g"],
    "zip": zipped,
    "wrapped": lambda folder: zarr.storage.WrapperStore(in_memory(DATA)),
    "mapper": lambda folder: fsspec.get_mapper(str(saved(DATA, folder / "a.zarr"))),
    "icechunk": lambda folder: in_icechunk(DATA, folder),
    "icechunk-sharded-group": lambda folder: zarr.open_group(in_icechunk(DATA, folder, encoding=SHARDED), mode="r"),
    "reference-store": lambda folder: zarr.storage.FsspecStore(reference_system(folder), read_only=True, path=""),
    "reference-mapper": lambda folder: fsspec.get_mapper("reference://", fo=references(DATA, folder / "a.nc")),
    "reference-url": lambda folder: "reference::" + references(DATA, folder / "a.nc", encoding=DEFLATED),
}


def everything(source, **options):
    with dp.DataLoader(source, 1000, **options) as loader:
        (batch,) = loader
    return batch


def assert_holds_data(source, **options):
    window = {"inputs": 1, "axis": "time", "step": "12h"}
    reader = open_reader(source, select={"level": [850, 250]}, time_window=window, **options)
    assert type(reader) is ZarrReader and reader.dates == iso(DATA.time[:-2])
    for batch in everything(reader), everything(pickle.loads(pickle.dumps(reader))):
        np.testing.assert_array_equal(batch["target", "temperature"][:, 0], DATA.temperature.sel(level=[850, 250])[2:])
        np.testing.assert_array_equal(batch["input", "sst"][:, 0], DATA.sst[:-2])
        np.testing.assert_array_equal(batch["orography"][0], DATA.orography)


@pytest.mark.parametrize("kind", STORES)
def test_every_kind_of_store_gives_what_xarray_wrote(kind, tmp_path):
    assert_holds_data(STORES[kind](tmp_path))


def test_references_come_as_storage_options_from_a_config(tmp_path):
    config = OmegaConf.create({"fo": references(DATA, tmp_path / "a.nc", encoding=DEFLATED)})
    assert_holds_data("reference://", storage_options=config)


def test_references_lead_to_a_server(tmp_path):
    with WebServer(tmp_path) as server:
        options = {"fo": references(DATA, tmp_path / "a.nc", f"{server.url}/a.nc"), "remote_protocol": "http"}
        assert_holds_data("reference://", storage_options=options)


def test_references_to_packed_values_are_decoded_as_xarray_decodes_the_file(tmp_path):
    packing = {"sst": {"dtype": "int16", "scale_factor": 0.01, "add_offset": 290.0, "_FillValue": -32767}}
    data = DATA[["sst"]].assign(count=("time", np.arange(10)))
    batch = everything("reference::" + references(data, tmp_path / "a.nc", encoding=packing))
    np.testing.assert_array_equal(batch["sst"], xr.load_dataset(tmp_path / "a.nc").sst)
    assert batch["count"].tolist() == list(range(10))


def test_a_referenced_file_that_has_gone_is_an_error_and_no_fill_value(tmp_path):
    reader = ZarrReader("reference::" + references(DATA, tmp_path / "a.nc"), fields=["sst"])
    (tmp_path / "a.nc").unlink()
    with pytest.raises(dp.DataError, match=r"'sst' can't be read.*a\.nc"):
        reader[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "needs its references"), ({"fo": {}, "retries": 3}, "'retries' is not an option"), ({"fo": 3}, "can't open")],
)
def test_references_with_wrong_options_are_refused(options, message):
    with pytest.raises(dp.DataError, match=message):
        open_reader("reference://", storage_options=options)


def test_an_icechunk_session_keeps_to_its_snapshot(tmp_path):
    first = ZarrReader(in_icechunk(DATA, tmp_path), fields=["sst"])
    second = ZarrReader(in_icechunk(-DATA, tmp_path), fields=["sst"])
    np.testing.assert_array_equal(everything(first)["sst"], DATA.sst)
    np.testing.assert_array_equal(everything(second)["sst"], -DATA.sst)


def test_a_session_or_repository_is_refused_with_the_way_to_its_store(tmp_path):
    for build in (open_reader, ZarrReader, dp.Dataset):
        with pytest.raises(dp.DataError, match=r"readonly_session\(\"main\"\)\.store"):
            build(in_icechunk(DATA, tmp_path).session)


@pytest.mark.parametrize("opener", [open_reader, ZarrReader])
@pytest.mark.parametrize("version", [0, 1])
def test_a_file_of_references_is_refused_with_the_way_to_read_it(tmp_path, opener, version):
    kerchunk = pytest.importorskip("kerchunk.hdf")
    xr.Dataset({"u": ("x", np.arange(3.0))}).to_netcdf(tmp_path / "u.nc")
    found = kerchunk.SingleHdf5ToZarr(str(tmp_path / "u.nc")).translate()
    (path := tmp_path / "refs.json").write_text(json.dumps(found if version else found["refs"]))
    with pytest.raises(dp.DataError, match=r'kerchunk.* Put "reference::" in front'):
        opener(path)
    assert len(opener(f"reference::{path}")) == 3


def test_the_folder_of_an_icechunk_repository_is_refused_with_the_way_to_its_store(tmp_path):
    icechunk = pytest.importorskip("icechunk")
    session = icechunk.Repository.create(icechunk.local_filesystem_storage(str(tmp_path))).writable_session("main")
    zarr.create_array(session.store, name="u", data=np.arange(3))
    session.commit("Add u")
    with pytest.raises(dp.DataError, match=r"is an Icechunk repository.*readonly_session"):
        open_reader(tmp_path)


def test_an_array_is_the_field_data_and_uncommon_codecs_are_read():
    filters = [zarr.codecs.numcodecs.Delta(dtype="int64")]
    array = zarr.create_group({}).create_array("a/u", data=np.arange(12).reshape(6, 2), chunks=(2, 2), filters=filters)
    assert everything(array)["data"].tolist() == array[:].tolist()


def test_only_the_needed_chunks_are_asked_for():
    class Noting(zarr.storage.WrapperStore):
        async def get(self, key, *rest, **options):
            asked.append(key)
            return await super().get(key, *rest, **options)

    asked, store = [], in_memory(DATA, encoding={"temperature": {"chunks": (1, 1, 6, 8)}})
    reader = ZarrReader(Noting(store), fields=["temperature"], select={"level": [500]})
    assert not any(key.startswith("temperature/c") for key in asked)
    reader[7]
    assert [key for key in asked if key.startswith("temperature/c")] == ["temperature/c/7/1/0/0"]


def test_a_shard_that_is_written_again_is_not_read_by_its_old_index():
    array = zarr.create_array({}, data=np.zeros((4, 50)), chunks=(1, 50), shards=(4, 50), fill_value=-1)
    reader = ZarrReader(array)
    assert not reader[3][0]["data"].any()
    array[:] = np.random.default_rng(0).random((4, 50))
    assert reader[3][0]["data"].tolist() == array[3].tolist()


def test_an_absent_chunk_is_the_fill_value_or_an_error():
    array = zarr.create_array({}, shape=(2, 3), dtype="f4", chunks=(1, 3), fill_value=7)
    assert ZarrReader(array)[0][0]["data"].tolist() == [7, 7, 7]
    with pytest.raises(dp.DataError, match=r"MemoryStore.*missing"):
        ZarrReader(array, missing_chunks="error")[0]


def test_an_empty_store_is_refused():
    with pytest.raises(dp.DataError, match=r"MemoryStore.*not a Zarr store"):
        open_reader(zarr.storage.MemoryStore())


def test_stores_are_parts_of_a_dict_beside_datasets_and_references(tmp_path):
    parts = {
        "a": in_icechunk(DATA.isel(time=slice(2, None)), tmp_path / "repository"),
        "b": DATA.isel(time=slice(None, None, 2)),
        "c": {"path": "reference://", "storage_options": {"fo": references(DATA, tmp_path / "a.nc")}},
    }
    batch = everything(open_reader(parts, align="time", fields=["a/sst", "b/sst", "c/sst"]))
    for part in parts:
        np.testing.assert_array_equal(batch[part, "sst"], DATA.sst[2::2])


def test_worker_processes_are_spawned_for_what_a_fork_would_hang(tmp_path):
    lazy = xr.open_dataset(saved(DATA, tmp_path / "a.nc"))
    reader = open_reader({"a": in_icechunk(DATA, tmp_path / "repository"), "b": lazy}, fields=["a/sst", "b/sst"])
    reader[0]
    batch = everything(reader, backend="torch", num_workers=1, timeout=120)
    np.testing.assert_array_equal(batch["a", "sst"], DATA.sst)
    np.testing.assert_array_equal(batch["b", "sst"], DATA.sst)


@pytest.mark.parametrize("hold", [lambda data: data, in_memory])
def test_data_in_memory_is_read_by_forked_workers(hold):
    batch = everything(hold(DATA), backend=dp.TorchLoader("fork"), num_workers=1, timeout=60)
    np.testing.assert_array_equal(batch["sst"], DATA.sst)


@pytest.mark.parametrize("hold", [in_icechunk, lambda data, folder: data.chunk()])
def test_a_fork_that_is_asked_for_is_refused_and_does_not_hang(hold, tmp_path):
    dataset = dp.Dataset(hold(DATA, tmp_path))
    dataset[0]
    with pytest.raises(dp.DataError, match=r'forked process may hang.*"spawn"'):
        everything(dataset, backend=dp.TorchLoader("fork"), num_workers=1)

    def in_a_worker_of_the_users_own():
        with pytest.raises(dp.DataError, match="forked process may hang"):
            dataset[0]

    worker = multiprocessing.get_context("fork").Process(target=in_a_worker_of_the_users_own, daemon=True)
    worker.start()
    worker.join(60)
    assert worker.exitcode == 0
