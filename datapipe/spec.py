"""Typed descriptions of a data set and of how it is loaded. They are also Hydra structured configs."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from hydra.core.config_store import ConfigStore

from datapipe.backends import Backend
from datapipe.backends.choice import choose_backend
from datapipe.batch_size import check_margin
from datapipe.errors import DataError
from datapipe.keys import names_of
from datapipe.options import check_names, flag, one_of, settings
from datapipe.order import as_order
from datapipe.registry import registered
from datapipe.shard_encoding import Encoding
from datapipe.spec_base import SCALARS, Spec
from datapipe.spec_build import SPLITS, Loaders, Splits, is_config


@dataclass
class TrainingSpec(Spec):
    """The batch size of each rank, where `LoaderSpec` gives none. "auto" runs `find_batch_size` with the other two."""

    batch_size: int | str = 64
    max_batch_size: int = 4096
    margin: float = 0.1

    def _check(self) -> None:
        if isinstance(self.batch_size, str) and self.batch_size != "auto":
            raise DataError(f'batch_size must be an integer or "auto", not {self.batch_size!r}.')
        self._integers(1, "max_batch_size", *([] if self.batch_size == "auto" else ["batch_size"]))
        self.margin = check_margin(self.margin)


@dataclass
class LoaderSpec(Spec):
    """The options of `DataLoader`. Those from `shuffle` on are for training alone.

    Attributes:
        batch_size: None takes `TrainingSpec.batch_size`.
        eval_batch_size: For validation and test. None takes training's.
        collate_fn: A callable, or its `_target_` config.
    """

    backend: Any = "auto"
    batch_size: int | None = None
    num_workers: int | None = None
    _: KW_ONLY
    eval_batch_size: int | None = None
    prefetch_factor: int = 2
    timeout: float | None = None
    device: str | None = None
    pin_memory: bool | None = None
    collate_fn: Any = None
    collate_metadata: bool = False
    mask_key: str | None = "mask"
    shuffle: Any = True
    seed: int = 0
    drop_last: bool = False
    steps_per_epoch: int | None = None
    on_error: str = "raise"
    max_failures: int = 100

    def _check(self) -> None:
        self._integers(1, "batch_size", "eval_batch_size", "steps_per_epoch", optional=True)
        self._integers(0, "num_workers", optional=True)
        self._integers(1, "prefetch_factor")
        self._integers(0, "seed", "max_failures")
        self._optional(str, "a name", "device", "mask_key")
        self._optional(int | float, "a number of seconds", "timeout")
        for name in ("collate_metadata", "drop_last", *([] if self.pin_memory is None else ["pin_memory"])):
            flag(name, getattr(self, name))
        one_of("on_error", self.on_error, ("raise", "replace"))
        if not (self.collate_fn is None or callable(self.collate_fn) or is_config(self.collate_fn)):
            raise DataError(f"collate_fn must be a callable or a config with a _target_, not {self.collate_fn!r}.")
        if not (isinstance(self.shuffle, bool) or is_config(self.shuffle)):
            as_order(self.shuffle)
        if isinstance(self.backend, Backend):
            self.backend = _named(self.backend)
        if self.backend not in ("auto", {"name": "auto"}) and not is_config(self.backend):
            if isinstance(self.backend, dict) and self.backend.get("name") == "auto":
                raise DataError('backend "auto" takes no options. Name the backend that they are for.')
            choose_backend(self.backend, None)  # type: ignore[arg-type]  # Only "auto" looks at the reader.


def _named(backend: Backend) -> Any:
    """The dict that makes an equal backend, or else the backend itself."""
    kind = type(backend)
    path, options = f"{kind.__module__}:{kind.__qualname__}", inspect.signature(kind).parameters
    if "<locals>" in path or not all(type(getattr(backend, name, ...)) in SCALARS for name in options):
        return backend
    name = next((name for name, target in registered("backends").items() if target == path), path.replace(":", "."))
    return {"name": name} | {option: getattr(backend, option) for option in options}


@dataclass
class NormalizeSpec(Spec):
    """Scale `input_keys` in every split by the training split's statistics. With no keys, nothing is scaled.

    Attributes:
        channel_axis: As for `compute_stats`, like `masks`.
        stats_file: Statistics to use as they are, in place of measuring.
        cache_dir: Where measured statistics are kept. The default is beside the shards, or else the user's cache.
    """

    input_keys: list[str] = field(default_factory=list)
    method: str = "mean_std"
    channel_axis: Any = None
    masks: Any = None
    stats_file: str | None = None
    cache_dir: str | None = None

    def _check(self) -> None:
        self.input_keys = list(names_of(self.input_keys, "input_keys"))
        one_of("method", self.method, ("mean_std", "min_max"))
        self._optional(int | dict, "an axis number, or a dict of them by key", "channel_axis")
        self._optional(dict, "a dict from keys to the fields that mask them", "masks")
        self._optional(str, "a path", "stats_file", "cache_dir")
        self._needs("input_keys")
        for name in ("channel_axis", "masks", "cache_dir"):
            if self.stats_file is not None and getattr(self, name) is not None:
                raise DataError(f"{name} has no effect with stats_file, since nothing is measured. Leave one out.")


@dataclass
class MaterializeSpec(Spec):
    """Write each split as tensor shards under the local folder `path`, and load those. With no path, none are written.

    Attributes:
        shuffle: Store the training samples in a random order. The other options are those of `write_shards`.
        freeze_draws: Store one draw of a reader's subsampling, crop or other randomness, for use in every epoch.
        distributed: Share the writing among the ranks, which must all see the same folder.
    """

    path: str | None = None
    samples_per_shard: int | None = None
    shuffle: bool = False
    precision: Any = None
    metadata: bool = True
    freeze_draws: bool = False
    distributed: bool = False

    def _check(self) -> None:
        self._optional(str, "a folder", "path")
        if self.path is not None and (not self.path or "://" in self.path):
            raise DataError("path must be a local folder.")
        self._integers(1, "samples_per_shard", optional=True)
        for name in ("shuffle", "metadata", "freeze_draws", "distributed"):
            flag(name, getattr(self, name))
        Encoding.of((), self.precision)
        self._needs("path")


@dataclass
class DataSpec(Spec):
    """A data set's splits, and the work done on them in the order of the attributes here.

    Attributes:
        source: A path as for `open_reader`, a reader's `_target_` config, a reader or a torch dataset.
        format: For a path, the reader's registered or dotted name. The default is to tell it from the files.
        reader_options: The reader's arguments, for every source that is a path or a config.
        val_source: Like `test_source`: that split's own data, in place of a share of `source`.
        splits: The shares or time ranges of "train", "val" and "test", as for `split`. The default is all for training.
        seed: Fixes the split, the statistics, the stored order and the points of validation and test.
        transforms: For the samples of every split. Like the other three lists, it holds callables or their configs.
        train_transforms: Augmentation. The statistics are measured without it.
    """

    source: Any
    _: KW_ONLY
    format: str | None = None
    reader_options: dict[str, Any] = field(default_factory=dict)
    val_source: Any = None
    test_source: Any = None
    splits: dict[str, Any] = field(default_factory=dict)
    split_by: str = "auto"
    seed: int = 0
    transforms: Any = None
    materialize: MaterializeSpec = field(default_factory=MaterializeSpec)
    train_transforms: Any = None
    normalize: NormalizeSpec = field(default_factory=NormalizeSpec)
    batch_transforms: Any = None
    train_batch_transforms: Any = None
    loader: LoaderSpec = field(default_factory=LoaderSpec)

    def _check(self) -> None:
        for name, kind in [("materialize", MaterializeSpec), ("normalize", NormalizeSpec), ("loader", LoaderSpec)]:
            given = {} if getattr(self, name) is None else getattr(self, name)
            setattr(self, name, settings(kind, vars(given) if isinstance(given, kind) else given, name))
        for name in ("source", "val_source", "test_source"):
            source = getattr(self, name)
            if isinstance(source, int | float) or source in ("", [], {}) or (name == "source" and source is None):
                raise DataError(f"{name} must be a path, a reader or a config with a _target_, not {source!r}.")
        if isinstance(self.source, dict) and self.source.keys() <= set(SPLITS):
            raise DataError("source is one data set. Give the other splits' files as val_source and test_source.")
        self._optional(str, "a reader's name", "format")
        self._optional(dict, "a dict", "reader_options", "splits")
        self.reader_options, self.splits = self.reader_options or {}, self.splits or {}
        self._integers(0, "seed")
        check_names("splits", self.splits, SPLITS)
        for name, share in self.splits.items():
            if not isinstance(share, int | float | list) or isinstance(share, bool):
                raise DataError(f"splits.{name} must be a share such as 0.1, or a range of time steps, not {share!r}.")
            if getattr(self, f"{name}_source", None) is not None:
                raise DataError(f"splits.{name} and {name}_source both give that split. Leave one out.")
        if self.splits and "train" not in self.splits:
            raise DataError('splits needs a "train" entry.')
        if one_of("split_by", self.split_by, ("auto", "trajectory", "file", "time")) != "auto" and not self.splits:
            raise DataError("split_by has no effect without splits. Set both, or neither.")
        for name in ("transforms", "train_transforms", "batch_transforms", "train_batch_transforms"):
            _check_transforms(getattr(self, name), name)

    def build(
        self,
        training: TrainingSpec | Mapping[str, Any] | None = None,
        *,
        step: Callable[[Any], Any] | None = None,
        restore: Iterable[Any] = (),
        rank: int | None = None,
        world_size: int | None = None,
        distributed: bool = True,
    ) -> Loaders:
        """Open and split the data, write or find the shards and the statistics, and make the loaders.

        Args:
            step: Like `restore`, for `find_batch_size`, where the batch size is "auto".
            rank: Like `world_size`, as for `DataLoader`.
            distributed: Where `torch.distributed` is initialised, all ranks must make this call, unless this is False.
        """
        spec, training = self.from_config(self), TrainingSpec.from_config(training or {})
        if spec.loader.batch_size is None and training.batch_size == "auto" and step is None:
            raise DataError('batch_size "auto" needs the training step to try. Pass step to build, or set a size.')
        splits = Splits(spec, rank, world_size, distributed)
        return splits.loaders(splits.batch_size(training, step, restore))


def _check_transforms(given: Any, place: str) -> None:
    if isinstance(given, list | dict) and not is_config(given):
        for key, item in given.items() if isinstance(given, dict) else enumerate(given):
            _check_transforms(item, f"{place}.{key}")
    elif not (given is None or is_config(given) or callable(given)):
        raise DataError(f"{place} must be a transform, or a config with a _target_, not {given!r}.")


for _name, _node in [("data_spec", DataSpec), ("loader_spec", LoaderSpec), ("training_spec", TrainingSpec)]:
    ConfigStore.instance().store(group="datapipe_schema", name=_name, node=_node, provider="datapipe")
