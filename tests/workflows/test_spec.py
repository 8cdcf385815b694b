"""Specs are checked, survive YAML and Hydra, and build loaders that keep the splits apart."""

import pickle
import random
from pathlib import Path

import hydra
import numpy as np
import pytest
import torch
from hydra.core.global_hydra import GlobalHydra
from omegaconf import OmegaConf
from toys import Counting, Jitter, frozen, write_hdf5

import datapipe as dp
from datapipe.spec import DataSpec, LoaderSpec, TrainingSpec
from datapipe.spec import cache as spec_cache

SHARES = {"train": 0.6, "val": 0.2, "test": 0.2}
POINTS = {"coordinated_subsampling": {"n_points": 4, "target_keys": ["row"]}}
NOISE = {"_target_": "datapipe.AddNoise", "input_keys": ["u"], "std": 0.01}


def scale(factor):
    return {"_target_": "datapipe.Scale", "input_keys": ["u"], "scale": factor}


def write_cases(offset=0):
    """Sample i has the id i, u = i, and 50 points whose values are their row numbers."""
    arrays = {"id": np.arange(10), "u": np.arange(10.0) + offset, "row": np.tile(np.arange(50), (10, 1))}
    write_hdf5(Path("a.h5"), arrays)


@pytest.fixture(autouse=True)
def cases(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_cases()


@pytest.fixture
def calls(monkeypatch):
    """The name of each costly call that a spec has made."""
    made = []

    def counted(function):
        return lambda *args, **options: made.append(function.__name__) or function(*args, **options)

    for name in ("compute_stats", "write_shards"):
        monkeypatch.setattr(spec_cache, name, counted(getattr(spec_cache, name)))
    return made


def epoch(loader, key):
    return {i: value for batch in loader for i, value in zip(batch["id"].tolist(), batch[key].tolist(), strict=True)}


def test_yaml_keeps_the_backend_and_its_options():
    spec = DataSpec(
        Path("a.h5"),
        reader_options={"fields": ("u", "id"), "crop": dp.Crop([4])},
        splits=SHARES,
        transforms=[scale(2)],
        normalize={"input_keys": "u"},
        loader=LoaderSpec(dp.TorchLoader("spawn", False), 3, shuffle=dp.WindowShuffle(2)),
    )
    again = DataSpec.from_yaml(spec.to_yaml())
    assert again == spec == pickle.loads(pickle.dumps(spec)) == OmegaConf.to_object(OmegaConf.structured(spec))
    assert again.loader.backend == {"name": "torch", "start_method": "spawn", "persistent_workers": False}
    assert TrainingSpec.from_yaml(TrainingSpec("auto").to_yaml()).batch_size == "auto"
    with DataSpec("a.h5", loader={"backend": again.loader.backend}).build() as data:
        assert repr(data.train.backend) == "TorchLoader(start_method='spawn', persistent_workers=False)"


def test_an_object_that_yaml_cannot_hold_is_named():
    with pytest.raises(dp.DataError, match=r"transforms\[1\] is a Cast"):
        DataSpec("a.h5", transforms=[scale(2), dp.Cast()]).to_yaml()


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("sorce: b", "'sorce' is not an option. Did you mean 'source'"),
        ("loader: {batchsize: 2}", "'batchsize' is not an option. Did you mean 'batch_size'"),
        ("loader: {batch_size: 2.5}", "batch_size must be an integer"),
        ("loader: {drop_last: 'no'}", "drop_last must be true or false"),
        ("loader: {shuffle: sometimes}", "shuffle must be"),
        ("loader: {backend: thread}", "Did you mean 'threads'"),
        ("loader: {backend: {name: torch, start: spawn}}", "'start' is not an option"),
        ("loader: {seed: '???'}", "loader.seed"),
        ("loader: false", "loader must be a LoaderSpec"),
        ("splits: {train: 0.5, valid: 0.5}", "Did you mean 'val'"),
        ("splits: {train: most}", "splits.train must be"),
        ("splits: {train: 0.5, val: 0.5}\nval_source: a.h5", "both give that split"),
        ("transforms: [cast]", "transforms.0 must be"),
        ("transforms: [{_target_: datapipe.Cast, type: float32}]", r"transforms.0 \(datapipe.Cast\).*'type'"),
        ("normalize: {method: min_max}", "method has no effect without input_keys"),
        ("materialize: {precision: float16}", "precision has no effect without path"),
        ("reader_options: {feilds: [u]}", "'feilds' is not an option"),
        ("splits: [", "the YAML can't be read"),
    ],
)
def test_a_misspelt_key_or_wrong_type_is_an_error_that_names_it(text, named):
    with pytest.raises(dp.DataError, match=named):
        DataSpec.from_yaml(f"source: a.h5\n{text}").build()


