"""Joins a plan, a pipeline and a backend, and owns the epoch and the saved position."""
