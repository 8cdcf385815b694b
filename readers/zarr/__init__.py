"""Zarr stores."""

from datapipe.readers.zarr.reader import ZarrReader

__all__ = ["ZarrReader"]
