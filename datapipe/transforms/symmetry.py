"""Random rotations and reflections, which turn the fields along with the geometry."""

import functools
import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from datapipe.base.batch import Columns
from datapipe.base.columns import Column, Listed, Stacked, mapped
from datapipe.base.devices import sent
from datapipe.base.errors import listing
from datapipe.base.field_names import Key, by_name, expanded, flatten, name_of, names_of, optional_name
from datapipe.base.memory import Memory
from datapipe.base.options import axis_or_name, integer, plain, signed_integer
from datapipe.base.schema import FieldInfo, Schema, info_of, on_new_points
from datapipe.transforms.arithmetic import combined, rotated
from datapipe.transforms.common import FieldTransform, as_index, numbers, widened
from datapipe.transforms.table import Table


class _Symmetry(FieldTransform):
    """Applies one orthogonal matrix to each sample. A kind of field is named as the option that lists it."""

    def __init__(self, kinds: dict[str, Any], center: Any, component_axis: int | str, output_key: Key | None) -> None:
        self.fields: list[tuple[str, str, list[int] | None]] = [
            (kind, name, channels) for kind, given in kinds.items() for name, channels in self._entries(kind, given)
        ]
        self.center = None if center is None else numbers(f"{type(self).__name__}: center", center).flatten()
        self.component_axis, self.output_key = (
            axis_or_name("component_axis", component_axis),
            optional_name(output_key),
        )

    def _entries(self, kind: str, given: Any) -> list[tuple[str, list[int] | None]]:
        """Names, or dicts from a name to the channels that are the components, or a list of both."""
        given = plain(given)
        if isinstance(given, dict):
            if not all(isinstance(channels, list | tuple | None) for channels in flatten(given).values()):
                raise self._error(f"{kind} takes names, or channels such as {{'fields': [1, 2, 3]}}, not {given!r}.")
            return [(k, v and [integer("A channel", c, 0) for c in v]) for k, v in flatten(given).items()]
        items = [] if given is None else given if isinstance(given, list | tuple) else [given]
        return [e for i in items for e in (self._entries(kind, i) if isinstance(i, dict) else [(name_of(i), None)])]

    @abstractmethod
    def _draw(self, rng: np.random.Generator, dimensions: int) -> np.ndarray:
        """One sample's matrix."""

    @abstractmethod
    def _turn(self, value: torch.Tensor, matrices: torch.Tensor, memory: Memory | None = None) -> torch.Tensor:
        """Apply each sample's matrix to the last axis of a batch."""

    def output_schema(self, schema: Schema) -> Schema:
        size = None
        for kind, key, channels in self.fields:
            for name, info in self._declared(schema, [key], f"in {kind}, key").items():
                if kind != "pseudoscalars" or channels:
                    axis = self._declared_axis(schema, name, self.component_axis)
                    if kind in ("points", "vectors", "pseudovectors") and axis is not None:
                        size = len(channels) if channels else (info.shape or ())[axis]
        if self.output_key is None:
            return schema
        matrix = FieldInfo(dtype=torch.float32, shape=(size, size))
        return on_new_points(schema, [self.output_key]).with_fields({self.output_key: matrix})

    def _turned(self, table: Table, least: int) -> tuple[Columns, np.ndarray]:
        """The changed fields, and each sample's matrix. There are at least `least` dimensions."""
        parts, used = [], dict[str, set[int]]()
        for kind, key, channels in self.fields:
            for name in self._names(table, [key], f"in {kind}, key"):
                column = self._floating(name, self._get(table, name))
                axis, size = self._components(table, kind, name, column, channels)
                taken = set(channels or range(column.shape[axis] if axis is not None else 1))
                if taken & used.setdefault(name, set()):
                    raise self._error(f"field {name!r} is listed twice, so it would be turned twice.")
                used[name] |= taken
                parts.append((kind, name, channels, axis, size))
        sizes = {f"{name}: {size}": size for _, name, _, _, size in parts if size}
        dimensions = next(iter(sizes.values()), least)
        if set(sizes.values()) - {dimensions} or not least <= dimensions <= 3:
            raise self._error(
                f"the fields need one number of components, from {least} to 3, on axis {self.component_axis} "
                f"({listing(sizes)}). Set component_axis, or pick channels as in vectors={{'fields': [1, 2, 3]}}."
            )
        if self.center is not None and len(self.center) != dimensions:
            raise self._error(f"center has {len(self.center)} coordinates, but the fields have {dimensions}.")
        matrices = np.stack([self._draw(rng, dimensions) for rng in self._sample_rngs(table.size)])
        each = [sent(matrices, table.device)]
        if any(kind.startswith("pseudo") for kind, *_ in parts):
            each.append(sent(np.sign(np.linalg.det(matrices)), table.device))
        changed: Columns = {}
        for kind, name, channels, axis, _ in parts:
            across = [] if axis is None else [axis, axis - 1][: 1 + (kind == "tensors")]
            turn = functools.partial(self._field, table.memory, kind, channels, axis if axis is None else axis + 1)
            changed[name] = mapped(turn, changed.get(name, table.columns[name]), across=across, each=each)
        return changed, matrices

    def _components(
        self, table: Table, kind: str, name: str, column: Column, channels: list[int] | None
    ) -> tuple[int | None, int]:
        """The last axis that holds components, and the number of dimensions that they imply."""
        if kind == "pseudoscalars" and not channels:
            return None, 0
        axis, shape = self._axis(table, name, column, self.component_axis), column.shape
        if channels and (max(channels) >= shape[axis] or len(set(channels)) < len(channels)):
            raise self._error(f"{name!r} has {shape[axis]} channels, so {channels} can't be its components.")
        size = len(channels) if channels else shape[axis]
        if kind != "tensors":
            return axis, 0 if kind == "pseudoscalars" else size
        if size in (4, 9):
            return axis, math.isqrt(size)
        first = axis if isinstance(self.component_axis, str) or self.component_axis >= 0 else axis - 1
        if channels or first < 0 or shape[first : first + 2] != (size, size):
            raise self._error(
                f"tensor {name!r} of shape {shape} needs two component axes of one "
                "length, or one of length 4 or 9. Spell out a symmetric tensor's six with FieldSlice first."
            )
        return first + 1, size

    def _field(
        self,
        memory: Memory | None,
        kind: str,
        channels: list[int] | None,
        axis: int | None,
        value: torch.Tensor,
        matrices: torch.Tensor,
        handedness: Any = None,
    ) -> torch.Tensor:
        moved = value[..., None] if axis is None else value.movedim(axis, -1)
        index = as_index(channels or slice(None), moved)
        part = widened(moved[..., index] if channels else moved)
        turn = matrices.to(part.dtype)
        if kind == "points" and self.center is not None:
            center = sent(self.center, part.device, part.dtype)
            part = self._turn(part - center, turn).add_(center)
        elif kind == "tensors":
            flat, size = part.shape[-1] > 3, matrices.shape[-1]
            part, other = (part.unflatten(-1, (size, size)), -2) if flat else (part, (axis or 0) - 1)
            part = self._turn(self._turn(part, turn).transpose(other, -1), turn).transpose(other, -1)
            part = part.flatten(-2) if flat else part
        elif kind != "pseudoscalars":
            part = self._turn(part, turn, memory)
        if kind.startswith("pseudo"):
            part = part * handedness.to(part.dtype).reshape(-1, *[1] * (part.ndim - 1))
        part = part.to(value.dtype)
        if channels:
            moved = moved.clone()
            moved[..., index] = part
            part = moved
        return part[..., 0] if axis is None else part.movedim(-1, axis)

    def _set(self, table: Table, changed: Columns, matrices: np.ndarray) -> None:
        if self.output_key is not None:
            changed[self.output_key] = Stacked(sent(matrices, table.device, torch.float32))
        table.update(changed)


