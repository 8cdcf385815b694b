"""An xarray Dataset in each kind of zarr store."""

import json

import icechunk
import zarr
from weather import saved


def in_memory(data, **options):
    data.to_zarr(store := zarr.storage.MemoryStore(), consolidated=False, **options)
    return store


def in_icechunk(data, folder, **options):
    """A read-only session's store, after a commit that replaces whatever the repository had."""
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
