"""Where a Zarr array's chunks lie: each under a key of its own, or within shards."""

import contextlib
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from datapipe.arrays import ChunkedArray
from datapipe.arrays.stored.chunked import Cell
from datapipe.arrays.stored.codecs import checked
from datapipe.base.errors import DataError
from datapipe.base.limits import check_header_size
from datapipe.base.locks import ForkSafeLock
from datapipe.readers.zarr.stores import Store
from datapipe.storage.fetching import Needs, read_items
from datapipe.storage.handles import DECODED, Handle
from datapipe.storage.location import Piece
from datapipe.storage.waiting import side_by_side

_ABSENT = 2**64 - 1


class Chunks(ChunkedArray):
    def __init__(self, store: Store, key: Callable[[Cell], str], *args: Any, **description: Any) -> None:
        super().__init__(*args, **description)
        self._store, self._key = store, key

    def _fetch(self, cells: Sequence[Cell]) -> list[Any]:
        return self._store.fetch([(self._key(cell), None, None) for cell in cells])

    def _fetches_singly(self) -> bool:
        return self._store.is_on_disk

    def _add_chunks(self, cells: Sequence[Cell], needs: Needs) -> None:
        self._store.add_needs([(self._key(cell), None, None) for cell in cells], self.chunk_bytes, needs)


class ShardedChunks(Chunks):
    def __init__(
        self,
        store: Store,
        key: Callable[[Cell], str],
        shard: list[int],
        sharding: dict[str, Any],
        *args: Any,
        **rest: Any,
    ) -> None:
        super().__init__(store, key, *args, **rest)
        self._per_shard = tuple(length // chunk for length, chunk in zip(shard, self.chunks, strict=True))
        self._checksum = len(sharding["index_codecs"]) == 2
        self._index_bytes = size = 16 * math.prod(self._per_shard) + 4 * self._checksum
        self._index_range: tuple[int, int | None]
        self._index_range = (0, size) if sharding.get("index_location") == "start" else (-size, None)
        check_header_size(size, "a shard's index")
        self._kept: dict[str, Handle[Any]] = {}
        """For each shard, its stamp and its index."""
        self._reading_indexes = ForkSafeLock()

    def _fetches_singly(self) -> bool:
        return False  # Each fetch opens its shards and checks their indexes.

    def _index(self, key: str, data: Any) -> np.ndarray:
        try:
            if len(data) != self._index_bytes:
                raise ValueError("it is cut short")
            return np.frombuffer(checked(data) if self._checksum else data, "<u8").reshape(*self._per_shard, 2)
        except ValueError as error:
            raise DataError(f"the index of shard {key} is damaged: {error}. Copy or write the store again.") from error

    def _stamp(self, key: str) -> Any:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return (watched := self._store.watch(key)) and watched.stamp()
        return "absent"

    def _stamps(self, keys: Iterable[str]) -> dict[str, Any]:
        distinct, waits = list(dict.fromkeys(keys)), self.watch is not None and self._store.location.waits
        return dict(zip(distinct, side_by_side(self._stamp, distinct, waits=waits), strict=True))

    def _indexes(self, wanted: dict[str, list[Cell]], stamps: dict[str, Any]) -> dict[str, np.ndarray | None]:
        """The index of each shard in which cells are wanted, which is read once. An absent shard has None."""

        def kept() -> dict[str, np.ndarray | None]:
            found = {}
            for key, cells in wanted.items() if self._store.shows_changes else ():
                if not (known := key in self._kept and self._kept[key].value) or known[0] != stamps[key]:
                    continue
                # A server has no stamp. It shows a change in its replies, and an absent chunk would need none.
                if stamps[key] or (known[1] is not None and all(known[1][cell][0] != _ABSENT for cell in cells)):
                    found[key] = known[1]
            return found

        if len(indexes := kept()) == len(wanted):
            return indexes
        with self._reading_indexes:
            indexes = kept()
            new = [key for key in wanted if key not in indexes]
            for key, data in zip(new, self._store.fetch([(key, *self._index_range) for key in new]), strict=True):
                indexes[key] = None if data is None else self._index(key, data)
                if key not in self._kept:
                    self._kept[key] = Handle(tuple, DECODED, self._index_bytes)
                self._kept[key].set((stamps[key], indexes[key]))
        return indexes

    def _pieces(self, cells: Sequence[Cell]) -> dict[int, tuple[Piece, Any]]:
        """Where each cell that was written lies, and in which version of its shard, by its place in `cells`."""
        shards, within = np.divmod(np.array(cells, np.int64), np.array(self._per_shard, np.int64))
        places = [
            (self._key(tuple(shard)), tuple(cell)) for shard, cell in zip(shards.tolist(), within.tolist(), strict=True)
        ]
        wanted, pieces = dict[str, list[Cell]](), dict[int, tuple[Piece, Any]]()
        for key, cell in places:
            wanted.setdefault(key, []).append(cell)
        indexes = self._indexes(wanted, stamps := self._stamps(wanted))
        for place, (key, cell) in enumerate(places):
            start, size = (_ABSENT, _ABSENT) if (index := indexes[key]) is None else index[cell].tolist()
            if (start, size) != (_ABSENT, _ABSENT):
                pieces[place] = (key, start, start + size), stamps[key]
        return pieces

    def _read(self, pieces: Sequence[tuple[Piece, Any]]) -> list[Any]:
        found = self._store.fetch([piece for piece, _ in pieces])
        # NFS may give an old stamp until the file is opened, so only one from after the read vouches for the offsets.
        stamps = self._stamps(key for (key, _, _), _ in pieces)
        for key in (key for (key, _, _), stamp in pieces if stamps[key] != stamp):
            raise DataError(f"shard {key} changed while it was being read. Read the store once it is complete.")
        return found

    def _fetch(self, cells: Sequence[Cell]) -> list[Any]:
        pieces = self._pieces(cells)
        # A shard that vanishes after its index was read is damage, not an unwritten chunk.
        stored = read_items(self._read, list(pieces.values()))
        found = {place: data or b"" for place, data in zip(pieces, stored, strict=True)}
        return [found.get(place) for place in range(len(cells))]

    def _add_chunks(self, cells: Sequence[Cell], needs: Needs) -> None:
        needs.add_items(self._read, list(self._pieces(cells).values()), self.chunk_bytes)
        needs.waited |= self._store.location.waits

    def close(self) -> None:
        for handle in list(self._kept.values()):
            handle.close()
