"""The Well's data sets."""

from datapipe.readers.well.reader import WellReader

__all__ = ["WellReader"]
