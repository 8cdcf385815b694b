"""Hold a batch against the source arrays: shapes, dtypes, and values that are shuffled rows of the data."""

from pathlib import Path

import numpy as np

from benchmarks.data import BLOCK, CROP, INPUTS, POINT_WIDTHS, POINTS, WELL_CHANNELS, ensure, image_number, truth
from benchmarks.samples import GRID_KEYS, MEAN, NOISE, STD
from benchmarks.spec import Arrays


class WrongBatchError(Exception):
    """A contender delivered something other than what the workload asks for."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise WrongBatchError(problem)


def equal(batch: Arrays, key: str, expected: np.ndarray, tolerance: float = 0) -> None:
    require(key in batch, f"no {key!r} among {list(batch)}")
    found = batch[key]
    layouts = [f"{array.dtype}{list(array.shape)}" for array in (found, expected)]
    require(layouts[0] == layouts[1], f"{key} is {layouts[0]}, not {layouts[1]}")
    require(np.abs(found - expected).max() <= tolerance, f"the values of {key} are not the data's")


def locate(items: np.ndarray, among: np.ndarray) -> np.ndarray:
    """The index of each item's nearest neighbour. The noise makes a few values enough to tell."""
    heads = np.array(among.reshape(len(among), -1)[:, :32])
    return np.array([np.abs(heads - item.ravel()[:32]).sum(axis=1).argmin() for item in items])


def grid(batch: Arrays, root: Path, keys: tuple[str, ...] = GRID_KEYS, tolerance: float = 0) -> None:
    source = truth(root, "grid")
    rows = locate(batch[keys[-1]], source[keys[-1]])
    require(np.any(np.diff(rows) != 1) and len(set(rows)) > len(rows) // 2, f"rows {rows} are not shuffled")
    for key in keys:
        equal(batch, key, source[key][rows], tolerance)


def transformed(batch: Arrays, root: Path) -> None:
    source = truth(root, "grid")
    rows = locate(batch["v"] * STD + MEAN, source["v"])
    u, v = ((source[key][rows] - MEAN) / STD for key in GRID_KEYS)
    equal(batch, "v", v, 1e-5)
    equal(batch, "u", u, 8 * NOISE)
    require(abs((batch["u"] - u).std() / NOISE - 1) < 0.05, f"the noise on u does not have deviation {NOISE}")


def points(batch: Arrays, root: Path, block: bool = True) -> None:
    source = truth(root, "points")
    coords = source["coords"].reshape(-1, 3)
    rows = np.array([_point_rows(found, coords) for found in batch["coords"]])
    for key, width in POINT_WIDTHS.items():
        equal(batch, key, source[key].reshape(-1, width)[rows])
    for picked in rows:
        gaps = np.diff(np.sort(picked))
        require(len(picked) == BLOCK and gaps.all(), f"a sample does not have {BLOCK} distinct points")
        runs = 1 + np.count_nonzero(gaps != 1)
        require(runs <= 2 if block else runs > BLOCK // 2, f"a sample's points lie in {runs} runs")


def _point_rows(found: np.ndarray, coords: np.ndarray) -> np.ndarray:
    """Where these points lie among those of all clouds. They are looked for in the first one's cloud."""
    matches = [row for row in np.flatnonzero(coords[:, 0] == found[0, 0]) if np.array_equal(coords[row], found[0])]
    require(matches, "a point is in no file")
    start = matches[0] - matches[0] % POINTS
    consecutive = start + (matches[0] + np.arange(len(found))) % POINTS
    if np.array_equal(coords[consecutive], found):
        return consecutive
    known = _fingerprints(coords[start : start + POINTS])
    order = known.argsort()
    return start + order.take(known[order].searchsorted(_fingerprints(found)), mode="clip")


def _fingerprints(coords: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(coords).view(np.uint32) @ np.array([1, 2**32, 0x9E3779B97F4A7C15], np.uint64)


def windows(batch: Arrays, root: Path, well: bool = False) -> None:
    series = truth(root, "series")["u"]
    fields = {key.split("/")[1]: channels for key, channels in WELL_CHANNELS.items()} if well else {"u": slice(None)}
    name, channels = next(iter(fields.items()))
    first_lines = series[:, :, 0][..., channels]
    starts = locate(batch[f"input/{name}"][:, 0], first_lines.reshape(-1, *first_lines.shape[2:]))
    require(np.any(np.diff(starts) != 1), f"windows {starts} are not shuffled")
    runs, steps = np.divmod(starts[:, None], series.shape[1])
    frames = series[runs, steps + np.arange(INPUTS + 1)]
    for name, channels in fields.items():
        equal(batch, f"input/{name}", frames[:, :INPUTS][..., channels])
        equal(batch, f"target/{name}", frames[:, INPUTS:][..., channels])


def jpeg(batch: Arrays, root: Path) -> None:
    """Find the first crop in the image that its tint names. Decoders may differ by a grey level or two."""
    from PIL import Image

    crops = batch["jpg"]
    require(crops.dtype == np.uint8 and crops.shape[1:] == (CROP, CROP, 3), f"jpg is {crops.dtype}{crops.shape}")
    numbers = [image_number(crop) for crop in crops]
    require(np.any(np.diff(numbers) != 1) and len(set(numbers)) > len(crops) // 2, f"{numbers} are not shuffled")
    with Image.open(ensure(root, "jpeg-folder") / "waves" / f"{numbers[0]:05}.jpg") as file:
        image = np.asarray(file).astype(np.int16)
    lines = np.lib.stride_tricks.sliding_window_view(image[: len(image) - CROP + 1, :, 1], CROP, axis=1)
    top, left = np.unravel_index(np.abs(lines - crops[0, 0, :, 1]).sum(axis=2).argmin(), lines.shape[:2])
    difference = np.abs(image[top : top + CROP, left : left + CROP] - crops[0]).mean()
    require(difference < 2, f"a crop differs from image {numbers[0]} by {difference:.1f} grey levels")
