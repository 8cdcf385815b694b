# A DataSpec: instantiate(cfg.spec).build() makes its loaders. Entries of reader_options, splits and windows need a +.
_target_: datapipe.DataSpec
_recursive_: false # The spec builds its reader and transforms itself, and so can still be saved as YAML.
source: ???
format: null
reader_options: {}
val_source: null
test_source: null
splits: {} # such as {train: 0.8, val: 0.1, test: 0.1}
split_by: auto
windows: {} # such as {train: {targets: 4}}
seed: 0
transforms: null
materialize:
  path: null
  samples_per_shard: null
  shuffle: false
  precision: null
  metadata: true
  freeze_draws: false
  distributed: false
train_transforms: null
normalize:
  input_keys: []
  method: mean_std
  channel_axis: null
  tendencies: false
  masks: null
  weights: null
  stats_file: null
  cache_dir: null
normalized_transforms: null
batch_transforms: null
train_batch_transforms: null
loader:
  backend: auto
  batch_size: null # of each rank
  num_workers: null
  eval_batch_size: null
  prefetch_factor: 2
  timeout: null
  device: null
  pin_memory: null
  collate_fn: null
  collate_metadata: false
  mask_key: mask
  shuffle: true
  seed: 0
  drop_last: false
  steps_per_epoch: null
  on_error: raise
  max_failures: 100
  memory_budget: null
