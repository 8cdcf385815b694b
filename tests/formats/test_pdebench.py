import h5py
import pytest
from benchmark_files import counting, write_hdf5
from format_checks import arrays, as_url, assert_batches_equal_samples, same

from datapipe.base.errors import DataError
from datapipe.readers import PDEBenchReader

WINDOW = {"inputs": 2}


def coordinates(size, times=None):
    grid = {f"{dim}-coordinate": counting(0, length) for dim, length in zip("xyz", size, strict=False)}
    return grid | ({"t-coordinate": counting(0, times) / 2} if times else {})


def write_groups(path, runs, frame):
    datasets = {}
    for run in range(runs):
        datasets |= {f"{run:04}/data": counting(1000 * run, 5, *frame), f"{run:04}/grid/t": counting(0, 5)}
        datasets |= {f"{run:04}/grid/{dim}": counting(run, n) for dim, n in zip("xy", frame[:-1], strict=False)}
    with h5py.File(write_hdf5(path, datasets), "a") as file:
        for name, group in file.items():
            group.attrs["config"] = f"seed: {int(name)}"
    return path


@pytest.mark.parametrize("times", [101, 102])
def test_1d_file_has_91_windows_of_101_steps_whatever_the_length_of_its_times(tmp_path, times):
    path = write_hdf5(tmp_path / "a.hdf5", {"tensor": counting(0, 2, 101, 4)} | coordinates([4], times), Nu=0.01)
    reader = PDEBenchReader(path, time_window={"inputs": 10})
    sample = arrays(reader, -1)
    assert (len(reader), sample["target/time"].tolist(), sample["grid/x"].tolist()) == (2 * 91, [50], [0, 1, 2, 3])
    same(sample["target/tensor"], counting(0, 2, 101, 4)[1, 100:])
    assert arrays(PDEBenchReader(path, fields=["tensor", "Nu"]))["Nu"] == 0.01


@pytest.mark.parametrize("size", [(5,), (5, 5), (4, 3, 2)])
def test_compressible_flow_keeps_its_fields_apart(tmp_path, size):
    names = ["density", "pressure", "Vx", "Vy", "Vz"][: 2 + len(size)]
    fields = {name: counting(1000 * number, 3, 5, *size) for number, name in enumerate(names)}
    reader = PDEBenchReader(write_hdf5(tmp_path / "a.hdf5", fields | coordinates(size, 6)), time_window=WINDOW)
    for name, values in fields.items():
        same(arrays(reader, 4)[f"input/{name}"], values[1, 1:3])
    assert_batches_equal_samples(reader)


def test_file_of_one_run_is_one_trajectory(tmp_path):
    path = write_hdf5(tmp_path / "sod.hdf5", {"density": counting(0, 5, 4)} | coordinates([4], 6))
    reader = PDEBenchReader(path, time_window=WINDOW)
    assert len(reader) == 3
    same(arrays(reader, 2)["target/density"], counting(16, 1, 4))
    assert_batches_equal_samples(reader)


def test_darcy_input_and_solution_have_one_shape_and_no_time(tmp_path):
    fields = {"nu": counting(0, 5, 4, 3), "tensor": counting(100, 5, 1, 4, 3)}
    path = write_hdf5(tmp_path / "a.hdf5", fields | coordinates([4, 3]), beta=1.0)
    reader = PDEBenchReader(path)
    same(arrays(reader, 2)["tensor"], arrays(reader, 2)["nu"] + 100)
    assert_batches_equal_samples(reader)
    with pytest.raises(DataError, match="no field has that axis"):
        PDEBenchReader(path, time_window=WINDOW)


@pytest.mark.parametrize("place", [str, as_url])
@pytest.mark.parametrize("frame", [(6, 1), (4, 3, 2), (4, 3, 1)])
def test_each_group_is_a_trajectory_with_its_own_grid_and_config(tmp_path, frame, place):
    reader = PDEBenchReader(place(write_groups(tmp_path / "a.h5", 3, frame)), time_window=WINDOW)
    sample = arrays(reader, 7)
    same(sample["input/data"], counting(2000, 5, *frame)[1:3])
    assert (len(reader), sample["target/time"], sample["grid/x"][0], reader[7][1]["config"]) == (9, [3], 2, "seed: 2")
    assert_batches_equal_samples(reader)


def test_group_that_differs_from_the_first_is_an_error_when_it_is_read(tmp_path):
    with h5py.File(write_groups(tmp_path / "a.h5", 3, (6, 1)), "a") as file:
        del file["0001/data"], file["0002/data"]
        file["0001/data"] = counting(0, 4, 6, 1)
    reader = PDEBenchReader(tmp_path / "a.h5")
    for run, fault in [(1, r"'0001/data' is float32 \(4, 6, 1\)"), (2, "'0002/data' is missing")]:
        with pytest.raises(DataError, match=fault):
            reader[run]


def test_incompressible_flow_has_a_constant_force_and_ends_at_the_last_written_frame(tmp_path):
    shapes = {"velocity": (2, 5, 4, 3, 2), "particles": (2, 5, 4, 3, 1), "force": (2, 4, 3, 2), "t": (2, 5)}
    for number, latest in enumerate([4, 3]):
        with h5py.File(tmp_path / f"ns_incom_inhom_2d_512-{number}.h5", "w") as file:
            file.attrs.update(config="NU: 0.01", latestIndex=latest)
            for name, shape in shapes.items():
                file.create_dataset(name, data=counting(0, *shape), compression="lzf", chunks=(1, 1, *shape[2:]))
    reader = PDEBenchReader(tmp_path, time_window=WINDOW)
    sample = arrays(reader, -1)
    assert (len(reader), sample["target/time"]) == (2 * 3 + 2 * 2, [8])
    same(sample["target/velocity"], counting(0, *shapes["velocity"])[1, 3:4])
    same(sample["force"], counting(0, *shapes["force"])[1])
    assert_batches_equal_samples(reader)
    with pytest.raises(DataError, match=r"datapipe\.split"):
        PDEBenchReader(tmp_path, split="test")


def test_test_split_is_the_first_tenth_of_a_flat_file_and_the_last_tenth_of_groups(tmp_path):
    flat = write_hdf5(tmp_path / "a.hdf5", {"tensor": counting(0, 20, 5, 200)} | coordinates([200], 6))
    for path, name, test in [(flat, "tensor", [0, 1]), (write_groups(tmp_path / "b.h5", 20, (6, 1)), "data", [18, 19])]:
        for split, runs in [("test", test), ("train", [run for run in range(20) if run not in test])]:
            assert [data[name].min() // 1000 for data, _ in PDEBenchReader(path, split=split)] == runs
        assert_batches_equal_samples(PDEBenchReader(path, split="train", time_window={"inputs": 4}))


def test_other_hdf5_is_refused_by_name(tmp_path):
    with pytest.raises(DataError, match="none of PDEBench's layouts: it holds u"):
        PDEBenchReader(write_hdf5(tmp_path / "a.h5", {"u": [1]}))
