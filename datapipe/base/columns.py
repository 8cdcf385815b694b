"""One field of a batch, in any of the ways in which its samples can lie in memory."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Any, Self

import numpy as np
import torch

from datapipe.base.devices import sent
from datapipe.base.errors import DataError, ShapeError, listing
from datapipe.base.memory import Memory, bytes_in


class Column(ABC):
    """The values of one field in every sample. They share a dtype. A transform makes a new column."""

    group: str | None = None
    """In a collated batch, the group of points that it was joined or padded with."""
    axis = 0
    """The axis of a sample along which the samples' lengths may differ."""

    @abstractmethod
    def samples(self) -> Sequence[Any]:
        """Each sample's values, as views."""

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the first sample."""
        return tuple(self.samples()[0].shape)

    @property
    def dtype(self) -> torch.dtype | None:
        """None for what is no tensor."""
        first = self.samples()[0]
        return first.dtype if isinstance(first, torch.Tensor) else None

    @property
    def nbytes(self) -> int:
        return bytes_in(self.samples())

    def packed(self, memory: Memory | None) -> "Column":
        """In one tensor, if the samples' shapes allow that."""
        return self

    def unsqueezed(self, axis: int) -> "Column":
        return Listed([value.unsqueeze(axis) for value in self.samples()], self, axis <= self.axis)


class Packed(Column):
    """A column in one tensor."""

    values: torch.Tensor

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    @property
    def nbytes(self) -> int:
        return self.values.numel() * self.values.element_size()

    @property
    def rows(self) -> torch.Tensor:
        """The values as a stack of samples, or of single points that each have a sample's axes."""
        return self.values

    def holding(self, values: torch.Tensor, **changes: Any) -> Self:
        """A column that is laid out like this one."""
        column = object.__new__(type(self))
        vars(column).update(vars(self), values=values, **changes)
        return column

    def from_rows(self, rows: torch.Tensor) -> Self:
        return self.holding(rows)

    def for_rows(self, each: torch.Tensor) -> torch.Tensor:
        """Values that have an entry for each sample, with one for each of `rows`."""
        return each

    def unsqueezed(self, axis: int) -> Self:
        ragged = not isinstance(self, Stacked)
        return self.holding(
            self.values.unsqueeze(axis + (not isinstance(self, Joined))),
            axis=self.axis + (ragged and axis <= self.axis),
        )


class Stacked(Packed):
    """Samples of one shape, along a new first axis.

    `unsure` marks a field of a padded batch that may be padded itself, where only its shape is there to tell by.
    """

    def __init__(self, values: torch.Tensor, unsure: bool = False) -> None:
        self.values, self.unsure = values, unsure

    def samples(self) -> Sequence[torch.Tensor]:
        return self.values.unbind(0)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)[1:]


class Padded(Packed):
    """Stacked samples, of which each uses the first `counts[i]` rows along `axis`."""

    def __init__(self, values: torch.Tensor, counts: list[int], axis: int, group: str | None = None) -> None:
        self.values, self.counts, self.axis, self.group = values, counts, axis, group

    def samples(self) -> Sequence[torch.Tensor]:
        return [row.narrow(self.axis, 0, count) for row, count in zip(self.values.unbind(0), self.counts, strict=True)]

    @property
    def shape(self) -> tuple[int, ...]:
        return with_length(self.values.shape[1:], self.axis, self.counts[0])

    def extents(self) -> list[Any]:
        """The index of each sample's values."""
        before = (slice(None),) * self.axis
        return [(place, *before, slice(count)) for place, count in enumerate(self.counts)]


class Joined(Packed):
    """Samples end to end along `axis`. `counts` is None for a field of which that is all that can be told."""

    def __init__(self, values: torch.Tensor, counts: list[int] | None, axis: int, group: str | None = None) -> None:
        self.values, self.counts, self.axis, self.group = values, counts, axis, group

    @property
    def known_counts(self) -> list[int]:
        if self.counts is None:
            raise DataError(
                f"in a batch from ConcatCollator, a field of shape {tuple(self.values.shape)} fits several groups or "
                "none, so its samples can't be told apart. Make the field before the collator, in transforms."
            )
        return self.counts

    def samples(self) -> Sequence[torch.Tensor]:
        return self.values.split(self.known_counts, self.axis)

    def extents(self) -> list[Any]:
        """The index of each sample's values."""
        before, ends = (slice(None),) * self.axis, itertools.accumulate([0, *self.known_counts])
        return [(*before, slice(*pair)) for pair in itertools.pairwise(ends)]

    @property
    def shape(self) -> tuple[int, ...]:
        return with_length(self.values.shape, self.axis, self.counts[0]) if self.counts else tuple(self.values.shape)

    @property
    def rows(self) -> torch.Tensor:
        return self.values.movedim(self.axis, 0).unsqueeze(self.axis + 1)

    def from_rows(self, rows: torch.Tensor) -> Self:
        return self.holding(rows.squeeze(self.axis + 1).movedim(0, self.axis))

    def for_rows(self, each: torch.Tensor) -> torch.Tensor:
        counts = sent(np.array(self.known_counts, np.int64), each.device)
        return each.repeat_interleave(counts, 0, output_size=self.values.shape[self.axis])


class Listed(Column):
    """Samples that lie apart. They are on the points of the column `like`, whose axis is `shift` places further on."""

    def __init__(self, values: Sequence[Any], like: Column | None = None, shift: int = 0) -> None:
        self._values = values
        if like is not None:
            self.group, self.axis = like.group, like.axis + shift

    def samples(self) -> Sequence[Any]:
        return self._values

    def packed(self, memory: Memory | None) -> Column:
        values = self.samples()
        if self.dtype is None or values[0].layout != torch.strided:
            return self
        if len(shapes := {value.shape for value in values}) == 1:
            return Stacked(values[0][None] if len(values) == 1 else stack("", values, memory))
        if (axis := ragged_axis(shapes)) is None:
            return self
        return Joined(join(values, axis, memory), [value.shape[axis] for value in values], axis)


