"""Imports of the packages that come with extras."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    """Import `module`, or say which extra provides it."""
    try:
        return importlib.import_module(module)
    except Exception as error:  # A broken native install raises OSError or RuntimeError.
        raise ImportError(
            f"This needs the '{extra}' extra, but {module} can't be imported ({type(error).__name__}: {error}). "
            f'In a clone of datapipe, run: pip install ".[{extra}]"'
        ) from error
