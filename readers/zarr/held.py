"""zarr-python's stores and groups, such as Icechunk's. They only hand over bytes, which are decoded as a folder's."""

import asyncio
import contextlib
import hashlib
import inspect
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import fsspec
import zarr.abc.store as abc
import zarr.storage
from zarr.core.buffer import default_buffer_prototype
from zarr.core.sync import sync

from datapipe.base.errors import DataError, describe
from datapipe.base.options import check_names
from datapipe.readers.zarr.stores import DOCUMENTS, Store
from datapipe.storage.discovery import locate
from datapipe.storage.held import HeldOrigin, pickled_digest
from datapipe.storage.location import Origin, Piece
from datapipe.storage.urls import without_credentials

_AT_ONCE = 64


class StoreOrigin(HeldOrigin):
    """The group or array at `path` in a zarr `Store`."""

    reader = "zarr"

    def __init__(self, store: Any, path: str, place: str, name: str = "") -> None:
        super().__init__(name or f"{type(store).__name__}({path or '/'})", place)
        self.store, self.prefix = store, f"{path}/" if path else ""
        self.in_memory = self.survives_fork = type(store) is zarr.storage.MemoryStore
        session = getattr(store, "session", None) if type(store).__module__.startswith("icechunk") else None
        self.snapshot = session.snapshot_id if session is not None and session.read_only else None
        """The version of an Icechunk repository, if that is all that the store can ever show."""
        if not self.in_memory and self.snapshot is None:
            self.doubt = f"{self} gives no version of its contents"
        if isinstance(store, zarr.storage.ZipStore) and not store.read_only:
            raise DataError(f'{self} is open for writing. Close it, and open it again with mode="r".')

    @classmethod
    def of(cls, value: Any, place: str) -> Origin:
        if isinstance(value, fsspec.FSMap):
            value = zarr.storage.FsspecStore.from_mapper(value, read_only=True)
        store, path = (value, "") if isinstance(value, abc.Store) else (value.store, value.path.strip("/"))
        return locate(store.root / path) if type(store) is zarr.storage.LocalStore else cls(store, path, place)

    @classmethod
    def of_references(cls, url: str, options: Mapping[str, Any]) -> Origin:
        name, kind = without_credentials(url), fsspec.get_filesystem_class("reference")
        if url.startswith("reference://") and "::" not in url:
            # fsspec would pass over the others.
            known = {*inspect.signature(kind.__init__).parameters, "asynchronous", "skip_instance_cache"}
            check_names(f"{name}: storage_options", options, known - {"self", "kwargs"})
            if "fo" not in options:
                raise DataError(f'{name} needs its references, as in storage_options={{"fo": "references.json"}}.')
        # zarr-python opens the references for asynchronous use, and fsspec wants the same of the files behind them.
        options = {**options, "remote_options": {"asynchronous": True, **(options.get("remote_options") or {})}}
        try:
            return cls(zarr.storage.FsspecStore.from_url(url, options, read_only=True), "", "", name)
        except (FileNotFoundError, PermissionError, ImportError):
            raise
        except Exception as error:
            cause = without_credentials(describe(error))
            raise DataError(f"{name}: fsspec can't open the references ({cause}). Check storage_options.") from error

    @property
    def waits(self) -> bool:
        return not self.in_memory

    def _checksum(self) -> str:
        async def hashed() -> str:
            digest = hashlib.sha256()
            for key in sorted([key async for key in self.store.list() if key.startswith(self.prefix)]):
                data = await self.store.get(key, default_buffer_prototype())
                digest.update(ascii((key.removeprefix(self.prefix), len(data))).encode() + data.to_bytes())
            return digest.hexdigest()

        return sync(hashed())

    def lasting_stamp(self) -> Hashable:
        if self.doubt is None:
            return self.snapshot or self._checksum()
        # A reference file system pickles as the name of its references, and not as what they say.
        return pickled_digest([self.store, getattr(getattr(self.store, "fs", None), "references", None)])


class HeldStore(Store):
    """It waits on zarr's own loop, to which the store's clients belong."""

    def __init__(self, origin: StoreOrigin) -> None:
        self.location = self._origin = origin
        self._store = store = origin.store
        self.shows_changes = origin.snapshot is not None
        is_remote = isinstance(store, zarr.storage.FsspecStore | zarr.storage.ObjectStore)
        self.lists_slowly = is_remote or not store.supports_listing
        self._wait(zarr.storage.StorePath.open(store, ""))

    def _wait(self, call: Any) -> Any:
        with contextlib.closing(call):
            self._origin.check_process()
            return sync(call)

    def _read(self, pieces: Sequence[Piece]) -> list[Any]:
        async def get_all() -> list[Any]:
            turns = asyncio.Semaphore(_AT_ONCE)

            async def get(piece: Piece) -> Any:
                async with turns:
                    return await self.get(piece)

            return await asyncio.gather(*map(get, pieces))

        return self._wait(get_all())

    async def get(self, piece: Piece) -> bytes | None:
        key, start, stop = piece
        wanted: Any = None
        if stop is not None:
            wanted = abc.RangeByteRequest(start or 0, stop)
        elif start:
            wanted = abc.OffsetByteRequest(start) if start > 0 else abc.SuffixByteRequest(-start)
        data = await self._store.get(self._origin.prefix + key, default_buffer_prototype(), wanted)
        return None if data is None else data.to_bytes()

    def check_process(self) -> None:
        self._origin.check_process()

    def children(self, path: str) -> list[tuple[str, bool]]:
        async def names() -> list[str]:
            return [name async for name in self._store.list_dir((self._origin.prefix + path).rstrip("/"))]

        if not self._store.supports_listing:
            raise DataError("the store can't be listed. Run zarr.consolidate_metadata on it.")
        # A listing does not tell folders from files, and fsspec's references give whole paths.
        found = {name.rstrip("/").rpartition("/")[2] for name in self._wait(names())}
        return [(name, name not in DOCUMENTS) for name in sorted(found) if name]

    def watch(self, key: str) -> None:
        return None
