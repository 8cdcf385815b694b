"""One pass of a window shuffle: the order of the blocks, and how it is cut into lanes and windows."""

import numpy as np

from datapipe.base.rng import SampleKey
from datapipe.base.runs import offsets_of
from datapipe.plan.permutation import permute

_NEIGHBOURS = 8


def shuffled_blocks(count: int, seed: int, number: int) -> np.ndarray:
    return permute(np.arange(count), count, SampleKey(seed, number, 0).bits("shards"))


def shuffled_neighbours(count: int, seed: int, number: int, width: int) -> np.ndarray:
    """Shuffled runs of neighbours, laid out so that a block is mostly followed by its neighbour `width` places on.

    So each window has blocks from `width` places in the data, and the chunks that it reaches into are the next one's.
    """
    length = max(1, min(_NEIGHBOURS, count // width))
    runs = shuffled_blocks(-(-count // length), seed, number)
    blocks = (runs[:, None] * length + np.arange(length)).ravel()
    blocks = (blocks[blocks < count] + SampleKey(seed, number, 0).bits("first block") % count) % count
    places = np.arange(count)
    laid_out = np.empty_like(blocks)
    laid_out[np.argsort(places % min(width, count), kind="stable")] = blocks
    return laid_out


class Windows:
    """A "spot" is a sample's place when the blocks are laid end to end in `order`. Windows are runs of spots."""

    def __init__(self, sizes: np.ndarray, order: np.ndarray, width: int, lanes: int, seed: int, number: int) -> None:
        self._lanes, self._seed, self._number = lanes, seed, number
        self._block_spots, self._first_indices = offsets_of(sizes[order]), (np.cumsum(sizes) - sizes)[order]
        self._lane_spots = starts = offsets_of((self._block_spots[-1] - np.arange(lanes) + lanes - 1) // lanes)
        pieces = np.union1d(self._block_spots, starts)
        first_of_lane = np.searchsorted(pieces, starts)[np.searchsorted(starts, pieces, side="right") - 1]
        self._window_spots = pieces[(np.arange(len(pieces)) - first_of_lane) % width == 0]

    def _spots(self, positions: np.ndarray) -> np.ndarray:
        return self._lane_spots[positions % self._lanes] + positions // self._lanes

    def holding(self, positions: np.ndarray) -> np.ndarray:
        """The window of each position."""
        return np.searchsorted(self._window_spots, self._spots(positions), side="right") - 1

    def __call__(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        spots, windows = self._spots(positions), self.holding(positions)
        for window in np.unique(windows).tolist():
            start, stop = self._window_spots[window : window + 2].tolist()
            inside = windows == window
            bits = SampleKey(self._seed, self._number, window).bits("window")
            spots[inside] = start + permute(spots[inside] - start, stop - start, bits)
        return self._indices(spots), np.zeros_like(positions)

    def _indices(self, spots: np.ndarray) -> np.ndarray:
        blocks = np.searchsorted(self._block_spots, spots, side="right") - 1
        return self._first_indices[blocks] + spots - self._block_spots[blocks]

    def samples(self, window: int) -> list[range]:
        """The window's samples, block by block."""
        start, stop = self._window_spots[window : window + 2]
        inner = self._block_spots[self._block_spots.searchsorted(start, "right") : self._block_spots.searchsorted(stop)]
        edges = np.unique([start, *inner, stop])
        firsts = self._indices(edges[:-1])
        return list(map(range, firsts.tolist(), (firsts + np.diff(edges)).tolist()))

    def end(self, window: int) -> tuple[int, int | None]:
        """The window's last position, and the first of the next one in its lane, if there is one."""
        stop = int(self._window_spots[window + 1])
        lane = int(self._lane_spots.searchsorted(stop)) - 1
        last = (stop - 1 - int(self._lane_spots[lane])) * self._lanes + lane
        return last, last + self._lanes if stop < self._lane_spots[lane + 1] else None
