"""Moving batches to a device. On CUDA the copy runs on a side stream, so that it overlaps the training step."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from tensordict import TensorDictBase

from datapipe.errors import DataError


def resolve_device(device: str | int | torch.device | None) -> torch.device | None:
    """Make "auto" this process's GPU, or the CPU if there is none, and give "cuda" its number."""
    if device is None:
        return None
    if device == "auto":
        if not torch.cuda.is_available():
            return torch.device("cpu")
        # Under torchrun, a Dataset may be built before the script has chosen its GPU.
        local_rank = int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()
        return torch.device("cuda", (torch.cuda.is_initialized() and torch.cuda.current_device()) or local_rank)
    try:
        resolved = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise DataError(f'device can\'t be {device!r}. Use "auto", "cpu", "cuda" or "cuda:1".') from error
    if resolved.type != "cuda":
        return resolved
    if not torch.cuda.is_available():
        raise DataError(f'device is {device!r}, but CUDA is not available. Pass device="auto" to use what there is.')
    return resolved if resolved.index is not None else torch.device("cuda", torch.cuda.current_device())


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], data: Any, device: Any = None) -> Any:
    """Apply `function` to every tensor of a batch of any shape. TensorDicts are labelled with `device`."""
    if isinstance(data, torch.Tensor):
        return function(data)
    if isinstance(data, TensorDictBase):
        return data.apply(function, device=device, filter_empty=False)
    if isinstance(data, Mapping):
        mapped = {key: map_tensors(function, value, device) for key, value in data.items()}
        return mapped if type(data) is dict else type(data)(mapped)  # type: ignore[call-arg]
    if isinstance(data, list | tuple):
        items = [map_tensors(function, item, device) for item in data]
        return type(data)(*items) if hasattr(data, "_fields") else type(data)(items)
    return data


def pinned(data: Any) -> Any:  # pragma: no cover - needs CUDA
    return map_tensors(lambda tensor: tensor.pin_memory() if tensor.is_cpu else tensor, data, _device_of(data))


def moved(data: Any, device: torch.device) -> Any:
    if not isinstance(data, torch.Tensor | TensorDictBase) and hasattr(data, "to"):
        return data.to(device)  # What a collate_fn made, such as a batch of graphs.
    # `TensorDict.to` would synchronise the whole device.
    return map_tensors(lambda tensor: tensor.to(device, non_blocking=device.type == "cuda"), data, device)


def _device_of(data: Any) -> Any:
    return getattr(data, "device", None)


class SideStream:  # pragma: no cover - needs CUDA
    """Device work for the next batch. It is issued from the consuming thread: other threads corrupt batches."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)

    @contextmanager
    def working(self) -> Iterator[torch.cuda.Event]:
        """Run the with-block on the side stream. The event marks the end of its work."""
        done = torch.cuda.Event()
        with torch.cuda.stream(self._stream):
            yield done
            done.record(self._stream)

    def hand_over(self, data: Any, done: torch.cuda.Event) -> None:
        """Make `data` safe to use, and to drop, on the consumer's stream."""
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(done)

        def claim(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.is_cuda:
                tensor.record_stream(stream)
            return tensor

        if isinstance(data, torch.Tensor | TensorDictBase | Mapping | list | tuple):
            map_tensors(claim, data, _device_of(data))
        else:
            # Its tensors can't be found, so keep the side stream from reusing their memory too early.
            self._stream.wait_stream(stream)
