"""Single requests to object stores, through fsspec. `web` has those to HTTP servers."""

import asyncio
import contextlib
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from datapipe.base.errors import DataError
from datapipe.base.optional import require
from datapipe.storage.urls import Url

_VERSION_KEYS = ("generation", "etag", "ETag", "sha", "blob_id", "mtime", "last_modified", "modify", "created")
_KEY_FILES = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}
_KEY_VARIABLES = (*_KEY_FILES, "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_PROFILE")


class Version(NamedTuple):
    """What tells a file from the one that replaces it."""

    size: int
    tag: str
    """An ETag or a time, or empty if the server gives neither."""


class Reply(NamedTuple):
    """The bytes from `offset` on. They may be more than was asked for."""

    data: bytes
    offset: int
    version: Version
    ranges_ignored: bool = False


class TransientError(ConnectionError):
    """A failure that is worth another try, after at least `pause` seconds."""

    pause = 0.0


class Client(ABC):
    """None means that the server said there is no such thing. Every other failure raises."""

    transient: tuple[type[Exception], ...] = (ConnectionError, TimeoutError)

    def __init__(self, requests: int) -> None:
        self.slots = asyncio.Semaphore(requests)

    @abstractmethod
    async def get(self, url: Url, start: int, stop: int | None) -> Reply | None:
        """A range that is not empty. With no `stop`, a negative `start` counts from the end."""

    @abstractmethod
    async def kind(self, url: Url) -> str | None: ...

    @abstractmethod
    async def entries(self, url: Url) -> list[tuple[str, bool]] | None:
        """The names in a folder, each with whether it is a folder."""

    async def close(self) -> None:  # noqa: B027
        pass


def credentials() -> Hashable:
    """A value that changes when the keys that an S3 client would find are renewed."""
    found: list[Any] = [os.environ.get(name) for name in _KEY_VARIABLES]
    for name, default in _KEY_FILES.items():
        with contextlib.suppress(OSError):
            found.append(os.stat(os.path.expanduser(os.environ.get(name, default))).st_ctime_ns)
    return tuple(found)


def range_header(start: int, stop: int | None) -> str:
    return f"bytes={start}" if start < 0 else f"bytes={start}-{'' if stop is None else stop - 1}"


def partial_reply(data: bytes, content_range: str, tag: str) -> Reply:
    if not (match := re.fullmatch(r"bytes (\d+)-(\d+)/(\d+)", content_range.strip())):
        raise OSError(f"the server sent part of the file without saying which (Content-Range: {content_range!r})")
    first, last, size = map(int, match.groups())
    if len(data) != last + 1 - first:
        raise TransientError(f"the server promised {last + 1 - first} bytes and sent {len(data)}")
    return Reply(data, first, Version(size, tag))


class FsspecClient(Client):
    """Any protocol. Its reads don't say which version they got, so the file is looked at around each."""

    def __init__(self, url: Url, options: dict[str, Any], requests: int) -> None:
        import fsspec

        super().__init__(requests)
        try:
            self._fs = fsspec.url_to_fs(url.with_credentials(), **options)[0]
        except ImportError as error:
            missing = getattr(error.__cause__, "name", None) or error.name
            raise ImportError(f"{error}" + (f" (the package {missing!r} is missing)" if missing else "")) from None
        # A file system that blocks, such as FTP's, tends to have one connection and no lock.
        self._turn: Any = contextlib.nullcontext() if self._fs.async_impl else asyncio.Lock()

    def _path(self, url: Url) -> str:
        tail = "" if url.tail.startswith("::") else url.tail
        return self._fs._strip_protocol(f"{url.scheme.rpartition('::')[2]}://{url.user}{url.path}{tail}")

    async def _call(self, method: Callable[..., Any], url: Url, **arguments: Any) -> Any:
        async with self._turn:
            try:
                return await asyncio.to_thread(method, self._path(url), **arguments)
            except (FileNotFoundError, NotADirectoryError):
                return None

    def _info(self, path: str) -> dict[str, Any]:
        self._fs.invalidate_cache(path)
        return self._fs.info(path)

    def _version(self, path: str) -> Version:
        info = self._info(path)
        if info["type"] == "directory":
            raise FileNotFoundError
        return Version(int(info["size"]), next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), ""))

    def _get(self, path: str, start: int, stop: int | None) -> Reply:
        version = self._version(path)
        start, stop, _ = slice(start, stop).indices(version.size)
        data = bytes(self._fs.cat_file(path, start=start, end=stop)) if start < stop else b""
        if self._version(path) != version:
            raise TransientError("the file is being written")
        return Reply(data, start, version)

    async def get(self, url: Url, start: int, stop: int | None) -> Reply | None:
        return await self._call(self._get, url, start=start, stop=stop)

    async def kind(self, url: Url) -> str | None:
        info = await self._call(self._info, url)
        return info and ("folder" if info["type"] == "directory" else "file")

    def _ls(self, path: str) -> list[dict[str, Any]]:
        self._fs.invalidate_cache(path)
        return self._fs.ls(path, detail=True)

    async def entries(self, url: Url) -> list[tuple[str, bool]] | None:
        return _entries(await self._call(self._ls, url), self._path(url))


