"""Tests of hf:// URLs, against a stand-in for the hub."""

import gc
import hashlib
import io

import fsspec
import pytest
from huggingface_hub import constants
from safetensors.numpy import save_file

import ckptool
from ckptool.errors import GatedError, NotAuthorisedError
from tests.storage.served import SECRET, VALUES, save_shards
from tests.support.cases import assert_same
from tests.support.servers import FileServer, Hub

A, B = "a" * 40, "b" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    gc.collect()  # An earlier test's checkpoint has the same URL, and the reader cache finds it while it exists.
    save_shards(tmp_path / A, 3)
    (tmp_path / B).mkdir()
    save_file({"newer": VALUES}, tmp_path / B / "model.safetensors")
    with FileServer(tmp_path) as cdn, Hub(tmp_path, cdn) as running:
        running.branches = {"main": A, "refs/pr/1": B}
        monkeypatch.setitem(fsspec.config.conf, "hf", {"endpoint": running.url, "token": SECRET})
        monkeypatch.setattr(constants, "ENDPOINT", running.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        yield running


def test_a_repository_is_a_folder_and_its_token_stays_with_the_hub(hub):
    checkpoint = ckptool.open("hf://owner/model")
    assert checkpoint.files[0] == f"hf://owner/model@{A}/model.safetensors.index.json"
    assert all(sent["Authorization"] == f"Bearer {SECRET}" for _, sent in hub.requests)
    hub.take_counts()
    hub.cdn.fail("cut", 503)
    assert_same(checkpoint["w2"][100:104], VALUES[100:104])
    assert hub.requests == []
    hub.cdn.fail(403)  # The link has expired.
    assert_same(checkpoint["w2"][9], VALUES[9])
    assert not any(sent["Authorization"] for _, sent in hub.cdn.requests)
    for name in (f"model@{B}", "model@refs/pr/1", "model@refs%2Fpr%2F1/*.safetensors"):
        assert list(ckptool.open(f"hf://owner/{name}")) == ["newer"]


def test_a_branch_is_pinned_for_the_whole_job(hub, tmp_path):
    output = io.BytesIO()
    with pytest.raises(ckptool.StoppedError):
        ckptool.read("hf://owner/model", "*", output, format="raw", run=ckptool.Run(tmp_path / "state", max_bytes=1))
    hub.branches["main"] = B
    ckptool.ReaderCache.shared().clear()
    ckptool.read("hf://owner/model", "*", output, format="raw", run=ckptool.Run(tmp_path / "state"))
    assert output.getvalue() == VALUES.tobytes() * 3
    assert list(ckptool.open("hf://owner/model")) == ["newer"]


@pytest.mark.parametrize(
    ("name", "kind", "said"),
    [
        ("owner/gated", GatedError, "gated"),
        ("owner/private", NotAuthorisedError, "not authorised"),
        ("owner/model@absent", ckptool.NotFoundError, 'revision "absent"'),
        ("owner/model/absent/model.pt", ckptool.NotFoundError, "not found"),
        ("owner", ckptool.UsageError, "hf://owner/model"),
    ],
)
def test_each_refusal_of_the_hub_has_its_own_error(hub, name, kind, said):
    with pytest.raises(kind, match=said):
        ckptool.open(f"hf://{name}")


@pytest.mark.parametrize("scheme", ["hf", "http"])
def test_a_scan_reuses_each_redirect_and_keeps_its_signature(hub, scheme):
    hub.signature = "Policy=a%7Eb%2Fc%3A&disposition=inline%3B+filename%2A%3DUTF-8%27%27x"
    hub.cdn.fault = lambda request: None if request.query == hub.signature else 403
    root = "hf://owner/model" if scheme == "hf" else f"{hub.url}/owner/model/resolve/main"
    rows = ckptool.scan(f"{root}/model.safetensors.index.json", run=ckptool.Run(block_bytes=65536))
    assert [row.max for row in rows] == [VALUES.max()] * 3
    assert len([path for path, _ in hub.requests if "/resolve/" in path]) == 4
    assert len(hub.cdn.requests) > 20


def test_a_spent_quota_is_waited_for(hub, waits, caplog):
    caplog.set_level("INFO", "ckptool")
    hub.fail((429, b"", {"RateLimit": '"api";r=0;t=240', "RateLimit-Policy": '"fixed window";"api";q=500;w=300'}))
    assert len(ckptool.ls("hf://owner/model")) == 3
    assert waits == [241]
    assert "waiting up to 5 min" in caplog.text


def test_a_range_without_the_size_of_the_file_serves(hub):
    hub.cdn.fault = lambda request: "unknown size"
    assert_same(ckptool.open("hf://owner/model")["w2"][...], VALUES)


def test_verify_holds_each_file_against_the_listed_hash(hub, tmp_path):
    config = b'{"model_type": "toy"}'
    path = tmp_path / B / "model.safetensors"
    (tmp_path / B / "config.json").write_bytes(config)
    hub.hashes = {
        path.name: {"oid": "1" * 40, "lfs": {"oid": hashlib.sha256(path.read_bytes()).hexdigest()}},
        "config.json": {"oid": hashlib.sha1(b"blob %d\0" % len(config) + config).hexdigest()},
    }
    assert [row.status for row in ckptool.verify(f"hf://owner/model@{B}")] == ["ok"]
    path.write_bytes(path.read_bytes()[:-4] + b"oops")
    (tmp_path / B / "config.json").write_bytes(config.replace(b"toy", b"tox"))
    rows = ckptool.verify("hf://owner/model@refs/pr/1")
    assert [(row.name, row.status) for row in rows] == [("newer", "corrupt"), (None, "corrupt")]
    hub.hashes[path.name]["lfs"]["oid"] = "*" * 64  # The hub hides the hashes of a gated model.
    assert [row.status for row in ckptool.verify(f"hf://owner/model@{B}/model.safetensors")] == ["unchecked"]
