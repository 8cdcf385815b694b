"""Deflate streams, through libdeflate where it serves: it is the quicker, and releases the GIL."""

import contextlib
import gzip
import io
import zlib
from typing import Any

import deflate

_QUICK = {"raw": deflate.deflate_decompress, "zlib": deflate.zlib_decompress, "gzip": deflate.gzip_decompress}
_QUICK_BELOW = 1 << 32
"""The `deflate` package takes a size modulo this."""


def inflate(wrapper: str, data: Any, size: int) -> Any:
    """The content of a "raw", "zlib" or "gzip" stream. It is a ValueError if that is damaged or over `size` bytes."""
    content: Any
    if size < _QUICK_BELOW:
        with contextlib.suppress(deflate.DeflateError):
            content = _QUICK[wrapper](data, size)
            # Of a gzip stream with several members, this is only the first.
            if len(content) == size or wrapper != "gzip":
                return content
    try:
        if wrapper == "gzip":
            content, ended = gzip.GzipFile(fileobj=io.BytesIO(data)).read(size + 1), True
        else:
            stream = zlib.decompressobj(zlib.MAX_WBITS if wrapper == "zlib" else -zlib.MAX_WBITS)
            content, ended = stream.decompress(data, size + 1), stream.eof
    except (zlib.error, gzip.BadGzipFile, EOFError) as error:
        raise ValueError(f"it does not inflate: {error}") from error
    if len(content) > size or not ended:
        raise ValueError(f"it does not end within {size:,} bytes")
    return content
