"""`model=True` takes the model out of a training checkpoint, under the model's own names."""

import shlex

import numpy as np
import pytest
from safetensors.numpy import load_file

import ckptool
from ckptool.jobs.export.model import CheckpointStructure, find_wrapper_prefix
from tests.support.cases import Case, assert_same
from tests.support.files import save
from tests.support.jobs import command
from tests.support.scenarios import save_shards

NET = ["fc.weight", "fc.bias", "norm.running_mean", "out.weight"]
TIED_LLAMA = ["model.embed_tokens.weight", "model.layers.0.mlp.up_proj.weight", "model.norm.weight"]
LLAMA = [*TIED_LLAMA, "lm_head.weight"]
BART = ["model.shared.weight", "model.encoder.embed_tokens.weight", "final_logits_bias"]
OPTIMIZER = ["optimizer.state.0.exp_avg"]
FIGURES = ["history", "state_dict.criterion.weight", "state_dict.val_acc.total"]
COUNTERS = ["n_averaged", "step", "inner_lr", "scaler.scale", "scaler._growth_tracker", "ema.decay", "ema.num_updates"]


def under(prefix, names):
    return [prefix + name for name in names]


def make_tensors(names):
    shapes = {name: (3,) if name in FIGURES else () if name in COUNTERS else (2, 3) for name in names}
    return {name: np.full(shapes[name], number, np.float32) for number, name in enumerate(names)}


def export_model(tmp_path, tensors):
    rows = ckptool.export(tensors, tmp_path / "out", model=True)
    for row in rows:
        assert_same(load_file(tmp_path / "out")[row.name], tensors[row.source])
    return {row.name: row.source for row in rows}


@pytest.mark.parametrize("model", [NET, LLAMA, TIED_LLAMA, BART], ids=["net", "llama", "tied", "bart"])
@pytest.mark.parametrize(
    ("prefix", "others"),
    [
        ("", []),
        ("", OPTIMIZER),
        ("module.", []),
        ("_orig_mod.", []),
        ("module._orig_mod.", []),
        ("model.", OPTIMIZER),
        ("model.", [*OPTIMIZER, "history"]),
        ("model._orig_mod.module.", OPTIMIZER),
        ("model_state_dict.", []),
        ("app.model.", ["app.optim.state.fc.exp_avg"]),
        ("state_dict.", OPTIMIZER),
        ("state_dict.model.", []),
        ("state_dict.model._orig_mod.", ["state_dict.criterion.weight", "state_dict.val_acc.total"]),
        ("_forward_module.module.", []),
        ("ema.", OPTIMIZER),
        ("module.", ["n_averaged"]),
    ],
)
def test_wrappers_go_and_the_models_own_names_stay(tmp_path, model, prefix, others):
    tensors = make_tensors(under(prefix, model) + others)
    rows = ckptool.export(tensors, tmp_path / "out", model=True)
    assert {row.name: row.source for row in rows} == {name: prefix + name for name in model}
    for name, values in load_file(tmp_path / "out").items():
        assert_same(values, tensors[prefix + name])


@pytest.mark.parametrize(
    ("names", "state_dicts", "is_lightning", "prefix"),
    [
        (under("model.", NET), [""], False, ""),
        (under("model.", NET), ["model."], False, "model."),
        (under("model.net.", NET), ["model."], False, "model."),
        (under("model.", ["embed_tokens.weight"]), ["model."], False, "model."),
        ([*under("student.", NET), "history"], ["student."], False, "student."),
        (under("encoder.", NET) + under("decoder.", NET), ["encoder.", "decoder."], False, ""),
        (under("model.", NET) + under("critic.", NET), ["critic.", "model."], False, "model."),
        (under("state_dict.net.", NET), ["state_dict."], True, "state_dict.net."),
        (under("state_dict.net.", NET), ["state_dict."], False, "state_dict."),
        ([*under("state_dict.model.", NET), "state_dict.head.weight"], ["state_dict."], True, "state_dict."),
        (under("model.", NET), [], True, "model."),
    ],
)
def test_the_files_structure_tells_a_key_from_a_module(names, state_dicts, is_lightning, prefix):
    structure = CheckpointStructure(state_dicts=state_dicts, is_training_state=False, is_lightning=is_lightning)
    assert find_wrapper_prefix(names, structure) == prefix


@pytest.mark.parametrize(
    ("name", "prefix"),
    [("torch-training", "state_dict.module."), ("torch-lightning", "state_dict."), ("ranks-zero3", "")],
)
def test_real_training_checkpoints_give_their_model(tmp_path, name, prefix):
    case = Case(name)
    ckptool.export(case.path, tmp_path / "out", model=True)
    loaded = load_file(tmp_path / "out")
    assert set(under(prefix, loaded)) == {name for name in case.arrays if name.startswith(prefix)}
    for name, values in loaded.items():
        assert_same(values, case.arrays[prefix + name])


def test_wrappers_deep_in_a_name_go_too(tmp_path):
    tensors = make_tensors(["layers.0._checkpoint_wrapped_module._fsdp_wrapped_module.weight", "my_orig_mod.weight"])
    rows = ckptool.export(tensors, tmp_path / "out", model=True)
    assert [row.name for row in rows] == ["layers.0.weight", "my_orig_mod.weight"]


