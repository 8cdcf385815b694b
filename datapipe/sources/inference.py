"""Looking at a reader's first sample without leaving a trace on the reader."""

import copy
import random
from typing import Any

import numpy as np
import torch

_GENERATORS = np.random.Generator | np.random.RandomState | random.Random | torch.Generator
_MAX_DEPTH = 4


def stand_in(thing: Any, wrappable: type, depth: int = _MAX_DEPTH) -> Any:
    """A copy that shares the data, but takes the files that a load opens, its counts and its draws with it.

    A reader that opens its files on first use must still have none open when workers are forked or spawned.

    Args:
        wrappable: The attributes of this type, and torch's datasets, are stood in for too.
    """
    if isinstance(thing, _GENERATORS):
        return copy.deepcopy(thing)
    if isinstance(thing, dict | set) or (type(thing) is list and not (thing and isinstance(thing[0], wrappable))):
        return copy.copy(thing)
    if type(thing) is list:
        return [stand_in(item, wrappable, depth - 1) for item in thing]
    if not isinstance(thing, wrappable | torch.utils.data.Dataset):
        return thing
    if depth < 0 or hasattr(thing, "__del__"):
        raise TypeError("Its copy would close what it shares with the original.")
    twin = object.__new__(type(thing))
    vars(twin).update({name: stand_in(value, wrappable, depth - 1) for name, value in vars(thing).items()})
    return twin
