"""How an adapter's names and settings are matched to a base, and what is refused."""

import json
import re
import shutil

import ml_dtypes
import numpy as np
import pytest

import ckptool
from tests.support.adapters import ADAPTERS, AdapterCase, assert_close, load, save_adapter, update_json
from tests.support.cases import assert_same, cut
from tests.support.files import save
from tests.support.scenarios import save_shards

QUERY = "model.layers.0.self_attn.q_proj"
ADAPTED_QUERY = f"base_model.model.{QUERY}"


def renaming(rename):
    return lambda tensors: {rename(name): values for name, values in tensors.items()}


def dropping(text):
    return lambda tensors: {name: values for name, values in tensors.items() if text not in name}


def adding(more):
    return lambda tensors: tensors | more


def zeros(*shape):
    return np.zeros(shape, np.float32)


@pytest.mark.parametrize(
    ("name", "pattern", "replacement"),
    [
        ("score", r"^transformer\.", ""),
        ("conv1d-square", r"^transformer\.", ""),
        ("bert-biases", r"LayerNorm\.bias", "LayerNorm.beta"),
        ("bert-tagger", r"^bert\.", ""),
        ("dora", "^", "state_dict.model."),
        ("embedding", "^lm_head", "embed_out"),
    ],
)
def test_a_base_keeps_its_own_spelling_of_the_names(tmp_path, name, pattern, replacement):
    def rename(tensor_name):
        return re.sub(pattern, replacement, tensor_name)

    case = AdapterCase(name, tmp_path)
    case.edit_base(renaming(rename))
    case.check(rename=rename)


def test_an_adapter_of_the_bare_model_fits_the_model_with_a_head(tmp_path):
    case = AdapterCase("plain", tmp_path)
    case.edit_adapter(renaming(lambda name: name.replace("base_model.model.model.", "base_model.model.")))
    case.configure(target_modules="all-linear")
    case.check()
    assert "is the base's \"model.layers." in case.open().notes[0]


def test_names_that_fit_two_parts_of_the_base_are_refused(tmp_path):
    case = AdapterCase("plain", tmp_path)
    case.edit_base(lambda tensors: {f"{part}.{name}": tensors[name] for part in ("ema", "net") for name in tensors})
    with pytest.raises(ckptool.UsageError, match="its names could mean either"):
        case.open()


@pytest.mark.parametrize("has_model_config", [True, False])
@pytest.mark.parametrize("flag", [True, False])
@pytest.mark.parametrize("name", ["conv1d", "conv1d-dora", "conv1d-square", "linear-square", "plain"])
def test_a_wrong_fan_in_fan_out_changes_nothing(tmp_path, name, flag, has_model_config):
    case = AdapterCase(name, tmp_path)
    case.configure(fan_in_fan_out=flag)
    if not has_model_config:
        (case.base / "config.json").unlink()
    case.check()


def test_the_flag_decides_where_nothing_else_can(tmp_path):
    a, b = np.array([[1, 2]], np.float32), np.array([[3], [5]], np.float32)
    base = save(tmp_path / "model.safetensors", {"w.weight": zeros(2, 2)})
    factors = {"w.lora_A.weight": a, "w.lora_B.weight": b}
    merged = ckptool.open(base, adapter=save_adapter(tmp_path / "a", factors, r=1, lora_alpha=1, fan_in_fan_out=True))
    assert_same(merged["w.weight"][()], (b @ a).T)


def test_a_square_weight_that_may_be_a_conv1d_is_not_guessed_at(tmp_path):
    base = save(tmp_path / "model.safetensors", {"c_proj.weight": zeros(2, 2)})
    factors = {"c_proj.lora_A.weight": zeros(1, 2), "c_proj.lora_B.weight": zeros(2, 1)}
    with pytest.raises(ckptool.UnsupportedError, match="nothing shows whether"):
        ckptool.open(base, adapter=save_adapter(tmp_path / "a", factors, r=1))


@pytest.mark.parametrize("name", ["tied-embedding", "tied-head", "tied-both", "tied-tokens"])
def test_a_tied_head_that_is_stored_gives_the_same_model(tmp_path, name):
    case = AdapterCase(name, tmp_path)
    case.edit_base(lambda tensors: tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]})
    embedding = case.merged["model.embed_tokens.weight"]
    for tensor_name in ("lm_head.weight", "model.embed_tokens.weight"):
        assert_close(case.open()[tensor_name][()], case.merged.get(tensor_name, embedding))


