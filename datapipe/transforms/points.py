"""Transforms that pick, measure and make points. A field's points lie along its first axis."""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from datapipe.base.columns import Column, Joined, Listed, Stacked
from datapipe.base.devices import HOST, sent
from datapipe.base.errors import DataError, listing
from datapipe.base.field_names import Key, name_of, names_of, optional_name, required, short_name
from datapipe.base.limits import check_decoded_size
from datapipe.base.options import flag, integer, one_of, plain
from datapipe.base.schema import FieldInfo, Schema, derived, info_of, on_new_points, on_same_points, resized
from datapipe.selection.subsampling import uniform_rows
from datapipe.transforms.arithmetic import combined
from datapipe.transforms.common import FieldTransform, numbers, widened
from datapipe.transforms.table import Table

Fields = dict[str, torch.Tensor]


def _box(owner: str, bbox_min: Any, bbox_max: Any) -> tuple[torch.Tensor, torch.Tensor]:
    low, high = numbers(f"{owner}: bbox_min", bbox_min).flatten(), numbers(f"{owner}: bbox_max", bbox_max).flatten()
    if low.shape != high.shape or (low > high).any():
        raise DataError(f"{owner}: bbox_min {low.tolist()} must lie below bbox_max {high.tolist()} on every axis.")
    return low, high


def _with_rows(schema: Schema, infos: dict[str, FieldInfo], rows: int | None) -> Schema:
    """With these fields cut down to the same `rows` of their points."""
    schema = schema.with_fields({name: resized(info, 0, rows) for name, info in infos.items() if name in schema})
    return on_new_points(schema, list(infos))


