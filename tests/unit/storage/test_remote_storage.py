"""URLs as locations and blobs: ranges, failures, credentials and the cache."""

import functools
import gc
import http.server
import os
import pickle
import sys
import tarfile
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf
from servers import S3Server, WebServer

from datapipe.base.errors import DataError
from datapipe.storage.discovery import find_files, locate
from datapipe.storage.remote import background, transfers
from datapipe.storage.remote.cache import BLOCK_BYTES

BIG = np.arange(750_000, dtype="<u4").tobytes()
FILES = {"small": bytes(range(100)), "empty": b"", "odd name #1 100%/é?.bin": b"odd", "big": BIG}
TREE = [
    "runs/run_10.h5",
    "runs/run_2.h5",
    "runs/.run_3.h5",
    "runs/old/run_1.h5",
    "runs/old/deep/run_0.h5",
    "runs/a.txt",
]


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(transfers, "_FIRST_PAUSE", 0.001)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("served")
    for name, data in (FILES | dict.fromkeys(TREE, b"x")).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    return root


@pytest.fixture(scope="module")
def bucket(root):
    with S3Server() as server:
        server.upload(root)
        # botocore's own pauses can't be shortened, so where failure is the point it gets one try.
        server.options["config_kwargs"] = {"retries": {"total_max_attempts": 1}}
        yield server


@pytest.fixture
def web(root):
    with WebServer(root) as server:
        yield server


@pytest.fixture(params=["web", "bucket"])
def server(request):
    server = request.getfixturevalue(request.param)
    server.reset()
    return server


def top(server, **options):
    return locate(server.url, server.options | options)


EDGE = st.none() | st.integers(-120, 120)
PIECES = st.lists(st.tuples(st.sampled_from([*list(FILES)[:3], "absent"]), EDGE, EDGE), max_size=6)


@pytest.mark.parametrize("kind", ["web", "no ranges", "no suffix", "cached", "s3", "other"])
def test_fetch_gives_what_slicing_gives(kind, root, bucket, tmp_path):
    bucket.reset()
    with WebServer(root, ranges={"no ranges": False, "no suffix": kind}.get(kind, True)) as web:
        location = top(bucket if kind == "s3" else web, **({"cache_dir": tmp_path} if kind == "cached" else {}))
        location = locate(f"local://{root}") if kind == "other" else location

        @given(PIECES)
        @settings(max_examples=25)
        def check(pieces):
            assert location.fetch(pieces) == [FILES[n][a:b] if n in FILES else None for n, a, b in pieces]

        check()


def test_adjacent_ranges_are_one_request_and_distant_ones_two(server):
    blob = top(server).child("big").blob()
    server.reset()
    ranges = [(20_000, 30_000), (900_000, 900_100), (10_000, 20_000), (12_000, 13_000), (7, 7)]
    assert blob.read_many(ranges) == [BIG[a:b] for a, b in ranges]
    assert (len(server.requests), server.sent) == (2, 20_100)


def test_requests_overlap_up_to_max_requests(web):
    together, ports = threading.Barrier(4, timeout=20), set()
    web.before_reply = lambda handler: (ports.add(handler.client_address[1]), together.wait())
    pieces = [("big", at, at + 8) for at in range(0, 1_200_000, 100_000)]
    assert top(web, max_requests=4, retries=0).fetch(pieces) == [BIG[a:b] for _, a, b in pieces]
    assert len(ports) == 4


def test_a_long_range_is_split_and_put_together_again(web, monkeypatch):
    monkeypatch.setattr(transfers, "REQUEST_BYTES", 100_000)
    monkeypatch.setattr("datapipe.storage.remote.location.REQUEST_BYTES", 100_000)
    out = np.empty(len(BIG) - 5, np.uint8)
    top(web).child("big").blob().read_into(5, out)
    assert out.tobytes() == BIG[5:]
    assert len(web.requests) == 1 + 30


def test_reading_past_the_end_is_an_error(server):
    with pytest.raises(DataError, match="small: bytes 90 to 101 are needed"):
        top(server).child("small").blob().read(90, 101)


@pytest.mark.parametrize("fault", ["503", "403", "drop"])
@pytest.mark.parametrize("action", ["fetch", "kind", "children", "glob", "blob"])
def test_a_failure_never_reads_as_absence(server, fault, action, monkeypatch):
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    server.fail(fault, forever=True)
    location = top(server, retries=1).child("runs")
    arguments = {"fetch": [[("a.txt", None, None)]], "glob": ["**/*.h5"]}.get(action, [])
    with pytest.raises(PermissionError if fault == "403" else OSError, match="/runs") as caught:
        getattr(location, action)(*arguments)
    assert not isinstance(caught.value, FileNotFoundError)


