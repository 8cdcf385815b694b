"""Where the samples of one batch, or their frames, are stored: the file and the row for each slot of a buffer."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from datapipe.arrays.layout.catalog import Catalog, CatalogEntry, Stamps
from datapipe.arrays.layout.index import StoredAt
from datapipe.arrays.layout.sample import Field
from datapipe.base.runs import places_by_run


class Entries(dict[Any, CatalogEntry]):
    """The files of one batch, by number, and single rows of ragged files, by `(file, row)`."""

    def __init__(self, catalog: Catalog, stamps: Stamps) -> None:
        self._catalog, self._stamps = catalog, stamps

    def __missing__(self, key: Any) -> CatalogEntry:
        found = self[key[0]].of_row(key[1]) if type(key) is tuple else self._catalog.entry(key, stamps=self._stamps)
        self[key] = found
        return found


class FileShare:
    """What one file gives to a buffer: the slots `places` (None for all), from these rows and time steps."""

    __slots__ = ("_slabs", "entry", "places", "rows", "times")

    def __init__(self, entry: CatalogEntry, places: np.ndarray | None, rows: np.ndarray, times: Any) -> None:
        self.entry, self.places, self.rows, self.times = entry, places, rows, times
        self._slabs: dict[tuple[int | None, int | None], np.ndarray] = {}

    @property
    def slots(self) -> Sequence[int]:
        return range(len(self.rows)) if self.places is None else self.places.tolist()

    def slabs(self, field: Field) -> np.ndarray:
        """The frames' numbers along the field's outer axes, flattened into one. Most fields have the same."""
        if (slabs := self._slabs.get(axes := (field.sample_axis, field.time_axis))) is None:
            slabs = self.rows if field.sample_axis is not None else np.zeros(len(self.rows), np.int64)
            if field.time_axis is not None:
                slabs = slabs * self.entry.layout.frames + self.times
            self._slabs[axes] = slabs
        return slabs


class Slots:
    """The slots of a buffer, each of which takes a sample or a frame.

    Attributes:
        distinct: The files, each once. The first slot's comes first.
        sources: For each slot, the place of its file in `distinct`. With one file it is just 0.
        samples: For frames, the place of each one's sample in the batch.
    """

    _entries: list[CatalogEntry] | None = None
    _shares: list[FileShare] | None = None

    def __init__(self, at: StoredAt, entries: Entries, samples: np.ndarray | None = None) -> None:
        self._rows, self.samples = at.rows, samples
        self._times: Any = at.times
        self._number(files := at.files.tolist(), entries)
        if any(entry.layout.ragged for entry in self.distinct):
            ragged = [entries[file].layout.ragged for file in files]
            keys = zip(files, at.rows.tolist(), ragged, strict=True)
            self._number([(file, row) if apart else file for file, row, apart in keys], entries)
            self._rows = np.where(ragged, 0, at.rows)

    def _number(self, keys: list[Any], entries: Entries) -> None:
        numbers = dict(zip(dict.fromkeys(keys), itertools.count()))
        self.distinct = [entries[key] for key in numbers]
        self.sources: Any = np.array(operator.itemgetter(*keys)(numbers)) if len(numbers) > 1 else 0

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def entries(self) -> list[CatalogEntry]:
        """The file of each slot."""
        if len(self.distinct) == len(self._rows):
            return self.distinct
        if self._entries is None:
            self._entries = [self.distinct[source] for source in np.broadcast_to(self.sources, len(self)).tolist()]
        return self._entries

    def frames(self, field: Field) -> np.ndarray:
        """Each slot's number among the frames of its file, which run through the samples and then through time."""
        if field.time_axis is None:
            return self._rows
        if field.sample_axis is None:
            return self._times
        return self._rows * np.array([entry.layout.frames for entry in self.distinct])[self.sources] + self._times

    @property
    def shares(self) -> list[FileShare]:
        if self._shares is None:
            rows, times = self._rows, self._times
            places = places_by_run(self.entries) if len(self.distinct) > 1 else dict.fromkeys(self.distinct)
            self._shares = [
                FileShare(entry, None, rows, times)
                if own is None
                else FileShare(entry, own, rows[own], None if times is None else times[own])
                for entry, own in places.items()
            ]
        return self._shares


@functools.lru_cache(maxsize=16)
def frame_slots(size: int, *offsets: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray, dict[str, tuple[slice, int]]]:
    """For a batch of windows: each slot's sample and time offset, and each part's slots and number of frames.

    Inputs and targets share a buffer, so that a chunk which holds both is decoded once.
    """
    samples = np.concatenate([np.repeat(np.arange(size), len(steps)) for steps in offsets])
    inputs = size * len(offsets[0])
    slots = [(slice(0, inputs), len(offsets[0])), (slice(inputs, None), len(offsets[-1]))][: len(offsets)]
    steps = np.concatenate([np.tile(steps, size) for steps in offsets])
    return samples, steps, dict(zip(("input", "target"), slots, strict=False))
