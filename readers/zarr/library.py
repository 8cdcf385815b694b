"""Zarr arrays with uncommon codecs or dtypes, read by zarr-python from our own stores."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import numpy as np
import zarr
import zarr.abc.store as abc

from datapipe.arrays import Array
from datapipe.arrays.source import Read
from datapipe.arrays.stored.library import LibraryDecoded
from datapipe.base.errors import DataError, describe
from datapipe.base.limits import check_decoded_size
from datapipe.readers.zarr.stores import Store


def library_array(store: Store, prefix: str, node: dict[str, Any], strict: bool, **description: Any) -> Array | str:
    try:
        array = zarr.open_array(_OneArray(store, prefix, node, strict), mode="r", zarr_format=node["zarr_format"])
    except Exception as error:
        if isinstance(node.get("dtype"), str) and node["dtype"].endswith("O"):
            return "it holds Python objects that are not strings"
        raise DataError(
            f"zarr-python can't read the array ({describe(error)}). Install the package that has its codec or type."
        ) from error
    return _LibraryArray(store, array, **description)


class _LibraryArray(LibraryDecoded):
    def __init__(self, store: Store, array: Any, **description: Any) -> None:
        dtype = np.dtype(object) if array.dtype.kind == "T" else array.dtype
        super().__init__(array.shape, dtype, chunks=array.chunks, **description)
        check_decoded_size(int(np.prod(array.chunks, dtype=object)) * dtype.itemsize, "one chunk")
        self._store, self._array = store, array

    def read_by_library(self, reads: Sequence[Read]) -> None:
        self._store.check_process()
        for selection, out in reads:
            out[...] = self._array.oindex[selection] if selection else self._array[()]


class _OneArray(abc.Store):
    """A read-only view of one array, whose metadata is the one that was checked for pickled objects."""

    supports_writes = supports_deletes = supports_listing = False

    def __init__(self, store: Store, prefix: str, node: dict[str, Any], strict: bool) -> None:
        super().__init__(read_only=True)
        self._store, self._prefix, self._strict = store, prefix, strict
        if node["zarr_format"] == 2:
            own = {key: value for key, value in node.items() if key not in ("node_type", "attributes")}
            self._documents = {".zarray": own, ".zattrs": {}}
        else:
            self._documents = {"zarr.json": node}

    def __eq__(self, other: object) -> bool:
        return self is other

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        if key in self._documents:
            return prototype.buffer.from_bytes(json.dumps(self._documents[key]).encode())
        start = stop = None
        if isinstance(byte_range, abc.RangeByteRequest):
            start, stop = byte_range.start, byte_range.end
        elif byte_range is not None:
            start = byte_range.offset if isinstance(byte_range, abc.OffsetByteRequest) else -byte_range.suffix
        data = await self._store.get((self._prefix + key, start, stop))
        if data is None and self._strict:
            raise DataError(f'chunk {key} is missing. Copy the store again, or pass missing_chunks="fill".')
        return None if data is None else prototype.buffer.from_bytes(bytes(data))

    async def get_partial_values(self, prototype: Any, key_ranges: Iterable[tuple[str, Any]]) -> list[Any]:
        return [await self.get(key, prototype, byte_range) for key, byte_range in key_ranges]

    async def exists(self, key: str) -> bool:
        return key in self._documents or await self._store.get((self._prefix + key, 0, 1)) is not None

    def _unsupported(self, *_: Any, **__: Any) -> NoReturn:
        raise PermissionError("This store only reads the keys of one array.")

    set = delete = list = list_prefix = list_dir = _unsupported
