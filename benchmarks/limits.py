"""Bare loops: copy or decode the needed bytes into a fresh batch, with no framework and no guarantees."""

import mmap
import os
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import samples
from benchmarks.data import BLOCK, CHUNK_ROWS, CROP, GRID, INPUTS, POINT_WIDTHS, SERIES, WINDOWS
from benchmarks.samples import GRID_KEYS, POINT_KEYS, WELL_KEYS
from benchmarks.spec import CORES, Arrays, Contender, Job

Fill = Callable[[str, np.ndarray], Arrays]


def bare(fill: Fill, name: str = "limit", loops: int = CORES, **options: Any) -> dict[str, Contender]:
    """`fill` in a loop, on one thread and on several."""

    def loop(job: Job) -> Iterator[Arrays]:
        return (fill(job.path, indices) for indices in job.indices())

    return {name: Contender(loop, **options), f"{name}-threads": Contender(loop, loops=loops, **options)}


@cache
def _map(path: str) -> mmap.mmap:
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def mapped(path: str, dataset: Any) -> np.ndarray:
    """A contiguous h5py dataset as a view of its file's memory map."""
    return np.ndarray(dataset.shape, dataset.dtype, _map(path), dataset.id.get_offset())


@cache
def mapped_hdf5(path: str, keys: tuple[str, ...]) -> Arrays:
    return {key: mapped(path, dataset) for key, dataset in samples.hdf5_fields(path, keys).items()}


def whole_file(path: str) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, os.fstat(descriptor).st_size)
    finally:
        os.close(descriptor)


def _empty_clouds(count: int) -> Arrays:
    return {key: np.empty((count, BLOCK, width), np.float32) for key, width in POINT_WIDTHS.items()}


def _empty_windows(count: int, frames: Mapping[str, tuple[int, ...]]) -> Arrays:
    return {key: np.empty((count, INPUTS + 1, *shape), np.float32) for key, shape in frames.items()}


def _split_windows(batch: Arrays) -> Arrays:
    parts = {"input": slice(INPUTS), "target": slice(INPUTS, None)}
    return {f"{part}/{key.rpartition('/')[2]}": batch[key][:, steps] for key in batch for part, steps in parts.items()}


def gather(fields: samples.Fields, keys: tuple[str, ...], path: str, indices: np.ndarray) -> Arrays:
    return {key: array.take(indices, 0) for key, array in fields(path, keys).items()}


def tensorstore_grid(path: str, indices: np.ndarray) -> Arrays:
    reads = {key: array[indices].read() for key, array in samples.tensorstore_fields(path, GRID_KEYS).items()}
    return {key: read.result() for key, read in reads.items()}


def numcodecs_grid(path: str, indices: np.ndarray) -> Arrays:
    from numcodecs.zstd import decompress

    batch = {key: np.empty((len(indices), *GRID[1:]), np.float32) for key in GRID_KEYS}
    for key, out in batch.items():
        for index, slot in zip(indices.tolist(), out, strict=True):
            decompress(whole_file(f"{path}/{key}/c/{index}/0/0"), slot)
    return batch


def joined_grid(path: str, indices: np.ndarray) -> Arrays:
    """One call decodes a field's frames back to back."""
    from numcodecs.zstd import decompress

    batch = {key: np.empty((len(indices), *GRID[1:]), np.float32) for key in GRID_KEYS}
    for key, out in batch.items():
        decompress(b"".join(whole_file(f"{path}/{key}/c/{index}/0/0") for index in indices.tolist()), out)
    return batch


def mapped_blocks(path: str, indices: np.ndarray) -> Arrays:
    batch = _empty_clouds(len(indices))
    for slot, index in enumerate(indices.tolist()):
        rows = samples.random_block()
        for key, array in mapped_hdf5(f"{path}/{index:05}.h5", POINT_KEYS).items():
            batch[key][slot] = array[rows]
    return batch


def mapped_uniform(path: str, indices: np.ndarray) -> Arrays:
    batch = _empty_clouds(len(indices))
    for slot, index in enumerate(indices.tolist()):
        rows = samples.random_rows()
        for key, array in mapped_hdf5(f"{path}/{index:05}.h5", POINT_KEYS).items():
            array.take(rows, 0, batch[key][slot], "clip")
    return batch


