"""The data layer for physics ML in PyTorch. The format readers are in `datapipe.readers`."""

import importlib
from typing import TYPE_CHECKING, Any

from datapipe import transforms
from datapipe.backends import Backend
from datapipe.backends.shards import TensorShardsLoader
from datapipe.backends.threads import ThreadLoader
from datapipe.backends.workers import TorchLoader
from datapipe.dataset import Dataset
from datapipe.errors import DataError, SampleError
from datapipe.images import gpu_normalize
from datapipe.loader import DataLoader
from datapipe.multi import MultiDataset
from datapipe.order import Shuffle, Weighted, WindowShuffle
from datapipe.ragged import ConcatCollator, PadCollator
from datapipe.reader import BatchRequest, Reader
from datapipe.selection import Crop, TimeWindow
from datapipe.shard_writer import write_shards
from datapipe.splitting import split
from datapipe.statistics import compute_stats
from datapipe.stats_file import Stats
from datapipe.stream import StreamReader
from datapipe.subsampling import Subsampling
from datapipe.transforms import *  # noqa: F403

if TYPE_CHECKING:
    from datapipe.backends.dali import DaliLoader
    from datapipe.batch_size import find_batch_size
    from datapipe.spec import DataSpec, LoaderSpec, TrainingSpec

_ON_FIRST_USE = {
    "DaliLoader": "backends.dali",
    "DataSpec": "spec",
    "LoaderSpec": "spec",
    "TrainingSpec": "spec",
    "find_batch_size": "batch_size",
}

__version__ = "0.1.0"

__all__ = [
    "Backend",
    "BatchRequest",
    "ConcatCollator",
    "Crop",
    "DaliLoader",
    "DataError",
    "DataLoader",
    "DataSpec",
    "Dataset",
    "LoaderSpec",
    "MultiDataset",
    "PadCollator",
    "Reader",
    "SampleError",
    "Shuffle",
    "Stats",
    "StreamReader",
    "Subsampling",
    "TensorShardsLoader",
    "ThreadLoader",
    "TimeWindow",
    "TorchLoader",
    "TrainingSpec",
    "Weighted",
    "WindowShuffle",
    "compute_stats",
    "find_batch_size",
    "gpu_normalize",
    "split",
    "write_shards",
]
__all__ += transforms.__all__


def __getattr__(name: str) -> Any:
    if name == "readers":
        return importlib.import_module(f"{__name__}.readers")
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_ON_FIRST_USE[name]}"), name)
