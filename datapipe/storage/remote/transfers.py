"""Many remote reads as one call: merged, concurrent, retried, checked against what was seen before, and cached."""

import asyncio
import functools
import math
import pickle
import random
import warnings
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from datapipe.base.errors import DataError, describe
from datapipe.base.options import integer, one_of, plain
from datapipe.storage.ranges import joined
from datapipe.storage.remote.background import Runtime, run
from datapipe.storage.remote.cache import BLOCK_BYTES, BlockCache
from datapipe.storage.remote.clients import Client, FsspecClient, Reply, S3Client, TransientError, Version, credentials
from datapipe.storage.urls import Url

Wanted = tuple[Url, int | None, int | None]
"""A file and a range, with the meaning of a slice."""

OWN_OPTIONS = ("max_requests", "retries", "cache_dir", "cache_size", "version_by")
"""The `storage_options` that are not for fsspec, and so hold no credentials."""
REQUEST_BYTES = 8 << 20
_GAP_BYTES = 2048
"""Reading across a gap this small costs less than the headers of another request."""
_FIRST_PAUSE, _LONGEST_PAUSE = 0.2, 10
_S3 = ("s3", "s3a")
_VERSIONS_BY = ("etag", "time", "size")
_REMEMBERED = 1 << 18
_JITTER = random.SystemRandom()


class TransferError(DataError, OSError):
    """A request failed. As a `DataError` it is passed on as it is, and not put down to a damaged file."""


_ADVICE: dict[type[Exception], str] = {
    PermissionError: " Check the credentials, and that a signed URL has not expired. A bucket that may not be listed "
    "also says this of files that do not exist.",
    FileNotFoundError: " Check the URL.",
    ImportError: "",
    DataError: "",
    TransferError: " Check the URL, storage_options and the server.",
}


