"""A block of a large cloud, centred, turned, standardised and joined into features.

A batch has `features` (coordinates, normals and area) and `fields`, the targets.
"""

import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import limits, ours, peers, samples
from benchmarks.check import WrongBatchError, equal, require
from benchmarks.data import BLOCK, CLOUDS, POINTS, truth
from benchmarks.samples import POINT_KEYS
from benchmarks.spec import Arrays, Job, Target, Workload

MEANS = {"fields": np.array([0.1, -0.2, 0.3, 0.05], np.float32), "areas": np.array([0.25], np.float32)}
STDS = {"fields": np.array([0.7, 0.6, 0.8, 0.9], np.float32), "areas": np.array([0.7], np.float32)}
TOLERANCE = 2e-4  # Summing a block in float32 moves its centre by less, and the data's noise is 50 times as large.

_WEIGHTS = np.full(BLOCK, 1 / BLOCK, np.float32)
# NumPy is several times slower along a last axis of 3 or 4, so the limit lays this many points side by side.
_RUN = 2500
_RUN_MEANS, _RUN_SCALES = np.tile(MEANS["fields"], _RUN), np.tile(1 / STDS["fields"], _RUN)


def _datapipe(job: Job) -> Iterable[Any]:
    import datapipe as dp

    reader = ours.reader("HDF5Reader", job.path, coordinated_subsampling=ours.subsampling(method="block"))
    transforms = [
        dp.CenterOfMass("coords", "center"),
        dp.Translate(["coords"], "center", subtract=True),
        dp.RandomRotate(points=["coords"], vectors=["normals"]),
        dp.Normalize(["fields", "areas"], means=MEANS, stds=STDS),
        dp.ConcatFields(["coords", "normals", "areas"], "features"),
        dp.Purge(keep_only=["features", "fields"]),
    ]
    return ours.loader(dp.Dataset(reader, transforms=transforms), job.batch)


def _random_rotation() -> np.ndarray:
    """Uniform over all rotations, from a quaternion of four normal draws."""
    w, x, y, z = (random.gauss() for _ in range(4))
    cross = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    return (np.eye(3) + 2 * (w * cross + cross @ cross) / (w * w + x * x + y * y + z * z)).astype(np.float32)


def _sample(path: str, index: int) -> Arrays:
    block, turn = samples.block(samples.hdf5_fields, "h5", path, index), _random_rotation()
    block["coords"] -= _WEIGHTS @ block["coords"]  # Many times faster than mean(axis=0).
    for key in MEANS:
        block[key] -= MEANS[key]
        block[key] /= STDS[key]
    features = np.concatenate([block["coords"] @ turn, block["normals"] @ turn, block["areas"]], axis=1)
    return {"features": features, "fields": block["fields"]}


def _mapped(path: str, indices: np.ndarray) -> Arrays:
    """Each step reads the memory map and writes to its place in the batch. Only the centred points are a temporary."""
    features, fields = (np.empty((len(indices), BLOCK, width), np.float32) for width in (7, 4))
    for slot, index in enumerate(indices.tolist()):
        cloud = limits.mapped_hdf5(f"{path}/{index:05}.h5", POINT_KEYS)
        rows, turn, runs = samples.random_block(), _random_rotation(), BLOCK // _RUN
        block = {key: array[rows].reshape(runs, -1) for key, array in cloud.items()}
        center = np.ones(_RUN, np.float32) @ (_WEIGHTS[:runs] @ block["coords"]).reshape(_RUN, 3)
        centred, out = block["coords"] - np.tile(center, _RUN), features[slot].reshape(runs, _RUN, 7)
        np.matmul(centred.reshape(runs, _RUN, 3), turn, out=out[..., :3])
        np.matmul(block["normals"].reshape(runs, _RUN, 3), turn, out=out[..., 3:6])
        np.multiply(block["areas"] - MEANS["areas"][0], 1 / STDS["areas"][0], out=out[..., 6])
        targets = np.subtract(block["fields"], _RUN_MEANS, out=fields[slot].reshape(runs, -1))
        targets *= _RUN_SCALES
    return {"features": features, "fields": fields}


def _stored_block(fields: np.ndarray, clouds: Arrays) -> Arrays:
    """The consecutive stored points whose standardised fields these are. They may wrap round their cloud's end."""
    head = fields[:8] * STDS["fields"] + MEANS["fields"]
    for cloud, start in np.argwhere(np.abs(clouds["fields"][..., 0] - head[0, 0]) < 1e-5):
        if np.allclose(clouds["fields"][cloud, (start + np.arange(len(head))) % POINTS], head, atol=1e-5):
            return {key: array[cloud, (start + np.arange(BLOCK)) % POINTS] for key, array in clouds.items()}
    raise WrongBatchError("a sample's fields are not standardised rows of any cloud")


def _check(batch: Arrays, root: Path) -> None:
    """Each sample's rotation is fitted to its normals, and must then explain its coordinates as well."""
    require(set(batch) == {"features", "fields"}, f"the batch has {list(batch)}")
    features, fields, turns = [], [], [np.eye(3)]
    for found, targets in zip(batch["features"], batch["fields"], strict=True):
        block = {key: array.astype(np.float64) for key, array in _stored_block(targets, truth(root, "points")).items()}
        turn = np.linalg.lstsq(block["normals"], found[:, 3:6])[0]
        require(np.allclose(turn @ turn.T, np.eye(3), atol=1e-4) and np.linalg.det(turn) > 0, f"{turn} is no rotation")
        require(all(np.abs(turn - other).max() > 1e-3 for other in turns), "a sample has no rotation of its own")
        turns.append(turn)
        standard = {key: (block[key] - MEANS[key]) / STDS[key] for key in MEANS}
        centred = block["coords"] - block["coords"].mean(axis=0)
        features.append(np.hstack([centred @ turn, block["normals"] @ turn, standard["areas"]]))
        fields.append(standard["fields"])
    equal(batch, "features", np.array(features, np.float32), TOLERANCE)
    equal(batch, "fields", np.array(fields, np.float32), TOLERANCE)


WORKLOAD = Workload(
    "aero: a block of points, made into features",
    "points-hdf5",
    length=CLOUDS,
    batch=2,
    check=_check,
    contenders=ours.only(_datapipe) | peers.general(_sample) | limits.bare(_mapped),
    targets=(Target(1.5, 0.75),),
)
