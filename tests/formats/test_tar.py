import bz2
import functools
import gzip
import http.server
import io
import lzma
import os
import pickle
import tarfile
import threading

import numpy as np
import pytest
import torch
import webdataset
import zstandard
from omegaconf import OmegaConf
from PIL import Image
from real_data import DATA, expected

import datapipe as dp
from datapipe.base.rng import SampleKey
from datapipe.readers import TarReader, open_reader
from datapipe.readers.encoded.decoding import decode
from datapipe.readers.tar import index as tar_index
from datapipe.storage.local import LocalBlob

COMPRESSORS = {"tgz": gzip.compress, "tar.bz2": bz2.compress, "tar.xz": lzma.compress, "tar.zst": zstandard.compress}


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder := tmp_path_factory.mktemp("cache")))
    return folder / "datapipe" / "tar-index"


def write_tar(path, members, format=tarfile.PAX_FORMAT):
    """A member's content is bytes, or the type and target of something that is no file."""
    with tarfile.open(path, "w", format=format) as tar:
        for name, content in members:
            header = tarfile.TarInfo(name)
            if isinstance(content, tuple):
                (header.type, header.linkname), content = content, b""
            header.size = len(content)
            tar.addfile(header, io.BytesIO(content))
    return path


def picture(height, width, format="PNG"):
    """The red of a pixel is its row, and the green its column."""
    rows, columns = np.indices((height, width), np.uint8)
    Image.fromarray(np.dstack([rows, columns, rows * 0])).save(file := io.BytesIO(), format)
    return file.getvalue()


def write_shards(folder, shards=2, each=6, extension="tar"):
    for shard in range(shards):
        members = []
        for number in range(shard * each, (shard + 1) * each):
            parts = {"jpg": picture(12 + 3 * number % 40, 30, "JPEG"), "cls": b"%d" % number, "txt": b"no. %d" % number}
            members += [(f"{number:04}.{end}", data) for end, data in parts.items()]
        path = write_tar(folder / f"{shard:05}.{extension}", members)
        path.write_bytes(COMPRESSORS.get(extension, bytes)(path.read_bytes()))
    return folder


def labels(loader):
    with loader:
        return [number for batch in loader for number in batch["cls"].tolist()]


def reference(path):
    return webdataset.WebDataset(str(path), shardshuffle=False)


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
def test_tars_written_by_webdataset_give_the_same_samples_as_there(tmp_path, name):
    rng = np.random.default_rng(0)
    with webdataset.TarWriter(str(tmp_path / name)) as writer:
        for number in range(3):
            image, array = rng.integers(0, 255, (9, 11, 3), np.uint8), rng.random((2, 3))
            texts = {"txt": "é", "txt.gz": "zipped", "json": {"a": [number]}, "pyd": {1}, "bin": b"\0\1"}
            arrays = {"npy": array, "npz": {"u": array}, "ten": [array, image], "cls": number}
            writer.write({"__key__": f"v1.0/{number}", "jpg": image, "seg.png": image} | texts | arrays)
    theirs = zip(reference(tmp_path / name).decode("rgb8"), reference(tmp_path / name), strict=True)
    for (ours, metadata), (decoded, raw) in zip(open_reader(tmp_path / name), theirs, strict=True):
        for field in "jpg", "seg.png", "npy", "cls":
            np.testing.assert_array_equal(ours[field].numpy(), decoded[field], strict=True)
        np.testing.assert_array_equal(ours["npz", "u"], decoded["npz"]["u"])
        np.testing.assert_array_equal(ours["ten", "1"].numpy(), decoded["ten"][1], strict=True)
        assert all(metadata[field] == decoded[field] for field in ("__key__", "txt", "txt.gz", "json"))
        assert all(ours[field].numpy().tobytes() == raw[field] for field in ("pyd", "bin"))


@pytest.mark.parametrize("entry", expected("tar"))
def test_real_tars_match_their_description_and_webdataset(entry):
    samples = list(open_reader(DATA / entry["path"]))
    assert len(samples) == entry["samples"] and samples[0][1]["__key__"] == entry["first_key"]
    for (ours, _), theirs in zip(samples, reference(DATA / entry["path"]).decode("rgb8"), strict=True):
        assert sorted(ours.keys()) == entry["extensions"]
        for name, value in ours.items():
            np.testing.assert_array_equal(list(value.values()) if name == "ten" else value, theirs[name])


