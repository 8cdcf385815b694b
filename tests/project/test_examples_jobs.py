"""The examples for point clouds, time stepping and weather."""

import importlib
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray as xr
from example_runs import examples, run, validation_losses, write_well  # noqa: F401
from real_data import DATA, needs_real_data
from tensordict import TensorDict
from weather_files import era5, saved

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


def test_a_rollout_is_fed_its_own_predictions_and_the_known_channels_of_each_step():
    stepper = importlib.import_module("forecasting").Stepper(1, 1, 1, 1, width=2, modes=1, layers=1)
    stepper.change = torch.nn.Linear(3, 1, bias=False)
    stepper.change.weight.data = torch.tensor([[0.0, 1, 10]])  # The known channel now, and at the next step.
    window, known = torch.tensor([500.0, 1]).reshape(1, 1, 1, 2), torch.tensor([2.0, 3]).reshape(1, 2, 1, 1)
    assert stepper(window, known).flatten().tolist() == [521, 553]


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
    with pytest.raises(dp.DataError, match=r"grid has the axis 1, but a frame of .tensor. has the shape \(8,\)"):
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


@needs_real_data
def test_weather_beats_persistence_on_held_out_dates_of_a_grib_file_and_writes_that_forecast():
    eccodes = pytest.importorskip("eccodes")
    path = DATA / "grib" / "era5-2mt-2019-03-uk.grib"
    data = [f"reader.path={path}", "reader.time_window.step=6h", "reader.time_window.stride=6h", "reader.dates=true"]
    split = "split.fractions={train:[2019-03-01,2019-03-25],val:[2019-03-25,null]}"
    options = [
        "forcings=[day_sin,day_cos,cos_zenith]",
        TINY_FNO,
        "learning_rate=0.03",
        "epochs=3",
        "forecast_starts=99",
    ]
    scores = run("weather", *data, split, *options)["validation"][-1]

    (folder,) = Path("outputs/weather").glob("*/")
    forecast = xr.open_dataset(folder / "forecast.zarr").t2m
    with eccodes.FileReader(path) as messages:  # One an hour.
        values = np.array([own.data for own in messages]).reshape(744, 33, 49)
    coords = {"time": xr.date_range("2019-03-01", periods=744, freq="h"), "latitude": np.linspace(58, 50, 33)}
    source = xr.DataArray(values, coords | {"longitude": np.linspace(-10, 2, 49)})
    truth, area = (
        source.rename(time="valid_time").sel(valid_time=forecast.valid_time),
        np.cos(np.radians(source.latitude)),
    )
    for method, guess in [("model", forecast), ("persistence", source.sel(time=forecast.time))]:
        error = float(((guess - truth) ** 2).weighted(area).mean())
        assert scores[f"weighted {method} t2m"] == pytest.approx(error, rel=1e-4)
    assert scores["weighted model t2m"] < 0.8 * scores["weighted persistence t2m"]
    assert forecast.time[0] == np.datetime64("2019-03-25T18")
    assert (folder / "forecast.png").read_bytes().startswith(b"\x89PNG")


def test_weather_takes_levels_static_fields_rollouts_and_tiles():
    crop = "{size:[4,4],axes:[latitude,longitude],mode:tiles}"
    saved(era5(steps=16).transpose(..., "longitude", "latitude"), Path("era5.nc"))
    data = [
        "reader.path=era5.nc",
        "reader.fields=[temperature,t2m,orography]",
        "static=[orography]",
        f"reader.crop={crop}",
    ]
    options = ["reader.time_window.inputs=1", "reader.time_window.targets=2", "channel_axis=level", "forecast_starts=1"]
    run("weather", *data, *options, "grid_axes=[latitude,longitude]", TINY_FNO, "epochs=1")
    forecast = xr.open_dataset(next(Path("outputs/weather").glob("*/forecast.zarr")))
    assert {name: own.shape for name, own in forecast.items()} == {"temperature": (1, 2, 4, 8, 6), "t2m": (1, 2, 8, 6)}
    assert abs(forecast.t2m.mean() - 280) < 30
