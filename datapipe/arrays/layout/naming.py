"""What the names of files show: the order of a series in time, and the run that each file belongs to."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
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


def _value(text: str) -> float:
    return [name[:3] for name in _MONTHS].index(text[:3]) + 1 if text[0].isalpha() else float(text)


def _read(names: Sequence[str]) -> list[list[str | float]]:
    """Each name as text and numbers in turn."""
    strict = [_READINGS[0].split(name.casefold()) for name in names]
    loose = strict if _alike(strict) else [_READINGS[1].split(name.casefold()) for name in names]
    chosen = loose if _alike(loose) else strict
    return [[_value(part) if place % 2 else part for place, part in enumerate(parts)] for parts in chosen]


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
    keys = _read(names)
    order = sorted(range(len(items)), key=keys.__getitem__)
    if order == list(range(len(items))) or names != sorted(names, key=natural):  # The user gave an order in braces.
        return list(items)
    numbers = _varying_numbers([keys[place] for place in order])
    if numbers is not None and numbers.shape[1] == 1 and (steps := np.diff(numbers[:, 0])).all():
        even = len(steps) > 1 and np.ptp(steps) < steps.min() / 100
        if even or numbers.min() < 0 or all(re.search("[0-9]e[-+][0-9]", name.casefold()) for name in names):
            return [items[place] for place in order]
    first, second = next((place, own) for place, own in enumerate(order) if place != own)
    raise DataError(
        f"{names[first]} sorts before {names[second]}, but not if their names hold decimal times. {way_out}"
    )


def doubt_about_series(names: Sequence[str]) -> str | None:
    """Why files that have only their names to show their times may not be one unbroken series."""
    numbers = _varying_numbers(_read(names))
    if numbers is None or not numbers.size or re.fullmatch("[12][0-9]{5,}", f"{numbers[0, 0]:.0f}"):
        return None
    steps = np.diff(numbers, axis=0)
    if numbers.shape[1] > 1:
        restarts = np.flatnonzero((steps[:, 0] != 0) & (steps[:, -1] < 0))
        if not len(restarts) or (steps[:, 0] != 0).all() or 1000 <= numbers[0, 0] < 3000:
            return None
        return f"{names[restarts[0] + 1]} is joined in time to {names[restarts[0]]}, but looks like another run."
    steps = steps[:, 0] / (steps.min() or np.inf)
    jumps = np.flatnonzero(steps > 1.5)
    if not 0 < len(jumps) <= len(steps) / 2:
        return None
    return f"by their numbers, a file is missing between {names[jumps[0]]} and {names[jumps[0] + 1]}."


def _columns(names: Sequence[str]) -> list[Column]:
    """The numbers and words in which the names differ from one another."""
    rows = [[int(t) if t.isdigit() else t for t in re.findall(r"[0-9]+|[^\W\d_]+", name.casefold())] for name in names]
    if len(set(map(len, rows))) > 1:
        common = Counter(rows[0])
        for row in rows:
            common &= Counter(row)
        return [tuple(" ".join(map(str, Counter(row) - common)) for row in rows)]
    return list(dict.fromkeys(column for column in zip(*rows, strict=True) if len(set(column)) > 1))


def out_of_step(ones: Sequence[str], others: Sequence[str]) -> tuple[int, bool] | None:
    """The first pair of files that belong to different runs, and whether that is sure: some run has both files."""
    own, theirs = _columns(ones), _columns(others)
    shared = [column for column in own if column in theirs]
    if not own or not theirs or len(set(zip(*shared, strict=True))) == len(ones):
        return None
    width, doubt = min(len(own), len(theirs)), None
    for part in (slice(0, width), slice(-width, None)):
        first, second = (list(zip(*columns[part], strict=True)) for columns in (own, theirs))
        odd = next(itertools.compress(itertools.count(), map(tuple.__ne__, first, second)), None)
        if odd is not None and set(first) & set(second):
            return odd, True
        if odd is not None and len(own) == len(theirs) and all(type(t) is int for t in (*first[odd], *second[odd])):
            doubt = odd, False
    return doubt
