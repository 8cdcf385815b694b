"""The parts of arrays that a virtual dataset maps onto each other, as the indices along each axis."""

import math
from typing import Any, NamedTuple

import h5py
import numpy as np

Indices = range | np.ndarray
"""They increase."""


class Stripes(NamedTuple):
    """`runs` runs of `block` indices, whose starts lie `stride` apart. `runs` or `block` may be unlimited."""

    start: int
    stride: int
    runs: int
    block: int

    @property
    def is_unlimited(self) -> bool:
        return h5py.h5s.UNLIMITED in (self.runs, self.block)

    def first(self, number: int) -> Indices:
        if self.runs == 1 or self.stride == self.block:
            return range(self.start, self.start + number)
        if self.block == 1:
            return range(self.start, self.start + number * self.stride, self.stride)
        runs, within = np.divmod(np.arange(number), self.block)
        return self.start + runs * self.stride + within

    def number_below(self, stop: int) -> int:
        if self.runs == 1:
            return max(0, stop - self.start)
        runs, rest = divmod(max(0, stop - self.start), self.stride)
        return runs * self.block + min(rest, self.block)


class Region(NamedTuple):
    """Every combination of the axes' indices or, with `kept`, only those at these places in row-major order."""

    axes: tuple[Indices, ...]
    kept: np.ndarray | None = None

    @classmethod
    def whole(cls, shape: tuple[int, ...]) -> "Region":
        return cls(tuple(map(range, shape)))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.axes))

    @property
    def size(self) -> int:
        return math.prod(self.shape) if self.kept is None else len(self.kept)


def stripes_of(space: Any) -> list[Stripes]:
    """One for each axis, or none if the selection is no regular hyperslab."""
    regular = space.get_select_type() == h5py.h5s.SEL_HYPERSLABS and space.is_regular_hyperslab()
    return [Stripes(*axis) for axis in zip(*space.get_regular_hyperslab(), strict=True)] if regular else []


def region_of(space: Any, unlimited: Indices = range(0)) -> Region | None:
    """What a dataspace selects, with these indices along its unlimited axis. None stands for all of an array."""
    if space.get_select_type() == h5py.h5s.SEL_ALL:
        return None
    if stripes := stripes_of(space):
        return Region(tuple(unlimited if s.is_unlimited else s.first(s.runs * s.block) for s in stripes))
    if not space.get_select_npoints():
        return Region((range(0),) * max(1, len(space.shape)))
    blocks = space.get_select_hyper_blocklist().astype(np.int64)
    axes = tuple(
        np.unique(np.concatenate([np.arange(low, high + 1) for low, high in np.unique(edges, axis=0)]))
        for edges in blocks.transpose(2, 0, 1)
    )
    if (region := Region(axes)).size == space.get_select_npoints():
        return region
    kept = np.zeros(region.shape, bool)
    for block in blocks:
        edges = zip(axes, *block, strict=True)
        kept[tuple(slice(*axis.searchsorted([low, high + 1])) for axis, low, high in edges)] = True
    return Region(axes, np.flatnonzero(kept))


def common(own: Indices, wanted: Any) -> tuple[Indices, Indices]:
    """Where the indices that both have lie in `own`, and in `wanted`, which is a slice or an array."""
    if isinstance(own, range) and own.step == 1 and isinstance(wanted, slice):
        low, high = max(own.start, wanted.start), min(own.stop, wanted.stop)
        return range(low - own.start, high - own.start), range(low - wanted.start, high - wanted.start)
    wanted = np.r_[wanted]
    places = (wanted - own.start) // own.step if isinstance(own, range) else own.searchsorted(wanted)
    found = np.flatnonzero(picked(own, places.clip(0, len(own) - 1)) == wanted)
    return places[found], found


def picked(own: Indices, places: Indices) -> Any:
    if isinstance(places, range):
        return own[places.start : places.stop]
    return own.start + own.step * places if isinstance(own, range) else own[places]


def is_run(indices: Indices) -> bool:
    return indices[-1] - indices[0] == len(indices) - 1


def span(indices: Indices) -> slice:
    return slice(int(indices[0]), int(indices[-1]) + 1)
