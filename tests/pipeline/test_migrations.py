"""Jobs that an earlier version began, and that today's rules would not continue in the same way."""

import json
from contextlib import closing
from unittest import mock

import numpy as np
import pytest

import ckptool
from ckptool.pipeline.state_file import StateFile
from ckptool.reader.checkpoint import Checkpoint
from tests.support.files import save
from tests.support.jobs import spell_out
from tests.support.quantized import QuantizedCase

RANDOM = np.random.default_rng(0)
JOBS = {
    "scan": lambda path, run, **options: ckptool.scan(path, run=run, **options),
    "verify": lambda path, run, **options: ckptool.verify(path, run=run, **options),
    "trend": lambda path, run, **options: ckptool.trend(path, run=run, **options),
    "diff": lambda path, run, **options: ckptool.diff(path, path, run=run, **options),
}


def stop_as_version_3(job, state, edit=lambda values: None, max_bytes=8000):
    with pytest.raises(ckptool.StoppedError):
        job(ckptool.Run(state, max_bytes=max_bytes, block_bytes=4000))
    with closing(StateFile(str(state))) as file:
        values = {key: json.loads(data) for key, data in file.values.items()}
        edit(values)
        file.commit({key: json.dumps(value).encode() for key, value in values.items()}, version=3)


def save_with(folder, name):
    tensors = {key: RANDOM.normal(size=1000).astype(np.float32) for key in ("a", name, "z1", "z2")}
    return save(folder / "step-1.safetensors", tensors)


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize(
    ("name", "old_role"),
    [
        ("scaler.mean", "trainer"),
        ("camera_optimizer.pose", "optimizer"),
        ("random_state", "trainer"),
        ("amax_history", "weight"),
    ],
)
def test_a_selection_by_a_role_that_has_changed_is_refused(tmp_path, job, name, old_role):
    path = save_with(tmp_path, name)

    def run_job(run):
        return JOBS[job](path, run, role="weight", dequantize=False)

    with mock.patch.object(Checkpoint, "role_of", lambda self, asked: old_role if asked == name else "weight"):
        stop_as_version_3(run_job, tmp_path / "state")
    with pytest.raises(ckptool.StateError, match=f'another role for "{name}"'):
        run_job(ckptool.Run(tmp_path / "state", block_bytes=4000))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("optimizer.state.0.exp_avg", {"role": "weight"}),
        ("opt.state.0.exp_avg", {"role": "weight"}),
        ("amax_history", {"role": ["weight", "buffer"]}),
        ("scaler.mean", {"role": "weight", "exclude": "scaler.*"}),
        ("scaler.mean", {}),
    ],
)
def test_a_selection_that_is_still_the_same_continues(tmp_path, name, options):
    path = save_with(tmp_path, name)

    def scan(run):
        return ckptool.scan(path, run=run, dequantize=False, **options)

    stop_as_version_3(scan, tmp_path / "state")
    assert scan(ckptool.Run(tmp_path / "state", block_bytes=4000)) == scan(None)


def test_an_output_that_has_overflowed_already_is_refused(tmp_path):
    path = save_with(tmp_path, "b")

    def read(run):
        return ckptool.export(path, tmp_path / "out.safetensors", dtype="float16", dequantize=False, run=run)

    stop_as_version_3(read, tmp_path / "state", lambda values: values["export/results/0"][0].update(overflowed=1))
    with pytest.raises(ckptool.StateError, match="cannot hold"):
        read(ckptool.Run(tmp_path / "state", block_bytes=4000))
    assert not (tmp_path / "out.safetensors").exists()


def test_a_step_that_had_another_place_is_not_repeated(tmp_path):
    for step in (1, 2, 3):
        save(tmp_path / f"run/step-{step}.safetensors", {"w": np.full(1000, step, np.float32)})

    def trend(run):
        return ckptool.trend(tmp_path / "run", run=run, dequantize=False)

    stop_as_version_3(trend, tmp_path / "state", lambda values: values["steps/0"].update(position=[7], step=7))
    assert trend(ckptool.Run(tmp_path / "state", block_bytes=4000)) == trend(None)


@pytest.mark.parametrize("job", ["scan", "verify", "diff"])
def test_pickled_torchao_weights_stay_stored_although_the_job_asked_for_values(tmp_path, job):
    path, state = QuantizedCase("torchao-pickled").path, tmp_path / "state"

    def call(run):
        return JOBS[job](path, run, dequantize=True)

    with mock.patch("ckptool.assembly.quantized.step.may_be_quantized", return_value=False):  # As in version 3.
        stop_as_version_3(call, state, max_bytes=500)
    ckptool.ReaderCache.shared().clear()
    stored = JOBS[job](path, ckptool.Run(block_bytes=4000), dequantize=False)
    assert spell_out(call(ckptool.Run(state, block_bytes=4000))) == spell_out(stored)


def test_a_manifest_of_pickled_torchao_codes_holds_although_values_are_asked_for(tmp_path):
    path, manifest = QuantizedCase("torchao-pickled").path, tmp_path / "manifest"
    ckptool.verify(path, save=manifest)
    report = ckptool.verify(path, against=manifest, dequantize=True)
    assert report.exit_code == 0
    assert any(row.name.endswith(".qdata") and row.status == "ok" for row in report)
