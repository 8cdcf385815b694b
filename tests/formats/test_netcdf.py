import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
from format_checks import arrays, as_url, assert_batches_equal_samples, same
from hypothesis import given
from hypothesis import strategies as st
from real_data import DATA, assert_matches, expected

from datapipe.base.errors import DataError
from datapipe.base.field_names import flatten
from datapipe.readers import NetCDFReader, open_reader

CLASSIC = ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA"]
FORMATS = [*CLASSIC, "NETCDF4_CLASSIC", "NETCDF4"]


def write(path, variables, format="NETCDF4", unlimited="time"):
    """`variables` maps a name to (dimensions, values) or (dimensions, values, attributes)."""
    with netCDF4.Dataset(path, "w", format=format) as file:
        for name, (dims, values, *rest) in variables.items():
            attrs = dict(*rest)
            for dim, length in zip(dims.split(), np.shape(values), strict=True):
                if dim not in file.dimensions:
                    file.createDimension(dim, None if dim == unlimited else length)
            dtype = str if values.dtype == object else values.dtype
            variable = file.createVariable(name, dtype, dims.split(), fill_value=attrs.pop("_FillValue", None))
            variable.set_auto_maskandscale(False)
            variable.setncatts(attrs)
            if values.size:
                variable[tuple(slice(0, n) for n in values.shape) or ...] = values
    return path


def counting(shape, dtype="f4"):
    return np.arange(int(np.prod(shape))).reshape(shape).astype(dtype)


@given(st.data())
def test_any_mix_of_record_and_fixed_variables_reads_back_from_disk_and_url(tmp_path_factory, data):
    format = data.draw(st.sampled_from(FORMATS))
    dtypes = ["i1", "i2", "i4", "f4", "f8"] + ["u1", "u2", "u4", "i8", "u8"] * (format in (CLASSIC[2], "NETCDF4"))
    lengths = {"time": data.draw(st.integers(0, 4)), "y": 3, "x": data.draw(st.sampled_from([1, 5, 9001]))}
    kinds = st.tuples(st.sampled_from(["time", "time x", "time y x", "y x", "x", ""]), st.sampled_from(dtypes))
    variables = {
        f"v{n}": (dims, counting([lengths[dim] for dim in dims.split()], dtype) + np.dtype(dtype).type(n))
        for n, (dims, dtype) in enumerate(data.draw(st.lists(kinds, min_size=1, max_size=4)))
    }
    path = write(tmp_path_factory.mktemp("nc") / "a.nc", variables, format)
    for place in (path, as_url(path)):
        sample = arrays(NetCDFReader(place, sample_axis=None))
        assert sample.keys() == variables.keys()
        for name, (_, values) in variables.items():
            same(sample[name], values)


@pytest.fixture(params=FORMATS)
def series(request, tmp_path):
    variables = {
        "time": ("time", counting([6], "i4")),
        "x": ("x", counting([7])),
        "u": ("time y x", counting([6, 3, 7], "i2"), {"units": "K"}),
    }
    return write(tmp_path / "series.nc", variables, request.param)


@pytest.mark.parametrize("place", [str, as_url])
def test_windows_crops_and_subsamples_follow_dimension_names(series, place):
    group = {"n_points": 4, "target_keys": ["x", "u"], "axis": "x"}
    reader = open_reader(place(series), time_window={"inputs": 2, "axis": "time"}, coordinated_subsampling=group)
    sample = arrays(reader, 3)
    same(sample["input/u"], counting([6, 3, 7], "i2")[3:5][..., sample["x"].astype(int)])
    assert sample["target/time"].tolist() == [5]
    assert_batches_equal_samples(NetCDFReader(place(series), crop={"size": 3, "axes": "x", "mode": "center"}))


def test_metadata_has_the_attributes_without_the_bookkeeping(series):
    assert set(NetCDFReader(series)[0][1]) == {"u@units", "index", "source_file", "source_filename", "source_index"}


