"""Where a Zarr store's keys live: in a folder, under a URL or in a zip file."""

import asyncio
import re
import zipfile
from collections.abc import Sequence
from contextlib import closing
from typing import Any

from datapipe.arrays import Location
from datapipe.base.errors import DataError
from datapipe.base.signatures import ZIP, refuse_known_format
from datapipe.storage.fetching import Needs, read_items
from datapipe.storage.local import LocalLocation
from datapipe.storage.location import Piece
from datapipe.storage.zipped import ZipMembers

DOCUMENTS = ("zarr.json", ".zarray", ".zgroup", ".zattrs")
_NODE_FILES = ("zarr.json", ".zgroup", ".zarray")
_CHUNK_NAME = re.compile(r"c|\.zattrs|(c\.)?[0-9]+(\.[0-9]+)*")


class Store:
    location: Any
    shows_changes = True
    """Whether a key that is written again is noticed, by a stamp or in a server's reply."""

    def __init__(self, location: Location) -> None:
        self.location, self.lists_slowly = location, location.remote

    @property
    def is_on_disk(self) -> bool:
        return isinstance(self.location, LocalLocation) and not self.location.waits

    def fetch(self, pieces: Sequence[Piece]) -> list[Any]:
        return read_items(self._read, pieces)

    def _read(self, pieces: Sequence[Piece]) -> list[Any]:
        return self.location.fetch(pieces)

    async def get(self, piece: Piece) -> Any:
        """For zarr-python's loop."""
        return (await asyncio.to_thread(self.fetch, [piece]))[0]

    def check_process(self) -> None:
        """Refuse to be read where that would hang."""

    def add_needs(self, pieces: Sequence[Piece], size: int, needs: Needs) -> None:
        needs.add_items(self._read, pieces, size)
        needs.waited |= self.location.waits

    def children(self, path: str) -> list[tuple[str, bool]]:
        return [(child.name, is_folder) for child, is_folder in self.location.child(path).children()]

    def watch(self, key: str) -> Location | None:
        return None if self.location.remote else self.location.child(key)

    def folders(self, path: str) -> list[str]:
        return [name for name, is_folder in self.children(path) if is_folder]

    def looks_like_a_node(self, path: str) -> bool:
        children = self.children(path)
        inner = [(f"{path}/{name}/{file}", 0, 1) for name, is_folder in children if is_folder for file in _NODE_FILES]
        return any(_CHUNK_NAME.fullmatch(name) for name, _ in children) or any(self.fetch(inner))

    def close(self) -> None:
        pass


class ZipStore(Store):
    def __init__(self, location: Location) -> None:
        super().__init__(location)
        blob = location.blob()
        try:
            self._archive = ZipMembers(blob)
        except zipfile.BadZipFile:
            with closing(blob):
                if not (head := blob.head(4096)).startswith(ZIP):
                    refuse_known_format(head)
            raise
        names = self._archive.members
        # `zip -r data.zip data.zarr` puts the store in a folder.
        roots = {name.rpartition("/")[0] for name in names if name.rpartition("/")[2] in _NODE_FILES}
        tops = {root.partition("/")[0] for root in roots}
        self._prefix = "" if "" in roots or len(tops) != 1 else f"{min(roots, key=len)}/"
        if not roots:
            raise DataError("this zip file holds no Zarr store: it has no zarr.json, .zgroup or .zarray.")
        self._tree: dict[str, dict[str, bool]] = {}
        for name in names:
            parts = name.removeprefix(self._prefix).split("/") if name.startswith(self._prefix) else []
            for depth, part in enumerate(parts):
                self._tree.setdefault("/".join(parts[:depth]), {})[part] = depth < len(parts) - 1

    def _read(self, pieces: Sequence[Piece]) -> list[Any]:
        parts = [(self._prefix + key, slice(start, stop)) for key, start, stop in pieces]
        found = iter(self._archive.read_many([part for part in parts if part[0] in self._archive.members]))
        return [next(found) if name in self._archive.members else None for name, _ in parts]

    def children(self, path: str) -> list[tuple[str, bool]]:
        return list(self._tree.get(path, {}).items())

    def watch(self, key: str) -> None:
        return None

    def close(self) -> None:
        self._archive.blob.close()


def open_store(location: Location) -> Store:
    zipped = location.name.lower().endswith(".zip") if location.remote else location.kind() == "file"
    return ZipStore(location) if zipped else Store(location)
