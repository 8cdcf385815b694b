"""A folder while shards are written to it: its lock, and the notes from which a later call carries on."""

import json
import logging
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from datapipe.base.atomic import write_atomically
from datapipe.base.errors import DataError
from datapipe.shards.format import INDEX_NAME, SHARD_NAME, UNFINISHED_NAME

_LOCK = ".writing.lock"
_ONE_AT_A_TIME = (
    "Wait for it or choose another folder. For the ranks of one job to write together, pass distributed=True."
)
_log = logging.getLogger("datapipe")


@contextmanager
def locked(folder: Path, overwrite: bool) -> Iterator[None]:
    """The system frees the lock if its holder dies. The lock's file means nothing by itself."""
    if not (folder / UNFINISHED_NAME).exists():
        refuse_finished(folder, overwrite)
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / _LOCK, blocking=False, fallback_to_soft=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise DataError(f"{folder}: another call is writing shards here. {_ONE_AT_A_TIME}") from None
    except OSError as error:  # Many clusters' file systems have no locks. A `Run` still keeps to its own shards.
        _log.info("%s can't be locked (%s).", folder, error)
    try:
        yield
    finally:
        lock.release()


def refuse_finished(folder: Path, overwrite: bool) -> None:
    if (folder / INDEX_NAME).exists() and not overwrite:
        raise FileExistsError(f"{folder} already holds shards. To replace them, pass overwrite=True (--overwrite).")


class Run(NamedTuple):
    """One writing of a folder, over however many calls. Its notes bear its `token`, so it never takes another's."""

    folder: Path
    recipe: str
    token: str

    @classmethod
    def unfinished(cls, folder: Path) -> "Run | None":
        with suppress(FileNotFoundError, ValueError, TypeError):
            return cls(folder, **json.loads((folder / UNFINISHED_NAME).read_bytes()))
        return None

    @classmethod
    def start(cls, folder: Path, recipe: str) -> "Run":
        run = cls(folder, recipe, uuid.uuid4().hex)
        write_atomically(folder / UNFINISHED_NAME, json.dumps({"recipe": recipe, "token": run.token}).encode())
        return run

    def _note(self, number: int) -> Path:
        return self.folder / f".shard-{number:05d}-{self.token}.json"

    def save(self, number: int, data: bytes, entry: dict[str, Any]) -> None:
        write_atomically(self.folder / entry["file"], data)
        write_atomically(self._note(number), json.dumps(entry).encode())

    def entries(self) -> dict[int, dict[str, Any]]:
        """By number, what the index is to say of each shard that is finished."""
        found = {}
        for note in self.folder.glob(f".shard-*-{self.token}.json"):
            with suppress(FileNotFoundError):
                entry = json.loads(note.read_bytes())
                if (self.folder / entry["file"]).stat().st_size == entry["bytes"]:
                    found[int(note.name.split("-")[1])] = entry
        return found

    def check_current(self) -> None:
        if Run.unfinished(self.folder) != self:
            raise DataError(f"{self.folder}: another call has started to write shards here. {_ONE_AT_A_TIME}")

    def abandon(self) -> None:
        (self.folder / UNFINISHED_NAME).unlink()

    def finish(self, index: bytes, listed: set[str]) -> None:
        self.check_current()
        write_atomically(self.folder / INDEX_NAME, index)
        for file in self.folder.iterdir():
            scrap = file.name.startswith((".shard-", "..shard-", f".{INDEX_NAME}.", f".{UNFINISHED_NAME}."))
            if scrap or (SHARD_NAME.fullmatch(file.name) and file.name not in listed):
                file.unlink()
        with suppress(OSError):  # Windows removes it on release, and not before.
            (self.folder / _LOCK).unlink()
        self.abandon()
