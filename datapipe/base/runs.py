"""Numbering through several runs of things, such as the samples of a list of files."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np

T = TypeVar("T")


class ChunkBlocks(NamedTuple):
    sizes: np.ndarray
    """How many samples in a row start in each chunk."""
    overlap: bool
    """Whether a block's last samples reach into the next one's chunk."""


def offsets_of(counts: Sequence[int] | np.ndarray) -> np.ndarray:
    """Where each run starts, and then the total."""
    return np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)


def runs_holding(offsets: np.ndarray, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For runs that start at `offsets`: the one that each number lies in, and how far into it."""
    if len(offsets) == 2:
        return np.zeros(len(numbers), np.int64), numbers
    runs = offsets[1:].searchsorted(numbers, side="right")
    return runs, numbers - offsets[runs]


def run_holding(offsets: np.ndarray, number: int) -> tuple[int, int]:
    run = int(offsets.searchsorted(number, side="right")) - 1
    return run, number - int(offsets[run])


def places_by_run(runs: list[T]) -> dict[T, np.ndarray | None]:
    """Where each run appears in `runs`, in order of appearance. None stands for everywhere."""
    if not runs or runs.count(runs[0]) == len(runs):
        return dict.fromkeys(runs[:1])
    places: dict[T, list[int]] = {}
    for place, run in enumerate(runs):
        places.setdefault(run, []).append(place)
    return {run: np.array(own) for run, own in places.items()}
