"""An indexed reader. A .frames file has "FRM1", the number of particles, then each frame's positions as float32."""

import os
import struct
from pathlib import Path
from typing import Any

import numpy as np

import datapipe as dp

_MAGIC = b"FRM1"
_HEADER = struct.Struct("<4sI")


def write_frames(path: str | os.PathLike[str], positions: np.ndarray) -> None:
    """`positions` has the shape (frames, particles, 3)."""
    Path(path).write_bytes(_HEADER.pack(_MAGIC, positions.shape[1]) + positions.astype("<f4").tobytes())


class FrameReader(dp.Reader):
    """Each frame of one .frames file is a sample, with the field "positions"."""

    extensions = (".frames",)
    signatures = (_MAGIC,)
    # Each load opens the file for itself, so threads and forked workers share nothing.
    thread_safe = True

    def __init__(self, path: str | os.PathLike[str], **reader_options: Any) -> None:
        super().__init__(**reader_options)
        self.path = Path(path).absolute()
        with self.path.open("rb") as file:
            magic, self.particles = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size, b"\0"))
        if magic != _MAGIC or not self.particles:
            raise dp.DataError(f"{path}: the header is not {_MAGIC!r} and a particle count. Choose another reader.")
        self._frame_bytes = self.particles * 3 * 4
        self._frames, rest = divmod(self.path.stat().st_size - _HEADER.size, self._frame_bytes)
        if rest:
            raise dp.DataError(f"{path}: the last frame has {rest} of {self._frame_bytes} bytes. Copy the file again.")

    def __len__(self) -> int:
        return self._frames

    def _load_sample(self, index: int) -> dict[str, np.ndarray]:
        values = np.fromfile(self.path, "<f4", self.particles * 3, offset=_HEADER.size + index * self._frame_bytes)
        return {"positions": values.reshape(self.particles, 3)}

    def _get_sample_metadata(self, index: int) -> dict[str, Any]:
        return {"source_file": str(self.path)}
