"""The frames of a series in order of time: which of them count, and where gaps lie between them."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from datapipe.arrays.layout.clock import IGNORE, Times
from datapipe.base.dates import counted_from_digits, scale_and_origin
from datapipe.base.errors import DataError
from datapipe.base.runs import offsets_of, run_holding
from datapipe.selection.windows import TimeWindow

_WAY_OUT = 'Set the window\'s max_gap to the longest step that it may span, or to float("inf") to ignore the times.'
_MONTHS_DIFFER = 0.12

FileTimes = Mapping[str, Times]
"""A file's times, by the part of a dict that has them."""


class Timeline(NamedTuple):
    """The frames that windows may hold."""

    frames: np.ndarray
    """Their numbers among the stored ones."""
    ticks: np.ndarray
    """Their places in time, counted in usual steps, so that a stride keeps its phase after a gap."""
    gap_after: np.ndarray
    """For each but the last."""


class _Series(NamedTuple):
    """One part's times, through all the files of a series."""

    first: Times
    frames: np.ndarray
    values: np.ndarray
    absent: np.ndarray
    steps: np.ndarray


def timelines(
    series: Sequence[Sequence[FileTimes]], window: TimeWindow, warn: Callable[[str, str], None]
) -> list[Timeline | None]:
    """For each series of files its timeline, or None if it has no times. The first part that has times leads."""
    parts = [_parts(files, window) for files in series]
    # The usual step is taken from all files that count from one date, since one short file may hold only gaps.
    usual: dict[str, float] = {}
    for one in (one for own in parts for one in own if " since " in one.first.units and len(one.steps)):
        usual[one.first.units] = min(usual.get(one.first.units, math.inf), one.steps.min())
    found = [_timeline(own, usual, window) if own else None for own in parts]
    _compare_steps([own[0] for own in parts if own and len(own[0].steps)], usual, warn)
    return found


def _parts(files: Sequence[FileTimes], window: TimeWindow) -> list[_Series]:
    labels = dict.fromkeys(label for times in files for label in times)
    for label in labels:
        if not all(label in times for times in files):
            place = next(times[label].place for times in files if label in times)
            raise DataError(f"{place} has a time coordinate, but some files joined to it have none. {_WAY_OUT}")
    return [_joined([times[label] for times in files], window) for label in labels]


def _joined(files: Sequence[Times], window: TimeWindow) -> _Series:
    first, pieces = files[0], []
    for times in files:
        if (values := times.in_units_of(first)) is None:
            raise DataError(
                f"{times.place}: times in {times.units!r} ({times.calendar} calendar) can't be compared with "
                f"{first.units!r} in {first.place}. {IGNORE}"
            )
        pieces.append(values)
    stored = values = np.concatenate(pieces)
    if window.max_gap is None and " since " not in first.units and _is_uneven(values):
        values = values if (counted := counted_from_digits(values, first.calendar)) is None else counted
    wide = values.astype(np.float64 if values.dtype.kind == "f" else np.int64)
    frames = _without_repeats(wide, window.duplicates)
    steps = np.diff(wide[frames])
    if len(wrong := np.flatnonzero(~(steps > 0))):
        before, after = frames[wrong[0] : wrong[0] + 2]
        file, _ = run_holding(offsets_of([len(times.values) for times in files]), after)
        repeats = 'Where a restart repeats steps, choose among them with the window\'s duplicates="first" or "last". '
        raise DataError(
            f"{files[file].place}: time goes from {stored[before]} to {stored[after]}, so frames repeat or are out of "
            f"order. {repeats if stored[after] in stored[:after] else ''}List the files in order of time, or set the "
            'window\'s max_gap to float("inf") to ignore the times.'
        )
    absent = [np.zeros(len(times.values), bool) if times.absent is None else times.absent for times in files]
    return _Series(first, frames, values[frames], np.concatenate(absent)[frames], steps)


def _is_uneven(values: np.ndarray) -> bool:
    return len(values) > 1 and bool((np.diff(values) != 1).any())


def _without_repeats(values: np.ndarray, duplicates: str) -> np.ndarray:
    frames = np.arange(len(values))
    if duplicates == "error":
        return frames
    frames = frames if duplicates == "first" else frames[::-1]
    # Files that count from different dates give one time to within rounding.
    rounded = np.round(values / (np.abs(values).max(initial=0) or 1), 13) if values.dtype.kind == "f" else values
    return np.sort(frames[np.unique(rounded[frames], return_index=True)[1]])


def _timeline(parts: Sequence[_Series], usual: Mapping[str, float], window: TimeWindow) -> Timeline:
    leader, present, gap_after, ticks = parts[0], ~parts[0].absent, np.zeros(len(parts[0].steps), bool), None
    for part in parts:
        if not np.array_equal(part.frames, leader.frames):
            raise DataError(f"{part.first.place} repeats other time steps than {leader.first.place}. {IGNORE}")
        sizes = _in_usual_steps(part, usual) if window.max_gap is None else np.ones(len(part.steps), np.int64)
        gap_after |= sizes > 1 if window.max_gap is None else part.steps > window.max_gap + _rounding(part)
        present, ticks = present & ~part.absent, offsets_of(sizes)[: len(present)] if ticks is None else ticks
    assert ticks is not None
    stretches = offsets_of(gap_after | ~present[:-1])[: len(present)][present]
    return Timeline(leader.frames[present], ticks[present], np.diff(stretches) > 0)


def _rounding(series: _Series) -> float:
    """In floats 0.3 - 0.2 is over 0.1. Coarse times must not hide a real gap, though."""
    if series.values.dtype.kind != "f" or not len(series.steps):
        return 0
    return min(4 * float(np.spacing(np.abs(series.values).max())), float(series.steps.min()) / 4)


def _in_usual_steps(series: _Series, usual: Mapping[str, float]) -> np.ndarray:
    if not len(series.steps):
        return np.zeros(0, np.int64)
    step = usual.get(series.first.units, series.steps.min())
    ratios = series.steps / step
    missing = ratios > 1.5
    # Where most steps look like gaps, it is the shortest that is the odd one.
    if (np.abs(ratios / np.round(ratios) - 1) > _MONTHS_DIFFER).any() or missing.sum() > max(2, len(missing) / 2):
        raise DataError(
            f"{series.first.place}: time steps are uneven, from {step:g} to {series.steps.max():g}, so gaps can't be "
            f"told from long steps. {_WAY_OUT}"
        )
    # The mean step counts the months of a long gap right, where February would not.
    mean = series.steps[~missing].mean() if not missing.all() else step
    return np.where(missing, np.clip(np.round(series.steps / mean), 2, 1 << 32), 1).astype(np.int64)


def _compare_steps(series: Sequence[_Series], usual: Mapping[str, float], warn: Callable[[str, str], None]) -> None:
    """A model that learns one step from several files takes that step to be the same in all."""
    seen: dict[str, tuple[float, str, str]] = {}
    for one in series:
        times, step = one.first, float(usual.get(one.first.units, one.steps.min()))
        dated = scale_and_origin(times.units, times.calendar)
        size, shown = step * (dated[0] if dated else 1), f"{step:g} {times.units.partition(' since ')[0]}".strip()
        other, other_shown, place = seen.setdefault("dates" if dated else times.units, (size, shown, times.place))
        if abs(size / other - 1) > _MONTHS_DIFFER:
            warn("steps", f"{times.place}: time steps are {shown} apart, and in {place} {other_shown}.")
