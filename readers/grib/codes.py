"""All calls to ecCodes."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from datapipe.base.errors import DataError
from datapipe.base.optional import require

_MISSING = float(np.finfo(np.float32).max)
"""ecCodes' own mark for a missing point is 9999, which real values can be."""
_NO_UNIT = 255
_SCALED = ("scaledValue", "scaleFactor")
_TYPES = {"str": str, "float": float}
_DESCRIBING = ("parameter", "time", "vertical", "mars", "ls", "geography")


class _Calls:
    """Makes a fork wait for the calls in progress. Otherwise the child may inherit a held lock of ecCodes."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._door, self._idle, self._count = threading.Lock(), threading.Condition(), 0

    def __enter__(self) -> None:
        with self._door, self._idle:
            self._count += 1

    def __exit__(self, *_: object) -> None:
        with self._idle:
            self._count -= 1
            self._idle.notify_all()

    def pause(self) -> None:
        self._door.acquire()
        with self._idle:
            self._idle.wait_for(lambda: not self._count)

    def resume(self) -> None:
        self._door.release()


_CALLS = _Calls()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_CALLS.pause, after_in_parent=_CALLS.resume, after_in_child=_CALLS.reset)


@contextmanager
def _opened(message: bytes) -> Iterator[tuple[Any, int]]:
    eccodes = require("eccodes", "grib")
    with _CALLS:
        try:
            handle = eccodes.codes_new_from_message(message)
            try:
                yield eccodes, handle
            finally:
                eccodes.codes_release(handle)
        except eccodes.CodesInternalError as error:
            raise DataError(f"ecCodes reports: {error}") from None


def version() -> str:
    return require("eccodes", "grib").codes_get_api_version()


def read_keys(message: bytes, keys: Sequence[str]) -> list[Any]:
    """Each key is written "name:str" or "name:float". One that the message lacks gives None."""
    with _opened(message) as (eccodes, handle):
        return [_get(eccodes, handle, key) for key in keys]


def _get(eccodes: Any, handle: int, key: str) -> Any:
    name, _, kind = key.partition(":")
    if name.startswith("validity") and _get(eccodes, handle, "stepUnits:float") == _NO_UNIT:
        # ecCodes would loop for ever. A step of 0 needs no unit.
        is_start = _get(eccodes, handle, "forecastTime:float") == 0
        return _get(eccodes, handle, key.replace("validity", "data")) if is_start else None
    if key == "level:float" and _get(eccodes, handle, "typeOfLevel:str") == "isobaricInhPa":
        # ecCodes cuts 2.5 hPa down to 2.
        pascals, scale = (_get(eccodes, handle, f"{own}OfFirstFixedSurface:float") for own in _SCALED)
        if pascals is not None and abs(scale) < 10:
            return pascals / 10 ** (scale + 2)
    try:
        return eccodes.codes_get(handle, name, _TYPES.get(kind))
    except eccodes.CodesInternalError:
        return None


def all_keys(message: bytes) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keys that people know a message by, and then every key that is stored. Only those with one value count."""
    with _opened(message) as (eccodes, handle):

        def of(namespace: str | None) -> dict[str, Any]:
            iterator, names = eccodes.codes_keys_iterator_new(handle, namespace), []
            if namespace is None:
                eccodes.codes_skip_computed(iterator)
            while eccodes.codes_keys_iterator_next(iterator):
                names.append(eccodes.codes_keys_iterator_get_name(iterator))
            eccodes.codes_keys_iterator_delete(iterator)
            found = {name: _get(eccodes, handle, name) for name in names}
            return {name: value for name, value in found.items() if value is not None}

        return {name: value for namespace in _DESCRIBING for name, value in of(namespace).items()}, of(None)


def read_values(message: bytes) -> np.ndarray:
    """As float32, in the order in which they are stored, with NaN where there is none."""
    with _opened(message) as (eccodes, handle):
        eccodes.codes_set(handle, "missingValue", _MISSING)
        values = eccodes.codes_get_values(handle).astype(np.float32)  # The float32 call fails on JPEG packing.
    values[values == _MISSING] = np.nan
    return values


def read_places(message: bytes, scanning_mode: int | None) -> tuple[np.ndarray, np.ndarray]:
    """The latitude and the longitude of each point, if it were stored in this mode."""
    with _opened(message) as (eccodes, handle):
        if scanning_mode is not None:
            eccodes.codes_set(handle, "scanningMode", scanning_mode)
        return eccodes.codes_get_array(handle, "latitudes"), eccodes.codes_get_array(handle, "longitudes")
