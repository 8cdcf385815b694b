"""Whole recipes: from stored bytes to the tensors that a model takes. Each module has a row's contenders and check."""

from benchmarks.recipes import aero, meshes, mixed

RECIPES = {"mixed": mixed.WORKLOAD, "meshes": meshes.WORKLOAD, "aero": aero.WORKLOAD}
