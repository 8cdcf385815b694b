"""Reaching a batch of a stream, by reading up to it if need be."""

import itertools
from collections.abc import Iterator
from typing import Any

from datapipe.base.errors import DataError
from datapipe.base.rng import SampleKey
from datapipe.plan.stream import StreamPart
from datapipe.sources.stream import Share, StreamReader


class StreamReplay:
    """An open part of a stream. It only saves work: it seeks, by replay if need be, to whatever a task asks for."""

    def __init__(self, reader: StreamReader, part: StreamPart, alone: bool) -> None:
        self.part, self._reader, self._alone = part, reader, alone
        self._items = self._open()
        self.next_batch = 0

    def _open(self) -> Iterator[tuple[Any, SampleKey]]:
        batching, number, part, parts, shuffle = self.part
        for current in itertools.count() if number is None else [number]:
            empty = True
            for item in self._reader._keyed_items(Share(batching.seed, current, part, parts, self._alone), shuffle):
                empty = False
                yield item
            if empty and (number is None or parts == 1):
                raise DataError(
                    f"{type(self._reader).__name__} has no samples for worker {part} of {parts} in pass {current}. "
                    "Check that it can be read more than once, or use fewer ranks or workers."
                )

    def take(self) -> list[tuple[Any, SampleKey]]:
        size = self.part.batching.batch_size
        items = list(itertools.islice(self._items, size))
        self.next_batch += 1
        return [] if self.part.batching.drop_last and len(items) < size else items
