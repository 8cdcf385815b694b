"""Other loaders, each under the few settings that can be its fastest."""

import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import samples
from benchmarks.data import CROP, INPUTS, WELL_CHANNELS
from benchmarks.samples import Load, Samples
from benchmarks.spec import CORES, Arrays, Contender, Job, as_arrays

Source = Callable[[Job], Any]
Collate = Callable[[Sequence[Arrays]], Arrays]


def _source(load: Load) -> Source:
    return lambda job: Samples(load, job.path, job.length)


def _stack(rows: Sequence[Arrays]) -> Arrays:
    return {key: np.stack([row[key] for row in rows]) for key in rows[0]}


def _tensors(collate: Collate, rows: Sequence[Arrays]) -> dict[str, Any]:
    from torch import from_numpy

    return {key: from_numpy(array) for key, array in collate(rows).items()}


def _torch(source: Source, workers: int, job: Job, *, collate: Collate = _stack) -> Iterable[Any]:
    from torch.utils.data import DataLoader

    # torch's own stacking is the faster, since a worker's goes straight into shared memory.
    collate_fn = None if collate is _stack else partial(_tensors, collate)
    return DataLoader(
        source(job), job.batch, shuffle=True, num_workers=workers, persistent_workers=workers > 0, collate_fn=collate_fn
    )


def _grain(
    source: Source, job: Job, *, threads: int = 0, processes: int = 0, decode: Any = None, collate: Collate = _stack
) -> Iterable[Any]:
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    rows = grain.MapDataset.source(source(job)).shuffle(seed=0).repeat()
    # Batching before the prefetch makes a thread's task a batch, not a sample.
    batches = (rows.map(decode) if decode else rows).batch(job.batch, batch_fn=collate)
    stream = batches.to_iter_dataset(grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads))
    if processes:
        stream = stream.mp_prefetch(grain.MultiprocessingOptions(num_workers=processes, per_worker_buffer_size=2))
    return stream


def _spdl(source: Source, job: Job, *, in_flight: int = 0, collate: Collate = _stack) -> Iterator[Arrays]:
    from spdl.pipeline import PipelineBuilder

    rows, builder = source(job), PipelineBuilder()
    if in_flight:
        builder = builder.add_source(index for batch in job.indices() for index in batch)
        builder = builder.pipe(rows.__getitem__, concurrency=in_flight).aggregate(job.batch).pipe(collate)
    else:
        builder = builder.add_source(job.indices())
        builder = builder.pipe(lambda batch: collate([rows[index] for index in batch]), concurrency=CORES)
    pipeline = builder.add_sink(2 * CORES).build(num_threads=in_flight or CORES)
    with pipeline.auto_stop():
        yield from pipeline


def _with_workers(name: str, open_loader: Callable[[int, Job], Iterable[Any]], **options: Any) -> dict[str, Contender]:
    return {
        name: Contender(partial(open_loader, 0), **options),
        f"{name}-workers": Contender(partial(open_loader, CORES), **options),
    }


def torch(load: Load, name: str = "torch", collate: Collate = _stack, **options: Any) -> dict[str, Contender]:
    return _with_workers(name, partial(_torch, _source(load), collate=collate), **options)


def many_workers(load: Load, count: int = 4 * CORES) -> dict[str, Contender]:
    """More workers than cores, for reads that wait on the storage."""
    return {"torch-many-workers": Contender(partial(_torch, _source(load), count))}


def spdl(load: Load, name: str = "spdl", in_flight: int = 0, collate: Collate = _stack) -> dict[str, Contender]:
    """A batch a thread or, to hide latency, `in_flight` samples at once."""
    return {name: Contender(partial(_spdl, _source(load), in_flight=in_flight, collate=collate))}


def grain(
    source: Source, dataset: str | None = None, decode: Any = None, collate: Collate = _stack
) -> dict[str, Contender]:
    open_loader = partial(_grain, source, decode=decode, collate=collate)
    return {
        "grain-threads": Contender(partial(open_loader, threads=CORES), dataset=dataset),
        "grain-workers": Contender(partial(open_loader, processes=CORES), dataset=dataset),
    }


