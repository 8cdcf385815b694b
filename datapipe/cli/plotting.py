"""A picture of one sample: images for grids, lines for series, and a scatter for point clouds."""

import itertools
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from datapipe.base.errors import DataError
from datapipe.base.optional import require

_MAX_PANELS = 12
_MAX_POINTS = 50_000
_MAX_CHANNELS = 4
_COORDINATES = re.compile(r"(^|[/_])(points|coords?|coordinates|centers|positions?|pos|xyz|vertices)$")
_BOOKKEEPING = re.compile(r"(Id|_bnds|_bounds|_mask)$|^field_data/|^(connectivity|cells|edges|cell_sizes|cell_types)$")

Panel = tuple[str, Callable[[Any], Any], bool]
"""A title, what draws on the axes and returns the thing to give a colour bar, and whether the axes are 3-D."""


def plot_sample(fields: Mapping[str, torch.Tensor], path: str | os.PathLike[str], title: str) -> None:
    matplotlib, figures = require("matplotlib", "plot"), require("matplotlib.figure", "plot")
    arrays = {name: _as_array(value) for name, value in fields.items() if value.numel() > 1}
    panels = list(itertools.islice(_panels(arrays), _MAX_PANELS + 1))
    if not panels:
        raise DataError("The sample has nothing to draw: all of its fields are single numbers. Try --sample-axis none.")
    if len(panels) > _MAX_PANELS:
        panels, title = panels[:-1], f"{title} (the first {_MAX_PANELS} panels; choose others with --fields)"
    columns = min(len(panels), 4 if len(panels) > 6 or len(panels) == 4 else 3)
    rows = math.ceil(len(panels) / columns)
    with matplotlib.rc_context({"text.parse_math": False, "axes.titlesize": 10}):
        figure = figures.Figure(figsize=(4.4 * columns, 3.6 * rows + 0.4), layout="constrained")
        for number, (label, draw, solid) in enumerate(panels, 1):
            axes = figure.add_subplot(rows, columns, number, projection="3d" if solid else None, title=label)
            if (colours := draw(axes)) is not None:
                figure.colorbar(colours, ax=axes, shrink=0.8, pad=0.1 if solid else 0.03)
        figure.suptitle(title, wrap=True)
        try:
            figure.savefig(path, dpi=110)
        except ValueError as error:
            raise DataError(f"{path}: {error}") from error


def _as_array(value: torch.Tensor) -> np.ndarray:
    value = value.abs() if value.is_complex() else value
    return (value if value.dtype == torch.uint8 else value.double()).numpy()


def _panels(arrays: dict[str, np.ndarray]) -> Iterator[Panel]:
    clouds = {
        name: v for name, v in arrays.items() if _COORDINATES.search(name) and v.ndim == 2 and v.shape[1] in (2, 3)
    }
    others = {name: values for name, values in arrays.items() if name not in clouds and not _BOOKKEEPING.search(name)}
    for cloud, points in clouds.items():
        on_points = [name for name, values in others.items() if len(values) == len(points) and values.ndim <= 2]
        if not on_points:
            yield _scatter(cloud, points, None)
        for name in on_points:
            values = others.pop(name).reshape(len(points), -1)
            yield _scatter(name if values.shape[1] == 1 else f"|{name}|", points, values)
    # The data has more axes than its coordinates, and comes first. A field's inputs stay next to its targets.
    for name in sorted(others, key=lambda name: (-others[name].squeeze().ndim, re.sub("^(input|target)/", "", name))):
        timed = name.startswith(("input/", "target/")) and others[name].ndim > 2
        frames = sorted({0, len(others[name]) - 1}) if timed else [None]
        for frame in frames:
            yield from _grid(name if frame is None else f"{name}, frame {frame}", others[name][frame].squeeze())


def _scatter(title: str, points: np.ndarray, values: np.ndarray | None) -> Panel:
    every = slice(None, None, -(-len(points) // _MAX_POINTS))
    spans = np.nan_to_num(np.nanmax(points, 0) - np.nanmin(points, 0))
    axes_used = [0, 1, 2] if len(spans) == 3 and spans.min() > 0 else sorted(np.argsort(-spans)[:2])
    colours = None if values is None else values[:, 0] if values.shape[1] == 1 else np.linalg.norm(values, axis=1)

    def draw(axes: Any) -> Any:
        size, shown = np.clip(12_000 / len(points), 1, 25), None if colours is None else colours[every]
        flat = {"depthshade": False} if len(axes_used) == 3 else {}
        drawn = axes.scatter(*points[every, axes_used].T, c=shown, s=size, linewidths=0, **flat)
        axes.set(**{f"{on_page}label": "xyz"[axis] for on_page, axis in zip("xyz", axes_used, strict=False)})
        axes.set_aspect("equal", adjustable="datalim")
        axes.locator_params(nbins=4)
        return None if colours is None else drawn

    return title, draw, len(axes_used) == 3


def _grid(title: str, values: np.ndarray) -> Iterator[Panel]:
    if values.ndim == 1 or (values.ndim == 2 and min(values.shape) <= _MAX_CHANNELS < max(values.shape)):
        lines = values if len(values) == max(values.shape) else values.T
        yield title, lambda axes: axes.plot(lines) and None, False
    elif values.ndim == 3 and values.dtype == np.uint8 and values.shape[-1] in (3, 4):
        yield title, lambda axes: axes.imshow(values) and None, False
    elif values.ndim == 2:
        aspect = "equal" if max(values.shape) <= 3 * min(values.shape) else "auto"
        yield title, lambda axes: axes.imshow(values, aspect=aspect, interpolation="nearest"), False
    elif values.shape[-1] <= _MAX_CHANNELS:
        for channel in range(values.shape[-1]):
            yield from _grid(f"{title} [..., {channel}]", values[..., channel])
    else:
        few = len(values) <= _MAX_CHANNELS
        for place in range(len(values)) if few else (0, len(values) // 2, len(values) - 1):
            yield from _grid(f"{title} [{place}]", values[place])
