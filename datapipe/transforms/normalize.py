"""Scaling fields by their statistics."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict

from datapipe.base.errors import choices
from datapipe.base.field_names import Key, by_name, matching, name_of, required, stored_name
from datapipe.base.options import one_of, plain, signed_integer
from datapipe.stats_file import Stats
from datapipe.transforms.common import FieldTransform, numbers, updated, widened


class _Scaling(NamedTuple):
    center: torch.Tensor
    spread: torch.Tensor
    axis: int | None


class Normalize(FieldTransform):
    """`(x - mean) / std`, or with "min_max" the range from min to max mapped onto -1 to 1. Dtypes are kept.

    Under a time window, "u" stands for both "input/u" and "target/u", as a key and in the statistics. A channel with
    no spread is only shifted.

    Args:
        means: Like `stds`, `mins` and `maxs`: one value for all keys, or a dict by key. Arrays line up with a field's
            last axes.
        stats: What `compute_stats` returned.
        channel_axis: The axis of a sample along which lists of values lie: one for all keys, or a dict by key.
        eps: Added to each spread. It is 0 so that a field of size 1e-9 gets unit variance too.
    """

    batchable = True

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
        channel_axis: int | Mapping[str, int] | None = None,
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
        for name in self.input_keys:
            if not matching(stored_name(name), self._scalings) and not matching(name, self._scalings):
                self._scaling(name, stats_file)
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
            scalings[name] = self._of(
                name, first, second, axis if axis is None else signed_integer("channel_axis", axis)
            )
        return scalings

    def _of(self, name: str, first: Any, second: Any, axis: int | None) -> _Scaling:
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

    def _scaling(self, name: str, place: Any = None) -> _Scaling:
        parts = name.split("/")
        for known in (name, stored_name(name), *("/".join(parts[:end]) for end in range(len(parts) - 1, 0, -1))):
            if known in self._scalings:
                return self._scalings[known]
        where = f" in {place}" if place else ""
        raise self._error(f"there are no statistics for {name!r}{where}. {choices(name, self._scalings, 'Known')}")

    def _constants(self, data: TensorDict, name: str, value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        center, spread, axis = self._scaling(name)
        if axis is not None:
            place = self._axis(data, name, value, axis)
            if value.shape[place] != center.numel():
                raise self._error(
                    f"field {name!r} has {value.shape[place]} channels on axis {axis}, but its statistics have "
                    f"{center.numel()}. Normalize it in the shape that they were computed for."
                )
            center, spread = (item.reshape(-1, *[1] * (value.ndim - place - 1)) for item in (center, spread))
        # Ragged sizes must not grow the cache, so it is keyed only on the axes along which the statistics vary.
        sizes = tuple(full for size, full in zip(center.shape[::-1], value.shape[::-1], strict=False) if size > 1)
        key = (name, value.ndim - data.batch_dims, sizes, center.shape, value.dtype, value.device)
        if key not in self._ready:
            center, spread = (self._lined_up(data, name, value, item, "statistics") for item in (center, spread))
            self._ready[key] = center, torch.where(spread == 0, 1, spread)
        return self._ready[key]

    def __call__(self, data: TensorDict) -> TensorDict:
        changed = {}
        for name, value in self._all(data, self.input_keys).items():
            center, spread = self._constants(data, name, self._floating(name, value))
            changed[name] = torch.sub(widened(value), center).div_(spread).to(value.dtype)
        return updated(data, changed)

    def inverse(self, data: Any, key: Key | None = None) -> Any:
        """Undo the scaling of those keys that a TensorDict has or, with `key`, of one tensor such as a prediction.

        A bare tensor may have any axes in front, but then a `channel_axis` that was given must be negative.
        """
        if isinstance(data, torch.Tensor):
            if key is None and len(self.input_keys) > 1:
                raise self._error(f"say which field the tensor is, as in inverse(tensor, {self.input_keys[0]!r}).")
            name = self.input_keys[0] if key is None else name_of(plain(key))
            if not any(matching(stored_name(known), [stored_name(name)]) for known in self.input_keys):
                raise self._error(f"{name!r} is not normalized. {choices(name, self.input_keys, 'Keys')}")
            if (axis := self._scaling(name).axis) is not None and axis >= 0:
                raise self._error("a bare tensor may have a batch axis or not. Count channel_axis from the end.")
            return self._restored(TensorDict(), name, data)
        if key is not None:
            raise self._error("inverse takes a key only with a bare tensor.")
        fields = self._fields(data)
        present = [name for name in self.input_keys if matching(name, fields)]
        chosen = self._all(data, present or self.input_keys)
        return updated(data, {name: self._restored(data, name, value) for name, value in chosen.items()})

    def _restored(self, data: TensorDict, name: str, value: torch.Tensor) -> torch.Tensor:
        center, spread = self._constants(data, name, self._floating(name, value))
        return torch.mul(widened(value), spread).add_(center).to(value.dtype)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_ready": {}}  # Worker processes must not get tensors that are on a GPU.
