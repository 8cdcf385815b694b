# For samples that differ in their number of points.
defaults:
  - default
  - _self_

collate_fn:
  _target_: datapipe.ConcatCollator
  groups: null # such as {surface: [coords, pressure]}; by default each field is a group
  connectivity: null # such as {faces: surface}
  axis: 0
