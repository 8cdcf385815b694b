"""Pictures that hold measurements or labels keep their numbers."""

import struct
import tarfile
import zlib

import numpy as np
import pytest
from format_checks import arrays, same

import datapipe as dp
from datapipe.readers import FileReader, TarReader
from datapipe.readers.encoded.framing import NO_KEY, Framing
from datapipe.readers.encoded.headers import header_of
from datapipe.readers.encoded.images import decode_image
from datapipe.readers.encoded.media import Clip


def tiff(pixels, order="<", deflated=False, planar=False, photometric=1, bits=None):
    """`pixels` is (height, width, bands). With fewer `bits` than 8, they are packed already."""
    height, width, count = pixels.shape
    planes = np.moveaxis(pixels, -1, 0) if planar else [pixels]
    strips = [plane.astype(pixels.dtype.newbyteorder(order)).tobytes() for plane in planes]
    strips = [zlib.compress(strip) if deflated else strip for strip in strips]
    tags = {
        256: [width * (8 // bits if bits else 1)],
        257: [height],
        258: [bits or 8 * pixels.itemsize] * count,
        259: [8 if deflated else 1],
        262: [photometric],
        273: np.cumsum([8, *map(len, strips[:-1])]).tolist(),
        277: [count],
        278: [height],
        279: list(map(len, strips)),
        284: [1 + planar],
        338: [0] * (count - (3 if photometric == 2 else 1)),
        339: ["uif".index(pixels.dtype.kind) + 1] * count,
    }
    body, entries = b"".join(strips), []
    for tag, values in tags.items():
        packed = struct.pack(f"{order}{len(values)}H", *values)
        if len(packed) > 4:
            packed, body = struct.pack(f"{order}I", 8 + len(body)), body + packed
        if values:
            entries.append(struct.pack(f"{order}HHI4s", tag, 3, len(values), packed))
    head = struct.pack(f"{order}2sHI", b"II" if order == "<" else b"MM", 42, 8 + len(body))
    return head + body + struct.pack(f"{order}H", len(entries)) + b"".join(entries) + bytes(4)


def header(data, color="keep"):
    return header_of(data, "image", Framing(color), Clip(), NO_KEY)


@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize("deflated", [False, True])
@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "i4", "f4"])
def test_a_grey_tiff_keeps_its_numbers_however_it_is_stored(dtype, order, deflated, planar):
    pixels = np.arange(-6, 6).astype(dtype).reshape(3, 4, 1)
    data = tiff(pixels, order, deflated, planar)
    same(decode_image(data, Framing("keep")), pixels)
    assert header(data).dtype == pixels.dtype.name


@pytest.mark.parametrize(("dtype", "ends"), [("i1", [-100, 100]), ("u4", [2**31 - 100, 2**31 + 100])])
def test_a_resize_does_not_wrap_around(dtype, ends):
    resized = decode_image(tiff(np.array(ends, dtype).reshape(1, 2, 1)), Framing(resize=(1, 1)))
    same(resized, np.full((1, 1, 1), sum(ends) // 2, dtype))


@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize(("dtype", "bands", "photometric"), [("u2", 4, 1), ("u1", 2, 1), ("f4", 3, 1), ("u1", 4, 2)])
def test_no_band_is_dropped_unasked(dtype, bands, photometric, planar):
    data = tiff(np.ones((3, 4, bands), dtype), deflated=True, planar=planar, photometric=photometric)
    with pytest.raises(dp.DataError, match=f"TIFF .* {bands} band"):
        decode_image(data, Framing("keep"))


def test_rgb_is_the_first_three_bands_of_a_colour_tiff():
    pixels = np.arange(48, dtype="u1").reshape(3, 4, 4)
    same(decode_image(tiff(pixels, photometric=2)), pixels[..., :3])


def test_a_tiff_of_doubles_is_not_called_damaged():
    with pytest.raises(dp.DataError, match=r"float64.*Save it as npy\.$"):
        decode_image(tiff(np.ones((2, 2, 1))))


def png(bits, row):
    chunks = [(b"IHDR", struct.pack(">IIB4x", 4, 1, bits)), (b"IDAT", zlib.compress(b"\0" + row)), (b"IEND", b"")]
    packed = [struct.pack(">I", len(b)) + kind + b + struct.pack(">I", zlib.crc32(kind + b)) for kind, b in chunks]
    return b"\x89PNG\r\n\x1a\n" + b"".join(packed)


def row(*values):
    return np.array(values, "u1").reshape(1, -1, 1)


ZERO_TO_THREE = {
    "pgm": b"P5 4 1 5\n\0\1\2\3",
    "text pgm": b"P2 4 1 3\n0 1 2 3\n",
    "ppm": b"P6 4 1 100\n\0\0\0\1\1\1\2\2\2\3\3\3",
    "text ppm": b"P3 4 1 3\n0 0 0 1 1 1 2 2 2 3 3 3\n",
    "2-bit png": png(2, b"\x1b"),
    "4-bit png": png(4, b"\x01\x23"),
    "2-bit tiff": tiff(row(0x1B), bits=2),
    "4-bit tiff, white at 0": tiff(row(0x01, 0x23), bits=4, photometric=0),
    "tiff, white at 0": tiff(row(0, 1, 2, 3), photometric=0),
}


@pytest.mark.parametrize("color", ["keep", "labels"])
@pytest.mark.parametrize("kind", ZERO_TO_THREE)
def test_levels_are_neither_stretched_nor_inverted_when_the_stored_ones_are_asked_for(kind, color):
    same(decode_image(ZERO_TO_THREE[kind], Framing(color))[..., :1], row(0, 1, 2, 3))
    assert "rescaled" in header(ZERO_TO_THREE[kind], color).variant  # So DALI leaves it to this decoder.


def test_a_shallow_picture_in_rgb_has_its_brightness():
    assert decode_image(ZERO_TO_THREE["text pgm"])[0, :, 0].tolist() == [0, 85, 170, 255]


@pytest.mark.parametrize("data", [b"P5 2 1 4095\n\0\1\x0f\xff", b"P2 2 1 4095\n1 4095\n"])
def test_twelve_bit_counts_are_kept_in_loose_files_and_in_tars(tmp_path, data):
    (tmp_path / "a.pgm").write_bytes(data)
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.add(tmp_path / "a.pgm", "a.pgm")
    for reader, name in [(FileReader([tmp_path / "a.pgm"]), "image"), (TarReader(tmp_path / "a.tar"), "pgm")]:
        same(arrays(reader)[name], np.array([[[1], [4095]]], "u2"))


def test_a_cut_pgm_is_an_error():
    with pytest.raises((OSError, ValueError), match=r"truncated|not enough"):
        decode_image(ZERO_TO_THREE["pgm"][:-1], Framing("labels"))
