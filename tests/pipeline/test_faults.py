"""Failing calls, power cuts, kills and damaged states: a sample of `tests/torture`, and what it has found."""

import errno
import io
import json
import os
import random
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

import ckptool
from ckptool.formats.hdf5.container import translate_h5py_errors
from ckptool.formats.zarr.kvstores import translate_tensorstore_errors
from ckptool.pipeline import encoding
from ckptool.pipeline.state_file import StateFile
from ckptool.storage.sources import MemorySource
from ckptool.version import STATE_VERSION
from tests.support.faults import REACHES_SQLITE, Disk
from tests.support.scenarios import JOBS, Scenario, contents, scratch
from tests.torture import faults, states

at_sqlite = pytest.mark.skipif(not REACHES_SQLITE, reason="this Python hides SQLite's functions")


@pytest.fixture
def root():
    with scratch() as folder:
        yield folder


def run_sample(trials, count):
    trials = list(trials)
    for _, _, check in random.Random(0).sample(trials, min(count, len(trials))):
        check()
    return len(trials)


class Refusing(Disk):
    """Fails some kinds of call, where the path has a given text in it."""

    def __init__(self, root, code, kinds, text):
        super().__init__(root)
        self._code, self._kinds, self._text = code, kinds, text

    def before(self, kind, path):
        if kind in self._kinds and self._text in path:
            raise OSError(self._code, os.strerror(self._code))


@at_sqlite
@pytest.mark.parametrize("job", JOBS)
def test_a_job_resumes_after_a_failed_call_or_a_power_cut(root, job):
    scenario = Scenario.made_up(job, root)
    assert run_sample(faults.iter_failures(scenario), 10) > 300
    assert run_sample(faults.iter_failures_without_state(scenario), 4) > 20
    is_delicate = job in ("read -o", "export shards --force", "export folder --force")
    assert run_sample(faults.iter_power_cuts(scenario), 100 if is_delicate else 6) > 20


@at_sqlite
@pytest.mark.parametrize("job", ["export", "scan", "diff"])
def test_a_job_with_an_adapter_resumes_after_a_failed_call_or_a_power_cut(root, job):
    scenario = Scenario.of_adapter(job, root)
    assert run_sample(faults.iter_failures(scenario, ["EIO once"], "in/adapter"), 15) > 20
    assert run_sample(faults.iter_power_cuts(scenario), 4) > 10


@pytest.mark.parametrize("name", ["hdf5-checksummed", "npz-deflated", "orbax-ocdbt", "ranks-zero3", "tf1-sharded"])
def test_a_failed_read_is_no_damage_in_any_format(root, name):
    assert run_sample(faults.iter_failures(Scenario.of_fixture("verify", root, name), ["EIO once"], "in"), 8) > 20


@at_sqlite
def test_a_dequantized_export_resumes_after_a_failed_read_or_a_power_cut(root):
    scenario = Scenario.of_quantized("export", root, "bitsandbytes-layers")
    assert run_sample(faults.iter_failures(scenario, ["EIO once"], "in"), 20) > 20
    assert run_sample(faults.iter_power_cuts(scenario), 6) > 20


@pytest.mark.parametrize(
    ("job", "call"),
    [
        ("read to a stream", "sync {}/work/out"),  # a second sync would succeed, with the bytes gone
        ("export shards", "sync {}/work/out"),
        ("scan of several", "list {}/in"),  # glob would find no match
        ("scan", "read {}/work/state"),  # SQLite would find damage
        ("trend --base", "{}/in/step-2/trainer_state.json"),  # the step would be saved with a bad log
    ],
)
def test_every_failure_of_a_call_that_is_easily_mistaken(root, job, call):
    trials = faults.iter_failures(Scenario.made_up(job, root), ["EIO once"])
    assert run_sample((trial for trial in trials if call.format(root) in trial[1]), 25)


def test_a_failed_read_of_a_log_is_not_passed_over_without_a_state(root):
    trials = faults.iter_failures_without_state(Scenario.made_up("trend --base", root))
    assert run_sample((trial for trial in trials if trial[1].endswith("trainer_state.json")), 50)


