"""Compressed WebDataset shards, which can only be read from their start."""

import contextlib
import itertools
import tarfile
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from datapipe.base.errors import DataError, describe
from datapipe.base.field_names import flatten
from datapipe.base.limits import check_decoded_size
from datapipe.base.rng import SampleKey, hashed
from datapipe.readers.encoded.reader import Decoder, Member
from datapipe.readers.tar.format import Fields, headers, opened, samples
from datapipe.sources.base import Sample
from datapipe.sources.stream import StreamReader
from datapipe.storage.location import Location

_SAMPLES_SURVEYED = 32


class _Item(NamedTuple):
    location: Location
    key: str
    members: dict[str, bytes]


class TarStreamReader(StreamReader):
    """What `TarReader` gives for compressed shards."""

    thread_safe = True

    def __init__(self, locations: list[Location], fields: Any, decoding: Mapping[str, Any], **options: Any) -> None:
        super().__init__(**options)
        self._tars, self._fields = locations, Fields(fields)
        with contextlib.closing(self._iter_samples()) as items:
            first = itertools.islice(items, _SAMPLES_SURVEYED)
            extensions = dict.fromkeys(extension for item in first for extension in item.members)
        if not extensions:
            raise DataError(f"{locations[0]}: there are no samples. Members must be named like 0001.jpg and 0001.cls.")
        self._decoder = Decoder(self._fields.kinds(extensions, locations[0]), **decoding)

    @property
    def field_names(self) -> list[str]:
        return list(flatten(next(iter(self))[0]))

    @property
    def _source_locations(self) -> list[Location]:
        return self._tars

    def _iter_samples(self) -> Any:
        return (item for location in self._tars for item in self._shard(location))

    def _iter_part(self, part: int, parts: int, order: int | None) -> Iterator[_Item]:
        locations = self._tars
        if order is not None:
            locations = [locations[shard] for shard in np.argsort(hashed(order, np.arange(len(locations))))]
        if len(locations) >= parts:
            return (item for location in locations[part::parts] for item in self._shard(location))
        return itertools.islice((item for location in locations for item in self._shard(location)), part, None, parts)

    def _shard(self, location: Location) -> Iterator[_Item]:
        def take(header: tarfile.TarInfo, extension: str) -> bytes:
            if not self._fields.wants(extension):
                return b""
            if header.islnk():
                raise DataError(
                    f"{location}: member {header.name!r} is a hard link, which a stream can't follow. "
                    "Decompress the tar, or pack it with --hard-dereference."
                )
            check_decoded_size(header.size, f"{location}: member {header.name!r}")
            if len(data := file.read(header.size)) < header.size:
                raise EOFError(f"it ends inside {header.name!r}")
            return data

        notes: dict[str, str] = {}
        warned: set[str] = set()

        def warn() -> None:
            for topic in notes.keys() - warned:
                warned.add(topic)
                warnings.warn(f"{location}: {notes[topic]}", stacklevel=2)

        with opened(location.blob(), decompress=True) as file:
            for key, members in samples(headers(file), take, location, notes):
                warn()  # At once, as the error that it explains may come before the shard's end.
                yield _Item(location, key, members)
        warn()

    def _keep_item(self, item: _Item) -> _Item:
        return item

    def _decode_item(self, item: _Item, key: SampleKey) -> Sample:
        try:
            chosen = self._fields.choose(item.key, item.members).items()
            members = {name: Member(item.members[end], end, f"{item.key}.{end}") for name, end in chosen}
            values, text = self._decoder.sample(members, key)
            data, _ = self._as_sample(values, key, copy=False)
        except DataError as error:
            raise DataError(f"{item.location}: {describe(error)}") from error
        source = item.location.metadata()
        return data, text | {"__key__": item.key} | source

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shards={len(self._tars)}, pin_memory={self.pin_memory})"