def test_a_subfolder_that_fails_to_list_fails_the_glob(server):
    server.fail("403", match="deep", forever=True)
    with pytest.raises(PermissionError, match="runs/old/deep"):
        top(server).glob("runs/**/*.h5")


def test_retries_are_bounded_and_a_refusal_gets_none(web):
    web.fail("503", "cut", forever=True)
    with pytest.raises(OSError, match="after 3 tries"):
        top(web, retries=2).read("small")
    web.fail("403", forever=True)
    with pytest.raises(PermissionError, match="403 Forbidden"):
        top(web).read("small")
    assert len(web.requests) == 4


def test_a_missing_bucket_is_not_a_missing_file(bucket):
    bucket.reset()
    with pytest.raises(FileNotFoundError, match="bucket does not exist"):
        locate("s3://no-such-bucket/store", bucket.options).read("0.0")


@pytest.mark.parametrize(
    ("path", "pattern", "names"),
    [
        ("runs", None, ["run_2.h5", "run_10.h5"]),
        ("runs/", "**/*.h5", ["old/deep/run_0.h5", "old/run_1.h5", "run_2.h5", "run_10.h5"]),
        ("runs/run_*.h5", None, ["run_2.h5", "run_10.h5"]),
        ("runs/*/run_[0-9].h5", None, ["old/run_1.h5"]),
        ("runs/run_{10,2}.h5", None, ["run_10.h5", "run_2.h5"]),
        ("runs/{old,old/deep}", None, ["old/run_1.h5", "old/deep/run_0.h5"]),
    ],
)
def test_folders_globs_and_braces_find_what_they_do_on_disk(server, root, path, pattern, names):
    for base, options in [(server.url, server.options), (root, None)]:
        found = find_files(f"{base}/{path}", (".h5",), (), pattern, options).locations
        assert list(map(str, found)) == [f"{base}/runs/{name}" for name in names]


def test_listed_names_may_hold_any_character(server):
    folder = next(child for child, _ in top(server).children() if child.name == "odd name #1 100%")
    ((file, is_folder),) = folder.children()
    assert (file.name, is_folder, file.blob().read(0, 3)) == ("é?.bin", False, b"odd")


def test_a_server_without_listings_says_what_to_do(root):
    with WebServer(root, listing=False) as web, pytest.raises(FileNotFoundError, match="brace range"):
        find_files(f"{web.url}/runs/*.h5")


def test_pythons_own_server_sends_a_file_once_though_it_ignores_ranges(root):
    seen = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            seen.append(self.path)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=root)) as server:
        server.handle_error = lambda *_: None  # The client hangs up once it has the header.
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            location = locate(f"http://127.0.0.1:{server.server_port}")
            blob = location.child("big").blob()
            assert all(blob.read(at, at + 9) == BIG[at : at + 9] for at in range(0, len(BIG) - 9, 99_999))
            assert seen == ["/big", "/big"]
            assert len(pickle.dumps(blob)) < 10_000
            assert {match.name for match in location.glob("runs/*.h5")} == {"run_2.h5", "run_10.h5"}
        finally:
            server.shutdown()


def test_a_file_object_reads_ahead_only_while_reading_is_sequential(web):
    with top(web).child("big").blob().file() as file:
        for at in (2_000_000, 500_000, 1_000_000):
            file.seek(at)
            assert (file.read(8), file.tell()) == (BIG[at : at + 8], at + 8)
        assert web.sent < 60_000
        file.seek(0)
        assert b"".join(iter(lambda: file.read(1000), b"")) == BIG
        file.seek(-4, os.SEEK_END)
        assert file.read() == BIG[-4:]
    assert len(web.requests) < 15


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_tarfile_reads_a_file_object(root, tmp_path, mode):
    with tarfile.open(tmp_path / "a.tar", mode) as archive:
        archive.add(root / "runs", "runs")
        archive.add(root / "small", "small")
    with WebServer(tmp_path) as web, top(web).child("a.tar").blob().file() as file, tarfile.open(fileobj=file) as tar:
        assert tar.extractfile("small").read() == FILES["small"]


