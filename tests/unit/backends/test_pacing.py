"""The choice between threads and the calling thread. Times are made up, so nothing here depends on the machine."""

import itertools
import threading

import numpy as np
import pytest
import torch

import datapipe as dp
from datapipe.backends.pacing import Pacer


def share_here(pacer, *, threads, here, step=0.0):
    """The share of the batches that are loaded in the calling thread, given each way's seconds for one."""
    choices = []
    for _ in range(20_000):
        choices.append(pacer.here)
        pacer.count(here if pacer.here else max(0.0, threads - step), step)
    return np.mean(choices)


def test_the_quicker_way_is_kept_and_a_change_is_followed():
    pacer = Pacer(4)
    assert share_here(pacer, threads=0.0006, here=0.0004) > 0.95
    assert share_here(pacer, threads=0.0002, here=0.0004) < 0.15
    assert share_here(pacer, threads=0.0002, here=0.0004) < 0.02


def test_a_loop_with_a_training_step_always_gets_threads():
    assert share_here(Pacer(4), threads=0.0006, here=0.0004, step=0.001) == 0
    pacer = Pacer(4)
    share_here(pacer, threads=0.0006, here=0.0004)
    assert share_here(pacer, threads=0.0006, here=0.0004, step=0.001) < 0.002


def test_the_calling_thread_is_kept_where_it_ends_the_wait():
    assert share_here(Pacer(4), threads=0.00075, here=0.0001, step=0.00015) > 0.95


def test_a_step_that_grows_a_little_at_a_time_gets_threads_in_the_end():
    pacer = Pacer(4)
    shares = [share_here(pacer, threads=0.0006, here=0.0004, step=step) for step in (0.0, 0.0002, 0.0005, 0.0005)]
    assert shares[0] > 0.95 and shares[-1] == 0


def test_slow_reads_always_get_threads():
    assert share_here(Pacer(4), threads=0.02, here=0.04) == 0


@pytest.mark.parametrize("jitter", [0.0, 0.5])
@pytest.mark.parametrize("threads", [0.0004, 0.001, 0.004, 0.008, 0.0105])
@pytest.mark.parametrize("cores", [2, 4, 16])
def test_trying_the_calling_thread_costs_little_where_threads_scale(cores, threads, jitter):
    pacer, slowdowns, loaded_ahead = Pacer(2 * cores), [], 0
    for noise in np.random.default_rng(0).lognormal(0, jitter, round(30 / threads)):
        loaded_ahead = loaded_ahead - 1 if pacer.here else 2 * cores
        slowdown = 1 if loaded_ahead >= 0 else cores
        pacer.count(threads * slowdown * noise, 0.0)
        slowdowns.append(slowdown)
    assert np.mean(slowdowns) < 1.05


class Rows(dp.Reader):
    thread_safe = True

    def __init__(self):
        super().__init__()
        self.threads = set()

    def _load_sample(self, index):
        self.threads.add(threading.current_thread())
        return {"row": np.array(index), "draw": self.rng.random(2)}

    def __len__(self):
        return 101


@pytest.fixture
def restless(monkeypatch):
    ways = itertools.cycle([False] * 6 + [True] * 7 + [False, True])
    monkeypatch.setattr(Pacer, "count", lambda self, *_: setattr(self, "_here", next(ways)))


def test_switching_changes_no_batch(restless):
    reader = Rows()
    with dp.DataLoader(reader, 2, shuffle=True) as loader:
        found = [batch.to_dict() for _ in range(2) for batch in loader]
    plain = dp.DataLoader(Rows(), 2, shuffle=True, num_workers=0)
    np.testing.assert_equal(
        *([(b["row"].tolist(), b["draw"].tolist()) for b in run] for run in (found, [*plain, *plain]))
    )
    assert threading.current_thread() in reader.threads and len(reader.threads) > 1


@pytest.mark.parametrize("options", [{"num_workers": 2}, {"timeout": 60}])
def test_a_given_number_of_workers_or_a_timeout_keeps_loading_off_the_calling_thread(restless, options):
    reader = Rows()
    with dp.DataLoader(reader, 2, **options) as loader:
        assert len(list(loader)) == 51
    assert threading.current_thread() not in reader.threads


class Rotated(Rows):
    def _load_sample(self, index):
        product = torch.eye(2) @ torch.full((2, 2), index / 7)
        state = [torch.is_grad_enabled(), torch.is_inference_mode_enabled(), np.geterr()["invalid"] == "raise"]
        return {"product": product, "state": np.array(state)}


@pytest.mark.parametrize(
    "mode",
    [
        lambda: torch.autocast("cpu"),
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.device("meta"),
        lambda: np.errstate(invalid="raise"),
    ],
)
def test_a_mode_around_the_loop_reaches_no_batch(restless, mode):
    with dp.DataLoader(Rotated()) as loader, mode():
        batches = list(loader)
    for index, batch in enumerate(batches):
        torch.testing.assert_close(batch["product"], torch.full((1, 2, 2), index / 7))
        assert batch["state"].tolist() == [[True, False, False]]


@pytest.mark.parametrize("first", range(4, 12))
def test_a_mode_entered_while_the_threads_drain_reaches_no_batch(restless, first):
    with dp.DataLoader(Rotated()) as loader:
        batches = iter(loader)
        assert len(list(itertools.islice(batches, first))) == first
        with torch.no_grad():
            assert all(batch["state"][0, 0] for batch in batches)


@pytest.mark.parametrize("bad", range(8, 24))
def test_an_error_comes_at_its_turn_whichever_way_loads_it(restless, bad):
    class Failing(Rows):
        def _load_sample(self, index):
            if index == bad:
                raise OSError("unreadable")
            return super()._load_sample(index)

    rows = []
    with dp.DataLoader(Failing()) as loader, pytest.raises(dp.SampleError, match=f"sample {bad}"):
        rows.extend(batch["row"].item() for batch in loader)
    assert rows == list(range(bad))
