"""A buffer that a later stage will pack fields into, lent to the stages that make those fields."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from datapipe.base.memory import TORCH_DTYPES, Memory

_LARGE_FRAME = 1 << 15
"""Smaller frames are quicker to read all in one call, and to copy again, than to read into their places one by one."""


class Place(NamedTuple):
    """Where one frame of a field lies in a packed frame, in bytes."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class Blueprint(NamedTuple):
    """A packed buffer: frames of `shape`, with all samples' inputs first and then their targets, as a read has them.

    Attributes:
        parts: For each prefix of a field's name, such as "input/", the axes that lie between a sample and a frame.
        places: By a field's name without the prefix.
    """

    key: str
    shape: tuple[int, ...]
    dtype: np.dtype
    parts: Mapping[str, tuple[int, ...]]
    places: Mapping[str, Place]

    @property
    def is_read_into(self) -> bool:
        return any(map(self.is_read_in_place, self.places))

    def is_read_in_place(self, name: str) -> bool:
        size = math.prod(self.places[name].shape) if name in self.places else 0
        whole = size == math.prod(self.shape) and self.places[name].shape[-1:] == self.shape[-1:]
        return whole or size * self.dtype.itemsize >= _LARGE_FRAME


class Destination:
    """A blueprint's buffer for `size` samples. It takes memory only once it is used."""

    def __init__(self, blueprint: Blueprint, size: int, memory: Memory) -> None:
        self.blueprint, self._size, self._memory = blueprint, size, memory
        self.lent: dict[str, torch.Tensor] = {}
        """By field, the tensor that views its place."""

    @functools.cached_property
    def _frames(self) -> np.ndarray:
        count = self._size * sum(map(math.prod, self.blueprint.parts.values()))
        return self._memory.empty((count, *self.blueprint.shape), self.blueprint.dtype)

    def _by_part(self, frames: np.ndarray) -> dict[str, np.ndarray]:
        found, start = {}, 0
        for prefix, times in self.blueprint.parts.items():
            own = frames[start : (start := start + self._size * math.prod(times))]
            found[prefix] = own.reshape(self._size, *times, *frames.shape[1:])
        return found

    def _view(self, place: Place) -> np.ndarray:
        frames = self._frames
        strides = (frames.nbytes // len(frames), *place.strides)
        return np.ndarray((len(frames), *place.shape), frames.dtype, frames, place.offset, strides)

    def for_read(
        self, name: str, size: int, parts: Mapping[str, tuple[int, ...]], shape: tuple[int, ...], dtype: np.dtype
    ) -> tuple[np.ndarray, dict[str, torch.Tensor]] | None:
        """The place of each frame of a stored field, and its columns' values. None if it is not as planned."""
        own = self.blueprint
        planned = self._size, list(own.parts.items()), own.places[name].shape if own.is_read_in_place(name) else None
        if (size, list(parts.items()), shape) != planned or dtype != own.dtype:
            return None
        view = self._view(own.places[name])
        tensors = {prefix + name: torch.from_numpy(values) for prefix, values in self._by_part(view).items()}
        self.lent |= tensors
        return view, tensors

    def for_column(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor | None:
        """The place of a field that a transform makes. None if it is not as planned."""
        own = self.blueprint
        for prefix, times in own.parts.items():
            place = own.places.get(name[len(prefix) :]) if name.startswith(prefix) else None
            if place and (tuple(shape), dtype) == ((self._size, *times, *place.shape), TORCH_DTYPES[own.dtype]):
                self.lent[name] = torch.from_numpy(self._by_part(self._view(place))[prefix])
                return self.lent[name]
        return None

    def fits(self, shapes: Mapping[str, tuple[int, ...]], dtype: torch.dtype) -> bool:
        """Whether `packed` gives these fields."""
        own = self.blueprint
        planned = {prefix + own.key: (self._size, *times, *own.shape) for prefix, times in own.parts.items()}
        return planned == shapes and dtype == TORCH_DTYPES[own.dtype]

    def packed(self) -> dict[str, torch.Tensor]:
        """The whole buffer, by the names of the fields that it becomes."""
        parts = self._by_part(self._frames).items()
        return {prefix + self.blueprint.key: self._memory.tensor(values) for prefix, values in parts}
