"""A model's tensors against its config.json. Sound models are those that transformers saved."""

import json
import shlex

import numpy as np
import pytest
from safetensors.numpy import load_file

import ckptool
from ckptool.jobs.fit import find_misfits
from ckptool.jobs.renaming import Renames
from tests.support import pickles
from tests.support.cases import FIXTURES
from tests.support.files import save
from tests.support.jobs import command, json_lines
from tests.support.misfits import plant_faults, read_models
from tests.support.terminal import on_terminal

MODELS = read_models(FIXTURES / "architectures.jsonl.gz")
BASES = FIXTURES / "adapters/bases"
LLAMA = load_file(BASES / "llama/model.safetensors")
CONFIG = json.loads((BASES / "llama/config.json").read_text())
KINDS_OF_FAULT = {
    **{f"prefix {prefix}": {"prefix"} for prefix in ("module.", "_orig_mod.", "llm.")},
    "peft": {"peft"},
    "placeholders": {"placeholder"},
    "vocabulary": {"shape"},
    "width": {"shape"},
    "head": {"head"},
    "one tensor": {"missing"},
    **dict.fromkeys(("first shard", "last shard"), frozenset({"layers", "missing", "head"})),
}


def get_model(architecture):
    return next(model for model in MODELS if model["config"]["architectures"] == [architecture])


def save_model(folder, tensors, file="model.safetensors", **settings):
    save(folder / file, tensors)
    (folder / "config.json").write_text(json.dumps(CONFIG | settings))
    return folder


def add_prefix(prefix, tensors=LLAMA):
    return {prefix + name: values for name, values in tensors.items()}


def without(part, tensors=LLAMA):
    return {name: values for name, values in tensors.items() if part not in name}


def list_kinds(path):
    return [misfit.kind for misfit in ckptool.info(path).misfits]


def test_no_architecture_misfits():
    assert len(MODELS) > 100
    assert not [model for model in MODELS if find_misfits(model["shapes"], model["config"])]


@pytest.mark.parametrize(
    "architecture",
    [
        *("LlamaForCausalLM", "MixtralForCausalLM", "GPT2LMHeadModel", "BertForSequenceClassification"),
        *("BartForConditionalGeneration", "LlavaForConditionalGeneration", "ViTForImageClassification"),
        *("WhisperForConditionalGeneration", "Wav2Vec2ForCTC"),
    ],
)
def test_each_planted_fault_is_found_as_its_kind(architecture):
    for fault, shapes, config in plant_faults(get_model(architecture)):
        kinds = {misfit.kind for misfit in find_misfits(shapes, config)}
        assert kinds, fault
        assert kinds <= KINDS_OF_FAULT[fault], fault


@pytest.mark.parametrize("prefix", ["module.", "state_dict.llm._orig_mod.", "base_model.model.", "net."])
def test_the_renames_give_back_the_models_own_names(prefix):
    for model in MODELS:
        wrapped = add_prefix(prefix, model["shapes"])
        if rules := [rule for misfit in find_misfits(wrapped, model["config"]) for rule in misfit.renames]:
            assert list(Renames(rules).apply(wrapped, "")) == list(model["shapes"]), model["config"]["architectures"]


@pytest.mark.parametrize(
    ("architecture", "prefix"),
    [
        ("LlamaForCausalLM", "model."),
        ("BertModel", "model."),
        ("BertModel", "encoder."),
        ("LlamaModel", "backbone."),
        ("MixtralForCausalLM", "base_model."),
        ("MambaForCausalLM", "model."),
    ],
)
def test_a_likely_name_is_a_wrapper_where_the_model_has_no_such_module(architecture, prefix):
    model = get_model(architecture)
    [misfit] = find_misfits(add_prefix(prefix, model["shapes"]), model["config"])
    assert misfit.renames == [f"^{prefix[:-1]}\\.="]


@pytest.mark.parametrize("prefix", ["backbone.", "encoder.", "transformer.", "hf_model.", "pretrained_model."])
@pytest.mark.parametrize("architecture", ["MixtralForCausalLM", "WhisperForConditionalGeneration", "OPTForCausalLM"])
def test_a_module_that_holds_a_base_model_is_a_wrapper_whatever_lies_beside(architecture, prefix):
    model = get_model(architecture)
    shapes = add_prefix(prefix, model["shapes"]) | {"v_head.summary.weight": (1, 8)}
    [misfit] = find_misfits(shapes, model["config"])
    assert misfit.renames == [f"^{prefix[:-1]}\\.="]


