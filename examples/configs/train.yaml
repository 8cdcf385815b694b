defaults:
  - common
  - _self_

input: permeability
target: pressure
reader:
  fields: ["${input}", "${target}"]
output: outputs/train
generate: { samples: 500, size: 32 }
model: { width: 24, modes: 8, layers: 3 }
epochs: 12

hydra:
  searchpath: [pkg://datapipe.conf]
