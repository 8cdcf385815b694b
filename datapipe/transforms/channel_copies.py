"""Copying fields into their channels, unless they were made there."""

import math
from collections.abc import Mapping

import numpy as np
import torch

from datapipe.base.batch import Columns
from datapipe.base.columns import Column, Listed, Stacked
from datapipe.base.errors import DataError
from datapipe.transforms.arithmetic import as_arrays, cached_blocks
from datapipe.transforms.packing import Packing, permuted
from datapipe.transforms.planned import in_part
from datapipe.transforms.table import Table

Values = Mapping[str, torch.Tensor]
"""By field, with a batch axis in front."""
_FEW_CHANNELS = 16
"""NumPy would run its innermost loop along channels that lie side by side, so fewer than this are copied one by one."""


def packed(table: Table, packing: Packing, columns: Columns, key: str, channels_last: bool) -> Columns:
    dtype = packing.dtype({name: column.dtype for name, column in columns.items()})
    parts = {in_part(part, key): _Part(packing, part, channels_last) for part in packing.parts}
    stacks = {name: column for name, column in columns.items() if isinstance(column, Stacked)}
    if len(stacks) < len(columns):
        return {name: part.each_sample(columns, dtype) for name, part in parts.items()}
    values = {name: column.values for name, column in stacks.items()}
    shapes = {name: part.shape(values) for name, part in parts.items()}
    if destination := table.take_destination(shapes, dtype):
        outs, lent = destination.packed(), destination.lent
    else:
        device = next(iter(values.values())).device
        outs, lent = {name: table.empty(shape, dtype, device) for name, shape in shapes.items()}, {}
    unsure = any(column.unsure for column in stacks.values())
    return {name: Stacked(part.filled(outs[name], values, lent), unsure) for name, part in parts.items()}


class _Part:
    """One part of a window or, with None, a plain sample."""

    def __init__(self, packing: Packing, part: str | None, channels_last: bool) -> None:
        self._packing, self._part, self._last, self._lead = packing, part, channels_last, 1 + bool(part)

    def shape(self, values: Values) -> tuple[int, ...]:
        """That of the packed batch. A file may differ from the first, which the schema describes."""
        packing, part, lengths = self._packing, self._part, dict[int | str, int]()
        for member in packing.members:
            shape, timed = values[member.source(part)].shape, member.is_timed(part)
            frame = shape[1 + timed :]
            if fits := len(frame) == len(member.order):
                found: dict[int | str, int] = {"time": shape[1]} if timed else {}
                found.update((number, frame[axis]) for number, axis in enumerate(member.grid) if axis is not None)
                lengths = found | lengths
                channels = tuple(frame[axis] for axis in member.order[: len(member.shape)])
                fits = found.items() <= lengths.items() and channels == member.shape
            if not fits:
                first = packing.members[0].source(part)
                raise DataError(
                    f"{member.source(part)!r} has the shape {tuple(shape[1:])}, and {first!r} has "
                    f"{tuple(values[first].shape[1:])}. It must give the channels {member.names} on the same grid."
                )
        grid, count = [lengths[number] for number in range(len(packing.grid.axes))], len(packing.names)
        return shape[0], *([lengths["time"]] if part else []), *([*grid, count] if self._last else [count, *grid])

    def filled(self, out: torch.Tensor, values: Values, lent: Values) -> torch.Tensor:
        part, lead = self._part, self._lead
        left = [own for own in self._packing.members if values[own.source(part)] is not lent.get(own.source(part))]
        target, *sources = as_arrays(out, *(values[member.source(part)] for member in left))
        if self._last:
            target = permuted(target, [*range(lead), target.ndim - 1, *range(lead, target.ndim - 1)])
        copies = []
        for member, source in zip(left, sources, strict=True):
            own = member.within(target, lead)
            source = member.as_packed(source[:, None] if part and not member.is_timed(part) else source, lead)
            if not isinstance(own, np.ndarray):
                own.copy_(source)
                continue
            apart = (self._last or not member.has_channels_first) and math.prod(member.shape) < _FEW_CHANNELS
            for channel in np.ndindex(member.shape if apart else ()):
                index = (*[slice(None)] * lead, *channel)
                copies.append((own[index], np.broadcast_to(source, own.shape)[index]))
        for block in cached_blocks(target, lead if self._last else 0) if copies else ():
            for own, source in copies:
                own[block] = source[block]
        return out

    def each_sample(self, columns: Columns, dtype: torch.dtype) -> Column:
        """For grids that differ in size."""
        results, part = [], self._part
        for sample in zip(*(column.samples() for column in columns.values()), strict=True):
            values = {name: value[None] for name, value in zip(columns, sample, strict=True)}
            results.append(self.filled(sample[0].new_empty(self.shape(values), dtype=dtype), values, {})[0])
        first = self._packing.members[0]
        like = columns[first.source(part)]
        axis = like.axis - first.is_timed(part)
        moved = bool(part) + (not self._last) + first.grid.index(axis) if axis in first.grid else 0
        return Listed(results, like, moved - like.axis)
