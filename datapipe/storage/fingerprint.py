"""Telling whether a reader's files have changed, without reading them."""

import hashlib
from collections.abc import Iterable, Iterator

from datapipe.storage.location import Location, Origin


def fingerprint(origins: Iterable[Origin]) -> str:
    """A digest of the names, sizes and times of change of these files, and of all files in these folders.

    For a URL it covers only the name, and for an origin that is no path, the name and the stamp.
    """
    digest = hashlib.sha256()
    for origin in origins:
        if not isinstance(origin, Location):
            digest.update(ascii((str(origin), origin.stamp())).encode())
            continue
        for file in _files(origin):
            stamp = file.stamp()
            # The inode differs between machines that mount one file system.
            digest.update(ascii((str(file), stamp[:2] if isinstance(stamp, tuple) else None)).encode())
    return digest.hexdigest()


def _files(location: Location) -> Iterator[Location]:
    if location.remote or location.kind() != "folder":
        yield location
        return
    for child, is_folder in sorted(location.children(), key=lambda entry: entry[0].name):
        if child.name.startswith(".z") or not child.name.startswith("."):
            yield from _files(child) if is_folder else [child]
