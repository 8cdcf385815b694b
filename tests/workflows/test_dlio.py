"""Real DLIO on two MPI ranks. These tests need the venv that `make dlio` sets up."""

import json
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
VENV = ROOT / ".venv-dlio"
SMALL = [
    "workflow.generate_data=true",
    "dataset.num_files_train=4",
    "dataset.num_samples_per_file=6",
    "dataset.record_length=256",
    "dataset.generation_buffer_size=4096",
    "reader.batch_size=2",
]
COMPLETE = {
    "hdf5": [],
    "npz": ["dataset.format=npz"],
    "zipped": ["dataset.format=npz", "dataset.compression=zip"],
    "npy": ["dataset.format=npy", "reader.read_threads=0"],
    "one-a-file": ["dataset.format=npz", "dataset.num_files_train=24", "dataset.num_samples_per_file=1"],
    "ragged": ["dataset.record_length_stdev=100"],
    "slowed": ["reader.preprocess_time=0.001"],
}
OTHERS = {
    "ordered": ["reader.sample_shuffle='off'"],
    "one-order": ["train.seed_change_epoch=false"],
    "evaluated": ["workflow.evaluation=true", "dataset.num_files_eval=2", "evaluation.eval_time=0.001"],
    "png": ["dataset.format=png", "dataset.num_samples_per_file=1"],
    "miscounted": [
        "workflow.generate_data=false",
        "dataset.data_folder=FOLDER/hdf5/data",
        "dataset.num_samples_per_file=4",
    ],
}


@pytest.mark.skipif(not (VENV / "ready").exists(), reason="DLIO is not installed: run `make dlio`")
def test_dlio_gets_every_record_once_an_epoch_and_its_settings_apply(tmp_path):
    workloads = json.dumps({name: SMALL + overrides for name, overrides in (COMPLETE | OTHERS).items()})
    launch = runpy.run_path(ROOT / "benchmarks" / "dlio_run.py")["launch"]
    launch(VENV, 2, ROOT / "tests/support/dlio_job.py", tmp_path, workloads.replace("FOLDER", str(tmp_path)))
    first, second = (json.loads((tmp_path / f"rank-{rank}.json").read_text()) for rank in range(2))

    def epochs(name):
        return [ours + theirs for ours, theirs in zip(first[name]["epochs"], second[name]["epochs"], strict=True)]

    for name in COMPLETE:
        assert [sorted(epoch) for epoch in epochs(name)] == [sorted(first[name]["train"])] * 2, name
        assert len(first[name]["train"]) == 24 and epochs(name)[0] != epochs(name)[1], name
        assert json.loads((tmp_path / name / "summary.json").read_text())["epochs"] == 2
    assert len(set(first["hdf5"]["train"])) == 24
    assert first["slowed"]["transform_seconds"] >= 24 * 0.001
    assert first["ordered"]["epochs"] == [first["ordered"]["train"][::2]] * 2
    assert epochs("one-order")[0] == epochs("one-order")[1] == epochs("hdf5")[0]
    assert sorted(epochs("evaluated")[0]) == sorted(first["evaluated"]["train"] + first["evaluated"]["eval"])
    assert "Choices: hdf5, npy, npz" in first["png"]["error"]
    assert "hold 24 samples, and the workload describes 16" in first["miscounted"]["error"]
