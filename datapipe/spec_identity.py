"""Telling whether a source or a transform has changed since an earlier run, and whether it is random."""

import dis
import functools
import hashlib
import itertools
import logging
import os
import random
import sysconfig
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from datapipe.adapters import is_path
from datapipe.keys import flatten
from datapipe.reader import Reader
from datapipe.rng import SampleKey, Scope, globals_restored, seed_globals
from datapipe.storage.discovery import locate
from datapipe.storage.fingerprint import fingerprint
from datapipe.storage.location import Location
from datapipe.stream import Share
from datapipe.transforms.base import Compose, Stage

_PROBES = 3
_MAX_DEPTH = 24
_SCRATCH = ("_ready", "_idle_rng")
"""What built-in transforms keep between calls."""
_GENERATORS = np.random.Generator | np.random.RandomState | torch.Generator | random.Random
_SETTINGS = str | int | float | tuple | list | dict | np.ndarray | np.generic | torch.Tensor | _GENERATORS
"""The globals and class attributes that count. Other objects, such as a logger or a model, differ in every run."""
_LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), os.path.dirname(__file__) + os.sep)


class Source(NamedTuple):
    """One split before anything is stored. `whole` is `reader` without its subsampling, where that is to be redone."""

    reader: Any
    whole: Any
    config: dict[str, Any]
    transforms: list[Callable[[Any], Any]]
    recipes: list[str]
    """The digest of each transform."""


def digest(value: Any) -> str:
    """A name for `value` that is the same in every process. It covers arrays, attributes, and the code of functions."""
    return hashlib.sha256(ascii(_described(value, {}, 0)).encode()).hexdigest()[:24]


def _described(value: Any, seen: dict[int, Any], depth: int) -> Any:
    if isinstance(value, str | bytes | int | float | complex | None | torch.dtype | np.dtype | slice | range):
        return value
    if id(value) in seen or depth > _MAX_DEPTH:
        return None
    if isinstance(value, torch.Tensor):
        raw = value.detach().cpu().to_dense().contiguous().reshape(-1).clone().view(torch.uint8)
        return value.dtype, tuple(value.shape), hashlib.sha256(raw.numpy().data).hexdigest()
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return value.dtype, value.shape, hashlib.sha256(value.tobytes()).hexdigest()
    if not isinstance(value, tuple | frozenset | types.CodeType):  # Whether equal constants are shared is up to Python.
        seen[id(value)] = value
    parts = [_described(part, seen, depth + 1) for part in _parts(value)]
    return sorted(parts, key=ascii) if isinstance(value, set | frozenset) else parts


def _parts(value: Any) -> Any:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple | set | frozenset):
        return value
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_consts, value.co_names
    if isinstance(value, types.FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return value.__code__, value.__defaults__, value.__kwdefaults__, cells, _used_globals(value)
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, types.ModuleType | types.BuiltinFunctionType | np.ufunc):
        return [value.__name__]
    if isinstance(value, logging.Logger):
        return [value.name]
    if isinstance(value, type):
        own = [kind for kind in value.__mro__ if not kind.__module__.startswith(("datapipe.", "torch."))]
        members = [(name, getattr(item, "__func__", item)) for kind in own for name, item in vars(kind).items()]
        methods = [item for _, item in members if isinstance(item, types.FunctionType)]
        constants = [item for name, item in members if not name.startswith("_") and isinstance(item, _SETTINGS)]
        return value.__qualname__, [(method.__code__, _used_globals(method)) for method in methods], constants
    if isinstance(value, os.PathLike):
        return [str(value)]
    return type(value), {name: item for name, item in getattr(value, "__dict__", {}).items() if name not in _SCRATCH}


def _used_globals(function: types.FunctionType) -> list[Any]:
    """The settings that a user's function reads from its module, and the helpers there that it calls."""
    if function.__code__.co_filename.startswith(_LIBRARIES):
        return []
    module = function.__globals__
    used = [module.get(name) for name in _global_names(function.__code__)]
    used = [item for item in used if not isinstance(item, np.memmap)]  # It may be larger than the memory.
    return [item for item in used if isinstance(item, _SETTINGS) or getattr(item, "__globals__", None) is module]


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _global_names(inner)


