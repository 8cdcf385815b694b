"""Scaling fields by their statistics."""

import os
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch

from datapipe.base.columns import Column, Stacked, mapped
from datapipe.base.devices import HOST
from datapipe.base.errors import choices
from datapipe.base.field_names import FieldIndex, Key, by_name, matching, name_of, required, short_name
from datapipe.base.options import axis_or_name, one_of, plain
from datapipe.base.schema import Schema, info_of
from datapipe.stats_file import Stats
from datapipe.transforms.arithmetic import combined, converted, in_numpy
from datapipe.transforms.common import FieldTransform, numbers, varying_axes, widened
from datapipe.transforms.table import Table


class _Scaling(NamedTuple):
    center: torch.Tensor
    spread: torch.Tensor
    axis: int | str | None


class Normalize(FieldTransform):
    """`(x - mean) / std`, or with "min_max" the range from min to max mapped onto -1 to 1. Dtypes are kept.

    Under a time window, "u" stands for both "input/u" and "target/u", as a key and in the statistics. A channel with
    no spread is only shifted.

    Args:
        means: Like `stds`, `mins` and `maxs`: one value for all keys, or a dict by key. Arrays line up with a field's
            last axes.
        stats: What `compute_stats` returned.
        channel_axis: The axis or dimension along which lists of values lie: one for all keys, or a dict by key.
        eps: Added to each spread. It is 0 so that a field of size 1e-9 gets unit variance too.
    """

    batchable = converts_values = True

    def __init__(
        self,
        input_keys: Any,
        means: Any = None,
        stds: Any = None,
        *,
        method: str | None = None,
        mins: Any = None,
        maxs: Any = None,
        stats_file: str | os.PathLike[str] | None = None,
        stats: Stats | None = None,
        channel_axis: int | str | Mapping[str, int | str] | None = None,
        eps: float = 0.0,
    ) -> None:
        self.input_keys = required("Normalize: input_keys", input_keys)
        if isinstance(means, Stats) and stats is None:
            means, stats = None, means
        default = "mean_std" if mins is None and maxs is None else "min_max"
        self.method = one_of("Normalize: method", method or default, ("mean_std", "min_max"))
        self.eps = float(numbers("Normalize: eps", eps))
        if self.eps < 0:
            raise self._error(f"eps must be 0 or more, not {eps}.")
        options = {"means": means, "stds": stds, "mins": mins, "maxs": maxs, "stats": stats, "stats_file": stats_file}
        given = [name for name, value in options.items() if value is not None]
        pair = ["means", "stds"] if self.method == "mean_std" else ["mins", "maxs"]
        if given == pair:
            self._scalings = self._from_values({name: options[name] for name in pair}, channel_axis)
        elif given not in (["stats"], ["stats_file"]):
            raise self._error(
                f"method {self.method!r} takes {' and '.join(pair)}, or stats, or stats_file. "
                f"It was given {' and '.join(given) or 'none of them'}."
            )
        elif channel_axis is not None:
            raise self._error("statistics carry their own channel_axis. Pass it to compute_stats instead.")
        else:
            self._scalings = self._from_stats(stats if stats_file is None else Stats.load(stats_file))
        known = FieldIndex(self._scalings)
        for name in self.input_keys:
            if not known.matching(short_name(name)) and not known.matching(name):
                self._scaling(name, (), stats_file)
        self._named_axes: dict[str, int | str] = {}
        """Where a Dataset's fields have a `channel_axis` that was given by name, for `inverse`.

        Where two Datasets disagree it stays a name, which a bare tensor can't place.
        """
        self._ready: dict[tuple[Any, ...], tuple[torch.Tensor, torch.Tensor]] = {}

    def _from_stats(self, stats: Any) -> dict[str, _Scaling]:
        if not isinstance(stats, Stats):
            raise self._error(f"stats must come from compute_stats, not be a {type(stats).__name__}. Try stats_file.")
        if self.method == "mean_std":
            return {name: self._of(name, item.mean, item.std, item.channel_axis) for name, item in stats.items()}
        return {name: self._of(name, item.min, item.max, item.channel_axis) for name, item in stats.items()}

    def _from_values(self, pair: dict[str, Any], channel_axis: Any) -> dict[str, _Scaling]:
        tables = {
            option: by_name(value) if isinstance(value, Mapping) else None
            for option, value in (pair | {"channel_axis": channel_axis}).items()
        }
        names = [name for option in pair for name in tables[option] or ()] or list(self.input_keys)
        axes = tables["channel_axis"]
        for name in axes or ():
            if name not in names:
                raise self._error(f"channel_axis has {name!r}, which has no values. {choices(name, names, 'Keys')}")
        scalings = {}
        for name in names:
            first, second = (value if (t := tables[option]) is None else t.get(name) for option, value in pair.items())
            if first is None or second is None:
                raise self._error(f"{name!r} must be in both {' and '.join(pair)}.")
            axis = channel_axis if axes is None else axes.get(name)
            scalings[name] = self._of(name, first, second, axis if axis is None else axis_or_name("channel_axis", axis))
        return scalings

    def _of(self, name: str, first: Any, second: Any, axis: int | str | None) -> _Scaling:
        center, spread = (numbers(f"Normalize: each statistic of {name!r}", value) for value in (first, second))
        if center.shape != spread.shape and 1 not in (center.numel(), spread.numel()):
            raise self._error(f"{name!r} has statistics of shapes {tuple(center.shape)} and {tuple(spread.shape)}.")
        if self.method == "min_max":
            center, spread = center / 2 + spread / 2, spread / 2 - center / 2
        if (spread < 0).any():
            raise self._error(f"{name!r} has a negative deviation, or a min above its max.")
        center, spread = (value.clone() for value in torch.broadcast_tensors(center, spread + self.eps))
        if axis is not None and center.squeeze().ndim > 1:
            raise self._error(f"channel_axis needs one value a channel, but {name!r} has {tuple(center.shape)}.")
        return _Scaling(center, spread, axis if center.ndim else None)

    def _scaling(self, name: str, fields: Collection[str] = (), place: Any = None) -> _Scaling:
        """The statistics of a field, or else of its short name, unless those belong to another of the `fields`."""
        parts, short = name.split("/"), name if short_name(name) in fields else short_name(name)
        for known in (name, short, *("/".join(parts[:end]) for end in range(len(parts) - 1, 0, -1))):
            if known in self._scalings:
                return self._scalings[known]
        where = f" in {place}" if place else ""
        raise self._error(f"there are no statistics for {name!r}{where}. {choices(name, self._scalings, 'Known')}")

    def _other_fields(self, schema: Schema, name: str) -> Collection[str]:
        info = schema.get(name)
        return schema if info is not None and info.origin is not None and info.part is None else ()

    def output_schema(self, schema: Schema) -> Schema:
        for name in self._declared(schema, self.input_keys):
            if not schema.complete and name not in schema:
                continue
            if schema.complete or name in self._scalings or short_name(name) in self._scalings:
                axis = self._scaling(name, self._other_fields(schema, name)).axis
                if isinstance(axis, str) and (place := self._declared_axis(schema, name, axis)) is not None:
                    place -= len(schema[name].dims)
                    for key in (name, short_name(name)):
                        self._named_axes[key] = place if self._named_axes.get(key, place) == place else axis
        return schema

    def _scaled(self, table: Table, name: str, direction: Callable[..., list[Any]]) -> Column:
        column = self._floating(name, self._get(table, name))
        center, spread, axis = self._scaling(name, self._other_fields(table.schema, name))
        if isinstance(axis, str) and axis not in info_of(table.schema, name).dims:
            axis = self._named_axes.get(name, axis)
        place = None if axis is None else self._axis(table, name, column, axis)
        if place is not None:
            center, spread = (item.reshape(-1, *[1] * (len(column.shape) - place - 1)) for item in (center, spread))

        def scaled(rows: torch.Tensor) -> torch.Tensor:
            if place is not None and rows.shape[place + 1] != center.numel():
                raise self._error(
                    f"field {name!r} has {rows.shape[place + 1]} channels on axis {axis}, but its statistics have "
                    f"{center.numel()}. Normalize it in the shape that they were computed for."
                )
            steps = direction(*self._constants(name, rows, center, spread))
            in_place = table.prepared is not None
            if table.prepared is not None and type(column) is Stacked and (calculate := in_numpy(rows, steps)):
                table.prepared[name] = rows.shape, rows.dtype, calculate
                calculate(values := rows.numpy(), values)
                return rows
            if (wide := widened(rows)) is rows:
                return combined(rows, steps, table.memory, in_place)
            result = combined(wide, steps, table.memory, in_place=True)
            return rows.copy_(result) if in_place else converted(result, rows.dtype, table.memory)

        return mapped(scaled, column, across=varying_axes(center, column) if place is None else [place])

    def _constants(
        self, name: str, rows: torch.Tensor, center: torch.Tensor, spread: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        # Ragged sizes must not grow the cache, so it is keyed only on the axes along which the statistics vary.
        sizes = tuple(full for size, full in zip(center.shape[::-1], rows.shape[::-1], strict=False) if size > 1)
        key = (name, rows.ndim, sizes, center.shape, rows.dtype, rows.device)
        if key not in self._ready:
            # They serve any stream and backward passes, so the copy is waited for, and is no inference tensor.
            with torch.inference_mode(False):
                center, spread = (self._lined_up(name, rows, t, "statistics", device=HOST) for t in (center, spread))
                spread = torch.where(spread == 0, 1, spread)
                self._ready[key] = center.to(rows.device, copy=True), spread.to(rows.device)
        return self._ready[key]

    def _apply(self, table: Table) -> None:
        for name in self._names(table, self.input_keys):
            column, known = table.columns[name], table.prepared and table.prepared.get(name)
            if known and type(column) is Stacked and known[:2] == (column.values.shape, column.values.dtype):
                known[2](values := column.values.numpy(), values)
            else:
                table.update({name: self._scaled(table, name, _forward)})

    def inverse(self, data: Any, key: Key | None = None) -> Any:
        """Undo the scaling of those keys that a TensorDict has or, with `key`, of one tensor such as a prediction.

        A bare tensor may have any axes in front, but then a `channel_axis` that was given must be negative.
        """
        if isinstance(data, torch.Tensor):
            if key is None and len(self.input_keys) > 1:
                raise self._error(f"say which field the tensor is, as in inverse(tensor, {self.input_keys[0]!r}).")
            name = self.input_keys[0] if key is None else name_of(plain(key))
            if not any(matching(short_name(known), [short_name(name)]) for known in self.input_keys):
                raise self._error(f"{name!r} is not normalized. {choices(name, self.input_keys, 'Keys')}")
            if isinstance(axis := self._scaling(name).axis, int) and axis >= 0:
                raise self._error("a bare tensor may have a batch axis or not. Count channel_axis from the end.")
            return self._scaled(Table({name: Stacked(data[None])}, 1, None), name, _backward).samples()[0]
        if key is not None:
            raise self._error("inverse takes a key only with a bare tensor.")
        table = self._table(data)
        present = FieldIndex(table.columns)
        names = self._names(table, [key for key in self.input_keys if present.matching(key)] or self.input_keys)
        table.update({name: self._scaled(table, name, _backward) for name in names})
        return table.result()[0]

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_ready": {}}  # Worker processes must not get tensors that are on a GPU.


def _forward(center: torch.Tensor, spread: torch.Tensor) -> list[Any]:
    return [(torch.sub, center), (torch.div, spread)]


def _backward(center: torch.Tensor, spread: torch.Tensor) -> list[Any]:
    return [(torch.mul, spread), (torch.add, center)]
