"""Work that the ranks of `torch.distributed` share."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from datapipe.errors import DataError, describe

T = TypeVar("T")


def from_all_ranks(work: Callable[[], T], world_size: int) -> list[T]:
    """Every rank's result. If one fails, all raise, rather than wait for it."""
    if world_size == 1:
        return [work()]
    outcomes: list[Any] = [None] * world_size
    try:
        result = work()
    except Exception as error:
        torch.distributed.all_gather_object(outcomes, (describe(error), None))
        raise
    torch.distributed.all_gather_object(outcomes, (None, result))
    for rank, (failure, _) in enumerate(outcomes):
        if failure is not None:
            raise DataError(f"The work failed on rank {rank}: {failure}")
    return [result for _, result in outcomes]
