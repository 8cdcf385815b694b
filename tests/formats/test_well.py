import zlib

import h5py
import numpy as np
import pytest
from benchmark_files import X, Y, add_boundary, add_flagged, counting, write_hdf5, write_well
from format_checks import arrays, as_url, assert_batches_equal_samples, same
from omegaconf import OmegaConf

import datapipe as dp
from datapipe.arrays.stored.contiguous import ContiguousArray
from datapipe.base.errors import DataError
from datapipe.readers import HDF5Reader, WellReader, open_reader

# The shape and CRC-32 of all samples, stacked as float32, from the_well's WellDataset on the files of the test below,
# with n_steps_input=2, min_dt_stride=2, max_dt_stride=2 and normalize_time_grid=False.
REFERENCE = {
    "input_fields": ((8, 2, 4, 3, 9), 3134530347),
    "output_fields": ((8, 1, 4, 3, 9), 817083559),
    "constant_fields": ((8, 4, 3, 2), 1937910971),
    "input_scalars": ((8, 2, 1), 2748321787),
    "output_scalars": ((8, 1, 1), 2394419924),
    "constant_scalars": ((8, 2), 380548282),
    "boundary_conditions": ((8, 2, 2), 1425646215),
    "space_grid": ((8, 4, 3, 2), 1580504386),
    "input_time_grid": ((8, 2), 2661605729),
    "output_time_grid": ((8, 1), 1910870923),
}


def as_the_well_gives_it(sample):
    def channels(prefix, names, depth):
        parts = [sample[prefix + name] for name in names.split()]
        return np.concatenate([part.reshape(*part.shape[:depth], -1) for part in parts], -1)

    result = {
        "constant_fields": channels("", "speed depth", 2),
        "constant_scalars": channels("scalars/", "Re mass", 0),
        "boundary_conditions": sample["boundary_conditions"],
        "space_grid": np.stack(np.meshgrid(sample["grid/x"], sample["grid/y"], indexing="ij"), -1),
    }
    for ours, theirs in [("input/", "input"), ("target/", "output")]:
        result[f"{theirs}_fields"] = channels(ours, "density forcing profile velocity stress", 3)
        result[f"{theirs}_scalars"] = channels(ours, "scalars/energy", 1)
        result[f"{theirs}_time_grid"] = sample[f"{ours}time"]
    return result


def test_files_of_different_sizes_give_the_values_of_the_wells_own_loader(tmp_path):
    write_well(tmp_path / "a.hdf5")
    write_well(tmp_path / "b.h5", runs=1, steps=8, start=10000)
    (tmp_path / "notes.txt").write_text("not data")
    reader = WellReader(tmp_path, time_window=OmegaConf.create({"inputs": 2, "step": 2}))
    samples = [as_the_well_gives_it(arrays(reader, index)) for index in range(len(reader))]
    stacks = {key: np.stack([sample[key] for sample in samples]).astype("<f4") for key in samples[0]}
    assert {key: (values.shape, zlib.crc32(values.tobytes())) for key, values in stacks.items()} == REFERENCE
    assert_batches_equal_samples(reader)


@pytest.fixture
def path(tmp_path):
    return write_well(tmp_path / "toy" / "data" / "train" / "a.hdf5")


def test_without_a_window_a_sample_is_a_trajectory(path):
    reader = WellReader(as_url(path), fields=["density", "time", "Re"])
    same(arrays(reader, 1)["density"], counting(0, 2, 6, X, Y)[1])
    assert (len(reader), arrays(reader)["Re"], reader[0][1]["dataset_name"]) == (2, 100, "toy")
    assert type(open_reader(path, sample_axis=None)) is HDF5Reader


