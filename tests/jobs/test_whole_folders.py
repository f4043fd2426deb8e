"""`verify` of all that a folder holds, and `info` of several checkpoints."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

import ckptool
from tests.support import pickles
from tests.support.cases import FIXTURES
from tests.support.files import save
from tests.support.jobs import command, in_steps, json_lines
from tests.support.terminal import on_terminal

WEIGHT = np.ones(8, np.float32)


def save_step(step, run="run"):
    """A step as the Trainer saves it, with two shards."""
    folder = Path(run, f"checkpoint-{step}")
    shards = {name: f"model-0000{number}-of-00002.safetensors" for number, name in ((1, "a.weight"), (2, "b.weight"))}
    for name, shard in shards.items():
        save(folder / shard, {name: WEIGHT})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    state = {0: {"exp_avg": pickles.tensor(np.ones(16)), "exp_avg_sq": pickles.tensor(np.ones(16))}}
    pickles.save(folder / "optimizer.pt", {"state": state, "param_groups": [{"params": [0]}]})
    pickles.save(folder / "rng_state.pth", {"cpu": pickles.tensor(np.ones(16))})
    pickles.save(folder / "scheduler.pt", {"last_epoch": step})
    pickles.save(folder / "training_args.bin", pickles.Call("transformers.TrainingArguments"))
    (folder / "config.json").write_text('{"model_type": "llama"}')
    (folder / "trainer_state.json").write_text(json.dumps({"global_step": step}))
    return folder


@pytest.fixture(autouse=True)
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for step in (5, 10, 15):
        save_step(step)
    return Path("run")


def cut(path, share=0.5):
    data = Path(path).read_bytes()
    Path(path).write_bytes(data[: int(len(data) * share)])


def copy_fixture(name):
    return Path(shutil.copytree(FIXTURES / "checkpoints" / name, name))


@pytest.mark.parametrize("name", ["run", "run/", "run/*", "."])
def test_a_healthy_run_passes_with_each_file_once_and_no_note(run, name):
    (run / "last").symlink_to("checkpoint-15")
    (run / "results.json").write_text("{}\n{}\n")
    (run / "faiss.index").write_bytes(b"IxF2" + bytes(range(99)))
    report = ckptool.verify(name)
    assert (report.exit_code, report.notes, len(report)) == (0, [], 3 * 5)
    assert report.verdict.endswith("in 18 files")


@pytest.mark.parametrize("share", [0, 0.5])
@pytest.mark.parametrize("name", ["run", "run/checkpoint-5", "run/checkpoint-*"])
@pytest.mark.parametrize(
    "file", ["optimizer.pt", "rng_state.pth", "scheduler.pt", "training_args.bin", "trainer_state.json", "config.json"]
)
def test_any_cut_file_is_damage(run, name, file, share):
    cut(run / "checkpoint-5" / file, share)
    report = ckptool.verify(name)
    assert report.exit_code == 1
    assert {Path(error.path).name for error in report.errors} == {file}


@pytest.mark.parametrize(
    "pattern",
    [
        "checkpoint-5/model-00002*",
        "checkpoint-5/model*",
        "checkpoint-15/*",
        "checkpoint-15/optimizer.pt",
        "checkpoint-15/trainer_state.json",
        "checkpoint-15/config.json",
    ],
)
def test_what_a_step_lacks_is_missing(run, pattern):
    for path in run.glob(pattern):
        path.unlink()
    report = ckptool.verify(run)
    assert (report.exit_code, {row.status for row in report if row.error}) == (1, {"missing"})


def test_a_named_step_without_its_model_is_damaged(run):
    for path in run.glob("checkpoint-5/model*"):
        path.unlink()
    assert ckptool.verify(run / "checkpoint-5").exit_code == 1
    assert ckptool.verify("run/*").exit_code == 1


@pytest.mark.parametrize(("name", "exit_code"), [("final", 1), ("final_model", 1), ("final_eval", 0)])
def test_a_final_save_without_its_model_is_damaged(run, name, exit_code):
    (run / name).mkdir()
    shutil.copy(run / "checkpoint-5/config.json", run / name)
    assert ckptool.verify(run).exit_code == exit_code


def test_old_steps_may_have_lost_their_optimizer_state(run):
    for step in (5, 10):
        (run / f"checkpoint-{step}/optimizer.pt").unlink()
    assert ckptool.verify(run).exit_code == 0


@pytest.mark.parametrize("has_final_model", [False, True])
def test_a_pointer_to_a_missing_step_is_damage(run, has_final_model):
    if has_final_model:
        save(run / "model.safetensors", {"a.weight": WEIGHT})
    (run / "latest").write_text("checkpoint-20")
    report = ckptool.verify(run)
    assert (report.exit_code, [error.path for error in report.errors]) == (1, ["run/latest"])


def test_a_pointer_that_was_uploaded_with_a_finished_model_is_no_damage(run):
    (run / "checkpoint-5/latest").write_text("global_step5")
    assert ckptool.verify(run / "checkpoint-5").exit_code == 1
    assert ckptool.verify((run / "checkpoint-5").rename("model")).exit_code == 0


def test_a_save_under_a_temporary_name_is_passed_over_and_the_verdict_says_so(run):
    cut(save_step(20).rename(run / "tmp-checkpoint-20") / "optimizer.pt")
    (run / "notes.tmp").touch()
    report = ckptool.verify(run)
    assert report.exit_code == 0
    assert report.verdict.endswith("Not examined, since unfinished: run/tmp-checkpoint-20")


def test_a_file_that_was_not_copied_to_its_end_is_missing(run):
    (run / "checkpoint-5/optimizer.pt").rename(run / "checkpoint-5/optimizer.pt.part")
    assert ckptool.verify(run).exit_code == 1


@pytest.mark.parametrize(
    ("fixture", "file"),
    [
        ("diffusers-pipeline", "unet/diffusion_pytorch_model.other.safetensors"),
        ("safetensors-sharded", "consolidated.safetensors"),
        ("safetensors-sharded", "2_Dense/model.safetensors"),
        ("safetensors-sharded", "a/b/c/d/extra.safetensors"),
        ("dcp-tiny", "extra.safetensors"),
    ],
)
def test_copies_and_parts_in_subfolders_are_examined(fixture, file):
    folder = copy_fixture(fixture)
    save(folder / file, {"w": WEIGHT})
    assert ckptool.verify(folder).exit_code == 0
    cut(folder / file, 0.9)
    assert ckptool.verify(folder).exit_code == 1


def test_the_settings_of_a_part_without_weights_are_examined():
    folder = copy_fixture("diffusers-pipeline")
    cut(folder / "scheduler/scheduler_config.json")
    assert ckptool.verify(folder).exit_code == 1


def test_a_gap_among_ranks_that_are_not_joined_is_missing():
    for rank in range(3):
        Path(f"iter_0000100/mp_rank_0{rank}").mkdir(parents=True)
        pickles.save(f"iter_0000100/mp_rank_0{rank}/model_optim_rng.pt", {"w": pickles.tensor(WEIGHT)})
    assert ckptool.verify("iter_0000100").exit_code == 0
    shutil.rmtree("iter_0000100/mp_rank_01")
    assert [error.path for error in ckptool.verify("iter_0000100").errors] == ["iter_0000100/mp_rank_01"]


@pytest.mark.parametrize("present", [1, 2, 3])
def test_the_last_ranks_are_missed_where_the_files_record_their_number(present):
    for rank in range(present):
        Path(f"iter_0000100/mp_rank_0{rank}").mkdir(parents=True)
        content = {"w": pickles.tensor(WEIGHT), "args": {"tensor_model_parallel_size": 3}}
        pickles.save(f"iter_0000100/mp_rank_0{rank}/model_optim_rng.pt", content)
    assert ckptool.verify("iter_0000100").exit_code == (0 if present == 3 else 1)
    assert ckptool.verify("iter_0000100/mp_rank_00").exit_code == 0


def test_the_index_of_a_format_that_was_not_downloaded_is_no_fault(run):
    index = {"weight_map": {"a.weight": "pytorch_model-00001-of-00001.bin"}}
    (run / "checkpoint-5/pytorch_model.bin.index.json").write_text(json.dumps(index))
    assert ckptool.verify(run).exit_code == 0


def test_a_flipped_bit_in_what_joining_leaves_out_is_found():
    folder = copy_fixture("ranks-zero2")
    assert ckptool.verify(folder).exit_code == 0
    path = next(folder.glob("*/bf16_zero_pp_rank_1*"))
    data = bytearray(path.read_bytes())
    with zipfile.ZipFile(path) as archive:
        moments = archive.read(next(name for name in archive.namelist() if name.endswith("data/1")))
    data[data.index(moments)] ^= 1
    path.write_bytes(data)
    assert ckptool.verify(folder).exit_code == 1


def test_a_selection_need_match_in_only_some_files(run):
    for options, count in [({"role": "optimizer"}, 6), ({"select": ["a.*", "cpu"]}, 6), ({"exclude": "state.*"}, 9)]:
        report = ckptool.verify(run, **options)
        assert (report.exit_code, report.notes, len(report)) == (0, [], count)
    assert ckptool.verify(run, ["a.*", "nothing"]).exit_code == 2
    assert ckptool.verify(run, role="buffer").exit_code == 2
    assert len(ckptool.verify(run, exclude="nothing").notes) == 1


def test_a_manifest_keeps_to_the_model(run):
    cut(run / "checkpoint-15/optimizer.pt")
    assert [row.name for row in ckptool.verify(run, save="manifest")] == ["a.weight", "b.weight"]
    assert ckptool.verify(run, against="manifest").exit_code == 0


@pytest.mark.parametrize("options", [{}, {"role": "optimizer"}, {"exclude": "cpu"}])
def test_a_folder_resumes_to_the_same_report(run, options):
    cut(run / "checkpoint-10/trainer_state.json")
    (run / "tmp-checkpoint-20").mkdir()
    whole = ckptool.verify(run, **options)
    report, runs = in_steps(lambda each: ckptool.verify(run, run=each, **options), Path("state"))
    assert runs > 1
    assert (report, report.verdict, report.notes[1:]) == (whole, whole.verdict, [])


def test_a_long_run_shows_only_its_faults(run):
    for step in range(20, 100, 5):
        save_step(step)
    cut(run / "checkpoint-50/optimizer.pt")
    lines = on_terminal("verify", run, code=1, columns=80).splitlines()
    assert lines[0].startswith("corrupt  run/checkpoint-50/optimizer.pt")
    assert not any("checkpoint-" in line for line in lines if "checkpoint-50/" not in line)


def test_info_gives_a_row_for_each_checkpoint(run):
    cut(run / "checkpoint-10/optimizer.pt")
    for path in save_step(20).glob("model*"):
        path.unlink()
    report = ckptool.info("run/*")
    assert [(row.step, bool(row.error)) for row in report] == [(5, False), (10, True), (15, False), (20, True)]
    assert (report[0].nbytes, report[0].total_nbytes, report[0].optimizer_share) == (64, 256, 0.5)
    assert (report.exit_code, report.notes) == (2, [])
    assert [row.step for row in ckptool.info(["run/checkpoint-15", "nowhere", "run/checkpoint-5"])] == [15, None, 5]


def test_info_takes_the_optimizer_of_the_same_step():
    for step in (1, 2):
        save(f"flat/model_step{step}.safetensors", {"a.weight": WEIGHT})
        state = {0: {"exp_avg": pickles.tensor(np.ones(step))}}
        pickles.save(f"flat/optimizer_step{step}.pt", {"state": state, "param_groups": [{"params": [0]}]})
    assert [(row.step, row.optimizer_nbytes) for row in ckptool.info("flat/*")] == [(1, 4), (2, 8)]


def test_a_pattern_of_shards_is_one_checkpoint_for_info():
    for number in range(2):
        save(f"parts/part-{number}.safetensors", {f"w{number}": WEIGHT})
    for pattern in ("parts/*", "run/checkpoint-5/model-*"):
        description = ckptool.info(pattern)
        assert (type(description), description.tensors) == (ckptool.Info, 2)


def test_info_of_several_in_each_form(run):
    paths = [f"run/checkpoint-{step}/model.safetensors.index.json" for step in (5, 10, 15)]
    assert [record["path"] for record in json_lines(command("info", "run/*", "--json").stdout)] == paths
    assert command("info", "run/*").stdout.decode().splitlines()[0] == f"{paths[0]}\t5\t256\t0.5"
    lines = on_terminal("info", run / "checkpoint-5", run, columns=80).splitlines()
    assert lines[2].split() == [paths[2], "15", "256", "B", "50.0%"]


def test_a_file_of_zeros_is_damage(tmp_path):
    (tmp_path / "optimizer.pt").write_bytes(bytes(5000))
    assert ckptool.verify(tmp_path).exit_code == 1
