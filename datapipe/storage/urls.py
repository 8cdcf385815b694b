"""URLs taken apart, so that credentials reach the server and nothing else."""

import posixpath
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from datapipe.base.errors import DataError

# The second form is a password with a slash in it, which a port and a path must not be mistaken for.
_USER = re.compile(r"[^/?#]*@|[^/:?#@\[]+:(?![0-9]*(?:[/?#]|$)|:)[^@]*@")
_WEB_TAIL = re.compile(r"[?#]|$")
_OTHER_TAIL = re.compile(r"::[\w+:]+://|\?[\w-]+=|$")
_SIGNATURE = re.compile(r"(?i)(?<=[?&])(x-amz-[\w-]+|x-goog-[\w-]+|signature|expires|awsaccesskeyid|sig|s[et])=[^&]*")
_SECRET_OPTION = re.compile(r"(?i)key|secret|token|pass|auth|cred|cookie")
_AS_TYPED = "%/:@!$&'()*+,;=?[]"


class Url(NamedTuple):
    scheme: str
    user: str
    """With its "@", or empty."""
    path: str
    """With the host or bucket. A web URL's is percent-encoded."""
    tail: str
    """A query, or the rest of an fsspec chain. Files within a folder inherit it."""

    @classmethod
    def parse(cls, text: str) -> "Url":
        scheme, _, rest = text.partition("://")
        user = match[0] if (match := _USER.match(rest)) else ""
        url = cls(scheme.lower(), user, "", "")
        path = (_WEB_TAIL if url.web else _OTHER_TAIL).split(rest[len(user) :], maxsplit=1)[0]
        tail = rest[len(user) + len(path) :]
        return url._replace(path=path.rstrip("/") or path[:1], tail=tail.partition("#")[0] if url.web else tail)

    @property
    def web(self) -> bool:
        return self.scheme in ("http", "https")

    @property
    def name(self) -> str:
        name = self.path.rpartition("/")[2]
        return unquote(name) if self.web else name

    @property
    def audience(self) -> tuple[str, str]:
        """Whom one set of credentials is for: a server, or all buckets of an object store."""
        return self.scheme, "" if self.scheme in ("s3", "s3a", "gs", "gcs") else self.path.partition("/")[0].lower()

    @property
    def parent(self) -> "Url":
        """The folder of this file. An object store's query names one version of one file, and is left behind."""
        tail = self.tail if self.web or self.tail.startswith("::") else ""
        return self._replace(path=posixpath.dirname(self.path), tail=tail)

    def __str__(self) -> str:
        chain = f"::{Url.parse(self.tail[2:])}" if self.tail.startswith("::") else ""
        return f"{self.scheme}://{self.path}{chain}"

    def __repr__(self) -> str:
        return f"Url({str(self)!r})"

    def child(self, relative: str) -> "Url":
        if ".." in relative.split("/"):
            raise DataError(f"{self}: the name {relative!r} leads outside this folder. Use a name within it.")
        # The root of an archive or of a set of references has an empty path.
        folder = self.path and f"{self.path.rstrip('/')}/"
        return self._replace(path=folder + (quote(relative) if self.web else relative)) if relative else self

    def with_credentials(self, suffix: str = "") -> str:
        """What a client is given. Escapes stay as typed, because a signature covers them."""
        if not self.web:
            return f"{self.scheme}://{self.user}{self.path}{self.tail}"
        host, slash, path = f"{self.path}{suffix}".partition("/")
        return f"{self.scheme}://{self.user}{host}{slash}{quote(path + self.tail, _AS_TYPED)}"

    def identity(self, options: Mapping[str, Any]) -> str:
        """What tells this file from others, without the credentials that are renewed. Only for hashing."""
        settings = sorted(item for item in _values(options) if not _SECRET_OPTION.search(item[0]))
        return repr((self.scheme, self.user.partition(":")[0], self.path, _SIGNATURE.sub("", self.tail), settings))

    def scrub(self, text: str, options: Mapping[str, Any]) -> str:
        """A client's message, without this URL's credentials or the values of `options`."""
        given = [self.user, self.tail, *(value for _, value in _values(options))]
        words = {word for value in given for word in [value, *re.split(r"[\s:@?&=]+", value)]}
        for word in sorted(words | set(map(unquote, words)) | {quote(w, "") for w in words}, key=len, reverse=True):
            if len(word) > 3 and word not in ("http", "https"):
                text = text.replace(word, "***")
        return without_credentials(text)


def without_credentials(text: str) -> str:
    """Any text, with the user, password and query cut out of each URL in it."""
    return re.sub(r"""\w+://[^\s'"]+""", lambda match: str(Url.parse(match[0])), text)


def _values(option: Any, name: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(option, Mapping | list | tuple):
        for key, value in option.items() if isinstance(option, Mapping) else enumerate(option):
            yield from _values(value, f"{name}/{key}")
    elif isinstance(option, str | bytes | int) and not isinstance(option, bool):
        yield name, option.decode(errors="replace") if isinstance(option, bytes) else str(option)
