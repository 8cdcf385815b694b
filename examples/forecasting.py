"""Predicting the next frames of a series from the last few. Time stepping and weather forecasting share this."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import app
import torch
from loop import fit
from models import FNO
from omegaconf import DictConfig
from tensordict import TensorDict
from torch import Tensor, nn

import datapipe as dp


class Stepper(nn.Module):
    """Steps a window of (batch, time, *grid, channels) forward, feeding each prediction back in."""

    def __init__(self, inputs: int, channels: int, dims: int, **options: int) -> None:
        super().__init__()
        self.change = FNO(inputs * channels, channels, dims, **options)

    def forward(self, window: Tensor, steps: int) -> Tensor:
        frames, inputs = list(window.unbind(1)), window.shape[1]
        for _ in range(steps):
            frames.append(frames[-1] + self.change(torch.cat(frames[-inputs:], -1)))
        return torch.stack(frames[inputs:], 1)


class Channels:
    """Packs fields into one tensor with channels last, and back. Levels and components become channels."""

    def __init__(self, frames: Mapping[str, torch.Size], grid_axes: Sequence[int]) -> None:
        fits = all(-len(shape) <= axis < len(shape) for shape in frames.values() for axis in grid_axes)
        if not fits or len({tuple(shape[axis] for axis in grid_axes) for shape in frames.values()}) != 1:
            found = ", ".join(f"{name}: {tuple(shape)}" for name, shape in frames.items())
            raise dp.DataError(
                f"The fields must share a grid on axes {list(grid_axes)} of a frame ({found}). "
                "Change grid_axes or reader.fields."
            )
        self.stored = tuple(axis + 2 if axis >= 0 else axis for axis in grid_axes)  # Batch and time come first.
        self.packed = tuple(range(2, 2 + len(grid_axes)))
        self.shapes = {
            name: torch.empty(1, 1, *shape, device="meta").movedim(self.stored, self.packed).shape[2:]
            for name, shape in frames.items()
        }
        self.counts = [math.prod(shape[len(grid_axes) :]) for shape in self.shapes.values()]

    def pack(self, part: TensorDict) -> Tensor:
        fields = [part[tuple(name.split("/"))].movedim(self.stored, self.packed) for name in self.shapes]
        return torch.cat([field[..., None].flatten(2 + len(self.packed)) for field in fields], -1)

    def unpack(self, packed: Tensor) -> dict[str, Tensor]:
        return {
            name: part.reshape(*part.shape[:2], *shape).movedim(self.packed, self.stored)
            for (name, shape), part in zip(self.shapes.items(), packed.split(self.counts, -1), strict=True)
        }


def forecast(cfg: DictConfig, reader: dp.Reader) -> dict[str, Any]:
    """Train on the fields in `cfg.reader.fields`, and compare with persistence: the last input, held still."""
    parts = app.split(cfg, reader)
    sample, metadata = reader[0]
    window = cfg.reader.get("time_window")
    if "target" not in sample or not cfg.reader.fields:
        raise dp.DataError("Set reader.fields, and a reader.time_window such as {inputs:2,targets:1,axis:time}.")
    if window.get("lead") not in (None, window.get("step", 1)) and window.get("targets", 1) > 1:
        raise dp.DataError("Predictions are fed back in, so several targets need time_window's lead to equal its step.")
    frames = {name: value.shape[1:] for name, value in sample["target"].flatten_keys("/").items()}
    channels, names = Channels(frames, cfg.grid_axes), list(frames)
    datasets, normalize = app.normalized(cfg, parts, names, [dp.Cast("float32", names)], channel_axis=cfg.channel_axis)

    def measure(model: nn.Module, batch: TensorDict) -> dict[str, Tensor]:
        past, future = channels.pack(batch["input"]), channels.pack(batch["target"])
        predicted = model(past, future.shape[1])
        scores = {"loss": (predicted - future).square().flatten(1).mean(1)}
        if not model.training:
            truth = channels.unpack(future)
            for method, guess in [("model", predicted), ("persistence", past[:, -1:])]:
                for name, field in channels.unpack(guess).items():
                    error = normalize.inverse(field, name) - normalize.inverse(truth[name], name)
                    scores[f"{method} {name}"] = error.square().flatten(1).mean(1)
        return scores

    shape = (window.inputs, sum(channels.counts), len(cfg.grid_axes))
    result = fit(cfg, lambda: Stepper(*shape, **cfg.model), datasets, measure)
    for scores in result["validation"][-1:]:
        for name in names:
            model, still = (
                f"{math.sqrt(scores[f'{method} {name}']):.4g} {metadata.get(f'{name}@units', '')}".strip()
                for method in ("model", "persistence")
            )
            app.console().print(f"Held-out RMSE of {name}: model {model}, persistence {still}")
    return result
