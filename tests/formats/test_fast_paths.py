"""The whole-batch path, the per-sample path and each format's own library all give the same values."""

import os
import shutil
import tempfile
import warnings
from pathlib import Path

import h5py
import hdf5plugin
import numcodecs
import numpy as np
import pytest
import safetensors.numpy
import torch
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from toys import whole_batch
from zarr import codecs

import datapipe as dp
from datapipe.arrays.stored.codecs import Codec
from datapipe.arrays.stored.contiguous import ContiguousArray
from datapipe.base.field_names import flatten, nest, nest_checked
from datapipe.base.rng import SampleKey
from datapipe.readers import open_reader
from datapipe.readers.hdf5.reader import open_hdf5
from datapipe.storage.local import LocalBlob, LocalLocation

hdf5plugin.register(force=True)  # netCDF4's own plugins can't write through h5py.

DTYPES = ["?", "u1", "<i2", ">u2", ">i4", "<u8", "<f2", "<f4", ">f4", ">f8", "<c8", ">c16"]
HDF5_FILTERS = [
    {},
    {"compression": "gzip"},
    {"compression": "gzip", "shuffle": True},
    {"shuffle": True},
    {"compression": "lzf"},
    {"compression": "gzip", "fletcher32": True},
    dict(hdf5plugin.Zstd()),
    dict(hdf5plugin.Blosc()),
    dict(hdf5plugin.LZ4()),
]


def write_hdf5(draw, path, values, chunks, written):
    options = draw(st.none() | st.sampled_from(HDF5_FILTERS))
    options = {} if options is None else {"chunks": chunks, **options}
    with h5py.File(path.with_suffix(".h5"), "w", userblock_size=draw(st.sampled_from([0, 512]))) as file:
        dataset = file.create_dataset("data", values.shape, values.dtype, fillvalue=values.dtype.type(1), **options)
        if written:
            dataset[:written] = values[:written]
    with h5py.File(path.with_suffix(".h5")) as file:
        return path.with_suffix(".h5"), file["data"][...]


def write_zarr(draw, path, values, chunks, written):
    def pick(*choices):
        return draw(st.sampled_from(choices))

    if pick(2, 3) == 2:
        options = {
            "zarr_format": 2,
            "compressors": pick(
                None, numcodecs.Blosc(), numcodecs.Zstd(), numcodecs.Zlib(), numcodecs.GZip(), numcodecs.LZ4()
            ),
            "filters": pick(None, [numcodecs.Shuffle(values.dtype.itemsize)]),
            "order": pick("C", "F"),
            "chunk_key_encoding": {"name": "v2", "separator": pick(".", "/")},
        }
    else:
        zstd, crc = codecs.ZstdCodec(checksum=True), codecs.Crc32cCodec()
        options = {
            "compressors": pick(None, zstd, codecs.GzipCodec(), codecs.BloscCodec(), [zstd, crc], [crc, zstd]),
            "filters": pick(None, [codecs.TransposeCodec(order=draw(st.permutations(range(values.ndim))))]),
            "serializer": codecs.BytesCodec(endian=pick("little", "big")),
            "shards": pick(
                None, *({"shape": [2 * n for n in chunks], "index_location": at} for at in ("start", "end"))
            ),
            "chunk_key_encoding": {"name": pick("default", "v2"), "separator": pick(".", "/")},
        }
        values = values.astype(values.dtype.newbyteorder("="))
    path = path.with_suffix(".zarr")
    array = zarr.create_array(
        path, shape=values.shape, dtype=values.dtype, chunks=chunks, fill_value=values.dtype.type(1), **options
    )
    if written:
        array[:written] = values[:written]
    return path, zarr.open_array(path, mode="r")[...]


def write_numpy(draw, path, values, chunks, written):
    values = np.asarray(values, order=draw(st.sampled_from("CF")))
    save = draw(st.sampled_from([np.save, np.savez, np.savez_compressed]))
    if save is np.save:
        save(path.with_suffix(".npy"), values)
        return path.with_suffix(".npy"), np.load(path.with_suffix(".npy"))
    save(path.with_suffix(".npz"), data=values)
    return path.with_suffix(".npz"), np.load(path.with_suffix(".npz"))["data"]


