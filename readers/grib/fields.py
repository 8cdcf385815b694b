"""Which messages make each field, and which fields a reader has asked for."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from datapipe.arrays import Blob, Source
from datapipe.arrays.format import Asked
from datapipe.base.dates import iso_dates
from datapipe.base.errors import DataError
from datapipe.base.field_names import within
from datapipe.readers.grib.filtering import difference
from datapipe.readers.grib.grid import Grid, axes_of, same_grid
from datapipe.readers.grib.index import GribIndex

_ATTRIBUTES = {"units": "units", "long_name": "name", "standard_name": "cfName", "GRIB_stepType": "stepType"}


class Field(NamedTuple):
    """The messages of one variable on one type of level. Each array has an entry for each."""

    name: str
    level_type: str
    grid: Grid
    attrs: dict[str, str]
    messages: np.ndarray
    times: np.ndarray
    members: np.ndarray | None
    levels: np.ndarray


def by_name(index: GribIndex, numbers: np.ndarray, asked: Asked) -> dict[str, np.ndarray]:
    """The messages of each field.

    A name has its type of level where that tells it from another, or where it is asked for so: in a series, only
    some files may have the other.
    """
    found: dict[tuple[str, str], list[int]] = {}
    names, types = index.column("cfVarName:str")[numbers], index.column("typeOfLevel:str")[numbers]
    for number, name, level_type in zip(numbers.tolist(), names, types, strict=True):
        found.setdefault((name, level_type or "unknown"), []).append(number)
    counts = Counter(name for name, _ in found)
    return {
        f"{name}/{kind}" if counts[name] > 1 or f"{name}/{kind}" in (asked.fields or ()) else name: np.array(own)
        for (name, kind), own in found.items()
    }


def chosen_fields(
    index: GribIndex, blob: Blob, named: Mapping[str, np.ndarray], asked: Asked, source: Source
) -> list[Field]:
    """Those that can't be read are set aside in `source`."""
    wanted = [name.partition("@")[0] for name in asked.fields or named]
    chosen = [name for name in named if any(within(name, one) for one in wanted)]
    described = _Describer(index, blob)
    fields = []
    for name in chosen or named:
        with source.setting_aside(name):
            fields.append(described.field(name, named[name]))
        if fields and not chosen:
            break  # Only coordinates or defaults are wanted, and one field will do for the axes.
    source.left_out |= {name: "it is not in fields" for name in named if name not in chosen}
    return fields


class _Describer:
    def __init__(self, index: GribIndex, blob: Blob) -> None:
        self._index, self._blob = index, blob
        self._texts = {key: index.column(f"{key}:str") for key in (*_ATTRIBUTES.values(), "typeOfLevel")}
        self._levels = np.nan_to_num(index.column("level:float", float))
        self._members = index.column("number:float", float)
        self._dates, self._clocks = (index.column(f"validity{key}:float", float) for key in ("Date", "Time"))

    def field(self, name: str, messages: np.ndarray) -> Field:
        first, members, levels = messages[0], self._members[messages], self._levels[messages]
        grid, times = self._grid(messages), self._times(messages)
        places = np.stack([times, np.nan_to_num(members), levels])
        order = np.lexsort(places[::-1])
        if len(twice := np.flatnonzero(~np.diff(places[:, order]).any(0))):
            one, other = order[twice[0] : twice[0] + 2]
            place = f"{iso_dates(times[[one]], 'standard')[0]}, level {levels[one]:g}"
            raise self._clash(f"two messages are for {place}", messages[one], messages[other])
        for key in ("units", "stepType"):
            if len(odd := messages[self._texts[key][messages] != self._texts[key][first]]):
                raise self._clash(f"two of its messages have different {key}", first, odd[0])
        attrs = {attribute: self._texts[key][first] for attribute, key in _ATTRIBUTES.items()}
        attrs = {key: text for key, text in attrs.items() if text not in (None, "unknown", "~")}
        members = None if np.isnan(members).all() else np.nan_to_num(members).astype(np.int64)
        return Field(
            name, self._texts["typeOfLevel"][first] or "unknown", grid, attrs, messages, times, members, levels
        )

    def _clash(self, found: str, one: int, other: int) -> DataError:
        return DataError(f"{found}. {difference(self._index, self._blob, one, other)}")

    def _grid(self, messages: np.ndarray) -> Grid:
        numbers = self._index.messages["grid"][messages]
        axes_of(grid := self._index.grid(numbers[0]))
        for number, place in zip(*np.unique(numbers, return_index=True), strict=True):
            if not same_grid(grid, self._index.grid(number)):
                raise self._clash("two of its messages have different grids", messages[0], messages[place])
        return grid

    def _times(self, messages: np.ndarray) -> np.ndarray:
        """The valid times, in seconds since 1970."""
        dates, clocks = (np.nan_to_num(own[messages]).astype(np.int64) for own in (self._dates, self._clocks))
        months = (dates // 10000 - 1970) * 12 + dates // 100 % 100 - 1
        days = months.astype("M8[M]").astype("M8[D]") + (dates % 100 - 1)
        if len(odd := np.flatnonzero((days.astype("M8[M]").astype(np.int64) != months) | (dates < 10101))):
            offset = self._index.offset(messages[odd[0]])
            raise DataError(f"its message at byte {offset} has no valid date. Set one with grib_set")
        return days.astype(np.int64) * 86400 + clocks // 100 * 3600 + clocks % 100 * 60
