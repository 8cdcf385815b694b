import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import datapipe as dp
from datapipe.readers import NumpyReader
from datapipe.stats_file import Stats

FIXTURE = Path(__file__).parents[1] / "fixtures" / "stats-v1.json"


class Rows(dp.Reader):
    thread_safe = True

    def __init__(self, rows, **options):
        super().__init__(**options)
        self.rows = [row if isinstance(row, dict) else {"u": np.asarray(row)} for row in rows]

    def __len__(self):
        return len(self.rows)

    def _load_sample(self, index):
        return self.rows[index]


def noisy(size=1100):
    return dp.Dataset(Rows(np.random.default_rng(0).random((size, 3, 2))), transforms=dp.AddNoise("u", 1))


@given(st.lists(st.integers(0, 6), min_size=1, max_size=6), st.integers(0, 99))
def test_ragged_samples_with_nan_give_numpys_statistics(sizes, seed):
    rng = np.random.default_rng(seed)
    rows = [np.where(rng.random((size, 2)) < 0.3, np.nan, rng.normal(size=(size, 2))) for size in sizes]
    rows.append(np.ones((1, 2)))
    found, joined = dp.compute_stats(Rows(rows), ["u"], channel_axis=1)["u"], np.concatenate(rows)
    assert (found.channel_axis, found.count) == (-1, (~np.isnan(joined)).sum(0).tolist())
    for name in ("mean", "std", "min", "max"):
        np.testing.assert_allclose(getattr(found, name), getattr(np, f"nan{name}")(joined, 0), atol=1e-12)


def test_a_huge_mean_does_not_swamp_the_deviation_and_a_constant_has_none():
    stats = dp.compute_stats(Rows([{"u": np.array([1e12 + sign]), "c": np.full(3, 0.1)} for sign in (1, -1) * 5]))
    assert stats["u"].std == pytest.approx(1, rel=1e-4)
    assert (stats["c"].mean, stats["c"].std) == (0.1, 0)


@pytest.mark.parametrize("view", [lambda r: r, lambda r: dp.split(r, {"all": 1})["all"], dp.MultiDataset])
def test_the_readers_padding_is_left_out(view):
    group = {"n_points": 3, "target_keys": ["u"], "if_short": "pad"}
    found = dp.compute_stats(view(Rows([np.full((2, 3), 5.0)], coordinated_subsampling=group)), "u")["u"]
    assert (found.count, found.mean) == (6, 5)


def test_a_named_mask_leaves_values_out():
    reader = Rows([{"u": np.array([1.0, 3, 99]), "sea": np.array([True, True, False])}])
    assert dp.compute_stats(reader, masks={"u": "sea"})["u"].mean == 2


def test_both_parts_of_a_time_window_are_scaled_alike(tmp_path):
    np.savez(tmp_path / "a.npz", u=np.arange(6.0)[:, None, None] * np.ones((2, 3)) + [[0], [10]])
    reader = NumpyReader(tmp_path / "a.npz", time_window=dp.TimeWindow(2, 1, axis=0))
    stats = dp.compute_stats(reader, ["u"], channel_axis=-2)
    assert list(stats) == ["u"]
    assert stats["u"].mean == pytest.approx([2.5, 12.5])
    for keys in (["u"], ["input/u", "target/u"]):
        dataset = dp.Dataset(reader, transforms=dp.Normalize(keys, stats=stats))
        assert torch.equal(dataset[0][0]["target", "u"][0], dataset[2][0]["input", "u"][0])
        assert dataset[0][0]["target", "u"].max() < 0


def test_a_path_is_a_source_and_progress_is_reported(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(5, dtype=np.uint16))
    seen = []
    stats = dp.compute_stats(tmp_path / "a.npy", "data", batch_size=2, progress=lambda *step: seen.append(step))
    assert (stats["data"].mean, stats.samples, seen) == (2, 5, [(2, 5), (4, 5), (5, 5)])


def test_a_datasets_transforms_of_both_stages_are_applied():
    dataset = dp.Dataset(Rows([[1.0], [3.0]]), transforms=dp.Scale("u", 2), batch_transforms=dp.Translate("u", 1))
    assert dp.compute_stats(dataset)["u"].mean == 5


