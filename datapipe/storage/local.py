"""Files on a mounted file system."""

import contextlib
import functools
import glob
import mmap
import os
from collections.abc import Hashable, Sequence
from typing import IO, Any

import numpy as np

from datapipe.base.errors import DataError
from datapipe.storage.handles import Handle
from datapipe.storage.location import Blob, Location, Piece

_BINARY = os.O_RDONLY | getattr(os, "O_BINARY", 0)
_SMALL_FILE = 1 << 15
_ABSENT = (FileNotFoundError, NotADirectoryError)
_POSITIONAL_READS = hasattr(os, "preadv")


class LocalLocation(Location):
    __slots__ = ("path",)

    def __init__(self, path: str) -> None:
        self.path = path

    def __str__(self) -> str:
        return self.path

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    def child(self, relative: str) -> "LocalLocation":
        return LocalLocation(os.path.join(self.path, relative)) if relative else self

    def kind(self) -> str | None:
        return "folder" if os.path.isdir(self.path) else "file" if os.path.exists(self.path) else None

    def children(self) -> list[tuple[Location, bool]]:
        with os.scandir(self.path) as entries:
            return [(LocalLocation(entry.path), entry.is_dir()) for entry in entries]

    def glob(self, pattern: str | None = None) -> list[Location]:
        if pattern is not None:
            root = self.path
        else:
            # Folders that exist are taken literally, so that "runs [old]/*.h5" works.
            root = os.path.dirname(self.path)
            while not os.path.isdir(root) and root != os.path.dirname(root):
                root = os.path.dirname(root)
            pattern = os.path.relpath(self.path, root)
        matches = glob.glob(pattern, root_dir=root, recursive=True)
        return [LocalLocation(os.path.normpath(os.path.join(root, match))) for match in matches]

    def stamp(self) -> Hashable:
        return _stamp(os.stat(self.path))

    def fetch(self, pieces: Sequence[Piece]) -> list[bytes | None]:
        found: list[bytes | None] = [None] * len(pieces)
        ranges: dict[str, list[tuple[int, slice]]] = {}
        for place, (name, start, stop) in enumerate(pieces):
            if start is stop is None:
                found[place] = _read_whole(f"{self.path}/{name}")
            else:
                ranges.setdefault(name, []).append((place, slice(start, stop)))
        for name, parts in ranges.items():
            with contextlib.suppress(*_ABSENT), open(f"{self.path}/{name}", "rb") as file:
                size = file.seek(0, os.SEEK_END)
                for place, part in parts:
                    start, stop, _ = part.indices(size)
                    file.seek(start)
                    found[place] = file.read(max(0, stop - start))
        return found

    def blob(self) -> "LocalBlob":
        return LocalBlob(self)


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_size, status.st_mtime_ns, status.st_ino


def _read_whole(path: str) -> bytes | None:
    # Each system call gives up the GIL. A small chunk needs three, where `open` and `read` make seven.
    try:
        descriptor = os.open(path, _BINARY)
    except _ABSENT:
        return None
    try:
        data = os.read(descriptor, _SMALL_FILE)
        if len(data) < _SMALL_FILE:
            return data
        with open(descriptor, "rb", buffering=0, closefd=False) as whole:
            whole.seek(0)
            return whole.read()
    finally:
        os.close(descriptor)


class _Descriptor:
    """A descriptor that closes with its last reference."""

    number = -1

    def __init__(self, path: str, stamp: Hashable) -> None:
        self.number = os.open(path, _BINARY)
        if _stamp(os.fstat(self.number)) != stamp:
            raise _changed(path)

    def __del__(self, close: Any = os.close) -> None:
        if self.number >= 0:
            close(self.number)


def _map(path: str, stamp: Hashable) -> mmap.mmap:
    descriptor = _Descriptor(path, stamp)
    return mmap.mmap(descriptor.number, 0, access=mmap.ACCESS_READ)


def _changed(path: object) -> DataError:
    return DataError(f"{path}: the file changed while it was being read. Build the reader again once it is complete.")


class LocalBlob(Blob):
    """Touching a map beyond the end of a shrunken file kills the process, so whoever uses `mapped` first compares
    `location.stamp()` with `stamp`."""

    location: LocalLocation

    def __init__(self, location: LocalLocation) -> None:
        self.location = location
        status = os.stat(location.path)
        self.stamp, self.size = _stamp(status), status.st_size
        self._descriptor = Handle(functools.partial(_Descriptor, location.path, self.stamp))
        self._map = Handle(functools.partial(_map, location.path, self.stamp))

    def read_many(self, ranges: Sequence[tuple[int, int]]) -> list[Any]:
        return [self.read(start, stop) for start, stop in ranges]

    def read(self, start: int, stop: int) -> Any:
        self.check_range(start, stop)
        if not _POSITIONAL_READS:
            return self.mapped()[start:stop]
        descriptor = self._descriptor.get()
        data = os.pread(descriptor.number, stop - start, start)
        while len(data) < stop - start:  # One call reads at most 2 GiB.
            if not (more := os.pread(descriptor.number, stop - start - len(data), start + len(data))):
                raise _changed(self.location)
            data += more
        return data

    def read_into(self, start: int, out: np.ndarray) -> None:
        if not _POSITIONAL_READS:
            return super().read_into(start, out)
        descriptor, done = self._descriptor.get(), 0
        while done < len(out):
            if not (count := os.preadv(descriptor.number, [out[done:].data], start + done)):
                raise _changed(self.location)
            done += count

    def mapped(self) -> Any:
        return self._map.get() if self.size else b""

    def whole(self) -> Any:
        if not hasattr(mmap, "MAP_POPULATE") or not self.size:
            return super().whole()
        # This reads the file into the page cache, which the ranks of a machine share, and copies nothing.
        descriptor = _Descriptor(self.location.path, self.stamp)
        return mmap.mmap(descriptor.number, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ)

    def file(self) -> IO[bytes]:
        return open(self.location.path, "rb")

    def close(self) -> None:
        self._descriptor.close()
        self._map.close()
