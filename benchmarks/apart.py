"""Time a peer whose dependencies clash with ours, under the Python of its own venv."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import measure
from benchmarks.workloads import WORKLOADS

_PROJECT = Path(__file__).resolve().parent.parent


def rates(name: str, contender: str, root: Path, seconds: float) -> list[float]:
    """As `measure.rates`, which does the work there too."""
    entrant = WORKLOADS[name].contenders[contender]
    measure.prepare(root, entrant.dataset or WORKLOADS[name].dataset)  # The writers need this venv's libraries.
    python = _PROJECT / str(entrant.venv) / "bin" / "python"
    if not python.exists():
        raise measure.FailedError(f"{entrant.venv} is missing. `make bench` installs it.")
    command = [str(python), "-m", __name__, name, contender, str(root), str(seconds)]
    with tempfile.TemporaryDirectory() as home:  # A user's own settings may have turned on a peer's telemetry.
        done = subprocess.run(command, cwd=_PROJECT, env=os.environ | {"HOME": home}, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        raise measure.FailedError(f"exit code {done.returncode} in {entrant.venv}")
    return json.loads(done.stdout)


if __name__ == "__main__":
    workload, chosen = WORKLOADS[sys.argv[1]], sys.argv[2]
    print(json.dumps(measure.rates(workload, workload.contenders[chosen], Path(sys.argv[3]), float(sys.argv[4]))))
