"""Telling NetCDF-4 from other HDF5, which has the same signature and may have dimension scales too."""

import itertools
from collections.abc import Mapping
from typing import Any

import h5py

from datapipe.arrays import Location
from datapipe.arrays.layout.catalog import errors_naming
from datapipe.readers.hdf5.file import opened

ONLY_A_DIMENSION = "This is a netCDF dimension but not a netCDF variable"
_PACKING = ("scale_factor", "add_offset", "_FillValue", "missing_value")
_MARKS = ("_NCProperties", "_nc3_strict", "_Netcdf4Dimid", "_Netcdf4Coordinates")
_NODES_LOOKED_AT = 256


def is_version_4(location: Location) -> bool:
    with errors_naming(location):
        file = opened(location.blob())
        try:
            root, count = file.open(), itertools.count(1)
            # The oldest files have no mark, but NetCDF always has the order of creation tracked.
            ordered = bool(root["/"].id.get_create_plist().get_link_creation_order())

            def verdict(_: str, node: Any) -> bool | None:
                packed = "DIMENSION_LIST" in node.attrs and any(name in node.attrs for name in _PACKING)
                if _is_marked(node.attrs) or (ordered and packed) or _is_only_a_dimension(node):
                    return True
                return None if next(count) < _NODES_LOOKED_AT else False

            return _is_marked(root.attrs) or bool(root.visititems(verdict))
        finally:
            file.close()


def _is_marked(attrs: Mapping[str, Any]) -> bool:
    return any(name in attrs for name in _MARKS)


def _is_only_a_dimension(node: Any) -> bool:
    return isinstance(node, h5py.Dataset) and node.is_scale and ONLY_A_DIMENSION in str(node.attrs.get("NAME"))
