"""A small data set for each kind of file that datapipe parses itself, and the check that damaging one must pass."""

import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import contract_readers as contract
import h5py
import numcodecs
import numpy as np
import zarr
from toys import run, write_hdf5

import datapipe as dp


class Case(NamedTuple):
    path: Path
    file: Path
    guarded: bool
    """Whether a checksum or the structure reveals any change within the first `parsed_bytes` after `start`."""
    parsed_bytes: int = sys.maxsize
    start: int = 0


def load(path):
    with warnings.catch_warnings(action="ignore"), dp.DataLoader(path, 4, num_workers=0) as loader:
        return run(loader)


def check_damage(case, damage, values_are_guarded):
    sound, wanted = case.file.read_bytes(), load(case.path)
    try:
        case.file.write_bytes(sound[: case.start] + damage(sound[case.start :]))
        found = load(case.path)
    except (dp.DataError, dp.SampleError, FileNotFoundError) as error:
        assert str(case.path) in str(error)
    else:
        assert found == wanted or not values_are_guarded
    finally:
        case.file.write_bytes(sound)


def zarr_case(file, guarded, **options):
    def build(folder):
        zarr.create_array(folder / "a.zarr", data=contract.POINT_VALUES, chunks=(4, 12, 3), **options)
        return Case(folder / "a.zarr", folder / "a.zarr" / file, guarded)

    return build


def npy(folder):
    np.save(folder / "a.npy", contract.POINT_VALUES)
    return Case(folder / "a.npy", folder / "a.npy", False, 128)


def hdf5_chunk(folder):
    path = write_hdf5(
        folder / "a.h5", {"x": contract.POINT_VALUES}, chunks=(11, 12, 3), compression="gzip", shuffle=True
    )
    with h5py.File(path) as file:
        chunk = file["x"].id.get_chunk_info(0)
    return Case(path, path, True, chunk.size, chunk.byte_offset)


def whole(build, guarded, parsed_bytes=sys.maxsize):
    return lambda folder: Case(path := build(folder), path, guarded, parsed_bytes)


def within(build, pattern, guarded, parsed_bytes=sys.maxsize):
    return lambda folder: Case(path := build(folder), min(path.glob(pattern)), guarded, parsed_bytes)


CASES = {
    "npy-header": npy,
    "npz": whole(contract.npz, False),
    "npz-compressed": whole(lambda folder: contract.npz(folder, np.savez_compressed), True, 300),
    "hdf5-gzip-chunk": hdf5_chunk,
    "zarr-metadata": zarr_case("zarr.json", False),
    "zarr-zstd-chunk": zarr_case("c/1/0/0", True, compressors=zarr.codecs.ZstdCodec(checksum=True)),
    "zarr-gzip-chunk": zarr_case("c/1/0/0", True, compressors=zarr.codecs.GzipCodec()),
    "zarr-blosc-chunk": zarr_case("1.0.0", False, zarr_format=2, compressors=numcodecs.Blosc()),
    "zarr-shard": zarr_case("c/0/0/0", True, shards=(8, 12, 3), compressors=zarr.codecs.Crc32cCodec()),
    "netcdf-classic": whole(lambda folder: contract.netcdf(folder, "NETCDF3_CLASSIC"), False, 200),
    "mat": whole(contract.mat, False, 400),
    "shard-index": within(contract.shards, "shards.json", False),
    "shard-header": within(contract.shards, "*.safetensors", True, 136),
    "tar": within(contract.tars, "*.tar", True, 512),
    "mds-index": within(contract.mds, "index.json", False),
    "mds-shard": within(contract.mds, "*.zstd", False),
}
