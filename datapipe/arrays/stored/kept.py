"""Decoded chunks that many batches share. Each is decoded once, by whichever thread wants it first."""

import threading
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from typing import Protocol

import numpy as np

from datapipe.storage.fetching import Needs

Cell = tuple[int, ...]


class Decodable(Protocol):
    chunk_bytes: int
    chunks_at_once: int

    def decode_chunks(self, cells: Sequence[Cell]) -> Iterable[np.ndarray]: ...


class ChunkNeeds(Needs):
    """Needs that list the chunks apart, and so leave their bytes unfetched."""

    def __init__(self, room: int) -> None:
        super().__init__(room)
        self.chunks: list[tuple[Decodable, Sequence[Cell]]] = []


class _Kept:
    __slots__ = ("loading", "until", "values")

    def __init__(self, until: int) -> None:
        self.until, self.loading = until, threading.Lock()
        self.values: np.ndarray | None = None


class KeptChunks:
    """Holds only the chunks that it was told to `keep`. Any thread may read, while one at a time keeps and drops."""

    def __init__(self) -> None:
        self._arrays: dict[Decodable, dict[Cell, _Kept]] = {}
        self.nbytes = 0
        """Of all that have their room, whether or not they are decoded yet."""

    def __contains__(self, array: Decodable) -> bool:
        return array in self._arrays

    def extend(self, array: Decodable, cell: Cell, until: int) -> bool:
        """If the chunk is kept already, keep it to step `until` at least."""
        if (kept := self._arrays.get(array, {}).get(cell)) is not None:
            kept.until = max(kept.until, until)
        return kept is not None

    def keep(self, array: Decodable, cell: Cell, until: int) -> None:
        self._arrays.setdefault(array, {})[cell] = _Kept(until)
        self.nbytes += array.chunk_bytes

    def drop_before(self, step: float) -> None:
        for array, chunks in list(self._arrays.items()):
            for cell in [cell for cell, kept in chunks.items() if kept.until < step]:
                del chunks[cell]
                self.nbytes -= array.chunk_bytes
            if not chunks:
                del self._arrays[array]

    def values(self, array: Decodable, cells: Iterable[Cell], *, wait: bool = True) -> dict[Cell, np.ndarray]:
        """Those of the chunks that are kept. Without `wait`, those that another thread is decoding are left out."""
        chunks = self._arrays.get(array, {})
        found = {cell: kept for cell in cells if (kept := chunks.get(cell))}
        while missing := [cell for cell, kept in found.items() if kept.values is None]:
            if self._decode_some(array, {cell: found[cell] for cell in missing}):
                continue
            if not wait:
                break
            # No lock is held here, so threads can't wait for each other in a ring. If the other fails, this one tries.
            with found[missing[0]].loading:
                pass
        return {cell: kept.values for cell, kept in found.items() if kept.values is not None}

    def _decode_some(self, array: Decodable, missing: dict[Cell, _Kept]) -> bool:
        """False if other threads are at all of them."""
        claimed: dict[Cell, _Kept] = {}
        try:
            for cell, kept in missing.items():
                if len(claimed) < array.chunks_at_once and kept.loading.acquire(blocking=False):
                    claimed[cell] = kept
            progress, cells = bool(claimed), [cell for cell, kept in claimed.items() if kept.values is None]
            for cell, values in zip(cells, array.decode_chunks(cells), strict=True):
                claimed[cell].values = values
                claimed.pop(cell).loading.release()
            return progress
        finally:
            for kept in claimed.values():
                kept.loading.release()


KEPT: ContextVar[KeptChunks | None] = ContextVar("datapipe kept chunks", default=None)
"""Those that serve the batch which is being read."""
