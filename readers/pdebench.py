"""PDEBench's five file layouts, as arrays with named dimensions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from datapipe.arrays import Array, Location, Source
from datapipe.arrays.boxes import Boxes
from datapipe.arrays.source import Read, WholeArray
from datapipe.arrays.stored.views import ArrayView, BroadcastArray, SlicedArray
from datapipe.base.errors import DataError, listing
from datapipe.base.options import one_of
from datapipe.readers.hdf5.arrays import LibraryArray, as_array
from datapipe.readers.hdf5.file import HDF5File, opened
from datapipe.readers.hdf5.reader import open_hdf5
from datapipe.readers.hdf5.trajectories import TrajectoryFormat, TrajectoryReader, labelled
from datapipe.storage.fetching import Needs

_TEST_SHARE = 0.1


class PDEBenchFormat(TrajectoryFormat):
    """PDEBench's files. `split` is as for `PDEBenchReader`."""

    def __init__(self, *, split: str | None = None) -> None:
        self.split = None if split is None else one_of("split", split, ("train", "test"))

    def open(self, origin: Location) -> Source:
        file = opened(origin.blob())
        try:
            names = list(file.open())
            if names and all(name.isdecimal() for name in names):
                return self._divided(_grouped(file, sorted(names, key=int)), test_first=False)
        finally:
            file.close()
        source = open_hdf5(origin)
        if "x-coordinate" in source.arrays:
            return self._divided(_flat(source), test_first=True)
        if not {"velocity", "t"} <= source.arrays.keys():
            raise DataError(
                f"it has none of PDEBench's layouts: it holds {listing(names, 8)}. Read it with HDF5Reader."
            )
        if self.split:
            raise DataError(
                "PDEBench has no split of the incompressible flows. Leave out split, and use datapipe.split."
            )
        return _incompressible(source)

    def _divided(self, source: Source, test_first: bool) -> Source:
        for name, array in source.arrays.items():
            if self.split and array.dims[:1] == ("trajectory",):
                total = array.shape[0]
                border = int(total * (_TEST_SHARE if test_first else 1 - _TEST_SHARE))
                start, stop = (0, border) if (self.split == "test") == test_first else (border, total)
                source.arrays[name] = SlicedArray(array, 0, start, stop)
        return source


class PDEBenchReader(TrajectoryReader, format=PDEBenchFormat()):
    """Reads PDEBench's files. A sample is a trajectory or, with `time_window`, a window of one.

    Fields keep their stored names. The coordinates become "time" and "grid/x", "grid/y" and "grid/z".

    Args:
        split: "train" or "test", for PDEBench's own split of each file. The default is every trajectory.
        **options: As for `ArrayReader`, but `time_window` needs no `axis`.
    """

    def __init__(self, path: Any, *, split: str | None = None, **options: Any) -> None:
        super().__init__(path, format=PDEBenchFormat(split=split), **options)


def _flat(source: Source) -> Source:
    """Advection, Burgers, reaction-diffusion in 1D, compressible flow and Darcy flow."""
    stored, source.arrays = source.arrays, {}
    grid = {dim: labelled(stored.pop(name), [dim], name) for dim in "xyz" if (name := f"{dim}-coordinate") in stored}
    times, size = stored.pop("t-coordinate", None), tuple(array.shape[0] for array in grid.values())
    dims = ["trajectory", *(["time"] if times else []), *grid]
    for name, array in stored.items():
        if array.shape[-len(size) :] != size:
            raise DataError(f"{name!r} has shape {array.shape}, on a grid of {size}. Read the file with HDF5Reader.")
        if not times and array.ndim == len(dims) + 1 and array.shape[1] == 1:  # Darcy's solution.
            array = BroadcastArray(array, (array.shape[0], *size), [0, *range(2, array.ndim)])
        elif times and array.ndim == len(dims) - 1:  # A file of one run, such as a shock tube.
            array = BroadcastArray(array, (1, *array.shape), [None, *range(array.ndim)])
        source.arrays[name] = labelled(array, dims, name)
    if times and source.arrays:
        steps = next(iter(source.arrays.values())).shape[1]
        # Most generators write one time more than they write frames.
        if times.shape not in [(steps,), (steps + 1,)]:
            raise DataError(f"'t-coordinate' has shape {times.shape}, for {steps} frames. Read it with HDF5Reader.")
        source.arrays["time"] = SlicedArray(labelled(times, ["time"], "t-coordinate"), 0, 0, steps)
    source.arrays |= {f"grid/{dim}": array for dim, array in grid.items()}
    return source


