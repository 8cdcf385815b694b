defaults:
  - common
  - override reader: pdebench
  - _self_

reader:
  fields: [tensor]
  time_window: { inputs: 2, targets: 3, axis: null } # The loss covers three steps, each fed by the one before.
grid_axes: [0] # of one frame; any others, such as a vector's components, become channels
channel_axis: null # such as {velocity: -1}, for statistics component by component
output: outputs/time_stepping
generate: { trajectories: 60, steps: 24, size: 64 }
model: { width: 24, modes: 16, layers: 3 }
epochs: 6

hydra:
  searchpath: [pkg://datapipe.conf]
