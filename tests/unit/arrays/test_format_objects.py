"""Formats as objects, origins that are no paths, and readers that define `_open_source`."""

import os
import pickle
import shutil

import hydra
import numpy as np
import pytest
import zarr
from array_formats import DoubledZarrReader, HookReader, InMemory, Run, Table, TableReader
from toys import frozen, run, write_hdf5

import datapipe as dp
from datapipe import readers
from datapipe.arrays import ArrayReader, ChunkedArray, Codec, ContiguousArray, Format
from datapipe.cli import main
from datapipe.readers import HDF5Reader, NumpyReader, TensorShardsReader, ZarrFormat, ZarrReader, open_reader
from datapipe.storage.discovery import locate
from datapipe.storage.fingerprint import fingerprint
from datapipe.testing import check_reader

ROWS = np.arange(4.0)
SELECTION = {
    "time_window": {"inputs": 2, "axis": 0},
    "crop": {"size": [3], "axes": [0]},
    "coordinated_subsampling": {"n_points": 4, "target_keys": ["u"], "axis": 1},
}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", ROWS)
    for name in ("a.dat", "a.hook", "a.only"):
        np.savetxt(name, ROWS)


@pytest.fixture
def plugins(tmp_path, monkeypatch):
    info = tmp_path / "site/formats-1.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: formats\nVersion: 1\n")
    names = {"table": "Table", "hook": "Hook", "doubled": "DoubledZarr", "only": "PathOnly"}
    points = "".join(f"{name} = array_formats:{kind}Reader\n" for name, kind in names.items())
    (info / "entry_points.txt").write_text(f"[datapipe.readers]\n{points}")
    monkeypatch.syspath_prepend(info.parent)


def runs():
    return [Run(f"run {n}", u=np.arange(240.0).reshape(5, 6, 8) + 240 * n) for n in range(4)]


def column(reader, name):
    return [sample[name].item() for sample, _ in reader]


def store_with_a_gap(name):
    zarr.create_array(name, data=ROWS + 1, chunks=(2,))
    os.remove(f"{name}/c/1")


def test_a_format_object_reads_files_and_folders_with_no_subclass():
    assert column(ArrayReader("a.dat", format=Table(scale=2)), "data") == [0, 2, 4, 6]
    assert column(open_reader("a.dat", format=Table(scale=2)), "data") == [0, 2, 4, 6]
    assert [metadata["source_filename"] for _, metadata in ArrayReader(".", format=Table())] == ["a.dat"]


@pytest.mark.parametrize("format", [None, "numpy", "datapipe.readers.NumpyFormat", readers.NumpyFormat()])
def test_a_format_may_be_named_or_left_to_detection(format):
    assert column(ArrayReader("a.npy", format=format), "data") == ROWS.tolist()
    assert column(open_reader("a.npy", format=format), "data") == ROWS.tolist()


@pytest.mark.parametrize("name", [name for name in readers.__all__ if name.endswith("Format")])
def test_each_built_in_format_pickles_and_gives_its_reader_its_extensions(name):
    format = getattr(readers, name)()
    assert repr(pickle.loads(pickle.dumps(format))) == repr(format)
    assert getattr(readers, name.replace("Format", "Reader")).extensions == format.extensions


@pytest.mark.parametrize(("backend", "workers"), [("threads", 0), ("threads", 2), ("torch", 2)])
def test_arrays_in_memory_give_the_batches_of_the_same_arrays_in_files(tmp_path, backend, workers):
    paths = [write_hdf5(tmp_path / f"{origin}.h5", origin.arrays) for origin in runs()]
    memory, stored = ArrayReader(runs(), format=InMemory(), **SELECTION), HDF5Reader(paths, **SELECTION)
    for name in ("train", "valid"):
        ours, theirs = (dp.split(reader, {"train": 0.75, "valid": 0.25})[name] for reader in (memory, stored))
        with dp.DataLoader(ours, 3, shuffle=True, backend=backend, num_workers=workers) as loader:
            batches = run(loader)
        assert batches[0]["input/u"][1] == (3, 2, 3, 4)
        assert batches == run(dp.DataLoader(theirs, 3, shuffle=True, num_workers=0))


def test_arrays_in_memory_keep_the_reader_contract():
    check_reader(ArrayReader(runs(), format=InMemory(), **SELECTION))


def test_arrays_in_memory_give_statistics_and_shards():
    reader = ArrayReader(runs(), format=InMemory(), sample_axis=0)
    assert float(dp.compute_stats(reader)["u"].mean) == pytest.approx(479.5)
    dp.write_shards(reader, "shards")
    stored = TensorShardsReader("shards")
    assert [frozen(sample) for sample, _ in stored] == [frozen(sample) for sample, _ in reader]
    assert stored[7][1]["run"] == "run 1"


