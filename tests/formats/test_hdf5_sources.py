"""HDF5 fills in for values that it can't reach, and answers from its cache. The reader does neither."""

import os
import shutil
import sys

import h5py
import numpy as np
import pytest
from format_checks import arrays, as_url, same
from h5py import h5d, h5p, h5s, h5t
from hypothesis import given, settings
from hypothesis import strategies as st
from toys import write_hdf5

import datapipe as dp
from datapipe.readers import HDF5Reader
from datapipe.readers.hdf5.reader import open_hdf5
from datapipe.storage.local import LocalLocation


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    """Sources are found beside the file that names them, wherever the program runs."""
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")


def write_virtual(folder, files, rows=1, sliced=True):
    """Row n has the value n + 1."""
    layout = h5py.VirtualLayout((files * rows, 3), "f8")
    for number in range(files):
        values = np.arange(number * rows, (number + 1) * rows)[:, None] + np.ones(3)
        write_hdf5(folder / f"part{number}.h5", {"u": values})
        source = h5py.VirtualSource(f"part{number}.h5", "u", (rows, 3))
        layout[number * rows : (number + 1) * rows] = source[:rows] if sliced else source
    with h5py.File(folder / "all.h5", "w") as file:
        file.create_virtual_dataset("u", layout)
    return folder / "all.h5"


def epoch(loader):
    return [value for batch in loader for value in batch["u"][:, -1].tolist()]


@pytest.mark.skipif(sys.platform != "linux", reason="lowers the limit on descriptors")
@pytest.mark.parametrize("kind", ["virtual", "links"])
def test_more_sources_than_descriptors_are_all_read(tmp_path, kind):
    import resource

    limit = max(map(int, os.listdir("/proc/self/fd"))) * 4 // 3 + 24
    path, limits, options = write_virtual(tmp_path, limit), resource.getrlimit(resource.RLIMIT_NOFILE), {}
    if kind == "links":
        options = {"sample_groups": "*", "sample_axis": 0}
        with h5py.File(path, "w") as file:
            file.update({str(number): h5py.ExternalLink(f"part{number}.h5", "/") for number in range(limit)})
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limits[1]))
    try:
        with dp.DataLoader(HDF5Reader(path, **options), 50, num_workers=0) as loader:
            assert epoch(loader) == list(range(1, limit + 1))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("sliced", [True, False])
def test_the_rows_that_a_short_source_lacks_are_an_error(tmp_path, sliced):
    path = write_virtual(tmp_path, 2, 4, sliced)
    write_hdf5(tmp_path / "part1.h5", {"u": np.full((2, 3), 9.0)})
    with HDF5Reader(path) as reader:
        assert reader[5][0]["u"].tolist() == [9, 9, 9]
        with pytest.raises(dp.DataError, match=r"'u' in part1\.h5 has the shape \(2, 3\).*\(4, 3\)"):
            reader[6]


@pytest.mark.parametrize("options", [{}, {"compression": "lzf"}])
@pytest.mark.parametrize("kind", ["virtual", "link", "linked group"])
def test_a_source_that_is_replaced_cut_or_removed_between_epochs_is_noticed(tmp_path, kind, options):
    part, noise = tmp_path / "part.h5", np.random.default_rng(0).random((4, 3000))

    def save(value):
        noise[:, -1] = value
        os.replace(write_hdf5(tmp_path / "draft.h5", {"g/u": noise}, **options), part)

    save(1)
    with h5py.File(tmp_path / "all.h5", "w") as file:
        if kind == "virtual":
            layout = h5py.VirtualLayout(noise.shape, "f8")
            layout[:] = h5py.VirtualSource("part.h5", "g/u", noise.shape)
            file.create_virtual_dataset("u", layout)
        elif kind == "link":
            file["u"] = h5py.ExternalLink("part.h5", "g/u")
        else:
            file["g"], file["u"] = h5py.ExternalLink("part.h5", "g"), h5py.SoftLink("/g/u")
    with dp.DataLoader(HDF5Reader(tmp_path / "all.h5", fields=["u"]), 2, num_workers=0) as loader:
        assert epoch(loader) == [1] * 4
        save(2)
        assert epoch(loader) == [2] * 4
        os.truncate(part, 50_000)
        with pytest.raises(dp.SampleError, match=r"part\.h5.*truncated"):
            epoch(loader)
        part.unlink()
        with pytest.raises(dp.SampleError, match=r"part\.h5"):
            epoch(loader)


