"""`trend` over the steps that are there."""

import csv
import io
import shutil

import numpy as np
import pytest

import ckptool
from tests.support.files import save
from tests.support.jobs import command, in_steps, json_lines
from tests.support.runs import SICK, make_weights, save_diverging_run, save_lightning, save_step
from tests.support.servers import FileServer
from tests.support.terminal import on_terminal


@pytest.fixture
def run(tmp_path):
    return save_diverging_run(tmp_path / "run")


def list_steps(rows):
    return list(dict.fromkeys(row.step for row in rows))


def test_the_figures_are_those_of_the_arrays(run):
    rows = [row for row in ckptool.trend(run) if row.step == 15]
    before, now = make_weights(10), make_weights(15, 3)
    assert {row.name for row in rows} == now.keys()
    for row in rows:
        assert row.l2 == pytest.approx(np.linalg.norm(now[row.name]))
        assert row.abs_max == np.abs(now[row.name]).max()
        assert row.growth == pytest.approx(np.linalg.norm(now[row.name]) / np.linalg.norm(before[row.name]))


def test_only_the_sick_tensor_has_alerts(run):
    alerts = [(row.step, row.name, row.alert) for row in ckptool.trend(run) if row.alert]
    assert alerts == [(15, SICK, "growth"), (20, SICK, "growth"), (25, SICK, "growth"), (30, SICK, "nonfinite")]


