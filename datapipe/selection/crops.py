"""Crops: the patch of a stored array that makes a sample."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from datapipe.base.errors import DataError
from datapipe.base.field_names import names_of
from datapipe.base.options import axis_or_name, flag, integer, one_of, plain
from datapipe.base.rng import SampleKey
from datapipe.selection.subsampling import wrapped


@dataclass
class Crop:
    """Read a patch of shape `size`, the same from all of `keys` (by default, every field that has the axes).

    Attributes:
        axes: Axes of one frame of a sample, or dimension names. The default is the leading axes.
        mode: "random" or "center".
        periodic: Whether a random patch may wrap around: one bool for all axes, or one for each.
    """

    size: Sequence[int]
    keys: Sequence[str] | None = None
    _: KW_ONLY
    axes: Sequence[int | str] | None = None
    mode: str = "random"
    periodic: bool | Sequence[bool] = False

    def __post_init__(self) -> None:
        self.size = tuple(integer("Crop's size", size) for size in _several(self.size))
        axes = range(len(self.size)) if self.axes is None else _several(self.axes)
        self.axes = tuple(axis_or_name("Crop's axes", axis) for axis in axes)
        periodic = [self.periodic] * len(self.size) if isinstance(self.periodic, bool) else _several(self.periodic)
        self.periodic = tuple(flag("Crop's periodic", value) for value in periodic)
        self.keys = None if self.keys is None else names_of(self.keys)
        one_of("Crop's mode", self.mode, ("random", "center"))
        if not len(self.size) == len(set(self.axes)) == len(self.axes) == len(self.periodic):
            raise DataError(
                f"Crop needs one distinct axis and one periodic flag for each size, but has size {self.size}, "
                f"axes {self.axes} and periodic {self.periodic}."
            )

    def rows(self, number: int, total: int, key: SampleKey) -> list[slice]:
        """The patch along the crop's axis `number`, which is `total` long."""
        assert isinstance(self.periodic, tuple)
        size = self.size[number]
        if self.mode == "center":
            start = (total - size) // 2
        else:
            start = key.bits(f"crop {number}") % (total if self.periodic[number] else total - size + 1)
        return wrapped(start, size, 0, total)


def _several(value: Any) -> list[Any]:
    value = plain(value)
    return list(value) if isinstance(value, list | tuple) else [value]
