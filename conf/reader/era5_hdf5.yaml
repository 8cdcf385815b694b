# ERA5 as FourCastNet stores it: a folder such as train/, with a file a year that holds fields(time, channel, lat, lon).
defaults:
  - hdf5
  - _self_

fields: [fields]
sample_axis: null
time_window:
  inputs: 1
  targets: 1
  axis: 0
  step: 1
  lead: null
  stride: 1
  across_files: false # The files hold no times, so a day or a year that is missing between two could not be seen.