class Scattered(Listed):
    """The rows `places` of a buffer that other members of a mix fill too."""

    def __init__(self, buffer: torch.Tensor, places: np.ndarray) -> None:
        self.buffer, self.places = buffer, places

    @property
    def nbytes(self) -> int:
        return self.buffer.nbytes // len(self.buffer) * len(self.places)

    @functools.cached_property
    def _values(self) -> list[torch.Tensor]:  # type: ignore[override]
        return [self.buffer[place] for place in self.places.tolist()]


def with_length(shape: Sequence[int], axis: int, length: int) -> tuple[int, ...]:
    return (*shape[:axis], length, *shape[axis + 1 :])


def ragged_axis(shapes: Collection[Sequence[int]]) -> int | None:
    """The axis on which these shapes differ, if there is just one."""
    if len(set(map(len, shapes))) > 1:
        return None
    axes = [axis for axis, lengths in enumerate(zip(*shapes, strict=True)) if lengths.count(lengths[0]) < len(lengths)]
    return axes[0] if len(axes) == 1 else None


def settled(values: torch.Tensor) -> torch.Tensor:
    """Contiguous and without gradients. Most are, and each call into torch gives up the GIL."""
    return values if values.is_contiguous() and not values.requires_grad else values.detach().contiguous()


def shapes_in(values: Sequence[torch.Tensor]) -> str:
    return listing(dict.fromkeys(tuple(value.shape) for value in values), 4)


def stack(name: str, values: Sequence[Any], memory: Memory | None) -> Any:
    """Without `memory`, the result is on the values' device and keeps their gradients."""
    if not isinstance(values[0], torch.Tensor):
        return torch.stack(list(values))  # Non-tensor entries, which a transform may add.
    if len({value.shape for value in values}) > 1:
        raise ShapeError(
            f"field {name!r} has several shapes in one batch ({shapes_in(values)}). Subsample or crop it to one size, "
            "or pass collate_fn=PadCollator(...) or ConcatCollator(...)."
        )
    if memory is None:
        return torch.stack(list(values))
    with torch.no_grad():
        return torch.stack(list(values), out=memory.empty_tensor((len(values), *values[0].shape), values[0].dtype))


def join(values: Sequence[torch.Tensor], axis: int, memory: Memory | None) -> torch.Tensor:
    if memory is None:
        return torch.cat(list(values), axis)
    shape = with_length(values[0].shape, axis, sum(value.shape[axis] for value in values))
    with torch.no_grad():
        return torch.cat(list(values), axis, out=memory.empty_tensor(shape, values[0].dtype))


def pad(values: Sequence[torch.Tensor], axis: int, pad_value: float, memory: Memory | None) -> torch.Tensor:
    """`pad_value` is for floats. Other dtypes get 0."""
    first, longest = values[0], max(value.shape[axis] for value in values)
    shape = (len(values), *with_length(first.shape, axis, longest))
    out = first.new_empty(shape) if memory is None else memory.empty_tensor(shape, first.dtype)
    fill = pad_value if first.is_floating_point() or first.is_complex() else 0
    for place, value in enumerate(values):
        count = value.shape[axis]
        out[place].narrow(axis, 0, count).copy_(value if memory is None else value.detach())
        out[place].narrow(axis, count, longest - count).fill_(fill)
    return out


def mapped(
    function: Callable[..., torch.Tensor],
    *columns: Column,
    across: Collection[int] = (),
    operand: Column | None = None,
    each: Sequence[torch.Tensor] = (),
) -> Column:
    """`function(*columns, operand, *each)` for every sample, in one call wherever that gives the same.

    The function gets tensors with a batch axis in front, and returns one with the axes of the first.

    Args:
        columns: Fields on the same points.
        across: The axes of a sample along which the function does not treat every row by itself and alike.
        operand: A field that the function broadcasts over the first, lined up from the last axis.
        each: Tensors with an entry for each sample.
    """
    lead = columns[0]
    if isinstance(lead, Packed) and (isinstance(lead, Stacked) or lead.axis not in across):
        rows = [_rows_beside(lead, column, False) for column in columns[1:]]
        rows += [] if operand is None else [_rows_beside(lead, operand, True)]
        if all(row is not None for row in rows):
            return lead.from_rows(function(lead.rows, *rows, *map(lead.for_rows, each)))
    given = [column.samples() for column in (*columns, operand) if column is not None]
    results = [function(*(value[None] for value in sample))[0] for sample in zip(*given, *each, strict=True)]
    return Listed(results, lead)


def _rows_beside(lead: Packed, other: Column, broadcasts: bool) -> torch.Tensor | None:
    """The rows of `other` that go with those of `lead`, if there are such."""
    if not isinstance(other, Packed):
        return None
    if isinstance(lead, Stacked):
        return other.values if isinstance(other, Stacked | Padded if lead.unsure else Stacked) else None
    from_end = lead.axis - len(lead.shape)
    if isinstance(other, Stacked):
        if other.unsure and isinstance(lead, Padded):
            return other.values
        single = len(other.shape) < -from_end or other.shape[from_end] == 1
        return lead.for_rows(other.values) if broadcasts and single else None
    if type(other) is not type(lead) or other.axis - len(other.shape) != from_end:
        return None
    ours, theirs = vars(lead)["counts"], vars(other)["counts"]
    alike = ours == theirs or (None in (ours, theirs) and len(lead.rows) == len(other.rows))
    return other.rows if alike else None
