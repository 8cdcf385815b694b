"""Zarr stores: the walk over their metadata. `arrays` reads the chunks."""

import json
from collections.abc import Iterator
from typing import Any

from datapipe.arrays import ArrayReader, Format, Location, Source
from datapipe.arrays.layout.catalog import errors_naming
from datapipe.base.errors import DataError
from datapipe.base.limits import MAX_HEADER_BYTES, check_header_size, check_tree
from datapipe.base.options import flag, one_of
from datapipe.readers.zarr.anemoi import describe_anemoi, is_anemoi, normalization
from datapipe.readers.zarr.arrays import as_array
from datapipe.readers.zarr.stores import DOCUMENTS, Store, open_store
from datapipe.storage.held import HeldOrigin

Node = dict[str, Any]
"""An array's or group's metadata. One of version 2 gets version 3's "node_type" and "attributes"."""


class ZarrFormat(Format):
    """Zarr stores of version 2 or 3. `missing_chunks` is as for `ZarrReader`."""

    origin_type = (Location, HeldOrigin)
    extensions = (".zarr", ".zarr.zip", ".zip")
    markers = ("zarr.json", ".zgroup", ".zarray", ".zmetadata")

    def __init__(self, *, missing_chunks: str = "fill") -> None:
        self.missing_chunks = one_of("missing_chunks", missing_chunks, ("fill", "error"))

    def open(self, origin: Any) -> Source:
        store = _store_of(origin)
        source = Source(resources=[store])
        for count, (path, node) in enumerate(_nodes(store, source)):
            check_tree(path, count)
            if node["node_type"] == "group":
                prefix = f"{path}/" if path else ""
                source.attrs.update((prefix + name, value) for name, value in node.get("attributes", {}).items())
                continue
            with source.setting_aside(path or "data"):
                array = as_array(store, path, node, self.missing_chunks == "error")
                if isinstance(array, str):
                    source.left_out[path or "data"] = array
                else:
                    source.arrays[path or "data"] = array
        if is_anemoi(source):
            describe_anemoi(source)
        else:
            source.cf = any(any(array.dims) for array in source.arrays.values())
        return source


class ZarrReader(ArrayReader, format=ZarrFormat()):
    """Reads Zarr stores of version 2 or 3, sharded or zipped. A store whose root is an array has the field "data".

    Args:
        path: As for `ArrayReader`. Any zarr `Store`, `Group` or `Array` may stand for a path, and so may
            "reference://", with kerchunk's references as "fo" in `storage_options`.
        missing_chunks: "fill" reads an absent chunk as the fill value, as the format says. "error" refuses it, which
            is sound only for a store written with `write_empty_chunks=True`.
        **options: As for `ArrayReader`.
    """

    def __init__(self, path: Any, *, missing_chunks: str = "fill", **options: Any) -> None:
        super().__init__(path, format=ZarrFormat(missing_chunks=missing_chunks), **options)

    def normalization(self, *, min_std: float = 0.0, tendencies: bool = False) -> dict[str, Any]:
        """The arguments with which `Normalize` standardizes an Anemoi data set's variables by its own statistics.

        Args:
            min_std: Smaller deviations are raised to this.
            tendencies: Give those of the change over the window's `step` or, without a window, from date to date.
        """
        entry = self._catalog.entry(0)
        with errors_naming(entry):
            return normalization(entry.layout, self._catalog.reading.window, min_std, flag("tendencies", tendencies))


def _store_of(origin: Any) -> Store:
    if isinstance(origin, Location):
        return open_store(origin)
    if origin.reader != "zarr":
        raise DataError("this is not a Zarr store. Pass it to open_reader.")
    from datapipe.readers.zarr.held import HeldStore  # It imports zarr-python, which a path may never need.

    return HeldStore(origin)


def _nodes(store: Store, source: Source) -> Iterator[tuple[str, Node]]:
    root = _read_nodes(store, [""])[0]
    # Consolidated metadata can be stale, so it is used only where listing is slow or impossible.
    if store.lists_slowly and (listed := _consolidated(store, root)):
        yield from listed
        return
    if root is None:
        raise DataError(
            "this is not a Zarr store, or it has lost its metadata: there is no zarr.json, .zgroup or .zarray. "
            "Restore that file, or write the store again."
        )
    yield from _below(store, "", root, source)


def _below(store: Store, path: str, node: Node, source: Source) -> Iterator[tuple[str, Node]]:
    yield path, node
    if node["node_type"] == "array":
        return
    paths = [f"{path}/{name}".lstrip("/") for name in sorted(store.folders(path)) if not name.startswith(".")]
    for child, found in zip(paths, _read_nodes(store, paths), strict=True):
        if found is not None:
            yield from _below(store, child, found, source)
        elif child.rpartition("/")[2].startswith("__"):
            continue  # Such as __MACOSX. The name alone can't tell, since xarray gives one to an unnamed array.
        elif store.looks_like_a_node(child):
            raise DataError(
                f"{child!r} holds chunks or arrays but has lost its metadata (zarr.json, .zarray or .zgroup). "
                "Restore that file, or remove the folder."
            )
        else:
            source.left_out[child] = "a folder that is not part of the Zarr hierarchy"


def _read_nodes(store: Store, paths: list[str]) -> list[Node | None]:
    # Reading a little past the limit shows that a file is too large. Servers and zip files are asked for whole objects.
    limit = MAX_HEADER_BYTES + 1 if store.watch("") else None
    keys = [f"{path}/{name}".lstrip("/") for path in paths for name in DOCUMENTS]
    documents = {
        key: _parsed(key, data) for key, data in zip(keys, store.fetch([(k, None, limit) for k in keys]), strict=True)
    }
    return [_node(documents, path) for path in paths]


def _node(documents: dict[str, Any], path: str) -> Node | None:
    current, array, group, attrs = (documents.get(f"{path}/{name}".lstrip("/")) for name in DOCUMENTS)
    if current is not None or (array is None and group is None):
        return current
    return {**(array or group or {}), "node_type": "array" if array else "group", "attributes": attrs or {}}


def _parsed(key: str, data: bytes | None) -> Any:
    if data is None:
        return None
    check_header_size(len(data), key)
    try:
        return json.loads(bytes(data))
    except ValueError as error:
        raise DataError(f"{key} is not valid JSON ({error}). Restore it, or write the store again.") from error


def _consolidated(store: Store, root: Node | None) -> list[tuple[str, Node]]:
    if root is not None and root.get("zarr_format") == 3:
        members = (root.get("consolidated_metadata") or {}).get("metadata")
        return [("", root), *sorted(members.items())] if members else []
    documents = (_parsed(".zmetadata", store.fetch([(".zmetadata", None, None)])[0]) or {}).get("metadata", {})
    paths = sorted({key.rpartition("/")[0] for key in documents})
    return [(path, node) for path in paths if (node := _node(documents, path))]
