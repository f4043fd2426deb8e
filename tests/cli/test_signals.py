"""Real processes, stopped from outside."""

import os
import pty
import select
import signal
import sqlite3
import subprocess
import time
from contextlib import closing

import numpy as np
import pytest

from tests.support.files import save, write_header
from tests.support.jobs import COMMAND, command

SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """One tensor of a few blocks, and enough small ones to fill a pipe with their names."""
    rng = np.random.default_rng(0)
    arrays = {"big": rng.random((3000, 1000), np.float32)} | {f"w{n}": rng.random(9) for n in range(3000)}
    return save(tmp_path_factory.mktemp("signals") / "m.safetensors", arrays), arrays


@pytest.fixture(scope="module")
def long_checkpoint(tmp_path_factory):
    """Takes a while, and no room: a sparse file with a value in each MiB."""
    path, count = tmp_path_factory.mktemp("signals") / "m.safetensors", 2**27
    write_header(path, {"w": {"dtype": "I32", "shape": [count], "data_offsets": [0, 4 * count]}})
    with open(path, "r+b") as file:
        base = file.seek(0, os.SEEK_END)
        for number in range(1, 513):
            os.pwrite(file.fileno(), np.int32(number).tobytes(), base + number * 2**20 - 4)
    return path


def start(*arguments, on_hangup=signal.SIG_DFL, stderr=subprocess.PIPE, **options):
    inherited = signal.signal(signal.SIGHUP, on_hangup)  # The tests themselves may run under nohup.
    try:
        line = [*COMMAND, *map(str, arguments)]
        return subprocess.Popen(line, stdout=subprocess.PIPE, stderr=stderr, bufsize=0, **options)
    finally:
        signal.signal(signal.SIGHUP, inherited)


def wait_for(condition, process):
    deadline = time.monotonic() + 60
    while not condition():
        assert process.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.002)


def stop(process, number):
    process.send_signal(number)
    process.wait(60)  # before draining the pipe, so that a blocked write has to be interrupted
    output, errors = process.communicate()
    assert process.returncode == (-number if number == signal.SIGKILL else 128 + number)
    assert b"Traceback" not in errors
    return output


@pytest.mark.parametrize("number", SIGNALS)
def test_outputs_to_a_blocked_pipe_join_exactly(checkpoint, tmp_path, number):
    path, arrays = checkpoint
    job = ["read", path, "big", "--format", "raw", "--state", tmp_path / "state", "--save-every", 0]
    process, first = start(*job), b""
    while len(first) < 5_000_000:
        data = process.stdout.read(5_000_000 - len(first))
        assert data, process.stderr.read()
        first += data
    first += stop(process, number)
    done = command(*job)
    offset = int(done.stderr.split(b"resuming at output byte ")[1])
    assert offset == (4192000 if number == signal.SIGKILL else len(first))
    assert first[:offset] + done.stdout == arrays["big"].tobytes()
    assert os.listdir(tmp_path) == []


def test_a_closed_pipe_ends_quietly_and_saves_what_was_accepted(checkpoint, tmp_path):
    path, arrays = checkpoint
    job = ["read", path, "big", "--format", "raw", "--state", tmp_path / "state"]
    with start(*job) as process:
        process.stdout.read(1)
        process.stdout.close()
        assert (process.wait(60), process.stderr.read()) == (141, b"")
    done = command(*job)
    offset = int(done.stderr.split()[-1])
    assert offset > 0
    assert done.stdout == arrays["big"].tobytes()[offset:]


@pytest.mark.parametrize("job", [["ls"], ["ls", "--json"], ["scan"], ["info"]], ids=" ".join)
def test_every_command_ends_quietly_on_a_closed_pipe(checkpoint, job):
    with start(*job, checkpoint[0]) as process:
        process.stdout.close()
        assert (process.wait(60), process.stderr.read()) == (141, b"")


@pytest.mark.parametrize("number", SIGNALS)
def test_a_stopped_scan_prints_nothing_and_resumes_to_the_same_report(long_checkpoint, tmp_path, number):
    state = tmp_path / "state"
    job = ["scan", long_checkpoint, "--json"]
    process = start(*job, "--state", state, "--save-every", 0)
    wait_for(lambda: state.exists() and b'"finite"' in state.read_bytes(), process)
    assert stop(process, number) == b""
    assert command(*job, "--state", state, "--threads", 1).stdout == command(*job).stdout
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("number", SIGNALS)
def test_a_stopped_file_has_another_name_and_ends_whole(long_checkpoint, tmp_path, number):
    output = tmp_path / "all.raw"
    job = ["read", long_checkpoint, "w[::-2]", "-o", output, "--state", tmp_path / "state"]
    process = start(*job, "--save-every", 0)
    wait_for(lambda: any(file.stat().st_size > 9_000_000 for file in tmp_path.glob("*.partial")), process)
    stop(process, number)
    assert not output.exists()
    command(*job)
    values = np.fromfile(output, np.int32)
    assert (len(values), np.count_nonzero(values)) == (2**26, 512)
    assert values[:: 2**17].tolist() == list(range(512, 0, -1))
    assert os.listdir(tmp_path) == ["all.raw"]
    output.unlink()


def test_a_second_process_is_refused_while_the_first_lives(checkpoint, tmp_path):
    job = ["read", checkpoint[0], "big", "--format", "raw", "--state", tmp_path / "state"]
    process = start(*job)
    process.stdout.read(1)
    assert b"another process" in command(*job, "--restart", code=2).stderr
    stop(process, signal.SIGKILL)
    with closing(sqlite3.connect(tmp_path / "state")) as database:
        assert database.execute("PRAGMA journal_mode").fetchone() == ("delete",)
    assert command(*job).stdout == checkpoint[1]["big"].tobytes()


def start_with_bar_and_hang_up(checkpoint, *arguments, **options):
    """Start a read whose progress bar is on a terminal, close that terminal, and return the process and its output."""
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "TTY_INTERACTIVE": "1"}
    process = start("read", checkpoint, "w", "--format", "raw", *arguments, stderr=theirs, env=environment, **options)
    os.close(theirs)
    count = 0
    while not select.select([ours], [], [], 0.01)[0]:
        data = process.stdout.read(2**16)
        assert data
        count += len(data)
    os.close(ours)
    process.send_signal(signal.SIGHUP)
    with process:
        while data := process.stdout.read(2**20):
            count += len(data)
    return process.returncode, count


def test_a_job_is_saved_when_its_terminal_has_gone(long_checkpoint, tmp_path):
    options = ["--state", tmp_path / "state"]
    code, count = start_with_bar_and_hang_up(long_checkpoint, *options)
    assert code == 128 + signal.SIGHUP
    with start("read", long_checkpoint, "w", "--format", "raw", *options) as process:
        assert f"resuming at output byte {count}".encode() in process.stderr.readline()
        process.stdout.close()


def test_under_nohup_a_job_outlives_its_terminal(long_checkpoint):
    assert start_with_bar_and_hang_up(long_checkpoint, on_hangup=signal.SIG_IGN) == (0, 4 * 2**27)
