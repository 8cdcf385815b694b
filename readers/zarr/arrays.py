"""Zarr arrays. zarr-python costs a millisecond a call, so the common codecs are decoded without it."""

import base64
import contextlib
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from datapipe.arrays import Array, Codec
from datapipe.arrays.stored.chunked import Cell
from datapipe.arrays.stored.codecs import COMPRESSORS
from datapipe.base.errors import DataError
from datapipe.base.memory import TORCH_DTYPES, is_numeric
from datapipe.readers.zarr.chunks import Chunks, ShardedChunks
from datapipe.readers.zarr.stores import Store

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
            array = ShardedChunks(store, keys, outer, sharding, *arguments, **description)
        else:
            array = Chunks(store, keys, *arguments, **description)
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
