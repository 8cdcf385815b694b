"""The data layer for physics ML in PyTorch. The format readers are in `datapipe.readers`."""

from datapipe.backends import Backend
from datapipe.backends.threads import ThreadLoader
from datapipe.backends.workers import TorchLoader
from datapipe.dataset import Dataset
from datapipe.errors import DataError, SampleError
from datapipe.loader import DataLoader
from datapipe.order import Shuffle, Weighted, WindowShuffle
from datapipe.reader import BatchRequest, Reader
from datapipe.selection import Crop, TimeWindow
from datapipe.stream import StreamReader
from datapipe.subsampling import Subsampling
from datapipe.transforms import Compose, Transform

__version__ = "0.1.0"

__all__ = [
    "Backend",
    "BatchRequest",
    "Compose",
    "Crop",
    "DataError",
    "DataLoader",
    "Dataset",
    "Reader",
    "SampleError",
    "Shuffle",
    "StreamReader",
    "Subsampling",
    "ThreadLoader",
    "TimeWindow",
    "TorchLoader",
    "Transform",
    "Weighted",
    "WindowShuffle",
]
