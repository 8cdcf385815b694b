"""The reader contract: an index in, a sample on the CPU out."""

import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from datapipe.base.errors import DataError, SampleError, describe
from datapipe.base.field_names import flatten, nest_checked
from datapipe.base.memory import Memory, as_tensor, copied
from datapipe.base.options import integer, overrides
from datapipe.base.rng import BatchKeys, SampleKey, Scope, current_scope
from datapipe.sources.base import BaseReader, Metadata, Sample, can_pin

_NO_LOCK = nullcontext()


class BatchRequest:
    """What `Reader._load_batch` is asked for."""

    def __init__(self, keys: BatchKeys, memory: Memory) -> None:
        self.keys = keys
        self._memory = memory
        self._handed_out: dict[int, np.ndarray] = {}

    @property
    def indices(self) -> np.ndarray:
        """The samples to load, in batch order. One may appear twice."""
        return self.keys.indices

    def rng(self, place: int) -> np.random.Generator:
        """A generator that starts as `self.rng` would in `_load_sample`, for the sample at `place` in the batch."""
        return self.keys[place].generator("reader")

    def empty(self, shape: Sequence[int], dtype: Any) -> np.ndarray:
        """An array to fill and return, batch axis first. It becomes part of the batch with no further copy."""
        array = self._memory.empty(shape, dtype)
        self._handed_out[id(array)] = array
        return array

    def _tensor(self, value: Any, name: str) -> torch.Tensor:
        ours = id(value) in self._handed_out or (isinstance(value, np.ndarray) and id(value.base) in self._handed_out)
        in_place = ours and value.flags.c_contiguous and value.dtype.isnative
        value = value if in_place else as_tensor(value, name)
        if value.shape[:1] != self.keys.indices.shape:
            raise DataError(f"_load_batch gave {name!r} the shape {tuple(value.shape)} for {len(self.keys)} samples.")
        if in_place:
            return self._memory.tensor(value)
        return self._memory.empty_tensor(value.shape, value.dtype).copy_(value)


def _recording(hook: Callable[..., Any], base: Callable[..., None]) -> Callable[..., Any]:
    """Wrap a subclass's hook so that the base class hears of the call, whether or not the hook calls `super()`."""

    @functools.wraps(hook)
    def record(self: "Reader", *args: Any, **kwargs: Any) -> Any:
        base(self, *args, *kwargs.values())
        return hook(self, *args, **kwargs)

    return record


