"""Where a time coordinate has gaps, which no window may span."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from datapipe.arrays.layout.sample import Layout
from datapipe.base.errors import DataError
from datapipe.base.field_names import check_field
from datapipe.selection.windows import TimeWindow

_SECONDS = {"nanosecond": 1e-9, "microsecond": 1e-6, "millisecond": 1e-3, "second": 1, "minute": 60, "hour": 3600}
_SECONDS["day"] = 86400
_UNITS = re.compile(
    r"\s*([a-z]+?)s? since (\d+)-(\d+)-(\d+)(?:[ t](\d+)(?::(\d+)(?::([\d.]+))?)?)?\s*(?:z|utc|\+00:?00)?\s*"
)
_WAY_OUT = 'Set the window\'s max_gap to the longest step that it may span, or to float("inf") to ignore the times.'
_IGNORE = 'Set the window\'s max_gap to float("inf") to ignore the times.'
_ABSENCES = ("missing_dates", "valid_time_start", "valid_time_stop")


class Times(NamedTuple):
    """A file's time coordinate."""

    place: str
    values: np.ndarray
    units: str
    calendar: str
    absent: np.ndarray
    """Whether each frame is one that the file says it has no data for."""
    grid: dict[str, list[float]]
    """The outline of each other coordinate, which must be alike in files that are joined."""


class _Steps(NamedTuple):
    sizes: np.ndarray
    rounding: float
    """How far the stored precision may put a size off."""
    absent: np.ndarray
    first: Times


def times_of(layout: Layout, window: TimeWindow, place: str) -> Times | None:
    if window.max_gap == math.inf:
        return None
    stored = layout.contents.stored | {key: a for key, a in layout.source.arrays.items() if a.dtype.kind == "M"}
    coordinates = {a.dims[0]: key for key, a in reversed(stored.items()) if a.dims == (key.rpartition("/")[2],)}
    timed = [field for field in layout.fields.values() if field.time_axis is not None]
    dims = [field.array.dims[field.time_axis or 0] for field in timed]
    anemoi = "dates" if "dates" in stored and "missing_dates" in layout.source.attrs else None
    name = window.coordinate or next((coordinates[dim] for dim in dims if dim in coordinates), anemoi)
    if name is None:
        if window.max_gap is not None:
            raise DataError(f"{place}: max_gap needs times. Name their field in the window's coordinate.")
        return None
    check_field(name, stored, f"{place}: time coordinate")
    array = stored[name]
    if not math.prod(array.shape) == max(array.shape, default=1) == layout.frames:  # MATLAB's vectors have two axes.
        raise DataError(
            f"{place}: time coordinate {name!r} has shape {array.shape}, for {layout.frames} time steps. Name a field "
            "with one time for each step, or leave out coordinate and max_gap."
        )
    values, units = array.load().ravel(), str(array.attrs.get("units", ""))
    if values.dtype.kind == "M":
        values, units = _seconds(values), "seconds since 1970-01-01"
    spanned = {field.array.dims[axis] for field in timed for axis in field.frame_axes} if window.across_files else ()
    grid = {dim: _outline(stored[key].load()) for dim, key in coordinates.items() if dim in spanned}
    times = Times(place, values, units, str(array.attrs.get("calendar", "standard")), np.zeros(len(values), bool), grid)
    return times._replace(absent=_absent(times, layout.source.attrs))


def _seconds(dates: Any) -> Any:
    return (dates - np.datetime64("1970-01-01")) / np.timedelta64(1, "s")


def _outline(line: np.ndarray) -> list[float]:
    line = _seconds(line) if line.dtype.kind == "M" else line.astype(np.float64)
    return [float(line[0]), float(line[-1]), float(line.mean())] if len(line) else []


def _absent(times: Times, attrs: Mapping[str, Any]) -> np.ndarray:
    """Anemoi and ARCO-ERA5 keep their times even. Steps without data hold NaN, and attributes list them."""
    if not (given := {key: attrs[key] for key in _ABSENCES if key in attrs}):
        return times.absent
    try:
        missing = _seconds(np.array(attrs.get("missing_dates", []), "M8[s]"))
        start = _seconds(np.datetime64(attrs.get("valid_time_start", "-9999-01-01")))
        # A stop that is only a date takes in the whole of that day.
        last = np.datetime64(attrs.get("valid_time_stop", "99999-01-01"))
        stop = _seconds(last + np.ones((), (last - last).dtype))
    except (TypeError, ValueError):
        raise DataError(f"{times.place}: the attributes {given!r:.200} are not dates. {_IGNORE}") from None
    scale, origin = _parsed(times, f"the attribute {next(iter(given))}")
    seconds = times.values.astype(np.float64) * scale + origin
    return np.isin(seconds.round(), missing) | (seconds < start) | (seconds >= stop)


