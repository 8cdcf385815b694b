"""Batches of samples that differ in their number of points."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict

from datapipe.base.errors import DataError, ShapeError, choices, listing
from datapipe.base.field_names import (
    BATCH_INDEX,
    OFFSETS,
    POINT_MASK,
    by_name,
    expanded,
    name_of,
    names_of,
    nest,
    required,
)
from datapipe.base.memory import Memory
from datapipe.base.options import plain, signed_integer
from datapipe.pipeline.collate import columns, stack


class _Ragged(NamedTuple):
    """One field of a group: its value in each sample, and the axis of its points."""

    values: list[torch.Tensor]
    axis: int

    def shape(self, points: int) -> list[int]:
        return [points if axis == self.axis else size for axis, size in enumerate(self.values[0].shape)]


class _Layout(NamedTuple):
    stacked: dict[str, Any]
    ragged: dict[str, _Ragged]
    group_of: dict[str, str]
    counts: dict[str, list[int]]
    """Each group's number of points in each sample."""
    indexed: dict[str, str]
    """The group that each connectivity field points into."""


class _Collator:
    _reserved: tuple[str, ...]

    def __init__(self, groups: Any = None, *, connectivity: Mapping[str, str] | None = None, axis: Any = 0) -> None:
        self._name, groups = type(self).__name__, plain(groups)
        if groups is not None and not isinstance(groups, dict):
            groups = {"points": groups}
        self.groups = groups and {name_of(k): required(f"{self._name}: group {k!r}", v) for k, v in groups.items()}
        if connectivity is not None and not isinstance(connectivity, Mapping):
            raise DataError(f"{self._name}: connectivity must be like {{'faces': 'points'}}, not {connectivity!r}.")
        self.connectivity = {name: name_of(target) for name, target in by_name(connectivity or {}).items()}
        axes = by_name(axis) if isinstance(axis, Mapping) else {"": axis}
        self.axis = {name: signed_integer(f"{self._name}: axis", value) for name, value in axes.items()}
        self._memory = Memory()

    def __repr__(self) -> str:
        return f"{self._name}({self.groups}, connectivity={self.connectivity})"

    def _layout(self, samples: Sequence[Any]) -> _Layout:
        data = [sample[0] if isinstance(sample, tuple) else sample for sample in samples]
        if not data or not all(isinstance(item, Mapping) for item in data):
            raise DataError(f"{self._name} needs a list of (TensorDict, metadata), as a Reader gives them.")
        table = columns(data)
        if taken := [name for name in table if name.partition("/")[0] in self._reserved]:
            raise DataError(f"{self._name} adds {listing(self._reserved)}, so the field {taken[0]!r} needs a Rename.")
        tensors = {name: values for name, values in table.items() if isinstance(values[0], torch.Tensor)}
        group_of = self._members(tensors)
        indexed = {}
        for name, key in expanded(self.connectivity, tensors, f"{self._name}: connectivity key").items():
            # Joined with a slash, the new group's name could clash with a group named after the field's parent.
            group_of.setdefault(name, name.replace("/", "_"))
            indexed[name] = self.connectivity[key]
        for name, target in indexed.items():
            if target not in (known := {*group_of.values(), *group_of}):
                raise DataError(f"{name!r} indexes {target!r}, which is no group. {choices(target, known, 'Known')}")
            indexed[name] = target if target in group_of.values() else group_of[target]
        axes = expanded(sorted(filter(None, self.axis), key=len), group_of, f"{self._name}: among the groups, axis key")
        ragged = {name: _ragged(name, table[name], self.axis.get(axes.get(name, ""), 0)) for name in group_of}
        counts: dict[str, list[int]] = {}
        for name, (values, axis) in ragged.items():
            own, group = [value.shape[axis] for value in values], group_of[name]
            if own != counts.setdefault(group, own):
                first = next(other for other in ragged if group_of[other] == group)
                raise DataError(
                    f"the fields of group {group!r} differ in their number of points ({first}: "
                    f"{listing(counts[group], 4)}; {name}: {listing(own, 4)}). Split the group, or set axis."
                )
        for name, group in indexed.items():
            values = [_indices(name, *pair, group) for pair in zip(table[name], counts[group], strict=True)]
            ragged[name] = ragged[name]._replace(values=values)
        stacked = {name: self._stacked(name, values) for name, values in table.items() if name not in ragged}
        return _Layout(stacked, ragged, group_of, counts, indexed)

    def _members(self, tensors: Mapping[str, list[torch.Tensor]]) -> dict[str, str]:
        """The group of each field that has one. The sizes in this batch play no part in it."""
        if not self.groups:
            return {name: name for name, values in tensors.items() if values[0].ndim}
        group_of: dict[str, str] = {}
        for group, keys in self.groups.items():
            for name, key in expanded(names_of(keys), tensors, f"{self._name}: in group {group!r}, key").items():
                # A whole sub-TensorDict brings neither its scalars nor its connectivity, which has a row for each cell.
                if name != key and (not tensors[name][0].ndim or name in self.connectivity):
                    continue
                if group_of.setdefault(name, group) != group:
                    raise DataError(f"field {name!r} is in the groups {group_of[name]!r} and {group!r}. Keep one.")
        return group_of

    def _stacked(self, name: str, values: list[Any]) -> Any:
        try:
            return stack(name, values, self._memory)
        except ShapeError:
            shapes = listing(dict.fromkeys(tuple(value.shape) for value in values), 4)
            raise DataError(
                f"field {name!r} has several shapes ({shapes}). Add it to a group of {self._name}."
            ) from None


