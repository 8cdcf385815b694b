"""What is kept of an xarray object or a zarr store serves the same data again, and never other data."""

import uuid

import numpy as np
import pytest
import xarray as xr
import zarr
from held_stores import in_icechunk, in_memory, references
from weather_files import saved

import datapipe as dp
from datapipe.readers import open_reader
from datapipe.storage.fingerprint import fingerprint

pytestmark = pytest.mark.filterwarnings("ignore:.*Zarr (format 3|version 3|V3)")


def data(odd):
    """Only sample 1 tells one from another, and no probe of the first, middle and last samples looks there."""
    values = np.ones((9, 20))
    values[1] = odd
    return xr.Dataset({"u": (("case", "x"), values)})


def members(folder, name, **options):
    if not (folder / name).exists():
        saved(xr.concat([data(0), data(1), data(2)], "member"), folder / name)
    return xr.open_dataset(folder / name, **options)


def once(path, write):
    return path if path.exists() else write(path)


def mapped(odd, folder):
    if not (folder / "a.npy").exists():
        np.save(folder / "a.npy", [data(number).u.values for number in range(3)])
    return xr.Dataset({"u": (("case", "x"), np.load(folder / "a.npy", mmap_mode="r")[odd])})


def referenced(odd, folder):
    """Both versions of the references have one name."""
    text = once(folder / f"{odd}.json", lambda path: references(data(odd), path.with_suffix(".nc")) and path)
    (folder / "references.json").write_text(text.read_text())
    return f"reference::{folder}/references.json"


def snapshot(odd, folder):
    import icechunk

    once(folder / str(odd), lambda path: in_icechunk(data(odd), path))
    return icechunk.Repository.open(icechunk.local_filesystem_storage(f"{folder}/{odd}")).readonly_session("main").store


HOLDERS = {
    "dataset": lambda odd, folder: data(odd),
    "transposed": lambda odd, folder: data(odd).u.T.copy().T,
    "mapped": mapped,
    "dask": lambda odd, folder: data(odd).chunk(case=3),
    "lazy-netcdf": lambda odd, folder: members(folder, "a.nc").isel(member=odd),
    "lazy-zarr": lambda odd, folder: members(folder, "a.zarr", consolidated=False).isel(member=odd),
    "dask-netcdf": lambda odd, folder: members(folder, "a.nc", chunks={}).isel(member=odd),
    "memory-store": lambda odd, folder: in_memory(data(odd)),
    "wrapped-store": lambda odd, folder: zarr.storage.WrapperStore(in_memory(data(odd))),
    "icechunk": snapshot,
    "references": referenced,
}


def name_of(source):
    return fingerprint(open_reader(source)._source_locations)


@pytest.mark.parametrize("holder", HOLDERS)
def test_cached_statistics_serve_equal_data_only(holder, tmp_path):
    cache, sums = tmp_path / "cache", []
    for odd in (0, 2, 0):
        spec = dp.DataSpec(HOLDERS[holder](odd, tmp_path), normalize={"input_keys": ["u"], "cache_dir": str(cache)})
        with spec.build({"batch_size": 9}) as loaders:
            sums.append(round(loaders.stats["u"].mean * 9))
    assert sums == [8, 10, 8] and len(list(cache.glob("stats-*.json"))) == 2


@pytest.mark.parametrize("holder", ["dataset", "lazy-netcdf", "memory-store"])
def test_materialized_shards_serve_equal_data_only(holder, tmp_path):
    for odd in (0, 2, 0):
        spec = dp.DataSpec(HOLDERS[holder](odd, tmp_path), materialize={"path": str(tmp_path / "shards")})
        with spec.build({"batch_size": 9}) as loaders:
            assert next(iter(loaders.train))["u"][:, 0].sum() == 8 + odd
    assert len(list((tmp_path / "shards").glob("train-*/shards.json"))) == 2


def test_a_change_in_place_and_the_order_of_parts_show():
    one, other = data(0), data(2)
    before = name_of({"a": one, "b": other})
    assert before.doubt is None and before != name_of({"a": other, "b": one})
    one.u[1, 3] = 5
    assert before != name_of({"a": one, "b": other})


def test_groups_of_one_snapshot_differ(tmp_path):
    group = zarr.open_group(in_icechunk(data(0).assign(v=data(2).u), tmp_path), mode="r")
    assert name_of(group["u"]) != name_of(group["v"]) and name_of(group["u"]).doubt is None


def test_groups_of_one_file_differ_though_their_names_look_as_random_as_xarrays_own(tmp_path):
    groups = [str(uuid.UUID(int=odd)) for odd in (0, 2)]
    for group in groups:
        data(1).to_netcdf(tmp_path / "a.nc", "a" if group != groups[0] else "w", group=group)
    names = [name_of(xr.open_dataset(tmp_path / "a.nc", group=group)) for group in groups * 2]
    assert names[0] == names[2] != names[1] == names[3]


def test_a_store_that_nothing_tells_from_others_never_has_the_same_name_twice():
    class Unpicklable(zarr.storage.WrapperStore):
        pass

    store = Unpicklable(in_memory(data(0)))
    assert name_of(store).name != name_of(store).name


@pytest.mark.parametrize("holder", ["lazy-netcdf", "references"])
def test_what_may_change_unseen_is_in_doubt(holder, tmp_path):
    assert name_of(HOLDERS[holder](0, tmp_path)).doubt