class RandomRotate(_Symmetry):
    """Rotate each sample in 2 or 3 dimensions, by default uniformly over all rotations.

    Args:
        points: Positions, which turn about `center`.
        vectors: Like the other kinds, names or `{name: channels}`. Pseudovectors rotate as vectors do.
        tensors: Rank-2 tensors, with two component axes or flattened to one.
        axis: In 3 dimensions, rotate only about this: "x", "y", "z" or a direction.
        max_degrees: Draw the angle uniformly within this either way. In 3 dimensions with no axis, about a random one.
        component_axis: The axis or dimension of a sample's fields that holds the components.
        output_key: Where to put the matrix.
    """

    batchable = True

    def __init__(
        self,
        points: Any = None,
        vectors: Any = None,
        tensors: Any = None,
        *,
        pseudovectors: Any = None,
        axis: Any = None,
        max_degrees: float | None = None,
        center: Any = None,
        component_axis: int | str = -1,
        output_key: Key | None = None,
    ) -> None:
        kinds = {"points": points, "vectors": vectors, "tensors": tensors, "pseudovectors": pseudovectors}
        super().__init__(kinds, center, component_axis, output_key)
        if not self.fields:
            raise self._error("list the fields to rotate in points, vectors or tensors.")
        if isinstance(axis, str) and axis in ("x", "y", "z"):
            axis = [axis == name for name in "xyz"]
        self.axis = None if axis is None else numbers("RandomRotate: axis", axis)
        if self.axis is not None and (self.axis.shape != (3,) or not self.axis.any()):
            raise self._error(f'axis must be "x", "y", "z" or a direction such as [0, 0, 1], not {axis!r}.')
        self.max_degrees = None if max_degrees is None else float(numbers("max_degrees", max_degrees))
        if self.max_degrees is not None and not 0 <= self.max_degrees <= 180:
            raise self._error(f"max_degrees must be from 0 to 180, not {max_degrees}.")

    def _apply(self, table: Table) -> None:
        self._set(table, *self._turned(table, 2 if self.axis is None else 3))

    def _draw(self, rng: np.random.Generator, dimensions: int) -> np.ndarray:
        angle = math.radians(180 if self.max_degrees is None else self.max_degrees) * rng.uniform(-1, 1)
        if dimensions == 2:
            return np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
        axis = rng.standard_normal(3) if self.axis is None else self.axis.numpy()
        if self.axis is None and self.max_degrees is None:
            # Four normal draws are a uniform quaternion. A uniform angle would favour small rotations.
            angle = 2 * math.atan2(math.hypot(*axis), rng.standard_normal())
        x, y, z = axis / math.hypot(*axis)
        cross = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
        return np.eye(3) + math.sin(angle) * cross + (1 - math.cos(angle)) * (cross @ cross)

    def _turn(self, value: torch.Tensor, matrices: torch.Tensor, memory: Memory | None = None) -> torch.Tensor:
        return rotated(value, matrices, memory)


