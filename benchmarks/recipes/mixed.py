"""Two HDF5 files of small grids, shuffled together. The limit is the same loader on one of them alone."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import check, limits, ours, peers, samples
from benchmarks.data import GRID, HALF, truth
from benchmarks.samples import GRID_KEYS
from benchmarks.spec import Arrays, Contender, Job, Target, Workload


def _both_files(job: Job) -> Iterable[Any]:
    import datapipe as dp

    readers = [ours.reader("HDF5Reader", f"{job.path}/{number}.h5") for number in range(2)]
    return ours.loader(dp.MultiDataset(*readers), job.batch)


def _one_file(job: Job) -> Iterable[Any]:
    # Two passes make an epoch, or the limit would pay for twice as many epoch starts as the rest.
    return ours.loader(ours.reader("HDF5Reader", f"{job.path}/0.h5"), job.batch, steps_per_epoch=job.steps)


def _sample(path: str, index: int) -> Arrays:
    number, row = divmod(index, HALF)
    return samples.row(samples.hdf5_fields, f"{path}/{number}.h5", row)


def _mapped(path: str, indices: np.ndarray) -> Arrays:
    """One gather for each file and field, so the first file's rows come first."""
    batch = {key: np.empty((len(indices), *GRID[1:]), np.float32) for key in GRID_KEYS}
    first, second = indices[indices < HALF], indices[indices >= HALF] - HALF
    for number, (rows, slots) in enumerate(((first, slice(len(first))), (second, slice(len(first), None)))):
        for key, array in limits.mapped_hdf5(f"{path}/{number}.h5", GRID_KEYS).items():
            array.take(rows, 0, batch[key][slots], "clip")
    return batch


def _check(batch: Arrays, root: Path) -> None:
    check.grid(batch, root)
    rows = check.locate(batch["u"], truth(root, "grid")["u"])
    check.require(rows.min() < HALF <= rows.max(), f"rows {rows} are all from one file")


WORKLOAD = Workload(
    "mixed: two HDF5 files of grids",
    "grid-halves",
    length=GRID[0],
    batch=64,
    check=_check,
    contenders=ours.only(_both_files)
    | peers.general(_sample)
    | {"limit-one-file": Contender(_one_file, check=check.grid)}
    | limits.bare(_mapped, "reference-mmap"),
    targets=(Target(8, 0.6),),
)
