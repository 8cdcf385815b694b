"""The plan: which samples, with which random keys, a rank loads at each step. It does no I/O."""

import dataclasses
import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from datapipe.errors import DataError, differences
from datapipe.order import Extent, Lookup, Order, SamplerOrder, WindowShuffle, checksum
from datapipe.rng import BatchKeys

STATE_VERSION = 1
_PLANNED_AT_ONCE = 1 << 14


class Cursor(NamedTuple):
    """A place in an epoch, which ends at `stop`. It is the same on every rank."""

    epoch: int
    position: int
    stop: int

    @property
    def finished(self) -> bool:
        return self.position >= self.stop


class Task(NamedTuple):
    """One batch to load. Its last `padding` samples are repeats that even out the ranks."""

    keys: BatchKeys
    padding: int = 0


@dataclass(frozen=True)
class Batching:
    batch_size: int
    seed: int
    rank: int
    world_size: int
    drop_last: bool
    steps_per_epoch: int | None


class Plan(ABC):
    """What the loader needs from a plan, whether the data has an index or is a stream."""

    def __init__(self, batching: Batching) -> None:
        self.batching = batching

    @abstractmethod
    def __len__(self) -> int:
        """The steps in a whole epoch."""

    @abstractmethod
    def start(self, epoch: int) -> Cursor: ...

    @abstractmethod
    def tasks(self, cursor: Cursor) -> Iterator[Any]:
        """This rank's tasks, from `cursor` to the end of its epoch."""

    @abstractmethod
    def advance(self, cursor: Cursor, tasks: int) -> Cursor:
        """Where `cursor` stands once the first `tasks` of its tasks are done."""

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """What must be equal for a saved position to mean the same here."""

    def save(self, cursor: Cursor) -> dict[str, Any]:
        return {"version": STATE_VERSION, **cursor._asdict(), "seed": self.batching.seed, **self.identity()}

    def restore(self, state: Mapping[str, Any]) -> Cursor:
        if not isinstance(state, Mapping) or "version" not in state:
            raise DataError("This is not a datapipe loader state. Pass what `loader.state_dict()` returned.")
        if state["version"] != STATE_VERSION:
            raise DataError(
                f"The loader state has version {state['version']!r}, and this datapipe reads version {STATE_VERSION}. "
                "Upgrade datapipe."
            )
        ours = {"seed": self.batching.seed, **self.identity()}
        if found := differences(state, ours):
            raise DataError(
                f"The state comes from another dataset or order: {found}. "
                "Build the loader as the saved run did, or start an epoch afresh with set_epoch."
            )
        place = [state.get(name, "missing") for name in Cursor._fields]
        if not all(type(value) is int and 0 <= value < 2**63 for value in place) or place[1] > place[2]:
            raise DataError(f"The loader state is damaged: its epoch, position and stop are {place}.")
        return Cursor(*place)


