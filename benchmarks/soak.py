"""Run each backend for many steps, and check that nothing drifts: `python -m benchmarks.soak`."""

import argparse
import gc
import json
import os
import statistics
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import psutil
import torch

import datapipe as dp

BACKENDS = ("threads", "torch", "shards", "dali")
SAMPLES, BATCH, SIDE, WINDOWS, HELD = 2048, 16, 32, 10, 8
LIMITS = {"memory_drift": 0.01, "throughput_variation": 0.025, "context_switch_growth": 1.15}


def write_data(folder: Path) -> None:
    """Sample i holds i plus a fixed pattern, stored once plainly and once compressed."""
    values = (np.arange(SAMPLES)[:, None, None] + pattern().numpy()).astype(np.float32)
    with h5py.File(folder / "data.h5", "w") as file:
        file["id"], file["plain"] = np.arange(SAMPLES), values
        file.create_dataset("packed", data=values, chunks=(1, SIDE, SIDE), compression="gzip", shuffle=True)
    dp.write_shards(folder / "data.h5", folder / "shards", samples_per_shard=64, progress=False)


def pattern() -> torch.Tensor:
    return torch.arange(SIDE * SIDE).reshape(SIDE, SIDE) / 1024


def is_intact(batch: Any, ids: torch.Tensor) -> bool:
    """`ids` is a copy made when the batch came, since a batch that was wholly overwritten agrees with itself."""
    wanted = ids[:, None, None] + pattern()
    return all(batch[name].is_contiguous() and torch.equal(batch[name], wanted) for name in ("plain", "packed"))


def endless(loader: dp.DataLoader) -> Iterator[Any]:
    """Whole epochs and, every third time, one that is abandoned and resumed."""
    while True:
        yield from loader
        yield from loader
        for step, batch in enumerate(loader):
            yield batch
            if step == 20:
                break
        loader.load_state_dict(loader.state_dict())


def usage() -> dict[str, int]:
    gc.collect()
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    maps = [item for process in processes for item in process.memory_maps(grouped=False)] if psutil.LINUX else []
    return {
        "descriptors": sum(process.num_fds() for process in processes),
        "threads": sum(process.num_threads() for process in processes),
        "python_threads": threading.active_count(),
        "children": len(processes) - 1,
        "shared_segments": sum(item.path.startswith("/dev/shm/torch") for item in maps),
        "resident_bytes": sum(process.memory_info().rss for process in processes),
    }


def involuntary_switches() -> int:
    import resource

    children = sum(child.num_ctx_switches().involuntary for child in psutil.Process().children(recursive=True))
    return resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw + children


def at_rest(loader: dp.DataLoader) -> dict[str, int]:
    """The usage after a whole epoch, when no batch is in flight."""
    for _ in loader:
        pass
    time.sleep(1.5)  # Idle fetching threads end after a second, and workers' descriptors are closed by a thread.
    return usage()


def soak(backend: str, folder: Path, steps: int) -> dict[str, Any]:
    source = folder / ("shards" if backend == "shards" else "data.h5")
    held: deque[Any] = deque(maxlen=HELD)
    intact, rates, switches = True, [], []
    with dp.DataLoader(source, BATCH, shuffle=True, backend=backend, num_workers=2) as loader:
        batches = endless(loader)

        def window(length: int) -> None:
            nonlocal intact
            start, before = time.perf_counter(), involuntary_switches()
            for step, batch in zip(range(length), batches, strict=False):
                if step % 25 == 0:
                    # The oldest has been held while hundreds of later batches came and went.
                    intact &= not held or is_intact(*held[0])
                    held.append((batch, batch["id"].clone()))
            seconds = time.perf_counter() - start
            rates.append(length * BATCH / seconds)
            switches.append((involuntary_switches() - before) / seconds)

        window(max(500, steps // WINDOWS))
        first, batches = at_rest(loader), endless(loader)
        for _ in range(WINDOWS):
            window(steps // WINDOWS)
        last = at_rest(loader)
    rates, switches = rates[1:], switches[1:]
    return {
        "steps": steps,
        "first": first,
        "last": last,
        "held_batches_intact": intact and all(is_intact(*pair) for pair in held),
        "memory_drift": last["resident_bytes"] / first["resident_bytes"] - 1,
        "samples_per_second": statistics.mean(rates),
        "samples_per_second_by_window": rates,
        "throughput_variation": statistics.stdev(rates) / statistics.mean(rates),
        "context_switch_growth": statistics.mean(switches[-3:]) / max(1, statistics.mean(switches[:3])),
    }


def problems(result: dict[str, Any], *, quiet: bool) -> list[str]:
    first, last = result["first"], result["last"]
    found = [
        f"{name} went from {first[name]} to {last[name]}"
        for name in first
        if name != "resident_bytes" and last[name] > first[name]
    ]
    found += [] if result["held_batches_intact"] else ["a held batch changed"]
    limits = LIMITS if quiet else {"memory_drift": LIMITS["memory_drift"]}
    return found + [
        f"{name} is {result[name]:.3f}, over {limit}" for name, limit in limits.items() if result[name] > limit
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50_000)
    parser.add_argument("--backends", default=",".join(BACKENDS if sys.platform == "linux" else BACKENDS[:-1]))
    parser.add_argument("--json", type=Path, default=Path("outputs/soak.json"))
    parser.add_argument("--busy", action="store_true", help="Only report throughput's variation and context switches.")
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # Idle OpenMP threads spin, and would be counted against the loader.
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        write_data(Path(folder))
        for backend in arguments.backends.split(","):
            result = results[backend] = soak(backend, Path(folder), arguments.steps)
            result["problems"] = problems(result, quiet=not arguments.busy)
            figures = ", ".join(f"{name} {result[name]:.4f}" for name in LIMITS)
            verdict = "; ".join(result["problems"]) or "ok"
            print(f"{backend}: {result['samples_per_second']:,.0f} samples/s, {figures}: {verdict}")
    os.makedirs(arguments.json.parent, exist_ok=True)
    arguments.json.write_text(json.dumps(results, indent=2) + "\n")
    sys.exit(any(result["problems"] for result in results.values()))


if __name__ == "__main__":
    main()
