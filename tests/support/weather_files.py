"""Small weather archives, as xarray writes them."""

import numpy as np
import xarray as xr

LEVELS = [250, 500, 850, 1000]


def era5(start="2018-12-29", steps=40, frequency="6h", calendar="standard", shape=(6, 8), seed=0):
    """Two fields on levels, one at the surface, one that is NaN over land, and two static ones."""
    rng = np.random.default_rng(seed)
    times = xr.date_range(start, periods=steps, freq=frequency, calendar=calendar, use_cftime=calendar != "standard")
    grid, land = ("latitude", "longitude"), rng.random(shape) < 0.3

    def values(mean, *lengths):
        return rng.normal(mean, mean / 20, (*lengths, *shape)).astype("f4")

    fields = {
        "temperature": (("time", "level", *grid), values(250, steps, len(LEVELS)), {"units": "K"}),
        "geopotential": (("time", "level", *grid), values(5e4, steps, len(LEVELS)), {"units": "m2 s-2"}),
        "t2m": (("time", *grid), values(280, steps), {"units": "K", "long_name": "2 metre temperature"}),
        "sst": (("time", *grid), np.where(land, np.nan, values(290, steps)), {"units": "K"}),
        "orography": (grid, values(500)),
        "land": (grid, land.astype("f4")),
    }
    latitude = 90 - (np.arange(shape[0]) + 0.5) * 180 / shape[0]
    longitude = (np.arange(shape[1]) + 0.5) * 360 / shape[1]
    coords = {"time": times, "level": LEVELS, "latitude": ("latitude", latitude, {"units": "degrees_north"})}
    return xr.Dataset(fields, coords | {"longitude": longitude}, {"title": "Made up"})


def saved(data, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    data.to_zarr(path, consolidated=False, **options) if path.suffix == ".zarr" else data.to_netcdf(path, **options)
    return path


def iso(times):
    values = np.ravel(times)
    return values.astype("M8[s]").astype(str).tolist() if values.dtype.kind == "M" else [t.isoformat() for t in values]
