"""GRIB files. `framing` finds the messages, `index` keeps their keys, and `stacking` makes arrays of their `fields`."""

import copy
import os
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from datapipe.arrays import ArrayReader, Format, Location, Source
from datapipe.arrays.format import Asked
from datapipe.base.errors import DataError
from datapipe.base.options import check_options
from datapipe.readers.grib.fields import check_names, chosen_fields
from datapipe.readers.grib.filtering import as_filter, keys_of, passing
from datapipe.readers.grib.index import index_of
from datapipe.readers.grib.stacking import add_fields
from datapipe.readers.index_cache import index_folder

_Folder = str | os.PathLike[str] | None


class GribFormat(Format):
    """GRIB 1 and 2. The options are as for `GribReader`."""

    origin_type = Location
    extensions = (".grib", ".grib1", ".grib2", ".grb", ".grb1", ".grb2")
    signatures = (b"GRIB",)
    _asked = Asked()

    def __init__(self, *, filter: Mapping[str, Any] | None = None, index_dir: _Folder = None) -> None:
        if not isinstance(index_dir, str | os.PathLike | None) or "://" in str(index_dir):
            raise DataError(f"index_dir must be the path of a local folder, not {index_dir!r}.")
        self.filter, self._index_dir = as_filter(filter), index_dir

    def _narrowed(self, asked: Asked) -> Format:
        narrowed = copy.copy(self)
        vars(narrowed).update(_asked=asked)
        return narrowed

    def open(self, origin: Location) -> Source:
        with closing(origin.blob()) as blob:
            index = index_of(blob, index_folder(self._index_dir, "grib"), keys_of(self.filter))
            source, messages = Source(resources=[blob]), passing(index, self.filter)
            if fields := chosen_fields(index, blob, messages, self._asked, source):
                add_fields(source, fields, index, blob, self._asked)
            check_names(index, messages, self._asked, source)
        return source


class GribReader(ArrayReader, format=GribFormat()):
    """Reads GRIB 1 and 2 through ecCodes, as float32 fields along (time, [number], [level], y, x).

    Args:
        path: As for `ArrayReader`.
        filter: Read only the messages whose ecCodes keys have these values. A list allows any of its values.
        index_dir: Where indexes are kept. The default is datapipe/grib-index in the user's cache folder.
        **options: As for `ArrayReader`.
    """

    def __init__(
        self, path: Any, *, filter: Mapping[str, Any] | None = None, index_dir: _Folder = None, **options: Any
    ) -> None:
        check_options(type(self), options, *type(self).__mro__)
        if options.get("format") is None:
            options["format"] = GribFormat(filter=filter, index_dir=index_dir)
        elif filter is not None or index_dir is not None:
            raise DataError("filter and index_dir are options of the format. Give them to that, or leave out format.")
        super().__init__(path, **options)
