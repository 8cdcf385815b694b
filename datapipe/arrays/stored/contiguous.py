"""Arrays stored as one run of bytes, read by offset with no library in between."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from datapipe.arrays.source import Array, Read, Selection, copy_selection
from datapipe.arrays.stored.chunked import Cell, ChunkedArray
from datapipe.arrays.stored.codecs import Codec
from datapipe.storage.location import Blob

_RANGE_BYTES = 1 << 14
_SMALL_SLAB = 1 << 15


class ContiguousArray(Array):
    """A row-major array at `offset` in `blob`, with dtype `stored` in the file's byte order."""

    def __init__(self, blob: Blob, offset: int, shape: Sequence[int], stored: np.dtype, **description: Any) -> None:
        super().__init__(shape, stored, **description)
        self._blob, self.offset, self.stored = blob, offset, stored
        blob.check_range(offset, offset + self.nbytes)

    @functools.cached_property
    def _ranges(self) -> "_RangeArray":
        return _RangeArray(self._blob, self.offset, self.shape, self.stored)

    def read(self, selection: Selection, out: np.ndarray) -> None:
        self.read_many([(selection, out)])

    def mapped(self) -> np.ndarray | None:
        buffer = self._blob.mapped()
        return None if buffer is None else np.ndarray(self.shape, self.stored, buffer, self.offset)

    def read_many(self, reads: Sequence[Read]) -> None:
        if (values := self.mapped()) is None:
            return self._ranges.read_many(reads)
        for selection, out in reads:
            copy_selection(values, selection, out)

    def gather(self, depth: int, slabs: np.ndarray, out: np.ndarray, places: np.ndarray | None) -> None:
        if self.stored != self.dtype:
            return super().gather(depth, slabs, out, places)
        # Rows of bytes are always aligned, whatever the offset.
        rows = out.reshape(len(out), -1).view(np.uint8)
        width = rows.shape[1]
        if not depth and len(slabs) == 1:
            # A file that is read once is not worth mapping.
            return self._blob.read_into(self.offset, rows[0 if places is None else places[0]])
        buffer = self._blob.mapped()
        if buffer is None:
            return self._ranges.gather(depth, slabs, out, places)
        stored = np.ndarray((math.prod(self.shape[:depth]), width), np.uint8, buffer, self.offset)
        if places is None:
            stored.take(slabs, 0, rows, mode="clip")
        elif width < _SMALL_SLAB:
            rows[places] = stored.take(slabs, 0, mode="clip")
        else:
            for place, slab in zip(places.tolist(), slabs.tolist(), strict=True):
                rows[place] = stored[slab]


class _RangeArray(ChunkedArray):
    """The same bytes, cut into notional chunks, for storage that is read by range requests."""

    def __init__(self, blob: Blob, offset: int, shape: tuple[int, ...], stored: np.dtype) -> None:
        chunks, room = [], max(1, _RANGE_BYTES // stored.itemsize)
        for length in reversed(shape):
            chunks.append(max(1, min(length, room)))
            room //= max(1, length)
        super().__init__(shape, stored, chunks[::-1], Codec(), None)
        self._blob, self._offset = blob, offset
        self._at_once = 4096

    def _fetch(self, cells: Sequence[Cell]) -> list[Any]:
        corners = np.array(cells, np.int64).reshape(len(cells), self.ndim) * np.array(self.chunks, np.int64)
        strides = [math.prod(self.shape[axis + 1 :]) * self.dtype.itemsize for axis in range(self.ndim)]
        starts = (self._offset + corners @ np.array(strides, np.int64)).tolist()
        end = self._offset + self.nbytes
        pieces = self._blob.read_many([(start, min(start + self._chunk_bytes, end)) for start in starts])
        return [bytes(piece).ljust(self._chunk_bytes, b"\0") for piece in pieces]