def test_ordinary_fields_are_gathered_straight_from_the_file(path, monkeypatch):
    monkeypatch.delattr(ContiguousArray, "read_many")
    monkeypatch.setattr(ContiguousArray, "read", None)
    fields = ["density", "forcing", "speed", "depth", "velocity", "stress", "scalars", "grid", "time"]
    batch = next(iter(dp.DataLoader(WellReader(path, fields=fields, time_window=dp.TimeWindow(2)), 4)))
    assert batch["target", "density"][:, 0, 0, 0].tolist() == [X * Y * step for step in range(2, 6)]


def test_crop_takes_the_grid_along(path):
    sample = arrays(WellReader(path, time_window={"inputs": 1}, crop={"size": [2, 1], "mode": "center"}))
    same(sample["input/density"], counting(0, 1, X, Y)[:, 1:3, 1:2])
    assert (sample["grid/x"].tolist(), sample["grid/y"].tolist()) == ([11, 12], [21])
    assert sample["input/profile"].shape == (1, 2, 1)


@pytest.mark.parametrize("stored", [(1, Y, 2, 2), (Y, 2, 2), (1, Y, 4), (Y, 4)])
def test_constant_axis_may_be_absent_and_a_tensor_may_be_flat(path, stored):
    with h5py.File(path, "a") as file:
        add_flagged(file, "t2_fields/odd", counting(0, 2, 6, *stored), True, True, dim_varying=[False, True])
    reader = WellReader(path, fields=["odd"], time_window={"inputs": 2})
    same(arrays(reader, 5)["input/odd"], counting(0, 2, 6, 1, Y, 2, 2)[1, 1:3].repeat(X, 1))
    assert_batches_equal_samples(reader)


def test_coordinates_may_vary_by_trajectory_and_a_constant_may_have_one_axis(path):
    with h5py.File(path, "a") as file:
        del file["dimensions/time"], file["dimensions/x"]
        add_flagged(file, "dimensions/time", counting(0, 2, 6), sample=True, time=True)
        add_flagged(file, "dimensions/x", counting(0, 2, X), sample=True)
        add_flagged(file, "scalars/Pr", np.float32([7]))
    reader = WellReader(path, time_window={"inputs": 2})
    sample = arrays(reader, 4)
    assert (sample["input/time"].tolist(), sample["grid/x"].tolist()) == ([6, 7], [4, 5, 6, 7])
    same(sample["scalars/Pr"], np.array(7, "f4"))
    assert_batches_equal_samples(reader)


def test_boundaries_may_span_dimensions_and_vary_by_trajectory(path):
    with h5py.File(path, "a") as file:
        del file["boundary_conditions/x_periodic"], file["boundary_conditions/y_wall"]
        mask = np.zeros((2, X, Y))
        mask[0, 0], mask[1, :, -1] = 1, 1
        add_boundary(file, "walls", "WALL", ["x", "y"], mask, sample=True)
        file["boundary_conditions/walls/values"] = counting(0, 2, 5)
    reader = WellReader(path, boundary_masks=True)
    assert [arrays(reader, run)["boundary_conditions"].tolist() for run in (0, 1)] == [
        [[0, 1], [1, 1]],
        [[1, 1], [1, 0]],
    ]
    same(arrays(reader, 1)["boundaries/walls/mask"], mask[1] > 0)
    same(arrays(reader, 1)["boundaries/walls/values"], counting(5, 5))
    assert_batches_equal_samples(reader)


def test_shape_that_contradicts_its_flags_is_an_error(path, tmp_path):
    with h5py.File(path, "a") as file:
        file["t0_fields/density"].attrs["time_varying"] = False
    with pytest.raises(DataError, match=r"a\.hdf5: 't0_fields/density' has shape \(2, 6, 4, 3\).*call for \(2, 4, 3\)"):
        WellReader(path)
    with pytest.raises(DataError, match="not in The Well's layout"):
        WellReader(write_hdf5(tmp_path / "plain.h5", {"u": [1]}))


