"""Files that belong together: the parts of one sample, and the pieces of one series."""

import dataclasses
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from datapipe.arrays.source import Source
from datapipe.arrays.stored.cf import decoded
from datapipe.base.errors import DataError, listing
from datapipe.base.schema import Schema
from datapipe.storage.discovery import natural
from datapipe.storage.location import Location, Origin


def joined(sources: Mapping[str, Source], decode_cf: bool | None) -> Source:
    """The sources as one, each under its label."""
    whole = Source(resources=list(sources.values()))
    for label, source in sources.items():
        decode = source.cf and decode_cf is None  # Each format keeps its own default.
        arrays = {name: decoded(name, array) if decode else array for name, array in source.arrays.items()}
        source = dataclasses.replace(source, arrays={"": arrays["data"]} if list(arrays) == ["data"] else arrays)
        for kind in ("arrays", "attrs", "left_out", "broken"):
            named = {f"{label}/{name}".rstrip("/"): value for name, value in getattr(source, kind).items()}
            getattr(whole, kind).update(named)
        described = Schema(source.described)
        whole.described |= described.renamed({name: f"{label}/{name}" for name in described})
    return whole


def check_pairs(parts: Mapping[str, Sequence[Origin]], *, by_name: bool) -> None:
    if len({len(locations) for locations in parts.values()}) != 1:
        counts = listing(f"{key}: {len(locations)}" for key, locations in parts.items())
        raise DataError(f"The parts of path pair up file by file, but their numbers of files differ ({counts}).")
    named: list[Any] = [origins for origins in parts.values() if all(isinstance(one, Location) for one in origins)]
    for first, other in itertools.product(named[:1], named[1:]) if by_name else ():
        alike = [_case(one) == _case(two) for one, two in zip(first, other, strict=True)]
        if any(alike) and not all(alike):
            odd = alike.index(False)
            raise DataError(
                f"{first[odd]} would be paired with {other[odd]}, while other files pair up by name. One is probably "
                "missing. If this is meant, give each part as a list."
            )


def _case(location: Location) -> int | str:
    """What tells a file from its siblings: the last number in its name, or else the name."""
    stem = location.name.rpartition(".")[0] or location.name
    numbers = re.findall("[0-9]+", stem)
    return int(numbers[-1]) if numbers else stem


def check_order_in_time(locations: Sequence[Origin]) -> None:
    """Natural order puts t0.5 before t0.25, which is right for versions and wrong for times."""

    def by_value(location: Origin) -> list[float | str]:
        parts = re.split(r"([0-9]+(?:\.[0-9]+)?)", str(location).casefold())
        return [float(part) if place % 2 else part for place, part in enumerate(parts)]

    for one, two in zip(sorted(locations, key=natural), sorted(locations, key=by_value), strict=True):
        if one is not two:
            raise DataError(
                f"{one} sorts before {two}, but not if their names hold decimal times. Give path as a list, in order."
            )
