defaults:
  - hdf5
  - _self_

_target_: datapipe.readers.VTKReader
connectivity: false
cells: false
edges: false
cell_centers: false
normals: false
point_normals: false
areas: false
