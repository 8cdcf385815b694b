"""xarray's Datasets and DataArrays. xarray itself is never imported: whoever has such an object has done that."""

import os
from typing import Any

from datapipe.arrays import ArrayReader, Format, Source
from datapipe.base.errors import DataError
from datapipe.base.options import is_omegaconf
from datapipe.readers.xarray.arrays import as_array
from datapipe.readers.xarray.origin import XarrayOrigin
from datapipe.storage.held import reader_for


class XarrayFormat(Format):
    """The variables of an xarray Dataset or DataArray, with the values that xarray gives."""

    origin_type = XarrayOrigin

    def open(self, origin: XarrayOrigin) -> Source:
        source = Source(attrs=dict(origin.attrs))
        for name in origin.variables:
            if isinstance(array := as_array(origin, name), str):
                source.left_out[name] = array
            else:
                source.arrays[name] = array
        return source


class XarrayReader(ArrayReader, format=XarrayFormat()):
    """Reads an xarray Dataset or DataArray, in memory or lazy. An unnamed DataArray is the field "data".

    Args:
        dataset: One such object, or a list or dict of them, which are joined as files are.
        **options: As for `ArrayReader`.
    """

    def __init__(self, dataset: Any, **options: Any) -> None:
        if isinstance(dataset, str | os.PathLike):
            raise DataError(
                "XarrayReader takes a Dataset or a DataArray, and this is a path. Open it with xarray.open_dataset "
                "first, or pass it to open_reader."
            )
        if not isinstance(dataset, dict | list | tuple) and not is_omegaconf(dataset) and not reader_for(dataset):
            raise DataError(f"XarrayReader takes a Dataset or a DataArray, not a {type(dataset).__name__}.")
        super().__init__(dataset, **options)
