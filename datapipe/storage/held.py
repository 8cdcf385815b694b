"""Data that comes as another library's object, such as an xarray Dataset or a zarr Store, in the place of a path."""

import hashlib
import os
import pickle
import sys
import types
import uuid
from collections.abc import Callable
from typing import Any

from datapipe.base.errors import DataError
from datapipe.base.registry import OBJECTS, resolve
from datapipe.storage.location import Origin

_CONTAINERS = {
    "xarray.DataTree": 'a node\'s Dataset, as in tree["forecast"].to_dataset(), or a dict of them',
    **dict.fromkeys(["icechunk.Repository", "icechunk.Session"], 'a store: repository.readonly_session("main").store'),
}


class HeldOrigin(Origin):
    """Wraps such an object. Its name need not tell it from others: its `lasting_stamp` does."""

    reader: str
    """The registered reader that opens it."""

    def __init__(self, name: str, place: str) -> None:
        self._name, self._pid = f"{name} at {place}" if place else name, os.getpid()

    @classmethod
    def of(cls, value: Any, place: str) -> Origin:
        """The origin for `value`. `place` says where it stands in a list or a dict."""
        return cls(value, place)

    def __str__(self) -> str:
        return self._name

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _pid=os.getpid())

    def stamp(self) -> None:
        return None

    def check_process(self) -> None:
        """Call it before each read, which would otherwise wait for threads that a fork has left behind."""
        if not self.survives_fork and self._pid != os.getpid():
            raise fork_refusal(self)


def fork_refusal(origin: Origin) -> DataError:
    return DataError(
        f"{origin}: a forked process may hang on the threads, locks and connections of its library. Load it on "
        'threads, or start the workers with "spawn".'
    )


def is_references(path: Any) -> bool:
    """Whether it is a URL of fsspec's reference file system, which shows kerchunk's references as a Zarr store."""
    return isinstance(path, str) and path.startswith(("reference://", "reference::"))


def reader_for(value: Any) -> str | None:
    """The name of the reader for a library's object or its origin. No library is imported to tell."""
    if isinstance(value, HeldOrigin):
        return value.reader
    if isinstance(value, str):
        return "zarr" if is_references(value) else None
    for kind, way_out in _CONTAINERS.items():
        if _is_a(value, kind):
            raise DataError(f"An {kind} can't be read as it is. Pass {way_out}.")
    return next((name for name, (kinds, _) in OBJECTS.items() if any(_is_a(value, kind) for kind in kinds)), None)


def _is_a(value: Any, dotted_name: str) -> bool:
    module, _, kind = dotted_name.rpartition(".")
    return isinstance(value, getattr(sys.modules.get(module), kind, ()))


def with_origins(path: Any, place: str = "") -> Any:
    """`path`, with an origin for each library's object in it."""
    if isinstance(path, str | os.PathLike | Origin):
        return path
    if isinstance(path, dict):
        return {key: with_origins(item, f"{place}[{key!r}]") for key, item in path.items()}
    if isinstance(path, list | tuple):
        items = [with_origins(item, f"{place}[{number}]") for number, item in enumerate(path)]
        return items if isinstance(path, list) else tuple(items)
    name = reader_for(path)
    return path if name is None else resolve("readers", OBJECTS[name][1]).of(path, place)


def references_at(url: str, storage_options: Any) -> Origin:
    return resolve("readers", OBJECTS["zarr"][1]).of_references(url, storage_options or {})


def pickled_digest(value: Any) -> str:
    """A name for where a lazy object points, and how it reads. One that can't be pickled gets a new name each time."""
    digest = hashlib.sha256()
    try:
        _Hashing(digest.update).dump(value)
    except Exception:
        return uuid.uuid4().hex
    return digest.hexdigest()


class _Hashing(pickle.Pickler):
    """It leaves out the random name that xarray gives to each of its locks and open files."""

    def __init__(self, write: Callable[[bytes], Any]) -> None:
        super().__init__(types.SimpleNamespace(write=write), pickle.HIGHEST_PROTOCOL)
        self._random: set[str] = set()

    def persistent_id(self, value: Any) -> int | None:
        if type(value).__module__.startswith("xarray.backends."):
            self._random.update(str(getattr(value, name)) for name in ("token", "_manager_id") if hasattr(value, name))
        return 0 if type(value) is str and value in self._random else None
