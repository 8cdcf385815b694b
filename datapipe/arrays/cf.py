"""Packed and masked values under the CF conventions, decoded to the values and dtypes that xarray gives."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from datapipe.arrays.source import Array, Read
from datapipe.arrays.views import ArrayView
from datapipe.errors import DataError


def decoded(name: str, array: Array) -> Array:
    """`array` with its scale, offset, fill values and sign applied, if it has any."""
    if array.dtype.kind not in "iuf" or not any(key in array.attrs for key in _ATTRIBUTES):
        return array
    try:
        view = _DecodedArray(array)
    except (ValueError, TypeError) as error:
        found = {key: array.attrs[key] for key in _ATTRIBUTES if key in array.attrs}
        raise DataError(
            f"field {name!r} has CF attributes that are not numbers: {found}. Pass decode_cf=False."
        ) from error
    return view if view.changes_values else array


_ATTRIBUTES = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned")


class _DecodedArray(ArrayView):
    def __init__(self, parent: Array) -> None:
        attrs, stored = parent.attrs, parent.dtype
        self._scale, self._offset = _number(attrs.get("scale_factor")), _number(attrs.get("add_offset"))
        sign = {"true": "u", "false": "i"}.get(str(attrs.get("_Unsigned")).lower())
        self._raw = np.dtype(f"{sign}{stored.itemsize}") if sign and stored.kind in "iu" else stored
        given = [value for key in ("missing_value", "_FillValue") for value in np.ravel(attrs.get(key, []))]
        self._fills = [self._as_raw(value, stored) for value in given if value is not None and not np.isnan(value)]
        packed = self._scale is not None or self._offset is not None
        self.changes_values = packed or bool(self._fills) or self._raw != stored
        super().__init__(parent, dtype=self._result_dtype(packed))

    def _as_raw(self, fill: Any, stored: np.dtype) -> Any:
        if stored.kind == "f":
            # A float64 attribute such as 1e20 only equals float32 data once it is rounded as the data was.
            with np.errstate(over="ignore"):
                return stored.type(fill)
        return np.array(int(fill)).astype(self._raw)[()] if self._raw != stored else fill

    def _result_dtype(self, packed: bool) -> np.dtype:
        raw, narrow, wide = self._raw, np.dtype("float32"), np.dtype("float64")
        if not packed and (not self._fills or raw.kind == "f"):
            return raw
        if not packed:
            return narrow if raw.itemsize <= 2 else wide
        scale, offset = (None if value is None else value.dtype for value in (self._scale, self._offset))
        if offset is None:
            return scale if scale is not None and scale.kind == "f" else wide
        # float32 can't hold every 32-bit integer, and an offset of unknown size needs all the precision there is.
        exact = scale is not None and scale == offset == narrow and not (raw.kind in "iu" and raw.itemsize == 4)
        return narrow if exact else wide

    def read_many(self, reads: Sequence[Read]) -> None:
        stored = [(selection, np.empty(out.shape, self.parent.dtype)) for selection, out in reads]
        self.parent.read_many(stored)
        for (_, out), (_, values) in zip(reads, stored, strict=True):
            self._convert(values, out)

    def gather(self, depth: int, slabs: np.ndarray, out: np.ndarray, places: np.ndarray | None) -> None:
        if places is not None:
            return super().gather(depth, slabs, out, places)
        values = np.empty(out.shape, self.parent.dtype)
        self.parent.gather(depth, slabs, values, None)
        self._convert(values, out)

    def _convert(self, values: np.ndarray, out: np.ndarray) -> None:
        values = values.view(self._raw)
        out[...] = values
        for fill in set(self._fills):
            np.copyto(out, np.nan, where=values == fill)
        if self._scale is not None:
            out *= self._scale
        if self._offset is not None:
            out += self._offset


def _number(value: Any) -> Any:
    if value is None:
        return None
    number = np.asarray(value).reshape(())
    if number.dtype.kind not in "iuf":
        raise TypeError(value)
    return number[()]
