"""Finding files, and what is in them."""

import ctypes
import json
import os
import pickle
import shutil
import zipfile

import h5py
import numpy as np
import pytest
import torch
import xarray as xr
import zarr
from format_checks import as_url
from toys import BACKENDS, frozen, ids, run, write_hdf5

import datapipe as dp
from datapipe.readers import HDF5Reader, NumpyReader, ZarrReader, open_reader

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning", "ignore:Duplicate name")

ODD_ARRAYS = {
    "big": np.arange(6, dtype=">f4").reshape(2, 3),
    "fortran": np.asfortranarray(np.arange(12.0).reshape(2, 3, 2)),
    "wide": np.array([65_535, 1], "u2"),
    "exact": np.array([2**24 + 1, 2**62 + 1]),
    "half": np.array([0.5, 65_504], "f2"),
    "flag": np.array([True, False]),
    "wave": np.array([1 + 2j, 3j], "c8"),
    "none": np.zeros((2, 0), "i4"),
    "scalar": np.array(2.5),
}


def write_zarr(path, arrays, **options):
    group = zarr.open_group(path, mode="w", **options)
    for name, values in arrays.items():
        group.create_array(name, data=np.asarray(values), chunks=tuple(max(1, n) for n in np.shape(values)))
    return path


def write_npz(path, arrays):
    np.savez(path, **arrays)
    return path


@pytest.fixture(params=[".h5", ".zarr", ".npz"])
def write(request, tmp_path):
    writer = {".h5": write_hdf5, ".zarr": write_zarr, ".npz": write_npz}[request.param]
    return lambda name, arrays: writer(tmp_path / f"{name}{request.param}", arrays)


@pytest.mark.parametrize(("backend", "workers"), BACKENDS)
def test_every_dtype_and_memory_order_comes_exactly(write, backend, workers):
    with dp.DataLoader(write("odd", ODD_ARRAYS), 2, backend=backend, num_workers=workers) as loader:
        (batch,) = loader
    wanted = ODD_ARRAYS | {"scalar": np.array([2.5, 2.5])}
    assert frozen(batch) == {
        name: (getattr(torch, values.dtype.name), values.shape, values.tolist()) for name, values in wanted.items()
    }


def test_files_of_any_lengths_join_along_the_sample_axis(write, tmp_path):
    for name, numbers in [("part_10", [3, 4]), ("part_2", []), ("part_1", [0, 1, 2])]:
        write(name, {"id": np.array(numbers, np.int64)})
    reader = open_reader(tmp_path, sample_axis=0)
    assert ids(dp.DataLoader(reader, 4)) == [0, 1, 2, 3, 4]
    assert (reader[4][1]["source_filename"][:7], reader[4][1]["source_index"]) == ("part_10", 1)


def test_lengths_that_disagree_are_listed_with_the_ways_out(write):
    path = write("wave", {"u": np.zeros((10, 4)), "x": np.arange(4)})
    with pytest.raises(dp.DataError, match=r"wave.*\(u: 10, x: 4\).*static_fields.*sample_axis=None"):
        open_reader(path)
    reader = open_reader(path, static_fields=["x"])
    assert next(iter(dp.DataLoader(reader, 2)))["x"].tolist() == [[0, 1, 2, 3]] * 2
    assert "samples lie along axis 0; pass sample_axis=None" in repr(reader)


def test_ragged_samples_are_an_error_that_names_the_files_and_the_other_reading(write, tmp_path):
    write("a", {"x": np.zeros(3)}), write("b", {"x": np.zeros(5)})
    with pytest.raises(dp.DataError, match=r"a\..*b\..*'x' has several shapes.*PadCollator.*pass sample_axis=0"):
        list(dp.DataLoader(tmp_path, 2))


def test_dtypes_that_differ_between_files_are_not_promoted(write, tmp_path):
    write("a", {"x": np.zeros(3, "f4")}), write("b", {"x": np.zeros(3, "f8")})
    with pytest.raises(dp.DataError, match="'x' has several dtypes"):
        list(dp.DataLoader(tmp_path, 2))


