"""Fields of indices in a ragged batch: checked, made int64 and, where the points are joined, shifted."""

import math

import numpy as np
import torch

from datapipe.base.columns import Joined, Padded
from datapipe.base.errors import DataError
from datapipe.base.memory import Memory


def as_indices(name: str, column: Joined | Padded, points: list[int], group: str, memory: Memory) -> torch.Tensor:
    """The values as int64, since a shifted index may not fit the stored type and torch can't index with most.

    Args:
        points: Each sample's number of the points that are indexed, which belong to `group`.
    """
    stored = _whole_numbers(name, column, max(points))
    out = memory.empty(stored.shape, np.int64)
    if isinstance(column, Joined) and _shift_at_once(stored, column, points, out):
        return memory.tensor(out)
    if isinstance(column, Padded):
        out[...] = 0
    start = 0
    for part, count in zip(column.extents(), points, strict=True):
        values = stored[part]
        if values.size and (values.max() >= count or values.min() < -1):
            raise DataError(
                f"connectivity {name!r} runs from {int(values.min())} to {int(values.max())}, but that sample has "
                f"{count} points in group {group!r}. Indices start at 0, and don't survive subsampling or filtering "
                "of the points: drop them with Purge."
            )
        out[part] = values
        if isinstance(column, Joined):
            np.add(own := out[part], start, out=own, where=values >= 0)
        start += count
    return memory.tensor(out)


def _shift_at_once(stored: np.ndarray, column: Joined, points: list[int], out: np.ndarray) -> bool:
    """A few long calls, since each gives up the GIL. False unless every sample has indices, and all are in range."""
    counts = np.array(column.known_counts)
    if not (stored.size and counts.all() and sum(points) <= np.iinfo(stored.dtype).max):
        return False
    sizes = counts * math.prod(stored.shape[column.axis + 1 :])
    rows = stored.reshape(-1, sizes.sum())
    # Without its sign, a negative index is too large.
    largest = np.maximum.reduceat(rows.view(f"u{stored.itemsize}"), sizes.cumsum() - sizes, 1)
    if np.count_nonzero(largest >= (limits := np.array(points, stored.dtype).view(largest.dtype))):
        return False
    np.add(rows, (limits.cumsum() - limits).astype(stored.dtype).repeat(sizes), out=out.reshape(rows.shape))
    return True


def _whole_numbers(name: str, column: Joined | Padded, points: int) -> np.ndarray:
    values = column.values
    if values.is_complex() or values.dtype == torch.bool:
        raise DataError(f"connectivity {name!r} holds {values.dtype}, not indices.")
    if not values.is_floating_point():
        return values.numpy()
    if points - 1 > 2 / torch.finfo(values.dtype).eps:
        raise DataError(
            f"connectivity {name!r} is {values.dtype}, which can't tell {points:,} points apart. Store it as "
            f"integers or, to use the rounded indices anyway, add Cast('int64', [{name!r}])."
        )
    if not all(torch.equal(own.long().to(own.dtype), own) for own in column.samples()):
        raise DataError(f"connectivity {name!r} has values that are not whole. No transform should change it.")
    return values.long().numpy()
