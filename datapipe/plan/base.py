"""The plan: which samples, with which random keys, a rank loads at each step. It does no I/O."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from datapipe.base.errors import DataError, differences
from datapipe.base.rng import BatchKeys
from datapipe.plan.outlook import Outlook
from datapipe.plan.substitutes import UsedSamples

STATE_VERSION = 1


class Cursor(NamedTuple):
    """A place in an epoch, which ends at `stop`. It is the same on every rank."""

    epoch: int
    position: int
    stop: int

    @property
    def finished(self) -> bool:
        return self.position >= self.stop

    def at_end(self) -> "Cursor":
        return self._replace(position=self.stop)


class Task(NamedTuple):
    """One batch to load. Its last `padding` samples are repeats that even out the ranks."""

    keys: BatchKeys
    padding: int = 0
    number: int = 0
    """For a job that writes each batch to a file of its own: which one."""
    used: Sequence[UsedSamples | None] = ()
    """For each sample, the ones that its substitute may come from. None, or no entries, stands for all."""
    outlook: Outlook | None = None
    """The samples whose chunks are worth keeping."""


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
