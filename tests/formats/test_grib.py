"""GRIB files give what cfgrib gives, along axes that the array options can use."""

import warnings

import numpy as np
import pytest
from format_checks import arrays, same
from grib_files import CELLS, GRID, LATITUDES, LONGITUDES, message, of_sections, sections, values_at, write_grib
from omegaconf import OmegaConf
from real_data import DATA, needs_real_data

import datapipe as dp
from datapipe.arrays import ArrayReader
from datapipe.readers import GribFormat, GribReader, NetCDFReader, open_reader

cfgrib = pytest.importorskip("cfgrib")
eccodes = pytest.importorskip("eccodes")

SURFACE = {"typeOfLevel": "surface", "level": 0}
WINDOW = {"inputs": 2, "targets": 1, "axis": "time"}
REAL = [
    *("alternate-scanning", "era5-2mt-2019-03-uk", "era5-levels-members", "fields_with_missing_values", "hpa_and_pa"),
    *("lambert_grid", "reduced_gg", "step_60m", "t_on_different_level_types", "uv_on_different_levels"),
]


@pytest.fixture
def grib(tmp_path):
    return lambda *messages, name="a.grib": write_grib(tmp_path / name, messages)


def t2m(hour=0, **keys):
    return message(hour, "2t", 2, typeOfLevel="heightAboveGround", **keys)


def hours(reader):
    return [int(date[11:13]) for date in reader.dates]


def assert_equals_cfgrib(path):
    reader = open_reader(path, sample_axis=None)
    found, metadata, schema = arrays(reader), reader[0][1], reader.schema
    names = [name for name in found if f"{name}@GRIB_typeOfLevel" in metadata]
    assert names
    for name in names:
        short, kind = name.partition("/")[0], metadata[f"{name}@GRIB_typeOfLevel"]
        keys = {"cfVarName": short, "typeOfLevel": kind}
        theirs = cfgrib.open_dataset(str(path), indexpath="", filter_by_keys=keys, decode_timedelta=True)[short]
        theirs = theirs.transpose("time", "step", "number", ..., missing_dims="ignore")
        same(found[name].squeeze(), theirs.values.squeeze())
        assert metadata[f"{name}@units"] == theirs.attrs["units"]
        same(found["time"], theirs["valid_time"].values.ravel().astype("M8[s]").astype(np.int64))
        for coordinate in ("latitude", "longitude"):
            np.testing.assert_allclose(found[coordinate], theirs[coordinate].values, rtol=0, atol=1e-9, strict=True)
        for dim in set(schema[name].dims) - {"time", "latitude", "longitude", "y", "x", "cell"}:
            same(found[dim], theirs["number" if dim == "number" else kind].values.ravel())
    return reader, names


@needs_real_data
@pytest.mark.parametrize("name", REAL)
def test_real_files_equal_cfgrib_and_lose_no_message(name):
    reader, fields = assert_equals_cfgrib(path := DATA / "grib" / f"{name}.grib")
    with open(path, "rb") as file:
        count = eccodes.codes_count_in_file(file)
    grid = 1 if name == "reduced_gg" else 2
    assert sum(np.prod(reader.schema[field].shape[:-grid]) for field in fields) == count


@pytest.mark.parametrize("edition", [1, 2])
def test_spectral_data_is_refused_with_its_reason_and_only_to_those_who_ask(grib, edition):
    handle = eccodes.codes_grib_new_from_samples(f"sh_pl_grib{edition}")
    path = grib(eccodes.codes_get_message(handle), t2m())
    with pytest.raises(dp.DataError, match=r"a\.grib: 't' can't be read: it holds spectral coefficients"):
        GribReader(path)
    same(arrays(GribReader(path, fields=["t2m"]))["t2m"], values_at(level=2))


@needs_real_data
def test_every_real_file_is_compared_or_is_spectral():
    assert {path.stem for path in (DATA / "grib").iterdir()} == {*REAL, "spherical_harmonics"}
    with pytest.raises(dp.DataError, match="spectral coefficients"):
        open_reader(DATA / "grib" / "spherical_harmonics.grib")


