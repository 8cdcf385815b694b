"""Threads that fill batches from whole shards, which are read ahead of need."""

import contextlib
import dataclasses
import math
import os
import threading
import weakref
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import closing
from queue import SimpleQueue
from typing import Any

from datapipe.backends.base import Workers
from datapipe.backends.threads import ThreadLoader, stop_threads
from datapipe.base.batch import Batch, Stage
from datapipe.base.errors import DataError
from datapipe.base.options import integer
from datapipe.pipeline.job import Job, Loaded
from datapipe.plan.base import Plan, Task
from datapipe.plan.indexed import IndexedPlan
from datapipe.plan.order import Order, Sequential, WindowShuffle
from datapipe.sources.indexed import Reader

_LOOK_AHEAD_RATE = 8


class _Fetch:
    """A shard on its way into memory."""

    def __init__(self, shard: Any) -> None:
        self.shard, self.wanted, self.done = shard, True, threading.Event()

    def run(self) -> None:
        # A failure is met again, and reported with its sample, by the read that needs the shard.
        with contextlib.suppress(Exception):
            if self.wanted:
                self.shard.hold(self)
        self.done.set()
        if not self.wanted:
            self.shard.drop(self)

    def cancel(self) -> None:
        self.wanted = False
        if self.done.is_set():
            self.shard.drop(self)


def _fetch_forever(queue: "SimpleQueue[_Fetch | None]") -> None:
    while fetch := queue.get():
        fetch.run()


class _Shelf:
    """The shards in memory. One that no planned task needs stays until its room is wanted."""

    def __init__(self, threads: int) -> None:
        self.pid = os.getpid()
        self.fetches: dict[Any, _Fetch] = {}
        self.uses: Counter[Any] = Counter()
        self._queue: SimpleQueue[_Fetch | None] = SimpleQueue()
        self._threads = [
            threading.Thread(target=_fetch_forever, args=(self._queue,), name="datapipe-shards", daemon=True)
            for _ in range(threads)
        ]
        for thread in self._threads:
            thread.start()

    def reserve(self, shards: list[Any], room: int) -> list[_Fetch] | None:
        """Start reading what is missing of `shards`, unless that needs more than `room` and can wait."""
        missing = [shard for shard in shards if shard not in self.fetches]
        if missing:
            if self.uses and len(self.uses.keys() | shards) > room:
                return None
            idle = [shard for shard in self.fetches if shard not in self.uses and shard not in shards]
            for shard in idle[: max(0, len(self.fetches) + len(missing) - room)]:
                self.fetches.pop(shard).cancel()
            for shard in missing:
                self.fetches[shard] = _Fetch(shard)
                self._queue.put(self.fetches[shard])
        self.uses.update(shards)
        return [self.fetches[shard] for shard in shards]

    def release(self, fetches: list[_Fetch]) -> None:
        for fetch in fetches:
            self.uses[fetch.shard] -= 1
            if not self.uses[fetch.shard]:
                del self.uses[fetch.shard]

    def stop(self) -> None:
        for fetch in self.fetches.values():
            fetch.cancel()
        stop_threads(self._threads, [self._queue] * len(self._threads))


class _ReservedTask(Task):
    fetches: list[_Fetch]


class _AwaitShards(Stage):
    """Holds a batch back until its shards are in memory, so that none of its bytes is read twice."""

    kind = "read"

    def run(self, batch: Batch) -> None:
        for fetch in batch.task.fetches if isinstance(batch.task, _ReservedTask) else ():
            if not fetch.done.is_set():
                fetch.done.wait()


