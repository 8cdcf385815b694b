"""Thousands of rows a batch, from a table of millions. The peer has loaded the table, and indexes its tensors."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import check, limits, ours, samples
from benchmarks.data import TABLE, ensure
from benchmarks.spec import Arrays, Contender, Job, Target, Workload

_KEYS = ("x", "row")


def _in_memory(job: Job) -> Iterator[dict[str, Any]]:
    import torch

    table = {key: torch.from_numpy(array[()]) for key, array in samples.hdf5_fields(job.path, _KEYS).items()}
    while True:
        for rows in torch.randperm(job.length).split(job.batch):
            yield {key: values[rows] for key, values in table.items()}


def _check(batch: Arrays, root: Path) -> None:
    rows = batch["row"].astype(np.int64)
    check.require(len(set(rows)) == len(rows) and np.ptp(rows) > TABLE[0] // 2, "the rows are not shuffled")
    check.equal(batch, "x", limits.mapped_hdf5(str(ensure(root, "table.h5")), _KEYS)["x"][rows])


WORKLOAD = Workload(
    "rows: a table of millions",
    "table.h5",
    length=TABLE[0],
    batch=4096,
    check=_check,
    contenders=ours.read("HDF5Reader")
    | {"torch-in-memory": Contender(_in_memory)}
    | limits.bare(partial(limits.gather, limits.mapped_hdf5, _KEYS)),
    targets=(Target(1.5, 0.45),),
)
