"""The last stage of the job that measures a data set: it reduces each sample in the worker that loaded it."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from datapipe.base.batch import Batch, Stage
from datapipe.base.errors import DataError, listing
from datapipe.base.field_names import FieldIndex, check_field, flatten, required, short_name, within
from datapipe.base.schema import FieldInfo, Schema, info_of
from datapipe.stats.channel_axes import ChannelAxes
from datapipe.stats.frames import Frames
from datapipe.stats.moments import Moments, Summary, Values, accumulate, moments_of
from datapipe.stats.weighting import Fields, Weighting

Frame = dict[str, Values]
"""The measured fields that vary in time, by the name under which each counts."""


@dataclass
class Summaries:
    """One for each sample of a batch, and the frames at its ends where a pair reaches into the next batch."""

    samples: list[Summary]
    start: int
    """The number of the first."""
    first: Frame | None = None
    last: Frame | None = None


def changes(before: Frame, frame: Frame, mapped: Callable[..., Iterator[Moments]] = map) -> Summary:
    names = [name for name in frame if name in before]
    found = mapped(lambda name: moments_of(frame[name], before[name]), names)
    return {(name, True): moments for name, moments in zip(names, found, strict=True)}


class Summarize(Stage):
    """`schema` is that of the samples, with their coordinates. With `frames`, those are what it is given, in order."""

    kind, action = "collate", "measure"

    def __init__(
        self, keys: Any, axes: ChannelAxes, weighting: Weighting, schema: Schema, frames: Frames | None
    ) -> None:
        self._keys = None if keys is None else required("compute_stats: keys", keys)
        self._axes, self._weighting, self._schema = axes, weighting, schema
        self._follows = None if frames is None else np.append(frames.follows, False)
        self._static = frozenset() if frames is None else frames.static
        # A float64 copy of float32 values and where they are NaN, the frame before, and the moments of each cell.
        self.copies = 3 + weighting.copies + 2 * (frames is not None) + 10 * axes.has_maps * (1 + (frames is not None))
        for key in (key for key in self._keys or () if frames is not None and within(key, "target")):
            if any(info.part for info in schema.values()):
                raise DataError(
                    f"compute_stats: tendencies take each frame once, whichever part of a window it is in, so there "
                    f"is no {key!r}. Name the fields without their part."
                )

    def run(self, batch: Batch) -> None:
        batch.data = found = Summaries([], int(batch.keys.indices[0]))
        for batch.at_fault, sample in enumerate(batch.samples()):  # noqa: B020
            measured, summary = self._values(sample[0] if isinstance(sample, tuple) else sample), Summary()
            for name, values in measured:
                accumulate(summary, (name, False), moments_of(values))
            if self._follows is not None:
                frame = {name: values for name, values in measured if self._varies(values.field)}
                self._refuse_time_as_channels(frame)
                index = batch.keys.indices[batch.at_fault]
                if found.last is not None:
                    summary |= changes(found.last, frame)
                elif self._follows[index]:
                    found.first = frame
                found.last = frame if self._follows[index + 1] else None
            found.samples.append(summary)

    def _refuse_time_as_channels(self, frame: Frame) -> None:
        for field, values, axes, *_ in frame.values():
            if -values.ndim in axes.places and info_of(self._schema, field).part and len(values) == 1:
                raise DataError(
                    f"channel_axis of {field!r} is the window's time, and tendencies take one frame at a time. Name "
                    "another dimension."
                )

    def _varies(self, field: str) -> bool:
        info = info_of(self._schema, field)
        return info.part is not None or (info.origin or field) not in self._static

    def _values(self, data: Any) -> list[tuple[str, Values]]:
        if not isinstance(data, Mapping):
            raise DataError(f"compute_stats needs samples with named fields, not a {type(data).__name__}.")
        fields = {k: torch.as_tensor(v) for k, v in flatten(data).items() if isinstance(v, torch.Tensor | np.ndarray)}
        pairs = self._measured(fields, schema := self._schema)
        for field in (field for field, _ in pairs if fields[field].is_complex()):
            raise DataError(f"field {field!r} is complex. Split it with torch.view_as_real in a transform.")
        names = [field for field, _ in pairs]
        masks, weights = self._weighting.masks(names, fields, schema), self._weighting.weights(names, fields, schema)
        return [
            (name, Values(field, fields[field].detach(), axes, masks.get(field), weights.get(field)))
            for (field, name), axes in zip(pairs, self._axes.of(pairs, fields, schema), strict=True)
        ]

    def _measured(self, fields: Fields, schema: Schema) -> list[tuple[str, str]]:
        """Each field to measure, with the name under which it counts. Unasked, only a window's parts are pooled."""
        if self._keys is None:
            floats = [name for name, value in fields.items() if value.is_floating_point()]
            return [(name, short_name(name) if info_of(schema, name).part else name) for name in floats]
        index = FieldIndex(fields)
        for key in (key for key in self._keys if not index.matching(key)):
            check_field(key, fields, "compute_stats: key")
        found = [(field, key) for key in self._keys for field in index.matching(key)]
        pairs = list(dict.fromkeys((field, field if within(field, key) else short_name(field)) for field, key in found))
        if apart := [field for field, name in pairs if field != name and _is_stored_apart(info_of(schema, field))]:
            warnings.warn(
                f"compute_stats pools {listing(apart)}, which are stored apart and are no time window. If they are "
                "different quantities, give their full names as keys.",
                stacklevel=1,
            )
        return pairs


def _is_stored_apart(info: FieldInfo) -> bool:
    return info.origin is not None and info.part is None
