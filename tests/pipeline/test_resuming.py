import io
import os
import sqlite3
from contextlib import closing, suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ckptool
from ckptool.pipeline.engine import Engine
from ckptool.pipeline.state_file import StateFile
from tests.support.cases import Case, cut, flip_bit
from tests.support.files import save
from tests.support.jobs import in_steps, read_bytes, spell_out
from tests.support.strategies import index_text, sharded_tensors, stored

VALUES = np.random.default_rng(0).standard_normal((50, 20)).astype(np.float32)
BLOCK = 400


@pytest.fixture
def path(tmp_path):
    return save(tmp_path / "m.safetensors", {"w": VALUES})


@pytest.fixture
def state(tmp_path):
    return tmp_path / "state"


def scan(target, state, select=(), **options):
    return ckptool.scan(target, select, run=ckptool.Run(state, block_bytes=BLOCK, **options))


def stop_scan(target, state, max_bytes=1):
    with pytest.raises(ckptool.StoppedError):
        scan(target, state, max_bytes=max_bytes)


def assert_refused(job, state, words):
    before = state.read_bytes()
    with pytest.raises(ckptool.StateError, match=words):
        job()
    assert state.read_bytes() == before


def every_run_with_other_threads(job, threads):
    def varied(run):
        run.threads = threads[varied.runs % len(threads)]
        varied.runs += 1
        return job(run)

    varied.runs = 0
    return varied


THREADS = st.lists(st.integers(1, 5), min_size=1, max_size=3)


@settings(max_examples=60)
@given(sharded_tensors(), st.sampled_from(["raw", "npy", "json", "csv"]), st.booleans(), st.integers(1, 400), THREADS)
def test_a_read_stopped_at_any_block_ends_with_the_same_bytes(example, format, to_file, max_bytes, threads):
    values, boxes, index, storage = example
    format = "json" if values.dtype == object else format
    selectors = [f"w[{index_text(index)}]"] + ([] if format == "npy" else ["w"])
    block_bytes = max(8, values.size) * (1 if format in ("raw", "npy") else 32 * (16 if values.dtype == object else 1))
    with stored(values, boxes, storage) as (path, folder):
        output = folder / "output" if to_file else io.BytesIO()
        job = every_run_with_other_threads(
            lambda run: ckptool.read(path, selectors, output, format=format, run=run), threads
        )
        in_steps(job, folder / "state", max_bytes, block_bytes=block_bytes)
        assert (output.read_bytes() if to_file else output.getvalue()) == read_bytes(path, selectors, format=format)
        assert not [*folder.glob("state*"), *folder.glob("*.partial")]


@settings(max_examples=60)
@given(sharded_tensors(["float32", "float16", "int64"]), st.booleans(), st.integers(1, 400), THREADS)
def test_a_scan_stopped_at_any_block_ends_with_the_same_report(example, histogram, max_bytes, threads):
    values, boxes, index, storage = example
    block_bytes = max(40, values.size)
    with stored(values, boxes, storage) as (path, folder):

        def job(run):
            return ckptool.scan(path, ["w", f"w[{index_text(index)}]"], histogram=histogram, run=run)

        rows, _ = in_steps(
            every_run_with_other_threads(job, threads), folder / "state", max_bytes, block_bytes=block_bytes
        )
        assert spell_out(rows) == spell_out(job(ckptool.Run(threads=1, block_bytes=block_bytes)))


def test_every_run_advances_by_a_block_and_reads_only_what_is_left(path, state, reads):
    rows, runs = in_steps(lambda run: ckptool.scan(path, run=run), state, 0, block_bytes=BLOCK)
    assert runs == VALUES.nbytes // BLOCK
    stop_scan(path, state, 9 * BLOCK)
    reads.clear()
    assert scan(path, state) == rows
    assert reads.count(BLOCK) == 1


def test_progress_starts_where_the_last_run_stopped(path, state):
    stop_scan(path, state, 3 * BLOCK)
    seen = []
    scan(path, state, progress=lambda *counts: seen.append(counts))
    assert seen[0] == (3 * BLOCK, VALUES.nbytes)


def test_the_state_stays_until_the_report_is_handled(path, state):
    run = ckptool.Run(state, block_bytes=BLOCK)
    with suppress(BrokenPipeError), run:
        rows = ckptool.scan(path, run=run)
        raise BrokenPipeError
    os.unlink(path)
    assert scan(path, state) == rows
    assert not state.exists()


def test_the_first_run_pins_its_checkpoints_and_finished_ones_may_go(tmp_path, state):
    for step in (1, 2):
        save(tmp_path / f"step-{step}.safetensors", {"w": VALUES * step})
    pattern = tmp_path / "step-*"
    expected = scan(pattern, None)
    stop_scan(pattern, state, VALUES.nbytes + BLOCK)
    save(tmp_path / "step-3.safetensors", {"w": VALUES})
    os.unlink(tmp_path / "step-1.safetensors")
    assert scan(pattern, state) == expected


def test_the_first_run_pins_the_latest_step(tmp_path, state):
    save(tmp_path / "run/step-1.safetensors", {"w": VALUES})
    output = io.BytesIO()

    def job(run):
        try:
            ckptool.read(tmp_path / "run", "w", output, format="raw", run=run)
        finally:
            save(tmp_path / "run/step-2.safetensors", {"w": -VALUES})

    in_steps(job, state, block_bytes=BLOCK)
    assert output.getvalue() == VALUES.tobytes()


