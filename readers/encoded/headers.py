"""What an encoded file's header says, for a backend that brings decoders of its own.

Such decoders pass over faults that ours refuse, so the same limits and checks for truncation are made here.
"""

import io
from typing import Any, NamedTuple

import numpy as np

from datapipe.base.limits import check_decoded_size
from datapipe.base.rng import SampleKey
from datapipe.readers.encoded import fidelity, images, media
from datapipe.readers.encoded.framing import Framing, Placement, check_pixels
from datapipe.readers.numpy import read_header

_MODES = {"L": 1, "P": 1, "LA": 2, "RGB": 3, "RGBA": 4}
_BT601, _FULL_RANGE = (2, 5, 6), 2  # FFmpeg's numbers. Video that names no colour space counts as BT.601.


class Header(NamedTuple):
    format: str
    """Such as "JPEG", "FLAC" or "vp9"."""
    variant: str = ""
    """How the values are stored, such as "RGBA" or "yuv420p"."""
    dtype: str = "uint8"
    channels: int = 0
    """Of the decoded picture. For an array, its number of axes."""
    size: tuple[int, int] = (0, 0)
    """The upright picture's height and width."""
    placement: Placement | None = None
    frames: range | None = None
    rate: int | None = None


def header_of(data: Any, kind: str, framing: Framing, clip: media.Clip, key: SampleKey) -> Header:
    if kind == "image":
        return _jpeg(data, framing, key) if data[:2] == b"\xff\xd8" else _image(data, framing, key)
    if kind == "video":
        return _video(data, framing, clip, key)
    if kind == "audio":
        with media.open_audio(data) as file:
            return Header(file.format, dtype="float32", rate=file.samplerate)
    if kind == "npy":
        array = read_header(lambda length: bytes(data[:length]))
        array.check_size(len(data), "the array")
        plain = data[6] == 1 and not array.fortran and array.dtype.isnative
        return Header("npy", "plain" if plain else "other", array.dtype.name, len(array.shape))
    return Header("bytes")


def _jpeg(data: Any, framing: Framing, key: SampleKey) -> Header:
    import simplejpeg

    height, width, stored, _ = simplejpeg.decode_jpeg_header(data, strict=False)
    check_pixels(height, width)
    if data[-2:] != b"\xff\xd9":
        images.decode_image(data)  # Cut short, or padded? A decoder that stops below the crop would never know.
    if images.jpeg_orientation(data) > 4:
        height, width = width, height
    gray = framing.color == "gray" or (stored == "Gray" and framing.color != "rgb")
    return Header("JPEG", stored, "uint8", 1 if gray else 3, (height, width), framing.place(height, width, key))


def _image(data: Any, framing: Framing, key: SampleKey) -> Header:
    from PIL import Image

    image: Any
    with Image.open(io.BytesIO(data), formats=images.FORMATS) as image:
        check_pixels(image.height, image.width)
        needs_care = fidelity.prepare(image, framing.color)
        variant, dtype, channels = image.mode, "uint8", _MODES[images.target_mode(image, framing.color)]
        if (stored := fidelity.stored_dtype(image)) is not None:
            dtype, channels = stored.name, 1
        elif image.format == "PNG" and data[24] == 16:
            variant, dtype = image.tile[0].args, "uint16"
        if needs_care:
            variant += ", as text or rescaled" if image.format == "PPM" else ", signed, rescaled or with more bands"
        if getattr(image, "is_animated", False):
            variant += ", animated"
        # A PNG's own getexif decodes the picture, in case the tags come after it.
        untagged = image.format == "PNG" and b"eXIf" not in bytes(data)
        if images.exif_orientation(Image.Image.getexif(image) if untagged else image.getexif()) != 1:
            variant += ", turned"
        size = image.height, image.width
        return Header(image.format, variant, dtype, channels, size, framing.place(*size, key))


def _video(data: Any, framing: Framing, clip: media.Clip, key: SampleKey) -> Header:
    frames = clip.frames(len(media.frame_times(data)), key)
    with media.open_video(data) as container:
        stream = container.streams.video[0]
        stream.codec_context.thread_count = 1
        first = next(container.decode(stream))  # Only a frame tells the rotation.
        codec, size = stream.codec_context.codec.canonical_name, (first.height, first.width)
        variant = first.format.name + ", turned" * bool(first.rotation)
        if first.colorspace not in _BT601:
            variant += ", with colours other than BT.601's"
        if first.color_range == _FULL_RANGE and not variant.startswith("yuvj"):
            variant += ", full range"
    check_decoded_size(len(frames) * int(np.prod(size)) * 3, f"{len(frames)} frames (see sequence_length)")
    return Header(codec, variant, "uint8", 1 if framing.color == "gray" else 3, size, framing.place(*size, key), frames)
