# Files in any of PDEBench's layouts.
defaults:
  - hdf5
  - _self_

_target_: datapipe.readers.PDEBenchReader
split: null # train or test, for PDEBench's own split
time_window: # null for whole trajectories, and for Darcy flow, which has no time
  inputs: 10
  targets: 1
  step: 1
  lead: null
  stride: 1
