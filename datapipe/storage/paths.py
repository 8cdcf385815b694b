"""Local paths and patterns, read as the system reads them, with nothing passed over in silence."""

import errno
import fnmatch
import os
import re
import stat
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

WILDCARD = re.compile(r"[*?[]")
_NOTHING_THERE = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.EINVAL, errno.ELOOP)
"""The later ones are what a long pattern, one on Windows and a link to itself give."""


def absolute(path: str) -> str:
    """`os.path.abspath`, except that ".." after a link leads to the folder above the link's target."""
    if os.pardir not in path or os.name == "nt":
        return os.path.abspath(path)
    found = ""
    for part in Path(path).absolute().parts:
        if part == os.pardir:
            found = os.path.dirname(os.path.realpath(found) if os.path.islink(found) else found)
        else:
            found = os.path.join(found, part)
    return found


def from_file_url(url: str) -> str:
    """The path of a file:// URL. One that was made without escapes may have a name with "%" in it."""
    from urllib.request import url2pathname

    typed = url.removeprefix("file://")
    if typed.startswith("localhost/"):
        typed = typed.removeprefix("localhost")
    decoded = url2pathname(typed)
    return typed if _known_length(typed) > _known_length(decoded) else decoded


def _known_length(path: str) -> int:
    """How many of the path's leading parts exist."""
    return sum(map(os.path.exists, [Path(path), *Path(path).parents]))


def kind_of(path: str) -> str | None:
    """One of "file" and "folder", or None if the system says that there is nothing. Any other failure raises."""
    try:
        return "folder" if stat.S_ISDIR(os.stat(path).st_mode) else "file"
    except PermissionError:
        raise _closed(path) from None
    except OSError as error:
        if error.errno in _NOTHING_THERE:
            return None
        raise


def _closed(path: str) -> PermissionError:
    return PermissionError(
        f"{path}: permission is denied, for this or for a folder above it. Get access, or narrow the path or pattern "
        "so that it is left out."
    )


def entries_of(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return list(entries)
    except PermissionError:
        raise _closed(folder) from None


def matches(root: str, pattern: str) -> list[str]:
    """What `glob` finds, but that takes a folder which it can't read for an empty one, and follows links in circles."""
    whole = Path(pattern)
    parts = whole.parts[1:] if whole.anchor else whole.parts
    found = [path for path in dict.fromkeys(_matches(whole.anchor or root, parts, ())) if path != root]
    return [path for path in found if kind_of(path) == "folder"] if pattern.endswith(("/", os.sep)) else found


def _matches(folder: str, parts: Sequence[str], above: tuple[str, ...]) -> Iterator[str]:
    """`above` has the real paths of the folders that "**" has come through."""
    if not parts:
        yield folder
        return
    part, rest = parts[0], parts[1:]
    if not WILDCARD.search(part):
        path = absolute(os.path.join(folder, part))
        kind = kind_of(path)
        if kind == "folder" or (not rest and (kind or os.path.lexists(path))):
            yield from _matches(path, rest, above)
        return
    if part == "**":
        yield from _matches(folder, rest, above)
        above = (*above, os.path.realpath(folder))
    fits = re.compile(fnmatch.translate(os.path.normcase(part))).match
    for entry in entries_of(folder):
        # Only the superuser may enter the lost+found that lies at the top of many disks.
        hidden = entry.name == "lost+found" or (entry.name.startswith(".") and not part.startswith("."))
        if hidden or not fits(os.path.normcase(entry.name)):
            continue
        if entry.is_symlink() and entry.is_dir():
            beside, name = os.path.split(absolute(os.path.join(folder, os.readlink(entry.path))))
            if beside == folder and fits(os.path.normcase(name)) and not name.startswith("."):
                advice = "so what it holds counts twice. Narrow the pattern, or remove the link."
                warnings.warn(f"{entry.path} is another name for {name}, {advice}", stacklevel=1)
        if not rest and part != "**":
            yield entry.path
        elif entry.is_symlink() and kind_of(entry.path) is None:
            warnings.warn(f"{entry.path} links to nothing, so it is passed over. Mend or remove it.", stacklevel=1)
        elif not entry.is_dir():
            yield from () if rest else [entry.path]
        elif part != "**":
            yield from _matches(entry.path, rest, above)
        elif not (entry.is_symlink() and leads_back(entry.path, above)):
            yield from _matches(entry.path, parts, above)


def leads_back(link: str, above: Sequence[str]) -> bool:
    """Whether following `link` would come to one of these real paths again."""
    target = os.path.realpath(link)
    return any(Path(folder).is_relative_to(target) for folder in above)
