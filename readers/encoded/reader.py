"""What readers of encoded files share: their options, and the step from bytes to samples and batches."""

import numbers
import threading
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from datapipe.base.errors import DataError, ShapeError, listing
from datapipe.base.field_names import check_field, flatten, names_of
from datapipe.base.options import integer, one_of, plain, settings
from datapipe.base.rng import SampleKey
from datapipe.readers.encoded.decoding import decode, inflated, kind_of, undecodable
from datapipe.readers.encoded.framing import COLORS, Empty, Framing, check_pixels
from datapipe.readers.encoded.headers import Header, header_of
from datapipe.readers.encoded.images import decode_image
from datapipe.readers.encoded.media import CLIPS, Clip, decode_audio, decode_video
from datapipe.selection.crops import Crop
from datapipe.sources.base import Metadata
from datapipe.sources.indexed import BatchRequest, Reader

_PICTURES = ("image", "video")
_NATIVE = (*_PICTURES, "audio", "npy", "text", "other")
_recent = threading.local()

Takes = Callable[[str, str, Header], bool]


class Member(NamedTuple):
    """One stored file. `data` is bytes or a view of them."""

    data: Any
    extension: str
    name: str = ""
    """For messages, where the sample's origin does not name it."""


class EncodedField(NamedTuple):
    """Bytes for another decoder, without any gzip layer. `kind` is image, audio, video, npy, text or other."""

    data: Any
    kind: str
    extension: str
    header: Header


class EncodedSample(NamedTuple):
    fields: dict[str, EncodedField]
    values: dict[str, np.ndarray]
    """The arrays that are decoded already: labels, and what npz and ten members hold."""
    metadata: Metadata
    names: list[str]
    """Those of `fields` and `values` that a batch has, in its order."""


