"""What becomes of a decoded picture: its colours, its size and the patch that is kept."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from datapipe.base.errors import DataError
from datapipe.base.rng import SampleKey
from datapipe.selection.crops import Crop

MAX_PIXELS = 150_000_000
COLORS = ("rgb", "gray", "keep", "labels")
NO_KEY = SampleKey(0, 0, 0)
_SIGN = np.uint32(1 << 31)

Empty = Callable[[tuple[int, ...], Any], np.ndarray]
"""Gives the array that a result is written to, for a shape and a dtype."""


def check_pixels(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise DataError(
            f"a picture of {height} x {width} is over the limit of {MAX_PIXELS:,} pixels. "
            "Cut it into tiles, or store it as a chunked array."
        )


class Placement(NamedTuple):
    """Scale the picture to `scaled`, then keep `size` from `corner` on. Each is (rows, columns)."""

    scaled: tuple[int, int]
    corner: tuple[int, int]
    size: tuple[int, int]


class Framing(NamedTuple):
    """One field's settings. An integer `resize` is the length of the shorter side."""

    color: str = "rgb"
    resize: int | tuple[int, int] | None = None
    crop: Crop | None = None

    def place(self, height: int, width: int, key: SampleKey) -> Placement:
        """Where this sample's patch lies, for an upright picture of this size."""
        if isinstance(self.resize, tuple):
            height, width = self.resize
        elif self.resize is not None:
            shorter = min(height, width)
            height, width = height * self.resize // shorter, width * self.resize // shorter
        if self.crop is None:
            check_pixels(height, width)
            return Placement((height, width), (0, 0), (height, width))
        rows, columns = self.crop.size
        if height < rows or width < columns:
            # Enlarged until it covers the crop, in its own proportions.
            height, width = max(rows, height * columns // width), max(columns, width * rows // height)
        corner = self.crop.rows(0, height, key)[0].start, self.crop.rows(1, width, key)[0].start
        return Placement((height, width), corner, (rows, columns))

    def apply(self, pixels: np.ndarray, key: SampleKey, empty: Empty = np.empty) -> np.ndarray:
        """The resized and cropped copy of `pixels`, which are HWC."""
        placement = self.place(pixels.shape[0], pixels.shape[1], key)
        scaled, (top, left), (rows, columns) = placement
        out = empty((rows, columns, *pixels.shape[2:]), pixels.dtype)
        if scaled == pixels.shape[:2]:
            out[...] = pixels[top : top + rows, left : left + columns]
        else:
            _resample(pixels, placement, self.color == "labels", out)
        return out


def _resample(pixels: np.ndarray, placement: Placement, nearest: bool, out: np.ndarray) -> None:
    from PIL import Image

    (height, width), (top, left), (rows, columns) = placement
    old_height, old_width, channels = pixels.shape
    # Only the patch is computed.
    box = (
        left * old_width / width,
        top * old_height / height,
        (left + columns) * old_width / width,
        (top + rows) * old_height / height,
    )
    method = Image.Resampling.NEAREST if nearest else Image.Resampling.BILINEAR

    def resized(values: np.ndarray) -> np.ndarray:
        return np.asarray(Image.fromarray(values).resize((columns, rows), method, box))

    if pixels.dtype == np.uint8 and channels == 3:
        out[...] = resized(pixels)
        return
    # One at a time, as Pillow has no deep colour modes and would weight the other channels by alpha.
    for channel in range(channels):
        plane = pixels[..., channel]
        if plane.dtype == np.uint32:  # Pillow takes it for signed, so the upper half must not wrap around.
            out[..., channel] = resized((plane ^ _SIGN).view(np.int32)).view(np.uint32) ^ _SIGN
        else:
            out[..., channel] = resized(plane.astype(np.int32) if plane.dtype in ("i1", "i2", "u2") else plane)
