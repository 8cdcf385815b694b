purge:
  _target_: datapipe.Purge
  keep_only: null
  drop_only: null
  strict: true
