"""Times as files store them, in any CF calendar. A date is a number of seconds since 1970-01-01 in its calendar."""

import datetime
import functools
import re
import warnings
from typing import Any

import numpy as np

from datapipe.base.errors import DataError

EPOCH = "seconds since 1970-01-01"
_SECONDS = {"nanosecond": 1e-9, "microsecond": 1e-6, "millisecond": 1e-3, "second": 1, "minute": 60, "hour": 3600}
_SECONDS |= {
    "day": 86400,
    "week": 604800,
    "w": 604800,
    "ms": 1e-3,
    "sec": 1,
    "s": 1,
    "min": 60,
    "hr": 3600,
    "h": 3600,
    "d": 86400,
}
_CALENDARS = ("standard", "proleptic_gregorian", "noleap", "all_leap", "360_day", "julian")
_DATE = re.compile(r"(\d{4})(?:-(\d\d)(?:-(\d\d)(?:[T ](\d\d)(?::(\d\d)(?::(\d\d))?)?Z?)?)?)?")
_GREGORIAN_REFORM = -12_219_292_800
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


def is_duration(value: Any) -> bool:
    return isinstance(value, str | datetime.timedelta | np.timedelta64)


def milliseconds(duration: Any, role: str) -> int:
    """Of a duration such as "30min", "6h" or "1d"."""
    if not isinstance(duration, str):
        return round(np.timedelta64(duration) / np.timedelta64(1, "ms"))
    match = re.fullmatch(r"\s*([0-9]+(?:\.[0-9]+)?)\s*([A-Za-z]+)\s*", duration)
    if match is None or (unit := unit_seconds(match[2])) is None:
        raise DataError(
            f'{role} must be a number of steps or a duration such as "30min", "6h" or "1d", not {duration!r}. Months '
            "and years differ in length, so count them in steps."
        )
    return round(float(match[1]) * unit * 1000)


def duration_text(length: int) -> str:
    """Of `length` milliseconds."""
    units = [("d", 86_400_000), ("h", 3_600_000), ("min", 60_000), ("s", 1000), ("ms", 1)]
    return next(f"{length // size}{name}" for name, size in units if not length % size)


def is_date(value: Any) -> bool:
    return isinstance(value, str | datetime.date | np.datetime64)


def period_of(date: Any, calendar: str, role: str) -> tuple[int, int]:
    """The first second of an ISO date, or of its beginning such as "2019", and the second after its last."""
    import cftime

    match = _DATE.fullmatch(str(date).strip().partition(".")[0])
    if match is None:
        raise DataError(f'{role} must be a date such as "2019", "2019-03" or "2019-03-01T06", not {date!r}.')
    given = [int(part) for part in match.groups() if part]

    def second(year: int, month: int = 1, day: int = 1, hour: int = 0, minute: int = 0, rest: int = 0) -> int:
        found = cftime.datetime(year, month, day, hour, minute, rest, calendar=calendar)
        return int(cftime.date2num(found, EPOCH, calendar))

    try:
        start = second(*given)
    except ValueError:
        raise DataError(f"{role} is {date}, and the {calendar} calendar has no such date.") from None
    if len(given) > 2:
        return start, start + (86400, 3600, 60, 1)[len(given) - 3]
    return start, second(given[0] + 1) if given[1:] in ([], [12]) else second(given[0], given[1] + 1)


def as_dates(seconds: np.ndarray, calendar: str) -> np.ndarray:
    """As xarray holds them: `datetime64` where the calendar is NumPy's, and otherwise cftime's objects."""
    import cftime

    if calendar == "proleptic_gregorian" or (calendar == "standard" and not (seconds < _GREGORIAN_REFORM).any()):
        return seconds.astype(np.int64).astype("M8[s]")
    return np.asarray(cftime.num2date(seconds.astype(np.int64), EPOCH, calendar))


def iso_dates(seconds: Any, calendar: str) -> list[str]:
    dates = as_dates(np.ravel(seconds), calendar)
    return dates.astype(str).tolist() if dates.dtype.kind == "M" else [date.isoformat() for date in dates]
