"""GRIB messages, encoded by ecCodes. Each value says where it belongs."""

import datetime
from pathlib import Path

import numpy as np
import pytest

ROWS, COLUMNS = 4, 6
LATITUDES, LONGITUDES = [60, 50, 40, 30], [0, 10, 20, 30, 40, 50]
CELLS = np.arange(ROWS * COLUMNS, dtype=np.float32).reshape(ROWS, COLUMNS)
GRID = {
    "Ni": COLUMNS,
    "Nj": ROWS,
    "latitudeOfFirstGridPointInDegrees": 60,
    "latitudeOfLastGridPointInDegrees": 30,
    "longitudeOfFirstGridPointInDegrees": 0,
    "longitudeOfLastGridPointInDegrees": 50,
    "iDirectionIncrementInDegrees": 10,
    "jDirectionIncrementInDegrees": 10,
}


def values_at(hour=0, level=500, number=0):
    return CELLS + 100_000 * hour + 10_000 * number + level


def message(hour=0, name="t", level=500, number=None, *, edition=2, values=None, sample=None, grid=GRID, **keys):
    """A field at `hour` hours after 2020-01-01, on a pressure level unless `keys` say otherwise."""
    eccodes = pytest.importorskip("eccodes")
    handle = eccodes.codes_grib_new_from_samples(sample or f"regular_ll_pl_grib{edition}")
    start = datetime.datetime(2020, 1, 1) + datetime.timedelta(hours=hour)
    settings = {"dataDate": int(f"{start:%Y%m%d}"), "dataTime": int(f"{start:%H%M}")}
    if number is not None:
        settings |= {"productDefinitionTemplateNumber": 1} if edition == 2 else {}
        settings |= {"number": number}
    settings |= {"typeOfLevel": keys.pop("typeOfLevel", "isobaricInhPa"), "level": level, "shortName": name}
    packing = keys.pop("packingType", None)
    for key, value in (settings | grid | {"bitsPerValue": 16} | keys).items():
        eccodes.codes_set(handle, key, value)
    values = np.array(values_at(hour, level, number or 0) if values is None else values, float).ravel()
    eccodes.codes_set(handle, "missingValue", 1e20)
    if np.isnan(values).any():
        eccodes.codes_set(handle, "bitmapPresent", 1)
    eccodes.codes_set_values(handle, np.nan_to_num(values, nan=1e20))
    if packing:
        eccodes.codes_set(handle, "packingType", packing)
        assert eccodes.codes_get(handle, "packingType") == packing
    encoded = eccodes.codes_get_message(handle)
    eccodes.codes_release(handle)
    return encoded


def write_grib(path, messages):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(b"".join(messages))
    return path


def sections(encoded):
    """Those of a GRIB 2 message with one field, by number."""
    found, at = {0: encoded[:16]}, 16
    while at < len(encoded) - 4:
        length = int.from_bytes(encoded[at : at + 4])
        found[encoded[at + 4]], at = encoded[at : at + length], at + length
    return found


def of_sections(first, *others):
    body = b"".join(others) + b"7777"
    return first[:8] + (16 + len(body)).to_bytes(8) + body
