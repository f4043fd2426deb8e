"""`trend` with the trainer's log, and with the model that a run started from."""

import json
import math
import shutil

import numpy as np
import pytest

import ckptool
from ckptool.storage.files import File
from tests.support import pickles
from tests.support.cases import FIXTURES
from tests.support.files import save
from tests.support.jobs import command, in_steps, json_lines
from tests.support.runs import SICK, make_weights, save_diverging_run, save_step
from tests.support.servers import FileServer
from tests.support.terminal import on_terminal

STEPS = np.arange(1, 201)
NOISE = np.random.default_rng(0).normal(size=200)
FALLING = 2.5 + 2 * np.exp(-STEPS / 20) + 0.05 * NOISE
WRECKED = FALLING + 1.6 * (STEPS >= 130)


def make_history(losses, **others):
    figures = {"loss": losses, "grad_norm": 1 + np.arange(len(losses)) / 1000, "learning_rate": 1e-3} | others
    columns = {key: np.broadcast_to(values, len(losses)).tolist() for key, values in figures.items()}
    return [{key: values[at] for key, values in columns.items()} | {"step": at + 1} for at in range(len(losses))]


def write_state(folder, step, history, **options):
    state = {"global_step": step, "log_history": [record for record in history if record["step"] <= step]}
    state["stateful_callbacks"] = {"TrainerControl": {"args": {}}}
    (folder / "trainer_state.json").write_text(json.dumps(state, **{"indent": 2, "sort_keys": True} | options))


def save_run(folder, losses, every=40, **others):
    history = make_history(losses, **others)
    for step in range(every, len(losses) + 1, every):
        save(folder / f"checkpoint-{step}/model.safetensors", make_weights(step / every))
        write_state(folder / f"checkpoint-{step}", step, history)
    return folder


def list_loss_alerts(rows):
    return [row.step for row in rows if row.alert == "loss" and row.name is None]


def test_rows_have_what_was_logged_last(tmp_path):
    rows = ckptool.trend(save_run(tmp_path, FALLING), SICK)
    expected = [(FALLING[step - 1], 1 + (step - 1) / 1000, 1e-3) for step in range(40, 201, 40)]
    assert [(row.loss, row.grad_norm, row.learning_rate) for row in rows] == expected
    assert rows.verdict.endswith("The loss shows no lasting rise")


@pytest.mark.parametrize(("step", "exit_code"), [(120, 0), (200, 2)])
def test_a_cut_log_fails_a_check_unless_a_later_one_has_its_losses(tmp_path, step, exit_code):
    log = save_run(tmp_path, FALLING) / f"checkpoint-{step}/trainer_state.json"
    log.write_bytes(log.read_bytes()[:500])
    report = ckptool.trend(tmp_path, check=True)
    assert report.exit_code == exit_code
    assert report.verdict.endswith("The log of step 200 could not be read") == (step == 200)
    assert any(str(log) in note for note in report.notes)


def test_a_loss_that_stays_up_fails_in_every_form(tmp_path):
    run = save_run(tmp_path / "run", WRECKED)
    report = ckptool.trend(run, check=True, output=tmp_path / "run.png")
    assert (list_loss_alerts(report), report.exit_code) == ([160, 200], 1)
    assert report.verdict.startswith("The loss rose at step 130 and stayed up, from 2.")
    assert list_loss_alerts(ckptool.trend(run / "checkpoint-200")) == [200]
    assert list_loss_alerts(ckptool.trend(run, follow=True, check=True)) == [160]
    assert in_steps(lambda options: ckptool.trend(run, run=options), tmp_path / "state", block_bytes=512)[
        0
    ].verdict == (report.verdict)
    assert command("trend", run).stdout.decode().splitlines()[-1].split("\t")[5:] == ["loss", "-"]
    lines = on_terminal("trend", run, columns=80).splitlines()
    assert max(map(len, lines)) <= 80
    assert lines[5].split()[4:] == [f"{WRECKED[-1]:.4g}", "1.199", "0.001", "loss", "up"]
    with FileServer(run) as server:
        urls = [f"{server.url}/checkpoint-{step}/model.safetensors" for step in (120, 200)]
        assert list_loss_alerts(ckptool.trend(urls)) == [200]


