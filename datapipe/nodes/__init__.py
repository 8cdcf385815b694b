"""Nodes for `torchdata.nodes` graphs. They resume exactly, and an epoch has each sample once."""

from datapipe.nodes.nodes import DictMapper, Reader, ToTorch

__all__ = ["DictMapper", "Reader", "ToTorch"]
