"""Fields as arrays along shared axes: time, the ensemble's member, the level and the grid."""

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from datapipe.arrays import Blob, MemoryArray, Source
from datapipe.arrays.format import Asked
from datapipe.base.dates import EPOCH, iso_dates
from datapipe.base.errors import DataError, listing
from datapipe.base.field_names import within
from datapipe.readers.grib.fields import Field
from datapipe.readers.grib.grid import add_coordinates, axes_of, same_grid
from datapipe.readers.grib.index import GribIndex
from datapipe.readers.grib.values import ABSENT, MessageArray

_PRESSURES = {"isobaricInhPa": "hPa", "isobaricInPa": "Pa"}
_COLUMNS = (*_PRESSURES, "hybrid", "theta", "generalVertical", "generalVerticalLayer")
"""On these a name says nothing of the height, so even one level gets an axis."""
_CALENDAR = "proleptic_gregorian"


class _Axis(NamedTuple):
    dim: str
    values: np.ndarray
    attrs: Mapping[str, Any]


_Axes = dict[str, list[tuple[_Axis, np.ndarray]]]
"""For each field, its axes before the grid's, each with the value that each of its messages has there."""


def add_fields(source: Source, fields: Sequence[Field], index: GribIndex, blob: Blob, asked: Asked) -> None:
    _check_one_grid(fields)
    static = {f.name for f in fields if any(not name or within(f.name, name) for name in asked.static)}
    timed = [field for field in fields if field.name not in static or np.ptp(field.times)]
    axes: _Axes = {field.name: [] for field in fields}
    if timed:
        times = np.unique(np.concatenate([field.times for field in timed]))
        time = _Axis("time", times, {"units": EPOCH, "calendar": _CALENDAR, "standard_name": "time"})
        axes |= {field.name: [(time, field.times)] for field in timed}
    _add_members(axes, fields, static, asked)
    _add_levels(axes, fields, asked)
    tables = {field.name: _table(field, axes[field.name]) for field in fields}
    if timed:
        _note_missing_dates(source, times, {field.name: tables[field.name] for field in timed}, axes, blob)
    coordinates = Source(left_out=source.left_out)
    placed = add_coordinates(coordinates, fields[0].grid)
    for field in fields:
        own = [axis for axis, _ in axes[field.name]]
        attrs = field.attrs | placed | {"GRIB_typeOfLevel": field.level_type}
        attrs |= {} if _has_levels(field) else {"GRIB_level": f"{field.levels[0]:g}"}
        dims = *(axis.dim for axis in own), *axes_of(field.grid).dims
        source.arrays[field.name] = MessageArray(field.name, blob, index, tables[field.name], dims=dims, attrs=attrs)
    for axis in (axis for own in axes.values() for axis, _ in own):
        source.arrays[axis.dim] = MemoryArray(axis.values, dims=[axis.dim], attrs=axis.attrs)
    source.arrays |= coordinates.arrays


def _check_one_grid(fields: Sequence[Field]) -> None:
    if odd := [field for field in fields if not same_grid(fields[0].grid, field.grid)]:
        usual = [field.name for field in fields if field.name not in {one.name for one in odd}]
        raise DataError(
            f"its fields lie on different grids: {listing(usual)} on a {axes_of(fields[0].grid)}, and "
            f"{listing(field.name for field in odd)} on another, such as a {axes_of(odd[0].grid)}. Choose fields of "
            "one grid, or give the file once for each grid in a dict as path."
        )


def _add_members(axes: _Axes, fields: Sequence[Field], static: set[str], asked: Asked) -> None:
    members = {
        f.name: f.members for f in fields if f.members is not None and (f.name not in static or np.ptp(f.members))
    }
    if members and ("number" in asked.selected or np.ptp(np.concatenate(list(members.values())))):
        _add_axis(axes, "number", members, {"standard_name": "realization"}, asked)


def _has_levels(field: Field) -> bool:
    return field.level_type in _COLUMNS or bool(np.ptp(field.levels))


def _add_levels(axes: _Axes, fields: Sequence[Field], asked: Asked) -> None:
    by_type: dict[str, dict[str, np.ndarray]] = {}
    for field in filter(_has_levels, fields):
        by_type.setdefault(field.level_type, {})[field.name] = field.levels
    for kind, levels in by_type.items():
        dim = "level" if len(by_type) == 1 or kind == "isobaricInhPa" else kind
        attrs = {"units": _PRESSURES[kind], "standard_name": "air_pressure"} if kind in _PRESSURES else {}
        _add_axis(axes, dim, levels, attrs | {"long_name": kind}, asked, falling=kind in _PRESSURES)


def _add_axis(
    axes: _Axes, dim: str, values: Mapping[str, np.ndarray], attrs: dict[str, str], asked: Asked, falling: bool = False
) -> None:
    """Fields that differ along it get axes of their own, unless `select` is to choose among what all of them have."""
    distinct = {name: np.unique(own) for name, own in values.items()}
    if dim in asked.selected:
        if not len(common := functools.reduce(np.intersect1d, distinct.values())):
            found = listing(f"{name} has {listing(f'{one:g}' for one in own)}" for name, own in distinct.items())
            raise DataError(f"select has {dim!r}, but the fields have no {dim} in common: {found}. Choose others.")
        distinct = dict.fromkeys(distinct, common)
    made: dict[bytes, _Axis] = {}
    for name in sorted(distinct, key=lambda name: (-len(distinct[name]), name)):
        own = f"{dim}_{name.partition('/')[0]}" if made else dim
        axis = made.setdefault(distinct[name].tobytes(), _Axis(own, distinct[name][:: -1 if falling else 1], attrs))
        axes[name].append((axis, values[name]))


def _table(field: Field, axes: Sequence[tuple[_Axis, np.ndarray]]) -> np.ndarray:
    table = np.full([len(axis.values) for axis, _ in axes], ABSENT, np.int32)
    kept, places = np.ones(len(field.messages), bool), np.zeros(len(field.messages), np.int64)
    for axis, values in axes:
        order = np.argsort(axis.values)
        own = order.take(np.searchsorted(axis.values, values, sorter=order), mode="clip")
        kept, places = kept & (axis.values[own] == values), places * len(order) + own
    table.reshape(-1)[places[kept]] = field.messages[kept]
    return table


def _note_missing_dates(
    source: Source, times: np.ndarray, tables: Mapping[str, np.ndarray], axes: _Axes, blob: Blob
) -> None:
    """A time at which any message is absent is listed as a missing date, so that no sample holds it."""
    lacking = {name: (table == ABSENT).reshape(len(times), -1).any(1) for name, table in tables.items()}
    if not (missing := np.any(list(lacking.values()), 0)).any():
        return
    examples = []
    for name in (name for name, own in lacking.items() if own.any()):
        time, *rest = np.argwhere(tables[name] == ABSENT)[0]
        place = [f"{axis.dim} {axis.values[at]:g}" for (axis, _), at in zip(axes[name][1:], rest, strict=True)]
        first = " ".join([*iso_dates(times[[time]], _CALENDAR), *place])
        examples.append(f"{name} at {lacking[name].sum()} (first {first})")
    found = f"messages are missing at {missing.sum()} of its {len(times)} times: {listing(examples, 5)}."
    way_out = "Choose other fields, narrow the filter, or list a field that is stored once in static_fields."
    if missing.all():
        raise DataError(f"{found} {way_out}")
    warnings.warn(f"{blob.location}: {found} No sample holds those times. {way_out}", stacklevel=1)
    source.attrs["missing_dates"] = iso_dates(times[missing], _CALENDAR)
