"""The numbering of samples over all files."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from datapipe.arrays.layout.timeline import Timeline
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
    """Samples are windows. A series is a file, or all files joined in time, and has `rows` trajectories.

    Frames are found by their ticks, which run on through all series. So a window within a file and one across files
    look alike.

    Attributes:
        unused: For each file, whether most of its frames lie between gaps that are too close together for a window.
    """

    def __init__(
        self, rows: np.ndarray, frames: np.ndarray, timelines: Sequence[Timeline | None], window: TimeWindow
    ) -> None:
        self.window = window
        self.offsets = [tuple(frames.tolist()) for frames in window.offsets().values()]
        self._frame_offsets = offsets_of(frames)
        edges = self._frame_offsets[[0, -1]] if window.across_files else self._frame_offsets
        starts, counts, pieces, tick = [], [], [], 0
        self.unused = np.zeros(len(frames), bool)
        for number, timeline in enumerate(timelines):
            files = slice(0, len(frames)) if window.across_files else slice(number, number + 1)
            own = self._frame_offsets[files.start : files.stop + 1] - edges[number]
            stretches = _stretches(own[-1], timeline)
            self.unused[files] = _unused(own, timeline, stretches[1] < window.span, stretches[1])
            first, count = _windows(*stretches, window)
            piece_ticks, piece_frames = _pieces(own, timeline)
            tick -= int(piece_ticks[0]) if len(piece_ticks) else 0
            starts.append(first + tick)
            counts.append(count)
            pieces.append((piece_ticks + tick, piece_frames + edges[number]))
            tick += int((stretches[0] + stretches[1]).max(initial=0))
        self._counts = np.array([count.sum() for count in counts])
        super().__init__(rows[: len(timelines)] * self._counts)
        self.rows = rows
        if not self.size:
            raise DataError(
                f"a window spans {window.span} time steps, but no trajectory has that many without a gap (the longest "
                f"has {np.diff(edges).max()} in all). Shorten the window, check its axis, or pass across_files=True."
            )
        self._starts = np.concatenate(starts)
        self._stretch_offsets = offsets_of(np.concatenate(counts))
        self._start_offsets = offsets_of(self._counts)
        piece_ticks, piece_frames = map(np.concatenate, zip(*pieces, strict=True))
        self._piece_offsets = np.append(piece_ticks, tick)
        self._piece_files, self._piece_times = runs_holding(self._frame_offsets, piece_frames)
        self._series_offsets = edges
        self._pieces_are_files = (
            np.array_equal(self._piece_offsets, self._frame_offsets) and not self._piece_times.any()
        )

    @property
    def trajectories(self) -> np.ndarray:
        return np.repeat(self._counts, self.rows[: len(self._counts)])

    def time_spans(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows, first = self.first_frames(indices)
        before = self._series_offsets[super().locate(indices).files]
        ends = (self.stored_at(rows, ticks) for ticks in (first, first + self.window.span - 1))
        start, last = (self._frame_offsets[at.files] + at.times - before for at in ends)
        return start, last + 1

    def first_frames(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each window's trajectory in its file, and the tick of its first frame."""
        series, within, _ = super().locate(indices)
        rows, windows = np.divmod(within, self._counts[series])
        stretches, windows = runs_holding(self._stretch_offsets, self._start_offsets[series] + windows)
        return rows, self._starts[stretches] + windows * self.window.stride

    def stored_at(self, rows: np.ndarray, ticks: np.ndarray) -> StoredAt:
        return self._in_pieces(rows, *runs_holding(self._piece_offsets, ticks))

    def _in_pieces(self, rows: np.ndarray, pieces: np.ndarray, within: np.ndarray) -> StoredAt:
        if self._pieces_are_files:
            return StoredAt(pieces, rows, within)
        return StoredAt(self._piece_files[pieces], rows, self._piece_times[pieces] + within)

    def locate(self, indices: np.ndarray) -> StoredAt:
        return self.stored_at(*self.first_frames(indices))

    def locate_runs(self, rows: np.ndarray, first: np.ndarray, runs: FrameRuns) -> tuple[StoredAt, FrameRuns]:
        """Where the runs of these windows start, once those that reach into another piece have been cut there."""
        located, cut = [], []
        while True:
            ticks = first[runs.samples] + runs.steps
            pieces, within = runs_holding(self._piece_offsets, ticks)
            located.append(at := self._in_pieces(rows[runs.samples], pieces, within))
            if self._pieces_are_files and not self.window.across_files:
                return at, runs
            fits = np.minimum(runs.counts, self._piece_offsets[pieces + 1] - ticks)
            cut.append(runs._replace(counts=fits))
            if not (over := fits < runs.counts).any():
                at = StoredAt(*map(np.concatenate, zip(*located, strict=True)))
                return at, FrameRuns(*map(np.concatenate, zip(*cut, strict=True)))
            rest = runs.samples, runs.steps + fits, runs.slots + fits, runs.counts - fits
            runs = FrameRuns(*(array[over] for array in rest))


def _stretches(length: int, timeline: Timeline | None) -> tuple[np.ndarray, np.ndarray]:
    """For each stretch of a series between its gaps: its first tick, and its number of frames."""
    if timeline is None or not len(timeline.frames):
        return np.zeros(1, np.int64), np.array([length if timeline is None else 0])
    edges = np.array([0, *np.flatnonzero(timeline.gap_after) + 1, len(timeline.frames)])
    return timeline.ticks[edges[:-1]], np.diff(edges)


def _windows(ticks: np.ndarray, lengths: np.ndarray, window: TimeWindow) -> tuple[np.ndarray, np.ndarray]:
    """For each stretch that has windows: where the first starts, and how many there are."""
    starts = -(-ticks // window.stride) * window.stride
    counts = (ticks + lengths - window.span - starts) // window.stride + 1
    return starts[counts > 0], counts[counts > 0]


def _pieces(file_offsets: np.ndarray, timeline: Timeline | None) -> tuple[np.ndarray, np.ndarray]:
    """The first tick and the first frame of each run of frames that are neighbours both in time and in one file."""
    if timeline is None:
        starts = file_offsets[:-1][np.diff(file_offsets) > 0]
        return starts, starts
    frames, ticks, _ = timeline
    first = np.ones(len(frames), bool)
    first[1:] = (np.diff(frames) != 1) | (np.diff(ticks) != 1)
    in_files = frames.searchsorted(file_offsets)
    first[in_files[in_files < len(frames)]] = True
    return ticks[first], frames[first]


def _unused(file_offsets: np.ndarray, timeline: Timeline | None, short: np.ndarray, lengths: np.ndarray) -> Any:
    if timeline is None or not short.any():
        return short.any()
    edges = timeline.frames.searchsorted(file_offsets)
    return 2 * np.diff(offsets_of(np.repeat(short, lengths))[edges]) > np.diff(edges)
