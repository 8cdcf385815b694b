"""Crops: the patch of a stored array that makes a sample."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from datapipe.base.errors import DataError
from datapipe.base.field_names import name_of, names_of
from datapipe.base.options import axis_or_name, check_names, flag, integer, one_of, plain
from datapipe.base.rng import SampleKey
from datapipe.selection.subsampling import wrapped


@dataclass
class Crop:
    """Read a patch of shape `size`, the same from all of `keys` (by default, every field that has the axes).

    Attributes:
        axes: Axes of one frame of a sample, or dimension names. The default is the leading axes.
        mode: "random", "center", or "tiles", which makes a sample of every tile.
        periodic: Whether a random patch or the last tile wraps around: one bool for all axes, or one for each.
        coarser: For parts or fields on a coarser grid, how many fine cells make one of theirs: a number, one for each
            axis, or a dict of that "ratio" and their "axes", which are by default their last. `size` counts fine cells.
        overlap: The cells that neighbouring tiles share: one number for all axes, or one for each.
    """

    size: Sequence[int]
    keys: Sequence[str] | None = None
    _: KW_ONLY
    axes: Sequence[int | str] | None = None
    mode: str = "random"
    periodic: bool | Sequence[bool] = False
    coarser: Mapping[str, Any] | None = None
    overlap: int | Sequence[int] = 0

    def __post_init__(self) -> None:
        self.size = tuple(integer("Crop's size", size) for size in _several(self.size))
        axes = range(len(self.size)) if self.axes is None else _several(self.axes)
        self.axes = tuple(axis_or_name("Crop's axes", axis) for axis in axes)
        periodic = [self.periodic] * len(self.size) if isinstance(self.periodic, bool) else _several(self.periodic)
        self.periodic = tuple(flag("Crop's periodic", value) for value in periodic)
        self.keys = None if self.keys is None else names_of(self.keys)
        one_of("Crop's mode", self.mode, ("random", "center", "tiles"))
        if not len(self.size) == len(set(self.axes)) == len(self.axes) == len(self.periodic):
            raise DataError(
                f"Crop needs one distinct axis and one periodic flag for each size, but has size {self.size}, "
                f"axes {self.axes} and periodic {self.periodic}."
            )
        self.overlap = self._for_each_axis(self.overlap, "overlap", 0)
        if any(self.overlap) and self.mode != "tiles":
            raise DataError('Crop\'s overlap applies only with mode="tiles".')
        if any(overlap >= size for overlap, size in zip(self.overlap, self.size, strict=True)):
            raise DataError(f"Crop's overlap {self.overlap} must be less than its size {self.size}.")
        if not isinstance(coarser := plain(self.coarser), Mapping | None):
            raise DataError(f'Crop\'s coarser must be a dict such as {{"lo": 4}}, not {coarser!r}.')
        self.coarser = {name_of(key): self._coarse_grid(key, grid) for key, grid in (coarser or {}).items()} or None

    def rows(self, number: int, total: int, key: SampleKey) -> list[slice]:
        """The patch of a lone array along the crop's axis `number`, which is `total` long."""
        if self.mode == "tiles" or self.coarser:
            raise DataError('Only the readers of array formats take a crop with mode="tiles" or with coarser.')
        return Patches(self, [total] * len(self.size)).rows(number, 1, key)

    def _for_each_axis(self, given: Any, name: str, minimum: int) -> tuple[int, ...]:
        values = [integer(f"Crop's {name}", value, minimum) for value in _several(given)]
        if len(values) not in (1, len(self.size)):
            raise DataError(f"Crop's {name} must be one number, or one for each of its {len(self.size)} axes.")
        return tuple(values * (len(self.size) // len(values)))

    def _coarse_grid(self, key: str, given: Any) -> dict[str, tuple[Any, ...]]:
        given = given if isinstance(given, Mapping) else {"ratio": given}
        check_names(f"Crop's coarser[{key!r}]", given, ("ratio", "axes"))
        ratio = self._for_each_axis(given.get("ratio"), f"ratio for {key!r}", 1)
        axes = range(-len(self.size), 0) if given.get("axes") is None else _several(given["axes"])
        if len(set(axes)) != len(self.size):
            raise DataError(f"Crop's coarser[{key!r}] needs one distinct axis for each size, but has {axes}.")
        for name, values in [("size", self.size), ("overlap", _several(self.overlap))]:
            if any(value % each for value, each in zip(values, ratio, strict=True)):
                raise DataError(f"Crop's {name} {tuple(values)} is no whole number of the cells of {key!r}: {ratio}.")
        return {"ratio": ratio, "axes": tuple(axis_or_name("Crop's axes", axis) for axis in axes)}


class Patches:
    """The patches that a crop takes of a grid with the lengths `totals`. They start on whole coarse cells."""

    def __init__(self, crop: Crop, totals: Sequence[int]) -> None:
        self.crop, self.totals = crop, tuple(totals)
        self.periodic, self.overlap = _several(crop.periodic), _several(crop.overlap)
        ratios = [grid["ratio"] for grid in (crop.coarser or {}).values()]
        self._units = [math.lcm(*(ratio[number] for ratio in ratios)) for number in range(len(totals))]
        self.tiles = [self._tile_starts(number) for number in range(len(totals))] if crop.mode == "tiles" else []
        """Where they start along each axis."""
        self.count = math.prod(map(len, self.tiles))

    def _tile_starts(self, number: int) -> list[int]:
        size, total = self.crop.size[number], self.totals[number]
        step = size - self.overlap[number]
        if self.periodic[number] and size < total:
            return list(range(0, total, step))
        return [*range(0, total - size, step), total - size]

    def start(self, number: int, key: SampleKey) -> int:
        """Along the crop's axis `number`."""
        size, total, unit = self.crop.size[number], self.totals[number], self._units[number]
        if self.tiles:
            tile = key.sample // math.prod(map(len, self.tiles[number + 1 :]))
            return self.tiles[number][tile % len(self.tiles[number])]
        if self.crop.mode == "center":
            return (total - size) // unit // 2 * unit
        places = total // unit if self.periodic[number] else (total - size) // unit + 1
        return key.bits(f"crop {number}") % places * unit

    def starts(self, key: SampleKey) -> list[int]:
        return [self.start(number, key) for number in range(len(self.totals))]

    def rows(self, number: int, ratio: int, key: SampleKey) -> list[slice]:
        """The patch on a grid that is `ratio` times coarser."""
        size, total = self.crop.size[number], self.totals[number]
        return wrapped(self.start(number, key) // ratio, size // ratio, 0, total // ratio)


def _several(value: Any) -> list[Any]:
    value = plain(value)
    return list(value) if isinstance(value, list | tuple) else [value]
