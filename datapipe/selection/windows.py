"""Time windows: the frames of a stored series that make a sample."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np

from datapipe.base.errors import DataError
from datapipe.base.field_names import names_of
from datapipe.base.options import axis_or_name, flag, integer, one_of


@dataclass
class TimeWindow:
    """Make a sample of `inputs` frames and the `targets` frames that follow them.

    Attributes:
        axis: The time axis of the stored arrays, or its dimension name. With none, and `across_files`, each file is
            one frame.
        step: The distance between the frames of a window.
        lead: The distance from the last input to the first target. The default is `step`.
        stride: The distance between windows.
        across_files: Join the files into one series, so that windows may span them.
        constant_fields: Fields that have the sample axis but no time axis.
        coordinate: The field that holds the times. The default is the one named after the time dimension.
        max_gap: The largest distance between neighbouring times that a window may span. The default allows no missing
            step, and infinity ignores the times.
        duplicates: Which frame counts where a time is repeated, as in restart files: "first" or "last". By default
            that is an "error".
    """

    inputs: int
    targets: int = 1
    _: KW_ONLY
    axis: int | str | None = None
    step: int = 1
    lead: int | None = None
    stride: int = 1
    across_files: bool = False
    constant_fields: Sequence[str] = ()
    coordinate: str | None = None
    max_gap: float | None = None
    duplicates: str = "error"

    def __post_init__(self) -> None:
        for name, minimum in [("inputs", 1), ("targets", 0), ("step", 1), ("stride", 1)]:
            integer(f"TimeWindow's {name}", getattr(self, name), minimum)
        if self.lead is not None:
            integer("TimeWindow's lead", self.lead, 0)
        if self.axis is not None:
            self.axis = axis_or_name("TimeWindow's axis", self.axis)
        if self.max_gap is not None and not (isinstance(self.max_gap, numbers.Real) and self.max_gap > 0):
            raise DataError(f"TimeWindow's max_gap must be a positive number, not {self.max_gap!r}.")
        one_of("TimeWindow's duplicates", self.duplicates, ("error", "first", "last"))
        if self.duplicates != "error" and self.max_gap == math.inf:
            raise DataError("TimeWindow's duplicates needs the times, which an infinite max_gap ignores.")
        flag("across_files", self.across_files)
        self.constant_fields = names_of(self.constant_fields)

    def offsets(self) -> dict[str, np.ndarray]:
        """The frames of "input" and "target", counted from the window's first."""
        inputs = np.arange(self.inputs) * self.step
        targets = inputs[-1] + (self.step if self.lead is None else self.lead) + np.arange(self.targets) * self.step
        return {"input": inputs, "target": targets} if self.targets else {"input": inputs}

    @property
    def span(self) -> int:
        """The number of stored frames from a window's first to its last."""
        return max(int(frames[-1]) for frames in self.offsets().values()) + 1
