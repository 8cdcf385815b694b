"""What a reader would load, and what it leaves out."""

import itertools
from typing import Any

from datapipe.arrays import ArrayReader
from datapipe.base.errors import DataError
from datapipe.base.field_names import flatten
from datapipe.base.memory import dtype_name
from datapipe.sources.base import Sample
from datapipe.sources.indexed import Reader
from datapipe.sources.stream import StreamReader


def sample_of(reader: Reader | StreamReader, index: int) -> Sample:
    if isinstance(reader, Reader):
        if not -len(reader) <= index < len(reader):
            raise DataError(f"There is no sample {index}: there are {len(reader)}.")
        return reader[index]
    for sample in itertools.islice(reader, index, None) if index >= 0 else ():
        return sample
    raise DataError(f"The stream has no sample {index}.")


def describe_reader(reader: Reader | StreamReader, index: int = 0) -> dict[str, Any]:
    """Plain JSON about the data, with the shapes and the metadata of one sample."""
    report = {
        "reader": type(reader).__name__,
        "files": len(reader._source_locations),
        "samples": len(reader) if isinstance(reader, Reader) else None,
        "reading": None,
    }
    if isinstance(reader, ArrayReader) and -len(reader) <= index < len(reader):
        return report | _describe_arrays(reader, index % len(reader))
    data, metadata = sample_of(reader, index)
    fields = {name: {"shape": list(v.shape), "dtype": dtype_name(v.dtype)} for name, v in flatten(data).items()}
    return report | {"fields": fields, "metadata": metadata, "left_out": {}}


def _describe_arrays(reader: ArrayReader, index: int) -> dict[str, Any]:
    """This reads no values, so it is quick however large a sample is."""
    layout, reading = reader._layout_of(index), reader._catalog.reading
    fields: dict[str, Any] = {}
    for name, field in layout.fields.items():
        array = field.array
        stored = {
            "dtype": array.dtype.name,
            "stored_shape": list(array.shape),
            "dims": list(array.dims) if any(array.dims) else None,
            "chunks": array.chunks and list(array.chunks),
            "compression": array.compression,
            "static": not field.outer_axes and (reading.sample_axis is not None or reading.window is not None),
        }
        if reading.window is None or field.time_axis is None:
            fields[name] = {"shape": list(field.shape), **stored}
            continue
        for part, frames in reading.window.lengths.items():
            fields[f"{part}/{name}"] = {"shape": [frames, *field.shape], **stored}
    fields |= {cut.mask: {"shape": [cut.size], "dtype": "bool"} for cut in layout.cuts if cut.mask}
    unchosen = {name: "not among the chosen fields" for name in layout.contents.stored if name not in layout.fields}
    left_out = dict(sorted((layout.contents.left_out | unchosen).items()))
    return {
        "reading": str(reading),
        "fields": fields,
        "metadata": reader._indexed_metadata(index),
        "left_out": left_out,
    }
