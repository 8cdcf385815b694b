"""Blocks of remote files on a local disk, within a size that every process using the folder keeps to."""

import contextlib
import hashlib
import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import deflate
import filelock

from datapipe.base.errors import DataError
from datapipe.base.options import byte_count

BLOCK_BYTES = 1 << 18
_PAGE = 4096
_KEPT_BY_EVICTION = 0.85
_ENTRY = re.compile(r"[0-9a-f]{64}")


class BlockCache:
    """An entry is named by the hash of its key, and checked whenever it is read. Only writers take the lock."""

    def __init__(self, folder: Any, size: Any) -> None:
        if not isinstance(folder, str | os.PathLike) or not os.fspath(folder) or "://" in os.fspath(folder):
            raise DataError("storage_options: cache_dir must be the path of a local folder.")
        self.folder = Path(folder).expanduser().absolute() / "datapipe-blocks"
        self.limit = byte_count("storage_options: cache_size", size)
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise DataError(f"storage_options: cache_dir can't be made ({error.strerror}). Choose another.") from None

    def _path(self, key: str) -> Path:
        name = hashlib.sha256(key.encode(errors="backslashreplace")).hexdigest()
        return self.folder / name[:2] / name

    def get(self, key: str) -> memoryview | None:
        path = self._path(key)
        try:
            entry = memoryview(path.read_bytes())
        except OSError:
            return None
        if entry[:4] != _seal(path, entry[4:]):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)  # Eviction takes the oldest first.
        return entry[4:]

    def put(self, blocks: Mapping[str, Any]) -> None:
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            with filelock.FileLock(self.folder / "lock", timeout=60):
                for key, data in blocks.items():
                    self._write(self._path(key), data)
        except OSError as error:
            reason = error.strerror or type(error).__name__
            warnings.warn(f"cache_dir can't be written ({reason}), so data will be downloaded again.", stacklevel=1)

    def _write(self, path: Path, data: Any) -> None:
        cost = _on_disk(4 + len(data))
        with open(os.open(self.folder / "used", os.O_RDWR | os.O_CREAT, 0o666), "r+b") as ledger:
            noted = ledger.read(20)
            used = int(noted) if noted.isdigit() else self.limit
            if used + cost > self.limit:
                used = self._evict(self.limit * _KEPT_BY_EVICTION - cost)
            # The space is booked first, so a writer that is killed leaves the count too high, never too low.
            ledger.seek(0)
            ledger.write(b"%020d" % (used + cost))
        path.parent.mkdir(exist_ok=True)
        partial = self.folder / "partial"
        partial.write_bytes(_seal(path, data) + data)
        partial.replace(path)

    def _evict(self, target: float) -> int:
        entries = [(path.stat(), path) for path in self.folder.glob("??/*") if _ENTRY.fullmatch(path.name)]
        used = sum(_on_disk(status.st_size) for status, _ in entries)
        for status, path in sorted(entries, key=lambda entry: entry[0].st_mtime_ns):
            if used <= target:
                break
            path.unlink(missing_ok=True)
            used -= _on_disk(status.st_size)
        return used


def _on_disk(size: int) -> int:
    return -(-size // _PAGE) * _PAGE


def _seal(path: Path, data: Any) -> bytes:
    return deflate.crc32(data, deflate.crc32(path.name.encode())).to_bytes(4, "little")
