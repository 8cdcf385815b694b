defaults:
  - hdf5
  - _self_

_target_: datapipe.readers.GribReader
filter: null # such as {typeOfLevel: isobaricInhPa}
index_dir: null
