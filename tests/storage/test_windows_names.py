"""How paths and suggested commands are spelt for Windows. These tests run on every system."""

import ntpath
import os
from types import SimpleNamespace

import pytest

import ckptool
from ckptool.storage import pathnames, urls
from ckptool.storage import pathnames as shell_commands
from ckptool.storage.local import LOCAL


@pytest.fixture(autouse=True)
def windows_names(monkeypatch):
    monkeypatch.setattr(pathnames, "os", SimpleNamespace(sep="\\", path=ntpath, fsencode=os.fsencode))
    for module in (pathnames, shell_commands):
        monkeypatch.setattr(module, "sys", SimpleNamespace(platform="win32"))


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        (r"C:\models\a.pt", "C:/models/a.pt"),
        ("C://models/a.pt", "C://models/a.pt"),
        (r"run\step-*\model.pt", "run/step-*/model.pt"),
        (r"\\server\share\a.pt", "//server/share/a.pt"),
        (r"~\a.pt", "C:/Users/me/a.pt"),
        ("file:///C:/my%20models/a.pt", "C:/my models/a.pt"),
        ("file://localhost/C:/a.pt", "C:/a.pt"),
    ],
)
def test_a_typed_path_gets_slashes(typed, name, monkeypatch):
    monkeypatch.setenv("USERPROFILE", r"C:\Users\me")
    assert urls.strip_secrets(typed) == name
    assert not urls.is_url(name)


def test_an_output_that_ends_in_a_backslash_is_a_folder():
    assert urls.name_output("D:\\merged\\") == "D:/merged/"


@pytest.mark.parametrize(
    ("path", "url"),
    [("C:/a b/c?.state", "file:///C:/a%20b/c%3F.state"), ("//server/share/s", "file:////server/share/s")],
)
def test_sqlite_gets_a_url_without_a_host(path, url):
    assert pathnames.to_file_url(path) == url


def test_paths_on_two_drives_have_no_common_folder():
    assert pathnames.common(["C:/run/a/x", "C:/run/b/x"]) == "C:/run"
    assert pathnames.common(["C:/run/a", "D:/run/a"]) == ""


@pytest.mark.parametrize("name", [r"\\server\share\w.bin", "//server/share/w.bin", r"\??\UNC\server\share\w.bin"])
def test_a_checkpoint_cannot_name_a_server(name, monkeypatch):
    monkeypatch.setenv("CKPTOOL_ALLOW_OUTSIDE", "1")
    monkeypatch.setattr(type(LOCAL), "_follow_reference", lambda *_: pytest.fail("the name was looked up"))
    assert not LOCAL.may_follow(name)
    with pytest.raises(ckptool.UnsupportedError, match="outside its folder"):
        LOCAL.resolve_reference("C:/model/index.json", name)


@pytest.mark.parametrize(
    ("text", "word"),
    [
        ("C:/models/a.pt", "C:/models/a.pt"),
        ("embed[1:3, :4]", '"embed[1:3, :4]"'),
        ('a" & b', '"a? & b"'),
        ("$(a) `b` %c%", '"?(a) ?b? ?c%"'),
        ("a b\\", '"a b\\\\"'),
    ],
)
def test_a_suggested_word_is_inert_in_cmd_and_powershell(text, word):
    assert shell_commands.quote_word(text) == word