@pytest.mark.parametrize("name", ["tied-embedding", "tied-head", "tied-tokens", "untied-head"])
def test_tensors_that_share_their_bytes_are_tied(name):
    case = AdapterCase(name)
    case.merged.setdefault("lm_head.weight", case.merged["model.embed_tokens.weight"])
    case.changed.setdefault("lm_head.weight", case.merged["lm_head.weight"])
    case.check(ckptool.open(ADAPTERS / "bases/llama-tied.pt", adapter=case.adapter))


@pytest.mark.parametrize("name", ["untied-head", "untied-embedding"])
def test_a_note_says_when_the_head_is_no_longer_tied(tmp_path, name):
    case = AdapterCase(name, tmp_path)
    assert "the adapter unties" in case.open().notes[-1]
    case.edit_base(lambda tensors: tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]})
    assert "the adapter unties" in case.open().notes[-1]
    case.check()


@pytest.mark.parametrize(
    ("name", "stored", "wanted"),
    [
        ("tied-head", {}, {"tie_word_embeddings": False}),
        ("tied-tokens", {}, {"tie_word_embeddings": True, "vocab_size": 15}),
        ("tied-copy-ensured", {}, {"tie_word_embeddings": True}),
        ("bert-head", {}, {"tie_word_embeddings": False}),
        ("bart-resized", {}, {"tie_word_embeddings": False, "vocab_size": 15}),
        ("t5-head", {"scale_decoder_outputs": None}, {"tie_word_embeddings": False, "scale_decoder_outputs": True}),
        ("t5-head", {"scale_decoder_outputs": False}, {"tie_word_embeddings": False, "scale_decoder_outputs": False}),
        ("t5-head", {"model_type": "switch_transformers"}, {"tie_word_embeddings": True}),
    ],
)
def test_the_exported_config_unties_and_changes_nothing_else(tmp_path, name, stored, wanted):
    case = AdapterCase(name, tmp_path)
    config = json.loads((case.base / "config.json").read_text()) | stored
    config = {key: value for key, value in config.items() if value is not None}
    (case.base / "config.json").write_text(json.dumps(config))
    ckptool.export(case.base, f"{tmp_path}/out/", adapter=case.adapter)
    case.check(ckptool.open(tmp_path / "out"))
    assert json.loads((tmp_path / "out/config.json").read_text()) == config | wanted


def test_rows_that_were_trained_for_the_head_alone_leave_the_embedding(tmp_path):
    case = AdapterCase("tied-head", tmp_path)
    rows = np.full((1, 8), 7, np.float32)
    factors = {f"{QUERY}.lora_A.weight": zeros(1, 8), f"{QUERY}.lora_B.weight": zeros(8, 1)}
    tensors = factors | {"lm_head.token_adapter.trainable_tokens_delta": rows}
    adapter = save_adapter(tmp_path / "a", tensors, r=1, trainable_token_indices={"lm_head": [0]})
    embedding = ckptool.open(case.base)["model.embed_tokens.weight"][()]
    merged = ckptool.open(case.base, adapter=adapter)
    assert_same(merged["model.embed_tokens.weight"][()], embedding)
    assert_same(merged["lm_head.weight"][()], np.concatenate([rows, embedding[1:]]))


@pytest.mark.parametrize("unsaved", ["lm_head", "embed_tokens"])
def test_an_adapter_that_resizes_only_one_end_is_refused(tmp_path, unsaved):
    case = AdapterCase("resized", tmp_path)
    case.edit_adapter(lambda tensors: {name: values for name, values in tensors.items() if unsaved not in name})
    with pytest.raises(ckptool.UsageError, match=r"leaves the embedding with 1. rows, and the head with 1."):
        case.open()


def test_an_encoder_decoder_with_unknown_ties_is_not_untied(tmp_path):
    case = AdapterCase("bart-resized", tmp_path)
    update_json(case.base / "config.json", {"model_type": "prophetnet"})
    with pytest.raises(ckptool.UnsupportedError, match="prophetnet model, to which the model ties it"):
        case.open()


