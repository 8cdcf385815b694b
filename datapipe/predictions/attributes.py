"""The stored attributes that still hold for a prediction, in a form that NetCDF and Zarr can both write."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from datapipe.arrays.layout.clock import ABSENCES
from datapipe.arrays.layout.fields import as_text
from datapipe.arrays.source import Array

_PACKING = ("scale_factor", "add_offset", "missing_value")
_OF_STORED_VALUES = ("dtype", "valid_range", "valid_min", "valid_max", "actual_range", *ABSENCES)
_OF_OTHER_ARRAYS = ("coordinates", "bounds", "climatology", "cell_measures", "ancillary_variables", "formula_terms")
_OF_HDF5 = ("CLASS", "NAME", "DIMENSION_LIST", "REFERENCE_LIST", "DIMENSION_LABELS")


def attributes_of(array: Array) -> dict[str, Any]:
    # Integers that were read without decoding are still packed, and xarray unpacks them when it opens the result.
    return portable(array.attrs, keep=_PACKING if array.dtype.kind in "iu" else ())


def portable(attrs: Mapping[str, Any], keep: tuple[str, ...] = ()) -> dict[str, Any]:
    dropped = {*_PACKING, *_OF_STORED_VALUES, *_OF_OTHER_ARRAYS, *_OF_HDF5}.difference(keep)
    return {
        name: _value(value)
        for name, value in attrs.items()
        if name not in dropped and not name.startswith("_") and "/" not in name and value is not None
    }


def _value(value: Any) -> Any:
    """Text, a number, or a list of either. Anything else becomes JSON."""
    items = list(value) if isinstance(value, list | tuple) else [value]
    if items and all(isinstance(item, str | bytes) for item in items):
        return as_text(np.array(value, object))
    if items and all(isinstance(item, int | float | np.generic | np.ndarray) for item in items):
        array = np.asarray(value if all(np.ndim(item) == 0 for item in items) or len(items) == 1 else None)
        if array.ndim < 2 and array.dtype.kind in "iuf":
            return value
        if array.ndim < 2 and array.dtype.kind in "SU":
            return as_text(array)
    return json.dumps(value, default=lambda item: item.tolist() if hasattr(item, "tolist") else str(item))
