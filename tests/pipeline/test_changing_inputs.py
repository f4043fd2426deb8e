"""A trainer that replaces, rewrites, extends or deletes a checkpoint under a job."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

import h5py
import numpy as np
import pytest

import ckptool
from ckptool.reader import cache
from ckptool.storage.registry import open_file
from tests.support.cases import Case
from tests.support.files import save
from tests.support.jobs import spell_out
from tests.support.scenarios import JOBS, Scenario, arrays, contents, scratch

WORDS = ("changed after it was opened", "deleted after it was opened", "since this job began")
FIXTURES = ("hdf5-checksummed", "hdf5-links", "orbax-ocdbt", "orbax-plain", "tf2-sharded", "dcp-per-rank")


@pytest.fixture
def root():
    with scratch() as folder:
        yield folder


def other_version(path):
    """The same size and the same two ends, so that only the file's time and identity tell."""
    data = bytearray(path.read_bytes())
    data[len(data) * 3 // 4] ^= 0x40
    return data


def replace(path):
    Path(f"{path}.new").write_bytes(other_version(path))
    os.replace(f"{path}.new", path)


def rewrite(path):
    with open(path, "r+b") as file:
        file.write(other_version(path))


def extend(path):
    with open(path, "ab") as file:
        file.write(b"    ")  # JSON stays sound.


CHANGES = (replace, rewrite, extend, os.unlink)


def age(folder):
    """As if written a while ago: the system's clock for files ticks only every few milliseconds."""
    for path in folder.rglob("*"):
        os.utime(path, (0, 10**9))


def data_files(scenario):
    checkpoint = ckptool.ReaderCache().open(scenario.a)
    held = tuple(piece.file for name in checkpoint for piece in checkpoint[name].entry.pieces)
    return [Path(file.path) for file in checkpoint.iter_files() if file.size and file.path.startswith(held)]


def iter_changed(scenario, files, changes=CHANGES):
    """A function that changes one file, for each file and change. Afterwards, everything is put back."""
    for path in filter(Path.is_file, files):
        original = path.read_bytes()
        for change in changes:
            age(scenario.root / "in")
            scenario.reset()
            yield lambda change=change, path=path: change(path)
            path.write_bytes(original)


def assert_told(scenario, job):
    """The job says what has happened, calls nothing damaged, and gives no value or output of another version."""
    try:
        rows = job()
    except (ckptool.ChangedError, ckptool.StateError) as error:
        errors = [str(error)]
    else:
        errors = [row.error for row in rows if row.error]
        assert all(spell_out(row) in scenario.report for row in rows if not row.error)
        assert all(getattr(row, "status", "error") == "error" for row in rows if row.error)
    assert errors
    assert all(any(words in error for words in WORDS) for error in errors), errors
    named = {name: data for name, data in contents(scenario.out).items() if ".partial" not in name}
    assert scenario.new.get("stream", b"").startswith(named.pop("stream", b""))
    assert named.items() <= scenario.old.items()


def in_mid_job(scenario, change, **options):
    pending = [change]

    def progress(done_bytes, total_bytes):
        if done_bytes and pending:
            pending.pop()()

    assert_told(scenario, lambda: scenario.run(progress=progress, **options))


def between_runs(scenario, change):
    assert scenario.stop(share=0) is None
    change()
    before = scenario.state.read_bytes()
    assert_told(scenario, scenario.run)
    assert scenario.state.read_bytes() == before


@pytest.mark.parametrize("job", JOBS)
def test_a_change_to_any_shard_or_the_index_fails_every_job(root, job):
    scenario = Scenario.made_up(job, root)
    files = [path for path in sorted(scenario.a.iterdir()) if path.stat().st_size]  # An empty one has no bit to flip.
    files += sorted(scenario.b.iterdir())[:1] if job == "diff" else []
    for number, change in enumerate(iter_changed(scenario, files)):
        in_mid_job(scenario, change, state=number % 3 > 0, threads=1 + number % 2)
    for change in iter_changed(scenario, files):
        between_runs(scenario, change)


@pytest.mark.parametrize("job", ["read -o", "scan", "verify"])
@pytest.mark.parametrize("name", FIXTURES)
def test_a_change_fails_a_job_on_any_format(root, name, job):
    scenario = Scenario.of_fixture(job, root, name, count=4)
    files = sorted(data_files(scenario), key=lambda path: path.is_file() and path.stat().st_size)[-1:]
    assert files
    for check in (in_mid_job, between_runs):
        for change in iter_changed(scenario, files):
            check(scenario, change)


def test_values_that_h5py_has_cached_are_not_mixed_with_new_ones(tmp_path):
    path = tmp_path / "m.h5"
    with h5py.File(path, "w") as file:
        file.create_dataset("w", data=np.zeros(400), chunks=(100,), compression="gzip")
    age(tmp_path)
    tensor = ckptool.open(path)["w"]
    assert not tensor[:100].any()
    with h5py.File(path, "r+") as file:
        file["w"][:] = 1
    with pytest.raises(ckptool.ChangedError):
        tensor[50:150]


def test_a_file_that_appears_between_runs_is_refused(tmp_path):
    case = Case("orbax-plain").copy_to(tmp_path)
    chunk = max(case.folder.rglob("[0-9]*"), key=lambda path: path.is_file() and path.stat().st_size)
    shutil.move(chunk, tmp_path / "chunk")
    with pytest.raises(ckptool.StoppedError):
        ckptool.scan(case.path, run=ckptool.Run(tmp_path / "state", max_bytes=1))
    shutil.move(tmp_path / "chunk", chunk)
    cache._shared_cache = cache.ReaderCache()  # as in a new process
    with pytest.raises(ckptool.StateError, match="has appeared since this job began"):
        ckptool.scan(case.path, run=ckptool.Run(tmp_path / "state"))


def test_a_file_that_stood_in_for_a_while_is_never_read(tmp_path):
    path = save(tmp_path / "m.safetensors", arrays(1))
    original, file = Path(path).read_bytes(), open_file(path)
    os.rename(path, tmp_path / "aside")
    save(path, arrays(2))
    with suppress(ckptool.ChangedError):
        file.read(0, file.size)
    os.rename(tmp_path / "aside", path)
    assert file.read(0, file.size) == original
