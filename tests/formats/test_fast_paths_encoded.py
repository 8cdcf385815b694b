"""The decoders and indexes that bypass a format's own library give what that library gives."""

import io
import shutil
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import zarr
from example_runs import write_well
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from servers import WebServer
from test_fast_paths import DTYPES, write_zarr

import datapipe as dp
from datapipe.readers import FileReader, TarReader, WellReader, ZarrReader


@given(data=st.data(), size=st.tuples(st.integers(8, 50), st.integers(8, 50)), format=st.sampled_from(["jpeg", "png"]))
def test_a_cropped_picture_equals_pillows(data, size, format):
    pixels = np.random.default_rng(size).integers(0, 256, (*size, 3), np.uint8)
    exif = Image.Exif()
    exif[0x0112] = data.draw(st.integers(1, 8))
    options = {"subsampling": data.draw(st.integers(0, 2)), "progressive": data.draw(st.booleans())}
    side = data.draw(st.integers(1, min(size)))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"a.{format}")
        Image.fromarray(pixels).convert(data.draw(st.sampled_from(["RGB", "L"]))).save(path, exif=exif, **options)
        with Image.open(path) as image:
            whole = np.asarray(ImageOps.exif_transpose(image).convert("RGB"))
        (batch,) = dp.DataLoader(FileReader(folder, crop=dp.Crop(side, mode="center")), num_workers=0)
    top, left = ((length - side) // 2 for length in whole.shape[:2])
    np.testing.assert_array_equal(batch["image"][0].numpy(), whole[top : top + side, left : left + side])


@given(
    members=st.dictionaries(st.text("abé_", min_size=1, max_size=120), st.integers(1, 1500), min_size=1, max_size=8),
    format=st.sampled_from([tarfile.PAX_FORMAT, tarfile.GNU_FORMAT]),
)
def test_members_found_through_the_tar_index_equal_tarfiles(members, format):
    with tempfile.TemporaryDirectory() as folder:
        with tarfile.open(path := Path(folder, "a.tar"), "w", format=format) as tar:
            for name, size in members.items():
                (info := tarfile.TarInfo(f"{name}.bin")).size = size
                tar.addfile(info, io.BytesIO(np.random.default_rng(size).bytes(size)))
        with tarfile.open(path) as tar:
            wanted = {info.name: tar.extractfile(info).read() for info in tar}
        loader = dp.DataLoader(TarReader(path), shuffle=True, collate_metadata=True, num_workers=0)
        assert {f"{about['__key__']}.bin": batch["bin"].numpy().tobytes() for batch, (about,) in loader} == wanted


@settings(max_examples=15)
@given(data=st.data(), shape=st.lists(st.integers(1, 6), min_size=2, max_size=3), dtype=st.sampled_from(DTYPES))
def test_zipped_and_served_zarr_equal_zarrs_values(data, shape, dtype):
    values = np.random.default_rng(shape).integers(0, 100, shape).astype(dtype)
    chunks = tuple(data.draw(st.integers(1, length)) for length in shape)
    with tempfile.TemporaryDirectory() as folder, WebServer(Path(folder)) as server:
        path, _ = write_zarr(data.draw, Path(folder, "a"), values, chunks, data.draw(st.integers(0, shape[0])))
        wanted = zarr.open_array(path, mode="r")[...]
        for source in shutil.make_archive(str(path), "zip", path), f"{server.url}/a.zarr":
            (batch,) = dp.DataLoader(ZarrReader(source, sample_axis=0), shape[0], num_workers=0)
            np.testing.assert_array_equal(batch["data"].numpy(), wanted)


@given(shape=st.tuples(st.integers(1, 3), st.integers(4, 7), st.integers(1, 5), st.integers(1, 5)), data=st.data())
def test_the_wells_windows_equal_slices_of_what_was_stored(shape, data):
    inputs, size = data.draw(st.integers(1, 3)), data.draw(st.integers(1, 4))
    velocity = np.random.default_rng(shape).random((*shape, 2), np.float32)
    wanted = np.stack([run[start : start + inputs + 1] for run in velocity for start in range(shape[1] - inputs)])
    with tempfile.TemporaryDirectory() as folder:
        write_well(path := Path(folder, "a.hdf5"), velocity[..., 0], velocity)
        batches = list(dp.DataLoader(WellReader(path, time_window={"inputs": inputs}), size, num_workers=0))
    for part, steps in ("input", slice(inputs)), ("target", slice(inputs, None)):
        np.testing.assert_array_equal(np.concatenate([batch[part, "velocity"] for batch in batches]), wanted[:, steps])