@pytest.mark.parametrize("kind", ["web", "s3", "memory"])
def test_a_file_that_is_replaced_or_removed_in_mid_run_is_an_error(kind, bucket, tmp_path):
    bucket.reset()
    with WebServer(tmp_path) as web:
        url, options = {"web": (web.url, {}), "s3": (bucket.url, bucket.options)}.get(kind, ("memory://changing", {}))

        def write(data):
            (tmp_path / "new").write_bytes(data)
            (tmp_path / "new").replace(tmp_path / "file")
            bucket.upload(tmp_path)
            fsspec.filesystem("memory").pipe("/changing/file", data)

        write(b"a" * 9000)
        folder = locate(url, options)
        blob = folder.child("file").blob()
        write(b"b" * 9000)
        for read in (lambda: blob.read(5000, 6000), lambda: pickle.loads(pickle.dumps(folder)).read("file")):
            with pytest.raises(DataError, match="file: the file changed"):
                read()
        assert locate(url, options).read("file") == b"b" * 9000
        (tmp_path / "file").unlink()
        bucket.client.delete_object(Bucket=bucket.bucket, Key="file")
        fsspec.filesystem("memory").rm("/changing/file")
        with pytest.raises(DataError, match="was removed"):
            folder.read("file")


def test_a_signed_query_goes_with_every_request_as_typed(root):
    query = "X-Amz-Credential=AKID%2F2030%2Fs3&X-Amz-Signature=a%2Bb%3D"
    with WebServer(root, query=query) as web:
        found = find_files(f"{web.url}/runs?{query}", (".h5",)).locations
        assert [location.blob().read(0, 1) for location in found] == [b"x", b"x"]
        assert str(found[0]) == f"{web.url}/runs/run_2.h5"


def test_a_url_presigned_by_boto_is_read(bucket):
    url = bucket.client.generate_presigned_url("get_object", {"Bucket": bucket.bucket, "Key": "big"})
    (location,), single = find_files(url)
    assert single
    assert location.blob().read(50_000, 50_010) == BIG[50_000:50_010]


def test_requester_pays_goes_with_every_read(bucket):
    bucket.reset()
    top(bucket, requester_pays=True).fetch([("small", 0, 9), ("empty", 0, 9)])
    assert {request.headers.get("x-amz-request-payer") for request in bucket.requests} == {"requester"}


def test_user_and_headers_reach_the_server(web):
    locate(f"http://me:p%40ss@{web.address}", OmegaConf.create({"headers": {"X-Key": "k"}})).read("small")
    headers = web.requests[0].headers
    assert (headers["Authorization"], headers["X-Key"]) == ("Basic bWU6cEBzcw==", "k")


@pytest.mark.parametrize("fault", ["403", "404", "503", "drop", "301"])
@pytest.mark.parametrize(
    ("url", "options"),
    [
        ("http://me:hunter2@{web}/big?token=hunter2", {"headers": {"X-Key": "hunter2"}}),
        ("http://{web}/big", {"params": {"token": "hunter2"}, "headers": {"X-Key": "a\nhunter2"}}),
        ("http://me:hunter2/hunter2@{web}/big", {}),
        ("{s3}/big", {"secret": "hunter2", "token": "hunter2"}),
        ("s3://id:hunter2/hunter2@bucket/big", {}),
        ("zip://a::http://me:hunter2@{web}/big?token=hunter2", {}),
    ],
)
def test_credentials_are_in_no_error_or_repr(web, bucket, fault, url, options, monkeypatch):
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    server = bucket if "s3" in url else web
    server.fail(fault, forever=True)
    location = locate(url.format(web=web.address, s3=bucket.url), server.options | options | {"retries": 0})
    with pytest.raises((OSError, DataError)) as caught:
        location.blob()
    assert "hunter2" not in "".join([*traceback.format_exception(caught.value), repr(location), location.name])
    assert caught.value.__context__ is caught.value.__cause__ is None


def test_a_path_of_the_wrong_type_is_shown_without_credentials():
    with pytest.raises(DataError, match=r"not \{'http://127.0.0.1/a'\}"):
        locate({"http://me:hunter2@127.0.0.1/a?hunter2"})


