"""Means, deviations and ranges that can be added up sample by sample."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from datapipe.base.errors import DataError
from datapipe.stats_file import FieldStats, as_lists


class Axes(NamedTuple):
    """Those of a field that are measured entry by entry, counted from the end."""

    places: tuple[int, ...] = ()
    is_map: bool = False
    """Whether they were given as a list, so that an entry may have no values."""
    dims: tuple[str | None, ...] = ()
    labels: Mapping[str, tuple[Any, ...]] | None = None


class Values(NamedTuple):
    """One sample's field. `mask` and `weights` broadcast over it."""

    field: str
    values: torch.Tensor
    axes: Axes
    mask: torch.Tensor | None
    weights: torch.Tensor | None


class Moments(NamedTuple):
    """Arrays in the shape of the `axes`. `squares` sums the weighted squares of the distances from the mean."""

    axes: Axes
    size: np.ndarray
    weight: np.ndarray
    mean: np.ndarray
    squares: np.ndarray
    low: np.ndarray
    high: np.ndarray


Summary = dict[tuple[str, bool], Moments]
"""By name, and by whether it is of the changes from frame to frame."""


def _in_rows(tensor: torch.Tensor, like: Values, dtype: torch.dtype) -> torch.Tensor:
    """A copy with a row for each entry."""
    places = like.axes.places
    moved = tensor.detach().cpu().expand(like.values.shape).movedim(places, tuple(range(len(places))))
    entries, others = math.prod(moved.shape[: len(places)]), math.prod(moved.shape[len(places) :])
    return torch.empty(moved.shape, dtype=dtype, device="cpu").copy_(moved).reshape(entries, others)


def _masked_rows(given: Values) -> np.ndarray:
    rows = _in_rows(given.values, given, torch.float64)
    if given.mask is not None:
        rows.masked_fill_(~_in_rows(given.mask, given, torch.bool), torch.nan)
    return rows.numpy()


def moments_of(given: Values, before: Values | None = None) -> Moments:
    """Of the values or, with `before`, of their changes since then."""
    # One float64 copy serves every step. NumPy's sums, unlike torch's, don't depend on the number of threads.
    rows, weights = _masked_rows(given), None
    if before is not None:
        if before.values.shape != given.values.shape:
            raise DataError(
                f"field {given.field!r} has the shape {tuple(given.values.shape)}, and {tuple(before.values.shape)} a "
                "step before, so it has no tendencies. Leave it out of keys."
            )
        rows -= _masked_rows(before)
    if given.weights is not None:
        weights = _in_rows(given.weights, given, torch.float64).numpy()
        rows[~(weights > 0)] = np.nan
    low, high = np.fmin.reduce(rows, 1, initial=np.inf), np.fmax.reduce(rows, 1, initial=-np.inf)
    if np.isneginf(low).any() or np.isposinf(high).any():
        raise DataError(
            f"field {given.field!r} has an infinite value. Turn it into NaN in a transform, to leave it out."
        )
    size, sums, missing = np.full(len(rows), rows.shape[1]), rows.sum(1), None
    if np.isnan(sums).any():
        rows[missing := np.isnan(rows)] = 0
        size, sums = size - missing.sum(1), rows.sum(1)
        if weights is not None:
            weights[missing] = 0
    weight, sums = (size, sums) if weights is None else (weights.sum(1), (rows * weights).sum(1))
    mean = sums / np.where(size, weight, 1)
    distances = np.subtract(rows, mean[:, None], out=rows)
    if missing is not None:
        distances[missing] = 0
    squares = np.square(distances, out=distances)
    if weights is not None:
        squares *= weights
    shape = [given.values.shape[place] for place in given.axes.places]
    return Moments(given.axes, *(column.reshape(shape) for column in (size, weight, mean, squares.sum(1), low, high)))


def accumulate(total: Summary, key: tuple[str, bool], new: Moments) -> None:
    """Chan, Golub and LeVeque's update, which stays exact where the mean dwarfs the deviation."""
    old = total.setdefault(key, new)
    if old is new:
        return
    if (old.axes.places, old.size.shape) != (new.axes.places, new.size.shape):
        raise DataError(
            f"field {key[0]!r} has {_channels(old)} in one place and {_channels(new)} in another. Choose a "
            "channel_axis that has one length, unlike points or time."
        )
    size, weight, gap = old.size + new.size, old.weight + new.weight, new.mean - old.mean
    share = new.weight / np.where(size, weight, 1)
    squares = old.squares + new.squares + gap * (old.weight * share) * gap
    low, high = np.minimum(old.low, new.low), np.maximum(old.high, new.high)
    total[key] = Moments(old.axes, size, weight, old.mean + gap * share, squares, low, high)


def _channels(moments: Moments) -> str:
    lengths, places = " x ".join(map(str, moments.size.shape)), ", ".join(map(str, moments.axes.places))
    return f"{lengths} channels on axis {places}" if places else "no channel axis"


def merged(low: int, high: int, known: Callable[[int, int], Summary | None]) -> Summary:
    """The total of these blocks, taken in pairs, which rounds less than one after another and keeps few at a time.

    `known` is asked from left to right for the total of a range, and must have that of a single block.
    """
    if (total := known(low, high)) is None:
        total = merged(low, middle := (low + high) // 2, known)
        for key, moments in merged(middle, high, known).items():
            accumulate(total, key, moments)
    return total


def branches(low: int, high: int, share: range) -> Iterator[tuple[int, int]]:
    """The longest of the ranges that `merged` adds up which lie within a share of the blocks."""
    if share.start <= low < high <= share.stop:
        yield low, high
    elif high - low > 1 and share.start < high and low < share.stop:
        yield from branches(low, middle := (low + high) // 2, share)
        yield from branches(middle, high, share)


def as_field_stats(name: str, moments: Moments, changes: Moments | None) -> FieldStats:
    places, is_map, dims, labels = moments.axes
    columns = _columns(f"field {name!r}", moments) | {"count": moments.size}
    if changes is not None:
        deltas = _columns(f"the tendency of field {name!r}", changes)
        columns |= {"delta_mean": deltas["mean"], "delta_std": deltas["std"]}
    return FieldStats(
        channel_axis=list(places) if is_map else next(iter(places), None),
        # With one axis and no coordinate, the place says it all, and version 1 of the file can hold that.
        dims=list(dims) if labels or (is_map and any(dims)) else None,
        labels={dim: list(values) for dim, values in labels.items()} if labels else None,
        **{key: as_lists(np.asarray(column)) for key, column in columns.items()},
    )


def _columns(role: str, moments: Moments) -> dict[str, np.ndarray]:
    axes, size, weight, mean, squares, low, high = moments
    if not size.any() or not (axes.is_map or size.all()):
        part = f"channel {size.argmin()} of " if axes.places and size.size and not axes.is_map else ""
        raise DataError(f"{part}{role} has no values but NaN and padding. Leave it out.")
    # Rounding must not give a constant field a tiny deviation, by which it would then be divided.
    std = np.where(low == high, 0, np.sqrt(squares / np.where(size, weight, 1)))
    if not np.isfinite(std).all():
        raise DataError(f"{role} has values too large to square. Turn fill values into NaN first.")
    columns = {"mean": np.clip(mean, low, high), "std": std, "min": low, "max": high}
    return {key: np.where(size, column, np.nan) for key, column in columns.items()}