class Decoder:
    """A reader's decoding options, checked against the `kinds` that each of its fields has."""

    def __init__(
        self,
        kinds: Mapping[str, set[str]],
        *,
        crop: Any = None,
        resize: Any = None,
        color: Any = None,
        sequence_length: int | None = None,
        frame_stride: int = 1,
        clip: str = "random",
        raw: Any = (),
    ) -> None:
        self.raw = names_of(raw or ())
        self.crop, self.resize, color = _crop(crop), _resize(resize), plain(color)
        self.colors = color if isinstance(color, dict) else {}
        self.color = "rgb" if color is None or isinstance(color, dict) else color
        for value in (self.color, *self.colors.values()):
            one_of("color", value, COLORS)
        length = None if sequence_length is None else integer("sequence_length", sequence_length)
        self.clip = Clip(length, integer("frame_stride", frame_stride), one_of("clip", clip, CLIPS))
        if length is None and clip != "random":
            raise DataError("clip says where a clip of sequence_length frames starts. Pass sequence_length too.")

        def having(*wanted: str) -> list[str]:
            return [name for name, found in kinds.items() if name not in self.raw and found.intersection(wanted)]

        for name in self.raw:
            check_field(name, kinds, "raw:")
        for name in self.colors:
            check_field(name, having(*_PICTURES), "color applies to images and video, and of those")
        crop_keys = self.crop.keys if self.crop else None
        for name in crop_keys or ():
            check_field(name, having(*_PICTURES, "npy"), "crop applies to images, video and npy, and of those")
        for option, given, needed in [
            ("crop", self.crop is not None and not crop_keys, _PICTURES),
            ("resize", self.resize is not None, _PICTURES),
            ("color", color is not None, _PICTURES),
            ("sequence_length or frame_stride", self.clip != Clip(), ("video",)),
        ]:
            if given and not having(*needed):
                hint = " For npy arrays, name them in the keys of a Crop." if option == "crop" else ""
                raise DataError(
                    f"{option} applies to {' and '.join(needed)} fields, and there is none among {listing(kinds)}. "
                    f"Leave it out.{hint}"
                )

    def kind(self, name: str, extension: str) -> str:
        return "other" if name in self.raw else kind_of(extension)

    def framing(self, name: str) -> Framing:
        crop = self.crop if self.crop and (self.crop.keys is None or name in self.crop.keys) else None
        return Framing(self.colors.get(name, self.color), self.resize, crop)

    def sample(
        self, members: Mapping[str, Member], key: SampleKey, batch: "_Columns | None" = None
    ) -> tuple[dict[str, np.ndarray], Metadata]:
        """The arrays and the metadata in `members`. Pictures are decoded straight into `batch`."""
        values: dict[str, np.ndarray] = {}
        metadata: Metadata = {}
        for name, member in members.items():
            kind = self.kind(name, member.extension)
            try:
                decoded = self._decode(name, member, kind, key, batch.empty(name) if batch else np.empty)
            except (ImportError, ShapeError):
                raise
            except Exception as error:
                fault = error if isinstance(error, DataError) else undecodable(member.extension, error)
                raise DataError(f"member {member.name!r}: {fault}" if member.name else str(fault)) from error
            for field, value in decoded.items():
                if kind in ("text", "json"):
                    metadata[field] = value
                elif value.dtype.kind in "SUT":
                    metadata[field] = value.tolist()
                else:
                    values[field] = value
        return values, metadata

    def encoded(self, name: str, member: Member, key: SampleKey) -> EncodedField | None:
        """The file for another decoder, unless only `sample` can decode it, or say what is wrong with it."""
        kind, framing = self.kind(name, member.extension), self.framing(name)
        if kind not in _NATIVE or (kind == "npy" and framing.crop and framing.crop.keys):
            return None
        try:
            data = member.data if kind == "other" else inflated(member.data, member.extension)
            return EncodedField(data, kind, member.extension, header_of(data, kind, framing, self.clip, key))
        except Exception:
            return None

    def _decode(self, name: str, member: Member, kind: str, key: SampleKey, empty: Empty) -> dict[str, Any]:
        data, extension, _ = member
        if kind == "image":
            return {name: decode_image(inflated(data, extension), self.framing(name), key, empty)}
        if kind == "video":
            return {name: decode_video(inflated(data, extension), self.framing(name), self.clip, key, empty)}
        if kind == "audio":
            sound, rate = decode_audio(inflated(data, extension))
            return {name: sound, f"{name}_sample_rate": np.array(rate, np.int64)}
        value = decode(data, "" if kind == "other" else extension)
        if kind == "npy" and self.crop and name in (self.crop.keys or ()):
            if value.ndim < 2 or self.resize or np.less(value.shape[:2], self.crop.size).any():
                raise DataError(
                    f"an array of shape {value.shape} can't be cropped to {self.crop.size}: arrays are never resized. "
                    "Choose a crop that fits, without resize."
                )
            return {name: self.framing(name).apply(value, key)}
        return flatten({name: value}) if kind in ("npz", "ten") else {name: value}


def _crop(value: Any) -> Crop | None:
    if (value := plain(value)) is None:
        return None
    crop = Crop(value) if isinstance(value, numbers.Integral | list | tuple) else settings(Crop, value, "crop")  # type: ignore[arg-type]
    if crop.axes not in ((0,), (0, 1)) or np.any(crop.periodic):
        raise DataError(f"A crop of pictures takes a size or (height, width), and no axes or periodic. Got {crop}.")
    check_pixels(crop.size[0], crop.size[-1])
    return Crop((crop.size[0], crop.size[-1]), crop.keys, mode=crop.mode)


def _resize(value: Any) -> int | tuple[int, int] | None:
    if not isinstance(value := plain(value), list | tuple):
        return None if value is None else integer("resize", value)
    if len(value) != 2:
        raise DataError(f"resize must be the length of the shorter side, or (height, width), not {value!r}.")
    return integer("resize's height", value[0]), integer("resize's width", value[1])


