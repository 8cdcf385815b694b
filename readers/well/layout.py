"""One file of The Well, as arrays with named dimensions. Flags on each dataset say which axes it stores."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from datapipe.arrays import Array, Source
from datapipe.arrays.boxes import Boxes
from datapipe.arrays.layout.fields import as_text
from datapipe.arrays.source import Read, WholeArray
from datapipe.arrays.stored.views import ArrayView, BroadcastArray
from datapipe.base.errors import DataError, listing
from datapipe.readers.hdf5.trajectories import labelled

_CODES = {"wall": 0, "open": 1, "periodic": 2}
_FLAGS = ("sample_varying", "time_varying", "dim_varying")
_RESERVED = ("time", "grid", "scalars", "boundary_conditions", "boundaries", "input", "target")


def as_trajectories(stored: Source, boundary_masks: bool) -> Source:
    file = _File(stored)
    arrays: dict[str, Array] = {}
    for order in range(3):
        for name in file.names(f"t{order}_fields/field_names"):
            if name in arrays or name in _RESERVED:
                raise DataError(f"the field name {name!r} is taken. Rename it, or read the file with HDF5Reader.")
            arrays[name] = file.field(f"t{order}_fields/{name}", order)
    arrays |= {f"scalars/{name}": file.scalar(f"scalars/{name}") for name in file.names("scalars/field_names")}
    arrays |= {f"grid/{name}": file.coordinate(name) for name in file.spatial} | {"time": file.coordinate("time")}
    if not any("trajectory" in array.dims for array in arrays.values()):
        arrays = {name: _repeated(array, file.lengths["trajectory"]) for name, array in arrays.items()}
    source = Source(arrays, {k: v for k, v in stored.attrs.items() if "/" not in k}, resources=stored.resources)
    _add_boundaries(file, source, boundary_masks)
    for array in source.arrays.values():
        array.attrs = {name: value for name, value in array.attrs.items() if name not in _FLAGS}
    unlisted = dict.fromkeys(sorted(stored.arrays.keys() - file.taken), "not listed in its group's field_names")
    source.left_out |= stored.left_out | stored.broken | unlisted
    return source


def _repeated(array: Array, trajectories: int) -> Array:
    view = BroadcastArray(array, (trajectories, *array.shape), (None, *range(array.ndim)))
    return labelled(view, ("trajectory", *array.dims), "")


class _File:
    def __init__(self, stored: Source) -> None:
        self.stored, self.taken = stored, set[str]()
        self.spatial = self.names("dimensions/spatial_dims")
        if not self.spatial or "n_trajectories" not in stored.attrs:
            raise DataError(
                "it is not in The Well's layout, which has the attributes n_trajectories and dimensions/spatial_dims. "
                f"It holds {listing(stored.arrays, 8)}. Read it with HDF5Reader."
            )
        self.lengths = {name: self.array(f"dimensions/{name}").shape[-1] for name in ("time", *self.spatial)}
        self.lengths["trajectory"] = int(np.ravel(stored.attrs["n_trajectories"])[0])

    def names(self, attribute: str) -> list[str]:
        """An attribute that lists names, or is one bare name."""
        return as_text(np.ravel(self.stored.attrs.get(attribute, [])))

    def array(self, path: str) -> Array:
        if path in self.stored.broken:
            raise DataError(f"{path!r} {self.stored.broken[path]}.")
        if path not in self.stored.arrays:
            raise DataError(f"The Well's layout needs the dataset {path!r}, which is missing. Write the file again.")
        self.taken.add(path)
        return self.stored.arrays[path]

    def shape(self, dims: Sequence[str]) -> tuple[int, ...]:
        return tuple(self.lengths[dim] for dim in dims)

    def coordinate(self, name: str) -> Array:
        path = f"dimensions/{name}"
        array = self.array(path)
        # Writers set time_varying on the time axis itself, so the number of axes is the better guide.
        dims = [*[dim for dim in _leading(array.attrs) if dim != name][: array.ndim - 1], name]
        return self._fitted(path, dims, [True] * len(dims))

    def scalar(self, path: str) -> Array:
        array = self.array(path)
        dims = _leading(array.attrs)
        if array.shape == (*self.shape(dims), 1):
            return labelled(BroadcastArray(array, array.shape[:-1], range(len(dims))), dims, path)
        return self._fitted(path, dims, [True] * len(dims))

    def field(self, path: str, order: int) -> Array:
        attrs = self.array(path).attrs
        leading, spatial = _leading(attrs), np.broadcast_to(attrs.get("dim_varying", True), len(self.spatial))
        return self._fitted(path, [*leading, *self.spatial], [True] * len(leading) + spatial.tolist(), order)

    def _fitted(self, path: str, dims: list[str], varying: list[bool], order: int = 0) -> Array:
        """The dataset with all of `dims` and `order` component axes. An axis that doesn't vary is absent or 1 long."""
        array, side = self.array(path), len(self.spatial)
        full, components = self.shape(dims), (side,) * order
        names = [*dims, *[None] * order]
        if array.shape == full + components:
            return labelled(array, names, path)
        ones = tuple(length if varies else 1 for length, varies in zip(full, varying, strict=True))
        stored: list[tuple[tuple[int, ...], Any]]
        stored = [(ones, range(len(dims))), (tuple(itertools.compress(full, varying)), np.cumsum(varying) - 1)]
        for (shape, places), flat in itertools.product(stored, [False, True][: 1 + (order == 2)]):
            if array.shape == shape + ((side**2,) if flat else components):
                array = _Unflattened(array, side) if flat else array
                axes = [int(place) if varies else None for place, varies in zip(places, varying, strict=True)]
                axes += range(array.ndim - order, array.ndim)
                return labelled(BroadcastArray(array, full + components, axes), names, path)
        flags = {name: np.asarray(array.attrs[name]).tolist() for name in _FLAGS if name in array.attrs}
        raise DataError(
            f"{path!r} has shape {array.shape}, but its flags {flags} call for {ones + components}, along {dims}. "
            "Correct the flags, or read the file with HDF5Reader."
        )


