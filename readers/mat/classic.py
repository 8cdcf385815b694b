"""MATLAB's formats before HDF5: version 4, and version 5, which `save -v6` and `save -v7` write.

SciPy can only decode a variable whole, and tells nothing about a struct's fields until it has. Here the tags are
walked to learn where the numbers are.
"""

import functools
import io
import math
import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple

import numpy as np

from datapipe.arrays import Array, Blob, ContiguousArray, Source
from datapipe.base.errors import DataError
from datapipe.base.inflating import inflate
from datapipe.base.limits import check_decoded_size, check_tree
from datapipe.base.locks import ForkSafeLock
from datapipe.readers.mat.values import NUMBERS, add_numbers, add_text, leave_out
from datapipe.storage.handles import DECODED, Handle

_STORED = {
    1: "i1",
    2: "u1",
    3: "i2",
    4: "u2",
    5: "i4",
    6: "u4",
    7: "f4",
    9: "f8",
    12: "i8",
    13: "u8",
    17: "u2",
    18: "u4",
}
_MATRIX, _COMPRESSED, _UTF8 = 14, 15, 16
_CLASSES = dict(enumerate(["cell", "struct", "object", "char", "sparse", *list(NUMBERS)[:-1], "function handle"], 1))
_COMPLEX, _LOGICAL = 0x800, 0x200
_HEAD_BYTES = 256


def _damaged(found: str) -> DataError:
    return DataError(f"{found}. The file is truncated or damaged: copy or write it again.")


class _Element(NamedTuple):
    code: int
    start: int
    stop: int
    following: int
    """Where the next element starts."""


class _Inflated(Blob):
    """One compressed variable. Its first bytes, which describe it, are inflated without the rest."""

    def __init__(self, blob: Blob, element: _Element, order: str) -> None:
        self.location, self._blob, self._range = blob.location, blob, (element.start, element.stop)
        stored = blob.read(element.start, min(element.stop, element.start + 4096))
        self._head = zlib.decompressobj().decompress(stored, _HEAD_BYTES)
        self.size = 8 + struct.unpack_from(f"{order}I", self._head, 4)[0]
        self._kept = Handle(self._inflate, DECODED, self.size, id(blob))
        self._lock = ForkSafeLock()

    def _inflate(self) -> Any:
        check_decoded_size(self.size, "a compressed variable")
        stored = self._blob.read(*self._range)
        try:
            data = inflate("zlib", stored, self.size + 8)
        except ValueError as error:
            raise _damaged(f"the variable at byte {self._range[0]} can't be inflated ({error})") from error
        if len(data) <= self.size - 8:
            raise _damaged(f"the variable at byte {self._range[0]} has {len(data)} of its {self.size} bytes")
        return data

    def mapped(self) -> Any:
        with self._lock:
            return self._kept.get()

    def read_many(self, ranges: Sequence[tuple[int, int]]) -> list[Any]:
        return [memoryview(self._head if stop <= len(self._head) else self.mapped())[at:stop] for at, stop in ranges]

    def file(self) -> IO[bytes]:
        return io.BytesIO(self.mapped())

    def close(self) -> None:
        self._kept.close()


def _elements(blob: Blob, order: str, at: int, stop: int) -> Iterator[_Element]:
    while at < stop:
        blob.check_range(at, at + 8)
        code, size = struct.unpack(f"{order}II", blob.read(at, at + 8))
        if code >> 16:  # Up to four bytes of data are packed into the tag.
            element = _Element(code & 0xFFFF, at + 4, at + 4 + (code >> 16), at + 8)
        else:
            element = _Element(code, at + 8, at + 8 + size, at + 8 + size + (0 if code == _COMPRESSED else -size % 8))
        if element.stop > stop:
            raise _damaged(f"an element at byte {at} needs {size:,} bytes, and {stop - at - 8:,} are left")
        yield element
        at = element.following


def open_version_5(blob: Blob, order: str) -> Source:
    source = Source(resources=[blob])
    for element in _elements(blob, order, 128, blob.size):
        holder = blob
        if element.code == _COMPRESSED:
            holder = _Inflated(blob, element, order)
            source.resources.append(holder)
            element = next(_elements(holder, order, 0, holder.size))
        _Matrix(holder, order, element).add_to(source)
    return source


