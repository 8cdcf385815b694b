"""Statistics of fields, and the JSON file that holds them."""

import json
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from datapipe.base.atomic import write_atomically
from datapipe.base.errors import DataError, describe
from datapipe.base.limits import check_header_size
from datapipe.base.options import check_names, integer

_FORMAT, _VERSION = "datapipe-stats", 1
_INDEXES_OF_DATA = ("zarr.json", "shards.json", "index.json")


@dataclass(frozen=True, kw_only=True)
class FieldStats:
    """Numbers for a whole field, or lists with one for each channel. `std` divides by `count`, not `count - 1`.

    `channel_axis` counts from the end, so it holds with batch and time axes in front.
    """

    channel_axis: int | None
    count: int | list[int]
    mean: float | list[float]
    std: float | list[float]
    min: float | list[float]
    max: float | list[float]


class Stats(Mapping[str, FieldStats]):
    """What `compute_stats` found in `samples` samples, by field name."""

    def __init__(self, fields: Mapping[str, FieldStats], samples: int) -> None:
        self._fields, self.samples = dict(fields), samples

    def __getitem__(self, name: str) -> FieldStats:
        return self._fields[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __repr__(self) -> str:
        return f"Stats({self._fields}, samples={self.samples})"

    def to_dict(self) -> dict[str, Any]:
        """The content of the file."""
        entries = {name: asdict(entry) for name, entry in self.items()}
        return {"format": _FORMAT, "version": _VERSION, "samples": self.samples, "fields": entries}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the file. A reader sees the old one or the new one, never a part."""
        try:
            write_atomically(writable(path), (json.dumps(self.to_dict(), indent=2, allow_nan=False) + "\n").encode())
        except OSError as error:
            raise DataError(f"{path}: can't write the statistics ({error.strerror}). Choose another path.") from error

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Stats":
        source, advice = _local(path), "Write it with compute_stats or `datapipe stats`."
        try:
            check_header_size(source.stat().st_size, str(path))
            content = source.read_bytes()
        except OSError as error:
            raise DataError(f"{path}: can't read the statistics file ({error.strerror}). {advice}") from error
        try:
            return cls._parse(json.loads(content, object_pairs_hook=_unique))
        except DataError as error:
            raise DataError(f"{path}: {error}") from None
        except (ValueError, RecursionError) as error:
            raise DataError(
                f"{path}: the statistics file is damaged or not JSON ({describe(error)}). {advice}"
            ) from None

    @classmethod
    def _parse(cls, document: Any) -> "Stats":
        if not isinstance(document, dict) or document.get("format") != _FORMAT:
            raise DataError(
                f'this is not a statistics file, which has "format": "{_FORMAT}". Write one with compute_stats, '
                "or pass your own numbers as means and stds."
            )
        if (version := integer("version", document.get("version"))) > _VERSION:
            raise DataError(f"it has version {version}, but this datapipe reads up to {_VERSION}. Upgrade datapipe.")
        if not isinstance(entries := document.get("fields"), dict) or not entries:
            raise DataError('"fields" is missing or empty. Compute the statistics again.')
        parsed = {name: _entry(name, entry) for name, entry in entries.items()}
        return cls(parsed, integer("samples", document.get("samples")))


def _local(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike) or "://" in str(path):
        raise DataError("A statistics file must be given as a local path. Copy it from or to a URL yourself.")
    return Path(path).expanduser()


def writable(path: str | os.PathLike[str]) -> Path:
    """Where a statistics file will go, with its folder made."""
    target = _local(path).resolve()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise DataError(f"{path}: can't make its folder ({error.strerror}). Choose another path.") from error
    if target.is_dir() or not os.access(target.parent, os.W_OK):
        raise DataError(f"{path}: this is a folder, or lies in a read-only one. Name a file such as stats.json.")
    if target.is_file() and (target.suffix.lower() != ".json" or target.name in _INDEXES_OF_DATA):
        with target.open("rb") as file:
            if (head := file.read(256)) and _FORMAT.encode() not in head:
                raise DataError(
                    f"{path}: this file holds something else than statistics. Name a new one, such as stats.json."
                )
    return target


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if name in found:
            raise DataError(f"{name!r} appears twice in one object. Remove one.")
        found[name] = value
    return found


def _entry(name: str, entry: Any) -> FieldStats:
    def fault(found: str) -> DataError:
        return DataError(f"field {name!r} {found}. Correct it, or compute the statistics again.")

    known = [item.name for item in fields(FieldStats)]
    if not isinstance(entry, dict):
        raise fault("is not an object")
    check_names(f"field {name!r}", entry, known)
    if missing := [key for key in known if key not in entry]:
        raise fault(f"lacks {missing[0]!r}")
    axis = entry["channel_axis"]
    if axis is not None and not (type(axis) is int and -64 <= axis < 0):
        raise fault(f"has the channel_axis {axis!r}, which must be null or negative")
    columns = {key: [entry[key]] if axis is None else entry[key] for key in known[1:]}
    for key, column in columns.items():
        if not isinstance(column, list) or not column or len(column) != len(columns["count"]):
            raise fault(f"has a channel_axis, so {key!r} must be a list with a number for each channel")
        for value in column:
            if type(value) not in (int, float) or not abs(value) <= sys.float_info.max:
                raise fault(f"has {value!r:.60} in {key!r}, where a finite number belongs")
    if min(columns["std"]) < 0 or any(low > high for low, high in zip(columns["min"], columns["max"], strict=True)):
        raise fault("has a negative std, or a min above its max")
    return FieldStats(**entry)
