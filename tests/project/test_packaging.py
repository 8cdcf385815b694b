"""The wheel that users get, built from the sdist as pip would build it."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parents[2]

APP = """
import json

import hydra

import datapipe
import datapipe.conf
import datapipe.readers


@hydra.main(".", "app", version_base="1.3")
def main(cfg):
    with hydra.utils.instantiate(cfg.loader) as loader:
        batches = [batch["data"].tolist() for batch in loader]
    print(json.dumps([batches, [module.__file__ for module in (datapipe, datapipe.conf, datapipe.readers)]]))


main()
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source, dist = tmp_path_factory.mktemp("source") / "checkout", tmp_path_factory.mktemp("dist")
    ignored = [line.rstrip("/") for line in (ROOT / ".gitignore").read_text().split()]
    shutil.copytree(ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".git", *ignored))
    # With neither --sdist nor --wheel, build makes the sdist and then the wheel from it.
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", dist, source]
    built = subprocess.run(command, cwd=dist, capture_output=True, text=True)
    assert built.returncode == 0, built.stdout + built.stderr
    with zipfile.ZipFile(next(dist.glob("*.whl"))) as archive:
        yield archive


def test_the_wheel_exposes_only_datapipe(wheel):
    assert {top for name in wheel.namelist() if not (top := name.split("/")[0]).endswith(".dist-info")} == {"datapipe"}


def test_the_wheel_holds_every_module_and_config_and_the_typing_marker(wheel):
    sources = {
        "datapipe/" + path.relative_to(ROOT).as_posix().removeprefix("datapipe/")
        for folder in ("datapipe", "readers", "conf")
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".py", ".yaml", ".typed")
    }
    assert {"datapipe/py.typed", "datapipe/readers/hdf5/reader.py", "datapipe/conf/reader/hdf5.yaml"} <= sources
    assert {name for name in wheel.namelist() if name.startswith("datapipe/")} == sources


def test_an_app_with_its_own_conf_and_readers_loads_batches_through_a_packaged_config(wheel, tmp_path):
    site, project = tmp_path / "site", tmp_path / "project"
    wheel.extractall(site)
    for name in ("conf", "readers"):
        (project / name).mkdir(parents=True)
        (project / name / "__init__.py").write_text("raise ImportError('datapipe imported a folder of the user')")
    (project / "app.py").write_text(APP)
    (project / "app.yaml").write_text("defaults: [datapipe, _self_]\nhydra:\n  searchpath: [pkg://datapipe.conf]\n")
    np.save(project / "rows.npy", np.arange(5))

    overrides = ["reader=numpy", "reader.path=rows.npy", "loader=eval", "loader.batch_size=2"]
    environment = os.environ | {"PYTHONPATH": str(site)}
    run = subprocess.run(
        [sys.executable, "app.py", *overrides], cwd=project, env=environment, capture_output=True, text=True
    )

    assert run.returncode == 0, run.stderr
    batches, files = json.loads(run.stdout)
    assert batches == [[0, 1], [2, 3], [4]]
    assert all(Path(file).resolve().is_relative_to(site.resolve()) for file in files)
