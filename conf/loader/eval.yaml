# Every sample once, in order. Leave out of a metric the samples for which batch["mask"] is False.
defaults:
  - default
  - _self_

shuffle: false
mask_key: mask
