# The surface of DrivAerML-style cases: a folder with one Zarr store a case, as PhysicsNeMo-Curator writes them.
defaults:
  - zarr
  - _self_

file_pattern: "*.zarr" # An unfinished store ends in .zarr_temp.
sample_axis: null
# surface_fields is the pressure and the three components of wall shear stress, each over density * speed^2.
fields: [surface_mesh_centers, surface_normals, surface_areas, surface_fields]
coordinated_subsampling:
  n_points: 50000
  target_keys: ${..fields}
  # Surface rows are in mesh order, so one run of them would be one patch of the car.
  method: uniform
  n_blocks: 1
  if_short: error