def test_file_cut_anywhere_is_an_error(series):
    whole = series.read_bytes()
    for size in range(0, len(whole) - 2, len(whole) // 40):
        series.write_bytes(whole[:size])
        with pytest.raises(DataError, match=r"series\.nc"):
            NetCDFReader(series)


def test_streamed_file_counts_its_records_by_its_size(tmp_path):
    path = write(tmp_path / "a.nc", {"a": ("time", counting([5], "i2")), "b": ("time", counting([5]))}, CLASSIC[0])
    path.write_bytes(b"CDF\x01\xff\xff\xff\xff" + path.read_bytes()[8:])
    same(arrays(NetCDFReader(path, sample_axis=None))["b"], counting([5]))


def test_zipped_download_says_so(tmp_path):
    (tmp_path / "era5.nc").write_bytes(b"PK\x03\x04" + bytes(60))
    with pytest.raises(DataError, match="Unzip it"):
        NetCDFReader(tmp_path / "era5.nc")


@pytest.mark.parametrize("format", FORMATS)
def test_characters_become_strings_in_the_metadata(tmp_path, format):
    names = np.array([b"Oslo", b"Rio"]).view("S1").reshape(2, 4)
    variables = {"u": ("time", counting([2])), "name": ("time n", names), "flag": ("time", np.array([b"a", b"b"]))}
    metadata = NetCDFReader(write(tmp_path / "a.nc", variables, format))[1][1]
    assert (metadata["name"], metadata["flag"]) == ("Rio", "b")


def test_variables_written_to_different_lengths_are_filled_as_the_library_fills_them(tmp_path):
    variables = {"long": ("time x", counting([5, 2])), "masked": ("time x", counting([2, 2]), {"_FillValue": -1.0})}
    variables |= {dtype: ("time", counting([3], dtype)) for dtype in ["i1", "u1", "i2", "u4", "i8", "u8", "f4", "f8"]}
    variables |= {"never": ("time", counting([0])), "text": ("time", np.array(["a"], object))}
    reader = NetCDFReader(write(tmp_path / "a.nc", variables))
    with netCDF4.Dataset(tmp_path / "a.nc") as file:
        file.set_auto_mask(False)
        for name in variables.keys() - {"masked", "text"}:
            same(np.stack([arrays(reader, row)[name] for row in range(5)]), file[name][:])
    assert np.isnan(arrays(reader, 2)["masked"]).all()
    assert [metadata["text"] for _, metadata in reader] == ["a", "", "", "", ""]
    assert_batches_equal_samples(reader)


def test_groups_nest_and_keep_their_own_dimensions(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        for group, steps in [(file, 4), (file.createGroup("own"), 2)]:
            group.createDimension("time", None)
            group.createVariable("u", "f4", ["time"])[:] = counting([steps])
        file.createGroup("shared").createVariable("u", "f4", ["time"], fill_value=-1)[:1] = 7
    sample = arrays(NetCDFReader(tmp_path / "a.nc", sample_axis=None))
    assert {name: len(values) for name, values in sample.items()} == {"u": 4, "own/u": 2, "shared/u": 4}


def test_variables_named_after_a_dimension_keep_their_names_and_dimensions(tmp_path):
    variables = {"y": ("y x", counting([3, 4])), "x": ("y", counting([3])), "u": ("x y", counting([4, 3]))}
    path = write(tmp_path / "a.nc", variables)
    with h5py.File(path) as file:
        assert "_nc4_non_coord_x" in file
    sample = arrays(NetCDFReader(path, sample_axis="y"), 1)
    assert {name: values.tolist() for name, values in sample.items()} == {"y": [4, 5, 6, 7], "x": 1, "u": [1, 4, 7, 10]}


@pytest.mark.parametrize("engine", ["netcdf4", "h5netcdf", "scipy"])
def test_booleans_and_strings_that_xarray_wrote_come_back(tmp_path, engine):
    xr.Dataset({"land": ("n", [False, True]), "name": ("n", ["a", "Åre"])}).to_netcdf(tmp_path / "a.nc", engine=engine)
    reader = NetCDFReader(tmp_path / "a.nc")
    same(arrays(reader, 1)["land"], np.array(True))
    assert reader[1][1]["name"] == "Åre"


def test_legacy_era5_is_unpacked_with_each_files_own_scale(tmp_path):
    for year, (scale, offset) in enumerate([(0.1, 270.0), (0.2, 250.0)]):
        packing = {"scale_factor": scale, "add_offset": offset, "_FillValue": -32767, "missing_value": np.int16(-32767)}
        raw = np.broadcast_to(np.array([100, -32767], "i2")[:, None, None], (2, 2, 3, 4))
        hours = np.array([0, 6], "i4") + 12 * year
        variables = {
            "latitude": ("latitude", counting([3])),
            "time": ("time", hours, {"units": "hours since 1900-01-01 00:00:00.0", "calendar": "gregorian"}),
            "t2m": ("time expver latitude longitude", raw, packing),
        }
        write(tmp_path / f"{year}.nc", variables, "NETCDF3_64BIT_OFFSET")
    reader = NetCDFReader(tmp_path, time_window={"inputs": 1, "axis": "time", "across_files": True})
    sample = arrays(reader, 1)
    assert len(reader) == 3
    same(sample["input/t2m"][0, :, 0, 0], np.array([280.0, np.nan]))
    same(sample["target/t2m"][0, :, 0, 0], np.array([270.0, np.nan]))
    assert arrays(NetCDFReader(tmp_path, decode_cf=False))["t2m"].dtype == np.int16


def test_current_era5_has_a_scalar_number_and_a_string_expver(tmp_path):
    variables = {
        "number": ("", np.array(0, "i8")),
        "valid_time": ("valid_time", 3600 * counting([3], "i8") + 2**31, {"units": "seconds since 1970-01-01"}),
        "pressure_level": ("pressure_level", np.array([1000.0, 500.0])),
        "expver": ("valid_time", np.array(["0001", "0001", "0005"], object)),
        "t": ("valid_time pressure_level latitude longitude", counting([3, 2, 3, 4]), {"_FillValue": np.nan}),
    }
    reader = NetCDFReader(write(tmp_path / "a.nc", variables))
    sample = arrays(reader, 2)
    same(sample["t"], counting([3, 2, 3, 4])[2])
    same(sample["valid_time"], np.array(2**31 + 7200))
    assert (sample["number"], sample["pressure_level"].tolist(), reader[2][1]["expver"]) == (0, [1000, 500], "0005")


@pytest.mark.parametrize("entry", expected("netcdf"))
def test_real_file_gives_the_values_that_xarray_gives(entry):
    data, metadata = open_reader(DATA / entry["path"], sample_axis=None)[0]
    assert flatten(data).keys() == entry["fields"].keys()
    for name, facts in entry["fields"].items():
        assert_matches(data[name], facts)
    assert set(entry.get("non_numeric", [])) <= set(metadata)
    assert len(open_reader(DATA / entry["path"])) == max((f["shape"] for f in entry["fields"].values()), key=np.prod)[0]
