"""Declarative data sets. Importing this registers their Hydra schemas."""

from datapipe.spec.build import Loaders
from datapipe.spec.data import DataSpec
from datapipe.spec.sections import LoaderSpec, MaterializeSpec, NormalizeSpec, TrainingSpec

__all__ = ["DataSpec", "LoaderSpec", "Loaders", "MaterializeSpec", "NormalizeSpec", "TrainingSpec"]
