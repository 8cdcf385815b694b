"""One timed run of a loader."""

import threading
import time
from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self

import psutil
import torch

from datapipe.base.errors import DataError
from datapipe.loader.loader import DataLoader

STAGES = ("read", "transform", "collate", "copy")
_MEMORY_INTERVAL = 0.2


@dataclass(frozen=True)
class Trial:
    """What one backend did with one number of workers. One that failed has an `error` and no figures."""

    backend: str
    num_workers: int
    samples_per_second: float | None = None
    utilisation: float | None = None
    """The share of the time spent in the emulated step, if there is one."""
    first_batch_seconds: float | None = None
    peak_memory_bytes: int | None = None
    stage_seconds: dict[str, float] = field(default_factory=dict)
    """For each stage, the time that one batch takes."""
    error: str | None = None
    fetched: float | None = None
    """The share of the batches whose bytes were not at hand."""
    busy_cores: float | None = None
    """The CPU time of this process and its workers, over the time that passed."""


class _MemoryWatch:
    """Samples this process's resident memory, plus the pages that its new children don't share with it."""

    def __init__(self) -> None:
        self.peak = 0
        self._process, self._stop = psutil.Process(), threading.Event()
        self._strangers = set(self._process.children(recursive=True))
        self._thread = threading.Thread(target=self._watch, name="datapipe-memory", daemon=True)

    def _sample(self) -> None:
        total = self._process.memory_info().rss
        for child in set(self._process.children(recursive=True)) - self._strangers:
            with suppress(psutil.NoSuchProcess):
                try:
                    total += child.memory_full_info().uss
                except psutil.AccessDenied:  # macOS keeps that figure for root.
                    total += child.memory_info().rss
        self.peak = max(self.peak, total)

    def _watch(self) -> None:
        self._sample()
        while not self._stop.wait(_MEMORY_INTERVAL):
            self._sample()
        self._sample()

    def start(self) -> None:
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        if self._thread.is_alive():
            self._thread.join()


def _cpu_seconds() -> float:
    total = time.process_time()
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            total += sum(child.cpu_times()[:2])
    return total


def _endless(loader: DataLoader) -> Generator[Any, None, None]:
    while True:
        before = loader.stats.batches
        yield from loader
        if loader.stats.batches == before:
            raise DataError("An epoch has no batches. Check the data, or lower the batch size.")


def run_trial(loader: DataLoader, seconds: float, step_time: float) -> Trial:
    """Take batches for about `seconds`, over as many epochs as that needs, then close the loader."""
    # Workers tend to finish together, so only whole rounds of them give a fair rate.
    one_round, device = max(1, loader.num_workers), loader.dataset.device

    def take_round() -> float:
        stepping = 0.0
        for _ in range(one_round):
            next(batches)
            if step_time:
                before = time.perf_counter()
                time.sleep(step_time)
                stepping += time.perf_counter() - before
        if device is not None and device.type == "cuda":  # pragma: no cover - needs CUDA
            torch.cuda.synchronize(device)
        return stepping

    with loader, closing(_endless(loader)) as batches, _MemoryWatch() as memory:
        next(batches)
        first_batch = loader.stats.wait_seconds
        memory.start()  # Only now, so that no worker is forked while another thread runs.
        take_round()
        warm, cpu, start = replace(loader.stats), _cpu_seconds(), time.perf_counter()
        stepping = take_round()
        while (elapsed := time.perf_counter() - start) < seconds:
            stepping += take_round()
        cpu = max(0.0, _cpu_seconds() - cpu)

    def gained(name: str) -> float:
        return getattr(loader.stats, name) - getattr(warm, name)

    return Trial(
        loader.backend.name,
        loader.num_workers,
        samples_per_second=gained("samples") / elapsed,
        utilisation=stepping / elapsed if step_time else None,
        first_batch_seconds=first_batch,
        peak_memory_bytes=memory.peak,
        stage_seconds={stage: gained(f"{stage}_seconds") / gained("batches") for stage in STAGES},
        fetched=gained("fetched") / gained("batches"),
        busy_cores=cpu / elapsed,
    )
