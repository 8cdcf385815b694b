"""Fill values that xarray, and so this package, treats in a way that surprises."""

import numpy as np

from datapipe.arrays.source import Array, MemoryArray
from datapipe.arrays.stored.cf import decoded
from datapipe.arrays.stored.views import ArrayView

NETCDF_FILLS = {
    **{f"i{size}": -(2 ** (8 * size - 1)) + 1 + (size == 8) for size in (1, 2, 4, 8)},
    **{f"u{size}": 2 ** (8 * size) - 1 - (size == 8) for size in (1, 2, 4, 8)},
    **dict.fromkeys(["f4", "f8"], 9.969209968386869e36),
}
"""What NetCDF stores where nothing was written, by dtype."""


def caution(name: str, array: Array, low: float, high: float) -> str | None:
    """For a field whose values run from `low` to `high`."""
    layers = [array]
    while isinstance(layers[-1], ArrayView):
        layers.append(layers[-1].parent)
    stored, is_masked = layers[-1].dtype, any(getattr(layer, "changes_values", False) for layer in layers)
    if "_FillValue" in array.attrs:
        if not is_masked or np.ravel(array.attrs["_FillValue"]).tolist() != [0]:
            return None
        return (
            f"{name!r} has the fill value 0, so every zero is read as NaN. That is zarr's default in version 2. "
            "If the zeros are data, pass decode_cf=False."
        )
    if not any(array.dims) or stored.itemsize == 1 or (fill := NETCDF_FILLS.get(stored.str[1:])) is None:
        return None
    raw = MemoryArray(np.array([fill], stored), attrs=array.attrs)
    value = float((decoded(name, raw) if is_masked else raw).load()[0])
    if value not in (low, high):
        return None
    return (
        f"{name!r} holds {value:g}, which is NetCDF's default fill for what was never written. The file does not "
        f"declare it, so it counts as a number. To read it as NaN, set the variable's _FillValue to {fill}."
    )
