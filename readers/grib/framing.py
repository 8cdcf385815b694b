"""Where the messages of a GRIB file and their sections lie. The values and bitmaps are skipped."""

import re
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple

from datapipe.base.errors import DataError
from datapipe.base.limits import check_header_size
from datapipe.storage.location import Range

_START = re.compile(rb"GRIB...[\x01\x02]", re.DOTALL)
_END = b"7777"
_FOLLOWS = {0: (1,), 1: (2, 3), 2: (3,), 3: (4,), 4: (5,), 5: (6,), 6: (7,), 7: (2, 3, 4)}
"""The sections that may come after each in GRIB 2. A message has a field for each section 7."""
_OWN_BITMAP, _EARLIER_BITMAP = 0, 254
_COMPLEX, _JPEG = (2, 3), 40
_LONG = 1 << 23
_SEARCHED_AT_ONCE = 1 << 20


class Message(NamedTuple):
    """One field. Of a message that has several, these are the sections that make it a message of its own."""

    ranges: list[Range]
    header: bytes
    """How the bytes of `ranges` begin: all that comes before the packing, the bitmap and the values."""
    grid: bytes
    """The part of the header that defines the grid."""


def messages(file: IO[bytes], size: int) -> Iterator[Message]:
    at = 0
    while (start := _next_start(file, at, size)) is not None:
        cursor = _Cursor(file, start, size)
        yield from (_edition_1 if cursor.number(start + 7, 1) == 1 else _edition_2)(cursor)
        at = cursor.end


def assembled(pieces: Sequence[Any]) -> bytes:
    """The bytes of a message's ranges as a message."""
    if len(pieces) == 1:
        return bytes(pieces[0])
    return b"".join([pieces[0][:8], sum(map(len, pieces)).to_bytes(8), pieces[0][16:], *pieces[1:]])


def blank(header: bytes) -> bytes:
    """A whole message with this header, whose values are all 0 and take no room."""
    if header[7] == 1:
        flags = bytes([header[15] & ~0x40])
        rest = header[7:15] + flags + header[16:] + b"\0\0\x0c\x08" + bytes(8) + _END
        return b"GRIB" + (7 + len(rest)).to_bytes(3) + rest
    packing = b"\0\0\0\x15\x05" + _sections(header)[3][6:10] + bytes(12)
    return assembled([header, packing, b"\0\0\0\x06\x06\xff", b"\0\0\0\x05\x07", _END])


def _sections(message: bytes) -> dict[int, memoryview]:
    """Of GRIB 2 with one field, or of its header."""
    found, at, view = {}, 16, memoryview(message)
    while at < len(message) - 4:
        length = max(5, int.from_bytes(view[at : at + 4]))
        found[view[at + 4]], at = view[at : at + length], at + length
    return found


def check_packing(message: bytes) -> None:
    """GRIB has no checksum, and ecCodes trusts these counts so far that a wrong one ends the process."""
    if message[7] == 1:
        return
    sections = _sections(message)
    if not {5, 7} <= sections.keys():
        raise DataError("its sections are out of place")
    packing, data = sections[5], sections[7][5:]
    count, template = int.from_bytes(packing[5:9]), int.from_bytes(packing[9:11])
    sound = count <= int.from_bytes(sections[3][6:10])
    if template in _COMPLEX and data:
        groups, bits = int.from_bytes(packing[31:35]), [*packing[19:20], *packing[36:37], *packing[46:47]]
        sound &= groups <= max(count, 1) and groups * sum(bits) <= 8 * len(data)
        sound &= max([*bits, *packing[35:36]], default=0) <= 64
    elif template == _JPEG and data[:4] == b"\xff\x4f\xff\x51":
        width, height, *origin = (int.from_bytes(data[at : at + 4]) for at in (8, 12, 16, 20))
        sound &= width * height >= count and not any(origin) and int.from_bytes(data[42:43]) < 32
    if not sound:
        raise DataError("the counts in its packing don't fit its size")


def undated(header: bytes) -> bytes:
    """The header as if it were of 1 January 2001."""
    if header[7] == 1:
        return header[:20] + b"\1\1\1\0\0" + header[25:32] + b"\x15" + header[33:]
    return header[:8] + bytes(8) + header[16:28] + b"\x07\xd1\1\1\0\0\0" + header[35:]


