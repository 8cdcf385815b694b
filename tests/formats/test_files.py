import pickle

import numpy as np
import pytest
from PIL import Image
from servers import WebServer

import datapipe as dp
from datapipe.readers import FileReader, open_reader


def write_images(folder, *names):
    """Image number i has the grey level i."""
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8 + number, 8), number).save(folder / name, "PNG")
    return folder


def pairs(reader):
    return [(int(data["image"][0, 0, 0]), data["label"].tolist()) for data, _ in reader]


@pytest.fixture
def table(tmp_path):
    write_images(tmp_path, "img/a 1.png", "img/b.PNG")

    def read(text, name="labels.csv", **options):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return FileReader(tmp_path / name, **options)

    return read


def test_folders_are_classes_and_clutter_is_passed_over(tmp_path):
    write_images(tmp_path, "cat/2.png", "cat/10.PNG", "dög [1]/deep/1.jpeg", "cat/._2.png", ".hidden/1.png")
    for name in "README.txt", "cat/Thumbs.db":
        (tmp_path / name).write_text("")
    reader = pickle.loads(pickle.dumps(open_reader(tmp_path, crop=8)))
    assert pairs(reader) == [(0, 0), (1, 0), (2, 1)] and reader.classes == ["cat", "dög [1]"]
    ((batch, metadata),) = dp.DataLoader(reader, 3, collate_metadata=True)
    assert batch["image"].shape == (3, 8, 8, 3) and batch["label"].tolist() == [0, 0, 1]
    assert (metadata[1]["class_name"], metadata[1]["source_filename"]) == ("cat", "10.PNG")
    assert pairs(FileReader(tmp_path, classes=["dög [1]", "x", "cat"])) == [(0, 2), (1, 2), (2, 0)]
    assert pairs(FileReader(tmp_path, file_pattern="*/*.png")) == [(0, 0)]


def test_an_empty_class_keeps_its_number(tmp_path):
    (write_images(tmp_path, "b/1.png") / "a").mkdir()
    with pytest.warns(UserWarning, match="no samples"):
        assert pairs(FileReader(tmp_path)) == [(0, 1)]


def test_a_plain_folder_has_no_labels_and_a_list_takes_them_as_given(tmp_path):
    write_images(tmp_path, "x/a.png", "y/b.png")
    files = [tmp_path / "y/b.png", tmp_path / "x/a.png"]
    assert FileReader(tmp_path / "x").field_names == FileReader(tmp_path, labels=None).field_names == ["image"]
    assert pairs(FileReader(files, labels=[[0.5, 1], [2, 3]])) == [(1, [0.5, 1]), (0, [2, 3])]
    assert pairs(FileReader(f"{tmp_path}/*/*", labels="folder")) == [(0, 0), (1, 1)]
    with pytest.raises(dp.DataError, match="2 files"):
        FileReader(files, labels=[1])


def test_npy_is_data_and_text_is_metadata(tmp_path):
    np.save(tmp_path / "a.npy", values := np.asfortranarray(np.arange(6, dtype=">i2").reshape(2, 3)))
    (tmp_path / "a.txt").write_bytes("héllo".encode())
    np.testing.assert_array_equal(FileReader(tmp_path)[0][0]["data"].numpy(), values.astype(np.int16), strict=True)
    ((_, metadata),) = dp.DataLoader(FileReader(tmp_path, file_pattern="*.txt"), 1, collate_metadata=True)
    assert metadata[0]["text"] == "héllo"


@pytest.mark.parametrize(
    "text",
    [
        "file,label\nimg/a 1.png,7\nimg/b.PNG,3\n",
        "img/a 1.png,7\nimg/b.PNG,3",
        "img/a 1.png 7\r\n\r\nimg/b.PNG  3\r\n",
        "\ufeffLabel;File\r\n7;img\\a 1.png\r\n;\r\n3;./img/b.PNG\r\n",
        '"","path","y"\n"1","img/a 1.png",7\n"2","img/b.PNG",3\n',
        "My data\n\nfile\tsize\tLABEL\nimg/a 1.png\t1,5\t7\nimg/b.PNG\t2,5\t3\n",
        "file , label ,\nimg/a 1.png , 7 ,\nimg/b.PNG , 3 ,\n",
        '"img/a 1.png" 7\n"img/b.PNG" 3\n',
    ],
)
def test_tables_as_people_save_them_give_the_same_samples(table, text):
    assert pairs(table(text)) == [(0, 7), (1, 3)]


def test_columns_may_be_names_floats_or_several(table, tmp_path):
    text = f"file,kind,drag\nimg/a 1.png,wing,0.5\n{tmp_path}/img/b.PNG,car,2\n"
    assert pairs(table(text, label_column="kind")) == [(0, 1), (1, 0)]
    assert pairs(table(text, label_column=-1)) == [(0, 0.5), (1, 2)]
    assert table(text, label_column=["kind", "drag"]).field_names == ["image", "kind", "drag"]
    assert table("a 1.png\nb.PNG\n", "list.txt", root=tmp_path / "img").field_names == ["image"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("f,label\nimg/b.PNG,1\nimg/b.PNG,\n", "line 3.*missing"),
        ("f,label\nimg/b.PNG,1\nimg/b.PNG,two\n", "line 3.*not a plain number"),
        ("f;label\nimg/b.PNG;1,5\n", "line 2.*not a plain number"),
        ("f,label\nimg/b.PNG,1,5\nimg/b.PNG,2,5\n", "line 2.*2 columns"),
        ("f,label\nimg/b.PNG,cat\nimg/b.PNG,Cat\n", "line 3.*only in case"),
        ("img/b.PNG,caf\xe9\nimg/b.PNG,cafe\u0301\n", "line 2.*differs"),
        ("f,label\nimg/b.PNG,1\nimg/b,1\n", "line 3"),
        ("img/a.pgn,cat\nimg/b.PNG,cat\n", "line 1"),
        ("f,label\n,cat\nimg/b.PNG,cat\n", "line 2"),
        ("f,a,b\nimg/b.PNG,1,2\n", "label_column"),
        ("f,label\nb.PNG,1\n", "Pass root"),
        ("f,label\n", "no line names a file"),
        ("img/b.PNG,é".encode("cp1252"), "UTF-8"),
    ],
)
def test_a_doubtful_table_is_an_error_that_gives_the_line(table, text, message):
    with pytest.raises(dp.DataError, match=message):
        table(text)