def test_a_failed_read_inside_a_library_is_no_damage():
    """In the words of h5py 3 and tensorstore 0.1, whose reads no test can reach."""
    with pytest.raises(ckptool.StorageError, match="Input/output"), translate_h5py_errors(MemorySource("m.h5", b"")):
        raise OSError(errno.EIO, "Unable to synchronously open file (file read failed: errno = 5)")
    with pytest.raises(ckptool.StorageError, match="Input/output"), translate_tensorstore_errors("0.0", "a chunk"):
        raise ValueError("UNKNOWN: Error reading from open file 0.0: Input/output error [os_error_code='5']")


def test_a_folder_whose_empty_file_cannot_be_made_leaves_nothing(root):
    scenario = Scenario.made_up("export folder", root)
    with Refusing(root, errno.EIO, ["create"], "merges.txt"), pytest.raises(ckptool.StorageError):
        scenario.run(state=False)
    assert not contents(scenario.out)


def test_kills_change_no_result():
    """In a new process, since it forks."""
    code = "from tests.torture import kills; print(*kills.run(8, ['read to a stream', 'export shards']).values())"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.stdout.count("'Kills': 4") == 2, done.stderr
    assert "Findings" not in done.stdout, done.stderr


def test_a_fuzzed_state_is_refused_or_runs():
    outcomes = {(row, check()) for row, _, check in states.iter_trials(12, 150)}
    assert len(outcomes) == 2 * 2


def stopped(job, root, runs):
    scenario = Scenario.made_up(job, root)
    for _ in range(runs):
        scenario.stop(share=0)
    return scenario


def assert_refused(scenario, words="damaged"):
    before = contents(scenario.state.parent)
    with pytest.raises(ckptool.StateError, match=words):
        scenario.run()
    assert contents(scenario.state.parent) == before


@pytest.mark.parametrize(
    ("job", "runs", "key", "change"),
    [
        ("scan", 1, "work/0/0/mark", lambda mark: mark["partial"].update(finite="80")),
        ("scan", 1, "work/0/0/mark", lambda mark: mark.update(reader="\ud800")),
        ("scan", 1, "inputs", lambda inputs: inputs[0].update(argument=1)),
        ("scan", 1, "inputs", lambda inputs: inputs[0]["source"].update(shards=[])),
        ("read -o", 1, "read/mark", lambda mark: mark["partial"].update(nbytes=999)),
        ("export shards", 1, "export/mark", lambda mark: mark["partial"].update(nbytes=10**6)),
    ],
)
def test_a_value_that_does_not_fit_the_job_is_refused_despite_its_crc(root, job, runs, key, change):
    scenario = stopped(job, root, runs)
    with closing(StateFile(str(scenario.state))) as file:
        change(value := encoding.decode(file.values[key], object))
        file.commit({key: encoding.encode(value)})
    assert_refused(scenario)


@pytest.mark.parametrize("character", ["\0", "\ud800"])
def test_a_state_that_pins_a_path_which_no_file_can_have_is_refused(root, character):
    scenario = stopped("read -o", root, 1)
    with closing(StateFile(str(scenario.state))) as file:
        pinned = json.loads(file.values["input"])
        pinned["source"]["shards"][0] += character
        file.commit({"input": json.dumps(pinned).encode()})
    with pytest.raises(ckptool.CkptoolError):
        scenario.run()


def test_a_figure_that_has_changed_in_the_file_is_refused(root):
    scenario = stopped("scan", root, 1)
    saved = scenario.state.read_bytes()
    assert b'"nan":0' in saved
    scenario.state.write_bytes(saved.replace(b'"nan":0', b'"nan":7'))
    assert_refused(scenario)


@pytest.mark.parametrize("statement", states.STATEMENTS)
def test_a_state_that_sqlite_finds_sound_can_still_be_damaged(root, statement):
    scenario = stopped("read -o", root, 1)
    with closing(sqlite3.connect(scenario.state)) as database:
        database.executescript(statement.format(n=STATE_VERSION + 1))
    assert_refused(scenario, "damaged|newer")
    scenario.check_finished(scenario.run(restart=True))


def test_another_programs_database_is_not_even_recovered(root):
    scenario, other = Scenario.made_up("scan", root), root / "other"
    with closing(sqlite3.connect(other)) as database:
        database.executescript("PRAGMA journal_mode = WAL; CREATE TABLE precious (x)")
        for suffix in ("", "-wal"):
            shutil.copy(f"{other}{suffix}", f"{scenario.state}{suffix}")
    assert_refused(scenario, "not a ckptool state")


