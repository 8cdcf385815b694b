"""Arrays stored as a grid of chunks. A batch fetches and decodes each chunk that it touches once."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from datapipe.arrays.boxes import Boxes
from datapipe.arrays.source import Array, Read, Selection, copy_selection
from datapipe.arrays.stored.codecs import Codec
from datapipe.arrays.stored.kept import KEPT, Cell, ChunkNeeds
from datapipe.base.errors import DataError, describe
from datapipe.base.limits import check_decoded_size
from datapipe.storage.fetching import Needs

_FETCHED_BYTES = 64 << 20
_FETCHED_CHUNKS = 256
_CACHED_BYTES = 1 << 19


class ChunkedArray(Array):
    """A subclass says where the chunks are, through `_fetch`.

    Args:
        stored: The dtype in the file's byte order.
        fill: The value of chunks that were never written. With None, such a chunk is an error.
        axis_order: The axes in the order in which a chunk stores them, if that is not row-major.
    """

    chunks: tuple[int, ...]
    _worth_keeping = True

    def __init__(
        self,
        shape: Sequence[int],
        stored: np.dtype,
        chunks: Sequence[int],
        codec: Codec,
        fill: Any,
        axis_order: Sequence[int] | None = None,
        **description: Any,
    ) -> None:
        super().__init__(shape, stored, chunks=chunks, **description)
        self._stored, self._codec, self._fill = stored, codec, fill
        self._axis_order = tuple(range(self.ndim) if axis_order is None else axis_order)
        self._plain = stored.isnative and self._axis_order == tuple(range(self.ndim))
        self.chunk_bytes = math.prod(self.chunks) * stored.itemsize
        self.chunks_at_once = min(_FETCHED_CHUNKS, max(1, _FETCHED_BYTES // max(1, self.chunk_bytes)))
        self.grid = tuple(-(-length // chunk) for length, chunk in zip(self.shape, self.chunks, strict=True))
        check_decoded_size(self.chunk_bytes, "one chunk")

    @abstractmethod
    def _fetch(self, cells: Sequence[Cell]) -> list[Any]:
        """For each cell of the grid: its stored bytes, or its decoded values as an array, or None if it is absent."""

    def _add_chunks(self, cells: Sequence[Cell], needs: Needs) -> None:
        """Optional: add to `needs` what `_fetch` would read."""

    def add_needs(self, boxes: Boxes | None, needs: Needs) -> None:
        if not (cells := list(map(tuple, (boxes or Boxes.whole(self.shape)).cells(self.chunks).tolist()))):
            return
        if isinstance(needs, ChunkNeeds) and self._worth_keeping:
            needs.chunks.append((self, cells))
        else:
            self._add_chunks(cells, needs)

    def _fetched(self, cells: Sequence[Cell]) -> Iterator[Any]:
        count = self.chunks_at_once
        if self._fetches_singly():  # Bytes decode fastest while they are still in the processor's cache.
            count = min(count, max(1, _CACHED_BYTES // max(1, self.chunk_bytes)))
        for first in range(0, len(cells), count):
            yield from self._fetch(cells[first : first + count])

    def _fetches_singly(self) -> bool:
        """Whether fetching many chunks at once would save no time."""
        return False

    def decode_chunks(self, cells: Sequence[Cell]) -> Iterator[np.ndarray]:
        for cell, data in zip(cells, self._fetched(cells), strict=True):
            yield self._decoded(cell, data, None)

    def is_kept(self) -> bool:
        return (kept := KEPT.get()) is not None and self in kept

    def read(self, selection: Selection, out: np.ndarray) -> None:
        self.read_many([(selection, out)])

    def read_many(self, reads: Sequence[Read]) -> None:
        uses: dict[Cell, list[Read]] = {}
        for selection, out in reads:
            if found := _in_one_chunk(selection, self.chunks):
                uses.setdefault(found[0], []).append((found[1], out))
                continue
            for parts in itertools.product(*map(_by_chunk, selection, self.chunks)):
                cell, within, target = zip(*parts, strict=True)
                uses.setdefault(cell, []).append((within, out[(*target, ...)]))
        if (kept := KEPT.get()) is not None:
            for cell, values in kept.values(self, uses).items():
                for within, out in uses.pop(cell):
                    copy_selection(values, within, out)
        for (cell, wanted), data in zip(uses.items(), self._fetched(list(uses)), strict=True):
            out = wanted[0][1]
            direct = self._plain and out.shape == self.chunks and out.flags.c_contiguous
            values = self._decoded(cell, data, out.reshape(-1).view(np.uint8) if direct else None)
            for within, out in wanted[direct:]:
                copy_selection(values, within, out)

    def gather(self, depth: int, slabs: np.ndarray, out: np.ndarray, places: np.ndarray | None) -> None:
        if not (depth and self._plain and self.chunks == (1,) * depth + self.shape[depth:]) or self.is_kept():
            return super().gather(depth, slabs, out, places)
        rows, rest = out.reshape(len(out), -1).view(np.uint8), [[0] * len(slabs)] * (self.ndim - depth)
        cells = list(zip(*(axis.tolist() for axis in np.unravel_index(slabs, self.shape[:depth])), *rest, strict=True))
        targets = range(len(out)) if places is None else places.tolist()
        firsts = dict(zip(reversed(cells), reversed(targets), strict=True))
        fetched: Iterable[Any]
        if places is None and len(firsts) == len(cells) <= self.chunks_at_once:
            distinct, fetched = cells, self._fetch(cells)
            if self._codec.decode_rows(fetched, rows):
                return
        else:
            distinct = list(dict.fromkeys(cells))
            fetched = self._fetched(distinct)
        for cell, data in zip(distinct, fetched, strict=True):
            self._decoded(cell, data, rows[firsts[cell]])
        for cell, place in zip(cells, targets, strict=True):
            if place != firsts[cell]:
                rows[place] = rows[firsts[cell]]

    def _decoded(self, cell: Cell, data: Any, into: np.ndarray | None) -> np.ndarray:
        """The chunk's values. `into`, a flat uint8 array, receives them too."""
        if data is None:
            if self._fill is None:
                raise DataError(
                    f"chunk {cell} is missing. Copy the store again or, if chunks that hold only the fill value were "
                    'left unwritten, pass missing_chunks="fill".'
                )
            data = np.broadcast_to(np.asarray(self._fill, self.dtype), self.chunks)
        if isinstance(data, np.ndarray):
            if into is not None:
                into.view(self.dtype).reshape(self.chunks)[...] = data
            return data
        try:
            raw = self._codec.decode(data, self.chunk_bytes, into)
        except Exception as error:
            raise DataError(f"chunk {cell} is damaged ({describe(error)}). Copy or write the file again.") from error
        if self._plain:
            return np.ndarray(self.chunks, self._stored, raw)
        values = np.ndarray([self.chunks[axis] for axis in self._axis_order], self._stored, raw)
        return values.transpose(np.argsort(self._axis_order).tolist())


