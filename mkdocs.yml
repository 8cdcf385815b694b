site_name: datapipe
theme: readthedocs
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_source: false
            merge_init_into_class: true
            docstring_options: { warn_missing_types: false, warn_unknown_params: false }
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - Tutorials:
      - tutorials/training.md
      - tutorials/point-clouds.md
      - tutorials/time-stepping.md
      - tutorials/weather.md
      - tutorials/from-physicsnemo.md
      - tutorials/from-torch.md
  - Formats:
      - formats/arrays.md
      - formats/benchmark-datasets.md
      - formats/shards.md
      - formats/tar.md
      - formats/files.md
      - formats/mds.md
      - formats/remote.md
      - formats/hdf5.md
      - formats/zarr.md
      - formats/xarray.md
      - formats/netcdf.md
      - formats/grib.md
      - formats/matlab.md
      - formats/torch.md
      - formats/vtk.md
  - Guides:
      - guides/schema.md
      - guides/selection.md
      - guides/dates.md
      - guides/joins.md
      - guides/splits.md
      - guides/mixing.md
      - guides/transforms.md
      - guides/statistics.md
      - guides/channels.md
      - guides/ragged.md
      - guides/loader.md
      - guides/storage.md
      - guides/distributed.md
      - guides/gpu.md
      - guides/dali.md
      - guides/bottlenecks.md
      - guides/troubleshooting.md
  - Integrations:
      - integrations/hydra.md
      - integrations/specs.md
      - integrations/lightning.md
      - integrations/nodes.md
      - integrations/dlio.md
  - Extending:
      - extending/reader.md
      - extending/array-format.md
      - extending/backend.md
      - extending/plugins.md
  - Reference:
      - reference/api.md
      - reference/cli.md
      - reference/guarantees.md
      - reference/limits.md
      - reference/benchmarks.md
      - reference/platforms.md
  - Internals:
      - internals/architecture.md
      - internals/contributing.md
