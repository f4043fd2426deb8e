"""`trend` beside a live run. The tests set the watcher's clock, or wait for its output, and never sleep."""

import json
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import ckptool
from ckptool.discovery.model_options import ModelOptions
from ckptool.discovery.run_steps import list_run_steps
from ckptool.jobs.trend.follower import LONG_WAIT_SECONDS, SHORT_WAIT_SECONDS, Follower
from ckptool.jobs.trend.history import History, StepReader
from ckptool.jobs.trend.watcher import Watcher
from ckptool.pipeline.engine import Engine
from ckptool.reader.selectors import Selectors
from ckptool.reader.targets import Target
from tests.support.files import save
from tests.support.jobs import COMMAND
from tests.support.runs import SICK, make_weights, save_diverging_run, save_lightning, save_step


class Following:
    """Follows a folder, one look at a time."""

    def __init__(self, folder):
        self.history = History()
        self._now = time.time()
        self._reader = StepReader(Engine(ckptool.Run()), Selectors(), [Target(folder, ModelOptions())], output=None)
        self._follower = Follower(self._reader, self.history)
        self._watcher = Watcher(lambda store: list_run_steps(store, [str(folder)]).steps)
        self._watcher.look(self._now)

    def wait(self, seconds=1.0):
        """The steps that are read while nothing changes for so long. None may have an error or an alert."""
        steps = []
        for passed in (0, 0.01, seconds):
            self._now += passed
            sightings = self._watcher.glance(self._now) or self._watcher.look(self._now)
            for reading in self._follower.iter_readings(sightings):
                self._reader.keep(reading)
                steps += self.history.add(reading)
        assert not any(step.errors or step.has_alert for step in steps)
        return [step.step for step in steps]

    def assert_latest_is(self, weights):
        norms = {name: np.linalg.norm(values) for name, values in weights.items()}
        assert {row.name: row.l2 for row in self.history.steps[-1].rows} == pytest.approx(norms)


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def following(run):
    """It began before the run's folder was there, and has read step 10."""
    following = Following(run)
    assert following.wait() == []
    save_step(run, 10)
    assert following.wait() == [10]
    return following


