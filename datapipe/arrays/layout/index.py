"""The numbering of samples over all files."""

from typing import NamedTuple

import numpy as np

from datapipe.arrays.layout.timeline import Times, gaps
from datapipe.base.errors import DataError
from datapipe.base.runs import offsets_of, runs_holding
from datapipe.selection.windows import TimeWindow


class StoredAt(NamedTuple):
    """Where samples, or frames of samples, are stored. Each array has one entry for each."""

    files: np.ndarray
    rows: np.ndarray
    times: np.ndarray | None = None


class FrameRuns(NamedTuple):
    """Consecutive frames of a batch of windows. Each array has one entry for each run."""

    samples: np.ndarray
    steps: np.ndarray
    """How far into its window the run starts."""
    slots: np.ndarray
    """Where it starts in the buffer."""
    counts: np.ndarray


class SampleIndex:
    """Samples lie in files, `rows` in each."""

    def __init__(self, rows: np.ndarray) -> None:
        self.rows = self.blocks = rows
        self._offsets = offsets_of(rows)
        self.size = int(self._offsets[-1])
        self._one_each = bool((rows == 1).all())

    @property
    def trajectories(self) -> np.ndarray | None:
        return None

    def time_spans(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        return None

    def locate(self, indices: np.ndarray) -> StoredAt:
        """Where each sample is stored or, for a window, its first frame."""
        if self._one_each:
            return StoredAt(indices, np.zeros(len(indices), np.int64))
        return StoredAt(*runs_holding(self._offsets, indices))


class WindowIndex(SampleIndex):
    """Samples are windows. A series is a file, or all files joined in time, and has `rows` trajectories."""

    def __init__(self, rows: np.ndarray, frames: np.ndarray, times: list[Times | None], window: TimeWindow) -> None:
        joined = window.across_files
        lengths = [int(frames.sum())] if joined else frames.tolist()
        breaks = gaps([times] if joined else [[each] for each in times], window)
        self.window = window
        self.offsets = [tuple(frames.tolist()) for frames in window.offsets().values()]
        by_series = [_stretches(length, gap, window) for length, gap in zip(lengths, breaks, strict=True)]
        self._counts = np.array([counts.sum() for _, counts in by_series])
        super().__init__(rows[: len(lengths)] * self._counts)
        self.rows = rows
        if not self.size:
            raise DataError(
                f"a window spans {window.span} time steps, but no trajectory has that many without a gap (the longest "
                f"has {max(lengths)} in all). Shorten the window, check its axis, or pass across_files=True."
            )
        # Frames are numbered through all files, so that a window within a file and one across files look alike.
        self._frame_offsets = offsets_of(frames)
        self._starts = np.concatenate([starts + self._frame_offsets[s] for s, (starts, _) in enumerate(by_series)])
        self._stretch_offsets = offsets_of(np.concatenate([counts for _, counts in by_series]))
        self._start_offsets = offsets_of(self._counts)

    @property
    def trajectories(self) -> np.ndarray:
        return np.repeat(self._counts, self.rows[: len(self._counts)])

    def time_spans(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        first = self.first_frames(indices)[1] - self._frame_offsets[super().locate(indices).files]
        return first, first + self.window.span

    def first_frames(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each window's trajectory in its file, and its first frame as numbered through all files."""
        series, within, _ = super().locate(indices)
        rows, windows = np.divmod(within, self._counts[series])
        stretches, windows = runs_holding(self._stretch_offsets, self._start_offsets[series] + windows)
        return rows, self._starts[stretches] + windows * self.window.stride

    def stored_at(self, rows: np.ndarray, frames: np.ndarray) -> StoredAt:
        files, times = runs_holding(self._frame_offsets, frames)
        return StoredAt(files, rows, times)

    def locate(self, indices: np.ndarray) -> StoredAt:
        return self.stored_at(*self.first_frames(indices))

    def locate_runs(self, rows: np.ndarray, first: np.ndarray, runs: FrameRuns) -> tuple[StoredAt, FrameRuns]:
        """Where the runs of these windows start, once those that reach into another file have been cut there."""
        located, pieces = [], []
        while True:
            frames = first[runs.samples] + runs.steps
            located.append(at := self.stored_at(rows[runs.samples], frames))
            if not self.window.across_files:
                return at, runs
            fits = np.minimum(runs.counts, self._frame_offsets[at.files + 1] - frames)
            pieces.append(runs._replace(counts=fits))
            if not (over := fits < runs.counts).any():
                at = StoredAt(*map(np.concatenate, zip(*located, strict=True)))
                return at, FrameRuns(*map(np.concatenate, zip(*pieces, strict=True)))
            rest = runs.samples, runs.steps + fits, runs.slots + fits, runs.counts - fits
            runs = FrameRuns(*(array[over] for array in rest))


def _stretches(length: int, gap_after: np.ndarray | None, window: TimeWindow) -> tuple[np.ndarray, np.ndarray]:
    """For each stretch of a series between its gaps: where its first window starts, and how many it has."""
    edges = np.array([0, *(() if gap_after is None else np.flatnonzero(gap_after) + 1), length], np.int64)
    starts = -(-edges[:-1] // window.stride) * window.stride
    counts = (edges[1:] - window.span - starts) // window.stride + 1
    return starts[counts > 0], counts[counts > 0]
