"""Parts of an array as boxes: the form in which a batch's reads are known before there is a buffer to fill."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Boxes(NamedTuple):
    """Box n runs from `low[n]` to just before `high[n]`. Both have a column for each axis."""

    low: np.ndarray
    high: np.ndarray

    @classmethod
    def whole(cls, shape: Sequence[int], count: int = 1) -> "Boxes":
        return cls(np.zeros((count, len(shape)), np.int64), np.tile(np.array(shape, np.int64), (count, 1)))

    def on_axes(self, axes: Sequence[int | None], shape: Sequence[int]) -> "Boxes":
        """The boxes in an array of `shape`, whose axis n is `axes[n]` here or, with None, is taken whole."""
        boxes = Boxes.whole(shape, len(self.low))
        for place, axis in enumerate(axes):
            if axis is not None:
                boxes.low[:, place], boxes.high[:, place] = self.low[:, axis], self.high[:, axis]
        return boxes

    def repeated(self, counts: np.ndarray | int) -> "Boxes":
        return Boxes(self.low.repeat(counts, 0), self.high.repeat(counts, 0))

    def one_by_one(self, axis: int) -> "Boxes":
        """Cut into boxes that have one entry along `axis`."""
        counts = self.high[:, axis] - self.low[:, axis]
        boxes = self.repeated(counts)
        boxes.low[:, axis] += np.arange(len(boxes.low)) - (counts.cumsum() - counts).repeat(counts)
        boxes.high[:, axis] = boxes.low[:, axis] + 1
        return boxes

    def cells(self, chunks: Sequence[int]) -> np.ndarray:
        """The chunks that the boxes touch, each once, as rows of their places in the grid."""
        size, solid = np.array(chunks, np.int64), (self.high > self.low).all(1)
        cells = Boxes(self.low[solid] // size, -(-self.high[solid] // size))
        for axis in np.flatnonzero((cells.high - cells.low > 1).any(0)).tolist():
            cells = cells.one_by_one(axis)
        if len(cells.low) < 2 or not len(size):
            return cells.low[:1]
        found = cells.low[np.lexsort(cells.low.T[::-1])]
        return found[np.concatenate([[True], (found[1:] != found[:-1]).any(1)])]
