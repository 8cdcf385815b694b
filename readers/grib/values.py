"""A field as an array whose chunks are messages."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from datapipe.arrays import Blob, ChunkedArray, Codec
from datapipe.arrays.stored.chunked import Cell
from datapipe.base.errors import DataError
from datapipe.readers.grib import codes
from datapipe.readers.grib.framing import check_packing
from datapipe.readers.grib.grid import axes_of
from datapipe.readers.grib.index import GribIndex
from datapipe.storage.fetching import Needs

ABSENT = -1


class MessageArray(ChunkedArray):
    """`table` has the number of the message, or `ABSENT`, for each place along the axes before the grid's."""

    def __init__(self, name: str, blob: Blob, index: GribIndex, table: np.ndarray, **description: Any) -> None:
        self._name, self._blob, self._index, self._table = name, blob, index, table
        numbers = np.unique(index.messages["grid"][table[table != ABSENT]]).tolist()
        self._axes = {number: axes_of(index.grid(number)) for number in numbers}
        shape = self._axes[numbers[0]].shape
        chunks = (1,) * table.ndim + shape
        super().__init__(
            table.shape + shape, np.dtype(np.float32), chunks, Codec(), None, compression="grib", **description
        )

    def _numbers(self, cells: Sequence[Cell]) -> list[int]:
        return [int(self._table[cell[: self._table.ndim]]) for cell in cells]

    def _fetch(self, cells: Sequence[Cell]) -> list[Any]:
        if ABSENT in (numbers := self._numbers(cells)):
            place = zip(self.dims, cells[numbers.index(ABSENT)][: self._table.ndim], strict=False)
            raise DataError(
                f"{self._name!r} has no message at index {', '.join(f'{at} of {dim}' for dim, at in place)}. Leave "
                "that time out with select, or read samples or windows along time, which pass over it."
            )
        return list(map(self._values, numbers, self._index.read(self._blob, numbers)))

    def _values(self, number: int, message: bytes) -> np.ndarray:
        axes = self._axes[self._index.messages["grid"][number]]
        try:
            check_packing(message)
            return axes.arrange(codes.read_values(message)).reshape(self.chunks)
        except DataError as error:
            raise DataError(
                f"the message at byte {self._index.offset(number)} can't be decoded ({error}). "
                "Copy or write the file again."
            ) from None

    def _add_chunks(self, cells: Sequence[Cell], needs: Needs) -> None:
        numbers = [number for number in self._numbers(cells) if number != ABSENT]
        needs.add_ranges(self._blob, [piece for number in numbers for piece in self._index.ranges_of(number)])
