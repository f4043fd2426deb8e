import json

import gguf
import numpy as np
import pytest

import ckptool
from tests.support.files import save
from tests.support.jobs import command, json_lines
from tests.support.terminal import on_terminal

EMBEDDING = np.random.default_rng(0).standard_normal((6, 8)).astype(np.float32)
CONFIG = {
    "model_type": "llama",
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100000,
    "vocab_size": 6,
    "eos_token_id": 2,
}
KEYS = {
    "head_count": 4,
    "head_count_kv": 2,
    "layer_norm_rms_eps": 1e-5,
    "rope_freq_base": 100000.0,
    "vocab_size": 6,
    "token_list": list("abcdef"),
    "eos_token_id": 2,
}
YARN = {"rope_scaling_type": gguf.RopeScalingType.YARN, "rope_scaling_factor": 4.0}
LLAMA3 = {"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}
LONGROPE = {"rope_scaling": {"type": "su", "long_factor": [1.1, 2.3]}}


def save_model(folder, **changes):
    """A key that ends in `config`, other than `text_config`, is a file of its own."""
    save(folder / "model.safetensors", {"model.embed_tokens.weight": EMBEDDING})
    for name in ("generation_config", "tokenizer_config"):
        if name in changes:
            (folder / f"{name}.json").write_text(json.dumps(changes.pop(name)))
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    return folder


def save_gguf(path, tensors=(), **changes):
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in (KEYS | changes).items():
        if value is not None:
            getattr(writer, f"add_{key}")(value)
    for name, values in {"token_embd.weight": EMBEDDING, **dict(tensors)}.items():
        writer.add_tensor(name, np.array(values, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def differences(a, b, **options):
    rows = ckptool.diff(a, b, **options)
    return {row.name: (row.value_a, row.value_b) for row in rows if row.status == "setting"}


@pytest.mark.parametrize(
    ("config", "keys", "name", "values"),
    [
        ({}, {"rope_freq_base": 10000.0}, "rope_theta", (100000, 10000)),
        ({}, {"rope_freq_base": None}, "rope_theta", (100000, 10000)),
        ({"rope_theta": None}, {}, "rope_theta", (10000, 100000)),
        ({}, {"layer_norm_rms_eps": 1e-6}, "norm_eps", (1e-5, 1e-6)),
        ({}, {"head_count": 8}, "num_attention_heads", (4, 8)),
        ({}, {"head_count_kv": None}, "num_key_value_heads", (2, 4)),
        ({}, {"head_count_kv": [0, 1]}, "num_key_value_heads", (2, [0, 1])),
        ({"multi_query": True}, {}, "num_key_value_heads", (1, 2)),
        ({}, {"layer_norm_eps": 1e-3, "tensors": {"output_norm.bias": [0]}}, "norm_eps", (1e-5, 1e-3)),
        ({}, {"vocab_size": 7}, "vocab_size", (6, 7)),
        ({}, {"token_list": list("abcde")}, "vocab_size", (6, 5)),
        ({"eos_token_id": [1, 2]}, {"eos_token_id": 0}, "eos_token_id", ([1, 2], 0)),
        ({"eos_token_id": None, "tokenizer_config": {"eos_token": "d"}}, {}, "eos_token_id", ("d", 2)),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, {}, "rope_type", ("yarn", "none")),
        ({"rope_scaling": {"type": "yarn", "factor": 2}}, YARN, "rope_factor", (2, 4)),
        (LLAMA3, {}, "rope_type", ("llama3", "none")),
        (LLAMA3, {"tensors": {"rope_freqs.weight": [1, 3, 32, 32]}}, "rope_factor", (8, 32)),
        (LONGROPE, {"tensors": {"rope_factors_long.weight": [1.1, 2]}}, "rope_long_factor", ([1.1, 2.3], [1.1, 2])),
    ],
)
def test_a_wrong_setting_fails_in_either_order(tmp_path, config, keys, name, values):
    model, converted = save_model(tmp_path / "model", **config), save_gguf(tmp_path / "model.gguf", **keys)
    assert differences(model, converted, match=True) == {name: values}
    assert differences(converted, model, match=True) == {name: values[::-1]}
    report = ckptool.diff(model, converted, match=True)
    assert report.exit_code == 1
    assert f"{name} is {values[0]}" in report.verdict


@pytest.mark.parametrize(
    ("config", "keys"),
    [
        ({}, {}),
        ({"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": 1e5}}, {}),
        ({"rope_theta": None, "rope_parameters": {"full_attention": {"rope_theta": 1e5}}}, {}),
        ({"rope_theta": 11158839.92507748}, {"rope_freq_base": 11158839.92507748}),
        ({"rope_theta": 10000}, {"rope_freq_base": None}),
        ({"rope_theta": None, "model_type": "gemma3"}, {}),
        ({"text_config": CONFIG, "vocab_size": 99, "num_attention_heads": 1}, {}),
        ({"num_attention_heads": None, "n_head": 4, "rms_norm_eps": None, "layer_norm_epsilon": 1e-5}, {}),
        ({"num_key_value_heads": None}, {"head_count_kv": 4}),
        ({"kv_lora_rank": 16}, {"head_count_kv": 1}),
        ({}, {"head_count_kv": [0, 2]}),
        ({"vocab_size": 5}, {}),
        ({"eos_token_id": [1, 2]}, {}),
        ({"eos_token_id": 0, "generation_config": {"eos_token_id": [2, 0]}}, {}),
        ({"eos_token_id": 0, "tokenizer_config": {"eos_token": {"content": "c"}}}, {}),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, YARN),
        ({"rope_scaling": {"type": "dynamic", "factor": 4}}, {}),
        ({}, {"rope_scaling_type": gguf.RopeScalingType.LINEAR, "rope_scaling_factor": 1.0}),
        (LLAMA3, {"tensors": {"rope_freqs.weight": [1, 3, 8, 8]}}),
        (LLAMA3, {"tensors": {"rope_freqs.weight": [1, 1, 1, 3]}}),
        (LONGROPE, {"tensors": {"rope_factors_long.weight": [1.1, 2.3]}}),
        ({"rope_scaling": "yarn", "vocab_size": [6], "rms_norm_eps": 10**400, "model_type": {}}, {}),
    ],
)
def test_other_spellings_of_a_setting_agree(tmp_path, config, keys):
    model, converted = save_model(tmp_path / "model", **config), save_gguf(tmp_path / "model.gguf", **keys)
    assert differences(model, converted, match=True) == differences(converted, model, match=True) == {}