def _entries(listed: list[dict[str, Any]] | None, folder: str) -> list[tuple[str, bool]] | None:
    if listed is None:
        return None
    # A folder made in a web console lists an empty object that stands for itself.
    within = [entry for entry in listed if entry["name"].strip("/") != folder.strip("/")]
    return sorted({(entry["name"].rstrip("/").rpartition("/")[2], entry["type"] == "directory") for entry in within})


class S3Client(Client):
    """s3fs retries each request. `cat_file` would drop the reply's size and ETag, so this calls what lies under it."""

    transient = (TransientError,)

    def __init__(self, url: Url, options: dict[str, Any], requests: int) -> None:
        super().__init__(requests)
        if url.user:
            raise DataError('S3 takes no keys in the URL. Pass storage_options={"key": ..., "secret": ...}')
        config = {"max_pool_connections": requests, **(options.get("config_kwargs") or {})}
        fixed = {"config_kwargs": config, "asynchronous": True, "skip_instance_cache": True}
        self._fs = require("s3fs", "s3").S3FileSystem(**{"use_listings_cache": False, **options, **fixed})

    async def get(self, url: Url, start: int, stop: int | None) -> Reply | None:
        bucket, key, version = self._fs.split_path(url.path + url.tail)
        if url.tail and not version:
            raise DataError('the only query that S3 takes is versionId, with storage_options={"version_aware": True}')
        target = {"Bucket": bucket, "Key": key} | ({"VersionId": version} if version else {})
        target |= self._fs.req_kw  # requester_pays, which an older s3fs leaves to each caller.
        part = {} if (start, stop) == (0, None) else {"Range": range_header(start, stop)}
        try:
            response = await self._fs._call_s3("get_object", **target, **part)
        except OSError as error:
            code = getattr(error.__cause__, "response", {}).get("Error", {}).get("Code")
            if code in ("NoSuchKey", "404"):
                return None
            if code != "InvalidRange":
                raise
            head = await self._fs._call_s3("head_object", **target)
            return Reply(b"", head["ContentLength"], Version(head["ContentLength"], head.get("ETag", "")))
        try:
            data = await response["Body"].read()
        except Exception as error:
            raise TransientError(f"the reply was cut short ({type(error).__name__})") from None
        finally:
            response["Body"].close()
        if "ContentRange" in response:
            return partial_reply(data, response["ContentRange"], response.get("ETag", ""))
        return Reply(data, 0, Version(len(data), response.get("ETag", "")), bool(part))

    async def kind(self, url: Url) -> str | None:
        try:
            info = await self._fs._info(url.path + url.tail, refresh=True)
        except FileNotFoundError:
            return None
        return "folder" if info["type"] == "directory" else "file"

    async def entries(self, url: Url) -> list[tuple[str, bool]] | None:
        try:
            return _entries(await self._fs._ls(url.path, detail=True, refresh=True), url.path)
        except FileNotFoundError:
            return None

    async def close(self) -> None:
        if creator := getattr(self._fs, "_s3creator", None):
            await creator.__aexit__(None, None, None)
