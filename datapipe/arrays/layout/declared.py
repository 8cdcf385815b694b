"""What a file declares about the fields that are read from it, in a form that can be compared with another file's."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from datapipe.arrays.layout.axes import Field
from datapipe.arrays.layout.clock import Times, read_times, scalar_time, time_along
from datapipe.arrays.layout.coordinates import TIME_NAMES, base_name, holds_dates, is_time, named_by, nearest, part_of
from datapipe.arrays.layout.fields import as_text
from datapipe.arrays.layout.options import ReadOptions
from datapipe.arrays.layout.sample import Layout
from datapipe.arrays.source import Array
from datapipe.base.dates import calendar_name
from datapipe.base.field_names import within
from datapipe.base.schema import Schema

_ENDS = 2048
"""Of a longer coordinate, this many values at each end are compared."""
_MEANINGS = ("units", "standard_name", "positive", "flag_meanings", "GRIB_typeOfLevel", "GRIB_level", "GRIB_stepType")
_USUAL_NAMES = ("lat", "lon", "latitude", "longitude", "latitudes", "longitudes", "level", "channel", "channels")
"""Of coordinates in files that name no dimensions."""
_NAME_LISTS = ("variables", "name_to_index", "channels", "channel_names")


class Line(NamedTuple):
    """The values of a coordinate along one axis, or the names along it."""

    values: np.ndarray
    length: int
    is_axis: bool
    """Whether it labels an axis. If not, it may also be data that is meant to differ."""


class Declared(NamedTuple):
    dims: dict[str, tuple[str | None, ...]]
    """For each field, the dimensions of its samples, of its time and of a frame."""
    attrs: dict[tuple[str, str], str]
    calendars: dict[str, str]
    """By part."""
    lines: dict[str, Line]


def declares_anything(layout: Layout, reading: ReadOptions) -> bool:
    arrays = layout.source.arrays
    named = any(array.attrs or any(array.dims) or base_name(path) in _USUAL_NAMES for path, array in arrays.items())
    return named or bool(layout.source.attrs or (reading.static_fields and reading.is_series))


def declared(layout: Layout, reading: ReadOptions) -> Declared:
    arrays, found = layout.coordinates.arrays, Declared({}, {}, {}, {})
    coordinates: dict[str, bool] = {}
    seen: set[Any] = set()
    for name, field in layout.fields.items():
        if name in layout.contents.constants:
            continue
        array = field.array
        found.dims[name] = tuple(array.dims[axis] for axis in (*field.outer_axes, *field.frame_axes))
        found.attrs.update(_meanings(name, array))
        if not field.outer_axes and array.ndim == 1 and reading.is_series:
            coordinates.setdefault(name, False)
        kind = name.rpartition("/")[0], array.dims, array.shape, str(array.attrs.get("coordinates"))
        if kind not in seen:
            seen.add(kind)
            for path, is_axis in _coordinates_of(layout, name, field, reading.is_series):
                coordinates[path] = coordinates.get(path, False) or is_axis
    for path, is_axis in coordinates.items():
        if is_time(path, arrays[path]) and not reading.is_series:
            continue  # Each sample has its own times.
        found.attrs.update(_meanings(path, arrays[path]))
        if arrays[path].ndim or not _is_duration_or_date(path, arrays[path]):
            values = _ends(arrays[path]) if arrays[path].ndim else arrays[path].load().ravel()
            found.lines[path] = Line(values, math.prod(arrays[path].shape), is_axis)
    found.lines.update({} if reading.select else _name_lists(layout))
    for path, array in arrays.items():
        if array.ndim <= 1 and holds_dates(array):
            found.calendars.setdefault(part_of(path, reading.labels), calendar_name(array.attrs.get("calendar")))
    return found


def declared_by(schema: Schema) -> Declared:
    labels = {dim: np.array(values) for info in schema.values() for dim, values in info.labels.items()}
    lines = {dim: Line(values, len(values), True) for dim, values in labels.items() if dim not in (*TIME_NAMES, "t")}
    return Declared({name: info.dims for name, info in schema.items() if info.dims}, {}, {}, lines)


def _meanings(name: str, array: Array) -> dict[tuple[str, str], str]:
    # Whole numbers that still have a scale were not decoded, so they mean what the scale says.
    keys = (*_MEANINGS, "scale_factor", "add_offset") if array.dtype.kind in "iu" else _MEANINGS
    return {(name, key): str(array.attrs[key]).strip() for key in keys if key in array.attrs}


def _is_duration_or_date(path: str, array: Array) -> bool:
    return is_time(path, array) or array.attrs.get("standard_name") == "forecast_period" or base_name(path) == "step"


def _coordinates_of(layout: Layout, name: str, field: Field, is_series: bool) -> Iterator[tuple[str, bool]]:
    """The arrays that describe a frame of a field, each with whether it labels an axis."""
    coordinates, array = layout.coordinates, field.array
    arrays, dims = coordinates.arrays, {array.dims[axis] for axis in field.frame_axes}
    # The trajectories of a series go on from file to file, so their labels must agree too.
    axes = [*field.frame_axes, *([field.sample_axis] if is_series and field.sample_axis is not None else [])]
    for axis in axes:
        if own := coordinates.of(name, array.dims[axis], array.shape[axis]):
            yield own, True
        along = coordinates.along(name, array.dims[axis], array.shape[axis])
        yield from ((path, True) for path in along if arrays[path].dtype.kind in "SUTO")
    lengths = {array.shape[axis] for axis in field.frame_axes}
    usual = [path for usual in _USUAL_NAMES for path in nearest(arrays, name, usual)]
    for path in [*named_by(arrays, name, "coordinates"), *usual]:
        other = arrays[path]
        if path in layout.fields and layout.fields[path].outer_axes:
            continue
        if (other.ndim == 1 and other.shape[0] in lengths and other.dims[0] in dims | {None}) or (
            not other.ndim and is_series
        ):
            yield path, False


def grids(layout: Layout) -> dict[str, Line]:
    """The edges of curvilinear coordinates. A whole chunk may have to be decoded for each."""
    arrays, lines = layout.coordinates.arrays, {}
    for name, field in layout.fields.items():
        dims = {field.array.dims[axis] for axis in field.frame_axes} - {None}
        for path in named_by(arrays, name, "coordinates"):
            array = arrays[path]
            if array.ndim == 2 and set(array.dims) <= dims and all(array.shape) and array.dtype.kind in "iuf":
                for axis, dim in enumerate(array.dims):
                    if (key := f"{path} along {dim}") not in lines:
                        lines[key] = Line(_ends(array, axis), array.shape[axis], False)
    return lines


def _ends(array: Array, axis: int = 0) -> np.ndarray:
    length, pieces = array.shape[axis], []
    if array.ndim == 1 and 0 < length <= 2 * _ENDS and array.dtype.kind in "iuf":
        return array.load()
    for rows in [slice(0, length)] if length <= 2 * _ENDS else [slice(0, _ENDS), slice(length - _ENDS, length)]:
        selection = tuple(rows if own == axis else slice(0, 1) for own in range(array.ndim))
        pieces.append(np.empty([part.stop - part.start for part in selection], array.dtype))
        if length:
            array.read(selection, pieces[-1])
    values = np.concatenate([piece.ravel() for piece in pieces])
    return np.array(as_text(values), object) if values.dtype.kind in "SUTO" else values


def _name_lists(layout: Layout) -> dict[str, Line]:
    """Attributes that have a name for each entry of some axis, as Anemoi's "variables" does."""
    lengths = {field.array.shape[axis] for field in layout.fields.values() for axis in field.frame_axes}
    lists = {name: names for name, names in layout.contents.notes.items() if isinstance(names, list)}
    for name, value in layout.source.attrs.items():
        if base_name(name) == "name_to_index" and isinstance(value, dict):
            lists[name] = sorted(value, key=lambda key: str(value[key]).zfill(9))
    return {
        name: Line(np.array([str(one) for one in names], object), len(names), base_name(name) in _NAME_LISTS)
        for name, names in lists.items()
        if len(names) in lengths
    }


