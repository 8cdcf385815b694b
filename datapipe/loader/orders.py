"""What a loader's order asks of its data, checked when the loader is built."""

import warnings
from typing import Any

import numpy as np

from datapipe.base.errors import DataError
from datapipe.base.runs import offsets_of
from datapipe.pipeline.composition import member_sizes
from datapipe.pipeline.dataset import Dataset
from datapipe.pipeline.fetching import waste_of
from datapipe.pipeline.multi import members_batch_transforms
from datapipe.plan.by_source import BySource
from datapipe.plan.order import Order, SamplerOrder, Sequential, is_by_chunk
from datapipe.sources.indexed import Reader


def members_kept_apart(dataset: Dataset, shuffle: Any) -> list[int] | None:
    """The sizes of the mix's members if each batch comes from one of them."""
    if isinstance(shuffle, BySource):
        if (sizes := member_sizes(dataset.reader)) is None:
            raise DataError(f"BySource takes each step from one member of a MultiDataset, not of {dataset.reader!r}.")
        return sizes
    if own := members_batch_transforms(dataset):
        raise DataError(
            f"Dataset {own.members[0]} has batch_transforms, but batches mix the datasets. Pass shuffle=BySource(), "
            "or give them to MultiDataset."
        )
    return None


def warn_of_waste(reader: Reader, order: Order) -> None:
    """Of a shuffle that leaves each sample to decode its chunks alone. The first sample of each member is tried."""
    in_turn = isinstance(order, Sequential | SamplerOrder) or (isinstance(order, BySource) and not order.shuffle)
    if in_turn or is_by_chunk(order):
        return
    advice = 'If a chunk holds many samples, shuffle=WindowShuffle(by="chunk") decodes it once for all. If not, write'
    for first in np.unique(offsets_of(member_sizes(reader) or [len(reader)]))[:-1].tolist():
        if waste := waste_of(reader, first):
            start = "Write" if isinstance(order, BySource) else advice
            warnings.warn(f"{waste} {start} the data again with smaller chunks.", stacklevel=3)
            return
