"""WebDataset tars."""

from datapipe.readers.tar.reader import TarReader

__all__ = ["TarReader"]