def test_the_lock_outlasts_other_descriptors_and_stays_out_of_forks(root):
    scenario = stopped("scan", root, 1)
    (hear, say), (wait, release) = os.pipe(), os.pipe()
    with closing(StateFile(str(scenario.state))):
        scenario.state.read_bytes()  # this would end a POSIX record lock
        if (child := os.fork()) == 0:
            try:
                os.close(release)
                StateFile(str(scenario.state))
            except ckptool.StateError:
                os.write(say, b"refused")
                os.read(wait, 1)
            finally:
                os._exit(0)
        os.close(say)
        answer = os.read(hear, 9)
    try:
        assert answer == b"refused"
        scenario.finish()  # while the child lives
    finally:
        for descriptor in (hear, wait, release):
            os.close(descriptor)
        os.waitpid(child, 0)


@at_sqlite
@pytest.mark.parametrize("code", [errno.EROFS, errno.EACCES])
@pytest.mark.parametrize("runs", [0, 1])
@pytest.mark.parametrize("folder", ["work/state", "work/out"])
def test_a_read_only_folder_is_an_error_that_loses_nothing(root, folder, runs, code):
    scenario = stopped("export", root, runs)
    refusing = Refusing(root, code, ("create", "rename", "unlink"), f"/{folder}/")
    with pytest.raises(ckptool.StorageError, match=os.strerror(code)) as raised, refusing:
        scenario.run()
    assert raised.value.path.startswith(str(root / folder))
    scenario.finish()


def test_a_file_system_that_cannot_sync_folders_still_serves(root, monkeypatch):
    def fsync(descriptor):
        if os.path.isdir(descriptor):
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))

    scenario = Scenario.made_up("export shards", root)
    monkeypatch.setattr(os, "fsync", fsync)
    scenario.check_finished(scenario.run())


@pytest.mark.parametrize("job", ["export --force", "export shards --force"])
def test_an_older_output_is_not_taken_for_the_one_that_was_lost(root, job):
    scenario = Scenario.made_up(job, root)
    with pytest.raises(ckptool.StorageError), Refusing(root, errno.EIO, ("rename", "unlink"), "/out/"):
        scenario.run()
    [partial] = scenario.out.rglob("*.partial")
    shutil.rmtree(partial) if partial.is_dir() else partial.unlink()
    assert_refused(scenario, "unfinished output")


def test_an_output_that_appears_before_the_rename_is_not_replaced(root):
    scenario = Scenario.made_up("export", root)
    with pytest.raises(ckptool.StorageError), Refusing(root, errno.EIO, ("rename",), "/out/"):
        scenario.run()
    (scenario.out / "model.safetensors").write_text("precious")
    with pytest.raises(ckptool.UsageError, match="exists already"):
        scenario.run()


def test_a_manifest_does_not_replace_a_file_that_appeared_between_runs(root):
    scenario = stopped("verify --save", root, 1)
    (scenario.out / "manifest").write_text("precious")
    with pytest.raises(ckptool.UsageError, match="exists already"):
        scenario.run()


def test_new_shards_are_kept_once_the_old_ones_have_gone(root):
    scenario = Scenario.made_up("export shards --force", root)
    refusing = Refusing(root, errno.EIO, ("rename",), "/out/")
    with pytest.raises(ckptool.StorageError, match="have not arrived") as raised, refusing:
        scenario.run(state=False)
    [partial] = scenario.out.glob("model/*.partial")
    assert str(partial) in str(raised.value)
    assert {f"model/{name}": data for name, data in contents(partial).items()}.items() < scenario.new.items()
    assert len(contents(partial)) == 3


def test_a_buffered_stream_is_flushed_before_the_state_counts_it(root):
    scenario, delivered = Scenario.made_up("read -o", root), io.BytesIO()
    stream, run = io.BufferedWriter(delivered), ckptool.Run(scenario.state, max_bytes=1, block_bytes=320)
    with pytest.raises(ckptool.StoppedError):
        ckptool.read(scenario.a, "*", stream, format="raw", run=run)
    assert delivered.getvalue() == scenario.new["values.raw"][:320]
