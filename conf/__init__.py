"""Hydra config groups. Add `pkg://datapipe.conf` to an app's `hydra.searchpath` to use them."""
