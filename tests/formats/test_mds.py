import io
import json
import pickle
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis.extra import numpy as arrays
from mds_files import write_mds
from PIL import Image
from real_data import DATA, expected

import datapipe as dp
from datapipe.base.errors import DataError
from datapipe.readers import MDSReader, open_reader
from datapipe.readers.mds.columns import encoding_named
from datapipe.readers.mds.shards import MDSShard
from datapipe.storage.handles import DECODED

COMPRESSIONS = [None, "zstd:7", "gz", "bz2"]


def numbered(folder, first=0, count=20, **options):
    """Sample i has id i and the name "n<i>"."""
    samples = [{"id": struct.pack("<q", i), "name": f"n{i}".encode()} for i in range(first, first + count)]
    return write_mds(folder, {"id": ("int", 8), "name": ("str", None)}, samples, **options)


def one(folder, encoding, data, **options):
    return MDSReader(write_mds(folder / "set", {"x": (encoding, None)}, [{"x": data}]), **options)[0]


def ids(reader):
    return [int(data["id"]) for data, _ in reader]


def edit_index(folder, change):
    index = json.loads((folder / "index.json").read_text())
    change(index)
    (folder / "index.json").write_text(json.dumps(index))


def picture(format, size=(5, 4)):
    file = io.BytesIO()
    Image.new("RGB", size, (0, 0, 0) if format == "JPEG" else (1, 2, 3)).save(file, format)
    return file.getvalue()


@pytest.mark.parametrize("entry", expected("mds"))
def test_real_data_set_has_the_reference_counts_and_columns(entry):
    reader = open_reader(DATA / entry["path"])
    reader.verify()
    assert (len(reader), len(reader._block_sizes)) == (entry["samples"], entry["shards"])
    assert reader.field_names == [name for name, encoding in entry["columns"].items() if encoding != "str"]
    with dp.DataLoader(reader, 512, collate_metadata=True) as loader:
        batches = list(loader)
    assert sum(len(batch) for batch, _ in batches) == entry["samples"]
    batch, metadata = batches[-1]
    for name, encoding in entry["columns"].items():
        found = type(metadata[0][name]).__name__ if encoding == "str" else batch[name].numpy().dtype.name
        assert found == {"int": "int64"}.get(encoding, encoding.rpartition(":")[2])


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_samples_and_their_text_come_in_order(tmp_path, compression):
    reader = open_reader(numbered(tmp_path / "set", compression=compression, hashes=["sha1"]))
    assert (ids(reader), reader.field_names, reader._block_sizes.tolist()) == (list(range(20)), ["id"], [8, 8, 4])
    metadata = reader[9][1]
    assert (metadata["name"], metadata["source_index"], metadata["index"]) == ("n9", 1, 9)
    assert metadata["source_filename"].startswith("shard.00001.mds")
    with dp.DataLoader(reader, 6, shuffle=True, collate_metadata=True) as loader:
        for batch, metadata in loader:
            assert [f"n{i}" for i in batch["id"].tolist()] == [entry["name"] for entry in metadata]