class _Columns:
    """A batch that is filled a sample at a time. The first sample sets the fields, shapes and dtypes."""

    def __init__(self, request: BatchRequest) -> None:
        self._request, self._place = request, 0
        self.arrays: dict[str, np.ndarray] = {}

    def empty(self, name: str) -> Empty:
        return lambda shape, dtype: self._row(name, shape, dtype)

    def _row(self, name: str, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        if not self._place and name not in self.arrays:
            self.arrays[name] = self._request.empty((len(self._request.keys), *shape), dtype)
        column = self.arrays.get(name)
        if column is None or column.shape[1:] != shape or column.dtype != dtype:
            raise ShapeError(name)
        return column[self._place, ...]

    def add(self, values: Mapping[str, np.ndarray]) -> None:
        for name, value in values.items():
            row = self._row(name, value.shape, value.dtype)
            if not np.may_share_memory(row, value):
                row[...] = value
        if len(values) != len(self.arrays):
            raise ShapeError(listing(values))
        self._place += 1


class EncodedReader(Reader):
    """A reader whose samples are encoded files. A format defines `_members`, `_describe` and `_decoder`.

    A backend with decoders of its own takes `_encoded(keys)`, and follows each header's `placement` and `frames`.
    """

    thread_safe = True
    _fresh_samples = True
    _decoder: Decoder
    _ragged = False
    """Whether samples have been seen not to stack, so that trying again would only read them twice."""

    @abstractmethod
    def _members(self, indices: Sequence[int]) -> list[dict[str, Member]]:
        """Each sample's files, by field name, fetched in as few requests as can be."""

    @abstractmethod
    def _describe(self, index: int) -> Metadata:
        """The metadata that is known without reading."""

    def _labels(self, index: int) -> dict[str, np.ndarray]:
        """The fields that are known without reading."""
        return {}

    def _encoded(
        self, keys: Iterable[SampleKey], takes: Takes = lambda *_: True, *, metadata: bool = True
    ) -> list[EncodedSample]:
        """The samples, with the files that `takes(name, kind, header)` wants left undecoded. Text is metadata too."""
        keys, decoder, samples = list(keys), self._decoder, []
        for key, members in zip(keys, self._members([key.sample for key in keys]), strict=True):
            fields, names = {}, []
            values: dict[str, np.ndarray] = {}
            text: Metadata = {}
            for name, member in members.items():
                file = decoder.encoded(name, member, key)
                if file is not None and takes(name, file.kind, file.header):
                    fields[name] = file
                if file is None or name not in fields or file.kind == "text":
                    arrays, strings = decoder.sample({name: member}, key)
                    text |= strings
                else:
                    rate = file.header.rate
                    arrays = {} if rate is None else {f"{name}_sample_rate": np.array(rate, np.int64)}
                    names.append(name)
                values |= arrays
                names += arrays
            labels = self._labels(key.sample)
            if metadata:
                self._remember({key.sample: text})
                text = self._read_keyed_metadata(key)
            samples.append(EncodedSample(fields, values | labels, text, [*names, *labels]))
        return samples

    def _load_sample(self, index: int) -> dict[str, np.ndarray]:
        values, text = self._decoder.sample(self._members([index])[0], self._current_key)
        self._remember({index: text})
        return values | self._labels(index)

    def _load_batch(self, request: BatchRequest) -> dict[str, np.ndarray] | None:
        if self._ragged:
            return None
        batch, texts = _Columns(request), {}
        try:
            for key, members in zip(request.keys, self._members(request.indices.tolist()), strict=True):
                values, texts[key.sample] = self._decoder.sample(members, key, batch)
                batch.add(values | self._labels(key.sample))
        except ShapeError:
            self._ragged = True
            return None
        self._remember(texts)
        return batch.arrays

    def _remember(self, texts: dict[int, Metadata]) -> None:
        """Metadata is asked for right after a load, on the same thread, and should not cost a second read."""
        _recent.texts = weakref.ref(self), texts

    def _get_sample_metadata(self, index: int) -> Metadata:
        recent: Any = getattr(_recent, "texts", (None, {}))
        owner, texts = recent
        text = texts.pop(index, None) if owner is not None and owner() is self else None
        if text is None:
            members = self._members([index])[0].items()
            small = {name: member for name, member in members if kind_of(member.extension) not in (*_PICTURES, "audio")}
            text = self._decoder.sample(small, self._current_key)[1]
        return text | self._describe(index)

    @property
    def _shape_advice(self) -> str:
        return " Pictures get one size from the reader's crop or resize=(height, width), video from sequence_length."
