import io
import struct
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

import datapipe as dp
from datapipe.base.rng import SampleKey
from datapipe.readers.encoded.decoding import decode
from datapipe.readers.encoded.framing import Framing
from datapipe.readers.encoded.images import decode_image


def noise(*shape, dtype=np.uint8):
    return np.random.default_rng(0).integers(0, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, format, **options)
    return file.getvalue()


def png16(pixels, color_type, shape=None):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    height, width = shape or pixels.shape[:2]
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 16, color_type, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


@pytest.mark.parametrize(
    ("format", "mode"),
    [("JPEG", mode) for mode in ("RGB", "L", "CMYK")]
    + [("PNG", mode) for mode in ("RGB", "L", "LA", "P", "RGBA", "1")]
    + [("WEBP", "RGB"), ("BMP", "RGB"), ("GIF", "P"), ("TIFF", "CMYK"), ("PPM", "RGB"), ("PPM", "1")],
)
def test_every_eight_bit_image_is_the_rgb_that_pillow_gives(format, mode):
    data = encoded(Image.fromarray(noise(21, 34, 3)).convert(mode), format)
    image = decode(data, "JPG")  # The content tells the format.
    assert image.dtype == np.uint8 and image.flags.c_contiguous and image.flags.writeable
    np.testing.assert_allclose(image, np.asarray(Image.open(io.BytesIO(data)).convert("RGB")), atol=1)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_images_are_turned_upright(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encoded(noise(16, 24, 3), format, exif=exif)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    assert upright.shape[0] == (24 if orientation > 4 else 16)
    np.testing.assert_allclose(decode_image(data), upright, atol=1)


@pytest.mark.parametrize(("channels", "color_type", "by_default"), [(1, 0, 1), (2, 4, 1), (3, 2, 3), (4, 6, 3)])
def test_sixteen_bit_png_keeps_every_bit(channels, color_type, by_default):
    pixels = noise(5, 7, channels, dtype=np.uint16)
    data = png16(pixels, color_type)
    np.testing.assert_array_equal(decode_image(data, Framing("keep")), pixels, strict=True)
    np.testing.assert_array_equal(decode_image(data), pixels[..., :by_default], strict=True)
    assert decode_image(data, Framing(resize=10)).dtype == np.uint16


@pytest.mark.parametrize("dtype", [np.uint16, np.int32, np.float32])
def test_deep_tiff_keeps_its_dtype(dtype):
    pixels = np.arange(0, 60000, 5000).reshape(3, 4).astype(dtype)
    np.testing.assert_array_equal(decode(encoded(pixels, "TIFF"), "tif"), pixels[..., None], strict=True)


def test_what_would_lose_pages_or_bits_is_refused():
    page = Image.new("L", (4, 4))
    with pytest.raises(dp.DataError, match="2 pages"):
        decode(encoded(page, "TIFF", save_all=True, append_images=[page]), "tif")
    with pytest.raises(dp.DataError, match="over 8 bits"):
        decode(b"P6 1 1 65535\n" + bytes(6), "ppm")


def test_label_maps_keep_their_palette_indices_through_a_resize():
    mask = Image.fromarray(np.array([[0, 9], [9, 0]], np.uint8))
    mask.putpalette(list(range(30)))
    labels = decode_image(encoded(mask), Framing("labels", 4))
    assert labels[..., 0].tolist() == [[0, 0, 9, 9]] * 2 + [[9, 9, 0, 0]] * 2


@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 24), st.none() | st.integers(1, 40), st.integers(0, 99))
def test_a_crop_is_a_patch_of_the_resized_image(height, width, size, resize, sample):
    pixels, key = noise(height, width, 3), SampleKey(0, 0, sample)
    framing = Framing(resize=resize, crop=dp.Crop((size, size)))
    (rows, columns), (top, left), _ = framing.place(height, width, key)
    assert min(rows, columns) == max(size, resize or min(height, width))
    whole = np.asarray(Image.fromarray(pixels).resize((columns, rows), Image.Resampling.BILINEAR))
    patch = decode_image(encoded(pixels), framing, key)
    np.testing.assert_allclose(patch, whole[top : top + size, left : left + size], atol=2)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "BMP", "TIFF"])
@pytest.mark.parametrize("share", [0, 0.02, 0.5, 0.95])
@pytest.mark.filterwarnings("ignore")
def test_a_truncated_image_is_an_error(format, share):
    data = encoded(noise(64, 64, 3), format)
    with pytest.raises(dp.DataError, match="truncated"):
        decode(data[: int(len(data) * share)], "png")


def test_a_jpeg_with_a_hole_is_an_error_and_one_with_stray_bytes_is_not():
    data = encoded(noise(64, 64, 3), "JPEG")
    with pytest.raises(dp.DataError, match="premature end"):
        decode(data[:1000] + data[-2:], "jpg")
    stray = data.replace(b"\xff\xda", b"\1\2\3\xff\xda", 1)
    np.testing.assert_allclose(decode(stray, "jpg"), decode(data, "jpg"), atol=1)


def test_an_image_past_the_pixel_limit_is_refused_from_its_header():
    jpeg = encoded(noise(8, 8, 3), "JPEG").replace(b"\x08\0\x08\0\x08", b"\x08" + struct.pack(">HH", 60000, 60000))
    for data in jpeg, png16(noise(1, 1, 1, dtype=np.uint16), 0, (60000, 60000)):
        with pytest.raises(dp.DataError, match="150,000,000 pixels"):
            decode(data, "png")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("dtype", "scale"), [(np.uint8, 255), (np.uint16, 65535)])
def test_gpu_normalize_follows_the_formula_in_either_layout(device, dtype, scale):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    pixels, mean, std = noise(2, 5, 6, 3, dtype=dtype), [0.4, 0.5, 0.6], [0.1, 0.2, 0.3]
    expected = ((pixels / scale - mean) / std).transpose(0, 3, 1, 2)
    for images in torch.from_numpy(pixels), torch.from_numpy(pixels).permute(0, 3, 1, 2):
        result = dp.gpu_normalize(images, device, mean=mean, std=std)
        assert result.dtype == torch.float32 and result.is_contiguous() and result.device.type == device
        np.testing.assert_allclose(result.cpu(), expected, atol=1e-5)


def test_gpu_normalize_leaves_float_input_unchanged():
    images = torch.ones(1, 8, 8)
    assert dp.gpu_normalize(images, mean=3, std=2, dtype=torch.float16).unique().tolist() == [-1]
    assert images.unique().tolist() == [1]


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((3, 8, 3), {}, "either layout"),
        ((8, 8, 1), {"mean": [0.5] * 3}, "with 3 channels"),
        ((8, 8, 3), {"mean": 127}, "scale=1"),
        ((8, 8, 3), {"std": 0}, "positive"),
    ],
)
def test_gpu_normalize_refuses_what_it_would_have_to_guess(shape, options, message):
    with pytest.raises(dp.DataError, match=message):
        dp.gpu_normalize(torch.zeros(shape, dtype=torch.uint8), **{"mean": 0.5, "std": 0.5} | options)
