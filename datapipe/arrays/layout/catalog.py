"""The layouts of a reader's files: learnt on first use, and again if a file changes."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from datapipe.arrays.format import Format
from datapipe.arrays.layout.groups import split_groups
from datapipe.arrays.layout.joining import joined
from datapipe.arrays.layout.sample import Layout, ReadOptions
from datapipe.arrays.source import Source
from datapipe.base.errors import DataError, describe
from datapipe.base.locks import ForkSafeLock
from datapipe.storage.location import Location, Origin

_REMEMBERED = 1 << 15

Stamps = dict[int, Any]
"""The stamps that have been taken for one batch, by the `id` of their origin."""


@contextmanager
def errors_naming(place: object) -> Iterator[None]:
    """Make whatever goes wrong name the file."""
    try:
        yield
    except (FileNotFoundError, PermissionError, ImportError):
        raise
    except BlockingIOError as error:
        raise DataError(f"{place}: another process has it open for writing. Close it there first.") from error
    except DataError as error:
        if str(error).startswith(str(place)):
            raise
        raise DataError(f"{place}: {error}") from error.__cause__
    except Exception as error:
        raise DataError(
            f"{place}: can't be opened ({describe(error)}). It is truncated, damaged or in another format: copy or "
            "write it again, or see what `datapipe inspect` makes of it."
        ) from error


class CatalogEntry:
    """A file's layout, and the stamps of the files that it describes."""

    __slots__ = ("layout", "place", "stamps")

    def __init__(self, place: str, layout: Layout, stamps: list[tuple[Origin, Any]]) -> None:
        self.place, self.layout, self.stamps = place, layout, stamps

    def __str__(self) -> str:
        return self.place

    def is_current(self, taken: Stamps) -> bool:
        for origin, stamp in self.stamps:
            if id(origin) not in taken:
                taken[id(origin)] = origin, origin.stamp()
            if taken[id(origin)][1] != stamp:
                return False
        return True

    def of_row(self, row: int) -> "CatalogEntry":
        try:
            return CatalogEntry(self.place, self.layout.of_row(row), self.stamps)
        except DataError as error:
            raise DataError(f"{self.place}: {error}") from None


class Catalog:
    """File number n is made of the nth origin of every part. One unlabelled part is the usual case."""

    def __init__(
        self,
        parts: Mapping[str, Sequence[Origin]],
        formats: Mapping[str, Format],
        reading: ReadOptions,
    ) -> None:
        self.parts, self.formats, self.reading = parts, formats, reading
        self.locations = next(iter(parts.values()))
        self.extents: list[tuple[int, int]] | None = None
        """The rows and frames of each file, once samples have been numbered by them."""
        self._entries: dict[int, CatalogEntry] = {}
        self._dims: dict[str, tuple[str | None, ...]] = {}
        self._lock = ForkSafeLock()

    def __len__(self) -> int:
        return len(self.locations)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_entries": {}}

    def place(self, file: int) -> str:
        return " + ".join(str(locations[file]) for locations in self.parts.values())

    def metadata(self, file: int) -> dict[str, Any]:
        return self.locations[file].metadata()

    def source(self, file: int, *, anew: bool = False) -> Source:
        """`anew` says that what was last learnt of this file is stale."""
        sources = {}
        for label, locations in self.parts.items():
            with errors_naming(locations[file]):
                sources[label] = source = self.formats[label].open(locations[file])
                if not isinstance(source, Source):
                    raise DataError(f"{self.formats[label]!r} must give a Source, not a {type(source).__name__}.")
        return sources[""] if "" in sources else joined(sources, self.reading.decode_cf)

    def entry(self, file: int, *, strict: bool = False, stamps: Stamps | None = None) -> CatalogEntry:
        entry = self._entries.get(file)
        if entry is not None and entry.is_current({} if stamps is None else stamps):
            return entry
        return self._open(file, entry is not None, strict)

    def _open(self, file: int, anew: bool, strict: bool) -> CatalogEntry:
        # The stamps come first, so that a change while the file is being opened is seen at the next batch.
        stamps = [(locations[file], locations[file].stamp()) for locations in self.parts.values()]
        source, place = self.source(file, anew=anew), self.place(file)
        with errors_naming(place):
            layout = Layout(source, self.reading, strict=strict)
            self._check_dims(layout)
        if self.extents and self.extents[file] != (layout.rows, layout.frames):
            raise DataError(
                f"{place}: the file has changed since the reader was built, and its number of samples with it. "
                "Build the reader again."
            )
        stamps += [(watched, watched.stamp()) for watched in layout.watched.values()]
        entry = CatalogEntry(place, layout, stamps)
        with self._lock:
            if len(self._entries) >= _REMEMBERED:
                del self._entries[next(iter(self._entries))]
            self._entries[file] = entry
        return entry

    def _check_dims(self, layout: Layout) -> None:
        for name, field in layout.fields.items():
            dims = tuple(field.array.dims[axis] for axis in field.frame_axes)
            usual = self._dims.setdefault(name, dims) if all(dims) else dims
            if dims != usual and set(dims) == set(usual):
                raise DataError(
                    f"{name!r} has the dimensions {dims}, and in other files {usual}. Transpose it and write it again."
                )

    def close(self) -> None:
        with self._lock:
            entries = list(self._entries.values())
        for entry in entries:
            entry.layout.source.close()


class GroupCatalog(Catalog):
    """Every group that matches `pattern` counts as a file."""

    def __init__(self, files: Catalog, pattern: str) -> None:
        self._files, self._pattern = files, pattern
        self._groups: dict[int, tuple[Any, dict[str, Source]]] = {}
        self._members = [(file, group) for file in range(len(files)) for group in self._groups_of(file)]
        parts = {label: [locations[file] for file, _ in self._members] for label, locations in files.parts.items()}
        super().__init__(parts, files.formats, files.reading)
        self.reading.shares_files = True

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_groups": {}}

    def _groups_of(self, file: int, anew: bool = False) -> dict[str, Source]:
        stamps = [locations[file].stamp() for locations in self._files.parts.values()]
        known = self._groups.get(file)
        origin = self._files.locations[file]
        # A store's own stamp does not show that one of its arrays was rewritten.
        if (
            known is None
            or known[0] != stamps
            or (anew and (not isinstance(origin, Location) or origin.kind() == "folder"))
        ):
            with errors_naming(self._files.place(file)):
                known = self._groups[file] = stamps, split_groups(self._files.source(file), self._pattern)
        return known[1]

    def place(self, file: int) -> str:
        return f"{super().place(file)} (group {self._members[file][1]})"

    def source(self, file: int, *, anew: bool = False) -> Source:
        number, group = self._members[file]
        if (source := self._groups_of(number, anew).get(group)) is None:
            raise DataError(f"{self.place(file)}: the group has gone since the reader was built. Build it again.")
        return source

    def metadata(self, file: int) -> dict[str, Any]:
        return super().metadata(file) | {"source_group": self._members[file][1]}
