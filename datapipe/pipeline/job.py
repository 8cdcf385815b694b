"""The host's work for one task: read, transform and collate. Every backend runs this same code."""

import logging
from collections.abc import Callable, MutableMapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import torch

from datapipe.base.errors import DataError, SampleError, ShapeError, describe, listing
from datapipe.base.memory import Memory
from datapipe.base.rng import BatchKeys, SampleKey, globals_restored, seed_globals
from datapipe.pipeline.collate import collate, unstack
from datapipe.pipeline.dataset import Dataset
from datapipe.pipeline.device import pinned
from datapipe.pipeline.replay import StreamReplay
from datapipe.plan.base import Task
from datapipe.plan.stream import StreamTask
from datapipe.sources.base import Metadata, Sample
from datapipe.sources.indexed import Reader
from datapipe.sources.stream import StreamReader

_log = logging.getLogger("datapipe")
_SUBSTITUTES_TRIED = 64


@dataclass(slots=True)
class Loaded:
    """A task's result. It has no keys if the task was empty, or its part of a stream has `ended`."""

    keys: BatchKeys | None
    data: Any = None
    metadata: list[Metadata] | None = None
    failures: list[str] = field(default_factory=list)
    ended: bool = False
    read_seconds: float = 0.0
    transform_seconds: float = 0.0
    collate_seconds: float = 0.0


