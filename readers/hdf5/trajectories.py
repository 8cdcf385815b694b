"""What the readers of benchmark data sets share."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from datapipe.arrays import Array
from datapipe.base.errors import DataError
from datapipe.base.options import settings
from datapipe.readers.hdf5.reader import HDF5Format, HDF5Reader
from datapipe.selection.windows import TimeWindow


class TrajectoryFormat(HDF5Format):
    """HDF5 files in a known layout, whose dimensions `open` names "trajectory" and "time"."""

    sample_axis = "trajectory"


class TrajectoryReader(HDF5Reader):
    """Gives a window the time axis of a `TrajectoryFormat`. `open_reader` can't tell its files from other HDF5."""

    def __init__(self, path: Any, *, time_window: TimeWindow | Mapping[str, Any] | None = None, **options: Any) -> None:
        if time_window is not None:
            window = settings(TimeWindow, time_window, "time_window")
            # Like the data sets' own loaders, count steps and not times, which need not be evenly spaced.
            max_gap = math.inf if window.max_gap is None and window.coordinate is None else window.max_gap
            time_window = dataclasses.replace(
                window, axis="time" if window.axis is None else window.axis, max_gap=max_gap
            )
        super().__init__(path, time_window=time_window, **options)


def labelled(array: Array, dims: Sequence[str | None], path: str) -> Array:
    """`array`, given these dimension names."""
    if array.ndim != len(dims):
        raise DataError(f"{path!r} has shape {array.shape}, where the layout has axes {tuple(dims)}. Use HDF5Reader.")
    array.dims = tuple(dims)
    return array
