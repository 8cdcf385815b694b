"""What datapipe assumes of CUDA. The tests run with a stand-in, mostly the meta device, and on any GPU."""

import contextlib
import multiprocessing
import os
import sys
import threading
import time
import types
from datetime import timedelta

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from weather_files import era5, saved

import datapipe as dp
from datapipe.base import devices, ranks
from datapipe.readers import NumpyReader, open_reader

ON_A_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


def on_a_gpu(test):
    return ON_A_GPU[0](ON_A_GPU[1](test))


@pytest.fixture(params=["meta", pytest.param("cuda", marks=ON_A_GPU)])
def device(request):
    return request.param


@pytest.fixture
def pinned(device, monkeypatch):
    """Every block that was pinned. The stand-in keeps a tensor's strides when it pins it, as torch does."""
    blocks, empty, pin, real = [], torch.empty, torch.Tensor.pin_memory, device == "cuda"

    def allocate(*shape, pin_memory=False, **options):
        tensor = empty(*shape, pin_memory=pin_memory and real, **options)
        blocks.extend([tensor] * bool(pin_memory))
        return tensor

    def pin_memory(tensor):
        like = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
        blocks.append(pin(tensor) if real else like.copy_(tensor))
        return blocks[-1]

    def is_pinned(tensor):
        return tensor.untyped_storage().data_ptr() in [block.untyped_storage().data_ptr() for block in blocks]

    monkeypatch.setattr(torch, "empty", allocate)
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin_memory)
    if not real:
        monkeypatch.setattr(torch.Tensor, "is_pinned", is_pinned)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(devices, "_QUEUING", ("meta",))
    return blocks


class Points(dp.Reader):
    """Sample i has `6 + i * growth` points, all at i."""

    thread_safe = True

    def __init__(self, growth=0, size=4):
        super().__init__()
        self.growth, self.size = growth, size

    def __len__(self):
        return self.size

    def _load_sample(self, index):
        return {"x": torch.full((6 + index * self.growth, 3), float(index))}


def as_dict(samples):
    return {"x": torch.stack([data["x"] for data, _ in samples]), "names": ["a"] * len(samples), "unit": "m"}


def first(dataset, size=2, **options):
    with dp.DataLoader(dataset, size, **{"num_workers": 0} | options) as loader:
        return next(iter(loader))


def test_a_transform_leaves_a_dict_on_the_device(device):
    double = dp.Scale(["x"], 2)
    batch = first(dp.Dataset(Points(), batch_transforms=double, device=device), collate_fn=as_dict)
    assert batch["x"].device.type == device and batch.batch_size == (2,)
    sample, _ = dp.Dataset([{"x": torch.ones(3)}], batch_transforms=double, device=device)[0]
    assert sample["x"].device.type == device


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=ON_A_GPU)])
def test_a_stacked_dict_has_the_axes_and_draws_of_any_other_batch(place):
    transforms = [dp.Normalize(["x"], [*range(6)], [1] * 6, channel_axis=0), dp.RandomRotate(vectors=["x"])]
    dataset = dp.Dataset(Points(size=6), batch_transforms=transforms, device=place)
    assert first(dataset, 6, collate_fn=as_dict)["x"].equal(first(dataset, 6)["x"])


def test_a_dict_of_joined_points_has_no_batch_size():
    def joined(samples):
        return {"x": torch.cat([data["x"] for data, _ in samples]), "label": torch.arange(len(samples))}

    batch = first(dp.Dataset(Points(growth=1), batch_transforms=dp.Scale(["x"], 2)), collate_fn=joined)
    assert batch.batch_size == () and batch["x"][:, 0].tolist() == [0] * 6 + [2] * 7


