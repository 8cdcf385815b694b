"""Runs the examples, in this process or as a user would."""

import importlib
import os
import sys
from pathlib import Path

import h5py
import hydra
import numpy as np
import pytest
import torch

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1"}


@pytest.fixture(autouse=True)
def examples(tmp_path, monkeypatch):
    """An empty folder, the examples on the path, and one thread, since sums round by the number of threads."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.random.fork_rng():
        yield
    torch.set_num_threads(threads)
    for script in EXAMPLES.glob("*.py"):
        sys.modules.pop(script.stem, None)


def run(name, *overrides):
    """The example's last checkpoint."""
    module = importlib.import_module(name)
    with hydra.initialize_config_dir(str(EXAMPLES / "configs"), version_base="1.3"):
        return module.train(hydra.compose(name, ["dataset.device=cpu", *overrides]))


def validation_losses(checkpoint):
    return [scores["loss"] for scores in checkpoint["validation"]]


def write_well(path, pressure, velocity=None, scalar="pressure"):
    """A file in The Well's layout, from fields of shape (trajectory, time, x, y) and (trajectory, time, x, y, 2)."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.attrs.update(n_trajectories=len(pressure), n_spatial_dims=2, grid_type="cartesian")
        for name, size in zip(["time", "x", "y"], pressure.shape[1:], strict=True):
            file[f"dimensions/{name}"] = np.arange(size, dtype=np.float32)
        file["dimensions"].attrs["spatial_dims"] = ["x", "y"]
        for group, name, values in [("t0_fields", scalar, pressure), ("t1_fields", "velocity", velocity)]:
            if values is not None:
                field = file.create_dataset(f"{group}/{name}", data=values, dtype=np.float32)
                field.attrs.update(sample_varying=True, time_varying=True, dim_varying=[True, True])
                file[group].attrs["field_names"] = [name]
