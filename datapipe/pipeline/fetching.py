"""The first two steps of a read, which find a batch's bytes and get them, and the rule for when they pay."""

import contextlib
import time
from collections.abc import Hashable

from datapipe.base.rng import BatchKeys
from datapipe.sources.indexed import Reader
from datapipe.storage import mounts
from datapipe.storage.fetching import Fetched, Needs

_LOOK_EVERY = 0.1
_CALM_BATCHES = 16


class Fetcher:
    """Fetching costs about as much as copying a batch from the page cache, so it is done only while storage waits.

    It starts when a look, every tenth of a second, finds bytes that are not at hand, and ends after 16 batches that had
    nothing to wait for. On this machine's own disks even the look is saved, unless the process has read from them.

    Attributes:
        largest: The most bytes that a batch has needed, and `most_files` the most files.
    """

    def __init__(self, reader: Reader) -> None:
        self._reader, self._misses, self._next_look, self._patience = reader, mounts.cache_misses(), 0.0, 0
        self.largest = self.most_files = 0

    @property
    def is_waiting(self) -> bool:
        return self._patience > 0

    def is_due(self) -> bool:
        """Whether the batch that is about to be read should be fetched first."""
        if self._patience > 0:
            return True
        if (now := time.monotonic()) < self._next_look or not self._reader.thread_safe:
            return False
        before, self._misses, self._next_look = self._misses, mounts.cache_misses(), now + _LOOK_EVERY
        return self._misses != before or self._reader._storage_waits

    def fetch(self, keys: BatchKeys, room: int) -> tuple[Fetched, bool]:
        """Up to `room` of the batch's bytes, and whether they had to be waited for."""
        needs, before = Needs(room), mounts.cache_misses()
        with contextlib.suppress(Exception):  # The read meets it again, and names the sample.
            self._reader._add_needs(keys, needs)
        fetched = needs.fetch()
        waited = needs.waited or (needs.wanted > 0 and mounts.cache_misses() != before)
        self._patience = _CALM_BATCHES if waited else self._patience - 1
        self.largest, self.most_files = max(self.largest, needs.wanted), max(self.most_files, needs.files)
        return fetched, waited


class BatchBytes:
    """One batch's bytes, as something to read ahead. Unlike a shard, they serve no other batch."""

    def __init__(self, fetcher: Fetcher, keys: BatchKeys, room: int) -> None:
        self._fetcher, self._keys, self._room = fetcher, keys, room
        self.fetched: Fetched = {}
        self.waited = False

    def hold(self, holder: Hashable) -> None:
        self.fetched, self.waited = self._fetcher.fetch(self._keys, self._room)

    def drop(self, holder: Hashable) -> None:
        self.fetched = {}
