"""xarray's variables as arrays: in memory, behind one of its backends, or in dask."""

import datetime
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from datapipe.arrays import Array, MemoryArray
from datapipe.arrays.source import Read, Selection
from datapipe.arrays.stored.library import LibraryDecoded
from datapipe.base.dates import EPOCH
from datapipe.readers.xarray.origin import XarrayOrigin, is_dask

Convert = Callable[[np.ndarray], np.ndarray]


def as_array(origin: XarrayOrigin, name: str) -> Array | str:
    """The array for a variable, or the reason why it can't be loaded."""
    variable = origin.variables[name]
    attrs = {str(key): value for key, value in variable.attrs.items()}
    # xarray takes these out of the attributes when it opens a file.
    attrs |= {key: variable.encoding[key] for key in ("bounds", "climatology") if key in variable.encoding}
    if others := origin.coordinates.get(name):
        attrs["coordinates"] = " ".join(others)
    if name not in origin.lazy:
        values = np.asarray(variable.values)
    elif variable.dtype == object and variable.size:
        origin.check_process()
        (values,) = _computed([variable[(slice(0, 1),) * variable.ndim]])
    else:
        values = np.empty(0, variable.dtype)
    convert: Convert = np.asarray
    if values.dtype == object and values.size:
        first = values.flat[0]
        if type(first).__module__.startswith("cftime"):
            convert, attrs = _cftime_seconds, attrs | {"units": EPOCH, "calendar": first.calendar}
        elif isinstance(first, datetime.date):
            convert = _as_datetime64
        elif not isinstance(first, str | bytes):
            return f"it holds Python objects of the type {type(first).__name__}"
    values, description = convert(values), {"dims": list(map(str, variable.dims)), "attrs": attrs}
    if name in origin.lazy:
        return LazyArray(origin, variable, convert, values.dtype, **description)
    return MemoryArray(values, **description)


def _cftime_seconds(dates: np.ndarray) -> np.ndarray:
    import cftime

    return np.asarray(cftime.date2num(dates.ravel(), EPOCH), np.float64).reshape(dates.shape)


def _as_datetime64(dates: np.ndarray) -> np.ndarray:
    """In UTC, where they have a time zone."""
    import pandas

    return pandas.to_datetime(dates.ravel(), utc=True).tz_localize(None).to_numpy().reshape(dates.shape)


class LazyArray(LibraryDecoded):
    """xarray reads or computes what a batch needs. Reads within the same stored chunks are made as one."""

    def __init__(self, origin: XarrayOrigin, variable: Any, convert: Convert, dtype: Any, **description: Any) -> None:
        stored = variable.encoding.get("preferred_chunks") or {}
        lengths = variable.sizes.items()
        known = stored and all(isinstance(stored.get(dim), int) for dim in variable.dims)
        chunks = [max(1, min(stored[dim], length)) for dim, length in lengths] if known else None
        super().__init__(variable.shape, dtype, chunks=chunks, **description)
        self._origin, self._variable, self._convert = origin, variable, convert

    def read_by_library(self, reads: Sequence[Read]) -> None:
        self._origin.check_process()
        by_chunks: dict[Any, list[Read]] = {}
        for number, (selection, out) in enumerate(reads):
            if out.size:
                by_chunks.setdefault(self._chunks_of(selection) or number, []).append((selection, out))
        groups = list(by_chunks.values())
        # dask shares work only within one call. A backend's reads go one by one, so that little is held.
        for some in [groups] if self._variable.chunks is not None else ([group] for group in groups):
            boxes = [_around([selection for selection, _ in group]) for group in some]
            for group, box, values in zip(some, boxes, _computed([self._variable[box] for box in boxes]), strict=True):
                for selection, out in group:
                    out[...] = self._convert(values if len(group) == 1 else values[_within(selection, box)])

    def _chunks_of(self, selection: Selection) -> tuple[tuple[int, int], ...] | None:
        if self.chunks is None or not all(type(rows) is slice for rows in selection):
            return None
        return tuple((rows.start // n, (rows.stop - 1) // n) for rows, n in zip(selection, self.chunks, strict=True))


def _around(selections: list[Selection]) -> Selection:
    if len(selections) == 1:
        return selections[0]
    axes = zip(*selections, strict=True)
    return tuple(slice(min(rows.start for rows in axis), max(rows.stop for rows in axis)) for axis in axes)


def _within(selection: Selection, box: Selection) -> Selection:
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(selection, box, strict=True))


def _computed(variables: list[Any]) -> list[np.ndarray]:
    if variables and is_dask(variables[0]):
        import dask

        # The loader's workers are the parallelism. A pool of dask's own beneath each would multiply the threads.
        variables = list(dask.compute(*variables, scheduler="synchronous"))
    return [variable.to_numpy() for variable in variables]
