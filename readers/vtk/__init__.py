"""VTK and STL meshes."""

from datapipe.readers.vtk.reader import VTKFormat, VTKReader

__all__ = ["VTKFormat", "VTKReader"]
