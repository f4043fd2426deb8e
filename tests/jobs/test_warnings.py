"""A job says when its answer may not be what the user meant, and says each thing once."""

import errno
import fcntl
import json
import logging
import os

import numpy as np
import pytest

import ckptool
from tests.support.cases import Case
from tests.support.files import save
from tests.support.jobs import command, json_lines, read_bytes
from tests.support.tensorflow_files import save_v2
from tests.support.terminal import on_terminal, unwrap


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO, "ckptool")
    save("m.safetensors", {"layer.norm.weight": np.ones(4, np.float32), "layer.bias": np.zeros(4, np.float32)})


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


JOBS = {
    "ls": lambda path, **options: ckptool.ls(path, **options),
    "read": lambda path, select="*", **options: read_bytes(path, select, format="json", **options),
    "scan": lambda path, **options: ckptool.scan(path, **options),
    "verify": lambda path, **options: ckptool.verify(path, **options),
    "diff": lambda path, **options: ckptool.diff(path, path, **options),
    "export": lambda path, **options: ckptool.export(path, "out.safetensors", **options),
}


@pytest.mark.parametrize("job", [job for job in JOBS if job != "export"])
def test_an_exclude_that_matches_nothing(job, caplog):
    JOBS[job]("m.safetensors", exclude=["*.bias", "norm"])
    [warning] = warnings_in(caplog)
    assert '`exclude=` "norm" matches no tensor' in warning
    assert '"*norm*"' in warning


def test_a_rename_that_matches_nothing(caplog):
    JOBS["diff"]("m.safetensors", rename=["^layer=block", "^block=layer", "^module="])
    [warning] = warnings_in(caplog)
    assert '`rename=` "^module=" matches none' in warning


@pytest.mark.parametrize(
    ("name", "format", "is_misleading"),
    [("o.npy", "raw", True), ("o.npz", "npy", True), ("o.bin", "raw", False), ("o.txt", "csv", False)],
)
def test_a_read_under_the_suffix_of_another_format(name, format, is_misleading, caplog):
    ckptool.read("m.safetensors", "layer.bias", name, format=format)
    assert len(warnings_in(caplog)) == is_misleading


@pytest.mark.parametrize("job", ["read", "export", "diff", "scan", "verify"])
def test_values_that_are_recovered_from_a_file_without_its_footer_come_with_a_warning(job, tmp_path, caplog):
    case = Case("tf1-sharded").copy_to(tmp_path / "in")
    shard = ckptool.ReaderCache().open(case.path).files[0]
    os.truncate(shard, os.path.getsize(shard) - 20)
    JOBS[job](case.path, select="*")
    assert any("is damaged" in warning and os.path.basename(shard) in warning for warning in warnings_in(caplog))


@pytest.fixture
def model_without_a_shard():
    os.mkdir("model")
    shards = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    weight_map = {"kept": shards[0]} | {f"lost.{number}": shards[1] for number in range(126)}
    save(f"model/{shards[0]}", {"kept": np.ones(2)})
    with open("model/model.safetensors.index.json", "w") as file:
        json.dump({"weight_map": weight_map}, file)


@pytest.mark.parametrize(
    "words", ["ls", "info", "scan", "verify", "diff model", "read *", "export out.safetensors"], ids=str
)
def test_a_missing_shard_is_said_once_with_the_count(words, model_without_a_shard):
    name, *rest = words.split()
    code = 1 if name == "verify" else 2
    in_a_pipe = command(name, "model", *rest, code=code).stderr.decode()
    for text in (in_a_pipe, unwrap(on_terminal(name, "model", *rest, code=code))):
        [line] = [line for line in text.splitlines() if "00002-of-00002.safetensors: " in line]
        assert "126 tensors" in line


@pytest.mark.parametrize("words", ["ls", "read *"])
def test_a_missing_data_file_of_tensorflow_is_said_with_the_count(words, tmp_path):
    prefix = save_v2(tmp_path / "m", {f"w{number}": np.ones(2, np.float32) for number in range(7)})
    [data_file] = tmp_path.glob("m.data-*")
    data_file.unlink()
    name, *rest = words.split()
    errors = [line for line in command(name, prefix, *rest, code=2).stderr.splitlines() if line.startswith(b"error")]
    assert [b"this affects 7 tensors" in line for line in errors] == [True]


def test_rows_keep_an_error_for_each_tensor_of_a_missing_shard(model_without_a_shard):
    rows = json_lines(command("scan", "model", "--json", code=2).stdout)
    assert sum(f'tensor "{row["name"]}"' in row.get("error", "") for row in rows) == 126


def test_a_missing_checkpoint_is_not_taken_for_a_selector():
    assert "select" not in ckptool.scan(["m.safetensors", "other.safetensors"])[-1].error


def test_info_advises_no_export_that_would_leave_no_weights():
    state = {f"state.0.{name}": np.ones(2, np.float32) for name in ("exp_avg", "exp_avg_sq", "step")}
    save("optimizer.safetensors", state)
    assert ckptool.info("optimizer.safetensors").optimizer.command is None
    assert "export" not in on_terminal("info", "optimizer.safetensors")
    save("both.safetensors", state | {"w": np.ones(2)})
    assert ckptool.info("both.safetensors").optimizer.command.startswith("ckptool export")


@pytest.mark.parametrize("state", ["scan.state", None])
def test_an_interrupted_job_says_what_was_saved_and_the_next_where_it_goes_on(state, caplog):
    save("w.safetensors", {"w": np.ones(1024, np.float32)})

    def interrupt(done_bytes, total_bytes):
        if 2 * done_bytes >= total_bytes:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ckptool.scan("w.safetensors", run=ckptool.Run(state, block_bytes=1024, progress=interrupt))
    ckptool.scan("w.safetensors", run=ckptool.Run(state, block_bytes=1024))
    if state:
        assert caplog.messages == [
            "stopped at 50%, and saved the progress in scan.state. Run the same command again to continue.",
            "continuing from scan.state at 50%",
        ]
    else:
        [note] = caplog.messages
        assert "no progress was saved. With `state=FILE`" in note


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_a_file_system_without_flock_gets_a_way_out_and_keeps_no_empty_state(code, monkeypatch):
    with pytest.raises(ckptool.StoppedError):
        ckptool.scan("m.safetensors", run=ckptool.Run("begun.state", max_bytes=1))

    def flock(file, operation):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)
    for state in ("new.state", "begun.state"):
        with pytest.raises(ckptool.StorageError, match=r"cannot lock files .* on a local disk"):
            ckptool.scan("m.safetensors", run=ckptool.Run(state))
    assert sorted(os.listdir()) == ["begun.state", "m.safetensors"]
