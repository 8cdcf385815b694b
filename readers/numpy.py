"""NumPy's npy and npz files."""

import contextlib
import functools
import io
import math
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib import format as npy

from datapipe.arrays import Array, ArrayReader, Blob, ContiguousArray, Format, Location, Source
from datapipe.arrays.source import Read, WholeArray
from datapipe.arrays.stored.views import ArrayView, ReversedArray
from datapipe.base.errors import DataError
from datapipe.base.signatures import TORCH_ZIP, ZIP, refuse_known_format
from datapipe.storage.zipped import ZipMembers

_MAX_HEADER = 1 << 20
_PARSE_RETRIES = 8
_CHECKED_UP_TO = 16 << 20
_PICKLED = "it holds pickled Python objects, which are never loaded; save it as plain numeric arrays"


class NumpyFormat(Format):
    """`.npy` files, whose array is named "data", and `.npz` files."""

    origin_type = Location
    extensions = (".npy", ".npz")
    signatures = (npy.MAGIC_PREFIX, ZIP)

    def open(self, origin: Location) -> Source:
        blob = origin.blob()
        source = Source(resources=[blob])
        head = blob.head(4096)
        if not head.startswith(npy.MAGIC_PREFIX):
            if TORCH_ZIP.match(head) or not head.startswith(ZIP):
                refuse_known_format(head)
            _add_members(ZipMembers(blob), source)
            return source
        header = read_header(lambda n: head[:n] if n <= len(head) else blob.head(n))
        if header.dtype.hasobject:
            raise DataError(f"the array can't be loaded: {_PICKLED}.")
        header.check_size(blob.size, "the file")
        source.arrays["data"] = _stored(blob, 0, header)
        return source


class NumpyReader(ArrayReader, format=NumpyFormat()):
    """Reads `.npy` files, whose array is the field "data", and `.npz` files. The options are `ArrayReader`'s."""


class NpyHeader(NamedTuple):
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype
    size: int

    def check_size(self, size: int, what: str) -> None:
        needed = self.size + math.prod(self.shape) * self.dtype.itemsize
        if size != needed:
            fault = "truncated or damaged" if size < needed else "damaged, or several arrays were saved into it"
            raise DataError(
                f"{what} has {size:,} bytes, and its header (shape {self.shape}, {self.dtype}) needs {needed:,}. "
                f"It is {fault}: copy or write it again."
            )

    def values(self, data: bytes) -> np.ndarray:
        """The array in `data`, which begins with this header."""
        return np.ndarray(self.shape, self.dtype, data, self.size, order="F" if self.fortran else "C")


def read_header(head: Callable[[int], bytes]) -> NpyHeader:
    """Parse an npy header. `head(n)` gives the first n bytes."""
    start = head(12)
    major, _ = npy.read_magic(io.BytesIO(start))
    layout = struct.Struct("<H" if major == 1 else "<I")
    (length,) = layout.unpack_from(start, npy.MAGIC_LEN)
    if major not in (1, 2, 3) or length > _MAX_HEADER:
        raise DataError(f"the npy header claims version {major} and {length:,} bytes. The file is damaged.")
    size = npy.MAGIC_LEN + layout.size + length
    text = head(size)[size - length :]
    if major == 3:
        # NumPy's public parser stops at version 2, which differs only in being Latin-1.
        text = text.decode().encode("ascii", "backslashreplace")
    shape, fortran, dtype = _parsed(struct.pack("<I", len(text)) + text)
    if min(shape, default=0) < 0:
        raise DataError(f"the npy header claims the shape {shape}. The file is damaged.")
    return NpyHeader(shape, fortran, dtype, size)


def _parsed(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    for _ in range(_PARSE_RETRIES):
        # Before Python 3.11.8, `ast` raises this if another thread parses anything during a garbage collection.
        with contextlib.suppress(SystemError):
            return npy.read_array_header_2_0(io.BytesIO(header), 4 * _MAX_HEADER)
    return npy.read_array_header_2_0(io.BytesIO(header), 4 * _MAX_HEADER)


def _stored(blob: Blob, offset: int, header: NpyHeader) -> Array:
    if header.fortran:
        return ReversedArray(ContiguousArray(blob, offset + header.size, header.shape[::-1], header.dtype))
    return ContiguousArray(blob, offset + header.size, header.shape, header.dtype)


class _Checked(ArrayView):
    """A stored member of a local npz file. Its CRC is checked once, if it is small or is read whole anyway."""

    def __init__(self, parent: Array, archive: ZipMembers, member: str) -> None:
        super().__init__(parent)
        self._archive, self._member, self._pending = archive, member, not archive.blob.location.remote

    def _check(self, whole: bool) -> None:
        if whole or self.nbytes <= _CHECKED_UP_TO:
            self._archive.read(self._member)
            self._pending = False

    def read_many(self, reads: Sequence[Read]) -> None:
        if self._pending:
            self._check(any(out.shape == self.shape for _, out in reads))
        self.parent.read_many(reads)

    def gather(self, depth: int, slabs: np.ndarray, out: np.ndarray, places: np.ndarray | None) -> None:
        if self._pending:
            self._check(not depth)
        self.parent.gather(depth, slabs, out, places)


def _add_members(archive: ZipMembers, source: Source) -> None:
    for member in archive.members:
        name = member.removesuffix(".npy")
        if name == member or member.rpartition("/")[2].startswith("._"):
            source.left_out[member] = "not an array"
            continue
        with source.setting_aside(name):
            _add_member(archive, member, name, source)


def _add_member(archive: ZipMembers, member: str, name: str, source: Source) -> None:
    entry, header = archive.members[member], read_header(functools.partial(archive.head, member))
    if header.dtype.hasobject:
        source.left_out[name] = _PICKLED
        return
    header.check_size(entry.file_size, f"member {member!r}")
    if archive.is_stored(member):
        source.arrays[name] = _Checked(_stored(archive.blob, archive.offset(member), header), archive, member)
    else:
        decode = functools.partial(_inflated, archive, member, header)
        description = {"chunks": header.shape, "compression": "deflate"}
        source.arrays[name] = array = WholeArray(decode, id(archive), header.shape, header.dtype, **description)
        array.stored = archive.blob, archive.offset(member), archive.offset(member) + entry.compress_size


def _inflated(archive: ZipMembers, member: str, header: NpyHeader) -> np.ndarray:
    return header.values(archive.read(member))
