"""Transforms that pick, measure and make points. A field's points lie along its first axis."""

import math
from abc import abstractmethod
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from datapipe.base.errors import DataError, listing
from datapipe.base.field_names import Key, name_of, names_of, optional_name, required, stored_name
from datapipe.base.limits import check_decoded_size
from datapipe.base.options import flag, integer, one_of, plain
from datapipe.selection.subsampling import uniform_rows
from datapipe.transforms.common import FieldTransform, numbers, updated, widened

Fields = dict[str, torch.Tensor]


def _box(owner: str, bbox_min: Any, bbox_max: Any) -> tuple[torch.Tensor, torch.Tensor]:
    low, high = numbers(f"{owner}: bbox_min", bbox_min).flatten(), numbers(f"{owner}: bbox_max", bbox_max).flatten()
    if low.shape != high.shape or (low > high).any():
        raise DataError(f"{owner}: bbox_min {low.tolist()} must lie below bbox_max {high.tolist()} on every axis.")
    return low, high


class _PerSample(FieldTransform):
    """Works on one sample's points at a time, also in a batch."""

    _why_unequal = "Pad the points to one number first."

    @abstractmethod
    def _sample(self, sample: TensorDict, rng: Any) -> Fields:
        """The fields to set."""

    def _generators(self, data: TensorDict) -> list[Any]:
        return [None] * (data.batch_size[0] if data.batch_dims else 1)

    def _takes_padding(self) -> bool:
        return False

    def __call__(self, data: TensorDict) -> TensorDict:
        self._refuse_ragged(data, "it can't tell one sample's points from the rest", padded=not self._takes_padding())
        generators = self._generators(data)
        if not data.batch_dims:
            return updated(data, self._sample(data, generators[0]))
        results = [self._sample(sample, rng) for sample, rng in zip(data.unbind(0), generators, strict=True)]
        for name in results[0]:
            if len(sizes := dict.fromkeys(tuple(result[name].shape) for result in results)) > 1:
                raise self._error(f"{name!r} comes out in several shapes ({listing(sizes, 4)}). {self._why_unequal}")
        return updated(data, {name: torch.stack([result[name] for result in results]) for name in results[0]})

    def _length(self, fields: Fields) -> int:
        if len({value.shape[:1] for value in fields.values()}) > 1 or not all(v.ndim for v in fields.values()):
            found = listing(f"{name}: {tuple(value.shape)}" for name, value in fields.items())
            raise self._error(f"the fields must have the same points along their first axis ({found}).")
        return len(next(iter(fields.values())))

    def _coordinates(self, sample: TensorDict, name: str) -> torch.Tensor:
        points = self._floating(name, self._get(sample, name))
        if points.ndim != 2:
            raise self._error(f"field {name!r} has shape {tuple(points.shape)}, not (points, dimensions).")
        return points

    def _column(self, sample: TensorDict, name: str, total: int) -> torch.Tensor:
        value = self._get(sample, name)
        if value.shape not in ((total,), (total, 1)):
            raise self._error(f"field {name!r} has shape {tuple(value.shape)}, not one value for {total} points.")
        return value.reshape(total)