PACKINGS = ["simple", "complex", "complex_spatial_differencing", "ccsds", "jpeg"]


@pytest.mark.parametrize(("edition", "packing"), [(1, "simple"), (1, "second_order"), *((2, one) for one in PACKINGS)])
def test_each_packing_gives_its_values_and_nan_where_there_are_none(grib, edition, packing):
    whole = CELLS + 9990  # ecCodes marks a missing point with 9999.
    holed = np.where(CELLS % 5 == 0, np.nan, whole)
    keys = {"edition": edition, "packingType": f"grid_{packing}"}
    reader = GribReader(grib(t2m(0, values=whole, **keys), t2m(1, values=holed, **keys)))
    same(arrays(reader, 0)["t2m"], whole)
    same(arrays(reader, 1)["t2m"], holed)


def test_points_that_complex_packing_marks_as_missing_without_a_bitmap_are_nan(grib):
    handle = eccodes.codes_new_from_message(t2m(packingType="grid_complex"))
    eccodes.codes_set_values(handle, np.where(CELLS == 5, 9999, CELLS).ravel().astype(float))
    assert not eccodes.codes_get(handle, "bitmapPresent")
    same(arrays(GribReader(grib(eccodes.codes_get_message(handle))))["t2m"], np.where(CELLS == 5, np.nan, CELLS))


@pytest.mark.parametrize("edition", [1, 2])
def test_constant_and_wholly_missing_fields_load(grib, edition):
    fields = [np.full_like(CELLS, value) for value in (7, np.nan)]
    path = grib(*(t2m(hour, values=values, edition=edition) for hour, values in enumerate(fields)))
    same(arrays(GribReader(path, sample_axis=None))["t2m"], np.stack(fields))


@pytest.mark.parametrize(("edition", "modes"), [(1, range(0, 256, 32)), (2, range(0, 256, 16))])
def test_each_value_lies_at_its_own_latitude_and_longitude_in_every_scanning_mode(grib, edition, modes):
    for mode in modes:
        latitudes, longitudes = LATITUDES[:: -1 if mode & 64 else 1], LONGITUDES[:: -1 if mode & 128 else 1]
        wanted = np.add.outer(100 * np.array(latitudes), longitudes).astype(np.float32)
        stored = (wanted.T if mode & 32 else wanted).copy()
        stored[1::2] = stored[1::2, :: -1 if mode & 16 else 1]
        ends = dict(zip(list(GRID)[2:6], [*latitudes[::3], *longitudes[::5]], strict=True))
        path = grib(t2m(values=stored, edition=edition, scanningMode=mode, **ends), name=f"{mode}.grib")
        found = arrays(GribReader(path))
        same(found["t2m"], wanted)
        assert (found["latitude"].tolist(), found["longitude"].tolist()) == (latitudes, longitudes)


POLAR = {"sample": "polar_stereographic_pl_grib2", "grid": {"Nx": 6, "Ny": 4, "Dx": 10**8, "Dy": 10**8}}


@pytest.mark.parametrize(
    ("keys", "dims"),
    [
        ({"sample": "rotated_ll_pl_grib2"}, ("y", "x")),
        (POLAR | {"scanningMode": 64}, ("y", "x")),
        ({"sample": "regular_gg_pl_grib2", "grid": {}, "values": np.arange(8192)}, ("latitude", "longitude")),
        ({"sample": "reduced_gg_pl_32_grib2", "grid": {}, "values": np.arange(6114)}, ("cell",)),
        (
            {"longitudeOfFirstGridPointInDegrees": 340, "longitudeOfLastGridPointInDegrees": 30},
            ("latitude", "longitude"),
        ),
    ],
)
def test_other_grids_equal_cfgrib(grib, keys, dims):
    reader, _ = assert_equals_cfgrib(grib(message(**keys)))
    assert reader.schema["t"].dims == ("time", "level", *dims)


