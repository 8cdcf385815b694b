"""Filling a batch: one buffer a field, and one call to each stored array."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from datapipe.arrays.layout.catalog import Catalog, CatalogEntry
from datapipe.arrays.layout.index import SampleIndex, StoredAt, WindowIndex
from datapipe.arrays.layout.sample import Field
from datapipe.arrays.source import Read
from datapipe.base.errors import DataError, describe
from datapipe.base.rng import BatchKeys, SampleKey
from datapipe.selection.subsampling import Rows

Empty = Callable[[Sequence[int], Any], np.ndarray]
Runs = list[tuple[Any, slice]]
Copies = list[tuple[np.ndarray, np.ndarray]]

_COPIES_AT_ONCE = 8
"""A planned copy keeps its file open, even past the budget for descriptors, so only this many wait."""


class _Entries(dict[int, CatalogEntry]):
    """The files of one batch, each checked for changes once."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def __missing__(self, file: int) -> CatalogEntry:
        entry = self[file] = self._catalog.entry(file)
        return entry


class _Share:
    """What one file gives to a buffer: the slots `places` (None for all), from these rows and time steps."""

    __slots__ = ("_slabs", "entry", "places", "rows", "times")

    def __init__(self, entry: CatalogEntry, places: np.ndarray | None, rows: np.ndarray, times: Any) -> None:
        self.entry, self.places, self.rows, self.times = entry, places, rows, times
        self._slabs: dict[tuple[int | None, int | None], np.ndarray] = {}

    def slots(self, out: np.ndarray) -> Sequence[int]:
        return range(len(out)) if self.places is None else self.places.tolist()

    def slabs(self, field: Field) -> np.ndarray:
        """The frames' numbers along the field's outer axes, flattened into one. Most fields have the same."""
        if (slabs := self._slabs.get(axes := (field.sample_axis, field.time_axis))) is None:
            slabs = self.rows if field.sample_axis is not None else np.zeros(len(self.rows), np.int64)
            if field.time_axis is not None:
                slabs = slabs * self.entry.layout.frames + self.times
            self._slabs[axes] = slabs
        return slabs


def read_samples(
    catalog: Catalog, index: SampleIndex, keys: BatchKeys, empty: Empty, *, gather: bool = True
) -> dict[str, np.ndarray] | None:
    """The stacked fields of these samples, or None if their shapes or dtypes differ.

    Without `gather`, every frame is a plain selection: the reference that the shortcuts are tested against.
    """
    size, entries = len(keys), _Entries(catalog)
    frame_samples, parts = None, dict[str, tuple[slice, int]]()
    if isinstance(index, WindowIndex):
        frame_samples, steps, parts = _frame_slots(size, *index.offsets)
        spots, frame_spots = index.locate_frames(keys.indices, frame_samples, steps)
        shares, frame_shares = _by_file(spots, entries), _by_file(frame_spots, entries)
    else:
        spots = index.locate(keys.indices)
        shares = frame_shares = _by_file(spots, entries)
    first = shares[0].entry
    layout = first.layout
    for share in frame_shares:
        if share.entry is not first and share.entry.layout.signature != layout.signature:
            if size > 1:
                return None
            raise DataError(f"{share.entry}: a window joins it to {first}, whose fields differ in shape or dtype.")
    files = spots.files.tolist() if layout.cuts else ()
    draws = [_draw(entries[file], keys[place]) for place, file in enumerate(files)]
    batch: dict[str, np.ndarray] = {}
    # All is planned before anything is copied: a copy empties the CPU's caches, and Python is slow after each.
    fills: list[tuple[str, CatalogEntry, Callable[[], None]]] = []
    copies: Copies = []
    for name, field in layout.fields.items():
        samples = None if field.time_axis is None else frame_samples
        out = empty((size if samples is None else len(samples), *field.shape), field.array.dtype)
        if field.padded:
            out[...] = 0
        for share in (shares if samples is None else frame_shares) if out.size else ():
            if gather and draws and (slices := _slices(share.entry.layout.fields[name], share, out, draws)):
                copies += slices
                if len(copies) >= _COPIES_AT_ONCE:
                    _copy(copies)
            else:
                fills.append((name, share.entry, _fill(name, share, out, draws, samples, gather)))
        if samples is None:
            batch[name] = out
        else:
            for part, (slots, frames) in parts.items():
                batch[f"{part}/{name}"] = out[slots].reshape(size, frames, *field.shape)
    for number, cut in enumerate(layout.cuts):
        if cut.mask:
            batch[cut.mask] = np.arange(cut.size) < np.array([[_filled(runs[number])] for runs in draws])
    _copy(copies)
    for name, entry, fill in fills:
        try:
            fill()
        except Exception as error:
            cause = describe(error).removeprefix(f"{entry}: ")
            raise DataError(f"{entry}: field {name!r} can't be read: {cause}") from error
    return batch


