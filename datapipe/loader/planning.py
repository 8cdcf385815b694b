"""The plan that a loader's options mean for data with an index."""

import functools
from typing import Any

from datapipe.backends import Backend
from datapipe.base.errors import DataError
from datapipe.loader.options import LoaderOptions
from datapipe.pipeline.composition import member_sizes, split_records
from datapipe.pipeline.dataset import Dataset
from datapipe.pipeline.multi import members_batch_transforms
from datapipe.plan.base import Batching
from datapipe.plan.by_source import BySource, SourcePlan
from datapipe.plan.indexed import IndexedPlan
from datapipe.plan.order import Extent, Order, SamplerOrder, Sequential, Shuffle, WindowShuffle
from datapipe.sources.indexed import Reader


def members_kept_apart(dataset: Dataset, shuffle: bool | Order) -> list[int] | None:
    """The sizes of the mix's members if each batch comes from one of them."""
    if isinstance(shuffle, BySource):
        return _members(dataset.reader)
    if own := members_batch_transforms(dataset):
        raise DataError(
            f"Dataset {own.members[0]} has batch_transforms, but batches mix the datasets. Pass shuffle=BySource(), "
            "or give them to MultiDataset."
        )
    return None


def _members(reader: Any) -> list[int]:
    if (sizes := member_sizes(reader)) is None:
        raise DataError(f"BySource takes each step from one member of a MultiDataset, and this is {reader!r}.")
    return sizes


def indexed_plan(reader: Reader, batching: Batching, options: LoaderOptions, backend: Backend) -> IndexedPlan:
    order: Order
    shuffle = options.shuffle
    if options.sampler is not None:
        order = SamplerOrder(options.sampler)
    elif isinstance(shuffle, bool):
        order = Sequential() if not shuffle else WindowShuffle() if reader._reads_whole_shards else Shuffle()
    else:
        order = shuffle
    order = backend.order(order, explicit=shuffle is not True)
    splits, replacing = functools.partial(split_records, reader), options.on_error == "replace"
    if isinstance(order, BySource):
        return SourcePlan(batching, _members(reader), order, replacing=replacing, splits=splits)
    extent = Extent(len(reader), reader._block_sizes)
    return IndexedPlan(batching, extent, order, adaptable=shuffle is True, replacing=replacing, splits=splits)
