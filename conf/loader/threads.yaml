defaults:
  - default
  - _self_

backend: threads