def test_changing_a_sample_leaves_the_arrays_in_memory_alone():
    origin = Run("run", u=ROWS.copy())
    ArrayReader(origin, format=InMemory(), sample_axis=None)[0][0]["u"].zero_()
    assert origin.arrays["u"].tolist() == ROWS.tolist()


@pytest.mark.parametrize(("name", "options"), [("u", {"sample_axis": None}), ("case_0/u", {"sample_groups": "case_*"})])
def test_an_origin_whose_stamp_changes_is_opened_again_and_has_another_fingerprint(name, options):
    origin = Run("run", **{name: ROWS})
    reader, before = ArrayReader(origin, format=InMemory(), **options), fingerprint([origin])
    assert reader[0][0]["u"][1] == 1
    origin.arrays, origin.version = {name: 2 * ROWS}, 1
    assert reader[0][0]["u"][1] == 2 and fingerprint([origin]) != before


def test_origins_join_in_time():
    window = {"inputs": 1, "axis": 0, "across_files": True}
    reader = ArrayReader([Run("a", u=ROWS), Run("b", u=ROWS + 4)], format=InMemory(), time_window=window)
    assert column(reader, ("target", "u")) == [1, 2, 3, 4, 5, 6, 7]


def test_an_origin_joins_files_in_a_dict():
    origin = Run("run", data=ROWS + 1)
    part = {"path": origin, "format": InMemory()}
    for reader in (
        ArrayReader({"x": "a.npy", "y": origin}, format=InMemory()),
        open_reader({"x": "a.npy", "y": part}),
        open_reader({"y": part, "x": "a.npy"}),
    ):
        assert (column(reader, "x"), column(reader, "y")) == ([0, 1, 2, 3], [1, 2, 3, 4])


@pytest.mark.parametrize(
    "format", [{"format": ZarrFormat(missing_chunks="error")}, {"format": "zarr", "missing_chunks": "error"}]
)
def test_a_part_has_format_options_of_its_own(format):
    store_with_a_gap("a.zarr")
    path = {"x": "a.npy", "lenient": "a.zarr", "strict": {"path": "a.zarr", **format}}
    assert column(NumpyReader(path, fields=["lenient"]), "lenient") == [1, 2, 0, 0]
    with pytest.raises((dp.DataError, dp.SampleError), match="is missing"):
        NumpyReader(path)[3]


def test_a_part_is_given_its_format_in_a_hydra_config():
    part = {"path": "a.dat", "format": {"_target_": "array_formats.Table", "scale": 3}}
    reader = hydra.utils.instantiate({"_target_": "datapipe.readers.open_reader", "path": {"x": "a.npy", "y": part}})
    assert column(reader, "y") == [0, 3, 6, 9]


def test_a_mesh_is_one_sample_whichever_reader_has_its_format():
    pytest.importorskip("pyvista").Sphere().save("a.vtp")
    for reader, name in [
        (ArrayReader("a.vtp", format=readers.VTKFormat(areas=True)), "areas"),
        (open_reader({"mesh": {"path": "a.vtp", "format": "vtk", "areas": True}}), "mesh/areas"),
    ]:
        assert len(reader) == 1 and name in reader.field_names


def test_a_subclass_that_defines_open_source_reads_with_its_own_options():
    store_with_a_gap("a.zarr")
    shutil.make_archive("a", "zip", "a.zarr")
    assert column(HookReader("a.hook", None), "data") == [0, 1, 2, 3]
    assert column(pickle.loads(pickle.dumps(DoubledZarrReader("a.zip"))), "data") == [2, 4, 0, 0]
    assert column(DoubledZarrReader({"x": "a.npy", "y": "a.zip"}), "y") == [2, 4, 0, 0]
    with pytest.raises(dp.DataError, match="is missing"):
        DoubledZarrReader("a.zip", missing_chunks="error")


def test_registered_readers_of_either_kind_join_in_a_dict(plugins):
    store_with_a_gap("a.zarr")
    os.rename(shutil.make_archive("a", "zip", "a.zarr"), "a.doubled")
    scaled = {"path": "a.dat", "format": "table", "scale": 3}
    reader = open_reader({"x": "a.npy", "hook": "a.hook", "doubled": "a.doubled", "table": "a.dat", "scaled": scaled})
    sample, _ = pickle.loads(pickle.dumps(reader))[1]
    assert {name: sample[name].item() for name in reader.field_names} == {
        "x": 1,
        "hook": 1,
        "doubled": 4,
        "table": 1,
        "scaled": 3,
    }
    assert isinstance(open_reader("a.dat"), TableReader)


