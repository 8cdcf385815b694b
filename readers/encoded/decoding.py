"""From a file's bytes and its extension to a value. Nothing here unpickles."""

import gzip
import io
import json
import math
import struct
import zipfile
from collections.abc import Callable
from typing import Any

import numpy as np

from datapipe.base.errors import DataError, describe
from datapipe.base.limits import check_decoded_size
from datapipe.readers.encoded.images import decode_image
from datapipe.readers.encoded.media import decode_audio, decode_video
from datapipe.readers.numpy import read_header

KINDS = {
    extension: kind
    for kind, extensions in {
        "image": "jpg jpeg jfif png webp bmp gif tif tiff ppm pgm pbm",
        "audio": "wav flac ogg opus mp3 aif aiff",
        "video": "mp4 m4v mov mkv webm avi",
        "npy": "npy",
        "text": "txt text transcript",
        "json": "json jsn",
        "integer": "cls cls2 index inx id",
        "npz": "npz",
        "ten": "ten tb",
    }.items()
    for extension in extensions.split()
}
_TEN_CHUNK = struct.Struct("<8sQ")
_PIECE = 16 << 20


def kind_of(name: str) -> str:
    """One of the values of `KINDS`, or "other", for an extension or a file name. A last ".gz" is looked through."""
    return KINDS.get(name.lower().removesuffix(".gz").rpartition(".")[2], "other")


def decode(data: Any, extension: str) -> Any:
    """An array, a dict of arrays (npz, ten), text or what JSON holds. An unknown extension gives the bytes, as uint8.

    Arrays are writable and share no memory with `data`. Images are as `decode_image` gives them by default.
    """
    kind = kind_of(extension)
    try:
        return _DECODERS[kind](data if kind == "other" else inflated(data, extension))
    except (DataError, ImportError):
        raise
    except Exception as error:
        raise undecodable(extension, error) from error


def undecodable(extension: str, error: Exception) -> DataError:
    return DataError(
        f"it can't be decoded as {extension} ({describe(error)}). It is truncated, damaged or of another format: "
        "write it again."
    )


def inflated(data: Any, extension: str) -> Any:
    """The bytes within the gzip layer, if the extension says that there is one."""
    if not extension.lower().endswith(".gz"):
        return data
    content = bytearray()
    with gzip.GzipFile(fileobj=io.BytesIO(data)) as file:
        while piece := file.read(_PIECE):
            content += piece
            check_decoded_size(len(content), "its content")
    return content


def _npy(data: Any) -> np.ndarray:
    header = read_header(lambda length: bytes(data[:length]))
    if header.dtype.hasobject:
        raise DataError("it holds pickled Python objects, which are never loaded. Save plain numeric arrays.")
    header.check_size(len(data), "the array")
    return header.values(data).astype(header.dtype.newbyteorder("="), order="C")


def _npz(data: Any) -> dict[str, np.ndarray]:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
        check_decoded_size(sum(member.file_size for member in members), "its arrays")
        return {member.filename.removesuffix(".npy"): _npy(archive.read(member)) for member in members}


def _ten(data: Any) -> dict[str, np.ndarray]:
    """WebDataset's tensor lists: for each array a chunk that describes it, then one that holds it."""
    chunks, start = [], 0
    while start < len(data):
        magic, size = _TEN_CHUNK.unpack_from(data, start)
        start += _TEN_CHUNK.size
        if magic != b"~TenBin~" or start + size > len(data):
            raise ValueError(f"no whole chunk at byte {start - _TEN_CHUNK.size}")
        chunks.append(memoryview(data)[start : start + size])
        start += math.ceil(size / 64) * 64
    arrays = {}
    for number, (header, body) in enumerate(zip(chunks[::2], chunks[1::2], strict=True)):
        code, rank = struct.unpack_from("<8s8xQ", header)
        shape = struct.unpack_from(f"<{rank}Q", header, 24)
        arrays[str(number)] = np.frombuffer(body, "<" + code.rstrip(b"\0").decode()).reshape(shape).copy()
    return arrays


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "image": decode_image,
    "audio": lambda data: decode_audio(data)[0],
    "video": decode_video,
    "npy": _npy,
    "npz": _npz,
    "ten": _ten,
    "text": lambda data: str(data, "utf-8-sig"),
    "json": lambda data: json.loads(bytes(data)),
    "integer": lambda data: np.array(int(str(data, "utf-8-sig")), np.int64),
    "other": lambda data: np.frombuffer(data, np.uint8).copy(),
}
