"""NetCDF files."""

from datapipe.readers.netcdf.reader import NetCDFReader

__all__ = ["NetCDFReader"]