@pytest.mark.parametrize(
    ("encoding", "data", "value"),
    [
        ("float16", b"\x00\x3e", np.float16(1.5)),
        ("uint64", b"\xff" * 8, np.uint64(2**64 - 1)),
        ("bytes", b"ab", np.uint8([97, 98])),
        ("bytes", b"", np.uint8([])),
        ("ndarray:int16:2,1", b"\xff\xff\x02\x00", np.int16([[-1], [2]])),
        ("ndarray:uint8", b"\x08\x01\x02\x07\x09", np.uint8([[7, 9]])),
        ("ndarray", b"\x09\x05\x2c\x01" + b"\xff" * 300, np.int8([-1] * 300)),
        ("png", picture("PNG"), np.full((4, 5, 3), (1, 2, 3), np.uint8)),
        ("jpeg", picture("JPEG"), np.zeros((4, 5, 3), np.uint8)),
        ("pil", struct.pack("<3I", 2, 1, 3) + b"RGB" + bytes(range(6)), np.uint8([[[0, 1, 2], [3, 4, 5]]])),
        (
            "list[png]",
            struct.pack("<3I", 0, 1, len(picture("PNG"))) + picture("PNG"),
            np.full((1, 4, 5, 3), (1, 2, 3), "u1"),
        ),
        ("jpeg_array", struct.pack("<2I", 1, len(picture("JPEG"))) + picture("JPEG"), np.zeros((1, 4, 5, 3), np.uint8)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_numbers_and_images_keep_their_values_and_dtype(tmp_path, encoding, data, value):
    np.testing.assert_array_equal(one(tmp_path, encoding, data)[0]["x"].numpy(), value, strict=True)


@given(
    arrays.arrays(arrays.floating_dtypes(endianness="<") | arrays.integer_dtypes(endianness="<"), arrays.array_shapes())
)
def test_any_self_describing_array_is_read_bit_for_bit(array):
    head = bytes([8 * array.itemsize + "uif".index(array.dtype.kind), 4 * array.ndim + 2])
    found = encoding_named("ndarray").decode(head + np.uint32(array.shape).tobytes() + array.tobytes())
    assert (found.shape, found.dtype, found.tobytes()) == (array.shape, array.dtype, array.tobytes())


@pytest.mark.parametrize(
    ("encoding", "data", "value"),
    [
        ("str", "é".encode(), "é"),
        ("json", b'{"a": [1, null]}', {"a": [1, None]}),
        ("str_int", b"1" + b"0" * 30, 10**30),
        ("str_float", b"0.1", 0.1),
        ("str_decimal", b"1.10", "1.10"),
    ],
)
def test_text_goes_to_the_metadata(tmp_path, encoding, data, value):
    sample, metadata = one(tmp_path, encoding, data)
    assert (list(sample.keys()), metadata["x"]) == ([], value)


def test_a_text_column_named_index_is_not_lost(tmp_path):
    metadata = MDSReader(write_mds(tmp_path / "set", {"index": ("str", None)}, [{"index": b"a"}]))[0][1]
    assert (metadata["index"], metadata["column/index"]) == (0, "a")


def test_images_of_mixed_sizes_batch_once_cropped(tmp_path):
    samples = [{"x": picture("PNG", (side, 9))} for side in (3, 8, 20)]
    reader = MDSReader(write_mds(tmp_path / "set", {"x": ("png", None)}, samples), crop=4, color="gray")
    assert next(iter(dp.DataLoader(reader, 3, num_workers=0)))["x"].shape == (3, 4, 4, 1)


def test_ragged_arrays_reach_a_collate_fn_and_can_be_subsampled(tmp_path):
    samples = [{"x": bytes([4, size, *range(size)])} for size in (3, 5)]
    folder = write_mds(tmp_path / "set", {"x": ("ndarray:uint8", None)}, samples)
    loader = dp.DataLoader(folder, 2, num_workers=0, collate_fn=lambda pairs: [len(data["x"]) for data, _ in pairs])
    assert list(loader) == [[3, 5]]
    assert len(MDSReader(folder, coordinated_subsampling={"n_points": 2, "target_keys": ["x"]})[1][0]["x"]) == 2


def test_a_pickled_column_is_never_loaded(tmp_path):
    samples = [{"a": b"\x01", "obj": pickle.dumps({})}]
    folder = write_mds(tmp_path / "set", {"a": ("uint8", 1), "obj": ("pkl", None)}, samples)
    with pytest.warns(UserWarning, match="'obj' holds pickled"):
        data, metadata = MDSReader(folder)[0]
    assert (data.to_dict(), "obj" in metadata) == ({"a": 1}, False)
    with pytest.raises(DataError, match="'obj' holds pickled"):
        MDSReader(folder, fields=["obj"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fields": ["idd"]}, "Did you mean 'id'"),
        ({"fields": []}, "empty"),
        ({"feilds": []}, "'fields'"),
        ({"crop": 3}, "crop applies"),
    ],
)
def test_a_wrong_option_is_an_error(tmp_path, options, message):
    with pytest.raises(DataError, match=message):
        MDSReader(numbered(tmp_path / "set"), **options)


def test_parts_are_joined_with_or_without_a_merged_index(tmp_path):
    shards = []
    for part, first, compression in [("part_2", 0, None), ("part_10", 20, "zstd")]:
        index = json.loads((numbered(tmp_path / part, first, compression=compression) / "index.json").read_text())
        for file in (shard[key] for shard in index["shards"] for key in ("raw_data", "zip_data") if shard[key]):
            file["basename"] = f"{part}/{file['basename']}"
        shards += index["shards"]
    assert ids(MDSReader(tmp_path)) == ids(MDSReader(f"{tmp_path}/part_*")) == list(range(40))
    (tmp_path / "part_2" / "index.json").unlink()
    with pytest.raises(DataError, match=r"part_2: there is no index\.json"):
        MDSReader(tmp_path)
    (tmp_path / "index.json").write_text(json.dumps({"version": 2, "shards": shards}))
    assert ids(MDSReader(tmp_path)) == list(range(40))


def test_parts_must_agree_on_the_columns_that_are_loaded(tmp_path):
    parts = [numbered(tmp_path / "a", count=1), write_mds(tmp_path / "b", {"id": ("int", 8)}, [{"id": bytes(8)}])]
    with pytest.raises(DataError, match=r"disagree on column 'name' \(str in .*absent in"):
        MDSReader(parts)
    assert ids(MDSReader(parts, fields=["id"])) == [0, 0]


@pytest.mark.parametrize("name", ["../shard.00000.mds", "/shard.00000.mds", "a/../../b", "..\\b", "C:b", ""])
def test_a_shard_name_cannot_reach_outside_the_data_set(tmp_path, name):
    edit_index(numbered(tmp_path / "set"), lambda index: index["shards"][0]["raw_data"].update(basename=name))
    with pytest.raises(DataError, match="leads outside"):
        MDSReader(tmp_path / "set")


@pytest.mark.parametrize(
    "change",
    [
        {"samples": 7},
        {"samples": 10**12},
        {"samples": -1},
        {"format": "json"},
        {"column_names": ["name", "id"]},
        {"raw_data": None},
    ],
    ids=str,
)
def test_an_index_that_contradicts_its_shard_is_an_error(tmp_path, change):
    edit_index(numbered(tmp_path / "set", count=8), lambda index: index["shards"][0].update(change))
    with pytest.raises(DataError, match=r"index\.json"):
        MDSReader(tmp_path / "set")[0]


@pytest.mark.parametrize("compression", COMPRESSIONS)
@pytest.mark.parametrize("damage", ["cut", "zeroed", "missing"])
def test_a_damaged_shard_is_named_and_spoils_only_its_samples(tmp_path, compression, damage):
    (shard,) = numbered(tmp_path / "set", compression=compression).glob("shard.00001.*")
    data = shard.read_bytes()
    shard.write_bytes(data[:-9] if damage == "cut" else data[:12] + bytes(len(data) - 12))
    if damage == "missing":
        shard.unlink()
    reader = MDSReader(tmp_path / "set")
    with pytest.raises((DataError, FileNotFoundError), match=shard.name):
        reader[8]
    assert reader[16][0]["id"] == 16


def test_hashes_are_checked_on_decompression_and_by_verify(tmp_path):
    raw = numbered(tmp_path / "raw", hashes=["sha1"]) / "shard.00000.mds"
    raw.write_bytes(raw.read_bytes()[:-1] + b"8")
    with pytest.raises(DataError, match=r"shard\.00000\.mds: its sha1 hash"):
        MDSReader(raw.parent).verify()
    zipped = numbered(tmp_path / "zipped", compression="zstd")
    edit_index(zipped, lambda index: index["shards"][0]["zip_data"].update(hashes={"md5": "0"}))
    with pytest.raises(DataError, match="md5 hash"):
        MDSReader(zipped)[0]


@pytest.mark.parametrize(("encoding", "data"), [("ndarray:uint8", b"\x04\x09\x01"), ("json", b"{"), ("png", b"no")])
def test_a_damaged_value_names_its_shard_and_column(tmp_path, encoding, data):
    with pytest.raises(DataError, match=r"shard\.00000\.mds: column 'x' of sample 0 is damaged"):
        one(tmp_path, encoding, data)


def test_an_unknown_compression_is_refused_until_the_shard_is_decompressed(tmp_path):
    folder = numbered(tmp_path / "set", count=2, compression="br")
    with pytest.raises(DataError, match=r"'br'.*Decompress it to shard\.00000\.mds"):
        MDSReader(folder)[0]
    (folder / "shard.00000.mds.br").rename(folder / "shard.00000.mds")
    assert ids(MDSReader(folder)) == [0, 1]


def test_a_window_shuffle_decodes_each_shard_once_and_a_full_one_warns(tmp_path, monkeypatch):
    folder = numbered(tmp_path / "set", count=400, per_shard=20, compression="zstd")
    unpack, decoded = MDSShard._unpack, []
    monkeypatch.setattr(MDSShard, "_unpack", lambda *args: decoded.append(1) or unpack(*args))
    monkeypatch.setattr(DECODED, "_budget", lambda: 3000)
    list(dp.DataLoader(folder, 4, shuffle=dp.WindowShuffle(2), num_workers=0))
    assert len(decoded) == 20
    with pytest.warns(UserWarning, match="WindowShuffle"):
        list(dp.DataLoader(folder, 4, shuffle=True, num_workers=0))


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_threads_pickles_and_a_closed_reader_give_the_same_samples(tmp_path, compression):
    reader = MDSReader(numbered(tmp_path / "set", compression=compression))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ids, [reader] * 4)) == [list(range(20))] * 4
    reader[3][0]["id"].add_(5)
    assert torch.equal(reader[3][0]["id"], torch.tensor(3))
    assert ids(pickle.loads(pickle.dumps(reader))) == list(range(20))
    reader.close()
    assert ids(reader) == list(range(20))
