"""Tensor shards take the array layer's options, and give what the files that they were made from give."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from servers import WebServer
from toys import Counting, Listed, run

import datapipe as dp
from datapipe.readers import NumpyReader, TensorShardsReader

WINDOW = {"inputs": 2, "targets": 2, "step": 2, "axis": 0, "constant_fields": ["mesh"]}
POINTS = {"n_points": 6, "target_keys": ["u"], "if_short": "pad"}
OPTIONS = {
    "crop": {"crop": {"size": [3, 2], "keys": ["u"], "periodic": True}},
    "window": {"time_window": WINDOW},
    "window from the end": {"time_window": WINDOW | {"axis": -3}},
    "window and crop": {"time_window": WINDOW, "crop": {"size": [3]}},
    "window and points": {"time_window": WINDOW, "coordinated_subsampling": POINTS},
}


def runs(folder, widths, frames=(9,) * 5):
    for number, (width, length) in enumerate(zip(widths, frames, strict=True)):
        u = np.random.default_rng(number).random((length, width, 2), "f4")
        np.savez(folder / f"run_{number}.npz", u=u, mesh=u[0], number=number)
    return str(folder / "run_*.npz")


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("widths", [[5] * 5, [5, 5, 4, 8, 7]], ids=["even", "ragged"])
def test_crops_and_windows_of_shards_equal_those_of_their_source(tmp_path, name, widths):
    pattern = runs(tmp_path, widths)
    shards = TensorShardsReader(dp.write_shards(pattern, tmp_path / "shards", samples_per_shard=2), **OPTIONS[name])
    source, collate = NumpyReader(pattern, **OPTIONS[name]), dp.PadCollator(axis={"u": 1})
    with dp.DataLoader(shards, 4, shuffle=dp.Shuffle(), collate_fn=collate) as loader:
        assert run(loader) == run(dp.DataLoader(source, 4, shuffle=True, collate_fn=collate))
    assert loader.stats.unbatched == 0
    assert run(data for data, _ in shards) == run(data for data, _ in source)
    assert shards[-1][1].get("time_index") == source[-1][1].get("time_index")
    for field, info in source.schema.items():
        assert shards.schema[field].replace(shape=info.shape) == info


def test_windows_of_shards_are_split_by_trajectory_and_shuffled_by_shard(tmp_path):
    folder = dp.write_shards(runs(tmp_path, [5] * 5), tmp_path / "shards", samples_per_shard=2)
    parts = dp.split(TensorShardsReader(folder, time_window=WINDOW), {"train": 0.6, "val": 0.4})
    with dp.DataLoader(parts["train"], 9, shuffle=True) as loader:
        (batch,) = loader
    assert loader.backend.name == "shards"
    assert len({*batch["number"].tolist()} | {int(data["number"]) for data, _ in parts["val"]}) == 3 + 2


def test_trajectories_of_several_lengths_need_a_shard_each(tmp_path):
    pattern = runs(tmp_path, [5] * 3, frames=[7, 9, 8])
    with pytest.raises(dp.DataError, match="differ in their number of time steps.*samples_per_shard=1"):  # noqa: RUF043
        TensorShardsReader(dp.write_shards(pattern, tmp_path / "together"), time_window=WINDOW)
    apart = dp.write_shards(pattern, tmp_path / "apart", samples_per_shard=1)
    assert len(TensorShardsReader(apart, time_window=WINDOW)) == 1 + 3 + 2


def test_bfloat16_is_windowed_padded_and_mixed_as_itself(tmp_path):
    samples = [{"u": torch.full((3, width), 1.5, dtype=torch.bfloat16)} for width in (1, 2)]
    reader = TensorShardsReader(dp.write_shards(Listed(samples), tmp_path), time_window={"inputs": 2, "axis": 0})
    (batch,) = dp.DataLoader(dp.MultiDataset(reader, reader), 4, collate_fn=dp.PadCollator(axis=1, pad_value=-1))
    assert batch["target", "u"].dtype == reader.schema["target/u"].dtype == torch.bfloat16
    assert batch["target", "u"][:, 0].tolist() == [[1.5, -1], [1.5, 1.5]] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fields": []}, "fields is empty"),
        ({"feilds": ["id"]}, "'feilds' is not an option. Did you mean 'fields'"),
        ({"time_window": {"inputs": 1}}, "needs an axis"),
        ({"time_window": {"inputs": 1, "axis": 0, "across_files": True}}, "Leave out the window's across_files"),
        ({"crop": {"size": [99]}}, "a crop of 99"),
    ],
)
def test_options_that_cannot_be_met_are_explained(tmp_path, options, message):
    with pytest.raises(dp.DataError, match=message):
        TensorShardsReader(dp.write_shards(Counting(2), tmp_path), **options)


def test_the_frozen_shards_with_a_schema_keep_its_meaning():
    reader = TensorShardsReader(Path(__file__).parents[1] / "fixtures/shards-v1-schema")
    assert reader.schema["x"] == dp.FieldInfo(
        dtype=torch.float32, shape=(None, 2), dims=("point", "xy"), labels={"xy": ("x", "y")}, mask="real"
    )
    (batch,) = dp.DataLoader(reader, 2, collate_fn=dp.ConcatCollator())
    assert batch["edges"].tolist() == [[0, 1], [2, 3], [3, 4]]


def rewrite_index(folder, change):
    index = json.loads((folder / "shards.json").read_text())
    change(index)
    (folder / "shards.json").write_text(json.dumps(index))


def test_windows_in_shards_without_a_schema_are_still_pooled(tmp_path):
    reader = NumpyReader(runs(tmp_path, [5] * 5), time_window=WINDOW)
    rewrite_index(folder := dp.write_shards(reader, tmp_path / "shards"), lambda index: index.pop("schema"))
    assert dp.compute_stats(folder) == dp.compute_stats(reader)


@pytest.mark.parametrize("entry", [None, {"dims": "x"}, {"dims": [3]}, {"shape": [1], "dims": ["a", "b"]}, {"mask": 1}])
def test_a_damaged_schema_is_a_damaged_index(tmp_path, entry):
    rewrite_index(dp.write_shards(Counting(2), tmp_path), lambda index: index["schema"].update(row=entry))
    with pytest.raises(dp.DataError, match="the index is damaged"):
        TensorShardsReader(tmp_path)


def test_closing_one_loader_leaves_anothers_shards_in_memory(tmp_path):
    with WebServer(dp.write_shards(Counting(60), tmp_path, samples_per_shard=6)) as server:
        parts = dp.split(TensorShardsReader(server.url), {"train": 0.8, "val": 0.2})
        with dp.DataLoader(parts["train"], 4, shuffle=True) as train:
            run(train)
            with dp.DataLoader(parts["val"], 4) as val:
                run(val)
            server.reset()
            assert len(run(train)) == 12
            assert server.requests == []


def test_a_mix_of_shards_fetches_each_of_them_whole_and_once(tmp_path):
    folders = [dp.write_shards(Counting(24, points=5000), tmp_path / name, samples_per_shard=4) for name in "ab"]
    with WebServer(tmp_path) as server:
        mix = dp.MultiDataset(*(f"{server.url}/{folder.name}" for folder in folders))
        server.reset()
        with dp.DataLoader(mix, 4, shuffle=True) as loader:
            assert len(run(loader)) == 12
        stored = sum(file.stat().st_size for file in tmp_path.glob("*/*.safetensors"))
        assert stored <= server.sent <= 1.1 * stored


@pytest.mark.parametrize("fields", [None, ["u"]])
def test_no_window_of_shards_spans_a_gap_in_the_stored_times(tmp_path, fields):
    def windows(name, times, **options):
        samples = [{"u": np.array(own, "f4"), "time": np.array(own)} for own in times]
        described = dict.fromkeys(samples[0], dp.FieldInfo(dims=("time",)))
        folder = dp.write_shards(Listed(samples, described=described), tmp_path / name, **options)
        reader = TensorShardsReader(folder, fields=fields, time_window={"inputs": 1, "axis": "time"})
        return [int(data["input", "u"]) for data, _ in reader]

    assert windows("alike", [[0, 6, 12, 24, 30], [50, 51, 52, 54, 55]]) == [0, 6, 24, 50, 51, 54]
    unlike = [[0, 6, 12, 24, 30], [50, 52, 53, 54, 55]]
    assert windows("apart", unlike, samples_per_shard=1) == [0, 6, 24, 52, 53, 54]
    with pytest.raises(dp.DataError, match="gaps in 'time' at different steps"):
        windows("unlike", unlike)
