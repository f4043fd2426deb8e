"""What real converters and quantizers change on purpose passes `diff` with `match=True`, and a mistake in it fails."""

import json

import numpy as np
import pytest

import ckptool
from tests.formats.test_onnx import raw, write_model
from tests.jobs.test_conversion_verdict import MODEL, draw, faults, write_gguf
from tests.support.files import save
from tests.support.tensorflow_files import field

LAYER = "model.layers.0."


@pytest.mark.parametrize(("architecture", "is_excused"), [("bert", True), ("qwen2", False)])
def test_only_an_encoder_may_lose_its_head(tmp_path, architecture, is_excused):
    head = {"lm_head.dense.weight": draw(32, 32), "lm_head.bias": draw(8)}
    converted = write_gguf(tmp_path / "b.gguf", MODEL, architecture=architecture)
    assert faults(MODEL | head, converted) == (set() if is_excused else set(head))


@pytest.mark.parametrize(("kept", "is_right"), [(slice(2, None), True), (slice(-2), False), (slice(3, None), False)])
def test_positions_may_start_after_the_padding_token(tmp_path, kept, is_right):
    name, table = "embeddings.position_embeddings.weight", draw(34, 32)
    converted = write_gguf(tmp_path / "b.gguf", MODEL | {"position_embd.weight": table[kept]}, architecture="bert")
    assert bool(faults(MODEL | {name: table}, converted)) != is_right
    assert bool(faults(converted, MODEL | {name: table})) != is_right


def write_onnx(path, tensors):
    return write_model(path, *(raw(name, values) for name, values in tensors.items()))


@pytest.mark.parametrize(
    ("table", "factor", "is_right"), [("token_type", 1, True), ("token_type", 2, False), ("word", 1, False)]
)
def test_an_export_may_hold_the_output_of_an_embedding_for_constant_ids(tmp_path, table, factor, is_right):
    name, values = f"embeddings.{table}_embeddings.weight", draw(2, 32)
    converted = write_onnx(tmp_path / "b.onnx", MODEL | {"embedding_1": values[np.zeros((1, 8), int)] * factor})
    assert faults(MODEL | {name: values}, converted) == (set() if is_right else {name})


@pytest.mark.parametrize("factor", [1, 2])
def test_an_export_may_hold_the_bias_of_attention_for_each_pair_of_positions(tmp_path, factor):
    name, table = "attention.relative_position_bias_table", draw(9, 3)
    bias = table[np.arange(16).reshape(4, 4) % 9].transpose(2, 0, 1)[None] * factor
    converted = write_onnx(tmp_path / "b.onnx", MODEL | {"onnx::Add_7": bias})
    assert bool(faults(MODEL | {name: table}, converted)) == (factor != 1)


def test_an_export_adds_constants_for_a_norm_and_drops_the_mask_token(tmp_path):
    original = MODEL | {"embeddings.mask_token": draw(1, 48)}
    converted = write_onnx(tmp_path / "b.onnx", MODEL | {"/norm/Constant_output_0": np.zeros(32, "f4")})
    assert faults(original, converted) == set()
    assert faults(original, MODEL) == {"embeddings.mask_token"}


def test_a_matrix_is_not_taken_for_the_padding_of_a_short_embedding(tmp_path):
    original = {"embeddings.mask_token": draw(1, 48), "fc2.weight": draw(48, 64)}
    exported = {"onnx::MatMul_1": original["fc2.weight"].T, "onnx::Reshape_2": np.array([1, -1], np.int64)}
    converted = write_onnx(tmp_path / "b.onnx", exported)
    assert faults(original, converted) == set()


@pytest.mark.parametrize("modules", [("query", "key"), ("q_proj", "k_proj")], ids=["as saved", "renamed"])
@pytest.mark.parametrize("is_swapped", [False, True])
def test_a_nameless_weight_must_be_used_in_its_own_module(tmp_path, modules, is_swapped):
    weights = {f"layers.0.{name}.weight": draw(32, 32) for name in ("query", "key")}
    biases = {f"layers.0.{name}.bias": draw(32) for name in ("query", "key")}
    stored = list(weights.values())[:: -1 if is_swapped else 1]
    tensors, nodes = [], b""
    for number, (module, weight, bias) in enumerate(zip(modules, stored, biases.values(), strict=True)):
        name, output = f"onnx::MatMul_{number}", f"/net/layers/layers.0/{module}/MatMul_output_0"
        tensors += [raw(name, weight.T), raw(f"net.layers.0.{module}.bias", bias)]
        nodes += field(1, field(1, b"x") + field(1, name.encode()) + field(2, output.encode()) + field(4, b"MatMul"))
    converted = write_model(tmp_path / "b.onnx", *tensors, graph=nodes)
    for sides in ((weights | biases, converted), (converted, weights | biases)):
        report = ckptool.diff(*sides, match=True)
        assert (report.exit_code, sum(bool(row.odd_layout) for row in report)) == ((1, 2) if is_swapped else (0, 0))


