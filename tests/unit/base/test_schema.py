"""Fields carry their meaning from the file, through transforms and shards, to collators and statistics."""

import h5py
import numpy as np
import pytest
import torch
import xarray as xr
from toys import Listed, write_hdf5

import datapipe as dp
from datapipe.arrays import ArrayReader
from datapipe.readers import HDF5Reader, NumpyReader, TensorShardsReader, VTKReader, open_reader

WINDOW = {"inputs": 2, "axis": "time"}


@pytest.fixture
def air(tmp_path):
    """t is 10 times its level's number, plus the time."""
    t = np.zeros((6, 3, 4), "f4") + np.arange(6, dtype="f4")[:, None, None] + 10 * np.arange(3, dtype="f4")[:, None]
    fields = {"t": (("time", "level", "x"), t), "sst": (("time", "x"), t[:, 0])}
    xr.Dataset(fields, {"level": [250, 500, 850], "x": [0.0, 0.5, 1.0, 1.5]}).to_netcdf(tmp_path / "air.nc")
    return tmp_path / "air.nc"


@pytest.fixture
def clouds(tmp_path):
    """Cloud n has 10 + n points near 100 n."""
    for n in range(8):
        np.savez(tmp_path / f"cloud_{n}.npz", x=np.random.default_rng(n).random((10 + n, 3), "f4") + 100 * n)
    return str(tmp_path / "cloud_*.npz")


@pytest.fixture
def spheres(tmp_path):
    import pyvista

    (folder := tmp_path / "spheres").mkdir()
    for n in range(3):
        mesh = pyvista.Sphere(center=(10 * n, 0, 0), theta_resolution=4 + n, phi_resolution=4)
        mesh.point_data["owner"] = np.full(mesh.n_points, n)
        mesh.save(folder / f"{n}.vtp")
    return folder


def test_a_reader_gives_dimensions_labels_and_stored_names(air):
    schema = open_reader(air, fields=["t"], time_window=WINDOW, crop={"size": [2], "axes": ["x"]}).schema
    assert list(schema) == ["input/t", "target/t"]
    assert schema["target", "t"] == dp.FieldInfo(
        dtype=torch.float32,
        shape=(1, 3, 2),
        dims=("time", "level", "x"),
        labels={"level": (250, 500, 850)},
        origin="t",
        part="target",
    )


@pytest.mark.parametrize("stored", [False, True])
def test_a_dimensions_name_does_what_its_number_does(air, tmp_path, stored):
    reader = open_reader(air, fields=["t", "sst"], time_window=WINDOW)
    reader = open_reader(dp.write_shards(reader, tmp_path / "shards")) if stored else reader
    stats = dp.compute_stats(reader, channel_axis="level")
    assert stats == dp.compute_stats(reader, channel_axis={"t": 1})
    assert (stats["t"].mean, stats["sst"].mean) == (pytest.approx([2.5, 12.5, 22.5]), pytest.approx(2.5))
    dataset = dp.Dataset(reader, batch_transforms=dp.FieldSlice({"t": {"level": [2]}}))
    assert dataset.schema["input/t"].labels == {"level": (850,), "x": (0, 0.5, 1, 1.5)}
    assert next(iter(dp.DataLoader(dataset, 2)))["target", "t"][..., 0].flatten().tolist() == [22, 23]


def test_a_dimension_that_a_field_lacks_is_an_error_when_the_dataset_is_built(air):
    with pytest.raises(dp.DataError, match=r"no dimension 'levle'.*Did you mean 'level'"):
        dp.Dataset(air, transforms=dp.FieldSlice({"t": {"levle": [0]}}))


def test_a_name_is_refused_once_a_function_has_turned_the_axes(air):
    steps = [lambda data: data.set("t", data["t"].T), dp.FieldSlice({"t": {"level": [0]}})]
    with pytest.raises(dp.DataError, match="'level' can't be placed"):
        dp.Dataset(open_reader(air, fields=["t"]), transforms=steps)[0]


def test_keys_are_checked_as_early_as_they_can_be(clouds):
    with pytest.raises(dp.DataError, match="'y' is not a field"):
        dp.Dataset(Listed([{"x": 1.0}]), transforms=dp.Scale(["y"], 2))
    with pytest.raises(dp.DataError, match="'y' is not a field"):
        dp.MultiDataset(clouds, clouds, transforms=dp.Scale(["y"], 2))
    dataset = dp.Dataset(clouds, batch_transforms=dp.Purge(drop_only=["offsets/x"]))
    assert "offsets" not in next(iter(dp.DataLoader(dataset, 2, collate_fn=dp.ConcatCollator())))
    with pytest.raises(dp.DataError, match="'offsets/x' is not a field"):
        dp.DataLoader(dataset, 2)
    made = dp.Dataset(clouds, transforms=[lambda data: data.set("y", data["x"]), dp.Scale(["y"], 2)])
    assert made.schema["y"].shape == (10, 3)


