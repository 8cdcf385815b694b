"""Stacking samples into a batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tensordict import NonTensorStack, TensorDict

from datapipe.base.errors import DataError, ShapeError, listing
from datapipe.base.field_names import flatten, nest
from datapipe.base.memory import Memory


def columns(samples: Sequence[TensorDict]) -> dict[str, list[Any]]:
    """Each field's values in all samples, which must agree on the fields and on their dtypes."""
    rows = [flatten(sample) for sample in samples]
    for place, row in enumerate(rows):
        if odd := row.keys() ^ rows[0].keys():
            raise DataError(
                f"samples 0 and {place} of the batch differ in their fields: only one has {listing(sorted(odd))}. "
                "Choose fields that all have, or fill the gaps with default_values."
            )
    table = {name: [row[name] for row in rows] for name in rows[0]}
    for name, values in table.items():
        if len(dtypes := {value.dtype for value in values if isinstance(value, torch.Tensor)}) > 1:
            raise DataError(
                f"field {name!r} has several dtypes in one batch ({listing(sorted(map(str, dtypes)))}). "
                "Add a Cast transform to choose one or, for default_values, give an array of the stored dtype."
            )
    return table


def stack(name: str, values: Sequence[Any], memory: Memory) -> Any:
    if not isinstance(values[0], torch.Tensor):
        return torch.stack(list(values))  # Non-tensor entries, which a transform may add.
    if len(shapes := dict.fromkeys(tuple(value.shape) for value in values)) > 1:
        raise ShapeError(
            f"field {name!r} has several shapes in one batch ({listing(shapes, 4)}). Subsample or crop it to one size, "
            "or pass collate_fn=PadCollator(...) or ConcatCollator(...)."
        )
    with torch.no_grad():
        return torch.stack(list(values), out=memory.empty_tensor((len(values), *values[0].shape), values[0].dtype))


def collate(samples: Sequence[Any], memory: Memory) -> Any:
    """TensorDicts and dicts become a TensorDict. Anything else is batched as torch's DataLoader would."""
    if isinstance(samples[0], TensorDict):
        return nest({name: stack(name, values, memory) for name, values in columns(samples).items()}, (len(samples),))
    batch = torch.utils.data.default_collate(list(samples))
    if not isinstance(batch, Mapping) or not all(isinstance(key, str) for key in batch):
        return batch
    fields = flatten(batch)
    for name, value in fields.items():
        if isinstance(value, list | tuple) and value and isinstance(value[0], str | bytes):
            fields[name] = NonTensorStack(*value)
        elif not isinstance(value, torch.Tensor):
            return batch  # A list of tensors has no place in a TensorDict.
    return nest(fields, (len(samples),))


def unstack(batch: TensorDict) -> list[TensorDict]:
    fields = {name: value.unbind(0) for name, value in flatten(batch).items()}
    return [nest({name: rows[place] for name, rows in fields.items()}) for place in range(batch.batch_size[0])]