@functools.lru_cache(maxsize=16)
def _frame_slots(size: int, *offsets: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray, dict[str, tuple[slice, int]]]:
    """Each slot's sample and time offset, and the slots of each part.

    Inputs and targets share a buffer, so that a chunk which holds both is decoded once.
    """
    samples = np.concatenate([np.repeat(np.arange(size), len(steps)) for steps in offsets])
    inputs = size * len(offsets[0])
    slots = [(slice(0, inputs), len(offsets[0])), (slice(inputs, None), len(offsets[-1]))][: len(offsets)]
    steps = np.concatenate([np.tile(steps, size) for steps in offsets])
    return samples, steps, dict(zip(("input", "target"), slots, strict=False))


def _by_file(spots: StoredAt, entries: _Entries) -> list[_Share]:
    files = spots.files.tolist()
    if files.count(files[0]) == len(files):
        return [_Share(entries[files[0]], None, spots.rows, spots.times)]
    places: dict[int, list[int]] = {}
    for place, file in enumerate(files):
        places.setdefault(file, []).append(place)
    shares = []
    for file, listed in places.items():
        own = np.array(listed)
        shares.append(_Share(entries[file], own, spots.rows[own], None if spots.times is None else spots.times[own]))
    return shares


def _draw(entry: CatalogEntry, key: SampleKey) -> list[Runs]:
    try:
        return [runs_of(cut.draw(key)) for cut in entry.layout.cuts]
    except DataError as error:
        raise DataError(f"{entry}: {error}") from None


def _filled(runs: Runs) -> int:
    return runs[-1][1].stop if runs else 0


def _slices(field: Field, share: _Share, out: np.ndarray, draws: list[list[Runs]]) -> Copies | None:
    """One file's share of a buffer as pairs of views, if it consists of blocks of mapped rows."""
    cut = field.leading_cut
    try:
        if cut is None or (values := field.array.mapped()) is None:
            return None
    except (OSError, DataError):
        return None  # The general path names the file and the field.
    copies = []
    for item, place in enumerate(share.slots(out)):
        sample = values if field.sample_axis is None else values[share.rows[item]]
        for rows, target in draws[place][cut]:
            if type(rows) is not slice:
                return None
            copies.append((out[place, target], sample[rows]))
    return copies


def _copy(copies: Copies) -> None:
    for target, values in copies:
        target[...] = values
    copies.clear()


def _fill(
    name: str, share: _Share, out: np.ndarray, draws: list[list[Runs]], samples: np.ndarray | None, gather: bool
) -> Callable[[], None]:
    """The call that fills one file's share of a buffer."""
    field = share.entry.layout.fields[name]
    depth = len(field.outer_axes)
    if not gather or field.cuts or field.outer_axes != (0, 1)[:depth]:
        return functools.partial(field.array.read_many, _reads(field, share, out, draws, samples))
    return functools.partial(field.array.gather, depth, share.slabs(field), out, share.places)


def _reads(
    field: Field, share: _Share, out: np.ndarray, draws: list[list[Runs]], samples: np.ndarray | None
) -> list[Read]:
    reads = []
    selection, target = list(field.everything), list(field.as_stored)
    for item, place in enumerate(share.slots(out)):
        if field.sample_axis is not None:
            selection[field.sample_axis] = slice(row := int(share.rows[item]), row + 1)
        if field.time_axis is not None:
            selection[field.time_axis] = slice(time := int(share.times[item]), time + 1)
        drawn = draws[place if samples is None else samples[place]] if field.cuts else []
        for runs in itertools.product(*[drawn[number] for number in field.cuts.values()]):
            for axis, run in zip(field.cuts, runs, strict=True):
                selection[axis], target[axis] = run
            reads.append((tuple(selection), out[(place, *target, ...)]))
    return reads


def runs_of(rows: Rows) -> Runs:
    """Each run of rows, with where it goes."""
    if isinstance(rows, np.ndarray):
        return [(rows, slice(0, len(rows)))]
    runs, done = [], 0
    for run in rows:
        if length := run.stop - run.start:
            runs.append((run, slice(done, done + length)))
            done += length
    return runs