class IndexedPlan(Plan):
    """Positions number the samples of the global order, and rank r takes those with `position % world_size == r`.

    An epoch is one pass, or with `steps_per_epoch` the next slice of an endless series of passes.
    """

    def __init__(self, batching: Batching, extent: Extent, order: Order, *, adaptable: bool = False) -> None:
        super().__init__(batching)
        self.extent, self._given, self._adaptable = extent, order, adaptable
        self.order = order
        if isinstance(order, WindowShuffle) and order.lanes is None:
            self.order = dataclasses.replace(order, lanes=batching.world_size)
        self._length = self.order.length(extent)
        self._stride = batching.batch_size * batching.world_size
        self._endless = batching.steps_per_epoch is not None
        self._origin = (0, 0)  # An epoch and its first position. Resuming with another batch size moves it.
        self._lookups: dict[int, Lookup] = {}
        if not self._length:
            raise DataError("There are no samples to load. Check the path, the split and the sampler.")
        if not len(self):
            raise DataError(
                f"drop_last=True leaves no batch: there are {self._length} samples, and a step takes {self._stride}. "
                "Lower batch_size, or pass drop_last=False."
            )

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_lookups": {}}

    def __len__(self) -> int:
        return self._steps(self.start(0))

    def start(self, epoch: int) -> Cursor:
        if self.batching.steps_per_epoch is None:
            return Cursor(epoch, 0, self._length)
        span = self.batching.steps_per_epoch * self._stride
        position = max(0, self._origin[1] + (epoch - self._origin[0]) * span)
        return Cursor(epoch, position, position + span)

    def _steps(self, cursor: Cursor) -> int:
        whole, rest = divmod(cursor.stop - cursor.position, self._stride)
        return whole + (rest > 0 and (self._endless or not self.batching.drop_last))

    def advance(self, cursor: Cursor, tasks: int) -> Cursor:
        position = cursor.position + tasks * self._stride
        return cursor._replace(position=position if tasks < self._steps(cursor) else cursor.stop)

    def tasks(self, cursor: Cursor) -> Iterator[Task]:
        size, rank, ranks = self.batching.batch_size, self.batching.rank, self.batching.world_size
        stop = cursor.position + self._steps(cursor) * self._stride
        if not self._endless:
            stop = min(stop, cursor.stop + (cursor.position - cursor.stop) % ranks)
        span = max(1, _PLANNED_AT_ONCE // size) * self._stride
        for first in range(cursor.position, stop, span):
            positions = np.arange(first + (rank - first) % ranks, min(first + span, stop), ranks)
            indices, occurrences = self._samples(cursor.epoch, positions)
            padded = bool(positions[-1] >= cursor.stop)
            for low in range(0, len(positions), size):
                high = low + size
                keys = BatchKeys(self.batching.seed, cursor.epoch, indices[low:high], occurrences[low:high])
                yield Task(keys, int(padded and high >= len(positions)))

    def _samples(self, epoch: int, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        passes, within = np.divmod(positions, self._length)
        if not self._endless:
            return self._lookup(epoch)(within)
        indices, occurrences = np.empty_like(positions), np.empty_like(positions)
        for number in np.unique(passes).tolist():
            run = slice(*np.searchsorted(passes, [number, number + 1]))
            indices[run], occurrences[run] = self._lookup(number)(within[run])
        return indices, occurrences + passes * self._length

    def _lookup(self, number: int) -> Lookup:
        if number not in self._lookups:
            self._lookups = {number: self.order.lookup(self.extent, self.batching.seed, number)}
        return self._lookups[number]

    def identity(self) -> dict[str, Any]:
        return {"size": self.extent.size, "order": self.order.state(self.extent), "endless": self._endless}

    def save(self, cursor: Cursor) -> dict[str, Any]:
        return super().save(cursor) | self._sampler_check(cursor)

    def _sampler_check(self, cursor: Cursor) -> dict[str, str]:
        """A sampler is replayed on trust, so a state in mid-pass records which indices it gave."""
        number, within = divmod(cursor.position, self._length)
        if not isinstance(self.order, SamplerOrder) or not within:
            return {}
        indices = self.order.indices(self.extent, self.batching.seed, number if self._endless else cursor.epoch)
        return {"sampler_indices": checksum(indices)}

    def restore(self, state: Mapping[str, Any]) -> Cursor:
        before = self.order
        try:
            self.order = self._adopted(state)
            cursor = self._checked(super().restore(state), state)
        except DataError:
            self.order = before
            raise
        self._lookups = {}
        lanes, ranks = getattr(self.order, "lanes", None), self.batching.world_size
        if lanes and lanes % ranks:
            warnings.warn(
                f"The saved order has {lanes} lanes, which {ranks} ranks can't divide. The samples stay exact, but "
                f"each shard is read {ranks // math.gcd(lanes, ranks)} times. Start runs with "
                "WindowShuffle(lanes=...) at the largest number of ranks.",
                stacklevel=3,
            )
        if self._endless:
            cursor = cursor._replace(stop=cursor.position + self._steps(cursor) * self._stride)
            self._origin = (cursor.epoch + 1, cursor.stop)
        return cursor

    def _checked(self, cursor: Cursor, state: Mapping[str, Any]) -> Cursor:
        if not self._endless and cursor.stop != self._length:
            raise DataError(f"The loader state is damaged: its epoch has {cursor.stop} samples, not {self._length}.")
        for name, ours in self._sampler_check(cursor).items():
            if state.get(name) != ours:
                raise DataError(
                    f"The sampler gives other indices (checksum {ours}) than in the saved run ({state.get(name)}). "
                    "Make its order depend only on set_epoch, its `generator` or the global generators."
                )
        return cursor

    def _adopted(self, state: Mapping[str, Any]) -> Order:
        """The saved window settings, as far as the user left them open."""
        saved = state.get("order") if isinstance(state, Mapping) else None
        if not isinstance(saved, Mapping) or saved.get("kind") != "window" or self.extent.blocks is None:
            return self.order
        if self._adaptable:
            return WindowShuffle(saved.get("shards_per_window", 0), saved.get("lanes", 0))
        if isinstance(self._given, WindowShuffle) and self._given.lanes is None:
            return dataclasses.replace(self._given, lanes=saved.get("lanes", 0))
        return self.order
