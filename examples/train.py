"""Train a Fourier neural operator to map one field on a grid to another. docs/tutorials/training.md explains it.

python examples/train.py                                      # solves Darcy-flow problems, and learns from them
python examples/train.py reader.path=darcy.npz input=x target=y
torchrun --nproc-per-node 2 examples/train.py
"""

from typing import Any

import app
import solvers
import torch
from loop import fit
from models import FNO
from omegaconf import DictConfig
from tensordict import TensorDict
from torch import Tensor, nn

import datapipe as dp


def train(cfg: DictConfig) -> dict[str, Any]:
    parts = app.split(cfg, app.read(cfg, solvers.darcy, "darcy.h5"))
    keys = [cfg.input, cfg.target]
    datasets, _ = app.normalized(cfg, parts, keys, [dp.Cast(torch.float32, keys)])
    source, target = (tuple(key.split("/")) for key in keys)

    sample, _ = datasets["train"][0]
    grid, dims = sample[source].shape, sample[source].ndim
    if not dims or sample[target].squeeze().shape != sample[source].squeeze().shape:
        raise dp.DataError(
            f"This example maps one scalar field to another on the same grid, but {cfg.input!r} has the shape "
            f"{tuple(grid)} and {cfg.target!r} has {tuple(sample[target].shape)}. Choose another input or target."
        )

    def measure(model: nn.Module, batch: TensorDict) -> dict[str, Tensor]:
        error = model(batch[source][..., None]).flatten(1) - batch[target].flatten(1)
        return {"loss": error.square().mean(1)}

    return fit(cfg, lambda: FNO(1, 1, dims, **cfg.model), datasets, measure)


if __name__ == "__main__":
    app.main("train", train)
