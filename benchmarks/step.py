"""What a loader takes from a training step. On a GPU, a step is mostly Python that launches kernels."""

import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any

from benchmarks import ours, peers, samples
from benchmarks.data import CLOUDS, GRID
from benchmarks.measure import epochs, forked
from benchmarks.recipes import normalized
from benchmarks.samples import hdf5_fields, zarr_fields
from benchmarks.scale import Figure, figure_of, ready
from benchmarks.spec import Arrays, Job

CALLS, _STEPS_A_TURN, _TURNS = 3000, 24, 12


def _slowdown(open_loader: Callable[[Job], Iterable[Any]], job: Job) -> float:
    """By how many percent a loop is slower with the loader than without, in turns."""
    import torch

    tiny = torch.ones(4)

    def turn(batches: Iterator[Any]) -> float:
        start = time.perf_counter()
        for _ in range(_STEPS_A_TURN):
            next(batches)
            for _ in range(CALLS):
                torch.add(tiny, tiny)
        return time.perf_counter() - start

    batches = epochs(open_loader(job), job)
    turn(batches)
    return 100 * (statistics.median(turn(batches) / turn(repeat(None)) for _ in range(_TURNS)) - 1)


def _mirrored(job: Job) -> Iterable[Any]:
    import datapipe as dp

    reader = ours.reader("HDF5Reader", job.path, coordinated_subsampling=ours.subsampling(method="block"))
    flip = dp.RandomFlip(points=["coords"], vectors=["normals"], axes=[1])
    return ours.loader(dp.Dataset(reader, transforms=[flip]), job.batch, steps_per_epoch=job.steps)


def _mirrored_sample(path: str, index: int) -> Arrays:
    block = samples.block(hdf5_fields, "h5", path, index % CLOUDS)
    for key in ("coords", "normals") if index % 2 else ():
        block[key][:, 1] *= -1
    return block


def _figures(
    title: str, dataset: str, open_loader: Any, load: samples.Load, at_most: float, root: Path, seconds: float
) -> list[Figure]:
    length, batch = (16 * CLOUDS, 1) if dataset == "points-hdf5" else (GRID[0], 16)
    job, (peer,) = Job(str(ready(root, dataset)), length, batch), peers.many_workers(load, 1).values()
    return [
        figure_of(f"{title}, datapipe", forked(partial(_slowdown, open_loader, job)), "%", at_most),
        figure_of(f"{title}, a torch worker", forked(partial(_slowdown, peer.open, job)), "%"),
    ]


def _plain(name: str) -> Any:
    return ours.read(name)["datapipe"].open


STEPS: dict[str, Callable[[Path, float], list[Figure]]] = {
    "step-hdf5": partial(_figures, "HDF5 grids", "grid.h5", _plain("HDF5Reader"), partial(samples.row, hdf5_fields), 7),
    "step-normalized": partial(_figures, "with Normalize", "grid.h5", normalized.loader, normalized.sample, 10),
    "step-zarr": partial(
        _figures, "Zarr grids", "grid.zarr", _plain("ZarrReader"), partial(samples.row, zarr_fields), 20
    ),
    "step-cloud": partial(_figures, "a cloud, mirrored", "points-hdf5", _mirrored, _mirrored_sample, 20),
}