def selected(shape, *boxes):
    """A dataspace with these hyperslabs, each (start, count, stride, block), or else with everything."""
    space = h5s.create_simple(shape, (h5s.UNLIMITED,) * len(shape))
    for number, box in enumerate(boxes):
        space.select_hyperslab(*box, op=h5s.SELECT_OR if number else h5s.SELECT_SET)
    return space


def write_mappings(path, shape, mappings, kind=h5t.NATIVE_INT64):
    properties = h5p.create(h5p.DATASET_CREATE)
    properties.set_fill_value(np.array(-1))
    for target, name, origin in mappings:
        properties.set_virtual(target, name.encode(), b"u", origin)
    with h5py.File(path, "a") as file:
        h5d.create(file.id, b"v", kind, selected(shape), properties)
    with h5py.File(path) as file:
        return file["v"][...]


def virtual_array(path):
    return open_hdf5(LocalLocation(str(path))).arrays["v"]


@st.composite
def hyperslabs(draw, counts):
    """One with these numbers of indices along the axes, of which none is over 16."""
    axes = []
    for total in counts:
        block = draw(st.sampled_from([n for n in range(1, total + 1) if not total % n]))
        axes.append((draw(st.integers(0, 3)), total // block, block + draw(st.integers(0, 2)), block))
    return tuple(zip(*axes, strict=True))


@settings(max_examples=60)
@given(data=st.data())
def test_any_part_of_any_mapping_equals_what_hdf5_gives(tmp_path_factory, data):
    folder, mappings = tmp_path_factory.mktemp("virtual"), []
    for number in range(data.draw(st.integers(1, 2))):
        counts = data.draw(st.tuples(st.integers(1, 4), st.integers(1, 4)))
        boxes = data.draw(st.lists(hyperslabs(counts), min_size=1, max_size=2))
        target = selected((16, 16), *boxes)
        size = target.get_select_npoints()
        if len(boxes) == 1:
            stored = data.draw(st.sampled_from([counts, counts[::-1], (counts[0], 1, counts[1])]))
            shape = (16,) * len(stored)
            origin = selected(shape, data.draw(hyperslabs(stored)))
        else:
            shape, origin = data.draw(st.sampled_from([((size,), selected((size,))), ((16, 16), target)]))
        values = np.arange(np.prod(shape), dtype=data.draw(st.sampled_from(["<i8", ">i8", "f4"]))).reshape(shape)
        write_hdf5(folder / f"{number}.h5", {"u": values + 5000 * number})
        mappings.append((target, f"{number}.h5", origin))
    wanted, array = write_mappings(folder / "all.h5", (16, 16), mappings), virtual_array(folder / "all.h5")
    same(array.load(), wanted)
    rows = np.array(sorted(data.draw(st.sets(st.integers(0, 15), min_size=1))))
    low = data.draw(st.integers(0, 8))
    for selection in [(rows, slice(low, low + 3)), (slice(low, low + 1), rows)]:
        array.read(selection, out := np.empty_like(wanted[selection]))
        same(out, wanted[selection])


def test_an_unlimited_mapping_is_as_long_as_its_sources_and_makes_up_nothing(tmp_path):
    for number in range(2):
        write_hdf5(tmp_path / f"{number}.h5", {"u": np.arange(number, 6, 2)})
    origin = selected((1,), ((0,), (1,), (1,), (h5s.UNLIMITED,)))
    turns = [(selected((2,), ((n,), (h5s.UNLIMITED,), (2,), (1,))), f"{n}.h5", origin) for n in range(2)]
    wanted = write_mappings(tmp_path / "all.h5", (2,), turns)
    assert virtual_array(tmp_path / "all.h5").load().tolist() == wanted.tolist() == list(range(6))
    write_hdf5(tmp_path / "0.h5", {"u": np.array([0])})
    with pytest.raises(dp.DataError, match=r"0\.h5 has the shape \(1,\)"):
        virtual_array(tmp_path / "all.h5").load()


def test_numbered_sources_follow_each_other(tmp_path):
    for number in range(3):
        write_hdf5(tmp_path / f"5%_{number}.h5", {"u": np.arange(2) + 2 * number})
    blocks = selected((2,), ((0,), (h5s.UNLIMITED,), (2,), (2,)))
    wanted = write_mappings(tmp_path / "all.h5", (2,), [(blocks, "5%%_%b.h5", selected((2,)))])
    assert virtual_array(tmp_path / "all.h5").load().tolist() == wanted.tolist() == list(range(6))


def test_a_source_in_the_same_file_is_read_at_a_url_too(tmp_path):
    path = write_hdf5(tmp_path / "a.h5", {"u": np.arange(4)})
    write_mappings(path, (2,), [(selected((2,)), ".", selected((4,), ((1,), (2,), (2,), (1,))))])
    assert arrays(HDF5Reader(as_url(path), fields=["v"], sample_axis=None))["v"].tolist() == [1, 3]


def test_virtual_strings_and_scalars_are_read(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["names"], file["one"] = ["ab", "c"], 7
        for name, source, dtype in [("text", "names", h5py.string_dtype()), ("u", "one", "i8")]:
            layout = h5py.VirtualLayout((2,), dtype)
            layout[0 if name == "u" else ...] = h5py.VirtualSource(".", source, file[source].shape)
            file.create_virtual_dataset(name, layout)
    samples = HDF5Reader(tmp_path / "a.h5", fields=["u", "text"])
    assert [(data["u"].item(), metadata["text"]) for data, metadata in samples] == [(7, "ab"), (0, "c")]


@pytest.mark.parametrize("options", [{"compression": "lzf"}, {"scaleoffset": 0}, {"fletcher32": True}])
def test_a_file_that_is_cut_while_hdf5_reads_it_is_an_error(tmp_path, monkeypatch, options):
    noise = np.random.default_rng(0).integers(1, 256, (8, 3000), np.uint8)
    path, read = write_hdf5(tmp_path / "a.h5", {"u": noise}, chunks=(1, 3000), **options), h5py.Dataset.__getitem__
    with dp.DataLoader(path, 8, num_workers=0) as loader:
        monkeypatch.setattr(h5py.Dataset, "__getitem__", lambda *given: os.truncate(path, 12_000) or read(*given))
        with pytest.raises(dp.SampleError, match=r"a\.h5"):
            list(loader)


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}, {"compression": "lzf"}])
@pytest.mark.parametrize("holder", ["user", "reader"])
def test_a_file_that_is_rewritten_while_it_is_open_is_read_as_it_is_now(tmp_path, options, holder):
    old = write_hdf5(tmp_path / "old.h5", {"u": np.ones((3, 5), "i4")}, **options)
    new = write_hdf5(tmp_path / "new.h5", {"a": np.zeros(3), "u": np.full((3, 6), 2.5, "f4")}, **options)
    with h5py.File(old) if holder == "user" else HDF5Reader(old) as held:
        dataset = held["u"] if holder == "user" else held[0][0]["u"]
        assert dataset[0].sum() > 0
        shutil.copyfile(new, old)
        with HDF5Reader(old) as reader:
            same(arrays(reader, 2)["u"], np.full(6, 2.5, "f4"))


