"""The last stage of the job that measures a data set: it reduces each sample in the worker that loaded it."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from datapipe.base.batch import Batch, Stage
from datapipe.base.errors import DataError, choices, listing
from datapipe.base.field_names import (
    FieldIndex,
    by_name,
    check_field,
    expanded,
    flatten,
    matching,
    name_of,
    required,
    short_name,
    within,
)
from datapipe.base.options import axis_or_name
from datapipe.base.schema import FieldInfo, Schema, axis_number, info_of
from datapipe.stats.moments import Summary, accumulate, moments_of

Fields = dict[str, torch.Tensor]


class Summarize(Stage):
    """Its arguments are those of `compute_stats`."""

    kind, action = "collate", "measure"
    copies = 3  # A float64 copy of float32 values, and where they are NaN.

    def __init__(self, keys: Any, channel_axis: Any, masks: Any) -> None:
        self._keys = None if keys is None else required("compute_stats: keys", keys)
        axes = by_name(channel_axis) if isinstance(channel_axis, Mapping) else {"": channel_axis}
        self._axes = {name: axis if axis is None else axis_or_name("channel_axis", axis) for name, axis in axes.items()}
        self._masks = {name: name_of(mask) for name, mask in by_name(masks or {}).items()}

    def run(self, batch: Batch) -> None:
        batch.data = []
        for batch.at_fault, sample in enumerate(batch.samples()):  # noqa: B020
            batch.data.append(self._summary(sample[0] if isinstance(sample, tuple) else sample, batch.schema))

    def _summary(self, data: Any, schema: Schema) -> Summary:
        if not isinstance(data, Mapping):
            raise DataError(f"compute_stats needs samples with named fields, not a {type(data).__name__}.")
        fields = {k: torch.as_tensor(v) for k, v in flatten(data).items() if isinstance(v, torch.Tensor | np.ndarray)}
        pairs, summary = self._measured(fields, schema), Summary()
        axes, masks = self._channel_axes(pairs, schema), expanded(self._masks, fields, "compute_stats: masks key")
        for field, name in pairs:
            value, info = fields[field], info_of(schema, field)
            if value.is_complex():
                raise DataError(f"field {field!r} is complex. Split it with torch.view_as_real in a transform.")
            mask = None
            if field in masks:
                mask = _lined_up(field, fields, self._masks[masks[field]], int(info.part is not None))
            # In a mix, only some members may pad.
            elif info.mask and (info.mask in fields or not (schema.complete and info.mask in schema)):
                mask = _lined_up(field, fields, info.mask, info.mask_axis)
            axis = _from_end(field, value, axes[name], schema, pooled=name != field)
            accumulate(summary, name, moments_of(field, value, axis, mask))
        return summary

    def _measured(self, fields: Fields, schema: Schema) -> list[tuple[str, str]]:
        """Each field to measure, with the name under which it counts. Unasked, only a window's parts are pooled."""
        if self._keys is None:
            floats = [name for name, value in fields.items() if value.is_floating_point()]
            return [(name, short_name(name) if info_of(schema, name).part else name) for name in floats]
        index = FieldIndex(fields)
        for key in (key for key in self._keys if not index.matching(key)):
            check_field(key, fields, "compute_stats: key")
        found = [(field, key) for key in self._keys for field in index.matching(key)]
        pairs = list(dict.fromkeys((field, field if within(field, key) else short_name(field)) for field, key in found))
        if apart := [field for field, name in pairs if field != name and _is_stored_apart(info_of(schema, field))]:
            warnings.warn(
                f"compute_stats pools {listing(apart)}, which are stored apart and are no time window. If they are "
                "different quantities, give their full names as keys.",
                stacklevel=1,
            )
        return pairs

    def _channel_axes(self, pairs: list[tuple[str, str]], schema: Schema) -> dict[str, int | str | None]:
        usual, infos = self._axes.get(""), [(name, info_of(schema, field)) for field, name in pairs]
        axes = {name: usual for name, _ in infos}
        if isinstance(usual, str) and any(usual in info.dims for _, info in infos):
            named = [(name, info.dims) for name, info in infos if info.shape is not None and all(info.dims)]
            axes |= {name: None for name, dims in named if usual not in dims}
        for key in sorted(filter(None, self._axes), key=len):
            if not (members := matching(key, axes)):
                raise DataError(f"channel_axis has {key!r}, which is not measured. {choices(key, axes, 'Keys')}")
            axes |= dict.fromkeys(members, self._axes[key])
        return axes


def _is_stored_apart(info: FieldInfo) -> bool:
    return info.origin is not None and info.part is None


def _from_end(field: str, value: torch.Tensor, given: int | str | None, schema: Schema, *, pooled: bool) -> int | None:
    if given is None:
        return None
    axis = axis_number(schema, field, given, value.shape)
    if not -value.ndim <= axis < value.ndim:
        raise DataError(
            f"field {field!r} has shape {tuple(value.shape)}, with no axis {axis}. "
            "Give channel_axis as a dict of the fields that have channels."
        )
    # Crops and subsampling count a frame's axes, so a 0 may be meant that way, and would pool all channels unnoticed.
    # After a function of the user's, the first axis may be time no longer.
    is_time = value.ndim > 1 and (len(value) == 1 or (pooled and schema.complete))
    if info_of(schema, field).part and given in (0, -value.ndim) and is_time:
        raise DataError(
            f"channel_axis {axis} of {field!r}, of shape {tuple(value.shape)}, is the window's time. Name the "
            "dimension or count from the end, and give channel_axis as a dict of the fields that have channels."
        )
    return axis % value.ndim - value.ndim


def _lined_up(name: str, fields: Fields, mask_name: str, likely: int) -> torch.Tensor:
    """The mask, lined up with the axes of the field that have its shape. Where several do, it starts at `likely`."""
    if mask_name not in fields:
        raise DataError(
            f"compute_stats: for {name!r}, the mask {mask_name!r} is not a field. Keep it among the fields, or name "
            f"another in masks. {choices(mask_name, fields, 'Fields')}"
        )
    shape, mask = fields[name].shape, fields[mask_name]
    starts = [start for start in range(len(shape) + 1) if shape[start : start + mask.ndim] == mask.shape]
    if len(starts) > 1:
        starts = [start for start in starts if start in (likely, likely + len(shape))][:1]
    if not starts:
        raise DataError(
            f"the mask {mask_name!r} of shape {tuple(mask.shape)} fits no axis of {name!r}, of shape {tuple(shape)}, "
            "or several. Give masks one of the field's whole shape."
        )
    return mask.reshape((*mask.shape, *[1] * (len(shape) - starts[0] - mask.ndim)))
