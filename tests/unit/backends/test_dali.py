"""The DALI backend's generic route, and users' operators."""

import functools
import gc
import os
import pickle
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest
import torch
from dali_checks import fn
from slow_storage import eventually
from tensordict import lazy_stack
from toys import Counting, Jitter, frozen, ids, run

import datapipe as dp
from datapipe.testing import check_backend

ODD = {
    "big": np.arange(3, dtype=">f4"),
    "fortran": np.asfortranarray(np.arange(6.0).reshape(2, 3)),
    "wide": {"uint16": np.uint16([60_000]), "int64": np.int64(2**40 + 1)},
    "half": np.float16([0.1]),
    "flag": np.bool_(True),
    "wave": np.complex64([1 + 2j]),
    "brain": torch.tensor([1.5], dtype=torch.bfloat16),
    "empty": np.zeros((0, 3)),
}


class Made(dp.Reader):
    thread_safe = True

    def __init__(self, make, size=10):
        super().__init__()
        self.make, self.size = make, size

    def __len__(self):
        return self.size

    def _load_sample(self, index):
        return self.make(index)


class Numbers(dp.StreamReader):
    def _iter_samples(self):
        return ({"id": np.int64(number)} for number in range(11))


def clouds():
    return Made(lambda index: {"points": np.full((3 + index % 2 * 2, 3), index, np.float32), "id": index})


@pytest.mark.parametrize("workers", [0, 2])
def test_it_passes_the_backend_checks(workers):
    check_backend("dali", num_workers=workers)


