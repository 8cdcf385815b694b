"""HDF5 files: the walk over their groups. `hdf5_arrays` reads the datasets."""

from collections.abc import Collection
from typing import Any

import h5py
import numpy as np

from datapipe.arrays import ArrayReader, Format, Location, Source
from datapipe.base.limits import check_tree
from datapipe.readers.hdf5.arrays import HDF5File, as_array
from datapipe.readers.hdf5.twins import as_twin, remember

_SCALE_BOOKKEEPING = {"CLASS", "NAME", "DIMENSION_LIST", "DIMENSION_LABELS", "REFERENCE_LIST"}
_OUT_OF_REACH = "links to another file, which HDF5 can't reach at a URL. Copy the files to a disk"


class HDF5Format(Format):
    """HDF5 files, plugin filters included."""

    origin_type = Location
    extensions = (".h5", ".hdf5", ".hdf", ".he5")
    signatures = (b"\x89HDF\r\n\x1a\n",)

    def open(self, origin: Location) -> Source:
        return open_hdf5(origin)


class HDF5Reader(ArrayReader, format=HDF5Format()):
    """Reads HDF5 files, plugin filters included. The options are `ArrayReader`'s."""


def open_hdf5(location: Location, skip: Collection[str] = ()) -> Source:
    """Describe the file, apart from the groups and datasets at the paths `skip`."""
    blob = location.blob()
    if not skip and (twin := as_twin(blob)):
        return twin
    if location.waits and not blob.is_locked():  # Only HDF5 knows whether a writer's lock keeps readers out.
        source = _described(file := HDF5File(blob, skip, by_name=False))
        if location.remote or not file.links_out:
            return source
    return _described(HDF5File(blob, skip, by_name=True))


def _described(file: HDF5File) -> Source:
    source = Source(resources=[file])
    try:
        _add_group(file, file.open(), "", (), source)
        if not file.skipped and not file.links_out:
            remember(file.blob, source)
    finally:
        # Most reads go by offset, and an open file would lock writers out.
        file.close()
    return source


def _add_group(file: HDF5File, group: h5py.Group, prefix: str, parents: tuple[Any, ...], source: Source) -> None:
    source.attrs.update((prefix + name, value) for name, value in _attributes(group, prefix, source).items())
    parents = (*parents, group.id)
    for name in group:
        path = prefix + (name if isinstance(name, str) else name.decode(errors="replace"))
        if path in file.skipped:
            continue
        file.nodes += 1
        check_tree(path, file.nodes)
        try:
            node = group[name]
        except (KeyError, RuntimeError, OSError):
            link = group.get(name, getlink=True)
            file.links_out = True  # A soft link may lead through an external one.
            if isinstance(link, h5py.ExternalLink) and not file.by_name:
                source.broken[path] = _OUT_OF_REACH
            elif isinstance(link, h5py.ExternalLink):
                source.broken[path] = f"links to {link.filename}, which can't be opened. Restore that file"
            elif isinstance(link, h5py.SoftLink):
                source.left_out[path] = f"a link to {link.path}, which leads nowhere"
            else:
                raise
            continue
        file.links_out |= node.id.fileno != group.id.fileno
        if not file.by_name and node.id.fileno != group.id.fileno:
            # Given a file object, HDF5 opens that same object for whichever file a link names.
            source.broken[path] = _OUT_OF_REACH
        elif isinstance(node, h5py.Dataset):
            _add_dataset(file, node, path, source)
        elif not isinstance(node, h5py.Group):
            source.left_out[path] = "a named type"
        elif node.id in parents:
            source.left_out[path] = "a link back to a group that contains it"
        else:
            _add_group(file, node, f"{path}/", parents, source)


def _add_dataset(file: HDF5File, dataset: h5py.Dataset, path: str, source: Source) -> None:
    try:
        dtype = dataset.dtype
    except TypeError as error:
        source.left_out[path] = f"NumPy has no such dtype ({error})"
        return
    if dataset.shape is None:
        source.left_out[path] = "it has no shape"
    elif dtype.kind == "O" and h5py.check_string_dtype(dtype) is None:
        source.left_out[path] = "it holds references, or rows of varying length"
    else:
        attrs = _attributes(dataset, f"{path}@", source)
        dims = _dimension_names(dataset, attrs)
        if attrs.get("CLASS") == "DIMENSION_SCALE" or "DIMENSION_LIST" in attrs or "DIMENSION_LABELS" in attrs:
            # A scale's NAME stays: NetCDF-4 marks with it the dimensions that have no values.
            attrs = {name: value for name, value in attrs.items() if name == "NAME" or name not in _SCALE_BOOKKEEPING}
        source.arrays[path] = as_array(file, dataset, path, dims=dims, attrs=attrs)


def _attributes(node: Any, prefix: str, source: Source) -> dict[str, Any]:
    attrs: dict[str, Any] = {}
    for name in node.attrs if h5py.h5a.get_num_attrs(node.id) else ():
        try:
            value = None if name in ("DIMENSION_LIST", "REFERENCE_LIST") else node.attrs[name]
        except (OSError, TypeError) as error:
            source.left_out[f"{prefix}{name}"] = f"an attribute that h5py can't read ({error})"
            continue
        if isinstance(value, h5py.Empty):
            value = "" if value.dtype.kind in "SO" else None
        attrs[name] = value.decode(errors="replace") if isinstance(value, bytes | np.bytes_) else value
    return attrs


def _dimension_names(dataset: h5py.Dataset, attrs: dict[str, Any]) -> list[str | None] | None:
    if attrs.get("CLASS") == "DIMENSION_SCALE" and dataset.ndim == 1:
        return [dataset.name.rpartition("/")[2]]
    if "DIMENSION_LIST" not in attrs and "DIMENSION_LABELS" not in attrs:
        return None
    return [dim[0].name.rpartition("/")[2] if len(dim) else dim.label or None for dim in dataset.dims]
