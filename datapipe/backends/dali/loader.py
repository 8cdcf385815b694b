"""NVIDIA DALI as a backend. Importing this module does not import DALI."""

import dataclasses
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from time import perf_counter
from typing import Any

import torch
from tensordict import TensorDict

from datapipe.backends.base import Backend, Workers
from datapipe.backends.dali.native import Hints, NativeReader, UnsupportedError, has_files, unsplit
from datapipe.backends.dali.operators import Operators
from datapipe.backends.dali.runtime import AT_ONCE, DaliField, Runner, load_dali, threads_for
from datapipe.backends.processes import TorchLoader
from datapipe.backends.threads import ThreadLoader
from datapipe.base.errors import DataError, SampleError, describe
from datapipe.base.field_names import flatten, nest
from datapipe.base.options import flag, integer, one_of, settings
from datapipe.base.rng import BatchKeys
from datapipe.pipeline.collate import columns, stack
from datapipe.pipeline.job import Job, Loaded
from datapipe.plan.base import Plan, Task
from datapipe.sources.base import Sample

_log = logging.getLogger("datapipe")


class DaliLoader(ThreadLoader):
    """Threads read the planned batches and feed them to DALI, which decodes files and runs `pipeline`.

    Args:
        pipeline: DALI operators, which run on samples before the Dataset's transforms. Either a function
            `(fields, random)` that returns a dict of nodes, or a dict with a function `(field, random)` for each name.
            `random` gives parameters that are keyed on the sample, and may be left out.
        device: Where DALI runs: "cpu", "gpu", or "auto" for the Dataset's GPU, unless a later step needs the host.
        num_threads: DALI's own threads for a batch. By default half the cores, or all with fewer than two workers.
        native: Let DALI decode the files of a FileReader or TarReader. Otherwise the reader does.
        hints: For that route: `{"keys": {old: new}, "layout": "CHW", "sequence_length": frames}`.
        fallback: Warn and load without DALI where it is missing or can't decode the data, instead of raising.

    Attributes:
        route: On `loader.backend`: "native", "external_source" or, after a fallback, "torch".
    """

    name = "dali"
    route: str | None = None
    _substitute: Backend | None = None

    def __init__(
        self,
        pipeline: Callable[..., Any] | Mapping[str, Callable[..., Any]] | None = None,
        *,
        device: str = "auto",
        num_threads: int | None = None,
        native: bool = True,
        hints: Mapping[str, Any] | None = None,
        fallback: bool = False,
    ) -> None:
        self._operators = None if pipeline is None else Operators(pipeline)
        self.device = one_of("DaliLoader's device", device, ("auto", "cpu", "gpu"))
        self.num_threads = None if num_threads is None else integer("num_threads", num_threads)
        self.native, self.fallback = flag("native", native), flag("fallback", fallback)
        self.hints = settings(Hints, {} if hints is None else hints, "hints")

    @classmethod
    def check_runtime(cls) -> None:
        load_dali()

    def open(self, job: Job, workers: Workers, plan: Plan | None = None) -> None:
        assert plan is not None
        hinted = self.hints != Hints()
        # The Torch backend would ignore operators and hints.
        replaceable = self.fallback and self._operators is None and not hinted
        self._pool = self._substitute = native = None
        try:
            self.check_runtime()
            runner = Runner(plan.batching.batch_size, self.num_threads or threads_for(workers.count), self._gpu(job))
            if self.native and has_files(job.reader):
                native = NativeReader(job.reader, runner, self.hints, self.fallback and not replaceable)  # type: ignore[arg-type]
                native = native if native.survey() else None
        except (ImportError, UnsupportedError) as error:
            if not replaceable:
                raise
            reason = str(error).partition(" Pass DaliLoader(")[0]
            warnings.warn(f"The Torch backend is used instead of DALI. {reason}", stacklevel=3)
            self.route, self._substitute = "torch", TorchLoader()
            self._substitute.open(job, workers, plan)
            return super().open(job, workers, plan)
        if native is not None:
            native.lenient = self.fallback
            if workers.by_default and workers.count > 1:
                # A set count also keeps batches off the calling thread, where one pipeline would leave cores idle.
                workers = dataclasses.replace(workers, count=max(workers.count, AT_ONCE), by_default=False)
        elif hinted:
            raise DataError(
                "hints are for files that DALI decodes, from a FileReader or an uncompressed TarReader, with "
                "native=True. Leave them out, and use transforms."
            )
        self.route = "external_source" if native is None else "native"
        super().open(_DaliJob(job, runner, native, self._operators), workers, plan)

    def _gpu(self, job: Job) -> int | None:
        if job.device is None or job.device.type != "cuda":
            obstacle = 'the Dataset is not on one. Pass Dataset(..., device="cuda")'
        elif job.stage or job.collate_fn is not None:
            obstacle = "transforms and collate_fn run after it, on the host. Use batch_transforms or pipeline instead"
        elif self.native and has_files(job.reader) and unsplit(job.reader)._subsampling_groups:
            obstacle = "coordinated_subsampling runs after it, on the host. Leave that out"
        else:
            return None if self.device == "cpu" else job.device.index
        if self.device == "gpu":
            raise DataError(f'DALI can\'t run on a GPU, because {obstacle}, or pass DaliLoader(device="auto").')
        return None

    def run(self, tasks: Iterator[Any]) -> Iterator[Loaded]:
        return super().run(tasks) if self._substitute is None else self._substitute.run(tasks)

    def close(self) -> None:
        super().close()
        if self._substitute is not None:
            self._substitute.close()
        elif self.route is not None:
            self.job.release()

    def __repr__(self) -> str:
        return f"DaliLoader(device={self.device!r}, route={self.route!r})"


