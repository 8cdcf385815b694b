"""Zarr stores."""

from datapipe.readers.zarr.reader import ZarrFormat, ZarrReader

__all__ = ["ZarrFormat", "ZarrReader"]
