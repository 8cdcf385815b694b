"""What a saved state knows of the splits that its samples came from."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from datapipe.base.errors import DataError, listing
from datapipe.plan.order import checksum

SplitRecord = dict[str, Any]
"""A split of `size` samples that starts `at` a sample of the data set, with the records of what it is a split `of`."""
_TYPES = {"at": int, "size": int, "first": list, "checksum": str, "of": list}


def split_record(indices: np.ndarray, of: list[SplitRecord]) -> SplitRecord:
    return {"at": 0, "size": len(indices), "first": indices[:4].tolist(), "checksum": checksum(indices), "of": of}


def check_splits(saved: Any, ours: list[SplitRecord]) -> None:
    """Refuse other splits. One that only one side has may have been written out as a data set of its own."""
    if not isinstance(saved, list) or not all(map(_is_record, saved)):
        raise DataError(f"The loader state is damaged: its splits are {saved!r:.200}.")
    for pair in itertools.pairwise(sorted([*saved, *ours], key=lambda record: record["at"])):
        if pair[0]["at"] + pair[0]["size"] <= pair[1]["at"]:
            continue
        there, here = reversed(pair) if any(pair[0] is record for record in ours) else pair
        if any(there[name] != here[name] for name in ("at", "size", "checksum")):
            raise DataError(
                f"The state comes from another split: it has {_described(there)} there and {_described(here)} here. "
                "Split with the saved run's seed and fractions and take the same part, or start an epoch afresh with "
                "set_epoch."
            )
        check_splits(there["of"], here["of"])


def _is_record(record: Any) -> bool:
    return isinstance(record, Mapping) and all(type(record.get(name)) is kind for name, kind in _TYPES.items())


def _described(record: SplitRecord) -> str:
    place = f", from sample {record['at']} of the mix" if record["at"] else ""
    return f"{record['size']} samples that start with {listing(record['first'])} (checksum {record['checksum']}{place})"
