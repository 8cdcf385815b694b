"""Runs DLIO's own benchmark loop for several workloads, and records what the plugin handed it. MPI starts this."""

import json
import sys
import zlib
from pathlib import Path

import h5py
import numpy as np
from dlio_benchmark.checkpointing.pytorch_checkpointing import PyTorchCheckpointing
from dlio_benchmark.framework.torch_framework import TorchFramework
from dlio_benchmark.main import DLIOBenchmark
from dlio_benchmark.utils.config import ConfigArguments
from dlio_benchmark.utils.utility import DLIOMPI
from omegaconf import OmegaConf

import datapipe as dp


def checksums(records):
    return [zlib.crc32(np.ascontiguousarray(record)) for record in records]


def stored(path):
    if path.endswith("hdf5"):
        with h5py.File(path) as file:
            return checksums(file["records"][...])
    return checksums(np.moveaxis(np.load(path)["x"] if path.endswith("npz") else np.load(path), -1, 0))


def run(folder, overrides):
    seen = {}

    def compute(self, batch, epoch, step, seconds):
        samples = [sample for sample, _ in batch] if isinstance(batch, list) else batch
        seen.setdefault(epoch, []).extend(checksums(field for sample in samples for field in sample.values()))

    TorchFramework.compute = compute
    # DLIO expects one workload a process.
    ConfigArguments.reset()
    TorchFramework._TorchFramework__instance = PyTorchCheckpointing._PyTorchCheckpointing__instance = None
    places = [f"dataset.data_folder={folder}/data", f"output.folder={folder}", f"checkpoint.checkpoint_folder={folder}"]
    workload = OmegaConf.load(Path(__file__).parents[2] / "benchmarks/dlio/workload/datapipe.yaml")
    benchmark = DLIOBenchmark(OmegaConf.merge(workload, OmegaConf.from_dotlist(places + overrides)))
    benchmark.initialize()
    try:
        benchmark.run()
    except dp.DataError as error:
        return {"error": str(error)}
    benchmark.finalize()
    files = {"train": benchmark.args.file_list_train, "eval": benchmark.args.file_list_eval}
    result = {name: [value for path in paths for value in stored(path)] for name, paths in files.items()}
    stats = benchmark.framework.get_loader().loader.stats
    return result | {"epochs": list(seen.values()), "transform_seconds": stats.transform_seconds}


if __name__ == "__main__":
    root, mpi = Path(sys.argv[1]), DLIOMPI.get_instance()
    mpi.initialize()
    # DLIO seeds every rank's generator alike, which would give their files the same records.
    np.random.seed = lambda value=0, seed=np.random.seed: seed(value + mpi.rank())
    results = {name: run(root / name, overrides) for name, overrides in json.loads(sys.argv[2]).items()}
    (root / f"rank-{mpi.rank()}.json").write_text(json.dumps(results))
    mpi.finalize()
