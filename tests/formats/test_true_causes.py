"""A file gets the reader that its content needs, and an error gives the true cause."""

import gzip
import json
import struct
import subprocess
import sys
import warnings
import zipfile
import zlib

import h5py
import netCDF4
import numcodecs
import numpy as np
import pytest
import scipy.io
import zarr
from format_checks import arrays, as_url, same
from toys import write_hdf5

import datapipe as dp
from datapipe.base.inflating import inflate
from datapipe.readers import HDF5Reader, NetCDFReader, open_reader

UNPACKED = np.array([280, np.nan])


def write_packed(path, without=(), coordinates=False):
    """`without` are attributes that older versions of the library did not write."""
    with netCDF4.Dataset(path, "w") as file:
        for name, length in [("time", 1), ("x", 2)]:
            file.createDimension(name, length)
            if coordinates:
                file.createVariable(name, "i4", [name])[:] = range(length)
        variable = file.createVariable("t", "i2", ["time", "x"], fill_value=-99)
        variable.setncatts({"scale_factor": 0.5, "add_offset": 270.0})
        variable[0] = np.ma.masked_equal([280, 0], 0)
    with h5py.File(path, "r+") as file:
        for node in [file, *file.values()]:
            for name in set(without) & set(node.attrs):
                del node.attrs[name]
    return path


@pytest.mark.parametrize("coordinates", [False, True])
@pytest.mark.parametrize("without", [(), ["_NCProperties"], ["_NCProperties", "_Netcdf4Dimid", "_Netcdf4Coordinates"]])
def test_netcdf_4_of_any_age_is_known_by_its_content(tmp_path, without, coordinates):
    path = write_packed(tmp_path / "wrfout_d01_00", without, coordinates)
    for given in (path, as_url(path)):
        reader = open_reader(given)
        assert type(reader) is NetCDFReader and len(reader.field_names) == 1 + 2 * coordinates
        same(arrays(reader)["t"], UNPACKED)


def test_netcdf_4_is_known_in_patterns_lists_and_parts(tmp_path):
    paths = [write_packed(tmp_path / f"run.nc.000{number}") for number in range(2)]
    for given in (tmp_path / "run.*", paths):
        same(arrays(open_reader(given), 1)["t"][0], UNPACKED)
        same(arrays(open_reader({"a": given}), 1)["a/t"][0], UNPACKED)
        same(arrays(NetCDFReader({"a": given}), 1)["a/t"][0], UNPACKED)


def test_plain_hdf5_with_dimension_scales_is_not_taken_for_netcdf(tmp_path):
    with h5py.File(tmp_path / "run_1", "w") as file:
        file["u"], file["x"] = [[4, 6]], [0, 1]
        file["x"].make_scale("x")
        file["u"].dims[1].attach_scale(file["x"])
        file["u"].attrs["scale_factor"] = 0.5
    reader = open_reader(tmp_path / "run_1")
    assert type(reader) is HDF5Reader and reader[0][0]["u"].tolist() == [4, 6]


def test_packed_netcdf_that_is_named_as_hdf5_stays_so_with_a_warning(tmp_path):
    path = write_packed(tmp_path / "a.h5", coordinates=True)
    with pytest.warns(UserWarning, match=r'a\.h5 is a NetCDF-4 file.* t without.*format="netcdf"'):
        assert open_reader(path)[0][0]["t"].tolist() == [20, -99]
    with warnings.catch_warnings(action="error", category=UserWarning):
        open_reader(path, decode_cf=False), open_reader(path, fields=["time"])
        same(arrays(open_reader(path, format="netcdf"))["t"], UNPACKED)


