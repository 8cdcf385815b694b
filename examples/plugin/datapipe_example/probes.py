"""A streaming reader. A .probes file is CSV: a line of names, then a line of numbers for each reading."""

import csv
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import datapipe as dp


class ProbeLogReader(dp.StreamReader):
    """Each line of one .probes file is a sample, with a float64 field for each column."""

    extensions = (".probes",)
    thread_safe = True

    def __init__(self, path: str | os.PathLike[str], **reader_options: Any) -> None:
        super().__init__(**reader_options)
        self.path = Path(path).absolute()

    def _iter_samples(self) -> Iterator[dict[str, Any]]:
        with self.path.open(newline="", encoding="utf-8") as file:
            rows = csv.reader(file)
            names = next(rows, [])
            for row in filter(None, rows):
                try:
                    yield dict(zip(names, map(np.float64, row), strict=True))
                except ValueError as error:
                    raise dp.DataError(
                        f"{self.path}, line {rows.line_num}: found {row}, not {len(names)} numbers. Repair the line."
                    ) from error
