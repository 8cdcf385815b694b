"""Windows of 1,000 steps of a series in HDF5 chunks. The first channel holds each step's number."""

from pathlib import Path

import numpy as np

from benchmarks import check, ours, peers, samples
from benchmarks.data import LONG_SERIES, ensure
from benchmarks.spec import Arrays, Workload

INPUTS = 1000


def _sample(path: str, index: int) -> Arrays:
    steps = samples.hdf5_fields(path, ("u",))["u"][index : index + INPUTS + 1]
    return {"input/u": steps[:INPUTS], "target/u": steps[INPUTS:]}


def _check(batch: Arrays, root: Path) -> None:
    starts = batch["input/u"][:, 0, 0].astype(np.int64).tolist()
    check.require(np.any(np.diff(starts) != 1), f"windows {starts} are not shuffled")
    windows = [_sample(str(ensure(root, "long.h5")), start) for start in starts]
    for key in windows[0]:
        check.equal(batch, key, np.stack([window[key] for window in windows]))


def workload(stored: str, dataset: str) -> Workload:
    contenders = ours.read("HDF5Reader", time_window={"inputs": INPUTS, "axis": 0}) | peers.general(_sample)
    return Workload(f"long windows: 1,000 steps, {stored}", dataset, LONG_SERIES[0] - INPUTS, 32, _check, contenders)
