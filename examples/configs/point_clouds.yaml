defaults:
  - common
  - override loader: padded
  - _self_

inputs: [points] # The first is the coordinates.
targets: [pressure]
reader:
  fields: ${joined:${inputs},${targets}}
  coordinated_subsampling:
    n_points: 512
    target_keys: ${..fields}
    if_short: keep
loader:
  batch_size: 8
  collate_fn:
    groups: { points: [x, y] }
output: outputs/point_clouds
generate: { cases: 200 }
model: { width: 64 }
epochs: 20

hydra:
  searchpath: [pkg://datapipe.conf]
