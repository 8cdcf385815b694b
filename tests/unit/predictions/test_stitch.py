"""`stitch` gives back the domain that the tiles were cut from."""

import numpy as np
import pytest
import torch
import xarray as xr
from weather_files import saved

import datapipe as dp
from datapipe.readers import open_reader


def tiled(tmp_path, values, size, **options):
    np.save(tmp_path / "u.npy", values)
    return open_reader(tmp_path / "u.npy", crop=dp.Crop(size, mode="tiles", **options))


def loaded(reader, size=None, **options):
    with dp.DataLoader(reader, size or len(reader), collate_metadata=True, num_workers=0, **options) as loader:
        return next(iter(loader))


@pytest.mark.parametrize("seed", range(12))
def test_shuffled_tiles_give_back_the_domain_exactly(tmp_path, seed):
    rng = np.random.default_rng(seed)
    values = (rng.normal(0, 100, (1, *rng.integers(2, 9, 3)))).astype(rng.choice(["f2", "f4", "f8", "i8", "c8", "?"]))
    axes = rng.permutation(3)[: rng.integers(1, 4)].tolist()
    size = [int(rng.integers(2, values.shape[axis + 1] + 1)) for axis in axes]
    overlap, periodic = [int(rng.integers(own)) for own in size], [bool(rng.integers(2)) for _ in size]
    reader = tiled(tmp_path, values, size, axes=axes, overlap=overlap, periodic=periodic)
    batch, metadata = loaded(reader, shuffle=True)
    torch.testing.assert_close(dp.stitch(batch, metadata, reader)["data"], torch.from_numpy(values[0]), rtol=0, atol=0)


def test_weights_fall_linearly_over_the_overlap_and_pass_gradients(tmp_path):
    reader = tiled(tmp_path, np.zeros((1, 9)), [6], overlap=3)
    tiles = torch.tensor([[0.0] * 6, [4.0] * 6], requires_grad=True)
    whole = dp.stitch(tiles, loaded(reader)[1], reader)
    assert whole.tolist() == [0, 0, 0, 1, 2, 3, 4, 4, 4]
    whole.sum().backward()
    assert tiles.grad.tolist() == [[1, 1, 1, 0.75, 0.5, 0.25], [0.25, 0.5, 0.75, 1, 1, 1]]


def test_a_last_tile_that_moves_back_shares_its_cells_equally_without_overlap(tmp_path):
    reader = tiled(tmp_path, np.zeros((1, 6)), [4])
    assert dp.stitch(torch.tensor([[0.0] * 4, [2.0] * 4]), loaded(reader)[1], reader).tolist() == [0, 0, 1, 1, 2, 2]


def test_each_grid_is_joined_in_its_own_cells_and_a_tensor_may_have_any_channels(tmp_path):
    rng, time = np.random.default_rng(0), {"time": xr.date_range("2020", periods=2)}
    lo = xr.Dataset({"u": (("time", "lat", "lon"), rng.random((2, 3, 4)))}, time)
    hi = xr.Dataset({"u": (("time", "y", "x"), rng.random((2, 12, 16)))}, time | {"x": np.arange(16.0)})
    crop = dp.Crop((8, 8), axes=["y", "x"], mode="tiles", overlap=4, coarser={"lo": 4})
    paths = {"lo": saved(lo, tmp_path / "lo.nc"), "hi": saved(hi, tmp_path / "hi.nc")}
    reader = open_reader(paths, align="time", crop=crop, dates=True)
    batch, metadata = loaded(reader, 6)
    whole = dp.stitch(batch, metadata, reader)
    np.testing.assert_array_equal(whole["lo", "u"], lo.u[0])
    np.testing.assert_array_equal(whole["hi", "x"], hi.x)
    assert whole["date"] == batch["date"][0]
    for part, source in [("lo", lo), ("hi", hi)]:
        three = dp.stitch(batch[part, "u"][:, None].expand(-1, 3, -1, -1), metadata, reader)
        np.testing.assert_array_equal(three, np.stack([source.u[0]] * 3))


def test_the_tiles_of_all_ranks_are_joined_without_their_padding(tmp_path):
    reader = tiled(tmp_path, np.arange(9.0)[None], [3])
    (one, first), (other, second) = (loaded(reader, 2, rank=rank, world_size=2) for rank in range(2))
    tiles, metadata = torch.cat([one, other])["data"], first + second
    tiles[[entry["padding"] for entry in metadata].index(True)] = -1
    assert dp.stitch(tiles, metadata, reader).tolist() == list(range(9))


@pytest.mark.parametrize(
    ("places", "message"),
    [
        ([0, 2], r"the 3 tiles of one domain, and those at \[3\] are absent"),
        ([0, 1, 5], "are absent"),
        ([0, 1, 1, 2], r"the tile at \[3\], is there twice"),
        ([0, 1, 2, 3, 4, 5], "joins the 3 tiles of one sample, and these are those of 2"),
    ],
)
def test_anything_but_each_tile_of_one_sample_is_refused(tmp_path, places, message):
    reader = tiled(tmp_path, np.zeros((2, 9)), [3])
    batch, metadata = loaded(reader)
    with pytest.raises(dp.DataError, match=message):
        dp.stitch(batch[places], [metadata[place] for place in places], reader)


def test_another_crop_or_an_unclear_shape_is_refused(tmp_path):
    reader = tiled(tmp_path, np.zeros((1, 8, 2)), [4])
    batch, metadata = loaded(reader)
    for shape, message in [((2, 5, 2), "in no way"), ((2, 4, 4), "in several ways")]:
        with pytest.raises(dp.DataError, match=message):
            dp.stitch(torch.zeros(shape), metadata, reader)
    for crop, message in [({"mode": "tiles", "overlap": 1}, r"starts at \[4\] in the metadata"), ({}, "mode=.tiles")]:
        with pytest.raises(dp.DataError, match=message):
            other = open_reader(tmp_path / "u.npy", crop={"size": [4], **crop})
            dp.stitch(batch[: len(other)], metadata[: len(other)], other)
