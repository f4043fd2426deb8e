"""`info` counts the parameters of the model, and not the values of the file."""

import json

import numpy as np
import pytest

import ckptool
from tests.support import pickles
from tests.support.cases import CASES, FIXTURES
from tests.support.files import save
from tests.support.quantized import QUANTIZED_CASES

EMBEDDING = np.arange(12, dtype=np.float32).reshape(4, 3)


def count(folder, arrays, config=None):
    if config is not None:
        (folder / "config.json").write_text(json.dumps({"model_type": "test", **config}))
    return ckptool.info(save(folder / "model.safetensors", arrays)).parameters


def test_a_lightning_checkpoint_counts_what_torch_calls_parameters():
    [case] = [case for case in CASES if "torch-lightning" in case.path]
    expected = sum(case.arrays[name].size for name, role in case.facts["roles"].items() if role == "weight")
    assert ckptool.info(case.path).parameters == expected


def test_the_inner_tensors_of_a_subclass_are_not_counted_again(tmp_path):
    def subclass(name, **inner):
        kind = pickles.Named(name)
        rebuild = pickles.Named("torch._utils._rebuild_wrapper_subclass")
        arguments = (kind, pickles.Named("torch.float32"), (4, 3), (3, 1), 0)
        return pickles.Call("torch._tensor._rebuild_from_type_v2", rebuild, kind, arguments, inner)

    codes = subclass("torchao.Layout", int_data=pickles.tensor(EMBEDDING), scale=pickles.tensor(EMBEDDING[0]))
    path = pickles.save(tmp_path / "m.pt", {"fc.weight": subclass("torchao.Tensor", tensor_impl=codes)})
    assert "fc.weight.tensor_impl.int_data" in ckptool.open(path)
    assert ckptool.info(path).parameters == 12


def test_masks_are_no_parameters(tmp_path):
    assert count(tmp_path, {"wte.weight": EMBEDDING, "h.0.attn.bias": np.ones((1, 1, 8, 8))}) == 12


@pytest.mark.parametrize("case", QUANTIZED_CASES, ids=repr)
@pytest.mark.parametrize("dequantize", [False, True])
def test_quantized_weights_count_at_their_real_size(case, dequantize):
    expected = sum(values.size for values in case.arrays.values())
    assert ckptool.info(case.path, dequantize=dequantize).parameters == expected


def test_tensors_that_share_their_values_count_once(tmp_path):
    flat = pickles.Stored(np.arange(12))
    offsets = {"first": 0, "tied": 0, "second": 6}
    content = {name: pickles.tensor(flat, (2, 3), offset) for name, offset in offsets.items()}
    info = ckptool.info(pickles.save(tmp_path / "m.pt", content))
    assert (info.elements, info.parameters) == (18, 12)
    assert "tied" in info.notes[0]


@pytest.mark.parametrize(
    ("config", "head", "expected"),
    [
        ({"tie_word_embeddings": True}, EMBEDDING, 12),
        ({"text_config": {"tie_word_embeddings": True}}, EMBEDDING, 12),
        ({"tie_word_embeddings": False}, EMBEDDING, 24),
        ({"tie_word_embeddings": True}, EMBEDDING + 1, 24),
        ({}, EMBEDDING, 12),
        (None, EMBEDDING, 12),
        ({}, EMBEDDING + 1, 24),
    ],
)
def test_a_head_that_is_stored_beside_the_embedding(tmp_path, config, head, expected):
    assert count(tmp_path, {"model.embed_tokens.weight": EMBEDDING, "lm_head.weight": head}, config) == expected


def test_an_encoder_and_a_decoder_share_one_embedding(tmp_path):
    names = ["shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight"]
    assert count(tmp_path, dict.fromkeys(names, EMBEDDING), {}) == 12


def test_a_note_gives_the_count_of_a_class_that_drops_the_pooler(tmp_path):
    arrays = {"bert.embeddings.word_embeddings.weight": EMBEDDING, "bert.pooler.dense.bias": np.ones(3)}
    assert count(tmp_path, arrays, {"architectures": ["BertForMaskedLM"]}) == 15
    assert "BertForMaskedLM loads 12 " in ckptool.info(tmp_path).notes[-1]
    count(tmp_path, arrays, {"architectures": ["BertModel"]})
    assert not ckptool.info(tmp_path / "model.safetensors").notes


def test_a_moving_average_is_no_second_model(tmp_path):
    assert count(tmp_path, {"model.w": EMBEDDING, "model_ema.w": EMBEDDING + 1}) == 12
    assert count(tmp_path, {"model.w": EMBEDDING, "ema.w": np.ones(5)}) == 17


def test_the_frozen_norms_of_a_detector_are_no_parameters(tmp_path):
    names = ["weight", "bias", "running_mean", "running_var"]
    arrays = {f"model.backbone.conv_encoder.model.bn1.{name}": np.ones(4) for name in names}
    arrays |= {f"head.bn1.{name}": np.ones(3) for name in names}
    assert count(tmp_path, arrays) == 6


def test_a_lost_shard_gives_no_count_that_is_too_low(tmp_path):
    for file in sorted((FIXTURES / "checkpoints/safetensors-sharded").iterdir())[1:]:
        (tmp_path / file.name).write_bytes(file.read_bytes())
    info = ckptool.info(tmp_path)
    assert info.parameters is None
    assert "not counted" in info.notes[-1]


def test_optimizer_state_alone_has_no_parameters(tmp_path):
    assert count(tmp_path, {"state.0.exp_avg": EMBEDDING}) is None


@pytest.mark.parametrize(
    ("factors", "alpha"),
    [
        (("lora_unet_to_q.lora_down.weight", "lora_unet_to_q.lora_up.weight"), "lora_unet_to_q.alpha"),
        (("unet.to_q.lora.down.weight", "unet.to_q.lora.up.weight"), "unet.to_q.alpha"),
        (("transformer.to_q.lora_A.weight", "transformer.to_q.lora_B.weight"), "transformer.to_q.alpha"),
        (("to_q.lora_A.default.weight", "to_q.lora_B.default.weight"), "to_q.lora_alpha"),
        (("lora_te_fc1.hada_w1_a", "lora_te_fc1.hada_w1_b"), "lora_te_fc1.alpha"),
        (("lora_te_fc1.lokr_w1", "lora_te_fc1.lokr_w2"), "lora_te_fc1.alpha"),
    ],
)
def test_an_adapters_alpha_is_no_parameter_but_a_learned_alpha_is(factors, alpha):
    tensors = {name: np.ones((2, 5), np.float32) for name in factors}
    assert ckptool.info(tensors | {alpha: np.array(8.0), "rezero.alpha": np.array(0.0)}).parameters == 21
