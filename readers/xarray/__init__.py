"""xarray's Datasets and DataArrays."""

from datapipe.readers.xarray.reader import XarrayFormat, XarrayReader

__all__ = ["XarrayFormat", "XarrayReader"]
