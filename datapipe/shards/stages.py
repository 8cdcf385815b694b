"""The stages that end the job which writes shards. The worker that loads a shard's samples also stores them."""

import hashlib
from collections.abc import Mapping
from typing import Any

from tensordict import TensorDict

from datapipe.base.batch import Batch, Part, Stage
from datapipe.base.field_names import flatten
from datapipe.shards.encoding import Encoding
from datapipe.shards.folder import Run
from datapipe.shards.format import pack_metadata
from datapipe.sources.base import tensors_and_text


class _Storing(Stage):
    kind, action = "collate", "store"


class Tabulate(_Storing):
    """Gives a torch dataset's items named fields. Their text becomes metadata."""

    needs_metadata = True

    def run(self, batch: Batch) -> None:
        if all(isinstance(item, TensorDict) for part in batch.parts for item in part.items or ()):
            return
        samples = batch.samples()
        for place, item in enumerate(samples):
            if isinstance(item, tuple | list):
                item = {str(number): part for number, part in enumerate(item)}
            if not isinstance(item, TensorDict) and batch.metadata is not None:
                samples[place], text = tensors_and_text(item if isinstance(item, Mapping) else {"data": item})
                batch.metadata[place] = text | batch.metadata[place]
        batch.parts = [Part(None, items=samples)]


class CountBytes(_Storing):
    def run(self, batch: Batch) -> None:
        batch.data = [sum(getattr(value, "nbytes", 0) for value in flatten(item).values()) for item in batch.samples()]


class Encode(_Storing):
    """Makes a shard's bytes and its entry in the index."""

    copies = 2

    def __init__(self, encoding: Encoding, keep_metadata: bool) -> None:
        self._encoding, self._keep_metadata = encoding, keep_metadata

    def run(self, batch: Batch) -> None:
        table = {name: list(column.samples()) for name, column in batch.columns().items()}
        batch.parts = []
        data, fields, shapes = self._encoding.encode(table, list(batch.keys), batch.schema)
        digest = hashlib.sha256(data).hexdigest()
        # With the checksum in its name, a new shard never replaces a different one that an index still lists.
        name = f"shard-{batch.task.number:05d}-{digest[:8]}.safetensors"
        notes = [_stored(note) for note in batch.metadata or ()] if self._keep_metadata else []
        entry = {"file": name, "samples": len(batch), "bytes": len(data), "sha256": digest}
        batch.data = data, entry | {"fields": fields, "shapes": shapes, "metadata": pack_metadata(notes)}


def _stored(metadata: dict[str, Any]) -> dict[str, Any]:
    return {"original_index" if name == "index" else name: item for name, item in metadata.items() if name != "padding"}


class Save(_Storing):
    def __init__(self, run: Run) -> None:
        self._run = run

    def run(self, batch: Batch) -> None:
        (data, entry), batch.data = batch.data, None
        self._run.save(batch.task.number, data, entry)
