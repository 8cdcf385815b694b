from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse
from format_checks import arrays, as_url, assert_batches_equal_samples, same
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from real_data import DATA, assert_matches, expected

from datapipe.base.errors import DataError
from datapipe.base.field_names import flatten
from datapipe.readers import MatReader, open_reader
from datapipe.readers.mat import classic as mat_classic

VERSIONS = ["6", "7", "7.3"]
CLASSES = {"float64": "double", "float32": "single", "complex128": "double", "complex64": "single", "bool": "logical"}
U = np.arange(4 * 3 * 5, dtype="f4").reshape(4, 3, 5)


def write(path, variables, version):
    if version != "7.3":
        scipy.io.savemat(path, variables, format="4" if version == "4" else "5", do_compression=version == "7")
        return path
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, value in variables.items():
            add_hdf5(file, name, value)
    with open(path, "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    return path


def add_hdf5(group, name, value):
    """Store a value as MATLAB does with -v7.3."""
    if isinstance(value, dict) or scipy.sparse.issparse(value):
        node, kind = group.create_group(name), "struct"
        if not isinstance(value, dict):
            kind, node.attrs["MATLAB_sparse"], value = "double", value.shape[0], {"data": value.data}
        for key, item in value.items():
            add_hdf5(node, key, item)
    elif (value := np.asarray(value)).dtype == object:
        inner = group.file.require_group("#refs#").create_dataset(name, data=[[1.0]])
        node, kind = group.create_dataset(name, data=[[inner.ref]], dtype=h5py.ref_dtype), "cell"
    else:
        kind = CLASSES.get(value.dtype.name, value.dtype.name)
        if value.dtype.kind == "U":
            kind, value = "char", np.array([[ord(c) for c in row] for row in value.ravel()], "u2")
        elif value.dtype.kind == "c":
            value = np.rec.fromarrays([value.real, value.imag], names="real,imag")
        value = value.astype("u1") if kind == "logical" else value
        node = group.create_dataset(name, data=value.T if value.size else np.uint64(value.shape), compression="gzip")
        if not value.size:
            node.attrs["MATLAB_empty"] = np.uint8(1)
    node.attrs["MATLAB_class"] = np.bytes_(kind)


DTYPES = st.sampled_from(["f8", "f4", "c16", "c8", "?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"])


@given(hnp.arrays(DTYPES, hnp.array_shapes(min_dims=2, max_dims=4, max_side=4)), st.sampled_from(VERSIONS))
def test_every_class_keeps_its_dtype_and_axis_order_also_within_structs(tmp_path_factory, values, version):
    path = write(tmp_path_factory.mktemp("mat") / "a.mat", {"a": values, "s": {"t": {"b": values}, "c": U}}, version)
    for place in (path, as_url(path)):
        sample = arrays(open_reader(place, sample_axis=None))
        assert sample.keys() == {"a", "s/t/b", "s/c"}
        for name, wanted in [("a", values), ("s/t/b", values), ("s/c", U)]:
            same(sample[name], wanted)


@pytest.mark.parametrize("version", VERSIONS)
def test_samples_and_windows_lie_along_matlabs_axes(tmp_path, version):
    path = write(tmp_path / "a.mat", {"u": U, "z": U * 1j}, version)
    same(arrays(MatReader(path), 2)["u"], U[2])
    reader = MatReader(path, time_window={"inputs": 2, "axis": -1})
    same(arrays(reader, 4)["input/z"], U[1, :, 1:3].T * 1j)
    assert_batches_equal_samples(reader)


@pytest.mark.parametrize("version", ["4", *VERSIONS])
def test_chars_are_metadata_and_empties_keep_their_shape(tmp_path, version):
    variables = {"z": U[:2, 0] + 1j, "title": "Ré 100", "names": np.array(["ab ", "cde"]), "none": np.zeros((0, 3))}
    reader = MatReader(write(tmp_path / "a.mat", variables, version), static_fields=["none"])
    assert (reader[0][1]["title"], [metadata["names"] for _, metadata in reader]) == ("Ré 100", ["ab", "cde"])
    same(arrays(reader, 1)["z"], U[1, 0] + 1j)
    same(arrays(reader)["none"], np.zeros((0, 3)))


@pytest.mark.parametrize("version", VERSIONS)
def test_cells_and_sparse_matrices_are_left_out_with_the_way_out(tmp_path, version):
    variables = {"c": np.array([[1.0, "a"]], object), "m": scipy.sparse.eye(3).tocsc(), "u": U}
    path = write(tmp_path / "a.mat", variables, version)
    assert MatReader(path).field_names == ["u"]
    for name, reason in [("c", "cell array"), ("m", r"full\(x\)")]:
        with pytest.raises(DataError, match=reason):
            MatReader(path, fields=[name])


def test_compressed_variable_is_inflated_once_and_only_when_read(tmp_path, monkeypatch):
    sizes, inflate = [], mat_classic.inflate
    monkeypatch.setattr(mat_classic, "inflate", lambda *given: sizes.append(given[-1]) or inflate(*given))
    path = write(tmp_path / "a.mat", {"z": np.ones((9, 999)) * 1j, "unused": np.ones((9, 999))}, "7")
    reader = MatReader(path, fields=["z"])
    assert not sizes
    assert (len(list(reader)), len(sizes)) == (9, 1)


@pytest.mark.parametrize("version", ["4", *VERSIONS])
def test_file_cut_anywhere_is_an_error(tmp_path, version):
    whole = write(tmp_path / "a.mat", {"u": U[0]}, version).read_bytes()
    for size in range(0, len(whole) - 4, len(whole) // 30):
        (tmp_path / "a.mat").write_bytes(whole[:size])
        with pytest.raises(DataError, match=r"a\.mat"):
            MatReader(tmp_path / "a.mat")


def test_octave_text_says_how_to_save_it(tmp_path):
    (tmp_path / "a.mat").write_text("# Created by Octave\n")
    with pytest.raises(DataError, match="-v7"):
        MatReader(tmp_path / "a.mat")


SCIPY_FILES = Path(scipy.io.__file__).parent / "matlab" / "tests" / "data"


@pytest.mark.parametrize("kind", ["3dmatrix", "bool", "complex", "double", "minus", "multi", "struct", "structnest"])
def test_files_that_matlab_wrote_in_either_byte_order_equal_scipys_reading(kind):
    if not (paths := sorted(SCIPY_FILES.glob(f"test{kind}_*.mat"))):
        pytest.skip("this SciPy has no test data")
    for path in paths:
        for name, values in arrays(MatReader(path, sample_axis=None)).items():
            variable, *members = name.split("/")
            wanted = scipy.io.loadmat(path)[variable]
            for member in members:
                wanted = wanted[0, 0][member]
            # MATLAB stores whole doubles in a narrower type, and SciPy returns that type.
            same(values, wanted.astype(bool if kind == "bool" else np.result_type(wanted, "f8")))


@pytest.mark.parametrize("entry", expected("mat"))
def test_real_file_gives_the_reference_values(entry):
    fields = flatten(open_reader(DATA / entry["path"], sample_axis=None)[0][0])
    assert fields.keys() == entry["fields"].keys()
    for name, facts in entry["fields"].items():
        assert_matches(fields[name].T if entry["mat_version"] == "7.3" else fields[name], facts)