def test_a_half_written_file_is_waited_for(run, following, caplog):
    path = Path(save_step(run, 20))
    data = path.read_bytes()
    for length in (0, 4, 100, len(data) // 2, len(data) - 1):
        path.write_bytes(data[:length])
        assert following.wait(30) == []
    path.write_bytes(data)
    assert following.wait() == [20]
    assert not caplog.records


@pytest.mark.parametrize("is_first", [False, True])
def test_a_preallocated_file_is_waited_for(run, is_first):
    following = Following(run)
    if not is_first:
        save_step(run, 10)
        assert following.wait() == [10]
    path = Path(save_step(run, 20))
    data = path.read_bytes()
    for length in (0, 100, 8 + int.from_bytes(data[:8], "little"), len(data) // 2, len(data) - 16):
        path.write_bytes(data[:length].ljust(len(data), b"\0"))
        assert following.wait(3) == []
    path.write_bytes(data)
    assert following.wait() == [20]
    following.assert_latest_is(make_weights(20))


def test_a_first_step_with_zeros_is_taken_once_a_newer_one_is_there(run):
    following = Following(run)
    save_step(run, 0)
    assert following.wait() == []
    save_step(run, 10)
    assert following.wait(0.1) == [0, 10]


def test_weights_that_truly_became_zero_are_taken_in_the_end(run, following):
    save_step(run, 20, factor=0)
    assert following.wait() == []
    assert following.wait(LONG_WAIT_SECONDS) == [20]
    save_step(run, 30, factor=0)
    assert following.wait() == [30]


@pytest.mark.parametrize("index_first", [False, True])
def test_shards_are_waited_for(run, following, index_first):
    weights = make_weights(20)
    folder = run / "checkpoint-20"
    folder.mkdir()
    shard_of = {name: f"model-{number:05}-of-00005.safetensors" for number, name in enumerate(weights, 1)}
    if index_first:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    for name, shard in shard_of.items():
        assert following.wait(30) == []
        save(folder / shard, {name: weights[name]})
    assert following.wait() == [20]
    following.assert_latest_is(weights)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    (folder / "trainer_state.json").write_text("{}")
    assert following.wait() == []


def test_a_step_that_was_never_completed_is_skipped(run, following, caplog):
    Path(save_step(run, 20)).write_bytes(b"\x40")
    save_step(run, 30)
    assert following.wait() == []
    assert following.wait(SHORT_WAIT_SECONDS) == [30]
    assert "skipping" in caplog.text


def test_rotation_keeps_the_history(run, following):
    for step in (20, 30):
        shutil.rmtree(run / f"checkpoint-{step - 10}")
        assert following.wait() == []
        save_step(run, step)
        assert following.wait() == [step]
        assert all(row.growth for row in following.history.steps[-1].rows)


def test_each_version_of_last_is_a_step_and_no_step_comes_twice(run):
    following = Following(run)
    for step, names in ((10, ["last"]), (20, ["last"]), (30, ["last", "epoch=0-step=30"]), (40, ["last"])):
        found = []
        for name in names:
            save_lightning(run / f"{name}.ckpt", step)
            found += following.wait()
        assert found == [step]
        (run / "last.ckpt").write_bytes((run / "last.ckpt").read_bytes()[:300])
        assert following.wait() == []
    assert len({step.series for step in following.history.steps}) == 1


def test_an_overwritten_file_without_a_step_is_followed(run):
    following = Following(run)
    for step in (10, 20):
        save(run / "model.safetensors", make_weights(step))
        assert following.wait() == [None]
        following.assert_latest_is(make_weights(step))


def test_a_trainer_that_resumes_from_an_earlier_step_is_followed(run, following):
    for step in (20, 30):
        save_step(run, step)
    assert following.wait() == [20, 30]
    save_step(run, 20, factor=0.9)
    assert following.wait() == [20]
    [row] = [row for row in following.history.steps[-1].rows if row.name == SICK]
    assert row.growth == pytest.approx(0.9, rel=0.01)


def test_check_ends_at_the_first_alert_and_the_state_spares_every_step(run, tmp_path, monkeypatch):
    save_diverging_run(run)
    rows = ckptool.trend(run, follow=True, check=True, run=ckptool.Run(tmp_path / "state"))
    assert [(row.step, row.name) for row in rows if row.alert] == [(15, SICK)]
    assert rows == [row for row in ckptool.trend(run) if row.step <= 15]

    read_steps = []
    real = StepReader.read

    def recording(self, opened, **options):
        read_steps.append(opened.step.step)
        return real(self, opened, **options)

    monkeypatch.setattr(StepReader, "read", recording)
    shutil.rmtree(run / "checkpoint-5")
    seen_steps = []

    def stop_at_the_end(step):
        seen_steps.append(step.step)
        if step.step == 30:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ckptool.trend(run, follow=True, on_step=stop_at_the_end, run=ckptool.Run(tmp_path / "state"))
    assert (seen_steps, read_steps) == ([5, 10, 15, 20, 25, 30], [20, 25, 30])


@contextmanager
def start(*arguments):
    words = [*COMMAND, "trend", "--follow", "--select", SICK, *map(str, arguments)]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def test_a_pipe_gets_each_step_at_once_and_ctrl_c_ends_with_the_verdict(run):
    with start(run, "--json") as process:
        assert "waiting" in process.stderr.readline()
        for step in (5, 10):
            save_step(run, step)
            assert json.loads(process.stdout.readline())["step"] == step
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
        assert process.stderr.read().startswith("No alert in 2 steps")


def test_check_ends_the_command_with_1(run):
    with start(run, "--csv", "--check") as process:
        save_step(run, 5)
        assert process.stdout.readline().startswith("checkpoint,step,name")
        save_step(run, 10, factor=np.nan)
        assert process.wait(60) == 1
        assert "nonfinite" in process.stdout.read().splitlines()[-1]


def test_a_look_that_keeps_failing_gets_one_warning(monkeypatch, caplog):
    monkeypatch.setattr("ckptool.jobs.trend.watcher.POLL_SECONDS", 0)
    errors = [ckptool.MissingError("it names a step that is not there")] * 25

    def list_steps(store):
        if errors:
            raise errors.pop()
        return []

    with Watcher(list_steps).watch_in_background() as looks:
        assert next(looks) == []
    assert caplog.text.count("it names a step that is not there") == 1


def test_a_step_waits_for_the_log_that_the_trainer_writes_last(run, following):
    folder = Path(save_step(run, 20)).parent
    (folder / "training_args.bin").write_bytes(b"")
    assert following.wait() == []
    (folder / "trainer_state.json").write_text('{"log_history": [{"step": 20, "loss": 2.5}]}')
    assert following.wait() == [20]
    assert following.history.steps[-1].rows[0].loss == 2.5


def test_a_glance_finds_every_change_to_the_steps_but_none_in_a_growing_log(run):
    path = Path(save_step(run, 10))
    (run / "slurm-123.out").write_text("step 10\n")
    watcher = Watcher(lambda store: list_run_steps(store, [str(run)]).steps)
    changes = [
        lambda: (run / "checkpoint-20").mkdir(),
        lambda: shutil.copy(path, run / "checkpoint-20"),
        lambda: path.write_bytes(path.read_bytes() + b" "),
        lambda: shutil.rmtree(run / "checkpoint-20"),
    ]
    for number, change in enumerate(changes, 2):
        steps = [sighting.step for sighting in watcher.look(time.time())]
        (run / "slurm-123.out").write_text("step 10\n" * number)
        assert [(each.step, each.is_unchanged) for each in watcher.glance(time.time())] == [(s, True) for s in steps]
        change()
        assert watcher.glance(time.time()) is None
