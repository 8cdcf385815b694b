import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr
from format_checks import arrays, assert_batches_equal_samples, same
from hypothesis import given, settings
from hypothesis import strategies as st

from datapipe.arrays import MemoryArray
from datapipe.arrays.stored.cf import decoded
from datapipe.base.errors import DataError
from datapipe.readers import NetCDFReader, ZarrReader

pytestmark = pytest.mark.filterwarnings("ignore:::xarray", "ignore:::zarr", "ignore::xarray.SerializationWarning")


@st.composite
def packed(draw):
    """Raw values, and CF attributes for them."""
    dtype = np.dtype(draw(st.sampled_from(["i1", "u1", "i2", "u2", "i4", "u4", "i8", "f4", "f8"])))
    raw = np.array([[0, 1, 7], [100, 127, 99], [-1, -100, 30001]]).astype(dtype if dtype.itemsize < 4 else "i2")
    raw, attrs = (np.abs(raw) if dtype == "u4" else raw).astype(dtype), {}
    for name, value in [("scale_factor", 0.1), ("add_offset", 273.15)]:
        if kind := draw(st.sampled_from([None, np.float32, np.float64])):
            attrs[name] = kind(value)
    fills = [None, raw[2, 0], raw[1, 2], *([dtype.type("nan")] if dtype.kind == "f" else [])]
    if (fill := draw(st.sampled_from(fills))) is not None:
        attrs["_FillValue"] = fill
    if kind := draw(st.sampled_from([None, None, dtype.type, np.float64, np.int32])):
        attrs["missing_value"] = kind(7)
    if dtype.kind in "iu" and dtype.itemsize < 8 and draw(st.booleans()):
        attrs["_Unsigned"] = "true" if dtype.kind == "i" else "false"
    return raw, attrs


def assert_decodes_like_xarray(reader, path, engine):
    with xr.open_dataset(path, engine=engine, decode_times=False) as reference:
        same(np.stack([arrays(reader, row)["v"] for row in range(3)]), reference["v"].values)


@settings(max_examples=150)
@given(packed(), st.sampled_from(["NETCDF4", "NETCDF3_64BIT_DATA"]))
def test_netcdf_decodes_to_the_values_and_dtype_of_xarray(tmp_path_factory, case, format):
    (raw, attrs), path = case, tmp_path_factory.mktemp("cf") / "a.nc"
    with netCDF4.Dataset(path, "w", format=format) as file:
        dims = [file.createDimension(name, 3) for name in "tx"]
        variable = file.createVariable("v", raw.dtype, dims, fill_value=attrs.get("_FillValue"))
        variable.set_auto_maskandscale(False)
        variable[:] = raw
        variable.setncatts({name: value for name, value in attrs.items() if name != "_FillValue"})
    assert_decodes_like_xarray(NetCDFReader(path), path, "netcdf4")


@given(packed(), st.sampled_from([2, 3]))
def test_zarr_that_xarray_wrote_decodes_to_the_values_and_dtype_of_xarray(tmp_path_factory, case, version):
    path = tmp_path_factory.mktemp("cf") / "a.zarr"
    xr.Dataset({"v": (("t", "x"), *case)}).to_zarr(path, zarr_format=version)
    assert_decodes_like_xarray(ZarrReader(path), path, "zarr")


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("grid", [("latitude", "longitude"), ("longitude", "latitude")])
def test_weatherbench_store_is_cropped_by_name_and_its_times_stay_numbers(tmp_path, version, grid):
    times = np.datetime64("2020-01-01", "ns") + np.timedelta64(6, "h") * np.arange(5)
    values = np.arange(5 * 2 * 4 * 4, dtype="f4").reshape(5, 2, 4, 4)
    data = xr.Dataset(
        {"temperature": (("time", "level", *grid), values)}, {"time": times, "latitude": [9.0, 3, -3, -9]}
    )
    data.to_zarr(tmp_path / "a.zarr", zarr_format=version, encoding={"temperature": {"chunks": (2, 2, 4, 4)}})
    crop = {"size": 2, "axes": "latitude", "mode": "center"}
    reader = ZarrReader(tmp_path / "a.zarr", time_window={"inputs": 2, "axis": "time"}, crop=crop)
    sample = arrays(reader, 1)
    same(sample["input/temperature"], data["temperature"].isel(time=[1, 2], latitude=[1, 2]).values)
    assert (sample["latitude"].tolist(), sample["target/time"].tolist()) == ([3, -3], [18])
    assert_batches_equal_samples(reader)


@pytest.mark.parametrize(
    ("raw", "attrs", "wanted"),
    [
        (np.float32([1, 1e20]), {"missing_value": np.float64(1e20)}, np.float32([1, np.nan])),
        (np.float32([1, np.inf]), {"missing_value": 1e300}, np.float32([1, np.inf])),
        (np.int8([1, -1]), {"missing_value": np.int8(-1), "_Unsigned": "true"}, np.float32([1, np.nan])),
        (np.int8([1, -1]), {"missing_value": 255, "_Unsigned": "true"}, np.float32([1, np.nan])),
        (np.int8([1, -15]), {"missing_value": -9999, "_Unsigned": "true"}, np.float32([1, 241])),
        (np.int16([1, 2]), {"missing_value": 1.5}, np.float32([1, 2])),
        (np.int16([1, -99]), {"missing_value": "-99"}, np.float32([1, np.nan])),
        (np.int16([1, -99]), {"missing_value": "N/A"}, np.float32([1, -99])),
        (np.int16([1, 2, 3]), {"missing_value": [1, 3]}, np.float32([np.nan, 2, np.nan])),
        (np.int64([2**60, 2**60 + 1]), {"_FillValue": 2**60 + 1}, np.float64([2**60, np.nan])),
        (np.int16([1, 2]), {"scale_factor": np.int32(10)}, np.int32([10, 20])),
        (np.float32([1.5]), {"scale_factor": np.int32(1)}, np.float64([1.5])),
    ],
)
def test_only_the_stored_fill_is_masked_and_no_value_is_truncated(raw, attrs, wanted):
    same(decoded("v", MemoryArray(raw, attrs=attrs)).load(), wanted)


@pytest.mark.parametrize(("text", "wanted"), [("-9999", np.nan), ("-9999.0", np.nan), ("nan", -9999), ("N/A", -9999)])
def test_zarr_fill_may_be_spelt_out(tmp_path, text, wanted):
    values = np.float32([[1, -9999]])
    zarr.create_array(tmp_path / "a.zarr", data=values, dimension_names=["t", "x"], attributes={"_FillValue": text})
    same(arrays(ZarrReader(tmp_path / "a.zarr"))["data"], np.float32([1, wanted]))


def test_scale_that_is_no_number_is_an_error():
    with pytest.raises(DataError, match="decode_cf=False"):
        decoded("v", MemoryArray(np.int16([1]), attrs={"scale_factor": "tenths"}))