@pytest.mark.parametrize(
    "options", [{"timeout": 0}, {"timeout": 1, "num_workers": 0}, {"mask_key": ""}, {"seed": 2**64}, {"on_error": "x"}]
)
def test_a_loader_spec_refuses_what_the_loader_refuses_in_the_same_words(options):
    with pytest.raises(dp.DataError) as from_loader:
        dp.DataLoader(Counting(), **options)
    with pytest.raises(dp.DataError) as from_spec:
        LoaderSpec(**options)
    assert str(from_spec.value) == f"LoaderSpec: {from_loader.value}"


def test_numpy_integers_in_a_loader_spec_reach_yaml():
    assert LoaderSpec.from_yaml(LoaderSpec(batch_size=np.int64(3), seed=np.uint8(2)).to_yaml()).batch_size == 3


def test_training_options_do_not_reach_validation():
    loader = {"batch_size": 3, "drop_last": True, "steps_per_epoch": 1, "seed": 5, "prefetch_factor": 7}
    with DataSpec(Counting(), val_source=Counting(4), seed=2, loader=loader).build() as data:
        assert [batch["id"].tolist() for batch in data.val] == [[0, 1, 2], [3]]
        assert (data.train.seed, data.val.seed, data.val.backend.workers.prefetch_factor) == (5, 2, 7)


def test_a_changed_validation_loader_still_repeats_its_draws():
    with DataSpec(Counting(), val_source=Counting(4)).build() as data:
        smaller = data.val.replace(batch_size=2)
        assert epoch(smaller, "draw") == epoch(smaller, "draw") == epoch(data.val, "draw")


def test_the_channel_axis_may_be_a_dimensions_name():
    spec = DataSpec("a.h5", normalize={"input_keys": ["u"], "channel_axis": "level"})
    assert DataSpec.from_yaml(spec.to_yaml()).normalize.channel_axis == "level"


def test_a_setting_changed_later_is_checked_by_build():
    spec = DataSpec("a.h5")
    spec.loader.batchsize = 3
    with pytest.raises(dp.DataError, match="batchsize"):
        spec.build()


def test_hydra_checks_an_app_against_the_registered_schemas():
    assert not GlobalHydra.instance().is_initialized()
    Path("app.yaml").write_text(
        "defaults: [datapipe_schema@data: data_spec, datapipe_schema@training: training_spec, _self_]\n"
        "data: {source: a.h5}"
    )
    with hydra.initialize_config_dir(str(Path.cwd()), version_base="1.3"):
        cfg = hydra.compose("app", ["training.batch_size=4", "data.loader.backend={name:torch}"])
        for wrong in ("data.loader.num_workers=two", "data.loader.workers=2"):
            with pytest.raises(hydra.errors.ConfigCompositionException, match=wrong.partition("=")[0]):
                hydra.compose("app", [wrong])
    with DataSpec.from_config(cfg.data).build(cfg.training) as data:
        assert ([len(batch) for batch in data.train], data.train.backend) == ([4, 4, 2], "torch")


def test_the_packaged_configs_list_every_option_and_join_the_other_groups():
    with hydra.initialize_config_module("datapipe.conf", version_base="1.3"):
        alone = hydra.compose(overrides=["+spec=default", "spec.source=a.h5"])
        joined = hydra.compose("datapipe", ["+spec=groups", "reader.path=a.h5", "transforms=cast"])
    listed = OmegaConf.to_container(alone.spec)
    assert listed == {"_target_": "datapipe.DataSpec", "_recursive_": False} | OmegaConf.to_container(
        OmegaConf.structured(DataSpec("a.h5"))
    )
    with hydra.utils.instantiate(alone.spec).build() as data:
        assert (len(epoch(data.train, "u")), data.val, data.test) == (10, None, None)
    spec = hydra.utils.instantiate(joined.spec)
    with DataSpec.from_yaml(spec.to_yaml()).build() as data:
        assert [(len(batch), batch["u"].dtype) for batch in data.train] == [(8, torch.float32)]


