"""Transforms that join, cut, name, drop and make fields."""

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDict

from datapipe.base.errors import listing
from datapipe.base.field_names import (
    BATCH_INDEX,
    OFFSETS,
    POINT_MASK,
    Key,
    expanded,
    matching,
    name_of,
    names_of,
    nest,
    required,
)
from datapipe.base.options import check_names, flag, integer, plain, signed_integer
from datapipe.transforms.common import FieldTransform, is_concatenated, is_padded, updated


class ConcatFields(FieldTransform):
    """Join fields along axis `dim` of a sample. A field that lacks just that axis counts as one channel."""

    batchable = True

    def __init__(self, input_keys: Any, output_key: Key, *, dim: int = -1, skip_missing: bool = False) -> None:
        self.input_keys, self.output_key = required("ConcatFields: input_keys", input_keys), name_of(output_key)
        self.dim, self.skip_missing = signed_integer("dim", dim), flag("skip_missing", skip_missing)

    def __call__(self, data: TensorDict) -> TensorDict:
        names = self.input_keys
        if self.skip_missing:
            present = self._fields(data)
            names = tuple(name for name in names if name in present) or names
        fields = {name: self._get(data, name) for name in names}
        self._one_dtype(fields)
        name, widest = max(fields.items(), key=lambda item: item[1].ndim)
        if widest.ndim == data.batch_dims:
            widest = widest.unsqueeze(-1)
        axis = self._axis(data, name, widest, self.dim, resizes=True)
        parts = [value.unsqueeze(axis) if value.ndim == widest.ndim - 1 else value for value in fields.values()]
        if len({(part.ndim, part.shape[:axis], part.shape[axis + 1 :]) for part in parts}) > 1:
            found = listing(f"{name}: {tuple(value.shape[data.batch_dims :])}" for name, value in fields.items())
            raise self._error(f"the fields must agree on every axis but {self.dim} ({found}).")
        return updated(data, {self.output_key: torch.cat(parts, axis)})


class FieldSlice(FieldTransform):
    """Keep parts of fields: `{field: {axis: [0, 2]}}` or `{field: {axis: {"start": 0, "stop": 8, "step": 2}}}`."""

    batchable = True

    def __init__(self, slicing: Mapping[Any, Mapping[int | str, Any]]) -> None:
        given = plain(slicing)
        if not isinstance(given, dict) or not all(isinstance(axes, dict) for axes in given.values()):
            raise self._error(f"slicing must look like {{'u': {{-1: [0, 2]}}}}, not {slicing!r}.")
        self.slicing = {
            name_of(key): {self._axis_number(axis): self._selection(part) for axis, part in axes.items()}
            for key, axes in given.items()
        }

    @staticmethod
    def _axis_number(axis: Any) -> int:
        spelt = isinstance(axis, str) and axis.removeprefix("-").isdecimal()  # As Hydra's command line gives it.
        return int(axis) if spelt else signed_integer("FieldSlice: an axis", axis)

    def _selection(self, part: Any) -> slice | list[int]:
        if isinstance(part, dict):
            check_names("FieldSlice", part, ("start", "stop", "step"))
            part = slice(part.get("start"), part.get("stop"), part.get("step"))
        if isinstance(part, slice):
            start, stop = (
                end if end is None else signed_integer("FieldSlice: a bound", end) for end in (part.start, part.stop)
            )
            return slice(start, stop, 1 if part.step is None else integer("FieldSlice: step", part.step))
        if not isinstance(part, list | tuple | range) or not part:
            raise self._error(f"an axis takes a list of indices, or start, stop and step, not {part!r}.")
        return [signed_integer("FieldSlice: an index", index) for index in part]

    def __call__(self, data: TensorDict) -> TensorDict:
        changed: dict[str, torch.Tensor] = {}
        for key, axes in self.slicing.items():
            for name, value in self._all(data, [key]).items():
                value = changed.get(name, value)
                for dim, part in axes.items():
                    axis = self._axis(data, name, value, dim, resizes=True)
                    size = value.shape[axis]
                    if isinstance(part, list) and not -size <= min(part) <= max(part) < size:
                        raise self._error(f"axis {dim} of {name!r} has length {size}, too short for {listing(part)}.")
                    if isinstance(part, slice) and size and not range(size)[part]:
                        raise self._error(f"axis {dim} of {name!r} has length {size}, and {part} keeps none of it.")
                    value = value[(*[slice(None)] * axis, part)]
                changed[name] = value.contiguous()
        return updated(data, changed)


