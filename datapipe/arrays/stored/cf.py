"""Packed and masked values under the CF conventions, decoded to the values and dtypes that xarray gives.

Fill values are compared as they are stored. So the few that xarray misses, having rounded the data first or not the
attribute, are masked here.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from datapipe.arrays.source import Array, Read
from datapipe.arrays.stored.ragged import RaggedArray
from datapipe.arrays.stored.views import ArrayView
from datapipe.base.errors import DataError
from datapipe.base.memory import CACHED_BYTES

_FILLS = ("missing_value", "_FillValue")
_ATTRIBUTES = ("scale_factor", "add_offset", *_FILLS, "_Unsigned", "dtype")
_NARROW, _WIDE = np.dtype("float32"), np.dtype("float64")


def decoded(name: str, array: Array) -> Array:
    """`array` with its scale, offset, fill values and sign applied, if it has any."""
    if array.dtype.kind not in "iuf" or not (present := array.attrs.keys() & _ATTRIBUTES):
        return array
    if (
        present == {"_FillValue"}
        and isinstance(fill := array.attrs["_FillValue"], float | np.floating)
        and fill != fill
    ):
        return array  # xarray gives every float this one.
    if isinstance(array, RaggedArray):
        return array.through(lambda row: decoded(name, row))
    try:
        view = _DecodedArray(array)
    except (ValueError, TypeError) as error:
        found = {key: array.attrs[key] for key in _ATTRIBUTES if key in array.attrs}
        raise DataError(
            f"field {name!r} has CF attributes that are not numbers: {found}. Pass decode_cf=False."
        ) from error
    return view if view.changes_values else array


class _DecodedArray(ArrayView):
    def __init__(self, parent: Array) -> None:
        attrs, stored = parent.attrs, parent.dtype
        self._scale, self._offset = _number(attrs.get("scale_factor")), _number(attrs.get("add_offset"))
        sign = {"true": "u", "false": "i"}.get(str(attrs.get("_Unsigned")).lower())
        self._raw = np.dtype(f"{sign}{stored.itemsize}") if sign and stored.kind in "iu" else stored
        given = [value for key in _FILLS for value in np.ravel(attrs.get(key, [])).tolist() if value is not None]
        real = [value for value in given if value == value]  # NaN needs no masking.
        self._fills = {fill for value in real if (fill := _as_raw(value, stored, self._raw)) is not None}
        if self._scale is None and self._offset is None:
            dtype = self._raw if not real or stored.kind == "f" else _NARROW if stored.itemsize <= 2 else _WIDE
            # This is how xarray stores booleans in NetCDF.
            dtype = np.dtype(bool) if str(attrs.get("dtype")) == "bool" and not real else dtype
            self.changes_values = bool(self._fills) or dtype != stored
        else:
            dtype = stored if stored.kind == "f" and given and not real else self._unpacked_dtype(bool(real))
            self.changes_values = True
        super().__init__(parent, dtype=dtype)

    def _unpacked_dtype(self, masked: bool) -> np.dtype:
        scale, offset = (None if value is None else np.asarray(value).dtype for value in (self._scale, self._offset))
        if scale is not None and offset is None:
            return scale if scale.kind == "f" or (np.can_cast(self._raw, scale) and not masked) else _WIDE
        # float32 can't hold every 32-bit integer, and an offset of unknown size needs all the precision there is.
        narrow = scale is not None and scale == offset == _NARROW
        return _NARROW if narrow and not (self._raw.kind in "iu" and self._raw.itemsize == 4) else _WIDE

    def read_many(self, reads: Sequence[Read]) -> None:
        stored = [(selection, self._buffer(out)) for selection, out in reads]
        self.parent.read_many(stored)
        for (_, out), (_, values) in zip(reads, stored, strict=True):
            self._convert(values, out)

    def gather(self, depth: int, slabs: np.ndarray, out: np.ndarray, places: np.ndarray | None) -> None:
        if places is not None:
            return super().gather(depth, slabs, out, places)
        values = self._buffer(out)
        self.parent.gather(depth, slabs, values, None)
        self._convert(values, out)

    def _buffer(self, out: np.ndarray) -> np.ndarray:
        return out if self.dtype == self.parent.dtype else np.empty(out.shape, self.parent.dtype)

    def _convert(self, values: np.ndarray, out: np.ndarray) -> None:
        if out.nbytes > CACHED_BYTES:
            together = CACHED_BYTES * len(out) // out.nbytes
            for start in range(0, len(out), together or 1):
                part = slice(start, start + together) if together else start
                block = out[part]
                self._convert(block if values is out else values[part], block)
            return
        if values is not out:
            out[...] = values = values.view(self._raw)
        for fill in self._fills:
            np.copyto(out, np.nan, where=values == fill)
        if self._scale is not None:
            out *= self._scale
        if self._offset is not None:
            out += self._offset


def _as_raw(fill: Any, stored: np.dtype, raw: np.dtype) -> Any:
    """The raw value that `fill` stands for, or None if no stored value can equal it."""
    if isinstance(fill, str | bytes):
        try:
            fill = float(fill)
        except ValueError:
            return None
    if stored.kind == "f":
        # A float64 attribute such as 1e20 only equals float32 data once it is rounded as the data was.
        with np.errstate(over="ignore"):
            rounded = stored.type(fill)
        return rounded if np.isinf(rounded) == np.isinf(float(fill)) else None
    # Under _Unsigned, writers give the fill with either sign.
    for dtype in (raw, stored):
        if np.iinfo(dtype).min <= fill <= np.iinfo(dtype).max and fill == int(fill):
            return np.array(int(fill), dtype).view(raw)[()]
    return None


def _number(value: Any) -> Any:
    """A NumPy scalar, or a Python number as it is: the two round differently when they multiply float32."""
    if value is None or type(value) in (int, float):
        return value
    number = np.asarray(value).reshape(())
    if number.dtype.kind not in "iuf":
        raise TypeError(value)
    return number[()]
