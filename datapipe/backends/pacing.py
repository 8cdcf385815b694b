"""Whether to hand batches to threads at all.

Threads share the interpreter. When a batch takes a fraction of a millisecond and the loop only waits, passing the
interpreter between cores can cost more than the threads save. That depends on the machine, so it is measured. The
batches are the same either way.
"""

from collections.abc import Iterator
from time import perf_counter
from typing import TypeVar

import numpy as np
import torch

T = TypeVar("T")

_SPAN_SECONDS = 0.015
_SLOW_BATCH_SECONDS = 0.01
_MAX_PATIENCE = 64
_NUMPY_DEFAULTS = {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"}


def _like_a_new_thread() -> bool:
    """Whether this thread is free of the modes that change what readers and transforms compute."""
    return (
        torch.is_grad_enabled()
        and not torch.is_inference_mode_enabled()
        and not (torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"))
        and not torch.overrides.has_torch_function_unary(None)  # A default device, or any other function mode.
        and np.geterr() == _NUMPY_DEFAULTS
    )


class Pacer:
    """Times the loop in short spans, and now and then gives one span to the way that it is not using.

    Args:
        in_flight: The batches that threads load ahead. So many after a switch still show the way before.
    """

    def __init__(self, in_flight: int) -> None:
        self._here = False
        self._in_flight = in_flight
        self._batches, self._waited, self._worked = -in_flight - 1, 0.0, 0.0
        self._pace = 0.0
        """The seconds for a batch in the chosen way, smoothed."""
        self._on_trial = False
        self._patience = self._spans_to_trial = 2

    @property
    def here(self) -> bool:
        """Whether the next batch should be loaded in the calling thread."""
        return self._here and _like_a_new_thread()

    def watch(self, results: Iterator[T]) -> Iterator[T]:
        asked = perf_counter()
        for result in results:
            given = perf_counter()
            yield result
            now = perf_counter()
            self.count(given - asked, now - given)
            asked = now

    def count(self, waited: float, worked: float) -> None:
        """Record how long the loop waited for a batch, and how long it then worked on it."""
        self._batches += 1
        if self._batches <= 0:
            return
        self._waited += waited
        self._worked += worked
        seconds = self._waited + self._worked
        # A trial at under half the speed ends early: in the calling thread, it idles all cores but one.
        lost = self._on_trial and self._here and seconds > 2 * self._pace * self._batches
        if seconds >= _SPAN_SECONDS and (self._batches >= self._in_flight or lost):
            self._end_span(seconds / self._batches, starved=self._waited > self._worked)

    def _end_span(self, pace: float, starved: bool) -> None:
        here = self._here
        # A training step, or slow storage, is what threads overlap with.
        overlaps = not starved or pace > _SLOW_BATCH_SECONDS
        if self._on_trial:
            won = pace < self._pace or (overlaps and not here)
            here, self._on_trial, self._pace = here if won else not here, False, min(pace, self._pace)
            self._patience = self._spans_to_trial = 2 if won else min(2 * self._patience, _MAX_PATIENCE)
        elif overlaps and (not here or pace > 2 * self._pace):
            here, self._pace = False, 0.0
        else:
            self._pace = (self._pace + pace) / 2 if self._pace else pace
            self._spans_to_trial -= 1
            if self._spans_to_trial <= 0:
                here, self._on_trial = not here, True
        self._batches, self._waited, self._worked = 0 if here == self._here else -self._in_flight - 1, 0.0, 0.0
        self._here = here
