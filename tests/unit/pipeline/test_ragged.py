import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf
from tensordict import TensorDict

import datapipe as dp

GROUPS = {"surface": ["surface"], "volume": ["volume/x"]}
FACES = {"surface/faces": "surface"}


class Meshes(dp.Reader):
    """Sample i has 3 + i surface points that all equal i + 1, 1 + i faces and 4 - i volume points."""

    thread_safe = True

    def __len__(self):
        return 3

    def _load_sample(self, index):
        surface = {
            "x": np.full((3 + index, 3), index + 1, np.float32),
            "p": np.arange(3 + index, dtype=np.float32),
            "faces": (np.arange(1 + index)[:, None] + np.arange(3)).astype(np.uint16),
        }
        return {"surface": surface, "volume": {"x": np.ones((4 - index, 3), np.float32)}, "speed": np.float32(index)}


def first_batch(collator, size=2, **options):
    with dp.DataLoader(dp.Dataset(Meshes(), **options), size, collate_fn=collator) as loader:
        return next(iter(loader))


def samples(**fields):
    return [(TensorDict(dict(zip(fields, row, strict=True))), {}) for row in zip(*fields.values(), strict=True)]


def test_concat_gives_each_group_offsets_stacks_scalars_and_shifts_faces():
    batch = first_batch(dp.ConcatCollator(OmegaConf.create(GROUPS), connectivity=OmegaConf.create(FACES)))
    assert batch["offsets", "surface"].tolist() == [0, 3, 7]
    assert batch["offsets", "volume"].tolist() == [0, 4, 7]
    assert batch["batch_index", "surface"].tolist() == [0, 0, 0, 1, 1, 1, 1]
    assert batch["batch_index", "surface_faces"].tolist() == [0, 1, 1]
    assert batch["surface", "p"].tolist() == [0, 1, 2, 0, 1, 2, 3]
    assert batch["surface", "faces"].tolist() == [[0, 1, 2], [3, 4, 5], [4, 5, 6]]
    assert batch["speed"].tolist() == [0, 1]


def test_pad_gives_each_group_a_mask_and_leaves_faces_unshifted():
    batch = first_batch(dp.PadCollator(GROUPS, connectivity=FACES, pad_value=-7))
    assert batch.batch_size == (2,)
    assert batch["point_mask", "surface"].tolist() == [[1, 1, 1, 0], [1, 1, 1, 1]]
    assert batch["point_mask", "volume"].tolist() == [[1, 1, 1, 1], [1, 1, 1, 0]]
    assert batch["surface", "p"].tolist() == [[0, 1, 2, -7], [0, 1, 2, 3]]
    assert batch["surface", "faces"].tolist() == [[[0, 1, 2], [0, 0, 0]], [[0, 1, 2], [1, 2, 3]]]
    assert batch["speed"].tolist() == [0, 1]


@pytest.mark.parametrize("kind", [dp.PadCollator, dp.ConcatCollator])
@pytest.mark.parametrize("groups", [None, GROUPS])
def test_a_uniform_batch_has_the_same_keys_as_a_ragged_one(kind, groups):
    collator = kind(groups, connectivity={"surface/faces": "surface/x"})
    assert set(first_batch(collator, 1).keys(True, True)) == set(first_batch(collator, 3).keys(True, True))


@pytest.mark.parametrize("kind", [dp.PadCollator, dp.ConcatCollator])
@pytest.mark.parametrize("backend", ["threads", "torch"])
def test_the_loaders_mask_marks_repeats_on_every_backend(kind, backend):
    options = {"mask_key": "real", "rank": 1, "world_size": 2, "backend": backend, "num_workers": 1}
    with dp.DataLoader(Meshes(), 1, collate_fn=kind(GROUPS, connectivity=FACES), **options) as loader:
        assert [batch["real"].tolist() for batch in loader] == [[True], [False]]