def test_coordinates_that_eccodes_would_misplace_are_withheld(grib):
    path = grib(message(**POLAR, scanningMode=0))
    assert GribReader(path).field_names == ["t", "time", "level"]
    with pytest.raises(dp.DataError, match="'latitude' can't be loaded: ecCodes misplaces"):
        GribReader(path, fields=["t", "latitude"])


def test_each_field_of_a_message_is_read_with_the_grid_and_the_bitmap_that_it_inherits(grib):
    wanted = [np.where(CELLS % 5 == 0, np.nan, CELLS + 100 * number) for number in range(2)]
    u, v = (sections(message(0, name, values=values)) for name, values in zip("uv", wanted, strict=True))
    t, earlier_bitmap = sections(message()), b"\0\0\0\x06\x06\xfe"
    parts = [*(u[n] for n in u if n), *(t[n] for n in (3, 4, 5, 6, 7)), v[4], v[5], earlier_bitmap, v[7]]
    found = arrays(GribReader(grib(of_sections(u[0], *parts)), select={"level": 500}))
    same(np.stack([found["u"], found["v"], found["t"]]), np.stack([*wanted, values_at()]))


def test_messages_in_any_order_and_of_both_editions_make_one_array(grib):
    places = [(hour, level, number) for hour in (0, 6) for number in (0, 1, 2) for level in (850, 500)]
    messages = [message(hour, "t", level, number, edition=1 + number % 2) for hour, level, number in places]
    path = grib(*np.random.default_rng(0).permutation(np.array(messages, object)))
    reader = GribReader(path, sample_axis=None)
    assert reader.schema["t"].dims == ("time", "number", "level", "latitude", "longitude")
    same(arrays(reader)["t"], np.reshape([values_at(*place) for place in places], (2, 3, 2, 4, 6)))
    members = GribReader(path, sample_axis=["time", "number"], select={"level": 500, "number": [2, 1]})
    same(arrays(members, 2)["t"], values_at(6, 500, 2))


def test_time_is_the_valid_time(grib):
    path = grib(*(t2m(12, step=step) for step in (0, 6, 18)))
    assert GribReader(path).dates == ["2020-01-01T12:00:00", "2020-01-01T18:00:00", "2020-01-02T06:00:00"]


def test_a_step_without_a_unit_is_valid_at_its_start_if_it_is_0_and_has_no_date_otherwise(grib):
    def without_unit(step):
        product = sections(encoded := t2m(3, step=step))[4]
        return encoded.replace(product, product[:17] + b"\xff" + product[18:])

    assert hours(GribReader(grib(without_unit(0)))) == [3]
    with pytest.raises(dp.DataError, match="has no valid date"):
        GribReader(grib(without_unit(6), name="b.grib"))


def test_pressure_levels_keep_their_fractions(grib):
    path = grib(*(message(scaleFactorOfFirstFixedSurface=0, scaledValueOfFirstFixedSurface=n) for n in (200, 250)))
    assert GribReader(path).coords["level"].tolist() == [2.5, 2]


def test_a_name_on_two_types_of_level_gets_the_type_and_may_always_be_asked_for_so(grib):
    both = grib(message(), message(level=7, typeOfLevel="hybrid"), message(**SURFACE), t2m())
    dims = {name: info.dims[:-2] for name, info in GribReader(both, fields=["t", "t2m"]).schema.items()}
    assert dims == {"t/isobaricInhPa": ("level",), "t/hybrid": ("hybrid",), "t/surface": (), "t2m": ()}
    same(arrays(GribReader(both, fields=["t/hybrid"], select={"level": 7}))["t/hybrid"], values_at(level=7))
    series = GribReader([both, grib(message(1), name="b.grib")], fields=["t/isobaricInhPa"], sample_axis="time")
    same(arrays(series, 1)["t/isobaricInhPa"][0], values_at(1))


def test_parameters_without_a_name_go_by_their_numbers(grib):
    path = grib(*(message(values=CELLS + n, parameterCategory=16, parameterNumber=n) for n in (230, 231)))
    same(arrays(GribReader(path))["param_0_16_231"][0], CELLS + 231)