@st.composite
def readings(draw, shape):
    """Reader options for arrays of this shape."""
    axes = draw(st.just(range(len(shape))) | st.permutations(range(len(shape))))
    sample_axis = axes[0] if draw(st.booleans()) else None
    left = [axis for axis in axes if axis != sample_axis]
    options = {"sample_axis": sample_axis}
    if left and shape[left[0]] > 1 and draw(st.booleans()):
        options["time_window"] = {"inputs": draw(st.integers(1, shape[left[0]] - 1)), "axis": left.pop(0)}
    frame = [shape[axis] for axis in sorted(left)]
    cut = draw(st.permutations(range(len(frame))))
    if cut and draw(st.booleans()):
        axis = cut.pop()
        group = {"n_points": draw(st.integers(1, frame[axis])), "method": draw(st.sampled_from(["uniform", "block"]))}
        options["coordinated_subsampling"] = group | {"target_keys": ["data"], "axis": axis}
    if cut and draw(st.booleans()):
        options["crop"] = {"size": [draw(st.integers(1, frame[axis])) for axis in cut], "axes": cut, "periodic": True}
    return options


def expected(reader, stored, options, key):
    """The sample, cut from the library's values with plain NumPy."""
    metadata = reader._read_keyed(key)[1]
    values, axes = stored[metadata["source_file"]], [options["sample_axis"], options.get("time_window", {}).get("axis")]
    outer = [axis for axis in axes if axis is not None]
    values = np.moveaxis(values, outer, range(len(outer)))
    values = values if axes[0] is None else values[metadata["source_index"], ...]
    timed, cuts = axes[1] is not None, {}
    for group in reader._subsampling_groups:
        cuts[group.axis] = group.rows(values.shape[timed + group.axis], key, 0)
    for number, axis in enumerate(crop.axes if (crop := reader._catalog.reading.crop) else ()):
        cuts[axis] = crop.rows(number, values.shape[timed + axis], key)
    for axis, rows in cuts.items():
        values = values.take(rows if isinstance(rows, np.ndarray) else np.r_[tuple(rows)], timed + axis)
    if not timed:
        return {"data": values}
    values, inputs = values[metadata["time_index"] :], options["time_window"]["inputs"]
    return {"input/data": values[:inputs], "target/data": values[inputs : inputs + 1]}


@pytest.mark.parametrize("write", [write_hdf5, write_zarr, write_numpy])
@settings(max_examples=150)
@given(data=st.data())
def test_batches_and_samples_equal_the_librarys_values(write, data):
    shape = data.draw(st.lists(st.integers(1, 6), min_size=1, max_size=4))
    frames = st.integers(0, len(shape)).map(lambda depth: (1,) * depth + tuple(shape[depth:]))
    chunks = data.draw(frames | st.tuples(*(st.integers(1, length) for length in shape)))
    dtype, options = np.dtype(data.draw(st.sampled_from(DTYPES))), data.draw(readings(shape))
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        stored = {}
        for file in range(data.draw(st.integers(1, 2))):
            values = np.random.default_rng(file).integers(0, 2 if dtype.kind == "b" else 250, shape)
            values = (values * (1 + 2j) if dtype.kind == "c" else values).astype(dtype)
            written = data.draw(st.just(shape[0]) | st.integers(0, shape[0]))
            path, stored[str(path)] = write(data.draw, Path(folder, str(file)), values, chunks, written)
        with open_reader(list(stored), **options) as reader:
            indices = data.draw(st.lists(st.integers(0, len(reader) - 1), min_size=1, max_size=5))
            keys = [SampleKey(0, 0, index, place) for place, index in enumerate(indices)]
            batch = flatten(whole_batch(reader, keys))
            for place, key in enumerate(keys):
                sample, wanted = flatten(reader._read_keyed(key)[0]), expected(reader, stored, options, key)
                assert sample.keys() == batch.keys() == wanted.keys()
                for name, values in wanted.items():
                    for found in (sample[name], batch[name][place]):
                        np.testing.assert_array_equal(
                            found.numpy(), values.astype(dtype.newbyteorder("=")), strict=True
                        )