@given(st.lists(st.integers(0, 5), min_size=1, max_size=4), st.sampled_from([0, 1, -1]))
def test_every_sample_can_be_taken_back_out(sizes, axis):
    values = [torch.arange(4.0 * size).reshape(size, 2, 2).movedim(0, axis) + size for size in sizes]
    padded, joined = (kind(["u"], axis=axis)(samples(u=values)) for kind in (dp.PadCollator, dp.ConcatCollator))
    for place, value in enumerate(values):
        expected, (start, stop) = value.movedim(axis, 0), joined["offsets", "points"][place : place + 2]
        assert torch.equal(padded["u"][place].movedim(axis, 0)[padded["point_mask", "points"][place]], expected)
        assert torch.equal(joined["u"].movedim(axis, 0)[start:stop], expected)


def test_flat_float_faces_become_shifted_integers():
    given = samples(x=[torch.zeros(3, 3), torch.zeros(4, 3)], f=[torch.tensor([0.0, 1, 2]), torch.tensor([3.0, 1, 0])])
    faces = dp.ConcatCollator(["x"], connectivity={"f": "points"})(given)["f"]
    assert (faces.dtype, faces.tolist()) == (torch.int64, [0, 1, 2, 6, 4, 3])


def test_an_edge_list_joins_along_its_own_axis_and_unused_slots_stay():
    given = samples(x=[torch.zeros(2), torch.zeros(3)], e=[torch.tensor([[0], [1]]), torch.tensor([[0, 2], [1, -1]])])
    batch = dp.ConcatCollator(["x"], connectivity={"e": "x"}, axis={"e": 1})(given)
    assert batch["e"].tolist() == [[0, 2, 4], [1, 3, -1]]


@pytest.mark.parametrize(
    ("points", "faces", "message"),
    [(3, [0.5], "not whole"), (3, [3], "has 3 points"), (3, [-2], "from -2"), (2**24 + 2, [0.0], "Cast")],
)
def test_connectivity_that_cannot_be_right_is_refused(points, faces, message):
    given = samples(x=[torch.empty(points, 0)], f=[torch.tensor(faces)])
    with pytest.raises(dp.DataError, match=message):
        dp.ConcatCollator(["x"], connectivity={"f": "points"})(given)


@pytest.mark.parametrize(
    ("groups", "options", "message"),
    [
        ({"s": "surface"}, {"connectivity": {"surface/faces": "s"}}, "'volume/x' has several shapes"),
        (["surface/x", "volume/x"], {}, "differ in their number of points"),
        (["surface/xx"], {}, "Did you mean 'surface/x'"),
        ({"a": "volume", "b": "volume/x"}, {}, "in the groups"),
        (GROUPS, {"connectivity": {"surface/faces": "surfce"}}, "no group"),
        (["speed"], {}, "no axis 0"),
        (["volume/x"], {"axis": 1}, "axis other than 1"),
    ],
)
def test_groups_that_do_not_fit_the_samples_are_explained(groups, options, message):
    with pytest.raises(dp.DataError, match=message):
        first_batch(dp.PadCollator(groups, **options))


@pytest.mark.parametrize("kind", [dp.PadCollator, dp.ConcatCollator])
def test_pointwise_batch_transforms_give_what_sample_transforms_give(kind):
    steps = [
        dp.Normalize("surface/x", [1, 2, 3], [2, 2, 2], channel_axis=-1),
        dp.ConcatFields(["surface/x", "surface/p"], "surface/both"),
        dp.Purge(keep_only=["surface", "volume"]),
    ]
    collator = kind(GROUPS, connectivity=FACES)
    early, late = first_batch(collator, transforms=steps), first_batch(collator, batch_transforms=steps)
    real = late["point_mask", "surface"] if kind is dp.PadCollator else slice(None)
    assert torch.equal(early["surface", "both"][real], late["surface", "both"][real])
    assert set(early.keys(True, True)) == set(late.keys(True, True))


def test_with_the_mask_padding_is_left_out_of_centres_and_neighbours():
    steps = [
        dp.CenterOfMass("surface/x", "c", mask_key="point_mask/surface"),
        dp.KNearestNeighbors("surface/x", "volume/x", 3, mask_key="point_mask/surface"),
    ]
    batch = first_batch(dp.PadCollator(GROUPS, connectivity=FACES, pad_value=1), batch_transforms=steps)
    assert batch["c"].tolist() == [[1, 1, 1], [2, 2, 2]]
    assert batch["neighbors_indices"][0].max() == 2
