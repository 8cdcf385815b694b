"""HTTP and S3 servers on loopback, which count what they serve and fail on demand.

with WebServer(folder) as server:          # or S3Server(), then server.upload(folder)
    server.fail("503", "drop", match="a.h5")
    HDF5Reader(f"{server.url}/a.h5", storage_options=server.options)[0]
    server.requests, server.sent
"""

import contextlib
import html
import http.client
import http.server
import logging
import re
import socket
import threading
import uuid
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit


class Request(NamedTuple):
    method: str
    path: str
    query: str
    headers: dict
    status: int
    sent: int


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        owner, target = self.server.owner, urlsplit(self.path)
        fault = owner._fault(unquote(self.path))
        owner.before_reply(self)
        status, headers, body = (int(fault), {}, b"") if fault.isdigit() else owner._answer(self)
        headers = {"Content-Length": len(body)} | headers
        body = b"" if self.command == "HEAD" or fault == "drop" else body[: len(body) // 2] if fault == "cut" else body
        request = Request(self.command, unquote(target.path), target.query, dict(self.headers), status, len(body))
        owner.requests.append(request)
        if fault != "drop":
            self.send_response_only(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)
        if fault in ("drop", "cut"):
            self.close_connection = True
            self.connection.shutdown(socket.SHUT_RDWR)  # Closing alone leaves it open in a forked worker.

    do_HEAD = do_GET

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()


class _Listener(http.server.ThreadingHTTPServer):
    request_queue_size = 512


class _Server:
    def __init__(self):
        self._lock = threading.Lock()
        self.reset()
        self._listener = _Listener(("127.0.0.1", 0), _Handler)
        self._listener.owner = self
        self.address = f"127.0.0.1:{self._listener.server_port}"
        threading.Thread(target=self._listener.serve_forever, args=(0.01,), daemon=True).start()

    def reset(self):
        """Forget the requests so far, and the faults to come."""
        self.requests, self.faults, self._match, self._forever = [], [], "", False
        self.before_reply = lambda handler: None

    def fail(self, *faults, match="", forever=False):
        """Spoil the next requests whose target has `match` in it.

        A fault is a status such as "503", "drop" (no reply), "cut" (half of the body) or "" (a sound reply).
        """
        self.faults, self._match, self._forever = list(faults), match, forever

    def _fault(self, target):
        with self._lock:
            if not self.faults or self._match not in target:
                return ""
            if self._forever:
                self.faults.append(self.faults[0])
            return self.faults.pop(0)

    @property
    def sent(self):
        """Bytes of reply bodies."""
        return sum(request.sent for request in self.requests)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown()
        self._listener.server_close()


class WebServer(_Server):
    """Serves a folder.

    Args:
        ranges: True, False to ignore them as `python -m http.server` does, or "no suffix" to refuse those with a 400.
        listing: Whether folders have index pages. If not, they are 404.
        query: What every request's query must be, as for a signed URL.
        tags: Whether replies have an ETag.
    """

    def __init__(self, root, *, ranges=True, listing=True, query=None, tags=True):
        super().__init__()
        self.root, self.ranges, self.listing, self.query, self.tags = Path(root), ranges, listing, query, tags
        self.url, self.options = f"http://{self.address}", {}

    def _answer(self, request):
        target = urlsplit(request.path)
        path = self.root / unquote(target.path).lstrip("/")
        if self.query is not None and (target.query != self.query or request.command != "GET"):
            return 403, {}, b""
        if ".." in path.parts or not (path.is_file() or (self.listing and path.is_dir())):
            return 404, {}, b""
        if path.is_dir():
            if not target.path.endswith("/"):
                return 301, {"Location": target._replace(path=f"{target.path}/").geturl()}, b""
            names = ["../", *(child.name + "/" * child.is_dir() for child in path.iterdir())]
            links = "".join(f'<a href="{quote(name)}">{html.escape(name)}</a>' for name in names)
            return 200, {"Content-Type": "text/html"}, f'<html><a href="?C=N">Name</a>{links}</html>'.encode()
        body, status = path.read_bytes(), path.stat()
        headers = {"ETag": f'"{status.st_mtime_ns}-{status.st_ino}"'} if self.tags else {}
        match = re.fullmatch(r"bytes=(\d*)-(\d*)", request.headers.get("Range", ""))
        if not (match and self.ranges):
            return 200, headers, body
        first, last = match.groups()
        if not first and self.ranges == "no suffix":
            return 400, {}, b""
        wanted = slice(int(first), int(last) + 1 if last else None) if first else slice(-int(last), None)
        start, stop, _ = wanted.indices(len(body))
        if start >= stop:
            return 416, {"Content-Range": f"bytes */{len(body)}"}, b""
        return 206, headers | {"Content-Range": f"bytes {start}-{stop - 1}/{len(body)}"}, body[start:stop]


class S3Server(_Server):
    """moto's server with one bucket, behind a proxy that does the counting and the failing."""

    def __init__(self):
        import boto3
        from moto.server import ThreadedMotoServer

        super().__init__()
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        self._moto.start()
        self._port = self._moto.get_host_and_port()[1]
        self.bucket = f"bucket-{uuid.uuid4().hex}"  # moto's servers in one process share their buckets.
        self.url = f"s3://{self.bucket}"
        self.options = {
            "key": "dummy-key-id",
            "secret": "dummy-secret",
            "endpoint_url": f"http://{self.address}",
            "client_kwargs": {"region_name": "us-east-1"},
        }
        session = boto3.Session("dummy-key-id", "dummy-secret", region_name="us-east-1")
        self.client = session.client("s3", endpoint_url=f"http://127.0.0.1:{self._port}")
        self.client.create_bucket(Bucket=self.bucket)

    def upload(self, folder, prefix=""):
        for path in Path(folder).rglob("*"):
            if path.is_file():
                key = prefix + path.relative_to(folder).as_posix()
                self.client.put_object(Bucket=self.bucket, Key=key, Body=path.read_bytes())

    def _answer(self, request):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._port)) as connection:
            connection.request(request.command, request.path, headers=dict(request.headers))
            response = connection.getresponse()
            hop_by_hop = ("connection", "transfer-encoding")
            headers = {name.title(): value for name, value in response.getheaders() if name.lower() not in hop_by_hop}
            return response.status, headers, response.read()

    def __exit__(self, *_):
        super().__exit__()
        self._moto.stop()
