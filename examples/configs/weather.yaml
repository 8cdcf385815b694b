defaults:
  - common
  - override reader: era5
  - _self_

reader:
  fields: [t2m]
  time_window: { inputs: 4, axis: 0 } # A whole day, so that the daily cycle can be seen.
split: { by: time } # The last fifth of the period is held out.
grid_axes: [-2, -1] # of one frame, or their names; any others, such as levels, become channels
channel_axis: null # such as level, or {temperature: -3}, for statistics level by level
static: [] # those of reader.fields that the model sees and does not predict, such as [orography]
forcings: [] # such as [day_sin, day_cos, cos_zenith], with reader.dates=true
forecast_starts: 16 # How many held-out forecasts are saved.
output: outputs/weather
generate: { days: 150 }
model: { width: 16, modes: 8, layers: 2 }
epochs: 4

hydra:
  searchpath: [pkg://datapipe.conf]
