"""Whatever users pass as data, as a reader: paths, xarray's and zarr's objects, and torch's datasets."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch.utils.data import ConcatDataset, Subset

from datapipe.base.errors import DataError
from datapipe.base.memory import copied
from datapipe.base.options import is_omegaconf, plain
from datapipe.base.rng import SampleKey
from datapipe.base.schema import UNKNOWN, Schema, mixed, opened
from datapipe.sources.base import BaseReader, Sample
from datapipe.sources.detection import open_reader
from datapipe.sources.indexed import Reader
from datapipe.sources.stream import StreamReader
from datapipe.storage.discovery import natural
from datapipe.storage.held import reader_for
from datapipe.storage.location import Location


class GivesBatches:
    """Marks a loader, whose batches must not be taken for samples."""


def _listed(source: Any) -> Any:
    """`source`, with a list in place of each set or array of paths. A set has no order, so it gets a folder's."""
    if isinstance(source, dict):
        return {name: _listed(part) for name, part in source.items()}
    if isinstance(source, set | frozenset) and is_path(list(source)):
        return sorted(source, key=natural)
    textual = isinstance(source, np.ndarray) and source.ndim == 1 and source.dtype.kind in "OUT"
    return source.tolist() if textual and is_path(source.tolist()) else source


def is_path(source: Any) -> bool:
    """Whether `open_reader` takes it."""
    source = _listed(source)
    if isinstance(source, dict) and source and "_target_" not in source:
        return all(map(is_path, source.values()))
    paths = source if isinstance(source, list | tuple) and source else [source]
    return all(isinstance(path, str | os.PathLike | Location) or reader_for(path) for path in paths)


def as_reader(source: Any) -> Reader | StreamReader:
    if isinstance(source, Reader | StreamReader):
        return source
    if is_omegaconf(source):
        source = plain(source)
    if is_path(source):
        return open_reader(_listed(source))
    _refuse_what_holds_no_samples(source)
    if not isinstance(source, Mapping | type):
        indexed = hasattr(source, "__getitem__") and hasattr(source, "__len__")
        if indexed and not isinstance(source, torch.utils.data.IterableDataset):
            return MapDatasetReader(source)
        if isinstance(source, Iterable) and not isinstance(source, Iterator):
            return IterableDatasetReader(source)
    raise DataError(
        f"A {type(source).__name__} can't be loaded. Pass a Reader, a Dataset, a path, or a torch dataset that has a "
        "length or can be iterated more than once. A Hydra config must go through hydra.utils.instantiate first."
    )


def _refuse_what_holds_no_samples(source: Any) -> None:
    torchs = isinstance(source, torch.utils.data.DataLoader) and source.batch_sampler is not None
    if torchs or isinstance(source, GivesBatches):
        raise DataError(
            f"A {type(source).__name__} gives batches, which would be taken for samples. Pass its `dataset`. If it has "
            "a sampler that holds samples out, pass a split of that."
        )
    # Datasets lie in a layer above this one.
    if isinstance(source, list | tuple) and any(
        isinstance(item, BaseReader) or isinstance(getattr(item, "reader", None), BaseReader)
        for item in {type(item): item for item in source}.values()
    ):
        raise DataError("Each dataset in this list would be taken for one sample. Pass MultiDataset(*datasets).")


class _Foreign(BaseReader):
    """Items keep their own shape, unless they are `(TensorDict, metadata)` pairs already."""

    def __init__(self, dataset: Any) -> None:
        super().__init__()
        self.dataset = dataset
        self.thread_safe = getattr(dataset, "thread_safe", False) is True
        self._gives_bare_items = True

    @property
    def _runs_user_code(self) -> bool:
        return True

    def _split(self, item: Any) -> tuple[Any, dict[str, Any]]:
        if isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], TensorDict) and isinstance(item[1], dict):
            self._gives_bare_items = False
            return item[0], dict(item[1])
        return item, {}


def _schema_behind(dataset: Any, probe: bool) -> Schema:
    """What is known of the readers and Datasets inside torch's own wrappers, such as which rows are padding."""
    if isinstance(dataset, Subset | ConcatDataset):
        members = [dataset.dataset] if isinstance(dataset, Subset) else dataset.datasets
        schemas = [_schema_behind(member, probe) for member in members]
        schema = schemas[0] if len(schemas) == 1 else mixed(schemas)
    elif hasattr(type(dataset), "_known_schema"):
        schema = dataset._known_schema(probe=probe)
    else:
        return UNKNOWN
    # A subclass's `__getitem__` may change the samples, as a function in `transforms` may.
    return schema if type(dataset).__getitem__.__module__.startswith(("torch.", "datapipe.")) else opened(schema)


class MapDatasetReader(_Foreign, Reader):
    def __len__(self) -> int:
        return len(self.dataset)

    def _load_sample(self, index: int) -> Any:
        return self._split(self.dataset[index])[0]

    def _assemble_keyed(self, key: SampleKey) -> Sample:
        data, metadata = self._split(copied(self.dataset[key.sample]))
        return data, metadata | {"index": key.sample}

    def _known_schema(self, *, probe: bool = False) -> Schema:
        return _schema_behind(self.dataset, probe)

    def _origin_of(self, index: int) -> str:
        return type(self.dataset).__name__

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)


class IterableDatasetReader(_Foreign, StreamReader):
    def _iter_samples(self) -> Iterator[Any]:
        # The loader takes each worker's share. A dataset that saw the worker's number would take a share of that.
        worker = torch.utils.data._utils.worker
        items = None
        while True:
            info, worker._worker_info = worker._worker_info, None
            try:
                items = iter(self.dataset) if items is None else items
                item = next(items)
            except StopIteration:
                return
            finally:
                worker._worker_info = info
            yield item

    def _decode_item(self, item: Any, key: SampleKey) -> Any:
        return self._split(item)
