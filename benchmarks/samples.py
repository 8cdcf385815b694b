"""Read one sample as a careful user would: with the format's own library, and handles kept open in each process."""

import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import h5py
import numpy as np
import zarr

from benchmarks.data import BLOCK, CROP, GRID, INPUTS, POINT_WIDTHS, POINTS, WELL_CHANNELS, WINDOWS
from benchmarks.spec import Arrays

Load = Callable[[str, int], Arrays]
Fields = Callable[[str, tuple[str, ...]], Mapping[str, Any]]
GRID_KEYS, POINT_KEYS, WELL_KEYS = ("u", "v"), tuple(POINT_WIDTHS), tuple(WELL_CHANNELS)
MEAN, STD, NOISE = 0.25, 0.7, 0.1
REQUESTS_IN_FLIGHT = 256

_rng = np.random.default_rng()


@dataclass
class Samples:
    """A map-style data set for torch, Grain and SPDL."""

    load: Load
    path: str
    length: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Arrays:
        return self.load(self.path, int(index))


@cache
def hdf5_fields(path: str, keys: tuple[str, ...]) -> dict[str, Any]:
    file = h5py.File(path, "r")
    return {key: file[key] for key in keys}


@cache
def zarr_fields(path: str, keys: tuple[str, ...]) -> dict[str, Any]:
    group = zarr.open_group(path, mode="r")
    return {key: group[key] for key in keys}


@cache
def netcdf_fields(path: str, keys: tuple[str, ...]) -> dict[str, Any]:
    import netCDF4

    file = netCDF4.Dataset(path)
    file.set_always_mask(False)
    return {key: file[key] for key in keys}


@cache
def npy_fields(path: str, keys: tuple[str, ...]) -> Arrays:
    return {key: np.asarray(np.load(f"{path}/{key}.npy", mmap_mode="r")) for key in keys}


@cache
def tensorstore_fields(path: str, keys: tuple[str, ...]) -> dict[str, Any]:
    import tensorstore

    context = tensorstore.Context({"http_request_concurrency": {"limit": REQUESTS_IN_FLIGHT}})
    url = path if "://" in path else f"file://{path}"
    driver = "zarr" if zarr.open_group(path, mode="r").metadata.zarr_format == 2 else "zarr3"
    specs = {key: {"driver": driver, "kvstore": f"{url}/{key}/"} for key in keys}
    return {key: tensorstore.open(spec, read=True, context=context).result() for key, spec in specs.items()}


def row(fields: Fields, path: str, index: int) -> Arrays:
    return {key: array[index] for key, array in fields(path, GRID_KEYS).items()}


def tensorstore_row(path: str, index: int) -> Arrays:
    reads = {key: array[index].read() for key, array in tensorstore_fields(path, GRID_KEYS).items()}
    return {key: read.result() for key, read in reads.items()}


def packed_row(path: str, index: int) -> Arrays:
    """Unpack by hand over h5py, which spares netCDF4's masked arrays."""
    sample = {}
    for key, raw in row(hdf5_fields, path, index).items():
        scale, offset, fill = _packing(path, key)
        sample[key] = raw * scale + offset
        sample[key][raw == fill] = np.nan
    return sample


@cache
def _packing(path: str, key: str) -> list[Any]:
    attributes = hdf5_fields(path, GRID_KEYS)[key].attrs
    return [attributes[name][0] for name in ("scale_factor", "add_offset", "_FillValue")]


def npy_row(path: str, index: int) -> Arrays:
    return {"u": npy_fields(path, ("u",))["u"][index]}


def npz_file(path: str, index: int) -> Arrays:
    with np.load(f"{path}/{index:05}.npz") as file:
        return {key: file[key] for key in GRID_KEYS}


def hdf5_file(path: str, index: int) -> Arrays:
    with h5py.File(f"{path}/{index:05}.h5", "r") as file:
        return {key: file[key][()] for key in GRID_KEYS}


def transformed_row(path: str, index: int) -> Arrays:
    sample = {key: (value - MEAN) / STD for key, value in row(hdf5_fields, path, index).items()}
    sample["u"] += NOISE * _rng.standard_normal(GRID[1:], dtype=np.float32)
    return sample


def heavy_row(path: str, index: int) -> Arrays:
    """A row that costs a millisecond or two of pure Python."""
    sum(step * step for step in range(30_000))
    return {key: array[index].copy() for key, array in npy_fields(path, GRID_KEYS).items()}


def raw_row(record: bytes) -> Arrays:
    return dict(zip(GRID_KEYS, np.frombuffer(record, np.float32).reshape(2, *GRID[1:]), strict=True))


def random_block() -> slice:
    start = random.randrange(POINTS - BLOCK + 1)
    return slice(start, start + BLOCK)


def random_rows() -> np.ndarray:
    return np.sort(np.random.default_rng().choice(POINTS, BLOCK, replace=False, shuffle=False))


def block(fields: Fields, suffix: str, path: str, index: int) -> Arrays:
    rows = random_block()
    return {key: array[rows] for key, array in fields(f"{path}/{index:05}.{suffix}", POINT_KEYS).items()}


def tensorstore_block(path: str, index: int) -> Arrays:
    rows, fields = random_block(), tensorstore_fields(f"{path}/{index:05}.zarr", POINT_KEYS)
    reads = {key: array[rows].read() for key, array in fields.items()}
    return {key: read.result() for key, read in reads.items()}


def uniform(path: str, index: int) -> Arrays:
    # Reading a whole field is far faster than giving h5py a list of 50,000 rows.
    rows = random_rows()
    return {key: array[()].take(rows, 0) for key, array in hdf5_fields(f"{path}/{index:05}.h5", POINT_KEYS).items()}


def window(fields: Mapping[str, Any], index: int) -> Arrays:
    run, start = divmod(index, WINDOWS)
    sample = {}
    for key, array in fields.items():
        frames, name = array[run, start : start + INPUTS + 1], key.rpartition("/")[2]
        sample[f"input/{name}"], sample[f"target/{name}"] = frames[:INPUTS], frames[INPUTS:]
    return sample


def series_window(path: str, index: int) -> Arrays:
    return window(hdf5_fields(path, ("u",)), index)


def well_window(path: str, index: int) -> Arrays:
    return window(hdf5_fields(f"{path}/waves.hdf5", WELL_KEYS), index)


def crop_jpeg(file: Any) -> Arrays:
    from PIL import Image

    with Image.open(file) as image:
        left, top = (random.randrange(size - CROP + 1) for size in image.size)
        return {"jpg": np.asarray(image.crop((left, top, left + CROP, top + CROP)))}


def jpeg_file(path: str, index: int) -> Arrays:
    return crop_jpeg(f"{path}/waves/{index:05}.jpg")
