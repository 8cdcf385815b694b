"""What a workload and a contender are."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

CORES = len(os.sched_getaffinity(0))
Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Job:
    """What a contender is asked for: shuffled epochs of `length` samples from `path`, a local path or a URL."""

    path: str
    length: int
    batch: int
    quick_path: str = ""  # The same data where it does not wait, from which a limit may learn offsets.

    @property
    def steps(self) -> int:
        return self.length // self.batch

    def indices(self) -> Iterator[np.ndarray]:
        """The indices of each batch, epoch after epoch."""
        rng = np.random.default_rng()
        while True:
            yield from rng.permutation(self.length).reshape(self.steps, self.batch)


def as_arrays(batch: Any) -> Arrays:
    """A dict or TensorDict as flat NumPy arrays."""
    if hasattr(batch, "flatten_keys"):
        batch = dict(batch.flatten_keys("/").items(include_nested=True, leaves_only=True))
    return {key: np.asarray(value) for key, value in batch.items()}


@dataclass(frozen=True)
class Contender:
    """`open` returns a loader, iterated once an epoch, or an endless iterator that runs through epochs itself."""

    open: Callable[[Job], Iterable[Any]]
    view: Callable[[Any], Arrays] = as_arrays  # Puts a batch under the workload's keys for the check; not timed.
    dataset: str | None = None  # A loader's own format, in place of the workload's.
    loops: int = 1  # Independent loops, a thread each, whose rates add up: a limit pays for no hand-over.
    check: Callable[[Arrays, Path], None] | None = None  # In place of the workload's.
    venv: str | None = None  # Where it runs, if it can't be installed beside datapipe.


@dataclass(frozen=True)
class Target:
    """What one datapipe contender must reach: a multiple of the fastest peer, a share of the limit, both or either."""

    peer: float | None = 1
    limit: float | None = None
    contender: str = "datapipe"
    either: bool = False


@dataclass(frozen=True)
class Workload:
    """One row.

    A contender named `datapipe*` is ours, and the fastest `limit*` is the limit. A `reference*` is listed but enters no
    ratio. Any other is a peer.
    """

    title: str
    dataset: str
    length: int
    batch: int
    check: Callable[[Arrays, Path], None]
    contenders: Mapping[str, Contender]
    targets: tuple[Target, ...] = (Target(),)
    cold: bool = False
    remote: bool = False
    slow: bool = False
    ragged: bool = False  # The batch has no axis of samples, so `check` must count them.
    settle: float = 0.5  # Warm up until the first epoch ends, but for at most this many windows.
