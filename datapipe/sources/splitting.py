"""Training, validation and test views of one reader."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from datapipe.base.errors import DataError
from datapipe.base.options import integer, one_of, plain
from datapipe.base.rng import BatchKeys, SampleKey
from datapipe.base.schema import Schema
from datapipe.plan.permutation import permute
from datapipe.sources.adapters import as_reader
from datapipe.sources.indexed import Reader, Route
from datapipe.sources.routing import RoutingReader


def split(reader: Any, fractions: Mapping[str, Any], *, seed: int = 0, by: str = "auto") -> dict[str, Reader]:
    """Divide a reader's samples among named readers, so that no stored time step is in two of them.

    A split's `indices` are its samples' numbers in `reader`, which `metadata["index"]` also gives.

    Args:
        reader: A Reader, a path or a map-style torch dataset.
        fractions: Each split's share. The shares add up to 1. With `by="time"`, each may instead be a range
            `[start, stop]` of time steps, where `stop` is excluded and may be None.
        seed: Chooses which trajectories or files go where.
        by: "trajectory" deals out whole trajectories, or single samples if there are no time windows. "file" deals out
            whole files. "time" cuts every trajectory into consecutive ranges, in the order of `fractions`, and drops
            the windows that cross a cut. "auto" is "time" for one lone trajectory, and otherwise "trajectory".
    """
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
        chosen = _by_time(reader, fractions)
        advice = "Give it a larger share: a window must fit wholly inside it"
    else:
        units = reader._block_sizes if by == "file" else trajectories
        if by == "file" and units is None:
            raise DataError(f'{type(reader).__name__} does not know its samples\' files. Leave out by="file".')
        # Those too short for a window are dealt out too, so that readers with other windows get the same deal.
        units = np.ones(len(reader), np.int64) if units is None else units
        chosen = _by_unit(units, _shares(fractions), integer("seed", seed, 0))
        usable = np.count_nonzero(units)
        advice = f'Only {usable} with samples could be dealt out, by {by}. Give it a larger share, or pass by="time"'
    for name, indices in zip(fractions, chosen, strict=True):
        if not len(indices):
            raise DataError(f"The split {name!r} ({fractions[name]}) selects no samples. {advice}.")
    return {name: Subset(reader, indices) for name, indices in zip(fractions, chosen, strict=True)}


def _shares(fractions: Mapping[str, Any]) -> np.ndarray:
    shares = list(fractions.values())
    valid = all(isinstance(share, numbers.Real) and float(share) >= 0 for share in shares)
    if not valid or not math.isclose(sum(shares), 1, abs_tol=1e-6):
        raise DataError(f'fractions must be numbers that add up to 1, or ranges with by="time", not {dict(fractions)}.')
    return np.array(shares, np.float64)


def _by_unit(sizes: np.ndarray, shares: np.ndarray, seed: int) -> list[np.ndarray]:
    exact = shares * len(sizes)
    counts = np.floor(exact + 1e-9).astype(np.int64)
    counts[np.argsort(counts - exact, kind="stable")[: len(sizes) - counts.sum()]] += 1
    owners = np.empty(len(sizes), np.int64)
    shuffled = permute(np.arange(len(sizes)), len(sizes), SampleKey(seed, 0, 0).bits("split"))
    owners[shuffled] = np.repeat(np.arange(len(counts)), counts)
    owners = np.repeat(owners, sizes)
    return [np.flatnonzero(owners == number) for number in range(len(counts))]


def _by_time(reader: Reader, fractions: Mapping[str, Any]) -> list[np.ndarray]:
    indices = np.arange(len(reader))
    first, stop = reader._time_spans(indices) or (indices, indices + 1)
    bounds: Any
    if all(isinstance(value, list | tuple) for value in fractions.values()):
        bounds = _ranges(fractions)
    else:
        sizes = np.array([len(reader)]) if reader._trajectory_sizes is None else reader._trajectory_sizes
        sizes = sizes[sizes > 0]
        ends = np.cumsum(sizes)
        low, high = np.repeat(first[ends - sizes], sizes), np.repeat(stop[ends - 1], sizes)
        cuts = [low + np.floor((high - low) * share + 0.5) for share in [0, *np.cumsum(_shares(fractions))]]
        bounds = zip(cuts, cuts[1:], strict=False)  # noqa: RUF007
    return [np.flatnonzero((first >= start) & (stop <= end)) for start, end in bounds]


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