def test_looking_at_a_readers_first_sample_leaves_no_trace_on_it():
    class Lazy(Listed):
        handle = None

        def _load_sample(self, index):
            self.handle = object()
            return super()._load_sample(index)

    reader = Lazy([{"x": np.ones(2, "f4")}])
    assert dp.Dataset(reader, transforms=dp.Scale(["x"], 2)).schema["x"].shape == (2,)
    assert reader.handle is None


def test_a_subclass_that_changes_an_array_readers_samples_is_believed(clouds):
    class Doubled(NumpyReader):
        def _load_sample(self, index):
            return {"y": 2 * super()._load_sample(index)["x"]}

    assert list(dp.Dataset(Doubled(clouds), transforms=dp.Scale(["y"], 2)).schema) == ["y"]


def test_a_subclass_can_declare_an_array_readers_connectivity(tmp_path):
    class Meshes(HDF5Reader):
        def _describe_fields(self):
            return {"faces": dp.FieldInfo(indexes="x")}

    write_hdf5(tmp_path / "a.h5", {"x": np.zeros((2, 3, 3)), "faces": np.array([[[0, 1, 2]]] * 2)})
    (batch,) = dp.DataLoader(Meshes(tmp_path / "a.h5"), 2, collate_fn=dp.ConcatCollator())
    assert batch["faces"].tolist() == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize("route", ["plain", "renamed", "no points", "joined", "mixed", "shards", "shuffled shards"])
def test_a_meshs_cells_lead_to_its_own_points_unasked(spheres, tmp_path, route):
    fields = ["point_data/owner", "cells", *["points"] * (route != "no points")]
    source, owner, cells = VTKReader(spheres, fields=fields), ("point_data", "owner"), "cells"
    wanted = torch.cat([torch.full(data["cells"].shape, n) for n, (data, _) in enumerate(source)])
    corners = torch.cat([data["points"][data["cells"]] for data, _ in VTKReader(spheres, cells=True)])
    if route == "renamed":
        source, cells = dp.Dataset(source, transforms=dp.Rename({"points": "x", "cells": "faces"})), "faces"
    elif route == "joined":
        source = ArrayReader({"car": {"path": spheres, "format": "vtk", "cells": True}})
        owner, cells = ("car", *owner), ("car", "cells")
    elif route == "mixed":
        source = dp.MultiDataset(*dp.split(source, {"a": 0.4, "b": 0.6}, by="time").values())
    elif route.endswith("shards"):
        shuffled = ["points", "point_data/owner"] * (route != "shards")
        source = dp.write_shards(source, tmp_path / "shards", shuffle_points=shuffled)
    (batch,) = dp.DataLoader(source, 3, collate_fn=dp.ConcatCollator())
    assert torch.equal(batch[owner][batch[cells]], wanted)
    assert "points" not in batch or torch.equal(batch["points"][batch[cells]], corners)


def test_neighbours_lead_to_their_own_cloud_in_a_joined_batch(clouds):
    dataset = dp.Dataset(clouds, transforms=dp.KNearestNeighbors("x", "x", 3))
    batch = next(iter(dp.DataLoader(dataset, 2, collate_fn=dp.ConcatCollator())))
    assert torch.equal(batch["x"][batch["neighbors_indices"]], batch["neighbors_coords"])


@pytest.mark.parametrize("keys", [None, ["input/u", "target/u"]])
def test_groups_named_input_and_target_are_not_pooled_without_a_window(tmp_path, keys):
    rng = np.random.default_rng(0)
    with h5py.File(path := tmp_path / "pairs.h5", "w") as file:
        file["input/u"], file["target/u"] = rng.normal(0, 1, (50, 64)), rng.normal(1e5, 10, (50, 64))
    normalize = dp.Normalize(["input/u", "target/u"], stats=dp.compute_stats(path, keys))
    (batch,) = dp.DataLoader(dp.Dataset(path, transforms=normalize), 50)
    assert [float(batch[part, "u"].std()) for part in ("input", "target")] == pytest.approx([1, 1], abs=0.01)


@pytest.mark.parametrize("route", ["shards", "renamed", "joined", "mixed"])
def test_padding_stays_out_of_statistics(clouds, tmp_path, route):
    padded = NumpyReader(clouds, coordinated_subsampling={"n_points": 20, "target_keys": ["x"], "if_short": "pad"})
    source = {
        "shards": lambda: dp.write_shards(padded, tmp_path / "shards"),
        "renamed": lambda: dp.Dataset(padded, transforms=dp.Rename({"x": "y", "x_mask": "real"})),
        "joined": lambda: dp.Dataset(padded, transforms=[dp.ConcatFields(["x"], "y"), dp.Purge(drop_only=["x"])]),
        "mixed": lambda: dp.MultiDataset(clouds, dp.MultiDataset(padded, clouds)),
    }[route]()
    (found,) = dp.compute_stats(source).values()
    assert found.mean == pytest.approx(dp.compute_stats(clouds)["x"].mean)


