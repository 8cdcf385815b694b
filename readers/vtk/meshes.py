"""From a VTK file to NumPy arrays, through pyvista."""

import re
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from datapipe.arrays import Blob
from datapipe.base.errors import DataError, listing
from datapipe.base.locks import ForkSafeLock
from datapipe.base.optional import require

_XML_KINDS = {
    b"UnstructuredGrid": ".vtu",
    b"PolyData": ".vtp",
    b"ImageData": ".vti",
    b"RectilinearGrid": ".vtr",
    b"StructuredGrid": ".vts",
}
_OPEN_SECTION = re.compile(rb"\nSCALARS [ -~]*\n[A-Z_]*\s*\Z")
_POLYGONS = (5, 7, 9)
_SURFACE_CELLS = (*_POLYGONS, 6, 8, 22, 23, 28, 30, 34, 36, 69, 70, 76, 77)
_WAY_OUT = "It is truncated or damaged: copy or write it again."
# Many faults reach only VTK's message window, and a process has one of those.
_PARSING = ForkSafeLock()


@dataclass
class Mesh:
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    attrs: dict[str, Any] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)


def read_mesh(blob: Blob, derived: Collection[str]) -> Mesh:
    """Parse a file, and compute what the `VTKReader` options named in `derived` stand for."""
    pyvista = require("pyvista", "vtk")
    head, tail = map(bytes, blob.read_many([(0, min(blob.size, 4096)), (max(0, blob.size - 1024), blob.size)]))
    extension = _checked_kind(blob, head, tail)
    # When legacy text ends right at a digit, VTK makes up the rest of the array. After a newline it reports the gap.
    unended = extension == ".vtk" and re.search(rb"(?im)^\s*ascii\s*$", head) and not tail[-1:].isspace()
    with _on_disk(blob, b"\n" if unended else b"") as path, _PARSING:
        data = _parsed(pyvista, path, extension)
        mesh = Mesh({"points": np.array(data.points)})
        for group, rows in [("point_data", data.n_points), ("cell_data", data.n_cells), ("field_data", None)]:
            _add_data(getattr(data, group), group, rows, mesh)
        if hasattr(data, "dimensions"):
            mesh.attrs["dimensions"] = np.array(data.dimensions)
        if derived:
            mesh.arrays |= _geometry(pyvista, data, derived)
    return mesh


def _checked_kind(blob: Blob, head: bytes, tail: bytes) -> str:
    """The extension that suits the content, once the file is seen to reach its end."""
    if head.lower().startswith(b"# vtk datafile"):
        if _OPEN_SECTION.search(tail):
            raise DataError(f"it ends within the heading of a section. {_WAY_OUT}")
        return ".vtk"
    if xml := re.search(rb"""<VTKFile[^>]*?\stype\s*=\s*["'](\w+)""", head):
        if xml[1] not in _XML_KINDS:
            raise DataError(f"it is a {xml[1].decode()}, which only points to other files. Pass those as the path.")
        if b"</VTKFile>" not in tail:
            raise DataError(f"it does not end with </VTKFile>. {_WAY_OUT}")
        return _XML_KINDS[xml[1]]
    if not blob.location.name.lower().endswith(".stl"):
        raise DataError(f"it starts with {head[:16]!r}, as no VTK file does. Copy it again, or choose another reader.")
    triangles = int.from_bytes(head[80:84], "little")
    if blob.size < 84 + 50 * triangles and b"endsolid" not in tail.lower():
        raise DataError(f"it has neither 'endsolid' nor the bytes for the triangles that it counts. {_WAY_OUT}")
    return ".stl"


@contextmanager
def _on_disk(blob: Blob, ending: bytes) -> Iterator[str]:
    if not blob.location.remote and not ending:
        yield str(blob.location)
        return
    with tempfile.TemporaryDirectory() as folder:
        with blob.file() as source, open(f"{folder}/mesh", "wb") as copy:
            shutil.copyfileobj(source, copy, 16 << 20)
            copy.write(ending)
        yield copy.name


def _parsed(pyvista: Any, path: str, extension: str) -> Any:
    with pyvista.vtk_verbosity("off"), pyvista.VtkErrorCatcher(send_to_logging=False) as caught:
        reader = pyvista.get_reader(path, force_ext=extension)
        reader.reader.Update()
        # An XML reader warns of annotations that it doesn't know. A legacy reader warns of data that is missing.
        events = caught.error_events if extension in _XML_KINDS.values() else caught.events
        faults = [str(event).strip().rpartition("\n")[2] for event in events]
        if faults or reader.reader.GetErrorCode():
            fault = re.sub(r"^\w+ \(\w+\): ", "", faults[0]) if faults else "no reason given"
            raise DataError(f"VTK can't read it ({fault[:200]!r}). {_WAY_OUT}")
        data = reader.read()
    if not data.n_points:
        raise DataError(f"it has no points. {_WAY_OUT}")
    return data


