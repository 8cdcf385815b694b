"""Zarr arrays. zarr-python costs a millisecond a call, so the common codecs are decoded without it."""

import base64
import contextlib
import functools
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from datapipe.arrays import Array, ChunkedArray, Codec
from datapipe.arrays.stored.chunked import Cell
from datapipe.arrays.stored.codecs import COMPRESSORS, checked
from datapipe.base.errors import DataError
from datapipe.base.limits import check_header_size
from datapipe.base.locks import ForkSafeLock
from datapipe.base.memory import TORCH_DTYPES, is_numeric
from datapipe.readers.zarr.stores import Store
from datapipe.storage.fetching import Needs
from datapipe.storage.handles import DECODED, Handle
from datapipe.storage.location import Piece
from datapipe.storage.waiting import side_by_side

_ABSENT = 2**64 - 1
_KNOWN_KEYS = {"zarr_format", "node_type", "shape", "data_type", "chunk_grid", "chunk_key_encoding", "fill_value"}
_KNOWN_KEYS |= {"codecs", "attributes", "dimension_names"}


class _Encoding(NamedTuple):
    stored: np.dtype
    codec: Codec
    axis_order: Sequence[int] | None


def as_array(store: Store, path: str, node: dict[str, Any], strict: bool) -> Array | str:
    """The array that `node` describes, or the reason why it can't be loaded."""
    v2 = node["zarr_format"] == 2
    codecs = _codecs(node)
    names = [codec["name"].removeprefix("numcodecs.") for codec in codecs]
    if "pickle" in repr(codecs).lower():
        return "it holds pickled Python objects, which are never loaded"
    attrs = dict(node.get("attributes") or {})
    dims = attrs.pop("_ARRAY_DIMENSIONS", None) if v2 else node.get("dimension_names")
    dtype = _dtype(node["dtype"] if v2 else node["data_type"])
    if dtype is not None:
        _restore_fill_attribute(attrs, node, dtype, named=dims is not None)
    sharding = codecs[0]["configuration"] if names == ["sharding_indexed"] else None
    inner = sharding["codecs"] if sharding else codecs
    compression = "+".join(codec["name"] for codec in inner if codec["name"] not in ("bytes", "transpose")) or None
    description = {"dims": dims, "attrs": attrs, "compression": compression}
    prefix = f"{path}/" if path else ""
    encoding = _encoding(inner, dtype, node) if dtype is not None else None
    array: Array | str
    if encoding is None or not _is_regular(node, sharding):
        from datapipe.readers.zarr.library import library_array

        array = library_array(store, prefix, node, strict, **description)
    else:
        outer = node["chunks"] if v2 else node["chunk_grid"]["configuration"]["chunk_shape"]
        fill = None if strict else _number(node.get("fill_value"), encoding.stored.newbyteorder("="))
        keys = _key_maker(prefix, node)
        chunks = sharding["chunk_shape"] if sharding else outer
        arguments = (node["shape"], encoding.stored, chunks, encoding.codec, fill, encoding.axis_order)
        if sharding:
            array = _ShardedChunks(store, keys, outer, sharding, *arguments, **description)
        else:
            array = _Chunks(store, keys, *arguments, **description)
    if not isinstance(array, str):
        array.watch = store.watch(prefix + (".zarray" if v2 else "zarr.json"))
    return array


def _codecs(node: dict[str, Any]) -> list[dict[str, Any]]:
    """The codecs in the order of writing, in version 3's form."""
    if node["zarr_format"] == 3:
        return [{"name": codec} if isinstance(codec, str) else codec for codec in node["codecs"]]
    given = [*(node.get("filters") or []), *filter(None, [node.get("compressor")])]
    return [{"name": codec["id"], "configuration": codec} for codec in given]


def _dtype(given: Any) -> np.dtype | None:
    """The dtype, if it is a plain number."""
    if not isinstance(given, str) or not (given[:1] in "<>|" or given in {dtype.name for dtype in TORCH_DTYPES}):
        return None
    return np.dtype(given) if is_numeric(np.dtype(given)) else None