def test_a_missing_package_names_itself(bucket, monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(ImportError, match="gcsfs"):
        locate("gs://bucket/a.h5", {"token": "anon", "endpoint_url": bucket.options["endpoint_url"]}).kind()
    with pytest.raises(ImportError, match="'s3' extra"):
        top(bucket, max_requests=3).kind()


@pytest.mark.parametrize(
    "options", [{"cache_size": "1GB"}, {"cache_dir": "c", "cache_size": "lots"}, {"cache_dir": 3}, {"retries": -1}]
)
def test_a_bad_option_is_named(web, options):
    with pytest.raises(DataError, match=list(options)[-1]):
        top(web, **options)


def test_an_unknown_option_is_not_ignored(server):
    with pytest.raises(OSError, match="cache_dri"):
        top(server, cache_dri="c").read("small")


def test_a_finaliser_that_waits_for_the_readers_lock_does_not_hang_it(web, monkeypatch):
    monkeypatch.setattr(background, "_PATIENCE", 0.02)
    lock, blocked = threading.Lock(), threading.Event()

    class LikeH5py:
        def __del__(self):
            blocked.set()
            with lock:
                pass

    async def collect_soon(runtime):
        def collect():
            garbage = LikeH5py()
            garbage.cycle = garbage
            del garbage
            gc.collect(0)

        runtime.loop.call_later(0.01, collect)

    with lock:
        background.run(collect_soon)
        assert blocked.wait(20)
        assert top(web).read("small") == FILES["small"]


def entries(folder):
    return sorted(folder.glob("datapipe-blocks/??/*"))


def test_a_second_reader_takes_everything_from_the_cache(server, tmp_path):
    pieces = [("big", BLOCK_BYTES - 5, BLOCK_BYTES + 5), ("small", None, None), ("big", -3, None)]
    for _ in range(2):
        server.reset()
        assert top(server, cache_dir=tmp_path).fetch(pieces) == [FILES[n][a:b] for n, a, b in pieces]
    assert server.sent == 2  # One byte of each file, to learn its version.


@pytest.mark.parametrize("damage", ["cut", "flip", "swap", "empty"])
def test_a_damaged_cache_entry_is_downloaded_again(web, tmp_path, damage):
    location = top(web, cache_dir=tmp_path)
    location.read("big")
    first, second, *_ = entries(tmp_path)
    data = first.read_bytes()
    spoilt = {"cut": data[:-1], "flip": data[:-1] + b"\xff", "swap": second.read_bytes(), "empty": b""}
    first.write_bytes(spoilt[damage])
    assert location.read("big") == BIG
    assert first.read_bytes() == data


def test_the_cache_never_serves_an_older_version_or_another_query(tmp_path):
    with WebServer(tmp_path) as web:
        for data in (b"old", b"new"):
            (tmp_path / "next").write_bytes(data)
            (tmp_path / "next").replace(tmp_path / "file")
            assert top(web, cache_dir=tmp_path / "cache").read("file") == data
        for query in ("id=1&Signature=a", "id=1&Signature=b", "id=2&Signature=b"):
            locate(f"{web.url}?{query}", {"cache_dir": tmp_path / "cache"}).read("file")
    assert len(entries(tmp_path / "cache")) == 4


def test_nothing_is_cached_from_a_server_that_gives_no_version(root, tmp_path):
    with WebServer(root, tags=False) as web, pytest.warns(UserWarning, match="no ETag"):
        assert top(web, cache_dir=tmp_path).read("small") == FILES["small"]
    assert not entries(tmp_path)


def test_readers_that_share_a_cache_keep_to_its_size_and_leave_other_files_alone(web, tmp_path):
    (tmp_path / "mine.txt").write_text("mine")

    def read(shift):
        blob = top(web, cache_dir=tmp_path, cache_size="1MB").child("big").blob()
        return all(blob.read(at, at + 99) == BIG[at : at + 99] for at in range(shift, len(BIG) - 99, 200_000))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(read, range(0, 800_000, 200_000)))
    assert 0 < sum(entry.stat().st_size for entry in entries(tmp_path)) <= 1_000_000
    assert {path.name for path in tmp_path.iterdir()} == {"mine.txt", "datapipe-blocks"}


def test_a_cache_that_cannot_be_written_warns_and_the_read_succeeds(web, tmp_path):
    (tmp_path / "datapipe-blocks" / "partial").mkdir(parents=True)
    with pytest.warns(UserWarning, match="cache_dir can't be written"):
        assert top(web, cache_dir=tmp_path).read("small") == FILES["small"]


def test_a_name_cannot_lead_out_of_its_folder(web):
    with pytest.raises(DataError, match="leads outside"):
        top(web).child("runs").read("../small")
