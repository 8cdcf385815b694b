"""The example plugin, installed by pip as a third party's would be."""

import importlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import hydra
import numpy as np
import pytest
from omegaconf import OmegaConf
from toys import ids, run, write_hdf5

import datapipe as dp
from datapipe.readers import open_reader
from datapipe.testing import check_backend, check_reader

PLUGIN = Path(__file__).resolve().parents[2] / "examples" / "plugin"
POSITIONS = np.arange(7 * 5 * 3, dtype=np.float32).reshape(7, 5, 3)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    source = shutil.copytree(PLUGIN, folder / "source")
    install = ["pip", "install", "--no-deps", "--no-build-isolation", "--no-index", "--disable-pip-version-check"]
    subprocess.run([sys.executable, "-m", *install, "--target", folder / "site", source], check=True)
    return folder / "site"


@pytest.fixture
def installed(site, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(site)
    monkeypatch.chdir(tmp_path)
    importlib.import_module("datapipe_example.frames").write_frames("run.frames", POSITIONS)
    Path("run.probes").write_text("id,pressure\n" + "".join(f"{row},{row / 2}\n" for row in range(9)))


def broken_plugin(folder, code):
    """An installed package whose entry points lead to this code."""
    (folder / "wreck-1.dist-info").mkdir()
    (folder / "wreck-1.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: wreck\nVersion: 1\n")
    groups = "".join(f"[datapipe.{kind}]\nwreck = wreck:Wreck\n" for kind in ("readers", "backends"))
    (folder / "wreck-1.dist-info/entry_points.txt").write_text(groups)
    (folder / "wreck.py").write_text(code)


def test_backend_list_shows_the_plugin_and_why_a_broken_one_is_unavailable(site, tmp_path):
    broken_plugin(tmp_path, "raise OSError('libwreck.so is missing')")
    command = [sys.executable, "-m", "datapipe", "backend", "list", "--json"]
    listed = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": f"{site}{os.pathsep}{tmp_path}"})
    rows = {row["name"]: row for row in json.loads(listed)}
    assert rows["futures"]["available"] and rows["futures"]["class"] == "datapipe_example.futures.FuturesLoader"
    assert not rows["wreck"]["available"] and "libwreck.so is missing" in rows["wreck"]["problem"]


def test_open_reader_finds_the_plugin_by_extension_signature_and_name(installed):
    shutil.copy("run.frames", "run.dat")
    shutil.copy("run.probes", "log.txt")
    for reader in (open_reader("run.frames"), open_reader("run.dat")):
        assert [sample["positions"].tolist() for sample, _ in reader] == POSITIONS.tolist()
    for reader in (open_reader("run.probes"), open_reader("log.txt", format="probes")):
        assert [sample["pressure"].item() for sample, _ in reader] == [row / 2 for row in range(9)]


def test_the_plugin_passes_the_contract_checks(installed):
    check_reader(open_reader("run.frames", coordinated_subsampling={"n_points": 2, "target_keys": ["positions"]}))
    check_reader(open_reader("run.probes"))
    check_backend("futures")


def test_a_config_names_the_plugins_classes_by_their_dotted_names(installed):
    config = OmegaConf.create("""
        _target_: datapipe.DataLoader
        dataset: {_target_: datapipe.readers.open_reader, path: run.frames, format: datapipe_example.frames.FrameReader}
        backend: datapipe_example.futures.FuturesLoader
        batch_size: 2
        shuffle: true
    """)
    with hydra.utils.instantiate(config) as loader:
        assert loader.backend == "futures"
        assert run(loader) == run(dp.DataLoader("run.frames", 2, shuffle=True, num_workers=0))


def test_the_plugins_stream_gives_the_same_batches_on_its_backend_as_on_threads(installed):
    ours, threads = (
        ids(dp.DataLoader("run.probes", 2, shuffle=True, backend=name, num_workers=2))
        for name in ("futures", "threads")
    )
    assert ours == threads and sorted(ours) == list(range(9))


def test_the_plugin_names_the_place_of_damage(installed):
    os.truncate("run.frames", 8 + 60 + 7)
    with pytest.raises(dp.DataError, match=r"run\.frames: the last frame has 7 of 60 bytes"):
        open_reader("run.frames")
    Path("run.probes").write_text("id,pressure\n0,1\n1\n")
    with pytest.raises(dp.SampleError, match=r"run\.probes, line 3"):
        list(dp.DataLoader("run.probes", backend="futures"))


@pytest.mark.parametrize("code", ["import absent_library", "raise OSError('no libwreck.so')", "class Wreck: pass"])
def test_a_broken_plugin_leaves_other_formats_alone(tmp_path, monkeypatch, code):
    broken_plugin(tmp_path, code)
    monkeypatch.syspath_prepend(tmp_path)
    sys.modules.pop("wreck", None)
    with pytest.warns(UserWarning, match="wreck"):
        assert len(open_reader(write_hdf5(tmp_path / "data.h5", {"id": np.arange(3)}))) == 3
