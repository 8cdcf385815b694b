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
    """Steps a window of (batch, time, *grid, channels) forward, feeding each prediction back in.

    The last `known` channels, such as the height of the sun, are given for the future too, and are not predicted.
    """

    def __init__(self, inputs: int, predicted: int, known: int, dims: int, **options: int) -> None:
        super().__init__()
        self.predicted = predicted
        self.change = FNO(inputs * (predicted + known) + known, predicted, dims, **options)

    def forward(self, window: Tensor, known: Tensor) -> Tensor:
        frames, inputs = list(window.unbind(1)), window.shape[1]
        for given in known.unbind(1):
            state = frames[-1][..., : self.predicted] + self.change(torch.cat([*frames[-inputs:], given], -1))
            frames.append(torch.cat([state, given], -1))
        return torch.stack(frames[inputs:], 1)[..., : self.predicted]


class Forecaster:
    """The data and the model for the fields in `cfg.reader.fields` that vary in time.

    Args:
        static: Fields that the model sees and does not predict.
        forcings: Names for `dp.Forcings`.
    """

    def __init__(
        self, cfg: DictConfig, reader: dp.Reader, static: Sequence[str] = (), forcings: Sequence[str] = ()
    ) -> None:
        self.cfg, parts = cfg, app.split(cfg, reader)
        (sample, self.metadata), window = reader[0], cfg.reader.get("time_window")
        if "target" not in sample or not cfg.reader.fields:
            raise dp.DataError("Set reader.fields, and a reader.time_window such as {inputs:2,targets:1,axis:time}.")
        if window.get("lead") not in (None, window.get("step", 1)) and window.get("targets", 1) > 1:
            raise dp.DataError(
                "Predictions are fed back in, so several targets need time_window's lead to equal its step."
            )
        self.names = [name for name in sample["target"].flatten_keys("/").keys() if name not in ("date", *static)]  # noqa: SIM118
        self.channels = dp.Channels(
            fields=self.names, extra=[*static, *forcings], grid=cfg.grid_axes, channels_last=True
        )
        keys, after = [*self.names, *static], [*([dp.Forcings(names=forcings)] if forcings else []), self.channels]
        self.datasets, self.normalize = app.normalized(
            cfg, parts, keys, [dp.Cast("float32", keys)], after, channel_axis=cfg.channel_axis
        )
        total = self.datasets["train"].schema["input/x"].shape[-1]
        self.predicted = self.channels.slices[self.names[-1]].stop
        self.shape = window.inputs, self.predicted, total - self.predicted, len(cfg.grid_axes)

    def model(self) -> nn.Module:
        return Stepper(*self.shape, **self.cfg.model)

    def predict(self, model: nn.Module, batch: TensorDict) -> Tensor:
        return model(batch["input", "x"], batch["target", "x"][..., self.predicted :])

    def train(self, weights: Mapping[str, Tensor]) -> dict[str, Any]:
        """Fit, and compare with persistence: the last input, held still. `weights` are by latitude, for any fields."""

        def in_stored_units(packed: Tensor) -> TensorDict:
            fields = self.channels.unpack(packed[..., : self.predicted])
            return self.normalize.inverse(fields, schema=self.channels.schema).flatten_keys("/")

        def measure(model: nn.Module, batch: TensorDict) -> dict[str, Tensor]:
            predicted, future = self.predict(model, batch), batch["target", "x"][..., : self.predicted]
            scores = {"loss": (predicted - future).square().flatten(1).mean(1)}
            if not model.training:
                truth = in_stored_units(future)
                for method, guess in [("model", predicted), ("persistence", batch["input", "x"][:, -1:])]:
                    for name, field in in_stored_units(guess).items():
                        error = (field - truth[name]).square()
                        scores[f"{method} {name}"] = error.flatten(1).mean(1)
                        if name in weights:
                            scores[f"weighted {method} {name}"] = (error * weights[name].to(error)).flatten(1).mean(1)
            return scores

        result = fit(self.cfg, self.model, self.datasets, measure)
        for scores in result["validation"][-1:]:
            for name in self.names:
                self._report(scores, name, "", "RMSE")
                if name in weights:
                    self._report(scores, name, "weighted ", "latitude-weighted RMSE")
        return result

    def _report(self, scores: Mapping[str, float], name: str, prefix: str, title: str) -> None:
        model, still = (
            f"{math.sqrt(scores[f'{prefix}{method} {name}']):.4g} {self.metadata.get(f'{name}@units', '')}".strip()
            for method in ("model", "persistence")
        )
        app.console().print(f"Held-out {title} of {name}: model {model}, persistence {still}")