@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}, {"compression": "lzf"}])
def test_a_file_that_this_process_is_writing_gives_what_has_been_put_in(tmp_path, options, libver):
    with h5py.File(tmp_path / "a.h5", "w", libver=libver) as file:
        dataset = file.create_dataset("u", (3, 2), "i8", **options)
        dataset[1] = 7
        with HDF5Reader(tmp_path / "a.h5") as reader:
            assert [data["u"].tolist() for data, _ in reader] == [[0, 0], [7, 7], [0, 0]]
        dataset[2] = 8


def test_links_that_lead_back_through_another_file_end(tmp_path):
    for name, other in ["ab", "ba"]:
        with h5py.File(tmp_path / f"{name}.h5", "w") as file:
            file[name], file["next"] = [1], h5py.ExternalLink(f"{other}.h5", "/")
            file["round"] = h5py.SoftLink("round")
    assert HDF5Reader(tmp_path / "a.h5").field_names == ["a", "next/b"]


def test_chunks_are_read_where_h5py_cannot_list_them(tmp_path, monkeypatch):
    path = write_hdf5(tmp_path / "a.h5", {"u": np.arange(6).reshape(3, 2)}, chunks=(2, 2), compression="gzip")
    monkeypatch.setattr("datapipe.readers.hdf5.arrays.DatasetID", object)
    monkeypatch.delattr("datapipe.readers.hdf5.arrays._DirectChunks._listed")
    assert [data["u"].tolist() for data, _ in HDF5Reader(path)] == [[0, 1], [2, 3], [4, 5]]
