"""Joining byte ranges, so that one request serves several reads."""

import math
from collections.abc import Sequence
from typing import Any


def joined(ranges: Sequence[tuple[int, Any]], gap: float = 0, enough: float = math.inf) -> list[list[Any]]:
    """In order, `[start, stop, places]` for each run of ranges that overlap or lie within `gap` of each other.

    A run that is long `enough` takes only ranges that overlap it. `places` are its ranges' numbers.
    """
    runs: list[list[Any]] = []
    for place in sorted(range(len(ranges)), key=ranges.__getitem__):
        start, stop = ranges[place]
        if runs and start <= (run := runs[-1])[1] + gap and (start < run[1] or run[1] - run[0] < enough):
            run[1] = max(run[1], stop)
            run[2].append(place)
        else:
            runs.append([start, stop, [place]])
    return runs