@pytest.mark.parametrize("backend", [{"num_workers": 0}, {"num_workers": 1}, {"backend": "torch", "num_workers": 1}])
def test_a_default_device_does_not_reach_the_hosts_work(device, backend):
    def load():
        transforms = [
            dp.AddNoise(["x"], 1),
            dp.CreateGrid("grid", [2], [0], [1]),
            lambda d: d.set("one", torch.ones(1)),
        ]
        dataset = dp.Dataset(Points(), transforms=transforms)
        sampler = torch.utils.data.SubsetRandomSampler(range(4))
        return dataset[1][0], first(dataset, sampler=sampler, mask_key="real", **backend)

    with torch.device(device):
        found = load()
        assert torch.ones(1).device.type == device
    assert all(ours.device.type == "cpu" and (ours == wanted).all() for ours, wanted in zip(found, load(), strict=True))


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=ON_A_GPU)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_transforms_that_were_built_and_run_in_inference_mode_give_gradients_afterwards(place, dtype):
    with torch.inference_mode():
        normalize, scale = dp.Normalize(["x"], 1, 2), dp.Scale(["x"], 3)
        normalize.inverse(torch.ones(3, dtype=dtype, device=place))
    x = torch.ones(3, dtype=dtype, device=place, requires_grad=True)
    scale(TensorDict(x=normalize.inverse(x)))["x"].sum().backward()
    assert x.grad.tolist() == [6, 6, 6]


def test_time_windows_are_pinned_once(tmp_path, pinned):
    np.savez(tmp_path / "u.npz", u=np.arange(8, dtype=np.float32).reshape(2, 4, 1))
    batch = first(dp.Dataset(NumpyReader(tmp_path / "u.npz", time_window={"inputs": 2, "axis": 1}), pin_memory=True))
    inputs, targets = batch["input", "u"], batch["target", "u"]
    assert inputs.flatten().tolist() == [0, 1, 1, 2] and targets.flatten().tolist() == [2, 3]
    assert inputs.is_pinned() and sum(block.nbytes for block in pinned) == inputs.nbytes + targets.nbytes


def test_a_view_of_an_array_that_a_request_handed_out_is_pinned_once(pinned):
    class Flat(Points):
        def _load_batch(self, request):
            values = request.empty((len(request.indices), 18), np.float32)
            values[...] = request.indices[:, None]
            return {"x": values.reshape(-1, 6, 3)}

    x = first(dp.Dataset(Flat(), pin_memory=True))["x"]
    assert x.mean((1, 2)).tolist() == [0, 1] and x.is_pinned() and [block.nbytes for block in pinned] == [x.nbytes]


def test_expanded_tensors_are_pinned_and_others_keep_their_memory_format(pinned):
    row, image = torch.arange(3), torch.ones(2, 3, 4, 5).to(memory_format=torch.channels_last)
    given = [row.expand(2, 3), *torch.meshgrid(row, row, indexing="ij"), row.unfold(0, 2, 1), image]
    batch = first(dp.Dataset(Points(), pin_memory=True), collate_fn=lambda _: given)
    assert all(ours.is_pinned() and ours.equal(wanted) for ours, wanted in zip(batch, given, strict=True))
    assert batch[-1].stride() == image.stride()


def test_the_search_for_a_batch_size_pins_nothing(pinned):
    loader = dp.DataLoader(dp.Dataset(Points(), pin_memory=True), num_workers=0)
    assert dp.find_batch_size(len, loader) == 4 and not pinned
    assert next(iter(loader))["x"].is_pinned()


