"""The order that a loader's `shuffle` stands for."""

from typing import Any

import torch

from datapipe.base.errors import DataError
from datapipe.base.options import plain, settings
from datapipe.plan.by_source import BySource
from datapipe.plan.order import Order, Shuffle, Weighted, WindowShuffle


def as_order(shuffle: Any) -> Order:
    """The order that an object, or the dict of its arguments, stands for."""
    if isinstance(shuffle, Order):
        return shuffle
    given = plain(shuffle)
    if not isinstance(given, dict):
        advice = " Pass it as sampler." if isinstance(shuffle, torch.utils.data.Sampler) else ""
        raise DataError(
            "shuffle must be a bool, Shuffle(), WindowShuffle(...), Weighted(...) or BySource(...), "
            f"not {shuffle!r}.{advice}"
        )
    kind: type[Order] = Weighted if "weights" in given else WindowShuffle if given else Shuffle
    return settings(BySource if given.keys() & {"shares", "shuffle"} else kind, given, "shuffle")
