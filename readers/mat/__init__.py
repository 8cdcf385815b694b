"""MATLAB files."""

from datapipe.readers.mat.reader import MatFormat, MatReader

__all__ = ["MatFormat", "MatReader"]