def tensorstore_blocks(path: str, indices: np.ndarray) -> Arrays:
    import tensorstore

    batch, copies = _empty_clouds(len(indices)), []
    for slot, index in enumerate(indices.tolist()):
        rows = samples.random_block()
        for key, array in samples.tensorstore_fields(f"{path}/{index:05}.zarr", POINT_KEYS).items():
            out = tensorstore.array(batch[key][slot], copy=False, write=True)
            copies.append(out.write(array[rows].translate_to[0]))
    for copy in copies:
        copy.result()
    return batch


def numcodecs_blocks(path: str, indices: np.ndarray) -> Arrays:
    from numcodecs.zstd import decompress

    batch = _empty_clouds(len(indices))
    for slot, index in enumerate(indices.tolist()):
        rows = samples.random_block()
        for first in range(rows.start - rows.start % CHUNK_ROWS, rows.stop, CHUNK_ROWS):
            start, stop = max(first, rows.start), min(first + CHUNK_ROWS, rows.stop)
            for key, width in POINT_WIDTHS.items():
                packed = whole_file(f"{path}/{index:05}.zarr/{key}/c/{first // CHUNK_ROWS}/0")
                out = batch[key][slot, start - rows.start : stop - rows.start]
                if len(out) == CHUNK_ROWS:
                    decompress(packed, out)
                else:
                    chunk = np.frombuffer(decompress(packed), np.float32).reshape(-1, width)
                    out[:] = chunk[start - first : stop - first]
    return batch


@cache
def _frames(path: str) -> dict[tuple[int, int], memoryview]:
    chunks: list[Any] = []
    samples.hdf5_fields(path, ("u",))["u"].id.chunk_iter(chunks.append)
    return {c.chunk_offset[:2]: memoryview(_map(path))[c.byte_offset : c.byte_offset + c.size] for c in chunks}


def deflate_windows(path: str, indices: np.ndarray) -> Arrays:
    import deflate

    batch, frames = _empty_windows(len(indices), {"u": SERIES[2:]}), _frames(path)
    for index, window in zip(indices.tolist(), batch["u"], strict=True):
        run, start = divmod(index, WINDOWS)
        for step, frame in enumerate(window, start):
            planes = np.frombuffer(deflate.zlib_decompress(frames[run, step], frame.nbytes), np.uint8).reshape(4, -1)
            # Undo the byte shuffle in whole words, which NumPy vectorises; a strided byte copy it does not.
            words = frame.reshape(-1).view("<u4")
            words[:] = planes[3]
            for plane in planes[2::-1]:
                words <<= 8
                words |= plane
    return _split_windows(batch)


def mapped_windows(path: str, indices: np.ndarray) -> Arrays:
    fields = mapped_hdf5(f"{path}/waves.hdf5", WELL_KEYS)
    batch = _empty_windows(len(indices), {key: array.shape[2:] for key, array in fields.items()})
    for slot, index in enumerate(indices.tolist()):
        run, start = divmod(index, WINDOWS)
        for key, array in fields.items():
            batch[key][slot] = array[run, start : start + INPUTS + 1]
    return _split_windows(batch)


def dali_jpeg(job: Job) -> Iterator[Arrays]:
    """DALI's own tar reader, and a decoder that skips what the crop leaves out."""
    from nvidia.dali import Pipeline, fn

    tars = sorted(map(str, Path(job.path).glob("*.tar")))
    pipeline = Pipeline(batch_size=job.batch, num_threads=CORES, device_id=None)
    with pipeline:
        jpegs = fn.readers.webdataset(paths=tars, ext=["jpg"], random_shuffle=True)
        x, y = fn.random.uniform(range=(0, 1)), fn.random.uniform(range=(0, 1))
        pipeline.set_outputs(fn.decoders.image_crop(jpegs, crop=(CROP, CROP), crop_pos_x=x, crop_pos_y=y))
    while True:
        yield {"jpg": np.from_dlpack(pipeline.run()[0].as_tensor())}


mapped_grid = partial(gather, mapped_hdf5, GRID_KEYS)
mapped_npy = partial(gather, samples.npy_fields, ("u",))
