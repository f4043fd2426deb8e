"""Conversions that have every value, but not where the program that reads them will look."""

import gguf
import numpy as np
import pytest

import ckptool
from tests.support.conversions import interleave_halves

RNG = np.random.default_rng(0)
WIDTH, HEADS, HEAD = 64, 4, 16
Q, K, V = (RNG.normal(size=(WIDTH, WIDTH)).astype("f4") for _ in range(3))
SPLIT = {
    f"model.layers.0.self_attn.{letter}_proj.weight": array for letter, array in zip("qkv", (Q, K, V), strict=True)
}
FUSED = {"model.layers.0.self_attn.qkv_proj.weight": np.concatenate([Q, K, V])}


def draw(*shape):
    return RNG.normal(size=shape).astype("f4")


def write_gguf(path, architecture, tensors):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_head_count(HEADS)
    for name, values in tensors.items():
        writer.add_tensor(f"blk.0.{name}.weight", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def exit_codes(a, b):
    """Return the exit codes of both directions."""
    return {ckptool.diff(a, b, match=True).exit_code, ckptool.diff(b, a, match=True).exit_code}


ORDERS = {
    "kept": lambda values: values,
    "interleaved": lambda values: interleave_halves(values, HEAD),
    "in larger heads": lambda values: interleave_halves(values, 2 * HEAD),
    "backwards": lambda values: values.reshape(HEADS, -1, 2, WIDTH).swapaxes(1, 2).reshape(values.shape),
}


@pytest.mark.parametrize("source", [SPLIT, FUSED], ids=["split", "fused"])
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    ("architecture", "right"),
    [("llama", "interleaved"), ("smollm3", "interleaved"), ("qwen2", "kept"), ("command-r", "kept")],
)
def test_only_the_order_of_rows_that_llama_cpp_expects_passes(tmp_path, source, order, architecture, right):
    tensors = {"attn_q": ORDERS[order](Q), "attn_k": ORDERS[order](K), "attn_v": V}
    assert exit_codes(source, write_gguf(tmp_path / "b.gguf", architecture, tensors)) == {int(order != right)}


@pytest.mark.parametrize(("architecture", "is_known"), [("qwen2", True), ("new", False)])
def test_the_verdict_says_if_the_order_of_rows_is_unknown(tmp_path, architecture, is_known):
    converted = write_gguf(tmp_path / "b.gguf", architecture, {"attn_q": Q, "attn_k": K, "attn_v": V})
    assert ("rows was not checked" in ckptool.diff(SPLIT, converted, match=True).verdict) != is_known


@pytest.mark.parametrize(("halves", "exit_code"), [([Q, K], 0), ([K, Q], 1)])
def test_a_fused_ffn_up_begins_with_the_gate(tmp_path, halves, exit_code):
    source = {"model.layers.0.mlp.gate_proj.weight": Q, "model.layers.0.mlp.up_proj.weight": K}
    converted = write_gguf(tmp_path / "b.gguf", "phi3", {"ffn_up": np.concatenate(halves)})
    assert exit_codes(source, converted) == {exit_code}


@pytest.mark.parametrize(("parts", "exit_code"), [([Q, V, K], 0), ([Q, K, V], 1)])
def test_codegen_has_the_value_before_the_key(parts, exit_code):
    fused = np.concatenate([part.reshape(4, -1, WIDTH) for part in parts], axis=1).reshape(-1, WIDTH)
    assert exit_codes(SPLIT, {"transformer.h.0.attn.qkv_proj.weight": fused}) == {exit_code}


@pytest.mark.parametrize(("order", "exit_code"), [("qkv", 0), ("qvk", 1)])
def test_a_bias_is_fused_as_its_weight_is(order, exit_code):
    biases = {letter: draw(WIDTH) for letter in "qkv"}
    source = SPLIT | {f"model.layers.0.self_attn.{letter}_proj.bias": bias for letter, bias in biases.items()}
    fused = {"mix.weight": np.concatenate([Q, K, V]), "mix.bias": np.concatenate([biases[letter] for letter in order])}
    assert exit_codes(source, fused) == {exit_code}


def test_one_of_two_layers_is_transposed():
    source = {"layers.0.out.weight": Q, "layers.1.out.weight": K}
    report = ckptool.diff(source, source | {"layers.1.out.weight": K.T}, match=True)
    assert (report.exit_code, [row.name for row in report if row.odd_layout]) == (1, ["layers.1.out.weight"])


@pytest.mark.parametrize(("numbers", "exit_code"), [([0, 1], 0), ([1, 2], 0), ([1, 0], 1)])
def test_layers_keep_their_order_under_other_names(numbers, exit_code):
    source = {"layers.0.mix.weight": Q, "layers.1.mix.weight": K}
    converted = {f"blocks.{number}.stir.weight": values for number, values in zip(numbers, (Q, K), strict=True)}
    assert exit_codes(source, converted) == {exit_code}


def test_a_fusion_is_not_taken_for_a_padded_vocabulary():
    embedding, gate, up = draw(100, WIDTH), draw(128, WIDTH), draw(128, WIDTH)
    source = {"embed_tokens.weight": embedding, "mlp.gate_proj.weight": gate, "mlp.up_proj.weight": up}
    assert exit_codes(source, {"t0": embedding, "t1": np.concatenate([gate, up])}) == {0}
