# NetCDF, HDF5 or GRIB files that kerchunk or VirtualiZarr has written references to.
defaults:
  - zarr
  - _self_

path: reference://
storage_options:
  fo: ??? # the file of references
  remote_options: null # for the files that the references lead to, such as {anon: true}
