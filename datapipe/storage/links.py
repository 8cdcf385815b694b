"""The files on which an HDF5 file's values depend: those of its virtual datasets, external links and raw data."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from typing import Any

from datapipe.base.errors import DataError
from datapipe.base.signatures import HDF5
from datapipe.storage.local import LocalLocation
from datapipe.storage.location import Origin
from datapipe.storage.waiting import side_by_side

PREFIX_VARIABLES = ("HDF5_VDS_PREFIX", "HDF5_EXT_PREFIX", "HDF5_EXTFILE_PREFIX")
SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5", ".nc", ".nc4", ".nxs", ".mat")
_STARTS = (0, 512, 1024, 2048)


def hdf5_links(origins: Iterable[Origin]) -> set[str]:
    """Every path at which HDF5 may look, starting from these files, whether or not there is something at it."""
    by_suffix = defaultdict(list)
    for origin in origins:
        if isinstance(origin, LocalLocation):
            by_suffix[os.path.splitext(origin.path)[1].lower()].append(origin)
    # One look settles it for a million pictures.
    files = [file for end, own in by_suffix.items() if end in ("", *SUFFIXES) or _is_hdf5(own[0]) for file in own]
    found, opened = set[str](), {os.path.realpath(file.path) for file in files}
    while files:
        named = set[str]().union(*side_by_side(_named_by, files, waits=files[0].waits))
        new = {os.path.realpath(path): path for path in named if os.path.isfile(path)}
        files = [LocalLocation(os.path.abspath(new[real])) for real in new.keys() - opened]
        found |= named
        opened |= new.keys()
    return found


def _is_hdf5(file: LocalLocation) -> bool:
    with suppress(OSError), open(file.path, "rb") as stream:
        head = stream.read(_STARTS[-1] + len(HDF5))
        return any(head.startswith(HDF5, start) for start in _STARTS)
    return False


def _named_by(file: LocalLocation) -> set[str]:
    if not _is_hdf5(file):
        return set()
    import h5py

    names = set[str]()
    # A file that can't be opened fails, with the reason, when its samples are read.
    with suppress(OSError, DataError), closing(file.blob()) as blob, h5py.File(blob.shared_file(), "r") as opened:
        links: list[tuple[bytes, int]] = []
        opened.id.links.visit(lambda name, info: links.append((name, info.type)), info=True)
        for name, kind in links:
            if kind == h5py.h5l.TYPE_EXTERNAL:
                names.add(os.fsdecode(opened.id.links.get_val(name)[0]))
            elif kind == h5py.h5l.TYPE_HARD and isinstance(node := h5py.h5o.open(opened.id, name), h5py.h5d.DatasetID):
                properties = node.get_create_plist()
                names.update(os.fsdecode(properties.get_external(n)[0]) for n in range(properties.get_external_count()))
                if properties.get_layout() == h5py.h5d.VIRTUAL:
                    names.update(_virtual_sources(properties, file.path))
    return {path for name in names - {"."} for path in _places(name, file.path)}


def _virtual_sources(properties: Any, own: str) -> Iterator[str]:
    """A name with %b stands for numbered files, up to the first that does not exist."""
    for pattern in {properties.get_virtual_filename(number) for number in range(properties.get_virtual_count())}:
        block, pieces = 0, pattern.split("%%")
        while True:
            yield (name := "%".join(piece.replace("%b", str(block)) for piece in pieces))
            if not any("%b" in piece for piece in pieces) or not any(map(os.path.isfile, _places(name, own))):
                break
            block += 1


def _places(name: str, own: str) -> list[str]:
    """A path that HDF5 takes from the working folder stays relative."""
    folder = os.path.dirname(own)
    prefixes = os.pathsep.join(os.environ.get(variable, "") for variable in PREFIX_VARIABLES)
    folders = [*prefixes.replace("${ORIGIN}", folder).split(os.pathsep), folder, os.path.dirname(os.path.realpath(own))]
    relative = os.path.basename(name) if os.path.isabs(name) else name
    return [name, relative, *(os.path.join(place, relative) for place in folders)]