class Reader(BaseReader, ABC):
    """Turns an index into `(TensorDict, metadata)`. A subclass defines `_load_sample` and `__len__`.

    Args:
        pin_memory: Return page-locked tensors, where there is CUDA.
        include_index_in_metadata: Put the sample's index in `metadata["index"]`.
        coordinated_subsampling: One group, or a list of independent groups, of fields that get the same random rows.
    """

    _keyed_seed = 0
    _keyed_epoch = 0
    _reads_whole_shards = False
    """Whether whole blocks are the cheap unit to read, so that `shuffle=True` means a window shuffle."""
    _fresh_samples = False
    """Whether nothing else refers to the arrays that `_load_sample` returns, so that they need no copy."""
    _keeps_generator = False
    _keeps_epoch = False
    _announced: tuple[int, int] | None = None
    """The seed and epoch that a subclass's `set_epoch` last heard of."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # A parent's shortcuts would bypass what a subclass or a mixin adds.
        for shortcut in ("_load_batch", "_fresh_samples"):
            if overrides(cls, "_load_sample", shortcut) or overrides(cls, "__getitem__", shortcut):
                setattr(cls, shortcut, vars(Reader)[shortcut])
        for name, kept in [("set_generator", "_keeps_generator"), ("set_epoch", "_keeps_epoch")]:
            if getattr(cls, name) is not vars(Reader)[name]:
                setattr(cls, name, _recording(getattr(cls, name), vars(Reader)[name]))
                setattr(cls, kept, True)

    @abstractmethod
    def _load_sample(self, index: int) -> Mapping[str, Any]:
        """The sample's tensors or NumPy arrays, by name. Dicts may nest."""

    @abstractmethod
    def __len__(self) -> int: ...

    def _load_batch(self, request: BatchRequest) -> Mapping[str, Any] | None:
        """Optional: what `_load_sample` gives for each of `request.indices`, stacked. None loads them one by one."""
        return None

    def _get_field_names(self) -> list[str]:
        if not len(self):
            return []
        key = self._key_for(0)
        with self._take_turn(), Scope([key], "reader", self):
            return list(flatten(self._as_sample(self._load_sample(0), key, copy=False)[0]))

    def _get_sample_metadata(self, index: int) -> Metadata:
        return {}

    def set_generator(self, generator: torch.Generator) -> None:
        """Key the draws of `reader[i]` on this generator's seed. A loader uses its own seed."""
        if current_scope() is None:
            self._keyed_seed = generator.initial_seed()

    def set_epoch(self, epoch: int) -> None:
        """Key the draws of `reader[i]` on this epoch. A loader uses its own epoch."""
        if current_scope() is None:
            self._keyed_epoch, self._announced = integer("epoch", epoch, 0), None

    @property
    def field_names(self) -> list[str]:
        return self._get_field_names()

    @property
    def _block_sizes(self) -> np.ndarray | None:
        """The number of samples in each shard or file, if they are stored that way."""
        return None

    @property
    def _trajectory_sizes(self) -> np.ndarray | None:
        """The number of samples in each trajectory, if samples are overlapping windows of them."""
        return None

    def _time_spans(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """For windows: the first time step of each within its trajectory, and the step after its last."""
        return None

    def _shards_holding(self, indices: np.ndarray) -> Collection[Any]:
        """With `_reads_whole_shards`: the shards that hold these samples. Each has `hold()` and `drop()`."""
        return ()

    @property
    def _shape_advice(self) -> str:
        """What to add to an error about samples that differ in shape."""
        return ""

    def _origin_of(self, index: int) -> str:
        """Where a sample comes from, for messages."""
        return type(self).__name__

    def __getitem__(self, index: int) -> Sample:
        key = self._key_for(index)
        scope = current_scope()
        if scope is not None and scope.owner is self and scope.keys[0] == key:
            return self._assemble_keyed(key)  # A subclass's `__getitem__` has called this one.
        data, metadata = self._read_keyed(key, self._assemble_keyed)
        return (data.pin_memory() if scope is None and self.pin_memory and can_pin(self) else data), metadata

    def __iter__(self) -> Iterator[Sample]:
        return self._each_sample(self.__getitem__, len(self))

    def _each_sample(self, get: Callable[[int], Sample], count: int) -> Iterator[Sample]:
        for index in range(count):
            try:
                sample = get(index)
            except Exception as error:
                raise self._sample_failure(index, error) from error
            yield sample

    def __repr__(self) -> str:
        return f"{type(self).__name__}(len={len(self)}, pin_memory={self.pin_memory})"

    def _sample_failure(self, index: int, error: BaseException) -> SampleError:
        origin = self._origin_of(index)
        cause = describe(error).removeprefix(f"{origin}: ")
        return SampleError(f"Could not load sample {index} from {origin}: {cause}")

    def _key_for(self, index: int) -> SampleKey:
        index, size = operator.index(index), len(self)
        if not -size <= index < size:
            raise IndexError(f"Index {index} is out of range for {type(self).__name__} with {size} samples.")
        index %= size
        scope = current_scope()
        if scope is None:
            return SampleKey(self._keyed_seed, self._keyed_epoch, index)
        outer = scope.keys[0]
        if scope.owner is self and outer.sample == index:
            return outer
        # Another reader or dataset wraps this one. Its draws follow the outer sample, but are not the outer's own.
        return SampleKey(outer.seed, outer.epoch, index, outer.bits("nested") >> 1)

    @property
    def _current_key(self) -> SampleKey:
        """The key of the sample that `_load_sample` is loading."""
        scope = current_scope()
        return scope.keys[0] if scope else SampleKey(self._keyed_seed, self._keyed_epoch, 0)

    def _take_turn(self) -> AbstractContextManager[Any]:
        # A kept generator is shared state, even in a reader that is otherwise thread-safe.
        return _NO_LOCK if self.thread_safe and not self._keeps_generator else self._turn_lock

    def _read_keyed(self, key: SampleKey, load: Callable[[SampleKey], Any] | None = None) -> Any:
        """The sample for `key`, as a loader gets it."""
        with self._take_turn(), Scope([key], "reader", self):
            self._call_hooks(key)
            if load is None and type(self).__getitem__ is not Reader.__getitem__:
                return self[key.sample]
            return (load or self._assemble_keyed)(key)

    def _call_hooks(self, key: SampleKey) -> None:
        if self._keeps_epoch and self._announced != key[:2]:
            with self._turn_lock:
                if self._announced != key[:2]:
                    self._hand_generator(key.seed)
                    self.set_epoch(key.epoch)
                    self._announced = key[:2]
        if self._keeps_generator:
            self._hand_generator(key.bits("generator") >> 1)

    def _hand_generator(self, seed: int) -> None:
        if "_handed" not in self.__dict__:
            self._handed = torch.Generator()
        self.set_generator(self._handed.manual_seed(seed))

    def _assemble_keyed(self, key: SampleKey) -> Sample:
        values = self._load_sample(key.sample)
        data, text = self._as_sample(values, key, copy=not self._fresh_samples)
        return data, text | self._indexed_metadata(key.sample)

    def _indexed_metadata(self, index: int) -> Metadata:
        given = self._get_sample_metadata(index)
        metadata = dict(given) if self._fresh_samples else copied(dict(given))
        if self.include_index_in_metadata:
            metadata["index"] = index
        return metadata

    def _read_keyed_batch(self, keys: BatchKeys, memory: Memory) -> TensorDict | None:
        """The stacked samples for `keys`, if the reader can load them at once."""
        if type(self)._load_batch is Reader._load_batch or self._keeps_generator:
            return None
        if self._subsampling_groups and not self._supports_coordinated_subsampling:
            return None
        request = BatchRequest(keys, memory)
        with self._take_turn(), Scope(keys, "reader", self):
            if self._keeps_epoch:
                self._call_hooks(keys[0])
            values = self._load_batch(request)
        if values is None:
            return None
        fields = {name: request._tensor(value, name) for name, value in flatten(values).items()}
        return nest_checked(fields, (len(keys),))

    def _read_keyed_metadata(self, key: SampleKey) -> Metadata:
        """The metadata of a sample that was loaded as part of a whole batch."""
        with self._take_turn(), Scope([key], "reader", self):
            return self._indexed_metadata(key.sample)