class Transfers:
    """The settings that the locations of one reader share, and the version in which each file was first seen."""

    def __init__(self, storage_options: Mapping[str, Any]) -> None:
        if not isinstance(storage_options, Mapping):
            raise DataError(f"storage_options must be a dict, not a {type(storage_options).__name__}.")
        options = self._options = dict(storage_options)
        self._requests = integer("storage_options: max_requests", options.pop("max_requests", 128))
        self._retries = integer("storage_options: retries", options.pop("retries", 5), 0)
        self._version_by = one_of("storage_options: version_by", options.pop("version_by", "etag"), _VERSIONS_BY)
        folder, size = options.pop("cache_dir", None), options.pop("cache_size", None)
        if folder is None and size is not None:
            raise DataError("storage_options: cache_size needs cache_dir, the folder to keep the cache in.")
        self.cache = None if folder is None else BlockCache(folder, "10GB" if size is None else size)
        self._seen: dict[Url, Version] = {}
        self.ranges_ignored = False
        try:
            self._token: Any = pickle.dumps((options, self._requests, self._version_by))
        except Exception:  # An option such as a live session, whose client can't be shared.
            self._token = object()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_seen": self._seen.copy()}  # Another thread may be adding to it.

    def call(self, method: str, calls: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Call a `Client` method with each of these arguments, of which the first is a `Url`."""

        async def job(runtime: Runtime) -> list[Any]:
            results: list[Any] = [None] * len(calls)
            waiting = enumerate(calls)

            async def work() -> None:
                for place, arguments in waiting:
                    results[place] = await self._attempts(runtime, signer, method, *arguments)

            workers = [asyncio.create_task(work()) for _ in range(min(len(calls), self._requests))]
            try:
                await asyncio.gather(*workers)
            finally:
                for worker in workers:
                    worker.cancel()
            return results

        if not calls:
            return []
        signer = credentials() if calls[0][0].scheme in _S3 else None
        return run(job)

    def _client(self, runtime: Runtime, signer: Hashable, url: Url) -> Client:
        """A client keeps the credentials that it first found, so another `signer` gets a new one."""
        host = () if url.web else (url.user, url.path.partition("/")[0], url.tail)
        key = (url.scheme, self._token, signer, *host)
        if key not in runtime.clients:
            kind: Any = S3Client if url.scheme in _S3 else FsspecClient
            if url.web:
                from datapipe.storage.remote.web import WebClient

                kind = functools.partial(WebClient, version_by=self._version_by)
            # botocore writes into the dicts that it is given, so it gets copies.
            runtime.clients[key] = kind(url, plain(self._options), self._requests)
        return runtime.clients[key]

    async def _attempts(self, runtime: Runtime, signer: Hashable, method: str, url: Url, *arguments: Any) -> Any:
        client = None
        for attempt in range(self._retries + 1):
            try:
                client = self._client(runtime, signer, url)
                async with client.slots:
                    return await getattr(client, method)(url, *arguments)
            except Exception as error:
                failure = error
            if client is None or not isinstance(failure, client.transient) or attempt == self._retries:
                break
            pause = min(_FIRST_PAUSE * 2**attempt, _LONGEST_PAUSE) * _JITTER.uniform(0.5, 1)
            await asyncio.sleep(max(pause, failure.pause if isinstance(failure, TransientError) else 0))
        # This is outside the handler because a client's exception holds the whole URL, and must not be chained.
        kind = next((kind for kind in _ADVICE if isinstance(failure, kind)), TransferError)
        text = str(failure) if type(failure) in (*_ADVICE, OSError, TransientError) else describe(failure)
        tries = f", after {attempt + 1} tries" if attempt else ""
        raise kind(f"{url}: {url.scrub(text, self._options).rstrip('.')}{tries}.{_ADVICE[kind]}")

    def get(self, spans: Sequence[tuple[Url, int, int | None]]) -> list[Reply | None]:
        """One request for each span."""
        replies = self.call("get", spans)
        for (url, *_), reply in zip(spans, replies, strict=True):
            if reply is not None:
                self.ranges_ignored |= reply.ranges_ignored
                if len(self._seen) < _REMEMBERED:
                    self._seen.setdefault(url, reply.version)
            if url in self._seen:
                check_unchanged(url, self._seen[url], reply)
        return replies

    def read(self, wanted: Sequence[Wanted], versions: Mapping[Url, Version] | None = None) -> list[Any]:
        """The bytes of each range, or None if there is no such file. `versions` says what the files must still be."""
        if self.cache is None:
            return self._download(wanted, versions or {})
        urls = dict.fromkeys(url for url, _, _ in wanted)
        known = {url: self._seen[url] for url in urls if url in self._seen} | dict(versions or {})
        new = [(url, 0, 1) for url in urls if url not in known]
        known |= {url: reply.version for (url, *_), reply in zip(new, self.get(new), strict=True) if reply}
        if any(version.size and not version.tag for version in known.values()):
            warnings.warn("The server gives no ETag or time to tell stale data by, so none is cached.", stacklevel=1)
            return self._download(wanted, known)
        found = iter(self._cached(self.cache, [item for item in wanted if item[0] in known], known))
        return [next(found) if url in known else None for url, _, _ in wanted]

    def _cached(self, cache: BlockCache, wanted: Sequence[Wanted], versions: Mapping[Url, Version]) -> list[bytes]:
        names = {url: f"{url.identity(self._options)} {version}" for url, version in versions.items()}
        ranges = [(url, *slice(start, stop).indices(versions[url].size)[:2]) for url, start, stop in wanted]
        needed = dict.fromkeys((url, at) for url, start, stop in ranges for at in _block_starts(start, stop))
        blocks = {(url, at): cache.get(f"{names[url]} {at}") for url, at in needed}
        if absent := [block for block, data in blocks.items() if data is None]:
            fetched = self._download([(url, at, at + BLOCK_BYTES) for url, at in absent], versions)
            blocks.update(zip(absent, fetched, strict=True))
            cache.put({f"{names[url]} {at}": data for (url, at), data in zip(absent, fetched, strict=True)})
        held: dict[tuple[Url, int], Any] = blocks
        return [
            b"".join(held[url, at][max(0, start - at) : stop - at] for at in _block_starts(start, stop))
            for url, start, stop in ranges
        ]

    def _download(self, wanted: Sequence[Wanted], versions: Mapping[Url, Version]) -> list[Any]:
        spans, served = _merged(wanted, whole=self.ranges_ignored)
        results: list[Any] = [None] * len(wanted)
        for (url, *_), places, reply in zip(spans, served, self.get(spans), strict=True):
            if url in versions:
                check_unchanged(url, versions[url], reply)
            for place in places if reply else ():
                results[place] = reply and cut(url, reply, *wanted[place][1:])
        return results


def check_unchanged(url: Url, version: Version, reply: Reply | None) -> None:
    if reply is not None:
        size, tag = reply.version
        if size == version.size and (tag == version.tag or not (tag and version.tag)):
            return
    fault, advice = "changed" if reply else "was removed", "Build the reader again once it is complete."
    if url.web and reply is not None and reply.version.size == version.size:
        advice += ' If mirrors give one file different ETags, set the storage option version_by to "time" or "size".'
    raise DataError(f"{url}: the file {fault} while it was being read. {advice}")


def cut(url: Url, reply: Reply, start: int | None, stop: int | None) -> bytes:
    start, stop, _ = slice(start, stop).indices(reply.version.size)
    if start >= stop:
        return b""
    if start < reply.offset or stop > reply.offset + len(reply.data):
        raise TransferError(
            f"{url}: bytes {start} to {stop} were asked for, and the server sent {reply.offset} to "
            f"{reply.offset + len(reply.data)}. Check the server and any proxy."
        )
    return reply.data[start - reply.offset : stop - reply.offset]


def _block_starts(start: int, stop: int) -> Iterable[int]:
    return range(start - start % BLOCK_BYTES, stop, BLOCK_BYTES) if start < stop else ()


def _merged(wanted: Sequence[Wanted], whole: bool) -> tuple[list[tuple[Url, int, int | None]], list[list[int]]]:
    """The requests to make, and which of `wanted` each serves. With `whole`, there is one for each file."""
    groups = defaultdict(list)
    for place, (url, start, stop) in enumerate(wanted):
        start = start or 0
        # An empty range still has to find out whether the file exists.
        end = math.inf if start < 0 or stop is None or stop < 0 else max(stop, start + 1)
        groups[url, start < 0 and not whole].append((place, (start, end)))
    spans: list[tuple[Url, int, int | None]] = []
    served: list[list[int]] = []
    for (url, _), group in groups.items():
        places, ranges = zip(*group, strict=True)
        for start, end, members in joined(ranges, math.inf) if whole else joined(ranges, _GAP_BYTES, REQUEST_BYTES):
            spans.append((url, 0 if whole and len(members) > 1 else start, None if end == math.inf else end))
            served.append([places[member] for member in members])
    return spans, served
