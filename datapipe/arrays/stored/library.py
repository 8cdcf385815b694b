"""Arrays whose chunks a format's own library decodes. They can be kept between batches like any others."""

import functools
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from datapipe.arrays.boxes import Boxes
from datapipe.arrays.source import Array, Read, Selection
from datapipe.arrays.stored.chunked import ChunkedArray
from datapipe.arrays.stored.codecs import Codec
from datapipe.arrays.stored.kept import KEPT, Cell, ChunkNeeds
from datapipe.storage.fetching import Needs


class LibraryDecoded(Array):
    """A subclass defines `read_by_library`."""

    @abstractmethod
    def read_by_library(self, reads: Sequence[Read]) -> None: ...

    @functools.cached_property
    def _by_chunks(self) -> ChunkedArray | None:
        plain = self.chunks and len(self.chunks) == self.ndim and not self.dtype.hasobject
        return _LibraryChunks(self) if plain else None

    def read(self, selection: Selection, out: np.ndarray) -> None:
        self.read_many([(selection, out)])

    def read_many(self, reads: Sequence[Read]) -> None:
        if KEPT.get() is not None and (chunks := self._by_chunks) is not None and chunks.is_kept():
            chunks.read_many(reads)
        else:
            self.read_by_library(reads)

    def add_needs(self, boxes: Boxes | None, needs: Needs) -> None:
        if isinstance(needs, ChunkNeeds) and self._by_chunks is not None:
            self._by_chunks.add_needs(boxes, needs)


class _LibraryChunks(ChunkedArray):
    def __init__(self, array: LibraryDecoded) -> None:
        assert array.chunks is not None
        super().__init__(array.shape, array.dtype, array.chunks, Codec(), None)
        self._array = array

    def _fetch(self, cells: Sequence[Cell]) -> list[Any]:
        chunks, reads = [np.zeros(self.chunks, self.dtype) for _ in cells], []
        for cell, values in zip(cells, chunks, strict=True):
            axes = zip(cell, self.chunks, self.shape, strict=True)
            region = tuple(slice(number * size, min((number + 1) * size, length)) for number, size, length in axes)
            reads.append((region, values[tuple(slice(rows.stop - rows.start) for rows in region)]))
        self._array.read_by_library(reads)
        return chunks
