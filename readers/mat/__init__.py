"""MATLAB files."""

from datapipe.readers.mat.reader import MatReader

__all__ = ["MatReader"]
