"""Anemoi's data sets: one array of (time, variable, ensemble, cell), with the variables' names in an attribute."""

from typing import Any

import numpy as np

from datapipe.arrays import MemoryArray, Source
from datapipe.arrays.layout.sample import Layout
from datapipe.base.dates import EPOCH
from datapipe.base.errors import DataError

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


def normalization(layout: Layout, min_std: float) -> dict[str, Any]:
    """As `ZarrReader.normalization`. The layout's statistics have been through `select`, as its data has."""
    arrays, means, stds, axes = layout.source.arrays, {}, {}, {}
    for name, field in layout.fields.items():
        # A part of a dict has its label in front.
        prefix = name.removesuffix("data")
        if name.rpartition("/")[2] != "data" or not {f"{prefix}mean", f"{prefix}stdev"} <= arrays.keys():
            continue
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
