"""datapipe as its users call it: the public API, with default settings."""

from collections.abc import Callable, Iterable
from typing import Any

from benchmarks import samples
from benchmarks.data import BLOCK, CROP, INPUTS
from benchmarks.samples import GRID_KEYS, MEAN, NOISE, POINT_KEYS, STD
from benchmarks.spec import CORES, Arrays, Contender, Job, as_arrays


def loader(source: Any, batch: int, **options: Any) -> Any:
    import datapipe as dp

    return dp.DataLoader(source, batch, shuffle=True, **options)


def reader(name: str, path: Any, **options: Any) -> Any:
    import datapipe.readers

    return getattr(datapipe.readers, name)(path, **options)


def subsampling(**options: Any) -> dict[str, Any]:
    return {"n_points": BLOCK, "target_keys": list(POINT_KEYS), **options}


def only(open_loader: Callable[[Job], Iterable[Any]], **options: Any) -> dict[str, Contender]:
    return {"datapipe": Contender(open_loader, **options)}


def read(name: str, **options: Any) -> dict[str, Contender]:
    return only(lambda job: loader(reader(name, job.path, **options), job.batch))


def series() -> dict[str, Contender]:
    return read("HDF5Reader", time_window={"inputs": INPUTS, "targets": 1, "axis": 1})


def shards() -> dict[str, Contender]:
    return only(lambda job: loader(job.path, job.batch), dataset="shards-datapipe")


def npy() -> dict[str, Contender]:
    return only(
        lambda job: loader(reader("NumpyReader", f"{job.path}/u.npy"), job.batch),
        view=lambda batch: {"u": as_arrays(batch)["data"]},
    )


def jpeg() -> dict[str, Contender]:
    def tars(**options: Any) -> Contender:
        return Contender(
            lambda job: loader(reader("TarReader", f"{job.path}/*.tar", crop=CROP), job.batch, **options),
            dataset="jpeg-tars",
        )

    return {"datapipe": tars(), "datapipe-dali": tars(backend="dali")}


def transformed(job: Job) -> Iterable[Any]:
    import datapipe as dp

    normalize = dp.Normalize(list(GRID_KEYS), means=dict.fromkeys(GRID_KEYS, MEAN), stds=dict.fromkeys(GRID_KEYS, STD))
    transforms = [normalize, dp.AddNoise(["u"], std=NOISE)]
    return loader(dp.Dataset(reader("HDF5Reader", job.path), transforms=transforms), job.batch)


def custom_reader(load: samples.Load, job: Job) -> Any:
    """The two methods that a user's reader needs."""
    import datapipe as dp

    class Custom(dp.Reader):
        def _load_sample(self, index: int) -> Arrays:
            return load(job.path, index)

        def __len__(self) -> int:
            return job.length

    return Custom()


def heavy(job: Job) -> Iterable[Any]:
    return loader(custom_reader(samples.heavy_row, job), job.batch, backend="torch", num_workers=CORES)