def _number(given: Any, dtype: np.dtype) -> Any:
    if given is None:
        return dtype.type(0)
    if isinstance(given, list):
        real, imaginary = (_number(part, np.dtype(f"f{dtype.itemsize // 2}")) for part in given)
        return dtype.type(complex(real, imaginary))
    if isinstance(given, str) and given.startswith("0x"):
        return np.array(int(given, 16), f"u{dtype.itemsize}").view(dtype)[()]
    return dtype.type(given)


def _restore_fill_attribute(attrs: dict[str, Any], node: dict[str, Any], dtype: np.dtype, named: bool) -> None:
    """xarray keeps `_FillValue` as the array's fill value in version 2, and a float one as base64 in version 3."""
    if node["zarr_format"] == 2 and named and node.get("fill_value") is not None:
        attrs["_FillValue"] = _number(node["fill_value"], dtype.newbyteorder("="))
    elif isinstance(text := attrs.get("_FillValue"), str) and dtype.kind == "f":
        # Eight bytes in base64 always end in padding. Other writers spell the number out.
        with contextlib.suppress(ValueError):
            attrs["_FillValue"] = struct.unpack("<d", base64.b64decode(text))[0] if text.endswith("=") else float(text)


def _encoding(codecs: list[dict[str, Any]], dtype: np.dtype, node: dict[str, Any]) -> _Encoding | None:
    """How chunks are encoded, if every codec is a common one in its usual place."""
    left = list(codecs)

    def take(*names: str) -> Any:
        if left and left[0]["name"].removeprefix("numcodecs.") in names:
            codec = left.pop(0)
            return {"id": codec["name"].removeprefix("numcodecs."), **codec.get("configuration", {})}
        return None

    if node["zarr_format"] == 2:
        order: Any = range(len(node["shape"]))[::-1] if node.get("order") == "F" else None
    else:
        order, serial = (take("transpose") or {}).get("order"), take("bytes")
        if serial is None or isinstance(order, str):
            return None
        dtype = dtype.newbyteorder(">" if serial.get("endian") == "big" else "<")
    shuffle = (take("shuffle") or {"elementsize": 1}).get("elementsize", 4)
    compressor, checksum = take(*COMPRESSORS), node["zarr_format"] == 3 and take("crc32c")
    if left or shuffle not in (1, dtype.itemsize) or (checksum and checksum.get("location") == "start"):
        return None
    return _Encoding(dtype, Codec(compressor and compressor["id"], shuffle, bool(checksum)), order)


def _is_regular(node: dict[str, Any], sharding: dict[str, Any] | None) -> bool:
    if node["zarr_format"] == 2:
        return True
    index = [
        (c["name"], c.get("configuration", {}).get("endian", "little"))
        for c in (sharding or {}).get("index_codecs", [])
    ]
    return (
        node["chunk_grid"]["name"] == "regular"
        and node["chunk_key_encoding"]["name"] in ("default", "v2")
        and not any(_must_understand(node[key]) for key in node.keys() - _KNOWN_KEYS)
        and (sharding is None or index in ([("bytes", "little")], [("bytes", "little"), ("crc32c", "little")]))
    )


def _must_understand(extension: Any) -> bool:
    """An extension, such as a storage transformer, may change what the chunks mean unless it says otherwise."""
    return bool(extension) and not (isinstance(extension, dict) and extension.get("must_understand") is False)


def _key_maker(prefix: str, node: dict[str, Any]) -> Callable[[Cell], str]:
    encoding = node.get(
        "chunk_key_encoding", {"name": "v2", "configuration": {"separator": node.get("dimension_separator")}}
    )
    default = encoding["name"] == "default"
    separator = encoding.get("configuration", {}).get("separator") or ("/" if default else ".")
    if separator not in ("/", "."):
        raise DataError(f"{prefix}: the chunk separator is {separator!r}, where Zarr allows '/' and '.'.")
    template = separator.join(["c"] * default + ["%d"] * len(node["shape"])) or "0"
    return functools.partial(str.__mod__, prefix.replace("%", "%%") + template)


