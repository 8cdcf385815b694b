"""For tendencies: the frames that a data set's samples hold, each as a sample of its own, in order of time."""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np

from datapipe.arrays.layout.coordinates import TIME_NAMES
from datapipe.arrays.layout.index import SampleIndex, WindowIndex
from datapipe.arrays.layout.timeline import MONTHS_DIFFER
from datapipe.arrays.reader import ArrayReader
from datapipe.base.errors import DataError, SampleError, describe
from datapipe.base.field_names import within
from datapipe.base.runs import offsets_of, runs_holding
from datapipe.pipeline.dataset import Dataset
from datapipe.pipeline.multi import Concatenation
from datapipe.shards.probing import fixed_transforms
from datapipe.sources.base import BaseReader
from datapipe.sources.splitting import Subset

_WAY_OUT = "Give the reader a time_window."


class Frames(NamedTuple):
    dataset: Dataset
    follows: np.ndarray
    """For each, whether it comes one step after the one before it."""
    static: frozenset[str]
    """The stored names of the fields that have no time."""


def frames_of(dataset: Dataset) -> Frames:
    frames = _transformed(_frames(dataset.reader, None), dataset.transforms)
    if not frames.follows.any():
        raise DataError(
            f"compute_stats: no two of the samples' {len(frames.follows)} frames are one step apart, so there are no "
            "tendencies. Give the time_window the step that the model is to take, or leave out tendencies."
        )
    return frames


def _transformed(frames: Frames, transforms: list[Any]) -> Frames:
    if not transforms:
        return frames
    try:
        dataset = Dataset(frames.dataset.reader, transforms=transforms, pin_memory=False)
        fixed = fixed_transforms(dataset.reader, dataset.transforms)
    except SampleError:
        raise
    except Exception as error:
        raise DataError(
            "compute_stats: with tendencies, the transforms get one whole frame at a time, in a window as its input, "
            f"and they fail on that ({describe(error)}). Measure the reader without them."
        ) from error
    if fixed < len(dataset.transforms):
        raise DataError(
            f"compute_stats: {dataset.transforms[fixed]!r} is random, and its draws would count as changes from frame "
            "to frame. Measure tendencies without it."
        )
    return frames._replace(dataset=dataset)


def _frames(reader: BaseReader, indices: np.ndarray | None) -> Frames:
    if not isinstance(reader, Subset | Concatenation | ArrayReader):
        raise DataError(
            f"compute_stats: a {type(reader).__name__} does not know which of its samples follow one another. "
            "Measure tendencies on a reader of array files with a time_window, or on a split or a mix of such."
        )
    indices = np.arange(len(reader)) if indices is None else indices
    if isinstance(reader, Subset):
        return _frames(reader.reader, reader.indices[indices])
    if isinstance(reader, ArrayReader):
        return _of_arrays(reader, indices)
    members, own = runs_holding(offsets_of([len(member) for member in reader.readers]), indices)
    parts = [
        _transformed(_frames(reader.readers[number], own[members == number]), reader._transforms[number])
        for number in np.unique(members).tolist()
    ]
    return Frames(
        Dataset(Concatenation([part.dataset for part in parts]), pin_memory=False),
        np.concatenate([part.follows for part in parts]),
        frozenset().union(*(part.static for part in parts)),
    )


