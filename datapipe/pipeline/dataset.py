"""A reader with its transforms and its device."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any, Self

import torch

from datapipe.base.field_names import flatten
from datapipe.base.options import flag
from datapipe.base.rng import BatchKeys, SampleKey, globals_restored, seed_globals
from datapipe.pipeline.device import moved, pinned, resolve_device
from datapipe.sources.adapters import as_reader
from datapipe.sources.base import Sample, can_pin
from datapipe.sources.indexed import Reader
from datapipe.sources.stream import Share
from datapipe.transforms.base import OnSample, Stage, as_list


class Dataset:
    """Joins a reader to the work done on its samples.

    Args:
        reader: A Reader or StreamReader, a path, or a torch dataset.
        transforms: Run on each sample, on the CPU, in the loader's workers.
        batch_transforms: Run on each batch, on the device. `dataset[i]` runs them on a batch of one.
        device: Where batches go. "auto" is this process's GPU, or the CPU if there is none.
        pin_memory: Whether batches are page-locked. The default is yes for a GPU, and otherwise the reader's setting.
    """

    def __init__(
        self,
        reader: Any,
        *,
        transforms: Any = None,
        batch_transforms: Any = None,
        device: str | int | torch.device | None = None,
        pin_memory: bool | None = None,
    ) -> None:
        self.reader = as_reader(reader)
        self.transforms = as_list(transforms, "transforms")
        self.batch_transforms = as_list(batch_transforms, "batch_transforms")
        self.device = resolve_device(device)
        on_gpu = self.device is not None and self.device.type == "cuda"
        wanted = on_gpu or self.reader.pin_memory if pin_memory is None else flag("pin_memory", pin_memory)
        self.pin_memory = wanted and can_pin(self.reader)

    @staticmethod
    def _of(source: Any) -> "Dataset":
        """`source` if it is a Dataset, or else a Dataset over it."""
        # A subclass's own `__getitem__` or `__len__` must not be bypassed, so it is loaded like any torch dataset.
        kind = type(source)
        native = isinstance(source, Dataset) and (kind.__getitem__, kind.__len__) == (
            Dataset.__getitem__,
            Dataset.__len__,
        )
        return source if native else Dataset(source)

    def _on_host(self) -> "Dataset":
        """The same samples and draws, with every transform run sample by sample on the CPU."""
        return Dataset(
            self.reader, transforms=[*self.transforms, *map(OnSample, self.batch_transforms)], pin_memory=False
        )

    @property
    def _host_stage(self) -> Stage:
        return Stage(self.transforms, 0)

    @property
    def _device_stage(self) -> Stage:
        return Stage(self.batch_transforms, len(self.transforms))

    @property
    def _indexed(self) -> Reader:
        if not isinstance(self.reader, Reader):
            raise TypeError(f"{type(self.reader).__name__} is a stream, so it has no length and no indices.")
        return self.reader

    @property
    def field_names(self) -> list[str]:
        """The fields of a sample, after the transforms."""
        changed = self.transforms or self.batch_transforms or not isinstance(self.reader, Reader)
        return list(flatten(next(iter(self))[0])) if changed else self._indexed.field_names

    def set_generator(self, generator: torch.Generator) -> None:
        """Key the draws of `dataset[i]` on this generator's seed. A loader uses its own seed."""
        self._indexed.set_generator(generator)

    def set_epoch(self, epoch: int) -> None:
        """Key the draws of `dataset[i]` on this epoch. A loader uses its own epoch."""
        self._indexed.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self._indexed)

    def __getitem__(self, index: int) -> Sample:
        reader = self._indexed
        key = reader._key_for(index)
        with globals_restored() if reader._runs_user_code else nullcontext():
            if reader._runs_user_code:
                seed_globals(key.bits("globals reader"))
            data, metadata = reader._read_keyed(key)
        return self._finish(data, key), metadata

    def __iter__(self) -> Iterator[Sample]:
        reader = self.reader
        if not isinstance(reader, Reader):
            for item, key in reader._keyed_items(Share(), shuffle=False):
                data, metadata = reader._sample_keyed(item, key)
                yield self._finish(data, key), metadata
            return
        yield from reader._each_sample(self.__getitem__, len(self))

    def _finish(self, data: Any, key: SampleKey) -> Any:
        data = self._transformed(data, [key], self._host_stage)
        device = Stage([OnSample(transform) for transform in self.batch_transforms], len(self.transforms))
        return self._transformed(self._moved(data), [key], device)

    def _moved(self, data: Any) -> Any:
        if self.pin_memory and can_pin(self.reader):
            data = pinned(data)
        return data if self.device is None or self.device.type == "cpu" else moved(data, self.device)

    def _transformed(self, data: Any, keys: BatchKeys | Sequence[SampleKey], stage: Stage) -> Any:
        with globals_restored() if stage.runs_user_code else nullcontext():
            return stage(data, keys, seed=True)

    def close(self) -> None:
        self.reader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({self.reader!r}, transforms={self.transforms}, "
            f"batch_transforms={self.batch_transforms}, device={self.device})"
        )
