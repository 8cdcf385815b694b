"""Small readers, transforms and comparisons that many tests use, in a module that spawned workers can import."""

import sys

import h5py
import numpy as np
import torch

import datapipe as dp
from datapipe.base.batch import Batch
from datapipe.base.field_names import flatten, nest
from datapipe.base.memory import Memory
from datapipe.base.rng import BatchKeys
from datapipe.sources.request import ColumnRequest

ON_LINUX = sys.platform == "linux"
BACKENDS = [("threads", 0), ("threads", 2), ("torch", 2), *[("dali", 2)] * ON_LINUX]


class Counting(dp.Reader):
    """Sample i has id i, a draw, and points whose values are their row numbers."""

    def __init__(self, size=10, points=20, **options):
        super().__init__(**options)
        self.size, self.points = size, points

    def __len__(self):
        return self.size

    def _load_sample(self, index):
        return {"id": np.int64(index), "draw": self.rng.random(), "row": np.arange(self.points)}


class Listed(dp.Reader):
    """The given samples, with their metadata and their `FieldInfo`."""

    def __init__(self, samples, metadata=None, described=None, **options):
        super().__init__(**options)
        self.samples, self.metadata, self.described = samples, metadata, described

    def __len__(self):
        return len(self.samples)

    def _load_sample(self, index):
        return self.samples[index]

    def _get_sample_metadata(self, index):
        return self.metadata[index] if self.metadata else {}

    def _describe_fields(self):
        return self.described or {}


class Simulation(dp.StreamReader):
    """Yields one array again and again, changed in place."""

    def __init__(self, size=23, **options):
        super().__init__(**{"shuffle_buffer": 5} | options)
        self.size = size

    def _iter_samples(self):
        state = np.zeros((), np.int64)
        for step in range(self.size):
            state[...] = step
            yield {"id": state, "row": np.arange(30)}, {"step": step}


class Jitter(dp.Transform):
    def __call__(self, data):
        draws = torch.tensor([rng.random() for rng in self.rngs(data)], dtype=torch.float64)
        return data.set("jitter", draws.reshape(data.batch_size))


def write_hdf5(path, arrays, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file.create_dataset(name, data=values, **(options if np.ndim(values) else {}))
    return path


def frozen(batch):
    """A value that is equal only for equal names, dtypes, shapes and values."""
    return {name: (value.dtype, tuple(value.shape), value.tolist()) for name, value in flatten(batch).items()}


def whole_batch(reader, keys):
    """Not through a loader, which would hide a failure by reading the samples one at a time."""
    request = ColumnRequest(BatchKeys.of(keys), Memory())
    columns = Batch(request.keys, request.memory, reader._read_whole(request, False)[0]).columns()
    return nest({name: column.values for name, column in columns.items()}, [len(keys)])


def run(loader):
    return [frozen(batch) for batch in loader]


def ids(batches):
    return [index for batch in batches for index in batch["id"].reshape(-1).tolist()]