def test_a_misspelt_field_is_told_all_that_the_file_has(grib):
    with pytest.raises(dp.DataError, match=r"'t2' is not a field\. Did you mean 't2m'\? Fields: .*t2m, time, z"):
        GribReader(grib(t2m(), message(name="z"), message()), fields=["t", "t2"])
    with pytest.raises(dp.DataError, match=r"'t2' is not a field\. Did you mean 't2m'"):
        GribReader(grib(t2m(0), message(1), name="apart.grib"), fields=["t2"])


def test_fields_with_other_levels_get_their_own_axis_and_select_reaches_them_all(grib):
    levels = {"u": (300, 500, 850), "v": (500, 850), "z": (300,)}
    path = grib(*(message(0, name, level) for name, own in levels.items() for level in own))
    reader = GribReader(path)
    assert [reader.coords[reader.schema[name].dims[0]].tolist() for name in levels] == [
        [850, 500, 300],
        [850, 500],
        [300],
    ]
    found = arrays(GribReader(path, fields=["u", "v"], select={"level": [500]}))
    same(np.concatenate([found["u"], found["v"]]), np.stack([values_at(level=500)] * 2))
    with pytest.raises(dp.DataError, match="asks for 300, which 'level' lacks"):
        GribReader(path, fields=["u", "v"], select={"level": 300})
    with pytest.raises(dp.DataError, match="no level in common: u has 300, 500, 850, v has 500, 850, z has 300"):
        GribReader(path, select={"level": 500})


def test_a_field_with_one_member_does_not_pass_for_that_of_all(grib):
    path = grib(message(number=0), message(number=1), message(name="z", number=0))
    assert GribReader(path).schema["z"].dims[0] == "number_z"
    with pytest.raises(dp.DataError, match="asks for 1, which 'number' lacks"):
        GribReader(path, select={"number": 1})
    assert GribReader(path, static_fields=["z"], sample_axis="number")[1][0]["z"].shape == (1, 4, 6)


@pytest.mark.parametrize(
    ("one", "other", "key", "value"),
    [
        ({"hour": 0, "step": 6}, {"hour": 6}, "dataTime", 0),
        ({"edition": 1, "expver": "0001"}, {"edition": 1, "expver": "0005"}, "expver", "0001"),
        ({"generatingProcessIdentifier": 1}, {"generatingProcessIdentifier": 2}, "generatingProcessIdentifier", 1),
    ],
)
def test_two_messages_for_one_place_name_the_key_and_the_filter_that_settles_it(grib, one, other, key, value):
    path = grib(message(**one, values=CELLS), message(**other, values=-CELLS))
    with pytest.raises(
        dp.DataError, match=f"two messages are for 2020-01-01T0.:00:00, level 500.*differ in {key} "
    ) as e:
        GribReader(path)
    assert f"filter={{{key!r}: {value!r}}}" in str(e.value)
    same(arrays(GribReader(path, filter={key: value}))["t"][0], CELLS)


def test_an_exact_repeat_counts_once_and_one_with_other_values_is_an_error(grib):
    assert hours(GribReader(grib(t2m(0), t2m(1), t2m(1), t2m(2)))) == [0, 1, 2]
    with pytest.raises(dp.DataError, match="differ in their values but in no key"):
        GribReader(grib(t2m(values=CELLS), t2m(values=CELLS[::-1]), name="b.grib"))


def test_instants_and_means_are_not_mixed_in_one_field(grib):
    path = grib(message(0, "cape", **SURFACE, edition=1), message(6, "cape", **SURFACE, edition=1, stepType="avg"))
    with pytest.raises(dp.DataError, match=r"different stepType.*stepType \('instant' and 'avg'\)"):
        GribReader(path)


def test_fields_on_two_grids_are_read_apart_or_as_parts(grib):
    shifted = {"longitudeOfFirstGridPointInDegrees": 5, "longitudeOfLastGridPointInDegrees": 55}
    path = grib(message(), message(name="u", **shifted))
    with pytest.raises(dp.DataError, match="different grids: t on a regular_ll of 4 x 6 points, and u on another"):
        GribReader(path)
    reader = open_reader({"mass": path, "wind": path}, fields=["mass/t", "wind/u"], on_mismatch="ignore")
    assert (reader.coords["mass/longitude"][0], reader.coords["wind/longitude"][0]) == (0, 5)
    with pytest.raises(dp.DataError, match="two of its messages have different grids"):
        GribReader(grib(message(0), message(1, **shifted), name="b.grib"))


