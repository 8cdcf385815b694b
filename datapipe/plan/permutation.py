"""Random permutations that can be evaluated at any position, in bounded time and memory."""

import functools
import math

import numpy as np

from datapipe.base.rng import hashed

# A Feistel network is visibly biased on small sets, so those are sorted by hash, which is exact.
_SORTED_UP_TO = 1 << 16
_ROUNDS = 8


def permute(positions: np.ndarray, size: int, bits: int) -> np.ndarray:
    """The entries at `positions` of the permutation of `range(size)` that `bits` selects."""
    if size <= _SORTED_UP_TO:
        return _table(size, bits)[positions]
    values = _feistel(positions.astype(np.uint64), size, bits)
    # The network permutes a square that holds range(size). Following a cycle until it returns keeps it one to one.
    while len(outside := np.flatnonzero(values >= size)):
        values[outside] = _feistel(values[outside], size, bits)
    return values.astype(np.int64)


@functools.lru_cache(maxsize=16)
def _table(size: int, bits: int) -> np.ndarray:
    return np.argsort(hashed(bits, np.arange(size))).astype(np.int64)


def _feistel(values: np.ndarray, size: int, bits: int) -> np.ndarray:
    side = np.uint64(math.isqrt(size - 1) + 1)
    left, right = np.divmod(values, side)
    for round_bits in hashed(bits, np.arange(_ROUNDS)).tolist():
        left, right = right, (left + (hashed(round_bits, right) >> np.uint64(1))) % side
    return left * side + right
