"""The `datapipe` command."""

from datapipe.cli.commands import main

__all__ = ["main"]
