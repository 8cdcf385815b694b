"""Arithmetic on whole columns, written into the memory that the batch is delivered in.

Each function gives the same bits as the plain torch code beside it. On the host it goes through NumPy, because torch's
own threads would compete with the loader's for the cores, and its loops take a narrow field, such as (points, 3), a few
values at a time.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from datapipe.base.columns import join, with_length
from datapipe.base.memory import CACHED_BYTES, NUMPY_DTYPES, Memory

Operation = Callable[..., torch.Tensor]

_SHORT, _MANY = 16, 1 << 12
_BLOCK = 1 << 15
"""This many points, and the terms made of them, stay in the CPU's cache."""
_RUN = 4800
"""Up to this many points are laid side by side. It has many divisors."""
_UFUNCS: dict[Operation, np.ufunc] = {
    torch.add: np.add,
    torch.sub: np.subtract,
    torch.mul: np.multiply,
    torch.div: np.divide,
}


def _is_plain(values: torch.Tensor, *others: torch.Tensor) -> bool:
    """Whether NumPy can do the work."""
    floats = values.is_cpu and values.dtype in (torch.float32, torch.float64)
    return floats and not values.requires_grad and not any(other.requires_grad for other in others)


def _is_narrow(values: torch.Tensor, *others: torch.Tensor) -> bool:
    return values.numel() >= _MANY and values.shape[-1] < _SHORT and _is_plain(values, *others)


def as_arrays(*tensors: torch.Tensor) -> list[Any]:
    """Views that NumPy can work on or, if it can't on one of them, the tensors themselves."""
    if all(t.is_cpu and t.dtype in NUMPY_DTYPES and not (t.requires_grad or t.is_conj()) for t in tensors):
        return [tensor.numpy() for tensor in tensors]
    return list(tensors)


def cached_blocks(values: np.ndarray, depth: int) -> Iterator[tuple[Any, ...]]:
    """Indices into the first `depth` axes that cover `values` in pieces which, if those axes allow, fit the cache."""
    if not depth or values.nbytes <= CACHED_BYTES:
        yield (...,)
    elif together := CACHED_BYTES * len(values) // values.nbytes:
        yield from ((slice(start, start + together),) for start in range(0, len(values), together))
    else:
        inner = list(cached_blocks(values[0, ...], depth - 1))
        yield from ((row, *rest) for row in range(len(values)) for rest in inner)


def _fits_batch_memory(memory: Memory | None, *given: torch.Tensor) -> bool:
    plain = (t.is_cpu and t.layout == torch.strided and t.is_contiguous() and not t.requires_grad for t in given)
    return memory is not None and all(plain)


def converted(values: torch.Tensor, dtype: torch.dtype, memory: Memory | None) -> torch.Tensor:
    """`values.to(dtype)`, written straight into the memory that the batch is delivered in."""
    if memory is None or values.dtype == dtype or not _fits_batch_memory(memory, values):
        return values.to(dtype)
    return memory.empty_tensor(values.shape, dtype).copy_(values)


def _empty(shape: Sequence[int], like: torch.Tensor, memory: Memory | None) -> torch.Tensor:
    return like.new_empty(shape) if memory is None else memory.empty_tensor(shape, like.dtype)