def test_shards_store_the_schema_with_the_lengths_that_differ(air, clouds, tmp_path):
    reader = open_reader(air, fields=["t", "sst"], time_window=WINDOW)
    assert TensorShardsReader(dp.write_shards(reader, tmp_path / "air")).schema == reader.schema
    stored = TensorShardsReader(dp.write_shards(clouds, tmp_path / "x", samples_per_shard=1, precision="float16"))
    assert stored.schema["x"] == dp.FieldInfo(dtype=torch.float16, shape=(None, 3), origin="x")


def test_a_mix_knows_what_its_members_agree_on(air, tmp_path):
    np.savez(tmp_path / "t.npz", t=np.zeros((2, 3, 9), "f4"))
    reader = open_reader(air, fields=["t"])
    assert dp.MultiDataset(reader, reader).schema["t"].labels["level"] == (250, 500, 850)
    assert dp.MultiDataset(reader, tmp_path / "t.npz").schema["t"].shape == (3, None)


def test_a_short_key_pools_stored_groups_with_a_warning(tmp_path):
    path = write_hdf5(tmp_path / "pairs.h5", {"input/u": np.zeros(4), "target/u": np.ones(4)})
    with pytest.warns(UserWarning, match="pools input/u, target/u, which are stored apart"):
        assert dp.compute_stats(path, ["u"])["u"].mean == 0.5


def test_indices_into_points_that_have_changed_are_shifted_or_refused(spheres):
    def batch(step):
        dataset = dp.Dataset(VTKReader(spheres, fields=["points", "cells"]), transforms=step)
        return next(iter(dp.DataLoader(dataset, 3, collate_fn=dp.ConcatCollator())))

    assert torch.equal(batch(dp.SubsamplePoints(["points"], 99, if_short="keep"))["cells"], batch(None)["cells"])
    assert batch(dp.Purge(drop_only=["points"]))["cells"].max() < batch(None)["cells"].max()
    with pytest.raises(dp.DataError, match="don't survive subsampling"):
        batch(dp.SubsamplePoints(["points"], 4))
    with pytest.raises(dp.DataError, match="a function has renamed or dropped"):
        batch(lambda data: data.rename_key_("points", "x"))


def test_neighbours_in_no_group_are_stacked_like_their_coordinates_and_shifted(clouds):
    dataset = dp.Dataset(clouds, transforms=[dp.SubsamplePoints(["x"], 4), dp.KNearestNeighbors("x", "x", 2)])
    batch = next(iter(dp.DataLoader(dataset, 3, collate_fn=dp.ConcatCollator(["x"]))))
    assert batch["neighbors_indices"].shape == (3, 4, 2)
    assert torch.equal(batch["x"][batch["neighbors_indices"]], batch["neighbors_coords"])


def test_padding_that_no_one_mask_marks_is_not_measured(clouds, tmp_path):
    def padded(mask):
        return {"coordinated_subsampling": {"n_points": 20, "target_keys": ["x"], "if_short": "pad", "mask_key": mask}}

    members = [NumpyReader(clouds, **padded(mask)) for mask in "ab"]
    twice = TensorShardsReader(dp.write_shards(members[0], tmp_path / "shards"), **padded("b"))
    for source, mask in [(dp.MultiDataset(*members), "a or b"), (twice, "a and b")]:
        with pytest.raises(dp.DataError, match=f"the mask '{mask}' is not a field"):
            dp.compute_stats(source)


@pytest.mark.parametrize(
    "step", [lambda data: data.set("t", data["t"][:, :2].T), lambda data: data.set("twice", 2 * data["t"])]
)
def test_a_name_that_a_function_has_put_in_doubt_is_not_guessed_at(air, step):
    with pytest.raises(dp.DataError, match="'level'"):
        dp.compute_stats(dp.Dataset(open_reader(air, fields=["t"]), transforms=step), channel_axis="level")


def test_an_inverse_refuses_a_name_that_two_datasets_place_differently():
    normalize = dp.Normalize(["t"], [0, 10], [1, 1], channel_axis="level")
    for dims in [("level", "x"), ("x", "level")]:
        dp.Dataset(Listed([{"t": np.zeros((2, 2))}], described={"t": dp.FieldInfo(dims=dims)}), transforms=normalize)
        if dims[0] == "level":
            assert normalize.inverse(torch.zeros(2, 2)).tolist() == [[0, 0], [10, 10]]
    with pytest.raises(dp.DataError, match="no dimension 'level'"):
        normalize.inverse(torch.zeros(2, 2))
