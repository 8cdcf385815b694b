"""What is passed as a source of samples is taken for what it is."""

import numpy as np
import pytest
import torch
from PIL import Image
from toys import BACKENDS, Counting, ids

import datapipe as dp

TAKERS = {
    "compute_stats": lambda source, _: dp.compute_stats(source),
    "write_shards": dp.write_shards,
    "Dataset": lambda source, _: dp.Dataset(source),
    "DataLoader": lambda source, _: dp.DataLoader(source),
    "split": lambda source, _: dp.split(source, {"all": 1}),
    "MultiDataset": lambda source, _: dp.MultiDataset(Counting(), source),
}


@pytest.mark.parametrize("taker", TAKERS)
def test_neither_batches_nor_datasets_are_taken_for_samples(taker, tmp_path):
    for source, message in [
        (dp.DataLoader(Counting(), 2), "gives batches"),
        (torch.utils.data.DataLoader(range(4), 2), "gives batches"),
        ([Counting(), Counting()], "MultiDataset"),
        (("a.npy", dp.Dataset(Counting())), "MultiDataset"),
    ]:
        with pytest.raises(dp.DataError, match=message):
            TAKERS[taker](source, tmp_path)


def test_a_torch_loader_that_does_not_batch_is_a_stream_of_samples():
    assert ids(dp.DataLoader(torch.utils.data.DataLoader([{"id": 4}, {"id": 5}], batch_size=None), 2)) == [4, 5]


def test_a_set_or_an_array_of_paths_is_a_list_of_files(tmp_path):
    paths = [tmp_path / f"run_{number}.npz" for number in (10, 2, 1)]
    for path in paths:
        np.savez(path, id=int(path.stem[4:]))
    names = list(map(str, paths))
    assert ids(dp.DataLoader(set(paths))) == ids(dp.DataLoader(frozenset(names))) == [1, 2, 10]
    assert ids(dp.DataLoader(np.array(paths))) == ids(dp.DataLoader(np.array(names))) == [10, 2, 1]
    assert [int(batch) for batch in dp.DataLoader(np.array([3, 4]))] == [3, 4]


def test_a_specs_seed_needs_no_warning_beside_a_split_by_time(recwarn):
    dp.DataSpec(Counting(), splits={"train": 0.5, "val": 0.5}, split_by="time", seed=3).build().close()
    assert not recwarn


@pytest.mark.parametrize(("backend", "workers"), BACKENDS)
def test_every_backend_numbers_a_bad_picture_in_a_split_by_its_reader(tmp_path, backend, workers):
    for number in range(4):
        Image.new("RGB", (4, 4)).save(tmp_path / f"{number}.png")
    (tmp_path / "3.png").write_bytes(b"cut")
    part = dp.split(tmp_path, {"late": [2, 4]}, by="time")["late"]
    options = {"backend": backend, "num_workers": workers, "collate_metadata": True}
    with dp.DataLoader(part, 2, on_error="replace", **options) as loader:
        ((_, metadata),) = loader
    assert [item.get("replaced_index") for item in metadata] == [None, 3]
