"""The transform contract, and how a list of transforms is run."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from datapipe.base.errors import DataError
from datapipe.base.field_names import flatten, nest
from datapipe.base.options import overrides, plain
from datapipe.base.rng import BatchKeys, KeyedRandom, SampleKey, Scope, current_scope, is_user_code, seed_globals


class Transform(KeyedRandom, ABC):
    """A callable from TensorDict to TensorDict that has reproducible randomness.

    It gets one sample (`data.batch_dims == 0`) in a Dataset's `transforms`, and a batch in its `batch_transforms`.
    Any other callable will do as a transform if it needs neither `rng` nor `batchable`.
    """

    batchable: bool = False
    """Whether a stacked batch comes out bit for bit as its samples would one by one, so that it may be run so."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if overrides(cls, "__call__", "batchable"):
            cls.batchable = False

    @abstractmethod
    def __call__(self, data: TensorDict) -> TensorDict: ...

    def rngs(self, data: TensorDict) -> list[np.random.Generator]:
        """A generator for each sample in `data`. A sample draws the same whether it comes alone or in a batch."""
        size = data.batch_size[0] if data.batch_dims else 1
        scope = current_scope()
        if scope is None or len(scope.keys) != size or "rng" in self.__dict__:
            return [self.rng] * size
        return [scope.generator(place) for place in range(size)]

    def set_generator(self, generator: torch.Generator) -> None:
        """Seed the draws of direct calls. In a Dataset, draws follow the sample."""
        self._idle_rng = SampleKey(generator.initial_seed(), 0, 0).generator("idle")


class Compose(Transform):
    """Apply `transforms` in order."""

    def __init__(self, transforms: Iterable[Callable[[Any], Any]]) -> None:
        self.transforms = as_list(transforms, "Compose")

    def __call__(self, data: TensorDict) -> TensorDict:
        for transform in self.transforms:
            data = _checked(transform, data)
        return data

    def __iter__(self) -> Iterator[Callable[[Any], Any]]:
        return iter(self.transforms)

    def __len__(self) -> int:
        return len(self.transforms)

    def __repr__(self) -> str:
        return f"Compose({self.transforms})"


def as_list(transforms: Any, option: str) -> list[Callable[[Any], Any]]:
    """A flat list from None, one transform, a list, or a dict whose values are taken in order."""
    transforms = plain(transforms)
    if transforms is None:
        return []
    if isinstance(transforms, dict):
        if "_target_" in transforms:
            raise DataError(f"{option} has a config that was not built. Pass it through hydra.utils.instantiate.")
        transforms = list(transforms.values())
    if type(transforms) in (list, tuple, Compose):
        return [transform for item in transforms for transform in as_list(item, option)]
    if isinstance(transforms, type) or not callable(transforms):
        raise DataError(f"{option} must hold callables such as Normalize(...), not {transforms!r}.")
    return [transforms]


def _checked(transform: Callable[[Any], Any], data: Any) -> Any:
    if isinstance(data, dict) and isinstance(transform, Transform):
        data = TensorDict(data, device="cpu")  # A torch dataset's item.
    result = transform(data)
    if result is None:
        raise DataError(f"The transform {transform!r} returned None. Return the data, even if it was changed in place.")
    if isinstance(data, TensorDict) and isinstance(result, dict):
        return nest(flatten(result), data.batch_size, data.device)
    return result


class OnSample:
    """Runs a batch transform on one sample, as a batch of one."""

    def __init__(self, transform: Callable[[Any], Any]) -> None:
        self.transform = transform

    def __call__(self, data: Any) -> Any:
        if not isinstance(data, TensorDict):
            return self.transform(data)
        return _checked(self.transform, data.unsqueeze(0))[0]


def _is_users(transform: Any) -> bool:
    return is_user_code(transform.transform if isinstance(transform, OnSample) else transform)


class Stage:
    """Transforms whose draws are keyed on their place in the whole list, host stage first.

    So moving the last host transform to the front of the device stage changes none of its draws.
    """

    def __init__(self, transforms: Sequence[Callable[[Any], Any]], first: int) -> None:
        self.steps = [(f"transform {first + place}", transform) for place, transform in enumerate(transforms)]
        self.batchable = all(isinstance(transform, Transform) and transform.batchable for transform in transforms)
        self.runs_user_code = any(map(_is_users, transforms))

    def __bool__(self) -> bool:
        return bool(self.steps)

    def __call__(self, data: Any, keys: BatchKeys | Sequence[SampleKey], seed: bool) -> Any:
        """With `seed`, the global generators are seeded for users' code, and the caller restores them."""
        for stage, transform in self.steps:
            if seed and _is_users(transform):
                seed_globals(keys[0].bits(f"globals {stage}"))
            with Scope(keys, stage):
                data = _checked(transform, data)
        return data
