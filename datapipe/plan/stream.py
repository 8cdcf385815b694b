"""The plan for a stream: which worker reads which part, and how a saved position is reached by replay."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from datapipe.base.errors import DataError
from datapipe.plan.base import Batching, Cursor, Plan

_UNKNOWN_END = 2**53 - 1


class StreamPart(NamedTuple):
    """One worker's share of a stream: pass `number`, or with None an endless series of passes."""

    batching: Batching
    number: int | None
    part: int
    parts: int
    shuffle: bool


class StreamTask(NamedTuple):
    """Batch `number` of a part. A task with a negative number is empty."""

    part: StreamPart
    number: int
    padding: int = 0


class StreamPlan(Plan):
    """Workers take turns, and a position counts their turns. A worker whose part has ended gives an empty batch."""

    def __init__(self, batching: Batching, shuffle_buffer: int, shuffle: bool, workers: int) -> None:
        super().__init__(batching)
        self.workers, self._shuffle, self._buffer = max(1, workers), shuffle, shuffle_buffer
        if batching.world_size > 1 and batching.steps_per_epoch is None:
            raise DataError(
                "A stream has no length, so its ranks could run out at different steps and hang. Pass steps_per_epoch."
            )

    def __len__(self) -> int:
        if self.batching.steps_per_epoch is None:
            raise TypeError("A loader over a stream has no length unless steps_per_epoch is given.")
        return self.batching.steps_per_epoch

    def start(self, epoch: int) -> Cursor:
        steps = self.batching.steps_per_epoch
        return Cursor(epoch, 0, _UNKNOWN_END) if steps is None else Cursor(epoch, epoch * steps, (epoch + 1) * steps)

    def tasks(self, cursor: Cursor) -> Iterator[StreamTask]:
        number = cursor.epoch if self.batching.steps_per_epoch is None else None
        first, parts = self.batching.rank * self.workers, self.batching.world_size * self.workers
        # Backends deal tasks from worker 0 on, so empty ones lead up to the worker whose turn it is.
        for turn in range(cursor.position - cursor.position % self.workers, cursor.stop):
            batch, worker = divmod(turn, self.workers)
            part = StreamPart(self.batching, number, first + worker, parts, self._shuffle)
            yield StreamTask(part, batch if turn >= cursor.position else -1)

    def advance(self, cursor: Cursor, tasks: int) -> Cursor:
        position = max(cursor.position, cursor.position - cursor.position % self.workers + tasks)
        return cursor._replace(position=min(position, cursor.stop))

    def empty_epoch(self, epoch: int) -> DataError:
        """The error for a whole epoch that gave no batch."""
        size = self.batching.batch_size
        if not self.batching.drop_last:
            return DataError(f"The stream has no samples in epoch {epoch}. Check that it can be read more than once.")
        who, fewer = "the stream has", ""
        if self.workers > 1:
            who, fewer = (
                f"each of the {self.workers} workers batches its own share of the stream, and has",
                " or num_workers",
            )
        return DataError(
            f"drop_last=True leaves no batch: {who} fewer than {size} samples. Lower batch_size{fewer}, "
            "set steps_per_epoch, or pass drop_last=False."
        )

    def identity(self) -> dict[str, Any]:
        return {
            "order": {"kind": "stream", "shuffle_buffer": self._buffer if self._shuffle else None},
            "world_size": self.batching.world_size,
            "workers": self.workers,
            "batch_size": self.batching.batch_size,
            "steps_per_epoch": self.batching.steps_per_epoch,
        }
