"""The pass over all of a reader's files that numbers their samples."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from datapipe.arrays.layout.catalog import Catalog, errors_naming
from datapipe.arrays.layout.clock import window_times
from datapipe.arrays.layout.index import SampleIndex, WindowIndex
from datapipe.arrays.layout.naming import doubt_about_series
from datapipe.arrays.layout.timeline import FileTimes, timelines
from datapipe.base.errors import DataError, listing
from datapipe.storage.waiting import side_by_side


class _Surveyed(NamedTuple):
    rows: int
    frames: int
    times: FileTimes


def number_samples(catalog: Catalog) -> SampleIndex:
    """With one sample per file, this opens none."""
    reading, window = catalog.reading, catalog.reading.window
    if reading.sample_axis is None and window is None:
        return SampleIndex(np.ones(len(catalog), np.int64))
    dtypes: dict[tuple[str, np.dtype], str] = {}
    timed: dict[str, np.dtype] = {}

    def survey(file: int) -> _Surveyed:
        layout = (entry := catalog.entry(file)).layout
        for name, field in layout.fields.items():
            if name not in layout.contents.constants:
                dtypes.setdefault((name, field.array.dtype), entry.place)
                if name in reading.defaults and field.time_axis is not None:
                    timed[name] = field.array.dtype
        with errors_naming(entry):
            times = window_times(layout, window, catalog.places(file)) if window else {}
        return _Surveyed(layout.rows, layout.frames, times)

    files = side_by_side(survey, range(len(catalog)), waits=catalog.waits)
    catalog.extents = [file[:2] for file in files]
    reading.widened = _widest(catalog, dtypes)
    reading.timed_defaults = {name: reading.widened.get(name, dtype) for name, dtype in timed.items()}
    if reading.widened or reading.timed_defaults:
        catalog.lay_out_again()
    rows, frames = np.array(catalog.extents, np.int64).T
    if not rows.any():
        raise DataError(f"{catalog.place(0)}: there are no samples. As read, {reading}.")
    return (
        SampleIndex(rows) if window is None else _number_windows(catalog, rows, frames, [file.times for file in files])
    )


def _widest(catalog: Catalog, found: Mapping[tuple[str, np.dtype], str]) -> dict[str, np.dtype]:
    """A year that is packed decodes to another dtype than one that is not."""
    by_name: dict[str, dict[np.dtype, str]] = {}
    for (name, dtype), place in found.items():
        by_name.setdefault(name, {})[dtype] = place
    kinds, widest = "iuf" if catalog.reading.is_series else "f", {}
    for name, places in by_name.items():
        if len(places) > 1 and all(dtype.kind in kinds for dtype in places):
            widest[name] = np.result_type(*places)
            stored = listing(sorted(f"{dtype} in {place}" for dtype, place in places.items()))
            catalog.agreement.warn("dtypes", f"{name!r} is {stored}, so it is read as {widest[name]} from all files.")
    return widest


def _number_windows(catalog: Catalog, rows: np.ndarray, frames: np.ndarray, times: list[FileTimes]) -> WindowIndex:
    window, warn = catalog.reading.window, catalog.agreement.warn
    assert window is not None
    if window.across_files and len(odd := np.flatnonzero(rows != rows[0])):
        raise DataError(
            f"{catalog.place(odd[0])} has {rows[odd[0]]} trajectories and {catalog.place(0)} has {rows[0]}, so "
            "they can't be joined in time. Leave out across_files."
        )
    if window.duplicates != "error" and not any(times):
        raise DataError(f"{catalog.place(0)}: the window's duplicates needs times. Name their field in its coordinate.")
    if window.across_files and not any(times):
        names = [next(iter(catalog.places(file).values())) for file in range(len(catalog))]
        if doubt := doubt_about_series(names):
            warn("series", f"There are no times to go by, and {doubt}")
    series = [times] if window.across_files else [[own] for own in times]
    index = WindowIndex(rows, frames, timelines(series, window, warn), window)
    if len(catalog) > 1 and len(unused := np.flatnonzero(index.unused)):
        places = listing(map(catalog.place, unused.tolist()), 3)
        warn(
            "unused",
            f"{places}: too few time steps follow one another to give a window of {window.span}.",
        )
    return index
