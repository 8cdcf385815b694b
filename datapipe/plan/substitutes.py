"""Which samples may take the place of one that can't be read."""

import bisect
import functools
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from datapipe.base.rng import SampleKey

_TRIED = 64


class UsedSamples:
    """The samples of a pass whose order leaves others out.

    It goes to worker processes with each task, so it travels compressed, and is unpacked only after a failure.
    """

    def __init__(self, increasing: np.ndarray) -> None:
        self.indices = increasing

    @functools.cached_property
    def indices(self) -> np.ndarray:
        steps, dtype = self._packed
        return np.cumsum(np.frombuffer(zlib.decompress(steps), dtype), dtype=np.int64)

    @functools.cached_property
    def _packed(self) -> tuple[bytes, str]:
        steps = np.diff(self.indices, prepend=0)
        narrow = steps.astype(np.min_scalar_type(steps.max()))
        return zlib.compress(narrow.data, 1), narrow.dtype.str

    def among(self, wanted: range | np.ndarray) -> np.ndarray:
        if isinstance(wanted, range):
            return self.indices[slice(*self.indices.searchsorted([wanted.start, wanted.stop]))]
        return np.intersect1d(self.indices, wanted, assume_unique=True)

    def __getstate__(self) -> dict[str, Any]:
        return {"_packed": self._packed}


def substitutes(key: SampleKey, size: int, member: range | np.ndarray, used: UsedSamples | None) -> Iterator[SampleKey]:
    """The keys to try in turn for `key`: other samples that are `used`, among its `member`'s increasing numbers."""
    allowed = member if used is None else used.among(member)
    if len(allowed) < 2:
        return
    # Saved runs depend on these draws from all the samples. They can all miss a small member, which the others can't.
    for tried in range(_TRIED):
        bits = key.bits(f"substitute {tried}")
        other = (key.sample + 1 + bits % (size - 1)) % size
        if (place := bisect.bisect_left(allowed, other)) < len(allowed) and allowed[place] == other:
            yield key._replace(sample=other, occurrence=bits >> 1)
    own, others = bisect.bisect_left(allowed, key.sample), len(allowed) - 1
    for tried in range(min(_TRIED, others)):
        bits = key.bits(f"allowed substitute {tried}")
        step = bits if others > _TRIED else key.bits("allowed substitute") + tried  # Of a few, each gets a turn.
        yield key._replace(sample=int(allowed[(own + 1 + step % others) % len(allowed)]), occurrence=bits >> 1)
