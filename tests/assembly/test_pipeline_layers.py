"""What is particular to DeepSpeed's pipelines. The contract of the formats checks the values of the whole saves."""

import shutil

import numpy as np
import pytest

import ckptool
from ckptool import limits
from tests.support import pickles
from tests.support.cases import Case, assert_same, cut
from tests.support.jobs import in_steps, spell_out
from tests.support.ranks import RULES, WHOLE, save_split
from tests.support.servers import FileServer

SAVES = ["stages-tied", "stages-fp16", "stages-fp16-tied", "stages-bf16-tied", "stages-zero1", "stages-tp"]
FROZEN = "layer_102-model_00-model_states.pt"
LAYER_FILES = [
    (name, path.name) for name in SAVES for path in sorted((Case(name).folder / "global_step2").glob("layer_*"))
]


def copy_step(name, tmp_path):
    return Case(name).copy_to(tmp_path).folder / "global_step2"


def save_neox(folder, layer, make_state):
    for rank in range(2):
        state = {name: pickles.tensor(np.asarray(values, np.float32)) for name, values in make_state(rank).items()}
        pickles.save(folder / f"layer_{layer:02}-model_{rank:02}-model_states.pt", state)


@pytest.mark.parametrize("name", SAVES)
def test_a_whole_save_passes_and_only_frozen_layers_are_in_doubt(name):
    report = ckptool.verify(Case(name).path)
    assert report.exit_code == 0
    assert "loss of a frozen layer" in report.verdict


@pytest.mark.parametrize(("name", "file"), [each for each in LAYER_FILES if each[1] != FROZEN])
def test_the_loss_of_any_trained_layer_is_seen(tmp_path, name, file):
    step = copy_step(name, tmp_path)
    (step / file).unlink()
    assert ckptool.verify(step).verdict.startswith("Damaged")
    with pytest.raises(ckptool.MissingError):
        ckptool.export(step, tmp_path / "model.safetensors")
    checkpoint = ckptool.open(step)
    for tensor in checkpoint:
        assert_same(checkpoint[tensor].read(), Case(name).arrays[tensor])


def test_a_frozen_layer_does_not_hide_a_loss_of_another_shape(tmp_path):
    step = copy_step("stages-tied", tmp_path)
    pickles.save(step / "layer_02-model_states.pt", {"weight": pickles.tensor(np.ones((9, 9), np.float32))})
    report = ckptool.verify(step)
    assert report.exit_code == 0
    assert "loss of a layer" in report.verdict
    (step / "layer_05-model_states.pt").unlink()
    assert ckptool.verify(step).verdict.startswith("Damaged")


def test_a_tied_layer_with_a_file_for_each_use_does_not_hide_a_loss(tmp_path):
    step = copy_step("stages-tied", tmp_path)
    shutil.copy(step / "layer_00-model_states.pt", step / "layer_07-model_states.pt")
    assert "loss of a frozen layer" in ckptool.verify(step).verdict
    (step / "layer_05-model_states.pt").unlink()
    assert ckptool.verify(step).verdict.startswith("Damaged")


def test_zero_names_the_tensors_of_a_lost_layer(tmp_path):
    step = copy_step("stages-zero1", tmp_path)
    (step / "layer_103-model_00-model_states.pt").unlink()
    lost = ckptool.open(step).lost
    assert set(lost) == {"103.weight", "103.bias", "103.gain"}
    assert lost["103.weight"].path.endswith("layer_103-model_00-model_states.pt")


@pytest.mark.parametrize("pattern", ["mp_rank_00_*", "mp_rank_01_*", "*_01_*"])
@pytest.mark.parametrize("name", ["stages-tied", "stages-zero1"])
def test_a_lost_stage_is_seen(tmp_path, name, pattern):
    step = copy_step(name, tmp_path)
    for path in step.glob(pattern):
        path.unlink()
    assert "the file of this stage is missing" in str(ckptool.open(step).listing_error)
    assert ckptool.verify(step).verdict.startswith("Damaged")


def test_a_lost_last_rank_is_seen(tmp_path):
    step = copy_step("stages-tp", tmp_path)
    for path in step.glob("layer_*-model_01-*"):
        path.unlink()
    assert set(ckptool.open(step).lost) == set(Case("stages-tp").arrays)


def test_stages_without_any_layer_are_no_model(tmp_path):
    step = copy_step("stages-tied", tmp_path)
    for path in step.glob("layer_*"):
        path.unlink()
    with pytest.raises(ckptool.MissingError, match="layer_"):
        ckptool.open(step)
    assert ckptool.verify(step).exit_code != 0


