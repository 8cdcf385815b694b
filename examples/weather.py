"""Forecast gridded weather, and compare with persistence on a later period. See docs/tutorials/weather.md.

python examples/weather.py                                    # makes a toy atmosphere, and learns from it
python examples/weather.py reader.path=air_temperature.zarr 'reader.fields=[air]'
"""

from typing import Any

import app
import solvers
from forecasting import forecast
from omegaconf import DictConfig


def train(cfg: DictConfig) -> dict[str, Any]:
    return forecast(cfg, app.read(cfg, solvers.weather, "weather.zarr"))


if __name__ == "__main__":
    app.main("weather", train)
