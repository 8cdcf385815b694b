"""Loose files, one for each sample."""

from datapipe.readers.files.reader import FileReader

__all__ = ["FileReader"]