def test_two_configs_or_two_gguf_files_are_compared_unless_tensors_are_selected(tmp_path):
    a, b = save_model(tmp_path / "a", hidden_act="silu"), save_model(tmp_path / "b", hidden_act="relu", eos_token_id=1)
    assert differences(a, b) == {"hidden_act": ("silu", "relu"), "eos_token_id": (2, 1)}
    assert ckptool.diff(a, b, role="weight").exit_code == 1
    for options in ({"select": "*"}, {"index": "0"}, {"keys": True}):
        assert ckptool.diff(a, b, **options).exit_code == 0
    a, b = save_gguf(tmp_path / "a.gguf"), save_gguf(tmp_path / "b.gguf", rope_freq_base=5e5)
    assert differences(a, b) == {"rope_theta": (1e5, 5e5)}


def test_the_verdict_of_a_conversion_says_which_settings_were_not_compared(tmp_path):
    model, converted = save_model(tmp_path / "model", rms_norm_eps=None), save_gguf(tmp_path / "model.gguf")
    report = ckptool.diff(model, converted, match=True)
    assert (report.exit_code, report.verdict.rpartition(": ")[2]) == (0, "norm_eps")
    assert "Settings were not compared" in ckptool.diff(model, converted, "*", match=True).verdict
    for path in (tmp_path / "alone.safetensors", model / "beside.safetensors"):
        report = ckptool.diff(model / "model.safetensors", save(path, {"wte.weight": EMBEDDING}), match=True)
        assert report.exit_code == 0
        assert "Settings were not compared" in report.verdict


def test_a_damaged_config_is_an_error_of_a_conversion_alone(tmp_path):
    a, b = save_model(tmp_path / "a"), save_model(tmp_path / "b")
    (b / "config.json").write_text('{"rope_theta": 1')
    report = ckptool.diff(a, b, match=True)
    assert report.exit_code == 2
    assert "config.json" in str(report.errors[0])
    assert ckptool.diff(a, b).exit_code == 0


def test_the_command_shows_both_values(tmp_path):
    arguments = ["diff", save_model(tmp_path / "a"), save_gguf(tmp_path / "b.gguf", head_count=8), "--match"]
    row = json_lines(command(*arguments, "--json", code=1).stdout)[-1]
    assert [row[key] for key in ("name", "status", "value_a", "value_b")] == ["num_attention_heads", "setting", 4, 8]
    assert b"num_attention_heads is 4 in A and 8 in B" in command(*arguments, code=1).stderr
    assert "setting 4 -> 8" in on_terminal(*arguments, code=1)
