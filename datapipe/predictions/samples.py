"""Which stored samples a batch of predictions is of, by its metadata."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from datapipe.arrays.catalogued import numbering_of
from datapipe.arrays.layout.sample import Layout
from datapipe.arrays.reader import ArrayReader
from datapipe.base.errors import DataError, listing
from datapipe.pipeline.dataset import Dataset
from datapipe.pipeline.multi import Concatenation
from datapipe.sources.splitting import Subset

_USED = ("index", "original_index", "dataset_index", "padding", "source_index", "time_index", "source_filename")


class Samples:
    """The samples that are not padding.

    Attributes:
        reader: The array reader behind any splits and mixes, in which `indices` count.
        is_batch: False for the metadata of a lone sample, whose prediction has no batch axis.
        given: The number of samples, padding included.
        places: Where each is in the batch.
        starts: Under a crop, each one's first cell along the crop's axes.
    """

    def __init__(self, metadata: Any, reader: Any) -> None:
        entries, self.is_batch = _entries(metadata)
        self.given = len(entries)
        self.places = [place for place, entry in enumerate(entries) if not entry.get("padding")]
        # A batch of nothing but padding still has a grid and a calendar.
        real = [entries[place] for place in self.places] or entries[:1]
        self.reader = _array_reader(reader, {entry.get("dataset_index") for entry in real})
        # A sample from tensor shards remembers its number in the reader that they were written from.
        self.indices = np.array([entry.get("original_index", entry["index"]) for entry in real], np.int64)
        self.numbering = numbering_of(self.reader)
        self._check(real)
        files, rows, _ = self.numbering.samples.locate(self.indices[:1])
        layout = self.numbering.catalog.entry(int(files[0])).layout
        self.layout: Layout = layout.of_row(int(rows[0])) if layout.ragged else layout
        if self.layout.patches and any("crop_start" not in entry for entry in real):
            raise DataError("The reader has a crop, but the metadata has no 'crop_start'. Pass the loader's metadata.")
        self.starts = np.array([entry.get("crop_start", []) for entry in real], np.int64)

    def _check(self, entries: Sequence[Mapping[str, Any]]) -> None:
        """Another window or period numbers the samples otherwise, which would give them wrong dates."""
        way_out = "Pass the reader or split that the loader read, with the same window."
        if outside := [index for index in self.indices.tolist() if not 0 <= index < len(self.reader)]:
            raise DataError(f"The metadata is of sample {outside[0]}, but the reader has {len(self.reader)}. {way_out}")
        catalog, (files, rows, times) = self.numbering.catalog, self.numbering.samples.locate(self.indices)
        for place, (index, entry) in enumerate(zip(self.indices.tolist(), entries, strict=True)):
            row, time = int(rows[place]), None if times is None else int(times[place])
            own = catalog.metadata(int(files[place]), row if time is None else time)
            own = own | {"source_index": row, "time_index": time}
            keys = ["time_index", *([] if "original_index" in entry else ["source_index", "source_filename"])]
            for key in (key for key in keys if key in entry and key in own and entry[key] != own[key]):
                raise DataError(
                    f"Sample {index} has the {key} {entry[key]!r} in the metadata and {own[key]!r} in the reader. "
                    f"{way_out}"
                )
            if "crop_start" in entry and catalog.reading.crop is None:
                raise DataError(f"The metadata has a 'crop_start', but the reader has no crop. {way_out}")

    def rows_of(self, name: str, values: torch.Tensor) -> torch.Tensor:
        """A prediction with a batch axis, and without its padding."""
        if not self.is_batch:
            values = values[None]
        if values.shape[:1] != (self.given,):
            raise DataError(
                f"The metadata is of {self.given} samples, but {name} has the shape {tuple(values.shape)}. Its first "
                "axis must have an entry for each."
            )
        return values if len(self.places) == self.given else values[self.places or [0]]


def _entries(metadata: Any) -> tuple[list[Mapping[str, Any]], bool]:
    """A dict for each sample, and whether they are a batch."""
    if isinstance(metadata, Mapping):
        is_batch = "index" in metadata and np.ndim(_plain(metadata["index"])) > 0
        entries = _uncollated(metadata) if is_batch else [metadata]
    elif isinstance(metadata, Sequence) and metadata and all(isinstance(entry, Mapping) for entry in metadata):
        entries, is_batch = list(metadata), True
    else:
        raise DataError(
            f"metadata must be a list with a dict for each sample, not {metadata!r:.80}. A DataLoader with "
            "collate_metadata=True yields it beside each batch."
        )
    if any("index" not in entry for entry in entries):
        raise DataError("The metadata has no 'index'. Leave the reader's include_index_in_metadata on.")
    return [{key: _plain(entry[key]) for key in (*_USED, "crop_start") if key in entry} for entry in entries], is_batch


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _uncollated(metadata: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    columns = {key: _plain(metadata[key]) for key in (*_USED, "crop_start") if key in metadata}
    starts = metadata.get("crop_start", None)
    if isinstance(starts, list | tuple) and isinstance(starts[0], torch.Tensor):
        # Torch's default_collate makes a tensor for each axis, and not a list for each sample.
        columns["crop_start"] = list(zip(*columns["crop_start"], strict=True))
    count = len(columns["index"])
    if uneven := [key for key, values in columns.items() if not isinstance(values, list) or len(values) != count]:
        raise DataError(f"The metadata has {count} indices, but not as many entries under {listing(uneven)}.")
    return [{key: values[place] for key, values in columns.items()} for place in range(count)]


def _array_reader(given: Any, members: set[int | None]) -> ArrayReader:
    if len(members) > 1:
        raise DataError(
            f"These samples come from the datasets {listing(sorted(members, key=str))} of a mix, each with a grid and "
            "dates of its own. Convert each one's samples apart, or load with shuffle=dp.BySource(shuffle=False)."
        )
    reader, member = given, members.pop()
    while not isinstance(reader, ArrayReader):
        if isinstance(reader, Subset | Dataset):
            reader = reader.reader
        elif isinstance(reader, Concatenation) and member is not None:
            reader, member = reader.readers[member], None
        else:
            raise DataError(
                f"A {type(reader).__name__} does not say where on a grid its samples lie. Pass a reader of array "
                "files, such as NetCDF or Zarr, or a split of one. For tensor shards, pass the reader that they were "
                "written from."
            )
    return reader