def general(load: Load, collate: Collate = _stack) -> dict[str, Contender]:
    """The loaders that take any per-sample function."""
    return torch(load, collate=collate) | grain(_source(load), collate=collate) | spdl(load, collate=collate)


def physicsnemo(
    reader: str, name: str = "physicsnemo", cut_block: bool = False, **options: Any
) -> dict[str, Contender]:
    """One of PhysicsNeMo's readers, in the calling thread and with a prefetch thread a core."""

    def open_loader(workers: int, job: Job) -> Iterable[Any]:
        from physicsnemo import datapipes

        # Its HDF5 reader can't subsample, and a slice is cheaper than its SubsamplePoints.
        class Block(datapipes.Transform):
            def __call__(self, data: Any) -> Any:
                rows = samples.random_block()
                return data.apply(lambda field: field[rows])

        source = getattr(datapipes, reader)(job.path, **options)
        dataset = datapipes.Dataset(source, transforms=Block() if cut_block else None, num_workers=max(workers, 1))
        return datapipes.DataLoader(dataset, batch_size=job.batch, shuffle=True, prefetch_factor=2 if workers else 0)

    return _with_workers(name, open_loader)


def the_well() -> dict[str, Contender]:
    def source(job: Job) -> Any:
        from the_well.data import WellDataset

        return WellDataset(job.path, n_steps_input=INPUTS, return_grid=False, boundary_return_type=None)

    def view(batch: Any) -> Arrays:
        return {
            f"{ours}/{key.split('/')[1]}": batch[theirs].numpy()[..., channels]
            for ours, theirs in (("input", "input_fields"), ("target", "output_fields"))
            for key, channels in WELL_CHANNELS.items()
        }

    return _with_workers("the_well", partial(_torch, source), view=view)


def litdata() -> dict[str, Contender]:
    def open_loader(workers: int, job: Job) -> Iterable[Any]:
        from litdata import StreamingDataLoader, StreamingDataset

        dataset = StreamingDataset(job.path, shuffle=True)
        return StreamingDataLoader(dataset, batch_size=job.batch, num_workers=workers, persistent_workers=workers > 0)

    return _with_workers("litdata", open_loader, dataset="shards-litdata")


def array_record() -> dict[str, Contender]:
    def source(job: Job) -> Any:
        from grain.sources import ArrayRecordDataSource

        return ArrayRecordDataSource(sorted(map(str, Path(job.path).iterdir())))

    return grain(source, "shards-grain", samples.raw_row)


def webdataset(dataset: str) -> dict[str, Contender]:
    def decode(sample: dict[str, Any]) -> Arrays:
        return samples.crop_jpeg(io.BytesIO(sample["jpg"])) if "jpg" in sample else samples.raw_row(sample["bin"])

    def open_loader(workers: int, job: Job) -> Iterable[Any]:
        from torch.utils.data import DataLoader
        from webdataset import WebDataset

        tars = sorted(map(str, Path(job.path).iterdir()))
        stream = WebDataset(tars, shardshuffle=len(tars), empty_check=False).shuffle(256).map(decode)
        return DataLoader(stream, job.batch, num_workers=workers, persistent_workers=workers > 0)

    return _with_workers("webdataset", open_loader, dataset=dataset)


def image_folder() -> dict[str, Contender]:
    """ImageFolder with torchvision's own decoder; the per-sample peers use Pillow."""

    def source(job: Job) -> Any:
        from torchvision import datasets, transforms
        from torchvision.io import decode_image

        return datasets.ImageFolder(job.path, transforms.RandomCrop(CROP), loader=decode_image)

    def view(batch: Any) -> Arrays:
        return as_arrays({"jpg": batch[0].permute(0, 2, 3, 1)})

    return _with_workers("imagefolder", partial(_torch, source), view=view)
