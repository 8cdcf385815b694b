normalize:
  _target_: datapipe.Normalize
  input_keys: ???
  stats_file: null # Give this, or means and stds, or with min_max mins and maxs.
  method: null
  means: null
  stds: null
  mins: null
  maxs: null
  channel_axis: null
  eps: 0.0