class _Matrix:
    """A variable, or a field of a struct: flags, shape, name, and then what its class needs."""

    def __init__(self, blob: Blob, order: str, element: _Element) -> None:
        if element.code != _MATRIX:
            raise _damaged(f"an element of type {element.code} stands where a variable should")
        self._blob, self._order, self._empty = blob, order, element.start == element.stop
        self._end = element.stop
        self._parts = _elements(blob, order, element.start, element.stop)

    def _next(self) -> _Element:
        if (element := next(self._parts, None)) is None:
            raise _damaged("a variable ends early")
        return element

    def _bytes(self, element: _Element | None = None) -> bytes:
        element = element or self._next()
        return bytes(self._blob.read(element.start, element.stop))

    def _integers(self) -> list[int]:
        return np.frombuffer(self._bytes(), f"{self._order}i4").tolist()

    def add_to(self, source: Source, path: str = "") -> None:
        check_tree(path, len(source.arrays) + len(source.left_out))
        if self._empty:
            return add_numbers(source, path, "double", ContiguousArray(self._blob, 0, (0, 0), np.dtype("f8")))
        flags = self._integers()[0]
        kind = _CLASSES.get(flags & 0xFF)
        # Objects such as string, datetime and table have no shape here.
        shape = self._integers() if kind else []
        name = self._bytes().decode(errors="replace")
        if not (path := path or name):
            return  # The storage of objects and function handles.
        if kind in NUMBERS:
            element = self._next()
            real = self._numbers(element, shape)
            imaginary = (lambda: self._numbers(self._after(element), shape)) if flags & _COMPLEX else None
            add_numbers(source, path, "logical" if flags & _LOGICAL else kind, real, imaginary)
        elif kind == "char":
            add_text(source, path, self._characters(shape))
        elif kind == "struct" and math.prod(shape) == 1:
            (width,), names = self._integers(), self._bytes()
            if not names:
                source.left_out[path] = "a struct with no fields"
            for at in range(0, len(names), width or 1):
                member = names[at : at + width].partition(b"\0")[0].decode(errors="replace")
                _Matrix(self._blob, self._order, self._next()).add_to(source, f"{path}/{member}")
        else:
            leave_out(source, path, kind or "object")

    def _after(self, element: _Element) -> _Element:
        return next(_elements(self._blob, self._order, element.following, self._end))

    def _numbers(self, element: _Element, shape: list[int]) -> Array:
        stored = np.dtype(self._order + _STORED.get(element.code, "V1"))
        if stored.kind == "V" or min(shape) < 0 or element.stop - element.start != math.prod(shape) * stored.itemsize:
            raise _damaged(f"{element.stop - element.start} bytes of type {element.code} don't make a {shape} array")
        compressed = isinstance(self._blob, _Inflated)
        description: dict[str, Any] = {"chunks": shape[::-1], "compression": "zlib"} if compressed else {}
        return ContiguousArray(self._blob, element.start, shape[::-1], stored, **description)

    def _characters(self, shape: list[int]) -> np.ndarray:
        element = self._next()
        if element.start == element.stop:
            return np.full(shape, ord(" "))
        if element.code != _UTF8:
            return self._numbers(element, shape).load().T
        text = self._bytes(element).decode(errors="replace")
        # MATLAB counts a character beyond the basic plane as two, and SciPy as one.
        width = 4 if len(text) == math.prod(shape) else 2
        return np.frombuffer(text.encode(f"utf-{8 * width}-le"), f"<u{width}").reshape(shape, order="F")


def open_version_4(blob: Blob) -> Source:
    source, at = Source(resources=[blob]), 0
    while at < blob.size:
        header = blob.read(at, at + 20)
        order = "<" if int.from_bytes(header[:4], "little") < 1000 else ">"
        kind, rows, columns, is_complex, length = struct.unpack(f"{order}5I", header)
        machine, precision, form = kind // 100, kind // 10 % 10, kind % 10
        if machine != 10 * (order == ">") or precision > 5 or form > 2 or is_complex > 1 or not length:
            raise _damaged(f"no variable starts at byte {at}")
        stored = np.dtype(order + ["f8", "f4", "i4", "i2", "u2", "u1"][precision])
        name = bytes(blob.read(at + 20, at + 20 + length)).partition(b"\0")[0].decode(errors="replace")
        at += 20 + length
        size = rows * columns * stored.itemsize
        parts = [ContiguousArray(blob, at + n * size, (columns, rows), stored) for n in range(1 + is_complex)]
        at += len(parts) * size
        if form == 0:
            # This version has no integer classes: MATLAB stores large matrices of whole numbers narrowly.
            own = "single" if precision == 1 else "double"
            add_numbers(source, name, own, parts[0], functools.partial(parts.__getitem__, 1) if is_complex else None)
        elif form == 1:
            add_text(source, name, parts[0].load().T)
        else:
            leave_out(source, name, "sparse")
    return source