def _of_arrays(reader: ArrayReader, indices: np.ndarray) -> Frames:
    reading, layout = reader._catalog.reading, reader._catalog.entry(0).layout
    samples, fields = np.unique(indices // reader._tiles), layout.fields
    index: SampleIndex
    if isinstance(reader._index, WindowIndex):
        index, follows = _of_windows(reader._index, samples)
        static = [name for name, field in fields.items() if field.time_axis is None]
    else:
        index, follows = _of_dated_samples(reader, samples)
        static = [name for name, field in fields.items() if field.sample_axis is None]
        if reading.sample_axis is None:
            keys = [*reading.static_fields, *layout.contents.constants]
            static = [name for name in static if any(within(name, key) for key in keys)]
    # Each frame would draw a patch or points of its own, and tiles would count their overlap twice.
    whole = dataclasses.replace(
        reading,
        window=reading.window and dataclasses.replace(reading.window, inputs=1, targets=0),
        crop=reading.crop if reading.crop and reading.crop.mode == "center" else None,
        subsampling=(),
    )
    frames = reader._with_samples(reader._catalog.under(whole), index)
    frames._coordinated_subsampling_config = None
    return Frames(Dataset(frames, pin_memory=False), follows, frozenset(static))


class _FrameIndex(WindowIndex):
    """Windows of one frame, at these ticks of these trajectories."""

    def __init__(self, windows: WindowIndex, rows: np.ndarray, ticks: np.ndarray) -> None:
        vars(self).update(vars(windows))
        self.window, self.offsets = dataclasses.replace(windows.window, inputs=1, targets=0), [(0,)]
        self.size, self.blocks, self.tiles = len(ticks), np.array([len(ticks)]), 1
        self._rows, self._ticks = rows, ticks

    def first_frames(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._rows[indices], self._ticks[indices]


def _of_windows(index: WindowIndex, samples: np.ndarray) -> tuple[SampleIndex, np.ndarray]:
    """A run is the windows of one trajectory up to one that the split lacks. No pair reaches from one into the next."""
    step, span = int(index.window.step), index.window.span
    rows, firsts = index.first_frames(samples * index.tiles)
    starts_run = np.ones(len(samples), bool)
    starts_run[1:] = (np.diff(rows) != 0) | ((np.diff(samples) != 1) & (np.diff(firsts) >= span))
    starts = np.flatnonzero(starts_run)
    # The runs are laid end to end on one line, over a step apart.
    line = offsets_of(firsts[np.append(starts[1:], len(samples)) - 1] - firsts[starts] + span + step)
    shifts = line[:-1] - firsts[starts]
    placed = firsts + shifts[np.cumsum(starts_run) - 1]
    places = functools.reduce(np.union1d, [placed + offset for offset in np.concatenate(index.offsets)])
    runs, _ = runs_holding(line, places)
    order = np.lexsort((places, (places - line[runs]) % step, runs))
    places, runs = places[order], runs[order]
    ticks = places - shifts[runs]
    follows = (np.diff(places) == step) & (np.diff(index.breaks.searchsorted(ticks, "right")) == 0)
    return _FrameIndex(index, rows[starts][runs], ticks), np.append(False, follows)


def _of_dated_samples(reader: ArrayReader, samples: np.ndarray) -> tuple[SampleIndex, np.ndarray]:
    """With no window, the step is the usual distance between the dates of the whole reader."""
    for name, info in reader._known_schema().items():
        if any(dim in TIME_NAMES and length != 1 for dim, length in zip(info.dims, info.shape or (), strict=True)):
            raise DataError(f"compute_stats: a sample of {name!r} has many time steps, along {info.dims}. {_WAY_OUT}")
    try:
        distances = np.diff(reader._dates_of(np.arange(0, len(reader), reader._tiles)).start)
    except DataError as error:
        raise DataError(f"compute_stats: tendencies need a time_window or dates. {error}") from None
    if not distances.all():
        raise DataError(f"compute_stats: several samples have one date, as the members of an ensemble do. {_WAY_OUT}")
    lengths, counts = np.unique(distances[distances > 0], return_counts=True)
    step = lengths[counts.argmax()] if len(lengths) else 0
    follows = (np.diff(samples) == 1) & (np.abs(distances[samples[:-1]] - step) <= MONTHS_DIFFER * step)
    kept = reader._index.stored_rows(samples * reader._tiles)
    return SampleIndex(reader._index.rows, 1, kept), np.append(False, follows)