def _ragged(name: str, values: list[torch.Tensor], axis: int) -> _Ragged:
    ndim = values[0].ndim
    if not -ndim <= axis < ndim:
        raise DataError(f"field {name!r} has shape {tuple(values[0].shape)}, with no axis {axis} for its points.")
    axis %= ndim
    if len({(value.ndim, value.shape[:axis], value.shape[axis + 1 :]) for value in values}) > 1:
        shapes = listing(dict.fromkeys(tuple(value.shape) for value in values), 4)
        raise DataError(
            f"field {name!r} differs on an axis other than {axis} ({shapes}). Set axis to its points' axis."
        )
    return _Ragged([value.detach() for value in values], axis)


def _indices(name: str, value: torch.Tensor, points: int, group: str) -> torch.Tensor:
    """Connectivity as int64, since a shifted index may not fit the stored type and torch can't index with most."""
    if value.is_complex() or value.dtype == torch.bool:
        raise DataError(f"connectivity {name!r} holds {value.dtype}, not indices.")
    result = value.long()
    if value.is_floating_point():
        if points - 1 > 2 / torch.finfo(value.dtype).eps:
            raise DataError(
                f"connectivity {name!r} is {value.dtype}, which can't tell {points:,} points apart. Store it as "
                f"integers or, to use the rounded indices anyway, add Cast('int64', [{name!r}])."
            )
        if not torch.equal(result.to(value.dtype), value):
            raise DataError(f"connectivity {name!r} has values that are not whole. No transform should change it.")
    if result.numel() and not -1 <= result.min() <= result.max() < points:
        raise DataError(
            f"connectivity {name!r} runs from {result.min()} to {result.max()}, but that sample has {points} points "
            f"in group {group!r}. Indices start at 0, and don't survive subsampling or filtering of the points."
        )
    return result


class PadCollator(_Collator):
    """Pads each group to its longest sample. `batch["point_mask", group]` is False on the padding.

    Args:
        groups: `{"surface": [fields], ...}`, or one list for a group named "points". Other fields are stacked.
            By default each field that has an axis is a group of its own.
        connectivity: For each field of indices, the group that they index. It becomes int64, and is padded with 0.
        axis: The axis of the points: one for all fields, or a dict of those for which it is not 0.
        pad_value: What pads floating-point fields. The others get 0.
    """

    _reserved = (POINT_MASK,)

    def __init__(
        self,
        groups: Any = None,
        *,
        connectivity: Mapping[str, str] | None = None,
        axis: Any = 0,
        pad_value: float = 0.0,
    ) -> None:
        super().__init__(groups, connectivity=connectivity, axis=axis)
        if not isinstance(pad_value, int | float):
            raise DataError(f"PadCollator: pad_value must be a number, not {pad_value!r}.")
        self.pad_value = pad_value

    def __call__(self, samples: Sequence[Any]) -> TensorDict:
        layout = self._layout(samples)
        batch = layout.stacked
        for name, field in layout.ragged.items():
            counts, dtype = layout.counts[layout.group_of[name]], field.values[0].dtype
            longest, fill = max(counts), self.pad_value if dtype.is_floating_point or dtype.is_complex else 0
            batch[name] = self._memory.empty_tensor((len(samples), *field.shape(longest)), dtype)
            for row, value, count in zip(batch[name], field.values, counts, strict=True):
                row.narrow(field.axis, 0, count).copy_(value)
                row.narrow(field.axis, count, longest - count).fill_(fill)
        for group, counts in layout.counts.items():
            batch[f"{POINT_MASK}/{group}"] = torch.arange(max(counts)) < torch.tensor(counts)[:, None]
        return nest(batch, (len(samples),))


class ConcatCollator(_Collator):
    """Joins each group's points end to end, as graph networks take them. The batch has `batch_size == []`.

    `batch["batch_index", group]` gives each point's sample, and `batch["offsets", group]` where each sample starts,
    then the total.

    Args:
        groups: `{"surface": [fields], ...}`, or one list for a group named "points". Other fields are stacked.
            By default each field that has an axis is a group of its own.
        connectivity: For each field of indices, the group that they index. It becomes int64 and is shifted by that
            group's offsets, apart from -1, which marks an unused slot.
        axis: The axis of the points: one for all fields, or a dict of those for which it is not 0.
    """

    _reserved = (BATCH_INDEX, OFFSETS)

    def __call__(self, samples: Sequence[Any]) -> TensorDict:
        layout = self._layout(samples)
        batch = layout.stacked
        offsets = {group: torch.tensor([0, *counts]).cumsum(0) for group, counts in layout.counts.items()}
        for name, field in layout.ragged.items():
            values = field.values
            if name in layout.indexed:
                starts = offsets[layout.indexed[name]][:-1].tolist()
                values = [torch.where(v < 0, v, v + start) for v, start in zip(values, starts, strict=True)]
            out = self._memory.empty_tensor(field.shape(sum(layout.counts[layout.group_of[name]])), values[0].dtype)
            batch[name] = torch.cat(values, field.axis, out=out)
        for group, counts in layout.counts.items():
            batch[f"{BATCH_INDEX}/{group}"] = torch.repeat_interleave(torch.tensor(counts))
            batch[f"{OFFSETS}/{group}"] = offsets[group]
        return nest(batch)