def positions(layout: Layout, reading: ReadOptions, places: dict[str, str]) -> dict[tuple[str, bool], Sequence[Times]]:
    """For each axis by which the parts of a dict are paired, and whether it is time: each part's coordinate."""
    arrays, found = layout.coordinates.arrays, dict[tuple[str, int], dict[str, str]]()
    for name, field in layout.fields.items():
        part = part_of(name, reading.labels)
        paths: dict[tuple[str, int], str | None] = {}
        for axis, length in enumerate(field.array.shape):
            role = "samples" if axis == field.sample_axis else "time" if axis == field.time_axis else "frames"
            if part not in found.get((role, length), ()):
                path = time_along(layout, name, axis, part)
                if role != "frames" or (path and is_time(path, arrays[path])):
                    paths[role, length] = path
        if (layout.is_one_frame or not field.outer_axes) and reading.sample_axis is None:
            paths["time", 1] = scalar_time(layout, name)
        for key, path in paths.items():
            if path is not None and within(path, part) and math.prod(arrays[path].shape) == key[1]:
                found.setdefault(key, {}).setdefault(part, path)
    paired: dict[tuple[str, bool], Sequence[Times]] = {}
    for (role, _), by_part in found.items():
        if len(by_part) > 1:
            timed = role != "samples" or all(is_time(path, arrays[path]) for path in by_part.values())
            read = [_position(arrays[path], places[part], timed) for part, path in by_part.items()]
            paired[next(iter(by_part.values())), timed] = [times for times in read if times is not None]
    return paired


def _position(array: Array, place: str, timed: bool) -> Times | None:
    return read_times(array, place) if timed else Times(place, _ends(array))
