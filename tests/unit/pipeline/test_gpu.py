"""The device stage. Each test that can also runs on the CPU, so that only its CUDA part is untried without a GPU."""

import collections
import contextlib
import dataclasses
import importlib.util
import threading
import time

import numpy as np
import pytest
import torch
from tensordict import NonTensorStack, TensorDict, lazy_stack

import datapipe as dp
from datapipe.backends import processes
from datapipe.pipeline.device import SideStream, leaves, moved

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
needs_dali = pytest.mark.skipif(
    not (importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali")), reason="needs DALI"
)
BACKENDS = [("threads", 0), ("threads", 3), ("torch", 2), pytest.param("dali", 2, marks=needs_dali)]
STEPS = 24


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpu])])
def device(request):
    return request.param


class Filled(dp.Reader):
    """Every value of sample i is i."""

    thread_safe = True

    def __init__(self, device, size=2 * STEPS):
        super().__init__()
        self.size, self.values = size, 1 << (20 if device == "cuda" else 8)

    def __len__(self):
        return self.size

    def _load_sample(self, index):
        return {"x": np.full(self.values, index, np.float32), "nested": {"id": np.int64(index)}}


class FilledAtOnce(Filled):
    def _load_batch(self, request):
        x = request.empty((len(request.indices), self.values), np.float32)
        x[...] = request.indices[:, None]
        return {"x": x, "nested": {"id": request.indices}}


class Graph:
    """Hides its tensor, as a batch of graphs does."""

    def __init__(self, x):
        self.x = x

    def to(self, device):
        return Graph(self.x.to(device))


@dataclasses.dataclass(frozen=True)
class Pair:
    x: torch.Tensor
    name: str


def slow_kernel(device, cycles=20_000_000):
    if device == "cuda":
        torch.cuda._sleep(cycles)


def own_stream(device):
    return torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else contextlib.nullcontext()


def ranges(x):
    return torch.stack([x.amin(1), x.amax(1)], 1)


def assert_each_sample_came_whole(found, shift=0):
    assert torch.cat(found).tolist() == [[index + shift] * 2 for index in range(2 * STEPS)]


@pytest.mark.parametrize(("backend", "workers"), BACKENDS)
def test_batches_held_or_dropped_behind_a_slow_kernel_equal_the_cpus(device, backend, workers):
    reader, held, found = FilledAtOnce(device), {}, []
    with dp.DataLoader(dp.Dataset(reader, device=device), 2, backend=backend, num_workers=workers) as loader:
        for step, batch in enumerate(loader):
            slow_kernel(device)
            found.append(ranges(batch["x"]))
            if step % 3 == 0:
                held[step] = batch
    assert_each_sample_came_whole(found)
    for step, wanted in enumerate(dp.DataLoader(reader, 2)):
        if step in held:
            assert held[step].device.type == device and (held[step].cpu() == wanted).all()


def test_a_consumer_on_its_own_stream_waits_for_slow_batch_transforms(device):
    def shifted(batch):
        slow_kernel(device)
        return batch.set("x", batch["x"] + shift)

    with own_stream(device):
        slow_kernel(device, 500_000_000)
        shift = torch.ones((), device=device)  # Still queued when the loop starts.
        loader = dp.DataLoader(dp.Dataset(Filled(device), batch_transforms=shifted, device=device), 2)
        assert_each_sample_came_whole([ranges(batch["x"]) for batch in loader], shift=1)


def test_an_object_that_hides_its_tensors_is_safe_to_keep_for_a_step_and_drop(device):
    def graphs(samples):
        return [Graph(torch.stack([data["x"] for data, _ in samples]))]

    found, previous = [], None
    for (graph,) in dp.DataLoader(dp.Dataset(Filled(device), device=device), 2, collate_fn=graphs):
        slow_kernel(device)
        found += [ranges(previous.x)] if previous else []
        previous = graph
    assert previous.x.device.type == device
    assert_each_sample_came_whole([*found, ranges(previous.x)])


def test_a_transforms_global_draws_repeat_and_leave_the_models_generator_alone(device):
    def noise(batch):
        return batch.set("x", torch.rand(2, device=device))

    dataset, generators = dp.Dataset(Filled("cpu", 4), batch_transforms=noise, device=device), getattr(torch, device)
    state = getattr(generators, "get_rng_state", torch.get_rng_state)
    before = state()
    first, second = ([batch["x"].tolist() for batch in dp.DataLoader(dataset, 2)] for _ in range(2))
    assert first == second and first[0] != first[1] and state().equal(before)


@needs_dali
def test_dali_decodes_and_augments_pictures_on_the_device(device, tmp_path):
    from nvidia.dali import fn
    from PIL import Image

    from datapipe.readers import FileReader

    for number in range(2 * STEPS):
        ramp = np.broadcast_to(np.arange(64, dtype=np.uint8)[:, None] * 2 + number, (48, 64, 3))
        Image.fromarray(ramp.copy()).save(tmp_path / f"{number}.{'png' if number % 2 else 'jpg'}")
    reader, found = FileReader(tmp_path, crop=32), []
    backend = dp.DaliLoader({"image": lambda image: fn.flip(image, horizontal=1)})
    with dp.DataLoader(dp.Dataset(reader, device=device), 2, backend=backend) as loader:
        for batch in loader:
            slow_kernel(device)
            found.append(batch["image"].int())
    wanted = torch.cat([batch["image"].flip(2).int() for batch in dp.DataLoader(reader, 2)])
    assert found[0].device.type == device and (torch.cat(found).cpu() - wanted).abs().max() <= 3