@given(width=st.sampled_from([2, 4, 8, 16]), count=st.integers(1, 3000), seed=st.integers(0, 9))
def test_unshuffling_equals_numcodecs(width, count, seed):
    values = np.random.default_rng(seed).integers(0, 256, width * count, np.uint8)
    shuffled = numcodecs.Shuffle(width).encode(values).tobytes()
    np.testing.assert_array_equal(Codec(None, width).decode(shuffled, len(values)), values)


@settings(max_examples=30)
@given(rows=st.lists(st.integers(0, 11), min_size=1, max_size=12), width=st.integers(1, 600), checksum=st.booleans())
def test_zstd_chunks_decoded_together_equal_zarrs(rows, width, checksum):
    with tempfile.TemporaryDirectory() as folder:
        values = np.random.default_rng(width).integers(0, 9, (12, width)).astype("f4")
        values[3] = 0  # A chunk that is left unwritten.
        compressor = codecs.ZstdCodec(checksum=checksum)
        array = zarr.create_array(f"{folder}/a.zarr", data=values, chunks=(1, width), compressors=compressor)
        batch = batch_of(open_reader(f"{folder}/a.zarr"), rows)
        np.testing.assert_array_equal(batch["data"], array[...][rows])


def test_a_truncated_zstd_chunk_that_swallows_the_next_is_noticed():
    noise, zeros = (numcodecs.Zstd().encode(raw) for raw in (np.random.default_rng(0).bytes(512), bytes(512)))
    rows = np.empty((2, 512), np.uint8)
    assert Codec("zstd").decode_rows([noise, zeros], rows)
    assert not Codec("zstd").decode_rows([noise[: -len(zeros)], zeros], rows)


@settings(max_examples=40)
@given(st.lists(st.tuples(*[st.booleans()] * 4), min_size=2, max_size=5))
def test_hdf5_files_of_one_size_are_each_read_as_h5py_reads_them(files):
    with tempfile.TemporaryDirectory() as folder:
        for number, (integers, swapped, wide, other_note) in enumerate(files):
            with h5py.File(f"{folder}/{number}.h5", "w") as file:
                for name in "vu" if swapped else "uv":
                    values = np.arange(6, dtype="i4" if integers else "f4") + number + ord(name)
                    file[name] = values.reshape((2, 3) if wide else (3, 2))
                file["u"].attrs["note"] = "abc" if other_note else "xyz"
        for data, metadata in open_reader(folder):
            with h5py.File(metadata["source_file"]) as file:
                assert metadata["u@note"] == file["u"].attrs["note"]
                for name in "uv":
                    np.testing.assert_array_equal(data[name].numpy(), file[name][...], strict=True)


def test_h5py_opens_only_the_first_of_files_that_differ_in_their_values_alone(tmp_path, monkeypatch):
    for number in range(5):
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            file["u"] = np.full(7, number)
    reader = open_reader(tmp_path)
    monkeypatch.setattr(h5py, "File", None)
    assert [data["u"].tolist() for data, _ in reader] == [[number] * 7 for number in range(5)]


def write_ones(folder, **dtypes):
    for name, dtype in dtypes.items():
        with h5py.File(folder / f"{name}.h5", "w") as file:
            file["u"] = np.ones(11, dtype)
    return [folder / f"{name}.h5" for name in dtypes]


def values_of(path):
    return open_hdf5(LocalLocation(str(path))).arrays["u"].load().tolist()


def test_a_link_that_every_file_has_to_the_first_gives_the_values_of_the_first(tmp_path):
    for number in range(3):
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            file["u"] = [number]
            file["initial"] = h5py.ExternalLink("0.h5", "/u")
    assert [(data["u"].item(), data["initial"].item()) for data, _ in open_reader(tmp_path)] == [(0, 0), (1, 0), (2, 0)]


