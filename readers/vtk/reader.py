"""VTK and STL meshes. `vtk_meshes` parses them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from datapipe.arrays import Array, ArrayReader, Format, Location, Source
from datapipe.arrays.source import Selection, copy_selection
from datapipe.base.batch import Part, parts_of
from datapipe.base.errors import DataError
from datapipe.base.field_names import Key, names_of
from datapipe.base.locks import ForkSafeLock
from datapipe.base.options import flag, settings
from datapipe.base.schema import FieldInfo
from datapipe.readers.vtk.meshes import Mesh, read_mesh
from datapipe.selection.windows import TimeWindow
from datapipe.sources.request import ColumnRequest
from datapipe.storage.handles import DECODED, Handle

_DERIVED = {
    "connectivity": ("connectivity", "corner"),
    "cell_sizes": ("connectivity", "cell"),
    "cell_types": ("connectivity", "cell"),
    "cells": ("cells", "cell"),
    "edges": ("edges", "edge"),
    "cell_centers": ("cell_centers", "cell"),
    "normals": ("normals", "cell"),
    "point_normals": ("point_normals", "point"),
    "areas": ("areas", "cell"),
}
"""For each computed field, the option that asks for it and what its rows are."""
_ROWS = {"points": "point", "point_data": "point", "cell_data": "cell"} | {k: row for k, (_, row) in _DERIVED.items()}


class VTKFormat(Format):
    """VTK and STL meshes. The flags that add computed arrays are as for `VTKReader`."""

    origin_type = Location
    extensions = (".vtu", ".vtp", ".vtk", ".stl", ".vti", ".vtr", ".vts")
    signatures = (b"# vtk DataFile", b"<VTKFile", b'<?xml version="1.0"?>\n<VTKFile')
    sample_axis = None

    def __init__(
        self,
        *,
        connectivity: bool = False,
        cells: bool = False,
        edges: bool = False,
        cell_centers: bool = False,
        normals: bool = False,
        point_normals: bool = False,
        areas: bool = False,
    ) -> None:
        flags = {"connectivity": connectivity, "cells": cells, "edges": edges, "cell_centers": cell_centers}
        flags |= {"normals": normals, "point_normals": point_normals, "areas": areas}
        self.derived = tuple(option for option, value in flags.items() if flag(option, value))

    def open(self, origin: Location) -> Source:
        file = _MeshFile(origin, self.derived)
        mesh = file.mesh()
        arrays: dict[str, Array] = {name: _MeshArray(file, name, values) for name, values in mesh.arrays.items()}
        unasked = {
            name: f"computed by VTKReader with {option}=True"
            for name, (option, _) in _DERIVED.items()
            if name not in arrays
        }
        return Source(arrays, mesh.attrs, mesh.left_out | unasked, resources=[file], described=_described(mesh))


def _described(mesh: Mesh) -> dict[str, FieldInfo]:
    """Which arrays have a row for each point or cell, and which hold indices."""
    described, leaders = {}, dict[str, str]()
    for name in mesh.arrays:
        if row := _ROWS.get(name.partition("/")[0]):
            indexes = "points" if name in ("connectivity", "cells", "edges") else None
            sizes = "cell_sizes" if name == "connectivity" else None
            described[name] = FieldInfo(points=leaders.setdefault(row, name), indexes=indexes, sizes=sizes)
    return described


class VTKReader(ArrayReader, format=VTKFormat()):
    """Reads a mesh as one sample: "points", "point_data/*", "cell_data/*" and "field_data/*".

    Each flag adds the field of its name, and so does listing that name in `fields`. Indices are int64, and computed
    floats have the dtype of the points. With a `time_window` that has `across_files`, each file is one time step.

    Args:
        connectivity: The point indices of all cells, end to end, with "cell_sizes" and "cell_types" (VTK's numbers).
        cells: The same indices as (cells, points a cell), for a mesh whose cells have one size.
        edges: Each edge once, as (edges, 2), with the lower index first.
        cell_centers: (cells, 3).
        normals: (cells, 3): unit normals of a surface, by the right-hand rule.
        point_normals: (points, 3): the mean direction of the normals around each point.
        areas: (cells,), of a surface.
        **options: As for `ArrayReader`.
    """

    def __init__(
        self,
        path: Any,
        *,
        connectivity: bool = False,
        cells: bool = False,
        edges: bool = False,
        cell_centers: bool = False,
        normals: bool = False,
        point_normals: bool = False,
        areas: bool = False,
        fields: Sequence[Key] | None = None,
        time_window: TimeWindow | Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        flags = {"connectivity": connectivity, "cells": cells, "edges": edges, "cell_centers": cell_centers}
        flags |= {"normals": normals, "point_normals": point_normals, "areas": areas}
        asked = [option for option, value in flags.items() if flag(option, value)]
        listed = () if fields is None else names_of(fields)
        joined = hasattr(path, "keys")

        def own(names: Any) -> tuple[str, ...]:
            return tuple(name.partition("/")[2] if joined else name for name in names_of(names))

        if listed and not joined:
            fields = [*listed, *(name for name, (option, _) in _DERIVED.items() if option in asked)]
        elif listed and (unlisted := set(asked) - set(own(listed))):
            raise DataError(f"With joined files, list '<key>/{min(unlisted)}' in fields in place of its flag.")
        flags |= {_DERIVED[name][0]: True for name in own(listed) if name in _DERIVED}
        window = None if time_window is None else settings(TimeWindow, time_window, "time_window")
        if window is not None and window.axis in (None, 0, "time"):
            if not window.across_files:
                raise DataError("A mesh file is one time step. Set the window's across_files=True to join them.")
            window = dataclasses.replace(window, axis=None)
        super().__init__(path, format=VTKFormat(**flags), fields=fields, time_window=window, **options)

    def _read_parts(self, request: ColumnRequest, shortcuts: bool) -> list[Part]:
        """Opening a file parses it, so each is read before the next is opened and can push it out of the cache."""
        samples = []
        for place in range(len(request.keys)):
            one = ColumnRequest(request.keys.take(np.array([place])), request.memory)
            (part,) = super()._read_parts(one, shortcuts)
            samples.append({name: column.samples()[0] for name, column in (part.columns or {}).items()})
        return parts_of(samples)


class _MeshFile:
    """A file's arrays: in memory while the budget allows, and otherwise parsed again."""

    def __init__(self, location: Location, derived: Sequence[str]) -> None:
        self._blob, self._derived = location.blob(), derived
        self._kept = Handle(self._parse, DECODED)
        self._lock = ForkSafeLock()

    def _parse(self) -> Mesh:
        try:
            mesh = read_mesh(self._blob, self._derived)
        finally:
            self._blob.close()
        self._kept.weight = sum(values.nbytes for values in mesh.arrays.values())
        return mesh

    def mesh(self) -> Mesh:
        with self._lock:
            return self._kept.get()

    def close(self) -> None:
        self._kept.close()


class _MeshArray(Array):
    def __init__(self, file: _MeshFile, name: str, like: np.ndarray) -> None:
        super().__init__(like.shape, like.dtype, dims=[_ROWS.get(name.partition("/")[0]), *[None] * (like.ndim - 1)])
        self._file, self._name = file, name

    def read(self, selection: Selection, out: np.ndarray) -> None:
        copy_selection(self._file.mesh().arrays[self._name], selection, out)