@pytest.mark.parametrize("stored", [None, "shards"])
def test_every_split_is_scaled_by_the_training_statistics(stored):
    np.savez("train.npz", u=[8.0, 12.0])
    np.savez("val.npz", u=[14.0])
    spec = DataSpec(
        {"_target_": "datapipe.readers.NumpyReader", "path": "train.npz"},
        val_source="val.npz",
        train_transforms=[scale(100)],
        normalize={"input_keys": ["u"]},
        materialize={"path": stored},
    )
    with spec.build() as data:
        (batch,) = data.val
        assert batch["u"].tolist() == [2.0]
        assert data.normalize.inverse(batch)["u"].tolist() == [14.0]


def test_splits_are_disjoint_and_statistics_see_only_training():
    with DataSpec("a.h5", splits=SHARES, normalize={"input_keys": ["u"]}).build() as data:
        train, val, test = (list(epoch(loader, "u")) for loader in (data.train, data.val, data.test))
    assert sorted(train + val + test) == list(range(10))
    assert (data.stats.samples, data.stats["u"].mean) == (6, pytest.approx(np.mean(train)))


def test_statistics_are_measured_again_only_after_a_change(calls):
    def mean(**options):
        return DataSpec("a.h5", normalize={"input_keys": ["u"]}, **options).build().stats["u"].mean

    assert [mean(), mean(loader={"seed": 5}, train_transforms=[NOISE]), len(calls)] == [4.5, 4.5, 1]
    assert mean(transforms=[scale(2)]) == 9
    assert mean(splits=SHARES) != mean(splits=SHARES, seed=1)
    write_cases(offset=np.eye(10)[3] * 10)
    assert mean() == 5.5


def test_a_statistics_file_is_used_as_it_is(calls):
    dp.compute_stats(dp.Dataset("a.h5", transforms=dp.Scale(["u"], 2)), ["u"], output="given.json")
    data = DataSpec("a.h5", normalize={"input_keys": ["u"], "stats_file": "given.json"}).build()
    assert (data.stats["u"].mean, calls) == (9, [])


@pytest.mark.parametrize("stored", [None, "shards"])
def test_training_draws_anew_and_validation_repeats(stored):
    spec = DataSpec("a.h5", reader_options=POINTS, splits=SHARES, transforms=[NOISE], materialize={"path": stored})
    with spec.build() as data:
        for key in ("row", "u"):
            assert epoch(data.train, key) != epoch(data.train, key)
            first = epoch(data.val, key)
            data.val.set_epoch(7)
            assert first == epoch(data.val, key) == epoch(data.val, key)
        assert {len(rows) for rows in epoch(data.train, "row").values()} == {4}


def test_validation_is_exact_on_any_ranks_whatever_training_drops():
    spec = DataSpec("a.h5", val_source="a.h5", loader={"batch_size": 2, "drop_last": True, "steps_per_epoch": 1})
    batches = [batch for rank in range(3) for batch in spec.build(rank=rank, world_size=3).val]
    assert sorted(torch.cat([batch["id"][batch["mask"]] for batch in batches]).tolist()) == list(range(10))


def test_shards_are_reused_until_the_source_or_a_stored_transform_changes(calls):
    def largest(*transforms):
        with DataSpec("a.h5", transforms=transforms, materialize={"path": "shards"}).build() as data:
            assert data.train.backend == "shards"
            return round(max(epoch(data.train, "u").values())), len(calls)

    assert largest(scale(2)) == largest(scale(2)) == largest(scale(2), NOISE) == (18, 1)
    assert largest(scale(3)) == (27, 2)
    write_cases(offset=1)
    assert largest(scale(3)) == (30, 3)

    def raising(at):
        return lambda data: data.set("u", data["u"] + 50 * (data["id"] == at))

    assert largest(raising(2)) == largest(raising(2)) == (53, 4)
    assert largest(raising(3)) == (54, 5)


class OwnGenerator:
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __call__(self, data):
        return data.set("jitter", torch.tensor(self.generator.random()))


@pytest.mark.parametrize("drawing", [Jitter(), OwnGenerator(), lambda data: data.set("jitter", torch.rand(()))])
def test_users_random_transforms_are_not_stored(drawing):
    with DataSpec("a.h5", transforms=[scale(2), drawing], materialize={"path": "shards"}).build() as data:
        assert data.train.dataset.transforms == [drawing]
        assert epoch(data.train, "jitter") != epoch(data.train, "jitter")
        assert epoch(data.train, "u")[3] == 6


