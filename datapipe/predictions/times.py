"""When each sample starts, and how far ahead its predicted steps lie."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from datapipe.arrays.catalogued import Numbering
from datapipe.arrays.layout.dating import Dating
from datapipe.arrays.layout.index import StoredAt, WindowIndex
from datapipe.arrays.layout.survey import number_samples
from datapipe.base.dates import EPOCH, as_dates, milliseconds
from datapipe.base.errors import DataError

TIME, LEAD, VALID_TIME, SAMPLE = "time", "prediction_timedelta", "valid_time", "sample"
_PROBED = 256


class Described(NamedTuple):
    """The arguments of an `xarray.Variable`."""

    dims: tuple[str, ...]
    values: np.ndarray
    attrs: dict[str, Any] | None = None
    encoding: dict[str, Any] | None = None


def dated(dims: tuple[str, ...], seconds: np.ndarray, calendar: str) -> Described:
    # Left to itself, xarray picks units that suit the first batch, and can't append the next one to a Zarr store.
    return Described(dims, as_dates(seconds, calendar), {}, {"units": EPOCH, "calendar": calendar, "dtype": "int64"})


def durations(seconds: np.ndarray) -> np.ndarray:
    return np.round(seconds * 1e3).astype(np.int64).astype("m8[ms]").astype("m8[ns]")


def calendar_of(numbering: Numbering) -> str | None:
    """None if its samples have no dates."""
    try:
        return numbering.dating.calendar
    except DataError:
        return None


def stored_starts(numbering: Numbering, indices: np.ndarray) -> StoredAt:
    """Where each sample is stored or, for a window, its last input."""
    if not isinstance(index := numbering.samples, WindowIndex):
        return index.locate(indices)
    rows, first = index.first_frames(indices)
    return index.stored_at(rows, first + index.offsets[0][-1])


def sample_times(numbering: Numbering, indices: np.ndarray, dim: str) -> dict[str, Described]:
    """The coordinate of samples that are no windows, which lie along `dim`."""
    if dim == SAMPLE:
        return {SAMPLE: Described((SAMPLE,), indices // numbering.samples.tiles)}
    return {TIME: dated((TIME,), numbering.dating.starts(indices), numbering.dating.calendar)}


def window_times(numbering: Numbering, indices: np.ndarray, steps: int) -> dict[str, Described]:
    """The coordinates of `steps` predicted frames of each window. Those past its targets go on at its `step`."""
    index, calendar = numbering.samples, calendar_of(numbering)
    assert isinstance(index, WindowIndex)
    window = index.window
    # Other samples are looked at too, so that a batch of one month is not taken for evenly spaced data.
    probed = np.arange(0, min(index.size, _PROBED * index.tiles), index.tiles)
    times, units = _frame_times(numbering, np.concatenate([indices, probed]), calendar)
    starts = times[: len(indices), window.inputs - 1]
    valid = times[: len(indices), window.inputs : window.inputs + steps]
    spacing = _spacing(numbering, times, calendar)
    if spacing is not None:
        ahead = spacing[0] + spacing[1] * np.arange(steps)
        valid = np.concatenate([valid, starts[:, None] + ahead[valid.shape[1] :]], 1)
        leads = Described((LEAD,), durations(ahead)) if calendar else Described((LEAD,), ahead, units)
    elif steps <= window.targets:
        ahead = np.array(index.offsets[1][:steps]) - index.offsets[0][-1]
        leads = Described((LEAD,), ahead, {"long_name": "time steps after the last input"})
    else:
        raise DataError(
            f"The prediction has {steps} steps and the window {window.targets} targets. The times are unevenly spaced, "
            f"so those of the other steps are not known. Load the samples from with_window(targets={steps})."
        )
    found = {TIME: Described((TIME,), starts, units), LEAD: leads, VALID_TIME: Described((TIME, LEAD), valid, units)}
    if calendar:
        found |= {name: dated(found[name].dims, found[name].values.round(), calendar) for name in (TIME, VALID_TIME)}
    if len(sizes := index.trajectories) > 1:
        found["trajectory"] = Described((TIME,), np.cumsum(sizes).searchsorted(indices, "right"))
    return found


def _frame_times(numbering: Numbering, indices: np.ndarray, calendar: str | None) -> tuple[np.ndarray, dict[str, Any]]:
    """For each window, its frames' dates, or else their stored times, or else their numbers. Then the attributes."""
    index, catalog = numbering.samples, numbering.catalog
    assert isinstance(index, WindowIndex)
    offsets = np.concatenate(index.offsets)
    if calendar:
        return numbering.dating.of_frames(indices, offsets), {}
    rows, first = index.first_frames(indices)
    files, _, steps = index.stored_at(rows.repeat(len(offsets)), (first[:, None] + offsets).ravel())
    assert steps is not None
    values, units = np.empty(len(files)), ""
    for file in np.unique(files).tolist():
        if (stored := next(iter(catalog.frame_times(file).values()), None)) is None:
            return index.time_spans(indices)[0][:, None] + offsets, {}
        values[files == file], units = stored.values[steps[files == file]], stored.units
    return values.reshape(len(indices), -1), {"units": units} if units else {}


def _spacing(numbering: Numbering, times: np.ndarray, calendar: str | None) -> tuple[float, float] | None:
    """The window's lead and step in the units of `times`, if those are the same for all of these windows."""
    index, given = numbering.samples, numbering.catalog.reading.window
    assert isinstance(index, WindowIndex) and given is not None
    distances = given.step if given.lead is None else given.lead, given.step
    if calendar and all(isinstance(distance, str) for distance in distances):
        lead, step = (milliseconds(distance, "a distance") / 1000 for distance in distances)
        return lead, step
    offsets, window = np.concatenate(index.offsets), index.window
    if not offsets.max():  # One frame shows no distance.
        catalog = numbering.catalog.with_window(dataclasses.replace(given, inputs=2))
        longer = Numbering(catalog, pairs := number_samples(catalog), Dating(catalog, pairs))
        return _spacing(longer, _frame_times(longer, np.arange(min(pairs.size, _PROBED)), calendar)[0], calendar)
    # The tick comes from a fixed window, so that rounding in the stored times gives every batch the same leads.
    elapsed = times - times[:, :1]
    tick = elapsed[-1, offsets.argmax()] / offsets.max()
    if np.abs(elapsed - tick * offsets).max() > (0 if calendar else 1e-3 * abs(tick)):
        return None
    tick = int(tick) if times.dtype.kind == "i" and tick == int(tick) else tick
    return tick * int(window.step if window.lead is None else window.lead), tick * int(window.step)
