"""The columns of an MDS sample: how they are laid out, and what each encoding means."""

import functools
import io
import itertools
import json
import math
import re
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from datapipe.base.errors import DataError
from datapipe.base.rng import SampleKey
from datapipe.readers.encoded.framing import Framing, check_pixels
from datapipe.readers.encoded.images import decode_image

# An array that carries its dtype does so as the number of bits, plus 1 if signed or 2 if floating.
_CODED_DTYPES = {
    bits + kind: np.dtype(f"<{letter}{bits // 8}")
    for bits in (8, 16, 32, 64)
    for kind, letter in enumerate("uif")
    if (bits, letter) != (8, "f")
}
_DTYPES = {dtype.name: dtype for dtype in _CODED_DTYPES.values()}
_ARRAY = re.compile(r"ndarray(?::|:(\w+)(?::(\d+(?: *, *\d+)*))?)?")
_TEXT: dict[str, Callable[[str], Any]] = {
    "str": str,
    "json": json.loads,
    "str_int": int,
    "str_float": float,
    "str_decimal": str,
}


class StoredColumn(NamedTuple):
    name: str
    encoding: str
    size: int | None
    """Its bytes in every sample, or None if each sample says."""


class Encoding(NamedTuple):
    kind: str
    """One of "numbers", "image" and "text"."""
    decode: Callable[..., Any]
    """It takes the bytes and, for an image, a `Framing` and the sample's key."""


def split(record: Any, columns: Sequence[StoredColumn]) -> dict[str, memoryview]:
    """A sample is the sizes of the columns that have no fixed one, then all the columns."""
    varying = sum(column.size is None for column in columns)
    given = iter(struct.unpack_from(f"<{varying}I", record))
    sizes = [next(given) if column.size is None else column.size for column in columns]
    return dict(zip((column.name for column in columns), _cut(record, 4 * varying, sizes), strict=True))


def _cut(data: Any, start: int, sizes: Sequence[int]) -> list[memoryview]:
    edges, view = list(itertools.accumulate(sizes, initial=start)), memoryview(data)
    if edges[-1] != len(view):
        raise ValueError(f"its parts take {edges[-1]} bytes, and it has {len(view)}")
    return [view[low:high] for low, high in itertools.pairwise(edges)]


@functools.cache
def encoding_named(encoding: str) -> Encoding | None:
    """None for "pkl", and for an encoding that is not known."""
    if encoding in _TEXT:
        return Encoding("text", lambda data: _TEXT[encoding](str(data, "utf-8")))
    if encoding in _IMAGES:
        return Encoding("image", _IMAGES[encoding])
    if encoding == "bytes":
        return Encoding("numbers", lambda data: np.frombuffer(data, np.uint8))
    if (dtype := _DTYPES.get("int64" if encoding == "int" else encoding)) is not None:
        return Encoding("numbers", functools.partial(_array, dtype, ()))
    if (match := _ARRAY.fullmatch(encoding)) and (match[1] is None or match[1] in _DTYPES):
        shape = tuple(map(int, match[2].split(","))) if match[2] else None
        return Encoding("numbers", functools.partial(_array, _DTYPES.get(match[1] or ""), shape))
    return None


def _array(dtype: np.dtype | None, shape: tuple[int, ...] | None, data: Any) -> np.ndarray:
    """What the encoding's name leaves open comes before the values."""
    if dtype is None:
        if data[0] not in _CODED_DTYPES:
            raise ValueError(f"no dtype has the code {data[0]}")
        dtype, data = _CODED_DTYPES[data[0]], data[1:]
    if shape is None:
        axes, width = divmod(data[0], 4)
        shape = struct.unpack_from(f"<{axes}{'BHIQ'[width]}", data, 1)
        data = data[1 + (axes << width) :]
    if math.prod(shape) * dtype.itemsize != len(data):
        raise ValueError(f"{len(data)} bytes do not make a {dtype.name} array of shape {shape}")
    return np.ndarray(shape, dtype, data)


def _pixels(data: Any, framing: Framing, key: SampleKey) -> np.ndarray:
    """A width, a height, one of Pillow's modes and the pixels in that mode."""
    from PIL import Image

    width, height, length = struct.unpack_from("<3I", data)
    check_pixels(height, width)
    mode, pixels = str(data[12 : 12 + length], "ascii"), bytes(data[12 + length :])
    # The palette is not stored, which leaves only the indices. TIFF wraps every mode without loss.
    file = io.BytesIO()
    Image.frombytes("L" if mode == "P" else mode, (width, height), pixels).save(file, "TIFF")
    return decode_image(file.getvalue(), framing, key)


def _several(decode: Callable[..., np.ndarray], skip: int, data: Any, framing: Framing, key: SampleKey) -> np.ndarray:
    (count,) = struct.unpack_from("<I", data, skip)
    sizes = struct.unpack_from(f"<{count}I", data, skip + 4)
    images = [decode(part, framing, key) for part in _cut(data, skip + 4 + 4 * count, sizes)]
    if len({(image.shape, image.dtype) for image in images}) > 1:
        raise DataError("its images differ in size or depth, so they make no tensor. Pass resize=(height, width).")
    return np.stack(images) if images else np.empty((0, 0, 0, 3), np.uint8)


_IMAGES: dict[str, Callable[..., np.ndarray]] = {
    "jpeg": decode_image,
    "png": decode_image,
    "pil": _pixels,
    "jpeg_array": functools.partial(_several, decode_image, 0),
    "jpegarray": functools.partial(_several, decode_image, 0),
    "list[jpeg]": functools.partial(_several, decode_image, 4),
    "list[png]": functools.partial(_several, decode_image, 4),
    "list[pil]": functools.partial(_several, _pixels, 4),
}
