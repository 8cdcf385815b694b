"""Slow stages sleep far longer than a busy machine could delay the others, and no test asserts a speed."""

import json
import time

import numpy as np
import pytest
import torch
from servers import WebServer
from toys import Counting, ids, write_hdf5

import datapipe as dp
from datapipe.cli import main
from datapipe.tuning import Trial, tune
from datapipe.tuning import search as tuning

QUICK = {"seconds": 0, "backends": ["threads"], "num_workers": [2]}


def dawdle(value):
    time.sleep(0.1)
    return value


class SlowReader(Counting):
    thread_safe = True

    def _load_sample(self, index):
        return super()._load_sample(dawdle(index))


class Refusing(dp.ThreadLoader):
    name = "refusing"

    def open(self, *arguments):
        raise ImportError("no runtime")


def bench(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(["bench", *map(str, arguments), "--seconds", "0"])
    printed = capsys.readouterr()
    return printed.err if stop.value.code else printed.out


@pytest.mark.parametrize(
    ("stage", "config"),
    [
        ("read", "_target_: test_tuning.SlowReader"),
        (
            "transform",
            "{_target_: datapipe.Dataset, reader: {_target_: toys.Counting},"
            " transforms: [{_target_: test_tuning.dawdle, _partial_: true}]}",
        ),
        (
            "collate",
            "{_target_: datapipe.DataLoader, dataset: {_target_: toys.Counting},"
            " collate_fn: {_target_: test_tuning.dawdle, _partial_: true}}",
        ),
    ],
)
def test_bench_blames_the_stage_that_was_made_slow(stage, config, tmp_path, capsys):
    (tmp_path / "data.yaml").write_text(config)
    options = ["--batch-size", 2, "--num-workers", 2, "-b", "threads", "--step-time", 0.001, "--json"]
    report = json.loads(bench(capsys, tmp_path / "data.yaml", *options))
    assert report["bottleneck"] == stage
    assert [trial["num_workers"] for trial in report["trials"]] == [0, 2]
    assert all(trial["stage_seconds"][stage] >= 0.1 and 0 < trial["utilisation"] < 1 for trial in report["trials"])


def test_bench_on_a_file_tries_both_backends_and_recommends_one(tmp_path, capsys):
    path = write_hdf5(tmp_path / "data.h5", {"u": np.zeros((5, 3))})
    lines = bench(capsys, path, "--num-workers", "1").splitlines()
    assert [line.split()[:2] for line in lines[1:4]] == [["threads", "0"], ["threads", "1"], ["torch", "1"]]
    assert any(line.startswith("Recommended: backend='t") for line in lines)
    assert "Did you mean 'threads'" in bench(capsys, path, "-b", "thread")
    assert "--num-workers takes whole numbers" in bench(capsys, path, "--num-workers", "two")
    assert "step_time must be from 0" in bench(capsys, path, "--step-time", "nan")


def test_peak_memory_counts_what_workers_hold():
    class Hoarding(Counting):
        def _load_sample(self, index):
            if torch.utils.data.get_worker_info() and not hasattr(self, "hoard"):
                self.hoard = np.ones(100 << 20, np.uint8)
            return super()._load_sample(index)

    alone, forked = tune(Hoarding(), seconds=0, backends=[dp.TorchLoader("fork")], num_workers=[2]).trials
    assert forked.peak_memory_bytes - alone.peak_memory_bytes > 150 << 20


def test_a_loader_is_tried_with_its_own_settings_and_keeps_its_position():
    seen = set()

    def collate(samples):
        seen.add(tuple(metadata["index"] for _, metadata in samples))
        return {"id": torch.stack([sample["id"] for sample, _ in samples])}

    loader = dp.DataLoader(Counting(), 2, sampler=[9, 8, 7, 6, 5], drop_last=True, collate_fn=collate, timeout=60)
    next(iter(loader))
    state = loader.state_dict()
    report = tune(loader, seconds=0, backends=["threads", "torch"], num_workers=[1])
    assert report.batch_size == 2 and seen == {(9, 8), (7, 6)} and loader.state_dict() == state
    assert [trial.error for trial in report.trials] == [None] * 3
    with loader:
        assert ids(loader) == [9, 8, 7, 6]


def test_shards_specs_and_streams_can_be_tuned(tmp_path):
    class Stream(dp.StreamReader):
        def _iter_samples(self):
            return ({"id": np.int64(index)} for index in range(5))

    spec = dp.DataSpec(dp.write_shards(Counting(), tmp_path, samples_per_shard=2), loader=dp.LoaderSpec(batch_size=3))
    report = tune(spec, seconds=0, num_workers=[1])
    assert report.batch_size == 3
    assert [(t.backend, t.error) for t in report.trials[1:]] == [("shards", None), ("threads", None), ("torch", None)]
    assert all(trial.samples_per_second > 0 for trial in tune(dp.DataLoader(Stream(), 2), **QUICK).trials)
    with pytest.raises(dp.DataError, match="no batch"):
        tune(dp.DataLoader(Stream(), 6, drop_last=True), **QUICK)


def test_a_backend_that_fails_is_reported_and_bad_data_raises():
    report = tune(Counting(), seconds=0, backends=[Refusing()])
    assert [trial.error for trial in report.trials] == [None, "ImportError: no runtime"]
    assert report.settings["num_workers"] == 0
    with pytest.raises(dp.SampleError, match="ZeroDivisionError"):
        tune(dp.Dataset(Counting(), transforms=[lambda data: 1 / 0]), **QUICK)


@pytest.mark.parametrize(
    ("useful", "step_time", "tried", "best", "bottleneck"),
    [
        (2, 0, [0, 1, 2, 4, 6], 2, "read"),
        (12, 0, [0, 1, 2, 4, 6, 12, 24], 12, "copy"),
        (12, 0.25, [0, 1, 2, 4], 4, "step"),
    ],
)
def test_workers_grow_while_they_pay_and_the_fewest_that_do_win(
    monkeypatch, useful, step_time, tried, best, bottleneck
):
    def modelled(loader, seconds, step_time):
        """A worker makes a batch a second, and only `useful` of them can work at once."""
        rate = max(1, min(loader.num_workers, useful)) + loader.num_workers / 1000
        stages = {"read": 0.9, "transform": 0, "collate": 0, "copy": 0.1}
        return Trial("threads", loader.num_workers, rate, min(1, rate * step_time), stage_seconds=stages)

    monkeypatch.setattr(tuning, "run_trial", modelled)
    monkeypatch.setattr(tuning, "default_threads", lambda: 6)
    report = tune(Counting(), step_time=step_time, backends=["threads"])
    assert [trial.num_workers for trial in report.trials] == tried
    assert (report.settings["num_workers"], report.bottleneck) == (best, bottleneck)


def test_one_backend_and_one_count_need_no_list():
    last = tune(Counting(), seconds=0, backends="torch", num_workers=1).trials[-1]
    assert (last.backend, last.num_workers, last.error) == ("torch", 1, None)


def test_chunks_of_many_samples_are_named_as_the_cause(tmp_path):
    values = np.random.default_rng(0).random((512, 2000))
    for name, rows in {"wide": 64, "fitting": 1}.items():
        write_hdf5(tmp_path / f"{name}.h5", {"u": values}, chunks=(rows, 2000), compression="gzip")
    report = tune(tmp_path / "wide.h5", batch_size=1, **QUICK)
    assert "those of 'u' have the shape (64, 2000), so a batch reads 64 times" in report.causes["chunks"]
    assert report.as_dict()["advice"] == report.causes["chunks"]
    assert tune(tmp_path / "fitting.h5", batch_size=1, **QUICK).causes == {}


def test_waiting_for_a_server_is_named_as_the_cause(tmp_path, capsys):
    np.save(tmp_path / "a.npy", np.zeros((8, 4096)))
    with WebServer(tmp_path) as server, pytest.raises(SystemExit, match="0"):
        server.before_reply = dawdle
        main(["bench", f"{server.url}/a.npy", "--seconds", "0.2", "-b", "threads", "--num-workers", "1"])
    assert "The storage's latency holds it back: 100% of the batches" in " ".join(capsys.readouterr().out.split())
