"""Anemoi's data sets: one array of (time, variable, ensemble, cell), with the variables' names in an attribute."""

import re
from typing import Any

import numpy as np

from datapipe.arrays import MemoryArray, Source
from datapipe.arrays.layout.clock import read_times, time_along
from datapipe.arrays.layout.coordinates import base_name
from datapipe.arrays.layout.sample import Layout
from datapipe.base.dates import EPOCH, duration_text, milliseconds
from datapipe.base.errors import DataError, listing
from datapipe.selection.windows import TimeWindow

_DIMS = ("time", "variable", "ensemble", "cell")
_STATISTICS = ("mean", "stdev", "minimum", "maximum", "sums", "squares", "count", "has_nans")


def is_anemoi(source: Source) -> bool:
    named = "variables" in source.attrs or "name_to_index" in source.attrs
    return named and {"data", "dates"} <= source.arrays.keys()


def describe_anemoi(source: Source) -> None:
    """Give it the dimensions and the coordinates that other data sets have."""
    arrays, data = source.arrays, source.arrays["data"]
    for array in arrays.values():
        # A fill value of 0 is a real value, such as the equator's latitude.
        array.attrs = {key: value for key, value in array.attrs.items() if key != "_FillValue"}
    if data.ndim != len(_DIMS):
        return
    data.dims = tuple(own or usual for own, usual in zip(data.dims, _DIMS, strict=True))
    for name, array in arrays.items():
        is_statistic = name in _STATISTICS or name.startswith("statistics_")
        axis = 1 if is_statistic else {"dates": 0, "latitudes": 3, "longitudes": 3}.get(name)
        if axis is not None and array.shape == (data.shape[axis],):
            array.dims = (data.dims[axis],)
    if places := [
        name for name in ("latitudes", "longitudes") if name in arrays and arrays[name].dims == data.dims[3:]
    ]:
        data.attrs = {"coordinates": " ".join(places), **data.attrs}
    time, variable, dates = str(data.dims[0]), str(data.dims[1]), arrays["dates"]
    if dates.dtype == np.int64 and "units" not in dates.attrs:  # This is how version 3 holds them.
        dates.attrs = {**dates.attrs, "units": EPOCH}
    if time not in arrays and dates.dims == (time,) and (dates.dtype.kind == "M" or dates.attrs.get("units") == EPOCH):
        with source.setting_aside(time):
            arrays[time] = MemoryArray(dates.load().astype("M8[s]"), dims=[time])
    if variable not in arrays:
        arrays[variable] = MemoryArray(np.array(_names(source.attrs, data.shape[1]), object), dims=[variable])


def _names(attrs: dict[str, Any], count: int) -> list[str]:
    names: Any
    # As in Anemoi itself, "name_to_index" counts first.
    if isinstance(given := attrs.get("name_to_index"), dict):
        by_index = {index: name for name, index in given.items()}
        names = [by_index.get(index) for index in range(len(given))]
    else:
        names = given = attrs.get("variables")
    if not isinstance(names, list) or len(names) != count or not all(isinstance(name, str) for name in names):
        raise DataError(
            f"'data' has {count} variables, and the attribute that names them is {given!r:.200}. Give it a name for "
            "each."
        )
    return names


def normalization(layout: Layout, window: TimeWindow | None, min_std: float, tendencies: bool) -> dict[str, Any]:
    """As `ZarrReader.normalization`. The layout's statistics have been through `select`, as its data has."""
    arrays, means, stds, axes = layout.source.arrays, {}, {}, {}
    for name, field in layout.fields.items():
        # A part of a dict has its label in front.
        prefix = name.removesuffix("data")
        if base_name(name) != "data" or not {f"{prefix}mean", f"{prefix}stdev"} <= arrays.keys():
            continue
        prefix = _tendencies(layout, name, window) if tendencies else prefix
        mean, std = arrays[f"{prefix}mean"], arrays[f"{prefix}stdev"]
        if mean.ndim:
            axis = field.frame_axis(mean.dims[0] or "")
            if axis is None or axis in field.cuts:
                raise DataError(f"normalization needs each sample of {name!r} to have all the selected variables.")
            axes[name] = field.frame_axes.index(axis) - len(field.frame_axes)
        means[name], stds[name] = mean.load().tolist(), np.maximum(std.load(), min_std).tolist()
    if not means:
        raise DataError(
            "normalization needs an Anemoi data set with 'mean' and 'stdev', and 'data' among the fields. For others, "
            "make statistics with compute_stats."
        )
    return {"input_keys": list(means), "means": means, "stds": stds, "channel_axis": axes}


def _tendencies(layout: Layout, name: str, window: TimeWindow | None) -> str:
    """How the names begin of the statistics of a field's change over one step."""
    arrays, prefix, stored = layout.source.arrays, name.removesuffix("data"), {}
    for path in arrays:
        # Anemoi writes minutes as "m".
        found = re.fullmatch(rf"({re.escape(prefix)}statistics_tendencies_([0-9]+)([smhd])_)stdev", path)
        if found and f"{found[1]}mean" in arrays:
            stored[milliseconds(found[2] + found[3].replace("m", "min"), path)] = found[1]
    step = 1 if window is None else window.step
    length = milliseconds(step, "step") if isinstance(step, str) else step * _spacing(layout, name)
    if length not in stored:
        raise DataError(
            f"there are no statistics of tendencies over {duration_text(length)}. It has them for these steps: "
            f"{listing(map(duration_text, sorted(stored)))}. Measure them with compute_stats(reader, tendencies=True)."
        )
    return stored[length]


def _spacing(layout: Layout, name: str) -> int:
    """Milliseconds from frame to frame. After `select` or `align` that need not be the store's own frequency."""
    path = time_along(layout, name, 0, name.rpartition("/")[0])
    times = read_times(layout.coordinates.arrays[path], "") if path else None
    seconds = times.seconds() if times else None
    if seconds is None or not len(gaps := np.diff(np.unique(seconds))):
        raise DataError("tendencies need at least two dates. Select a longer period.")
    return round(gaps.min() * 1000)