class Rename(FieldTransform):
    """Rename fields or whole groups, all at once, so two can swap. With `strict=False`, absent ones are passed over."""

    batchable = True

    def __init__(self, mapping: Mapping[Any, Key], *, strict: bool = True) -> None:
        if not isinstance(mapping, Mapping):
            raise self._error(f"mapping must be a dict from old names to new ones, not {mapping!r}.")
        self.mapping = {name_of(old): name_of(new) for old, new in plain(mapping).items()}
        self.strict = flag("strict", strict)

    def __call__(self, data: TensorDict) -> TensorDict:
        fields = self._fields(data)
        names = {name: name for name in fields}
        # The longest name goes last, so that a field's own entry overrides its group's.
        for old in sorted(self.mapping, key=len):
            for name in expanded([old], fields, "Rename: key") if self.strict else matching(old, fields):
                part = "" if f"{name}/".startswith(f"{old}/") else name[: name.index("/") + 1]
                names[name] = (part + self.mapping[old] + name[len(part + old) :]).strip("/")
        renamed = {}
        for name, new in names.items():
            if new in renamed or not new:
                raise self._error(f"{name!r} can't be named {new!r}, which is empty or taken. Purge the other first.")
            renamed[new] = fields[name]
        return nest(renamed, data.batch_size, data.device)


class Purge(FieldTransform):
    """Drop fields or groups, by `keep_only` or by `drop_only`. `keep_only` spares a collator's masks and offsets."""

    batchable = True

    def __init__(self, *, keep_only: Any = None, drop_only: Any = None, strict: bool = True) -> None:
        if keep_only is not None and drop_only is not None:
            raise self._error("pass keep_only or drop_only, not both.")
        self.keep_only = None if keep_only is None else names_of(keep_only)
        self.drop_only = () if drop_only is None else names_of(drop_only)
        self.strict = flag("strict", strict)

    def __call__(self, data: TensorDict) -> TensorDict:
        fields, keep = self._fields(data), self.keep_only is not None
        names = [name for name in self.keep_only or self.drop_only if self.strict or matching(name, fields)]
        if keep:
            names += [POINT_MASK] if is_padded(data) else [BATCH_INDEX, OFFSETS] if is_concatenated(data) else []
        listed = expanded(names, fields, "Purge: key")
        kept = {name: value for name, value in fields.items() if (name in listed) == keep}
        return nest(kept, data.batch_size, data.device)


class ConstantField(FieldTransform):
    """Add a field of shape (rows of the reference, `output_dim`), in the reference's dtype if that is a float."""

    batchable = True

    def __init__(self, reference_key: Key, output_key: Key, *, fill_value: float = 0.0, output_dim: int = 1) -> None:
        self.reference_key, self.output_key = name_of(reference_key), name_of(output_key)
        if not isinstance(fill_value, int | float):
            raise self._error(f"fill_value must be a number, not {fill_value!r}.")
        self.fill_value, self.output_dim = fill_value, integer("output_dim", output_dim)

    def __call__(self, data: TensorDict) -> TensorDict:
        reference = self._get(data, self.reference_key)
        if reference.ndim == data.batch_dims:
            raise self._error(f"field {self.reference_key!r} is a scalar, so it has no rows to count.")
        shape = (*reference.shape[: data.batch_dims + 1], self.output_dim)
        dtype = reference.dtype if reference.is_floating_point() else torch.float32
        return updated(data, {self.output_key: reference.new_full(shape, self.fill_value, dtype=dtype)})


class BroadcastGlobalFeatures(FieldTransform):
    """Flatten and join small fields, and repeat them for each row of `n_points_key`: (rows, features)."""

    batchable = True

    def __init__(self, input_keys: Any, n_points_key: Key, output_key: Key) -> None:
        self.input_keys = required("BroadcastGlobalFeatures: input_keys", input_keys)
        self.n_points_key, self.output_key = name_of(n_points_key), name_of(output_key)

    def __call__(self, data: TensorDict) -> TensorDict:
        self._refuse_ragged(data, "the rows don't line up with each sample's features", padded=False)
        points = self._get(data, self.n_points_key)
        rows = points.shape[self._axis(data, self.n_points_key, points, 0)]
        fields = self._all(data, self.input_keys)
        self._one_dtype(fields)
        features = torch.cat([value.reshape(*data.batch_size, 1, -1) for value in fields.values()], -1)
        return updated(data, {self.output_key: features.expand(*data.batch_size, rows, -1).contiguous()})
