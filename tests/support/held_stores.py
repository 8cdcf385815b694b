"""An xarray Dataset in each kind of zarr store, and a store as Anemoi lays it out."""

import json

import numpy as np
import zarr
from weather_files import saved


def in_memory(data, **options):
    data.to_zarr(store := zarr.storage.MemoryStore(), consolidated=False, **options)
    return store


def in_icechunk(data, folder, **options):
    """A read-only session's store, after a commit that replaces whatever the repository had."""
    import icechunk

    repository = icechunk.Repository.open_or_create(icechunk.local_filesystem_storage(str(folder)))
    session = repository.writable_session("main")
    data.to_zarr(session.store, mode="w", consolidated=False, **options)
    session.commit("Write")
    return repository.readonly_session("main").store


def references(data, path, url=None, **options):
    """The name of a JSON file of references to a NetCDF file at `path`. Short arrays lie in the JSON itself."""
    from kerchunk.hdf import SingleHdf5ToZarr

    with saved(data, path, **options).open("rb") as file:
        found = SingleHdf5ToZarr(file, url or str(path), inline_threshold=100).translate()
    path.with_suffix(".json").write_text(json.dumps(found))
    return str(path.with_suffix(".json"))


VARIABLES = ["2t", "z_500", "z_850", "lsm"]


def write_anemoi(path, variables=VARIABLES, start="2020-01-01", steps=12, missing=(), named=True, **attrs):
    """The layout of anemoi-datasets. A value is 100 * its variable's place in VARIABLES + its step, in all 5 cells."""
    group = zarr.open_group(path, mode="w", zarr_format=2)
    numbers = np.array([VARIABLES.index(name) for name in variables], np.float64)
    values = (100 * numbers + np.arange(steps)[:, None])[..., None, None] * np.ones((1, 5))
    values[list(missing)] = np.nan
    dates = np.datetime64(start, "s") + 21600 * np.arange(steps)

    def add(name, data, dims, **options):
        group.create_array(name, data=data, attributes={"_ARRAY_DIMENSIONS": dims} if named else {}, **options)

    dims = ["time", "variable", "ensemble", "cell"]
    add("data", values.astype("f4"), dims, chunks=(1, *values.shape[1:]), fill_value=np.nan)
    add("dates", dates, ["time"])
    add("latitudes", np.array([60.0, 30, 0, -30, -60]), ["cell"], fill_value=0)
    add("longitudes", np.array([0.0, 90, 180, 270, 0]), ["cell"], fill_value=0)
    statistics = {"mean": 100 * numbers, "stdev": numbers + 1, "minimum": 100 * numbers, "maximum": 100 * numbers + 50}
    for hours in (6, 12, 24):
        prefix = f"statistics_tendencies_{'1d' if hours == 24 else f'{hours}h'}"
        statistics |= {f"{prefix}_mean": numbers * hours, f"{prefix}_stdev": numbers + hours}
    for name, data in (statistics | {"count": np.full(len(numbers), 5.0 * steps)}).items():
        add(name, data, ["variable"], fill_value=0)
    listed = {"variables": list(variables), "missing_dates": dates[list(missing)].astype(str).tolist()}
    group.attrs.update(listed | {"frequency": "6h", "field_shape": [5], "constant_fields": ["lsm"]} | attrs)
    return path
