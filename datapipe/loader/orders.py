"""What a loader's order asks of its data, checked when the loader is built."""

import itertools
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from datapipe.base.errors import DataError
from datapipe.base.rng import BatchKeys
from datapipe.base.runs import offsets_of
from datapipe.pipeline.composition import member_sizes
from datapipe.pipeline.dataset import Dataset
from datapipe.pipeline.fetching import Fetcher, waste_of
from datapipe.pipeline.keeping import Chunk, chunks_of
from datapipe.pipeline.multi import members_batch_transforms
from datapipe.plan.base import Batching, Task
from datapipe.plan.by_source import BySource
from datapipe.plan.indexed import IndexedPlan
from datapipe.plan.order import Order, SamplerOrder, Sequential, is_by_chunk
from datapipe.plan.outlook import outlooks_in_turn
from datapipe.sources.indexed import Reader

_STEPS_TRIED = 4
_WORTH_KEEPING = 1.5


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


def steps_share_chunks(reader: Reader, plan: IndexedPlan) -> bool:
    """Whether samples come in their stored order, and steps would decode each other's chunks again.

    The first few steps of each member are tried.
    """
    order, batching = plan.order, plan.batching
    if isinstance(order, SamplerOrder) and isinstance(order.sampler, range) and order.sampler.step == 1:
        span = order.sampler
    elif isinstance(order, Sequential) or (isinstance(order, BySource) and not order.shuffle):
        span = range(len(reader))
    else:
        return False
    if (files := plan.extent.blocks) is not None and len(files) == len(reader):
        return False  # Samples that are files of their own are not opened to find that out.
    edges = np.unique(offsets_of(member_sizes(reader) or [len(reader)]).clip(span.start, span.stop)).tolist()
    return any(_shares_chunks(Fetcher(reader), range(*ends), batching) for ends in itertools.pairwise(edges))


def _shares_chunks(fetcher: Fetcher, samples: range, batching: Batching) -> bool:
    own, size = samples[batching.rank :: batching.world_size], batching.batch_size
    decoded: list[Chunk] = []
    for first in range(0, min(len(own), _STEPS_TRIED * size), size):
        step = own[first : first + size]
        indices = np.arange(step.start, step.stop, step.step)
        decoded += chunks_of(fetcher, [BatchKeys(batching.seed, 0, indices, np.zeros_like(indices))])
        if not decoded:
            return False
    each, once = (sum(array.chunk_bytes for array, _ in chunks) for chunks in (decoded, set(decoded)))
    return each >= _WORTH_KEEPING * once > 0


def with_outlooks(tasks: Iterator[Task]) -> Iterator[Task]:
    """The tasks of steps that share chunks, each with the samples whose chunks to keep."""
    tasks, coming = itertools.tee(tasks)
    outlooks = outlooks_in_turn(task.keys for task in coming)
    return (task._replace(outlook=outlook) for task, outlook in zip(tasks, outlooks, strict=True))
