"""The buffers of a batch: one for each field, stacked, joined or padded as the later stages want it."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from datapipe.arrays.copying import Reads
from datapipe.arrays.layout.axes import Field
from datapipe.arrays.layout.index import SampleIndex
from datapipe.arrays.layout.slots import BatchSlots, Entries
from datapipe.base.batch import Columns, Part
from datapipe.base.columns import Column, Joined, Listed, Padded, Scattered, Stacked, ragged_axis, with_length
from datapipe.base.memory import Memory
from datapipe.base.runs import places_by_run
from datapipe.sources.request import ColumnRequest

Shape = tuple[int, ...]
_FEW_FRAMES = 16


def read_parts(entries: Entries, index: SampleIndex, request: ColumnRequest, shortcuts: bool = True) -> list[Part]:
    """The requested samples as columns, in a part for each set of fields and dtypes."""
    keys = request.keys
    apart = request.shared is None and not any(own.blueprint.is_read_into for own in request.destinations)
    if shortcuts and entries.has_one_file and apart and (rows := entries[0].layout.plain_rows):
        return [Part(None, _rows_of_one_file(rows, index.stored_rows(keys.indices), request.memory))]
    slots = BatchSlots(entries, index, keys.indices)
    if len({entry.layout.kind for entry in slots.samples.distinct}) == 1:
        return [Part(None, _Buffers(request, slots, shortcuts).filled())]
    return [
        part.within(places)
        for places in places_by_run([entry.layout.kind for entry in slots.samples.entries]).values()
        for part in read_parts(entries, index, ColumnRequest(keys.take(places), request.memory), shortcuts)
    ]


def _rows_of_one_file(fields: dict[str, Field], rows: np.ndarray, memory: Memory) -> Columns:
    """The commonest batch has nothing to plan: the samples' numbers are the rows to take of each array."""
    buffers = {name: memory.empty((len(rows), *field.shape), field.array.dtype) for name, field in fields.items()}
    columns: Columns = {name: Stacked(memory.tensor(out)) for name, out in buffers.items()}
    for name, field in fields.items():
        field.array.gather(1, rows, buffers[name], None)
    return columns


