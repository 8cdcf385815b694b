# A data set of The Well. The path is its folder, which holds data/train, data/valid and data/test.
defaults:
  - hdf5
  - _self_

_target_: datapipe.readers.WellReader
split: train # null for a path that names the files themselves
boundary_masks: false
time_window: # null for whole trajectories
  inputs: 4
  targets: 1
  step: 1
  lead: null
  stride: 1