def test_a_buffer_is_not_paired_with_a_constant_that_merely_has_its_shape(tmp_path):
    converted = write_onnx(tmp_path / "b.onnx", MODEL | {"val_7": np.zeros((1, 512), np.int64)})
    assert faults(MODEL | {"position_ids": np.arange(512)[None]}, converted) == set()


@pytest.mark.parametrize("own", ["one.weight", "other.weight"])
def test_a_folded_layer_must_keep_its_name_where_b_has_that(own):
    kernels = {"one.weight": draw(8, 3, 3, 3), "other.weight": draw(8, 3, 3, 3)}
    scale, shift, mean, variance = 1 + 3 * np.abs(draw(4, 8))
    norm = {"bn.weight": scale, "bn.bias": shift, "bn.running_mean": mean, "bn.running_var": variance}
    factors = scale / np.sqrt(variance + np.float32(1e-5))
    folded = dict.fromkeys(kernels, kernels["other.weight"]) | {"one.bias": shift - mean * factors}
    folded[own] = kernels["one.weight"] * factors[:, None, None, None]
    assert bool(faults(MODEL | kernels | norm, MODEL | folded)) == (own != "one.weight")


@pytest.mark.parametrize("is_transposed", [True, False])
def test_latent_attention_is_split_into_keys_and_values(tmp_path, is_transposed):
    name, heads = LAYER + "self_attn.kv_b_proj.weight", draw(4, 24, 32)
    keys = heads[:, :16].swapaxes(1, 2) if is_transposed else heads[:, :16].reshape(4, 32, 16)
    split = {"blk.0.attn_k_b.weight": keys.copy(), "blk.0.attn_v_b.weight": heads[:, 16:].copy()}
    original, converted = MODEL | {name: heads.reshape(96, 32)}, write_gguf(tmp_path / "b.gguf", MODEL | split)
    assert faults(original, converted) == (set() if is_transposed else {name})
    assert faults(converted, original) == (set() if is_transposed else {"blk.0.attn_k_b.weight"})


def write_int4(folder, tensors):
    """Round the matrices to four bits in groups of 64, and store them as compressed-tensors does."""
    stored = {}
    for name, values in tensors.items():
        if values.ndim == 2:
            groups = values.reshape(len(values), -1, 64)
            scales = np.abs(groups).max(axis=2) / 7 + np.float32(1e-30)
            stored[name + "_scale"] = scales
            values = np.round(groups / scales[..., None]).astype(np.int8).reshape(values.shape)
        stored[name] = values
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 64, "symmetric": True}
    config = {"quant_method": "compressed-tensors", "format": "int-quantized"}
    config["config_groups"] = {"group_0": {"targets": ["Linear"], "weights": weights}}
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    save(folder / "model.safetensors", stored)
    return folder


NORM, GATE, UP, DOWN = (
    f"{LAYER}{module}.weight"
    for module in ("post_attention_layernorm", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
)
BLOCK = {NORM: 1 + draw(256), GATE: draw(512, 256), UP: draw(512, 256), DOWN: draw(256, 512)}


@pytest.mark.parametrize("forgotten", [None, NORM, GATE, DOWN])
def test_rescaled_channels_must_cancel(tmp_path, forgotten):
    inputs, inner = np.exp(10 * draw(256)), np.exp(10 * draw(512))
    rescaled = {NORM: BLOCK[NORM] / inputs, GATE: BLOCK[GATE] * inputs, DOWN: BLOCK[DOWN] * inner}
    rescaled[UP] = BLOCK[UP] * inputs / inner[:, None]
    converted = write_int4(tmp_path, rescaled | ({forgotten: BLOCK[forgotten]} if forgotten else {}))
    assert bool(faults(BLOCK, converted)) == bool(faults(converted, BLOCK)) == bool(forgotten)


def test_a_fine_tune_is_no_rescaling(tmp_path):
    tuned = {name: values + values.std() * np.sign(draw(*values.shape)) for name, values in BLOCK.items()}
    assert faults(BLOCK, write_int4(tmp_path, tuned)) == set(BLOCK)


def test_a_slightly_wrong_norm_is_no_rescaling(tmp_path):
    assert faults(BLOCK, write_int4(tmp_path, BLOCK | {NORM: BLOCK[NORM] * 1.01})) == {NORM}


@pytest.mark.parametrize(("kept", "expected"), [(1, set()), (0, {UP})])
def test_errors_that_were_fed_back_may_outgrow_the_values(tmp_path, kept, expected):
    values = BLOCK[UP].copy()
    values[7] *= kept
    values[7, np.abs(BLOCK[UP][7]).argmin()] += 8 * np.abs(BLOCK[UP][7]).max()
    assert faults(BLOCK, write_int4(tmp_path, BLOCK | {UP: values})) == expected
