"""Time one contender in a process of its own."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import data, store
from benchmarks.check import require
from benchmarks.spec import Contender, Job, Workload

WINDOWS = 3


class FailedError(Exception):
    """A forked call raised, died or ran out of time."""


def forked(function: Callable[[], Any], timeout: float = 120) -> Any:
    """Call `function` in a child, so that it inherits the imports and leaves no threads, handles or workers."""

    def child() -> None:
        os.setpgid(0, 0)
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
        warnings.simplefilter("ignore")
        # Freeing a large block stops glibc from mapping smaller ones afresh, as in any process that has trained.
        np.empty(31 << 20, np.uint8)
        try:
            sender.send((function(), None))
        except Exception as error:
            traceback.print_exc()
            sender.send((None, f"{type(error).__name__}: {error}"))

    receiver, sender = multiprocessing.Pipe(duplex=False)
    with tempfile.TemporaryFile("w+", errors="replace") as log, receiver:
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        sender.close()
        try:
            result, problem = receiver.recv() if receiver.poll(timeout) else (None, f"no result in {timeout:.0f} s")
        except EOFError:
            process.join(5)
            result, problem = None, f"died with exit code {process.exitcode}"
        finally:
            assert process.pid is not None
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)  # Not SIGKILL: resource trackers must free shared memory.
            process.join(1)
            process.kill()
        if problem:
            log.seek(0)
            print(log.read()[-3000:], file=sys.stderr)
            raise FailedError(problem)
    return result


def prepare(root: Path, name: str) -> Path:
    """Write a data set if need be, in a child: writers start threads that a later fork would not survive."""
    if not data.complete(root, name):
        print(f"writing {name}", file=sys.stderr)
        forked(partial(data.ensure, root, name), timeout=1200)
    return root / name


def _files(path: Path) -> list[Path]:
    return [path] if path.is_file() else [Path(top, name) for top, _, names in os.walk(path) for name in names]


def warm(path: Path) -> None:
    """Bring a data set into the page cache."""
    buffer = bytearray(1 << 20)
    for name in _files(path):
        with open(name, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def _evict(path: Path) -> None:
    def evict(name: Path) -> None:
        with open(name, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    with ThreadPoolExecutor(32) as pool:
        list(pool.map(evict, _files(path)))


class SlowMount(NamedTuple):
    """Where the data folder is seen through slow storage, and a shell command that mounts it afresh."""

    path: Path
    remount: str | None

    def forget(self, name: str) -> None:
        if self.remount:
            subprocess.run(self.remount, shell=True, check=True)
        else:
            forked(partial(_evict, self.path / name), timeout=1200)


def epochs(loader: Iterable[Any], job: Job) -> Generator[Any, None, None]:
    """Batches without end, from epochs that all have the job's length."""
    while True:
        steps = 0
        for batch in loader:
            steps += 1
            yield batch
        require(steps == job.steps, f"an epoch had {steps} batches, not {job.steps}")


def window(batches: Iterator[Any], seconds: float) -> float:
    """Batches a second, from now until a batch arrives after `seconds`."""
    start, count = time.perf_counter(), 0
    for count, _ in enumerate(batches, 1):
        if count >= 2 and time.perf_counter() - start >= seconds:
            break
    return count / (time.perf_counter() - start)


def steady(streams: list[Any], job: Job, seconds: float, settle: float) -> list[float]:
    """Samples a second in consecutive windows after a warm-up, summed over streams that run side by side."""

    def warm_up(batches: Iterator[Any]) -> None:
        start = time.perf_counter()
        for count, _ in enumerate(batches, 1):
            if time.perf_counter() - start >= seconds * (0.5 if count >= job.steps else settle):
                break

    with ThreadPoolExecutor(len(streams)) as pool:
        each: Any = pool.map if len(streams) > 1 else map
        list(each(warm_up, streams))
        return [job.batch * sum(each(partial(window, seconds=seconds), streams)) for _ in range(WINDOWS)]


def _check(batch: Any, workload: Workload, contender: Contender, root: Path) -> None:
    arrays = contender.view(batch)
    sizes = {key: array.shape[:1] for key, array in arrays.items()}
    require(
        workload.ragged or set(sizes.values()) == {(workload.batch,)}, f"batch sizes are {sizes}, not {workload.batch}"
    )
    (contender.check or workload.check)(arrays, root)


def _warm_rates(workload: Workload, contender: Contender, job: Job, root: Path, seconds: float) -> list[float]:
    streams = [epochs(contender.open(job), job) for _ in range(contender.loops)]
    first = [next(stream) for stream in streams]
    rates = steady(streams, job, seconds, workload.settle)
    # Checked last, so that no loader can fill its queue while the check runs.
    for batch in (first[0], next(streams[-1])):
        _check(batch, workload, contender, root)
    return rates


def _cold_rate(workload: Workload, contender: Contender, job: Job, root: Path) -> float:
    # Pages that a loader has mapped can't be evicted, so a cold window is a new loader's whole first epoch.
    if not workload.slow:
        _evict(Path(job.path))
    start = time.perf_counter()
    batches = epochs(contender.open(job), job)
    for _ in range(job.steps):
        batch = next(batches)
    elapsed = time.perf_counter() - start
    _check(batch, workload, contender, root)
    return job.length / elapsed


def rates(
    workload: Workload, contender: Contender, root: Path, seconds: float, mount: SlowMount | None = None
) -> list[float]:
    """The contender's samples a second in each window. Raises FailedError if it fails or its batches are wrong."""
    path = prepare(root, contender.dataset or workload.dataset)
    if workload.slow:
        assert mount is not None
        warm(path)  # So that only the mount makes a request wait.
        mount.forget(path.name)
        job = Job(str(mount.path / path.name), workload.length, workload.batch, str(path))
        return [forked(partial(_cold_rate, workload, contender, job, root), timeout=600)]
    with store.serve(path) if workload.remote else contextlib.nullcontext(str(path)) as location:
        job = Job(location, workload.length, workload.batch)
        if workload.cold:
            return [forked(partial(_cold_rate, workload, contender, job, root)) for _ in range(WINDOWS)]
        warm(path)
        return forked(partial(_warm_rates, workload, contender, job, root, seconds), timeout=120 + 20 * seconds)
