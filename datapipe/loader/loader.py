"""The loader: it joins a dataset, a plan and a backend, and owns the epoch and the saved position."""

import dataclasses
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping
from time import perf_counter
from typing import Any, Self

from datapipe.backends import Backend
from datapipe.backends.choice import choose_backend, choose_workers
from datapipe.base.errors import DataError
from datapipe.base.options import flag, integer, one_of, plain
from datapipe.base.ranks import joined_ranks, resolve_rank
from datapipe.pipeline.dataset import Dataset
from datapipe.pipeline.delivery import DeviceStage, LoaderStats
from datapipe.pipeline.job import Job
from datapipe.pipeline.ragged import ConcatCollator, PadCollator
from datapipe.plan.base import Batching, Cursor, Plan
from datapipe.plan.indexed import IndexedPlan
from datapipe.plan.order import Extent, Order, SamplerOrder, Sequential, Shuffle, WindowShuffle, as_order
from datapipe.plan.stream import StreamPlan
from datapipe.sources.adapters import is_path
from datapipe.sources.indexed import Reader


class DataLoader:
    """Iterates over batches in an order, and with random draws, that depend only on the seed and the epoch.

    Each new iteration starts the next epoch, unless `set_epoch` or `load_state_dict` came in between.

    Args:
        dataset: A Dataset, a Reader or StreamReader, a path, or any torch dataset.
        batch_size: The samples in a batch of this rank.
        shuffle: A bool, or an order: `Shuffle()`, `WindowShuffle(...)` or `Weighted(...)`.
        seed: The seed of the order and of every draw. It must be equal on all ranks.
        sampler: Gives the order of all ranks together, in place of `shuffle`.
        drop_last: Leave out the samples that don't fill an epoch's last step.
        steps_per_epoch: Make epochs consecutive slices of an endless series of passes over the data.
        backend: "auto", a backend's name, an object such as `TorchLoader(...)`, or `{"name": ..., **options}`.
        num_workers: 0 loads in the calling thread. The default is one a core for a thread-safe reader, and else 0.
        prefetch_factor: The batches loaded ahead, for each worker.
        collate_fn: Makes a batch from a list of `(TensorDict, metadata)`, or of a torch dataset's own items.
        collate_metadata: Yield `(batch, list of metadata)`.
        mask_key: Add a field of this name that is False for the repeats that even out the ranks.
        rank: The data-parallel rank. The default comes from `torch.distributed`, or else from torchrun, and follows
            a process group that is started later, as by Lightning.
        world_size: The number of data-parallel ranks.
        on_error: "raise", or "replace" to put a repeatable substitute in place of an unreadable sample.
        max_failures: The most samples that a rank replaces in one iteration before it gives up.
        timeout: The most seconds to wait for a batch.
    """

    batch_sampler = None  # Lightning expects one wherever there is a `sampler`.

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        *,
        shuffle: bool | Order | Mapping[str, Any] = False,
        seed: int = 0,
        sampler: Any = None,
        drop_last: bool = False,
        steps_per_epoch: int | None = None,
        backend: str | Backend | Mapping[str, Any] = "auto",
        num_workers: int | None = None,
        prefetch_factor: int = 2,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        collate_metadata: bool = False,
        mask_key: str | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        on_error: str = "raise",
        max_failures: int = 100,
        timeout: float | None = None,
    ) -> None:
        self.dataset = Dataset._of(dataset)
        self._owns_reader = is_path(dataset)
        reader = self.dataset.reader
        self.batch_size, self.seed = integer("batch_size", batch_size), integer("seed", seed, 0)
        if self.seed >= 2**64:
            raise DataError(f"seed must be below 2**64, not {seed}.")
        unbuilt = collate_fn in (PadCollator, ConcatCollator)
        if collate_fn is not None and (unbuilt or not callable(collate_fn)):
            raise DataError(f"collate_fn must be a callable such as PadCollator(...), not {collate_fn!r}.")
        if mask_key is not None and not (isinstance(mask_key, str) and mask_key):
            raise DataError(f"mask_key must be a field name or None, not {mask_key!r}.")
        self._follows_ranks = rank is None and world_size is None
        ranks = resolve_rank(rank, world_size)
        steps = None if steps_per_epoch is None else integer("steps_per_epoch", steps_per_epoch)
        batching = Batching(self.batch_size, self.seed, *ranks, flag("drop_last", drop_last), steps)
        self._workers = choose_workers(reader, num_workers, prefetch_factor, timeout)
        replace = one_of("on_error", on_error, ("raise", "replace")) == "replace"
        if not isinstance(reader, Reader) and (sampler is not None or replace or not isinstance(shuffle, bool)):
            raise DataError('A stream has no indices, so it takes no sampler, no order and no on_error="replace".')
        self._with_metadata = flag("collate_metadata", collate_metadata)
        self._job = Job(
            self.dataset, collate_fn=collate_fn, with_metadata=collate_metadata, mask_key=mask_key, replace=replace
        )
        self._choices = (backend, shuffle, sampler)
        self._open(batching)
        stream_workers = self._plan.workers if isinstance(self._plan, StreamPlan) else None
        self._device_stage = DeviceStage(
            self.dataset, integer("max_failures", max_failures, 0), stream_workers, mask_key
        )
        self._run: Generator[Any, None, None] | None = None
        self._restored: Cursor | None = None
        self._begun: Cursor | None = None
        """The restored position, if the latest iteration started from it."""
        self._next: Cursor | None = None
        self._lag: int | None = None
        """How far a trainer's count of epochs is ahead of this loader's."""
        self._resumed_at_end = False
        self._go_to(self._plan.start(0))

    def _open(self, batching: Batching) -> None:
        (given, shuffle, sampler), reader = self._choices, self.dataset.reader
        backend = choose_backend(given, reader)
        plan: Plan
        if isinstance(reader, Reader):
            plan = _indexed_plan(reader, batching, shuffle, sampler, backend)
        else:
            plan = StreamPlan(batching, reader.shuffle_buffer, bool(shuffle), self._workers.count)
        backend.open(self._job, self._workers, plan)
        self.backend, self._plan, self.rank, self.world_size = backend, plan, batching.rank, batching.world_size
        self.num_workers = getattr(backend, "workers", self._workers).count  # A backend may change the default.

    def _follow_ranks(self) -> None:
        """Plan again if the ranks have joined since this loader was built. Or each would load all of the data."""
        ranks = joined_ranks() if self._follows_ranks else None
        if ranks is None or ranks == (self.rank, self.world_size):
            return
        saved, chosen, last = self._restored and self._plan.save(self._restored), self._next, self._place[0].epoch
        self._end_run()
        self.backend.close()
        self._open(dataclasses.replace(self._plan.batching, rank=ranks[0], world_size=ranks[1]))
        if saved:
            self.load_state_dict(saved)
        if chosen or not saved:
            self.set_epoch(chosen.epoch if chosen else last + 1)

    def __len__(self) -> int:
        """The steps in a whole epoch, which are the same on every rank."""
        self._follow_ranks()
        return len(self._plan)

    @property
    def sampler(self) -> "_TrainerEpochs":
        """For trainers, such as Lightning's, that announce each epoch by `loader.sampler.set_epoch`."""
        return _TrainerEpochs(self)

    @property
    def epoch(self) -> int:
        """The epoch of the next batch, if training carries on from `state_dict()`."""
        cursor = self._cursor()
        return cursor.epoch + cursor.finished

    @property
    def stats(self) -> LoaderStats:
        """How long the training loop has waited, and where the time went."""
        return self._device_stage.stats

    def set_epoch(self, epoch: int) -> None:
        """Make the next iteration this epoch: from the restored position if it lies in it, or else from its start."""
        epoch, restored = integer("epoch", epoch, 0), self._restored
        if restored is None and self._begun is not None and epoch == self._begun.epoch == self.epoch:
            restored = self._restored = self._begun  # Looking at a batch must not lose the restored position.
        if restored is not None and epoch == restored.epoch:
            return self._go_to(restored)
        if restored is not None and not (restored.finished and epoch == restored.epoch + 1):
            if restored.epoch or restored.position:
                warnings.warn(
                    f"set_epoch({epoch}) discards the restored position in epoch {restored.epoch + restored.finished}. "
                    "To resume, loop over `range(loader.epoch, epochs)`.",
                    stacklevel=2,
                )
            self._restored = None
        self._go_to(self._plan.start(epoch))

    def state_dict(self) -> dict[str, Any]:
        """Where the batches handed over have got to, as plain JSON that is the same on every rank."""
        return self._plan.save(self._cursor())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration carry on from `state`, on any backend, batch size or number of ranks."""
        self._follow_ranks()
        self._end_run()
        cursor = self._restored = self._plan.restore(plain(state))
        self._lag = self._begun = None
        self._go_to(cursor)
        if cursor.finished:
            self._next = None

    def _go_to(self, cursor: Cursor) -> None:
        self._next = cursor
        self._place: tuple[Cursor, int | None] = (cursor, 0)
        """A cursor, and how many of its tasks have been handed over. None is all."""

    def _cursor(self) -> Cursor:
        cursor, done = self._place
        if done is None or cursor.finished:
            return cursor._replace(position=cursor.stop)
        return self._plan.advance(cursor, done) if done else cursor

    def __iter__(self) -> Iterator[Any]:
        asked = perf_counter()
        self._follow_ranks()
        self._end_run()
        cursor = self._next or self._plan.start(self._place[0].epoch + 1)
        self._begun = cursor if cursor == self._restored else None
        self._next, self._restored, self._place = None, None, (cursor, 0)
        if cursor.finished:
            return
        open_ended = isinstance(self._plan, StreamPlan) and self._plan.batching.steps_per_epoch is None
        run = self._run = self._device_stage.deliver(self.backend.run(self._plan.tasks(cursor)), find_last=open_ended)
        try:
            for loaded, done in run:
                self._place = (cursor, done)
                self.stats.wait_seconds += perf_counter() - asked
                yield (loaded.data, loaded.metadata) if self._with_metadata else loaded.data
                asked = perf_counter()
                if self._run is not run:
                    raise RuntimeError(
                        "This iteration was ended by a newer one, by load_state_dict or by close. A loader runs one "
                        "iteration at a time: build a second loader for a second loop."
                    )
            if self._next is None:
                self._place = (cursor, None)
        finally:
            if self._run is run:
                self._end_run()

    def _end_run(self) -> None:
        run, self._run = self._run, None
        if run is not None:
            run.close()

    def close(self) -> None:
        """Stop the workers and release the files. The loader can be used again, and keeps its position."""
        self._end_run()
        self.backend.close()
        self._job.release()
        self.dataset.reader.close() if self._owns_reader else self.dataset.reader._release_handles()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return (
            f"DataLoader({self.dataset.reader!r}, batch_size={self.batch_size}, backend={self.backend.name!r}, "
            f"num_workers={self.num_workers}, rank={self.rank}, world_size={self.world_size})"
        )


@dataclasses.dataclass
class _TrainerEpochs:
    loader: DataLoader

    def set_epoch(self, epoch: int) -> None:
        loader, restored = self.loader, self.loader._restored
        watching, loader._resumed_at_end = loader._resumed_at_end, False
        if loader._lag is None:
            # Lightning counts an epoch that max_steps cut short as done, yet runs the rest of it when it resumes.
            loader._lag = 0 if restored is None else max(0, epoch - restored.epoch - restored.finished)
            loader._resumed_at_end = restored is not None and restored.finished
        elif watching and loader._place[1] == 1 and not loader._cursor().finished:
            # Resumed at an epoch's end under max_steps, it ends the next epoch after one batch. Don't skip the rest.
            loader._lag += 1
            return loader._go_to(loader._cursor())
        loader.set_epoch(max(0, epoch - loader._lag))


def _indexed_plan(reader: Reader, batching: Batching, shuffle: Any, sampler: Any, backend: Backend) -> IndexedPlan:
    order: Order
    if sampler is not None:
        order = SamplerOrder(sampler)
        if shuffle is not False:
            raise DataError("sampler and shuffle both give an order. Pass one of them.")
    elif isinstance(shuffle, bool):
        order = Sequential() if not shuffle else WindowShuffle() if reader._reads_whole_shards else Shuffle()
    else:
        order = as_order(shuffle)
    order = backend.order(order, explicit=shuffle is not True)
    return IndexedPlan(batching, Extent(len(reader), reader._block_sizes), order, adaptable=shuffle is True)