def test_an_update_to_one_of_two_tied_layers_is_refused(tmp_path):
    shared = zeros(2, 3)
    factors = {"a.lora_A.weight": zeros(1, 3), "a.lora_B.weight": zeros(2, 1)}
    with pytest.raises(ckptool.UnsupportedError, match=r'apart from "b\.weight"'):
        ckptool.ls({"a.weight": shared, "b.weight": shared}, adapter=save_adapter(tmp_path / "a", factors, r=1))


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": r"(.|.|.)*\d{4}(?<!x)"},
        {"rank_pattern": {r"(.|.|.)*\d{4}(?<!x)": 2}},
        {"exclude_modules": "((a{999}){999}){999}"},
    ],
)
def test_a_regular_expression_that_would_never_end_is_refused(tmp_path, settings):
    case = AdapterCase("plain", tmp_path)
    case.configure(**settings)
    with pytest.raises(ckptool.UnsupportedError, match=r"adapter_config\.json: its regular expression"):
        case.open()


def test_an_absent_head_that_is_not_tied_is_missing(tmp_path):
    case = AdapterCase("tied-head", tmp_path)
    update_json(case.base / "config.json", {"tie_word_embeddings": False})
    with pytest.raises(ckptool.UsageError, match=r'"lm_head.weight": the adapter does not fit: .* missing'):
        case.open()


def test_an_older_peft_counts_the_output_projection_of_attention_twice(tmp_path):
    case = AdapterCase("attention", tmp_path)
    case.configure(peft_version="0.18.0")
    name = "attention.out_proj.weight"
    assert_close(case.open()[name][()], 2 * case.merged[name] - load(case.base)[name])


def test_a_saved_tensor_takes_the_dtype_of_the_base(tmp_path):
    case = AdapterCase("embedding", tmp_path)
    case.edit_base(lambda tensors: {name: values.astype(ml_dtypes.bfloat16) for name, values in tensors.items()})
    assert_same(case.open()["lm_head.weight"][()], case.merged["lm_head.weight"].astype(ml_dtypes.bfloat16))


def test_a_note_names_the_layers_that_the_adapter_should_have_too(tmp_path):
    case = AdapterCase("own-biases", tmp_path)
    case.edit_adapter(dropping("layers.1."))
    assert "no tensors for model.layers.1.self_attn.q_proj" in case.open().notes[-1]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"peft_type": "IA3"}, "its peft_type is IA3"),
        ({"peft_type": None}, "it has no peft_type"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "it sets layer_replication"),
        ({"alora_invocation_tokens": [1]}, "aLoRA"),
        ({"use_qalora": True}, "QALoRA"),
        ({"use_next_year": True}, "it sets use_next_year"),
        ({"init_lora_weights": "pissa_niter_4"}, "PiSSA changed the base"),
        ({"init_lora_weights": "OLoRA"}, "OLoRA changed the base"),
        ({"init_lora_weights": "loftq"}, "LoftQ changed the base"),
        ({"init_lora_weights": "corda"}, "CorDA changed the base"),
        ({"init_lora_weights": "next"}, 'init_lora_weights is "next"'),
    ],
)
def test_a_setting_that_is_not_merged_is_refused_by_name(tmp_path, settings, words):
    case = AdapterCase("plain", tmp_path)
    case.configure(**settings)
    with pytest.raises(ckptool.UnsupportedError, match=rf"adapter_config\.json: .*{words}"):
        case.open()


def test_settings_without_an_effect_pass(tmp_path):
    case = AdapterCase("plain", tmp_path)
    case.configure(
        use_next_year=False, enable_lora=None, merge_weights=True, init_lora_weights="eva", rank_pattern=None
    )
    case.check()


