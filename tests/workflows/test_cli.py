import json
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image
from real_data import DATA, needs_real_data
from toys import write_hdf5
from weather_files import era5, saved

import datapipe as dp
from datapipe.cli import main
from datapipe.readers import TensorShardsReader, open_reader


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_hdf5(tmp_path / "a.h5", {"u": np.arange(48.0).reshape(4, 6, 2)}, compression="gzip", chunks=(1, 6, 2))

    def command(*arguments, status=0):
        with pytest.raises(SystemExit) as caught:
            main([str(argument) for argument in arguments])
        output = capsys.readouterr()
        assert caught.value.code == status, output.err
        return output.err if status else output.out

    return command


def test_inspect_shows_fields_storage_and_everything_left_out(command):
    with h5py.File("a.h5", "a") as file:
        file["names"], file["void"], file.attrs["mach"] = list("abcd"), h5py.Empty("f4"), 0.8
    report = json.loads(command("inspect", "a.h5", "--json", "--sample", 2))
    assert (report["reader"], report["samples"], report["metadata"]["names"]) == ("HDF5Reader", 4, "c")
    assert (
        report["fields"]["u"].items()
        >= {"shape": [6, 2], "dtype": "float64", "chunks": [1, 6, 2], "compression": "gzip"}.items()
    )
    assert list(report["left_out"]) == ["mach", "void"]
    text = command("inspect", "a.h5")
    assert all(part in text for part in ["4 samples", "(1, 6, 2)", "gzip", "void", "pass sample_axis=None"])


def test_reader_options_reach_the_reader(command):
    report = json.loads(
        command("inspect", "a.h5", "--json", "-s", "time_window={inputs: 2, axis: 1}", "--sample-axis", "0")
    )
    assert (report["samples"], report["fields"]["input/u"]["shape"]) == (16, [2, 2])


def test_inspect_still_shows_a_file_whose_lengths_disagree(command):
    np.savez("b.npz", u=np.zeros(3), x=np.zeros(5))
    assert all(part in command("inspect", "b.npz") for part in ["1 sample", "(u: 3, x: 5)", "static_fields"])


def test_names_from_a_file_stay_text(command):
    np.savez("b.npz", **{"[red]\x1b[2J$\\frac$": np.ones((2, 9))})
    assert "[red]\\x1b[2J$\\frac$" in command("inspect", "b.npz", "--plot", "b.png")
    assert "\x1b" not in command("inspect", "b.npz", "--fields", "other", status=1)


@pytest.mark.parametrize(
    "arrays",
    [
        {"u": np.ones((8, 8)), "v": np.ones((8, 8, 2)), "volume": np.ones((5, 6, 7)), "line": np.ones(9)},
        {"coords": np.arange(30.0).reshape(10, 3), "p": np.arange(10), "velocity": np.ones((10, 3))},
        {"points": np.arange(20.0).reshape(10, 2), "photo": np.zeros((7, 8, 3), np.uint8)},
    ],
    ids=["grids", "cloud", "outline"],
)
def test_plot_draws_a_sample(command, arrays):
    np.savez("b.npz", **arrays)
    command("inspect", "b.npz", "--sample-axis", "none", "--plot", "b.png")
    assert len(Image.open("b.png").getcolors(1 << 20)) > 50


def test_stats_writes_what_normalize_reads(command):
    assert "4 samples" in command("stats", "a.h5", "--channel-axis", "u=1")
    assert dp.Stats.load("stats.json")["u"].mean == [23, 24]


def test_stats_takes_maps_tendencies_weights_and_masks(command):
    data = era5(steps=5)
    saved(data.assign(area=data.orography, sea=data.land == 0), Path("era5.nc"))
    options = "--keys temperature,t2m --channel-axis level,latitude --tendencies --weights area --masks t2m=sea"
    assert "5 frames" in command("stats", "era5.nc", "--sample-axis", "time", *options.split())
    assert dp.Stats.load("stats.json") == dp.compute_stats(
        open_reader("era5.nc", sample_axis="time"),
        ["temperature", "t2m"],
        channel_axis=["level", "latitude"],
        tendencies=True,
        weights="area",
        masks={"t2m": "sea"},
    )


def test_convert_writes_a_configs_view_as_shards(command, tmp_path):
    (tmp_path / "view.yaml").write_text(
        "{_target_: datapipe.Dataset, reader: '???', transforms: [{_target_: datapipe.Rename, mapping: {u: v}}]}"
    )
    options = ["--samples-per-shard", 3, "--precision", "float16", "-s", "reader=a.h5"]
    assert "4 samples in 2 shards" in command("convert", "view.yaml", "out", *options)
    assert TensorShardsReader("out")[3][0]["v"][0].tolist() == [36, 37]
    assert json.loads(command("inspect", "out", "--json"))["fields"] == {"v": {"shape": [6, 2], "dtype": "float16"}}
    assert "already holds shards" in command("convert", "a.h5", "out", status=1)


def test_backend_list_says_why_a_runtime_is_missing(command, monkeypatch):
    def missing():
        raise ImportError("no threads here")

    monkeypatch.setattr(dp.ThreadLoader, "check_runtime", missing)
    rows = {row["name"]: row for row in json.loads(command("backend", "list", "--json"))}
    assert (rows["torch"]["available"], rows["threads"]["available"]) == (True, False)
    assert "no: ImportError: no threads here" in command("backend", "list")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("inspect absent.h5", "no such file"),
        ("inspect absent.yaml", "No such file"),
        ("inspect a.h5 --fields v", "'v' is not a field"),
        ("inspect a.h5 --sample 9", "no sample 9"),
        ("inspect a.h5 -s crop", "KEY=VALUE"),
        ("inspect a.h5 -s crop=[", "--set"),
        ("inspect a.h5 -s corp=1", "Did you mean 'crop'"),
        ("inspect a.h5 --plot a.xyz", "not supported"),
        ("stats a.h5 --keys v", "'v' is not a field"),
        ("stats a.h5 --channel-axis last", "no dimension 'last'"),
        ("stats a.h5 --masks u", "KEY=u"),
        ("stats a.h5 --tendencies", "need a time_window or dates"),
        ("convert a.h5 out --precision int8", "precision can't be"),
    ],
)
def test_a_mistake_is_one_message_and_a_failing_status(command, arguments, message):
    errors = command(*arguments.split(), status=1)
    assert message in errors
    assert errors.count("Error: ") >= 1
    assert "Traceback" not in errors


@needs_real_data
def test_every_real_file_can_be_inspected_with_no_options(command):
    for entry in json.loads((DATA / "expected.json").read_text()):
        report = json.loads(command("inspect", DATA / entry["path"], "--json"))
        assert report["fields"], entry["path"]
        assert set(entry.get("non_numeric", [])) <= report["metadata"].keys() | report["left_out"].keys()
