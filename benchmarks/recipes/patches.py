"""Random patches of large contiguous fields."""

import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import check, limits, ours, peers, samples
from benchmarks.data import FIELDS, ensure
from benchmarks.spec import Arrays, Job, Target, Workload

SIDE = 256


def _datapipe(job: Job) -> Iterable[Any]:
    reader = ours.reader("HDF5Reader", job.path, crop={"size": [SIDE, SIDE]})
    return ours.loader(reader, job.batch, steps_per_epoch=job.steps)


def _patch(index: int) -> tuple[Any, ...]:
    corner = [random.randrange(length - SIDE + 1) for length in FIELDS[1:]]
    return index % FIELDS[0], *(slice(start, start + SIDE) for start in corner)


def _sample(path: str, index: int) -> Arrays:
    return {"u": samples.hdf5_fields(path, ("u",))["u"][_patch(index)]}


def _mapped(path: str, indices: np.ndarray) -> Arrays:
    stored, batch = limits.mapped_hdf5(path, ("u",))["u"], np.empty((len(indices), SIDE, SIDE), np.float32)
    for index, out in zip(indices.tolist(), batch, strict=True):
        out[...] = stored[_patch(index)]
    return {"u": batch}


def _check(batch: Arrays, root: Path) -> None:
    stored, corners = limits.mapped_hdf5(str(ensure(root, "fields.h5")), ("u",))["u"], set()
    for patch in batch["u"][:3]:
        found = np.argwhere(stored == patch[0, 0]).tolist()
        fits = [(y, x) for n, y, x in found if np.array_equal(stored[n, y : y + SIDE, x : x + SIDE], patch)]
        check.require(fits and patch.shape == (SIDE, SIDE), "a patch is in no field")
        corners.add(fits[0])
    check.require(len(corners) > 1, "the patches are all from one place")


WORKLOAD = Workload(
    "patches: 256 x 256 of large fields",
    "fields.h5",
    length=16 * FIELDS[0],
    batch=16,
    check=_check,
    contenders=ours.only(_datapipe) | peers.general(_sample) | limits.bare(_mapped),
    targets=(Target(4.9, 0.75),),
)
