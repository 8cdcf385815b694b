"""Whole recipes: from stored bytes to the tensors that a model takes. Each module has a row's contenders and check."""

from benchmarks.recipes import aero, long_windows, meshes, mixed, normalized, patches, rows, time_last

RECIPES = {
    "mixed": mixed.WORKLOAD,
    "meshes": meshes.WORKLOAD,
    "aero": aero.WORKLOAD,
    "normalized": normalized.WORKLOAD,
    "time-last": time_last.WORKLOAD,
    "rows": rows.WORKLOAD,
    "patches": patches.WORKLOAD,
    "long-windows": long_windows.workload("chunked", "long.h5"),
    "long-windows-gzip": long_windows.workload("gzip", "long-gzip.h5"),
}
