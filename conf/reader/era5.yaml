# ERA5 as Zarr (WeatherBench 2, ARCO) or as NetCDF from the Climate Data Store. Files are joined in time.
defaults:
  - auto
  - _self_

fields: ??? # such as [2m_temperature] in Zarr or [t2m] in NetCDF: one step of every variable can be gigabytes
sample_axis: null
sample_groups: null
static_fields: []
time_window:
  inputs: 2
  targets: 1
  axis: 0 # This is "time" in Zarr and in older NetCDF files, and "valid_time" in those made since 2024.
  step: 1
  lead: null
  stride: 1
  across_files: true
  max_gap: null
crop: null
select: null # such as {level: [500, 850]}
dates: false
decode_cf: true
