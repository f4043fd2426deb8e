"""Local files behave alike on every system, though each has other calls for them."""

import os
import subprocess
import sys

import numpy as np
import pytest

import ckptool
from ckptool.storage import local
from ckptool.storage.durability import open_locked
from tests.support.cases import assert_same
from tests.support.files import save
from tests.support.jobs import COMMAND, command, in_steps, json_lines

VALUES = np.arange(4096, dtype=np.float32).reshape(64, 64)

on_windows = pytest.mark.skipif(sys.platform != "win32", reason="only Windows does this")


@pytest.fixture
def model(tmp_path):
    return save(tmp_path / "run" / "model.safetensors", {"w": VALUES})


def test_a_trainer_can_replace_an_open_checkpoint(model, tmp_path):
    checkpoint = ckptool.open(model)
    assert_same(checkpoint["w"][...], VALUES)
    os.replace(save(tmp_path / "new", {"w": -VALUES}), model)
    with pytest.raises(ckptool.ChangedError):
        checkpoint["w"][...]
    assert_same(ckptool.open(model)["w"][...], -VALUES)


def test_a_long_read_is_made_in_several_calls(model, reads, monkeypatch):
    monkeypatch.setattr(local, "_MAX_CALL_BYTES", 1000)
    assert_same(ckptool.open(model)["w"][...], VALUES)
    assert max(reads) == 1000


def test_a_lock_keeps_out_a_second_holder_until_it_is_closed(tmp_path):
    path = tmp_path / "state"
    with open_locked(str(path)):
        assert open_locked(str(path)) is None
        assert open_locked_elsewhere(path) == "None"
    assert open_locked_elsewhere(path) != "None"


def open_locked_elsewhere(path):
    script = "import sys; from ckptool.storage.durability import open_locked; print(open_locked(sys.argv[1]))"
    return subprocess.check_output([sys.executable, "-c", script, path], text=True).strip()


@pytest.mark.parametrize("output", ["out.safetensors", f"out{os.sep}"])
def test_an_export_in_steps_replaces_an_open_checkpoint(model, tmp_path, output):
    path = f"{tmp_path}{os.sep}{output}"
    ckptool.export({"w": -VALUES}, path)
    older = ckptool.open(path)
    assert_same(older["w"][...], -VALUES)
    _, runs = in_steps(lambda run: ckptool.export(model, path, force=True, run=run), tmp_path / "s", block_bytes=4096)
    assert runs > 2
    assert_same(ckptool.open(path)["w"][...], VALUES)
    assert sorted(os.listdir(tmp_path)) == [output.rstrip(os.sep), "run"]


def test_a_pattern_may_have_the_separators_of_the_system(model, tmp_path):
    done = command("scan", tmp_path / "r*" / "*.safetensors", "--select", "*", "--json", cwd=tmp_path)
    assert [row["name"] for row in json_lines(done.stdout)] == ["w"]


def test_stdout_takes_every_byte_as_it_is(tmp_path):
    values = np.arange(256, dtype=np.uint8)
    path = save(tmp_path / "重み.safetensors", {"重み": values})
    assert command("read", path, "重み", "--format", "raw").stdout == values.tobytes()
    done = command("ls", tmp_path)
    assert done.stdout.decode() == "重み\tuint8\t[256]\t256\n"
    assert done.stderr.decode().endswith("重み.safetensors\n")


def test_the_null_device_is_an_output_and_no_terminal(model):
    assert command("read", model, "w", "--format", "raw", "-o", os.devnull).stdout == b""
    subprocess.run([*COMMAND, "read", model, "w", "--format", "raw"], stdout=subprocess.DEVNULL, check=True)


@pytest.mark.parametrize("job", [["ls"], ["read", "w"]], ids=" ".join)
def test_a_closed_pipe_ends_quietly(model, job):
    reading_end, writing_end = os.pipe()
    os.close(reading_end)
    done = subprocess.run([*COMMAND, job[0], model, *job[1:]], stdout=writing_end, stderr=subprocess.PIPE)
    os.close(writing_end)
    assert (done.returncode, done.stderr) == (141, b"")


@on_windows
def test_an_output_that_another_program_has_open_is_kept(model, tmp_path):
    output = save(tmp_path / "out.safetensors", {"w": -VALUES})
    with open(output, "rb"), pytest.raises(ckptool.StorageError, match="Another program"):
        ckptool.export(model, output, force=True)
    assert_same(ckptool.open(output)["w"][...], -VALUES)


@on_windows
def test_a_drive_letter_and_a_name_may_have_either_case(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for typed in (model.swapcase(), rf"{tmp_path.drive}run\*.SAFETENSORS", rf"\\?\{os.path.normpath(model)}"):
        assert_same(ckptool.open(typed)["w"][...], VALUES)
    with pytest.raises(ckptool.UsageError, match="input"):
        ckptool.export(model, model.upper(), force=True)


def test_many_short_reads_do_not_wait_for_a_thread_that_is_stuck(tmp_path):
    content = bytes(range(256)) * 16
    (tmp_path / "file").write_bytes(content)
    buffer = bytearray(1024)
    with local._turn:
        local.LocalReader(str(tmp_path / "file")).read_runs(range(0, 4096, 4), 1, memoryview(buffer))
    assert buffer == content[::4]