class Waits(TorchDispatchMode):
    """Notes the calls at which the host would wait for the meta device, were it a GPU."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, call, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = call(*args, **kwargs)
        from_host = [t for t in tree_leaves(args) if torch.is_tensor(t) and t.is_cpu]
        if from_host and getattr(result, "is_meta", False) and not (kwargs.get("non_blocking") and args[0].is_pinned()):
            self.calls.append(call)
        return result


@contextlib.contextmanager
def never_waiting(device):
    if device == "meta":
        with Waits() as waits:
            yield
        assert not waits.calls
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    "transform",
    [
        dp.Scale(["x"], [1, 2, 3]),
        dp.Translate(["x"], 1),
        dp.AddNoise(["x"], 0.1),
        dp.Normalize(["x"], 1, 2),
        dp.RandomRotate(points={"x": [0, 2]}, center=[1, 1], output_key="turn"),
        dp.RandomFlip(pseudovectors=["x"]),
        dp.SubsamplePoints(["x"], 4),
        dp.CenterOfMass("x", "center"),
        dp.BoundingBoxFilter(["x"], [0, 0, 0], [1, 1, 1], mask_key="inside"),
        dp.FieldSlice({"x": {-1: [0, 2]}}),
        dp.CreateGrid("grid", [2, 2], [0, 0], [1, 1]),
    ],
    ids=lambda transform: type(transform).__name__,
)
@pytest.mark.parametrize("collator", [None, dp.ConcatCollator(["x"])], ids=["stacked", "joined"])
def test_a_transform_sends_its_draws_and_constants_without_waiting(transform, collator, device, pinned, monkeypatch):
    unwatched = type(transform)._apply

    def apply(self, table):
        if isinstance(self, dp.Normalize):
            unwatched(self, table)  # It waits once, for the constants that it keeps.
        with never_waiting(device):
            unwatched(self, table)

    reader = Points(growth=int(collator is not None))
    monkeypatch.setattr(type(transform), "_apply", apply)
    batch = first(dp.Dataset(reader, batch_transforms=transform, device=device), collate_fn=collator)
    assert {value.device.type for value in batch.values(True, True)} == {device}


def test_sent_values_are_converted_and_no_longer_the_senders(pinned, monkeypatch, device):
    monkeypatch.setattr(devices, "_QUEUING", ("cpu", "cuda"))
    values = np.arange(6.0).reshape(2, 3).T
    found = devices.sent(values, torch.device("cpu" if device == "meta" else device), torch.float32)
    values[...] = -1
    assert found.dtype == torch.float32 and found.tolist() == [[0, 3], [1, 4], [2, 5]] and len(pinned) == 1


@pytest.mark.parametrize(
    ("current", "used", "wanted"),
    [(None, [], 1), (0, [], 1), (0, [1], 1), (0, [0], 0), (2, [2], 2)],
    ids=["untouched", "only asked about", "named in each call", "chose 0", "chose 2"],
)
def test_auto_is_the_gpu_that_the_script_chose_or_else_the_local_ranks(monkeypatch, current, used, wanted):
    def state(gpu, flags, active):
        active._obj.value = gpu in used
        return 0

    answers = {
        "is_available": True,
        "is_initialized": current is not None,
        "device_count": 3,
        "current_device": current,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    monkeypatch.setattr(devices, "_driver", lambda: types.SimpleNamespace(cuDevicePrimaryCtxGetState=state))
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert dp.Dataset(Points(), device="auto").device == torch.device("cuda", wanted)


def choose_gpu_zero():
    os.environ["LOCAL_RANK"] = "1"
    torch.cuda.get_device_name(0)
    assert devices.has_context(0) is False
    assert dp.Dataset(Points(), device="auto").device.index == 1 % torch.cuda.device_count()
    torch.cuda.set_device(0)
    assert devices.has_context(0) and dp.Dataset(Points(), device="auto").device.index == 0


def exit_codes(method, work, *arguments):
    """Of `work`, run in a process for each tuple of arguments."""
    children = [multiprocessing.get_context(method).Process(target=work, args=own) for own in arguments]
    try:
        for child in children:
            child.start()
        for child in children:
            child.join(120)
        return [child.exitcode for child in children]
    finally:
        for child in filter(lambda child: child.is_alive(), children):
            child.kill()


@on_a_gpu
def test_choosing_gpu_zero_can_be_told_from_asking_its_name():
    assert exit_codes("spawn", choose_gpu_zero, ()) == [0]


@pytest.mark.parametrize("device", ["meta"])
def test_threads_that_pin_leave_other_threads_graph_captures_alone(pinned, monkeypatch):
    modes = {}

    def exchange(mode):
        modes[threading.current_thread()] = mode._obj.value

    monkeypatch.setattr(devices, "_driver", lambda: types.SimpleNamespace(cuThreadExchangeStreamCaptureMode=exchange))
    first(dp.Dataset(Points(), pin_memory=True), num_workers=2)
    assert list(modes.values()) == [1, 1] and threading.current_thread() not in modes


@on_a_gpu
@pytest.mark.parametrize("backend", ["threads", "torch"])
def test_a_graph_can_be_captured_while_workers_pin(backend):
    class Slow(Points):
        def _load_sample(self, index):
            time.sleep(0.1)
            return super()._load_sample(index)

    x, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    dataset = dp.Dataset(Slow(growth=10_000, size=40), device="cuda")
    with dp.DataLoader(dataset, backend=backend, num_workers=2, prefetch_factor=8) as loader:
        batches = iter(loader)
        next(batches), next(batches)
        with torch.cuda.graph(graph):
            x += 1
            time.sleep(0.5)
        graph.replay()
        assert x.item() == 1 and [batch["x"].max().item() for batch in batches] == [*range(2, 40)]


@on_a_gpu
def test_closing_in_mid_epoch_ends_torchs_pinning_thread():
    dataset = dp.Dataset(Points(growth=100, size=40), device="cuda")
    for _ in range(20):
        with dp.DataLoader(dataset, backend="torch", num_workers=2) as loader:
            next(iter(loader))
            thread = loader.backend._iterator._pin_memory_thread
        assert not thread.is_alive()


@on_a_gpu
def test_the_search_for_a_batch_size_survives_ffts_that_run_out_of_memory():
    share = torch.cuda.mem_get_info()[0] // 20 // 8

    def step(batch):
        torch.fft.fft(torch.empty(len(batch), share - 1, dtype=torch.complex64, device="cuda"))

    assert 1 <= dp.find_batch_size(step, Points(size=32), margin=0) < 10


class Waiting(dp.StreamReader):
    def _iter_samples(self):
        time.sleep(1)
        yield {"x": np.float32(3)}


def one_rank(rank, backend, folder, barrier):
    """The training's group gives up after half a second, as NCCL's does after ten minutes."""
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    made, new_group, norm = [], torch.distributed.new_group, torch.nn.SyncBatchNorm(6)
    torch.distributed.new_group = lambda **options: made.append(options) or new_group(**options)

    def step(batch):
        norm.train()(batch["x"])
        if len(batch) > 2 + rank:
            raise torch.OutOfMemoryError

    for life in range(2):
        barrier.wait(60)
        store = torch.distributed.FileStore(str(folder / str(life)), 2)
        torch.distributed.init_process_group(backend, store=store, rank=rank, world_size=2)
        torch.distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=0.5))
        if life:
            assert dp.find_batch_size(step, Points(size=16), margin=0) == 2 and norm.training
        else:
            assert dp.compute_stats(Waiting())["x"].mean == 3
        assert ranks.from_all_ranks(lambda: rank, 2) == [0, 1] and len(made) == life + 1
        torch.distributed.destroy_process_group()


@pytest.mark.skipif(sys.platform == "win32", reason="forks")
@pytest.mark.parametrize(("backend", "method"), [("gloo", "fork"), pytest.param("nccl", "spawn", marks=ON_A_GPU)])
def test_ranks_wait_for_each_other_outside_the_trainings_group(tmp_path, backend, method):
    barrier = multiprocessing.get_context(method).Barrier(2)
    assert exit_codes(method, one_rank, *[(rank, backend, tmp_path, barrier) for rank in range(2)]) == [0, 0]


def packed_weather(tmp_path):
    path = saved(era5(steps=4, shape=(96, 96)), tmp_path / "a.nc")
    reader = open_reader(path, fields=["temperature", "sst"], dates=True, time_window={"inputs": 2, "axis": "time"})
    forcings = dp.Forcings(reader, ["year_sin", "day_cos", "cos_zenith"])
    names = dp.Channels(reader, extra=forcings.names).names
    return reader, [dp.FillNaN("sst"), forcings, dp.Channels(reader, extra=forcings.names, vocabulary=names)]


def test_channels_are_read_into_pinned_memory(tmp_path, pinned):
    reader, steps = packed_weather(tmp_path)
    batch = first(dp.Dataset(reader, transforms=steps, pin_memory=True))
    large = [block.nbytes for block in pinned if block.nbytes > 10_000]
    assert batch["target", "x"].is_pinned() and large == [batch["input", "x"].nbytes + batch["target", "x"].nbytes]
    assert batch["target", "x"][1].equal(dp.Dataset(reader, transforms=steps)[1][0]["target", "x"])


def test_forcings_and_channels_never_wait_for_the_device(tmp_path, pinned, device):
    reader, steps = packed_weather(tmp_path)
    batch, expected = first(dp.Dataset(reader)).to(device), first(dp.Dataset(reader, transforms=steps))["input", "x"]
    with never_waiting(device):
        packed = dp.Compose(steps)(batch)["input", "x"]
    assert (packed.device.type, packed.shape) == (device, expected.shape)
    assert device == "meta" or packed.cpu().allclose(expected, atol=1e-6)