def _add_data(data: Any, group: str, rows: int | None, mesh: Mesh) -> None:
    stored = data.keys()
    for key in stored:
        name = f"{group}/{key.replace('/', '_')}"
        if stored.count(key) > 1 or name in mesh.arrays:
            raise DataError(f"two arrays are both named {name!r}. Rename one of them.")
        if key.startswith("_PYVISTA"):
            continue
        native = data.VTKObject.GetAbstractArray(key)
        if not (native.IsNumeric() or native.IsA("vtkStringArray")):
            mesh.left_out[name] = f"a {native.GetClassName()}, which holds neither numbers nor text"
            continue
        values = np.array(data[key])
        if rows is not None and len(values) != rows:
            raise DataError(f"{name!r} has {len(values)} rows, where the mesh needs {rows}. {_WAY_OUT}")
        if rows is None and native.IsA("vtkCharArray") and values.ndim == 2:
            mesh.attrs[name] = [row.tobytes().partition(b"\0")[0] for row in values]
        elif values.dtype.kind not in "SU":
            mesh.arrays[name] = values
        elif rows is None:
            mesh.attrs[name] = values.item() if values.size == 1 else values.tolist()
        else:
            mesh.left_out[name] = "a string for every point or cell"


def _geometry(pyvista: Any, data: Any, wanted: Collection[str]) -> dict[str, np.ndarray]:
    if not data.n_cells:
        raise DataError(f"it has points but no cells, so there is no {listing(sorted(wanted))}. Leave that out.")
    _check_indices(pyvista, data)
    bare = type(data)()
    bare.copy_structure(data)
    grid = bare.cast_to_unstructured_grid()
    offsets, indices = _cell_arrays(pyvista, grid.GetCells())
    sizes, types = np.diff(offsets), np.array(grid.celltypes)
    real = np.result_type(data.points.dtype, np.float32)

    def need(allowed: Collection[int], option: str, what: str) -> None:
        if odd := [pyvista.CellType(kind).name for kind in np.setdiff1d(types, list(allowed)).tolist()]:
            raise DataError(
                f"{option} needs {what}, and the mesh has cells of type {listing(odd)}. Leave it out, or save the "
                "surface alone (pyvista's extract_surface and triangulate)."
            )

    arrays: dict[str, Any] = {}
    if "connectivity" in wanted:
        arrays.update(connectivity=indices, cell_sizes=sizes, cell_types=types)
    if "cells" in wanted:
        if sizes.min() != sizes.max():
            raise DataError(
                f"cells needs cells of one size, and these have {listing(np.unique(sizes))} points. "
                "Pass connectivity=True, which suits any mesh."
            )
        arrays["cells"] = indices.reshape(len(sizes), -1)
    if "edges" in wanted:
        pairs = _cell_arrays(pyvista, grid.extract_all_edges().GetLines())[1]
        arrays["edges"] = np.unique(np.sort(pairs.reshape(-1, 2)), axis=0)
    if "cell_centers" in wanted:
        if not sizes.all():
            raise DataError("some cells have no points, and so no centre. Remove them, or leave out cell_centers.")
        arrays["cell_centers"] = np.array(grid.cell_centers(vertex=False).points, real)
    if "areas" in wanted:
        need(_SURFACE_CELLS, "areas", "surface cells")
        arrays["areas"] = np.array(grid.compute_cell_sizes(length=False, volume=False).cell_data["Area"], real)
    for option, group in [("normals", "cell_data"), ("point_normals", "point_data")]:
        if option in wanted:
            need(_POLYGONS, option, "triangles, quads or polygons")
            surface = pyvista.PolyData(grid.points, faces=pyvista.CellArray.from_arrays(offsets, indices))
            # Making them consistent would flip some normals against the stored order of their cells' points.
            surface = surface.compute_normals(consistent_normals=False)
            arrays[option] = np.array(getattr(surface, group)["Normals"], real)
    return arrays


def _cell_arrays(pyvista: Any, cells: Any) -> list[np.ndarray]:
    """Where each cell starts, and the indices of all cells' points."""
    parts = cells.GetOffsetsArray(), cells.GetConnectivityArray()
    return [np.array(pyvista.convert_array(part), np.int64) for part in parts]


def _check_indices(pyvista: Any, data: Any) -> None:
    """VTK's filters trust the indices, and crash on one that is out of range."""
    lists = [data.GetCells()] if isinstance(data, pyvista.UnstructuredGrid) else []
    if isinstance(data, pyvista.PolyData):
        lists = [data.GetVerts(), data.GetLines(), data.GetPolys(), data.GetStrips()]
    for cells in lists:
        indices = _cell_arrays(pyvista, cells)[1]
        if not cells.IsValid() or (indices.size and not 0 <= indices.min() <= indices.max() < data.n_points):
            raise DataError(f"its cells refer to points beyond the {data.n_points} that it has. {_WAY_OUT}")