def test_a_field_that_some_files_lack_needs_a_default(write, tmp_path):
    write("a", {"x": np.ones(2), "speed": np.float32(30)}), write("b", {"x": np.ones(2)})
    with pytest.raises(dp.DataError, match="only one has speed"):
        list(dp.DataLoader(tmp_path, 2))
    with pytest.raises(dp.SampleError, match=r"b\..*'speed' is not a field.*default_values"):
        list(dp.DataLoader(open_reader(tmp_path, fields=["x", "speed"]), 2))
    reader = open_reader(tmp_path, default_values={"speed": 1.0})
    assert next(iter(dp.DataLoader(reader, 2)))["speed"].tolist() == [30, 1]


def test_groups_nest_and_can_be_chosen(write):
    path = write("case", {"surface/p": np.ones(2), "surface/tau/x": np.ones(2), "volume": np.ones(2)})
    reader = open_reader(path, fields=["surface"])
    assert sorted(reader.field_names) == ["surface/p", "surface/tau/x"]
    assert reader[0][0]["surface", "tau", "x"] == 1
    assert open_reader(path, fields=[("surface", "p")]).field_names == ["surface/p"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fields": ["presure"]}, "case.*'presure' is not a field. Did you mean 'pressure'"),
        ({"feilds": ["pressure"]}, "'feilds' is not an option. Did you mean 'fields'"),
        ({"fields": []}, "fields is empty"),
        ({"static_fields": ["presure"]}, "static field 'presure' is not a field"),
        ({"sample_axis": 2}, r"no field has that axis. Shapes: pressure: \(2, 3\)"),
        ({"sample_axis": "time"}, "no field has that axis"),
        ({"sample_axis": 1.5}, "axis number or a dimension name"),
        ({"fields": ["pressure"], "default_values": {"u": 1}}, "default_values has 'u'"),
        ({"storage_options": {"anon": True}}, "apply to URLs"),
        ({"pin_memory": "false"}, "pin_memory must be true or false"),
    ],
)
def test_a_wrong_option_is_named(write, options, message):
    with pytest.raises(dp.DataError, match=message):
        open_reader(write("case", {"pressure": np.ones((2, 3))}), **options)


def test_strings_compounds_and_attributes_sit_beside_the_numbers(tmp_path):
    record = np.dtype([("t", ">f8"), ("wind", "f4", (2,)), ("site", "S4")])
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["table"] = np.array([(1, (2, 3), b"kiel"), (4, (5, 6), b"bonn")], record)
        file["names"], file["solver"], file["g/u"] = ["né", "b"], "fluent", [7, 8]
        file["ragged"] = np.array([np.ones(1), np.ones(2)], h5py.vlen_dtype("f8"))
        file["nothing"], file["g/loop"], file["lost"] = h5py.Empty("f4"), file["g"], h5py.SoftLink("/nowhere")
        (
            file.attrs.update(mach=0.8, title="run"),
            file["g"].attrs.update(re=[1, 2]),
            file["g/u"].attrs.update(units="m", k=2),
        )
    reader = HDF5Reader(tmp_path / "a.h5")
    data, metadata = reader[0]
    assert {name: value[2] for name, value in frozen(data).items()} == {"table/t": 1, "table/wind": [2, 3], "g/u": 7}
    assert (
        metadata.items()
        >= {"table/site": "kiel", "names": "né", "solver": "fluent", "title": "run", "g/u@units": "m"}.items()
    )
    assert set(reader._catalog.entry(0).layout.contents.left_out) == {
        "ragged",
        "nothing",
        "g/loop",
        "lost",
        "mach",
        "g/re",
        "g/u@k",
    }
    data = HDF5Reader(tmp_path / "a.h5", fields=["g/u", "mach", "g/re", "g/u@k"])[1][0]
    assert {name: value[2] for name, value in frozen(data).items()} == {
        "g/u": 8,
        "mach": 0.8,
        "g/re": [1, 2],
        "g/u@k": 2,
    }
    assert HDF5Reader(tmp_path / "a.h5", fields=["ragged"])[1][0]["ragged"].tolist() == [1, 1]