class TensorShardsLoader(ThreadLoader):
    """Reads tensor shards whole and in sequence, a window at a time, and fills batches from memory.

    An order that jumps between all shards (`Shuffle`, `Weighted`, a sampler) has no windows, so there it reads only
    each sample's bytes.

    Args:
        shards_per_window: The window of `shuffle=True`. The default is 6, or an explicit order's own.
        prefetch_windows: The windows read ahead of the one in use.
        prefetch_workers: The threads that read shards.
    """

    name = "shards"
    _shelf: _Shelf | None = None

    def __init__(
        self, shards_per_window: int | None = None, prefetch_windows: int = 2, prefetch_workers: int = 2
    ) -> None:
        self.shards_per_window = None if shards_per_window is None else integer("shards_per_window", shards_per_window)
        self.prefetch_windows = integer("prefetch_windows", prefetch_windows, 0)
        self.prefetch_workers = integer("prefetch_workers", prefetch_workers)

    def order(self, order: Order, explicit: bool) -> Order:
        size = self.shards_per_window
        if size is None or isinstance(order, Sequential):
            return order
        if isinstance(order, WindowShuffle) and (not explicit or order.shards_per_window == size):
            return dataclasses.replace(order, shards_per_window=size)
        raise DataError(
            f"TensorShardsLoader(shards_per_window={size}) contradicts the order {order}. Set it in one place."
        )

    def open(self, job: Job, workers: Workers, plan: Plan | None = None) -> None:
        if not (isinstance(job.reader, Reader) and job.reader._has_shards):
            raise DataError(
                f'The "shards" backend reads tensor shards, not a {type(job.reader).__name__}. Make them with '
                'write_shards, or use backend="auto".'
            )
        super().open(job.with_stages([_AwaitShards(), *job.stages]), workers, plan)

    def _room(self) -> int:
        """How many shards may be in memory, or 0 if the order has no windows."""
        plan = self.plan
        order = plan.order if isinstance(plan, IndexedPlan) else None
        if plan is None or not isinstance(order, WindowShuffle | Sequential):
            return 0
        if isinstance(order, Sequential):
            return (self.shards_per_window or 6) * (1 + self.prefetch_windows)
        lanes = order.lanes or 1
        own_lanes = lanes // math.gcd(lanes, plan.batching.world_size)
        return order.shards_per_window * own_lanes * (1 + self.prefetch_windows)

    def run(self, tasks: Iterator[Task]) -> Iterator[Loaded]:
        if not (room := self._room()):
            yield from super().run(tasks)
            return
        if self._shelf is None or self._shelf.pid != os.getpid():  # A fork leaves the threads behind.
            self._shelf = _Shelf(self.prefetch_workers)
            self._clear_shelf = weakref.finalize(self, self._shelf.stop)
        shelf = self._shelf
        shelf.uses.clear()
        running: deque[list[_Fetch]] = deque()
        with closing(super().run(self._read_ahead(tasks, shelf, room, running))) as results:  # type: ignore[type-var]
            for loaded in results:
                shelf.release(running.popleft())
                yield loaded

    def _read_ahead(self, tasks: Iterator[Task], shelf: _Shelf, room: int, running: deque[Any]) -> Iterator[Any]:
        """Each task with its shards' fetches, having reserved for as many later tasks as there is room for."""
        reader: Any = self.job.reader
        reserved: deque[_ReservedTask] = deque()

        def started() -> _ReservedTask:
            running.append(reserved[0].fetches)
            return reserved.popleft()

        for number, task in enumerate(tasks):
            shards = reader._shards_holding(task.keys.indices)
            # With nothing reserved, the next task must go ahead even if tasks in flight fill the room.
            while (
                fetches := shelf.reserve(shards, room if reserved else max(room, len(shelf.uses.keys() | shards)))
            ) is None:
                yield started()
            reserved.append(_ReservedTask(*task))
            reserved[-1].fetches = fetches
            # Look ahead gradually, so that the first batch does not wait for the plan of several windows.
            if number % _LOOK_AHEAD_RATE == 0:
                yield started()
        while reserved:
            yield started()

    def close(self) -> None:
        if self._shelf is not None:
            self._clear_shelf()
            self._shelf = None
        super().close()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name not in ("_shelf", "_clear_shelf")}

    def __repr__(self) -> str:
        return (
            f"TensorShardsLoader(shards_per_window={self.shards_per_window}, prefetch_windows={self.prefetch_windows}, "
            f"prefetch_workers={self.prefetch_workers})"
        )
