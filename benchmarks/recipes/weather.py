"""A dozen Blosc Zarr variables, 5 of 13 levels and 3 frames, standardised and packed into channels."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import check, limits, ours, peers, samples
from benchmarks.data import truth
from benchmarks.samples import MEAN, STD
from benchmarks.spec import Arrays, Job, Target, Workload
from benchmarks.weather_data import GRID, LEVELS, STEPS, SURFACE, UPPER, WEATHER

WANTED = [50, 250, 500, 850, 1000]
_FIELDS, _ROWS = (*UPPER, *SURFACE), [LEVELS.index(level) for level in WANTED]
_NAMES = [f"{name}_{level}" for name in UPPER for level in WANTED] + SURFACE


def _datapipe(job: Job) -> Iterable[Any]:
    import datapipe as dp

    window = dp.TimeWindow(2, 1, axis="time", step="6h")
    reader = ours.reader("ZarrReader", job.path, fields=list(_FIELDS), select={"level": WANTED}, time_window=window)
    steps = [dp.Normalize(list(_FIELDS), means=MEAN, stds=STD), dp.Channels(reader, list(_FIELDS))]
    return ours.loader(dp.Dataset(reader, transforms=steps), job.batch)


def _standardised(frames: np.ndarray) -> Arrays:
    frames -= MEAN
    frames /= STD
    return {"input/x": frames[:2], "target/x": frames[2:]}


def _packed(fields: Iterable[np.ndarray]) -> Arrays:
    return _standardised(np.concatenate([field.reshape(3, -1, *GRID) for field in fields], axis=1))


def _sample(path: str, index: int) -> Arrays:
    arrays, steps = samples.zarr_fields(path, _FIELDS), slice(index, index + 3)
    return _packed(arrays[name].oindex[steps, _ROWS] if name in UPPER else arrays[name][steps] for name in _FIELDS)


def _tensorstore(path: str, index: int) -> Arrays:
    arrays, steps = samples.tensorstore_fields(path, _FIELDS), slice(index, index + 3)
    reads = [(arrays[name][steps, _ROWS] if name in UPPER else arrays[name][steps]).read() for name in _FIELDS]
    return _packed(read.result() for read in reads)


@cache
def _generator(path: str) -> Any:
    import xarray
    import xbatcher

    data = xarray.open_zarr(path, chunks=None).sel(level=WANTED)
    # A dimension that is not given would be stacked, and the surface fields repeated for each level.
    return xbatcher.BatchGenerator(data, dict(data.sizes) | {"time": 3}, input_overlap={"time": 2}, preload_batch=True)


def _xbatcher(path: str, index: int) -> Arrays:
    window = _generator(path)[index]
    return _packed(window[name].values for name in _FIELDS)


@cache
def _converted(path: str) -> Any:
    from anemoi.datasets import open_dataset

    return open_dataset(path, select=_NAMES)


def _anemoi(path: str, index: int) -> Arrays:
    return _standardised(_converted(path)[index : index + 3].reshape(3, -1, *GRID))


def _opened_first(open_loader: Callable[[Job], Iterable[Any]], job: Job) -> Iterable[Any]:
    _converted(job.path)  # Opening starts a process, which one of torch's workers may not do.
    return open_loader(job)


def _decoded(path: str, indices: np.ndarray) -> Arrays:
    from numcodecs.blosc import decompress

    batch = np.empty((len(indices), 3, len(_NAMES), *GRID), np.float32)
    chunk = np.empty((len(LEVELS), *GRID), np.float32)
    for index, window in zip(indices.tolist(), batch, strict=True):
        for step, frame in enumerate(window, index):
            upper, surface = frame[: -len(SURFACE)].reshape(len(UPPER), -1, *GRID), frame[-len(SURFACE) :]
            for name, out in zip(UPPER, upper, strict=True):
                decompress(limits.whole_file(f"{path}/{name}/{step}.0.0.0"), chunk)
                chunk.take(_ROWS, 0, out, "clip")
            for name, out in zip(SURFACE, surface, strict=True):
                decompress(limits.whole_file(f"{path}/{name}/{step}.0.0"), out)
            frame -= MEAN
            frame /= STD
    return {"input/x": batch[:, :2], "target/x": batch[:, 2:]}


def _check(batch: Arrays, root: Path) -> None:
    stored = truth(root, "weather")
    starts = check.locate(batch["input/x"][:, 0, -1] * STD + MEAN, stored[SURFACE[-1]])
    check.require(np.any(np.diff(starts) != 1), f"windows {starts} are not shuffled")
    for slot, start in enumerate(starts.tolist()):
        fields = [stored[name][start : start + 3] for name in WEATHER]
        for key, values in _packed(field[:, _ROWS] if field.ndim == 4 else field for field in fields).items():
            check.equal({key: batch[key][slot]}, key, values, 1e-5)


WORKLOAD = Workload(
    "weather: 5 of 13 levels, standardised and packed",
    "weather.zarr",
    length=STEPS - 2,
    batch=4,
    check=_check,
    contenders=ours.only(_datapipe)
    | peers.general(_sample)
    | peers.spdl(_tensorstore, "spdl-tensorstore")
    | peers.torch(_xbatcher, "xbatcher")
    | {
        name: replace(peer, open=partial(_opened_first, peer.open))
        for name, peer in peers.torch(_anemoi, "anemoi", dataset="weather-anemoi.zarr", venv=".venv-anemoi").items()
    }
    | limits.bare(_decoded),
    targets=(Target(4, 0.9),),
)