def _next_start(file: IO[bytes], at: int, size: int) -> int | None:
    """Padding and bulletin headers lie between messages. What is left of a damaged message must not pass for them."""
    first, seen, step, ending, other = at, b"", 64, None, False
    while True:
        file.seek(at)
        data = file.read(min(step, size - at))
        seen, at, step = seen[-8:] + data, at + len(data), min(8 * step, _SEARCHED_AT_ONCE)
        found = _START.search(seen)
        junk = seen[: found.start()] if found else seen
        other |= b"BUFR" in junk
        if found or not data or junk[-8:].strip(b"\0"):
            ending = junk.rstrip(b"\0\r\n\x03")[-4:] or ending
        if found or not data:
            break
    start = at - len(seen) + found.start() if found else None
    if ending == _END and not other and (first or found):
        raise DataError(f"a message after byte {first} has lost its start. Copy or write the file again.")
    if not found and first and re.search(rb"GRIB.{0,3}\Z|(\A|\0)G(RI?)?\Z", seen, re.DOTALL):
        raise DataError(f"it ends within the first bytes of a message, at byte {size}. Copy or write the file again.")
    return start


class _Cursor:
    """Reads within one message."""

    def __init__(self, file: IO[bytes], start: int, size: int) -> None:
        self._file, self._size, self.start, self.end = file, size, start, size

    def damaged(self, found: str) -> DataError:
        return DataError(
            f"the message at byte {self.start} {found}. The file is truncated or damaged: copy or write it again."
        )

    def read(self, at: int, count: int) -> bytes:
        check_header_size(count, f"a section of the message at byte {self.start}")
        self._file.seek(at)
        if at + count > self.end or len(data := self._file.read(count)) < count:
            raise self.damaged(f"runs past {'the end of the file' if self.end == self._size else 'its own end'}")
        return data

    def number(self, at: int, width: int) -> int:
        return int.from_bytes(self.read(at, width))

    def set_length(self, length: int) -> None:
        if self.start + length > self._size:
            raise self.damaged(f"has {length} bytes, and the file ends after {self._size - self.start} of them")
        self.end = self.start + length

    def check_end(self, at: int) -> None:
        if at > self.end - 4 or self.read(self.end - 4, 4) != _END:
            raise self.damaged("does not end where it says")


def _edition_1(cursor: _Cursor) -> list[Message]:
    start = cursor.start
    length, flags = cursor.number(start + 4, 3), cursor.number(start + 15, 1)
    grid = at = start + 8 + cursor.number(start + 8, 3)
    if grid < start + 36:
        raise cursor.damaged("has too short a header")
    at += cursor.number(at, 3) if flags & 0x80 else 0
    header = cursor.read(start, at - start)
    at += cursor.number(at, 3) if flags & 0x40 else 0
    values = cursor.number(at, 3)
    if length & _LONG and values < 120:
        # ECMWF counts a long message in units of 120 bytes, and puts the excess in place of the values' length.
        length = (length - _LONG) * 120 - values + 4
    cursor.set_length(length)
    cursor.check_end(at + values)
    # Without a section of its own, a grid is known by its centre and its number.
    return [Message([(start, cursor.end)], header, header[grid - start :] or header[12:15:2])]


def _edition_2(cursor: _Cursor) -> list[Message]:
    cursor.set_length(cursor.number(cursor.start + 8, 8))
    at, number, bitmap, found = cursor.start + 16, 0, None, []
    ranges, headers = {0: (cursor.start, at)}, {0: cursor.read(cursor.start, 16)}
    while at < cursor.end - 4:
        head = cursor.read(at, 6)
        length = int.from_bytes(head[:4])
        if head[4] not in _FOLLOWS[number] or length < (14 if head[4] == 3 else 5):
            raise cursor.damaged(f"has a section {head[4]} of {length} bytes after its section {number}")
        number = head[4]
        ranges[number] = at, at + length
        if number <= 4:
            headers[number] = cursor.read(at, length)
        elif number == 6 and head[5] == _OWN_BITMAP:
            bitmap = ranges[6]
        elif number == 6 and head[5] == _EARLIER_BITMAP:
            if bitmap is None:
                raise cursor.damaged("refers to an earlier bitmap, and has none")
            ranges[6] = bitmap
        elif number == 7:
            pieces = [*(ranges[own] for own in sorted(ranges)), (cursor.end - 4, cursor.end)]
            header = b"".join(headers[own] for own in sorted(headers))
            found.append(Message(_in_runs(pieces), header, headers[3]))
        at += length
    cursor.check_end(at)
    if number != 7:
        raise cursor.damaged(f"stops after its section {number}")
    return found


def _in_runs(pieces: Sequence[Range]) -> list[Range]:
    """Neighbours joined, in the order given: a bitmap may lie before the sections that it follows."""
    runs = [pieces[0]]
    for start, stop in pieces[1:]:
        if start == runs[-1][1]:
            start = runs.pop()[0]
        runs.append((start, stop))
    return runs
