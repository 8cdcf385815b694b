"""One tensor shard: where its samples lie, and its bytes while a loader holds it."""

import json
import math
import operator
import sys
from collections.abc import Mapping, Sequence
from typing import IO, Any, NamedTuple

import numpy as np
import torch

from datapipe.arrays.filling import Empty
from datapipe.arrays.stored.contiguous import ContiguousArray
from datapipe.arrays.stored.spanning import Span
from datapipe.base.errors import DataError, describe
from datapipe.base.limits import check_header_size
from datapipe.base.locks import ForkSafeLock
from datapipe.base.memory import TORCH_DTYPES
from datapipe.shards.format import shapes_name, values_name
from datapipe.storage.location import Blob, Location

_NUMPY_DTYPES = {torch_dtype: dtype for dtype, torch_dtype in TORCH_DTYPES.items()}


def carrier(dtype: torch.dtype) -> np.dtype:
    """The NumPy dtype in which to move values of `dtype`: integers, for those such as bfloat16 that NumPy lacks."""
    return _NUMPY_DTYPES.get(dtype) or np.dtype(f"u{dtype.itemsize}")


class _HeldBlob(Blob):
    """A file that is read from memory while `held` is set."""

    held: Any = None

    def __init__(self, blob: Blob) -> None:
        self.inner, self.location, self.size = blob, blob.location, blob.size

    def mapped(self) -> Any:
        held = self.held
        return self.inner.mapped() if held is None else held

    def read_many(self, ranges: Sequence[tuple[int, int]]) -> list[Any]:
        held = self.held
        return self.inner.read_many(ranges) if held is None else [held[start:stop] for start, stop in ranges]

    def file(self) -> IO[bytes]:
        return self.inner.file()

    def close(self) -> None:
        self.held = None
        self.inner.close()


class _Ragged(NamedTuple):
    offset: int
    dtype: np.dtype
    shapes: np.ndarray
    starts: np.ndarray


class Contents:
    """A shard's header, checked against the index. `stacked` has the fields whose samples share a shape."""

    def __init__(self, blob: _HeldBlob, samples: int, fields: Mapping[str, torch.dtype]) -> None:
        self.blob = blob
        self.stacked: dict[str, ContiguousArray] = {}
        self._ragged: dict[str, _Ragged] = {}
        start = 8 + int.from_bytes(blob.head(8), "little")
        check_header_size(start, f"{blob.location}: the header")
        blob.check_range(0, start)
        header = json.loads(bytes(blob.read(8, start)))
        spans = sorted(tuple(item["data_offsets"]) for name, item in header.items() if name != "__metadata__")
        if [low for low, _ in spans] + [blob.size - start] != [0] + [high for _, high in spans]:
            raise ValueError("its tensors don't fill it")

        def array(name: str, dtype: np.dtype, is_complex: bool = False) -> ContiguousArray:
            (low, high), shape = header[name]["data_offsets"], header[name]["shape"]
            found = ContiguousArray(blob, start + low, shape[:-1] if is_complex else shape, dtype.newbyteorder("<"))
            if found.nbytes != high - low or min(found.shape) < 0:
                raise ValueError(f"the shape of {name!r} does not fit its bytes")
            return found

        for name, dtype in fields.items():
            values = array(values_name(name), carrier(dtype), dtype.is_complex)
            if shapes_name(name) not in header:
                self.stacked[name], fits = values, values.shape[0] == samples
            else:
                shapes = array(shapes_name(name), np.dtype("int64")).load()
                starts = np.cumsum([0, *map(math.prod, shapes.tolist())])
                fits = len(shapes) == samples and shapes.min() >= 0 and starts[-1] == values.shape[0]
                self._ragged[name] = _Ragged(
                    start + header[values_name(name)]["data_offsets"][0], values.dtype, shapes, starts
                )
            if not fits:
                raise ValueError(f"{name!r} does not have the {samples} samples that the index lists")
        self.offsets = {name: start + header[values_name(name)]["data_offsets"][0] for name in self.stacked}
        self.signature = None if self._ragged else [array.shape[1:] for array in self.stacked.values()]

    def sample(self, name: str, row: int) -> ContiguousArray:
        if name in self.stacked:
            shape, dtype = self.stacked[name].shape[1:], self.stacked[name].dtype
            offset = self.offsets[name] + row * math.prod(shape) * dtype.itemsize
        else:
            first, dtype, shapes, starts = self._ragged[name]
            shape, offset = shapes[row].tolist(), first + int(starts[row]) * dtype.itemsize
        return ContiguousArray(self.blob, offset, shape, dtype.newbyteorder("<"))