def test_another_job_is_refused(path, state):
    stop_scan(path, state)
    assert_refused(lambda: scan(path, state, "w[1:]"), state, "another job: its selection")
    assert_refused(lambda: read_bytes(path, "w", run=ckptool.Run(state)), state, "another job: its command")


@pytest.mark.parametrize("change", ["time", "header", "deleted"])
def test_a_changed_input_is_refused(path, state, change):
    stop_scan(path, state)
    modified = os.stat(path).st_mtime_ns
    save(path, {"v" if change == "header" else "w": VALUES})
    os.utime(path, ns=(0, modified + (change == "time")))
    if change == "deleted":
        os.unlink(path)
    assert_refused(lambda: scan(path, state), state, "since this job began")


@pytest.mark.parametrize("damage", ["cut", "flipped", "newer"])
def test_a_damaged_or_newer_state_is_refused_until_restart(path, state, damage):
    stop_scan(path, state)
    if damage == "newer":
        with closing(sqlite3.connect(state)) as database:
            database.execute("PRAGMA user_version = 99")
    else:
        cut(state, 5000) if damage == "cut" else flip_bit(state, state.read_bytes().index(b'"finite":') + 9)
    assert_refused(lambda: scan(path, state), state, "newer" if damage == "newer" else "damaged")
    assert scan(path, state, restart=True) == scan(path, None)


@pytest.mark.parametrize("restart", [False, True])
def test_a_file_that_is_no_state_is_never_touched(path, tmp_path, restart):
    with closing(sqlite3.connect(tmp_path / "other.db")) as database:
        database.execute("CREATE TABLE precious (x)")
    (tmp_path / "notes").write_text("precious")
    (tmp_path / "byte").write_text("!")
    for other in ("other.db", "notes", "byte", "m.safetensors"):
        state = tmp_path / other
        assert_refused(lambda state=state: scan(path, state, restart=restart), state, "not a ckptool state")


@pytest.mark.parametrize("restart", [False, True])
def test_a_state_in_use_is_refused(path, state, restart):
    stop_scan(path, state)
    holder = StateFile(str(state))
    with pytest.raises(ckptool.StateError, match="another process"):
        scan(path, state, restart=restart)
    holder.close()
    assert scan(path, state) == scan(path, None)


def test_a_job_that_fails_before_any_work_leaves_no_state(path, state):
    with pytest.raises(ckptool.NotFoundError):
        read_bytes(path, "misspelt", run=ckptool.Run(state))
    assert not state.exists()


def test_a_lost_partial_output_is_refused(path, state, tmp_path):
    def job(**options):
        ckptool.read(path, "w", tmp_path / "w.raw", run=ckptool.Run(state, block_bytes=BLOCK, **options))

    with pytest.raises(ckptool.StoppedError):
        job(max_bytes=1)
    [partial] = tmp_path.glob("w.raw*")
    cut(partial, 10)
    assert_refused(job, state, "unfinished output")
    job(restart=True)
    assert [file.read_bytes() for file in tmp_path.glob("w.raw*")] == [VALUES.tobytes()]


def test_a_save_costs_what_is_new(tmp_path, state, monkeypatch):
    path = save(tmp_path / "many", {f"w{number}": VALUES[0] for number in range(300)})
    sizes, commit = [], StateFile.commit

    def measured(self, values, dropped, version):
        sizes.append(sum(map(len, values.values())))
        commit(self, values, dropped, version=version)

    monkeypatch.setattr(StateFile, "commit", measured)
    scan(path, state, save_every=0)
    assert len(sizes) == 300
    assert max(sizes[1:]) < 1000
    sizes.clear()
    ckptool.scan(path, run=ckptool.Run(state, save_every=0))
    assert len(sizes) == 2  # small tensors share a batch
    sizes.clear()
    scan(path, state, save_every=3600)
    assert len(sizes) == 1


def test_a_checksum_is_not_forgotten_between_runs(tmp_path, state):
    case = Case("tf2-sharded").copy_to(tmp_path)
    piece = ckptool.open(case.path)["floats"].entry.pieces[0]
    flip_bit(piece.file, piece.position)
    with pytest.raises(ckptool.CorruptError, match="checksum"):
        in_steps(lambda run: read_bytes(case.path, "floats[::-1]", run=run), state, block_bytes=BLOCK)


@pytest.mark.parametrize("count", [3, 300], ids=["alone", "in bundles"])
@pytest.mark.parametrize("command", ["scan", "verify", "diff"])
def test_saved_results_never_go_to_other_tensors(tmp_path, state, monkeypatch, command, count):
    path = save(tmp_path / "m.safetensors", {f"t{number:03}": VALUES[0] + number for number in range(count)})
    other = save(tmp_path / "n.safetensors", {f"t{number:03}": VALUES[1] for number in range(count)})

    def job():
        ckptool.ReaderCache.shared().clear()
        getattr(ckptool, command)(
            *([path, other] if command == "diff" else [path]), run=ckptool.Run(state, max_bytes=1)
        )

    with pytest.raises(ckptool.StoppedError):
        job()
    fold = Engine.fold
    monkeypatch.setattr(Engine, "fold", lambda engine, key, what, units: fold(engine, key, what, units[::-1]))
    assert_refused(job, state, "saw other tensors")
