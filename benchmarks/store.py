"""An object store on loopback: GET and HEAD with byte ranges, each answered after a delay."""

import asyncio
import contextlib
import multiprocessing
import re
import socket
from collections.abc import Iterator
from functools import partial
from pathlib import Path

LATENCY = 0.02


def _respond(root: Path, request: str) -> bytes:
    method, target, _ = request.split(" ", 2)
    path = root.parent / target.lstrip("/")
    if ".." in path.parts or not path.is_relative_to(root) or not path.is_file():
        return b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n"
    body, head = path.read_bytes(), "HTTP/1.1 200 OK"
    if match := re.search(r"^range: *bytes=(\d*)-(\d*)", request, re.IGNORECASE | re.MULTILINE):
        first, last = match.groups()
        wanted = slice(int(first), int(last) + 1 if last else None) if first else slice(-int(last), None)
        start, stop, _ = wanted.indices(len(body))
        head = f"HTTP/1.1 206 Partial Content\r\nContent-Range: bytes {start}-{stop - 1}/{len(body)}"
        body = body[wanted]
    head += f"\r\nAccept-Ranges: bytes\r\nContent-Length: {len(body)}\r\n\r\n"
    return head.encode() + (b"" if method == "HEAD" else body)


async def _talk(root: Path, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            request = await reader.readuntil(b"\r\n\r\n")
            await asyncio.sleep(LATENCY)
            writer.write(_respond(root, request.decode("latin-1")))


async def _listen(root: Path, listener: socket.socket) -> None:
    # One event loop, not a thread a connection: the server shares its cores with the loader that is being timed.
    server = await asyncio.start_server(partial(_talk, root), sock=listener, backlog=1024)
    await server.serve_forever()


@contextlib.contextmanager
def serve(root: Path) -> Iterator[str]:
    """Serve a folder from another process, and give its URL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        process = multiprocessing.get_context("fork").Process(target=lambda: asyncio.run(_listen(root, listener)))
        process.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/{root.name}"
        finally:
            process.kill()
            process.join()
