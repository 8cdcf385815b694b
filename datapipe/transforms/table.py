"""What a built-in transform works on: the columns of a batch, or of one sample, with their schema."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDict

from datapipe.base.batch import Columns
from datapipe.base.columns import Column, Joined, Listed, Packed, Padded, Stacked, join, pad, shapes_in
from datapipe.base.destinations import Destination
from datapipe.base.devices import sent
from datapipe.base.errors import DataError
from datapipe.base.field_names import flatten, nest, path_of
from datapipe.base.grouping import Grouping, grouping_of
from datapipe.base.memory import Memory
from datapipe.base.schema import UNKNOWN, Schema


class Table:
    """Samples before they are collated, which may differ in shape in any way."""

    collated = False
    prepared: dict[str, Any] | None = None
    """Set if nothing else sees the columns' memory. A transform may keep here what serves the next batch too."""
    destinations: list[Destination] | None = None
    """With `prepared`: the buffers that later transforms will pack fields into."""
    grouping: Grouping | None = None

    def __init__(self, columns: Columns, size: int, memory: Memory | None, schema: Schema = UNKNOWN) -> None:
        self.columns, self.size, self.memory, self.schema = columns, size, memory, schema

    def packed(self, name: str) -> Column:
        column = self.columns[name] = self.columns[name].packed(self.memory)
        return column

    def place_of(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor | None:
        """Where a later transform wants a new column's values, if any does. The tensor may have any strides."""
        places = (destination.for_column(name, shape, dtype) for destination in self.destinations or ())
        return next((place for place in places if place is not None), None)

    def take_destination(self, shapes: Mapping[str, tuple[int, ...]], dtype: torch.dtype) -> Destination | None:
        """The buffer that was planned for these packed fields. It is lent to no one after this."""
        for number, destination in enumerate(left := self.destinations or []):
            if destination.fits(shapes, dtype):
                return left.pop(number)
        return None

    def empty(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        if self.memory is None or device.type != "cpu":
            return torch.empty(tuple(shape), dtype=dtype, device=device)
        return self.memory.empty_tensor(shape, dtype)

    def update(self, columns: Columns) -> None:
        """Add or replace fields. One that is named like a group replaces the group."""
        if groups := tuple(f"{name}/" for name in columns if name not in self.columns):
            self.columns = {name: column for name, column in self.columns.items() if not name.startswith(groups)}
        self.columns.update(columns)

    @property
    def device(self) -> torch.device:
        found = (column.values.device for column in self.columns.values() if isinstance(column, Packed))
        return next(found, torch.device("cpu"))


class TensorDictTable(Table):
    """A TensorDict that holds one sample, or a batch that is stacked, padded or joined."""

    def __init__(self, data: TensorDict, grouping: Grouping | None, schema: Schema = UNKNOWN) -> None:
        self._data, self._fields = data, flatten(data)
        self.grouping = grouping_of(self._fields, data.batch_dims, grouping)
        self.collated = self.grouping is not None or data.batch_dims > 0
        counts = self.grouping and self.grouping.counts
        size = len(next(iter(counts.values()))) if counts else math.prod(data.batch_size)
        super().__init__({name: self._column(name, value, size) for name, value in self._fields.items()}, size, None)
        self.schema, self._sources = schema, {id(column): name for name, column in self.columns.items()}
        self._given = dict(self.columns)

    def _column(self, name: str, value: Any, size: int) -> Column:
        if self.grouping is not None:
            return self.grouping.column(name, value, size)
        if not isinstance(value, torch.Tensor):
            return Listed([value])
        dims = self._data.batch_dims
        return Stacked(value if dims == 1 else value.flatten(0, dims - 1) if dims else value[None])

    @property
    def device(self) -> torch.device:
        return self._data.device or super().device

    def update(self, columns: Columns) -> None:
        columns = {name: self._collated(name, column) for name, column in columns.items()}
        super().update(columns)
        if self.grouping is not None:
            self._regroup(self.grouping, columns)

    def _collated(self, name: str, column: Column) -> Column:
        if isinstance(column, Packed):
            return column
        values, axis, grouping = column.samples(), column.axis, self.grouping
        if grouping is not None and column.group is not None:
            if len({(value.shape[:axis], value.shape[axis + 1 :]) for value in values}) == 1:
                counts = [value.shape[axis] for value in values]
                if grouping.padded:
                    return Padded(pad(values, axis, grouping.pad_value, None), counts, axis, column.group)
                return Joined(join(values, axis, None), counts, axis, column.group)
        elif isinstance(stacked := column.packed(None), Stacked):
            return stacked
        raise DataError(
            f"{name!r} comes out in several shapes ({shapes_in(values)}). Give it a group in PadCollator or "
            "ConcatCollator or, for a filter, pass mask_key."
        )

    def _regroup(self, grouping: Grouping, changed: Columns) -> None:
        """Describe points whose number has changed. They stay in their group only if all of its fields follow."""
        groups = dict(grouping.counts or {})
        moved: dict[tuple[str, tuple[int, ...]], list[str]] = {}
        for name, column in changed.items():
            if column.group is not None and (counts := vars(column)["counts"]) != groups[column.group]:
                moved.setdefault((column.group, tuple(counts)), []).append(name)
        for (group, new), names in moved.items():
            members = [name for name, column in self.columns.items() if column.group == group]
            if any(name not in names and not grouping.describes(name) for name in members):
                group = names[0].replace("/", "_")
                while group in groups:
                    group += "_"
            groups[group] = list(new)
            grouping = self.grouping = grouping._replace(counts=groups)
            for name in names:
                self.columns[name].group = group
            for name, values in grouping.descriptions(group, groups[group]).items():
                self.columns[name] = grouping.column(name, sent(values, self.device), self.size)

    def result(self) -> tuple[TensorDict, Grouping | None]:
        """A new TensorDict that shares the unchanged fields, so that the caller's stays as it was."""
        data, grouping = self._data, self.grouping
        fields = {name: self._value(column) for name, column in self.columns.items()}
        if self._given.keys() <= fields.keys():
            result = data.clone(recurse=False)
            for name, value in fields.items():
                if value is not self._fields.get(name):
                    result.set(path_of(name), value)
        else:
            result = nest(fields, data.batch_size, data.device)
        if grouping is not None:
            sure = {
                name: None if column.group is None else (column.group, column.axis)
                for name, column in self.columns.items()
                if column.group is not None or (isinstance(column, Stacked) and not column.unsure)
            }
            grouping = grouping._replace(fields=sure)
        return result, grouping

    def _value(self, column: Column) -> Any:
        if (source := self._sources.get(id(column))) is not None:
            return self._fields[source]
        assert isinstance(column, Packed)
        values = column.values.contiguous()
        return values if self.grouping is not None else values.reshape((*self._data.batch_size, *values.shape[1:]))