@pytest.mark.parametrize(
    ("name", "settings", "error", "words"),
    [
        ("plain", {"r": 0}, ckptool.CorruptError, "a setting is not valid"),
        ("plain", {"lora_alpha": "8"}, ckptool.CorruptError, "a setting is not valid"),
        ("plain", {"lora_alpha": float("nan")}, ckptool.CorruptError, "an alpha is not finite"),
        ("plain", {"alpha_pattern": {"(": 1}}, ckptool.CorruptError, "a setting is not valid"),
        ("plain", {"r": 3}, ckptool.UsageError, "its config gives them the rank 3"),
        ("plain", {"use_dora": True}, ckptool.CorruptError, "the lora_magnitude_vector of .* is missing"),
        ("dora", {"use_dora": False}, ckptool.CorruptError, "lora_magnitude_vector.*no use for it"),
        ("plain", {"target_modules": ["q_proj"]}, ckptool.CorruptError, "it does not target this module"),
        ("plain", {"trainable_token_indices": [1]}, ckptool.CorruptError, "their rows are missing"),
        ("tied-tokens", {"trainable_token_indices": [1, 2]}, ckptool.UsageError, "for 2 trainable tokens"),
        ("tied-tokens", {"trainable_token_indices": [1, 2, 15]}, ckptool.UsageError, "it trains the token 15"),
        ("experts-qwen", {"rank_pattern": {}}, ckptool.UsageError, "the targeted parameters are"),
        ("experts-qwen", {"target_parameters": ["down_proj"]}, ckptool.UsageError, "the targeted parameters are"),
    ],
)
def test_a_config_that_disagrees_with_the_tensors_is_refused(tmp_path, name, settings, error, words):
    case = AdapterCase(name, tmp_path)
    case.configure(**settings)
    with pytest.raises(error, match=words):
        case.open()


@pytest.mark.parametrize(
    ("edit", "error", "words"),
    [
        (dropping("0.self_attn.q_proj.lora_B"), ckptool.CorruptError, f'the lora_B.weight of "{QUERY}" is missing'),
        (dropping("lora"), ckptool.UsageError, "it is not a LoRA adapter"),
        (adding({f"{ADAPTED_QUERY}.lora_E": zeros(2)}), ckptool.UnsupportedError, "no LoRA tensor under such a name"),
        (adding({"base_model.model.extra.weight": zeros(2)}), ckptool.UsageError, "missing from the base"),
        (adding({"base_model.model.model.norm.weight": zeros(9)}), ckptool.UsageError, r"\[9\], and the base \[8\]"),
        (adding({f"{ADAPTED_QUERY}.lora_A.weight": zeros(2, 9)}), ckptool.UsageError, r"\[8, 2\] and \[2, 9\]"),
        (adding({f"{ADAPTED_QUERY}.lora_A.weight": zeros(0)}), ckptool.UsageError, r"\[8, 2\] and \[0\]"),
        (adding({f"{ADAPTED_QUERY}.lora_B.weight": zeros()}), ckptool.UsageError, r"\[\] and \[2, 8\]"),
        (adding({f"{ADAPTED_QUERY}.lora_A.weight": np.zeros((2, 8), np.int8)}), ckptool.UnsupportedError, "int8"),
        (adding({"lora_unet_mid.lora_down.weight": zeros(2, 8)}), ckptool.UsageError, "missing from the base"),
    ],
)
def test_every_tensor_of_an_adapter_must_be_used(tmp_path, edit, error, words):
    case = AdapterCase("plain", tmp_path)
    case.edit_adapter(edit)
    with pytest.raises(error, match=words):
        case.open()


@pytest.mark.parametrize(
    ("name", "edit", "words"),
    [
        ("plain", dropping("layers.1."), r'"model.layers.1.*: the adapter does not fit: .* missing from the base'),
        ("own-biases", dropping("q_proj.bias"), r'q_proj.bias": the adapter does not fit'),
        ("all-biases", dropping("1.self_attn.o_proj"), r'o_proj.bias": the adapter does not fit'),
        ("experts-qwen", dropping("experts.2."), "the adapter does not fit"),
        ("experts-qwen", dropping("experts.1.up_proj"), r'experts.1.up_proj.weight": the adapter does not fit'),
    ],
)
def test_a_base_that_lacks_a_target_is_refused(tmp_path, name, edit, words):
    case = AdapterCase(name, tmp_path)
    case.edit_base(edit)
    with pytest.raises(ckptool.UsageError, match=words):
        case.open()


@pytest.mark.parametrize("base", ["gpt2", "bert", "layers", "llama-tied"])
def test_another_model_is_refused(base):
    with pytest.raises(ckptool.UsageError, match="the adapter does not fit"):
        ckptool.open(ADAPTERS / "bases" / base, adapter=AdapterCase("plain").adapter)


def test_a_convolution_with_groups_is_refused(tmp_path):
    base = save(tmp_path / "model.safetensors", {"c.weight": zeros(6, 2, 3)})
    adapter = save_adapter(tmp_path / "a", {"c.lora_A.weight": zeros(8, 4, 3), "c.lora_B.weight": zeros(6, 4, 1)})
    with pytest.raises(ckptool.UsageError, match="a convolution with groups"):
        ckptool.open(base, adapter=adapter)