@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_clutter_is_passed_over_and_long_names_and_hard_links_are_read(tmp_path, format):
    long = "./é" + "x" * 200
    members = [
        ("./v1.0", (tarfile.DIRTYPE, "")),
        ("./._a.CLS", b"junk"),
        ("./a.CLS", b"1"),
        ("./._a.txt", b"junk"),
        ("./a.txt", b""),
        ("README", b"junk"),
        ("__meta__/a.json", b"junk"),
        (f"{long}.cls", b"2"),
        ("./c.cls", (tarfile.LNKTYPE, f"{long}.cls")),
        ("./d.cls", (tarfile.SYMTYPE, "/elsewhere")),
    ]
    with pytest.warns(UserWarning, match="symbolic links"):
        reader = TarReader(write_tar(tmp_path / "a.tar", members, format))
    assert [(meta["__key__"], int(data["cls"])) for data, meta in reader] == [("./a", 1), (long, 2), ("./c", 2)]
    assert reader[0][1]["txt"] == ""


def test_scattered_members_warn_and_repeated_ones_are_an_error(tmp_path):
    with pytest.warns(UserWarning, match="not adjacent"):
        TarReader(write_tar(tmp_path / "a.tar", [("a.cls", b"1"), ("b.cls", b"2"), ("a.txt", b"")]))
    with pytest.raises(dp.DataError, match="two 'cls' members"):
        TarReader(write_tar(tmp_path / "b.tar", [("a.cls", b"1"), ("a.CLS", b"2")]))


def test_fields_choose_rename_and_offer_alternatives(tmp_path):
    members = [("a.png", picture(4, 4)), ("a.json", b"{"), ("b.JPG", picture(4, 4, "JPEG"))]
    path = write_tar(tmp_path / "a.tar", members)
    (batch,) = dp.DataLoader(TarReader(path, fields=OmegaConf.create({"image": "jpg;png"})), 2)
    assert batch["image"].shape == (2, 4, 4, 3)
    with pytest.raises(dp.DataError, match="'b' has no png member, only jpg"):
        TarReader(path, fields=["png"])[1]
    assert TarReader(path, raw=["json"])[0][0]["json"].tolist() == [ord("{")]


def test_one_crop_serves_all_its_keys_and_changes_with_the_epoch(tmp_path):
    np.save(depth := io.BytesIO(), np.indices((40, 50))[0])
    members = [("a.png", picture(40, 50)), ("a.b.png", picture(40, 50)), ("a.npy", depth.getvalue())]
    reader = TarReader(write_tar(tmp_path / "a.tar", members), crop={"size": [8, 9], "keys": ["png", "b.png", "npy"]})
    corners = set()
    for epoch in range(6):
        reader.set_epoch(epoch)
        sample, _ = reader[0]
        assert sample["png"].equal(sample["b.png"]) and sample["npy"].equal(sample["png"][..., 0].long())
        corner = reader._decoder.framing("png").place(40, 50, SampleKey(0, epoch, 0)).corner
        assert tuple(sample["png"][0, 0, :2].tolist()) == corner
        corners.add(corner)
    assert len(corners) == 6


def test_mixed_sizes_batch_alike_one_by_one_on_threads_and_under_spawn(tmp_path, caplog):
    reader = TarReader(f"{write_shards(tmp_path)}/{{00000..00001}}.tar", crop=16)
    singly = torch.stack([data["jpg"] for data, _ in reader])
    for backend in "threads", dp.TorchLoader(start_method="spawn"):
        with dp.DataLoader(reader, 12, backend=backend, num_workers=1, collate_metadata=True) as loader:
            ((batch, metadata),) = loader
        assert batch["jpg"].equal(singly) and batch["jpg"].is_contiguous()
        assert [meta["txt"] for meta in metadata] == [f"no. {number}" for number in range(12)]
    assert not caplog.records
    with pytest.raises(dp.DataError, match="crop or resize"):
        labels(dp.DataLoader(tmp_path, 4))


def test_a_batch_with_its_metadata_is_one_read_a_shard(tmp_path, monkeypatch):
    reader, reads, read_many = TarReader(write_shards(tmp_path), crop=8), [], LocalBlob.read_many
    monkeypatch.setattr(LocalBlob, "read_many", lambda blob, ranges: reads.append(1) or read_many(blob, ranges))
    list(dp.DataLoader(reader, 12, shuffle=True, collate_metadata=True, num_workers=0))
    assert len(reads) == 2