@pytest.mark.parametrize(
    ("model", "copy"),
    [("model.", "ema."), ("state_dict.model.", "state_dict.model_ema.module."), ("state_dict.", "state_dict_ema.")],
)
def test_the_note_on_an_ema_copy_gives_the_options_that_export_it(tmp_path, model, copy):
    tensors = make_tensors(under(model, NET) + under(copy, NET) + ["ema.decay"] * (copy == "ema."))
    path = save(tmp_path / "in.safetensors", tensors)
    notes = command("export", path, tmp_path / "model", "--model").stderr.decode()
    assert f'under "{model}"' in notes
    options = shlex.split(notes.partition("For that one, use ")[2].partition(" in place of --model")[0])
    command("export", path, tmp_path / "copy", *options)
    for file, prefix in (("model", model), ("copy", copy)):
        loaded = load_file(tmp_path / file)
        assert loaded.keys() == set(NET)
        assert_same(loaded["out.weight"], tensors[f"{prefix}out.weight"])


@pytest.mark.parametrize("prefix", ["", "module.", "state_dict."])
@pytest.mark.parametrize(
    "names",
    [
        ["avg_head.weight", "avg_head.bias", "head.weight", "head.bias"],
        ["avg_head.0.weight", "avg_head.2.weight", "max_head.0.weight", "max_head.2.weight"],
        ["best_fc.weight", "shadow.weight", "ema.weight"],
        ["ema_branch.a.weight", "ema_branch.b.weight", "conv_branch.a.weight", "conv_branch.b.weight"],
        ["layers.0.swa.q.weight", "layers.0.swa.k.weight", "layers.0.net.q.weight", "layers.0.net.k.weight"],
        ["avg.fc.weight"],
        ["scaler.mean", "scaler.scale"],
        ["scheduler.sigmas", "metrics.prototypes", "loops.0.w", "rng.table"],
        ["camera_optimizer.pose_adjustment", "optimizer.lstm.weight"],
        ["step", "inner_lr"],
    ],
    ids=lambda names: names[0],
)
def test_a_name_alone_leaves_no_weight_out(tmp_path, prefix, names):
    tensors = make_tensors(NET + names)
    exported = export_model(tmp_path, {prefix + name: values for name, values in tensors.items()})
    assert exported == {name: prefix + name for name in tensors}


@pytest.mark.parametrize("copy", ["ema.", "swa.module.", "best_model."])
def test_a_copy_goes_whole_whatever_its_modules_are_called(tmp_path, copy):
    names = [*NET, "avg_head.weight"]
    tensors = make_tensors(under("model.", names) + under(copy, names))
    assert export_model(tmp_path, tensors) == {name: f"model.{name}" for name in names}


def test_a_trainers_counters_beside_its_optimizer_are_left_out(tmp_path):
    tensors = make_tensors([*NET, *OPTIMIZER, "step", "scaler.scale", "scaler._growth_tracker"])
    assert export_model(tmp_path, tensors).keys() == set(NET)


@pytest.mark.parametrize("other", ["classifier.weight", "metric_fc.weight", "opt_model.q.weight", "loss.w", "centers"])
def test_weights_beside_the_model_are_kept(tmp_path, other):
    tensors = make_tensors([*under("state_dict.", NET), other, *OPTIMIZER, "history"])
    assert export_model(tmp_path, tensors) == {name: f"state_dict.{name}" for name in NET} | {other: other}
    rows = ckptool.export(tensors, tmp_path / "alone", model=True, exclude=other)
    assert {row.name for row in rows} == set(NET)


def test_a_lightning_module_with_a_learned_loss_is_taken_whole(tmp_path):
    names = [*under("model.", NET), "metric_fc.weight"]
    assert export_model(tmp_path, make_tensors(under("state_dict.", names))).keys() == set(names)


@pytest.mark.parametrize(
    "copy",
    [
        [f"model_ema.{name.replace('.', '')}" for name in NET],
        [f"ema.shadow_params.{number}" for number in range(3)],
        under("ema.", NET[:2]),
    ],
    ids=["without-dots", "listed", "partial"],
)
def test_no_options_are_offered_for_an_average_that_would_not_load(tmp_path, copy):
    path = save(tmp_path / "in.safetensors", make_tensors(under("model.", NET) + copy))
    notes = command("export", path, tmp_path / "out", "--model").stderr.decode()
    assert load_file(tmp_path / "out").keys() == set(NET)
    assert "second copy" in notes
    assert "--rename" not in notes


def test_selectors_and_renames_see_the_models_names(tmp_path):
    tensors = make_tensors(under("state_dict.module.", NET))
    rows = ckptool.export(tensors, tmp_path / "out", "fc.*", exclude="fc.bias", rename="^fc=a", model=True)
    assert [(row.name, row.source) for row in rows] == [("a.weight", "state_dict.module.fc.weight")]


def test_a_lost_shard_stops_the_export_only_if_it_held_the_model(tmp_path):
    folder = save_shards(tmp_path / "in", make_tensors(["module.a.weight", "module.b.weight", *OPTIMIZER]))
    (folder / "model-00003-of-00003.safetensors").unlink()
    assert len(ckptool.export(folder, tmp_path / "out", model=True)) == 2
    (folder / "model-00002-of-00003.safetensors").unlink()
    with pytest.raises(ckptool.MissingError):
        ckptool.export(folder, tmp_path / "other", model=True)


@pytest.mark.parametrize(("names", "words"), [(OPTIMIZER, "holds no weights"), (["a.b", "a._orig_mod.b"], "collide")])
def test_what_has_no_model_is_refused(tmp_path, names, words):
    with pytest.raises(ckptool.UsageError, match=words):
        ckptool.export(make_tensors(names), tmp_path / "out", model=True)
