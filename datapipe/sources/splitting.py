"""Training, validation and test views of one reader."""

import itertools
import math
import numbers
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from datapipe.base.errors import DataError
from datapipe.base.options import integer, one_of, plain
from datapipe.base.rng import BatchKeys, SampleKey
from datapipe.base.runs import offsets_of, runs_holding
from datapipe.base.schema import Schema
from datapipe.plan.permutation import permute
from datapipe.sources.adapters import as_reader
from datapipe.sources.indexed import Reader, Route
from datapipe.sources.routing import RoutingReader

_AT_ONCE = 1 << 16


def split(reader: Any, fractions: Mapping[str, Any], *, seed: int = 0, by: str = "auto") -> dict[str, Reader]:
    """Divide a reader's samples among named readers, so that no stored time step is in two of them.

    A split's `indices` are its samples' numbers in `reader`, which `metadata["index"]` also gives.

    Args:
        reader: A Reader, a path or a map-style torch dataset.
        fractions: Each split's share. The shares add up to 1. With `by="time"`, each may instead be a range
            `[start, stop]` of time steps, where `stop` is excluded and may be None.
        seed: Chooses which trajectories or files go where. A split by time draws nothing.
        by: "trajectory" deals out whole trajectories, or single samples if there are no time windows. "file" deals out
            whole files. "time" cuts every trajectory into consecutive ranges, in the order of `fractions`, and drops
            the windows that cross a cut. "auto" is "time" for one lone trajectory, and otherwise "trajectory".
    """
    parts, by = split_and_method(reader, fractions, seed, by)
    if by == "time" and seed:
        warnings.warn(
            f"seed={seed} has no effect on a split by time, which takes consecutive ranges. Leave it out.", stacklevel=2
        )
    return parts


def split_and_method(reader: Any, fractions: Mapping[str, Any], seed: int, by: str) -> tuple[dict[str, Reader], str]:
    """As `split`, for a seed that has other uses too. It also gives what `by` came to mean."""
    if hasattr(reader, "batch_transforms"):
        raise DataError("split takes a reader. Split `dataset.reader`, and give each split a Dataset of its own.")
    reader, fractions = as_reader(reader), plain(fractions)
    if not isinstance(reader, Reader):
        raise DataError(f"{type(reader).__name__} is a stream and can't be split. Give each split its own files.")
    if not isinstance(fractions, Mapping) or not fractions:
        raise DataError(f'fractions must be a dict such as {{"train": 0.8, "val": 0.2}}, not {fractions!r}.')
    trajectories = reader._trajectory_sizes
    if one_of("by", by, ("auto", "trajectory", "file", "time")) == "auto":
        by = "time" if trajectories is not None and len(trajectories) == 1 else "trajectory"
    if by == "time":
        chosen, (first, stop) = _by_time(reader, fractions)
        advice = f"The data spans the time steps [{first}, {stop}]. Give it more of them: a whole window must fit in"
    else:
        units = reader._block_sizes if by == "file" else trajectories
        if by == "file" and units is None:
            raise DataError(f'{type(reader).__name__} does not know its samples\' files. Leave out by="file".')
        # Those too short for a window are dealt out too, so that readers with other windows get the same deal.
        count, usable = (len(reader),) * 2 if units is None else (len(units), np.count_nonzero(units))
        chosen = _by_unit(units, count, _shares(fractions), integer("seed", seed, 0))
        advice = f'Only {usable} with samples could be dealt out, by {by}. Give it a larger share, or pass by="time"'
    for name, indices in zip(fractions, chosen, strict=True):
        if not len(indices):
            raise DataError(f"The split {name!r} ({fractions[name]}) selects no samples. {advice}.")
    return {name: Subset(reader, indices) for name, indices in zip(fractions, chosen, strict=True)}, by


def _shares(fractions: Mapping[str, Any]) -> np.ndarray:
    shares = list(fractions.values())
    valid = all(isinstance(share, numbers.Real) and float(share) >= 0 for share in shares)
    if not valid or not math.isclose(sum(shares), 1, abs_tol=1e-6):
        raise DataError(f'fractions must be numbers that add up to 1, or ranges with by="time", not {dict(fractions)}.')
    return np.array(shares, np.float64)


def _blocks(size: int) -> Iterator[np.ndarray]:
    """The numbers below `size`, a few at a time, so that only a split's own indices take memory for each sample."""
    return (np.arange(start, min(start + _AT_ONCE, size)) for start in range(0, size, _AT_ONCE))