def test_a_filter_takes_numbers_texts_lists_and_hydra_nodes(grib):
    path = grib(t2m(), *(message(0, name, level) for name in "tz" for level in (300, 500, 850)))
    filter = OmegaConf.create({"shortName": "z", "level": [300, 850], "centre": ["ecmf", 7]})
    for reader in (GribReader(path, filter=filter), ArrayReader(path, format=GribFormat(filter=filter))):
        assert reader.field_names[:2] == ["z", "time"] and reader.coords["level"].tolist() == [850, 300]
    part = open_reader({"a": {"path": path, "format": "grib", "filter": {"level": 2}}})
    assert part.field_names[:2] == ["a/t2m", "a/time"]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"filter": {"shortName": "t", "level": 2}}, "level = 2, and no message.*left by shortName: 500, 850"),
        ({"filter": {"levle": 500}}, "None has that key"),
        ({"filter": {"packingType": "grid_simple"}}, "no key of a message's header"),
        ({"filter": {"level": []}}, "a text, a number or a list"),
        ({"filter": "level=500"}, "must be a dict"),
        ({"filter": {"level": 500}, "format": GribFormat()}, "options of the format"),
        ({"filters": {}}, "Did you mean 'filter'"),
        ({"index_dir": True}, "local folder"),
    ],
)
def test_options_that_cannot_work_are_refused(grib, options, error):
    with pytest.raises(dp.DataError, match=error):
        GribReader(grib(t2m(), message(level=500), message(level=850)), **options)


@pytest.fixture
def holed(grib):
    """z lacks one level at hour 3."""
    places = [(hour, name, level) for hour in range(8) for name in "tz" for level in (500, 850)]
    return grib(*(message(*place) for place in places if place != (3, "z", 850)))


def test_no_sample_holds_a_time_at_which_a_wanted_message_is_missing(holed):
    with pytest.warns(UserWarning, match=r"missing at 1 of its 8 times: z at 1 \(first 2020-01-01T03:00:00 level 850"):
        samples, windows = GribReader(holed), GribReader(holed, time_window=WINDOW)
    assert (hours(samples), samples.dropped) == ([0, 1, 2, 4, 5, 6, 7], 1)
    assert (hours(windows), windows.dropped) == ([1, 5, 6], 3)
    same(arrays(samples, 3)["z"][0], values_at(4, 850))
    with warnings.catch_warnings(action="error"):
        assert len(GribReader(holed, fields=["t"])) == len(GribReader(holed, filter={"level": 500})) == 8


@pytest.mark.filterwarnings("ignore:.*messages are missing")
def test_a_missing_message_is_an_error_where_it_cannot_be_passed_over(holed, grib):
    with pytest.raises((dp.DataError, dp.SampleError), match="'z' has no message at index 3 of time, 0 of level"):
        GribReader(holed, sample_axis=None)[0]
    with pytest.raises(dp.DataError, match="missing at 2 of its 2 times"):
        GribReader(grib(message(0), t2m(1), name="b.grib"))


def test_a_field_that_is_stored_once_comes_with_every_sample_if_it_is_listed_as_static(grib):
    path = grib(message(0, "lsm", **SURFACE), *map(t2m, range(1, 5)))
    reader = GribReader(path, static_fields=["lsm"], time_window=WINDOW)
    assert hours(reader) == [2, 3]
    same(arrays(reader, 1)["lsm"], values_at(level=0))


