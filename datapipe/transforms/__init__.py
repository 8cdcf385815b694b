"""Transforms. Each works on a sample on the host and on a batch on the device."""

from datapipe.transforms.base import Compose, Transform
from datapipe.transforms.fields import BroadcastGlobalFeatures, ConcatFields, ConstantField, FieldSlice, Purge, Rename
from datapipe.transforms.normalize import Normalize
from datapipe.transforms.values import AddNoise, Cast, NormalizeVectors, Scale, Translate

__all__ = [
    "AddNoise",
    "BroadcastGlobalFeatures",
    "Cast",
    "Compose",
    "ConcatFields",
    "ConstantField",
    "FieldSlice",
    "Normalize",
    "NormalizeVectors",
    "Purge",
    "Rename",
    "Scale",
    "Transform",
    "Translate",
]
