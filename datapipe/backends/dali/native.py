"""The native route: DALI decodes the files that FileReader and TarReader find, with the plan's crops and clips."""

import copy
import functools
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from datapipe.backends.dali.runtime import DaliError, DaliField, Graph, Runner, as_parts, byte_strings
from datapipe.base.batch import Part
from datapipe.base.errors import DataError, describe, listing
from datapipe.base.field_names import check_field, flatten, name_of, nest
from datapipe.base.memory import as_tensor
from datapipe.base.options import integer, one_of, plain
from datapipe.base.rng import BatchKeys, SampleKey
from datapipe.pipeline.reading import Read
from datapipe.sources.base import Metadata, Sample
from datapipe.sources.indexed import Reader
from datapipe.sources.request import ColumnRequest
from datapipe.sources.splitting import Subset
from datapipe.storage.fetching import Needs

# What DALI was seen to decode as the Python decoders do. It refuses or misreads other variants.
_IMAGES = {
    "JPEG": ("YCbCr", "Gray", "RGB", "CMYK", "YCCK"),
    "PNG": ("RGB", "RGBA", "L", "P", "1", "I;16", "RGB;16B"),
    "WEBP": ("RGB", "RGBA"),
    "BMP": ("RGB", "L", "P", "1"),
    "TIFF": ("RGB", "L", "I;16"),
    "PPM": ("RGB", "L"),
}
_SOUNDS = ("WAV", "WAVEX", "FLAC", "OGG", "AIFF")
_CPU_CODECS, _GPU_CODECS = ("vp8", "vp9", "mjpeg"), ("h264", "hevc", "mpeg4", "av1")
_PIXEL_FORMATS = ("yuv420p", "yuvj420p")
_DTYPES = ("bool", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)), "float16", "float32", "float64")


class UnsupportedError(DataError):
    """The data is sound, but DALI can't decode it."""


@dataclass
class Hints:
    """What the native route makes of the files.

    Attributes:
        keys: New names for fields, such as `{"jpg": "image", "cls": "label"}`.
        layout: "HWC", or "CHW" to put the channels of images and video frames first.
        sequence_length: The frames in a clip, for a reader that has no `sequence_length` of its own.
    """

    keys: Mapping[str, str] = field(default_factory=dict)
    layout: str = "HWC"
    sequence_length: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(keys := plain(self.keys), dict):
            raise DataError(f"hints: keys must be like {{'jpg': 'image'}}, not {keys!r}.")
        self.keys = {name_of(old, "hints"): name_of(new, "hints") for old, new in keys.items()}
        one_of("hints: layout", self.layout, ("HWC", "CHW"))
        if self.sequence_length is not None:
            integer("hints: sequence_length", self.sequence_length)


class _Recipe(NamedTuple):
    """Files that agree in these can share a run of one pipeline."""

    kind: str
    dtype: str
    channels: int


def unsplit(reader: Any) -> Any:
    """The reader that a split is a view of."""
    return unsplit(reader.reader) if isinstance(reader, Subset) else reader


def has_files(reader: Any) -> bool:
    """Whether a reader's samples are encoded files, with no step of a subclass's that DALI would bypass."""
    reader = unsplit(reader)
    return (
        reader._decoded_by_backends and reader._fresh_samples and not (reader._keeps_epoch or reader._keeps_generator)
    )


