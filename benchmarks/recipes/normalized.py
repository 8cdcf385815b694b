"""Small grids from one HDF5 file, standardised."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import check, limits, ours, peers, samples
from benchmarks.data import GRID
from benchmarks.samples import GRID_KEYS, MEAN, STD
from benchmarks.spec import Arrays, Job, Target, Workload


def loader(job: Job) -> Iterable[Any]:
    import datapipe as dp

    normalize = dp.Normalize(list(GRID_KEYS), means=MEAN, stds=STD)
    return ours.loader(dp.Dataset(ours.reader("HDF5Reader", job.path), transforms=[normalize]), job.batch)


def _standardised(fields: Arrays) -> Arrays:
    for values in fields.values():
        values -= MEAN
        values /= STD
    return fields


def sample(path: str, index: int) -> Arrays:
    return _standardised(samples.row(samples.hdf5_fields, path, index))


def _mapped(path: str, indices: np.ndarray) -> Arrays:
    return _standardised(limits.mapped_grid(path, indices))


def _check(batch: Arrays, root: Path) -> None:
    check.grid({key: values * STD + MEAN for key, values in batch.items()}, root, tolerance=1e-6)


WORKLOAD = Workload(
    "normalized: small grids with Normalize",
    "grid.h5",
    length=GRID[0],
    batch=64,
    check=_check,
    contenders=ours.only(loader) | peers.general(sample) | limits.bare(_mapped),
    targets=(Target(10, 0.7),),
)
