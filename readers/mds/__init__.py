"""MosaicML Streaming data sets."""

from datapipe.readers.mds.reader import MDSReader

__all__ = ["MDSReader"]