def test_windows_selections_and_crops_equal_those_of_the_same_data_in_netcdf(grib, tmp_path):
    path = grib(*(message(hour, "t", level) for hour in range(0, 24, 3) for level in (300, 500, 850)))
    data = cfgrib.open_dataset(str(path), indexpath="", decode_timedelta=True).rename(isobaricInhPa="level")
    data.drop_vars(["step", "valid_time"]).to_netcdf(tmp_path / "a.nc")
    options = {
        "fields": ["t"],
        "dates": True,
        "select": {"level": [500, 850], "latitude": {"start": 30, "stop": 50}},
        "time_window": WINDOW | {"step": "6h"},
        "crop": {"size": [2, 3], "axes": ["latitude", "longitude"]},
    }
    ours, theirs = GribReader(path, **options), NetCDFReader(tmp_path / "a.nc", **options)
    assert ours.dates == theirs.dates and len(ours) == 4
    (batch,), (wanted,) = (list(dp.DataLoader(reader, 4, seed=1)) for reader in (ours, theirs))
    assert (batch == wanted).all()


@pytest.fixture
def steps(grib, tmp_path):
    """A file for each hour but the fourth, named as GFS names them."""
    for hour in (0, 1, 2, 4, 5, 6):
        rain = [message(hour, "cape", **SURFACE)] * bool(hour)
        grib(message(hour, level=500), message(hour, level=850), *rain, name=f"run/gfs.t00z.pgrb2.f{hour:03}")
    (tmp_path / "run" / "gfs.t00z.pgrb2.f000.idx").write_text("1:0:d=2020010100:TMP:500 mb:anl:")
    return tmp_path / "run"


def test_files_of_one_step_each_are_found_by_their_signature_and_make_a_series(steps):
    window = {"inputs": 2, "targets": 1, "across_files": True}
    reader = open_reader(steps, fields=["t", "cape"], default_values={"cape": 0 * CELLS}, time_window=window)
    assert type(reader) is GribReader and hours(reader) == [1, 5]
    same(arrays(reader, 1)["target/t"][0, 1], values_at(6))
    same(arrays(reader, 0)["input/cape"], np.stack([0 * CELLS, values_at(1, 0)]))


@pytest.mark.parametrize("fields", [None, ["t", "cape"]])
def test_a_step_that_lacks_a_field_is_an_error_that_names_its_file(steps, fields):
    with pytest.raises((dp.DataError, dp.SampleError), match="f000"):
        open_reader(steps, fields=fields, time_window={"inputs": 2, "across_files": True})[0]


@pytest.mark.parametrize("levels", [(500,), (500, 700)])
def test_a_step_with_other_levels_is_an_error_that_names_its_file(steps, levels):
    write_grib(steps / "gfs.t00z.pgrb2.f002", [message(2, level=level) for level in levels])
    with pytest.raises(dp.DataError, match="f002: the values of 'level' are different"):
        open_reader(steps, fields=["t"], time_window={"inputs": 2, "across_files": True})


def test_files_that_have_one_name_at_other_heights_get_a_warning(grib):
    paths = [grib(message(n, level=80 + n, typeOfLevel="heightAboveGround"), name=f"{n}.grib") for n in range(2)]
    with pytest.warns(UserWarning, match="'t' has the GRIB_level '81', and in .* '80'"):
        GribReader(paths, sample_axis="time")


@pytest.mark.filterwarnings("ignore:.*messages are missing")
def test_parts_are_aligned_by_time_without_their_missing_dates(holed, steps, grib):
    parts = {"a": holed, "b": steps, "c": grib(message(9, "lsm", **SURFACE), name="c.grib")}
    reader = open_reader(parts, align="time", fields=["a/z", "b/t", "c/lsm"], static_fields=["c"])
    assert hours(reader) == [0, 1, 2, 4, 5, 6]
    found = arrays(reader, 3)
    same(np.stack([found["a/z"][1], found["b/t"][1], found["c/lsm"]]), np.stack([*[values_at(4)] * 2, values_at(9, 0)]))


def test_a_subclass_can_make_a_wanted_field_from_others(grib):
    class Renaming(GribReader):
        def _open_source(self, location):
            source = super()._open_source(location)
            source.arrays["temperature"] = source.arrays.pop("t")
            return source

    same(arrays(Renaming(grib(t2m(), message()), fields=["temperature"]))["temperature"][0], values_at())
