"""HDF5 datasets. h5py holds one lock for the process, so where it can it only tells where the bytes are."""

import contextlib
import functools
import itertools
import math
import os
from collections.abc import Collection, Sequence
from typing import Any

import h5py
import numpy as np

from datapipe.arrays import Array, Blob, ChunkedArray, Codec, ContiguousArray
from datapipe.arrays.source import Selection
from datapipe.arrays.stored.chunked import Cell
from datapipe.base.errors import DataError
from datapipe.base.locks import ForkSafeLock
from datapipe.base.memory import is_numeric
from datapipe.storage.fetching import Needs
from datapipe.storage.handles import Handle

_SHUFFLE = 2
_COMPRESSORS = {1: "zlib", 32001: "blosc", 32015: "zstd"}
_FILTER_NAMES = {1: "gzip", 2: "shuffle", 3: "fletcher32", 32000: "lzf", 32001: "blosc", 32015: "zstd"}
_MAX_LISTED_CHUNKS = 1 << 18
_LISTING, _REGISTERING = ForkSafeLock(), ForkSafeLock()


@functools.cache
def _register_plugin_filters() -> None:
    import hdf5plugin

    # Importing it is not enough: netCDF4 points HDF5 at its own plugins, which were built for another HDF5.
    for name in hdf5plugin.FILTERS:
        with contextlib.suppress(RuntimeError):  # The program has a dataset open that uses the filter.
            hdf5plugin.register(name, force=True)


def _open(blob: Blob, by_name: bool) -> tuple[h5py.File, dict[str, h5py.Dataset]]:
    with _REGISTERING:
        _register_plugin_filters()
    return h5py.File(str(blob.location) if by_name else blob.shared_file(), "r"), {}


class HDF5File:
    """Opened `by_name`, HDF5 can reach the other files that it names, but waits for the storage with its lock held."""

    def __init__(self, blob: Blob, skipped: Collection[str] = (), *, by_name: bool) -> None:
        self.blob, self.skipped, self.by_name = blob, skipped, by_name
        self.nodes, self.links_out = 0, False
        self._handle = Handle(functools.partial(_open, self.blob, by_name))

    def open(self) -> h5py.File:
        return self._handle.get()[0]

    def dataset(self, path: str) -> h5py.Dataset:
        file, datasets = self._handle.get()
        if path not in datasets:
            datasets[path] = file[path]
        return datasets[path]

    def release(self) -> None:
        """Close the library's handle, but not the one that reads by offset."""
        self._handle.close()

    def close(self) -> None:
        self._handle.close()
        self.blob.close()


def as_array(file: HDF5File, dataset: h5py.Dataset, path: str, **description: Any) -> Array:
    properties = dataset.id.get_create_plist()
    layout, dtype, shape = properties.get_layout(), dataset.dtype, dataset.shape
    filters = [properties.get_filter(number) for number in range(properties.get_nfilters())]
    codes = [code for code, *_ in filters]
    names = [_FILTER_NAMES.get(code) or name.decode(errors="replace").split(" ")[0] for code, _, _, name in filters]
    description["compression"] = "+".join(names) or None
    # The bytes mean what NumPy thinks only if the file's type is the plain one: not, say, 12 bits within 16.
    plain = is_numeric(dtype) and dataset.id.get_type() == h5py.h5t.py_create(dtype, logical=True)
    if plain and math.prod(shape) and dataset.id.fileno == file.open().id.fileno:
        stored = np.dtype(dtype.str)
        if layout == h5py.h5d.CONTIGUOUS and not properties.get_external_count():
            if dataset.id.get_storage_size() == math.prod(shape) * dtype.itemsize:
                return ContiguousArray(file.blob, dataset.id.get_offset(), shape, stored, **description)
        elif layout == h5py.h5d.CHUNKED:
            shuffled = codes[:1] == [_SHUFFLE] and tuple(filters[0][2]) == (dtype.itemsize,)
            rest = codes[shuffled:]
            if len(rest) <= 1 and set(rest) <= _COMPRESSORS.keys():
                codec = Codec(_COMPRESSORS[rest[0]] if rest else None, dtype.itemsize if shuffled else 1)
                fill = 0 if properties.fill_value_defined() == h5py.h5d.FILL_VALUE_UNDEFINED else dataset.fillvalue
                arguments = (shape, stored, dataset.chunks, codec, fill)
                return _DirectChunks(file, path, dataset.maxshape, *arguments, **description)
    if layout == h5py.h5d.VIRTUAL or properties.get_external_count():
        file.links_out = True
        return _BorrowedArray(file, path, shape, dtype, **description)
    return _LibraryArray(file, path, shape, dtype, chunks=dataset.chunks, **description)


