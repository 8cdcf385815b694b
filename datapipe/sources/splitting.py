"""Training, validation and test views of one reader."""

import functools
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from datapipe.base.dates import iso_dates
from datapipe.base.errors import DataError
from datapipe.base.options import integer, one_of, plain
from datapipe.base.rng import BatchKeys
from datapipe.base.runs import ChunkBlocks
from datapipe.base.schema import Schema
from datapipe.sources.adapters import as_reader
from datapipe.sources.indexed import Reader, Route
from datapipe.sources.routing import RoutingReader
from datapipe.sources.split_rules import Dealing, Rule, has_dates, time_rule


def split(reader: Any, fractions: Mapping[str, Any], *, seed: int = 0, by: str = "auto") -> dict[str, Reader]:
    """Divide a reader's samples among named readers, so that no stored time step is in two of them.

    A split's `indices` are its samples' numbers in `reader`, which `metadata["index"]` also gives.

    Args:
        reader: A Reader, a path or a map-style torch dataset.
        fractions: Each split's share. The shares add up to 1. With `by="time"`, each may instead be a range
            `[start, stop]` of time steps or of ISO dates, or a list of ranges. `stop` is excluded. An end may
            be None.
        seed: Chooses which trajectories or files go where. A split by time draws nothing.
        by: "trajectory" deals out whole trajectories, or single samples if there are no time windows. "file" deals out
            whole files. "time" cuts every trajectory into consecutive ranges, in the order of `fractions`, and drops
            the windows that cross a cut. "auto" is "time" for dates or one lone trajectory, and otherwise "trajectory".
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
    if reader._has_batch_transforms:
        raise DataError("A split of this mix would lose its members' batch_transforms. Split each before mixing them.")
    if not isinstance(fractions, Mapping) or not fractions:
        raise DataError(f'fractions must be a dict such as {{"train": 0.8, "val": 0.2}}, not {fractions!r}.')
    trajectories = reader._trajectory_sizes
    if one_of("by", by, ("auto", "trajectory", "file", "time")) == "auto":
        lone = trajectories is not None and len(trajectories) == 1
        by = "time" if lone or has_dates(fractions) else "trajectory"
    rule = time_rule(reader, fractions) if by == "time" else Dealing(reader, by, fractions, integer("seed", seed, 0))
    parts: dict[str, Reader] = {}
    for number, (name, indices) in enumerate(zip(fractions, rule.indices(reader), strict=True)):
        if not len(indices):
            raise DataError(f"The split {name!r} ({fractions[name]}) selects no samples. {rule.advice(reader)}.")
        parts[name] = Subset(reader, indices, (rule, number))
    return parts, by


class Subset(RoutingReader):
    """The samples `indices`, in increasing order, of another reader. Each draws as it would there."""

    def __init__(self, reader: Reader, indices: np.ndarray, chosen_by: tuple[Rule, int] | None = None) -> None:
        super().__init__(
            [reader], pin_memory=reader.pin_memory, include_index_in_metadata=reader.include_index_in_metadata
        )
        self.reader, self.indices = reader, indices
        self._chosen_by = chosen_by
        self._has_transforms, self._decoded_by_backends = reader._has_transforms, reader._decoded_by_backends

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def coords(self) -> Mapping[str, np.ndarray]:
        """Those of the whole reader."""
        return self.reader.coords  # type: ignore[attr-defined]

    @functools.cached_property
    def dates(self) -> list[str]:
        """Each sample's date as ISO text. That of a window is the date of its last input."""
        found = self.reader._dates_of(self.indices)
        return iso_dates(found.start, found.calendar)

    def with_window(self, **changes: Any) -> "Subset":
        """The same period or trajectories, with these arguments of the reader's `TimeWindow` changed."""
        if self._chosen_by is None or not hasattr(self.reader, "with_window"):
            raise DataError(f"with_window needs a split of an array reader, and this is one of {self.reader!r}.")
        if changes.keys() & {"axis", "across_files"}:
            raise DataError(
                "Another axis or across_files makes other trajectories. Change the whole reader and split it."
            )
        reader, (rule, number) = self.reader.with_window(**changes), self._chosen_by
        if not len(indices := rule.indices(reader)[number]):
            raise DataError(f"With {changes}, this split has no samples. {rule.advice(reader)}.")
        return Subset(reader, indices, self._chosen_by)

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

    def _chunk_blocks(self) -> ChunkBlocks | None:
        if (blocks := self.reader._chunk_blocks()) is None:
            return None
        sizes = self._regrouped(blocks.sizes)
        assert sizes is not None
        return blocks._replace(sizes=sizes)

    @property
    def _trajectory_sizes(self) -> np.ndarray | None:
        return self._regrouped(self.reader._trajectory_sizes)

    def __repr__(self) -> str:
        return f"Subset(len={len(self)}, of {self.reader!r})"
