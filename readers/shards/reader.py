"""Tensor shards, as `write_shards` makes them."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from datapipe.arrays import Array
from datapipe.arrays.filling import runs_of
from datapipe.base.errors import DataError, listing
from datapipe.base.field_names import Key, check_field, names_of, path_of
from datapipe.base.memory import Memory
from datapipe.base.rng import BatchKeys
from datapipe.readers.shards.file import Contents, Shard, ShardGroup, carrier
from datapipe.selection.subsampling import Rows, check_mask_name, count
from datapipe.shards.format import INDEX_NAME, MAX_INDEX_BYTES, parse_index, unpack_metadata
from datapipe.sources.base import Metadata
from datapipe.sources.indexed import BatchRequest, Reader
from datapipe.storage.discovery import find_files, locate
from datapipe.storage.location import Location


class TensorShardsReader(Reader):
    """Reads a folder of tensor shards, or a list of such folders, with random access.

    Args:
        path: The folder, its URL, or a list or pattern of several.
        fields: The fields or groups to load. The default is all.
        storage_options: For fsspec, when `path` is a URL.
        **reader_options: As for `Reader`.
    """

    thread_safe = True
    markers = (INDEX_NAME,)
    _reads_whole_shards = True
    _fresh_samples = True
    _last_group: ShardGroup | None = None

    def __init__(
        self,
        path: Any,
        *,
        fields: Sequence[Key] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        **reader_options: Any,
    ) -> None:
        super().__init__(**reader_options)
        indexes = [(folder, _read_index(folder)) for folder in _folders(path, storage_options)]
        stored = indexes[0][1]["fields"]
        for folder, index in indexes:
            if index["fields"] != stored:
                raise DataError(f"{folder} has the fields {index['fields']}, and {indexes[0][0]} has {stored}.")
        self._dtypes: dict[str, torch.dtype] = {
            name: getattr(torch, stored[name]) for name in _chosen(stored, fields, indexes[0][0])
        }
        for group in self._subsampling_groups:
            check_mask_name(group, self._dtypes)
            for name in group.target_keys:
                check_field(name, self._dtypes, f"{indexes[0][0]}: target key")
        self._files = [
            Shard(folder.child(entry["file"]), entry, self._dtypes)
            for folder, index in indexes
            for entry in index["shards"]
        ]
        self._offsets = np.cumsum([0, *(shard.entry["samples"] for shard in self._files)])
        self._disguised = {
            name: dtype
            for name, dtype in self._dtypes.items()
            if carrier(dtype).kind == "u" and dtype.is_floating_point
        }

    def verify(self) -> None:
        """Read every shard and compare it with its checksum. The error lists all that are missing or damaged."""
        bad = []
        for shard in self._files:
            try:
                with shard.location.blob().file() as file:
                    digest = hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
            except FileNotFoundError:
                digest = None
            if digest != shard.entry["sha256"]:
                bad.append(shard.location)
        if bad:
            raise DataError(f"These shards are missing or fail their checksums: {listing(bad)}. Copy them again.")

    def __len__(self) -> int:
        return int(self._offsets[-1])

    def _find(self, index: int) -> tuple[Shard, int]:
        number = int(self._offsets.searchsorted(index, side="right")) - 1
        return self._files[number], index - int(self._offsets[number])

    def _load_sample(self, index: int) -> dict[str, Any]:
        shard, row = self._find(index)
        contents = shard.contents()
        arrays = {name: contents.sample(name, row) for name in self._dtypes}
        values = {}
        for number, group in enumerate(self._subsampling_groups):
            axes = {name: group.axis_in(name, arrays[name].shape) for name in group.target_keys}
            total = group.total({name: arrays[name].shape[axis] for name, axis in axes.items()})
            rows = group.rows(total, self._current_key, number)
            size = group.n_points if group.if_short == "pad" else count(rows)
            values.update({name: _read_rows(arrays[name], axis, rows, size) for name, axis in axes.items()})
            if group.if_short == "pad":
                values[group.mask_name] = np.arange(size) < count(rows)
        values = {name: values.pop(name) if name in values else array.load() for name, array in arrays.items()} | values
        return values | {name: torch.from_numpy(values[name]).view(dtype) for name, dtype in self._disguised.items()}

    def _load_batch(self, request: BatchRequest) -> dict[str, Any] | None:
        if self._subsampling_groups:
            return None
        numbers = self._offsets[1:].searchsorted(request.indices, side="right")
        rows = request.indices - self._offsets[numbers]
        used = sorted(set(numbers.tolist()))
        group = self._group([self._files[number].contents() for number in used])
        return group.read(np.array(used).searchsorted(numbers), rows, request.empty)

    def _group(self, shards: list[Contents]) -> ShardGroup:
        """Most batches come from the same shards as the one before."""
        group = self._last_group
        if group is None or not group.is_of(shards):
            group = self._last_group = ShardGroup(shards)
        return group

    def _read_keyed_batch(self, keys: BatchKeys, memory: Memory) -> TensorDict | None:
        batch = super()._read_keyed_batch(keys, memory)
        for name, dtype in self._disguised.items() if batch is not None else ():
            batch[path_of(name)] = batch[path_of(name)].view(dtype)  # type: ignore[index]
        return batch

    def _get_field_names(self) -> list[str]:
        return [*self._dtypes, *(group.mask_name for group in self._subsampling_groups if group.if_short == "pad")]

    def _get_sample_metadata(self, index: int) -> Metadata:
        shard, row = self._find(index)
        return unpack_metadata(shard.entry["metadata"], row)

    @property
    def _supports_coordinated_subsampling(self) -> bool:
        return True

    @property
    def _block_sizes(self) -> np.ndarray:
        return np.diff(self._offsets)

    def _shards_holding(self, indices: np.ndarray) -> list[Shard]:
        return [self._files[n] for n in dict.fromkeys(self._offsets[1:].searchsorted(indices, "right").tolist())]

    @property
    def _source_locations(self) -> list[Location]:
        return [shard.location for shard in self._files]

    def _origin_of(self, index: int) -> str:
        return str(self._find(index)[0].location)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_last_group": None}

    def _release_handles(self) -> None:
        self._last_group = None
        for shard in self._files:
            shard.drop()


def _folders(path: Any, storage_options: Mapping[str, Any] | None) -> list[Location]:
    if not isinstance(path, str) and not hasattr(path, "__fspath__"):
        return [folder for item in path for folder in _folders(item, storage_options)]
    folder = locate(os.fspath(path).removesuffix(f"/{INDEX_NAME}"), storage_options)
    is_pattern = any(sign in str(folder) for sign in "*{") and (folder.remote or folder.kind() is None)
    return find_files(path, (), (INDEX_NAME,), None, storage_options).locations if is_pattern else [folder]


def _read_index(folder: Location) -> dict[str, Any]:
    (data,) = folder.fetch([(INDEX_NAME, 0, MAX_INDEX_BYTES + 1)] if not folder.remote else [(INDEX_NAME, None, None)])
    if data is None:
        raise FileNotFoundError(
            f"{folder}: there is no {INDEX_NAME}. Pass the folder that write_shards or `datapipe convert` made. "
            "If that did not finish, run it again and it will carry on."
        )
    return parse_index(data, folder.child(INDEX_NAME))


def _chosen(stored: Mapping[str, str], fields: Sequence[Key] | None, folder: Location) -> list[str]:
    chosen: list[str] = []
    for wanted in stored if fields is None else names_of(fields):
        matches = [name for name in stored if name == wanted or name.startswith(f"{wanted}/")]
        if not matches:
            check_field(wanted, stored, f"{folder}:")
        chosen += matches
    return chosen


def _read_rows(array: Array, axis: int, rows: Rows, size: int) -> np.ndarray:
    shape = (*array.shape[:axis], size, *array.shape[axis + 1 :])
    out = np.empty(shape, array.dtype) if size == count(rows) else np.zeros(shape, array.dtype)
    before, after = array.everything()[:axis], array.everything()[axis + 1 :]
    array.read_many([((*before, run, *after), out[(*before, slots)]) for run, slots in runs_of(rows) if out.size])
    return out