def test_a_missing_file_is_an_error_or_is_replaced(table):
    reader = table("img/b.PNG,1\ngone.png,2\n")
    with pytest.raises(dp.SampleError, match=r"gone\.png: no such file"):
        list(dp.DataLoader(reader, 2))
    assert next(iter(dp.DataLoader(reader, 2, on_error="replace")))["label"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        ([], {}, "there are no image"),
        (["a.png", "cat/b.png"], {}, "beside the folders"),
        (["a.png", "b.wav"], {}, "several kinds"),
        (["cat/b.png"], {"classes": ["dog"]}, "'cat' is not in classes"),
        (["a.png"], {"classes": ["dog"]}, "no such labels"),
        (["a.png"], {"label_column": "y"}, "table"),
    ],
)
def test_a_doubtful_folder_is_an_error(tmp_path, names, options, message):
    with pytest.raises(dp.DataError, match=message):
        FileReader(write_images(tmp_path, *names), **options)


def test_a_link_that_loops_is_an_error(tmp_path):
    (write_images(tmp_path, "a/1.png") / "a" / "loop").symlink_to(tmp_path)
    with pytest.raises(dp.DataError, match="links back"):
        FileReader(tmp_path)


def test_a_local_table_passes_storage_options_to_its_urls(table, tmp_path):
    options = {"storage_options": {"headers": {"Authorization": "token"}}}
    with WebServer(tmp_path) as server:
        assert pairs(table("img/b.PNG,7", root=server.url, **options)) == [(1, 7)]
        assert pairs(table(f"{server.url}/img/b.PNG,7", **options)) == [(1, 7)]
    assert {request.headers["Authorization"] for request in server.requests} == {"token"}
    with pytest.raises(dp.DataError, match="names none"):
        table("img/b.PNG,7", **options)


def test_a_remote_tables_credentials_reach_its_own_server_only(table, tmp_path):
    with WebServer(tmp_path, query="sig=1") as home, WebServer(tmp_path) as other:
        table(f"img/b.PNG,7\n{other.url}/img/b.PNG,8", labels=None, root=tmp_path)
        reader = FileReader(f"{home.url}/labels.csv?sig=1", storage_options={"headers": {"Authorization": "token"}})
        assert pairs(reader) == [(1, 7), (1, 8)]
    assert {request.headers.get("Authorization") for request in home.requests} == {"token"}
    assert {(request.headers.get("Authorization"), request.query) for request in other.requests} == {(None, "")}


@pytest.mark.parametrize("row", ["http://me:hunter2@127.0.0.1/a.png,0,1", "http://127.0.0.1/a.png?sig=hunter2,0"])
def test_an_error_shows_a_row_without_its_credentials(table, row):
    with pytest.raises(dp.DataError, match="line 2") as caught:
        table(f"img/b.PNG,7\n{row}")
    assert "hunter2" not in str(caught.value)


def test_a_label_beyond_float32_is_an_error(table):
    with pytest.raises(dp.DataError, match=r"line 2: the label '2e41' is too large"):
        table("img/b.PNG,1.5\nimg/b.PNG,2e41")


def test_splits_that_are_taken_for_classes_get_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="train, val are taken for classes"):
        FileReader(write_images(tmp_path, "train/cat/1.png", "val/cat/1.png"))


def column(table, *labels):
    return table("".join(f"img/b.PNG;{label}\n" for label in labels))


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["1,5E-03", "2,5E-03"], "not a plain number"),
        (["1.5x10^3", "2x10^3"], "not a plain number"),
        (["1.5 mm", "2 cm"], "with a unit"),
        (["10m/s", "20m/s"], "with a unit"),
        (["20 °C", "-5 °C"], "with a unit"),
        (["1,5 µm", "2e3 kg/m³"], "with a unit"),
        (["1.250", "950"], "thousands"),
        (["1e-50", "1"], "too small"),
        (["1e-400", "1"], "too small"),
        (["12345678901234567890", "1"], "too large for int64"),
    ],
)
def test_numbers_are_neither_taken_for_classes_nor_changed(table, labels, message):
    with pytest.raises(dp.DataError, match=f"line 1.*{message}"):
        column(table, *labels)


@pytest.mark.parametrize("names", [["2D", "3D"], ["1 star", "2 stars"], ["001.Auk", "002.Jay"], ["3.5mm", "usb"]])
def test_names_may_start_with_a_number(table, names):
    assert column(table, *names).classes == names


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("labels", "values"), [(["1.25D-01", "2d+1", "0e-99"], [0.125, 20, 0]), (["1.250", "0.500"], [1.25, 0.5])]
)
def test_fortran_exponents_and_plain_decimals_are_numbers(table, labels, values):
    assert [label for _, label in pairs(column(table, *labels))] == values


def test_a_column_that_could_all_be_thousands_gets_a_warning(table):
    with pytest.warns(UserWarning, match="line 1.*read as a decimal.*thousands"):
        assert [label for _, label in pairs(column(table, "1.000", "2.500"))] == [1, 2.5]
