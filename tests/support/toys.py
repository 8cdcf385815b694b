"""Small readers, transforms and comparisons that many tests use, in a module that spawned workers can import."""

import sys

import h5py
import numpy as np
import torch

import datapipe as dp
from datapipe.base.field_names import flatten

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


def run(loader):
    return [frozen(batch) for batch in loader]


def ids(batches):
    return [index for batch in batches for index in batch["id"].reshape(-1).tolist()]