class RandomFlip(_Symmetry):
    """Mirror each sample along each of `axes` (0 is x), each with chance `p`. See RandomRotate for shared options.

    Args:
        pseudovectors: Such as vorticity or a magnetic field, which a mirror negates as well as turns.
        pseudoscalars: Such as the vorticity of a 2-D flow, which a mirror negates.
        grids: For each field on a grid, the axes or dimensions along which x, y and z run: `{"u": [-2, -1]}`. Their
            order is reversed. None stands for a direction in which the array has no axis.
        faces: Connectivity of shape (cells, corners), or flat triangles. A mirror reverses the winding, to keep
            normals outward.
    """

    batchable = True

    def __init__(
        self,
        points: Any = None,
        vectors: Any = None,
        tensors: Any = None,
        *,
        pseudovectors: Any = None,
        pseudoscalars: Any = None,
        grids: Mapping[str, Any] | None = None,
        faces: Any = None,
        axes: Any = (0,),
        p: float = 0.5,
        center: Any = None,
        component_axis: int | str = -1,
        output_key: Key | None = None,
    ) -> None:
        kinds = {"points": points, "vectors": vectors, "tensors": tensors}
        kinds |= {"pseudovectors": pseudovectors, "pseudoscalars": pseudoscalars}
        super().__init__(kinds, center, component_axis, output_key)
        given = plain(axes) if isinstance(plain(axes), list | tuple) else [axes]
        given = ["xyz".index(axis) if axis in ("x", "y", "z") else axis for axis in given]
        self.axes = sorted({signed_integer("RandomFlip: an axis", axis) for axis in given})
        if not self.axes or not 0 <= self.axes[0] <= self.axes[-1] <= 2:
            raise self._error(f"axes must list some of 0, 1 and 2, or of x, y and z, not {axes!r}.")
        self.p = float(numbers("RandomFlip: p", p))
        if not 0 <= self.p <= 1:
            raise self._error(f"p must be from 0 to 1, not {p}.")
        self.faces = () if faces is None else names_of(faces)
        self.grids = by_name(grids) if isinstance(grids, Mapping) else {}
        if (grids and not self.grids) or not all(
            isinstance(dims, list | tuple) and len(dims) > self.axes[-1] for dims in self.grids.values()
        ):
            raise self._error(f"grids must give each field an array axis for each direction up to {self.axes[-1]}.")
        if not (self.fields or self.grids):
            raise self._error("list the fields to flip in points, vectors, tensors or grids.")

    def output_schema(self, schema: Schema) -> Schema:
        self._declared(schema, self.faces, "in faces, key")
        for key, dims in self.grids.items():
            for name, info in self._declared(schema, [key], "in grids, key").items():
                axes = [self._declared_axis(schema, name, axis_or_name("grids", d)) for d in dims if d is not None]
                mirrored = {info.dims[axis] for axis in axes if axis is not None}
                if mirrored & info.labels.keys():
                    labels = {dim: values for dim, values in info.labels.items() if dim not in mirrored}
                    schema = schema.with_fields({name: info.replace(labels=labels)})
        return super().output_schema(schema)

    def _apply(self, table: Table) -> None:
        changed, matrices = self._turned(table, self.axes[-1] + 1)
        flipped = matrices.diagonal(axis1=1, axis2=2) < 0
        for name, key in expanded(self.grids, table.columns, "RandomFlip: in grids, key").items():
            column = self._unpadded(name, changed.get(name) or self._loose(table, name))
            dims: list[Any] = [
                dim if dim is None else self._axis(table, name, column, axis_or_name("grids", dim))
                for dim in self.grids[key]
            ]
            chosen = [[dims[axis] for axis in self.axes if flips[axis] and dims[axis] is not None] for flips in flipped]
            changed[name] = Listed(list(map(_reversed, column.samples(), chosen)), column)
        for name in self._names(table, self.faces, "in faces, key"):
            self._check_triangles(table, name)
            column = changed.get(name) or self._loose(table, name)
            mirrored = zip(column.samples(), flipped.sum(1) % 2, strict=True)
            changed[name] = Listed([self._rewound(name, faces, bool(odd)) for faces, odd in mirrored], column)
        self._set(table, changed, matrices)

    def _check_triangles(self, table: Table, name: str) -> None:
        """Flat connectivity may have cells of any size. Where no schema says which field has them, try VTK's name."""
        sizes = table.columns.get(info_of(table.schema, name).sizes or name.removesuffix("connectivity") + "cell_sizes")
        # PadCollator pads the sizes with 0.
        if sizes is not None and any(bool(((own != 3) & (own != 0)).any()) for own in sizes.samples()):
            raise self._error(f"{name!r} is flat and not all triangles. Read it with cells=True, or triangulate.")

    def _rewound(self, name: str, faces: torch.Tensor, mirrored: bool) -> torch.Tensor:
        if faces.ndim != 2 and (faces.ndim != 1 or len(faces) % 3):
            raise self._error(f"{name!r} has shape {tuple(faces.shape)}, not (cells, corners) or flat triangles.")
        if not mirrored:
            return faces
        cells = faces if faces.ndim == 2 else faces.reshape(-1, 3)
        # Unused slots, marked -1, stay at the end.
        used, slots = (cells.long() >= 0).sum(1, keepdim=True), torch.arange(cells.shape[1], device=cells.device)
        order = torch.where(slots < used, used - 1 - slots, slots)
        return cells.long().gather(1, order).to(faces.dtype).reshape(faces.shape)

    def _draw(self, rng: np.random.Generator, dimensions: int) -> np.ndarray:
        signs = np.ones(dimensions)
        signs[self.axes] = np.where(rng.random(len(self.axes)) < self.p, -1, 1)
        return np.diag(signs)

    def _turn(self, value: torch.Tensor, matrices: torch.Tensor, memory: Memory | None = None) -> torch.Tensor:
        signs = matrices.diagonal(dim1=1, dim2=2).reshape(len(value), *[1] * (value.ndim - 2), -1)
        return combined(value, [(torch.mul, signs)], memory)


def _reversed(value: torch.Tensor, axes: list[int]) -> torch.Tensor:
    if value.dtype in (torch.uint16, torch.uint32, torch.uint64):  # torch.flip lacks these.
        return value.view(getattr(torch, f"int{8 * value.element_size()}")).flip(axes).view(value.dtype)
    return value.flip(axes)