def test_an_outdated_h5py_handle_on_one_file_does_not_spoil_its_twins(tmp_path):
    old, new = write_ones(tmp_path, old="i4", new="f4")
    with h5py.File(old) as file:
        assert file["u"].dtype == "i4"
        shutil.copyfile(new, old)
        values_of(old)
    assert values_of(new) == [1] * 11


@pytest.mark.skipif(os.name == "nt", reason="An open file can't be replaced.")
def test_a_file_that_is_replaced_while_it_is_opened_does_not_spoil_its_twins(tmp_path, monkeypatch):
    other, old, twin, new = write_ones(tmp_path, other="u4", old="f4", twin="f4", new="i4")
    values_of(other)
    with monkeypatch.context() as patch:
        patch.setattr(h5py, "File", lambda *arguments, real=h5py.File: os.replace(new, old) or real(*arguments))
        open_hdf5(LocalLocation(str(old)))
    assert values_of(twin) == [1] * 11


def batch_of(reader, indices):
    return whole_batch(reader, [SampleKey(0, 0, index) for index in indices])


@pytest.mark.parametrize("write", [write_hdf5, write_zarr, write_numpy])
@settings(max_examples=25)
@given(data=st.data())
def test_large_rows_from_files_of_unequal_length_equal_the_librarys(write, data):
    # Around the sizes at which rows are copied, chunk files are read and chunks are decoded in another way.
    width = data.draw(st.sampled_from([8191, 8192, 16384, 16385]))
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        stored = {}
        for file, rows in enumerate(data.draw(st.lists(st.integers(1, 3), min_size=1, max_size=3))):
            values = np.random.default_rng(file).random((rows, width), "f4")
            path, stored[str(path)] = write(data.draw, Path(folder, str(file)), values, (1, width), rows)
        values = np.concatenate(list(stored.values()))
        indices = data.draw(st.lists(st.integers(0, len(values) - 1), min_size=1, max_size=6))
        with open_reader(list(stored), sample_axis=0) as reader:
            np.testing.assert_array_equal(batch_of(reader, indices)["data"], values[indices])


@settings(max_examples=60)
@given(data=st.data())
def test_blocks_of_mapped_rows_equal_numpys(data):
    # Up to 10 files, which is past the number of copies that are planned at once.
    lengths = data.draw(st.lists(st.integers(1, 9), min_size=1, max_size=3)) * data.draw(st.sampled_from([1, 10]))
    dtype, width = np.dtype(data.draw(st.sampled_from(DTYPES[1:]))), data.draw(st.sampled_from([(), (3,)]))
    sample_axis, wanted = data.draw(st.sampled_from([None, 0])), data.draw(st.integers(1, 7))
    group = {"n_points": wanted, "n_blocks": data.draw(st.integers(1, wanted)), "method": "block", "if_short": "pad"}
    options = {"sample_axis": sample_axis, "coordinated_subsampling": group | {"target_keys": ["data"]}}
    with tempfile.TemporaryDirectory() as folder:
        stored = {}
        for file, length in enumerate(lengths[:10]):
            shape = (length, *width) if sample_axis is None else (2, length, *width)
            stored[f"{folder}/{file}.npy"] = np.random.default_rng(file).integers(1, 250, shape).astype(dtype)
            np.save(f"{folder}/{file}.npy", stored[f"{folder}/{file}.npy"])
        with open_reader(list(stored), **options) as reader:
            order = data.draw(st.permutations([*range(len(reader)), 0]))[: data.draw(st.sampled_from([2, 21]))]
            keys = [SampleKey(0, 0, index, place) for place, index in enumerate(order)]
            batch = whole_batch(reader, keys)
            for key, found, mask in zip(keys, batch["data"].numpy(), batch["data_mask"].numpy(), strict=True):
                np.testing.assert_array_equal(found[mask], expected(reader, stored, options, key)["data"])
                assert not found[~mask].any()


