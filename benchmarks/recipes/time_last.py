"""Windows of an npy file of shape (cases, x, y, time), delivered with time in front."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import check, limits, ours, peers, samples
from benchmarks.data import TIME_LAST, truth
from benchmarks.spec import Arrays, Job, Target, Workload

INPUTS = 10
_WINDOWS = TIME_LAST[-1] - INPUTS


def _datapipe(job: Job) -> Iterable[Any]:
    reader = ours.reader("NumpyReader", f"{job.path}/u.npy", time_window={"inputs": INPUTS, "axis": -1})
    return ours.loader(reader, job.batch)


def _frames(path: str, index: int) -> np.ndarray:
    case, start = divmod(index, _WINDOWS)
    return samples.npy_fields(path, ("u",))["u"][case, :, :, start : start + INPUTS + 1].transpose(2, 0, 1)


def _sample(path: str, index: int) -> Arrays:
    frames = _frames(path, index)  # A view, so that collating is the only copy.
    return {"input/data": frames[:INPUTS], "target/data": frames[INPUTS:]}


def _mapped(path: str, indices: np.ndarray) -> Arrays:
    batch = np.empty((len(indices), INPUTS + 1, *TIME_LAST[1:3]), np.float32)
    for index, window in zip(indices.tolist(), batch, strict=True):
        window[...] = _frames(path, index)
    return {"input/data": batch[:, :INPUTS], "target/data": batch[:, INPUTS:]}


def _check(batch: Arrays, root: Path) -> None:
    stored = truth(root, "time-last")["u"].transpose(0, 3, 1, 2)
    firsts = check.locate(batch["input/data"][:, 0], stored[:, :, 0].reshape(-1, TIME_LAST[2]))
    check.require(np.any(np.diff(firsts) != 1), f"windows {firsts} are not shuffled")
    cases, steps = np.divmod(firsts[:, None], TIME_LAST[-1])
    frames = stored[cases, steps + np.arange(INPUTS + 1)]
    check.equal(batch, "input/data", frames[:, :INPUTS])
    check.equal(batch, "target/data", frames[:, INPUTS:])


WORKLOAD = Workload(
    "time last: windows of (cases, x, y, time)",
    "time-last",
    length=TIME_LAST[0] * _WINDOWS,
    batch=16,
    check=_check,
    contenders=ours.only(_datapipe) | peers.general(_sample) | limits.bare(_mapped),
    targets=(Target(1.5, 0.7),),
)
