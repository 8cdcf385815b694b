"""Servers and file systems that are within their rights, and unlike most."""

import itertools
import json
import re
import zipfile

import numpy as np
import pytest
import zarr
from servers import WebServer

from datapipe.base.errors import DataError
from datapipe.readers import NumpyReader, ZarrReader
from datapipe.storage.discovery import locate
from datapipe.storage.remote import transfers

DATA = np.arange(5000, dtype="<u4").tobytes()


class Altered(WebServer):
    """`alter(status, headers, body)` makes each reply."""

    def __init__(self, root, alter=lambda *reply: reply, **options):
        super().__init__(root, **options)
        self.alter = alter
        (root / "file").write_bytes(DATA)

    def _answer(self, request):
        return self.alter(*super()._answer(request))


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(transfers, "_FIRST_PAUSE", 0.001)


def short(status, headers, body):
    if status == 206:
        start, size = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", headers["Content-Range"]).groups()
        body = body[:3000]
        headers["Content-Range"] = f"bytes {start}-{int(start) + len(body) - 1}/{size}"
    return status, headers, body


def sizeless(status, headers, body):
    if status == 206:
        headers["Content-Range"] = headers["Content-Range"].partition("/")[0] + "/*"
    return status, headers, body


@pytest.mark.parametrize("tags", [True, False])
@pytest.mark.parametrize("alter", [short, sizeless, lambda *reply: sizeless(*short(*reply))])
def test_a_partial_reply_may_be_short_or_leave_out_the_size(tmp_path, alter, tags):
    with Altered(tmp_path, alter, tags=tags) as server:
        for start, stop in [(5, 17_000), (9000, None), (-7000, None), (19_000, 30_000), (30_000, 30_001)]:
            assert locate(server.url).fetch([("file", start, stop)]) == [DATA[start:stop]]
        assert locate(f"{server.url}/file").blob().size == len(DATA)


def test_the_rest_of_a_short_reply_never_comes_from_another_version(tmp_path):
    def replacing(*reply):
        (tmp_path / "file").write_bytes(DATA[::-1] + b".") if len(server.requests) == 0 else None
        return short(*reply)

    with Altered(tmp_path, replacing) as server:
        assert locate(server.url).fetch([("file", 0, 9000)]) == [DATA[::-1][:9000]]


def test_a_proxy_that_cannot_reach_its_server_is_asked_again(tmp_path):
    with Altered(tmp_path) as server:
        server.fail("520", "522", "524")
        assert locate(server.url).read("file") == DATA


@pytest.mark.parametrize("version_by", ["time", "size"])
def test_mirrors_whose_etags_differ_are_read_on_request(tmp_path, version_by):
    tags, time = itertools.count(), {"Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}

    def mirrored(status, headers, body):
        return status, headers | time | {"ETag": f'"{next(tags)}"'}, body

    with Altered(tmp_path, mirrored) as server:
        with pytest.raises(DataError, match=r"the file changed.*version_by"):
            locate(f"{server.url}/file").blob().read(9000, 9004)
        blob = locate(f"{server.url}/file", {"version_by": version_by}).blob()
        assert blob.read(9000, 9004) == DATA[9000:9004]
        time["Last-Modified"] = "Tue, 02 Jan 2024 00:00:00 GMT"
        (tmp_path / "file").write_bytes(DATA + b"." * (version_by == "size"))
        with pytest.raises(DataError, match="the file changed"):
            blob.read(9000, 9004)


@pytest.mark.parametrize("kept_in", ["environment", "file"])
def test_renewed_s3_keys_sign_the_next_request(tmp_path, monkeypatch, kept_in):
    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "absent"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    (tmp_path / "bucket").mkdir()
    (tmp_path / "bucket/file").write_bytes(DATA)
    with WebServer(tmp_path) as server:
        bucket = locate("s3://bucket", {"endpoint_url": server.url})
        for key in ("dummy-first", "dummy-second"):
            if kept_in == "file":
                (tmp_path / "keys").write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key=dummy")
            else:
                monkeypatch.setenv("AWS_ACCESS_KEY_ID", key)
                monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
            assert bucket.read("file") == DATA
            assert f"Credential={key}/" in server.requests[-1].headers["Authorization"]


def test_a_store_may_be_the_root_of_a_set_of_references(tmp_path):
    store = tmp_path / "a.zarr"
    zarr.open_group(store, mode="w", zarr_format=2)["u"] = np.arange(6).reshape(2, 3)
    references = {key: (store / key).read_text() for key in (".zgroup", "u/.zarray")}
    references["u/0.0"] = [str(store / "u/0.0")]
    (tmp_path / "references.json").write_text(json.dumps({"version": 1, "refs": references}))
    reader = ZarrReader("reference://", storage_options={"fo": str(tmp_path / "references.json")})
    assert reader[1][0]["u"].tolist() == [3, 4, 5]


@pytest.mark.parametrize(("inner", "wanted"), [("*.npy", [0, 1]), ("", [0, 1]), ("*/*.npy", [2]), ("**/2.npy", [2])])
def test_a_pattern_may_start_at_the_root_of_an_archive(tmp_path, inner, wanted):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for number, name in enumerate(["0.npy", "1.npy", "more/2.npy"]):
            with archive.open(name, "w") as file:
                np.save(file, number)
    reader = NumpyReader(f"zip://{inner}::file://{tmp_path}/a.zip")
    assert [data["data"].item() for data, _ in reader] == wanted
