"""Walking a tar file, and grouping its members into samples as WebDataset does."""

import bz2
import gzip
import io
import lzma
import re
import tarfile
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self, TypeVar

import zstandard

from datapipe.base.errors import DataError, choices, describe, listing
from datapipe.base.field_names import name_of, names_of
from datapipe.base.limits import check_header_size
from datapipe.base.options import plain
from datapipe.readers.encoded.decoding import kind_of
from datapipe.storage.location import Blob, BlobFile

T = TypeVar("T")

BLOCK = tarfile.BLOCKSIZE
COMPRESSED = (".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz", ".tar.zst", ".tzst")
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
    **dict.fromkeys(
        (b"\x28\xb5\x2f\xfd", b"P*M\x18"),  # pzstd starts with a skippable frame.
        lambda file: zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True),
    ),
}
_DAMAGE = (tarfile.TarError, EOFError, gzip.BadGzipFile, zlib.error, lzma.LZMAError, zstandard.ZstdError)
_EXTENDED_HEADERS = (tarfile.XHDTYPE, tarfile.XGLTYPE, tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK)
_RESERVED = re.compile(r"__[^/]*__($|/)")
_REMOTE_READ = 8 << 20
_MAX_PADDING = 4 << 20
_KEYS_REMEMBERED = 1 << 17


def decompressor(head: bytes) -> Callable[[Any], Any] | None:
    """What opens a file that begins with `head`, or None if it is not compressed."""
    if head[257:262] == b"ustar":
        return None
    return next((opener for magic, opener in _DECOMPRESSORS.items() if head.startswith(magic)), None)


@contextmanager
def opened(blob: Blob, *, decompress: bool) -> Iterator[Any]:
    """The tar's bytes as a file that seeks forward. Signs of damage within the with-block become a DataError."""
    try:
        with io.BufferedReader(BlobFile(blob), _REMOTE_READ if blob.location.remote else 16 << 10) as file:
            opener = decompressor(file.peek(BLOCK))
            if opener and not decompress:
                raise DataError(f"{blob.location} is compressed, unlike the first shard. Give it a name that says so.")
            with opener(file) if opener else file as content:
                yield content
    except (*_DAMAGE, OSError) as error:
        # bz2 has no error of its own.
        if not isinstance(error, _DAMAGE) and error.args != ("Invalid data stream",):
            raise
        raise DataError(
            f"{blob.location}: this is not a whole tar file ({describe(error)}). "
            "It is truncated or damaged: copy or write it again."
        ) from error
    finally:
        blob.close()


class _Header(tarfile.TarInfo):
    """tarfile takes a missing or damaged header for the end of the archive. This does not."""

    __slots__ = ()

    @classmethod
    def fromtarfile(cls, archive: Any) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(f"{error} at byte {archive.offset:,}") from None

    def _proc_member(self, archive: Any) -> Any:
        if self.size < 0 or self.type in _EXTENDED_HEADERS:
            try:
                check_header_size(self.size % 2**64, f"the header at byte {archive.offset:,}")
            except DataError as error:
                raise tarfile.ReadError(error) from None
        return super()._proc_member(archive)  # type: ignore[misc]


def headers(file: Any) -> Iterator[tarfile.TarInfo]:
    """Every member, with `file` at the start of its data. The archive must end as a whole one does."""
    archive: Any = tarfile.TarFile(fileobj=file, tarinfo=_Header, encoding="utf-8")
    while (header := archive.next()) is not None:
        archive.members.clear()
        if header.size < 0:
            raise tarfile.ReadError(f"{header.name!r} has a negative size")
        yield header
    # Reading to the end also has a decompressor verify its checksum.
    rest = file.read(_MAX_PADDING + 1)
    if len(rest) > _MAX_PADDING or rest.strip(b"\0"):
        raise tarfile.ReadError(
            f"it goes on after its end mark at byte {archive.offset:,}; to join tars, use `tar -A` and not `cat`"
        )


def split_name(name: str) -> tuple[str, str] | None:
    """The sample's key and the extension, or None for a member that is no part of a sample."""
    folder, slash, base = name.rpartition("/")
    stem, _, extension = base.partition(".")
    return (folder + slash + stem, extension.lower()) if stem and extension and not _RESERVED.match(name) else None


def samples(
    members: Iterator[tarfile.TarInfo], take: Callable[[tarfile.TarInfo, str], T], place: object, notes: dict[str, str]
) -> Iterator[tuple[str, dict[str, T]]]:
    """Each run of files with one key: the key, and what `take` gives for each extension. Warnings go to `notes`."""
    key = ""
    sample: dict[str, T] = {}
    seen: dict[str, str] = {}

    def finished() -> tuple[str, dict[str, T]]:
        if key in seen and seen[key] not in sample:
            note = f"the members of {key!r} are not adjacent, so they make several samples."
            notes.setdefault("order", f"{note} Pack with `tar --sort=name`.")
        if len(seen) < _KEYS_REMEMBERED:
            seen.setdefault(key, next(iter(sample)))
        return key, sample

    for header in members:
        if (parts := split_name(header.name)) is None:
            continue
        if header.issym():
            notes.setdefault("links", f"symbolic links such as {header.name!r} are passed over. Pack with `tar -h`.")
        if not (header.isreg() or header.islnk()):
            continue
        if header.issparse():
            raise DataError(f"{place}: member {header.name!r} is stored sparse. Pack the tar without --sparse.")
        if parts[0] != key and sample:
            yield finished()
            sample = {}
        key, extension = parts
        if extension in sample:
            raise DataError(f"{place}: sample {key!r} has two {extension!r} members. Give each sample its own key.")
        sample[extension] = take(header, extension)
    if sample:
        yield finished()


class Fields:
    """Which members make which fields. "jpg;png" takes the first of these that a sample has."""

    def __init__(self, fields: Any) -> None:
        fields = plain(fields)
        self._choices: dict[str, list[str]] | None = None
        if isinstance(fields, dict):
            self._choices = {
                name_of(name): ";".join(names_of(text)).lower().split(";") for name, text in fields.items()
            }
        elif fields is not None:
            self._choices = {text.split(";")[0]: text.lower().split(";") for text in names_of(fields)}
        if self._choices == {}:
            raise DataError("fields is empty. List at least one extension, or pass None for every member.")

    def wants(self, extension: str) -> bool:
        return self._choices is None or any(extension in options for options in self._choices.values())

    def kinds(self, extensions: Collection[str], place: object) -> dict[str, set[str]]:
        """The kinds that each field may have, among members with these extensions."""
        if self._choices is None:
            return {extension: {kind_of(extension)} for extension in extensions}
        for options in self._choices.values():
            if not any(option in extensions for option in options):
                wanted = ";".join(options)
                raise DataError(f"{place}: no member ends in {wanted!r}. {choices(wanted, extensions, 'Extensions')}")
        return {name: set(map(kind_of, options)) for name, options in self._choices.items()}

    def choose(self, key: str, members: Mapping[str, Any]) -> dict[str, str]:
        """The extension that each field is read from, for one sample."""
        if self._choices is None:
            return {extension: extension for extension in members}
        chosen = {}
        for name, options in self._choices.items():
            if (found := next((option for option in options if option in members), None)) is None:
                raise DataError(
                    f"sample {key!r} has no {' or '.join(options)} member, only {listing(members)}. "
                    'In fields, name alternatives as in "jpg;png".'
                )
            chosen[name] = found
        return chosen
