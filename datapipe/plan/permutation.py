"""Random permutations that can be evaluated at any position, in bounded time and memory."""

import functools
import math

import numpy as np

from datapipe.base.rng import hashed

# A Feistel network is visibly biased on small sets, so those are sorted by hash, which is exact.
_SORTED_UP_TO = 1 << 16
_ROUNDS = 8
_TABULATED_UP_TO = 1 << 14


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
    side = math.isqrt(size - 1) + 1
    left, right = np.divmod(values, np.uint64(side))
    if side > _TABULATED_UP_TO:
        for round_bits in hashed(bits, np.arange(_ROUNDS)).tolist():
            left, right = right, (left + _round(round_bits, right, side)) % np.uint64(side)
        return left * np.uint64(side) + right
    left, right = left.view(np.int64), right.view(np.int64)
    wrapped, rounds = _round_tables(side, bits)
    for table in rounds:
        left, right = right, wrapped.take(left + table.take(right))
    return (left * side + right).view(np.uint64)


def _round(round_bits: int, halves: np.ndarray, side: int) -> np.ndarray:
    return (hashed(round_bits, halves) >> np.uint64(1)) % np.uint64(side)


@functools.lru_cache(maxsize=8)
def _round_tables(side: int, bits: int) -> tuple[np.ndarray, list[np.ndarray]]:
    """Every sum of two halves modulo `side`, and each round's value for every half. Looking up beats hashing."""
    halves, each = np.arange(side), hashed(bits, np.arange(_ROUNDS)).tolist()
    return np.tile(halves, 2), [_round(round_bits, halves, side).view(np.int64) for round_bits in each]