class _LibraryArray(Array):
    """Any dataset, through h5py."""

    def __init__(self, file: HDF5File, path: str, shape: tuple[int, ...], dtype: np.dtype, **description: Any) -> None:
        # h5py shows a dtype that is itself an array as trailing axes.
        super().__init__(shape + dtype.shape, dtype.base, **description)
        self._file, self._path, self._stored_axes = file, path, len(shape)

    def read(self, selection: Selection, out: np.ndarray) -> None:
        dataset = self._file.dataset(self._path)
        outer, inner = selection[: self._stored_axes], selection[self._stored_axes :]
        axis = next((axis for axis, rows in enumerate(outer) if isinstance(rows, np.ndarray)), None)
        if axis is None:
            out[...] = np.asarray(dataset[outer], dtype=self.dtype if self.dtype.kind == "O" else None)[(..., *inner)]
            return
        # h5py takes a list of rows very slowly, so read the spans that they lie in.
        rows, before = outer[axis], (slice(None),) * axis
        spans = rows // (self.chunks[axis] if self.chunks else 1 << 16)
        for low, high in itertools.pairwise([0, *(np.flatnonzero(np.diff(spans)) + 1).tolist(), len(rows)]):
            values = dataset[(*outer[:axis], slice(rows[low], rows[high - 1] + 1), *outer[axis + 1 :])]
            out[(*before, slice(low, high))] = values[(..., *inner)].take(rows[low:high] - rows[low], axis)


class _BorrowedArray(_LibraryArray):
    """Values that other files hold. HDF5 silently fills in for an absent source or a short raw file, so look first."""

    _checked: Any = None

    def read(self, selection: Selection, out: np.ndarray) -> None:
        dataset = self._file.dataset(self._path)
        if self._checked != hash(dataset.id):
            if not self._file.by_name:
                raise DataError("its values lie in other files, which HDF5 can't reach at a URL. Copy them to a disk.")
            _check_sources(dataset, set())
            self._checked = hash(dataset.id)
        super().read(selection, out)

    def close(self) -> None:
        self._checked = None


def _check_raw_files(dataset: h5py.Dataset) -> None:
    prefix, left = os.fsdecode(dataset.id.get_access_plist().get_efile_prefix()), dataset.nbytes
    for name, offset, room in dataset.external or ():
        path, size = os.path.abspath(os.path.join(prefix, name)), min(room, left)
        left -= size
        if size and not os.path.exists(path):
            raise DataError(
                f"its values lie in {path}, which is missing. Restore that file or, if it is beside the HDF5 file, "
                "start Python with HDF5_EXTFILE_PREFIX='${ORIGIN}'."
            )
        if size and os.path.getsize(path) < offset + size:
            raise DataError(f"its values lie in {path}, which ends before byte {offset + size:,}. Copy it again.")


def _check_sources(dataset: h5py.Dataset, seen: set[tuple[str, str]]) -> None:
    if not dataset.is_virtual:
        return _check_raw_files(dataset)
    own = dataset.file.filename
    folder = os.path.dirname(own)
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", folder).split(os.pathsep)
    for name, inner in sorted({(source.file_name, source.dset_name) for source in dataset.virtual_sources()}):
        name, inner = (text.replace("%b", "0").replace("%%", "%") for text in (name, inner))
        relative = os.path.basename(name) if os.path.isabs(name) else name
        tries = [name] if os.path.isabs(name) else []
        tries += [os.path.join(place, relative) for place in [*filter(None, prefixes), folder, ""]]
        found = own if name == "." else next(filter(os.path.exists, tries), None)
        if found is None:
            raise DataError(f"it is a virtual dataset, and its source file {name} is missing. Restore that file.")
        if (key := (os.path.realpath(found), inner)) in seen:
            continue
        seen.add(key)
        with h5py.File(found, "r") as source:
            if inner not in source:
                raise DataError(f"it is a virtual dataset, and its source {found} has no dataset {inner!r}.")
            _check_sources(source[inner], seen)


