"""Arrays that show another array in a different way."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from datapipe.arrays.source import Array, Read, Selection


class ArrayView(Array):
    """Takes from `parent` all of its description that is not given. A subclass defines `read_many`."""

    def __init__(self, parent: Array, **changes: Any) -> None:
        kept = {name: getattr(parent, name) for name in ("shape", "dtype", "dims", "attrs", "chunks", "compression")}
        super().__init__(**kept | changes)
        self.parent, self.watch = parent, parent.watch

    def read(self, selection: Selection, out: np.ndarray) -> None:
        self.read_many([(selection, out)])

    def close(self) -> None:
        self.parent.close()


class ReversedArray(ArrayView):
    """The axes in reverse order: how column-major data looks to a row-major format."""

    def __init__(self, parent: Array) -> None:
        chunks = parent.chunks and parent.chunks[::-1]
        super().__init__(parent, shape=parent.shape[::-1], dims=parent.dims[::-1], chunks=chunks)

    def read_many(self, reads: Sequence[Read]) -> None:
        self.parent.read_many([(selection[::-1], out.T) for selection, out in reads])


class MemberArray(ArrayView):
    """One member of a compound dtype. A member that is itself an array adds its axes at the end."""

    def __init__(self, parent: Array, member: str) -> None:
        dtype = parent.dtype[member]
        super().__init__(
            parent,
            shape=parent.shape + dtype.shape,
            dtype=dtype.base,
            dims=parent.dims + (None,) * dtype.ndim,
            chunks=parent.chunks and parent.chunks + dtype.shape,
            attrs={},
        )
        self._member = member

    def read_many(self, reads: Sequence[Read]) -> None:
        ndim = self.parent.ndim
        records = [(selection[:ndim], np.empty(out.shape[:ndim], self.parent.dtype)) for selection, out in reads]
        self.parent.read_many(records)
        for (selection, out), (_, values) in zip(reads, records, strict=True):
            out[...] = values[self._member][(..., *selection[ndim:])]


def with_members(name: str, array: Array) -> dict[str, Array]:
    """The array itself or, for a compound dtype, its members at any depth."""
    if array.dtype.names is None:
        return {name: array}
    members = [with_members(f"{name}/{member}", MemberArray(array, member)) for member in array.dtype.names]
    return {path: leaf for member in members for path, leaf in member.items()}
