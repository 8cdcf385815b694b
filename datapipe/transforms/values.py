"""Transforms that change each value of a field and keep its shape."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from datapipe.base.errors import choices
from datapipe.base.field_names import by_name, name_of, required
from datapipe.base.memory import dtype_name
from datapipe.base.options import flag, plain, signed_integer
from datapipe.transforms.common import FieldTransform, numbers, updated, widened


class Cast(FieldTransform):
    """Convert the real floating-point fields to `dtype` or, with `input_keys`, those fields whatever they hold.

    A conversion to integers that would change a value is an error, and so is one that overflows float16.
    """

    batchable = True

    def __init__(self, dtype: Any = "float32", input_keys: Any = None) -> None:
        known = {name: item for name, item in vars(torch).items() if isinstance(item, torch.dtype)}
        name = np.dtype(dtype).name if isinstance(dtype, type) else dtype_name(dtype)
        if name not in known:
            usual = ("bfloat16", "bool", "complex64", "float16", "float32", "float64", "int32", "int64", "uint8")
            raise self._error(f"the first argument, {dtype!r}, is not a dtype. {choices(name, usual, 'Usual ones')}")
        self.dtype = known[name]
        self.input_keys = None if input_keys is None else required("Cast: input_keys", input_keys)
        if self.input_keys is None and not self.dtype.is_floating_point:
            raise self._error(f"list the fields that are to become {name} in input_keys.")

    def __call__(self, data: TensorDict) -> TensorDict:
        if self.input_keys is None:
            fields = {k: v for k, v in self._fields(data).items() if torch.is_tensor(v) and v.is_floating_point()}
        else:
            fields = self._all(data, self.input_keys)
        return updated(data, {name: self._cast(name, value) for name, value in fields.items()})

    def _cast(self, name: str, value: torch.Tensor) -> torch.Tensor:
        if value.is_complex() and not self.dtype.is_complex:
            raise self._error(f"field {name!r} is complex, and {self.dtype} would drop its imaginary part.")
        result = value.to(self.dtype)
        # A pressure in pascals is past float16's range. Wider types are not worth a wait for the device.
        narrowed = self.dtype == torch.float16 and result is not value and not result.is_meta
        if narrowed and bool((result.isinf() & ~value.isinf()).any()):
            raise self._error(f"field {name!r} has values beyond float16's 65,504. Normalize first, or use bfloat16.")
        exact = not (self.dtype.is_floating_point or self.dtype.is_complex or self.dtype == torch.bool)
        if exact and result is not value:
            # A wrapped sign survives the round trip between integers of one width.
            wrapped = result.dtype.is_signed != value.dtype.is_signed and bool(
                ((result if result.dtype.is_signed else value) < 0).any()
            )
            if wrapped or not torch.equal(result.to(value.dtype), value):
                raise self._error(f"field {name!r} has values that {self.dtype} can't hold. Round it, or go wider.")
        return result


class AddNoise(FieldTransform):
    """Add Gaussian noise. `std` is a number, an array that lines up with the last axes, or a dict of them by key."""

    batchable = True

    def __init__(self, input_keys: Any, std: Any) -> None:
        self.input_keys = required("AddNoise: input_keys", input_keys)
        given = by_name(std) if isinstance(std, Mapping) else dict.fromkeys(self.input_keys, std)
        if odd := sorted(given.keys() ^ set(self.input_keys)):
            raise self._error(f"{odd[0]!r} must be in both input_keys and std.")
        self._stds = {name: numbers("AddNoise: std", given[name]) for name in self.input_keys}
        if any((value < 0).any() for value in self._stds.values()):
            raise self._error(f"std must be 0 or more, not {std!r}.")
        self.std = {name: value.tolist() for name, value in self._stds.items()}

    def __call__(self, data: TensorDict) -> TensorDict:
        self._refuse_ragged(data, "a sample's noise would depend on the other samples")
        generators, changed = self.rngs(data), {}
        for name, std in self._stds.items():
            value = self._floating(name, self._get(data, name))
            dtype = np.float64 if value.dtype == torch.float64 else np.float32
            drawn = np.empty(value.shape, dtype)
            for generator, row in zip(generators, drawn.reshape(len(generators), -1), strict=True):
                generator.standard_normal(dtype=dtype, out=row)
            noise = torch.from_numpy(drawn).to(value.device)
            # A fused multiply-add could round differently in a vector loop and in its tail, so the steps stay apart.
            changed[name] = noise.mul_(self._lined_up(data, name, value, std, "a std")).add_(value).to(value.dtype)
        return updated(data, changed)


class _Arithmetic(FieldTransform):
    """Combines fields with a constant, or with another field of the same sample."""

    def _operand(self, option: str, given: Any) -> str | torch.Tensor:
        given = plain(given)
        named = isinstance(given, str) or (isinstance(given, tuple) and all(isinstance(part, str) for part in given))
        return name_of(given) if named else numbers(f"{type(self).__name__}: {option}", given)

    def _combined(self, data: TensorDict, keys: Any, operand: str | torch.Tensor, operation: Any) -> TensorDict:
        named = isinstance(operand, str)
        if named:
            self._refuse_ragged(data, f"the rows don't line up with each sample's {operand!r}", padded=False)
        other = self._get(data, operand) if isinstance(operand, str) else operand
        what, changed = repr(operand) if named else "a constant", {}
        for name, value in self._all(data, keys).items():
            lined_up = self._lined_up(data, name, self._floating(name, value), other, what, batched=named)
            changed[name] = operation(widened(value), lined_up).to(value.dtype)
        return updated(data, changed)


class Translate(_Arithmetic):
    """Add a constant or another field, such as the output of `CenterOfMass`, or with `subtract` take it away."""

    batchable = True

    def __init__(self, input_keys: Any, center_key_or_value: Any, *, subtract: bool = False) -> None:
        self.input_keys = required("Translate: input_keys", input_keys)
        self.center_key_or_value = self._operand("center_key_or_value", center_key_or_value)
        self.subtract = flag("subtract", subtract)

    def __call__(self, data: TensorDict) -> TensorDict:
        operation = torch.sub if self.subtract else torch.add
        return self._combined(data, self.input_keys, self.center_key_or_value, operation)


class Scale(_Arithmetic):
    """Multiply by a constant or by another field, or with `divide` divide by it."""

    batchable = True

    def __init__(self, input_keys: Any, scale: Any, *, divide: bool = False) -> None:
        self.input_keys = required("Scale: input_keys", input_keys)
        self.scale, self.divide = self._operand("scale", scale), flag("divide", divide)
        if self.divide and not isinstance(self.scale, str) and (self.scale == 0).any():
            raise self._error(f"it can't divide by {self.scale.tolist()}, which holds a zero.")

    def __call__(self, data: TensorDict) -> TensorDict:
        return self._combined(data, self.input_keys, self.scale, torch.div if self.divide else torch.mul)


class NormalizeVectors(FieldTransform):
    """Divide vectors by their length, or by `eps` if that is more. With `eps=0`, only zero vectors stay short."""

    def __init__(self, input_keys: Any, *, dim: int = -1, eps: float = 0.0) -> None:
        self.input_keys = required("NormalizeVectors: input_keys", input_keys)
        self.dim, self.eps = signed_integer("dim", dim), float(numbers("eps", eps))
        if self.eps < 0:
            raise self._error(f"eps must be 0 or more, not {eps}.")

    def __call__(self, data: TensorDict) -> TensorDict:
        changed = {}
        for name, value in self._all(data, self.input_keys).items():
            axis = self._axis(data, name, self._floating(name, value), self.dim)
            # The squares of very small or large components would leave float32's range.
            largest = widened(value).abs().amax(axis, keepdim=True)
            length = torch.linalg.vector_norm(value / largest, dim=axis, keepdim=True).mul_(largest)
            changed[name] = (value / torch.where(largest == 0, 1, length.clamp(min=self.eps))).to(value.dtype)
        return updated(data, changed)
