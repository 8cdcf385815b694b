forcings:
  _target_: datapipe.Forcings # The reader needs dates=true.
  names: [year_sin, year_cos, day_sin, day_cos, cos_zenith]
  latitude: null # A field's or a dimension's name, or the values. By default it is found by its usual names.
  longitude: null
