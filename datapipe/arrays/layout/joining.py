"""The parts of a dict of paths, as one source."""

import dataclasses
from collections.abc import Mapping

from datapipe.arrays.source import Source
from datapipe.arrays.stored.cf import decoded
from datapipe.base.schema import Schema


def joined(sources: Mapping[str, Source], decode_cf: bool | None) -> Source:
    """The sources as one, each under its label."""
    whole = Source(resources=list(sources.values()))
    for label, source in sources.items():
        decode = source.cf and decode_cf is None  # Each format keeps its own default.
        arrays = {}
        for name, array in source.arrays.items():
            with source.setting_aside(name):
                arrays[name] = decoded(name, array) if decode else array
        source = dataclasses.replace(source, arrays={"": arrays["data"]} if list(arrays) == ["data"] else arrays)
        for kind in ("arrays", "attrs", "left_out", "broken"):
            named = {f"{label}/{name}".rstrip("/"): value for name, value in getattr(source, kind).items()}
            getattr(whole, kind).update(named)
        described = Schema(source.described)
        whole.described |= described.renamed({name: f"{label}/{name}" for name in described})
    return whole