class ShardGroup:
    """The shards from which a batch is drawn."""

    def __init__(self, shards: list[Contents]) -> None:
        self._shards, self._buffers = shards, [shard.blob.mapped() for shard in shards]
        first = shards[0]
        self._stacks = first.signature is not None and all(shard.signature == first.signature for shard in shards)
        self._spans: dict[str, Span | None] = {}
        if self._stacks and None not in self._buffers and sys.byteorder == "little":
            for name, array in first.stacked.items():
                width = math.prod(array.shape[1:]) * array.dtype.itemsize
                self._spans[name] = Span.over(self._buffers, [shard.offsets[name] for shard in shards], width)

    def is_of(self, shards: list[Contents]) -> bool:
        return shards == self._shards and all(map(operator.is_, self._buffers, [s.blob.mapped() for s in shards]))

    def read(self, sources: np.ndarray, rows: np.ndarray, empty: Empty) -> dict[str, np.ndarray] | None:
        """Row `rows[i]` of shard `sources[i]` for each i, stacked, or None if samples differ in shape."""
        if not self._stacks:
            return None
        batch = {}
        for name, array in self._shards[0].stacked.items():
            batch[name] = out = empty((len(rows), *array.shape[1:]), array.dtype)
            if span := self._spans.get(name):
                span.gather(sources, rows, out)
                continue
            for source, shard in enumerate(self._shards) if out.size else ():
                places = np.flatnonzero(sources == source)
                shard.stacked[name].gather(1, rows[places], out, places)
        return batch


class Shard:
    def __init__(self, location: Location, entry: Mapping[str, Any], fields: Mapping[str, torch.dtype]) -> None:
        self.location, self.entry, self._fields = location, entry, fields
        self._blob: _HeldBlob | None = None
        self._contents: Contents | None = None
        self._stamp: Any = None
        self._lock = ForkSafeLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Shard, (self.location, self.entry, self._fields)

    def _current_blob(self) -> _HeldBlob:
        try:
            stamp = self.location.stamp()
            if self._blob is None or stamp != self._stamp:
                blob = self.location.blob()
                if blob.size != self.entry["bytes"]:
                    raise DataError(
                        f"{self.location}: the shard has {blob.size:,} bytes, and the index says "
                        f"{self.entry['bytes']:,}. It is truncated or damaged: copy or write it again."
                    )
                self._blob, self._stamp = _HeldBlob(blob), stamp
        except FileNotFoundError:
            raise DataError(
                f"{self.location}: the shard is missing. Copy it again or, if the shards were rewritten, build the "
                "reader again."
            ) from None
        return self._blob

    def contents(self) -> Contents:
        blob, contents = self._current_blob(), self._contents
        if contents is None or contents.blob is not blob:
            try:
                contents = self._contents = Contents(blob, self.entry["samples"], self._fields)
            except DataError:
                raise
            except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
                raise DataError(
                    f"{self.location}: the shard is damaged ({describe(error)}). Copy or write it again."
                ) from error
        return contents

    def hold(self) -> None:
        """Read the whole shard, and serve reads from memory until `drop`."""
        with self._lock:
            blob = self._current_blob()
            if blob.held is None:
                blob.held = blob.inner.whole()

    def drop(self) -> None:
        if (blob := self._blob) is not None:
            blob.close()
