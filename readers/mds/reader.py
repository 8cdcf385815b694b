"""MosaicML Streaming (MDS) data sets."""

import struct
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from datapipe.base.batch import Part
from datapipe.base.errors import DataError, describe, listing
from datapipe.base.field_names import Key, check_field, name_of, names_of
from datapipe.base.options import check_options
from datapipe.base.rng import BatchKeys, SampleKey
from datapipe.base.runs import offsets_of, run_holding
from datapipe.readers.encoded.reader import Decoder
from datapipe.readers.mds.columns import StoredColumn, encoding_named, split
from datapipe.readers.mds.shards import INDEX, MDSShard, read_index
from datapipe.selection.crops import Crop
from datapipe.sources.base import Metadata
from datapipe.sources.indexed import Reader
from datapipe.sources.request import ColumnRequest
from datapipe.storage.discovery import find_files, has_marker
from datapipe.storage.fetching import Needs
from datapipe.storage.location import Location
from datapipe.storage.waiting import side_by_side


class MDSReader(Reader):
    """Reads what MosaicML's `MDSWriter` writes. Numbers and images become tensors, and text and JSON metadata.

    Args:
        path: A folder or URL that holds `index.json`. Several are joined: a list, a pattern, or their parent folder.
        fields: The columns to load. The default is all, apart from pickled ones.
        crop: For images, as in `TarReader`. So are `resize` and `color`.
        storage_options: For fsspec, when `path` is a URL.
        **reader_options: As for `Reader`.
    """

    thread_safe = True
    markers = (INDEX,)

    def __init__(
        self,
        path: Any,
        *,
        fields: Sequence[Key] | None = None,
        crop: int | Sequence[int] | Crop | Mapping[str, Any] | None = None,
        resize: int | Sequence[int] | None = None,
        color: str | Mapping[str, str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        **reader_options: Any,
    ) -> None:
        check_options(MDSReader, reader_options)
        super().__init__(**reader_options)
        folders = self._folders = _data_sets(find_files(path, (), self.markers, None, storage_options).locations)
        self._stored = [shard for folder in folders for shard in read_index(folder) if shard.samples]
        if not self._stored:
            raise DataError(f"{folders[0]}: {INDEX} lists no samples. Write the data set again.")
        self._starts = offsets_of([shard.samples for shard in self._stored])
        self._kinds = _chosen(self._stored, None if fields is None else names_of(fields), folders[0])
        pictures = Decoder({name: {kind} for name, kind in self._kinds.items()}, crop=crop, resize=resize, color=color)
        self._framings = {name: pictures.framing(name) for name, kind in self._kinds.items() if kind == "image"}

    def __len__(self) -> int:
        return int(self._starts[-1])

    def verify(self) -> None:
        """Read every shard, and check it against the sizes and hashes in the index."""
        for shard in self._stored:
            shard.verify()

    def _locate(self, index: int) -> tuple[MDSShard, int]:
        number, row = run_holding(self._starts, index)
        return self._stored[number], row

    def _by_shard(self, indices: Sequence[int]) -> dict[MDSShard, dict[int, int]]:
        """For each shard, its samples and their rows."""
        groups: dict[MDSShard, dict[int, int]] = defaultdict(dict)
        for index in indices:
            shard, row = self._locate(index)
            groups[shard][index] = row
        return groups

    @property
    def _storage_waits(self) -> bool:
        return any(folder.waits for folder in self._folders)

    def _add_needs(self, keys: BatchKeys, needs: Needs) -> None:
        groups = self._by_shard(keys.indices.tolist())
        side_by_side(lambda shard: shard.add_needs(groups[shard].values(), needs), [*groups], waits=self._storage_waits)

    def _fetch(self, indices: Sequence[int]) -> dict[int, dict[str, memoryview]]:
        groups = self._by_shard(indices)
        read = [shard.records(list(group.values())) for shard, group in groups.items()]
        samples = {}
        for (shard, group), records in zip(groups.items(), read, strict=True):
            for (index, row), record in zip(group.items(), records, strict=True):
                try:
                    samples[index] = split(record, shard.columns)
                except (ValueError, struct.error) as error:
                    raise _damaged(shard, f"sample {row}", error) from error
        self._sample_notes[id(self)] = samples  # Their metadata is asked for next.
        return samples

    def _decoded(self, index: int, key: SampleKey, text: bool) -> dict[str, Any]:
        stored = self._sample_notes.get(id(self), {}).get(index) or self._fetch([index])[index]
        (shard, row), values = self._locate(index), {}
        for name, encoding, _ in shard.columns:
            if name in self._kinds and (self._kinds[name] == "text") == text and (found := encoding_named(encoding)):
                framing = (self._framings[name], key) if name in self._framings else ()
                try:
                    values[name] = found.decode(stored[name], *framing)
                except DataError as error:
                    raise DataError(f"{shard.location}: column {name!r} of sample {row}: {error}") from error
                except Exception as error:
                    raise _damaged(shard, f"column {name!r} of sample {row}", error) from error
        return values

    def _load_sample(self, index: int) -> dict[str, np.ndarray]:
        return self._decoded(index, self._current_key, text=False)

    def _load_parts(self, request: ColumnRequest) -> list[Part]:
        self._fetch(request.indices.tolist())
        return request.gathered([self._decoded(key.sample, key, text=False) for key in request.keys])

    def _get_field_names(self) -> list[str]:
        if self._subsampling_groups or type(self)._load_sample is not MDSReader._load_sample:
            return super()._get_field_names()
        return [name_of(name) for name, kind in self._kinds.items() if kind != "text"]

    def _get_sample_metadata(self, index: int) -> Metadata:
        shard, row = self._locate(index)
        text = self._decoded(index, self._current_key, text=True) if "text" in self._kinds.values() else {}
        location = shard.location
        source = {**location.metadata(), "source_index": row}
        # A column keeps its value under another key where the package has a use for its name.
        taken = {*source, "index", "padding", "replaced", "replaced_index", "error"}
        return {f"column/{name}" if name in taken else name: value for name, value in text.items()} | source

    @property
    def _block_sizes(self) -> np.ndarray:
        return np.diff(self._starts)

    @property
    def _source_locations(self) -> list[Location]:
        return self._folders

    def _origin_of(self, index: int) -> str:
        return str(self._locate(index)[0].location)

    def _release_handles(self) -> None:
        for shard in self._stored:
            shard.close()


def _data_sets(found: list[Location]) -> list[Location]:
    """Every folder counts, so that a part whose writer never finished is an error and not a gap."""
    if len(found) == 1 and has_marker(found[0], [INDEX]):
        return found
    if folders := [location for location in found if location.kind() != "file"]:
        return folders
    raise DataError(
        f"{found[0]}: an MDS data set is read through the folder that holds its {INDEX}, and this is a file. "
        f"Pass that folder or, if it has no {INDEX}, finish or restore the data set."
    )


def _chosen(shards: list[MDSShard], fields: tuple[str, ...] | None, place: Location) -> dict[str, str]:
    """The kind of each column to load. Shards may order their columns differently, but must agree on these."""
    layouts: dict[tuple[StoredColumn, ...], MDSShard] = {}
    for shard in shards:
        layouts.setdefault(shard.columns, shard)
    names = {name_of(column.name): column.name for columns in layouts for column in columns}
    if fields is not None and not fields:
        raise DataError("fields is empty. List at least one, or pass None for every column.")
    kinds = {}
    for field in fields or names:
        check_field(field, names, f"{place}:")
        name = names[field]
        encodings = {next((c.encoding for c in columns if c.name == name), "absent"): columns for columns in layouts}
        if len(encodings) > 1:
            found = listing(f"{encoding} in {layouts[columns].location}" for encoding, columns in encodings.items())
            raise DataError(f"{place}: shards disagree on column {name!r} ({found}). List the others in fields.")
        (encoding,) = encodings
        if known := encoding_named(encoding):
            kinds[name] = known.kind
            continue
        why = (
            "holds pickled objects, which are never loaded"
            if encoding == "pkl"
            else f"has the unknown encoding {encoding!r}"
        )
        if fields is not None:
            raise DataError(f"{place}: column {name!r} {why}. Leave it out of fields, or write it as ndarray or json.")
        warnings.warn(f"{place}: column {name!r} {why}, so it is left out. List the others in fields.", stacklevel=3)
    return kinds


def _damaged(shard: MDSShard, what: str, error: Exception) -> DataError:
    return DataError(f"{shard.location}: {what} is damaged ({describe(error)}). Copy or write the shard again.")