def test_a_slow_rise_is_marked_from_the_step_at_which_it_began(tmp_path):
    for step in range(5, 100, 5):
        save_step(tmp_path, step, 1.08 ** max(0, step // 5 - 5))
    assert [row.step for row in ckptool.trend(tmp_path) if row.alert] == list(range(30, 100, 5))


def test_a_folder_a_pattern_and_a_list_mean_the_same_steps(run):
    save(run / "checkpoint-5" / "optimizer.safetensors", {"state.0.exp_avg": np.ones(3)})
    (run / "logs").mkdir()
    for argument in (run, f"{run}/checkpoint-*", f"{run}/*/model.safetensors", sorted(run.glob("checkpoint-*"))):
        assert list_steps(ckptool.trend(argument)) == [5, 10, 15, 20, 25, 30]
    save(run / "model.safetensors", make_weights(30))
    assert list_steps(ckptool.trend(run)) == [5, 10, 15, 20, 25, 30, None]


@pytest.mark.parametrize(("last", "steps"), [(100, [20, 100]), (130, [20, 100, 130])])
def test_a_last_checkpoint_counts_if_its_step_is_new(tmp_path, last, steps):
    folder = tmp_path / "lightning_logs/version_0/checkpoints"
    for name, step in (("epoch=0-step=20", 20), ("epoch=4-step=100", 100), ("last", last)):
        save_lightning(folder / f"{name}.ckpt", step)
    assert [row.step for row in ckptool.trend(tmp_path, f"*{SICK}")] == steps


def test_two_runs_are_not_compared_with_each_other(tmp_path):
    for step in (10, 20, 30):
        save_step(tmp_path / "small", step)
        save_step(tmp_path / "wide", step + 30, factor=100)
    rows = ckptool.trend(tmp_path, SICK)
    assert [row.step for row in rows if row.growth is None] == [10, 40]
    assert not any(row.alert for row in rows)


def test_checkpoints_without_steps_keep_the_order_of_the_arguments(tmp_path):
    paths = [save(tmp_path / name, {"w": np.full(4, value)}) for name, value in (("old", 1.0), ("new", 1.25))]
    assert [(row.step, row.growth) for row in ckptool.trend(paths)] == [(None, None), (None, 1.25)]


def test_recorded_steps_order_checkpoints_whose_names_have_none(tmp_path):
    for name, step in (("a", 30), ("b", 10), ("c", 20)):
        save_lightning(tmp_path / f"{name}.ckpt", step)
    assert [row.step for row in ckptool.trend(tmp_path, f"*{SICK}") if row.growth] == [20, 30]


def test_weights_and_buffers_are_followed_unless_a_role_is_given(tmp_path):
    others = {"bn.running_mean": np.ones(2), "optimizer.m": np.full(2, np.nan), "attn.mask": np.array([0, -np.inf])}
    for step in (1, 2):
        save_step(tmp_path, step, **others)
    rows = ckptool.trend(tmp_path, exclude="model.*")
    assert {(row.name, row.alert) for row in rows} == {("bn.running_mean", None), ("attn.mask", None)}
    assert {(row.name, row.alert) for row in ckptool.trend(tmp_path, role="optimizer")} == {
        ("optimizer.m", "nonfinite")
    }


def test_optimizer_files_are_followed_when_they_are_named(run):
    paths = [save(run / f"checkpoint-{step}/optimizer.safetensors", {"state.0.exp_avg": [1.0]}) for step in (5, 10)]
    for argument in (paths, f"{run}/checkpoint-*/optimizer.safetensors"):
        assert [(row.step, row.growth) for row in ckptool.trend(argument, role="optimizer")] == [(5, None), (10, 1)]


def test_steps_at_urls_give_the_local_figures(run):
    with FileServer(run) as server:
        rows = ckptool.trend([f"{server.url}/checkpoint-{step}/model.safetensors" for step in (15, 5, 10)])
    local_rows = [row for row in ckptool.trend(run) if row.step <= 15]
    assert [(row.step, row.l2, row.alert) for row in rows] == [(row.step, row.l2, row.alert) for row in local_rows]


def test_a_damaged_step_is_an_error_and_the_others_are_compared(run):
    (run / "checkpoint-20/model.safetensors").write_bytes(b"\xff" * 20)
    rows = json_lines(command("trend", run, "--json", "--check", "--select", SICK, code=2).stdout)
    assert [row["step"] for row in rows if "error" in row] == [20]
    assert rows[4]["growth"] == pytest.approx(9, rel=0.01)
    assert "1 of 6 steps could not be examined" in ckptool.trend(run).verdict
    on_terminal("trend", run, code=2)


def test_a_name_that_means_nothing_is_refused(run):
    for argument in (run / "nowhere", [run / "checkpoint-5", run / "nowhere"]):
        with pytest.raises(ckptool.NotFoundError):
            ckptool.trend(argument)


def test_a_stopped_job_gives_the_report_of_an_unbroken_one(run, tmp_path):
    rows, runs = in_steps(lambda options: ckptool.trend(run, run=options), tmp_path / "state", block_bytes=512)
    assert runs > 6
    assert rows == ckptool.trend(run, run=ckptool.Run(block_bytes=512))
    assert not (tmp_path / "state").exists()


def test_a_state_keeps_deleted_steps_and_rereads_rewritten_ones(run, tmp_path):
    with pytest.raises(ckptool.StoppedError):
        ckptool.trend(run, SICK, run=ckptool.Run(tmp_path / "state", max_bytes=3000))
    shutil.rmtree(run / "checkpoint-5")
    save_step(run, 10, factor=0.5)
    rows = ckptool.trend(run, SICK, run=ckptool.Run(tmp_path / "state"))
    assert list_steps(rows) == [5, 10, 15, 20, 25, 30]
    assert rows[1].l2 == pytest.approx(np.linalg.norm(make_weights(10, 0.5)[SICK]))


def test_the_terminal_ends_with_the_verdict_and_fits_80_columns(run):
    lines = on_terminal("trend", run, columns=80).splitlines()
    assert max(map(len, lines)) <= 80
    assert [line.split()[0] for line in lines[1:7]] == ["5", "10", "15", "20", "25", "30"]
    assert any("▁▁▃▆█!" in line for line in lines)
    assert (
        "\n".join(lines).replace("\n  ", " ").endswith(f"began at step 15, in {SICK}. First NaN at step 30, in {SICK}")
    )


def test_check_passes_a_healthy_run_and_fails_a_diverging_one(run):
    assert b"No alert in 2 steps" in command("trend", run / "checkpoint-5", run / "checkpoint-10", "--check").stderr
    done = command("trend", run, "--check", code=1)
    fields = [line.split("\t") for line in done.stdout.decode().splitlines()]
    assert [(line[1], *line[5:]) for line in fields[1:3]] == [("10", "-", "-"), ("15", "growth", SICK)]
    assert f"Growth began at step 15, in {SICK}" in done.stderr.decode()


def test_csv_has_the_rows_of_json(run):
    objects = json_lines(command("trend", run, "--json").stdout)
    lines = list(csv.DictReader(io.StringIO(command("trend", run, "--csv").stdout.decode())))
    assert lines == [{key: "" if value is None else str(value) for key, value in row.items()} for row in objects]


def test_a_plot_takes_any_name_and_never_replaces_an_input(run, tmp_path):
    for step in (5, 10):
        save_step(run, step, **{r"$\bad{$": np.full(2, 1e30 ** (step / 5))})
    ckptool.trend(run, output=tmp_path / "run.png")
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")
    (tmp_path / "link.png").symlink_to(run / "checkpoint-10/model.safetensors")
    for name in ("link.png", "run.pdf", "nowhere/run.png"):
        with pytest.raises(ckptool.UsageError):
            ckptool.trend(run, output=tmp_path / name)


def test_open_checkpoints_and_arrays_in_memory_are_steps_in_their_order(run):
    rows = ckptool.trend([ckptool.open(run / "checkpoint-5"), run / "checkpoint-10", make_weights(15, 3)], SICK)
    assert [(row.step, row.alert) for row in rows] == [(5, None), (10, None), (None, "growth")]
    with pytest.raises(ckptool.UsageError):
        ckptool.trend(make_weights(1), follow=True)


@pytest.mark.parametrize(
    ("name", "steps"),
    [
        ("model.ckpt-{}.safetensors", [9, 10, 100]),
        ("{}/params/model.safetensors", [9, 10, 100]),
        ("resnet50_epoch{}.safetensors", [0, 9, 10]),
        ("iter_{:07}/model.safetensors", [9, 10, 100]),
        ("llama-7b-lr3e-4/step_{}.safetensors", [9, 10, 100]),
        ("weights.{:02}-0.53.safetensors", [1, 2, 10]),
        ("s{}/model.safetensors", [9, 10, 100]),
        ("run-2024-05-01_{}.safetensors", [9, 10, 100]),
    ],
)
def test_steps_are_found_under_the_names_that_trainers_use(tmp_path, name, steps):
    for step in steps:
        save(tmp_path / name.format(step), make_weights(step))
    rows = ckptool.trend(tmp_path, SICK)
    assert [(row.step, row.growth is None) for row in rows] == [(step, step == steps[0]) for step in steps]


def test_the_run_of_a_named_lightning_logger_is_found(tmp_path):
    for step in (10, 20):
        save_lightning(tmp_path / f"logs/mnist/version_0/checkpoints/epoch=0-step={step}.ckpt", step)
    assert list_steps(ckptool.trend(tmp_path)) == [10, 20]


def test_the_ranks_of_each_step_are_joined(tmp_path):
    for folder, name in (("a", "step-{0}/rank{1}.safetensors"), ("b", "step{0}_rank{1}.safetensors")):
        for step in (1, 2):
            for rank in (0, 1):
                save(tmp_path / folder / name.format(step, rank), {"w": np.full(2, float(step))})
        rows = ckptool.trend(tmp_path / folder, join={"w": 0})
        assert [(row.step, row.l2, row.growth) for row in rows] == [(1, 2, None), (2, 4, 2)]


@pytest.mark.parametrize("names", [["step-*.tar"], ["step-1.tar", "step-2.tar"]])
def test_the_ranks_in_the_archive_of_each_step_are_joined(tmp_path, names):
    for step in (1, 2):
        for rank in (0, 1):
            save(tmp_path / "unpacked" / f"rank{rank}.safetensors", {"w": np.full(2, float(step))})
        shutil.make_archive(tmp_path / f"step-{step}", "tar", tmp_path / "unpacked")
    rows = ckptool.trend([tmp_path / name for name in names], join={"w": 0})
    assert [(row.step, row.l2) for row in rows] == [(1, 2), (2, 4)]
