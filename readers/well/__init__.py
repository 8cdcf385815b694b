"""The Well's data sets."""

from datapipe.readers.well.reader import WellFormat, WellReader

__all__ = ["WellFormat", "WellReader"]
