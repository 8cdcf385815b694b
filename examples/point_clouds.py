"""Learn fields on point clouds or meshes of any sizes, with a PointNet. See docs/tutorials/point-clouds.md.

python examples/point_clouds.py                               # the pressure on ellipsoids in potential flow
python examples/point_clouds.py reader.path=cases/ 'targets=[point_data/p,point_data/U]'
python examples/point_clouds.py reader.path=one.vtu 'targets=[point_data/p]' split.by=points
"""

from typing import Any

import app
import solvers
import torch
from loop import fit
from models import PointNet
from omegaconf import DictConfig, OmegaConf
from tensordict import TensorDict
from torch import Tensor, nn

import datapipe as dp

OmegaConf.register_new_resolver("joined", lambda *lists: [item for items in lists for item in items], replace=True)


class KeepPoints:
    """Keeps the points whose position hashes to between `low` and `high`, so a point stays on one side of a split."""

    def __init__(self, coordinates: str, fields: list[str], low: float, high: float, seed: int = 0) -> None:
        self.coordinates, self.seed = tuple(coordinates.split("/")), seed
        self.fields, self.low, self.high = [tuple(name.split("/")) for name in fields], low, high

    def __call__(self, data: TensorDict) -> TensorDict:
        code = torch.full((len(data[self.coordinates]),), self.seed)
        for bits in data[self.coordinates].float().view(torch.int32).T:
            code = (code + bits) * 48271 % 2147483647
        place = code % 1009 / 1009
        kept = (self.low <= place) & (place < self.high)
        return data.select(*self.fields).apply(lambda field: field[kept])


def as_columns(data: TensorDict) -> TensorDict:
    """Give a scalar field one column, and a tensor field one for each component."""
    return data.apply(lambda field: torch.atleast_1d(field)[..., None].flatten(1))


def split_points(cfg: DictConfig, reader: dp.Reader, fields: list[str]) -> dict[str, dp.Dataset]:
    """One mesh can't be split into cases, so hold out some of its points."""
    cut = cfg.split.fractions.train
    ranges = {"train": (0, cut), "val": (cut, cut + cfg.split.fractions.val)}
    return {
        name: dp.Dataset(reader, transforms=KeepPoints(cfg.inputs[0], fields, *bounds, cfg.split.seed))
        for name, bounds in ranges.items()
    }


def train(cfg: DictConfig) -> dict[str, Any]:
    fields = [*cfg.inputs, *cfg.targets]
    reader, by_points = app.read(cfg, solvers.ellipsoids, "ellipsoids"), cfg.split.by == "points"
    if len(reader) == 1 and not by_points:
        raise dp.DataError(f"{cfg.reader.path} is one case. Pass split.by=points to hold out some of its points.")
    parts = split_points(cfg, reader, fields) if by_points else app.split(cfg, reader)
    prepare: list[Any] = [
        dp.Cast("float32", fields),
        as_columns,
        dp.ConcatFields(cfg.inputs, "x"),
        dp.ConcatFields(cfg.targets, "y"),
        dp.Purge(keep_only=["x", "y"]),
    ]
    datasets, _ = app.normalized(cfg, parts, ["x", "y"], prepare, channel_axis=-1)
    sample, _ = datasets["train"][0]

    def measure(model: nn.Module, batch: TensorDict) -> dict[str, Tensor]:
        real = batch["point_mask", "points"]
        error = (model(batch["x"], real) - batch["y"]).square().mean(-1)
        return {"loss": (error * real).sum(1) / real.sum(1)}

    return fit(cfg, lambda: PointNet(sample["x"].shape[1], sample["y"].shape[1], **cfg.model), datasets, measure)


if __name__ == "__main__":
    app.main("point_clouds", train)
