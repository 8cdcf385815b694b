# All four groups, joined. Put `datapipe` in an app's defaults list, and build it with instantiate(cfg.loader).
defaults:
  - reader: auto
  - transforms: none
  - dataset: default
  - loader: default
  - _self_
