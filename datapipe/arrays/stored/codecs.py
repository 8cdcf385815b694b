"""The common chunk codecs, through libraries that release the GIL."""

import struct
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import zstandard

from datapipe.base.inflating import inflate
from datapipe.base.options import one_of

_BLOSC_SIZES = struct.Struct("<4xI4xI")
_BLOSC_STORED = struct.Struct("<4B5I")
"""Two versions, flags, element size; bytes in all, in a block and in the frame; the block's offset and its bytes."""
_BLOSC_SHUFFLED_UNSPLIT = 0x11
_BLOSC_BLOCK_SIZES = range(1 << 10, 1 << 28)
_JOINED_UP_TO = 1 << 16
_UNWRITTEN = np.frombuffer(b"\x9d\x1c\xe7unwritten\x03\xb8\x5a\xf1", np.uint8)
_local = threading.local()


def _declares(frame: Any, size: int) -> bool:
    try:
        return zstandard.frame_content_size(frame) == size
    except zstandard.ZstdError:
        return False


def _zstd(data: Any, out: np.ndarray) -> int:
    from numcodecs import zstd

    # Its build is a fifth faster, but it does not say how much it wrote.
    if _declares(data, len(out)):
        zstd.decompress(data, out)
        return len(out)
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
COMPRESSORS = frozenset([*_FILLING, "zlib", "gzip"])


def _unshuffle(planes: np.ndarray, out: np.ndarray) -> None:
    from numcodecs import blosc

    width, size = len(planes), planes.size
    if size not in _BLOSC_BLOCK_SIZES or width > 255:
        out.reshape(-1, width)[...] = planes.T
        return
    # Blosc has the only vectorised unshuffle at hand, so dress the bytes as a frame of one uncompressed block.
    head = _BLOSC_STORED.size
    header = _BLOSC_STORED.pack(2, 1, _BLOSC_SHUFFLED_UNSPLIT, width, size, size, head + size, head - 4, size)
    blosc.decompress(b"".join([header, planes.data]), out)


def checked(data: Any) -> Any:
    """`data` without its trailing CRC-32C."""
    import google_crc32c

    body = bytes(data[:-4])
    if len(data) < 4 or google_crc32c.value(body) != int.from_bytes(data[-4:], "little"):
        raise ValueError("it fails its checksum")
    return body


@dataclass(frozen=True)
class Codec:
    """Bytes that were shuffled in elements of `shuffle` bytes, then compressed, then given a CRC-32C; each optional.

    The compressor is "zstd", "blosc", "zlib" or "gzip".
    """

    compressor: str | None = None
    shuffle: int = 1
    checksum: bool = False

    def __post_init__(self) -> None:
        if self.compressor is not None and self.compressor not in COMPRESSORS:
            one_of("compressor", self.compressor, sorted(COMPRESSORS))

    def decode_rows(self, chunks: Sequence[Any], rows: np.ndarray) -> bool:
        """Try to decode each chunk into its row in one call, as giving up the GIL costs more than a small chunk does.

        False leaves it to `decode`, which also tells what is wrong with a chunk.
        """
        from numcodecs import zstd

        size = rows.shape[1]
        if self != Codec("zstd") or not len(_UNWRITTEN) <= size <= _JOINED_UP_TO:
            return False
        if not all(isinstance(chunk, bytes | memoryview) and _declares(chunk, size) for chunk in chunks):
            return False
        # A truncated frame could swallow the next one, which shows as an end that was never reached.
        end = rows[-1, -len(_UNWRITTEN) :]
        end[:] = _UNWRITTEN
        try:
            zstd.decompress(b"".join(chunks), rows)
        except (RuntimeError, ValueError):
            return False
        return end.tobytes() != _UNWRITTEN.tobytes()

    def decode(self, data: Any, size: int, out: np.ndarray | None = None) -> np.ndarray:
        """Exactly `size` bytes, as a flat uint8 array: `out`, if it is given."""
        if self.checksum:
            data = checked(data)
        if self.compressor in _FILLING:
            plain = out if out is not None and self.shuffle == 1 else np.empty(size, np.uint8)
            length = _FILLING[self.compressor](data, plain)
        else:
            plain = np.frombuffer(inflate(self.compressor, data, size) if self.compressor else data, np.uint8)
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
