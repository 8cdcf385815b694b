# A DataSpec over the reader and transforms groups beside it, split 80:10:10.
defaults:
  - default
  - _self_

source: ${..reader}
transforms: ${..transforms}
splits: {train: 0.8, val: 0.1, test: 0.1}
