"""What any layer needs to work beside a GPU without making the training loop wait, or getting in its way."""

import ctypes
import functools
import sys
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch

HOST = torch.device("cpu")
_UNCHANGED = nullcontext()
_PLAIN = (torch.empty(0, device=HOST),)
_QUEUING = ("cuda",)
"""The kinds of device that copy from pinned memory while the host goes on."""
_CAPTURE_MODE_THREAD_LOCAL = 1


def sent(values: torch.Tensor | np.ndarray, device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Draws or constants on `device`, for work on the current stream. A plain `to` would wait for all that it holds."""
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    if device.type not in _QUEUING or not tensor.is_cpu:
        return tensor.to(device, dtype)
    staged = torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device=HOST, pin_memory=True)
    return staged.copy_(tensor).to(device, non_blocking=True)


def host_by_default() -> AbstractContextManager[object]:
    """In the with-block, new tensors are on the CPU, as they are in a worker, whatever the default device is."""
    # A default device is one of torch's function modes. Each slows every call, so none is added where there is none.
    return HOST if torch.overrides.has_torch_function(_PLAIN) else _UNCHANGED


@functools.cache
def _driver() -> ctypes.CDLL | None:
    """NVIDIA's driver, for two calls that torch does not offer. Other makers' GPUs are "cuda" to torch too."""
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


def spare_graph_captures() -> None:
    """Let this thread pin memory while another captures a CUDA graph. By default that would end the capture."""
    if driver := _driver():
        driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_CAPTURE_MODE_THREAD_LOCAL)))


def has_context(gpu: int) -> bool | None:
    """Whether this process has chosen or used a GPU, or None if that can't be told. Asking does not use it."""
    flags, active = ctypes.c_uint(), ctypes.c_int()
    if (driver := _driver()) is None or driver.cuDevicePrimaryCtxGetState(gpu, *map(ctypes.byref, (flags, active))):
        return None
    return bool(active.value)
