"""Rows from several buffers in one copy.

A copy for each row gives up the GIL each time, and one for each buffer needs a second to put the rows in order.
"""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

_SMALLEST_PIECE = 64


class Span:
    """Arrays in separate buffers, seen as one array of equal pieces that also covers the memory between them."""

    def __init__(self, arrays: Sequence[np.ndarray], starts: Sequence[int], width: int, piece: int) -> None:
        self._arrays, low = arrays, min(starts)  # The view below keeps only the lowest one alive.
        stop = max(start + len(array) for start, array in zip(starts, arrays, strict=True))
        shape = ((stop - low) // piece, piece)
        self._pieces = np.lib.stride_tricks.as_strided(arrays[starts.index(low)], shape, (piece, 1))
        self._firsts = (np.array(starts) - low) // piece
        self._within_row = np.arange(width // piece)

    @classmethod
    def over(cls, buffers: Sequence[Any], offsets: Sequence[int], width: int) -> Self | None:
        """The span of rows of `width` bytes that start at each buffer's offset, or None if they don't line up."""
        if not width:
            return None
        arrays = [np.frombuffer(buffer, np.uint8)[offset:] for buffer, offset in zip(buffers, offsets, strict=True)]
        starts = [array.ctypes.data for array in arrays]
        piece = math.gcd(width, *(start - starts[0] for start in starts))
        return cls(arrays, starts, width, piece) if piece >= min(width, _SMALLEST_PIECE) else None

    def gather(self, sources: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
        """Set `out[i]` to row `rows[i]` of array `sources[i]`. Nothing checks that the array has that row."""
        if len(self._within_row) == 1:
            wanted = self._firsts[sources] + rows
        else:
            wanted = ((self._firsts[sources] + rows * len(self._within_row))[:, None] + self._within_row).ravel()
        self._pieces.take(wanted, 0, np.ndarray((len(wanted), self._pieces.shape[1]), np.uint8, out), mode="clip")
