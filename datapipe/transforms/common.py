"""What the built-in transforms share: getting fields, lining up axes, and telling a ragged batch from a plain one."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from datapipe.base.errors import DataError, listing
from datapipe.base.field_names import BATCH_INDEX, OFFSETS, POINT_MASK, expanded, flatten, get_field, path_of
from datapipe.base.options import plain
from datapipe.transforms.base import Transform


def numbers(option: str, value: Any) -> torch.Tensor:
    """A number, a list, an array or a tensor, as a finite float64 tensor on the CPU."""
    value = value.detach().cpu().double() if isinstance(value, torch.Tensor) else plain(value)
    try:
        array = np.asarray(value, np.float64)
    except (TypeError, ValueError):
        array = np.empty(0)
    if not array.size or not np.isfinite(array).all():
        raise DataError(f"{option} must be a finite number or a list of them, not {value!r}.")
    return torch.tensor(array.copy())


def updated(data: TensorDict, fields: Mapping[str, torch.Tensor]) -> TensorDict:
    """A new TensorDict that shares the other fields, so that the caller's stays as it was."""
    result = data.clone(recurse=False)
    for name, value in fields.items():
        result.set(path_of(name), value)
    return result


def widened(value: torch.Tensor) -> torch.Tensor:
    """Half precision is too coarse to calculate in."""
    return value.float() if value.is_floating_point() and value.element_size() < 4 else value


def is_padded(data: TensorDict) -> bool:
    return data.batch_dims == 1 and isinstance(data.get(POINT_MASK, None), TensorDict)


def is_concatenated(data: TensorDict) -> bool:
    return data.batch_dims == 0 and all(isinstance(data.get(key, None), TensorDict) for key in (BATCH_INDEX, OFFSETS))


class FieldTransform(Transform):
    """A built-in transform. Its errors start with its name."""

    def __repr__(self) -> str:
        shown = {name: value.tolist() if torch.is_tensor(value) else value for name, value in vars(self).items()}
        options = ", ".join(f"{name}={value!r}" for name, value in shown.items() if not name.startswith("_"))
        return f"{type(self).__name__}({options})"

    def _error(self, message: str) -> DataError:
        return DataError(f"{type(self).__name__}: {message}")

    def _check(self, data: Any) -> None:
        if not isinstance(data, TensorDict):
            raise self._error(f"it needs a TensorDict, not a {type(data).__name__}. Load the data with a Reader.")

    def _fields(self, data: TensorDict) -> dict[str, Any]:
        self._check(data)
        return flatten(data)

    def _get(self, data: TensorDict, name: str) -> torch.Tensor:
        self._check(data)
        value = get_field(data, name, f"{type(self).__name__}: key")
        if not isinstance(value, torch.Tensor):
            raise self._error(f"field {name!r} is not a tensor.")
        return value

    def _all(self, data: TensorDict, names: Iterable[str]) -> dict[str, torch.Tensor]:
        """The fields that `names` stand for."""
        fields = self._fields(data)
        return {name: fields[name] for name in expanded(names, fields, f"{type(self).__name__}: key")}

    def _floating(self, name: str, value: torch.Tensor) -> torch.Tensor:
        if not (isinstance(value, torch.Tensor) and value.is_floating_point()):
            found = getattr(value, "dtype", "no tensor")
            raise self._error(f"field {name!r} holds {found}, not real floats. Put Cast('float32', [{name!r}]) first.")
        return value

    def _one_dtype(self, fields: Mapping[str, torch.Tensor]) -> None:
        if len({value.dtype for value in fields.values()}) > 1:
            found = listing(f"{name}: {value.dtype}" for name, value in fields.items())
            raise self._error(f"the fields differ in dtype ({found}). Put a Cast first, to choose one.")

    def _refuse_ragged(self, data: TensorDict, why: str, *, padded: bool = True) -> None:
        """Refuse a batch from ConcatCollator and, with `padded`, one from PadCollator."""
        self._check(data)
        if is_concatenated(data) or (padded and is_padded(data)):
            collator = "PadCollator" if data.batch_dims else "ConcatCollator"
            raise self._error(f"in a batch from {collator}, {why}. Move it from batch_transforms to transforms.")

    def _axis(self, data: TensorDict, name: str, value: torch.Tensor, axis: int, *, resizes: bool = False) -> int:
        """The axis of `value` that is `axis` of each sample."""
        ndim = value.ndim - data.batch_dims
        if not -ndim <= axis < ndim:
            raise self._error(f"field {name!r} has shape {tuple(value.shape[data.batch_dims :])}, with no axis {axis}.")
        if axis >= 0 or axis == -ndim:
            why = f"axis {axis} of {name!r} may be its points (only axes after them, counted from the end, are safe)"
            self._refuse_ragged(data, why, padded=resizes and axis % ndim == 0)
        return axis % ndim + data.batch_dims

    def _lined_up(
        self, data: TensorDict, name: str, value: torch.Tensor, other: torch.Tensor, what: str, *, batched: bool = False
    ) -> torch.Tensor:
        """`other`, ready to broadcast over each sample of `value`. If `batched`, it has the batch axis too."""
        own, lead = value.shape[data.batch_dims :], other.shape[: data.batch_dims * batched]
        shape = other.shape[len(lead) :]
        while len(shape) > len(own) and shape[0] == 1:
            shape = shape[1:]
        if len(shape) > len(own) or any(size not in (1, full) for size, full in zip(shape[::-1], own[::-1])):  # noqa: B905
            raise self._error(
                f"{what} of shape {tuple(shape)} can't be spread over field {name!r} of shape {tuple(own)}. "
                "Shapes line up from the last axis."
            )
        dtype = torch.promote_types(value.dtype, torch.float32)
        return other.reshape((*lead, *[1] * (len(own) - len(shape)), *shape)).to(value.device, dtype)
