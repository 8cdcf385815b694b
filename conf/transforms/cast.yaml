cast:
  _target_: datapipe.Cast
  dtype: float32
  input_keys: null # every floating-point field
