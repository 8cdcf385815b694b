"""The layouts of a reader's files: learnt on first use, and again if a file changes."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from datapipe.arrays.layout import Layout, Reading
from datapipe.arrays.source import Source
from datapipe.errors import DataError, describe
from datapipe.locks import ProcessLock
from datapipe.storage.location import Location

_REMEMBERED = 1 << 15


@contextmanager
def blaming(place: object) -> Iterator[None]:
    """Make whatever goes wrong name the file."""
    try:
        yield
    except (FileNotFoundError, PermissionError, ImportError):
        raise
    except DataError as error:
        if str(error).startswith(str(place)):
            raise
        raise DataError(f"{place}: {error}") from error.__cause__
    except Exception as error:
        raise DataError(
            f"{place}: can't be opened ({describe(error)}). It is truncated, damaged or in another format: copy or "
            "write it again, or see what `datapipe inspect` makes of it."
        ) from error


class Entry:
    """A file's layout, and the stamps of the files that it describes."""

    __slots__ = ("layout", "place", "stamps")

    def __init__(self, place: str, layout: Layout, stamps: list[tuple[Location, Any]]) -> None:
        self.place, self.layout, self.stamps = place, layout, stamps

    def __str__(self) -> str:
        return self.place

    def is_current(self) -> bool:
        for location, stamp in self.stamps:  # noqa: SIM110
            if location.stamp() != stamp:
                return False
        return True


class Catalog:
    """File number n is made of the nth location of every part. One unlabelled part is the usual case."""

    def __init__(
        self,
        parts: Mapping[str, Sequence[Location]],
        open_source: Callable[[str, Location], Source],
        reading: Reading,
    ) -> None:
        self.parts, self._open_source, self.reading = parts, open_source, reading
        self.locations = next(iter(parts.values()))
        self.extents: list[tuple[int, int]] | None = None
        """The rows and frames of each file, once samples have been numbered by them."""
        self._entries: dict[int, Entry] = {}
        self._lock = ProcessLock()

    def __len__(self) -> int:
        return len(self.locations)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_entries": {}}

    def place(self, file: int) -> str:
        return " + ".join(str(locations[file]) for locations in self.parts.values())

    def source(self, file: int) -> Source:
        sources = {}
        for label, locations in self.parts.items():
            with blaming(locations[file]):
                sources[label] = self._open_source(label, locations[file])
        return sources[""] if "" in sources else _joined(sources)

    def entry(self, file: int, *, strict: bool = False) -> Entry:
        entry = self._entries.get(file)
        if entry is not None and entry.is_current():
            return entry
        # The stamps come first, so that a change while the file is being opened is seen at the next batch.
        stamps = [(locations[file], locations[file].stamp()) for locations in self.parts.values()]
        source, place = self.source(file), self.place(file)
        with blaming(place):
            layout = Layout(source, self.reading, strict=strict)
        if self.extents and self.extents[file] != (layout.rows, layout.frames):
            raise DataError(
                f"{place}: the file has changed since the reader was built, and its number of samples with it. "
                "Build the reader again."
            )
        entry = Entry(place, layout, stamps + [(watched, watched.stamp()) for watched in layout.watched.values()])
        with self._lock:
            if len(self._entries) >= _REMEMBERED:
                del self._entries[next(iter(self._entries))]
            self._entries[file] = entry
        return entry

    def close(self) -> None:
        with self._lock:
            entries = list(self._entries.values())
        for entry in entries:
            entry.layout.source.close()


def _joined(sources: Mapping[str, Source]) -> Source:
    joined = Source(resources=list(sources.values()), cf=any(source.cf for source in sources.values()))
    for label, source in sources.items():
        if list(source.arrays) == ["data"]:
            source = dataclasses.replace(source, arrays={"": source.arrays["data"]})
        for kind in ("arrays", "attrs", "left_out"):
            named = {f"{label}/{name}".rstrip("/"): value for name, value in getattr(source, kind).items()}
            getattr(joined, kind).update(named)
    return joined