class Job:
    """Turns tasks into batches. It pickles, and its result depends on nothing but the task."""

    def __init__(
        self,
        dataset: Dataset,
        *,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        with_metadata: bool = False,
        mask_key: str | None = None,
        replace: bool = False,
    ) -> None:
        self.reader, self.stage, self.device = dataset.reader, dataset._host_stage, dataset.device
        self.collate_fn, self.with_metadata, self.mask_key, self.replace = collate_fn, with_metadata, mask_key, replace
        self.memory = Memory(pinned=dataset.pin_memory)
        self._user_reader = self.reader._runs_user_code
        self._user_code = self._user_reader or self.stage.runs_user_code or collate_fn is not None
        self._replays: dict[int, StreamReplay] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_replays": {}}

    def __call__(self, task: Task | StreamTask, *, alone: bool) -> Loaded:
        """`alone` says that no other thread is loading, so that the global generators can be seeded for each sample."""
        seed = alone and self._user_code
        with globals_restored() if seed else nullcontext():
            start = perf_counter()
            loaded, samples = self._read(task, seed) if isinstance(task, Task) else self._read_stream(task, seed)
            loaded.read_seconds = perf_counter() - start
            if loaded.keys is not None:
                self._finish(loaded, loaded.keys, samples, task.padding if isinstance(task, Task) else 0, seed)
                if self.memory.pinned:  # pragma: no cover - needs CUDA
                    loaded.data = pinned(loaded.data)  # What transforms or a collate_fn made is not pinned yet.
            return loaded

    def loader_options(self) -> dict[str, Any]:
        """The arguments with which another `DataLoader` makes its batches as this job does."""
        return {
            "collate_fn": self.collate_fn,
            "collate_metadata": self.with_metadata,
            "mask_key": self.mask_key,
            "on_error": "replace" if self.replace else "raise",
        }

    def release(self) -> None:
        self._replays.clear()
        self.memory.release()

    def _read(self, task: Task, seed: bool) -> tuple[Loaded, list[Sample] | None]:
        """The whole batch in `Loaded.data`, or else its samples."""
        reader, keys, loaded, failure = self.reader, task.keys, Loaded(task.keys), None
        assert isinstance(reader, Reader)
        try:
            if seed and self._user_reader:
                seed_globals(keys[0].bits("globals reader"))
            loaded.data = reader._read_keyed_batch(keys, self.memory)
            if loaded.data is not None:
                if self.with_metadata or self.collate_fn is not None:
                    loaded.metadata = [reader._read_keyed_metadata(key) for key in keys]
                return loaded, None
        except Exception as error:
            failure = describe(error)  # Reading the samples one by one shows which is at fault.
        samples = [self._read_sample(reader, key, loaded, seed) for key in keys]
        if failure is not None and not loaded.failures:
            _log.warning("A batch could only be read one sample at a time. Reading it whole gave: %s", failure)
        return loaded, samples

    def _read_sample(self, reader: Reader, key: SampleKey, loaded: Loaded, seed: bool) -> Sample:
        def attempt(key: SampleKey) -> Sample:
            if seed and self._user_reader:
                seed_globals(key.bits("globals reader"))
            return reader._read_keyed(key)

        try:
            return attempt(key)
        except Exception as error:
            failure = reader._sample_failure(key.sample, error)
            failure.__cause__ = error
        for tried in range(_SUBSTITUTES_TRIED if self.replace and len(reader) > 1 else 0):
            bits = key.bits(f"substitute {tried}")
            other = (key.sample + 1 + bits % (len(reader) - 1)) % len(reader)
            try:
                data, metadata = attempt(key._replace(sample=other, occurrence=bits >> 1))
            except Exception:
                continue
            loaded.failures.append(f"{failure} Sample {other} takes its place.")
            return data, metadata | {"replaced": True, "replaced_index": key.sample, "error": str(failure)}
        if self.replace:
            failure.args = (f"{failure} No readable sample was found to take its place.",)
        raise failure

    def _read_stream(self, task: StreamTask, seed: bool) -> tuple[Loaded, list[Sample]]:
        reader = self.reader
        assert isinstance(reader, StreamReader)
        if task.batch < 0:
            return Loaded(None), []
        # An open part is put back only after a sound read, since a generator that has raised would seem to have ended.
        replay = self._replays.pop(task.part.part, None)
        if replay is None or replay.part != task.part or replay.next_batch > task.batch:
            replay = StreamReplay(reader, task.part, seed and self._user_reader)
        while replay.next_batch <= task.batch:
            with nullcontext() if reader.thread_safe else reader._turn_lock:
                items = replay.take()
        self._replays[task.part.part] = replay
        if not items:
            return Loaded(None, ended=True), []
        if seed:
            seed_globals(items[0][1].bits("globals reader"))
        # A batch may reach into the next pass, which its keys must not be mistaken for.
        keys = [key._replace(epoch=0, occurrence=key.epoch) for _, key in items]
        with nullcontext() if reader.thread_safe else reader._turn_lock:
            return Loaded(BatchKeys.of(keys)), [reader._sample_keyed(item, key) for item, key in items]

    def _finish(self, loaded: Loaded, keys: BatchKeys, samples: list[Sample] | None, padding: int, seed: bool) -> None:
        start = perf_counter()
        if samples is None and (self.collate_fn is not None or not self.stage.batchable):
            samples = list(zip(unstack(loaded.data), loaded.metadata or [{} for _ in keys], strict=True))
        if samples is not None:
            samples = [
                (self._transformed(data, [key], seed), meta) for (data, meta), key in zip(samples, keys, strict=True)
            ]
            loaded.metadata = [metadata for _, metadata in samples]
        elif self.stage:
            loaded.data = self._transformed(loaded.data, keys, seed)
        for place, metadata in enumerate(loaded.metadata or ()):
            metadata["padding"] = place >= len(keys) - padding
        middle = perf_counter()
        if samples is not None:
            loaded.data = self._collated(samples, keys, seed)
        if self.mask_key is not None:
            self._add_mask(loaded.data, self.mask_key, torch.arange(len(keys)) < len(keys) - padding)
        if not self.with_metadata:
            loaded.metadata = None
        loaded.transform_seconds, loaded.collate_seconds = middle - start, perf_counter() - middle

    def _transformed(self, data: Any, keys: BatchKeys | Sequence[SampleKey], seed: bool) -> Any:
        try:
            return self.stage(data, keys, seed)
        except Exception as error:
            raise SampleError(f"Could not transform {self._naming(keys)}: {describe(error)}") from error

    def _collated(self, samples: list[Sample], keys: BatchKeys, seed: bool) -> Any:
        try:
            if self.collate_fn is None:
                return collate([data for data, _ in samples], self.memory)
            if seed:
                seed_globals(keys[0].bits("globals collate"))
            return self.collate_fn([self.reader._for_collate_fn(sample) for sample in samples])
        except DataError as error:
            advice = (
                self.reader._shape_advice if isinstance(error, ShapeError) and isinstance(self.reader, Reader) else ""
            )
            raise type(error)(f"Could not batch {self._naming(keys)}: {error}{advice}") from None
        except Exception as error:
            raise SampleError(f"Could not batch {self._naming(keys)}: {describe(error)}") from error

    def _naming(self, keys: BatchKeys | Sequence[SampleKey]) -> str:
        indices, reader = [key.sample for key in keys], self.reader
        origins = (
            dict.fromkeys(map(reader._origin_of, indices)) if isinstance(reader, Reader) else [type(reader).__name__]
        )
        return f"sample{'s' * (len(indices) > 1)} {listing(indices, 8)} from {listing(origins, 4)}"

    @staticmethod
    def _add_mask(batch: Any, key: str, mask: torch.Tensor) -> None:
        if not isinstance(batch, MutableMapping):
            raise DataError(
                f"mask_key needs batches that are TensorDicts or dicts, not a {type(batch).__name__}. "
                'Pass collate_metadata=True and use metadata["padding"].'
            )
        if key in batch.keys():  # noqa: SIM118
            raise DataError(f"mask_key {key!r} is already a field. Choose another name.")
        batch[key] = mask
