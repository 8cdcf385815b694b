"""The options are listed alike wherever they must be, and `replace` carries each one over."""

import dataclasses
import inspect
from importlib.resources import files

import pytest
import torch
import yaml
from toys import Counting, frozen, ids, run

import datapipe as dp
from datapipe.loader.options import OPTION_NAMES, LoaderOptions

DEFAULTS = {option.name: option.default for option in dataclasses.fields(LoaderOptions)}


def config(group):
    return yaml.safe_load((files("datapipe.conf") / group / "default.yaml").read_text())


def test_the_signature_has_every_option_with_its_default():
    parameters = inspect.signature(dp.DataLoader).parameters
    assert {name: item.default for name, item in parameters.items() if name not in ("dataset", "unknown")} == DEFAULTS


def test_the_loaders_config_has_every_option_with_its_default():
    listed = {name: value for name, value in config("loader").items() if name not in ("_target_", "dataset")}
    assert listed | {"sampler": None} == DEFAULTS | {"shuffle": True}


def test_a_loader_spec_and_its_config_have_every_option_with_its_default():
    not_in_a_spec = {"sampler": None, "rank": None, "world_size": None}
    not_the_loaders = {"eval_batch_size": None, "device": None, "pin_memory": None}
    other_defaults = {"batch_size": None, "shuffle": True, "mask_key": "mask"}
    assert vars(dp.LoaderSpec()) | not_in_a_spec == DEFAULTS | other_defaults | not_the_loaders
    assert config("spec")["loader"] == vars(dp.LoaderSpec())


def test_the_docstring_describes_every_option():
    assert [name for name in OPTION_NAMES if f" {name}: " not in dp.DataLoader.__doc__] == []


def test_options_cannot_change_once_checked():
    with pytest.raises(dataclasses.FrozenInstanceError):
        LoaderOptions().batch_size = 0


def test_replace_changes_only_what_is_named():
    options = {"shuffle": {"weights": list(range(10))}, "seed": 3, "steps_per_epoch": 4, "mask_key": "real"}
    options |= {"rank": 1, "world_size": 2, "backend": {"name": "torch", "persistent_workers": False}}
    first = dp.DataLoader(Counting(), 2, **options)
    second = first.replace(batch_size=3)
    assert run(second) == run(dp.DataLoader(Counting(), 3, **options))
    assert (first.batch_size, second.batch_size, second.backend.persistent_workers) == (2, 3, False)
    assert second.dataset is first.dataset


def test_replace_chooses_afresh_what_was_left_open():
    loader = dp.DataLoader(Counting())
    assert (loader.num_workers, loader.replace(timeout=60).num_workers) == (0, 1)


def test_a_replacement_starts_afresh_and_leaves_a_running_loader_alone():
    wanted = run(dp.DataLoader(Counting(), 2, shuffle=True))
    with dp.DataLoader(Counting(), 2, shuffle=True, backend="threads", num_workers=2) as first:
        batches = iter(first)
        assert frozen(next(batches)) == wanted[0]
        with first.replace() as second:
            assert (second.stats.batches, run(second)) == (0, wanted)
            second.load_state_dict(first.state_dict())
            assert run(second) == wanted[1:]
        assert (run(batches), first.stats.batches) == (wanted[1:], 5)


def test_closing_a_replacement_leaves_the_files_to_the_first_loader():
    class Watched(Counting):
        releases = 0

        def _release_handles(self):
            self.releases += 1

    with dp.DataLoader(reader := Watched()) as first:
        first.replace(batch_size=2).close()
        assert reader.releases == 0
    assert reader.releases == 1


def test_a_subclass_is_replaced_by_its_own_kind_whatever_its_constructor():
    class Shifted(dp.DataLoader):
        def __init__(self, shift):
            super().__init__(Counting(4))
            self.shift = self.options = self.position = shift

        def __iter__(self):
            return ({"id": batch["id"] + self.shift} for batch in super().__iter__())

    loader = Shifted(10).replace(batch_size=2)
    assert (type(loader), len(loader), ids(loader)) == (Shifted, 2, [10, 11, 12, 13])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"batchsize": 2}, "'batchsize' is not an option. Did you mean 'batch_size'"),
        ({"dataset": Counting()}, "'dataset' is not an option"),
        ({"loader": None}, "'loader' is not an option"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"shuffle": True}, "sampler and shuffle both"),
    ],
)
def test_a_wrong_change_is_named(changes, message):
    with pytest.raises(dp.DataError, match=message):
        dp.DataLoader(Counting(), sampler=[1, 0]).replace(**changes)


def test_each_option_that_only_torchs_loader_has_is_refused_with_advice():
    names = set(inspect.signature(torch.utils.data.DataLoader).parameters) - {"dataset", *OPTION_NAMES}
    assert {"pin_memory", "persistent_workers", "generator", "batch_sampler"} <= names
    for name in names:
        with pytest.raises(dp.DataError, match=f"torch's DataLoader. {name}: "):
            dp.DataLoader(Counting(), **{name: True})
        with pytest.raises(dp.DataError, match=f"torch's DataLoader. {name}: "):
            dp.DataLoader(Counting()).replace(**{name: True})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shufle": True}, "Did you mean 'shuffle'"),
        ({"sampler": torch.utils.data.BatchSampler(range(10), 4, drop_last=False)}, "makes the batches itself"),
        ({"sampler": [[0, 1], [2]]}, "makes the batches itself"),
        ({"sampler": dp.Weighted([1] * 10)}, "Pass it as shuffle"),
        ({"sampler": dp.Shuffle()}, "Pass it as shuffle"),
        ({"shuffle": torch.utils.data.RandomSampler(range(10))}, "Pass it as sampler"),
    ],
)
def test_an_option_in_the_wrong_place_is_pointed_to_the_right_one(options, message):
    with pytest.raises(dp.DataError, match=message):
        list(dp.DataLoader(Counting(), **options))


def test_max_failures_warns_only_where_it_has_no_effect(recwarn):
    for options in ({}, {"max_failures": 0}, {"max_failures": 5, "on_error": "replace"}):
        dp.DataLoader(Counting(), **options)
    assert not recwarn
    with pytest.warns(UserWarning, match="max_failures=5 has no effect"):
        dp.DataLoader(Counting(), max_failures=5)
