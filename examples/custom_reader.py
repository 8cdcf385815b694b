"""A reader for a format of your own. Two methods get it subsampling, workers, shuffling and exact resume.

python examples/custom_reader.py
"""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

import datapipe as dp
from datapipe.testing import check_reader


class ProbeReader(dp.Reader):
    """A folder with one CSV file a case. A row is a probe: x, y and the pressure there."""

    def __init__(self, folder: str | Path, **options: Any) -> None:
        super().__init__(**options)
        self.files = sorted(Path(folder).glob("*.csv"))

    def __len__(self) -> int:
        return len(self.files)

    def _load_sample(self, index: int) -> dict[str, np.ndarray]:
        table = np.loadtxt(self.files[index], np.float32, delimiter=",", skiprows=1, ndmin=2)
        return {"coords": table[:, :2], "pressure": table[:, 2]}


def write_cases(folder: Path) -> None:
    """Potential flow past a cylinder at 12 speeds, each with another number of probes."""
    for speed in range(1, 13):
        angle = np.linspace(0, 2 * np.pi, 100 + 10 * speed)
        table = np.stack([np.cos(angle), np.sin(angle), speed**2 * (1 - 4 * np.sin(angle) ** 2) / 2], axis=1)
        np.savetxt(folder / f"case_{speed:02}.csv", table, delimiter=",", header="x,y,pressure", comments="")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_cases(Path(folder))
        reader = ProbeReader(folder, coordinated_subsampling={"n_points": 64, "target_keys": ["coords", "pressure"]})
        check_reader(reader)

        with dp.DataLoader(reader, batch_size=4, shuffle=True, num_workers=2) as loader:
            batches = iter(loader)
            print("A batch:", {name: tuple(value.shape) for name, value in next(batches).items()})
            state = loader.state_dict()
            second = next(batches)

        with dp.DataLoader(reader, batch_size=4, shuffle=True, num_workers=0) as resumed:
            resumed.load_state_dict(state)
            same = torch.equal(next(iter(resumed))["pressure"], second["pressure"])
            print("Resumed without workers, the second batch is the same:", same)


if __name__ == "__main__":
    main()
