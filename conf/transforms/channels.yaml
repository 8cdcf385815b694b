channels:
  _target_: datapipe.Channels
  fields: null # the fields of floats on the grid
  extra: []
  grid: null # the axes that all fields share
  output_key: x
  channels_last: false
  vocabulary: null
