"""The examples for point clouds, time stepping and weather."""

import importlib

import numpy as np
import pytest
import torch
from example_runs import examples, run, validation_losses, write_well  # noqa: F401
from real_data import DATA, needs_real_data
from tensordict import TensorDict

import datapipe as dp

TINY_FNO = "model={width:8,modes:4,layers:1}"


def test_the_pressure_on_a_sphere_is_the_textbook_one():
    points = np.array([[1, 0, 0], [0.5, 0, 0.75**0.5], [0, 1, 0]])
    pressure = importlib.import_module("solvers").ellipsoid_pressure(points, np.ones(3))
    assert pressure == pytest.approx(1 - 9 / 4 * np.array([0, 0.75, 1]))


def test_the_burgers_trajectories_satisfy_the_equation():
    x, dt, viscosity = np.arange(256) / 256, 1e-4, 0.02
    start, times = np.sin(2 * np.pi * x), np.array([0, 0.1 - dt, 0.1, 0.1 + dt])
    first, before, u, after = importlib.import_module("solvers").burgers_trajectories(start[None], times, viscosity)[0]
    left, right = np.roll(u, 1), np.roll(u, -1)
    change = viscosity * (left - 2 * u + right) * 256**2 - u * (right - left) * 128
    assert first == pytest.approx(start, abs=1e-6)
    assert (after - before) / (2 * dt) == pytest.approx(change, abs=0.02)


def test_point_clouds_learns_the_pressure_on_generated_bodies():
    checkpoint = run("point_clouds", "generate.cases=40", "model.width=32", "learning_rate=0.02", "epochs=10")
    assert validation_losses(checkpoint)[-1] < 0.5  # Guessing the mean scores 1.


def test_padding_changes_no_prediction_of_the_pointnet():
    model, cloud = importlib.import_module("models").PointNet(3, 1, width=8), torch.randn(1, 5, 3)
    padded = torch.cat([cloud, torch.full((1, 2, 3), 100.0)], 1)
    real = torch.arange(7)[None] < 5
    torch.testing.assert_close(model(padded, real)[:, :5], model(cloud, real[:, :5]))


def test_each_point_of_a_mesh_is_on_one_side_of_the_split():
    keep = importlib.import_module("point_clouds").KeepPoints
    mesh = TensorDict(points=torch.cartesian_prod(*[torch.arange(10.0)] * 3), row=torch.arange(1000))
    train, val = (keep("points", ["points", "row"], *bounds)(mesh)["row"].tolist() for bounds in [(0, 0.8), (0.8, 1)])
    assert sorted(train + val) == list(range(1000))
    assert 150 < len(val) < 250


@needs_real_data
@pytest.mark.parametrize(
    ("file", "fields"),
    [
        ("disk_out_ref_surface.vtp", ["targets=[point_data/Temp,point_data/V]"]),
        ("can.vtu", ["inputs=[cell_centers]", "targets=[cell_data/EQPS]"]),
        ("post.vtk", ["targets=[point_data/Pressure]"]),
        ("plate.vtk", ["targets=[point_data/mode1]"]),
        ("42400-IDGH.stl", ["inputs=[cell_centers]", "targets=[normals]"]),
    ],
)
def test_point_clouds_fits_held_out_points_of_a_real_mesh(file, fields):
    pytest.importorskip("pyvista")
    data = [f"reader.path={DATA}/vtk/{file}", *fields, "split.by=points"]
    first, last = validation_losses(
        run("point_clouds", *data, "loader.batch_size=1", "loader.steps_per_epoch=15", "epochs=2")
    )
    assert last < first


@needs_real_data
def test_point_clouds_batches_real_meshes_of_different_formats_and_sizes():
    pytest.importorskip("pyvista")
    paths = ",".join(f"{DATA}/vtk/{file}" for file in ["plate.vtk", "disk_out_ref_surface.vtp", "42400-IDGH.stl"])
    split = "split.fractions={train:0.67,val:0.33}"
    losses = run("point_clouds", f"reader.path=[{paths}]", "targets=[point_normals]", split, "epochs=5")["losses"]
    assert losses[-1] < losses[0]


def test_channels_unpack_as_they_were_packed():
    part = TensorDict(p=torch.randn(2, 3, 4, 5), levels=torch.randn(2, 3, 6, 4, 5))
    channels = importlib.import_module("forecasting").Channels({k: v.shape[2:] for k, v in part.items()}, [-2, -1])
    packed = channels.pack(part)
    assert packed[1, 2, 3, 4].tolist() == [part["p"][1, 2, 3, 4], *part["levels"][1, 2, :, 3, 4]]
    torch.testing.assert_close(channels.unpack(packed), part.to_dict(), rtol=0, atol=0)


def test_time_stepping_beats_persistence_on_burgers_trajectories_it_has_not_seen():
    data = "generate={trajectories:20,steps:16,size:32}"
    scores = run("time_stepping", data, "model={width:12,modes:8,layers:2}", "learning_rate=0.02", "epochs=3")[
        "validation"
    ][-1]
    assert scores["model tensor"] < scores["persistence tensor"] / 2


def test_time_stepping_reports_each_field_of_the_well_in_its_own_units():
    time = np.arange(6.0)[:, None, None] * np.ones((5, 1, 4, 4))
    write_well("flow/data/train/a.hdf5", 10 * time, np.stack([time, -time], -1))
    data = ["reader=well", "reader.path=flow", "reader.fields=[pressure,velocity]", "reader.time_window.targets=1"]
    options = ["grid_axes=[0,1]", "channel_axis={velocity:-1}", TINY_FNO, "epochs=1"]
    (scores,) = run("time_stepping", *data, *options)["validation"]
    assert (scores["persistence pressure"], scores["persistence velocity"]) == pytest.approx((100, 1), rel=1e-5)


def test_fields_that_lack_the_grid_are_refused():
    with pytest.raises(dp.DataError, match=r"share a grid on axes \[0, 1\] of a frame \(tensor: \(8,\)\)"):
        run("time_stepping", "generate={trajectories:5,steps:6,size:8}", "grid_axes=[0,1]")


def test_weather_beats_persistence_on_generated_data():
    scores = run("weather", "generate.days=30", TINY_FNO, "learning_rate=0.03", "epochs=3")["validation"][-1]
    assert scores["model t2m"] < scores["persistence t2m"]


@needs_real_data
def test_weather_beats_persistence_in_kelvin_on_the_last_fifth_of_real_data(capsys):
    path = DATA / "zarr" / "air_temperature.zarr"
    data = [f"reader.path={path}", "reader.fields=[air]"]
    (scores,) = run("weather", *data, TINY_FNO, "learning_rate=0.03", "loader.steps_per_epoch=60", "epochs=1")[
        "validation"
    ]

    air = importlib.import_module("zarr").open_array(path / "air", mode="r")[2336:] / 100
    still = np.mean(np.diff(air[3:], axis=0) ** 2)  # The first 4 steps of the period are only inputs.
    assert scores["persistence air"] == pytest.approx(still, rel=1e-4)
    assert scores["model air"] < 0.8 * still
    assert f"persistence {still**0.5:.4g} degK" in capsys.readouterr().out