class NativeReader(Reader):
    """Stands in for a reader that `has_files`."""

    thread_safe = True
    feeds_operators = False
    """Whether DALI takes the samples next, so that those on a GPU stay there."""

    def __init__(self, reader: Reader, runner: Runner, hints: Hints, lenient: bool) -> None:
        super().__init__()
        self._outer, self._runner, self._hints, self.lenient = reader, runner, hints, lenient
        self._files = unsplit(reader)
        self.kinds: dict[str, str] = {}
        """The kind of each field that has been met as a file."""
        self._warned = False
        if (length := hints.sequence_length) is not None:
            decoder = copy.copy(self._files._decoder)
            if decoder.clip.length not in (None, length):
                raise DataError(f"hints: sequence_length is {length}, and the reader's is {decoder.clip.length}.")
            decoder.clip = decoder.clip._replace(length=length)
            self._files = copy.copy(self._files)
            self._files._decoder = decoder

    def __len__(self) -> int:
        return len(self._outer)

    @property
    def _storage_waits(self) -> bool:
        return self._files._storage_waits

    def _add_needs(self, keys: BatchKeys, needs: Needs) -> None:
        self._files._add_needs(self._outer._routes(keys)[0].keys, needs)

    def _origin_of(self, index: int) -> str:
        return self._outer._origin_of(index)

    def _number_of(self, index: int) -> int:
        return self._outer._number_of(index)

    def _release_handles(self) -> None:
        self._runner.close()
        self._files._release_handles()

    def _inner(self, key: SampleKey) -> SampleKey:
        return self._outer._routes(BatchKeys.of([key]))[0].keys[0]

    def layout(self, name: str) -> str:
        """DALI's names for the axes of a field, if it is a picture."""
        old = next((old for old, new in self._hints.keys.items() if new == name), name)
        return {"image": self._hints.layout, "video": f"F{self._hints.layout}"}.get(self.kinds.get(old, ""), "")

    def survey(self) -> bool:
        """Whether there is work for DALI, going by the first sample. It raises for one that DALI can't decode."""
        try:
            self._files._encoded([self._inner(SampleKey(0, 0, 0))], self._takes, metadata=False)
        except UnsupportedError as error:
            raise UnsupportedError(f"{self._origin_of(0)}: {error}") from None
        except (DataError, OSError):
            return True  # A damaged file is an error at its own batch.
        kinds = set(self.kinds.values())
        if self._hints.sequence_length is not None and "video" not in kinds:
            raise DataError("hints: sequence_length applies to video, and there is none. Leave it out.")
        if self._hints.layout != "HWC" and not kinds & {"image", "video"}:
            raise DataError("hints: layout applies to images and video, and there are none. Leave it out.")
        return bool(kinds or self._hints.keys)

    def _takes(self, name: str, kind: str, header: Any) -> bool:
        self.kinds[name] = kind
        if kind == "npy":
            return header.variant == "plain" and header.dtype in _DTYPES
        if kind == "text" or (kind == "image" and self._files._decoder.framing(name).color == "labels"):
            return False  # Resizing labels must pick the very pixels that the other backends pick.
        if (obstacle := _obstacle(kind, header, self._runner.gpu is not None)) is None:
            return True
        problem = f"DALI can't decode {name!r}, which is {obstacle}"
        if not self.lenient:
            raise UnsupportedError(f"{problem}. Pass DaliLoader(fallback=True) or native=False, or convert the files.")
        if not self._warned:
            self._warned = True
            warnings.warn(f"{problem}. Such files are decoded without it.", stacklevel=2)
        return False

    def _read_whole(self, request: ColumnRequest, metadata: bool) -> tuple[list[Part], list[Metadata]]:
        fields, notes = self._decoded(request.keys, metadata)
        return as_parts(fields, to_host=not self.feeds_operators), notes

    def _decoded(self, outer: BatchKeys, metadata: bool) -> tuple[dict[str, DaliField], list[Metadata]]:
        """Samples that differ in their fields are an error."""
        keys = list(self._outer._routes(outer)[0].keys)
        samples = self._files._encoded(keys, self._takes, metadata=metadata)
        names = samples[0].names
        if any(sample.names != names and set(sample.names) != set(names) for sample in samples):
            raise DataError("the samples differ in their fields.")
        columns = {name: self._column(name, samples) for name in names}
        if self._files._subsampling_groups:
            rows = [
                flatten(self._files._as_sample({name: columns[name][place] for name in names}, key, copy=False)[0])
                for place, key in enumerate(keys)
            ]
            columns = {name: [row[name] for row in rows] for name in rows[0]}
        if renames := self._hints.keys:
            for name in renames:
                check_field(name, columns, "hints: key")
            if len(new := [renames.get(name, name) for name in columns]) > len(set(new)):
                raise DataError(f"hints: keys gives two fields one name ({listing(new)}). Choose another.")
            columns = dict(zip(new, columns.values(), strict=True))
        return columns, [sample.metadata for sample in samples]

    def _column(self, name: str, samples: Sequence[Any]) -> DaliField:
        column: list[Any] = [None] * len(samples)
        groups: defaultdict[_Recipe, list[int]] = defaultdict(list)
        for place, sample in enumerate(samples):
            if (file := sample.fields.get(name)) is not None:
                groups[_Recipe(file.kind, file.header.dtype, file.header.channels)].append(place)
            elif self._hints.layout == "CHW" and self.kinds.get(name) in ("image", "video"):
                column[place] = as_tensor(np.moveaxis(sample.values[name], -1, -3), name)
            else:
                column[place] = as_tensor(sample.values[name], name)
        for recipe, places in groups.items():
            decoded = self._decode(recipe, [samples[place].fields[name] for place in places])
            if len(places) == len(samples):
                return decoded
            for place, tensor in zip(places, decoded, strict=True):
                column[place] = tensor
        return column

    def _decode(self, recipe: _Recipe, files: list[Any]) -> DaliField:
        feeds: dict[str, Any] = {"data": byte_strings(file.data for file in files)}
        if recipe.kind in ("image", "video"):
            feeds |= _geometry([file.header for file in files])
        if recipe.kind == "video":
            feeds["frames"] = [np.array(file.header.frames, np.int32) for file in files]
        options = recipe, "size" in feeds, self._hints.layout
        return self._runner.run(options, functools.partial(_define, *options), feeds)["decoded"]

    def _load_sample(self, index: int) -> Any:
        return self._assemble_keyed(self._key_for(index))[0]

    def _assemble_keyed(self, key: SampleKey) -> Sample:
        try:
            columns, (metadata,) = self._decoded(BatchKeys.of([key]), metadata=True)
        except DaliError as error:
            sample = self._files._read_keyed(self._inner(key))  # If the file is damaged, this says how.
            problem = f"DALI can't decode it ({describe(error)})"
            if not self.lenient or self._hints.keys or self._hints.layout != "HWC":
                raise UnsupportedError(f"{problem}. Pass DaliLoader(native=False), or convert the file.") from error
            warnings.warn(f"{self._origin_of(key.sample)}: {problem}, so it is decoded without it.", stacklevel=2)
            return sample
        return nest({name: column[0].cpu() for name, column in columns.items()}), metadata


