"""One pass over a data set for the mean, deviation and range of its fields."""

import math
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from datapipe.backends.choice import general_backend
from datapipe.base.budget import MemoryBudget
from datapipe.base.errors import DataError
from datapipe.base.options import integer, is_omegaconf, plain
from datapipe.base.progress import reporter
from datapipe.base.ranks import from_all_ranks, sharing_ranks
from datapipe.loader.loader import DataLoader
from datapipe.pipeline.dataset import Dataset
from datapipe.sources.adapters import is_path
from datapipe.sources.indexed import Reader
from datapipe.stats.moments import Summary, accumulate, as_field_stats, merged
from datapipe.stats.summarize import Summarize
from datapipe.stats_file import Stats, writable

_BLOCKS = 1024
"""Sums round by their order, so that is fixed: sample by sample within these blocks, then the blocks in pairs."""


_BATCH_BYTES = 16 << 20


def _fitting(batch_size: int, dataset: Dataset, budget: MemoryBudget) -> int:
    """Batches only spread the cost of a call, which large samples don't need. Those of unknown size may be large."""
    size = 0
    for info in dataset.reader._known_schema(probe=True).values():
        if info.shape is None or info.dtype is None or None in info.shape:
            return 1
        size += math.prod(length or 0 for length in info.shape) * info.dtype.itemsize
    return max(1, min(batch_size, min(_BATCH_BYTES, budget.total // 16) // size)) if size else 1


def compute_stats(
    source: Any,
    keys: Any = None,
    *,
    channel_axis: int | str | Mapping[str, int | str | None] | None = None,
    output: str | os.PathLike[str] | None = None,
    masks: Mapping[str, str] | None = None,
    progress: bool | Callable[[int, int | None], Any] = False,
    distributed: bool = True,
    batch_size: int = 8,
    num_workers: int | None = None,
    backend: Any = None,
    seed: int = 0,
    memory_budget: int | str | None = None,
) -> Stats:
    """Measure fields in float64, leaving out NaN and padding. Workers, ranks and batch size don't change a bit of it.

    Args:
        source: A reader, a path, or a Dataset, whose transforms are applied.
        keys: The default is every floating-point field. Under a time window, "u" pools "input/u" and "target/u".
        channel_axis: The axis or dimension of a sample's field that is measured entry by entry: one for all keys, or
            a dict by key. Where one name is given for all, the fields that lack that dimension are measured whole.
        output: Where to save the result as JSON.
        masks: For a key, the field that is False where values don't count. Padding that the schema knows needs none.
        progress: True for a bar, or a function that is given this rank's samples done and their total.
        distributed: Where `torch.distributed` is initialised, all ranks must call this; they share the work, and
            rank 0 saves. With False, this process does it all.
        batch_size: The most samples that a worker loads at once. It takes fewer of large ones.
        seed: The seed of any subsampling or random transform.
        memory_budget: As for `DataLoader`.
    """
    rank, world_size = sharing_ranks(distributed)
    source = plain(source) if is_omegaconf(source) else source
    opened: list[Dataset] = []

    def measure() -> tuple[int, list[Summary]]:
        dataset = Dataset._of(source)._on_host()
        opened.append(dataset)
        if output is not None and rank == 0:
            # Better to fail now than after the pass.
            _refuse_to_overwrite(writable(output), dataset)
        reader, indices, block_size = dataset.reader, None, 1 << 62
        summarize = Summarize(keys, channel_axis, masks)
        if isinstance(reader, Reader):
            block_size = -(-len(reader) // _BLOCKS) or 1
            count = -(-len(reader) // block_size)
            start, stop = (count * edge // world_size * block_size for edge in (rank, rank + 1))
            indices = range(start, min(stop, len(reader)))
        elif num_workers not in (None, 0, 1):
            raise DataError("compute_stats: a stream's order depends on its workers. Leave num_workers out.")
        done, blocks = 0, list[Summary]()
        if rank > 0 if indices is None else not indices:
            return done, blocks
        loader = DataLoader(
            dataset,
            _fitting(integer("batch_size", batch_size), dataset, MemoryBudget(memory_budget)),
            seed=seed,
            sampler=indices if world_size > 1 else None,
            backend=backend or general_backend(reader),
            num_workers=num_workers,
            collate_fn=summarize,  # type: ignore[arg-type]
            rank=0,
            world_size=1,
            memory_budget=memory_budget,
        )
        try:
            with loader, reporter("Statistics", progress if rank == 0 or callable(progress) else False) as report:
                for summaries in loader:
                    for summary in summaries:
                        if done % block_size == 0:
                            blocks.append({})
                        for name, moments in summary.items():
                            accumulate(blocks[-1], name, moments)
                        done += 1
                    report(done, None if indices is None else len(indices))
        finally:
            if is_path(source):
                reader.close()
        return done, blocks

    shares = from_all_ranks(measure, world_size)
    total = merged([block for _, blocks in shares for block in blocks])
    if not total:
        raise DataError("compute_stats found no samples, or no floating-point fields. Name other fields in keys.")
    stats = Stats(
        {name: as_field_stats(name, moments) for name, moments in total.items()}, sum(done for done, _ in shares)
    )
    _warn_of_fills(opened[0], total)
    if output is not None:
        from_all_ranks(lambda: stats.save(output) if rank == 0 else None, world_size)
    return stats


def _refuse_to_overwrite(output: Path, dataset: Dataset) -> None:
    if output.exists() and any(
        os.path.realpath(str(source)) == str(output) for source in dataset.reader._source_locations
    ):
        raise DataError(f"{output}: the samples are read from this file. Give output a new one, such as stats.json.")


def _warn_of_fills(dataset: Dataset, total: Summary) -> None:
    if not isinstance(dataset.reader, Reader):
        return
    schema, ranges = dataset._chains()[0].schema, {}
    for name, moments in total.items():
        stored = next((schema[own].origin for own in (name, f"input/{name}") if own in schema), None)
        ranges[stored or name] = float(moments.low.min()), float(moments.high.max())
    for caution in dataset.reader._cautions(ranges):
        warnings.warn(caution, stacklevel=3)