def test_a_damaged_layer_costs_only_its_tensors(tmp_path):
    step = copy_step("stages-tied", tmp_path)
    cut(step / "layer_03-model_states.pt", 10)
    checkpoint = ckptool.open(step)
    assert set(checkpoint) == {name for name in Case("stages-tied").arrays if not name.startswith("3.")}
    assert checkpoint.listing_error.path.endswith("layer_03-model_states.pt")


def test_the_optimizer_files_may_all_be_deleted_but_not_some(tmp_path):
    step = copy_step("stages-zero1", tmp_path)
    first, *others = sorted(step.glob("*optim_states.pt"))
    first.unlink()
    assert first.name in spell_out(ckptool.verify(step))
    assert len(ckptool.export(step, tmp_path / "model.safetensors")) == len(Case("stages-zero1").arrays)
    for path in others:
        path.unlink()
    assert ckptool.verify(step).exit_code == 0


def test_layers_alone_open_but_are_not_called_whole_even_on_resuming(tmp_path):
    step = copy_step("stages-tied", tmp_path)
    for path in step.glob("mp_rank_*"):
        path.unlink()
    assert set(ckptool.open(step)) == set(Case("stages-tied").arrays)
    report, runs = in_steps(lambda run: ckptool.verify(step.parent, run=run), tmp_path / "state")
    assert (report.exit_code, runs > 1) == (0, True)
    assert "loss of a layer" in report.verdict


def test_the_stages_of_two_steps_are_refused(tmp_path):
    step = copy_step("stages-tied", tmp_path)
    shutil.copy(step.parent / "global_step1/mp_rank_01_model_states.pt", step)
    with pytest.raises(ckptool.CorruptError, match="different steps"):
        ckptool.open(step)


def test_a_run_has_steps_and_an_optimizer():
    case = Case("stages-tied")
    assert {row.step for row in ckptool.trend(case.path)} == {1, 2}
    rows = ckptool.info(f"{case.path}/global_step*")
    assert [row.step for row in rows] == [1, 2]
    assert all(row.optimizer_share > 0.5 for row in rows)


@pytest.mark.parametrize("name", ["stages-tied", "stages-tp"])
def test_a_server_that_lists_no_folders_is_asked_for_the_layers(name):
    with FileServer(Case(name).folder) as server:
        assert set(ckptool.open(server.url)) == set(Case(name).arrays)


def test_unknown_cuts_are_refused_by_name_until_a_rule_gives_them(tmp_path):
    for layer in range(2):
        save_split(tmp_path / f"layer_0{layer}-model_{{:02}}-model_states.pt")
    checkpoint = ckptool.open(tmp_path)
    assert set(checkpoint) == {"0.norm.weight", "1.norm.weight"}
    with pytest.raises(ckptool.UnsupportedError, match="join="):
        checkpoint["1.wq.weight"].read()
    for typed in (tmp_path, f"{tmp_path}/*"):
        checkpoint = ckptool.open(typed, join={f"*.{glob}": axis for glob, axis in RULES.items()})
        for name, values in WHOLE.items():
            assert_same(checkpoint[f"1.{name}"].read(), values)


def test_the_biases_that_neox_adds_up_are_not_taken_as_copies(tmp_path):
    save_neox(tmp_path, 0, lambda rank: {"word_embeddings.weight": [[rank, rank]]})
    save_neox(tmp_path, 2, lambda rank: {"attention.dense.weight": [[rank], [2]], "attention.dense.bias": [1, 1]})
    checkpoint = ckptool.open(tmp_path)
    assert checkpoint["2.attention.dense.weight"].read().tolist() == [[0, 1], [2, 2]]
    with pytest.raises(ckptool.UnsupportedError, match="adds up"):
        checkpoint["2.attention.dense.bias"].read()


def test_a_layer_with_a_rank_that_is_refused_is_not_vouched_for(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TENSORS", 20)
    save_neox(tmp_path, 0, lambda rank: {"word_embeddings.weight": [[rank]]})
    save_neox(tmp_path, 2, lambda rank: {f"w{number}": [number] for number in range(30 if rank else 1)})
    statuses = {row.name: row.status for row in ckptool.verify(tmp_path) if row.name}
    assert statuses == {"0.word_embeddings.weight": "ok", "2.w0": "error"}
