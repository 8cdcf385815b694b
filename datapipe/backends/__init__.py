"""Backends take planned tasks and return them loaded, in order. They choose no indices and draw no random numbers."""

from datapipe.backends.base import Backend, Workers

__all__ = ["Backend", "Workers"]
