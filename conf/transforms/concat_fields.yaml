concat_fields:
  _target_: datapipe.ConcatFields
  input_keys: ???
  output_key: ???
  dim: -1
