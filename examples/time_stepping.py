"""Learn to step a PDE forward from its trajectories. See docs/tutorials/time-stepping.md.

python examples/time_stepping.py                              # solves Burgers' equation, and learns from it
python examples/time_stepping.py reader.path=1D_Burgers_Sols_Nu0.01.hdf5
"""

from typing import Any

import app
import solvers
from forecasting import Forecaster
from omegaconf import DictConfig


def train(cfg: DictConfig) -> dict[str, Any]:
    return Forecaster(cfg, app.read(cfg, solvers.burgers, "burgers.hdf5")).train(weights={})


if __name__ == "__main__":
    app.main("time_stepping", train)
