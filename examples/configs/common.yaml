# What the examples share. The reader, transforms, dataset and loader groups come from datapipe.
defaults:
  - datapipe
  - _self_
  - override hydra/job_logging: stdout
  - override hydra/hydra_logging: none

learning_rate: 0.005
split:
  fractions: { train: 0.8, val: 0.2 }
  by: trajectory
  seed: 0
loader:
  batch_size: 16 # of all ranks together
  mask_key: is_real # False for the repeats that give all ranks the same number of steps

output: ??? # A run gets a folder in here, named after its settings.
data_dir: outputs/data # for the data that is made when reader.path is not given
resume: true
checkpoint_every: 50 # steps
max_steps: null # Save and stop after this many more steps.

hydra:
  run:
    dir: .
  output_subdir: null
