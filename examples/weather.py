"""Forecast gridded weather, and compare with persistence on a later period. See docs/tutorials/weather.md.

python examples/weather.py                                    # makes a toy atmosphere, and learns from it
python examples/weather.py reader.path=air_temperature.zarr 'reader.fields=[air]'
python examples/weather.py reader.path=era5.grib reader.dates=true 'forcings=[day_sin,day_cos,cos_zenith]'
"""

import importlib.util
from pathlib import Path
from typing import Any

import app
import solvers
import torch
from forecasting import Forecaster
from omegaconf import DictConfig
from torch import Tensor

import datapipe as dp

LATITUDES = ("latitude", "lat")


def train(cfg: DictConfig) -> dict[str, Any]:
    if type(cfg.forecast_starts) is not int or cfg.forecast_starts < 0:
        raise dp.DataError(f"forecast_starts must be 0 or a positive integer, not {cfg.forecast_starts!r}.")
    reader = app.read(cfg, solvers.weather, "weather.zarr")
    job = Forecaster(cfg, reader, list(cfg.static), list(cfg.forcings))
    result = job.train(area_weights(reader, job.names))
    if cfg.forecast_starts and result["validation"] and app.is_first():
        if not all(map(importlib.util.find_spec, ["xarray", "matplotlib"])):
            app.console().print('To get a forecast and a picture of it, run: pip install ".[xarray,plot]"')
        else:
            write_forecast(job, result["model"], app.run_folder(cfg))
    return result


def area_weights(reader: dp.Reader, names: list[str]) -> dict[str, Tensor]:
    """For the fields that have a whole axis of latitudes, weights that broadcast over a batch."""
    weights = {}
    for name in names:
        info = reader.schema[f"target/{name}"]
        for dim in info.labels.keys() & LATITUDES:
            shape = [-1 if own == dim else 1 for own in info.dims]
            weights[name] = dp.latitude_weights(info.labels[dim]).reshape(shape)
    return weights


@torch.no_grad()
def write_forecast(job: Forecaster, weights: dict[str, Tensor], folder: Path) -> None:
    """Save the forecasts from the first held-out starts, and draw the first of them."""
    val, crop, model = job.datasets["val"], job.cfg.reader.get("crop"), job.model().eval()
    model.to(val.device).load_state_dict(weights)
    tiles = val.reader.dates.count(val.reader.dates[0]) if crop and crop.get("mode") == "tiles" else 1
    predicted, true, metadata = [], [], []
    samples = range(min(job.cfg.forecast_starts * tiles, len(val)))
    options = {"sampler": samples, "collate_metadata": True, "rank": 0, "world_size": 1}
    with dp.DataLoader(val, job.cfg.loader.batch_size, **options) as loader:
        for batch, own in loader:
            predicted.append(job.predict(model, batch).cpu())
            true.append(batch["target", "x"].cpu())
            metadata += own
    forecast, truth = (
        dp.to_xarray(torch.cat(packed), metadata, val, channels=job.channels, normalize=job.normalize)
        for packed in (predicted, true)
    )
    forecast.to_zarr(folder / "forecast.zarr", mode="w", zarr_format=2)
    name = next(iter(forecast))
    draw(forecast[name], truth[name], list(job.cfg.grid_axes), folder / "forecast.png")
    app.console().print(f"Wrote {folder / 'forecast.zarr'} and {folder / 'forecast.png'}")


def draw(forecast: Any, truth: Any, grid_axes: list[int | str], path: Path) -> None:
    """The last step from the first start, on the first of any levels: the forecast, what happened, and the error."""
    from matplotlib.figure import Figure

    grid = [axis if isinstance(axis, str) else forecast.dims[2:][axis] for axis in grid_axes][-2:]
    grid.sort(key=lambda dim: dim not in LATITUDES)
    place = {dim: 0 for dim in forecast.dims if dim not in grid} | {"prediction_timedelta": -1}
    forecast, truth = (own.isel(place).transpose(*grid) for own in (forecast, truth))
    error = (forecast - truth).assign_attrs(truth.attrs)
    scale = {"vmin": float(truth.min()), "vmax": float(truth.max())} if len(grid) == 2 else {}
    figure = Figure(figsize=(15, 4.2), layout="constrained")
    panels = [
        ("Forecast", forecast, scale),
        ("What happened", truth, scale),
        ("Forecast minus what happened", error, {}),
    ]
    for axes, (title, values, options) in zip(figure.subplots(1, 3), panels, strict=True):
        values.plot(ax=axes, **options)
        axes.set_title(title)
    figure.suptitle(f"{forecast.name} at {forecast.valid_time.values}, forecast from {forecast.time.values}")
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    app.main("weather", train)
