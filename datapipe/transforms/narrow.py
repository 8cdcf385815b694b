"""Work on fields with a short last axis, such as (points, 3), which torch's CPU loops take a few values at a time.

Each function gives the same bits as the plain torch code beside it. On the host it goes through NumPy, because torch's
own threads would compete with the loader's for the cores.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from datapipe.base.columns import with_length
from datapipe.base.memory import Memory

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


def _is_narrow(values: torch.Tensor, *others: torch.Tensor) -> bool:
    if not (values.is_cpu and values.numel() >= _MANY and values.shape[-1] < _SHORT):
        return False
    return values.dtype in (torch.float32, torch.float64) and not any(t.requires_grad for t in (values, *others))


def _empty(shape: Sequence[int], like: torch.Tensor, memory: Memory | None) -> torch.Tensor:
    return like.new_empty(shape) if memory is None else memory.empty_tensor(shape, like.dtype)


def _blocks(samples: int, points: int) -> Iterator[tuple[slice, slice]]:
    """Indices that cover (samples, points) in pieces of about `_BLOCK` points."""
    together, step = max(1, _BLOCK // points), math.ceil(points / math.ceil(points / _BLOCK))
    for first in range(0, samples, together):
        for start in range(0, points, step):
            yield slice(first, first + together), slice(start, start + step)


def combined(
    rows: torch.Tensor, steps: Sequence[tuple[Operation, torch.Tensor]], memory: Memory | None
) -> torch.Tensor:
    """`rows` after `operation(rows, operand)` for each step. The operands have one shape, and the dtype of `rows`."""
    first = steps[0][1]
    width = rows.shape[-1] if rows.ndim > 1 else 0
    by_sample = first.ndim == rows.ndim and first.numel() == len(first) * width == len(rows) * width
    by_channel = first.shape[-1:] == (width,) and (by_sample or first.numel() == width)
    if not (by_channel and rows.is_contiguous() and _is_narrow(rows, *(operand for _, operand in steps))):
        for number, (operation, operand) in enumerate(steps):
            in_place = number and not rows.requires_grad
            rows = operation(rows, operand, out=rows) if in_place else operation(rows, operand)
        return rows
    groups, run = first.numel() // width, math.gcd(rows.numel() // first.numel(), _RUN)
    out = _empty(rows.shape, rows, memory)
    values, target = (tensor.numpy().reshape(groups, -1, run * width) for tensor in (rows, out))
    with np.errstate(all="ignore"):
        for operation, operand in steps:
            tiled = operand.numpy().reshape(groups, 1, width).repeat(run, 1).reshape(groups, 1, -1)
            values = _UFUNCS[operation](values, tiled, out=target)
    return out


def concatenated(parts: Sequence[torch.Tensor], axis: int, memory: Memory | None) -> torch.Tensor:
    """`torch.cat(parts, axis)`."""
    first = parts[0]
    if axis != first.ndim - 1 or not _is_narrow(*parts) or any(part.shape[-1] >= _SHORT for part in parts):
        return torch.cat(list(parts), axis)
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