@pytest.mark.parametrize("architecture", ["WhisperForConditionalGeneration", "ViTForImageClassification"])
def test_a_student_beside_its_teacher_misfits(architecture):
    model = get_model(architecture)
    shapes = add_prefix("student.", model["shapes"]) | add_prefix("teacher.", model["shapes"])
    [misfit] = find_misfits(shapes, model["config"])
    assert "several models" in misfit.cause


@pytest.mark.parametrize(
    ("architecture", "settings", "kind"),
    [
        ("OPTForCausalLM", {"ffn_dim": 7}, "shape"),
        ("BartForConditionalGeneration", {"decoder_ffn_dim": 7, "encoder_ffn_dim": 7}, "shape"),
        ("BartForConditionalGeneration", {"tie_word_embeddings": False}, "head"),
    ],
)
def test_another_models_setting_misfits(architecture, settings, kind):
    model = get_model(architecture)
    assert [misfit.kind for misfit in find_misfits(model["shapes"], model["config"] | settings)] == [kind]


def test_flattened_weights_misfit(tmp_path):
    assert list_kinds(save_model(tmp_path, {name: values.ravel() for name, values in LLAMA.items()})) == ["shape"]


def test_a_config_of_any_content_raises_nothing():
    shapes = {name: values.shape for name, values in LLAMA.items()}
    for key in (*CONFIG, "text_config", "vision_config", "encoder", "decoder", "auto_map"):
        for value in (None, "2", -1, 1.5, True, [], [[1]], {}, {"num_hidden_layers": [2]}):
            assert not find_misfits(shapes, CONFIG | {key: value}), (key, value)


def test_an_absurd_count_of_layers_is_told_quickly():
    [misfit] = find_misfits({"h.0.w": (1,), "h.3.w": (1,)}, {"model_type": "gpt2", "n_layer": 10**15})
    assert misfit.cause.endswith("h has no layers 1, 2, 4, 5, 6, 7, 8, 9 and 999,999,999,999,990 more")


def test_a_part_whose_section_leaves_out_its_defaults_fits():
    model = get_model("LlavaForConditionalGeneration")
    for section in ("text_config", "vision_config"):
        assert not find_misfits(model["shapes"], model["config"] | {section: {"model_type": "any"}})


@pytest.mark.parametrize("config", sorted(FIXTURES.rglob("config.json")), ids=lambda path: path.parent.name)
def test_what_the_libraries_saved_fits(config):
    assert list_kinds(config.parent) == []


@pytest.mark.parametrize(
    ("tensors", "file", "settings"),
    [
        (without("lm_head"), "model.safetensors", {"tie_word_embeddings": True}),
        (without("embed_tokens"), "model.safetensors", {"tie_word_embeddings": True}),
        (without("lm_head"), "model.safetensors", {"architectures": ["LlamaModel"]}),
        ({name.removeprefix("model."): v for name, v in without("lm_head").items()}, "model.safetensors", {}),
        (LLAMA | {"v_head.weight": np.ones(3)}, "model.safetensors", {}),
        (add_prefix("llm.", without("layers.1.")), "model.safetensors", {"auto_map": {"AutoModel": "own.Model"}}),
        (without("layers.1."), "model.safetensors", {"n_recurrent_loops": 2}),
        (without("layers.1."), "model.safetensors", {"_class_name": "Transformer2DModel"}),
        (without("layers.1."), "model-00001-of-00002.safetensors", {}),
        (without("layers.1."), "model_rank0.safetensors", {}),
        (without("layers.1."), "mm_projector.safetensors", {}),
        (add_prefix("module."), "last.safetensors", {}),
        ({"base_model.model.model.layers.1.q.lora_A.weight": np.ones((2, 3))}, "model.safetensors", {}),
    ],
)
def test_no_false_alarm(tmp_path, tensors, file, settings):
    save_model(tmp_path, tensors, file, **settings)
    assert list_kinds(tmp_path / file) == []


def test_made_up_names_under_a_made_up_config_fit():
    names = ["net.layers.0.q_proj.weight", "net.layers.0.k_proj.weight", "net.layers.1.q_proj.weight", "w"]
    assert not find_misfits(dict.fromkeys(names, (4,)), {"model_type": "llama"})
    assert not find_misfits({"net.layers.0.weight": (2, 2)}, {"model_type": "toy", "hidden_size": 2})


