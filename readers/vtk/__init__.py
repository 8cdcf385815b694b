"""VTK and STL meshes."""

from datapipe.readers.vtk.reader import VTKReader

__all__ = ["VTKReader"]
