"""Paths and patterns mean what they do to the system, and no file is left out or counted twice in silence."""

import glob
import os
import sys
import tempfile
from pathlib import Path

import pytest

from datapipe.base.errors import DataError
from datapipe.storage.discovery import find_files

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="makes links")


@pytest.fixture(autouse=True)
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    touch("runs/a/u.npy", "runs/b/u.npy", "runs/b/deep/v.npy", "runs/.old/u.npy", "runs/top.npy")


def touch(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


def found(path, **options):
    return [os.path.relpath(str(location)) for location in find_files(path, **options).locations]


@pytest.mark.parametrize(
    "pattern", ["*", "*/", "**", "**/*.npy", "*/u.npy", "[ab]/**/?.npy", "**/**/v.npy", ".*/u.npy", "*/deep/../u.npy"]
)
def test_a_pattern_matches_what_glob_does(pattern):
    wanted = {os.path.normpath(f"runs/{name}") for name in glob.glob(pattern, root_dir="runs", recursive=True)}
    assert sorted(found("runs", file_pattern=pattern)) == sorted(wanted)


@pytest.mark.parametrize("path", ["runs/*/u.npy", "runs/**/*.npy", "runs/b/u.npy", "runs/b/deep/*", "runs/b"])
def test_a_folder_that_may_not_be_entered_is_an_error(path, monkeypatch):
    user = os.geteuid()
    with tempfile.TemporaryDirectory() as folder:  # Other users can't reach pytest's own.
        monkeypatch.chdir(folder)
        touch("runs/a/u.npy", "runs/b/u.npy", "runs/b/deep/v.npy")
        for name, mode in [(".", 0o755), ("runs", 0o755), ("runs/a", 0o755), ("runs/b", 0)]:
            os.chmod(name, mode)
        os.seteuid(user or 65534)  # The superuser may enter anything.
        try:
            assert found("runs/a/*") == ["runs/a/u.npy"]
            with pytest.raises(PermissionError, match=r"runs/b.*permission is denied"):
                found(path)
        finally:
            os.seteuid(user)
            os.chmod("runs/b", 0o755)


def test_a_step_up_from_a_link_leads_where_the_system_goes():
    os.symlink("runs/b/deep", "latest")
    touch("u.npy")
    assert found("latest/../u.npy") == found("latest/../*.npy") == found("latest", file_pattern="../u.npy")
    assert (found("latest/../u.npy"), found("latest/v.npy")) == (["runs/b/u.npy"], ["latest/v.npy"])


def test_links_are_followed_but_never_in_a_circle():
    touch("other/u.npy", "u.npy")
    for link, target in [
        ("runs/a/up", ".."),
        ("runs/a/top", "../.."),
        ("runs/c", "../other"),
        ("other/back", "../runs"),
    ]:
        os.symlink(target, link)
    assert found("runs/**/u.npy") == ["runs/a/u.npy", "runs/b/u.npy", "runs/c/u.npy"]


@pytest.mark.parametrize(("target", "message"), [("b", "another name for b"), ("unmounted", "links to nothing")])
def test_a_link_that_repeats_or_loses_a_run_is_warned_of(target, message):
    os.symlink(target, "runs/latest")
    with pytest.warns(UserWarning, match=f"latest .*{message}"):
        found("runs/*/u.npy")


@pytest.mark.parametrize("name", ["my runs/é #1.npy", "100%/a%20b.npy"])
def test_a_file_url_is_decoded_unless_it_names_a_file_as_typed(name):
    touch(name)
    url = Path(name).absolute().as_uri()
    assert found(url) == found(url.replace("://", "://localhost")) == found(f"file://{Path(name).absolute()}") == [name]


def test_braces_in_the_name_of_a_folder_are_part_of_it():
    touch("{a,b}/1.npy", "{a,b}/2.npy", "{a,b}/3.npy")
    assert found("{a,b}/*.npy") == found("{a,b}/{1..3}.npy") == [f"{{a,b}}/{number}.npy" for number in (1, 2, 3)]
    assert found("runs/{b,a}/u.npy") == ["runs/b/u.npy", "runs/a/u.npy"]


def test_file_pattern_may_be_a_list():
    assert found("runs", file_pattern=["*.npy", "a/*", "top*"]) == ["runs/a/u.npy", "runs/top.npy"]
    for wrong in ([], 3, ["*", None]):
        with pytest.raises(DataError, match="file_pattern must be a glob"):
            found("runs", file_pattern=wrong)
