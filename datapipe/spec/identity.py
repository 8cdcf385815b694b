"""Telling whether a source or a transform has changed since an earlier run, and whether it is random."""

import functools
import itertools
import random
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from datapipe.base.field_names import flatten
from datapipe.base.rng import SampleKey, Scope, globals_restored, seed_globals
from datapipe.selection.subsampling import evenly_spaced
from datapipe.shards.digest import GENERATORS, Digest, digest
from datapipe.shards.recipe import Recipe
from datapipe.sources.adapters import is_path
from datapipe.sources.base import BaseReader
from datapipe.sources.indexed import Reader
from datapipe.sources.stream import Share
from datapipe.storage.discovery import locate
from datapipe.storage.location import Location
from datapipe.transforms.base import Compose
from datapipe.transforms.chain import Chain

_PROBES = 3
_KEPT = re.compile(r"(train|val|test|stats)-[0-9a-f]{24}(\.json)?")


@dataclass(frozen=True)
class SplitSource:
    """One split before anything is stored. `whole` is `reader` without its subsampling, where that is to be redone."""

    reader: Any
    whole: Any
    config: dict[str, Any]
    transforms: list[Callable[[Any], Any]]

    @functools.cached_property
    def digests(self) -> list[Digest]:
        """Of `whole` and each transform. Ask before they run, so that what they cache or count is no part of them."""
        # Credentials change, and the data does not. Subsampling may be redone after storing.
        unused = ("storage_options", "coordinated_subsampling")
        config = {name: value for name, value in sorted(self.config.items()) if name not in unused}
        return [Digest([self.whole, config]), *map(Digest, self.transforms)]


def probes(reader: Any, epoch: int = 0) -> list[tuple[Any, SampleKey]]:
    """The first, middle and last samples, or a stream's first few, with their keys."""
    with globals_restored():
        seed_globals(epoch)
        if not isinstance(reader, Reader):
            items = itertools.islice(reader._keyed_items(Share(number=epoch), shuffle=False), _PROBES)
            return [(reader._sample_keyed(item, key)[0], key) for item, key in items]
        found = []
        for key in (SampleKey(0, epoch, index) for index in evenly_spaced(len(reader), _PROBES)):
            try:
                found.append((reader._read_keyed(key)[0], key))
            except Exception as error:
                raise reader._sample_failure(key.sample, error) from error
        return found


def contents(samples: Sequence[tuple[Any, SampleKey]]) -> str:
    return digest([sorted(flatten(data).items()) if isinstance(data, Mapping) else data for data, _ in samples])


def files(reader: Any, config: Mapping[str, Any]) -> Sequence[Location]:
    """The reader's files. A custom reader does not tell, so its `path` stands for them."""
    if reader._source_locations or not is_path(path := config.get("path")) or isinstance(path, dict):
        return reader._source_locations
    given = [locate(item, config.get("storage_options")) for item in (path if isinstance(path, list) else [path])]
    return [location for location in given if location.remote or location.kind() is not None]


def identity(source: SplitSource, reader: Any, count: int) -> tuple[str, Recipe]:
    """A name for what `reader` gives after the first `count` transforms, and the recipe that is part of it."""
    digests = source.digests[: count + 1]
    origins = [origin for own in digests for part in own.holding(BaseReader) for origin in part._source_locations]
    recipe = Recipe(digests, [*origins, *files(reader, source.config)], lambda at: bool(_KEPT.fullmatch(at.name)))
    samples = probes(reader)
    seen = [contents(samples)]
    if (chain := Chain(source.transforms[:count], reader._labelled_schema())).runs_user_code:
        # Users' code may depend on things that no digest covers, whose changes only its results show.
        with globals_restored():
            seen.append(contents([(chain.on_sample(data, key, seeds=True), key) for data, key in samples]))
    # Subsampling that is redone afterwards is not stored.
    subsampling = None if reader is source.whole else source.config["coordinated_subsampling"]
    return digest([recipe.name, subsampling, seen]), recipe


def fixed_transforms(reader: Any, transforms: Sequence[Callable[[Any], Any]]) -> int:
    """How many transforms come before the first that touches a generator, or that does not repeat its result."""
    first, second = probes(reader), probes(reader)
    with globals_restored():
        for count, transform in enumerate(transforms):
            schema = Chain(transforms[:count], reader._labelled_schema()).schema
            own = Digest(transform).holding(GENERATORS)
            for samples in (first, second):
                for place, (data, key) in enumerate(samples):
                    before = _states(own)
                    with Scope([key], "probe", schema=schema) as scope:
                        samples[place] = Compose([transform])(data), key
                    if scope._generators or _states(own) != before:
                        return count
            if contents(first) != contents(second):
                return count
    return len(transforms)


def _states(generators: list[Any]) -> str:
    """A digest of where these generators and the global ones have got to."""

    def state(generator: Any) -> Any:
        if isinstance(generator, np.random.Generator):
            return generator.bit_generator.state
        if isinstance(generator, random.SystemRandom):
            return generator.random()  # It has no state, so holding one counts as drawing.
        return hash(generator.getstate()[1]) if hasattr(generator, "getstate") else generator.get_state()

    return digest([state(generator) for generator in (random, np.random, torch.default_generator, *generators)])