def test_a_transform_that_seldom_acts_is_not_stored():
    write_hdf5(Path("cloud.h5"), {"xyz": np.ones((2, 5, 3))})
    flip = dp.RandomFlip(points=["xyz"], p=1e-9)
    data = DataSpec("cloud.h5", transforms=[flip], materialize={"path": "shards"}).build()
    assert data.train.dataset.transforms == [flip]


@pytest.mark.parametrize(
    "source",
    [
        {"_target_": "toys.Counting"},
        {"_target_": "datapipe.readers.HDF5Reader", "path": "a.h5", "crop": {"size": [4], "keys": ["row"]}},
        {
            "_target_": "datapipe.readers.HDF5Reader",
            "path": "a.h5",
            "fields": ["row"],
            "time_window": {"inputs": 1, "axis": 0},
            **POINTS,
        },
    ],
)
def test_a_readers_draws_are_frozen_only_on_request(source):
    with pytest.raises(dp.DataError, match="freeze_draws"):
        DataSpec(source, materialize={"path": "shards"}).build()
    with DataSpec(source, materialize={"path": "shards", "freeze_draws": True}, loader={"shuffle": False}).build() as d:
        assert list(map(frozen, d.train)) == list(map(frozen, d.train))


class Stream(dp.StreamReader):
    def _iter_samples(self):
        return ({"id": np.int64(index), "u": np.float64(index)} for index in range(5))


def test_a_stream_is_validated_on_several_ranks_only_from_shards():
    options = {"val_source": Stream(), "normalize": {"input_keys": ["u"]}, "loader": {"steps_per_epoch": 1}}
    with pytest.raises(dp.DataError, match="val split is a stream"):
        DataSpec(Stream(), **options).build(rank=0, world_size=2)
    with DataSpec(Stream(), materialize={"path": "shards"}, **options).build(rank=0, world_size=2) as data:
        assert (list(epoch(data.val, "u")), data.stats["u"].mean) == ([0, 2, 4], 2)


def test_an_explicit_batch_size_wins_and_turns_probing_off():
    tried = []

    def step(batch):
        tried.append(len(batch))
        if len(batch) > 20:
            raise MemoryError

    auto = TrainingSpec("auto", margin=0.25)
    assert DataSpec(Counting(100)).build().train.batch_size == 64
    assert DataSpec(Counting(100), loader=LoaderSpec(batch_size=3)).build(auto, step=step).train.batch_size == 3
    assert tried == []
    data = DataSpec(Counting(100), splits=SHARES).build(auto, step=step)
    assert (data.train.batch_size, data.val.batch_size, data.train.epoch) == (15, 15, 0)
    with pytest.raises(dp.DataError, match="needs the training step"):
        DataSpec(Counting(100)).build(auto)


BONUS, GENERATOR = 0, None


def bonus(data):
    return data.set("u", data["u"] + sum(BONUS for _ in range(1)) * (data["id"] == 2))


class CallsBonus:
    def __call__(self, data):
        return bonus(data)


@pytest.mark.parametrize("stored", [None, "shards"])
@pytest.mark.parametrize("transform", [bonus, CallsBonus()])
def test_a_global_that_changes_only_unprobed_samples_is_noticed(monkeypatch, calls, transform, stored):
    def largest(value):
        monkeypatch.setitem(globals(), "BONUS", value)
        spec = DataSpec("a.h5", transforms=[transform], normalize={"input_keys": ["u"]}, materialize={"path": stored})
        return spec.build().stats["u"].max

    assert [largest(10), largest(20), largest(20)] == [12, 22, 22]
    assert len(calls) == (4 if stored else 2)


def seldom(data):
    draw = torch.rand((), generator=GENERATOR) if isinstance(GENERATOR, torch.Generator) else GENERATOR.random()
    return data.set("u", -data["u"]) if draw < 1e-9 else data


@pytest.mark.parametrize(
    "make", [np.random.default_rng, np.random.RandomState, torch.Generator, random.Random, random.SystemRandom]
)
def test_a_transform_that_seldom_acts_by_its_own_generator_is_not_stored(monkeypatch, make):
    monkeypatch.setitem(globals(), "GENERATOR", make())
    data = DataSpec("a.h5", transforms=[seldom], materialize={"path": "shards"}).build()
    assert data.train.dataset.transforms == [seldom]


def test_weights_are_refused_for_shards_in_another_order():
    spec = DataSpec("a.h5", materialize={"path": "shards"}, loader={"shuffle": {"weights": np.eye(10)[7].tolist()}})
    assert list(epoch(spec.build().train, "u")) == [7]
    spec.materialize.shuffle = True
    with pytest.raises(dp.DataError, match="away from their weights"):
        spec.build()


