"""Where the windows of one series start."""

from typing import NamedTuple

import numpy as np

from datapipe.arrays.layout.timeline import Timeline
from datapipe.base.runs import offsets_of
from datapipe.selection.windows import TimeWindow


class SeriesWindows(NamedTuple):
    starts: np.ndarray
    """The first tick of each stretch of windows that are a stride apart."""
    counts: np.ndarray
    dropped: int
    """How many more windows there would be with no gaps."""
    unused: np.ndarray
    """For each file, whether no window could hold most of its frames."""
    piece_ticks: np.ndarray
    """The start of each run of frames that are neighbours both in time and in one file."""
    piece_frames: np.ndarray
    end: int
    """The tick after the last."""
    after_gaps: np.ndarray = np.zeros(0, np.int64)
    """The ticks that no window reaches from an earlier one."""


def series_windows(file_offsets: np.ndarray, timeline: Timeline | None, window: TimeWindow) -> SeriesWindows:
    """`window` is counted in ticks. Without times, no table of the frames is needed."""
    stride, span = int(window.stride), window.span
    if timeline is None or not len(timeline.frames):
        length = int(file_offsets[-1]) if timeline is None else 0
        count, pieces = max(0, (length - span) // stride + 1), file_offsets[:-1][np.diff(file_offsets) > 0][:length]
        stretch = np.zeros(int(count > 0), np.int64)
        return SeriesWindows(
            stretch, stretch + count, 0, np.full(len(file_offsets) - 1, not count), pieces, pieces, length
        )
    frames, ticks, _ = timeline
    possible, lasts = _possible(timeline, window)
    starts = ticks[possible & (ticks % stride == 0)]
    edges = np.flatnonzero(np.diff(starts, prepend=starts[:1] - stride - 1) != stride)
    in_files = frames.searchsorted(file_offsets)
    reached = np.maximum.accumulate(np.where(possible, lasts, -1)) >= np.arange(len(ticks))
    first = np.ones(len(frames), bool)
    first[1:] = (np.diff(frames) != 1) | (np.diff(ticks) != 1)
    first[in_files[in_files < len(frames)]] = True
    return SeriesWindows(
        starts[edges],
        np.diff(edges, append=len(starts)),
        max(0, _without_gaps(ticks, stride, span) - len(starts)),
        2 * np.diff(offsets_of(reached)[in_files]) < np.diff(in_files),
        ticks[first],
        frames[first],
        int(ticks[-1]) + 1,
        ticks[1:][timeline.gap_after],
    )


def _possible(timeline: Timeline, window: TimeWindow) -> tuple[np.ndarray, np.ndarray]:
    """For each frame: whether all of the window that starts there exists, with no gap in it; and where it ends."""
    ticks, offsets = timeline.ticks, window.offsets()

    def place_of(offset: int) -> tuple[np.ndarray, np.ndarray]:
        places = np.minimum(ticks.searchsorted(ticks + offset), len(ticks) - 1)
        return places, ticks[places] == ticks + offset

    following = _following(ticks, int(window.step))
    possible = following >= window.inputs
    if window.targets:
        places, exists = place_of(offsets["target"][0])
        possible &= exists & (following[places] >= window.targets)
    lasts, stretches = place_of(window.span - 1)[0], offsets_of(timeline.gap_after)
    return possible & (stretches[lasts] == stretches), lasts


def _following(ticks: np.ndarray, step: int) -> np.ndarray:
    """For each frame, how many there are from it on that are `step` apart."""
    order = np.argsort(ticks % step, kind="stable") if step > 1 else np.arange(len(ticks))
    ends = np.flatnonzero(np.diff(ticks[order], append=ticks[order[-1]]) != step) + 1
    counts = np.empty(len(ticks), np.int64)
    counts[order] = ends.repeat(np.diff(ends, prepend=0)) - np.arange(len(ticks))
    return counts


def _without_gaps(ticks: np.ndarray, stride: int, span: int) -> int:
    step = int(np.diff(ticks).min()) if len(ticks) > 1 else 1
    apart = int(np.lcm(step, stride))
    first = next((tick for tick in range(ticks[0], ticks[0] + apart, step) if not tick % stride), None)
    return 0 if first is None else int(ticks[-1] + 1 - span - first) // apart + 1
