"""One data set in every format. A reader joins the contract suite with one line in `READERS`."""

import numpy as np
import zarr
from toys import write_hdf5

import datapipe as dp
from datapipe import readers

SIZE, POINTS = 11, 12
IDS = np.arange(SIZE)
POINT_VALUES = (IDS[:, None, None] * 1000 + np.arange(POINTS)[:, None] * 10 + np.arange(3)).astype(np.float32)
ARRAYS = {"id": IDS.reshape(SIZE, 1), "x": POINT_VALUES}


def sample(index):
    return {name: values[index] for name, values in ARRAYS.items()}


def subsampled(key="x", **group):
    return {"coordinated_subsampling": {"n_points": 5, "target_keys": [key], **group}}


class TwoMethods(dp.Reader):
    def __len__(self):
        return SIZE

    def _load_sample(self, index):
        return sample(index)


def hdf5_files(folder):
    for index in IDS:
        write_hdf5(folder / f"run_{index}.h5", sample(index))
    return folder


def hdf5_parts(folder):
    for number, rows in enumerate([slice(0, 2), slice(2, 9), slice(9, SIZE)]):
        write_hdf5(folder / f"part_{number}.h5", sample(rows), compression="gzip", shuffle=True)
    return folder


def zarr_store(folder, zarr_format=3, shard=None):
    group = zarr.open_group(folder / "data.zarr", mode="w", zarr_format=zarr_format)
    for name, values in ARRAYS.items():
        shards = shard and (shard, *values.shape[1:])
        group.create_array(name, data=values, chunks=(1, *values.shape[1:]), shards=shards)
    return folder / "data.zarr"


def npz(folder, save=np.savez):
    save(folder / "data.npz", **ARRAYS)
    return folder / "data.npz"


def npy_pair(folder):
    for name, values in ARRAYS.items():
        np.save(folder / f"{name}.npy", values)
    return {name: folder / f"{name}.npy" for name in ARRAYS}


def shards(folder):
    return dp.write_shards(TwoMethods(), folder, samples_per_shard=3)


# Each takes an empty folder, and gives a reader of ARRAYS with "x" subsampled; or that reader and its names for the fields.
READERS = {
    "custom": lambda folder: TwoMethods(**subsampled()),
    "hdf5": lambda folder: readers.HDF5Reader(write_hdf5(folder / "data.h5", ARRAYS), **subsampled()),
    "hdf5-files": lambda folder: readers.HDF5Reader(hdf5_files(folder), **subsampled()),
    "hdf5-gzip-parts": lambda folder: readers.HDF5Reader(hdf5_parts(folder), sample_axis=0, **subsampled()),
    "zarr-v2": lambda folder: readers.ZarrReader(zarr_store(folder, zarr_format=2), **subsampled()),
    "zarr-sharded": lambda folder: readers.ZarrReader(zarr_store(folder, shard=4), **subsampled()),
    "npz": lambda folder: readers.NumpyReader(npz(folder, np.savez_compressed), **subsampled()),
    "npy-joined": lambda folder: readers.open_reader(npy_pair(folder), **subsampled()),
    "shards": lambda folder: readers.TensorShardsReader(shards(folder), **subsampled()),
}