def _in_one_chunk(selection: Selection, chunks: tuple[int, ...]) -> tuple[Cell, Selection] | None:
    """The chunk that holds all of a selection, if one does, and the selection within it."""
    cell, within = [], []
    for axis, rows in enumerate(selection):
        listed = type(rows) is not slice
        if listed and not len(rows):
            return None
        start, stop = (int(rows[0]), int(rows[-1]) + 1) if listed else (rows.start, rows.stop)
        number = start // chunks[axis]
        base = number * chunks[axis]
        if not start < stop <= base + chunks[axis]:
            return None
        cell.append(number)
        within.append(rows if not base else rows - base if listed else slice(start - base, stop - base))
    return tuple(cell), tuple(within)


def _by_chunk(rows: Any, chunk: int) -> list[tuple[int, Any, slice]]:
    """Along one axis: each chunk that `rows` touches, the rows within it, and where they go in the result."""
    parts = []
    if isinstance(rows, slice):
        for number in range(rows.start // chunk, (rows.stop - 1) // chunk + 1):
            base = number * chunk
            low, high = max(rows.start, base), min(rows.stop, base + chunk)
            parts.append((number, slice(low - base, high - base), slice(low - rows.start, high - rows.start)))
        return parts
    numbers, within = np.divmod(rows, chunk)
    edges = [0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(rows)]
    return [(int(numbers[low]), within[low:high], slice(low, high)) for low, high in itertools.pairwise(edges)]