def test_split_chooses_a_folder_of_the_data_set(path, tmp_path):
    write_well(tmp_path / "toy" / "data" / "valid" / "a.hdf5", runs=3)
    assert [len(WellReader(tmp_path / "toy", split=split)) for split in ("train", "valid")] == [2, 3]
    with pytest.raises(DataError, match="Did you mean 'valid'"):
        WellReader(tmp_path / "toy", split="val")
    with pytest.raises(DataError, match="split=: train, valid"):
        WellReader(tmp_path / "toy")


def test_published_statistics_normalize_inputs_and_targets(path, tmp_path):
    stats = "mean: {density: 1.0E+01, velocity: [5000, 5001]}\nstd: {density: 2, velocity: [0, 1e-1]}"
    (tmp_path / "toy" / "stats.yaml").write_text(stats)
    reader = WellReader(
        tmp_path / "toy", split="train", fields=["density", "velocity", "time"], time_window={"inputs": 1}
    )
    sample = dp.Normalize(**reader.normalization())(reader[0][0])
    assert (sample["input", "density"][0, 0, 0], sample["target", "density"][0, 0, 0]) == (-5, 1)
    assert sample["input", "velocity"][0, 0, 1].tolist() == pytest.approx([2e4, 20])
    with pytest.raises(DataError, match="forcing"):
        WellReader(path).normalization(tmp_path / "toy" / "stats.yaml")


def published(path, **changes):
    means = {"density": 3, "speed": 1, "stress": [[1, 2], [3, 4]]}
    stats = {"mean": means, "std": means, "mean_delta": {"density": 5, "stress": [4, 3, 2, 1]}}
    stats["std_delta"] = {"density": 0, "stress": [[2, 2], [4, 8]]}
    (file := path.with_name("stats.yaml")).write_text(OmegaConf.to_yaml(stats | changes))
    return file


def test_each_component_of_a_tensor_has_its_own_published_statistics(path):
    reader, own = WellReader(path, fields=["stress", "speed"], time_window={"inputs": 2}), np.array([[1, 2], [3, 4]])
    scaled = dp.Dataset(reader, transforms=dp.Normalize(**reader.normalization(published(path))))[1][0]
    np.testing.assert_allclose(scaled["input", "stress"], (arrays(reader, 1)["input/stress"] - own) / own, rtol=1e-6)
    with pytest.raises(DataError, match=r"'stress' has components of the shape \(2, 2\), and statistics of \(2,\)"):
        reader.normalization(published(path, mean={"speed": 1, "stress": [1, 2]}))
    with pytest.raises(DataError, match="select has an axis number"):
        WellReader(path, fields=["stress"], select={-1: [1, 0]}).normalization(published(path))


def test_published_tendencies_cover_the_fields_that_vary_over_one_stored_step(path):
    reader = WellReader(path, fields=["density", "speed", "stress"], time_window={"inputs": 1})
    assert reader.normalization(published(path), tendencies=True) == {
        "input_keys": ["density", "stress"],
        "means": {"density": 5, "stress": [[4, 3], [2, 1]]},
        "stds": {"density": 1e-4, "stress": [[2, 2], [4, 8]]},
    }
    with pytest.raises(DataError, match="the window's step is 2"):
        reader.with_window(step=2).normalization(published(path), tendencies=True)


def test_measured_tendencies_stay_within_a_trajectory_and_keep_a_tensors_components(path):
    fields = ["stress", "speed"]
    stored = np.stack([data["stress"].double() for data, _ in WellReader(path, fields=fields)])
    reader = WellReader(path, fields=fields, time_window={"inputs": 3})
    stats = dp.compute_stats(reader, channel_axis={"stress": [-2, -1]}, tendencies=True)
    np.testing.assert_allclose(stats["stress"].std, stored.std((0, 1, 2, 3)))
    np.testing.assert_allclose(stats["stress"].delta_mean, np.diff(stored, axis=1).mean((0, 1, 2, 3)))
    assert (stats.samples, stats["stress"].delta_std, stats["speed"].delta_std) == (12, [[0, 0], [0, 0]], None)
