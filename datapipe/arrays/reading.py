"""Filling a batch: one buffer a field, and one call to each stored array."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from datapipe.arrays.catalog import Catalog, Entry
from datapipe.arrays.index import SampleIndex, Spots, WindowIndex
from datapipe.arrays.layout import Field
from datapipe.arrays.source import Read
from datapipe.errors import DataError, describe
from datapipe.rng import BatchKeys
from datapipe.subsampling import Rows, count

Empty = Callable[[Sequence[int], Any], np.ndarray]


class _Share(NamedTuple):
    """What one file gives to a buffer: the slots `places` (None for all), from these rows and time steps."""

    entry: Entry
    places: np.ndarray | None
    rows: np.ndarray
    times: Any


def read_samples(
    catalog: Catalog, index: SampleIndex, keys: BatchKeys, empty: Empty, *, gather: bool = True
) -> dict[str, np.ndarray] | None:
    """The stacked fields of these samples, or None if their shapes or dtypes differ.

    Without `gather`, every frame is a plain selection: the reference that the shortcuts are tested against.
    """
    size, entries = len(keys), functools.cache(catalog.entry)
    spots = index.locate(keys.indices)
    shares = frame_shares = _by_file(spots, entries)
    frame_samples = np.empty(0, np.int64)
    parts: dict[str, tuple[slice, int]] = {}
    if isinstance(index, WindowIndex):
        frame_samples, steps, parts = _frame_slots(size, *(tuple(o.tolist()) for o in index.window.offsets().values()))
        frame_shares = _by_file(index.locate_frames(keys.indices, frame_samples, steps), entries)
    first = shares[0].entry
    layout = first.layout
    for share in frame_shares:
        if share.entry.layout.signature != layout.signature:
            if size > 1:
                return None
            raise DataError(f"{share.entry}: a window joins it to {first}, whose fields differ in shape or dtype.")
    draws = (
        [_draw(entries(file), keys, place) for place, file in enumerate(spots.files.tolist())] if layout.cuts else []
    )
    batch: dict[str, np.ndarray] = {}
    for name, field in layout.fields.items():
        timed = field.time_axis is not None
        out = empty((len(frame_samples) if timed else size, *field.shape), field.array.dtype)
        if any(layout.cuts[number].mask for number in field.cuts.values()):
            out[...] = 0
        for share in (frame_shares if timed else shares) if out.size else ():
            _fill(name, share, out, draws, frame_samples if timed else None, gather)
        if timed:
            batch.update(
                (f"{part}/{name}", out[slots].reshape(size, n, *field.shape)) for part, (slots, n) in parts.items()
            )
        else:
            batch[name] = out
    for number, cut in enumerate(layout.cuts):
        if cut.mask:
            batch[cut.mask] = np.arange(cut.size) < np.array([count(rows[number]) for rows in draws])[:, None]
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


def _by_file(spots: Spots, entries: Callable[[int], Entry]) -> list[_Share]:
    files = spots.files.tolist()
    if files.count(files[0]) == len(files):
        return [_Share(entries(files[0]), None, spots.rows, spots.times)]
    places: dict[int, list[int]] = {}
    for place, file in enumerate(files):
        places.setdefault(file, []).append(place)
    shares = []
    for file, listed in places.items():
        own = np.array(listed)
        shares.append(_Share(entries(file), own, spots.rows[own], None if spots.times is None else spots.times[own]))
    return shares


def _draw(entry: Entry, keys: BatchKeys, place: int) -> list[Rows]:
    key = keys[place]
    try:
        return [cut.draw(key) for cut in entry.layout.cuts]
    except DataError as error:
        raise DataError(f"{entry}: {error}") from None


def _fill(
    name: str, share: _Share, out: np.ndarray, draws: list[list[Rows]], samples: np.ndarray | None, gather: bool
) -> None:
    field = share.entry.layout.fields[name]
    depth = len(field.outer_axes)
    try:
        if gather and not field.cuts and field.outer_axes == (0, 1)[:depth]:
            slabs = share.rows if field.sample_axis is not None else np.zeros_like(share.rows)
            if field.time_axis is not None:
                slabs = slabs * field.array.shape[field.time_axis] + share.times
            field.array.gather(depth, slabs, out, share.places)
        else:
            field.array.read_many(list(_reads(field, share, out, draws, samples)))
    except Exception as error:
        cause = describe(error).removeprefix(f"{share.entry}: ")
        raise DataError(f"{share.entry}: field {name!r} can't be read: {cause}") from error


def _reads(
    field: Field, share: _Share, out: np.ndarray, draws: list[list[Rows]], samples: np.ndarray | None
) -> Iterator[Read]:
    everything = field.array.everything()
    as_stored = tuple(None if axis in field.outer_axes else slice(None) for axis in range(len(everything)))
    for item, place in enumerate(range(len(out)) if share.places is None else share.places.tolist()):
        selection = list(everything)
        target: list[Any] = [slice(None)] * len(everything)
        for axis, at in [(field.sample_axis, share.rows), (field.time_axis, share.times)]:
            if axis is not None:
                selection[axis] = slice(int(at[item]), int(at[item]) + 1)
        frame = out[(place, *as_stored, ...)]
        sample = place if samples is None else samples[place]
        for runs in itertools.product(*(runs_of(draws[sample][number]) for number in field.cuts.values())):
            for axis, (rows, slots) in zip(field.cuts, runs, strict=True):
                selection[axis], target[axis] = rows, slots
            yield tuple(selection), frame[(*target, ...)]


def runs_of(rows: Rows) -> list[tuple[Any, slice]]:
    """Each run of rows, with where it goes."""
    if isinstance(rows, np.ndarray):
        return [(rows, slice(0, len(rows)))]
    runs, done = [], 0
    for run in rows:
        if length := run.stop - run.start:
            runs.append((run, slice(done, done + length)))
            done += length
    return runs