class _DaliJob(Job):
    """The loader's job, with DALI between the read and the transforms."""

    def __init__(self, job: Job, runner: Runner, native: NativeReader | None, operators: Operators | None) -> None:
        self.__dict__.update(job.__dict__)
        self._runner, self._native, self._operators = runner, native, operators

    def release(self) -> None:
        super().release()
        self._runner.close()
        if self._native is not None:
            self._native.close()

    def _read(self, task: Task, seed: bool) -> tuple[Loaded, list[Sample] | None]:
        if self._native is None:
            return super()._read(task, seed)
        loaded = Loaded(task.keys)
        try:
            # Columns, until `_finish`: pictures on a GPU must not be put in samples, which are on the CPU.
            loaded.data, loaded.metadata = self._native.read(task.keys, self.with_metadata or bool(self.collate_fn))
            return loaded, None
        except Exception as error:
            failure = describe(error)  # Reading the samples one by one shows which is at fault.
        samples = [self._read_sample(self._native, key, loaded, seed) for key in task.keys]
        if not loaded.failures:
            _log.warning("DALI could only decode a batch one sample at a time. Decoding it whole gave: %s", failure)
        return loaded, samples

    def _finish(self, loaded: Loaded, keys: BatchKeys, samples: list[Sample] | None, padding: int, seed: bool) -> None:
        start = perf_counter()
        if self._operators is not None:
            if samples is not None:
                loaded.data, loaded.metadata = [data for data, _ in samples], [metadata for _, metadata in samples]
            loaded.data, samples = self._operated(self._operators, loaded.data, keys), None
        if samples is None and isinstance(loaded.data, dict):
            samples = self._assembled(loaded, len(keys))
        seconds = perf_counter() - start
        super()._finish(loaded, keys, samples, padding, seed)
        loaded.transform_seconds += seconds
        if self._native is None and self._operators is None:
            start = perf_counter()
            loaded.data = self._runner.carry(loaded.data)
            loaded.collate_seconds += perf_counter() - start

    def _operated(self, operators: Operators, data: Any, keys: BatchKeys) -> dict[str, DaliField]:
        try:
            if isinstance(data, list) and not isinstance(data[0], Mapping):
                raise DataError(f"it needs samples with named fields, not a {type(data[0]).__name__}. Return dicts.")
            if isinstance(data, list):
                data = columns([row if isinstance(row, TensorDict) else nest(flatten(row)) for row in data])
            fields = {name: _on_one_device(column) for name, column in flatten(data).items()}
            return operators(self._runner, fields, list(keys), self._native.layout if self._native else lambda _: "")
        except Exception as error:
            raise SampleError(f"Could not run the DALI pipeline on {self._naming(keys)}: {describe(error)}") from error

    def _assembled(self, loaded: Loaded, size: int) -> list[Sample] | None:
        """Make the columns in `loaded.data` a batch or, if they don't stack, samples."""
        fields = {name: self._stacked(name, column) for name, column in loaded.data.items()}
        if not any(isinstance(column, list) for column in fields.values()):
            on_gpu = any(getattr(column, "is_cuda", False) for column in fields.values())
            loaded.data = nest(fields, (size,), None if on_gpu else "cpu")
            return None
        rows = (nest({name: column[place] for name, column in fields.items()}) for place in range(size))
        return list(zip(rows, loaded.metadata or [{} for _ in range(size)], strict=True))

    def _stacked(self, name: str, column: DaliField) -> Any:
        if not isinstance(column, list):
            return column
        column = [value.cpu() for value in column]
        kinds = {(value.dtype, value.shape) for value in column if isinstance(value, torch.Tensor)}
        return column if len(kinds) > 1 else stack(name, column, self.memory)


def _on_one_device(column: DaliField) -> DaliField:
    mixed = isinstance(column, list) and len({value.device for value in column}) > 1
    return [value.cpu() for value in column] if mixed else column
