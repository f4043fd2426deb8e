"""A URL that is given in the wrong place or form is refused without its password or token."""

import subprocess
import traceback
from pathlib import Path

import numpy as np
import pytest

import ckptool
from ckptool.errors import redact
from tests.storage.served import SECRET
from tests.support.files import save
from tests.support.jobs import COMMAND
from tests.support.servers import FileServer


@pytest.fixture
def url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save("m.safetensors", {"w": np.ones(2)})
    with FileServer(tmp_path) as server:
        yield f"{server.url}/m.pt?token={SECRET}".replace("//", f"//me:{SECRET}@")


def run(*arguments):
    done = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, timeout=120)
    assert done.returncode == 2
    return done.stdout + done.stderr


@pytest.mark.parametrize(
    "line",
    [
        "URL",
        "info m.safetensors --threads URL",
        "scan m.safetensors --max-bytes=URL",
        "diff m.safetensors m.safetensors URL",
        "show m.safetensors w URL",
        "read m.safetensors w --format URL",
        "read m.safetensors w -o URL",
        "read m.safetensors URL --debug",
        "scan m.safetensors --select URL --json",
        "scan m.safetensors --join URL --debug",
        "scan m.safetensors --state URL --debug",
        "export m.safetensors URL --debug",
    ],
)
def test_a_usage_error_has_no_secret(url, line):
    said = run(*[word.replace("URL", url) for word in line.split()])
    assert "error" in said.lower()
    assert SECRET not in said


def test_a_password_with_a_space_and_a_quote_is_hidden_too(url):
    said = run("diff", "m.safetensors", "m.safetensors", url.replace("me:", "me:it's "))
    assert "/m.pt is one too many" in said
    assert SECRET not in said


@pytest.mark.parametrize(
    "call",
    [
        lambda url: ckptool.open(Path(url)),
        lambda url: ckptool.open(f"memory://bucket/m.pt?X-Amz-Signature={SECRET}"),
        lambda url: ckptool.open(f"memory://me:a/{SECRET}@host/m.pt"),
        lambda url: ckptool.open("m.safetensors")[url],
        lambda url: ckptool.ls("m.safetensors", url),
        lambda url: ckptool.export("m.safetensors", url),
    ],
)
def test_an_exception_has_no_secret(url, call):
    with pytest.raises(ckptool.CkptoolError) as caught:
        call(url)
    assert SECRET not in repr(caught.value) + "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://hf_abc@host/m.pt", "https://host/m.pt"),
        ("ftp://me:1234@host:21/m.pt", "ftp://host:21/m.pt"),
        ("https://me:a/b@c@host/m.pt", "https://host/m.pt"),
        ("'https://host/m.pt?a=b' is bad.", "'https://host/m.pt' is bad."),
        ("az://box/m.pt?sv=1&sig=abc: not found", "az://box/m.pt: not found"),
    ],
)
def test_secrets_are_cut_out(text, expected):
    assert redact(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "https://versionId=7@host:8080/a@b/m-?????-of-00003.pt",
        "hf://owner/model@main/m.pt",
        "abfs://box@account/step-?/lr=0.1",
        "http://[::1]:80/a@b",
    ],
)
def test_names_stay_as_they_are(text):
    assert redact(text) == text