def test_another_decoder_gets_bytes_labels_and_metadata(tmp_path):
    (sample,) = TarReader(write_shards(tmp_path))._encoded([SampleKey(0, 0, 7)])
    assert {name: field.kind for name, field in sample.fields.items()} == {"jpg": "image", "txt": "text"}
    assert sample.fields["jpg"].data == picture(33, 30, "JPEG") and sample.values == {"cls": 7}
    assert (sample.metadata["txt"], sample.metadata["__key__"], sample.metadata["index"]) == ("no. 7", "0007", 7)


def test_the_index_is_made_once_and_again_when_it_is_damaged_or_stale(tmp_path, cache, monkeypatch):
    scans, scan = [], tar_index._scan
    monkeypatch.setattr(tar_index, "_scan", lambda blob: scans.append(1) or scan(blob))
    path = write_tar(tmp_path / "a.tar", [("first.cls", b"1")])
    assert len(TarReader(path)) == len(TarReader(path)) == len(scans) == 1 and os.listdir(tmp_path) == ["a.tar"]
    (index,) = cache.iterdir()
    index.write_bytes(index.read_bytes().replace(b"first", b"wrong"))
    assert TarReader(path)[0][1]["__key__"] == "first" and len(scans) == 2
    write_tar(tmp_path / "new", [("a.cls", b"1"), ("b.cls", b"2")]).replace(path)
    assert len(TarReader(path)) == 2
    assert len(TarReader(path, index_dir=path / "can't be made")) == 2


@pytest.mark.parametrize("extension", ["tar", "tgz"])
def test_one_shard_is_split_by_sample_among_ranks_and_workers(tmp_path, extension):
    reader = TarReader(write_shards(tmp_path, 1, 16, extension), fields=["cls"])
    options = {"shuffle": True, "world_size": 2} | ({"steps_per_epoch": 4} if extension == "tgz" else {})
    loaders = [dp.DataLoader(reader, 2, rank=rank, num_workers=2, **options) for rank in range(2)]
    assert len(loaders[0]) == len(dp.DataLoader(reader, 2, rank=0, num_workers=0, **options)) == 4
    assert sorted(labels(loaders[0]) + labels(loaders[1])) == list(range(16))


@pytest.mark.parametrize("extension", COMPRESSORS)
def test_a_stream_gives_each_sample_once_and_resumes(tmp_path, extension):
    reader = pickle.loads(pickle.dumps(TarReader(write_shards(tmp_path, 4, 4, extension), crop=8, shuffle_buffer=3)))
    assert isinstance(reader, dp.StreamReader) and reader.field_names == ["jpg", "cls"]
    assert {item.location.name[:5] for item in reader._iter_part(1, 2, None)} == {"00001", "00003"}
    loader = functools.partial(dp.DataLoader, reader, 4, shuffle=True, num_workers=2)
    order = labels(loader())
    assert sorted(order) == list(range(16)) != order
    with loader() as first:
        next(iter(first))
        (second := loader()).load_state_dict(first.state_dict())
    assert labels(second) == order[4:]


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("length", [0, 100, 512, 1000, 1536, 1600, 3072])
def test_a_tar_cut_inside_a_member_or_at_a_header_is_an_error(tmp_path, compress, length):
    path = write_tar(tmp_path / "a.tar", [("a.bin", b"x" * 1000), ("b.bin", b"x" * 1000)])
    path.write_bytes(compress(path.read_bytes()[:length]))
    with pytest.raises(dp.DataError, match=r"a\.tar.*truncated"):
        TarReader(path)


@pytest.mark.parametrize("extension", COMPRESSORS)
def test_a_cut_compressed_file_is_an_error(tmp_path, extension):
    path = write_shards(tmp_path, 2, 6, extension) / f"00001.{extension}"
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises((dp.SampleError, dp.DataError), match=r"00001.*truncated"):
        list(TarReader(tmp_path))


@pytest.mark.parametrize("header", [bytes(512), b"?" * 512])
def test_a_damaged_header_does_not_end_the_tar_early(tmp_path, header):
    data = write_tar(tmp_path / "a.tar", [("a.cls", b"1"), ("b.cls", b"2")]).read_bytes()
    (tmp_path / "a.tar").write_bytes(data[:1024] + header + data[1536:])
    with pytest.raises(dp.DataError, match="byte 1,024"):
        TarReader(tmp_path)


