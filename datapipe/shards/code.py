"""What a user's function depends on besides its arguments, and which version of a library is installed."""

import dis
import functools
import hashlib
import importlib
import importlib.util
import itertools
import os
import re
import sys
import sysconfig
import types
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_OWN_FOLDERS = ("datapipe", "datapipe.readers")
_READING = re.compile(
    r"(open|load)(_\w+|txt|mat)?|read_\w+|imread|from_?file|genfromtxt|memmap|File|Dataset|\w+Reader|i?glob|listdir"
    r"|connect|urlopen|requests|subprocess|meshio|pyvista|pv"
)


@functools.cache
def own_version() -> str:
    """A digest of datapipe's source. Its version number stays the same between releases."""
    folders = {folder for name in _OWN_FOLDERS for folder in importlib.import_module(name).__path__}
    sources = {_file_digest(str(file)) for folder in folders for file in Path(folder).rglob("*.py")}
    return hashlib.sha256(ascii([sys.modules["datapipe"].__version__, sorted(sources)]).encode()).hexdigest()


@functools.cache
def _file_digest(path: str) -> str:
    with suppress(OSError):
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()
    return ""


def is_own(module: str) -> bool:
    return module.partition(".")[0] == "datapipe"


def is_library(module: str) -> bool:
    """Whether a module is installed or compiled, and so is not looked into."""
    if (file := getattr(sys.modules.get(module), "__file__", None)) is None:
        return module.partition(".")[0] in {*sys.stdlib_module_names, "torch"}
    return module != "__main__" and (is_own(module) or _is_installed(file) or not file.endswith(".py"))


def _is_installed(file: str) -> bool:
    return file.startswith(_STANDARD_LIBRARY) or not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


def library_version(module: str) -> tuple[str, ...]:
    if is_own(module):
        return (module,)
    version = getattr(sys.modules.get(module.partition(".")[0]), "__version__", "")
    return module, str(version), _file_digest(getattr(sys.modules.get(module), "__file__", None) or "")


def _bodies(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _bodies(inner)


def reads_files(code: types.CodeType) -> bool:
    """Whether the code uses a name such as `open`, `load` or `File`."""
    return any(_READING.fullmatch(name) for body in _bodies(code) for name in body.co_names)


def outside_values(function: types.FunctionType) -> Iterator[Any]:
    """The globals, imports and environment variables that a function uses. Of `args.scale`, it is just `scale`."""
    for body in _bodies(function.__code__):
        steps = [step for step in dis.get_instructions(body) if step.opname != "EXTENDED_ARG"]
        for place, step in enumerate(steps):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval in function.__globals__:
                names = itertools.takewhile(lambda s: s.opname in ("LOAD_ATTR", "LOAD_METHOD"), steps[place + 1 :])
                yield _attribute(function.__globals__[step.argval], [name.argval for name in names])
            elif step.opname == "IMPORT_NAME":
                yield _imported("." * steps[place - 2].argval + step.argval, function.__globals__.get("__package__"))
        if {"environ", "getenv"} & set(body.co_names):
            texts = [*body.co_consts, *(function.__globals__.get(name) for name in body.co_names)]
            yield [os.environ.get(text) for text in texts if isinstance(text, str)]


def _attribute(value: Any, names: list[str]) -> Any:
    """So that a setting which the function does not read, such as a learning rate, may change."""
    for name in names:
        is_users_module = isinstance(value, types.ModuleType) and not is_library(value.__name__)
        holds_settings = type(value).__name__ in ("Namespace", "SimpleNamespace", "DictConfig")
        if not (is_users_module or holds_settings) or not hasattr(value, name):
            break
        value = getattr(value, name)
    return value


def _imported(name: str, package: str | None) -> Any:
    """A user's module, whether or not the function has imported it yet. A library is not imported for this."""
    with suppress(ImportError):
        top = importlib.util.find_spec(importlib.util.resolve_name(name, package).partition(".")[0])
        if top is not None and top.name not in sys.stdlib_module_names and not is_own(top.name):
            installed = top.origin is not None and _is_installed(top.origin)
            return _file_digest(str(top.origin)) if installed else importlib.import_module(name, package)
    return name