def gaps(series: Sequence[Sequence[Times | None]], window: TimeWindow) -> list[np.ndarray | None]:
    """For each series of files, whether a gap follows each frame but the last; or None, if it has no times."""
    steps = [_steps(files) for files in series]
    # The usual step is taken from all files that count from one date, since one short file may hold only gaps.
    usual: dict[str, float] = {}
    for each in steps:
        if each is not None and " since " in each.first.units:
            usual[each.first.units] = min(usual.get(each.first.units, math.inf), each.sizes.min())
    found: list[np.ndarray | None] = []
    for each in steps:
        if each is None:
            found.append(None)
        elif window.max_gap is not None:
            found.append(each.absent | (each.sizes > window.max_gap + each.rounding))
        else:
            found.append(each.absent | _missing_steps(each, usual.get(each.first.units, each.sizes.min())))
    return found


def _missing_steps(steps: _Steps, usual: float) -> np.ndarray:
    ratios = steps.sizes / usual
    missing = ratios > 1.5
    # Months differ in length by up to 11%. Where most steps look like gaps, it is the shortest that is the odd one.
    if (np.abs(ratios / np.round(ratios) - 1) > 0.12).any() or missing.sum() > max(2, len(missing) / 2):
        raise DataError(
            f"{steps.first.place}: time steps are uneven, from {usual:g} to {steps.sizes.max():g}, so gaps can't be "
            f"told from long steps. {_WAY_OUT}"
        )
    return missing


def _check_grid(first: Times, times: Times) -> None:
    for dim, own in times.grid.items():
        other = first.grid.get(dim, own)
        if own and other and not np.allclose(own, other, 0, 1e-6 * np.abs(own).max(), equal_nan=True):
            raise DataError(
                f"{times.place}: the first, last and mean {dim!r} are {own}, and in {first.place} {other}, so a window "
                'would mix two grids. Save the files alike, or set the window\'s max_gap to float("inf") to join them.'
            )


def _steps(files: Sequence[Times | None]) -> _Steps | None:
    present = [times for times in files if times is not None]
    if not present:
        return None
    if len(present) < len(files):
        raise DataError(f"{present[0].place} has a time coordinate, but some files joined to it have none. {_WAY_OUT}")
    for times in present:
        _check_grid(present[0], times)
    values = np.concatenate([_in_units_of(present[0], times) for times in present])
    steps = np.diff(values.astype(np.float64 if values.dtype.kind == "f" else np.int64))
    if len(wrong := np.flatnonzero(~(steps > 0))):
        place = present[int(np.searchsorted(np.cumsum([len(t.values) for t in present]), wrong[0] + 1, "right"))].place
        raise DataError(
            f"{place}: time goes from {values[wrong[0]]} to {values[wrong[0] + 1]}, so frames repeat or are out of "
            'order. List the files in order of time, or set the window\'s max_gap to float("inf") to ignore the times.'
        )
    if not len(steps):
        return None
    # In floats 0.3 - 0.2 is over 0.1. Coarse times must not hide a real gap, though.
    rounding = (
        min(4 * float(np.spacing(np.abs(values).max())), float(steps.min()) / 4) if values.dtype.kind == "f" else 0
    )
    absent = np.concatenate([times.absent for times in present])
    return _Steps(steps, rounding, absent[:-1] | absent[1:], present[0])


def _in_units_of(first: Times, times: Times) -> np.ndarray:
    if times.units == first.units:
        return times.values
    (scale, origin), (first_scale, first_origin) = (
        _parsed(one, f"{other.units!r} in {other.place}") for one, other in [(times, first), (first, times)]
    )
    return (times.values.astype(np.float64) * scale + (origin - first_origin)) / first_scale


def _parsed(times: Times, other: str) -> tuple[float, float]:
    """The unit and the origin, in seconds."""
    match = _UNITS.fullmatch(times.units.lower())
    gregorian = times.calendar.lower() in ("standard", "gregorian", "proleptic_gregorian")
    if not match or match[1] not in _SECONDS or not gregorian:
        raise DataError(
            f"{times.place}: times in {times.units!r} ({times.calendar} calendar) can't be compared with {other}. "
            f"{_IGNORE}"
        )
    year, month, day, hour, minute, second = (float(part or 0) for part in match.groups()[1:])
    date = np.datetime64(f"{year:04.0f}-{month:02.0f}-{day:02.0f}", "s").astype(np.int64)
    if times.calendar.lower() != "proleptic_gregorian" and (year, month, day) < (1582, 10, 15):
        # Until then the standard calendar is the Julian one, which has a leap day in every hundredth year too.
        centuries = int(year - (month < 3)) // 100
        date += 86400 * (centuries - centuries // 4 - 2)
    return _SECONDS[match[1]], float(date) + hour * 3600 + minute * 60 + second
