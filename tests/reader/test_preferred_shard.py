import io
import json
import os

import numpy as np
import pytest

import ckptool
from ckptool.formats import safetensors
from ckptool.storage.local import LocalReader
from tests.support.files import save
from tests.support.jobs import read_bytes
from tests.support.servers import FileServer

ARRAYS = {f"w{number}": np.arange(6, dtype=np.float32).reshape(2, 3) + number for number in range(5)}


@pytest.fixture
def parsed(tmp_path, monkeypatch):
    """Write a shard for each array, and return the list of the shards whose headers get parsed."""
    for name, values in ARRAYS.items():
        save(tmp_path / f"{name}.safetensors", {name: values})
    index = {"weight_map": {name: f"{name}.safetensors" for name in ARRAYS}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    names, read_table = [], safetensors.read_table
    monkeypatch.setattr(safetensors, "read_table", lambda file: names.append(file.path[-14:]) or read_table(file))
    return names


def test_a_read_of_one_tensor_opens_one_shard(tmp_path, parsed):
    assert read_bytes(tmp_path, "w3[1]") == ARRAYS["w3"][1].tobytes()
    assert ckptool.show(tmp_path, "w3").max == ARRAYS["w3"].max()
    assert parsed == ["w3.safetensors"]
    assert read_bytes(tmp_path, "w1") == ARRAYS["w1"].tobytes()
    assert list(ckptool.open(tmp_path)) == list(ARRAYS)
    assert sorted(parsed) == [f"{name}.safetensors" for name in ARRAYS]


def test_an_output_cannot_replace_a_shard_that_was_not_opened(tmp_path, parsed):
    with pytest.raises(ckptool.UsageError, match="one of the inputs"):
        ckptool.read(tmp_path, "w3", tmp_path / "w1.safetensors", format="raw")
    assert parsed == ["w3.safetensors"]


INDEX = "model.safetensors.index.json"


@pytest.fixture
def opened(parsed, monkeypatch):
    """Return the list of the files that get a descriptor, with a name for each time that one does."""
    names, open_descriptor = [], LocalReader._open

    def record(reader):
        names.append(os.path.basename(reader._path))
        return open_descriptor(reader)

    monkeypatch.setattr(LocalReader, "_open", record)
    return names


def read_row(path, run):
    output = io.BytesIO()
    ckptool.read(path, "w3[1]", output, format="raw", run=run)
    assert output.getvalue() == ARRAYS["w3"][1].tobytes()


def scan_one(path, run):
    assert [(row.name, row.max) for row in ckptool.scan(path, "w3", run=run)] == [("w3", ARRAYS["w3"].max())]


@pytest.mark.parametrize("job", [read_row, scan_one])
@pytest.mark.parametrize("name", ["", INDEX])
@pytest.mark.parametrize("has_state", [False, True])
def test_a_job_on_one_tensor_touches_the_index_and_one_shard(tmp_path, tmp_path_factory, opened, job, name, has_state):
    state = tmp_path_factory.mktemp("states") / "job.state"
    job(tmp_path / name, ckptool.Run(state=state if has_state else None))
    assert set(opened) - {state.name} == {INDEX, "w3.safetensors"}


def test_the_index_is_read_once(tmp_path, opened):
    read_row(tmp_path, None)
    assert opened.count(INDEX) == 1


@pytest.mark.parametrize("job", [read_row, scan_one])
def test_a_server_is_asked_for_one_shard(tmp_path, parsed, job):
    with FileServer(tmp_path) as server:
        job(f"{server.url}/{INDEX}", None)
        assert {path for path, _ in server.requests} == {f"/{INDEX}", "/w3.safetensors"}


def test_several_names_open_their_own_shards(tmp_path, parsed):
    assert [row.max for row in ckptool.scan(tmp_path, ["w3", "w1[0]"])] == [ARRAYS["w3"].max(), ARRAYS["w1"][0].max()]
    assert sorted(parsed) == ["w1.safetensors", "w3.safetensors"]


def test_an_open_checkpoint_opens_shards_as_they_are_needed(tmp_path, parsed):
    checkpoint = ckptool.open(tmp_path)
    assert checkpoint["w3"][1].tolist() == ARRAYS["w3"][1].tolist()
    assert "w2" in checkpoint
    assert parsed == ["w0.safetensors", "w3.safetensors", "w2.safetensors"]
    assert ckptool.info(checkpoint).tensors == len(ARRAYS)


def test_a_shard_that_changes_before_it_is_needed_is_refused(tmp_path, parsed):
    checkpoint = ckptool.open(tmp_path)
    save(tmp_path / "w3.safetensors", {"w3": np.zeros(100, np.float32)})
    with pytest.raises(ckptool.ChangedError, match=r"w3\.safetensors"):
        checkpoint["w3"]
    assert ckptool.open(tmp_path)["w3"].shape == (100,)


def test_the_copy_that_the_index_names_is_read_though_another_is_open(tmp_path, parsed):
    save(tmp_path / "w0.safetensors", {"w0": ARRAYS["w0"], "w3": np.zeros((2, 3), np.float32)})
    assert ckptool.open(tmp_path)["w3"][...].tolist() == ARRAYS["w3"].tolist()


def test_a_tensor_that_the_index_misplaces_is_still_found(tmp_path, parsed):
    weight_map = {name: f"{name}.safetensors" for name in ARRAYS} | {"w3": "w1.safetensors", "w1": "w3.safetensors"}
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    read_row(tmp_path, None)


def test_a_role_that_rests_on_a_tensor_in_another_shard_is_right(tmp_path):
    norm = "backbone.body.bn1"
    weight_map = {f"{norm}.weight": "a.safetensors", f"{norm}.running_mean": "b.safetensors"}
    for name, file in weight_map.items():
        save(tmp_path / file, {name: np.ones(2, np.float32)})
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    assert ckptool.open(tmp_path)[f"{norm}.weight"].role == "buffer"