class NativeRead(Read):
    """Takes the place of a job's read."""

    reader: NativeReader
    changes_fields = True

    def release(self) -> None:
        self.reader.close()


def _obstacle(kind: str, header: Any, on_gpu: bool) -> str | None:
    """What a file is, if DALI can't decode that."""
    if kind == "image":
        if header.variant not in _IMAGES.get(header.format, ()):
            return f"a {header.format} of mode {header.variant}"
        if (header.channels == 4 and header.variant != "RGBA") or (
            header.variant == "RGB;16B" and header.channels != 3
        ):
            return f"a {header.format} of mode {header.variant} that must become {header.channels} channels"
    if kind == "audio" and header.format not in _SOUNDS:
        return f"{header.format} audio"
    if kind == "video":
        if header.format not in _CPU_CODECS + _GPU_CODECS * on_gpu:
            return f"{header.format} video" + " (that needs a GPU)" * (header.format in _GPU_CODECS)
        if header.variant not in _PIXEL_FORMATS or header.channels != 3:
            return f"video in {header.variant}" + " that must become grey" * (header.channels != 3)
    return None


def _geometry(headers: list[Any]) -> dict[str, np.ndarray]:
    """The window of each picture that is decoded and, if any is scaled, the part of it that makes the patch."""
    numbers = [number for header in headers for pair in (header.size, *header.placement) for number in pair]
    stored, scaled, corner, size = np.array(numbers, np.int32).reshape(-1, 4, 2).swapaxes(0, 1).copy()
    if all(header.size == header.placement.scaled for header in headers):
        return {"start": corner, "shape": size}
    scale = stored / scaled
    low, high = corner * scale, (corner + size) * scale
    reach = np.where(scale == 1, 0, np.ceil(scale) + 1)  # The filter reads this far beyond the patch.
    start, stop = np.maximum(np.floor(low - reach), 0), np.minimum(np.ceil(high + reach), stored)
    window = {"start": start.astype(np.int32), "shape": (stop - start).astype(np.int32)}
    patch = {"roi_start": low - start, "roi_end": high - start, "size": size}
    return window | {name: values.astype(np.float32) for name, values in patch.items()}


def _define(recipe: _Recipe, resized: bool, layout: str, graph: Graph) -> dict[str, Any]:
    def fed(*names: str) -> dict[str, Any]:
        return {name: graph.source(lambda feeds, name=name: feeds[name]) for name in names}  # type: ignore[misc]

    fn, types, data = graph.dali.fn, graph.dali.types, fed("data")["data"]
    device = "mixed" if graph.on_gpu else "cpu"
    if recipe.kind == "audio":
        return {"decoded": fn.decoders.audio(data)[0]}
    if recipe.kind == "npy":
        return {"decoded": fn.decoders.numpy(data)}
    if recipe.kind == "other":
        return {"decoded": data}
    if recipe.kind == "video":
        picture = fn.slice(
            fn.decoders.video(data, device=device, **fed("frames")), axes=[1, 2], **fed("start", "shape")
        )
    else:
        # DALI's defaults would reduce a 16-bit picture to 8-bit RGB.
        deep, colors = recipe.dtype == "uint16", {1: types.GRAY, 3: types.RGB, 4: types.ANY_DATA}
        picture = fn.decoders.image_slice(
            data,
            device=device,
            axes=[0, 1],
            dtype=types.UINT16 if deep else types.UINT8,
            output_type=types.ANY_DATA if deep else colors[recipe.channels],
            **fed("start", "shape"),
        )
    if resized:
        picture = fn.resize(picture, **fed("roi_start", "roi_end", "size"))
    if layout == "CHW":
        picture = fn.transpose(picture, perm=[0, 3, 1, 2] if recipe.kind == "video" else [2, 0, 1])
    return {"decoded": picture}
