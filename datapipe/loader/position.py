"""Where a loader stands, as a value that needs no data and no plan."""

from collections.abc import Callable
from typing import NamedTuple

from datapipe.plan.base import Cursor


class Position(NamedTuple):
    """Each method that stands for an event returns the position after it."""

    cursor: Cursor
    """Where the batches handed over have got to. It is all that a state saves."""
    upcoming: Cursor | None
    """Where the next iteration starts. None is the start of the epoch after the cursor's."""
    restored: Cursor | None = None
    """The place that was loaded from a state, for as long as choosing its epoch may lead back to it."""
    resumed: bool = False
    """Whether the latest iteration started from `restored`."""
    batches: int = 0
    """How many have been handed over since the latest iteration started, or the latest jump."""
    loads: int = 0
    """How many states have been loaded, so that whoever keeps a count of epochs can tell that it is stale."""

    @classmethod
    def at(cls, cursor: Cursor) -> "Position":
        return cls(cursor, upcoming=cursor)

    @property
    def epoch(self) -> int:
        """The epoch of the next batch after the cursor."""
        return self.cursor.epoch + self.cursor.finished

    @property
    def waiting(self) -> Cursor | None:
        """The restored place, if no iteration has started from it yet."""
        return None if self.resumed else self.restored

    def after_load(self, cursor: Cursor) -> "Position":
        return Position(cursor, None if cursor.finished else cursor, restored=cursor, loads=self.loads + 1)

    def forgetting(self) -> "Position":
        """The restored place is of no more use, so that choosing any epoch starts it."""
        return self._replace(restored=None)

    def with_epoch(self, start: Cursor) -> "Position":
        """The epoch that begins at `start` is chosen. It carries on from a restored place that lies in it."""
        restored = self.restored
        if restored is None or not self._keeps(restored, start.epoch):
            return Position(start, start, loads=self.loads)
        cursor = restored if start.epoch == restored.epoch else start
        return Position(cursor, cursor, restored, loads=self.loads)

    def _keeps(self, restored: Cursor, epoch: int) -> bool:
        if self.resumed:
            return epoch == restored.epoch == self.epoch  # Looking at a batch must not lose the restored place.
        return restored.epoch <= epoch <= restored.epoch + restored.finished

    def discarded_by(self, epoch: int) -> Cursor | None:
        """The unused progress from a state that choosing `epoch` would throw away."""
        waiting = self.waiting
        progress = waiting is not None and (waiting.epoch or waiting.position) and not self._keeps(waiting, epoch)
        return waiting if progress else None

    def iterating(self, start_of: Callable[[int], Cursor]) -> "Position":
        """An iteration starts, from the cursor of the result. `start_of` gives the start of an epoch."""
        cursor = self.upcoming or start_of(self.cursor.epoch + 1)
        resumed = cursor == self.waiting
        return Position(cursor, None, cursor if resumed else None, resumed, loads=self.loads)

    def after_batch(self, cursor: Cursor) -> "Position":
        return self._replace(cursor=cursor, batches=self.batches + 1)

    def exhausted(self) -> "Position":
        """The iteration ran out. An epoch that was chosen during it stays chosen."""
        return self if self.upcoming else self._replace(cursor=self.cursor.at_end())
