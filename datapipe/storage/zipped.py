"""The members of a zip file, read by offset so that threads and processes share no file position."""

import struct
import zipfile
import zlib
from typing import Any

import deflate

from datapipe.errors import DataError
from datapipe.limits import check_decoded_size
from datapipe.storage.location import Blob

_LOCAL_HEADER = struct.Struct("<4s22xHH")


class ZipMembers:
    def __init__(self, blob: Blob) -> None:
        self.blob = blob
        with blob.file() as file, zipfile.ZipFile(file) as archive:
            # Of two members with one name the later counts, which is how a zip file is updated.
            self.members = {member.filename: member for member in archive.infolist() if not member.is_dir()}

    def is_stored(self, name: str) -> bool:
        return self.members[name].compress_type == zipfile.ZIP_STORED and not self.members[name].flag_bits & 1

    def offset(self, name: str) -> int:
        """Where the member's bytes begin in the file."""
        start = self.members[name].header_offset
        signature, name_length, extra_length = _LOCAL_HEADER.unpack(self.blob.read(start, start + _LOCAL_HEADER.size))
        if signature != b"PK\x03\x04":
            raise self._damaged(name, "has no header")
        return start + _LOCAL_HEADER.size + name_length + extra_length

    def head(self, name: str, length: int) -> bytes:
        """The member's first `length` bytes, or all if it is shorter."""
        member = self.members[name]
        if member.compress_type != zipfile.ZIP_DEFLATED:
            return bytes(self._raw(name, length) if self.is_stored(name) else self.read(name)[:length])
        return zlib.decompressobj(-zlib.MAX_WBITS).decompress(self._raw(name, 2 * length + 1024), length)

    def read(self, name: str) -> Any:
        """The whole member, checked against its CRC."""
        member = self.members[name]
        check_decoded_size(member.file_size, f"member {name!r}")
        if self.is_stored(name):
            data = self._raw(name, member.file_size)
        elif member.compress_type == zipfile.ZIP_DEFLATED and not member.flag_bits & 1:
            try:
                data = deflate.deflate_decompress(self._raw(name, member.compress_size), member.file_size)
            except deflate.DeflateError as error:
                raise self._damaged(name, "does not decompress") from error
        else:
            with self.blob.file() as file, zipfile.ZipFile(file) as archive:
                data = archive.read(name)
        if len(data) != member.file_size or deflate.crc32(data) != member.CRC:
            raise self._damaged(name, "fails its checksum")
        return data

    def _raw(self, name: str, length: int) -> Any:
        start = self.offset(name)
        return self.blob.read(start, start + min(length, self.members[name].compress_size))

    def _damaged(self, name: str, fault: str) -> DataError:
        return DataError(f"{self.blob.location}: member {name!r} {fault}. The file is damaged: copy or write it again.")