def _by_unit(sizes: np.ndarray | None, count: int, shares: np.ndarray, seed: int) -> list[np.ndarray]:
    """Deal out `count` units, which hold `sizes` samples or else one each."""
    exact = shares * count
    counts = np.floor(exact + 1e-9).astype(np.int64)
    counts[np.argsort(counts - exact, kind="stable")[: count - counts.sum()]] += 1
    owners, bits = np.empty(count, np.min_scalar_type(len(counts))), SampleKey(seed, 0, 0).bits("split")
    for places in _blocks(count):
        owners[permute(places, count, bits)] = runs_holding(offsets_of(counts), places)[0]
    owners = owners if sizes is None else np.repeat(owners, sizes)
    return [np.flatnonzero(owners == number) for number in range(len(counts))]


def _by_time(reader: Reader, fractions: Mapping[str, Any]) -> tuple[list[np.ndarray], tuple[int, int]]:
    """Each split's samples, and the range of time steps that all samples cover."""

    def spans(indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return reader._time_spans(indices) or (indices, indices + 1)

    sizes = np.array([len(reader)]) if reader._trajectory_sizes is None else reader._trajectory_sizes
    offsets = offsets_of(sizes[sizes > 0])
    low, high = spans(offsets[:-1])[0], spans(offsets[1:] - 1)[1]
    if all(isinstance(value, list | tuple) for value in fractions.values()):
        bounds = [(np.full(len(offsets), start), np.full(len(offsets), end)) for start, end in _ranges(fractions)]
    else:
        cuts = [low + np.floor((high - low) * share + 0.5) for share in [0, *np.cumsum(_shares(fractions))]]
        bounds = list(itertools.pairwise(cuts))
    inside = np.empty((len(bounds), len(reader)), bool)
    for indices in _blocks(len(reader)):
        (first, stop), trajectories = spans(indices), runs_holding(offsets, indices)[0]
        for own, (start, end) in zip(inside, bounds, strict=True):
            own[indices] = (first >= start[trajectories]) & (stop <= end[trajectories])
    return [np.flatnonzero(own) for own in inside], (min(low, default=0), max(high, default=0))


def _ranges(fractions: Mapping[str, Sequence[Any]]) -> list[tuple[float, float]]:
    ranges: dict[str, tuple[float, float]] = {}
    for name, given in fractions.items():
        if len(given) != 2:
            raise DataError(f"The range of {name!r} must be [start, stop], not {given}.")
        start, stop = given
        if not all(isinstance(end, numbers.Real | None) for end in given):
            raise DataError(f"The range of {name!r} is {given}. Ranges count time steps from 0, and take no dates.")
        own = (
            integer(f"The start of {name!r}", start, 0),
            math.inf if stop is None else integer(f"The stop of {name!r}", stop),
        )
        for other, (low, high) in ranges.items():
            if own[0] < high and low < own[1]:
                raise DataError(f"The time ranges of {other!r} and {name!r} overlap, which would leak data.")
        ranges[name] = own
    return list(ranges.values())


class Subset(RoutingReader):
    """The samples `indices`, in increasing order, of another reader. Each draws as it would there."""

    def __init__(self, reader: Reader, indices: np.ndarray) -> None:
        super().__init__(
            [reader], pin_memory=reader.pin_memory, include_index_in_metadata=reader.include_index_in_metadata
        )
        self.reader, self.indices = reader, indices
        self._has_transforms, self._decoded_by_backends = reader._has_transforms, reader._decoded_by_backends

    def __len__(self) -> int:
        return len(self.indices)

    def _routes(self, keys: BatchKeys) -> list[Route]:
        return self.reader._routes(keys.at(self.indices[keys.indices]))

    def _known_schema(self, *, probe: bool = False) -> Schema:
        return self.reader._known_schema(probe=probe)

    def _get_field_names(self) -> list[str]:
        return self.reader.field_names

    def _regrouped(self, sizes: np.ndarray | None) -> np.ndarray | None:
        if sizes is None:
            return None
        counts = np.diff(np.searchsorted(self.indices, np.cumsum(sizes)), prepend=0)
        return counts[counts > 0]

    @property
    def _block_sizes(self) -> np.ndarray | None:
        return self._regrouped(self.reader._block_sizes)

    @property
    def _trajectory_sizes(self) -> np.ndarray | None:
        return self._regrouped(self.reader._trajectory_sizes)

    def __repr__(self) -> str:
        return f"Subset(len={len(self)}, of {self.reader!r})"
