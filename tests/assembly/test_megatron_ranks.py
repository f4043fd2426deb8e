"""The `mp_rank_*` folders of Megatron open as one model. The contract tests compare the fixtures' values."""

import shutil
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import ckptool
from ckptool.pipeline.migrations.refusals import require_continuable
from tests.support import pickles
from tests.support.cases import Case, assert_same, cut, flip_bit
from tests.support.files import save
from tests.support.jobs import command

LLAMA = Case("ranks-megatron")
FC1 = "model.decoder.layers.0.mlp.linear_fc1.weight"
FC2 = "model.decoder.layers.0.mlp.linear_fc2.weight"
NORM = "model.decoder.final_layernorm.weight"
EMBEDDING = "model.embedding.word_embeddings.weight"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def values(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def save_rank(numbers, model, args, step=5, **items):
    """Save one rank. The names in `model` begin with `model.`, and `args` need only what is not 1."""
    state = {"args": {"tensor_model_parallel_size": 1} | args, "checkpoint_version": 3.0, "iteration": step}
    for name, array in model.items():
        key, _, inner_name = name.partition(".")
        state.setdefault(key, {})[inner_name] = pickles.tensor(array)
    folder = Path(f"run/iter_{step:07}/mp_rank_{numbers}")
    folder.mkdir(parents=True)
    pickles.save(folder / "model_optim_rng.pt", state | items)


def save_halves(whole, axes, args=None, **items):
    """Save two tensor-parallel ranks. A tensor without an axis is whole on both."""
    for rank in range(2):
        model = {name: np.split(array, 2, axes[name])[rank] if name in axes else array for name, array in whole.items()}
        save_rank(f"{rank:02}", model, {"tensor_model_parallel_size": 2} | (args or {}), **items)


def assert_model(checkpoint, whole):
    assert set(checkpoint) == whole.keys()
    for name, array in whole.items():
        assert_same(checkpoint[name].read(), array)


# Names and cuts


@pytest.mark.parametrize(
    ("layer", "qkv", "out", "first", "second", "norm"),
    [
        ("decoder", "linear_qkv", "linear_proj", "linear_fc1", "linear_fc2", "mlp.linear_fc1.layer_norm_weight"),
        ("language_model.encoder", "query_key_value", "dense", "dense_h_to_4h", "dense_4h_to_h", "input_norm.weight"),
    ],
)
@pytest.mark.parametrize("is_gated", [False, True])
def test_the_names_of_transformer_engine_and_of_legacy_models_are_joined(
    layer, qkv, out, first, second, norm, is_gated
):
    rows = 12 if is_gated else 6
    shapes_and_axes = {
        f"self_attention.{qkv}.weight": ((12, 4), 0),
        f"self_attention.{qkv}.bias": ((12,), 0),
        f"self_attention.{out}.weight": ((4, 4), 1),
        f"self_attention.{out}.bias": ((4,), None),
        f"mlp.{first}.weight": ((rows, 4), 0),
        f"mlp.{first}.bias": ((rows,), 0),
        f"mlp.{second}.weight": ((4, 6), 1),
        norm: ((4,), None),
    }
    prefix = f"model.{layer}.layers.0."
    whole = {prefix + name: values(*shape) for name, (shape, _) in shapes_and_axes.items()}
    order = [0, 1, 2, 6, 7, 8, 3, 4, 5, 9, 10, 11] if is_gated else slice(None)
    stored = {
        name: array[order] if name.endswith((f"{first}.weight", f"{first}.bias")) else array
        for name, array in whole.items()
    }
    save_halves(stored, {prefix + name: axis for name, (_, axis) in shapes_and_axes.items() if axis is not None})
    assert_model(ckptool.open("run"), whole)


def test_grouped_experts_get_global_numbers_and_each_rank_has_its_own_extra_state():
    args = {"pipeline_model_parallel_size": 2, "expert_model_parallel_size": 2, "num_experts": 4, "num_layers": 2}
    name = "model.decoder.layers.{}.mlp.experts.linear_fc2.{}".format
    whole = {name(layer, f"weight{n}"): values(4, 3, seed=4 * layer + n) for layer in range(2) for n in range(4)}
    for stage in range(2):
        whole[name(stage, "_extra_state")] = values(1)
        for rank in range(2):
            model = {name(0, f"weight{n}"): whole[name(stage, f"weight{2 * rank + n}")] for n in range(2)}
            save_rank(f"00_{stage:03}_{rank:03}", model | {name(0, "_extra_state"): values(1 + rank)}, args)
    assert_model(ckptool.open("run"), whole)
    assert ckptool.verify("run").exit_code == 0


@pytest.mark.parametrize("numbers", [[[], [0, 1], [0]], [[0], [1], [2]]], ids=["an empty stage", "global numbers"])
def test_layers_are_numbered_by_what_the_stages_hold(numbers):
    name = "model.decoder.layers.{}.input_layernorm.weight".format
    whole = {name(layer): values(4, seed=layer) for layer in range(3)}
    arrays = iter(whole.values())
    for stage, own in enumerate(numbers):
        model = {name(number): next(arrays) for number in own} | ({} if stage else {EMBEDDING: values(2, 4)})
        save_rank(f"00_{stage:03}", model, {"pipeline_model_parallel_size": 3, "num_layers": 3})
    assert_model(ckptool.open("run"), whole | {EMBEDDING: values(2, 4)})


def test_a_tied_head_that_has_drifted_from_its_embedding_is_an_error():
    args = {"pipeline_model_parallel_size": 2, "untie_embeddings_and_output_weights": False}
    save_rank("00_000", {EMBEDDING: values(2, 4), NORM: values(4)}, args)
    save_rank("00_001", {"model.output_layer.weight": values(2, 4, seed=1)}, args)
    with pytest.raises(ckptool.CorruptError, match="copies differ"):
        ckptool.open("run")[EMBEDDING].read()


def test_the_head_of_a_reward_model_is_not_doubled():
    whole = {EMBEDDING: values(8, 4), "model.output_layer.weight": values(1, 4)}
    save_halves(whole, {EMBEDDING: 0})
    assert_model(ckptool.open("run"), whole)


def test_an_unknown_cut_is_not_guessed_and_takes_a_rule():
    whole = {"model.mixer.A_log": values(4), "model.mixer.norm.weight": np.ones(4, np.float32), NORM: values(4)}
    save_halves(whole, {"model.mixer.A_log": 0, "model.mixer.norm.weight": 0})
    checkpoint = ckptool.open("run")
    assert_same(checkpoint[NORM].read(), whole[NORM])
    for name in ("model.mixer.A_log", "model.mixer.norm.weight"):
        with pytest.raises(ckptool.UnsupportedError, match="not known how the ranks cut it"):
            checkpoint[name].read()
    with pytest.raises(ckptool.UnsupportedError):
        ckptool.export("run", "out.safetensors")
    assert_model(ckptool.open("run", join={"*.mixer.*": 0}), whole)
    assert ckptool.verify("run").exit_code == 0
    path = Path("run/iter_0000005/mp_rank_01/model_optim_rng.pt")
    flip_bit(path, path.read_bytes().index(whole["model.mixer.A_log"][2:].tobytes()))
    assert ckptool.verify("run").exit_code == 1


def gates_first(stored):
    return np.concatenate([stored[0:2], stored[4:6], stored[2:4], stored[6:8]])


@pytest.mark.parametrize("items", [{}, {"checkpoint_version": 1.0}], ids=["joined anyway", "joined by rule alone"])
@pytest.mark.parametrize("axis", [0, -2])
def test_a_rule_keeps_the_gates_first_and_brings_in_the_optimizer(caplog, items, axis):
    stored = {FC1: values(8, 2), FC2: values(2, 4), "optimizer.state.0.exp_avg": values(8, 2, seed=1)}
    save_halves(stored, {FC1: 0, FC2: 1, "optimizer.state.0.exp_avg": 0}, **items)
    checkpoint = ckptool.open("run", join={"*fc1.weight": axis, "*fc2.weight": 1, "*.exp_avg": 0})
    assert_model(checkpoint, stored | {FC1: gates_first(stored[FC1])})
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize("swiglu", [False, True])
def test_args_say_what_is_gated_where_shapes_do_not(swiglu):
    stored = values(8, 2)
    save_halves({FC1: stored}, {FC1: 0}, {"swiglu": swiglu})
    assert_model(ckptool.open("run"), {FC1: gates_first(stored) if swiglu else stored})


@pytest.mark.parametrize(("rows", "include", "is_refused"), [(8, [], True), (8, [FC2], False), (4, [], False)])
def test_an_earlier_job_goes_on_only_if_its_rules_joined_no_gated_weight(rows, include, is_refused):
    save_halves({FC1: values(rows, 2), FC2: values(2, 4)}, {FC1: 0, FC2: 1})
    job = {"selection": {"include": include}}
    journal = SimpleNamespace(first_version=3, refusal_error=ValueError, load=lambda *_: job)
    with pytest.raises(ValueError, match="gates and the ups") if is_refused else nullcontext():
        require_continuable(journal, ckptool.open("run", join={FC1: 0, FC2: 1}))


def test_args_need_only_the_sizes_that_are_not_one():
    name = "model.decoder.layers.0.mlp.experts.local_experts.{}.linear_fc2.weight".format
    whole = {name(number): values(2, 4, seed=number) for number in range(4)}
    for rank in range(2):
        model = {name(number): whole[name(2 * rank + number)] for number in range(2)}
        save_rank(f"00_{rank:03}", model, {"tensor_model_parallel_size": None, "expert_model_parallel_size": 2})
    assert_model(ckptool.open("run"), whole)


# What is refused


@pytest.mark.parametrize(
    ("key", "args", "items", "words"),
    [
        ("model0", {}, {}, "virtual pipeline stages"),
        ("model", {}, {"checkpoint_version": 1.0}, "old order of query, key and value"),
        ("model", {"num_experts": 2, "expert_tensor_parallel_size": 1}, {}, "expert_tensor_parallel_size"),
        ("model", {"pipeline_model_parallel_split_rank": 1}, {}, "encoder"),
    ],
)
def test_what_is_not_joined_is_named_and_can_be_verified_or_joined_by_rule(key, args, items, words):
    whole = {f"{key}.linear_qkv.weight": values(6, 2)}
    save_halves(whole, dict.fromkeys(whole, 0), args, **items)
    with pytest.raises(ckptool.UnsupportedError, match=words):
        ckptool.open("run")
    assert ckptool.verify("run").exit_code == 0
    assert_model(ckptool.open("run", join={"*": 0}), whole)


def test_virtual_stages_are_known_by_the_args_too():
    args = {"pipeline_model_parallel_size": 2, "virtual_pipeline_model_parallel_size": 2}
    for stage in range(2):
        save_rank(f"00_{stage:03}", {FC2: values(2, 2)}, args)
    with pytest.raises(ckptool.UnsupportedError, match="virtual pipeline stages"):
        ckptool.open("run")


def test_a_save_that_is_not_joined_misses_its_last_stage():
    save_rank("00_000", {"model0.a": values(2)}, {"pipeline_model_parallel_size": 3})
    save_rank("00_001", {"model0.a": values(2)}, {"pipeline_model_parallel_size": 3})
    assert "files of 2 ranks" in command("verify", "run", code=1).stdout.decode()


@pytest.mark.parametrize("case", ["ranks-megatron", "ranks-megatron-experts"])
@pytest.mark.parametrize("lost", ["00_000", "01_001", "0?_001", "0?_000", "01_*"])
def test_any_missing_rank_is_named(case, lost):
    copy = Case(case).copy_to(".")
    folders = sorted(Path(copy.path).glob(f"mp_rank_{lost}"))
    for folder in folders:
        shutil.rmtree(folder)
    assert folders[0].name in command("verify", copy.folder / "run", code=1).stdout.decode()
    with pytest.raises(ckptool.MissingError):
        ckptool.export(copy.path, "out.safetensors")
    checkpoint = ckptool.open(copy.path)
    for name in checkpoint:
        assert checkpoint[name].shape == copy.arrays[name].shape
        if name.endswith("layernorm.weight"):
            assert_same(checkpoint[name].read(), copy.arrays[name])


def test_the_only_rank_that_is_left_is_not_the_model_unless_it_is_named():
    save_rank("00", {FC2: values(2, 2)}, {"tensor_model_parallel_size": 2})
    for typed in ("run", "run/*/mp_rank_*"):
        with pytest.raises(ckptool.MissingError, match="mp_rank_01"):
            ckptool.open(typed)[FC2].read()
    assert_same(ckptool.open("run/iter_0000005/mp_rank_00")[FC2].read(), values(2, 2))


def test_ranks_of_different_steps_are_refused():
    save_rank("00", {FC2: values(2, 2)}, {"tensor_model_parallel_size": 2})
    save_rank("01", {FC2: values(2, 2)}, {"tensor_model_parallel_size": 2}, iteration=6)
    with pytest.raises(ckptool.CorruptError, match="different steps"):
        ckptool.open("run")


def test_stages_that_lack_layers_are_refused():
    for stage in range(2):
        save_rank(f"00_{stage:03}", {FC2: values(2, 2)}, {"pipeline_model_parallel_size": 2, "num_layers": 4})
    with pytest.raises(ckptool.CorruptError, match="hold 2 layers"):
        ckptool.open("run")


def test_verify_checks_the_optimizer_state_that_is_not_listed():
    moment = values(5, seed=9)
    save_halves({FC2: values(2, 4), "optimizer.state.0.exp_avg": moment}, {FC2: 1})
    assert list(ckptool.open("run")) == [FC2]
    assert ckptool.verify("run").exit_code == 0
    path = Path("run/iter_0000005/mp_rank_01/model_optim_rng.pt")
    flip_bit(path, path.read_bytes().index(moment.tobytes()))
    assert ckptool.verify("run").exit_code == 1


def test_a_rank_that_is_cut_short_fails():
    copy = LLAMA.copy_to(".")
    cut(Path(copy.path, "mp_rank_01_001/model_optim_rng.pt"), 100)
    assert ckptool.verify(copy.folder / "run").exit_code == 1
    assert_same(ckptool.open(copy.path)[FC1].read(), copy.arrays[FC1])


# The commands


def test_trend_follows_the_joined_model():
    for step in (5, 10, 15):
        save_halves({FC2: values(2, 4, seed=step)}, {FC2: 1}, step=step)
    assert [row.step for row in ckptool.trend("run")] == [5, 10, 15]


def test_one_rank_is_not_exported_as_the_model():
    with pytest.raises(ckptool.UsageError, match="Name the folder of all 4 ranks"):
        ckptool.export(f"{LLAMA.path}/mp_rank_00_000", "out.safetensors")


@pytest.mark.parametrize("kind", ["run", "torch_dist"])
def test_info_has_the_step_and_the_parameters(kind):
    info = ckptool.info(LLAMA.folder / kind)
    assert (info.training.step, info.parameters) == (20, sum(array.size for array in LLAMA.arrays.values()))


def test_the_step_of_a_later_torch_dist_save_is_among_its_items():
    assert ckptool.info(LLAMA.folder / "later_torch_dist").training.step == 20


@pytest.mark.parametrize("role", [(), "weight"])
def test_master_weights_and_moments_take_no_partners_from_the_model(role):
    checkpoint = ckptool.open(LLAMA.folder / "torch_dist")
    state = {name: checkpoint[name].read() for name in checkpoint}
    for slot, factor in (("fp32_param", 1), ("exp_avg", 0.01)):
        state |= {f"optimizer.state.{slot}.{name}": checkpoint[name].read() * factor for name in checkpoint}
    save("state.safetensors", state)
    assert ckptool.diff("state.safetensors", LLAMA.folder / "converted", match=True, role=role).exit_code == 0


@pytest.mark.parametrize("kind", ["run", "torch_dist"])
@pytest.mark.parametrize("swapped", [("", ""), ("k_proj", "v_proj"), ("gate_proj", "up_proj")])
def test_match_checks_a_conversion(kind, swapped):
    converted = ckptool.open(LLAMA.folder / "converted")
    first, second = swapped
    names = {name: name.replace(first, second) if first in name else name.replace(second, first) for name in converted}
    save("converted/model.safetensors", {names[name]: converted[name].read() for name in converted})
    shutil.copy(LLAMA.folder / "converted/config.json", "converted")
    assert ckptool.diff(LLAMA.folder / kind, "converted", match=True).exit_code == (1 if first else 0)


def join_ranks_end_to_end(gate, up):
    halves = zip(np.split(gate, 2), np.split(up, 2), strict=True)
    return [np.concatenate(rank) for rank in halves]


def ignore_query_groups(query, key, value):
    fused = np.concatenate([array.reshape(2, -1, 16) for array in (query, key, value)], axis=1).reshape(-1, 16)
    return np.split(fused, [16, 24])


@pytest.mark.parametrize("kind", ["run", "torch_dist"])
@pytest.mark.parametrize(
    ("modules", "mistake"),
    [
        (["mlp.gate_proj", "mlp.up_proj"], join_ranks_end_to_end),
        (["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"], ignore_query_groups),
        (["input_layernorm", "post_attention_layernorm"], lambda first, second: (second, first)),
    ],
)
def test_match_finds_a_mistake_that_every_layer_has(kind, modules, mistake):
    converted = ckptool.open(LLAMA.folder / "converted")
    state = {name: converted[name].read() for name in converted}
    for name in [name for name in state if modules[0] in name]:
        names = [name.replace(modules[0], module) for module in modules]
        state.update(zip(names, mistake(*(state[each] for each in names)), strict=True))
    save("converted/model.safetensors", state)
    shutil.copy(LLAMA.folder / "converted/config.json", "converted")
    for sides in ((LLAMA.folder / kind, "converted"), ("converted", LLAMA.folder / kind)):
        assert any("out of order" in (row.odd_layout or "") for row in ckptool.diff(*sides, match=True))


def test_match_cuts_a_qkv_and_a_gated_weight_of_one_shape_each_in_its_own_way():
    original, converted = {}, {}
    for layer in range(4):
        qkv, fc1 = values(48, 16, seed=layer), values(48, 16, seed=10 + layer)
        original[f"decoder.layers.{layer}.self_attention.linear_qkv.weight"] = qkv
        original[f"decoder.layers.{layer}.mlp.linear_fc1.weight"] = fc1
        for name, part in zip("qkv", np.split(qkv.reshape(4, 12, 16), 3, axis=1), strict=True):
            converted[f"model.layers.{layer}.self_attn.{name}_proj.weight"] = part.reshape(16, 16)
        for name, part in zip(("gate", "up"), np.split(fc1, 2), strict=True):
            converted[f"model.layers.{layer}.mlp.{name}_proj.weight"] = part
    save("a.safetensors", original)
    save("b.safetensors", converted)
    assert ckptool.diff("a.safetensors", "b.safetensors", match=True).exit_code == 0


@pytest.mark.parametrize("join", [None, {FC2: 1}])
def test_a_folder_that_is_none_of_the_ranks_is_named(join):
    save_halves({FC2: values(4, 6)}, {FC2: 1})
    shutil.copytree("run/iter_0000005/mp_rank_01", "run/iter_0000005/mp_rank_02")
    with pytest.raises(ckptool.CorruptError, match=r"its args give 2 ranks, and .*mp_rank_02.* is none of them"):
        ckptool.open("run", join=join).catalog()
    assert ckptool.verify("run").exit_code == 1
    assert_model(ckptool.open("run/iter_0000005/mp_rank_0[01]"), {FC2: values(4, 6)})
