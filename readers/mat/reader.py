"""MATLAB files. Version 7.3 is HDF5 with the class in an attribute, and `classic` reads the older formats."""

import functools

import numpy as np

from datapipe.arrays import Array, ArrayReader, Format, Location, MemoryArray, Source
from datapipe.arrays.stored.ragged import RaggedArray
from datapipe.arrays.stored.views import MemberArray
from datapipe.base.errors import DataError
from datapipe.base.signatures import refuse_known_format
from datapipe.readers.hdf5.reader import HDF5Format, open_hdf5
from datapipe.readers.mat.classic import open_version_4, open_version_5
from datapipe.readers.mat.values import NUMBERS, add_numbers, add_text, leave_out

_VERSION_5 = {b"\x00\x01IM": "<", b"\x01\x00MI": ">"}


class MatFormat(Format):
    """MATLAB files of any version."""

    origin_type = Location
    extensions = (".mat",)
    signatures = (b"MATLAB 5.0 MAT-file", b"MATLAB 7.3 MAT-file")

    def open(self, origin: Location) -> Source:
        blob = origin.blob()
        head = blob.head(1024)
        if order := _VERSION_5.get(head[124:128]):
            return open_version_5(blob, order)
        if b"\0" in head[:4] and not head.startswith(b"\x1f\x8b"):
            return open_version_4(blob)
        blob.close()
        if head[512:].startswith(HDF5Format.signatures):
            return _from_hdf5(open_hdf5(origin, skip=("#refs#", "#subsystem#")))
        if not head.startswith((b"MATLAB", *HDF5Format.signatures)):
            refuse_known_format(head)
        raise DataError(
            f"it starts with {head[:16]!r}, as no MATLAB file does. Copy it again or, in Octave, save it with -v7. "
            "Plain HDF5 is for HDF5Reader."
        )


class MatReader(ArrayReader, format=MatFormat()):
    """Reads MATLAB files of any version, in MATLAB's axis order. A struct is a group, and chars are metadata.

    The options are `ArrayReader`'s.
    """


def _from_hdf5(stored: Source) -> Source:
    source = Source(broken=stored.broken, resources=stored.resources)
    for name, kind in stored.attrs.items():
        group, _, attribute = name.rpartition("/")
        if attribute == "MATLAB_class" and kind != "struct" and _is_visible(group, source):
            leave_out(source, group, "sparse" if f"{group}/MATLAB_sparse" in stored.attrs else kind)
    for path in stored.left_out:
        if "@" not in path and not path.endswith("/MATLAB_fields") and _is_visible(path, source):
            source.left_out[path] = "a cell array, or a field of an array of structs; in MATLAB, stack it with cat"
    for path, array in stored.arrays.items():
        if _is_visible(path, source) and not isinstance(array, RaggedArray):
            _add(source, path, array)
    return source


def _is_visible(path: str, source: Source) -> bool:
    """Whether it is more than a part of something left out."""
    parts = path.split("/")
    return path[:1] != "#" and not any("/".join(parts[:depth]) in source.left_out for depth in range(1, len(parts)))


def _add(source: Source, path: str, array: Array) -> None:
    attrs, array.attrs = array.attrs, {}
    parts: list[Array] = (
        [MemberArray(array, name) for name in ("real", "imag")] if array.dtype.names == ("real", "imag") else [array]
    )
    # Programs other than MATLAB may leave out the class.
    own = next((kind for kind, dtype in NUMBERS.items() if dtype == parts[0].dtype), "object")
    kind = attrs.get("MATLAB_class", own)
    if attrs.get("MATLAB_empty") and (kind in NUMBERS or kind == "char"):
        # The dataset holds the shape.
        parts = [MemoryArray(np.broadcast_to(np.zeros((), NUMBERS.get(kind)), array.load().ravel()[::-1].tolist()))]
    if kind in NUMBERS:
        add_numbers(source, path, kind, parts[0], functools.partial(parts.__getitem__, 1) if parts[1:] else None)
    elif kind == "char":
        add_text(source, path, parts[0].load().T)
    else:
        leave_out(source, path, kind)
