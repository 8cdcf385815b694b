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
  - Start here: [index.md, hydra.md, cli.md, from-physicsnemo.md, from-torch.md]
  - Jobs: [point-clouds.md, time-stepping.md, weather.md]
  - Reading: [arrays.md, selection.md, formats.md, benchmark-datasets.md, writing-a-reader.md]
  - Large data: [shards.md, tar.md, files.md, mds.md, remote.md]
  - Preparing: [splits.md, transforms.md, statistics.md, ragged.md, specs.md]
  - Loading: [loader.md, reproducibility.md, distributed.md, gpu.md, dali.md]
  - Other tools: [lightning.md, nodes.md, dlio.md, plugins.md]
  - Speed and faults: [benchmarks.md, bottlenecks.md, faults.md, troubleshooting.md]
  - Inside: [api.md, architecture.md, contributing.md]
