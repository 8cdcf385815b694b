"""8 of the 73 channels of a contiguous array. The limit is the same loader on a file of just those 8."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import check, limits, ours, peers, samples
from benchmarks.data import CHANNELS, FEW_CHANNELS, truth
from benchmarks.spec import Arrays, Contender, Job, Target, Workload


def _selected(job: Job) -> Iterable[Any]:
    return ours.loader(ours.reader("HDF5Reader", job.path, select={1: FEW_CHANNELS}), job.batch)


def _whole(job: Job) -> Iterable[Any]:
    return ours.loader(ours.reader("HDF5Reader", job.path), job.batch)


def _sample(path: str, index: int) -> Arrays:
    return {"u": samples.hdf5_fields(path, ("u",))["u"][index, FEW_CHANNELS]}


def _mapped(path: str, indices: np.ndarray) -> Arrays:
    planes = limits.mapped_hdf5(path, ("u",))["u"].reshape(-1, *CHANNELS[2:])
    return {"u": planes.take(indices[:, None] * CHANNELS[1] + FEW_CHANNELS, 0)}


def _check(batch: Arrays, root: Path) -> None:
    stored = truth(root, "channels")["u"]
    rows = check.locate(batch["u"][:, 0], stored[:, FEW_CHANNELS[0]])
    check.require(np.any(np.diff(rows) != 1), f"rows {rows} are not shuffled")
    check.equal(batch, "u", stored[rows[:, None], FEW_CHANNELS])


WORKLOAD = Workload(
    "a few channels: 8 of 73",
    "channels.h5",
    length=CHANNELS[0],
    batch=8,
    check=_check,
    contenders=ours.only(_selected)
    | peers.general(_sample)
    | {"limit-just-those": Contender(_whole, dataset="channels-few.h5")}
    | limits.bare(_mapped, "reference-mmap"),
    targets=(Target(None, 0.8),),
)