class SubsamplePoints(_PerSample):
    """Keep the same `n_points` random rows of each field, without repeats and in their stored order.

    With `weights_key`, rows are drawn one after another with chances in proportion to it. Both names for `algorithm`
    give an exact simple random sample. A reader's `coordinated_subsampling` is cheaper, since it reads less.
    """

    def __init__(
        self,
        input_keys: Any,
        n_points: int,
        *,
        algorithm: str = "uniform",
        weights_key: Key | None = None,
        if_short: str = "error",
    ) -> None:
        self.input_keys = required("SubsamplePoints: input_keys", input_keys)
        self.n_points, self.weights_key = integer("n_points", n_points), optional_name(weights_key)
        self.algorithm = one_of("SubsamplePoints: algorithm", algorithm, ("uniform", "poisson_fixed"))
        self.if_short = one_of("SubsamplePoints: if_short", if_short, ("error", "keep"))

    def _generators(self, data: TensorDict) -> list[Any]:
        return self.rngs(data)

    def _sample(self, sample: TensorDict, rng: Any) -> Fields:
        fields = self._all(sample, self.input_keys)
        if windowed := [name for name in fields if stored_name(name) in self.input_keys and stored_name(name) != name]:
            raise self._error(f"{windowed[0]!r} has time on its first axis. Use the reader's coordinated_subsampling.")
        total = self._length(fields)
        if total < self.n_points and self.if_short == "error":
            raise self._error(
                f"{self.n_points} points were asked of {listing(fields)}, which have {total}. "
                'Lower n_points, or pass if_short="keep".'
            )
        if total <= self.n_points:
            return {}
        if self.weights_key is None:
            rows = uniform_rows(total, self.n_points, int.from_bytes(rng.bytes(8), "little"))
        else:
            rows = self._weighted(self._column(sample, self.weights_key, total).cpu().double().numpy(), rng)
        index = torch.from_numpy(rows).to(next(iter(fields.values())).device)
        return {name: value[index] for name, value in fields.items()}

    def _weighted(self, weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if not np.isfinite(weights).all() or weights.min() < 0 or np.count_nonzero(weights) < self.n_points:
            raise self._error(
                f"{self.weights_key!r} must be finite, not negative, and above 0 for at least {self.n_points} points. "
                f"It runs from {weights.min()} to {weights.max()}, and {np.count_nonzero(weights > 0)} are above 0."
            )
        # The first of a set of exponential clocks to ring is each one with a chance in proportion to its rate.
        with np.errstate(divide="ignore"):
            times = rng.standard_exponential(len(weights)) / (weights / weights.max())
        return np.sort(np.argpartition(times, self.n_points - 1)[: self.n_points])


class BoundingBoxFilter(_PerSample):
    """Keep the points strictly inside a box, and the same rows of `dependent_keys`.

    With `mask_key` no row goes: that field says which are inside, so the samples of a batch keep one size.
    """

    _why_unequal = "Pass mask_key, or move it from batch_transforms to transforms and use PadCollator."

    def __init__(
        self, input_keys: Any, bbox_min: Any, bbox_max: Any, *, dependent_keys: Any = None, mask_key: Key | None = None
    ) -> None:
        self.input_keys = required("BoundingBoxFilter: input_keys", input_keys)
        self.bbox_min, self.bbox_max = _box("BoundingBoxFilter", bbox_min, bbox_max)
        self.dependent_keys = () if dependent_keys is None else names_of(dependent_keys)
        self.mask_key = optional_name(mask_key)
        if len(self.input_keys) > 1 and (self.dependent_keys or self.mask_key):
            raise self._error("dependent_keys and mask_key follow one input key. Use a filter for each set of points.")
        if self.dependent_keys and self.mask_key:
            raise self._error("with mask_key no rows are dropped, so leave dependent_keys out.")

    def _sample(self, sample: TensorDict, rng: Any) -> Fields:
        changed: Fields = {}
        for name in self.input_keys:
            points = self._coordinates(sample, name)
            if points.shape[1] != len(self.bbox_min):
                raise self._error(f"{name!r} has {points.shape[1]} dimensions, but the box has {len(self.bbox_min)}.")
            low, high = (self._lined_up(sample, name, points, end, "a box") for end in (self.bbox_min, self.bbox_max))
            inside = ((points > low) & (points < high)).all(-1)
            if self.mask_key is not None:
                return {self.mask_key: inside}
            fields = {name: points} | self._all(sample, self.dependent_keys)
            self._length(fields)
            rows = inside.nonzero()[:, 0]
            changed |= {key: value[rows] for key, value in fields.items()}
        return changed


class CenterOfMass(_PerSample):
    """The mean of the points, of shape (dimensions,), weighted by `areas_key` and leaving out what `mask_key` hides."""

    def __init__(
        self, coords_key: Key, output_key: Key, *, areas_key: Key | None = None, mask_key: Key | None = None
    ) -> None:
        self.coords_key, self.output_key = name_of(coords_key), name_of(output_key)
        self.areas_key, self.mask_key = optional_name(areas_key), optional_name(mask_key)

    def _takes_padding(self) -> bool:
        return self.mask_key is not None

    def _sample(self, sample: TensorDict, rng: Any) -> Fields:
        stored = self._coordinates(sample, self.coords_key)
        points = widened(stored)
        weights = self._column(sample, self.areas_key, len(points)) if self.areas_key else points.new_ones(len(points))
        weights = weights.to(points.dtype)
        if self.mask_key is not None:
            real = self._column(sample, self.mask_key, len(points)).bool()
            points, weights = points[real], weights[real]
        if not (total := weights.sum()) > 0:
            raise self._error(f"the {len(points)} points of {self.coords_key!r} have a total weight of {total}.")
        return {self.output_key: (points * (weights / total)[:, None]).sum(0).to(stored.dtype)}


class KNearestNeighbors(_PerSample):
    """Find each query's `k` nearest points, nearest first, with a k-d tree on the host.

    It adds `<prefix>_indices`, `<prefix>_distances`, `<prefix>_coords` and, beside each of `extract_keys`,
    `<prefix>_<name>`. `drop_first_neighbor` leaves `k - 1`, for queries that are the points themselves. Points that
    `mask_key` hides are no one's neighbours.
    """

    def __init__(
        self,
        points_key: Key,
        queries_key: Key,
        k: int,
        *,
        output_prefix: str = "neighbors",
        extract_keys: Any = None,
        drop_first_neighbor: bool = False,
        mask_key: Key | None = None,
    ) -> None:
        self.points_key, self.queries_key = name_of(points_key), name_of(queries_key)
        self.drop_first_neighbor = flag("drop_first_neighbor", drop_first_neighbor)
        self.k, self.output_prefix = integer("k", k, 1 + self.drop_first_neighbor), name_of(output_prefix)
        self.extract_keys = () if extract_keys is None else names_of(extract_keys)
        self.mask_key = optional_name(mask_key)

    def _takes_padding(self) -> bool:
        return self.mask_key is not None

    def _sample(self, sample: TensorDict, rng: Any) -> Fields:
        from scipy.spatial import KDTree

        points, queries = self._coordinates(sample, self.points_key), self._coordinates(sample, self.queries_key)
        extracted = self._all(sample, self.extract_keys)
        rows = np.arange(self._length({self.points_key: points} | extracted))
        if self.mask_key is not None:
            rows = rows[self._column(sample, self.mask_key, len(rows)).bool().cpu().numpy()]
        if len(rows) < self.k or points.shape[1] != queries.shape[1]:
            raise self._error(
                f"it needs at least k={self.k} points with the queries' {queries.shape[1]} dimensions, but "
                f"{self.points_key!r} has {len(rows)} with {points.shape[1]}."
            )
        known, asked = points.detach().cpu().double().numpy()[rows], queries.detach().cpu().double().numpy()
        if not (np.isfinite(known).all() and np.isfinite(asked).all()):
            raise self._error(f"{self.points_key!r} or {self.queries_key!r} has coordinates that are not finite.")
        distances, nearest = KDTree(known).query(asked, list(range(1 + self.drop_first_neighbor, self.k + 1)))
        index, prefix = torch.from_numpy(rows[nearest]).to(points.device), self.output_prefix
        found = {
            f"{prefix}_indices": index,
            f"{prefix}_distances": torch.from_numpy(distances).to(points.device, points.dtype),
            f"{prefix}_coords": points[index],
        }
        for name, value in extracted.items():
            group, slash, last = name.rpartition("/")
            if (output := f"{group}{slash}{prefix}_{last}") in found and name != self.points_key:
                raise self._error(f"the neighbours' {name!r} would replace {output!r}. Rename the field first.")
            found[output] = value[index]
        return found


class CreateGrid(FieldTransform):
    """Add the float32 points of a regular grid, corners included: (points, dimensions), last axis fastest."""

    batchable = True

    def __init__(self, output_key: Key, resolution: Any, bbox_min: Any, bbox_max: Any) -> None:
        self.output_key = name_of(output_key)
        self.bbox_min, self.bbox_max = _box("CreateGrid", bbox_min, bbox_max)
        sizes = plain(resolution)
        if not isinstance(sizes, list | tuple) or len(sizes) != len(self.bbox_min):
            raise self._error(
                f"resolution needs a size for each of the box's {len(self.bbox_min)} axes, not {sizes!r}."
            )
        self.resolution = tuple(integer("CreateGrid: a resolution", size) for size in sizes)
        check_decoded_size(math.prod(self.resolution) * len(sizes) * 4, f"CreateGrid: a grid of {self.resolution}")
        ends = zip(self.bbox_min.tolist(), self.bbox_max.tolist(), self.resolution, strict=True)
        lines = [torch.linspace(low, high, size, dtype=torch.float64).float() for low, high, size in ends]
        self._grid = torch.stack(torch.meshgrid(*lines, indexing="ij"), -1).flatten(0, -2)

    def __call__(self, data: TensorDict) -> TensorDict:
        self._refuse_ragged(data, "there is no batch axis to repeat the grid along", padded=False)
        devices = (value.device for value in self._fields(data).values() if isinstance(value, torch.Tensor))
        grid = self._grid.to(data.device or next(devices, "cpu"))
        return updated(data, {self.output_key: grid.repeat(*data.batch_size, 1, 1)})
