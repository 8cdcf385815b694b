"""Transforms. Each works on a sample on the host and on a batch on the device."""

from datapipe.transforms.base import Compose, Transform

__all__ = ["Compose", "Transform"]
