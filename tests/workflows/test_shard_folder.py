"""One call at a time writes a folder of shards, and a later one keeps only what it would have written itself."""

import errno
import multiprocessing
import os
import signal
import sys
import threading
from datetime import timedelta
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from toys import Counting, write_hdf5

import datapipe as dp
from datapipe.cli import main
from datapipe.readers import NumpyReader, TensorShardsReader
from datapipe.shards.folder import Run

posix = pytest.mark.skipif(sys.platform == "win32", reason="forks, and locks with flock")


@pytest.fixture(autouse=True)
def twelve(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", np.arange(12.0))


@pytest.fixture
def saving(monkeypatch):
    """The numbers of the shards that were saved. What `before` has for a number runs once, before that is saved."""

    class Saved(list):
        before = {}  # noqa: RUF012

    def save(run, number, *arguments):
        saved.before.pop(number, list)()
        real(run, number, *arguments)
        saved.append(number)

    saved, real = Saved(), Run.save
    monkeypatch.setattr(Run, "save", save)
    return saved


def write(source, folder="shards", **options):
    dp.write_shards(source, folder, **{"samples_per_shard": 2, "num_workers": 0} | options)
    return [data["data"].item() for data, _ in TensorShardsReader(folder)]


def interrupt(source, saving):
    def full():
        raise OSError(errno.ENOSPC, "No space left on device")

    saving.before[3] = full
    with pytest.raises(OSError, match="No space"):
        write(source)
    saving.clear()


def test_a_second_writer_on_another_thread_is_refused_and_the_first_finishes(saving):
    def second():
        with pytest.raises(dp.DataError, match=r"shards: another call is writing.*distributed=True") as refusal:
            write("a.npy", shuffle=True)
        refused.append(refusal)

    refused, thread = [], threading.Thread(target=second)
    saving.before[3] = lambda: (thread.start(), thread.join())
    assert (write("a.npy"), len(refused)) == (list(range(12)), 1)
    assert not [name for name in os.listdir("shards") if name.startswith(".")]


@posix
def test_another_process_is_refused_until_the_writer_is_killed_even_if_its_workers_live_on(saving):
    (paused, pause), (ending, end) = os.pipe(), os.pipe()

    def wait_beside_a_worker():
        if not os.fork():
            os.write(pause, b".")
        os.read(ending, 1)
        os._exit(0)

    if not (child := os.fork()):
        try:
            os.close(end)
            saving.before[3] = wait_beside_a_worker
            write("a.npy")
        finally:
            os._exit(1)
    try:
        os.close(pause)
        assert os.read(paused, 1)
        with pytest.raises(dp.DataError, match="another call is writing"):
            write("a.npy")
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        assert (write("a.npy"), saving) == (list(range(12)), [3, 4, 5])
    finally:
        for descriptor in (end, ending, paused):
            os.close(descriptor)


@posix
def test_without_locks_the_later_of_two_writers_wins_whole(saving, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", unsupported)
    later = []
    saving.before[3] = lambda: later.extend(write("a.npy", shuffle=True))
    with pytest.raises(dp.DataError, match="another call has started"):
        write("a.npy")
    assert [data["data"].item() for data, _ in TensorShardsReader("shards")] == later != sorted(later)
    assert sorted(later) == list(range(12))


def as_rank(rank, saving):
    torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/group", timedelta(seconds=60), 2, rank)
    assert write("a.npy", distributed=True) == list(range(12))
    assert saving == [[4], [3, 5]][rank]
    with pytest.raises(dp.DataError, match="the ranks differ"):
        write("a.npy", "other", distributed=True, seed=rank)
    with pytest.raises(dp.DataError, match="another call is writing"):
        saving.before[rank] = lambda: write("a.npy", "busy")
        write("a.npy", "busy", distributed=True)


@pytest.mark.skipif(sys.platform != "linux", reason="forks, and names the loopback device")
def test_the_ranks_of_one_job_carry_on_together_under_one_lock(saving, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    interrupt("a.npy", saving)
    ranks = [multiprocessing.get_context("fork").Process(target=as_rank, args=(rank, saving)) for rank in (0, 1)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert [rank.exitcode for rank in ranks] == [0, 0]


def test_a_shard_that_has_gone_by_the_end_is_an_error(saving):
    saving.before[5] = lambda: next(Path("shards").glob("shard-00002-*")).unlink()
    with pytest.raises(dp.DataError, match="shard 2 was written, but is not here"):
        write("a.npy")
    assert (write("a.npy"), saving[6:]) == (list(range(12)), [2])


def split_with_the_same_start(number):
    part = dp.split("a.npy", {"train": 0.75, "val": 0.25}, seed=(1, 3)[number])["train"]
    assert part.indices[1] == 1
    return part


def adding(amount):
    return lambda data: data.set("data", data["data"] + amount * (data["data"] == 3))


def rewritten(number):
    """With the same size and time of modification."""
    np.save("b.npy", np.where(np.arange(12) == 3, number, np.arange(12.0)))
    os.utime("b.npy", (1, 1))
    return "b.npy"


def linked(number):
    write_hdf5(Path("inner.h5"), {"data": np.load(rewritten(number))})
    if not number:
        with h5py.File("outer.h5", "w") as file:
            file["data"] = h5py.ExternalLink("inner.h5", "data")
    return "outer.h5"


def with_default(number):
    for case in range(12):
        np.savez(f"{case}.npz", **{"other": 0.0} if case == 3 else {"data": 0.0}) if not number else None
    return NumpyReader("*.npz", fields=["data"], default_values={"data": float(number)})


def reading_a_file(number):
    np.save("amount.npy", number)
    return dp.Dataset("a.npy", transforms=lambda data: adding(np.load("amount.npy").item())(data))


SOURCES = {
    "split": split_with_the_same_start,
    "torch subset": lambda n: torch.utils.data.Subset(NumpyReader("a.npy"), [0, 1, 2, 3 + n, 8, 9, 10, 11]),
    "mix": lambda n: dp.MultiDataset(dp.Dataset("a.npy", transforms=adding(n)), "a.npy"),
    "closure": lambda n: dp.Dataset("a.npy", transforms=adding(n)),
    "list": lambda n: [{"data": torch.tensor(n * (index == 3))} for index in range(12)],
    "reader option": with_default,
    "file": rewritten,
    "linked file": linked,
    "transform's file": reading_a_file,
}


@pytest.mark.parametrize("make", SOURCES.values(), ids=SOURCES)
def test_a_source_that_differs_only_after_the_first_shard_is_written_afresh(make, saving):
    interrupt(make(0), saving)
    source = make(1)
    assert write(source) == write(source, "unbroken")
    assert saving[:3] == [0, 1, 2]


@pytest.mark.parametrize("make", SOURCES.values(), ids=SOURCES)
def test_the_same_source_carries_on(make, saving):
    interrupt(source := make(0), saving)
    assert write(source) == write(source, "unbroken")
    assert saving[0] == 3


class Unnamed(dp.Reader):
    def __len__(self):
        return 12

    def _load_sample(self, index):
        return {"data": np.load(f"{chr(97)}.npy")[index]}


@pytest.mark.parametrize(("make", "resume", "first"), [(Unnamed, None, 0), (Unnamed, True, 3), (str, False, 0)])
def test_where_a_change_would_not_show_shards_are_kept_only_on_request(saving, caplog, make, resume, first):
    interrupt(source := make() or "a.npy", saving)
    assert (write(source, resume=resume), saving[0]) == (list(range(12)), first)
    assert ("which ones can't be told" in caplog.text) == (make is Unnamed)


@pytest.mark.parametrize(("flag", "first"), [("--resume", 3), ("--no-resume", 0)])
def test_the_convert_command_is_told_whether_to_carry_on(saving, flag, first):
    interrupt("a.npy", saving)
    with pytest.raises(SystemExit, match="0"):
        main(["convert", "a.npy", "shards", "--samples-per-shard=2", "--num-workers=0", flag])
    assert saving[0] == first


@pytest.mark.parametrize("finished", [0, 3])
def test_a_full_disk_names_the_file_and_the_folder_is_called_unfinished(monkeypatch, finished):
    def fsync(_):
        if len(list(Path("out").glob(".shard-*.json"))) == finished and Path("out/.unfinished.json").exists():
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match=f"No space.*out.shard-0000{finished}"):
        write("a.npy", "out")
    with pytest.raises(FileNotFoundError, match="run it again and it will carry on"):
        dp.DataLoader("out")


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [([], {}, "empty list"), (3, {}, "not a int"), ("shards", {"sample_axis": 0}, "'sample_axis' is not an option")],
)
def test_a_mistake_in_opening_shards_is_named(path, options, message):
    dp.write_shards(Counting(1), "shards")
    with pytest.raises(dp.DataError, match=message):
        TensorShardsReader(path, **options)


def test_padding_in_shards_stays_out_of_statistics():
    for case in range(3):
        np.savez(f"{case}.npz", p=np.full(5 + case, 10.0))
    reader = NumpyReader("*.npz", coordinated_subsampling={"n_points": 16, "target_keys": ["p"], "if_short": "pad"})
    assert dp.compute_stats(dp.write_shards(reader, "shards"), ["p"])["p"].mean == 10
