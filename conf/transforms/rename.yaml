rename:
  _target_: datapipe.Rename
  mapping: ???
  strict: true
