"""Helpers for the tests of the NetCDF, MATLAB, VTK, Well and PDEBench readers."""

import pickle
import uuid

import fsspec
import numpy as np

import datapipe as dp
from datapipe.base.field_names import flatten


def arrays(reader, index=0):
    return {name: tensor.numpy() for name, tensor in flatten(reader[index][0]).items()}


def same(actual, wanted):
    np.testing.assert_array_equal(actual, wanted, strict=True)


def as_url(path):
    """A copy of the file, which can only be read by ranges."""
    url = f"memory://{uuid.uuid4().hex}/{path.name}"
    fsspec.filesystem("memory").pipe(url, path.read_bytes())
    return url


def assert_batches_equal_samples(reader):
    """A pickled copy, read in shuffled batches on threads, gives what the reader gives one sample at a time."""
    copy = pickle.loads(pickle.dumps(reader))
    with dp.DataLoader(copy, 3, shuffle=True, num_workers=2, collate_metadata=True) as loader:
        for batch, metadata in loader:
            for place, entry in enumerate(metadata):
                for name, values in arrays(reader, entry["index"]).items():
                    same(flatten(batch)[name][place].numpy(), values)
