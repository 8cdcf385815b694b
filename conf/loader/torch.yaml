defaults:
  - default
  - _self_

backend:
  _target_: datapipe.TorchLoader
  start_method: null
  persistent_workers: true
num_workers: 2