def test_a_format_that_claims_no_files_opens_every_part():
    class Anything(Table):
        extensions = ()

    assert column(ArrayReader({"x": "a.hook", "y": "a.only"}, format=Anything(scale=2)), "y") == [0, 2, 4, 6]


def test_a_users_format_counts_as_user_code_and_a_built_in_one_does_not():
    assert ArrayReader("a.dat", format=Table())._runs_user_code
    assert not ArrayReader("a.npy")._runs_user_code and not NumpyReader("a.npy")._runs_user_code


class GivesADict(Format):
    def open(self, origin):
        return {}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ArrayReader(Run("run")), "is not a path, so its format can't be told"),
        (lambda: ZarrReader(Run("run")), r"run: ZarrFormat\(.*can't open a Run"),
        (lambda: ArrayReader("a.npy", format=InMemory()), r"a\.npy: InMemory\(\) can't open"),
        (lambda: ArrayReader(Run("run"), format=InMemory(), file_pattern="*"), "apply to paths"),
        (lambda: ArrayReader("a.dat", format=Table), "must be a Format object"),
        (lambda: ArrayReader("a.dat", format="tar"), "only array formats"),
        (lambda: ArrayReader("a.dat", format=GivesADict()), "must give a Source, not a dict"),
        (lambda: HDF5Reader("a.dat", format=Table()), "use ArrayReader"),
        (lambda: ArrayReader({}), "empty dict"),
        (lambda: ArrayReader({"x": {"format": "numpy"}}), "needs a 'path'"),
        (lambda: ArrayReader({"x": {"path": "a.npy", "scale": 2}}), "names no format: 'scale' is not an option"),
        (lambda: ArrayReader({"x": {"path": "a.dat", "format": Table(), "scale": 2}}), "'scale' is not an option"),
        (lambda: ArrayReader({"x": {"path": "a", "format": "zarr", "missing": 1}}), "Did you mean 'missing_chunks'"),
        (lambda: ArrayReader({"x": runs(), "y": runs()[1:]}, format=InMemory()), "numbers of files differ"),
        (lambda: Codec("lz4"), "compressor can't be 'lz4'"),
    ],
)
def test_a_format_that_does_not_suit_is_refused_when_the_reader_is_built(build, message):
    with pytest.raises(dp.DataError, match=message):
        build()


def test_the_command_names_a_plugins_unknown_option(plugins, capsys):
    with pytest.raises(SystemExit) as caught:
        main(["inspect", "a.only", "-s", "color=blue"])
    assert caught.value.code == 1
    assert "'color' is not an option. Did you mean 'colour'" in capsys.readouterr().err


@pytest.mark.parametrize("mapped", [True, False])
@pytest.mark.parametrize("shape", [(), (3, 5), (3, 3000)])
def test_a_strided_array_skips_what_lies_between_its_slabs(monkeypatch, mapped, shape):
    records = np.zeros(4, [("gap", "u1", 3), ("u", "<i4", shape)])
    records["gap"], records["u"] = 255, np.arange(records["u"].size).reshape(4, *shape)
    records.tofile("records")
    blob = locate("records").blob()
    if not mapped:
        data = records.tobytes()
        monkeypatch.setattr(type(blob), "mapped", lambda _: None)
        monkeypatch.setattr(type(blob), "read_many", lambda _, ranges: [data[a:b] for a, b in ranges])
    array = ContiguousArray(blob, 3, (4, *shape), np.dtype("<i4"), stride=records.itemsize)
    array.gather(1, np.array([3, 1]), out := np.empty((2, *shape), "i4"), None)
    assert np.array_equal(array.load(), records["u"]) and np.array_equal(out, records["u"][[3, 1]])
    with pytest.raises(dp.DataError, match="truncated"):
        ContiguousArray(blob, 4, (4, *shape), np.dtype("<i4"), stride=records.itemsize)
    with pytest.raises(dp.DataError, match="stride is 1"):
        ContiguousArray(blob, 3, (4, *shape), np.dtype("<i4"), stride=1)


def test_a_chunked_array_needs_only_the_bytes_of_its_chunks():
    class Pairs(ChunkedArray):
        def _fetch(self, cells):
            return [ROWS[2 * cell : 2 * cell + 2].tobytes() for (cell,) in cells]

    assert Pairs([4], ROWS.dtype, [2], Codec(), None).load().tolist() == ROWS.tolist()
