# A data set that anemoi-datasets has built. A frame is (variable, cell).
defaults:
  - zarr
  - _self_

fields: [data]
select: # Add `variable`, as in +reader.select.variable=[2t,z_500], to read only some.
  ensemble: 0
dates: true
time_window:
  inputs: 2
  targets: 1
  axis: time
  step: 1 # or a duration such as 6h
  lead: null
  stride: 1
