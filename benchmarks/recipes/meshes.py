"""Small meshes of differing sizes, a group each in one HDF5 file, joined end to end as graph networks take them."""

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from benchmarks import limits, ours, peers
from benchmarks.check import equal, require
from benchmarks.data import MESH_FIELDS, MESHES, mesh_name
from benchmarks.spec import Arrays, Job, Target, Workload

BATCH = 32
KEYS = (*MESH_FIELDS, "cells")


def _datapipe(job: Job) -> Iterable[Any]:
    import datapipe as dp

    collator = dp.ConcatCollator({"points": list(MESH_FIELDS)}, connectivity={"cells": "points"})
    return ours.loader(ours.reader("HDF5Reader", job.path, sample_groups="mesh_*"), job.batch, collate_fn=collator)


@cache
def _datasets(path: str) -> list[dict[str, h5py.Dataset]]:
    """Every mesh's datasets, kept open: looking one up costs many times more than reading it."""
    file = h5py.File(path, "r")
    return [{key: file[f"{mesh_name(index)}/{key}"] for key in KEYS} for index in range(MESHES)]


@cache
def _warm_datasets(path: str) -> list[dict[str, h5py.Dataset]]:
    # h5py's first read of a dataset is its slowest, and a worker needs many epochs to meet them all.
    for mesh in _datasets(path):
        for dataset in mesh.values():
            dataset[()]
    return _datasets(path)


def _sample(path: str, index: int) -> Arrays:
    return {key: dataset[()] for key, dataset in _warm_datasets(path)[index].items()}


def _bookkeeping(meshes: Sequence[Arrays]) -> Arrays:
    """Where each mesh's points and cells start, and which mesh each of them belongs to."""
    batch = {}
    for group, key in (("points", "positions"), ("cells", "cells")):
        counts = [len(mesh[key]) for mesh in meshes]
        batch[f"offsets/{group}"] = np.array([0, *accumulate(counts)])
        batch[f"batch_index/{group}"] = np.arange(len(meshes)).repeat(counts)
    return batch


def _collate(meshes: Sequence[Arrays]) -> Arrays:
    batch = _bookkeeping(meshes) | {key: np.concatenate([mesh[key] for mesh in meshes]) for key in MESH_FIELDS}
    shifted = [mesh["cells"] + start for mesh, start in zip(meshes, batch["offsets/points"].tolist(), strict=False)]
    return batch | {"cells": np.concatenate(shifted, dtype=np.int64)}


@cache
def _views(path: str) -> list[Arrays]:
    return [{key: limits.mapped(path, dataset) for key, dataset in mesh.items()} for mesh in _datasets(path)]


def _joined(meshes: Sequence[Arrays], key: str) -> np.ndarray:
    # Unlike np.concatenate, this does not hand the interpreter over for each small piece.
    first = meshes[0][key]
    return np.frombuffer(bytearray().join([mesh[key] for mesh in meshes]), first.dtype).reshape(-1, *first.shape[1:])


def _mapped(path: str, indices: np.ndarray) -> Arrays:
    """Shifts each mesh's cells on their way into the batch, which suits one thread."""
    meshes = [_views(path)[index] for index in indices.tolist()]
    batch = _bookkeeping(meshes) | {key: _joined(meshes, key) for key in MESH_FIELDS}
    starts, bounds = batch["offsets/points"].tolist(), batch["offsets/cells"].tolist()
    cells = batch["cells"] = np.empty((bounds[-1], 3), np.int64)
    for slot, mesh in enumerate(meshes):
        cells[bounds[slot] : bounds[slot + 1]] = mesh["cells"] + starts[slot]
    return batch


def _mapped_at_once(path: str, indices: np.ndarray) -> Arrays:
    """Shifts all cells in a few long calls, which suits several threads."""
    meshes = [_views(path)[index] for index in indices.tolist()]
    batch = _bookkeeping(meshes) | {key: _joined(meshes, key) for key in KEYS}
    shifts = batch["offsets/points"][:-1].astype(np.int32).repeat(3 * np.diff(batch["offsets/cells"]))
    batch["cells"] += shifts.reshape(-1, 3)
    return batch | {"cells": batch["cells"].astype(np.int64)}


def _check(batch: Arrays, root: Path) -> None:
    stored = _datasets(str(root / WORKLOAD.dataset))
    by_first_point = {mesh["positions"][0].tobytes(): index for index, mesh in enumerate(stored)}
    firsts = batch["positions"][batch["offsets/points"][:-1]]
    picked = [by_first_point.get(point.tobytes(), -1) for point in firsts]
    require(len(set(picked) - {-1}) == len(picked) == BATCH, f"{picked} are not {BATCH} distinct stored meshes")
    require(np.any(np.diff(picked) != 1), f"meshes {picked} are not shuffled")
    # Worked out apart from the contenders' own collation, so that a fault in it can't hide.
    expected = {key: np.concatenate([stored[index][key][()] for index in picked]) for key in KEYS}
    for group, key in (("points", "positions"), ("cells", "cells")):
        owners = np.concatenate([np.full(len(stored[index][key]), slot) for slot, index in enumerate(picked)])
        expected[f"batch_index/{group}"], expected[f"offsets/{group}"] = owners, owners.searchsorted(range(BATCH + 1))
    expected["cells"] = expected["cells"] + expected["offsets/points"][expected["batch_index/cells"], None]
    for key, array in expected.items():
        equal(batch, key, array)


WORKLOAD = Workload(
    "meshes: small, joined end to end",
    "meshes.h5",
    length=MESHES,
    batch=BATCH,
    check=_check,
    contenders=ours.only(_datapipe)
    | peers.general(_sample, _collate)
    | limits.bare(_mapped)
    | limits.bare(_mapped_at_once, "limit-at-once"),
    targets=(Target(6, 0.4),),
    ragged=True,
    settle=20,
)
