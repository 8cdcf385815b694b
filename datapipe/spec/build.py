"""From a DataSpec to its readers, statistics and loaders."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import torch
from hydra.errors import InstantiationException
from hydra.utils import instantiate

from datapipe.base.errors import DataError, describe
from datapipe.base.ranks import from_all_ranks, resolve_rank, sharing_ranks
from datapipe.loader.batch_size import find_batch_size
from datapipe.loader.loader import DataLoader
from datapipe.pipeline.dataset import Dataset
from datapipe.plan.order import Weighted, as_order
from datapipe.sources.adapters import as_reader, is_path
from datapipe.sources.detection import open_reader
from datapipe.sources.indexed import Reader
from datapipe.sources.splitting import split
from datapipe.spec.cache import materialized, statistics
from datapipe.spec.digest import digest
from datapipe.spec.identity import SplitSource, files
from datapipe.stats_file import Stats
from datapipe.transforms import Normalize
from datapipe.transforms.base import as_list

_log = logging.getLogger("datapipe")
SPLITS = ("train", "val", "test")
_SHARED_OPTIONS = ("num_workers", "prefetch_factor", "timeout", "collate_metadata", "mask_key")
_TRAINING_OPTIONS = ("seed", "drop_last", "steps_per_epoch", "on_error", "max_failures")


def is_config(value: Any) -> bool:
    return isinstance(value, dict) and "_target_" in value


def _built(value: Any, place: str) -> Any:
    """`value` with every `_target_` config in it instantiated."""
    if is_config(value):
        try:
            return instantiate(value, _convert_="all")
        except InstantiationException as error:
            raise DataError(f"{place} ({value['_target_']}): {describe(error.__cause__ or error)}") from error
    if isinstance(value, dict):
        return {key: _built(item, f"{place}.{key}") for key, item in value.items()}
    return [_built(item, f"{place}.{key}") for key, item in enumerate(value)] if isinstance(value, list) else value


def _warn_of_shared_files(train: SplitSource, other: SplitSource, place: str) -> None:
    """Other options, such as another group, may pick other samples from one file, so those are let be."""
    if train.config and train.config | {"path": None} == other.config | {"path": None}:
        ours, theirs = ({str(file) for file in files(source.reader, source.config)} for source in (train, other))
        if shared := ours & theirs:
            _log.warning("source and %s both read %r, so the splits overlap. Narrow the paths.", place, min(shared))


class EvalLoader(DataLoader):
    """Every iteration is epoch 0 again, so it has the same points, crops and other draws."""

    def __iter__(self) -> Iterator[Any]:
        self.set_epoch(0)
        yield from super().__iter__()


@dataclass
class Loaders:
    """What `DataSpec.build` makes. A split that the spec lacks is None. `normalize.inverse` restores the units."""

    train: DataLoader
    val: DataLoader | None
    test: DataLoader | None
    normalize: Normalize | None
    stats: Stats | None

    def close(self) -> None:
        for loader in (self.train, self.val, self.test):
            if loader is not None:
                loader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Splits:
    """A spec's readers, with their shards and statistics ready: all that does not depend on the batch size."""

    def __init__(self, spec: Any, rank: int | None, world_size: int | None, distributed: bool) -> None:
        self._spec, self.ranks = spec, (rank, world_size)
        self.sharing = sharing_ranks(distributed)[1]
        """How many processes take each step together."""
        sources: dict[str, SplitSource] = {}
        from_all_ranks(lambda: sources.update(self._open()), self.sharing)
        self.stats = statistics(spec, sources["train"], self.sharing) if spec.normalize.input_keys else None
        self._parts = {name: (source.reader, source.transforms) for name, source in sources.items()}
        if spec.materialize.path is not None:
            self._parts = {name: materialized(spec, name, source, self.sharing) for name, source in sources.items()}
        for source in sources.values():
            source.reader._release_handles()

    def __contains__(self, name: str) -> bool:
        return name in self._parts

    def _open(self) -> dict[str, SplitSource]:
        spec = self._spec
        self._transforms = {
            name: as_list(_built(getattr(spec, name), name), name)
            for name in ("transforms", "train_transforms", "batch_transforms", "train_batch_transforms")
        }
        # Taken before any transform has run, so that what one caches or counts is no part of it.
        recipes = [digest(transform) for transform in self._transforms["transforms"]]
        given = {"source": spec.source, "val_source": spec.val_source, "test_source": spec.test_source}
        configs = {place: self._config(place, source) for place, source in given.items() if source is not None}
        if spec.format is not None and not any(map(is_path, given.values())):
            raise DataError("format has no effect, since no source is a path. Leave it out.")
        if spec.reader_options and not any(isinstance(config, dict) for config in configs.values()):
            raise DataError("reader_options have no effect on a reader that is already built. Pass them to it.")
        order = _built(spec.loader.shuffle, "loader.shuffle")
        if spec.materialize.shuffle and not isinstance(order, bool) and isinstance(as_order(order), Weighted):
            raise DataError("materialize.shuffle would move the samples away from their weights. Leave it out.")
        sources = {}
        for place, config in configs.items():
            readers = wholes = self._readers(place, config)
            known = config if isinstance(config, dict) else {}
            groups = known.get("coordinated_subsampling")
            if groups and spec.materialize.path is not None and not spec.materialize.freeze_draws:
                wholes = self._readers(place, config | {"coordinated_subsampling": None})
            for name, reader in readers.items():
                sources[name] = SplitSource(reader, wholes[name], known, self._transforms["transforms"], recipes)
                if place != "source":
                    _warn_of_shared_files(sources["train"], sources[name], place)
        return sources

    def _config(self, place: str, source: Any) -> Any:
        """The reader's arguments, with a `_target_` unless they are for `open_reader`; or else the object given."""
        spec = self._spec
        if is_path(source) and is_config(spec.source) and spec.format is None:
            if "path" not in spec.source:
                raise DataError(f"{place} is a path, but source's config has no path to replace. Give a whole config.")
            source = spec.source | {"path": source}
        if is_path(source):
            return {"path": source, "format": spec.format} | spec.reader_options
        if isinstance(source, dict) and not is_config(source):
            raise DataError(f"{place} has no _target_. Give a path, with format and reader_options beside it.")
        return source | spec.reader_options if is_config(source) else source

    def _readers(self, place: str, config: Any) -> dict[str, Any]:
        spec = self._spec
        reader = _built(config, place) if isinstance(config, dict) else config
        if isinstance(reader, Dataset):
            raise DataError(f"{place} is a Dataset. Give its reader, and list its transforms in the spec.")
        reader = open_reader(**reader) if isinstance(reader, dict) else as_reader(reader)
        if place == "source" and spec.splits:
            return split(reader, spec.splits, seed=spec.seed, by=spec.split_by)
        return {"train" if place == "source" else place.removesuffix("_source"): reader}

    @property
    def normalize(self) -> Normalize | None:
        wanted = self._spec.normalize
        return None if self.stats is None else Normalize(wanted.input_keys, stats=self.stats, method=wanted.method)

    def loader(self, name: str, batch_size: int, device: torch.device | None = None) -> DataLoader:
        """`batch_size` is training's."""
        policy, lists, training = self._spec.loader, self._transforms, name == "train"
        reader, transforms = self._parts[name]
        dataset = Dataset(
            reader,
            transforms=[transforms, lists["train_transforms"] if training else None, self.normalize],
            batch_transforms=[lists["batch_transforms"], lists["train_batch_transforms"] if training else None],
            device=device or policy.device,
            pin_memory=policy.pin_memory,
        )
        options = {option: getattr(policy, option) for option in _SHARED_OPTIONS}
        options |= {option: _built(getattr(policy, option), f"loader.{option}") for option in ("backend", "collate_fn")}
        options["rank"], options["world_size"] = self.ranks
        if training:
            options |= {option: getattr(policy, option) for option in _TRAINING_OPTIONS}
            return DataLoader(dataset, batch_size, shuffle=_built(policy.shuffle, "loader.shuffle"), **options)
        if not isinstance(reader, Reader) and resolve_rank(*self.ranks)[1] > 1:
            raise DataError(f"The {name} split is a stream, which ranks can't share out exactly. Set materialize.path.")
        return EvalLoader(dataset, policy.eval_batch_size or batch_size, seed=self._spec.seed, **options)

    def batch_size(
        self,
        training: Any,
        step: Callable[[Any], Any] | None,
        restore: Iterable[Any],
        device: torch.device | None = None,
    ) -> int:
        size = self._spec.loader.batch_size or training.batch_size
        if isinstance(size, int):
            return size
        assert step is not None
        with self.loader("train", 1, device) as loader:
            limit, margin = training.max_batch_size, training.margin
            return find_batch_size(
                step, loader, max_batch_size=limit, margin=margin, restore=restore, distributed=self.sharing > 1
            )

    def loaders(self, batch_size: int) -> Loaders:
        val, test = (self.loader(name, batch_size) if name in self else None for name in SPLITS[1:])
        return Loaders(self.loader("train", batch_size), val, test, self.normalize, self.stats)