class _PerSample(FieldTransform):
    """Works on one sample's points at a time, also in a batch."""

    mask_key: str | None = None

    def _samples(self, table: Table, names: Iterable[str | None], masked: bool = False) -> list[Fields]:
        """These fields of each sample, without a collator's padding. `masked` says that `mask_key` hides it anyway."""
        columns = {name: self._loose(table, name) for name in names if name is not None}
        for name, column in () if masked else columns.items():
            self._unpadded(name, column)
        views = {name: column.samples() for name, column in columns.items()}
        samples = [{name: values[row] for name, values in views.items()} for row in range(table.size)]
        if masked and table.grouping and table.grouping.describes(mask := self.mask_key or ""):
            for sample in samples:
                sample[mask] = sample[mask][: len(next(iter(sample.values())))]
        return samples

    def _mask_of(self, table: Table, name: str) -> str | None:
        """`mask_key`, or else the field that marks the rows with which the reader padded these points."""
        info = info_of(table.schema, name)
        return self.mask_key or (info.mask if info.mask in table.columns and not info.mask_axis else None)

    def _set(self, table: Table, results: list[Fields], rows_of: Callable[[str], Column | None]) -> None:
        """Add each sample's results. `rows_of(name)` is the column on whose points a result lies."""
        table.update({name: Listed([result[name] for result in results], rows_of(name)) for name in results[0]})

    def _length(self, fields: Fields) -> int:
        if len({value.shape[:1] for value in fields.values()}) > 1 or not all(v.ndim for v in fields.values()):
            found = listing(f"{name}: {tuple(value.shape)}" for name, value in fields.items())
            raise self._error(f"the fields must have the same points along their first axis ({found}).")
        return len(next(iter(fields.values())))

    def _coordinates(self, sample: Fields, name: str) -> torch.Tensor:
        points = self._floating(name, sample[name])
        if points.ndim != 2:
            raise self._error(f"field {name!r} has shape {tuple(points.shape)}, not (points, dimensions).")
        return points

    def _column(self, sample: Fields, name: str, total: int) -> torch.Tensor:
        value = sample[name]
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

    def output_schema(self, schema: Schema) -> Schema:
        if self.weights_key is not None:
            self._declared_field(schema, self.weights_key)
        infos = self._declared(schema, self.input_keys)
        return _with_rows(schema, infos, self.n_points if self.if_short == "error" else None)

    def _apply(self, table: Table) -> None:
        names = self._names(table, self.input_keys)
        for name in names:
            info = info_of(table.schema, name)
            if short_name(name) in self.input_keys and short_name(name) != name and (info.part or not info.origin):
                raise self._error(f"{name!r} has time on its first axis. Use the reader's coordinated_subsampling.")
        pairs = zip(self._samples(table, [*names, self.weights_key]), self._sample_rngs(table.size), strict=True)
        self._set(table, [self._sample(sample, names, rng) for sample, rng in pairs], table.columns.get)

    def _sample(self, sample: Fields, names: list[str], rng: np.random.Generator) -> Fields:
        fields = {name: sample[name] for name in names}
        total = self._length(fields)
        if total < self.n_points and self.if_short == "error":
            raise self._error(
                f"{self.n_points} points were asked of {listing(fields)}, which have {total}. "
                'Lower n_points, or pass if_short="keep".'
            )
        if total <= self.n_points:
            return fields
        if self.weights_key is None:
            rows = uniform_rows(total, self.n_points, int.from_bytes(rng.bytes(8), "little"))
        else:
            rows = self._weighted(self._column(sample, self.weights_key, total).cpu().double().numpy(), rng)
        index = sent(rows, next(iter(fields.values())).device)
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

    def output_schema(self, schema: Schema) -> Schema:
        for name in self.input_keys:
            points = self._declared_field(schema, name)
            if self.mask_key is not None:
                inside = FieldInfo(dtype=torch.bool, shape=(points.shape or (None,))[:1], dims=points.dims[:1])
                return derived(schema, self.mask_key, inside, name)
            schema = _with_rows(schema, {name: points} | self._declared(schema, self.dependent_keys), None)
        return schema

    def _apply(self, table: Table) -> None:
        dependent = self._names(table, self.dependent_keys)
        results = [self._sample(sample, dependent) for sample in self._samples(table, [*self.input_keys, *dependent])]
        self._set(table, results, lambda name: table.columns[self.input_keys[0] if self.mask_key else name])

    def _sample(self, sample: Fields, dependent: list[str]) -> Fields:
        changed: Fields = {}
        for name in self.input_keys:
            points = self._coordinates(sample, name)
            if points.shape[1] != len(self.bbox_min):
                raise self._error(f"{name!r} has {points.shape[1]} dimensions, but the box has {len(self.bbox_min)}.")
            low, high = (self._lined_up(name, points[None], end, "a box") for end in (self.bbox_min, self.bbox_max))
            inside = ((points > low) & (points < high)).all(-1)
            if self.mask_key is not None:
                return {self.mask_key: inside}
            fields = {name: points} | {key: sample[key] for key in dependent}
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

    def output_schema(self, schema: Schema) -> Schema:
        points, *_ = [self._declared_field(schema, key) for key in self._keys if key is not None]
        shape, dims = (points.shape or (None,))[-1:], points.dims[-1:]
        center = FieldInfo(dtype=points.dtype, shape=shape, dims=dims, labels=points.labels)
        return on_new_points(schema, [self.output_key]).with_fields({self.output_key: center})

    @property
    def _keys(self) -> list[str | None]:
        return [self.coords_key, self.areas_key, self.mask_key]

    def _apply(self, table: Table) -> None:
        mask = self._mask_of(table, self.coords_key)
        samples = self._samples(table, [*self._keys, mask], self.mask_key is not None)
        self._set(table, [self._sample(sample, mask) for sample in samples], lambda _: None)

    def _sample(self, sample: Fields, mask: str | None) -> Fields:
        stored = self._coordinates(sample, self.coords_key)
        points = widened(stored).contiguous()
        weights = self._column(sample, self.areas_key, len(points)).to(points.dtype) if self.areas_key else None
        if mask is not None:
            real = self._column(sample, mask, len(points)).bool()
            points, weights = points[real], None if weights is None else weights[real]
        total = points.new_full((), len(points)) if weights is None else weights.sum()
        if not (len(points) if weights is None else total) > 0:
            raise self._error(f"the {len(points)} points of {self.coords_key!r} have a total weight of {total}.")
        shares = total.reciprocal().expand(points.shape[1]) if weights is None else (weights / total)[:, None]
        return {self.output_key: combined(points, [(torch.mul, shares)], None).sum(0).to(stored.dtype)}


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

    def _output_for(self, name: str) -> str:
        group, slash, last = name.rpartition("/")
        return f"{group}{slash}{self.output_prefix}_{last}"

    def output_schema(self, schema: Schema) -> Schema:
        points, queries = (self._declared_field(schema, key) for key in (self.points_key, self.queries_key))
        if self.mask_key is not None:
            self._declared_field(schema, self.mask_key)
        extracted = self._declared(schema, self.extract_keys)
        rows = FieldInfo(
            shape=((queries.shape or (None,))[0], self.k - self.drop_first_neighbor),
            dims=((queries.dims or (None,))[0], None),
            mask=queries.mask,
        )

        def gathered(info: FieldInfo) -> FieldInfo:
            if not info.shape or not rows.shape:
                return FieldInfo(dtype=info.dtype, mask=rows.mask)
            return rows.replace(dtype=info.dtype, shape=rows.shape + info.shape[1:], dims=rows.dims + info.dims[1:])

        found = {
            f"{self.output_prefix}_indices": rows.replace(dtype=torch.int64, indexes=self.points_key),
            f"{self.output_prefix}_distances": rows.replace(dtype=points.dtype),
            f"{self.output_prefix}_coords": gathered(points),
        }
        schema = on_same_points(schema.with_fields({self.points_key: points}), [self.points_key, *extracted])
        for name, info in (found | {self._output_for(key): gathered(i) for key, i in extracted.items()}).items():
            schema = derived(schema, name, info, self.queries_key)
        return schema

    def _apply(self, table: Table) -> None:
        extracted, mask = self._names(table, self.extract_keys), self._mask_of(table, self.points_key)
        samples = self._samples(table, [self.points_key, self.queries_key, mask, *extracted], self.mask_key is not None)
        results = [self._sample(sample, extracted, mask) for sample in samples]
        if table.collated and isinstance(points := table.columns[self.points_key], Joined):
            for result, start in zip(results, itertools.accumulate([0, *points.known_counts]), strict=False):
                result[f"{self.output_prefix}_indices"] += start
        self._set(table, results, lambda _: table.columns[self.queries_key])

    def _sample(self, sample: Fields, names: list[str], mask: str | None) -> Fields:
        from scipy.spatial import KDTree

        points, queries = self._coordinates(sample, self.points_key), self._coordinates(sample, self.queries_key)
        extracted = {name: sample[name] for name in names}
        rows = np.arange(self._length({self.points_key: points} | extracted))
        if mask is not None:
            rows = rows[self._column(sample, mask, len(rows)).bool().cpu().numpy()]
        if len(rows) < self.k or points.shape[1] != queries.shape[1]:
            raise self._error(
                f"it needs at least k={self.k} points with the queries' {queries.shape[1]} dimensions, but "
                f"{self.points_key!r} has {len(rows)} with {points.shape[1]}."
            )
        known, asked = points.detach().cpu().double().numpy()[rows], queries.detach().cpu().double().numpy()
        if not (np.isfinite(known).all() and np.isfinite(asked).all()):
            raise self._error(f"{self.points_key!r} or {self.queries_key!r} has coordinates that are not finite.")
        distances, nearest = KDTree(known).query(asked, list(range(1 + self.drop_first_neighbor, self.k + 1)))
        index, prefix = sent(rows[nearest], points.device), self.output_prefix
        found = {
            f"{prefix}_indices": index,
            f"{prefix}_distances": sent(distances, points.device, points.dtype),
            f"{prefix}_coords": points[index],
        }
        for name, value in extracted.items():
            if (output := self._output_for(name)) in found and name != self.points_key:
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
        lines = [torch.linspace(low, high, size, dtype=torch.float64, device=HOST).float() for low, high, size in ends]
        self._grid = torch.stack(torch.meshgrid(*lines, indexing="ij"), -1).flatten(0, -2)

    def output_schema(self, schema: Schema) -> Schema:
        grid = FieldInfo(dtype=torch.float32, shape=tuple(self._grid.shape))
        return on_new_points(schema, [self.output_key]).with_fields({self.output_key: grid})

    def _apply(self, table: Table) -> None:
        table.update({self.output_key: Stacked(sent(self._grid, table.device).repeat(table.size, 1, 1))})
