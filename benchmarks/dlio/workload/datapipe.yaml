# A workload for DLIO Benchmark: 1 GiB of 1024 x 1024 records, with no emulated step, so that only loading is measured.
model: datapipe
framework: pytorch

workflow:
  generate_data: false
  train: true

dataset:
  data_folder: .bench-data/dlio/data
  format: hdf5
  num_files_train: 32
  num_samples_per_file: 32
  record_length: 1048576
  # DLIO fills a buffer of this size for every file, and its default is 2 GiB.
  generation_buffer_size: 33554432

reader:
  data_loader: pytorch
  data_loader_classname: datapipe.dlio.DatapipeLoader
  data_loader_sampler: index
  batch_size: 8
  read_threads: 2
  prefetch_size: 4
  sample_shuffle: seed

train:
  epochs: 2
  computation_time: 0.0
