"""A torch dataset's items are safe from transforms, and torch's wrappers hide nothing that a reader knows."""

import collections
import dataclasses
import types
from collections.abc import Mapping

import h5py
import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, random_split

import datapipe as dp
from datapipe.readers import NumpyReader

Named = collections.namedtuple("Named", "x")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: torch.Tensor
    family: list = dataclasses.field(default_factory=list)


class Record(Mapping):
    def __init__(self, x, name):
        self.x, self.name = x, name

    def __getitem__(self, key):
        return vars(self)[key]

    def __iter__(self):
        return iter(vars(self))

    def __len__(self):
        return 2


def in_a_cycle(x):
    item = Frozen(x)
    item.family.append(item)
    return item


CONTAINERS = {
    "OrderedDict": lambda x: collections.OrderedDict(x=x),
    "defaultdict": lambda x: collections.defaultdict(list, x=x),
    "UserDict": lambda x: collections.UserDict(x=x),
    "proxy": lambda x: types.MappingProxyType({"x": x}),
    "mapping": lambda x: Record(x, "a"),
    "named tuple": Named,
    "dataclass": Frozen,
    "cycle": in_a_cycle,
    "namespace": lambda x: types.SimpleNamespace(x=x),
}


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def x_of(item):
    return item["x"] if isinstance(item, Mapping) else item.x


@pytest.mark.parametrize("kind", CONTAINERS)
@pytest.mark.parametrize("holder", [list, Stream])
def test_a_transform_that_works_in_place_never_changes_the_dataset(kind, holder):
    def shift(item):
        x_of(item[0]).add_(1)
        return item[0]

    values = torch.zeros(3, 2)
    items = [[CONTAINERS[kind](row)] for row in values]
    (batch,) = dp.DataLoader(dp.Dataset(holder(items), transforms=shift), 3, collate_fn=list)
    assert not values.any() and {type(item) for item in batch} == {type(items[0][0])}
    assert [x_of(item).untyped_storage().nbytes() for item in batch if x_of(item).all()] == [values[0].nbytes] * 3


def test_a_mapping_over_an_open_file_is_passed_as_it_is(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["case/x"] = 3
        assert list(dp.DataLoader([file["case"]], collate_fn=lambda groups: groups[0]["x"][()])) == [3]


@pytest.fixture
def padded(tmp_path):
    """Every real value is 10, and most rows are padding."""
    for case in range(4):
        np.savez(tmp_path / f"{case}.npz", p=np.full(5 + case, 10.0), x=np.full((5 + case, 3), 10.0))
    group = {"n_points": 16, "target_keys": ["p", "x"], "if_short": "pad"}
    return NumpyReader(tmp_path / "*.npz", coordinated_subsampling=group)


class Doubled(dp.Dataset):
    def __getitem__(self, index):
        return super().__getitem__(index // 2)


def joined(reader, option="transforms"):
    return dp.Dataset(reader, **{option: dp.ConcatFields(["p", "x"], "p")})


def beside_a_new_field(reader):
    class Widen(dp.Transform):
        def __call__(self, data):
            return data.set("wide", data["x"].clone())

        def output_schema(self, schema):
            return schema.with_fields({"wide": dp.FieldInfo(dtype=torch.float64, shape=(16, 3))})

    return dp.Dataset(reader, transforms=[Widen(), dp.ConcatFields(["wide", "p"], "p")])


ROUTES = {
    "Subset": lambda reader, _: Subset(reader, [1, 2]),
    "random_split": lambda reader, _: random_split(joined(reader), [2, 2], torch.Generator())[0],
    "ConcatDataset": lambda reader, _: ConcatDataset([Subset(reader, [0]), reader]),
    "subclass": lambda reader, _: Doubled(reader),
    "ConcatFields of a Subset": lambda reader, _: joined(Subset(reader, [1, 2])),
    "batch_transforms": lambda reader, _: joined(reader, "batch_transforms"),
    "a wider field": lambda reader, _: beside_a_new_field(reader),
    "mix": lambda reader, _: dp.MultiDataset(Subset(reader, [1]), reader),
    "shards of a Subset": lambda reader, folder: dp.write_shards(Subset(joined(reader), [1, 2]), folder / "shards"),
}


@pytest.mark.parametrize("route", ROUTES)
def test_padding_stays_out_of_statistics(route, padded, tmp_path):
    assert dp.compute_stats(ROUTES[route](padded, tmp_path), ["p"], num_workers=0)["p"].mean == 10


@pytest.mark.parametrize("option", ["transforms", "batch_transforms"])
def test_padding_is_no_part_of_a_center_and_nobodys_neighbour(padded, option):
    transforms = [dp.CenterOfMass("x", "center"), dp.KNearestNeighbors("x", "x", 2)]
    (batch,) = dp.DataLoader(dp.Dataset(padded, **{option: transforms}), 4)
    assert np.allclose(batch["center"], 10) and (batch["neighbors_coords"] == 10).all()
