"""Stand-ins for storage that waits. They count requests and their overlap, so that no test needs a clock."""

import functools
import os
import threading

from datapipe.storage import mounts


class Overlap:
    """Holds each request back until `wanted` are waiting together. Requests that come one by one never get there."""

    def __init__(self, wanted):
        self.wanted, self.peak, self._waiting = wanted, 0, 0
        self._open, self._lock = threading.Event(), threading.Lock()

    def __call__(self, *_):
        with self._lock:
            self._waiting += 1
            self.peak = max(self.peak, self._waiting)
        if self.peak >= self.wanted or not self._open.wait(10):
            self._open.set()
        with self._lock:
            self._waiting -= 1


class NetworkMount:
    """Makes local files count as a network's, with nothing cached.

    Attributes:
        advised: The name, start and stop of each range that the system was asked to read ahead.
        before_open: Is called before a file in `folder` is opened.
    """

    def __init__(self, monkeypatch, folder):
        self.advised, self.before_open, self.cached, self._misses = [], lambda: None, False, 0
        self._folder = str(folder)
        monkeypatch.setattr(mounts, "is_networked", lambda device: True)
        monkeypatch.setattr(mounts, "cache_misses", self._count)
        monkeypatch.setattr(os, "open", functools.partial(self._open, os.open))
        monkeypatch.setattr(os, "posix_fadvise", self._advise)

    def _count(self):
        self._misses += not self.cached
        return self._misses

    def _open(self, real, path, *arguments, **options):
        if str(path).startswith(self._folder):
            self.before_open()
        return real(path, *arguments, **options)

    def _advise(self, descriptor, start, size, advice):
        self.advised.append((os.path.basename(os.readlink(f"/proc/self/fd/{descriptor}")), start, start + size))


def eventually(condition):
    pause = threading.Event()
    return any(condition() or pause.wait(0.01) for _ in range(2000))
