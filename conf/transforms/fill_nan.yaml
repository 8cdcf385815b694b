fill_nan:
  _target_: datapipe.FillNaN
  input_keys: ???
  value: 0
  mask_key: null
