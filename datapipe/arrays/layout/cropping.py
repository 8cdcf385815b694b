"""Which axes of which fields a crop cuts."""

import functools
from collections.abc import Collection, Mapping, Sequence

from datapipe.arrays.layout.axes import Cut, Field
from datapipe.arrays.layout.options import ReadOptions
from datapipe.base.errors import DataError, listing
from datapipe.base.field_names import check_field, within
from datapipe.selection.crops import Patches

Fields = Mapping[str, Field]
Axes = dict[str, int]
"""A stored axis of each of some fields."""


def frames_of(fields: Fields, names: Collection[str], reading: ReadOptions) -> str:
    shapes = listing(f"{name}: {tuple(fields[name].array.shape[a] for a in fields[name].frame_axes)}" for name in names)
    return f"A sample has the shapes {shapes}. As read, {reading}."


def crop_cuts(
    fields: Fields, constants: Collection[str], reading: ReadOptions
) -> tuple[Patches, list[tuple[Cut, Axes]]]:
    crop = reading.crop
    assert crop is not None and crop.axes is not None
    names = crop.keys or [name for name in fields if name not in constants]
    for name in names:
        check_field(name, fields, "crop key")
    coarse = {
        key: [name for name in fields if within(name, key) and name not in constants] for key in crop.coarser or ()
    }
    for key in (key for key, members in coarse.items() if not members):
        check_field(key, fields, "the crop's coarser key")
    fine = {name: fields[name] for name in names if not any(within(name, key) for key in coarse)}
    if not fine:
        raise DataError("the crop's size counts the cells of the finest grid, and every field is in its coarser.")
    found = [_one_axis(fine, axis, crop.axes, size, reading) for size, axis in zip(crop.size, crop.axes, strict=True)]
    if missed := sorted(
        name for name in crop.keys or () if name in fine and not any(name in axes for axes, _ in found)
    ):
        raise DataError(
            f"crop key {missed[0]!r} has none of the axes {crop.axes}. {frames_of(fields, missed, reading)}"
        )
    patches = Patches(crop, [total for _, total in found])

    def cut(number: int, ratio: int) -> Cut:
        return Cut(crop.size[number] // ratio, functools.partial(patches.rows, number, ratio))

    cuts = [(cut(number, 1), axes) for number, (axes, _) in enumerate(found)]
    for key, grid in (crop.coarser or {}).items():
        own = {name: fields[name] for name in coarse[key]}
        for number, (ratio, axis) in enumerate(zip(grid["ratio"], grid["axes"], strict=True)):
            axes, total = _one_axis(own, axis, grid["axes"], 1, reading)
            if total * ratio != patches.totals[number]:
                raise DataError(
                    f"{key!r} has {total} cells along axis {axis!r} and the fine grid has {patches.totals[number]}, "
                    f"which is not {ratio} times as many. Nothing is regridded: select the same ground from both."
                )
            cuts.append((cut(number, ratio), axes))
    return patches, cuts


def _one_axis(
    fields: Fields, axis: int | str, all_axes: Sequence[int | str], size: int, reading: ReadOptions
) -> tuple[Axes, int]:
    """Where the fields have one of the crop's axes, and its length."""
    axes = _placed(fields, axis, all_axes)
    lengths = {fields[name].array.shape[place] for name, place in axes.items()}
    if len(lengths) != 1 or size > min(lengths):
        raise DataError(
            f"a crop of {size} along axis {axis!r} needs fields that share that axis and are at least as long. "
            f"Set the crop's keys, axes, size or coarser. {frames_of(fields, fields, reading)}"
        )
    total = lengths.pop()
    if reading.crop and reading.crop.keys is None and (unclear := _unclear(fields, axes, total)):
        raise DataError(
            f"it is unclear whether the crop along axis {axis!r} applies to {listing(unclear)}, which has "
            f"fewer axes and no dimension names. Set the crop's keys. {frames_of(fields, fields, reading)}"
        )
    return axes, total


def _placed(fields: Fields, axis: int | str, all_axes: Sequence[int | str]) -> Axes:
    leader = max(fields.values(), key=lambda field: len(field.frame_axes))
    place = leader.frame_axis(axis)
    dim = None if place is None else leader.array.dims[place]
    axes = {}
    for name, field in fields.items():
        if dim is not None and any(field.array.dims[own] for own in field.frame_axes):
            found = field.frame_axis(dim)  # So that coordinates are cropped along with the data.
        else:
            whole = all(field.frame_axis(other) is not None for other in all_axes)
            found = field.frame_axis(axis) if whole or isinstance(axis, str) else None
        if found is not None:
            axes[name] = found
    return axes


def _unclear(fields: Fields, axes: Axes, total: int) -> list[str]:
    """Fields with an axis as long as a cropped one, whose place does not show whether it is the same axis."""
    most = max(len(fields[name].frame_axes) for name in axes)
    return [
        name
        for name, field in fields.items()
        if not any(field.array.dims[axis] for axis in field.frame_axes) and len(field.frame_axes) < most
        if total in (field.array.shape[axis] for axis in field.frame_axes)
        if name not in axes or len(field.frame_axes) == 1
    ]
