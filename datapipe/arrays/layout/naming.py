"""What the names of files show: the order of a series in time, and the run that each file belongs to."""

import datetime
import itertools
import os
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import TypeVar

import numpy as np

from datapipe.base.errors import DataError
from datapipe.storage.discovery import natural

T = TypeVar("T")
Column = tuple[int | str, ...]

_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_MONTH = "(?<![a-z])(?:" + "|".join(f"{name[:3]}(?:{name[3:]})?" for name in _MONTHS) + ")(?![a-z])"
_NUMBER = r"[0-9]+(?:\.[0-9]+(?:e[-+]?[0-9]+)?|e[-+][0-9]{2}(?![0-9]))?"
# A dash after a letter, as in "step-1", parts the words unless only some of the names have it.
_READINGS = [re.compile(f"((?:(?<![{before}])-)?{_NUMBER}|{_MONTH})") for before in ("a-z0-9-", "0-9")]
_Y, _M, _D = "(?:1[89]|2[0-2])[0-9]{2}", "(?:0[1-9]|1[0-2])", "(?:0[1-9]|[12][0-9]|3[01])"
_CLOCK = "(?:[-_.t ]?(?P<H>[01][0-9]|2[0-3])(?:[-_.:]?(?P<M>[0-5][0-9])(?:[-_.:]?(?P<S>[0-5][0-9]))?)?)?"
_DATES = [
    re.compile(f"(?<![0-9]){date}(?![0-9])")
    for date in (
        f"(?P<y>{_Y})[-_./]?(?P<m>{_M}|{_MONTH})(?:[-_./]?(?P<d>{_D}){_CLOCK})?",
        f"(?:(?P<d>{_D})[-_. ]?)?(?P<m>{_MONTH})[-_. ]?(?P<y>{_Y})",
    )
]
_YEAR_LAST = re.compile(f"(?<![0-9])({_D})[-_.]({_D})[-_.]({_Y})(?![0-9])")
_OTHER_DATE = re.compile(
    f"[0-9]{{1,4}}{_M}{_D}(?:[0-2][0-9](?:[0-5][0-9]){{0,2}})?|{_Y}(?!000)[0-3][0-9]{{2}}(?:[0-2][0-9])?"
)
"""Numbers that jump at the end of a month or a year, with no file missing."""


def _value(text: str) -> float:
    return [name[:3] for name in _MONTHS].index(text[:3]) + 1 if text[0].isalpha() else float(text)


def _read(names: Sequence[str]) -> list[list[str | float]]:
    """Each name as text and numbers in turn."""
    strict = [_READINGS[0].split(name.casefold()) for name in names]
    loose = strict if _alike(strict) else [_READINGS[1].split(name.casefold()) for name in names]
    chosen = loose if _alike(loose) else strict
    return [[_value(part) if place % 2 else part for place, part in enumerate(parts)] for parts in chosen]


def _seconds(date: re.Match[str]) -> str:
    given = date.groupdict()
    day, hour, minute, second = (int(given.get(key) or key == "d") for key in "dHMS")
    days = datetime.date(int(given["y"]), int(_value(given["m"])), day).toordinal()
    return f" {((days * 24 + hour) * 60 + minute) * 60 + second} "


def _dates_as_numbers(names: Sequence[str]) -> list[str] | None:
    """The names with seconds in place of their dates, if all have some and they differ in them."""
    for date in (date for date in _DATES if date.search(names[0].casefold())):
        found = [tuple(date.findall(name.casefold())) for name in names]
        if len(set(map(len, found))) == 1 and len(set(found)) > 1:
            with suppress(ValueError):  # Models' calendars have a 30 February.
                return [date.sub(_seconds, name.casefold()) for name in names]
    return None


def _alike(names: Sequence[Sequence[object]]) -> bool:
    return all(parts[::2] == names[0][::2] for parts in names)


def _varying_numbers(names: Sequence[Sequence[str | float]]) -> np.ndarray | None:
    """A row for each name, if the names differ in nothing else."""
    if not _alike(names):
        return None
    numbers = np.array([parts[1::2] for parts in names], np.float64)
    return numbers[:, (numbers != numbers[0]).any(0)]


def in_order_of_time(items: Sequence[T], way_out: str) -> list[T]:
    """Natural order puts t0.5 before t0.25, which is right for versions and wrong for times.

    Where the two readings differ, numbers that are evenly spaced, or have a sign or an exponent, are taken for times.
    """
    if len(items) < 2:
        return list(items)
    names = [str(item) for item in items]
    if names != sorted(names, key=natural):  # The user gave an order in braces.
        return list(items)
    dates = _varying_numbers(_read(dated)) if (dated := _dates_as_numbers(names)) else None
    if dates is not None and dates.shape[1] == 1:
        return [items[place] for place in dates[:, 0].argsort(kind="stable")]
    keys = _read(names)
    order = sorted(range(len(items)), key=keys.__getitem__)
    if order == list(range(len(items))):
        return list(items)
    numbers = _varying_numbers([keys[place] for place in order])
    if numbers is not None and numbers.shape[1] == 1 and (steps := np.diff(numbers[:, 0])).all():
        even = len(steps) > 1 and np.ptp(steps) < steps.min() / 100
        if even or numbers.min() < 0 or all(re.search("[0-9]e[-+][0-9]", name.casefold()) for name in names):
            return [items[place] for place in order]
    first, second = next((place, own) for place, own in enumerate(order) if place != own)
    raise DataError(
        f"{names[first]} sorts before {names[second]}, but not if their names hold decimal times or months. {way_out}"
    )


