"""A saved state belongs to its split, wherever the data lies and in whichever format."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset
from toys import Counting, ids

import datapipe as dp
from datapipe.plan import split_records

FIXTURE = Path(__file__).parents[1] / "fixtures/loader-state-v1-splits.json"


def half(source=None, name="a", seed=0):
    return dp.split(source or Counting(24), {"a": 0.5, "b": 0.5}, seed=seed)[name]


def torchs_half(source, name="a", seed=0):
    return torch.utils.data.random_split(source, [0.5, 0.5], torch.Generator().manual_seed(seed))["ab".index(name)]


def make(source):
    return dp.DataLoader(source, 2, shuffle=dp.Shuffle())


def interrupted(source):
    """The state after one batch, and the ids that follow it."""
    with make(source) as loader:
        next(batches := iter(loader))
        return json.loads(json.dumps(loader.state_dict())), ids(batches)


def resumed(source, state):
    with make(source) as loader:
        loader.load_state_dict(state)
        return ids(loader)


SPLITS = {
    "split": half,
    "in a Dataset": lambda **which: dp.Dataset(half(**which), transforms=dp.Cast()),
    "inner split": lambda **which: half(half(**which)),
    "outer split": lambda **which: half(half(), **which),
    "in a mix": lambda **which: dp.MultiDataset(half(), Counting(3), dp.MultiDataset(half(**which))),
    "of a mix": lambda **which: half(dp.MultiDataset(Counting(9), Counting(15)).reader, **which),
    "torch's": lambda **which: torchs_half(Counting(24), **which),
    "torch's, in a mix": lambda **which: dp.MultiDataset(Counting(3), torchs_half(Counting(24), **which)),
    "in torch's mix": lambda **which: ConcatDataset([Counting(3), dp.Dataset(half(**which))]),
    "in torch's split": lambda **which: Subset(half(**which), range(8)),
}


@pytest.mark.parametrize("kind", SPLITS)
def test_a_state_resumes_on_its_own_split_and_is_refused_on_another_of_the_same_size(kind):
    state, rest = interrupted(SPLITS[kind]())
    assert resumed(SPLITS[kind](), state) == rest
    for other in ({"seed": 1}, {"name": "b"}):
        with pytest.raises(dp.DataError, match="another split"):
            resumed(SPLITS[kind](**other), state)


def test_the_refusal_gives_both_sides_samples():
    state, _ = interrupted(Subset(Counting(), [1, 2, 3]))
    with pytest.raises(dp.DataError, match=r"3 samples that start with 1, 2, 3 .* there and .* 3, 2, 1 .* here"):
        resumed(Subset(Counting(), [3, 2, 1]), state)


def test_splits_that_changed_places_in_a_mix_are_refused():
    small, large = half(Counting(8)), half()
    with pytest.raises(dp.DataError, match="another split"):
        resumed(dp.MultiDataset(small, large), interrupted(dp.MultiDataset(large, small))[0])


def test_the_same_samples_resume_however_they_were_picked():
    state, rest = interrupted(part := half())
    for indices in (part.indices.tolist(), torch.tensor(part.indices).int(), part.indices - 24):
        assert resumed(Subset(Counting(24), indices), state) == rest


def test_a_state_resumes_after_the_whole_or_the_split_was_converted(tmp_path):
    np.savez(source := tmp_path / "whole.npz", id=np.arange(24))
    dp.write_shards(source, whole := tmp_path / "whole")
    dp.write_shards(half(source), part := tmp_path / "part")
    other = half(source, "b")
    for wrap in (lambda reader: reader, half, lambda reader: dp.MultiDataset(reader, other)):
        sources = [wrap(half(source)), wrap(half(whole)), wrap(part)]
        for state, rest in map(interrupted, sources[::2]):
            assert [resumed(source, state) for source in sources] == [rest] * 3


def test_a_large_split_is_summed_up_once_and_only_for_a_state(monkeypatch):
    sizes, checksum = [], split_records.checksum
    monkeypatch.setattr(split_records, "checksum", lambda values: sizes.append(len(values)) or checksum(values))
    next(iter(loader := make(Subset(Counting(10**7), np.arange(10**6)))))
    assert sizes == []
    loader.load_state_dict(loader.state_dict())
    assert len(json.dumps(loader.state_dict())) < 300
    assert sizes == [10**6]


@pytest.mark.parametrize("splits", [None, "a", [3], [{}], [{"at": 0, "size": "12"}]])
def test_damaged_splits_are_called_damaged(splits):
    with pytest.raises(dp.DataError, match="damaged"):
        resumed(half(), interrupted(half())[0] | {"splits": splits})


def test_the_frozen_state_with_splits_is_still_written_and_read():
    state, mix = json.loads(FIXTURE.read_text()), dp.MultiDataset(Counting(3), half(half()))
    assert interrupted(mix) == (state, resumed(mix, state))