def _leading(flags: Mapping[str, Any]) -> list[str]:
    return [dim for dim, name in [("trajectory", "sample_varying"), ("time", "time_varying")] if flags.get(name)]


class _Unflattened(ArrayView):
    """A last axis of `side` squared, as two axes."""

    def __init__(self, parent: Array, side: int) -> None:
        chunks = parent.chunks and (*parent.chunks[:-1], side, side)
        super().__init__(parent, shape=(*parent.shape[:-1], side, side), dims=None, chunks=chunks)

    def _in_parent(self, boxes: Boxes) -> Boxes:
        return boxes.on_axes([*range(self.parent.ndim - 1), None], self.parent.shape)

    def read_many(self, reads: Sequence[Read]) -> None:
        size = self.parent.shape[-1]
        flat = [((*rows[:-2], slice(0, size)), np.empty((*out.shape[:-2], size), self.dtype)) for rows, out in reads]
        self.parent.read_many(flat)
        for (rows, out), (_, values) in zip(reads, flat, strict=True):
            out[...] = values.reshape(*out.shape[:-2], *self.shape[-2:])[..., rows[-2], rows[-1]]


def _add_boundaries(file: _File, source: Source, with_masks: bool) -> None:
    masks: list[tuple[str, Array]] = []
    for group in [name.removesuffix("/bc_type") for name in file.stored.attrs if name.endswith("/bc_type")]:
        kind, dims = file.names(f"{group}/bc_type")[0].lower(), file.names(f"{group}/associated_dims")
        leading = _leading({name: file.stored.attrs.get(f"{group}/{name}") for name in _FLAGS})
        for part in ["mask", "values"] if f"{group}/values" in file.stored.arrays else ["mask"]:
            array, name = file.array(f"{group}/{part}"), f"boundaries/{group.partition('/')[2]}/{part}"
            if part == "mask":
                masks.append((kind, labelled(array, dims if array.ndim == len(dims) else leading + dims, group)))
            else:
                known = leading if array.shape[: len(leading)] == file.shape(leading) else []
                labelled(array, [*known, *[f"{name} {axis}" for axis in range(len(known), array.ndim)]], name)
            if with_masks:
                source.arrays[name] = array
            else:
                source.left_out[name] = "it loads with boundary_masks=True"
    if unknown := {kind for kind, _ in masks} - _CODES.keys():
        source.left_out["boundary_conditions"] = f"there is no code for {listing(unknown)}; pass boundary_masks=True"
        return
    leading = [dim for dim in ("trajectory", "time") if any(dim in mask.dims for _, mask in masks)]
    shape = (*file.shape(leading), len(file.spatial), 2)
    codes = functools.cache(functools.partial(_side_codes, masks, leading, file.spatial, shape))
    source.arrays["boundary_conditions"] = WholeArray(codes, None, shape, np.int64, dims=[*leading, "axis", "side"])


def _side_codes(
    masks: list[tuple[str, Array]], leading: list[str], spatial: list[str], shape: tuple[int, ...]
) -> np.ndarray:
    """The condition at each end of each axis. A side is a wall only if all of it is, and open unless told otherwise."""
    codes = np.full(shape, _CODES["open"], np.int64)
    for kind, mask in masks:
        values = np.expand_dims(mask.load(), tuple(axis for axis, dim in enumerate(leading) if dim not in mask.dims))
        for axis, dim in enumerate([dim for dim in mask.dims if dim not in leading], len(leading)):
            if dim in spatial:
                ends = np.moveaxis(values.take([0, -1], axis), axis, -1)
                covered = (np.all if kind == "wall" else np.any)(ends, tuple(range(len(leading), ends.ndim - 1)))
                np.copyto(codes[..., spatial.index(dim), :], _CODES[kind], where=covered)
    return codes
