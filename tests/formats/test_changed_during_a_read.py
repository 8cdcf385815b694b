"""A tar or an MDS shard that is rewritten while a batch is read never gives a mix, and none is decoded twice."""

import io
import os
import shutil
import tarfile

import numpy as np
import pytest
from mds_files import write_mds
from servers import WebServer
from toys import ids

import datapipe as dp
from datapipe.readers import MDSReader, TarReader
from datapipe.readers.mds.shards import MDSShard
from datapipe.readers.tar import index as tar_index
from datapipe.storage import local
from datapipe.storage.handles import DECODED


def write_tar(path, first):
    with tarfile.open(path, "w") as tar:
        for number in range(4):
            member = tarfile.TarInfo(f"{number}.cls")
            member.size = 1
            tar.addfile(member, io.BytesIO(b"%d" % (first + number)))
    os.utime(path, (first, first))


def write_ids(folder, first, count=4, **options):
    samples = [{"id": np.int64(first + number).tobytes()} for number in range(count)]
    write_mds(folder, {"id": ("int", 8)}, samples, per_shard=4, **options)
    for file in folder.iterdir():
        os.utime(file, (first, first))


def after_one_read(monkeypatch, rewrite):
    def read(blob, start, stop):
        monkeypatch.setattr(local.LocalBlob, "read", real)
        data = real(blob, start, stop)
        rewrite()
        return data

    real = local.LocalBlob.read
    monkeypatch.setattr(local.LocalBlob, "read", read)


def test_a_tar_rewritten_between_two_members_is_an_error(tmp_path, monkeypatch):
    write_tar(path := tmp_path / "a.tar", 1)
    loader = dp.DataLoader(TarReader(path), 4, num_workers=0)
    assert next(iter(loader))["cls"].tolist() == [1, 2, 3, 4]
    after_one_read(monkeypatch, lambda: write_tar(path, 5))
    with pytest.raises(dp.SampleError, match=r"a\.tar.*changed after it was indexed"):
        list(loader)


def test_a_tars_index_outlives_its_inode_number_but_not_a_rewrite(tmp_path, monkeypatch):
    scans, scan, stat = [], tar_index._scan, local._stamp
    monkeypatch.setattr(tar_index, "_scan", lambda blob: scans.append(1) or scan(blob))
    write_tar(path := tmp_path / "a.tar", 1)
    for inode in (1, 2):
        monkeypatch.setattr(local, "_stamp", lambda status, inode=inode: (*stat(status)[:2], inode))
        assert (TarReader(path)[3][0]["cls"], len(scans)) == (4, 1)
    write_tar(path, 1)
    assert (len(TarReader(path)), len(scans)) == (4, 2)


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_an_mds_shard_that_is_rewritten_is_read_anew(tmp_path, monkeypatch, compression):
    write_ids(folder := tmp_path / "mds", 1, compression=compression)
    loader = dp.DataLoader(MDSReader(folder), 4, num_workers=0)
    assert ids(loader) == [1, 2, 3, 4]
    if compression:  # Other values would change its size and its hash.
        (shard,) = folder.glob("*.zstd")
        shard.write_bytes(shard.read_bytes()[:-1])
        with pytest.raises(dp.SampleError, match="truncated"):
            list(loader)
    else:
        write_ids(tmp_path / "new", 5)
        after_one_read(monkeypatch, lambda: shutil.copytree(tmp_path / "new", folder, dirs_exist_ok=True))
        assert ids(loader) == [5, 6, 7, 8]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_compressed_shard_that_does_not_stay_in_the_cache_is_decoded_once_for_a_batch(tmp_path, monkeypatch, workers):
    decodes, unpack = [], MDSShard._unpack
    monkeypatch.setattr(MDSShard, "_unpack", lambda *arguments: decodes.append(1) or unpack(*arguments))
    monkeypatch.setattr(DECODED, "_budget", lambda: 1)
    write_ids(tmp_path / "mds", 0, 24, compression="zstd")
    with WebServer(tmp_path) as server:
        reader = MDSReader(f"{server.url}/mds")
        with dp.DataLoader(reader, 12, num_workers=workers) as loader:
            decodes.clear()
            assert (ids(loader), len(decodes)) == (list(range(24)), 6)


@pytest.mark.parametrize("mixed", [False, True])
def test_an_array_file_cut_within_its_last_page_during_a_batch_gives_no_zeros(tmp_path, monkeypatch, mixed):
    def mapped(blob):
        found = real(blob)
        if blob.location.name == path.name:
            os.truncate(path, size - 8)
        return found

    np.save(path := tmp_path / "a.npy", np.ones((4, 2)))
    np.save(other := tmp_path / "b.npy", np.ones((4, 2)))
    size, real = path.stat().st_size, local.LocalBlob.mapped
    loader = dp.DataLoader(dp.MultiDataset(path, other) if mixed else path, 8, num_workers=0)
    list(loader)
    monkeypatch.setattr(local.LocalBlob, "mapped", mapped)
    with pytest.raises((dp.SampleError, dp.DataError), match=r"a\.npy.*(changed|truncated)"):
        list(loader)
