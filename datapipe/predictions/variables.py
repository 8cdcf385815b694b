"""Each predicted tensor, matched with the field that gives it its meaning and the one that gives it its grid."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from datapipe.arrays.layout.sample import Layout
from datapipe.base.errors import DataError, choices, listing
from datapipe.base.field_names import short_name
from datapipe.predictions.fields import BARE, called, data_fields, field_named, fields_like

Axes = tuple[tuple[str, int], ...]
"""For each axis of a frame, the field that has it and its place there, counted from the end."""


class Variable(NamedTuple):
    name: str
    field: str | None
    """None for something that the reader does not have."""
    values: torch.Tensor
    """(batch, *frame), or (batch, steps, *frame)."""
    axes: Axes

    @property
    def steps(self) -> int | None:
        return self.values.shape[1] if self.values.ndim - len(self.axes) == 2 else None


def variables_of(tensors: Mapping[str, torch.Tensor], layout: Layout, like: Any, windowed: bool) -> list[Variable]:
    known, data = fields_like(layout, like), data_fields(layout)
    if windowed and any(name.startswith("target/") for name in tensors):
        tensors = {short_name(name): values for name, values in tensors.items() if name.startswith("target/")}
    if BARE in tensors:
        tensors = {_only_field(layout, known): tensors[BARE]}
    grid, found = _shared_axes(layout, known), []
    for name, values in tensors.items():
        if windowed and name.startswith("input/"):
            raise DataError(f"{name!r} is an input of the window. Predictions stand for its targets.")
        field = field_named(layout, name, like)
        if (field is None and name == "date") or _only_describes(layout, name, field, data):
            continue
        if field is None and like is None:
            raise DataError(
                f"{name!r} is not a field of the reader. {choices(name, data, 'Fields')} If it is packed, pass "
                "its channels, or else name in like the part or field whose grid it has."
            )
        options = [] if field is None else [_own_axes(layout, field)]
        if field not in known and like is not None:
            # It is on the grid of `like`, and keeps the axes of its own that come before that, such as levels.
            own, counts = options[0] if options else (), range(min(len(grid), 2), len(grid) + 1)
            options = [(*own[: max(len(own) - count, 0)], *grid[len(grid) - count :]) for count in counts]
        fitting = [axes for axes in options if _fits(layout, values, axes, windowed)]
        if not fitting and field and field not in known and _fits(layout, values, _own_axes(layout, field), windowed):
            continue  # It is on the grid of another part.
        if not fitting:
            raise _misfit(layout, name, values, options[0], windowed)
        if (
            windowed
            and values.ndim == len(fitting[0]) + 1
            and (field is None or layout.fields[field].time_axis is not None)
        ):
            values = values[:, None]
        found.append(Variable(field or name, field, values, fitting[0]))
    if not found:
        where = "" if like is None else f" on the grid of {like!r}"
        raise DataError(f"The prediction has no field{where}, but only {listing(tensors)}.")
    if len(steps := {variable.steps for variable in found} - {None}) > 1:
        raise DataError(f"The predicted fields have different numbers of steps: {listing(steps)}. Convert each apart.")
    return found


def _only_field(layout: Layout, known: list[str]) -> str:
    changing = [name for name in known if layout.fields[name].outer_axes] or known
    if len(changing) != 1:
        raise DataError(
            f"A bare tensor may be any of {listing(changing)}. Name its field in like, pass the channels that packed "
            "it, or give a dict of fields."
        )
    return changing[0]


def _only_describes(layout: Layout, name: str, field: str | None, data: list[str]) -> bool:
    """Whether it is a coordinate that was loaded as a field. The result has those from the reader."""
    return field not in data if field else any(other.endswith(f"/{name}") for other in layout.fields)


def _own_axes(layout: Layout, field: str) -> Axes:
    return tuple((field, place) for place in range(-len(layout.fields[field].shape), 0))


def _shared_axes(layout: Layout, fields: list[str]) -> Axes:
    """The axes of the first of the smallest fields that has as many as a grid."""
    most = max((len(layout.fields[name].shape) for name in fields), default=0)
    gridded = [name for name in fields if len(layout.fields[name].shape) >= min(most, 2)]
    return _own_axes(layout, min(gridded, key=lambda name: len(layout.fields[name].shape))) if gridded else ()


def _frame(layout: Layout, axes: Axes) -> tuple[int, ...]:
    return tuple(layout.fields[field].shape[place] for field, place in axes)


def _fits(layout: Layout, values: torch.Tensor, axes: Axes, windowed: bool) -> bool:
    front = values.ndim - len(axes)
    return 1 <= front <= 1 + windowed and values.shape[front:] == _frame(layout, axes)


def _misfit(layout: Layout, name: str, values: torch.Tensor, axes: Axes, windowed: bool) -> DataError:
    wanted = listing(["batch", *["steps"] * windowed, *_frame(layout, axes)])
    tiled = layout.patches is not None and layout.patches.tiles
    return DataError(
        f"{called(name)} has the shape {tuple(values.shape)}, where ({wanted}) is expected. If it is packed, pass its "
        "channels, and if it is on another part's grid, name that in like."
        + (" Give the tiles as they are: to_xarray joins them." if tiled else "")
    )