def test_a_file_in_two_splits_is_reported(caplog):
    for name in ("one", "two"):
        np.savez(f"{name}.npz", u=[1.0])
    DataSpec("one.npz", val_source="two.npz").build()
    assert "overlap" not in caplog.text
    DataSpec("*.npz", val_source="two.npz").build()
    assert "two.npz', so the splits overlap" in caplog.text


@pytest.mark.parametrize("name", ["spec.yaml", Path("spec.yaml")])
def test_from_yaml_says_that_it_takes_no_file_name(name):
    with pytest.raises(dp.DataError, match="read_text"):
        DataSpec.from_yaml(name)


def series_spec(**options):
    write_hdf5(Path("series.h5"), {"u": np.arange(20.0)})
    window = {"time_window": {"inputs": 1, "axis": 0}}
    splits = {"train": [0, 12], "val": [12, None]}
    return DataSpec("series.h5", reader_options=window, splits=splits, loader={"shuffle": False}, **options)


@pytest.mark.parametrize("folder", [None, "shards"])
def test_each_split_may_have_its_own_rollout_under_the_same_statistics(calls, folder):
    spec = series_spec(normalize={"input_keys": ["u"]}, materialize={"path": folder})
    for targets in (2, 4):
        spec.windows = {"train": {"targets": targets}, "val": {"targets": 7}}
        with DataSpec.from_yaml(spec.to_yaml()).build() as data:
            (train,), (val,) = (map(data.normalize.inverse, loader) for loader in (data.train, data.val))
        assert train["target", "u"].round().tolist() == [list(range(t, t + targets)) for t in range(1, 13 - targets)]
        assert val["target", "u"].round().tolist() == [list(range(13, 20))]
    assert calls.count("compute_stats") == 1


@pytest.mark.parametrize(
    ("windows", "message"),
    [
        ({"test": {"targets": 2}}, "no such split"),
        ({"targets": 2}, "'targets' is not an option"),
        ({"val": 2}, "windows.val must be a dict"),
        ({"val": {"target": 2}}, "Did you mean 'targets'"),
        ({"val": {"targets": 8}}, "windows.val: .* no samples"),
    ],
)
def test_a_window_that_cannot_apply_is_an_error(windows, message):
    with pytest.raises(dp.DataError, match=message):
        series_spec(windows=windows).build()


def test_normalized_transforms_come_after_the_scaling_and_are_not_measured():
    with DataSpec("a.h5", normalize={"input_keys": ["u"]}, normalized_transforms=[scale(3)]).build() as data:
        assert data.stats["u"].mean == 4.5
        assert epoch(data.train, "u")[0] == pytest.approx(-3 * 4.5 / np.arange(10).std())


def test_an_array_of_paths_is_a_source():
    with DataSpec(np.array(["a.h5"]), reader_options={"sample_axis": 0}).build() as data:
        assert len(epoch(data.train, "u")) == 10


def test_each_member_of_a_mix_is_split_by_itself_and_keeps_its_transforms():
    write_hdf5(Path("b.h5"), {"u": np.arange(20.0)[:, None] * np.ones(3)})
    window = {"_target_": "datapipe.readers.open_reader", "fields": ["u"], "time_window": {"inputs": 1, "axis": 0}}
    negated = {"_target_": "datapipe.Dataset", "reader": window | {"path": "b.h5"}, "transforms": scale(-1.0)}
    mix = {"_target_": "datapipe.MultiDataset", "_args_": [window | {"path": "a.h5"}, negated]}
    options = {"windows": {"val": {"targets": 3}}, "loader": {"shuffle": {"shares": [1, 1]}, "batch_size": 4}}
    with DataSpec(mix, splits={"train": 0.6, "val": 0.4}, **options).build() as data:
        assert len(data.train.dataset) == 5 + 11
        assert [batch["target", "u"].flatten(1)[:, -1].tolist() for batch in data.val] == [
            [9],
            [-15, -16, -17, -18],
            [-19],
        ]
    with pytest.raises(dp.DataError, match="Dataset 0 of source: The split 'val'"):
        DataSpec(mix, splits={"train": [0, 12], "val": [12, 20]}).build()
    with pytest.raises(dp.DataError, match="Give those to the spec"):
        DataSpec(mix | {"transforms": scale(2)}).build()
