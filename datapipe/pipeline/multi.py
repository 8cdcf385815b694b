"""Several datasets as one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from datapipe.base.errors import DataError, listing
from datapipe.base.options import plain
from datapipe.base.rng import SampleKey
from datapipe.pipeline.dataset import Dataset
from datapipe.sources.base import Sample
from datapipe.sources.indexed import Reader
from datapipe.storage.location import Location


class MultiDataset(Dataset):
    """The samples of `datasets`, one after the other, each through its own dataset's transforms.

    `metadata["dataset_index"]` says which dataset a sample is from, and `metadata["index"]` is its number there.

    Args:
        *datasets: Datasets, readers or paths.
        transforms: Run on every sample, after its own dataset's.
        batch_transforms: As for `Dataset`. A batch mixes the datasets, so they can have none of their own.
        device: As for `Dataset`. The default is the datasets' own.
        pin_memory: As for `Dataset`.
    """

    def __init__(
        self,
        *datasets: Any,
        transforms: Any = None,
        batch_transforms: Any = None,
        device: str | int | torch.device | None = None,
        pin_memory: bool | None = None,
    ) -> None:
        if not datasets:
            raise DataError("MultiDataset needs at least one dataset.")
        self.datasets = [Dataset._of(dataset) for dataset in datasets]
        for number, dataset in enumerate(self.datasets):
            if not isinstance(dataset.reader, Reader):
                raise DataError(f"Dataset {number} is a stream, and MultiDataset needs datasets with a length.")
            if dataset.batch_transforms:
                raise DataError(
                    f"Dataset {number} has batch_transforms, but batches mix the datasets. Give them to MultiDataset."
                )
        devices = {dataset.device for dataset in self.datasets} - {None}
        if device is None and len(devices) > 1:
            raise DataError(
                f"The datasets are on different devices ({listing(devices)}). Give MultiDataset one device."
            )
        if pin_memory is None and any(dataset.pin_memory for dataset in self.datasets):
            pin_memory = True
        super().__init__(
            _Concatenation(self.datasets),
            transforms=transforms,
            batch_transforms=batch_transforms,
            device=next(iter(devices), None) if device is None else device,
            pin_memory=pin_memory,
        )

    def weights(self, shares: Sequence[float] | None = None) -> np.ndarray:
        """Weights for `Weighted` under which each dataset gets its share of the draws. The default is equal shares."""
        sizes = np.array([len(dataset) for dataset in self.datasets])
        given = np.ones(len(sizes)) if shares is None else np.asarray(plain(shares), np.float64)
        if given.shape != sizes.shape:
            raise DataError(f"There are {len(sizes)} datasets, so give {len(sizes)} shares, not {shares}.")
        return np.repeat(given / np.maximum(sizes, 1), sizes)


class _Concatenation(Reader):
    def __init__(self, datasets: Sequence[Dataset]) -> None:
        super().__init__()
        self._readers = [dataset._indexed for dataset in datasets]
        self._stages = [dataset._host_stage for dataset in datasets]
        self._offsets = np.cumsum([0, *map(len, self._readers)])
        self.thread_safe = all(reader.thread_safe for reader in self._readers)

    def __len__(self) -> int:
        return int(self._offsets[-1])

    def _find(self, index: int) -> tuple[int, int]:
        number = int(np.searchsorted(self._offsets, index, side="right")) - 1
        return number, index - int(self._offsets[number])

    def _load_sample(self, index: int) -> TensorDict:
        return self._assemble_keyed(self._key_for(index))[0]

    def _assemble_keyed(self, key: SampleKey) -> Sample:
        number, index = self._find(key.sample)
        # Equal sample numbers in two datasets must not draw alike.
        inner = key._replace(sample=index, occurrence=key.bits("member") >> 1)
        data, metadata = self._readers[number]._read_keyed(inner)
        return self._stages[number](data, [inner], seed=False), metadata | {"dataset_index": number}

    @property
    def _block_sizes(self) -> np.ndarray:
        return np.concatenate(
            [[len(reader)] if reader._block_sizes is None else reader._block_sizes for reader in self._readers]
        )

    @property
    def _trajectory_sizes(self) -> np.ndarray | None:
        sizes = [reader._trajectory_sizes for reader in self._readers]
        if all(own is None for own in sizes):
            return None
        pairs = zip(self._readers, sizes, strict=True)
        return np.concatenate([np.ones(len(reader), np.int64) if own is None else own for reader, own in pairs])

    def _time_spans(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        if self._trajectory_sizes is None:
            return None
        spans = np.empty((2, len(indices)), np.int64)
        for number, reader in enumerate(self._readers):
            own = (indices >= self._offsets[number]) & (indices < self._offsets[number + 1])
            if (found := reader._time_spans(indices[own] - self._offsets[number])) is None:
                raise DataError(f"Dataset {number} has no time windows, and others do. Split each before mixing them.")
            spans[:, own] = found
        return spans[0], spans[1]

    @property
    def _source_locations(self) -> list[Location]:
        return [location for reader in self._readers for location in reader._source_locations]

    @property
    def _runs_user_code(self) -> bool:
        return any(reader._runs_user_code for reader in self._readers) or any(s.runs_user_code for s in self._stages)

    def _origin_of(self, index: int) -> str:
        number, index = self._find(index)
        return self._readers[number]._origin_of(index)

    def _for_collate_fn(self, sample: Sample) -> Any:
        return self._readers[sample[1]["dataset_index"]]._for_collate_fn(sample)

    def _release_handles(self) -> None:
        for reader in self._readers:
            reader._release_handles()

    def close(self) -> None:
        for reader in self._readers:
            reader.close()

    def __repr__(self) -> str:
        return ", ".join(map(repr, self._readers))
