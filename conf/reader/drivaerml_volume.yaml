# The volume of DrivAerML-style cases.
defaults:
  - drivaerml
  - _self_

# volume_fields is the three components of velocity, the pressure and the eddy viscosity, all without dimension.
fields: [volume_mesh_centers, volume_fields]
coordinated_subsampling:
  # Volume rows are stored shuffled, so one run of them is a fair sample, and only its chunks are read.
  method: block
