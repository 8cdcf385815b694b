"""NetCDF files."""

from datapipe.readers.netcdf.reader import NetCDFFormat, NetCDFReader

__all__ = ["NetCDFFormat", "NetCDFReader"]
