"""Which rank this process is, and work that the ranks share."""

import os
import sys
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch

from datapipe.base.errors import DataError, describe
from datapipe.base.options import flag, integer

T = TypeVar("T")
_PATIENCE = timedelta(days=7)
_SIDE_GROUPS: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


def joined_ranks() -> tuple[int, int] | None:
    """The rank and world size in `torch.distributed`, once it is initialised."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return None


def sharing_ranks(distributed: bool = True) -> tuple[int, int]:
    """This process's rank among those that share a piece of work, and their number. Alone, it is 0 of 1."""
    return (joined_ranks() if flag("distributed", distributed) else None) or (0, 1)


def launched_world_size() -> int:
    """How many processes torchrun started, whether or not they have joined."""
    return int(os.environ.get("WORLD_SIZE") or 1)


def _awaits_lightning() -> bool:
    """Whether Lightning's launcher started this process, which learns its rank only when `fit` joins the others."""
    imported = any(name in sys.modules for name in ("lightning", "pytorch_lightning", "lightning_fabric"))
    return imported and "LOCAL_RANK" in os.environ and "NODE_RANK" in os.environ


def resolve_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """The data-parallel rank and world size: as given, or else from `torch.distributed` or torchrun's variables."""
    if rank is None and world_size == 1:
        rank = 0
    if rank is None and world_size is None:
        if joined := joined_ranks():
            return joined
        world_size = launched_world_size()
        if world_size > 1 and not os.environ.get("RANK"):
            if _awaits_lightning():
                return 0, 1  # As the process that launched it did. A loader asks again before it iterates.
            raise DataError(f"WORLD_SIZE is {world_size}, but RANK is not set. Pass rank and world_size.")
        rank = int(os.environ["RANK"]) if world_size > 1 else 0
    if rank is None or world_size is None:
        raise DataError(f"rank is {rank} and world_size is {world_size}. Pass both, or neither.")
    if integer("rank", rank, 0) >= integer("world_size", world_size):
        raise DataError(f"rank is {rank}, but a world_size of {world_size} has the ranks 0 to {world_size - 1}.")
    return int(rank), int(world_size)


def _side_group() -> Any:
    """The group in which ranks wait for each other's passes over the data. All ranks must ask for it together.

    The training's own group may give up after ten minutes, and with NCCL would use whichever GPU is current.
    """
    world = torch.distributed.group.WORLD  # Destroying it ends every other group too.
    if world not in _SIDE_GROUPS:
        _SIDE_GROUPS[world] = torch.distributed.new_group(backend="gloo", timeout=_PATIENCE)
    return _SIDE_GROUPS[world]


def from_all_ranks(work: Callable[[], T], world_size: int) -> list[T]:
    """Every rank's result. If one fails, all raise, rather than wait for it."""
    if world_size == 1:
        return [work()]
    outcomes: list[Any] = [None] * world_size
    group = _side_group()
    try:
        result = work()
    except Exception as error:
        torch.distributed.all_gather_object(outcomes, (describe(error), None), group)
        raise
    torch.distributed.all_gather_object(outcomes, (None, result), group)
    for rank, (failure, _) in enumerate(outcomes):
        if failure is not None:
            raise DataError(f"The work failed on rank {rank}: {failure}")
    return [result for _, result in outcomes]