def doubt_about_series(names: Sequence[str]) -> str | None:
    """Why files that have only their names to show their times may not be one unbroken series."""
    if backs := _steps_back_with_year_last(names):
        if (place := backs[0]) is None or None in backs:
            return None
        return f"{names[place]} comes before {names[place + 1]}, against their dates. Give the files as a list."
    keys = _read(_dates_as_numbers(names) or names)
    if (numbers := _varying_numbers(keys)) is None:
        return _other_run(names, _restarts_with_other_words(keys))
    if not numbers.size or all(_OTHER_DATE.fullmatch(f"{number:.0f}") for number in numbers[:, 0]):
        return None
    steps = np.diff(numbers, axis=0)
    if not steps[:, 0].all() or (numbers.shape[1] > 1 and 1000 <= numbers[0, 0] < 3000):
        restarts = np.flatnonzero((steps[:, 0] != 0) & (steps[:, -1] < 0))
        return None if 1000 <= numbers[0, 0] < 3000 else _other_run(names, restarts.tolist())
    steps = steps[:, 0] / steps[:, 0].min()
    jumps = np.flatnonzero(steps > 1.5)
    if not 0 < len(jumps) <= len(steps) / 2:
        return None
    return f"by their numbers, a file is missing between {names[jumps[0]]} and {names[jumps[0] + 1]}."


def _other_run(names: Sequence[str], ends: Sequence[int]) -> str | None:
    return f"{names[ends[0] + 1]} is joined in time to {names[ends[0]]}, but looks like another run." if ends else None


def _restarts_with_other_words(keys: Sequence[Sequence[str | float]]) -> list[int]:
    """As from coarse/u_9 to fine/u_0, or from u_9 to u_initial."""
    numbers = [tuple(key[1::2]) for key in keys]
    return [
        place
        for place, (one, other) in enumerate(itertools.pairwise(numbers))
        if keys[place][::2] != keys[place + 1][::2] and (len(one) != len(other) or other < one)
    ]


def _steps_back_with_year_last(names: Sequence[str]) -> list[int | None]:
    """Where dates such as 01-02-2020 first go back: with the day first and with the month first, if they can be."""
    found = [dates[-1] for name in names if (dates := _YEAR_LAST.findall(name))]
    if len(found) < len(names) or len(set(found)) == 1:
        return []
    readings = [[(year, b, a) for a, b, year in found], [(year, a, b) for a, b, year in found]]
    return [
        next((place for place, (one, other) in enumerate(itertools.pairwise(dates)) if other < one), None)
        for dates in readings
        if all(month <= "12" for _, month, _ in dates)
    ]


def _spelt_out(date: re.Match[str]) -> str:
    return " " + " ".join(f"{_value(part):.0f}" for part in date.groups() if part) + " "


def _columns(names: Sequence[str], dated: bool) -> list[Column]:
    """The numbers and words in which the names differ from one another. `dated` makes three of 20200131."""
    texts = [_DATES[0].sub(_spelt_out, name.casefold()) if dated else name.casefold() for name in names]
    words = [re.findall(r"((?:(?<=[_=/])-)?[0-9]+)|([^\W\d_]+)", text) for text in texts]
    rows = [[word or int(number) for number, word in own] for own in words]
    if len(set(map(len, rows))) > 1:
        common = Counter(rows[0])
        for row in rows:
            common &= Counter(row)
        return [tuple(" ".join(map(str, Counter(row) - common)) for row in rows)]
    return list(dict.fromkeys(column for column in zip(*rows, strict=True) if len(set(column)) > 1))


def out_of_step(ones: Sequence[str], others: Sequence[str], *, in_run_folders: bool) -> tuple[int, bool] | None:
    """The first pair of files that belong to different runs, and whether that is sure: some run has both files.

    `in_run_folders` says that one pattern found the folders of both, so a pair is expected to share its folder.
    """
    (folders, names), (other_folders, other_names) = (
        zip(*map(os.path.split, own), strict=True) for own in (ones, others)
    )
    if (names == other_names and len({*folders}) == len({*other_folders}) == 1 and not in_run_folders) or (
        folders == other_folders and len({*names}) == len({*other_names}) == 1
    ):
        return None
    dated = all(_dates_as_numbers(names) for names in (ones, others))
    own, theirs = _columns(ones, dated), _columns(others, dated)
    shared = [column for column in own if column in theirs]
    paired = len(set(zip(*shared, strict=True))) == len(ones)
    found = None if paired or not own or not theirs else _first_odd_pair(own, theirs)
    pairs = zip(folders, other_folders, strict=True)
    for place, (one, other) in enumerate(pairs) if in_run_folders and not (found and found[1]) else ():
        # Where the names pair up, folders such as "in" and "out" are the parts and not the runs.
        if one != other and not (paired and re.findall("[0-9]+", one) == re.findall("[0-9]+", other)):
            return place, not paired
    return found


def _first_odd_pair(own: Sequence[Column], theirs: Sequence[Column]) -> tuple[int, bool] | None:
    width, doubt = min(len(own), len(theirs)), None
    for part in (slice(0, width), slice(-width, None)):
        first, second = (list(zip(*columns[part], strict=True)) for columns in (own, theirs))
        odd = next(itertools.compress(itertools.count(), map(tuple.__ne__, first, second)), None)
        if odd is not None and set(first) & set(second):
            return odd, True
        if odd is not None and len(own) == len(theirs) and all(type(t) is int for t in (*first[odd], *second[odd])):
            doubt = odd, False
    return doubt
