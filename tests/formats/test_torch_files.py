"""Files from torch.save."""

import os
import pickle
import zipfile

import numpy as np
import pytest
import torch
from format_checks import arrays, as_url, assert_batches_equal_samples, same
from PIL import Image
from toys import run, write_hdf5

import datapipe as dp
from datapipe.readers import FileReader, HDF5Reader, NumpyReader, TorchReader, open_reader

U = torch.arange(120.0).reshape(3, 5, 8)


def saved(path, value, **options):
    torch.save(value, path, **options)
    return path


def zipped_again(path):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return path


ROUTES = {
    "mapped": lambda folder, value: saved(folder / "a.pt", value),
    "url": lambda folder, value: as_url(saved(folder / "a.pth", value)),
    "no extension": lambda folder, value: saved(folder / "a.pt", value).rename(folder / "step_1"),
    "old format": lambda folder, value: saved(folder / "step_1", value, _use_new_zipfile_serialization=False),
    "deflated": lambda folder, value: zipped_again(saved(folder / "a.pt", value)),
}


@pytest.mark.parametrize("route", ROUTES)
def test_nested_tensors_are_fields_and_the_rest_is_metadata(tmp_path, route):
    tree = {
        "u": torch.nn.Parameter(U),
        "mesh": {"turned": U.transpose(1, 2)[:, 2:], "pair": (U[:, 0, 0].long(), (U[:, 0, 0] * 1j).conj())},
        "label": [4, 5, 6],
        "name": ["a", "b", "c"],
        "solver": "fv",
        "nu": 0.5,
        "note": None,
    }
    reader = open_reader(path := ROUTES[route](tmp_path, tree))
    wanted = {"u": U[2], "mesh/turned": U[2].T[2:], "mesh/pair/0": 80, "mesh/pair/1": np.complex64(-80j), "label": 6}
    assert type(reader) is TorchReader and arrays(reader, 2).keys() == wanted.keys()
    for name, values in arrays(reader, 2).items():
        same(values, np.asarray(wanted[name]))
    assert reader[2][1].items() >= {"name": "c", "solver": "fv"}.items()
    assert open_reader(path, fields=["u", "nu"])[0][0]["nu"] == 0.5
    assert_batches_equal_samples(reader)


@pytest.mark.parametrize(
    "options",
    [
        {"sample_axis": -1},
        {"sample_axis": None},
        {"time_window": {"inputs": 2, "axis": 1}, "crop": {"size": [3], "axes": [0]}},
        {"coordinated_subsampling": {"n_points": 2, "target_keys": ["data"]}},
    ],
)
def test_a_lone_tensor_gives_the_batches_of_the_same_npy_file(tmp_path, options):
    np.save(tmp_path / "a.npy", U.numpy())
    paths = tmp_path / "a.npy", saved(tmp_path / "a.pt", U), as_url(tmp_path / "a.pt")
    wanted, *found = (run(dp.DataLoader(open_reader(path, **options), 2, shuffle=True, seed=1)) for path in paths)
    assert found == [wanted, wanted]


def test_a_file_or_a_list_item_for_each_sample(tmp_path):
    for number in range(3):
        saved(tmp_path / f"case_{number}.pt", {"u": U[number]})
    (tmp_path / "README.txt").write_text("cases")
    listed = saved(tmp_path / "all.list.bin", [{"u": row} for row in U])
    for reader in open_reader(tmp_path), open_reader(listed, sample_groups="*"):
        with dp.DataLoader(reader, 3) as loader:
            assert next(iter(loader))["u"].equal(U)
    assert open_reader({"x": tmp_path / "case_*"})[1][0]["x", "u"].equal(U[1])


def test_a_checkpoint_beside_other_data_is_passed_over(tmp_path):
    for folder in ("arrays", "pictures"):
        (tmp_path / folder).mkdir()
        saved(tmp_path / folder / "best.pt", U)
    write_hdf5(tmp_path / "arrays/a.h5", {"u": [1]})
    for name in "cd":
        Image.new("L", (2, 2)).save(tmp_path / f"pictures/{name}.png")
    assert type(open_reader(tmp_path / "arrays")) is HDF5Reader
    assert type(open_reader(tmp_path / "pictures")) is FileReader


def test_no_code_in_a_file_runs_and_what_it_holds_is_named(tmp_path, monkeypatch):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    (tmp_path / "plain.pt").write_bytes(pickle.dumps(Trap()))
    np.savez(tmp_path / "arrays.npz", u=[1])
    for path, message in [
        (saved(tmp_path / "model.pt", torch.nn.Linear(1, 1)), r"pickled torch\.nn\.modules\.linear\.Linear"),
        (saved(tmp_path / "trap.pt", {"u": U, "trap": Trap()}), r"pickled \w+\.mkdir"),
        (tmp_path / "plain.pt", "a Python pickle"),
        ((tmp_path / "arrays.npz").rename(tmp_path / "arrays.pt"), 'format="numpy"'),
    ]:
        with pytest.raises(dp.DataError, match=message) as caught:
            open_reader(path)
        assert "damaged" not in str(caught.value)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(("odd", "word"), [(U.bfloat16(), "bfloat16"), (U.to_sparse(), "sparse"), ({1}, "set")])
def test_what_is_no_array_matters_only_if_it_is_wanted(tmp_path, odd, word):
    path = saved(tmp_path / "a.pt", {"u": U, "odd": odd})
    with pytest.raises(dp.DataError, match=f"'odd' is .*{word}"):
        open_reader(path)
    assert open_reader(path, fields=["u"])[1][0]["u"].equal(U[1])


def test_a_file_that_is_replaced_or_cut_is_noticed(tmp_path):
    reader = open_reader(path := saved(tmp_path / "a.pt", U))
    assert reader[0][0]["data"].equal(U[0])
    os.replace(saved(tmp_path / "b.pt", -U), path)
    assert reader[0][0]["data"].equal(-U[0])
    os.truncate(path, 600)
    with pytest.raises(dp.DataError, match=r"a\.pt.*truncated"):
        reader[0]


def test_the_numpy_reader_says_what_the_file_is(tmp_path):
    with pytest.raises(dp.DataError, match=r'torch\.save.*format="torch"'):
        NumpyReader(saved(tmp_path / "a.pt", U))
