"""Threads that each fill a whole batch."""

import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator
from queue import SimpleQueue
from typing import Any

import torch

from datapipe.backends.base import Backend
from datapipe.pipeline.job import Job, Loaded
from datapipe.sources.stream import StreamReader

_GRACE_SECONDS = 2.0


class _Slot:
    """A task and its outcome. It is a fraction of the cost of a Future, which matters at 5,000 batches a second."""

    __slots__ = ("done", "outcome", "task")

    def __init__(self, task: Any) -> None:
        self.task = task
        self.outcome: Any = None
        self.done = threading.Lock()
        self.done.acquire()


def _work(job: Job, queue: "SimpleQueue[_Slot | None]") -> None:
    if job.device is not None and job.device.type == "cuda":  # pragma: no cover - needs CUDA
        torch.cuda.set_device(job.device)  # Or pinning would start a context on GPU 0.
    while slot := queue.get():
        try:
            task = slot.task
            slot.outcome = None if task is None else job(task, alone=False)
        except BaseException as error:
            slot.outcome = error
        slot.done.release()
        del slot


class _Pool:
    """Daemon threads, so that a stuck read can't keep the process alive."""

    def __init__(self, job: Job, count: int) -> None:
        self.pid = os.getpid()
        self.pending: deque[_Slot] = deque()
        # A stream's part stays with one thread. Otherwise any free thread takes the next task.
        shared = None if isinstance(job.reader, StreamReader) else SimpleQueue[_Slot | None]()
        self.queues: list[SimpleQueue[_Slot | None]] = [shared or SimpleQueue() for _ in range(count)]
        self.threads = [
            threading.Thread(target=_work, args=(job, queue), name=f"datapipe-{number}", daemon=True)
            for number, queue in enumerate(self.queues)
        ]
        for thread in self.threads:
            thread.start()

    def cancel(self) -> None:
        for slot in self.pending:
            slot.task = slot.outcome = None

    def stop(self, grace: float = _GRACE_SECONDS) -> None:
        self.cancel()
        stop_threads(self.threads, self.queues, grace)


def stop_threads(threads: list[threading.Thread], queues: list[Any], grace: float = _GRACE_SECONDS) -> None:
    """Ask threads to end, through their queues, and wait for at most `grace` seconds in all."""
    for queue in queues:
        queue.put(None)
    deadline = time.monotonic() + grace
    for thread in threads:
        if thread is not threading.current_thread():
            thread.join(max(0, deadline - time.monotonic()))


class ThreadLoader(Backend):
    """Loads on threads, straight into the memory that the batch is delivered in.

    It is the fastest backend when reading releases the GIL, as the built-in readers' does.
    """

    name = "threads"
    _pool: _Pool | None = None

    def run(self, tasks: Iterator[Any]) -> Iterator[Loaded]:
        if not self.workers.count:
            yield from self.run_here(tasks)
            return
        pool = self._ready_pool()
        pending, queues = pool.pending, pool.queues
        try:
            for number, task in enumerate(tasks):
                pending.append(_Slot(task))
                queues[number % len(queues)].put(pending[-1])
                if len(pending) > self.workers.ahead:
                    yield self._next(pool)
            while pending:
                yield self._next(pool)
        finally:
            pool.cancel()

    def _ready_pool(self) -> _Pool:
        if self._pool is None or self._pool.pid != os.getpid():
            self._pool = _Pool(self.job, self.workers.count)
            self._stop = weakref.finalize(self, self._pool.stop)
        # Reads left over from an abandoned epoch must end before a reader hears of the next.
        while self._pool.pending:
            self._wait(self._pool)
        return self._pool

    def _wait(self, pool: _Pool) -> Any:
        if not pool.pending[0].done.acquire(timeout=self.workers.timeout or -1):
            self._stop.detach()
            pool.stop(grace=0)
            self._pool = None
            raise self.workers.timed_out()
        return pool.pending.popleft().outcome

    def _next(self, pool: _Pool) -> Loaded:
        outcome = self._wait(pool)
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    def close(self) -> None:
        if self._pool is not None:
            self._stop()
            self._pool = None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name not in ("_pool", "_stop")}
