"""The one pool of threads on which a process waits for storage. It is sized for latency, and not by the cores."""

import contextvars
import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
U = TypeVar("U")
_MAX_THREADS = 128
_AT_ONCE = 64
_IDLE_SECONDS = 1.0


class _Pool:
    """Daemon threads, so that a stuck request can't keep the process alive. They end when there is no work."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock, self._queue = threading.Lock(), SimpleQueue[Callable[[], None]]()
        self._threads = 0
        self._spare = 0  # The idle threads, less the work that is queued.

    def start(self, work: Callable[[], None]) -> None:
        with self._lock:
            grows = self._spare <= 0 and self._threads < _MAX_THREADS
            self._threads, self._spare = self._threads + grows, self._spare + grows - 1
        self._queue.put(work)
        try:
            if grows:
                threading.Thread(target=self._serve, name="datapipe-fetch", daemon=True).start()
        except RuntimeError:  # The job's limit on threads is reached. Whoever waits for the work does it instead.
            with self._lock:
                self._threads, self._spare = self._threads - 1, self._spare - 1

    def _serve(self) -> None:
        while True:
            try:
                work = self._queue.get(timeout=_IDLE_SECONDS)
            except Empty:
                with self._lock:
                    if self._spare > 0:
                        self._threads, self._spare = self._threads - 1, self._spare - 1
                        return
                continue
            work()
            del work
            with self._lock:
                self._spare += 1


_POOL = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_POOL.reset)


def side_by_side(function: Callable[[T], U], items: Sequence[T], *, waits: bool) -> list[U]:
    """`list(map(function, items))`, with many calls at once if the storage `waits`. The first item's error is raised.

    The caller works too, so calls may nest, and go on even while the pool is full.
    """
    if not waits or len(items) < 2:
        return [function(item) for item in items]
    todo, results, errors = deque(enumerate(items)), list[Any]([None] * len(items)), dict[int, Exception]()
    finished, done = itertools.count(1), threading.Event()

    def work() -> None:
        while todo:
            try:
                place, item = todo.popleft()
            except IndexError:
                return
            try:
                if not errors or place < min(errors):
                    results[place] = function(item)
            except Exception as error:
                errors[place] = error
            finally:
                if next(finished) == len(items):
                    done.set()

    context = contextvars.copy_context()
    try:
        for _ in range(min(len(items), _AT_ONCE) - 1):
            _POOL.start(lambda: context.copy().run(work))
        work()
        done.wait()
    finally:
        todo.clear()
    if errors:
        raise errors[min(errors)]
    return results


class Background:
    """Runs calls on the pool in the order given, `width` at a time. They must not raise."""

    def __init__(self, width: int) -> None:
        self._free, self._todo, self._lock = width, deque[Callable[[], None]](), threading.Lock()

    def add(self, call: Callable[[], None]) -> None:
        with self._lock:
            self._todo.append(call)
            if not self._free:
                return
            self._free -= 1
        _POOL.start(self._drain)

    def _drain(self) -> None:
        while True:
            with self._lock:
                if not self._todo:
                    self._free += 1
                    return
                call = self._todo.popleft()
            call()