def test_parameters_that_cannot_be_told_apart_are_refused(tmp_path):
    base = save(tmp_path / "model.safetensors", {"m.w1": zeros(1, 3, 4), "m.w3": zeros(1, 3, 4)})
    factors = {"m.lora_A.weight": zeros(8, 4), "m.lora_B.weight": zeros(3, 8)}
    factors |= {name.replace("m.", "m.base_layer."): values for name, values in factors.items()}
    with pytest.raises(ckptool.UnsupportedError, match="does not say which is which"):
        ckptool.open(base, adapter=save_adapter(tmp_path / "a", factors, target_parameters=["w1", "w3"]))


def test_a_missing_config_is_named(tmp_path):
    case = AdapterCase("plain", tmp_path)
    (case.adapter / "adapter_config.json").unlink()
    with pytest.raises(ckptool.MissingError, match=r"adapter_config\.json: this file is missing"):
        case.open()


@pytest.mark.parametrize(
    "stored",
    [
        {"weight": np.zeros((8, 8), np.int8), "SCB": zeros(8)},
        {"weight": np.zeros((8, 8), ml_dtypes.float8_e4m3fn), "weight_scale": zeros()},
        {"weight": np.zeros((16, 1), ml_dtypes.bfloat16), "weight.absmax": zeros(1)},
        {"qweight": np.zeros((1, 8), np.int32), "scales": zeros(1, 8)},
    ],
)
def test_quantized_codes_take_no_adapter(tmp_path, stored):
    case = AdapterCase("plain", tmp_path)
    case.edit_base(dropping(QUERY))
    case.edit_base(adding({f"{QUERY}.{part}": values for part, values in stored.items()}))
    with pytest.raises(ckptool.UsageError, match=r"q_proj\.weight.*quantized codes.*`dequantize=True`"):
        case.open(dequantize=False)


def test_an_adapter_is_added_to_dequantized_weights(tmp_path):
    case = AdapterCase("plain", tmp_path)
    name = f"{QUERY}.weight"
    weight = load(case.base)[name]
    codes = (weight * 4).astype(ml_dtypes.float8_e4m3fn)
    case.edit_base(adding({name: codes, f"{name}_scale": np.float32(0.25)}))
    update_json(case.base / "config.json", {"quantization_config": {"quant_method": "fp8"}})
    assert_close(case.open(dequantize=True)[name][()], codes.astype(np.float32) / 4 + (case.merged[name] - weight))


def test_a_trainers_folder_opens_as_its_adapter(tmp_path):
    case = AdapterCase("plain", tmp_path)
    for name in ("optimizer.pt", "scheduler.pt", "rng_state.pth", "training_args.bin"):
        shutil.copy(AdapterCase("pickled").adapter / "adapter_model.bin", case.adapter / name)
    (case.adapter / "trainer_state.json").write_text("{}")
    (tmp_path / "run").mkdir()
    case.adapter = case.adapter.rename(tmp_path / "run/checkpoint-500")
    case.check()
    case.check(ckptool.open(case.base, adapter=tmp_path / "run"))


def test_an_adapter_in_the_folder_of_its_base_can_be_named(tmp_path):
    case = AdapterCase("plain", tmp_path)
    shutil.copytree(case.adapter, case.base, dirs_exist_ok=True)
    case.check(ckptool.open(case.base / "model.safetensors", adapter=case.base / "adapter_model.safetensors"))


def test_a_lost_shard_of_the_base_costs_only_its_tensors(tmp_path):
    case = AdapterCase("plain")
    tensors = load(case.base)
    shards = sorted(save_shards(tmp_path, tensors).glob("*.safetensors"))
    shards[list(tensors).index(f"{QUERY}.weight")].unlink()
    merged = ckptool.open(tmp_path, adapter=case.adapter)
    assert list(merged.lost) == [f"{QUERY}.weight"]
    for name in case.changed.keys() - merged.lost.keys():
        assert_close(merged[name][()], case.merged[name])


def test_an_adapter_that_is_cut_short_never_gives_the_bases_values(tmp_path):
    case = AdapterCase("plain", tmp_path)
    cut(case.adapter / "adapter_model.safetensors", -4)
    assert case.open().problems
    with pytest.raises(ckptool.CorruptError, match=r"adapter_model\.safetensors"):
        case.open()["model.layers.1.self_attn.v_proj.weight"][()]