def test_a_torch_file_is_judged_unless_safetensors_are_loaded_instead(tmp_path):
    save_model(tmp_path, LLAMA)
    pickles.save(tmp_path / "pytorch_model.bin", {k: pickles.tensor(v) for k, v in add_prefix("module.").items()})
    assert ckptool.verify(tmp_path).exit_code == 0
    (tmp_path / "model.safetensors").unlink()
    assert ckptool.verify(tmp_path).exit_code == 1


def test_a_quantized_weight_is_judged_by_its_values(tmp_path):
    source = FIXTURES / "quantized/gptq-auto-round"
    stored = without("int5", load_file(source / "model.safetensors"))
    save(tmp_path / "model.safetensors", {k.replace("int4", "layers.0.mlp.up_proj"): v for k, v in stored.items()})
    with np.load(f"{source}.npz") as floats:
        rows = len(floats["int4.weight"])
    config = json.loads((source / "config.json").read_text()) | {"model_type": "llama", "num_hidden_layers": 1}
    for size, exit_code in ((rows, 0), (rows + 1, 1)):
        (tmp_path / "config.json").write_text(json.dumps(config | {"intermediate_size": size}))
        assert ckptool.verify(tmp_path).exit_code == exit_code


@pytest.mark.parametrize("names", [["lm_head.weight", "model.norm.weight"], ["model.embed_tokens.weight"]])
def test_a_model_without_any_layer_misfits(tmp_path, names):
    save_model(tmp_path, {name: LLAMA[name] for name in names}, tie_word_embeddings=True)
    assert list_kinds(tmp_path) == ["layers"]


def test_a_missing_shard_is_damage_and_no_misfit(tmp_path):
    shards = {"model-00001-of-00002.safetensors": without("layers.1."), "model-00002-of-00002.safetensors": LLAMA}
    weight_map = {name: next(file for file in shards if name in shards[file]) for name in LLAMA}
    save_model(tmp_path, without("layers.1."), "model-00001-of-00002.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert {row.status for row in ckptool.verify(tmp_path)} == {"unchecked", "missing"}


def test_verify_gives_a_misshapen_tensor_one_row(tmp_path):
    save_model(tmp_path, LLAMA, vocab_size=CONFIG["vocab_size"] + 1)
    report = ckptool.verify(tmp_path)
    assert sorted(row.name for row in report) == sorted(LLAMA)
    assert [row.name for row in report if row.status == "misfit"] == ["lm_head.weight"]
    assert (report.exit_code, report.verdict.partition(".")[0]) == (1, "Does not fit its config")
    assert ckptool.verify(tmp_path, "*.q_proj.*").exit_code == 0


def test_info_lists_misfits_in_every_form(tmp_path):
    save_model(tmp_path, without("layers.1.self_attn.q_proj.weight"))
    [info] = json_lines(command("info", tmp_path, "--json").stdout)
    [misfit] = info["misfits"]
    assert (misfit["kind"], misfit["name"]) == ("missing", "model.layers.1.self_attn.q_proj.weight")
    assert b"\nmisfit\tmissing\tmodel.layers.1.self_attn.q_proj.weight\t" in command("info", tmp_path).stdout
    assert "\nmisfit      " in on_terminal("info", tmp_path, columns=80)


def test_the_offered_command_mends_the_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model(tmp_path / "my model", add_prefix("llm._orig_mod."))
    [line] = {misfit.command for misfit in ckptool.info("my model").misfits}
    assert f"  {line}\n" in on_terminal("info", "my model", columns=80)
    assert line in ckptool.verify("my model")[-1].error
    command(*shlex.split(line)[1:], cwd=tmp_path)
    np.testing.assert_equal(load_file(tmp_path / "mended/model.safetensors"), LLAMA)


def test_no_command_is_offered_that_would_leave_a_misfit(tmp_path):
    save_model(tmp_path, add_prefix("module.", without("lm_head")))
    assert [(misfit.kind, misfit.command) for misfit in ckptool.info(tmp_path).misfits] == [
        ("prefix", None),
        ("head", None),
    ]


def test_placeholders_point_to_the_files_of_the_ranks(tmp_path):
    save_model(tmp_path, {name: np.ones(0, np.float32) for name in LLAMA})
    (tmp_path / "global_step5").mkdir()
    [misfit] = ckptool.info(tmp_path / "model.safetensors").misfits
    assert misfit.kind == "placeholder"
    assert misfit.command.endswith("global_step5 mended/")
