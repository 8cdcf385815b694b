"""Image files to upright HWC arrays: JPEG through libjpeg-turbo, the rest through Pillow. Both release the GIL."""

import io
import re
import threading
from typing import Any

import numpy as np

from datapipe.base.errors import DataError
from datapipe.base.rng import SampleKey
from datapipe.readers.encoded import fidelity
from datapipe.readers.encoded.framing import MAX_PIXELS, NO_KEY, Empty, Framing, check_pixels

# Pillow's other plugins include some that run programs.
FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", "PPM")
_ORIENTATION = 0x0112
# libjpeg's other complaints, such as stray bytes between segments, are common in sound photographs.
_LOST_PIXELS = re.compile("premature end|bad huffman|bad arithmetic|instead of RST", re.IGNORECASE)
_SCRATCH_BYTES = 32 << 20
_AS_STORED = Framing()
_local = threading.local()


def decode_image(
    data: Any, framing: Framing = _AS_STORED, key: SampleKey = NO_KEY, empty: Empty = np.empty
) -> np.ndarray:
    """A contiguous HWC array from `empty`, in the depth that is stored. The content tells the format, not the name."""
    if data[:2] == b"\xff\xd8":
        try:
            if (image := _turbo(data, framing, key, empty)) is not None:
                return image
        except DataError:
            raise
        except ValueError as error:
            if _LOST_PIXELS.search(str(error)):
                raise
    return framing.apply(_pillow(data, framing.color), key, empty)


def jpeg_orientation(data: Any) -> int:
    """The EXIF orientation, from 1 (upright as stored) to 8."""
    start = 2
    while start + 4 <= len(data) and data[start] == 0xFF and data[start + 1] != 0xDA:
        stop = start + 2 + (data[start + 2] << 8 | data[start + 3])
        if data[start + 1] == 0xE1 and data[start + 4 : start + 10] == b"Exif\0\0":
            from PIL import Image

            exif = Image.Exif()
            try:
                exif.load(bytes(data[start + 4 : stop]))
                return exif_orientation(exif)
            except Exception:  # Viewers show a picture with broken tags as it is stored.
                return 1
        start = stop
    return 1


def exif_orientation(exif: Any) -> int:
    value = exif.get(_ORIENTATION)
    return int(value) if value in range(1, 9) else 1


def _upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation > 4:
        pixels = pixels.swapaxes(0, 1)
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def _turbo(data: Any, framing: Framing, key: SampleKey, empty: Empty) -> np.ndarray | None:
    import simplejpeg

    height, width, stored, _ = simplejpeg.decode_jpeg_header(data)
    check_pixels(height, width)
    if stored in ("CMYK", "YCCK"):
        return None
    gray = framing.color == "gray" or (stored == "Gray" and framing.color != "rgb")
    space, channels = ("GRAY", 1) if gray else ("RGB", 3)
    orientation = jpeg_orientation(data)
    if orientation == 1 and framing.crop is None and framing.resize is None:
        out = empty((height, width, channels), np.uint8)
        simplejpeg.decode_jpeg(data, space, buffer=out)
        return out
    pixels = simplejpeg.decode_jpeg(data, space, buffer=_scratch(height * width * channels))
    return framing.apply(pixels if orientation == 1 else _upright(pixels, orientation), key, empty)


def _scratch(size: int) -> np.ndarray:
    """This thread's buffer for a whole picture. Fresh pages would cost a fault each."""
    if size > _SCRATCH_BYTES:
        return np.empty(size, np.uint8)
    if len(getattr(_local, "scratch", ())) < size:
        _local.scratch = np.empty(size, np.uint8)
    return _local.scratch


def _pillow(data: Any, color: str) -> np.ndarray:
    from PIL import Image

    try:
        image: Any = Image.open(io.BytesIO(data), formats=FORMATS)
    except Image.DecompressionBombError as error:
        raise DataError(f"the picture is over the limit of {MAX_PIXELS:,} pixels. Cut it into tiles.") from error
    except Image.UnidentifiedImageError:
        fidelity.refuse_other_tiff(data)
        raise ValueError(f"it starts with {bytes(data[:12])!r}, and is no image that can be read") from None
    with image:
        check_pixels(image.height, image.width)
        fidelity.prepare(image, color)
        if image.format == "PNG" and image.mode in ("RGB", "RGBA") and data[24] == 16:
            pixels = _deep_colors(_deep_png(data, image.tile[0].args), color)
        elif (dtype := fidelity.stored_dtype(image)) is not None:
            pixels = np.asarray(image)[..., None].astype(dtype, copy=False)
        elif (levels := fidelity.stored_levels(image, color)) is not None:
            pixels = levels[..., None]
        else:
            mode = target_mode(image, color)
            if image.mode == "P" and mode != "P" and image.has_transparency_data:
                pixels = np.asarray(image.convert("RGBA").convert(mode))
            else:
                pixels = np.asarray(image if mode == image.mode else image.convert(mode))
            pixels = np.atleast_3d(pixels // 255 if image.mode == "1" and color == "labels" else pixels)
        # Pillow has turned a TIFF while loading it, and dropped the tag.
        return _upright(
            pixels, jpeg_orientation(data) if data[:2] == b"\xff\xd8" else exif_orientation(image.getexif())
        )


def target_mode(image: Any, color: str) -> str:
    if color in ("rgb", "gray"):
        return "RGB" if color == "rgb" else "L"
    if image.mode in ("L", "LA", "RGB", "RGBA") or (image.mode == "P" and color == "labels"):
        return image.mode
    return "L" if image.mode == "1" else "RGBA" if image.has_transparency_data else "RGB"


def _deep_png(data: Any, layout: str) -> np.ndarray:
    """A 16-bit PNG of several channels, of which Pillow keeps one byte: the one that `layout` says is high."""
    from PIL import Image

    def unpacked(layout: str) -> np.ndarray:
        with Image.open(io.BytesIO(data), formats=["PNG"]) as image:
            image.tile = [tile._replace(args=layout) for tile in image.tile]
            return np.asarray(image)

    if layout.startswith("LA"):
        return unpacked("RGBA").view(">u2").astype(np.uint16)
    return unpacked(layout).astype(np.uint16) << 8 | unpacked(layout.replace("16B", "16L"))


def _deep_colors(pixels: np.ndarray, color: str) -> np.ndarray:
    if color not in ("rgb", "gray"):
        return pixels
    if pixels.shape[2] == 2:
        return pixels[..., :1]
    if color == "rgb":
        return pixels[..., :3]
    return (pixels[..., :3] @ np.array([[0.299], [0.587], [0.114]])).round().astype(np.uint16)
