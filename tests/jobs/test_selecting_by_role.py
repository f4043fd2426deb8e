import numpy as np
import pytest
from safetensors.numpy import load_file

import ckptool
from tests.support.cases import Case
from tests.support.files import save
from tests.support.jobs import command, in_steps, json_lines, read_bytes
from tests.support.terminal import on_terminal

LIGHTNING = Case("torch-lightning")
ROLES = LIGHTNING.facts["roles"]
MODEL = {name for name, role in ROLES.items() if role in ("weight", "buffer")}


@pytest.mark.parametrize("job", ["ls", "scan"])
def test_rows_have_roles(job):
    assert {row["name"]: row["role"] for row in json_lines(command(job, LIGHTNING.path, "--json").stdout)} == ROLES


@pytest.mark.parametrize("job", ["ls", "scan", "verify", "diff", "export", "read"])
def test_each_command_selects_by_role(tmp_path, job):
    more = {"diff": [LIGHTNING.path], "export": [tmp_path / "out.safetensors"], "read": ["*"]}.get(job, [])
    done = command(job, LIGHTNING.path, *more, "--role", "weight", "--role", "buffer", "--json")
    assert {row["name"] for row in json_lines(done.stdout)} == MODEL
    if job == "export":
        assert load_file(more[0]).keys() == MODEL


def test_a_role_that_is_unknown_or_absent_is_refused(tmp_path):
    path = save(tmp_path / "m.safetensors", {"w": [1.0]})
    assert b"Choose from weight, buffer" in command("ls", path, "--role", "wait", code=2).stderr
    assert b"--role leaves no tensor. Present: weight." in command("ls", path, "--role", "buffer", code=2).stderr


def test_a_state_belongs_to_its_roles(tmp_path):
    state = tmp_path / "state"
    with pytest.raises(ckptool.StoppedError):
        ckptool.scan(LIGHTNING.path, role="weight", run=ckptool.Run(state, max_bytes=1, block_bytes=16))
    with pytest.raises(ckptool.StateError, match="another job"):
        ckptool.scan(LIGHTNING.path, run=ckptool.Run(state, block_bytes=16))
    rows, _ = in_steps(lambda run: ckptool.scan(LIGHTNING.path, role="weight", run=run), state, block_bytes=16)
    assert rows == ckptool.scan(LIGHTNING.path, role="weight", run=ckptool.Run(block_bytes=16))


def test_a_healthy_lightning_checkpoint_passes_the_check():
    assert any(np.isinf(values).any() for values in LIGHTNING.arrays.values())
    messages = command("scan", LIGHTNING.path, "--check").stderr.decode()
    assert messages.endswith("no NaN or infinity, apart from 1 trainer scalar\n")


@pytest.mark.parametrize(
    "arrays", [{"best_loss": np.nan}, {"callbacks.losses": [np.inf, 1]}, {"scale": np.inf}, {"optimizer.v": np.inf}]
)
def test_anything_else_that_is_not_finite_is_a_finding(tmp_path, arrays):
    command("scan", save(tmp_path / "m.safetensors", arrays), "--check", code=1)


def test_the_overview_of_a_run_names_the_first_real_nan_and_the_largest_weight(tmp_path):
    for step, weights in {100: [0.5, -0.75], 200: [np.nan, 2.5]}.items():
        arrays = {"best_loss": np.inf, "optimizer.state.0.step": float(step), "w": weights}
        save(tmp_path / f"step-{step}.safetensors", arrays)
    first, second = on_terminal("scan", "step-*", cwd=tmp_path, columns=160).splitlines()[-3:-1]
    assert first.split() == ["step-100.safetensors", "0.75", "0", "0", "0"]
    assert second.split() == ["step-200.safetensors", "2.5", "1", "0", "0", "<-", "first", "NaN:", "w", "[0]"]


def test_a_lost_tensor_of_another_role_does_not_stop_a_read(tmp_path):
    save(tmp_path / "a.safetensors", {"w": np.float32([1, 2])})
    index = '{"weight_map": {"w": "a.safetensors", "optimizer.m": "b.safetensors"}}'
    (tmp_path / "model.safetensors.index.json").write_text(index)
    assert read_bytes(tmp_path, "*", role="weight") == np.float32([1, 2]).tobytes()
    with pytest.raises(ckptool.MissingError):
        read_bytes(tmp_path, "*", role="optimizer")


def test_a_role_may_be_in_the_plural():
    assert {row.name for row in ckptool.ls(LIGHTNING.path, role=["weights", "Buffers"])} == MODEL
