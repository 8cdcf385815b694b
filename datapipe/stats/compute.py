"""One pass over a data set for the mean, deviation and range of its fields."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from datapipe.backends.choice import general_backend
from datapipe.base.errors import DataError, choices
from datapipe.base.field_names import by_name, check_field, expanded, flatten, matching, name_of, required, stored_name
from datapipe.base.options import is_omegaconf, plain, signed_integer
from datapipe.base.progress import reporter
from datapipe.base.ranks import from_all_ranks, sharing_ranks
from datapipe.loader.loader import DataLoader
from datapipe.pipeline.dataset import Dataset
from datapipe.selection.subsampling import Subsampling
from datapipe.sources.adapters import is_path
from datapipe.sources.indexed import Reader
from datapipe.stats.moments import Summary, accumulate, as_field_stats, moments_of
from datapipe.stats_file import Stats, writable

_BLOCKS = 1024
"""Sums round by their order, so that is fixed: sample by sample within each of these blocks, then block by block."""


def _padded_groups(reader: Any) -> list[Subsampling]:
    """The groups that a reader pads, or the readers within it do, as in a split or a MultiDataset."""
    inner = [reader.reader] if hasattr(reader, "reader") else getattr(reader, "_readers", [])
    own = [group for group in getattr(reader, "_subsampling_groups", ()) if group.if_short == "pad"]
    return own + [group for part in inner for group in _padded_groups(part)]


class _Summarize:
    """A `collate_fn` that reduces each sample in the worker that loaded it."""

    def __init__(self, keys: Any, channel_axis: Any, masks: Any, reader: Any) -> None:
        self.keys = None if keys is None else required("compute_stats: keys", keys)
        axes = by_name(channel_axis) if isinstance(channel_axis, Mapping) else {"": channel_axis}
        self.axes = {
            name: axis if axis is None else signed_integer("channel_axis", axis) for name, axis in axes.items()
        }
        self.padded, self.windowed = _padded_groups(reader), getattr(reader, "_trajectory_sizes", None) is not None
        self.masks = {name: name_of(mask) for name, mask in by_name(masks or {}).items()}

    def __call__(self, samples: list[Any]) -> list[Summary]:
        return [self._summary(sample[0] if isinstance(sample, tuple) else sample) for sample in samples]

    def _summary(self, data: Any) -> Summary:
        if not isinstance(data, Mapping):
            raise DataError(f"compute_stats needs samples with named fields, not a {type(data).__name__}.")
        fields = {k: torch.as_tensor(v) for k, v in flatten(data).items() if isinstance(v, torch.Tensor | np.ndarray)}
        if self.keys is None:
            pairs = [(name, stored_name(name)) for name, value in fields.items() if value.is_floating_point()]
        else:
            found = [item for key in self.keys for item in expanded([key], fields, "compute_stats: key").items()]
            pairs = list(dict.fromkeys((f, f if f"{f}/".startswith(f"{key}/") else stored_name(f)) for f, key in found))
        measured = [name for _, name in pairs]
        axes = dict.fromkeys(measured, self.axes.get(""))
        for key in sorted(filter(None, self.axes), key=len):
            if not (members := matching(key, measured)):
                raise DataError(f"channel_axis has {key!r}, which is not measured. {choices(key, axes, 'Keys')}")
            axes |= dict.fromkeys(members, self.axes[key])
        masks = {f: (g.mask_name, g.axis) for g in self.padded for key in g.target_keys for f in matching(key, fields)}
        for field, key in expanded(self.masks, fields, "compute_stats: masks key").items():
            masks[field] = self.masks[key], 0
        summary: Summary = {}
        for field, name in pairs:
            value, axis = fields[field], axes[name]
            if value.is_complex():
                raise DataError(f"field {field!r} is complex. Split it with torch.view_as_real in a transform.")
            if axis is not None and not -value.ndim <= axis < value.ndim:
                raise DataError(
                    f"field {field!r} has shape {tuple(value.shape)}, with no axis {axis}. "
                    "Give channel_axis as a dict of the fields that have channels."
                )
            # Crops and subsampling count a frame's axes, so this slip is easy, and would pool all channels unnoticed.
            if self.windowed and field != name and axis in (0, -value.ndim) and value.ndim > 1 and len(value) == 1:
                raise DataError(
                    f"channel_axis {axis} of {field!r}, of shape {tuple(value.shape)}, is the window's time. "
                    "Count from the end, and give channel_axis as a dict of the fields that have channels."
                )
            mask = _mask(field, fields, *masks[field]) if field in masks else None
            accumulate(
                summary, name, moments_of(field, value, axis if axis is None else axis % value.ndim - value.ndim, mask)
            )
        return summary


def _mask(name: str, fields: Mapping[str, torch.Tensor], mask_name: str, likely: int | str) -> torch.Tensor:
    """The mask, lined up with the axes of the field that have its shape."""
    check_field(mask_name, fields, f"compute_stats: for {name!r}, the mask")
    shape, mask = fields[name].shape, fields[mask_name]
    starts = [start for start in range(len(shape) + 1) if shape[start : start + mask.ndim] == mask.shape]
    if len(starts) > 1 and isinstance(likely, int):
        windowed = stored_name(name) != name
        starts = [start for start in starts if start == (likely + windowed if likely >= 0 else likely + len(shape))]
    if len(starts) != 1:
        raise DataError(
            f"the mask {mask_name!r} of shape {tuple(mask.shape)} fits no axis of {name!r}, of shape {tuple(shape)}, "
            "or several. Give masks one of the field's whole shape."
        )
    return mask.reshape((*mask.shape, *[1] * (len(shape) - starts[0] - mask.ndim)))


def compute_stats(
    source: Any,
    keys: Any = None,
    *,
    channel_axis: int | Mapping[str, int | None] | None = None,
    output: str | os.PathLike[str] | None = None,
    masks: Mapping[str, str] | None = None,
    progress: bool | Callable[[int, int | None], Any] = False,
    distributed: bool = True,
    batch_size: int = 8,
    num_workers: int | None = None,
    backend: Any = None,
    seed: int = 0,
) -> Stats:
    """Measure fields in float64, leaving out NaN and padding. Workers, ranks and batch size don't change a bit of it.

    Args:
        source: A reader, a path, or a Dataset, whose transforms are applied.
        keys: The default is every floating-point field. Under a time window, "u" pools "input/u" and "target/u".
        channel_axis: The axis of a sample's field that is measured entry by entry: one for all keys, or a dict by key.
        output: Where to save the result as JSON.
        masks: For a key, the field that is False where values don't count. The reader's own padding needs no entry.
        progress: True for a bar, or a function that is given this rank's samples done and their total.
        distributed: Where `torch.distributed` is initialised, all ranks must call this; they share the work, and
            rank 0 saves. With False, this process does it all.
        seed: The seed of any subsampling or random transform.
    """
    rank, world_size = sharing_ranks(distributed)
    source = plain(source) if is_omegaconf(source) else source

    def measure() -> tuple[int, list[Summary]]:
        if output is not None and rank == 0:
            writable(output)  # Better to fail now than after the pass.
        dataset = Dataset._of(source)._on_host()
        reader, indices, block_size = dataset.reader, None, 1 << 62
        summarize = _Summarize(keys, channel_axis, masks, reader)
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
            batch_size,
            seed=seed,
            sampler=indices if world_size > 1 else None,
            backend=backend or general_backend(reader),
            num_workers=num_workers,
            collate_fn=summarize,
            rank=0,
            world_size=1,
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

    shares, total = from_all_ranks(measure, world_size), Summary()
    for _, blocks in shares:
        for block in blocks:
            for name, moments in block.items():
                accumulate(total, name, moments)
    if not total:
        raise DataError("compute_stats found no samples, or no floating-point fields. Name other fields in keys.")
    stats = Stats(
        {name: as_field_stats(name, moments) for name, moments in total.items()}, sum(done for done, _ in shares)
    )
    if output is not None:
        from_all_ranks(lambda: stats.save(output) if rank == 0 else None, world_size)
    return stats
