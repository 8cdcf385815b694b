"""GRIB files."""

from datapipe.readers.grib.reader import GribFormat, GribReader

__all__ = ["GribFormat", "GribReader"]