@pytest.mark.parametrize("name", ["a.hdf", "a.nc", "a.mat", "a.npy", "a.pt", "a"])
@pytest.mark.parametrize(
    ("start", "cause"),
    [
        (b"\x0e\x03\x13\x01", "HDF4"),
        (gzip.compress(b"values", mtime=0), "gunzip"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\n<!DOCTYPE html>", "web page"),
    ],
    ids=["hdf4", "gzip", "lfs", "html"],
)
def test_a_sound_file_of_another_kind_is_named(tmp_path, name, start, cause):
    (tmp_path / name).write_bytes(start + b" " * 600)
    with pytest.raises(dp.DataError, match=cause) as caught:
        open_reader(tmp_path / name)
    assert str(tmp_path / name) in str(caught.value) and "damaged" not in str(caught.value)


@pytest.mark.parametrize("name", ["download.nc", "download.h5"])
def test_a_zip_of_netcdf_files_gets_the_advice_to_unzip(tmp_path, name):
    with zipfile.ZipFile(tmp_path / name, "w") as archive:
        archive.write(write_packed(tmp_path / "instant.nc"), "instant.nc")
    with pytest.raises(dp.DataError, match="Unzip"):
        open_reader(tmp_path / name)


def test_a_writer_in_swmr_mode_is_named(tmp_path):
    code = (
        "import h5py, sys; file = h5py.File(sys.argv[1], 'w', libver='latest'); file['u'] = [1, 2]; "
        "file.swmr_mode = True; print(flush=True); sys.stdin.read(); file.close()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, tmp_path / "a.h5"], **pipes) as writer:
        writer.stdout.readline()
        with pytest.raises(dp.DataError, match=r"a\.h5: a writer has it open, as in SWMR"):
            open_reader(tmp_path / "a.h5")
    assert len(open_reader(tmp_path / "a.h5")) == 2


def test_quadruple_precision_is_left_out(tmp_path):
    quadruple = h5py.h5t.IEEE_F64LE.copy()
    quadruple.set_size(16)
    quadruple.set_precision(128)
    quadruple.set_fields(127, 112, 15, 0, 112)
    quadruple.set_ebias(16383)
    with h5py.File(path := write_hdf5(tmp_path / "a.h5", {"u": [1, 2]}), "r+") as file:
        h5py.h5d.create(file.id, b"energy", quadruple, h5py.h5s.create_simple((2,)))
        h5py.h5a.create(file["u"].id, b"scale", quadruple, h5py.h5s.create_simple((1,)))
    assert open_reader(path)[1][0].to_dict() == {"u": 2}
    with pytest.raises(dp.DataError, match="'energy' can't be loaded"):
        open_reader(path, fields=["energy"])


def absent_filter(folder):
    with h5py.File(write_hdf5(folder / "a.h5", {"u": [1, 2]}), "r+") as file:
        odd = file.create_dataset("odd", (2,), "f4", chunks=(2,), compression=305, allow_unknown_filter=True)
        odd.id.write_direct_chunk((0,), bytes(20))
    return folder / "a.h5", r"filter 305 \(lzo\)"


def huge_chunk(folder):
    group = zarr.open_group(folder / "a.zarr", mode="w")
    group["u"] = np.array([1, 2])
    group.create_array("odd", shape=(2,), dtype="f8", chunks=(2**40,))
    return folder / "a.zarr", "over the limit"


def absent_codec(folder):
    group = zarr.open_group(folder / "a.zarr", mode="w", zarr_format=2)
    group["u"] = group["odd"] = np.array([1, 2])
    document = folder / "a.zarr/odd/.zarray"
    document.write_text(json.dumps(json.loads(document.read_text()) | {"compressor": {"id": "wavelets"}}))
    return folder / "a.zarr", "wavelets"


def deflate_64(folder):
    np.savez(folder / "a.npz", u=[1, 2], odd=[1, 2])
    data = bytearray((folder / "a.npz").read_bytes())
    data[data.rindex(b"PK\x01\x02") + 10] = 9
    (folder / "a.npz").write_bytes(data)
    return folder / "a.npz", "compression method 9"


@pytest.mark.parametrize("build", [absent_filter, huge_chunk, absent_codec, deflate_64])
def test_what_cannot_be_decoded_is_named_and_matters_only_if_it_is_wanted(tmp_path, build):
    path, cause = build(tmp_path)
    assert open_reader(path, fields=["u"])[1][0]["u"] == 2
    with pytest.raises(dp.DataError, match=cause) as caught:
        open_reader(path)[0]
    assert "damaged" not in str(caught.value)


def test_a_gzip_chunk_may_have_several_members(tmp_path):
    values, chunk = np.arange(8, dtype="<f4").reshape(2, 4), tmp_path / "a.zarr/0.0"
    zarr.create_array(chunk.parent, data=values, chunks=(2, 4), zarr_format=2, compressors=numcodecs.GZip())
    chunk.write_bytes(b"".join(gzip.compress(row.tobytes()) for row in values))
    same(arrays(open_reader(chunk.parent), 1)["data"], values[1])
    chunk.write_bytes(chunk.read_bytes()[:-9])
    with pytest.raises(dp.DataError, match="damaged"):
        open_reader(chunk.parent)[1]


@pytest.mark.parametrize(("wrapper", "bits"), [("raw", -15), ("zlib", 15)])
def test_a_size_of_over_four_gib_does_not_wrap_around(wrapper, bits):
    data = zlib.compress(bytes(range(200)), wbits=bits)
    assert inflate(wrapper, data, 2**32 + 3) == bytes(range(200))
    with pytest.raises(ValueError, match="does not end"):
        inflate(wrapper, data[:-9], 2**32 + 3)


def test_members_chunks_and_variables_too_large_for_libdeflate_are_read(tmp_path, monkeypatch):
    values = np.arange(600.0).reshape(2, 300)
    np.savez_compressed(tmp_path / "a.npz", data=values)
    scipy.io.savemat(tmp_path / "a.mat", {"data": values}, do_compression=True)
    write_hdf5(tmp_path / "a.h5", {"data": values}, compression="gzip")
    zarr.create_array(tmp_path / "a.zarr", data=values, compressors=zarr.codecs.GzipCodec())
    monkeypatch.setattr("datapipe.base.inflating._QUICK_BELOW", 100)
    monkeypatch.setattr("datapipe.base.inflating._QUICK", {})
    for path in tmp_path.iterdir():
        same(arrays(open_reader(path), 1)["data"], values[1])


@pytest.mark.parametrize(("precision", "stored"), [(2, "<i4"), (3, "<i2"), (4, "<u2"), (5, "u1")])
def test_whole_numbers_in_a_version_4_mat_file_are_doubles(tmp_path, precision, stored):
    header = struct.pack("<5I", 10 * precision, 1, 2, 0, 2)
    (tmp_path / "a.mat").write_bytes(header + b"u\0" + np.array([3, 200], stored).tobytes())
    same(arrays(open_reader(tmp_path / "a.mat"))["u"], np.array([3.0, 200.0]))


@pytest.mark.parametrize("attribute", ["variables", "name_to_index"])
def test_an_anemoi_store_keeps_its_zeros(tmp_path, attribute):
    store = zarr.open_group(tmp_path / "a.zarr", mode="w", zarr_format=2)
    for name, values, dims in [
        ("data", np.zeros((2, 1, 1, 2)), ["time", "variable", "ensemble", "cell"]),
        ("dates", np.array(["2020-01-01", "2020-01-02"], "M8[s]"), ["time"]),
        ("latitudes", np.array([45.0, 0.0]), ["cell"]),
    ]:
        store.create_array(name, data=values, attributes={"_ARRAY_DIMENSIONS": dims})
    store.attrs[attribute] = ["2t"] if attribute == "variables" else {"2t": 0}
    assert open_reader(tmp_path / "a.zarr")[0][0]["latitudes"].tolist() == [45, 0]


def test_a_folder_of_files_with_no_extension_gives_its_netcdf_files_and_skips_no_damaged_one(tmp_path):
    for letter in "abcdefghi":
        (tmp_path / f"{letter}.TBL").write_text("settings")
    for hour in range(3):
        write_packed(tmp_path / f"wrfout_d01_0{hour}")
    for reader in open_reader(tmp_path), NetCDFReader(tmp_path):
        assert len(reader) == 3
        same(arrays(reader, 2)["t"][0], UNPACKED)
    same(arrays(open_reader({"a": tmp_path}), 2)["a/t"][0], UNPACKED)
    (tmp_path / "wrfout_d01_01").write_bytes(b"")
    with pytest.raises(dp.DataError, match="wrfout_d01_01"):
        open_reader(tmp_path)[1]


def test_times_that_cannot_be_read_are_not_passed_over_by_a_window(tmp_path):
    path, cause = absent_codec(tmp_path)
    (path / "odd").rename(path / "time")
    with pytest.raises(dp.DataError, match=f"'time'.*{cause}.*max_gap"):
        open_reader(path, fields=["u"], time_window={"inputs": 1, "axis": 0})
    assert len(open_reader(path, fields=["u"], time_window={"inputs": 1, "axis": 0, "max_gap": np.inf})) == 1


def test_cf_attributes_that_are_not_numbers_matter_only_in_a_field_that_is_wanted(tmp_path):
    with netCDF4.Dataset(write_packed(tmp_path / "a.nc"), "a") as file:
        file.createVariable("odd", "i2", ["time"]).scale_factor = "none"
    same(arrays(open_reader(tmp_path / "a.nc", fields=["t"]))["t"], UNPACKED)
    same(arrays(open_reader({"a": tmp_path / "a.nc"}, fields=["a/t"]))["a/t"], UNPACKED)
    with pytest.raises(dp.DataError, match="'odd' has CF attributes that are not numbers"):
        open_reader(tmp_path / "a.nc")
