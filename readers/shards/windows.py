"""Time windows of tensor shards whose samples are trajectories."""

import dataclasses
import math

import numpy as np

from datapipe.arrays.layout.catalog import Catalog, errors_naming
from datapipe.arrays.layout.clock import Times
from datapipe.arrays.layout.index import WindowIndex
from datapipe.arrays.layout.sample import Layout
from datapipe.arrays.layout.survey import window_index
from datapipe.arrays.layout.timeline import FileTimes
from datapipe.base.errors import DataError
from datapipe.base.field_names import check_field
from datapipe.base.schema import Schema
from datapipe.readers.shards.file import Shard, ShardHeader
from datapipe.selection.windows import TimeWindow

_APART = "To take windows of them, write the shards with samples_per_shard=1"


def behind_samples(window: TimeWindow) -> TimeWindow:
    """The window as the array layer counts axes, in which a shard's samples are the first."""
    if window.axis is None:
        raise DataError("time_window needs an axis: the time axis of a stored sample, or its dimension name.")
    if window.across_files:
        raise DataError("Each sample in tensor shards is a whole trajectory. Leave out the window's across_files.")
    if window.by_time or isinstance(window.max_gap, str) or window.first_date is not None:
        raise DataError("Tensor shards keep no units of time. Count the window in steps.")
    counted = isinstance(window.axis, int) and window.axis >= 0
    return dataclasses.replace(window, axis=int(window.axis) + 1) if counted else window


def number_windows(catalog: Catalog, shards: list[Shard], stored: Schema) -> WindowIndex:
    """`stored` has all the fields of the shards, since the times count even if they are not loaded."""
    window, frames, times = catalog.reading.window, [], list[FileTimes]()
    assert window is not None
    for number, shard in enumerate(shards):
        entry = catalog.entry(number, strict=not number)
        with errors_naming(entry):
            for name, field in entry.layout.fields.items():
                if field.time_axis is not None and shard.header().differs_along(name, field.time_axis - 1):
                    raise DataError(f"the trajectories in {name!r} differ in their number of time steps. {_APART}.")
            frames.append(entry.layout.frames)
            clock = _coordinate(entry.layout, window, stored)
            times.append({} if clock is None else {"": _times(shard, clock, stored, entry.layout.frames, window)})
    rows = np.array([shard.entry["samples"] for shard in shards])
    return window_index(rows, np.array(frames), times, window, catalog.agreement.warn)


def _coordinate(layout: Layout, window: TimeWindow, stored: Schema) -> str | None:
    if window.max_gap == math.inf:
        return None
    if window.coordinate is not None:
        check_field(window.coordinate, stored, "time coordinate")
        return window.coordinate
    dims = {field.array.dims[field.time_axis] for field in layout.fields.values() if field.time_axis is not None}
    names = [name for name, info in stored.items() if info.dims == (name.rpartition("/")[2],) and info.dims[0] in dims]
    if not names and window.max_gap is not None:
        raise DataError("max_gap needs times. Name their field in the window's coordinate.")
    return next(iter(names), None)


def _times(shard: Shard, name: str, stored: Schema, frames: int, window: TimeWindow) -> Times:
    """The first trajectory's times, once the others are seen to have their gaps in the same places."""
    header = ShardHeader(shard.header().blob, shard.entry["samples"], {name: stored[name].dtype})  # type: ignore[dict-item]
    values = None if header.ragged else header.arrays(stored)[name].load()
    if values is None or values.size != len(values) * frames:
        raise DataError(f"time coordinate {name!r} does not have one time for each of the {frames} steps.")
    steps = np.diff((values := values.reshape(len(values), frames)).astype(np.float64))
    longest = (
        1.5 * steps.min(1, keepdims=True, initial=np.inf) if window.max_gap is None else float(window.max_gap) * 1.001
    )
    if ((steps > longest) != (steps > longest)[0]).any() or ((steps > 0) != (steps > 0)[0]).any():
        raise DataError(
            f"the trajectories have gaps in {name!r} at different steps. {_APART}, or set the window's max_gap to "
            'float("inf") to ignore the times.'
        )
    return Times(str(shard), values[0])
