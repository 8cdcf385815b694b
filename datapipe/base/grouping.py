"""How a collated batch is joined or padded, and the way from its TensorDict back to columns."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from datapipe.base.columns import Column, Joined, Listed, Padded, Stacked
from datapipe.base.field_names import BATCH_INDEX, OFFSETS, POINT_MASK, within


class Grouping(NamedTuple):
    """What a collator did to a batch.

    Attributes:
        fields: For each field, its group and the axis of its points, or None if it is stacked.
        counts: Each group's number of points in each sample. None says to read them off the batch, which users' code
            may have changed.
    """

    padded: bool
    fields: Mapping[str, tuple[str, int] | None]
    counts: Mapping[str, list[int]] | None
    pad_value: float = 0.0

    @property
    def reserved(self) -> tuple[str, ...]:
        """The groups of fields that describe the batch."""
        return (POINT_MASK,) if self.padded else (BATCH_INDEX, OFFSETS)

    def describes(self, name: str) -> bool:
        return any(within(name, group) for group in self.reserved)

    def descriptions(self, group: str, counts: list[int]) -> dict[str, torch.Tensor]:
        """The fields that tell a model which points are whose."""
        if self.padded:
            return {f"{POINT_MASK}/{group}": torch.from_numpy(np.arange(max(counts)) < np.array(counts)[:, None])}
        owners, offsets = np.arange(len(counts), dtype=np.int64).repeat(counts), np.cumsum([0, *counts], dtype=np.int64)
        return {f"{BATCH_INDEX}/{group}": torch.from_numpy(owners), f"{OFFSETS}/{group}": torch.from_numpy(offsets)}

    def column(self, name: str, values: Any, size: int) -> Column:
        """A field of the batch. One that the collator did not make is placed by its shape."""
        assert self.counts is not None
        if not isinstance(values, torch.Tensor):
            return Listed([values])
        if self.padded and self.describes(name):
            return Stacked(values)
        stacks = values.shape[:1] == (size,)
        own = name.removeprefix(f"{BATCH_INDEX}/")
        if (place := self.fields.get(name, (own, 0) if own in self.counts else ())) is None and stacks:
            return Stacked(values)
        if place and self._fits(values, *place):
            return (Padded if self.padded else Joined)(values, self.counts[place[0]], place[1], place[0])
        groups = [group for group in self.counts if self._fits(values, group, 0)]
        if self.padded or (stacks and not groups):
            return Stacked(values, unsure=bool(groups))
        if stacks or not groups or any(self.counts[group] != self.counts[groups[0]] for group in groups):
            return Joined(values, None, 0) if values.ndim else Listed([values])
        return Joined(values, self.counts[groups[0]], 0, groups[0])

    def _fits(self, values: torch.Tensor, group: str, axis: int) -> bool:
        if (counts := (self.counts or {}).get(group)) is None:
            return False
        axis += self.padded
        return values.shape[axis : axis + 1] == (max(counts) if self.padded else sum(counts),)


def grouping_of(fields: Mapping[str, Any], batch_dims: int, known: Grouping | None) -> Grouping | None:
    """The grouping of a batch's flat fields, with its counts, or None if no collator joined or padded them."""
    if known is not None and known.counts is not None:
        return known

    def under(group: str, ndim: int) -> dict[str, torch.Tensor]:
        found = {name[len(group) + 1 :]: value for name, value in fields.items() if name.startswith(f"{group}/")}
        return {name: value for name, value in found.items() if isinstance(value, torch.Tensor) and value.ndim == ndim}

    if batch_dims == 1:
        counts = {group: _used(mask) for group, mask in under(POINT_MASK, 2).items()}
    elif batch_dims == 0 and (known is not None or under(BATCH_INDEX, 1)):
        counts = {group: offsets.diff().tolist() for group, offsets in under(OFFSETS, 1).items()}
    else:
        return None
    if not counts:
        return None
    if known is None or known.padded != bool(batch_dims):
        return Grouping(bool(batch_dims), {}, counts)
    return known._replace(counts=counts)


def _used(mask: torch.Tensor) -> list[int]:
    """For each row of a mask, the length up to its last True."""
    return (mask.bool().flip(1).cumsum(1) > 0).sum(1).tolist()
