"""Arrays stored as plain bytes, read by offset with no library in between."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from datapipe.arrays.boxes import Boxes
from datapipe.arrays.source import Array, Read, Selection, copy_selection
from datapipe.arrays.stored.chunked import Cell, ChunkedArray
from datapipe.arrays.stored.codecs import Codec
from datapipe.base.errors import DataError
from datapipe.base.gathering import scatter
from datapipe.storage.fetching import Needs
from datapipe.storage.location import Blob, Range

_RANGE_BYTES = 1 << 14


class ContiguousArray(Array):
    """A row-major array at `offset` in `blob`, with dtype `stored` in the file's byte order.

    Args:
        stride: The bytes from the start of `array[i]` to that of `array[i + 1]`, if other data lies between them.
        **description: As for `Array`.
    """

    def __init__(
        self,
        blob: Blob,
        offset: int,
        shape: Sequence[int],
        stored: np.dtype,
        *,
        stride: int | None = None,
        **description: Any,
    ) -> None:
        super().__init__(shape, stored, **description)
        self._blob, self.offset, self.stored = blob, offset, np.dtype(stored)
        self._strides: tuple[int, ...] | None = None
        self._end = offset + self.nbytes
        if stride is not None and self.ndim and self.nbytes:
            slab, *inner = _row_major_strides(self)
            if stride < slab:
                raise DataError(f"stride is {stride}, but each slab along axis 0 takes {slab} bytes.")
            if stride > slab:
                self._strides = (stride, *inner)
                self._end += (self.shape[0] - 1) * (stride - slab)
        blob.check_range(offset, self._end)

    @functools.cached_property
    def _ranges(self) -> "_RangeArray":
        return _RangeArray(self._blob, self.offset, self._end, self.shape, self.stored, self._strides)

    def read(self, selection: Selection, out: np.ndarray) -> None:
        self.read_many([(selection, out)])

    def mapped(self) -> np.ndarray | None:
        buffer = self._blob.mapped()
        return None if buffer is None else np.ndarray(self.shape, self.stored, buffer, self.offset, self._strides)

    def _plain_bytes(self) -> tuple[Blob, int] | None:
        return (self._blob, self.offset) if self.stored == self.dtype and not self._strides else None

    def read_many(self, reads: Sequence[Read]) -> None:
        if (values := self.mapped()) is None:
            return self._ranges.read_many(reads)
        for selection, out in reads:
            copy_selection(values, selection, out)

    def add_needs(self, boxes: Boxes | None, needs: Needs) -> None:
        if boxes is None and not self._strides:
            needs.add_ranges(self._blob, [(self.offset, self._end)])
        else:
            self._ranges.add_needs(boxes, needs)

    def gather(self, depth: int, slabs: np.ndarray, out: np.ndarray, places: np.ndarray | None) -> None:
        if self.stored != self.dtype or self._strides:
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
        else:
            scatter(stored, slabs, rows, places)


def _row_major_strides(array: Array) -> tuple[int, ...]:
    return tuple(math.prod(array.shape[axis + 1 :]) * array.dtype.itemsize for axis in range(array.ndim))


class _RangeArray(ChunkedArray):
    """The same bytes, cut into notional chunks, for storage that is read by range requests."""

    _worth_keeping = False

    def __init__(
        self,
        blob: Blob,
        offset: int,
        end: int,
        shape: tuple[int, ...],
        stored: np.dtype,
        strides: tuple[int, ...] | None,
    ) -> None:
        chunks, room = [], max(1, _RANGE_BYTES // stored.itemsize)
        for length in reversed(shape):
            chunks.append(max(1, min(length, room)))
            room //= max(1, length)
        if strides:
            chunks[-1] = 1  # A chunk is one run of bytes, so it can't reach into the next slab.
        super().__init__(shape, stored, chunks[::-1], Codec(), None)
        self._blob, self._offset, self._end = blob, offset, end
        self._strides = np.array(strides or _row_major_strides(self), np.int64)
        self.chunks_at_once = 4096

    def _ranges_of(self, cells: Sequence[Cell]) -> list[Range]:
        corners = np.array(cells, np.int64).reshape(len(cells), self.ndim) * np.array(self.chunks, np.int64)
        starts = (self._offset + corners @ self._strides).tolist()
        return [(start, min(start + self.chunk_bytes, self._end)) for start in starts]

    def _fetch(self, cells: Sequence[Cell]) -> list[Any]:
        return [bytes(piece).ljust(self.chunk_bytes, b"\0") for piece in self._blob.read_many(self._ranges_of(cells))]

    def _add_chunks(self, cells: Sequence[Cell], needs: Needs) -> None:
        needs.add_ranges(self._blob, self._ranges_of(cells))
