"""The common chunk codecs, through libraries that release the GIL."""

import struct
import threading
from dataclasses import dataclass
from typing import Any

import deflate
import numpy as np
import zstandard

_BLOSC_SIZES = struct.Struct("<4xI4xI")
_local = threading.local()


def _zstd(data: Any, out: np.ndarray) -> int:
    try:
        context = _local.zstd
    except AttributeError:
        context = _local.zstd = zstandard.ZstdDecompressor()
    reader = context.stream_reader(data, read_across_frames=True)
    return reader.readinto(out) + len(reader.read(1))


def _blosc(data: Any, out: np.ndarray) -> int:
    from numcodecs import blosc

    size, stored = _BLOSC_SIZES.unpack_from(data)
    # The C library trusts its header, and would read past the end of a truncated chunk.
    if stored > len(data):
        raise ValueError(f"its header promises {stored} bytes, and it has {len(data)}")
    if size == len(out):
        blosc.decompress(data, out)
    return size


_FILLING = {"zstd": _zstd, "blosc": _blosc}
_RETURNING = {"zlib": deflate.zlib_decompress, "gzip": deflate.gzip_decompress}
COMPRESSORS = frozenset(_FILLING | _RETURNING)


def _unshuffle(planes: np.ndarray, out: np.ndarray) -> None:
    if len(planes) not in (2, 4):
        out.reshape(-1, len(planes))[...] = planes.T
        return
    # NumPy vectorises shifts of whole words, but not strided copies of bytes.
    words = out.view(f"<u{len(planes)}")
    words[:] = planes[-1]
    for plane in planes[-2::-1]:
        words <<= 8
        words |= plane


def checked(data: Any) -> Any:
    """`data` without its trailing CRC-32C."""
    import google_crc32c

    body = bytes(data[:-4])
    if len(data) < 4 or google_crc32c.value(body) != int.from_bytes(data[-4:], "little"):
        raise ValueError("it fails its checksum")
    return body


@dataclass(frozen=True)
class Codec:
    """Bytes that were shuffled in elements of `shuffle` bytes, then compressed, then given a CRC-32C; each optional."""

    compressor: str | None = None
    shuffle: int = 1
    checksum: bool = False

    def decode(self, data: Any, size: int, out: np.ndarray | None = None) -> np.ndarray:
        """Exactly `size` bytes, as a flat uint8 array: `out`, if it is given."""
        if self.checksum:
            data = checked(data)
        if self.compressor in _FILLING:
            plain = out if out is not None and self.shuffle == 1 else np.empty(size, np.uint8)
            length = _FILLING[self.compressor](data, plain)
        else:
            plain = np.frombuffer(_RETURNING[self.compressor](data, size) if self.compressor else data, np.uint8)
            length = len(plain)
        if length != size:
            raise ValueError(f"it does not hold the {size} bytes that its shape needs")
        if self.shuffle > 1:
            out = np.empty(size, np.uint8) if out is None else out
            _unshuffle(plain.reshape(self.shuffle, -1), out)
        elif out is None:
            return plain
        elif out is not plain:
            out[:] = plain
        return out
