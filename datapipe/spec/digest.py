"""Names for Python values and code that stay the same from run to run."""

import dis
import functools
import hashlib
import logging
import os
import random
import sysconfig
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

_MAX_DEPTH = 24
_SCRATCH = ("_ready", "_idle_rng", "_named_axes", "_last")
"""What built-in transforms keep between calls."""
_GENERATORS = np.random.Generator | np.random.RandomState | torch.Generator | random.Random
_SETTINGS = str | int | float | tuple | list | dict | np.ndarray | np.generic | torch.Tensor | _GENERATORS
"""The globals and class attributes that count. Other objects, such as a logger or a model, differ in every run."""
_LIBRARIES = (
    sysconfig.get_path("stdlib"),
    sysconfig.get_path("purelib"),
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
)


def digest(value: Any) -> str:
    """A name for `value` that is the same in every process. It covers arrays, attributes, and the code of functions."""
    return hashlib.sha256(ascii(_described(value, {}, 0)).encode()).hexdigest()[:24]


def generators_in(value: Any) -> list[Any]:
    """The random generators among all that the digest of `value` covers."""
    reached: dict[int, Any] = {}
    _described(value, reached, 0)
    return [item for item in reached.values() if isinstance(item, _GENERATORS)]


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
