"""Writers of small files in the layouts of The Well and PDEBench. Every array counts up from its own start."""

import h5py
import numpy as np

X, Y = 4, 3


def counting(start, *shape):
    return (start + np.arange(int(np.prod(shape)))).reshape(shape).astype("f4")


def add_flagged(file, path, values, sample=False, time=False, **attrs):
    file.create_dataset(path, data=values).attrs.update(sample_varying=sample, time_varying=time, **attrs)
    group, _, name = path.rpartition("/")
    if group != "dimensions":
        file[group].attrs["field_names"] = [*file[group].attrs["field_names"], name]


def add_boundary(file, name, kind, dims, mask, sample=False):
    group = file["boundary_conditions"].create_group(name)
    group.attrs.update(bc_type=kind, associated_dims=dims, associated_fields=[])
    group.attrs.update(sample_varying=sample, time_varying=False)
    group["mask"] = np.array(mask, bool)


def write_well(path, runs=2, steps=6, start=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.attrs.update(dataset_name="toy", grid_type="cartesian", n_spatial_dims=2, n_trajectories=runs)
        file.attrs.update(simulation_parameters=["Re"], Re=100.0)
        file.create_group("dimensions").attrs["spatial_dims"] = ["x", "y"]
        for group in ("scalars", "t0_fields", "t1_fields", "t2_fields"):
            file.create_group(group).attrs["field_names"] = []
        add_flagged(file, "dimensions/time", counting(0, steps) ** 2, time=True)
        add_flagged(file, "dimensions/x", counting(10, X))
        add_flagged(file, "dimensions/y", counting(20, Y))
        add_flagged(file, "scalars/Re", np.float32(100))
        add_flagged(file, "scalars/mass", counting(start + 50, runs), sample=True)
        add_flagged(file, "scalars/energy", counting(start + 70, runs, steps), sample=True, time=True)
        for number, (name, sample, time, dims, frame) in enumerate(
            [
                ("t0_fields/density", True, True, [True, True], (X, Y)),
                ("t0_fields/forcing", False, True, [True, True], (X, Y)),
                ("t0_fields/profile", True, True, [True, False], (X, 1)),
                ("t0_fields/speed", True, False, [True, True], (X, Y)),
                ("t0_fields/depth", False, False, [True, True], (X, Y)),
                ("t1_fields/velocity", True, True, [True, True], (X, Y, 2)),
                ("t2_fields/stress", True, True, [True, True], (X, Y, 2, 2)),
            ]
        ):
            values = counting(start + 1000 * number, *[runs] * sample, *[steps] * time, *frame)
            add_flagged(file, name, values, sample, time, dim_varying=dims)
        file.create_group("boundary_conditions")
        add_boundary(file, "x_periodic", "PERIODIC", "x", [1, 0, 0, 1])
        add_boundary(file, "y_wall", "wall", ["y"], [1, 0, 0])
    return path


def write_hdf5(path, datasets, **attrs):
    with h5py.File(path, "w") as file:
        file.update(datasets)
        file.attrs.update(attrs)
    return path