@pytest.mark.parametrize(
    ("source", "options"),
    [
        (Made(lambda index: ODD), {}),
        (clouds(), {"collate_fn": dp.PadCollator(["points"])}),
        (clouds(), {"collate_fn": dp.ConcatCollator(["points"])}),
        (dp.Dataset(Counting(), transforms=Jitter()), {"mask_key": "real", "rank": 2, "world_size": 3}),
        (Made(lambda index: {"id": 60 // (index - 3)}), {"on_error": "replace"}),
        (Made(lambda index: {}), {}),
        (Numbers(), {}),
    ],
)
def test_batches_equal_the_torch_backends_and_outlive_the_loader(source, options):
    with dp.DataLoader(source, 4, shuffle=True, backend="dali", num_workers=1, **options) as loader:
        held = list(loader)
        for batch in loader:
            batch.apply(torch.Tensor.zero_)
    assert loader.backend.route == "external_source"
    assert run(held) == run(dp.DataLoader(source, 4, shuffle=True, backend="torch", num_workers=0, **options))


def test_a_ragged_lazy_stack_from_a_collate_fn_keeps_its_samples():
    loader = dp.DataLoader(clouds(), 2, backend="dali", collate_fn=lambda samples: lazy_stack([s[0] for s in samples]))
    assert [sample["points"].tolist() for sample in next(iter(loader)).unbind(0)] == [[[0] * 3] * 3, [[1] * 3] * 5]


def test_a_torch_datasets_tuples_keep_their_shape():
    pairs = torch.utils.data.TensorDataset(torch.arange(3), torch.arange(3.0))
    assert [(x.tolist(), y.tolist()) for x, y in dp.DataLoader(pairs, 2, backend="dali")] == [
        ([0, 1], [0.0, 1.0]),
        ([2], [2.0]),
    ]


@pytest.mark.parametrize("error", [OSError, StopIteration])
def test_an_error_comes_at_its_own_batch_with_its_cause(error):
    def make(index):
        if index == 5:
            raise error
        return {"id": index}

    seen = []
    with (
        dp.DataLoader(Made(make), 2, backend="dali") as loader,
        pytest.raises(dp.SampleError, match="sample 5") as info,
    ):
        seen.extend(ids([batch])[0] for batch in loader)
    assert seen == [0, 2] and isinstance(info.value.__cause__, error)


def test_reads_go_on_while_the_loop_holds_a_batch_and_a_stuck_one_times_out():
    reached, release = threading.Event(), threading.Event()

    def make(index):
        if index == 1:
            reached.set()
            release.wait(60)
        return {"id": index}

    with dp.DataLoader(Made(make), backend="dali", num_workers=1, timeout=2) as loader:
        batches = iter(loader)
        next(batches)
        assert reached.wait(30)
        with pytest.raises(TimeoutError):
            next(batches)
        release.set()


def test_two_hundred_breaks_leak_no_thread_and_no_descriptor():
    def in_use():
        return psutil.Process().num_threads(), psutil.Process().num_fds()

    run(dp.DataLoader(Counting(), 4, backend="dali"))
    gc.collect()
    before = in_use()
    with dp.DataLoader(Counting(), 4, backend="dali", num_workers=2) as loader:
        for _ in range(200):
            assert ids([next(iter(loader))]) == [0, 1, 2, 3]
    # The system still counts a thread for a moment after it has been joined.
    assert eventually(lambda: all(now <= then for now, then in zip(in_use(), before, strict=True)))


def test_a_used_backend_pickles_and_survives_a_fork():
    with dp.DataLoader(Counting(), 4, backend="dali", num_workers=0) as loader:
        wanted = ids(loader)
        task = next(loader.backend.plan.tasks(loader.backend.plan.start(0)))
        assert ids([pickle.loads(pickle.dumps(loader.backend.job))(task, alone=True).data]) == wanted[:4]
        if not (child := os.fork()):
            try:
                os._exit(ids(loader) != wanted or bool(loader.close()))
            finally:
                os._exit(2)
        assert psutil.Process(child).wait(60) == 0


def test_dali_is_imported_on_first_use_and_exit_needs_no_close():
    script = """if True:
        import sys, torch, datapipe as dp, datapipe.nodes
        backend = dp.DaliLoader()
        assert "nvidia.dali" not in sys.modules
        batches = iter(dp.DataLoader(list(torch.zeros(40, 1 << 20)), 2, backend=backend, num_workers=4))
        next(batches)
    """
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr


def test_a_missing_install_gives_the_command_or_falls_back(monkeypatch):
    monkeypatch.setitem(sys.modules, "nvidia.dali", None)
    for attempt in (dp.DaliLoader.check_runtime, lambda: dp.DataLoader(Counting(), backend="dali")):
        with pytest.raises(ImportError, match=r'pip install "\.\[dali\]"'):
            attempt()
    with pytest.warns(UserWarning, match="Torch backend is used instead"):
        loader = dp.DataLoader(Counting(), 4, backend={"name": "dali", "fallback": True})
    assert loader.backend.route == "torch" and ids(loader) == list(range(10))
    with pytest.raises(ImportError):
        dp.DataLoader(Counting(), backend=dp.DaliLoader({"row": fn.copy}, fallback=True))


def augment(fields, random):
    shift = random.integers(0, 10**6)
    return {"row": fields["row"] + shift, "drawn": {"shift": shift, "u": random.uniform(2, 3, 2), "n": random.normal()}}


def test_operators_draw_for_the_sample_whatever_the_batch_size_workers_or_restart():
    def loader(size, workers):
        return dp.DataLoader(Counting(), size, shuffle=True, backend=dp.DaliLoader(augment), num_workers=workers)

    def samples(batches):
        return [frozen(sample) for batch in batches for sample in batch]

    with loader(4, 2) as first, loader(3, 0) as resumed:
        batches = iter(first)
        batch = next(batches)
        resumed.load_state_dict(first.state_dict())
        rest = samples(batches)
        assert samples(resumed) == rest
        assert batch["row"].equal(torch.arange(20) + batch["drawn", "shift"][:, None])
        assert ((batch["drawn", "u"] >= 2) & (batch["drawn", "u"] < 3)).all()
        assert len({sample["drawn/shift"][2] for sample in rest + samples(first)}) == 16


def test_operators_get_ragged_samples_and_run_before_transforms():
    doubled = dp.Dataset(clouds(), transforms=lambda data: data.set("points", data["points"] * 2))
    backend = dp.DaliLoader({"points": functools.partial(fn.pad, axes=[0], shape=[6], fill_value=-1)})
    batch = next(iter(dp.DataLoader(doubled, 2, backend=backend)))
    assert batch["points"][..., 0].tolist() == [[0, 0, 0, -2, -2, -2], [2, 2, 2, 2, 2, -2]]
    options = {"batch_size": 4, "collate_fn": dp.ConcatCollator(["points"])}
    copied = dp.DataLoader(clouds(), backend=dp.DaliLoader({"points": fn.copy}), **options)
    assert run(copied) == run(dp.DataLoader(clouds(), **options))


@pytest.mark.parametrize(
    ("pipeline", "message"),
    [
        ({"bug": fn.copy}, "'bug' is not a field. Did you mean 'big'"),
        ({"wave": fn.copy}, "complex64, which DALI lacks"),
        ({"big": lambda x: x * fn.random.uniform()}, "draws for itself"),
        ({"big": lambda x: fn.pad(x, shape=fn.random.coin_flip(shape=[1]))}, "draws for itself"),
        ({"big": lambda x: None}, "must give a DALI node"),
        ({"big": lambda x: fn.reshape(x, shape=[7])}, "DALI pipeline on samples 0, 1 from Made"),
    ],
)
def test_a_faulty_pipeline_is_an_error_that_says_why(pipeline, message):
    with pytest.raises(dp.SampleError, match=message):
        list(dp.DataLoader(Made(lambda index: ODD), 2, backend=dp.DaliLoader(pipeline), num_workers=0))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "gpu"}, "Dataset is not on one"),
        ({"hints": {"layout": "CHW"}}, "hints are for files"),
        ({"hints": {"lay_out": "CHW"}}, "Did you mean 'layout'"),
        ({"pipeline": "flip"}, "must be a function"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(options, message):
    with pytest.raises(dp.DataError, match=message):
        dp.DataLoader(Counting(), backend={"name": "dali", **options})


@pytest.mark.parametrize(
    "shift", [lambda x, random=None: x + random.integers(7, 8), lambda x, *, random: x + random.integers(7, 8)]
)
def test_a_function_gets_random_even_as_an_optional_or_keyword_argument(shift):
    with dp.DataLoader(Counting(), 2, backend=dp.DaliLoader({"id": shift})) as loader:
        assert next(iter(loader))["id"].tolist() == [7, 8]
