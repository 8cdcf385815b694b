"""The readers of file formats. Each is imported on first use."""

import importlib
from typing import TYPE_CHECKING, Any

from datapipe.formats import open_reader

if TYPE_CHECKING:
    from datapipe.readers.hdf5 import HDF5Reader
    from datapipe.readers.numpy import NumpyReader
    from datapipe.readers.zarr import ZarrReader

_MODULES = {
    "HDF5Reader": "hdf5",
    "NumpyReader": "numpy",
    "ZarrReader": "zarr",
}

__all__ = [
    "HDF5Reader",
    "NumpyReader",
    "ZarrReader",
    "open_reader",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
