"""What indexed readers and streams share: their options, and the step from loaded values to a sample."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
from tensordict import TensorDict

from datapipe.base.errors import DataError
from datapipe.base.field_names import flatten, nest_checked
from datapipe.base.locks import ForkSafeLock
from datapipe.base.memory import as_tensor
from datapipe.base.options import flag, plain
from datapipe.base.rng import KeyedRandom, SampleKey, is_user_code
from datapipe.selection.subsampling import Subsampling, as_groups, subsample
from datapipe.storage.location import Location

Metadata = dict[str, Any]
Sample = tuple[TensorDict, Metadata]


def can_pin(asker: Any) -> bool:
    """Whether memory can be pinned. If not, warn, once for each `asker`."""
    if torch.utils.data.get_worker_info() is not None:
        return False  # The parent pins: a worker must not touch CUDA.
    if torch.cuda.is_available():
        return True
    if not asker.__dict__.get("_warned_of_pinning"):
        asker._warned_of_pinning = True
        warnings.warn("pin_memory=True has no effect, because CUDA is not available.", stacklevel=3)
    return False


class BaseReader(KeyedRandom):
    """The members that `Reader` and `StreamReader` have in common."""

    thread_safe: bool = False
    """Whether several threads may load at once. If not, their loads take turns."""
    extensions: ClassVar[tuple[str, ...]] = ()
    """For `open_reader`: how the format's file names end, in lower case."""
    signatures: ClassVar[tuple[bytes, ...]] = ()
    """For `open_reader`: how the format's files begin."""
    markers: ClassVar[tuple[str, ...]] = ()
    """For `open_reader`: files whose presence makes a folder one store of this format."""

    # Defaults, so that a subclass works even if it never calls `__init__`.
    pin_memory = False
    include_index_in_metadata = True
    _subsampling_as_given: Any = None
    _subsampling_groups: tuple[Subsampling, ...] = ()
    _turn_lock: ForkSafeLock

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        reader = super().__new__(cls)
        reader._turn_lock = ForkSafeLock()
        return reader

    def __init__(
        self, *, pin_memory: bool = False, include_index_in_metadata: bool = True, coordinated_subsampling: Any = None
    ) -> None:
        self.pin_memory = flag("pin_memory", pin_memory)
        self.include_index_in_metadata = flag("include_index_in_metadata", include_index_in_metadata)
        self._coordinated_subsampling_config = coordinated_subsampling

    @property
    def _coordinated_subsampling_config(self) -> Any:
        return self._subsampling_as_given

    @_coordinated_subsampling_config.setter
    def _coordinated_subsampling_config(self, config: Any) -> None:
        self._subsampling_as_given, self._subsampling_groups = plain(config), as_groups(config)

    @property
    def _supports_coordinated_subsampling(self) -> bool:
        """True if the reader subsamples while it reads. Otherwise that is done for it, after loading."""
        return False

    @property
    def _source_locations(self) -> Sequence[Location]:
        """The files or stores that the samples come from, as far as is known."""
        return ()

    @property
    def _runs_user_code(self) -> bool:
        return is_user_code(self)

    def _as_sample(self, values: Any, key: SampleKey, *, copy: bool = True) -> Sample:
        """Subsample loaded values and wrap them. Text becomes metadata."""
        if not isinstance(values, Mapping):
            raise DataError(f"{type(self).__name__} must load a dict of tensors, not a {type(values).__name__}.")
        # The values may be views of the reader's own arrays, which an in-place transform must not reach.
        cut = () if self._supports_coordinated_subsampling else self._subsampling_groups
        copied_by_cut = {name for group in cut for name in group.target_keys}
        fields, metadata = {}, {}
        for name, value in flatten(values).items():
            if not isinstance(value, torch.Tensor) and (text := _text(value)) is not None:
                metadata[name] = text
            else:
                fields[name] = as_tensor(value, name, copy=copy and name not in copied_by_cut)
        subsample(fields, cut, key)
        return nest_checked(fields), metadata

    def close(self) -> None:
        """Release open handles. Built-in readers reopen them on demand."""
        self._release_handles()

    def _release_handles(self) -> None:
        """Close whatever a later load would open again. A loader calls this when it is closed."""

    def _for_collate_fn(self, sample: Sample) -> Any:
        """What a user's `collate_fn` gets for one sample."""
        return sample

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _text(value: Any) -> Any:
    if isinstance(value, str | bytes):
        return value
    array = np.asarray(value)
    return array.tolist() if array.dtype.kind in "SUT" else None
