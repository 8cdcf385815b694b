"""A loaded batch as its tensors and a description of the rest, for backends that carry tensors their own way.

The pickles here pass only between the parts of one loader. None is ever stored or read from a file.
"""

import io
import pickle
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from datapipe.base.errors import DataError, describe, listing
from datapipe.pipeline.job import Loaded


class _Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.tensors: list[torch.Tensor] = []

    def persistent_id(self, value: Any) -> int | None:
        if type(value) is not torch.Tensor or value.layout != torch.strided or value.is_nested or value.is_quantized:
            return None
        self.tensors.append(value.detach().resolve_conj().resolve_neg())
        return len(self.tensors) - 1


class _Unpacker(pickle.Unpickler):
    tensors: Sequence[torch.Tensor]

    def persistent_load(self, number: Any) -> torch.Tensor:
        return self.tensors[number]


def pack(loaded: Loaded) -> tuple[bytes, list[torch.Tensor]]:
    file = io.BytesIO()
    packer = _Packer(file)
    try:
        packer.dump(loaded)
    except Exception as error:
        names = {name for metadata in loaded.metadata or () for name, value in metadata.items() if not _travels(value)}
        what = f"the metadata {listing(sorted(map(repr, names)))}" if names else "the batch"
        raise DataError(
            f"For samples {listing(loaded.keys.indices if loaded.keys else (), 8)}, {what} can't be pickled to leave a "
            f'worker process ({describe(error)}). Use plain values, or backend="threads".'
        ) from error
    return file.getvalue(), packer.tensors


def unpack(description: bytes, tensors: Sequence[torch.Tensor]) -> Loaded:
    unpacker = _Unpacker(io.BytesIO(description))
    unpacker.tensors = tensors
    return unpacker.load()


def _travels(value: Any) -> bool:
    try:
        pickle.loads(pickle.dumps(value))
    except Exception:
        return False
    return True


class Failure(NamedTuple):
    """An exception on its way out of a worker, with the cause and the traceback that pickling would drop."""

    error: BaseException
    cause: BaseException | None
    trace: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        def portable(error: BaseException) -> BaseException:
            return error if _travels(error) else RuntimeError(describe(error))

        return cls(
            portable(error), error.__cause__ and portable(error.__cause__), "".join(traceback.format_exception(error))
        )

    def rebuilt(self) -> BaseException:
        self.error.__cause__ = self.cause
        (self.cause or self.error).add_note(f"In the worker process:\n{self.trace}")
        return self.error