def test_dimension_scales_settle_which_fields_are_static(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["u"], file["x"] = np.zeros((3, 3)), [10, 20, 30]
        file["x"].make_scale()
        file["u"].dims[1].attach_scale(file["x"])
    assert HDF5Reader(tmp_path / "a.h5")[0][0]["x"].tolist() == [10, 20, 30]
    assert HDF5Reader(tmp_path / "a.h5", sample_axis="x")[1][0]["x"] == 20


def test_messy_names_give_thirteen_samples_in_natural_order(tmp_path):
    folder = tmp_path / "my runs [v2] é"
    for number in range(1, 13):
        write_hdf5(folder / f"run_{number}.h5", {"id": number})
    write_hdf5(folder / "RUN_13.H5", {"id": 13})
    for junk in (".DS_Store", "._run_1.h5", "notes.md"):
        (folder / junk).write_bytes(b"junk")
    for path in (folder, str(folder), f"{folder}/*.[hH]5", f"file://{folder}"):
        assert ids(dp.DataLoader(path, 5)) == list(range(1, 14))
    assert ids(dp.DataLoader(f"{folder}/run_{{9..11}}.h5")) == [9, 10, 11]
    assert ids(dp.DataLoader([folder / "run_3.h5", folder / "run_1.h5"])) == [3, 1]
    assert ids(dp.DataLoader(HDF5Reader(tmp_path, file_pattern="**/run_1?.h5"))) == [10, 11, 12]


@pytest.mark.parametrize(
    ("path", "error", "message"),
    [
        ("absent.zarr", FileNotFoundError, "absent.zarr: no such file"),
        ("*.h5", FileNotFoundError, "nothing matches"),
        ("run_{1..2}.h5", FileNotFoundError, "run_1.h5: no such file"),
        ("{0..99999999999}.h5", dp.DataError, "more than 1,000,000 paths"),
        ("", dp.DataError, "there are no samples"),
    ],
)
@pytest.mark.parametrize("kind", [HDF5Reader, ZarrReader, open_reader])
def test_a_path_with_no_samples_is_an_error_and_creates_nothing(tmp_path, kind, path, error, message):
    with pytest.raises(error, match=message):
        kind(tmp_path / path)
    assert not os.listdir(tmp_path)


def test_open_reader_goes_by_signature_and_refuses_to_guess(tmp_path):
    np.save(tmp_path / "a.npy", np.ones(2))
    shutil.copy(tmp_path / "a.npy", tmp_path / "array.0001")
    write_hdf5(tmp_path / "b.h5", {"x": [1]})
    (tmp_path / "c.xyz").write_text("1 2 3")
    assert isinstance(open_reader(tmp_path / "array.0001"), NumpyReader)
    assert isinstance(open_reader(tmp_path, format="hdf5"), HDF5Reader)
    with pytest.raises(dp.DataError, match=r"HDF5Reader, NumpyReader.*file_pattern"):
        open_reader(tmp_path)
    with pytest.raises(dp.DataError, match="no reader knows this format"):
        open_reader(tmp_path / "c.xyz")


def test_inputs_and_targets_in_separate_files_join_with_the_same_rows(tmp_path):
    (tmp_path / "y").mkdir()
    for case in range(3):
        write_hdf5(tmp_path / f"mesh/case_{case}.h5", {"xyz": np.arange(50) + case})
        np.save(tmp_path / f"y/p_{case}.npy", np.arange(50) + case)
    parts = {"mesh": tmp_path / "mesh", "p": tmp_path / "y"}
    (batch,) = dp.DataLoader(
        open_reader(parts, coordinated_subsampling={"n_points": 5, "target_keys": ["mesh/xyz", "p"]}), 3
    )
    assert torch.equal(batch["mesh", "xyz"], batch["p"])
    (tmp_path / "y/p_1.npy").unlink()
    with pytest.raises(dp.DataError, match="mesh: 3, p: 2"):
        open_reader(parts)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_zipped_store_equals_the_folder_however_it_was_zipped(tmp_path, zarr_format):
    path = write_zarr(tmp_path / "a.zarr", {"g/u": np.arange(6).reshape(3, 2)}, zarr_format=zarr_format)
    with zarr.storage.ZipStore(tmp_path / "own.zarr.zip", mode="w") as store:
        write_zarr(store, {"g/u": np.arange(6).reshape(3, 2)}, zarr_format=zarr_format)
    in_a_folder = shutil.make_archive(tmp_path / "folder", "zip", tmp_path, "a.zarr")
    for zipped in (tmp_path / "own.zarr.zip", in_a_folder):
        reader = open_reader(zipped)
        reader[0]
        assert run(dp.DataLoader(reader, backend="torch", num_workers=2)) == run(dp.DataLoader(path))


@pytest.mark.parametrize("suffix", [".zarr", ""])
@pytest.mark.parametrize(
    ("zarr_format", "document"), [(2, ".zgroup"), (3, "zarr.json"), (2, "u/.zarray"), (3, "u/zarr.json")]
)
def test_a_store_that_has_lost_metadata_is_an_error(tmp_path, zarr_format, document, suffix):
    for name in "abc":
        write_zarr(tmp_path / f"{name}{suffix}", {"u": [1, 2], "v": [3, 4]}, zarr_format=zarr_format)
    (tmp_path / f"b{suffix}" / document).unlink()
    with pytest.raises(dp.SampleError, match=f"sample 1 from .*b{suffix}: .*lost its metadata"):
        list(dp.DataLoader(ZarrReader(tmp_path)))


def test_a_store_without_group_metadata_is_not_taken_for_a_folder_of_arrays(tmp_path):
    (write_zarr(tmp_path / "a.zarr", {"u": [1], "v": [2]}) / "zarr.json").unlink()
    for kind in (ZarrReader, open_reader):
        with pytest.raises(dp.DataError, match="lost its metadata"):
            kind(tmp_path / "a.zarr")


def test_unfinished_stores_are_passed_over(tmp_path):
    write_zarr(tmp_path / "a.zarr", {"u": [1]}), write_zarr(tmp_path / "b.zarr_temp", {"u": [2]})
    assert len(open_reader(tmp_path)) == 1


@pytest.mark.parametrize("options", [{}, {"shards": (1,)}, {"filters": [zarr.codecs.numcodecs.Delta(dtype="i8")]}])
def test_an_absent_chunk_is_the_fill_value_or_a_strict_error(tmp_path, options):
    zarr.create_array(tmp_path / "a.zarr", data=np.array([1, 2, 3]), chunks=(1,), fill_value=-1, **options)
    (tmp_path / "a.zarr/c/1").unlink()
    assert next(iter(dp.DataLoader(tmp_path / "a.zarr", 3)))["data"].tolist() == [1, -1, 3]
    with pytest.raises(dp.SampleError, match=r"sample 1 from .*a\.zarr.*is missing"):
        list(dp.DataLoader(ZarrReader(tmp_path / "a.zarr", missing_chunks="error"), 3))


def test_an_absent_virtual_source_is_an_error(tmp_path):
    layout = h5py.VirtualLayout((2, 2), "i8")
    for number in range(2):
        write_hdf5(tmp_path / f"part{number}.h5", {"u": [number + 1] * 2})
        layout[number] = h5py.VirtualSource(f"part{number}.h5", "u", (2,))
    with h5py.File(tmp_path / "all.h5", "w") as file:
        file.create_virtual_dataset("u", layout)
    with HDF5Reader(tmp_path / "all.h5") as reader:
        assert reader[1][0]["u"].tolist() == [2, 2]
    (tmp_path / "part1.h5").unlink()
    with pytest.raises(dp.DataError, match=r"part1\.h5 is missing"):
        reader[1]


def test_an_external_link_is_read_from_its_own_file(tmp_path):
    write_hdf5(tmp_path / "other.h5", {"pad": np.zeros(99), "u": [5, 6]})
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["u"], file["v"] = h5py.ExternalLink("other.h5", "u"), [7, 8]
    with HDF5Reader(tmp_path / "a.h5") as reader:
        assert reader[1][0]["u"] == 6
    (tmp_path / "other.h5").unlink()
    with pytest.raises(dp.DataError, match=r"links to other\.h5"):
        HDF5Reader(tmp_path / "a.h5")
    assert HDF5Reader(tmp_path / "a.h5", fields=["v"])[0][0]["v"] == 7


def test_an_external_link_at_a_url_is_not_read_from_the_file_that_holds_it(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["u"], file["v"], file["w"] = [7, 8], h5py.ExternalLink("other.h5", "u"), h5py.SoftLink("v")
        file["x"] = h5py.ExternalLink("other.h5", "y")
    url = as_url(tmp_path / "a.h5")
    for name in "vwx":
        with pytest.raises(dp.DataError, match="can't reach at a URL"):
            HDF5Reader(url, fields=[name])
    assert HDF5Reader(url, fields=["u"])[0][0]["u"] == 7


def test_an_absent_source_of_a_virtual_source_is_an_error(tmp_path):
    for name, source in [("a.h5", "b.h5"), ("b.h5", "c.h5")]:
        layout = h5py.VirtualLayout((2,), "i8")
        layout[:] = h5py.VirtualSource(source, "u", (2,))
        with h5py.File(tmp_path / name, "w") as file:
            file.create_virtual_dataset("u", layout)
    with pytest.raises(dp.DataError, match=r"c\.h5 is missing"):
        HDF5Reader(tmp_path / "a.h5")[0]


def test_raw_external_values_that_are_cut_short_or_out_of_reach_are_an_error(tmp_path):
    raw = tmp_path / "u.bin"
    np.arange(4).tofile(raw)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("u", (3,), "i8", external=[(raw, 8, h5py.h5f.UNLIMITED)])
    with HDF5Reader(tmp_path / "a.h5") as reader:
        assert reader[2][0]["u"] == 3
    with pytest.raises(dp.DataError, match="can't reach at a URL"):
        HDF5Reader(as_url(tmp_path / "a.h5"))[2]
    os.truncate(raw, 24)
    with pytest.raises(dp.DataError, match=r"u\.bin, which ends before byte 32"):
        reader[2]
    raw.unlink()
    with pytest.raises(dp.DataError, match=r"u\.bin, which is missing"):
        reader[2]


@pytest.mark.parametrize("limits", [(3, None), (None, 4), (None, None), (5, 9)])
@pytest.mark.parametrize("written", [1, 4])
def test_chunks_keep_their_places_whichever_axis_can_grow(tmp_path, limits, written):
    values = np.arange(1, 13).reshape(3, 4) * (np.arange(4) < written)
    with h5py.File(tmp_path / "a.h5", "w", libver="latest") as file:
        file.create_dataset("u", (3, 4), "i8", chunks=(1, 1), maxshape=limits)[:, :written] = values[:, :written]
    assert HDF5Reader(tmp_path / "a.h5", sample_axis=None)[0][0]["u"].tolist() == values.tolist()


@pytest.mark.parametrize("user_block", [0, 512])
@pytest.mark.parametrize("compressed", [False, True])
def test_edge_chunks_may_be_unfiltered_and_the_fill_value_undefined(tmp_path, user_block, compressed):
    values, properties = np.arange(35).reshape(5, 7), h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_chunk((2, 3))
    properties.set_shuffle()
    if compressed:
        properties.set_deflate(1)
    # h5py has no call for either.
    library, handle, kind = ctypes.CDLL(h5py.h5p.__file__), ctypes.c_int64(properties.id), h5py.h5t.NATIVE_INT64
    assert library.H5Pset_chunk_opts(handle, 2) == library.H5Pset_fill_value(handle, ctypes.c_int64(kind.id), None) == 0
    with h5py.File(tmp_path / "a.h5", "w", libver="latest", userblock_size=user_block) as file:
        h5py.h5d.create(file.id, b"u", kind, h5py.h5s.create_simple(values.shape), properties)
        file["u"][...] = values
    assert HDF5Reader(tmp_path / "a.h5", sample_axis=None)[0][0]["u"].tolist() == values.tolist()


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_an_array_that_xarray_saved_without_a_name_is_a_field(tmp_path, zarr_format):
    xr.DataArray([5, 6], {"t": [0, 1]}).to_zarr(tmp_path / "a.zarr", zarr_format=zarr_format)
    (tmp_path / "a.zarr/__MACOSX/0").mkdir(parents=True)
    assert ZarrReader(tmp_path / "a.zarr")[1][0].to_dict() == {"t": 1, "__xarray_dataarray_variable__": 6}


def test_a_checksum_may_come_before_its_chunk(tmp_path):
    checksum = zarr.codecs.numcodecs.CRC32C(location="start")
    zarr.create_array(tmp_path / "a.zarr", data=np.array([5, 6]), compressors=checksum)
    assert ZarrReader(tmp_path / "a.zarr")[1][0]["data"] == 6


def test_an_unknown_zarr_extension_is_an_error_unless_it_may_be_ignored(tmp_path):
    zarr.create_array(tmp_path / "a.zarr", data=np.array([5, 6]))
    document = tmp_path / "a.zarr/zarr.json"
    node = json.loads(document.read_text())
    document.write_text(json.dumps(node | {"shift": {"name": "shift", "must_understand": False}}))
    assert ZarrReader(tmp_path / "a.zarr")[1][0]["data"] == 6
    document.write_text(json.dumps(node | {"shift": {"name": "shift"}}))
    with pytest.raises(dp.DataError, match="can't read the array"):
        ZarrReader(tmp_path / "a.zarr")


def test_pickled_data_is_never_loaded(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    np.save(tmp_path / "a.npy", np.array([Trap()]))
    np.savez(tmp_path / "b.npz", x=[1], trap=np.array([Trap()]))
    store = write_zarr(tmp_path / "c.zarr", {"x": [1], "trap": [1]}, zarr_format=2)
    (store / "trap/.zarray").write_text(
        (store / "trap/.zarray").read_text().replace('"filters": null', '"filters": [{"id": "pickle"}]')
    )
    (store / "trap/0").write_bytes(pickle.dumps(Trap()))
    with pytest.raises(dp.DataError, match="pickled"):
        NumpyReader(tmp_path / "a.npy")
    for name in ("b.npz", "c.zarr"):
        assert list(open_reader(tmp_path / name)[0][0].keys()) == ["x"]
    assert not (tmp_path / "sprung").exists()


def test_building_a_reader_opens_one_file_and_reads_no_values(tmp_path):
    for name in "ab":
        (write_zarr(tmp_path / f"{name}.zarr", {"u": [1]}) / "u/c/0").write_bytes(b"damaged")
    (tmp_path / "b.zarr/zarr.json").write_text("damaged")
    assert ZarrReader(tmp_path).field_names == ["u"]


def test_an_npz_member_that_is_not_an_array_is_listed(tmp_path):
    with zipfile.ZipFile(
        write_npz(tmp_path / "a.npz", {"x": [1], "when": np.array(["2020"], "M8[Y]")}), "a"
    ) as archive:
        archive.writestr("README", "hello")
    assert set(NumpyReader(tmp_path / "a.npz")._catalog.entry(0).layout.contents.left_out) == {"README", "when"}


def test_a_group_for_each_sample_is_never_read_along_axis_0(write):
    path = write("cases", {f"runs/case_{n}/u": np.full((4, 4), n) for n in (10, 2, 1)} | {"grid": np.arange(4)})
    with pytest.raises(dp.DataError, match=r'3 numbered groups.*sample_groups="runs/case_\*"'):
        open_reader(path)
    reader = pickle.loads(pickle.dumps(open_reader([path, path], sample_groups="runs/case_*")))
    batch, metadata = next(iter(dp.DataLoader(reader, 4, collate_metadata=True)))
    assert (batch["u"][:, 0, 0].tolist(), batch["grid"].shape) == ([1, 2, 10, 1], (4, 4))
    assert metadata[2]["source_group"] == "runs/case_10"
    assert len(open_reader(path, sample_groups="runs/*", fields=["u"], time_window={"inputs": 1, "axis": 0})) == 9
    with pytest.raises(dp.DataError, match="no group that holds arrays matches"):
        open_reader(path, sample_groups="case_*")


def test_a_folder_for_each_run_is_not_taken_for_a_folder_of_classes(tmp_path):
    for run_number in (1, 2):
        (tmp_path / f"run{run_number}").mkdir()
        for name in ("xyz", "p"):
            np.save(tmp_path / f"run{run_number}/{name}.npy", [run_number])
    with pytest.raises(dp.DataError, match=r"lies in a subfolder.*file_pattern.*dict of patterns"):
        open_reader(tmp_path)
    data = open_reader({name: tmp_path / f"*/{name}.npy" for name in ("xyz", "p")})[1][0]
    assert (data["xyz"], data["p"]) == (2, 2)


def test_files_that_would_pair_or_follow_wrongly_are_refused(tmp_path):
    for name in ["x_1", "x_2", "x_4", "y_1", "y_3", "y_4", "t0.25", "t0.5"]:
        np.save(tmp_path / f"{name}.npy", [0])
    with pytest.raises(dp.DataError, match=r"x_2\.npy would be paired with .*y_3\.npy"):
        open_reader({"x": tmp_path / "x_*", "y": tmp_path / "y_*"})
    with pytest.raises(dp.DataError, match="decimal times"):
        open_reader(tmp_path / "t*", time_window={"inputs": 1, "axis": 0, "across_files": True})


def test_each_part_of_a_join_is_decoded_as_it_would_be_alone(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("data", data=[100]).attrs["scale_factor"] = 0.5
    zarr.create_array(
        tmp_path / "b.zarr", data=np.array([100]), dimension_names=["n"], attributes={"scale_factor": 0.5}
    )
    data = open_reader({"a": tmp_path / "a.h5", "b": tmp_path / "b.zarr"})[0][0]
    assert (data["a"], data["b"]) == (100, 50)


def test_files_with_their_dimensions_in_another_order_are_not_stacked(tmp_path):
    for name in ("xy", "yx"):
        zarr.create_array(tmp_path / f"{name}.zarr", data=np.eye(2), dimension_names=list(name))
    with pytest.raises(dp.SampleError, match=r"yx\.zarr.*dimensions \('y', 'x'\)"):
        list(dp.DataLoader(tmp_path))


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ({"u": (2, 3, 8, 8), "mask": (2, 8, 8)}, {"crop": {"size": [4, 4], "axes": [1, 2]}}, "applies to mask"),
        ({"u": (2, 8, 8), "x": (2, 8)}, {"crop": {"size": 4}}, "applies to x"),
        ({"u": (8, 8, 5), "nu": (5,)}, {"sample_axis": 2}, "count sample_axis from the end"),
    ],
)
def test_an_axis_that_only_its_length_would_match_is_not_guessed(tmp_path, arrays, options, message):
    with pytest.raises(dp.DataError, match=message):
        open_reader(write_npz(tmp_path / "a.npz", {name: np.zeros(shape) for name, shape in arrays.items()}), **options)


@pytest.mark.parametrize("sample_axis", [0, None])
def test_a_stored_npz_member_is_held_to_its_checksum(tmp_path, sample_axis):
    path = write_npz(tmp_path / "a.npz", {"u": np.ones(1000)})
    path.write_bytes(path.read_bytes()[:4000] + bytes(8) + path.read_bytes()[4008:])
    with pytest.raises(dp.SampleError, match="fails its checksum"):
        list(dp.DataLoader(open_reader(path, sample_axis=sample_axis)))


def test_a_store_beside_its_own_zip_file_does_not_count_twice(tmp_path):
    shutil.make_archive(path := write_zarr(tmp_path / "a.zarr", {"u": [1]}), "zip", path)
    with pytest.raises(dp.DataError, match="would count twice"):
        ZarrReader(tmp_path)