def _incompressible(source: Source) -> Source:
    source.arrays["time"] = source.arrays.pop("t")
    # The file is made at full length and filled as the run goes, so a run that stopped early leaves zeros.
    written = int(source.attrs.get("latestIndex", source.arrays["time"].shape[-1])) + 1
    for name, array in source.arrays.items():
        frame = [] if name == "time" else ["x", "y", None]
        labelled(array, ["trajectory", *([] if name == "force" else ["time"]), *frame], name)
        if name != "force" and written < array.shape[1]:
            source.arrays[name] = SlicedArray(array, 1, 0, written)
    return source


def _grouped(file: HDF5File, groups: list[str]) -> Source:
    """Diffusion-sorption, diffusion-reaction and shallow water, which have a group for each trajectory."""
    first = file.find(groups[0])[1]
    if "data" not in first:
        raise DataError(f"it has none of PDEBench's layouts: there is no '{groups[0]}/data'. Read it with HDF5Reader.")
    spatial = list("xyz"[: first["data"].ndim - 2])
    paths: dict[str, tuple[str, list[Any]]] = {"data": ("data", ["time", *spatial, None]), "time": ("grid/t", ["time"])}
    paths |= {f"grid/{dim}": (f"grid/{dim}", [dim]) for dim in spatial}
    source = Source(resources=[file])
    for name, (path, dims) in paths.items():
        if path in first:
            stack = _Stacked(functools.cache(functools.partial(_member, file, groups, path)), groups, path)
            source.arrays[name] = labelled(stack, ["trajectory", *dims], path)
    if "config" in first.attrs:
        configs = functools.partial(_configs, file, groups)
        source.arrays["config"] = WholeArray(configs, None, [len(groups)], object, dims=["trajectory"])
    inner: list[str] = []
    first.visit(inner.append)
    others = set(inner) - {"grid", *(path for path, _ in paths.values())}
    source.left_out = dict.fromkeys(sorted(others), "not part of PDEBench's layout; HDF5Reader loads it")
    return source


def _member(file: HDF5File, groups: list[str], path: str, number: int) -> Array:
    full = f"{groups[number]}/{path}"
    try:
        holder, dataset = file.find(full)
    except KeyError:
        raise DataError(f"{full!r} is missing. The file is incomplete: copy or write it again.") from None
    # Nothing watches a file that is reached this late, so it must not be mapped.
    direct = holder is file or dataset.is_virtual
    return as_array(holder, dataset) if direct else LibraryArray(holder, dataset, dataset.dtype)


def _configs(file: HDF5File, groups: list[str]) -> np.ndarray:
    return np.array([file.find(group)[1].attrs.get("config", "") for group in groups], object)


class _Stacked(ArrayView):
    """One dataset of every group, along a new first axis. There may be 10,000, so each is looked at on first use."""

    def __init__(self, member: Callable[[int], Array], groups: list[str], path: str) -> None:
        first = member(0)
        chunks = first.chunks and (1, *first.chunks)
        super().__init__(first, shape=(len(groups), *first.shape), dims=None, chunks=chunks)
        self._member, self._groups, self._path = member, groups, path

    def _checked(self, number: int) -> Array:
        array, first = self._member(number), self.parent
        if (array.shape, array.dtype) != (first.shape, first.dtype):
            raise DataError(
                f"'{self._groups[number]}/{self._path}' is {array.dtype} {array.shape}, and the first trajectory's is "
                f"{first.dtype} {first.shape}. Read the file with HDF5Reader."
            )
        return array

    def add_needs(self, boxes: Boxes | None, needs: Needs) -> None:
        low, high = boxes or Boxes.whole(self.shape)
        for (number,) in Boxes(low[:, :1], high[:, :1]).cells([1]).tolist():
            own = (low[:, 0] <= number) & (number < high[:, 0])
            self._checked(number).add_needs(Boxes(low[own, 1:], high[own, 1:]), needs)

    def read_many(self, reads: Sequence[Read]) -> None:
        shares: dict[int, list[Read]] = {}
        for (rows, *rest), out in reads:
            numbers = range(rows.start, rows.stop) if isinstance(rows, slice) else rows.tolist()
            for place, number in enumerate(numbers):
                shares.setdefault(number, []).append((tuple(rest), out[place, ...]))
        for number, share in shares.items():
            self._checked(number).read_many(share)
