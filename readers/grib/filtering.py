"""The option `filter`, and the error that suggests one."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from datapipe.base.errors import DataError, listing
from datapipe.base.options import plain
from datapipe.readers.grib import codes
from datapipe.readers.grib.framing import blank
from datapipe.readers.grib.index import GribIndex
from datapipe.storage.location import Blob

Filter = dict[str, list[Any]]
"""For each key, the values that it may have."""
_NOT_IN_HEADERS = {
    *("packingType", "dataRepresentationTemplateNumber", "bitsPerValue", "bitmapPresent", "numberOfValues"),
    *("numberOfMissing", "min", "max", "average", "offset", "count", "totalLength"),
}
_CLEAREST = ("dataDate", "dataTime", "stepType", "stepRange", "dataType", "expver", "paramId", "gridType")


def as_filter(given: Any) -> Filter:
    given = {} if given is None else plain(given)
    if not isinstance(given, Mapping):
        raise DataError(f'filter must be a dict of GRIB keys and values, such as {{"stepType": "avg"}}, not {given!r}.')
    found = {}
    for key, value in given.items():
        values = list(value) if isinstance(value, list | tuple | range | np.ndarray) else [value]
        if not isinstance(key, str) or not key or ":" in key or key in _NOT_IN_HEADERS:
            raise DataError(f"filter has {key!r}, which is no key of a message's header. Use one such as 'level'.")
        if not values or not all(isinstance(one, str | numbers.Real) for one in values):
            raise DataError(f"filter[{key!r}] must be a text, a number or a list of these, not {value!r}.")
        found[key] = [one.item() if isinstance(one, np.generic) else one for one in values]
    return found


def _typed(key: str, value: Any) -> str:
    """Many keys have both forms: the centre 98 is "ecmf"."""
    return f"{key}:{'str' if isinstance(value, str) else 'float'}"


def keys_of(filter: Filter) -> list[str]:
    return [_typed(key, value) for key, values in filter.items() for value in values]


def passing(index: GribIndex, filter: Filter) -> np.ndarray:
    """The numbers of the messages that the filter keeps."""
    kept, before = np.ones(len(index.messages), bool), list[str]()
    for key, values in filter.items():
        if not (matches := kept & np.any([_matches(index, key, value) for value in values], 0)).any():
            found = sorted(set(index.column(_typed(key, values[0]))[kept]) - {None})
            among = f" among those left by {listing(before)}" if before else ""
            known = f"Values{among}: {listing(map(_shown, found))}." if found else f"None{among} has that key."
            raise DataError(f"filter asks for {key} = {listing(map(_shown, values))}, and no message has it. {known}")
        kept, before = matches, [*before, key]
    return np.flatnonzero(kept)


def _matches(index: GribIndex, key: str, value: Any) -> np.ndarray:
    if isinstance(value, str):
        return index.column(_typed(key, value)) == value
    return np.isclose(index.column(_typed(key, value), float), value, rtol=1e-12, atol=1e-9)


def _shown(value: Any) -> str:
    return repr(value) if isinstance(value, str) else f"{value:.12g}"


def difference(index: GribIndex, blob: Blob, one: int, other: int) -> str:
    """The tail of an error about two messages that can't both be in a field."""
    pair = zip(index.read(blob, [one, other]), index.messages["header"][[one, other]], strict=True)
    keys = [codes.all_keys(blank(message[:length])) for message, length in pair]
    where = f"at bytes {index.offset(one)} and {index.offset(other)}"
    for ours, theirs in zip(*keys, strict=True):
        names = dict.fromkeys([*_CLEAREST, *ours, *theirs])
        if differing := [name for name in names if ours.get(name) != theirs.get(name) and name not in _NOT_IN_HEADERS]:
            shown = listing((f"{name} ({ours.get(name)!r} and {theirs.get(name)!r})" for name in differing), 4)
            key = differing[0]
            example = {key: ours.get(key, theirs.get(key))}
            return f"They lie {where}, and differ in {shown}. Keep one kind, as with filter={example!r}"
    return f"They lie {where}, and differ in their values but in no key. Remove one with grib_copy or wgrib2"
