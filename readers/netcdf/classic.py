"""The classic NetCDF formats (CDF-1, CDF-2 and CDF-5): a header, then big-endian arrays that are read by offset."""

import math
from typing import IO, Any, NamedTuple

import numpy as np

from datapipe.arrays import Blob, ContiguousArray, Source
from datapipe.base.errors import DataError
from datapipe.base.limits import check_header_size, check_tree

SIGNATURES = (b"CDF\x01", b"CDF\x02", b"CDF\x05")
_TYPES = dict(enumerate(map(np.dtype, ["i1", "S1", ">i2", ">i4", ">f4", ">f8", "u1", ">u2", ">u4", ">i8", ">u8"]), 1))
_DIMENSIONS, _VARIABLES, _ATTRIBUTES = 10, 11, 12


class _Variable(NamedTuple):
    name: str
    dims: list[str]
    attrs: dict[str, Any]
    dtype: np.dtype
    offset: int


class _Header:
    """Parses the header, in the order in which it is stored."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        self._file, self._size, self._at = file, size, 0
        version = self._bytes(4)[3]
        self._width, self._offset_width = 8 if version == 5 else 4, 4 if version == 1 else 8
        records = self._number()
        # A writer that streams can't go back to put in the count.
        self.records = None if records == 256**self._width - 1 else records
        self.lengths = {self._name(): self._number() for _ in self._list(_DIMENSIONS)}
        self.attrs = self._attributes()
        self.variables = [self._variable() for _ in self._list(_VARIABLES)]

    def _damaged(self, found: str) -> DataError:
        return DataError(f"its header {found} at byte {self._at}. It is truncated or damaged: copy or write it again.")

    def _bytes(self, count: int) -> bytes:
        padded = count + -count % 4
        if self._at + padded > self._size:
            raise self._damaged("runs past the end of the file")
        self._at += padded
        check_header_size(self._at, "the header")
        return self._file.read(padded)[:count]

    def _number(self, width: int | None = None) -> int:
        return int.from_bytes(self._bytes(width or self._width))

    def _name(self) -> str:
        return self._bytes(self._number()).decode(errors="replace")

    def _list(self, expected: int) -> range:
        tag, count = self._number(4), self._number()
        if tag != expected and (tag or count):
            raise self._damaged(f"has the tag {tag}, not {expected},")
        check_tree("", count)
        return range(count)

    def _dtype(self) -> np.dtype:
        if (code := self._number(4)) not in _TYPES:
            raise self._damaged(f"has the unknown type {code}")
        return _TYPES[code]

    def _attributes(self) -> dict[str, Any]:
        attrs: dict[str, Any] = {}
        for _ in self._list(_ATTRIBUTES):
            name, dtype = self._name(), self._dtype()
            data = self._bytes(self._number() * dtype.itemsize)
            if dtype.kind == "S":
                attrs[name] = data.rstrip(b"\0").decode(errors="replace")
            else:
                attrs[name] = np.frombuffer(data, dtype).astype(dtype.newbyteorder("="))
        return attrs

    def _variable(self) -> _Variable:
        name, known = self._name(), list(self.lengths)
        numbers = np.frombuffer(self._bytes(self._number() * self._width), f">u{self._width}").tolist()
        if any(number >= len(known) for number in numbers):
            raise self._damaged(f"gives {name!r} a dimension that does not exist")
        attrs, dtype = self._attributes(), self._dtype()
        self._number()  # The variable's size, which overflows for a large one.
        return _Variable(name, [known[number] for number in numbers], attrs, dtype, self._number(self._offset_width))


def open_classic(blob: Blob) -> Source:
    with blob.file() as file:
        header = _Header(file, blob.size)
    shapes = {variable.name: [header.lengths[dim] for dim in variable.dims] for variable in header.variables}
    # The record dimension has length 0. A record holds one slab of every variable that starts with it.
    growing = [variable for variable in header.variables if shapes[variable.name][:1] == [0]]
    slabs = [math.prod(shapes[variable.name][1:]) * variable.dtype.itemsize for variable in growing]
    stride = slabs[0] if len(slabs) == 1 else sum(slab + -slab % 4 for slab in slabs)
    records = header.records
    if records is None:
        records = -((min(variable.offset for variable in growing) - blob.size) // stride) if stride else 0
    source = Source(attrs=header.attrs, resources=[blob])
    for name, dims, attrs, dtype, offset in header.variables:
        in_records = shapes[name][:1] == [0]
        shape = [records, *shapes[name][1:]] if in_records else shapes[name]
        start = offset if math.prod(shape) else 0
        source.arrays[name] = ContiguousArray(
            blob, start, shape, dtype, stride=stride if in_records else None, dims=dims, attrs=attrs
        )
    return source
