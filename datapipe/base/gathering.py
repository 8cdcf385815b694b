"""Rows of several mapped files, put in a batch's order by one copy.

A copy for each row gives up the GIL each time, and one for each file needs a second to put the rows in order.
"""

import math
from typing import Any, NamedTuple

import numpy as np

_SMALLEST_PIECE = 64


class MappedRows(NamedTuple):
    """`count` rows, one after another from `offset` in a buffer."""

    buffer: Any
    offset: int
    count: int  # type: ignore[assignment]


class _Wanted(NamedTuple):
    files: list[MappedRows]
    sources: Any
    rows: np.ndarray
    places: Any


class Gather:
    """Collects which stored row goes to each row of some buffers. The members of a mix add to the same one."""

    def __init__(self, max_files: int) -> None:
        self._max_files = max_files
        self._wanted: dict[int, tuple[np.ndarray, list[_Wanted]]] = {}
        self._bytes: dict[int, tuple[np.ndarray, int]] = {}

    def add(self, out: np.ndarray, files: list[MappedRows], sources: Any, rows: np.ndarray, places: Any) -> None:
        """Have `out[places[i]]` set to row `rows[i]` of `files[sources[i]]`. With one file, `sources` is 0."""
        if len(self._bytes) > self._max_files:
            self.run()
        for buffer, _, _ in files:
            if id(buffer) not in self._bytes:
                whole = np.frombuffer(buffer, np.uint8)
                self._bytes[id(buffer)] = whole, whole.ctypes.data
        wanted = _Wanted(files, sources, rows, slice(None) if places is None else places)
        self._wanted.setdefault(id(out), (out, []))[1].append(wanted)

    def run(self) -> None:
        copies = [(out, wanted, self._as_one(out, wanted)) for out, wanted in self._wanted.values()]
        for out, wanted, found in copies:
            if found is None:
                self._copy_by_file(out, wanted)
            else:
                pieces, numbers = found
                pieces.take(numbers, 0, np.ndarray((len(numbers), pieces.shape[1]), np.uint8, out), mode="clip")
        self._wanted, self._bytes = {}, {}

    def _as_one(self, out: np.ndarray, wanted: list[_Wanted]) -> tuple[np.ndarray, np.ndarray] | None:
        """The files as one array of equal pieces, and the pieces that fill `out`. None if they don't line up.

        That array also covers the memory between the files, so every row is checked to lie within its own.
        """
        width, files = out.nbytes // len(out), [file for own in wanted for file in own.files]
        starts = [self._bytes[id(buffer)][1] + offset for buffer, offset, _ in files]
        low = min(starts)
        piece = math.gcd(width, *(start - low for start in starts))
        if piece < min(width, _SMALLEST_PIECE) or sum(len(own.rows) for own in wanted) != len(out):
            return None
        sources, rows = wanted[0].sources, wanted[0].rows
        if len(wanted) > 1:
            (sources, rows), first = np.empty((2, len(out)), np.int64), 0
            for own in wanted:
                sources[own.places], rows[own.places] = own.sources + first, own.rows
                first += len(own.files)
        elif not isinstance(wanted[0].places, slice):
            return None
        counts, each = [file.count for file in files], width // piece
        # Without its sign, a negative row is too large.
        if np.count_nonzero(rows.view(np.uint64) >= np.array(counts, np.uint64)[sources]):
            raise IndexError("a row lies outside its file.")
        firsts = [(start - low) // piece for start in starts]
        numbers = np.add.outer(np.array(firsts)[sources] + rows * each, np.arange(each)).ravel()
        shape = max(first + count * each for first, count in zip(firsts, counts, strict=True)), piece
        return np.asarray(_Memory(low, shape)), numbers

    def _copy_by_file(self, out: np.ndarray, wanted: list[_Wanted]) -> None:
        target = np.ndarray((len(out), out.nbytes // len(out)), np.uint8, out)
        for files, sources, rows, places in wanted:
            slots = np.arange(len(out))[places]
            for number, (buffer, offset, count) in enumerate(files):
                own = np.flatnonzero(sources == number) if len(files) > 1 else slice(None)
                scatter(np.ndarray((count, target.shape[1]), np.uint8, buffer, offset), rows[own], target, slots[own])


class _Memory:
    def __init__(self, address: int, shape: tuple[int, int]) -> None:
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": shape, "data": (address, True)}


def scatter(stored: np.ndarray, rows: np.ndarray, out: np.ndarray, places: np.ndarray) -> None:
    """`out[places] = stored[rows]`, for rows of bytes. Small ones are quicker copied twice than one by one."""
    if stored.shape[1] < 1 << 15:
        out[places] = stored.take(rows, 0, mode="clip")
        return
    for place, row in zip(places.tolist(), rows.tolist(), strict=True):
        out[place] = stored[row]
