"""The readers of file formats. Each is imported on first use."""

import importlib
from typing import TYPE_CHECKING, Any

from datapipe.sources.detection import open_reader

if TYPE_CHECKING:
    from datapipe.readers.files.reader import FileReader
    from datapipe.readers.hdf5.reader import HDF5Reader
    from datapipe.readers.mat.reader import MatReader
    from datapipe.readers.mds.reader import MDSReader
    from datapipe.readers.netcdf.reader import NetCDFReader
    from datapipe.readers.numpy import NumpyReader
    from datapipe.readers.pdebench import PDEBenchReader
    from datapipe.readers.shards.reader import TensorShardsReader
    from datapipe.readers.tar.reader import TarReader
    from datapipe.readers.vtk.reader import VTKReader
    from datapipe.readers.well.reader import WellReader
    from datapipe.readers.zarr.reader import ZarrReader

_MODULES = {
    "FileReader": "files",
    "HDF5Reader": "hdf5",
    "MatReader": "mat",
    "MDSReader": "mds",
    "NetCDFReader": "netcdf",
    "NumpyReader": "numpy",
    "PDEBenchReader": "pdebench",
    "TensorShardsReader": "shards",
    "TarReader": "tar",
    "VTKReader": "vtk",
    "WellReader": "well",
    "ZarrReader": "zarr",
}

__all__ = [
    "FileReader",
    "HDF5Reader",
    "MDSReader",
    "MatReader",
    "NetCDFReader",
    "NumpyReader",
    "PDEBenchReader",
    "TarReader",
    "TensorShardsReader",
    "VTKReader",
    "WellReader",
    "ZarrReader",
    "open_reader",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
