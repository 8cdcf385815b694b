"""Tensor shards."""

from datapipe.readers.shards.reader import TensorShardsReader

__all__ = ["TensorShardsReader"]