class Unmapped(LocalBlob):
    """Read by ranges, as a URL is."""

    def mapped(self):
        return None


@settings(max_examples=60)
@given(data=st.data())
def test_an_array_read_by_ranges_equals_numpys(data):
    shape = data.draw(st.permutations([data.draw(st.sampled_from([1, 70, 1500, 4097])), 3, 2]))
    dtype, offset = np.dtype(data.draw(st.sampled_from(["u1", "<f4", ">i4", "<c16"]))), data.draw(st.integers(0, 9))
    values = np.random.default_rng(0).integers(0, 250, shape).astype(dtype)
    ends = [sorted(data.draw(st.sets(st.integers(0, length), min_size=2, max_size=2))) for length in shape]
    selection = [slice(*pair) for pair in ends]
    if (axis := data.draw(st.none() | st.integers(0, 2))) is not None:
        selection[axis] = np.array(sorted(data.draw(st.sets(st.integers(0, shape[axis] - 1), min_size=1))))
    depth = data.draw(st.integers(1, 2))
    slabs = values.reshape(-1, *shape[depth:])
    picks = np.array(data.draw(st.lists(st.integers(0, len(slabs) - 1), min_size=1, max_size=4)))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "raw").write_bytes(bytes(offset) + values.tobytes())
        blob = Unmapped(LocalLocation(f"{folder}/raw"))
        array = ContiguousArray(blob, offset, shape, dtype)
        array.read(tuple(selection), selected := np.empty(values[tuple(selection)].shape, array.dtype))
        array.gather(depth, picks, gathered := np.empty(slabs[picks].shape, array.dtype), None)
        blob.close()
    np.testing.assert_array_equal(selected, values[tuple(selection)])
    np.testing.assert_array_equal(gathered, slabs[picks])


@settings(max_examples=30)
@given(data=st.data())
def test_batches_drawn_across_shards_equal_safetensors(data):
    kinds = st.tuples(st.sampled_from(["u1", "i2", "f4", "f8"]), st.sampled_from([(), (3,), (16,), (5, 64), (1024,)]))
    rng, fields = np.random.default_rng(0), enumerate(data.draw(st.lists(kinds, min_size=1, max_size=3)))
    arrays = {f"f{number}": rng.integers(0, 250, (11, *shape)).astype(dtype) for number, (dtype, shape) in fields}
    with tempfile.TemporaryDirectory() as folder:
        np.savez(f"{folder}/a.npz", **arrays)
        with open_reader(f"{folder}/a.npz", sample_axis=0) as source:
            dp.write_shards(source, f"{folder}/shards", samples_per_shard=data.draw(st.integers(2, 11)))
        shards = [safetensors.numpy.load_file(path) for path in sorted(Path(folder).glob("shards/*.safetensors"))]
        with open_reader(f"{folder}/shards") as reader:
            draws = data.draw(st.lists(st.lists(st.integers(0, 10), min_size=1, max_size=8), min_size=2, max_size=3))
            batches = [batch_of(reader, indices) for indices in draws]
        for name in arrays:
            stored = np.concatenate([shard[f"values/{name}"] for shard in shards])
            for indices, batch in zip(draws, batches, strict=True):
                np.testing.assert_array_equal(batch[name].numpy(), stored[indices], strict=True)


@given(names=st.sets(st.sampled_from(["a", "b", "g/a", "g/b", "g/h/a", "k/a"])), size=st.sampled_from([(), (1,), (3,)]))
def test_unchecked_nesting_equals_tensordicts(names, size):
    def described(node):
        if isinstance(node, torch.Tensor):
            return node.tolist()
        children = [(name, described(child)) for name, child in node.items()]
        return type(node), node.batch_size, node.device, node.names, node.is_locked, children

    flat = {name: torch.full((*size, 2), number) for number, name in enumerate(sorted(names))}
    assert described(nest_checked(flat, size)) == described(nest(flat, size))
