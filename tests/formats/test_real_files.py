import pytest
from real_data import DATA, assert_matches, expected

from datapipe.base.field_names import flatten
from datapipe.readers import open_reader


@pytest.mark.parametrize("entry", expected("hdf5", "zarr", "numpy"))
def test_real_file_gives_the_reference_values(entry):
    with open_reader(DATA / entry["path"], sample_axis=None, decode_cf=False) as reader:
        data, metadata = reader[0]
    fields = flatten(data)
    assert set(fields) == {name or "data" for name in entry["fields"]}
    for name, facts in entry["fields"].items():
        assert_matches(fields[name or "data"], facts)
    assert set(entry.get("non_numeric", [])) <= set(metadata)


@pytest.mark.parametrize("entry", expected("zarr"))
def test_real_zarr_is_decoded_only_where_xarray_wrote_it(entry):
    fields = flatten(open_reader(DATA / entry["path"], sample_axis=None)[0][0])
    for name, facts in (entry["fields"] | entry.get("fields_cf_decoded", {})).items():
        assert_matches(fields[name or "data"], facts)
