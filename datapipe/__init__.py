"""The data layer for physics ML in PyTorch. The format readers are in `datapipe.readers`."""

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
from datapipe.stream import StreamReader
from datapipe.subsampling import Subsampling
from datapipe.transforms import *  # noqa: F403

__version__ = "0.1.0"

__all__ = [
    "Backend",
    "BatchRequest",
    "ConcatCollator",
    "Crop",
    "DataError",
    "DataLoader",
    "Dataset",
    "MultiDataset",
    "PadCollator",
    "Reader",
    "SampleError",
    "Shuffle",
    "StreamReader",
    "Subsampling",
    "TensorShardsLoader",
    "ThreadLoader",
    "TimeWindow",
    "TorchLoader",
    "Weighted",
    "WindowShuffle",
    "compute_stats",
    "gpu_normalize",
    "split",
    "write_shards",
]
__all__ += transforms.__all__
