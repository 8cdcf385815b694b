"""Means, deviations and ranges that can be added up sample by sample."""

from typing import Any, NamedTuple

import numpy as np
import torch

from datapipe.base.errors import DataError
from datapipe.stats_file import FieldStats


class Moments(NamedTuple):
    """Arrays with an entry for each channel. `squares` sums the squared distances from the mean."""

    axis: int | None
    size: np.ndarray
    mean: np.ndarray
    squares: np.ndarray
    low: np.ndarray
    high: np.ndarray


Summary = dict[str, Moments]


def moments_of(name: str, value: torch.Tensor, axis: int | None, mask: torch.Tensor | None) -> Moments:
    value = value.detach().cpu()
    if axis is not None:
        value, mask = value.movedim(axis, 0), None if mask is None else mask.expand(value.shape).movedim(axis, 0)
    # One float64 copy serves every step. NumPy's sums, unlike torch's, don't depend on the number of threads.
    values = torch.empty(value.shape, dtype=torch.float64).copy_(value)
    if mask is not None:
        values.masked_fill_(~mask.cpu().bool(), torch.nan)
    channels = 1 if axis is None else len(values)
    rows = values.numpy().reshape(channels, values.numel() // max(channels, 1))
    low, high = np.fmin.reduce(rows, 1, initial=np.inf), np.fmax.reduce(rows, 1, initial=-np.inf)
    if np.isneginf(low).any() or np.isposinf(high).any():
        raise DataError(f"field {name!r} has an infinite value. Turn it into NaN in a transform, to leave it out.")
    size, sums, missing = np.full(len(rows), rows.shape[1]), rows.sum(1), None
    if np.isnan(sums).any():
        rows[missing := np.isnan(rows)] = 0
        size, sums = size - missing.sum(1), rows.sum(1)
    mean = sums / np.maximum(size, 1)
    distances = np.subtract(rows, mean[:, None], out=rows)
    if missing is not None:
        distances[missing] = 0
    return Moments(axis, size, mean, np.square(distances, out=distances).sum(1), low, high)


def accumulate(total: Summary, name: str, new: Moments) -> None:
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
    total[name] = Moments(old.axis, size, old.mean + gap * share, squares, low, high)


def merged(summaries: list[Summary]) -> Summary:
    """Their total, taken in pairs, which rounds less than one after another."""
    if len(summaries) < 2:
        return summaries[0] if summaries else {}
    total, half = merged(summaries[: len(summaries) // 2]), merged(summaries[len(summaries) // 2 :])
    for name, moments in half.items():
        accumulate(total, name, moments)
    return total


def as_field_stats(name: str, moments: Moments) -> FieldStats:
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
