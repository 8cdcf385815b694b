"""The data that the examples make when they are given none. Each function solves a problem and writes `path`."""

from pathlib import Path

import h5py
import numpy as np
import scipy.sparse
import scipy.sparse.linalg
import scipy.special
import zarr


def smooth_noise(rng: np.random.Generator, shape: tuple[int, ...], scale: float) -> np.ndarray:
    """A periodic Gaussian field of mean 0 and variance 1, whose spectrum falls off past `scale` waves a side."""
    waves = np.meshgrid(*[np.fft.fftfreq(size, 1 / size) for size in shape], indexing="ij")
    spectrum = np.fft.fftn(rng.standard_normal(shape)) / (1 + sum(k**2 for k in waves) / scale**2) ** 2
    field = np.fft.ifftn(spectrum).real
    return (field - field.mean()) / field.std()


def darcy_pressure(permeability: np.ndarray) -> np.ndarray:
    """Solve -div(permeability * grad p) = 1 on the unit square, with p = 0 on its edge, by finite volumes."""
    size = len(permeability)
    # A face resists flow with the half cell on either side of it. At the edge there is only one.
    across = scipy.sparse.diags([1.0, -1.0], [0, -1], shape=(size + 1, size))
    same = scipy.sparse.identity(size)
    faces = scipy.sparse.vstack([scipy.sparse.kron(across, same), scipy.sparse.kron(same, across)]).tocsr()
    conductance = 1 / (abs(faces) @ (0.5 / permeability.ravel()))
    matrix = faces.T @ scipy.sparse.diags(conductance) @ faces
    return scipy.sparse.linalg.spsolve(matrix.tocsc(), np.full(size * size, size**-2)).reshape(size, size)


def darcy(path: Path, *, samples: int, size: int) -> None:
    """Flow through random media of two materials: one HDF5 file, with the samples along axis 0."""
    rng = np.random.default_rng(0)
    media = [np.where(smooth_noise(rng, (size, size), 3) > 0, 12.0, 3.0) for _ in range(samples)]
    with h5py.File(path, "w") as file:
        file["permeability"] = np.array(media, np.float32)
        file["pressure"] = np.array([darcy_pressure(medium) for medium in media], np.float32)


def burgers_trajectories(start: np.ndarray, times: np.ndarray, viscosity: float) -> np.ndarray:
    """Solve u_t + u u_x = viscosity * u_xx on a ring of length 1, by the Cole-Hopf transform.

    `start` is (trajectory, x) with mean 0, and the result is (trajectory, time, x).
    """
    size = start.shape[-1]
    fine = 8 * size  # The transformed field has far finer detail than u.
    k = 2 * np.pi * np.fft.rfftfreq(fine, 1 / fine)
    spectrum = np.fft.rfft(start)[:, 1:] / (1j * k[1 : size // 2 + 1])
    potential = np.fft.irfft(np.pad(spectrum, [(0, 0), (1, 0)]), fine) * 8
    heat = np.fft.rfft(np.exp(-potential / (2 * viscosity)))[:, None] * np.exp(-viscosity * k**2 * times[:, None])
    return (-2 * viscosity * np.fft.irfft(1j * k * heat) / np.fft.irfft(heat))[..., ::8]


def burgers(path: Path, *, trajectories: int, steps: int, size: int) -> None:
    """Waves that steepen and decay, laid out as PDEBench's 1D Burgers files are."""
    rng, viscosity, times = np.random.default_rng(0), 0.01, 0.02 * np.arange(steps + 1)
    start = np.array([0.5 * smooth_noise(rng, (size,), 3) for _ in range(trajectories)])
    with h5py.File(path, "w") as file:
        file["tensor"] = burgers_trajectories(start, times[:-1], viscosity).astype(np.float32)
        file["x-coordinate"] = np.arange(size, dtype=np.float32) / size
        file["t-coordinate"] = times.astype(np.float32)
        file.attrs["Nu"] = viscosity


def ellipsoid_pressure(points: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """The pressure coefficient at points on an ellipsoid, in potential flow along x."""
    normals = points / radii**2
    facing = normals[:, 0] / np.linalg.norm(normals, axis=1)
    alpha = 2 / 3 * radii.prod() * scipy.special.elliprd(*radii[[1, 2, 0]] ** 2)
    return 1 - (2 / (2 - alpha)) ** 2 * (1 - facing**2)


def ellipsoids(path: Path, *, cases: int) -> None:
    """Surface pressure on bodies of different shapes and numbers of points: a folder with one npz file a case."""
    rng = np.random.default_rng(0)
    path.mkdir()
    for case in range(cases):
        radii, directions = rng.uniform(0.5, 1.5, 3), rng.standard_normal((rng.integers(300, 1500), 3))
        points = radii * directions / np.linalg.norm(directions, axis=1, keepdims=True)
        np.savez(path / f"case_{case}.npz", points=points, pressure=ellipsoid_pressure(points, radii))


def weather(path: Path, *, days: int) -> None:
    """A toy atmosphere, every 6 hours: a climate, a daily cycle, and anomalies that drift east. A CF Zarr store."""
    rng, hours = np.random.default_rng(0), 6 * np.arange(4 * days)
    lat, lon = np.linspace(75, -75, 16), np.arange(32) * 360 / 32
    anomalies = [smooth_noise(rng, (16, 32), 4)]
    for _ in hours[1:]:
        anomalies.append(0.98 * np.roll(anomalies[-1], 1, axis=1) + 0.2 * smooth_noise(rng, (16, 32), 4))
    sun = np.cos(np.radians(15 * hours[:, None, None] + lon))
    air = 250 + (50 - 4 * sun) * np.cos(np.radians(lat))[:, None] + 5 * np.array(anomalies)
    store = zarr.open_group(path, mode="w")
    store.create_array(
        "t2m",
        data=air.astype(np.float32),
        chunks=(4, 16, 32),
        dimension_names=["time", "lat", "lon"],
        attributes={"units": "K"},
    )
    for name, values, units in [
        ("time", hours, "hours since 2000-01-01"),
        ("lat", lat, "degrees_north"),
        ("lon", lon, "degrees_east"),
    ]:
        store.create_array(name, data=values, dimension_names=[name], attributes={"units": units})