def test_only_the_wrecked_one_of_several_runs_is_named(tmp_path):
    save_run(tmp_path / "a", FALLING)
    save_run(tmp_path / "b", WRECKED)
    assert ckptool.trend(tmp_path).verdict == f"Alerts in 1 of 2 runs, first in {tmp_path.as_posix()}/b/checkpoint-*"


COSINE = (1 + np.cos(np.pi * (STEPS % 70) / 70)) / 2


@pytest.mark.parametrize(
    ("losses", "others"),
    [
        pytest.param(2 + 0.6 * NOISE, {}, id="noisy"),
        pytest.param(np.exp(NOISE), {}, id="skewed"),
        pytest.param(FALLING + 4 * (STEPS >= 115) * np.exp(-abs(STEPS - 115) / 5), {}, id="spike"),
        pytest.param(0.3 * NOISE - 0.1, {}, id="negative"),
        pytest.param(np.maximum(0, STEPS - 10) * 2e-4, {}, id="policy"),
        pytest.param(np.round(0.7 * np.exp(-STEPS / 10), 4), {}, id="memorised"),
        pytest.param(2 * 0.6 ** (STEPS // 70) * (1 + STEPS % 70 / 600 + 0.02 * NOISE), {}, id="epochs"),
        pytest.param(1 + COSINE * (1 - STEPS / 400) + 0.02 * NOISE, {"learning_rate": 1e-3 * COSINE}, id="restarts"),
        pytest.param(np.where(STEPS > 1, FALLING, 0), {}, id="opening zero"),
        pytest.param(np.where(STEPS < 100, 2 - STEPS / 50.5, 0), {"grad_norm": None}, id="down to zero"),
        pytest.param(np.where(STEPS % 40, FALLING, np.nan), {}, id="skipped batches"),
    ],
)
def test_a_healthy_loss_has_no_alert_at_any_save(tmp_path, losses, others):
    for checkpoint in save_run(tmp_path, losses, **others).iterdir():
        assert ckptool.trend(checkpoint, check=True).exit_code == 0, checkpoint.name


@pytest.mark.parametrize(
    "losses",
    [np.where(STEPS > 1, 4.1, 2.5) + 0.1 * NOISE, 2.5 + STEPS / 125 + 0.1 * NOISE, WRECKED - 6, WRECKED**4 / 1e4],
    ids=["from the start", "slowly", "negative", "small"],
)
def test_other_rises_are_found(tmp_path, losses):
    assert list_loss_alerts(ckptool.trend(save_run(tmp_path, losses)))[-1:] == [200]


@pytest.mark.parametrize(
    "losses",
    [
        [2.5, 4.0, 4.1],
        [2.5, 3.0, 3.6, 4.1],
        [2.6, 2.5, 2.45, 2.4, 4.0, 4.1],
        [2.5, 2.4, 2.3, math.nan],
        2.5 * 1.5 ** np.arange(12),
        np.where(STEPS < 192, FALLING, 4.1),
        np.where(STEPS < 100, FALLING, 2.5 + np.exp(1.5 + NOISE)),
    ],
    ids=["three", "four", "six", "nan", "exploding", "late", "wild"],
)
def test_a_wreck_is_found_in_a_short_log_and_however_wild_or_late(tmp_path, losses):
    assert list_loss_alerts(ckptool.trend(save_run(tmp_path, losses, every=len(losses)))) == [len(losses)]


@pytest.mark.parametrize("start", [[4.42, 5.0], [4.42, 5.0, 4.7]])
def test_a_wreck_in_the_first_steps_is_not_excused_by_its_own_swings(tmp_path, start):
    """The losses are those of SmolLM2-135M at a learning rate of 0.02."""
    losses = [*start, 13.93, 15.04, 23.58, 12.89, 16.68, 24.2, 15.18, 11.67, 11.21, 11.81, 10.19]
    losses += [9.47, 9.99, 10.13, 8.95, 9.92, 8.06, 8.58, 7.83, 7.93, 7.48, 7.41]
    rates = np.interp(range(len(losses)), [0, 3, len(losses)], [0, 0.02, 0])
    report = ckptool.trend(save_run(tmp_path, losses, every=len(losses), learning_rate=rates), check=True)
    assert report.exit_code == 1
    assert report.verdict.startswith(f"The loss rose at step {len(start) + 1} ")


def test_a_wave_that_the_loss_has_come_back_from_before_is_no_rise(tmp_path):
    losses = 2.5 + 0.5 * np.sin(STEPS / 8) + 0.02 * NOISE
    for end in range(88, 201, 8):
        assert not list_loss_alerts(ckptool.trend(save_run(tmp_path / str(end), losses[:end], every=end))), end


def test_a_last_loss_that_is_far_too_high_is_mentioned(tmp_path):
    report = ckptool.trend(save_run(tmp_path, np.append(FALLING[:-1], 9)), check=True)
    assert report.exit_code == 0
    assert report.verdict.endswith("The last loss is 9: it is too early to tell if that lasts")


def test_steps_with_no_log_get_their_part_of_a_later_one(tmp_path):
    expected = ckptool.trend(save_run(tmp_path, WRECKED))
    for step in (40, 120, 160):
        (tmp_path / f"checkpoint-{step}/trainer_state.json").unlink()
    assert ckptool.trend(tmp_path) == expected


def test_steps_may_be_floats_out_of_order_or_logged_again(tmp_path):
    history = [record | {"step": float(record["step"])} for record in make_history(FALLING)]
    write_state(save_run(tmp_path, FALLING, every=200) / "checkpoint-200", 200, make_history(WRECKED) + history[::-1])
    assert [(row.loss, row.alert) for row in ckptool.trend(tmp_path, SICK)] == [(FALLING[-1], None)]


@pytest.mark.parametrize("key", ["val_loss", "callbacks"])
def test_overfitting_is_no_wreck(tmp_path, key):
    for step, loss in enumerate([1.0, 0.6, 0.5, 0.5, 0.9, 1.0, 1.0, 1.1], 1):
        value = loss if key == "val_loss" else {"ModelCheckpoint": {"monitor": "val/loss", "current_score": loss}}
        pickles.save(tmp_path / f"step-{step}.pt", {"model": {"w": pickles.tensor(np.ones(2))}, key: value})
    assert "There was no loss to go by" in ckptool.trend(tmp_path).verdict


@pytest.mark.parametrize(("loss", "grad_norm"), [(math.nan, math.nan), (0.0, math.nan), (0.0, None), (0.0, 1.0)])
def test_a_loss_of_nan_is_found_however_it_was_logged(tmp_path, loss, grad_norm):
    run = save_run(tmp_path, np.where(STEPS < 150, FALLING, loss), grad_norm=np.where(STEPS < 150, 1.0, grad_norm))
    done = command("trend", run, "--json", "--check", code=1)
    assert [row["loss"] for row in json_lines(done.stdout) if row["alert"]] == ["NaN", "NaN"]
    assert b"not been finite since step 150" in done.stderr


def test_a_checkpoint_may_record_its_own_loss(tmp_path):
    losses = [2.6, 2.5, 2.5, 2.4, 4.1, 4.0, 4.1]
    for step, loss in enumerate(losses, 1):
        pickles.save(
            tmp_path / f"step-{step}.pt", {"model": {"w": pickles.tensor(np.ones(2))}, "loss": loss, "lr": 0.1}
        )
    rows = ckptool.trend(tmp_path)
    assert [(row.loss, row.learning_rate) for row in rows if row.name] == [(loss, 0.1) for loss in losses]
    assert list_loss_alerts(rows) == [5, 6, 7]


def test_files_that_share_a_log_each_get_their_part(tmp_path):
    write_state(tmp_path, 200, make_history(FALLING))
    for step in (50, 100):
        save(tmp_path / f"step-{step}.safetensors", make_weights(1))
    assert [row.loss for row in ckptool.trend(tmp_path, SICK)] == [FALLING[49], FALLING[99]]


@pytest.mark.parametrize(
    "text", [None, "{", "[]", '{"log_history": [7]}', '{"log_history": [{"loss": [], "step": 1}]}']
)
def test_no_alert_says_if_there_was_no_loss(tmp_path, text):
    for step in (1, 2):
        save_step(tmp_path, step)
        if text:
            (tmp_path / f"checkpoint-{step}/trainer_state.json").write_text(text)
    assert "There was no loss to go by" in ckptool.trend(tmp_path).verdict


@pytest.mark.parametrize("layout", ["trainer", "compact", "crlf", "utf-16", "nested"])
def test_a_long_log_is_read_only_in_part_and_in_any_layout(tmp_path, monkeypatch, layout):
    losses = np.where(np.arange(30_000) < 24_000, 2.0, 4.0) + np.resize(NOISE, 30_000) / 20
    history = make_history(losses, grad_norm=np.resize([1, math.nan, math.inf], 30_000))
    if layout == "nested":
        history = [record | {"note": "}{", "scores": {"a": 1}} for record in history]
    steps = (20_000, 20_001, 22_000, 30_000)
    for step in steps:
        folder = tmp_path / f"checkpoint-{step}"
        save(folder / "model.safetensors", make_weights(1))
        write_state(folder, step, history, **{"indent": None, "separators": ",:"} if layout == "compact" else {})
        path = folder / "trainer_state.json"
        text = path.read_text().replace("\n", "\r\n" if layout == "crlf" else "\n")
        path.write_bytes(text.encode({"utf-16": "utf-16", "crlf": "utf-8-sig"}.get(layout, "utf-8")))
    sizes = []
    read = File.read
    monkeypatch.setattr(File, "read", lambda file, offset, size: sizes.append(size) or read(file, offset, size))
    rows = ckptool.trend(tmp_path, SICK)
    assert [row.loss for row in rows if row.name] == [losses[step - 1] for step in steps]
    assert list_loss_alerts(rows) == [30_000]
    if layout in ("trainer", "crlf"):
        assert 0 < sum(sizes) < path.stat().st_size


def save_recorded_run(folder, name, steps):
    """Checkpoints with the norms and the log of a real run, which `fixtures/writers/runs.py` has kept."""
    with np.load(FIXTURES / "runs" / f"{name}.npz") as file:
        run = dict(file)
    keys = ("loss", "grad_norm", "learning_rate")
    history = [dict(zip(keys, figures, strict=True), step=int(step)) for step, *figures in run["log"].tolist()]
    for step in steps:
        tensors = zip(run["names"].tolist(), run["norms"][step] / run["elements"] ** 0.5, run["is_matrix"], strict=True)
        weights = {name: np.full((2, 2) if is_matrix else 4, rms) for name, rms, is_matrix in tensors}
        save(folder / f"checkpoint-{step}/model.safetensors", weights)
        write_state(folder / f"checkpoint-{step}", step, history)
    return folder


@pytest.mark.parametrize("name", ["gpt2", "llama", "lora", "restarts"])
def test_real_healthy_runs_pass_at_every_save(tmp_path, name):
    run = save_recorded_run(tmp_path, f"healthy-{name}", range(10, 101, 10))
    for count in range(1, 11):
        assert ckptool.trend([run / f"checkpoint-{10 * (n + 1)}" for n in range(count)], check=True).exit_code == 0


@pytest.mark.parametrize("name", ["wrecked-gpt2", "wrecked-llama"])
@pytest.mark.parametrize("steps", [[100], [25, 50, 75, 100]])
def test_real_runs_that_the_learning_rate_wrecked_from_the_start_fail(tmp_path, name, steps):
    assert list_loss_alerts(ckptool.trend(save_recorded_run(tmp_path, name, steps)))[-1:] == [100]


def test_the_real_trainer_logs_zero_for_nan(tmp_path):
    report = ckptool.trend(save_recorded_run(tmp_path, "diverging-nan", [10, 30]))
    assert report.verdict.startswith("The loss has not been finite since step 16. First NaN at step 30")


@pytest.mark.parametrize(("after", "has_alert"), [(0, False), (0.3, True)])
def test_a_leap_of_all_weights_is_forgiven_once_the_loss_is_back(tmp_path, after, has_alert):
    history = make_history(FALLING + after * (STEPS > 110))
    for step in range(20, 201, 20):
        weights = {name: values * (4 if step > 110 else 1) for name, values in make_weights(1).items()}
        save(tmp_path / f"checkpoint-{step}/model.safetensors", weights)
        write_state(tmp_path / f"checkpoint-{step}", step, history)
    assert any(row.alert for row in ckptool.trend(tmp_path)) == has_alert


def test_no_growth_is_given_for_what_is_left_after_a_nan(tmp_path):
    save_step(tmp_path, 10)
    weights = {name: 100 * values for name, values in make_weights(20).items()}
    weights[SICK][0, 0] = np.nan
    save(tmp_path / "checkpoint-11/model.safetensors", weights)
    assert [(row.name, row.growth) for row in ckptool.trend(tmp_path) if row.alert] == [(SICK, None)]
    assert command("trend", tmp_path).stdout.decode().splitlines()[-1].split("\t")[4:6] == ["-", "nonfinite"]


@pytest.mark.parametrize("prefix", ["model.", "", "module.backbone."])
@pytest.mark.parametrize("select", [(), SICK])
def test_the_base_is_step_zero_under_any_prefix(tmp_path, prefix, select):
    weights = {prefix + name.removeprefix("model."): values for name, values in make_weights(0).items()}
    base = save(tmp_path / "base.safetensors", weights | {"pooler.weight": np.ones(3)})
    save_step(tmp_path / "run", 10, factor=50)
    rows = ckptool.trend(tmp_path / "run", select, base=base)
    assert {row.name for row in rows if row.step == 0} == {row.name for row in rows if row.step == 10}
    assert [(row.step, row.name, round(row.growth)) for row in rows if row.alert] == [(10, SICK, 50)]


def test_the_base_may_be_arrays_or_that_of_an_adapter_but_not_another_model(tmp_path):
    for step in (10, 20):
        save(tmp_path / f"checkpoint-{step}/adapter.safetensors", {"q.lora_B.weight": np.full((4, 2), step / 1e3)})
    report = ckptool.trend(tmp_path, base=make_weights(0), check=True)
    assert (list(dict.fromkeys(row.step for row in report)), report.exit_code) == ([0, 10, 20], 0)
    with pytest.raises(ckptool.UsageError, match="has no tensor of"):
        ckptool.trend(make_weights(1), base={"other": np.ones(2)})


def test_a_state_pins_the_base(tmp_path):
    run = save_diverging_run(tmp_path / "run")
    base = save(tmp_path / "base.safetensors", make_weights(0))
    rows, _ = in_steps(lambda options: ckptool.trend(run, base=base, run=options), tmp_path / "a", block_bytes=512)
    assert rows == ckptool.trend(run, base=base, run=ckptool.Run(block_bytes=512))
    followed = ckptool.trend(run, base=base, follow=True, check=True, run=ckptool.Run(tmp_path / "b"))
    assert list(dict.fromkeys(row.step for row in followed)) == [0, 5, 10, 15]
    shutil.copy(run / "checkpoint-5/model.safetensors", base)
    for other in (base, None):
        with pytest.raises(ckptool.StateError):
            ckptool.trend(run, base=other, run=ckptool.Run(tmp_path / "b"))


def test_the_repr_of_a_step_is_one_line(tmp_path):
    steps = []
    ckptool.trend(save_run(tmp_path, WRECKED), SICK, on_step=steps.append)
    assert repr(steps[-1]) == "<TrendStep of 2 rows, with 1 alert: step 200>"
