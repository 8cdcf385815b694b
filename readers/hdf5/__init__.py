"""HDF5 files."""

from datapipe.readers.hdf5.reader import HDF5Format, HDF5Reader

__all__ = ["HDF5Format", "HDF5Reader"]
