"""Files in which each sample, or each trajectory, is a group."""

import fnmatch
import re
from collections import defaultdict
from typing import Any

from datapipe.arrays.source import Source
from datapipe.base.errors import DataError, listing
from datapipe.base.schema import Schema
from datapipe.storage.discovery import natural


def split_groups(source: Source, pattern: str) -> dict[str, Source]:
    """A source for each group that matches `pattern`, in natural order. Each also has all that lies outside them."""
    levels = pattern.strip("/").split("/")

    def divide(path: str) -> tuple[str | None, str]:
        *head, rest = path.split("/", len(levels))
        inside = len(head) == len(levels) and all(map(fnmatch.fnmatchcase, head, levels))
        return ("/".join(head), rest) if inside else (None, path)

    names = {divide(path)[0] for path in source.arrays} - {None}
    if not names:
        groups = listing(sorted({path.rpartition("/")[0] for path in source.arrays} - {""}), 8)
        raise DataError(f"no group that holds arrays matches sample_groups={pattern!r}. Groups: {groups}.")
    parts = {str(name): Source(cf=source.cf, resources=source.resources) for name in sorted(names, key=natural)}
    for kind in ("arrays", "attrs", "left_out", "broken"):
        members: defaultdict[str | None, dict[str, Any]] = defaultdict(dict)
        for path, value in getattr(source, kind).items():
            group, name = divide(path)
            members[group][name] = value
        for name, part in parts.items():
            setattr(part, kind, members[None] | members[name])
    for name, part in parts.items() if source.described else ():
        own = {path: info for path, info in source.described.items() if divide(path)[0] in (None, name)}
        part.described = dict(Schema(own).renamed({path: divide(path)[1] for path in own}))
    return parts


def refuse_numbered_groups(source: Source) -> None:
    """Read along axis 0, such a file would give samples that each hold one row of every case."""
    members: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
    for path in source.arrays:
        if match := re.match(r"((?:[^/]*/)*?[^/0-9]*)([0-9]+)/(.+)", path):
            members[match[1], match[2]].add(match[3])
    by_stem: defaultdict[str, list[set[str]]] = defaultdict(list)
    for (stem, _), names in members.items():
        by_stem[stem].append(names)
    for stem, groups in by_stem.items():
        if len(groups) > 1 and all(names == groups[0] for names in groups):
            raise DataError(
                f"it has {len(groups)} numbered groups with the same members. If each is a sample, pass "
                f'sample_groups="{stem}*". Otherwise pass sample_axis=0, or sample_axis=None if the file is one sample.'
            )