class _DirectChunks(ChunkedArray):
    def __init__(
        self, file: HDF5File, path: str, limits: tuple[int | None, ...], *args: Any, **description: Any
    ) -> None:
        super().__init__(*args, **description)
        self._file, self._path = file, path
        self._table: np.ndarray | None = None
        # Some HDF5 versions leave a user block out of chunk addresses, and listing very many chunks delays the start.
        self._listable = not file.open().userblock_size and math.prod(self.grid) <= _MAX_LISTED_CHUNKS
        # In the format of HDF5 1.10, chunks are listed at the wrong places if only a later axis is unlimited.
        self._listable &= limits[0] is None or limits.count(None) != 1
        # A writer may leave the chunks that overhang these axes unfiltered, and no filter mask says so.
        filtered = self._filtered = self._codec != Codec()
        self._uneven = [axis for axis, chunk in enumerate(self.chunks) if filtered and self.shape[axis] % chunk]

    def _listed(self) -> np.ndarray:
        """The offset, size and filter mask of every chunk. An unwritten one has size 0."""
        with _LISTING:
            if self._table is None:
                found: list[Any] = []
                self._file.dataset(self._path).id.chunk_iter(found.append)
                self._file.release()
                table = np.zeros((*self.grid, 3), np.int64)
                if found:
                    cells = np.array([chunk.chunk_offset for chunk in found], np.int64) // self.chunks
                    table[tuple(cells.T)] = [(chunk.byte_offset, chunk.size, chunk.filter_mask) for chunk in found]
                for axis in self._uneven:
                    edge = np.moveaxis(table, axis, 0)[-1]
                    edge[..., 2] |= edge[..., 1] == self._chunk_bytes
                self._table = table
            return self._table

    def _entries(self, cells: Sequence[Cell]) -> list[list[int]]:
        table = self._listed() if self._table is None else self._table
        return table[tuple(zip(*cells, strict=True))].tolist()

    def _add_chunks(self, cells: Sequence[Cell], needs: Needs) -> None:
        if self._listable:
            entries = self._entries(cells)
            needs.add_ranges(self._file.blob, [(at, at + size) for at, size, mask in entries if size and not mask])

    def _fetch(self, cells: Sequence[Cell]) -> list[Any]:
        if not self._listable:
            return [self._looked_up(cell) for cell in cells]
        entries = self._entries(cells)
        stored = iter(self._stored_bytes([(at, at + size) for at, size, mask in entries if size and not mask]))
        pairs = zip(cells, entries, strict=True)
        return [self._by_library(cell) if mask else next(stored) if size else None for cell, (_, size, mask) in pairs]

    def _stored_bytes(self, ranges: list[tuple[int, int]]) -> list[Any]:
        """Of a chunk that needs no decoding, a map gives just the part that is wanted."""
        blob = self._file.blob
        if self._filtered or not ranges or (mapped := blob.mapped()) is None:
            return blob.read_many(ranges)
        blob.check_range(*max(ranges))
        view = memoryview(mapped)
        return [view[start:stop] for start, stop in ranges]

    def _looked_up(self, cell: Cell) -> Any:
        corner = tuple(number * chunk for number, chunk in zip(cell, self.chunks, strict=True))
        try:
            # Without a buffer, h5py allocates an arbitrary size for a dataset that has no chunks yet.
            mask, data = self._file.dataset(self._path).id.read_direct_chunk(corner, out=bytearray(self._chunk_bytes))
        except (RuntimeError, OSError, ValueError):  # Unwritten, enlarged or damaged: the library knows which.
            return self._by_library(cell)
        bare = len(data) == self._chunk_bytes and any(cell[axis] == self.grid[axis] - 1 for axis in self._uneven)
        return self._by_library(cell) if mask or bare else data

    def _by_library(self, cell: Cell) -> np.ndarray:
        """A chunk for which some filter was skipped, as happens when it would not compress."""
        region = tuple(slice(n * chunk, (n + 1) * chunk) for n, chunk in zip(cell, self.chunks, strict=True))
        values = self._file.dataset(self._path)[region]
        return np.pad(values, [(0, chunk - length) for chunk, length in zip(self.chunks, values.shape, strict=True)])