class _Buffers:
    """The columns of samples that have the same fields and dtypes."""

    def __init__(self, request: ColumnRequest, slots: BatchSlots, shortcuts: bool) -> None:
        self._request, self._memory, self._slots, self._shortcuts = request, request.memory, slots, shortcuts
        self._samples, self._offsets = slots.samples, slots.offsets
        self._size, self._frames = len(request.keys.indices), sum(map(len, slots.offsets))
        gather = None if request.shared is None else request.shared.gather
        self._reads = Reads(slots.samples, request.keys, shortcuts, gather)

    def filled(self) -> Columns:
        samples, columns = self._samples, Columns()
        layout = samples.distinct[0].layout
        others = [entry.layout for entry in samples.distinct if entry.layout.shapes != layout.shapes]
        for name, field in layout.fields.items():
            alike = not others or all(other.fields[name].shape == field.shape for other in others)
            columns |= self._dense(name, field) if alike else self._ragged(name, field)
        for number, cut in enumerate(layout.cuts):
            if cut.mask:
                used = [[runs[number][-1][1].stop if runs[number] else 0] for runs in self._reads.draws]
                mask = self._memory.empty((len(used), cut.size), bool)
                columns[cut.mask] = Stacked(self._memory.tensor(np.less(np.arange(cut.size), used, out=mask)))
        self._reads.run()
        return columns

    def _dense(self, name: str, field: Field) -> Columns:
        request, timed = self._request, field.time_axis is not None
        in_runs, moved = timed and self._shortcuts and not self._gathers_frames(field), None
        slots = self._slots.frames(in_runs=in_runs) if timed else self._samples
        if request.shared is None:
            out, columns = self._stack(name, field, self._size)
        else:
            kind = name, field.shape, field.array.dtype, timed and tuple(map(len, self._offsets))
            if kind not in (buffers := request.shared.buffers):
                buffers[kind] = self._stack(name, field, request.total)
            out, whole = buffers[kind]
            columns = {key: Scattered(column.values, request.places) for key, column in whole.items()}
            moved = _frames_of(request.places, request.total, self._offsets) if timed else request.places
        if field.padded:
            out[... if moved is None else moved] = 0
        if in_runs:
            self._reads.fill_runs(name, slots, out, moved)
        elif not out.flags.c_contiguous:
            self._reads.fill(name, slots, [out[slot, ...] for slot in range(len(out))], moved)
        elif not field.stored_bytes or moved is not None or not self._reads.copy_end_to_end(name, slots, out):
            self._reads.fill(name, slots, out, moved)
        return columns

    def _gathers_frames(self, field: Field) -> bool:
        """Whether a batch's frames are quicker to take all in one call, each by its number, than run by run."""
        chunks, axis = field.array.chunks, field.time_axis or 0
        return field.in_slabs and (not chunks or chunks[axis] == 1) and self._frames <= _FEW_FRAMES

    def _stack(self, name: str, field: Field, size: int) -> tuple[np.ndarray, dict[str, Any]]:
        """A buffer for `size` samples, and its columns."""
        memory, shape = self._memory, field.shape
        for destination in self._request.destinations:
            lengths = zip(("input/", "target/"), ((len(steps),) for steps in self._offsets), strict=False)
            parts = {"": ()} if field.time_axis is None else dict(lengths)
            if lent := destination.for_read(name, size, parts, shape, field.array.dtype):
                return lent[0], {key: Stacked(values) for key, values in lent[1].items()}
        if field.time_axis is None:
            out = memory.empty((size, *shape), field.array.dtype)
            return out, {name: Stacked(memory.tensor(out))}
        out = memory.empty((size * self._frames, *shape), field.array.dtype)
        columns, start = {}, 0
        for part, steps in zip(("input", "target"), self._offsets, strict=False):
            frames = out[start : (start := start + size * len(steps))]
            columns[f"{part}/{name}"] = Stacked(memory.tensor(frames.reshape(size, len(steps), *shape)))
        return out, columns

    def _ragged(self, name: str, first: Field) -> Columns:
        shapes = [entry.layout.fields[name].shape for entry in self._samples.entries]
        axis = ragged_axis(shapes)
        if first.time_axis is None:
            column, buffer = self._column(first, shapes, axis)
            in_order = isinstance(column, Joined) and not axis
            if not (in_order and first.stored_bytes and self._reads.copy_end_to_end(name, self._samples, buffer[0])):
                self._reads.fill(name, self._samples, _views(column, buffer))
            return {name: column}
        columns, targets = Columns(), list[np.ndarray]()
        for part, steps in zip(("input", "target"), self._offsets, strict=False):
            stacked = [(len(steps), *shape) for shape in shapes]
            column, buffer = self._column(first, stacked, None if axis is None else axis + 1)
            columns[f"{part}/{name}"] = column
            targets += [view[step, ...] for view in _views(column, buffer) for step in range(len(steps))]
        self._reads.fill(name, self._slots.frames(in_runs=False), targets)
        return columns

    def _column(self, field: Field, shapes: list[Shape], axis: int | None) -> tuple[Column, list[np.ndarray]]:
        """An empty column for samples that differ along `axis`, or along several, and its arrays."""
        memory, dtype, pad_value = self._memory, field.array.dtype, self._request.pad_value
        if axis is None:
            arrays = [memory.empty(shape, dtype) for shape in shapes]
            for array in arrays if field.padded else ():
                array[...] = 0
            return Listed([memory.tensor(array) for array in arrays]), arrays
        counts = [shape[axis] for shape in shapes]
        column: Column
        if pad_value is None:
            out = memory.empty(with_length(shapes[0], axis, sum(counts)), dtype)
            column = Joined(memory.tensor(out), counts, axis)
        else:
            out = memory.empty((len(shapes), *with_length(shapes[0], axis, max(counts))), dtype)
            column = Padded(memory.tensor(out), counts, axis)
            for sample, count in zip(out, counts, strict=True):
                sample[(*[slice(None)] * axis, slice(count, None))] = pad_value if dtype.kind in "fc" else 0
        for view in _views(column, [out]) if field.padded else ():
            view[...] = 0
        return column, [out]


def _views(column: Column, arrays: list[np.ndarray]) -> list[np.ndarray]:
    """Each sample's place in a column's arrays."""
    return [arrays[0][part] for part in column.extents()] if isinstance(column, Joined | Padded) else arrays


def _frames_of(places: np.ndarray, total: int, offsets: Sequence[Shape]) -> np.ndarray:
    """The slots that the windows at `places` have in a buffer of `total` windows."""
    starts = itertools.accumulate([0, *(total * len(steps) for steps in offsets)])
    return np.concatenate(
        [
            (start + places[:, None] * len(steps) + np.arange(len(steps))).ravel()
            for start, steps in zip(starts, offsets, strict=False)
        ]
    )