def test_nodes_deliver_behind_a_prefetcher_to_the_stream_that_was_named(device):
    tn = pytest.importorskip("torchdata.nodes")
    from datapipe import nodes

    stream, found = torch.cuda.Stream() if device == "cuda" else None, []
    source = nodes.Reader(dp.Dataset(Filled(device), device=device), batch_size=2)
    with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
        for x, _ in tn.Loader(tn.Prefetcher(nodes.ToTorch(source, stream), 2)):
            slow_kernel(device)
            found.append(ranges(x))
        assert_each_sample_came_whole(found)


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("kind", [Filled, FilledAtOnce])
def test_batches_are_read_into_pinned_memory(kind):
    batch = next(iter(dp.DataLoader(dp.Dataset(kind("cuda"), pin_memory=True), 2)))
    assert batch["x"].is_pinned() and batch["nested", "id"].is_pinned()


@pytest.mark.gpu
@needs_gpu
def test_a_workers_batch_is_pinned_off_the_training_thread(monkeypatch):
    threads, opened = set(), processes._PackedBatch.opened
    monkeypatch.setattr(
        processes._PackedBatch, "opened", lambda *given: threads.add(threading.current_thread()) or opened(*given)
    )
    with dp.DataLoader(dp.Dataset(Filled("cuda"), pin_memory=True), 2, backend="torch", num_workers=2) as loader:
        assert all(batch["x"].is_pinned() for batch in loader)
    assert len(threads) == 1 and threading.current_thread() not in threads


@pytest.mark.gpu
@needs_gpu
def test_the_loader_never_waits_for_the_whole_device():
    normalize = dp.Normalize(["x"], means={"x": 1.0}, stds={"x": 2.0})
    loader = dp.DataLoader(dp.Dataset(FilledAtOnce("cuda"), batch_transforms=normalize, device="cuda"), 2)
    for _ in range(2):  # The first allocations, and the first use of a kernel, may wait for the device.
        collections.deque(loader, maxlen=0)
    batches = iter(loader)
    next(batches)
    time.sleep(0.5)  # The workers allocate for the batches that they load ahead.
    with torch.cuda.stream(other := torch.cuda.Stream()):
        slow_kernel("cuda", 10_000_000_000)
    next(batches), next(batches)
    assert not other.query()
    other.synchronize()


@pytest.mark.gpu
@needs_gpu
def test_a_loop_that_never_waits_for_the_gpu_holds_few_batches():
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    for batch in dp.DataLoader(dp.Dataset(FilledAtOnce("cuda", 800), device="cuda"), 8, num_workers=2):
        slow_kernel("cuda", 100_000_000)
        size = batch["x"].nbytes
    assert torch.cuda.memory_reserved() - before <= 10 * size


def test_every_tensor_of_any_container_is_moved_and_found():
    x, meta = torch.zeros(2), torch.device("meta")
    fields = TensorDict({"a": {"x": x}, "name": NonTensorStack("one", "two")}, [2], device="cpu")
    batch = moved([fields, collections.defaultdict(list, x=x), Pair(x, "pair"), (Graph(x), 3, None)], meta)
    assert batch[0].device == meta and list(batch[0]["name"]) == ["one", "two"] and batch[1].default_factory is list
    *tensors, graph = leaves(batch)
    assert [tensor.device for tensor in [*tensors, graph.x]] == [meta] * 4
    ragged = moved(lazy_stack([TensorDict(x=torch.zeros(size)) for size in (3, 5)]), meta)
    assert [(len(tensor), tensor.device) for tensor in leaves(ragged)] == [(3, meta), (5, meta)]


def test_the_host_runs_at_most_two_steps_ahead_of_the_gpu(monkeypatch):
    log = []

    class Stream:
        def __init__(self, device=None):
            self.name = "consumer" if device is None else "side"

        def wait_event(self, event):
            log.append(f"{self.name} waits for {event.place}")

    class Event:
        def __init__(self, blocking=False):
            self.place = None

        def record(self, stream):
            self.place = f"{stream.name} {step}"

        def synchronize(self):
            log.append(f"host waits for {self.place}")

    stand_ins = {
        "Stream": Stream,
        "Event": Event,
        "stream": contextlib.nullcontext,
        "current_stream": lambda _: Stream(),
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    side, batch = SideStream(torch.device("cuda", 0)), {"x": torch.zeros(1)}
    for step in range(3):  # noqa: B007
        with side.working(batch) as done:
            pass
        side.hand_over(batch, done)
    assert log == [*(f"consumer waits for side {step}" for step in range(3)), "host waits for consumer 0"]


def test_the_benchmark_runs_on_the_cpu(monkeypatch, request, capsys):
    monkeypatch.syspath_prepend(request.config.rootpath)
    from benchmarks import gpu

    assert gpu.main(["--smoke"]) == 0
    report = capsys.readouterr().out
    assert "of a bare copy" in report and "of its time" in report and "no verdict" in report
