"""What readers of encoded files share: their options, and the step from bytes to samples and batches."""

import numbers
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from datapipe.base.batch import Part
from datapipe.base.errors import DataError, listing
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
from datapipe.sources.indexed import Reader
from datapipe.sources.request import ColumnRequest

_PICTURES = ("image", "video")
_NATIVE = (*_PICTURES, "audio", "npy", "text", "other")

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
        self, members: Mapping[str, Member], key: SampleKey, memory_for: Callable[[str], Empty] = lambda _: np.empty
    ) -> tuple[dict[str, np.ndarray], Metadata]:
        """The arrays and the metadata in `members`. `memory_for(name)` gives what a picture is decoded into."""
        values: dict[str, np.ndarray] = {}
        metadata: Metadata = {}
        for name, member in members.items():
            kind = self.kind(name, member.extension)
            try:
                decoded = self._decode(name, member, kind, key, memory_for(name))
            except ImportError:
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


class EncodedReader(Reader):
    """A reader whose samples are encoded files. A format defines `_members`, `_describe` and `_decoder`.

    A backend with decoders of its own takes `_encoded(keys)`, and follows each header's `placement` and `frames`.
    """

    thread_safe = True
    _fresh_samples = True
    _decoder: Decoder
    _decoded_by_backends = True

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
                text = self._noted_metadata(key, {(id(self), key.sample): text})
            samples.append(EncodedSample(fields, values | labels, text, [*names, *labels]))
        return samples

    def _load_sample(self, index: int) -> dict[str, np.ndarray]:
        values, text = self._decoder.sample(self._members([index])[0], self._current_key)
        self._sample_notes[id(self), index] = text
        return values | self._labels(index)

    def _load_parts(self, request: ColumnRequest) -> list[Part]:
        samples, notes = [], self._sample_notes
        for place, (key, members) in enumerate(zip(request.keys, self._members(request.indices.tolist()), strict=True)):
            values, notes[id(self), key.sample] = self._decoder.sample(members, key, request.rows_of(place))
            samples.append(values | self._labels(key.sample))
        return request.gathered(samples)

    def _get_sample_metadata(self, index: int) -> Metadata:
        text = self._sample_notes.pop((id(self), index), None)
        if text is None:
            members = self._members([index])[0].items()
            small = {name: member for name, member in members if kind_of(member.extension) not in (*_PICTURES, "audio")}
            text = self._decoder.sample(small, self._current_key)[1]
        return text | self._describe(index)

    @property
    def _shape_advice(self) -> str:
        return " Pictures get one size from the reader's crop or resize=(height, width), video from sequence_length."
