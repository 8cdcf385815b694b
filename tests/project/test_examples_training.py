"""examples/train.py, and the loop that all examples share."""

import importlib
import json
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from example_runs import EXAMPLES, ONE_THREAD, examples, run, validation_losses  # noqa: F401
from real_data import DATA, needs_real_data

import datapipe as dp

SMALL = ["model={width:6,modes:3,layers:1}", "generate={samples:46,size:8}", "loader.batch_size=4", "epochs=3"]
"""37 samples to train on, in 10 steps, and 9 to validate: neither divides among 2 ranks."""


def saved(output):
    (path,) = Path(output).glob("*/checkpoint.pt")
    return torch.load(path, weights_only=True)


def assert_same_run(checkpoint, other):
    torch.testing.assert_close(checkpoint["model"], other["model"], rtol=0, atol=0)
    assert (checkpoint["losses"], checkpoint["validation"]) == (other["losses"], other["validation"])


def test_darcy_pressure_matches_the_series_solution_and_scales_with_permeability():
    solve = importlib.import_module("solvers").darcy_pressure
    assert solve(np.ones((33, 33)))[16, 16] == pytest.approx(0.073671, rel=2e-3)
    assert solve(np.full((33, 33), 4.0))[16, 16] == pytest.approx(0.073671 / 4, rel=2e-3)


def test_with_no_data_it_solves_darcy_problems_and_the_validation_loss_falls():
    first, second, third = validation_losses(run("train", *SMALL, "learning_rate=0.02"))
    assert first > second > third
    (path,) = Path("outputs/data").glob("*.h5")
    with h5py.File(path) as file:
        assert file["permeability"].shape == file["pressure"].shape == (46, 8, 8)


@needs_real_data
def test_overrides_alone_train_it_on_the_real_darcy_data():
    data = [f"reader.path={DATA}/numpy/darcy_train_16_repacked.npz", "input=x", "target=y"]
    checkpoint = run("train", *data, "model={width:8,modes:4,layers:2}", "learning_rate=0.02", "epochs=2")
    assert validation_losses(checkpoint)[-1] < 0.2  # Guessing the mean scores 1.


def test_statistics_come_from_the_training_split():
    np.savez("rows.npz", x=np.ones((10, 4)), y=2.0 ** np.arange(10)[:, None] * np.ones(4))
    run("train", *SMALL, "reader.path=rows.npz", "input=x", "target=y", "epochs=1")
    rows = dp.split("rows.npz", {"train": 0.8, "val": 0.2})["train"].indices
    (path,) = Path("outputs/train").glob("*/stats.json")
    assert json.loads(path.read_text())["fields"]["y"]["mean"] == pytest.approx(np.mean(2.0**rows))


def test_a_finished_run_is_left_alone_until_more_epochs_are_asked_for(capsys):
    first = run("train", *SMALL, "epochs=1")
    assert_same_run(run("train", *SMALL, "epochs=1"), first)
    assert "This run is finished" in capsys.readouterr().out
    longer = run("train", *SMALL, "epochs=2")
    assert len(longer["losses"]) == 20
    assert longer["losses"][:10] == first["losses"]
    assert len(run("train", *SMALL, "epochs=1", "resume=false")["losses"]) == 10


def test_other_settings_start_a_run_of_their_own():
    run("train", *SMALL, "max_steps=3")
    assert len(run("train", *SMALL, "max_steps=2", "learning_rate=0.1")["losses"]) == 2
    assert len(run("train", *SMALL, "max_steps=2", "loader.num_workers=0")["losses"]) == 5


def test_stopping_inside_an_epoch_or_at_its_end_changes_nothing():
    for steps in (4, 6, 9, "null"):
        resumed = run("train", *SMALL, f"max_steps={steps}", "checkpoint_every=5")
    assert_same_run(resumed, run("train", *SMALL, "output=unbroken"))


def test_killed_in_mid_epoch_and_resumed_it_ends_with_the_same_bits():
    command = [sys.executable, EXAMPLES / "train.py", *SMALL, "checkpoint_every=1", "dataset.device=cpu"]
    with subprocess.Popen(command, env=ONE_THREAD) as process:
        try:
            while True:
                assert process.poll() is None, "it ended before it could be killed"
                # Frozen, it can't get past the checkpoint that is being looked at.
                process.send_signal(signal.SIGSTOP)
                if any(Path().glob("outputs/train/*/checkpoint.pt")) and len(saved("outputs/train")["losses"]) % 10:
                    break
                process.send_signal(signal.SIGCONT)
                time.sleep(0.005)
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL
    assert len(saved("outputs/train")["losses"]) < 30

    assert_same_run(run("train", *SMALL), run("train", *SMALL, "output=unbroken"))


def test_saved_on_two_ranks_and_resumed_on_one_it_matches_an_unbroken_run():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, "-m", *torchrun, EXAMPLES / "train.py", *SMALL, "max_steps=13", "dataset.device=cpu"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    launched = subprocess.run(command, env=ONE_THREAD | loopback, capture_output=True, text=True)
    assert launched.returncode == 0, launched.stderr
    assert launched.stdout.count("validation loss") == 1
    on_two_ranks = saved("outputs/train")["losses"]

    resumed, unbroken = run("train", *SMALL), run("train", *SMALL, "output=unbroken")

    assert resumed["losses"][:13] == on_two_ranks
    assert resumed["losses"] == pytest.approx(unbroken["losses"], rel=1e-4)
    assert validation_losses(resumed) == pytest.approx(validation_losses(unbroken), rel=1e-4)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("target=presure", "'presure' is not a field. Did you mean 'pressure'"),
        ("epochs=0", "epochs must be"),
        ("checkpoint_every=often", "checkpoint_every must be"),
        ("resume=no", "resume must be true or false"),
        ("learning_rate=1e30", "The loss is (nan|inf)"),
    ],
)
def test_a_mistake_ends_the_script_with_one_message(override, message, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", *SMALL, override])
    with pytest.raises(SystemExit, match=message):
        importlib.import_module("app").main("train", importlib.import_module("train").train)


def test_the_custom_reader_is_subsampled_and_resumes(capsys):
    importlib.import_module("custom_reader").main()
    shapes, resumed = capsys.readouterr().out.splitlines()
    assert shapes.endswith("{'coords': (4, 64, 2), 'pressure': (4, 64)}")
    assert resumed.endswith("True")