def probes(reader: Any, epoch: int = 0) -> list[tuple[Any, SampleKey]]:
    """The first, middle and last samples, or a stream's first few, with their keys."""
    with globals_restored():
        seed_globals(epoch)
        if not isinstance(reader, Reader):
            items = itertools.islice(reader._keyed_items(Share(number=epoch), shuffle=False), _PROBES)
            return [(reader._sample_keyed(item, key)[0], key) for item, key in items]
        indices = np.unique(np.linspace(0, len(reader) - 1, min(_PROBES, len(reader))).astype(int))
        found = []
        for key in (SampleKey(0, epoch, index) for index in indices.tolist()):
            try:
                found.append((reader._read_keyed(key)[0], key))
            except Exception as error:
                raise reader._sample_failure(key.sample, error) from error
        return found


def contents(samples: Sequence[tuple[Any, SampleKey]]) -> str:
    return digest([sorted(flatten(data).items()) if isinstance(data, Mapping) else data for data, _ in samples])


def files(reader: Any, config: Mapping[str, Any]) -> Sequence[Location]:
    """The reader's files. A custom reader does not tell, so its `path` stands for them."""
    if reader._source_locations or not is_path(path := config.get("path")) or isinstance(path, dict):
        return reader._source_locations
    given = [locate(item, config.get("storage_options")) for item in (path if isinstance(path, list) else [path])]
    return [location for location in given if location.remote or location.kind() is not None]


def identity(source: Source, reader: Any, count: int) -> str:
    """A digest of what `reader` gives after the first `count` transforms."""
    # Credentials change, and the data does not. Subsampling that is redone afterwards is not stored.
    unused = ["storage_options", *(["coordinated_subsampling"] if reader is not source.reader else [])]
    config = {name: value for name, value in sorted(source.config.items()) if name not in unused}
    inner = getattr(reader, "reader", reader)
    chosen = (len(reader), getattr(reader, "indices", None)) if isinstance(reader, Reader) else None
    samples = probes(reader)
    seen = [contents(samples)]
    if (stage := Stage(source.transforms[:count], 0)).runs_user_code:
        # Users' code may depend on globals, helpers and files, whose changes only its results show.
        with globals_restored():
            seen.append(contents([(stage(data, [key], seed=True), key) for data, key in samples]))
    stamp = fingerprint(files(reader, source.config))
    return digest([config, type(getattr(inner, "dataset", inner)), chosen, stamp, source.recipes[:count], seen])


def fixed_transforms(reader: Any, transforms: Sequence[Callable[[Any], Any]]) -> int:
    """How many transforms come before the first that touches a generator, or that does not repeat its result."""
    first, second = probes(reader), probes(reader)
    with globals_restored():
        for count, transform in enumerate(transforms):
            reached: dict[int, Any] = {}
            _described(transform, reached, 0)
            own = [item for item in reached.values() if isinstance(item, _GENERATORS)]
            for samples in (first, second):
                for place, (data, key) in enumerate(samples):
                    before = _states(own)
                    with Scope([key], "probe") as scope:
                        samples[place] = Compose([transform])(data), key
                    if scope._generators or _states(own) != before:
                        return count
            if contents(first) != contents(second):
                return count
    return len(transforms)


def _states(generators: list[Any]) -> str:
    """A digest of where these generators and the global ones have got to."""

    def state(generator: Any) -> Any:
        if isinstance(generator, np.random.Generator):
            return generator.bit_generator.state
        if isinstance(generator, random.SystemRandom):
            return generator.random()  # It has no state, so holding one counts as drawing.
        return hash(generator.getstate()[1]) if hasattr(generator, "getstate") else generator.get_state()

    return digest([state(generator) for generator in (random, np.random, torch.default_generator, *generators)])