def _blocks(samples: int, points: int) -> Iterator[tuple[slice, slice]]:
    """Indices that cover (samples, points) in pieces of about `_BLOCK` points."""
    together, step = max(1, _BLOCK // points), math.ceil(points / math.ceil(points / _BLOCK))
    for first in range(0, samples, together):
        for start in range(0, points, step):
            yield slice(first, first + together), slice(start, start + step)


Steps = Sequence[tuple[Operation, torch.Tensor]]
"""Operations with their second operands, which have one shape, and the dtype of what they are applied to."""


def combined(rows: torch.Tensor, steps: Steps, memory: Memory | None, in_place: bool = False) -> torch.Tensor:
    """`rows` after `operation(rows, operand)` for each step."""
    if (calculate := in_numpy(rows, steps, narrow_only=memory is None)) is not None:
        out = rows if in_place else _empty(rows.shape, rows, memory)
        calculate(rows.numpy(), out.numpy())
        return out
    for number, (operation, operand) in enumerate(steps):
        own = (number or in_place) and not rows.requires_grad
        rows = operation(rows, operand, out=rows) if own else operation(rows, operand)
    return rows


def in_numpy(rows: torch.Tensor, steps: Steps, narrow_only: bool = False) -> Callable[..., None] | None:
    """The steps as a function `(values, out)`, for arrays shaped and typed like `rows`. None leaves them to torch."""
    first = steps[0][1]
    if not _is_plain(rows, *(operand for _, operand in steps)):
        return None
    width = rows.shape[-1] if rows.ndim > 1 else 0
    by_sample = first.ndim == rows.ndim and first.numel() == len(first) * width == len(rows) * width
    ufuncs = [(_UFUNCS[operation], operand.numpy()) for operation, operand in steps]
    varies_by_column = first.shape[-1:] == (width,) and (by_sample or first.numel() == width)
    if varies_by_column and rows.is_contiguous() and _is_narrow(rows):
        groups, run = first.numel() // width, math.gcd(rows.numel() // first.numel(), _RUN)
        tiled = [(f, operand.reshape(groups, 1, width).repeat(run, 1).reshape(groups, 1, -1)) for f, operand in ufuncs]
        return functools.partial(_tiled, ufuncs, tiled, (groups, -1, run * width))
    if narrow_only or first.ndim >= rows.ndim:
        return None
    return functools.partial(_in_blocks, ufuncs, rows.ndim - 1)


def _tiled(ufuncs: list[Any], tiled: list[Any], shape: tuple[int, ...], values: np.ndarray, out: np.ndarray) -> None:
    if values.flags.c_contiguous and out.flags.c_contiguous:
        _in_blocks(tiled, 0, values.reshape(shape), out.reshape(shape))
    else:
        _in_blocks(ufuncs, 0, values, out)


def _in_blocks(ufuncs: list[Any], depth: int, values: np.ndarray, out: np.ndarray) -> None:
    whole = not depth or values.nbytes <= CACHED_BYTES
    ufuncs = ufuncs if whole else [(f, np.broadcast_to(operand, values.shape)) for f, operand in ufuncs]
    with np.errstate(all="ignore"):
        for index in cached_blocks(values, depth):
            block, result = values[index], out[index]
            for ufunc, operand in ufuncs:
                block = ufunc(block, operand[index], out=result)


def concatenated(parts: Sequence[torch.Tensor], axis: int, memory: Memory | None) -> torch.Tensor:
    """`torch.cat(parts, axis)`."""
    first = parts[0]
    if axis != first.ndim - 1 or not _is_narrow(*parts) or any(part.shape[-1] >= _SHORT for part in parts):
        return join(parts, axis, memory if _fits_batch_memory(memory, *parts) else None)
    out = _empty(with_length(first.shape, axis, sum(part.shape[axis] for part in parts)), first, memory)
    leading = len(first), math.prod(first.shape[1:-1])
    target, *sources = (tensor.numpy().reshape(*leading, tensor.shape[-1]) for tensor in (out, *parts))
    channels = [source[..., channel] for source in sources for channel in range(source.shape[-1])]
    for block in _blocks(*leading):
        for number, channel in enumerate(channels):
            target[(*block, number)] = channel[block]
    return out


def rotated(vectors: torch.Tensor, matrices: torch.Tensor, memory: Memory | None) -> torch.Tensor:
    """Each sample's matrix applied to its vectors, which lie along the last axis.

    A matrix product would round by the batch's size, and by autocast and TF32 settings, so this adds term by term.
    """
    samples, points, size = len(vectors), math.prod(vectors.shape[1:-1]), vectors.shape[-1]
    if not _is_narrow(vectors):
        columns = matrices.reshape(samples, *[1] * (vectors.ndim - 2), size, size).unbind(-1)
        result = vectors[..., :1] * columns[0]
        for place in range(1, size):
            result += vectors[..., place : place + 1] * columns[place]
        return result
    stored, weights = vectors.numpy().reshape(samples, points, size), matrices.numpy()
    result = _empty((samples, size, points), vectors, memory)  # Each component in one run.
    out = result.numpy()
    with np.errstate(all="ignore"):
        for some, block in _blocks(samples, points):
            planes = np.ascontiguousarray(stored[some, block].mT)
            target = np.multiply(planes[:, :1], weights[some, :, :1], out=out[some, :, block])
            for place in range(1, size):
                target += planes[:, place : place + 1] * weights[some, :, place : place + 1]
    return result.mT.reshape(vectors.shape)
