import numpy as np
import pytest
import torch
from toys import Counting

import datapipe as dp
from datapipe.readers import TensorShardsReader
from datapipe.shards import writer as shard_writer


def column(folder, name):
    return [data[name].tolist() for data, _ in TensorShardsReader(folder)]


def test_a_field_cannot_be_shuffled_twice(tmp_path):
    with pytest.raises(dp.DataError, match="names a twice"):
        dp.write_shards([dict.fromkeys("abc", torch.arange(6))], tmp_path, shuffle_points=[["a", "b"], ["a", "c"]])


def test_a_field_that_shuffle_points_leaves_behind_is_warned_of(tmp_path):
    sample = dict.fromkeys("abc", torch.arange(6)) | {"other": torch.arange(5)}
    with pytest.warns(UserWarning, match="leaves out c, with as many rows as 'a'"):
        dp.write_shards([sample], tmp_path, shuffle_points=["a", "b"])


def test_a_dataset_that_refills_one_array_is_stored_sample_by_sample(tmp_path):
    class Refilling(torch.utils.data.Dataset):
        array = np.zeros(1)

        def __len__(self):
            return 3

        def __getitem__(self, index):
            self.array[:] = index
            return {"x": self.array}

    assert column(dp.write_shards(Refilling(), tmp_path), "x") == [[0], [1], [2]]


def test_a_small_first_sample_does_not_make_huge_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(shard_writer, "_SHARD_BYTES", 4000)
    dp.write_shards([{"x": torch.zeros(500 if index else 1)} for index in range(20)], tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) == 10


def test_a_field_that_the_precision_would_wipe_out_gets_a_warning(tmp_path):
    sample = {"tiny": torch.full((2,), -1e-9), "zero": torch.zeros(2), "mixed": torch.tensor([1e-9, 1])}
    with pytest.warns(UserWarning, match="stores zeros") as caught:
        dp.write_shards([sample], tmp_path, precision="float16")
    assert ["'tiny'" in str(warning.message) for warning in caught] == [True]


def test_a_rerun_succeeds_once_the_dtypes_agree(tmp_path):
    samples = [{"x": torch.tensor(0.0)}, {"x": torch.tensor(1.0, dtype=torch.float64)}]
    with pytest.raises(dp.DataError, match="same fields and dtypes"):
        dp.write_shards(samples, tmp_path, samples_per_shard=1)
    samples[1]["x"] = samples[1]["x"].float()
    assert column(dp.write_shards(samples, tmp_path, samples_per_shard=1), "x") == [0, 1]


def test_a_new_transform_that_spares_the_first_shard_starts_afresh(tmp_path):
    def failing(data):
        return data if data["id"] < 8 else None

    def capped(data):
        return data.set("id", data["id"].clamp(max=3))

    with pytest.raises(dp.SampleError):
        dp.write_shards(dp.Dataset(Counting(), transforms=failing), tmp_path, samples_per_shard=2)
    dp.write_shards(dp.Dataset(Counting(), transforms=capped), tmp_path, samples_per_shard=2)
    assert column(tmp_path, "id") == [0, 1, 2, 3, 3, 3, 3, 3, 3, 3]
