"""Whether what an earlier run stored was made from the same files, by the same code and settings."""

import itertools
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from datapipe.arrays.layout.catalog import Catalog
from datapipe.base.errors import DataError, listing
from datapipe.base.rng import is_user_code
from datapipe.shards.code import own_version
from datapipe.shards.digest import Digest, digest
from datapipe.storage.discovery import locate
from datapipe.storage.fingerprint import Skip, files_in, fingerprint
from datapipe.storage.links import PREFIX_VARIABLES, SUFFIXES, hdf5_links
from datapipe.storage.location import Origin
from datapipe.storage.waiting import side_by_side

_MAX_NAMED_FILES = 100_000
"""In one folder that users' code names. The name may be there by chance, so the folder's size is bounded."""


class Recipe:
    """What a reader and its transforms are made of.

    Args:
        digests: Of the reader and of each transform, from before they ran.
        origins: The files that the readers among them declare.
        skip: Tells the results themselves, which may lie in a folder that is read.

    Attributes:
        name: It changes with the settings, the code and the files, apart from those to which these only link.
        doubt: Why it may stay the same after a change, if it may.
    """

    def __init__(self, digests: Sequence[Digest], origins: Sequence[Origin], skip: Skip) -> None:
        self._digests, self._skip = digests, skip
        self._declared, self._named, doubts = list(origins), list[Origin](), list[str]()
        for own in digests:
            self._named += map(locate, sorted(own.maps))
            if own.unknown:
                doubts.append(
                    f"the reader or a transform holds what can't be compared ({listing(sorted(own.unknown))})"
                )
            if own.reads and (named := _named_files(own.texts, skip)):
                self._named += named
            elif own.reads:
                doubts.append("the reader or a transform reads files, and which ones can't be told")
        stamps = fingerprint([*self._declared, *self._named], skip)
        prefixes = [os.environ.get(variable) for variable in PREFIX_VARIABLES]
        self.name = digest([own_version(), [own.name for own in digests], stamps.name, prefixes])
        self.doubt = next(iter(doubts), stamps.doubt)

    def links(self) -> list[str]:
        """The paths to which the files lead, such as a virtual dataset's sources. All that may link are opened."""
        inside = (file for origin in self._named for file in files_in(origin, self._skip))
        found = hdf5_links([*self._declared, *self._named, *(file for file in inside if str(file).endswith(SUFFIXES))])
        for catalog in (catalog for own in self._digests for catalog in own.holding(Catalog)):
            if any(map(is_user_code, catalog.formats.values())):
                found.update(*side_by_side(partial(_watched, catalog), range(len(catalog)), waits=catalog.waits))
                catalog.close()
        return sorted(found)


def stamp_of_links(links: Sequence[str]) -> str:
    return fingerprint(locate(path) for path in links if os.path.isfile(path)).name


def _watched(catalog: Catalog, file: int) -> list[str]:
    with suppress(DataError, OSError):  # Reading the file's samples meets this again, and reports it.
        return [str(origin) for origin, _ in catalog.entry(file).stamps]
    return []


def _named_files(texts: set[str], skip: Skip) -> list[Origin] | None:
    """The files and folders that these texts name, or begin a name in. None if some of them can't be followed."""
    paths, here = set[str](), Path.cwd()
    for text in texts:
        if re.fullmatch(r"\w+://\S*", text):
            return None
        with suppress(ValueError):  # Not every text can be a path.
            path = os.path.expanduser(text)
            paths.add(path if os.path.exists(path) else os.path.dirname(path))
    found = [locate(path) for path in sorted(paths) if os.path.exists(path)]
    # "." and "/" are in much code that means no folder by them.
    named: list[Origin] = [place for place in found if not here.is_relative_to(str(place)) and not skip(place)]
    with suppress(OSError):
        if not any(next(itertools.islice(files_in(place, skip), _MAX_NAMED_FILES, None), None) for place in named):
            return named
    return None
