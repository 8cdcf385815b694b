"""Times as files store them, in any CF calendar. A date is a number of seconds since 1970-01-01 in its calendar."""

import functools
import re
import warnings
from typing import Any

import numpy as np

EPOCH = "seconds since 1970-01-01"
_SECONDS = {"nanosecond": 1e-9, "microsecond": 1e-6, "millisecond": 1e-3, "second": 1, "minute": 60, "hour": 3600}
_SECONDS |= {"day": 86400, "sec": 1, "s": 1, "min": 60, "hr": 3600, "h": 3600, "d": 86400}
_CALENDARS = ("standard", "proleptic_gregorian", "noleap", "all_leap", "360_day", "julian")
_SAME_CALENDARS = {"gregorian": "standard", "365_day": "noleap", "no_leap": "noleap", "366_day": "all_leap"}


def calendar_name(given: Any) -> str:
    name = str(given or "standard").strip().lower()
    return _SAME_CALENDARS.get(name, name)


def same_calendar(one: str, other: str) -> bool:
    """The two Gregorian calendars give the same dates since 1582, and count the seconds before that alike."""
    return one == other or {one, other} == {"standard", "proleptic_gregorian"}


def seconds_of(dates: Any) -> Any:
    """Of `datetime64` values."""
    return (dates - np.datetime64("1970-01-01")) / np.timedelta64(1, "s")


def unit_seconds(unit: str) -> float | None:
    unit = unit.strip().lower()
    return _SECONDS.get(unit) or _SECONDS.get(unit.removesuffix("s") if len(unit) > 2 else unit)


@functools.lru_cache(maxsize=4096)
def scale_and_origin(units: str, calendar: str) -> tuple[float, float] | None:
    """For units such as "days since 1850-01-01": the unit in seconds, and the date. None if they name no such thing."""
    import cftime

    unit, since, origin = units.strip().lower().partition(" since ")
    scale = 30 * 86400 if calendar == "360_day" and unit in ("month", "months") else unit_seconds(unit)
    if not since or scale is None:
        return None
    try:
        with warnings.catch_warnings(action="ignore", category=cftime.CFWarning):
            start = cftime.num2date(0, f"seconds since {origin.strip().upper()}", calendar)
            return scale, float(cftime.date2num(start, EPOCH, calendar))
    except (ValueError, TypeError):
        return None


def counted_from_digits(values: np.ndarray, calendar: str) -> np.ndarray | None:
    """Times that are written as YYYYMM, YYYYMMDD or YYYYMMDDHH, as a count of months or days. None if they are not."""
    import cftime

    digits = len(str(int(values[0]))) if len(values) and np.isfinite(values).all() else 0
    if digits not in (6, 8, 10) or not ((values >= 10 ** (digits - 1)) & (values < 3 * 10 ** (digits - 1))).all():
        return None
    months, rest = np.divmod(values.astype(np.float64), 10 ** (digits - 6))
    years, month = np.divmod(months.astype(np.int64), 100)
    if not ((month >= 1) & (month <= 12)).all():
        return None
    if digits == 6:
        return years * 12 + month + rest
    day, hour = (rest, 0) if digits == 8 else np.divmod(rest, 100)
    if not ((day >= 1) & (day < 32) & (hour < 24)).all() or calendar not in _CALENDARS:
        return None
    distinct, places = np.unique(months.astype(np.int64), return_inverse=True)
    firsts = [cftime.datetime(number // 100, number % 100, 1, calendar=calendar) for number in distinct.tolist()]
    return cftime.date2num(firsts, "days since 1970-01-01", calendar)[places] + day - 1 + hour / 24


def seconds_of_text(texts: list[str]) -> np.ndarray | None:
    """Of ISO dates, which WRF writes with an underscore for the T. None if they are something else."""
    if not all(re.fullmatch(r"\d{4}-\d\d-\d\d([T_ ][\d:.]+)?", text) for text in texts):
        return None
    try:
        return seconds_of(np.array([text.replace("_", "T") for text in texts], "M8[ms]"))
    except ValueError:  # Such as 30 February.
        return None