def test_a_shard_cut_after_indexing_is_an_error_or_is_replaced_repeatably(tmp_path):
    reader = TarReader(write_shards(tmp_path, 3, 4), crop=8)
    reader[11]
    os.truncate(tmp_path / "00002.tar", 3000)
    with pytest.raises(dp.SampleError, match=r"sample 8 from .*00002\.tar: the file was cut"):
        labels(dp.DataLoader(reader, 4))
    runs = [next(iter(dp.DataLoader(reader, 12, on_error="replace", collate_metadata=True))) for _ in range(2)]
    assert [meta.get("replaced_index") for meta in runs[0][1]] == [None] * 8 + [8, 9, 10, 11]
    assert (runs[0][0] == runs[1][0]).all()


def test_a_cut_image_is_an_error_that_names_the_member(tmp_path):
    path = write_tar(tmp_path / "a.tar", [("a.jpg", picture(40, 40, "JPEG")[:-40])])
    with pytest.raises(dp.SampleError, match=r"a\.tar: member 'a\.jpg'.*truncated"):
        list(dp.DataLoader(path, 1))


def test_pickles_and_oversized_members_are_refused(monkeypatch):
    np.save(file := io.BytesIO(), np.array([{}]))
    with pytest.raises(dp.DataError, match="pickled"):
        decode(file.getvalue(), "npy")
    monkeypatch.setenv("DATAPIPE_MAX_DECODED_BYTES", "1000")
    with pytest.raises(dp.DataError, match="over the limit"):
        decode(gzip.compress(bytes(2000)), "txt.gz")


@pytest.mark.parametrize("extension", ["tar", "tgz"])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fields": ["jpeg"]}, "Did you mean 'jpg'"),
        ({"corp": 3}, "Did you mean 'crop'"),
        ({"fields": ["cls"], "crop": 3}, "crop applies to"),
        ({"crop": dp.Crop(3, periodic=True)}, "periodic"),
        ({"sequence_length": 3}, "video"),
        ({"color": {"cls": "gray"}}, "'cls'"),
    ],
)
def test_an_option_that_cannot_apply_is_an_error(tmp_path, extension, options, message):
    with pytest.raises(dp.DataError, match=message):
        TarReader(write_shards(tmp_path, 1, 1, extension), **options)


def test_a_remote_tar_is_indexed_in_a_few_requests_and_again_when_it_is_replaced(tmp_path):
    requests = []

    class Ranges(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            data = (tmp_path / "a.tar").read_bytes()
            first, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").split("-")
            body = data[int(first) : int(last or len(data)) + 1]
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {first}-{int(first) + len(body) - 1}/{len(data)}")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            requests.append(self.path)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Ranges) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            for prefix in "ab":
                write_tar(tmp_path / "a.tar", [(f"{prefix}{n}.cls", b"%d" % n) for n in range(200)])
                requests.clear()
                reader = TarReader(f"http://127.0.0.1:{server.server_port}/a.tar")
                assert labels(dp.DataLoader(reader, 200)) == list(range(200)) and len(requests) < 12
                assert reader[5][1]["__key__"] == f"{prefix}5"
        finally:
            server.shutdown()


def test_scattered_members_of_a_compressed_tar_warn_before_its_end(tmp_path):
    members = [(name, b"1") for name in ["a.cls", "b.cls", "a.txt", *(f"{n}.cls" for n in range(50))]]
    (path := tmp_path / "a.tgz").write_bytes(gzip.compress(write_tar(tmp_path / "a.tar", members).read_bytes()))
    with pytest.warns(UserWarning, match="'a' are not adjacent"):
        TarReader(path)


def test_a_damaged_bz2_is_named(tmp_path):
    data = bytearray(bz2.compress(write_tar(tmp_path / "a.tar", [("a.cls", b"1")]).read_bytes()))
    data[4] ^= 255
    (path := tmp_path / "a.tar.bz2").write_bytes(data)
    with pytest.raises(dp.DataError, match=r"a\.tar\.bz2: this is not a whole tar"):
        TarReader(path)


def test_zstd_may_start_with_a_skippable_frame(tmp_path):
    frame = zstandard.compress(write_tar(tmp_path / "a.tar", [("a.cls", b"7")]).read_bytes())
    (path := tmp_path / "a.tar.zst").write_bytes(b"P*M\x18\4\0\0\0" + len(frame).to_bytes(4, "little") + frame)
    assert [data["cls"] for data, _ in TarReader(path)] == [7]
