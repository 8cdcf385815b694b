"""Where a time coordinate has gaps, which no window may span."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from datapipe.arrays.layout import Layout
from datapipe.errors import DataError
from datapipe.keys import check_field
from datapipe.selection import TimeWindow

_SECONDS = {"nanosecond": 1e-9, "microsecond": 1e-6, "millisecond": 1e-3, "second": 1, "minute": 60, "hour": 3600}
_SECONDS["day"] = 86400
_UNITS = re.compile(
    r"\s*([a-z]+?)s? since (\d+)-(\d+)-(\d+)(?:[ t](\d+)(?::(\d+)(?::([\d.]+))?)?)?\s*(?:z|utc|\+00:?00)?\s*"
)
_WAY_OUT = 'Set the window\'s max_gap to the longest step that it may span, or to float("inf") to ignore the times.'


class Times(NamedTuple):
    """A file's time coordinate."""

    place: str
    values: np.ndarray
    units: str
    calendar: str


def times_of(layout: Layout, window: TimeWindow, place: str) -> Times | None:
    if window.max_gap == math.inf:
        return None
    stored, name = layout.contents.stored, window.coordinate
    if name is None:
        dims = {f.array.dims[f.time_axis] for f in layout.fields.values() if f.time_axis is not None}
        named = (key for key, array in stored.items() if array.dims == (key.rpartition("/")[2],))
        name = next((key for key in named if stored[key].dims[0] in dims), None)
    if name is None:
        if window.max_gap is not None:
            raise DataError(f"{place}: max_gap needs times. Name their field in the window's coordinate.")
        return None
    check_field(name, stored, f"{place}: time coordinate")
    array = stored[name]
    if array.shape != (layout.frames,):
        raise DataError(f"{place}: time coordinate {name!r} has shape {array.shape}, for {layout.frames} time steps.")
    return Times(place, array.load(), str(array.attrs.get("units", "")), str(array.attrs.get("calendar", "standard")))


def gaps(series: Sequence[Sequence[Times | None]], window: TimeWindow) -> list[np.ndarray | None]:
    """For each series of files, whether a gap follows each frame but the last; or None, if it has no times."""
    steps = [_steps(files) for files in series]
    known = [each for each in steps if each is not None and len(each[0])]
    # The usual step is taken from all files that count time alike, since one short file may hold only gaps.
    usual = {units: min(step.min() for step, other in known if other == units) for units in {u for _, u in known}}
    found: list[np.ndarray | None] = []
    for files, each in zip(series, steps, strict=True):
        if each is None or not len(each[0]):
            found.append(None)
        elif window.max_gap is not None:
            found.append(each[0] > window.max_gap)
        else:
            assert files[0] is not None
            found.append(_missing_steps(each[0], usual[each[1]] if " since " in each[1] else each[0].min(), files[0]))
    return found


def _missing_steps(steps: np.ndarray, usual: float, times: Times) -> np.ndarray:
    ratios = steps / usual
    # Months differ in length by up to 11%.
    if (np.abs(ratios / np.round(ratios) - 1) > 0.12).any():
        raise DataError(
            f"{times.place}: time steps are uneven, from {usual:g} to {steps.max():g}, so gaps can't be told from "
            f"long steps. {_WAY_OUT}"
        )
    return ratios > 1.5


def _steps(files: Sequence[Times | None]) -> tuple[np.ndarray, str] | None:
    present = [times for times in files if times is not None]
    if not present:
        return None
    if len(present) < len(files):
        raise DataError(f"{present[0].place} has a time coordinate, but some files joined to it have none. {_WAY_OUT}")
    values = np.concatenate([_in_units_of(present[0], times) for times in present])
    steps = np.diff(values.astype(np.float64 if values.dtype.kind == "f" else np.int64))
    if len(wrong := np.flatnonzero(~(steps > 0))):
        place = present[int(np.searchsorted(np.cumsum([len(t.values) for t in present]), wrong[0] + 1, "right"))].place
        raise DataError(
            f"{place}: time goes from {values[wrong[0]]} to {values[wrong[0] + 1]}, so frames repeat or are out of "
            'order. List the files in order of time, or set the window\'s max_gap to float("inf") to ignore the times.'
        )
    return steps, present[0].units


def _in_units_of(first: Times, times: Times) -> np.ndarray:
    if times.units == first.units:
        return times.values
    (scale, origin), (first_scale, first_origin) = _parsed(times, first), _parsed(first, times)
    return (times.values.astype(np.float64) * scale + (origin - first_origin)) / first_scale


def _parsed(times: Times, other: Times) -> tuple[float, float]:
    """The unit and the origin, in seconds."""
    match = _UNITS.fullmatch(times.units.lower())
    gregorian = times.calendar.lower() in ("standard", "gregorian", "proleptic_gregorian")
    if not match or match[1] not in _SECONDS or not gregorian:
        raise DataError(
            f"{times.place}: times in {times.units!r} ({times.calendar} calendar) can't be compared with "
            f'{other.units!r} in {other.place}. Set the window\'s max_gap to float("inf") to join the files as they are.'
        )
    year, month, day, hour, minute, second = (float(part or 0) for part in match.groups()[1:])
    date = np.datetime64(f"{year:04.0f}-{month:02.0f}-{day:02.0f}", "s").astype(np.int64)
    return _SECONDS[match[1]], float(date) + hour * 3600 + minute * 60 + second
