"""What the tasks of a shuffle by chunk tell their worker of the samples to come."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from datapipe.plan.blocks import Windows

_RUNS = itertools.count()


class Window(NamedTuple):
    name: tuple[int, int]
    """Its pass, and its number there."""
    samples: list[range]
    occurrence: int
    until: int
    """Its last step."""


class Outlook(NamedTuple):
    """Steps count from the start of the `run`, which is one iteration of one loader."""

    run: int
    step: int
    now: list[Window]
    """Those that the task's samples are from."""
    later: list[Window]
    """Those that follow them in this run."""


class Outlooks:
    """Gives the outlook of each task of a run in turn. The run has the positions `span`, and a step has `stride`.

    Args:
        windows_of: Those of the pass that starts at a multiple of `pass_length`.
    """

    def __init__(self, windows_of: Callable[[int], Windows], span: range, stride: int, pass_length: int) -> None:
        self._windows_of, self._span, self._stride, self._pass_length = windows_of, span, stride, pass_length
        self._run, self._steps = next(_RUNS), itertools.count()
        self._known: dict[tuple[int, int], tuple[Window, Window | None]] = {}

    def of_batches(self, positions: np.ndarray, size: int) -> list[Outlook]:
        real = positions[positions < self._span.stop]  # A repeat that evens out the ranks is not worth its window.
        passes, within = np.divmod(real, self._pass_length)
        numbers = np.empty_like(real)
        for number in np.unique(passes).tolist():
            numbers[passes == number] = self._windows_of(number).holding(within[passes == number])
        names, found = list(zip(passes.tolist(), numbers.tolist(), strict=True)), []
        self._known = {name: self._known.get(name) or self._with_next(*name) for name in dict.fromkeys(names)}
        for low in range(0, len(positions), size):
            pairs = [self._known[name] for name in dict.fromkeys(names[low : low + size])]
            later = [following for _, following in pairs if following]
            found.append(Outlook(self._run, next(self._steps), [window for window, _ in pairs], later))
        return found

    def _with_next(self, number: int, window: int) -> tuple[Window, Window | None]:
        following = self._windows_of(number).end(window)[1]
        reached = following is not None and number * self._pass_length + following < self._span.stop
        return self._window(number, window), self._window(number, window + 1) if reached else None

    def _window(self, number: int, window: int) -> Window:
        windows, before = self._windows_of(number), number * self._pass_length
        until = (before + windows.end(window)[0] - self._span.start) // self._stride
        return Window((number, window), windows.samples(window), before, until)
