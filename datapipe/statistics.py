"""One pass over a data set for the mean, deviation and range of its fields."""

import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from datapipe.adapters import is_path
from datapipe.backends.choice import general_backend
from datapipe.collective import from_all_ranks
from datapipe.dataset import Dataset
from datapipe.errors import DataError, choices
from datapipe.keys import by_name, check_field, expanded, flatten, matching, name_of, required, stored_name
from datapipe.loader import DataLoader
from datapipe.options import is_omegaconf, plain, signed_integer
from datapipe.progress import reporter
from datapipe.reader import Reader
from datapipe.stats_file import FieldStats, Stats, writable
from datapipe.subsampling import Subsampling
from datapipe.topology import sharing_ranks

_BLOCKS = 1024
"""Sums round by their order, so that is fixed: sample by sample within each of these blocks, then block by block."""


class _Moments(NamedTuple):
    """Arrays with an entry for each channel. `squares` sums the squared distances from the mean."""

    axis: int | None
    size: np.ndarray
    mean: np.ndarray
    squares: np.ndarray
    low: np.ndarray
    high: np.ndarray


Summary = dict[str, _Moments]


def _measure(name: str, value: torch.Tensor, axis: int | None, mask: torch.Tensor | None) -> _Moments:
    values = value.detach().to("cpu", torch.float64)
    if mask is not None:
        values = torch.where(mask.cpu().bool(), values, torch.nan)
    # NumPy's sums, unlike torch's, don't depend on the number of threads.
    rows = values.numpy()[None] if axis is None else np.moveaxis(values.numpy(), axis, 0)
    rows = np.ascontiguousarray(rows).reshape(len(rows), rows.size // max(len(rows), 1))
    low, high = np.fmin.reduce(rows, 1, initial=np.inf), np.fmax.reduce(rows, 1, initial=-np.inf)
    if np.isneginf(low).any() or np.isposinf(high).any():
        raise DataError(f"field {name!r} has an infinite value. Turn it into NaN in a transform, to leave it out.")
    missing = np.isnan(rows)
    if holes := missing.any():
        rows = np.where(missing, 0, rows)
    size = rows.shape[1] - missing.sum(1) if holes else np.full(len(rows), rows.shape[1])
    mean = rows.sum(1) / np.maximum(size, 1)
    distances = rows - mean[:, None]
    if holes:
        distances[missing] = 0
    return _Moments(axis, size, mean, np.square(distances, out=distances).sum(1), low, high)


def _add(total: Summary, name: str, new: _Moments) -> None:
    """Chan, Golub and LeVeque's update, which stays exact where the mean dwarfs the deviation."""
    old = total.setdefault(name, new)
    if old is new:
        return
    if (old.axis, len(old.size)) != (new.axis, len(new.size)):
        raise DataError(
            f"field {name!r} has {len(old.size)} channels on axis {old.axis} in one place and {len(new.size)} on axis "
            f"{new.axis} in another. Choose a channel_axis that has one length, unlike points or time."
        )
    size, gap = old.size + new.size, new.mean - old.mean
    share = new.size / np.maximum(size, 1)
    squares = old.squares + new.squares + gap * (old.size * share) * gap
    low, high = np.minimum(old.low, new.low), np.maximum(old.high, new.high)
    total[name] = _Moments(old.axis, size, old.mean + gap * share, squares, low, high)


def _finished(name: str, moments: _Moments) -> FieldStats:
    axis, size, mean, squares, low, high = moments
    if not size.size or not size.all():
        part = "" if axis is None or not size.size else f"channel {size.argmin()} of "
        raise DataError(f"{part}field {name!r} has no values but NaN and padding. Leave it out.")
    # Rounding must not give a constant field a tiny deviation, by which it would then be divided.
    std = np.where(low == high, 0, np.sqrt(squares / size))
    if not np.isfinite(std).all():
        raise DataError(f"field {name!r} has values too large to square. Turn fill values into NaN first.")
    columns = {"count": size, "mean": np.clip(mean, low, high), "std": std, "min": low, "max": high}
    values: dict[str, Any] = {key: item.item() if axis is None else item.tolist() for key, item in columns.items()}
    return FieldStats(channel_axis=axis, **values)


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
            _add(summary, name, _measure(field, value, axis if axis is None else axis % value.ndim - value.ndim, mask))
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
                            _add(blocks[-1], name, moments)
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
                _add(total, name, moments)
    if not total:
        raise DataError("compute_stats found no samples, or no floating-point fields. Name other fields in keys.")
    stats = Stats({name: _finished(name, moments) for name, moments in total.items()}, sum(done for done, _ in shares))
    if output is not None:
        from_all_ranks(lambda: stats.save(output) if rank == 0 else None, world_size)
    return stats