def test_workers_backend_and_batch_size_change_no_bit():
    settings = [{"num_workers": 0}, {"num_workers": 3, "batch_size": 5}, {"backend": "torch", "num_workers": 2}]
    first, *others = (dp.compute_stats(noisy(40), channel_axis=-1, **options) for options in settings)
    assert others == [first, first]


def _rank(rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=3)
    shared = dp.compute_stats(noisy(), channel_axis=-1, output=folder / "shared.json")
    assert Stats.load(folder / "shared.json") == shared
    assert dp.compute_stats(noisy(2)) == dp.compute_stats(noisy(2), distributed=False)
    with pytest.raises(dp.DataError, match="infinite"):
        dp.compute_stats(Rows([[1.0], [2.0], [np.inf]]))
    torch.distributed.destroy_process_group()


def test_three_ranks_write_the_same_bytes_as_one_process_and_fail_together(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if Path("/sys/class/net/lo").exists() else "lo0")
    torch.multiprocessing.start_processes(_rank, (tmp_path,), nprocs=3, start_method="fork")
    dp.compute_stats(noisy(), channel_axis=-1, output=tmp_path / "alone.json")
    assert (tmp_path / "shared.json").read_bytes() == (tmp_path / "alone.json").read_bytes()


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([[1.0]], {"keys": ["uu"]}, "Did you mean 'u'"),
        ([[np.nan]], {}, "no values"),
        ([[1j]], {"keys": "u"}, "complex"),
        ([[1.0]], {"channel_axis": 1}, "no axis 1"),
        ([[1.0]], {"channel_axis": {"v": 0}}, "not measured"),
        ([[1.0], [1.0, 2.0]], {"channel_axis": 0}, "1 channels"),
        ([[1]], {}, "no floating-point fields"),
        ([[1.0]], {"output": "."}, "is a folder"),
    ],
)
def test_what_cannot_be_measured_is_explained(rows, options, message):
    with pytest.raises(dp.DataError, match=message):
        dp.compute_stats(Rows(rows), **options)


def test_version_1_is_still_written_and_read(tmp_path):
    rows = [{"p": np.float32(p), "flow": {"u": np.array([[0, 2], [20.5, 20.5]])}} for p in (8, 12)]
    stats = dp.compute_stats(Rows(rows), channel_axis={"flow/u": 0}, output=tmp_path / "new" / "s.json")
    assert json.loads((tmp_path / "new" / "s.json").read_text()) == json.loads(FIXTURE.read_text())
    assert Stats.load(FIXTURE) == stats
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["s.json"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_again_on_windows_reads_the_same(tmp_path, encoding):
    (tmp_path / "s.json").write_text(FIXTURE.read_text(), encoding, newline="\r\n")
    assert Stats.load(tmp_path / "s.json") == Stats.load(FIXTURE)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 3', "Upgrade"),
        ("datapipe-stats", "other", "not a statistics file"),
        ("  }\n}", "", "damaged"),
        ("10.0", "NaN", "finite number"),
        ("10.0", '"10"', "finite number"),
        ("[1.0, 20.5]", "[1.0]", "each channel"),
        ('"std": 2.0', '"std": -2.0', "negative std"),
        ('"std": 2.0,', "", "lacks 'std'"),
        ('"flow/u"', '"p"', "twice"),
        (": -2", ": 0", "channel_axis"),
    ],
)
def test_a_damaged_or_newer_file_is_an_error_that_names_it(tmp_path, old, new, message):
    (tmp_path / "s.json").write_text(FIXTURE.read_text().replace(old, new))
    with pytest.raises(dp.DataError, match=rf"s\.json: .*{message}"):
        Stats.load(tmp_path / "s.json")


def test_a_windows_time_axis_is_not_taken_for_the_channels(tmp_path):
    np.save(tmp_path / "a.npy", np.ones((4, 3, 2, 2)))
    reader = NumpyReader(tmp_path / "a.npy", time_window=dp.TimeWindow(1, 1, axis=0))
    with pytest.raises(dp.DataError, match="is the window's time"):
        dp.compute_stats(reader, ["data"], channel_axis=0)
