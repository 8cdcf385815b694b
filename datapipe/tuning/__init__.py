"""Finding the best backend and number of workers, and what holds them back."""

from datapipe.tuning.search import Report, tune
from datapipe.tuning.trial import Trial

__all__ = ["Report", "Trial", "tune"]
