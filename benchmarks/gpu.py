"""The GPU path against its two targets. Run `make gpu-check`, or `python -m benchmarks.gpu --smoke` without a GPU."""

import argparse
import itertools
import math
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
import torch

import datapipe as dp
from datapipe.readers import NumpyReader

COPY_TARGET, WAIT_TARGET = 0.85, 0.02
BATCH, STORED_BATCHES, WARM_UP, ROUNDS = 16, 16, 8, 3
STEP_OVER_LOAD = 2

Step = Callable[[torch.Tensor], object]


def seconds_a_step(batches: Iterable[torch.Tensor], step: Step, steps: int, device: torch.device) -> float:
    """Timed to the end of the device's work, since the host runs ahead of it."""

    def run(count: int) -> float:
        for batch in itertools.islice(source, count):
            step(batch)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    source = iter(batches)
    start = run(WARM_UP)
    return (run(steps) - start) / steps


def training_step(seconds: float, width: int, device: torch.device, batch: torch.Tensor) -> Step:
    """A step that reads its batch, and then multiplies matrices for about `seconds`."""
    weights = torch.eye(width, device=device)

    def step(batch: torch.Tensor, layers: int = 1) -> torch.Tensor:
        state = weights * batch.mean()
        for _ in range(layers):
            state = state @ weights
        return state

    layer = seconds_a_step(itertools.repeat(batch), lambda batch: step(batch, 8), 4, device) / 8
    return lambda batch: step(batch, math.ceil(seconds / layer))


def measure(
    path: Path, device: torch.device, values: int, steps: int, workers: int | None
) -> tuple[float, float, float]:
    """The loader's and a bare copy's bytes a second, and the share of a training loop's time that loading adds."""
    stored = np.lib.format.open_memmap(path, "w+", np.float32, (BATCH * STORED_BATCHES, values))
    stored[...] = np.arange(len(stored))[:, None]
    stored.flush()
    host = torch.ones(BATCH, values, pin_memory=device.type == "cuda")
    resident = host.to(device, copy=True)
    dataset = dp.Dataset(NumpyReader(path), device=device)
    with dp.DataLoader(dataset, BATCH, shuffle=True, steps_per_epoch=4 * steps, num_workers=workers) as loader:
        first = next(iter(loader))["data"]
        if first.device != device or not first.amin(1).equal(first.amax(1)) or first[:, 0].unique().numel() != BATCH:
            raise RuntimeError("The loader's batches are not the stored rows, on the device.")

        def loaded(step: Step) -> float:
            return seconds_a_step((batch["data"] for batch in loader), step, steps, device)

        def alone(batch: torch.Tensor, step: Step) -> float:
            return seconds_a_step(itertools.repeat(batch), step, steps, device)

        def copy(batch: torch.Tensor) -> None:
            resident.copy_(batch, non_blocking=True)

        loads, copies = zip(*((loaded(lambda _: None), alone(host, copy)) for _ in range(ROUNDS)), strict=True)
        load, bare = statistics.median(loads), statistics.median(copies)
        step = training_step(STEP_OVER_LOAD * load, 2048 if device.type == "cuda" else 64, device, resident)
        waiting = statistics.median(1 - alone(resident, step) / loaded(step) for _ in range(ROUNDS))
    return host.nbytes / load, host.nbytes / bare, max(0, waiting)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--smoke", action="store_true", help="run the same code on tiny data, on the CPU")
    parser.add_argument("--workers", type=int, help="the loader's num_workers")
    parser.add_argument("--folder", help="where 1 GiB of data is written for the run")
    options = parser.parse_args(arguments)
    if not options.smoke and not torch.cuda.is_available():
        parser.error("CUDA is not available. Pass --smoke to try the code on the CPU.")
    device = torch.device("cpu") if options.smoke else torch.device("cuda", torch.cuda.current_device())
    values, steps = (256, 8) if options.smoke else (1 << 20, 300)
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        rate, bare, waiting = measure(Path(folder, "rows.npy"), device, values, steps, options.workers)
    met = rate / bare >= COPY_TARGET and waiting < WAIT_TARGET
    print(f"{'CPU' if options.smoke else torch.cuda.get_device_name(device)}, torch {torch.__version__}")
    print(
        f"Cached data arrives at {rate / 1e9:.2f} GB/s, {rate / bare:.0%} of a bare copy (target: {COPY_TARGET:.0%})."
    )
    print(f"A step longer than the load waits {waiting:.1%} of its time (target: under {WAIT_TARGET:.0%}).")
    print(
        "A smoke run gives no verdict." if options.smoke else "Both targets are met." if met else "A target is missed."
    )
    return int(not (options.smoke or met))


if __name__ == "__main__":
    sys.exit(main())
