"""Sizes past which a file is refused rather than allowed to exhaust memory or time."""

import os

from datapipe.base.errors import DataError

MAX_GROUP_DEPTH = 64
MAX_NODES = 1_000_000
MAX_HEADER_BYTES = 256 << 20
_DECODED_BYTES = 16 << 30
_VARIABLE = "DATAPIPE_MAX_DECODED_BYTES"


def check_decoded_size(size: int, what: str) -> None:
    """Refuse a sample, chunk or member that would take more than 16 GiB, or what the environment allows."""
    try:
        limit = int(os.environ.get(_VARIABLE, _DECODED_BYTES))
    except ValueError:
        raise DataError(f"{_VARIABLE} must be a whole number of bytes, not {os.environ[_VARIABLE]!r}.") from None
    if size > limit:
        raise DataError(
            f"{what} would take {size:,} bytes, over the limit of {limit:,}. "
            f"If the file is sound, read less of it at a time, or set {_VARIABLE} higher."
        )


def check_header_size(size: int, what: str) -> None:
    if size > MAX_HEADER_BYTES:
        raise DataError(f"{what} is over the limit of {MAX_HEADER_BYTES:,} bytes. It is probably damaged.")


def check_tree(path: str, nodes: int) -> None:
    """Refuse a hierarchy that has reached `path` after `nodes` groups and arrays."""
    if path.count("/") >= MAX_GROUP_DEPTH:
        raise DataError(f"groups nest over {MAX_GROUP_DEPTH} deep, at {path[:80]!r}. Look for a link that loops.")
    if nodes > MAX_NODES:
        raise DataError(f"there are over {MAX_NODES:,} groups and arrays. Split the file, or look for looping links.")