class _Chunks(ChunkedArray):
    def __init__(self, store: Store, key: Callable[[Cell], str], *args: Any, **description: Any) -> None:
        super().__init__(*args, **description)
        self._store, self._key = store, key

    def _fetch(self, cells: Sequence[Cell]) -> list[Any]:
        return self._store.fetch([(self._key(cell), None, None) for cell in cells])

    def _add_chunks(self, cells: Sequence[Cell], needs: Needs) -> None:
        self._store.add_needs([(self._key(cell), None, None) for cell in cells], self._chunk_bytes, needs)


class _ShardedChunks(_Chunks):
    def __init__(
        self,
        store: Store,
        key: Callable[[Cell], str],
        shard: list[int],
        sharding: dict[str, Any],
        *args: Any,
        **rest: Any,
    ) -> None:
        super().__init__(store, key, *args, **rest)
        self._per_shard = tuple(length // chunk for length, chunk in zip(shard, self.chunks, strict=True))
        self._checksum = len(sharding["index_codecs"]) == 2
        self._index_bytes = size = 16 * math.prod(self._per_shard) + 4 * self._checksum
        self._index_range: tuple[int, int | None]
        self._index_range = (0, size) if sharding.get("index_location") == "start" else (-size, None)
        check_header_size(size, "a shard's index")
        self._kept: dict[str, Handle[Any]] = {}
        """For each shard, its stamp and its index."""
        self._reading_indexes = ForkSafeLock()

    def _index(self, key: str, data: Any) -> np.ndarray:
        try:
            if len(data) != self._index_bytes:
                raise ValueError("it is cut short")
            return np.frombuffer(checked(data) if self._checksum else data, "<u8").reshape(*self._per_shard, 2)
        except ValueError as error:
            raise DataError(f"the index of shard {key} is damaged: {error}. Copy or write the store again.") from error

    def _stamp(self, key: str) -> Any:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return (watched := self._store.watch(key)) and watched.stamp()
        return "absent"

    def _indexes(self, keys: list[str]) -> dict[str, np.ndarray | None]:
        """Each shard's index, which is read again only if the shard changes. An absent shard has None."""
        waits = self.watch is not None and self._store.location.waits
        stamps = dict(zip(keys, side_by_side(self._stamp, keys, waits=waits), strict=True))

        def kept() -> dict[str, np.ndarray | None]:
            known = {key: self._kept[key].value for key in keys if key in self._kept}
            return {key: item[1] for key, item in known.items() if item and item[0] == stamps[key]}

        if len(indexes := kept()) == len(keys):
            return indexes
        with self._reading_indexes:
            indexes = kept()
            new = [key for key in keys if key not in indexes]
            for key, data in zip(new, self._store.fetch([(key, *self._index_range) for key in new]), strict=True):
                indexes[key] = None if data is None else self._index(key, data)
                if key not in self._kept:
                    self._kept[key] = Handle(tuple, DECODED, self._index_bytes)
                self._kept[key].set((stamps[key], indexes[key]))
        return indexes

    def _pieces(self, cells: Sequence[Cell]) -> dict[int, Piece]:
        """Where each cell that was written lies, by its place in `cells`."""
        shards, within = np.divmod(np.array(cells, np.int64), np.array(self._per_shard, np.int64))
        keys = [self._key(tuple(shard)) for shard in shards.tolist()]
        indexes, pieces = self._indexes(list(dict.fromkeys(keys))), dict[int, Piece]()
        for place, (key, cell) in enumerate(zip(keys, within.tolist(), strict=True)):
            start, size = (_ABSENT, _ABSENT) if (index := indexes[key]) is None else index[tuple(cell)].tolist()
            if (start, size) != (_ABSENT, _ABSENT):
                pieces[place] = (key, start, start + size)
        return pieces

    def _fetch(self, cells: Sequence[Cell]) -> list[Any]:
        pieces = self._pieces(cells)
        # A shard that vanishes after its index was read is damage, not an unwritten chunk.
        found = {
            place: data or b"" for place, data in zip(pieces, self._store.fetch(list(pieces.values())), strict=True)
        }
        return [found.get(place) for place in range(len(cells))]

    def _add_chunks(self, cells: Sequence[Cell], needs: Needs) -> None:
        self._store.add_needs(list(self._pieces(cells).values()), self._chunk_bytes, needs)

    def close(self) -> None:
        for handle in list(self._kept.values()):
            handle.close()
