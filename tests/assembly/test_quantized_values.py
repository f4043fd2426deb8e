"""Dequantized weights have the values that their libraries compute, and slices read only what they need."""

import gc
import json
import random

import gguf
import ml_dtypes
import numpy as np
import pytest

import ckptool
from ckptool.assembly import derived
from ckptool.assembly.bands import Band
from ckptool.assembly.quantized import codes as packed_codes
from tests.formats.test_contract import random_index
from tests.support.cases import assert_same
from tests.support.files import save
from tests.support.jobs import read_bytes
from tests.support.quantized import CASES_OF_PLAIN_TENSORS, QUANTIZED_CASES, QuantizedCase, save_model

every_case = pytest.mark.parametrize("case", QUANTIZED_CASES, ids=repr)
RNG = np.random.default_rng(0)
E2M1 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def fp8(*shape):
    return (RNG.standard_normal(shape) * 50).astype(ml_dtypes.float8_e4m3fn)


def scales(*shape):
    return np.asarray(RNG.random(shape) + 0.5, np.float32)


def words(*shape):
    return RNG.integers(-(2**31), 2**31, shape, dtype=np.int32)


def dequantize(folder, tensors, settings=None, **config):
    checkpoint = ckptool.open(save_model(folder, tensors, settings, **config))
    assert not checkpoint.lost
    return {name: tensor[...] for name, tensor in checkpoint.items()}


@every_case
def test_values_and_slices_are_those_of_the_library(case, monkeypatch):
    checkpoint = ckptool.open(case.path)
    rng = random.Random(0)
    assert checkpoint.keys() == case.arrays.keys()
    assert checkpoint.problems == checkpoint.notes == []
    for name, values in case.arrays.items():
        case.assert_close(checkpoint[name][...], values)
    monkeypatch.setattr(derived, "_MAX_BOX_VALUES", 100)
    for name, values in case.arrays.items():
        for index in (random_index(values.shape, rng) for _ in range(10)):
            case.assert_close(checkpoint[name].read(index), values[(*index, ...)])


@pytest.mark.parametrize(
    ("fixture", "dtypes"),
    [
        ("bitsandbytes-layers", "bnb_fp4 bnb_int8 bnb_nf4 bnb_nf4"),
        ("gptq-overrides", "gptq_int2 gptq_int3 gptq_int4 gptq_int8"),
        ("mxfp4-experts", "mxfp4"),
        ("awq-gemm", "awq_int4"),
    ],
)
def test_a_listing_names_the_scheme_and_has_the_stored_size(fixture, dtypes):
    path = QuantizedCase(fixture).path
    rows = ckptool.ls(path)
    assert [row.dtype for row in rows] == dtypes.split()
    assert sum(row.nbytes for row in rows) == sum(row.nbytes for row in ckptool.ls(path, dequantize=False))
    assert {row.role for row in rows} == {"weight"}


@pytest.mark.parametrize("case", CASES_OF_PLAIN_TENSORS, ids=repr)
def test_each_part_may_be_in_a_shard_of_its_own(case, tmp_path):
    case = case.copy_to(tmp_path)
    stored = case.read_stored()
    (case.folder / "model.safetensors").unlink()
    shards = {name: f"model-{number:05}-of-{len(stored):05}.safetensors" for number, name in enumerate(stored, 1)}
    for name, shard in shards.items():
        save(case.folder / shard, {name: stored[name]})
    (case.folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    for name, tensor in ckptool.open(case.path).items():
        case.assert_close(tensor[...], case.arrays[name])

    # Whichever shard is lost, it costs one weight at the most, under the name that the model has for it.
    for shard in list(shards.values())[:8]:
        (case.folder / shard).rename(tmp_path / shard)
        checkpoint = ckptool.open(case.path)
        assert sorted([*checkpoint, *checkpoint.lost]) == sorted(case.arrays)
        assert len(checkpoint.lost) <= 1
        for name in checkpoint.lost:
            with pytest.raises(ckptool.MissingError, match=f'{shard}: tensor "{name}"'):
                checkpoint[name]
        (tmp_path / shard).rename(case.folder / shard)


@pytest.mark.parametrize(
    ("part", "shape", "settings"),
    [
        ("weight_scale", (), {"quant_method": "fp8", "activation_scheme": "static"}),
        ("weight_scale", (6, 1), {"quant_method": "fbgemm_fp8"}),
        ("weight_scale", (6,), {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}),
        ("weight_scale_inv", (), {"quant_method": "fp8", "weight_block_size": None}),
        ("scale_weight", (1,), None),
        ("qscale_weight", (), None),
    ],
)
def test_fp8_scales_multiply_whatever_their_name(tmp_path, part, shape, settings):
    codes = fp8(6, 6)
    scale = scales(*shape)
    dropped = {"a.input_scale": scales(), "attn.k_scale": scales(), "attn.v_scale": scales(2, 1, 1)}
    kept = {"norm.q_scale": scales(8), "norm.scale": scales(8)}
    found = dequantize(tmp_path, {"a.weight": codes, f"a.{part}": scale} | dropped | kept, settings)
    assert found.keys() == {"a.weight", *kept}
    assert_same(found["a.weight"], codes.astype(np.float32) * scale.reshape(-1, 1))


@pytest.mark.parametrize("settings", [None, {"quant_method": "fp8", "weight_block_size": [128, 128]}])
def test_blocks_at_the_edges_are_cut_short(tmp_path, settings):
    codes = fp8(2, 136, 258)
    scale = scales(2, 2, 3)
    tensors = {"e.up_proj": codes, "e.up_proj_scale_inv": scale, "e.up_proj_activation_scale": scales(2)}
    found = dequantize(tmp_path, tensors, settings)
    assert list(found) == ["e.up_proj"]
    assert_same(found["e.up_proj"], codes.astype(np.float32) * scale.repeat(128, 1).repeat(128, 2)[:, :136, :258])


def test_the_experts_of_an_fp8_model_may_be_mxfp4(tmp_path):
    codes = RNG.integers(16, size=(3, 64), dtype=np.uint8)
    exponents = RNG.integers(120, 130, (3, 2), dtype=np.uint8)
    tensors = {"w1.weight": (codes[:, ::2] | codes[:, 1::2] << 4).view(np.int8), "w1.scale": exponents}
    found = dequantize(tmp_path, tensors, {"quant_method": "fp8", "weight_block_size": [128, 128]})
    assert_same(found["w1.weight"], np.ldexp(E2M1[codes], exponents.repeat(32, 1).astype(int) - 127))


def test_the_scales_of_inputs_go_into_the_columns(tmp_path):
    codes = RNG.integers(-128, 128, (3, 5), dtype=np.int8)
    tensors = {"a.weight": codes, "a.weight_scale": scales(3), "a.pre_quant_scale": scales(5)}
    found = dequantize(tmp_path, tensors, {"quant_method": "modelopt", "quant_algo": "W8A8_SQ_PER_CHANNEL"})
    assert_same(found["a.weight"], codes * tensors["a.weight_scale"][:, None] * tensors["a.pre_quant_scale"])


def test_compressed_columns_may_be_reordered(tmp_path):
    codes = RNG.integers(-8, 8, (3, 12), dtype=np.int8)
    groups = RNG.permutation(np.arange(12, dtype=np.int32) // 4)
    tensors = {"a.weight": codes, "a.weight_scale": scales(3, 3), "a.weight_g_idx": groups}
    arguments = {"num_bits": 4, "group_size": 4, "actorder": "group"}
    settings = {"quant_method": "compressed-tensors", "config_groups": {"0": {"weights": arguments}}}
    assert_same(dequantize(tmp_path, tensors, settings)["a.weight"], codes * tensors["a.weight_scale"][:, groups])


@pytest.mark.parametrize(
    ("stored_word", "settings"),
    [
        (0x6543210F, {}),
        (0x76543210, {"checkpoint_format": "gptq_v2"}),
        (0x76543210 - 0x11111111, {"meta": {"quantizer": ["gptqmodel:2.2.0"]}}),
    ],
)
def test_a_gptq_zero_point_of_0_survives_each_writer(tmp_path, stored_word, settings):
    tensors = {"a.qweight": np.zeros((1, 8), np.int32), "a.qzeros": np.int32([[stored_word]]), "a.scales": scales(1, 8)}
    found = dequantize(tmp_path, tensors, {"quant_method": "gptq", "bits": 4} | settings)
    np.testing.assert_array_equal(found["a.weight"][:, 0], -np.arange(8, dtype=np.float32) * tensors["a.scales"][0])


@pytest.mark.parametrize(
    ("model_type", "is_transposed"), [("gpt2", True), ("gpt-sw3", True), ("clvp", True), ("gpt_bigcode", False)]
)
def test_gpt2_gets_its_own_orientation_back(tmp_path, model_type, is_transposed):
    case = QuantizedCase("awq-gemm")
    tensors = {name.replace("proj", "mlp.c_fc"): values for name, values in case.read_stored().items()}
    found = dequantize(tmp_path, tensors, case.read_settings(), model_type=model_type)["mlp.c_fc.weight"]
    case.assert_close(found.T if is_transposed else found, case.arrays["proj.weight"])


@pytest.mark.parametrize(
    ("method", "shape", "block"), [("tensor", (), None), ("row", (4,), None), ("block", (2, 2), [2, 4])]
)
def test_the_fp8_scales_of_gptqmodel_divide(tmp_path, method, shape, block):
    codes = fp8(4, 8)
    scale = scales(*shape) * np.float32(5000)
    settings = {"weight_scale_method": method, "weight_block_size": block, "weight_scale_semantics": "inverse"}
    found = dequantize(tmp_path, {"a.weight": codes, "a.weight_scale_inv": scale}, {"quant_method": "fp8"} | settings)
    divisors = scale.repeat(2, 0).repeat(4, 1) if block else scale.reshape(-1, 1)
    assert_same(found["a.weight"], codes.astype(np.float32) / divisors)


@pytest.mark.parametrize("inputs", [4, 6])
def test_the_stacked_experts_of_fbgemm_have_a_scale_for_each_output(tmp_path, inputs):
    tensors = {"e.down_proj": fp8(2, inputs, 4), "e.down_proj_scale": scales(2, 4, 1)}
    tensors |= {"e.gate_up_proj": fp8(2, 4, 4), "e.gate_up_proj_scale": scales(2, 1, 4)}
    found = dequantize(tmp_path, tensors, {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0})
    for name in ("e.down_proj", "e.gate_up_proj"):
        assert_same(found[name], tensors[name].astype(np.float32) * tensors[f"{name}_scale"].reshape(2, 1, 4))


def test_the_scale_beside_an_nvfp4_weight_of_gguf_multiplies(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    blocks = RNG.integers(0, 120, (2, 3, 36), dtype=np.uint8)
    factors = {"up": scales(1), "up_exps": scales(2)}
    for name, stored in (("up", blocks[0]), ("up_exps", blocks)):
        writer.add_tensor(f"{name}.weight", stored, raw_dtype=gguf.GGMLQuantizationType.NVFP4)
        writer.add_tensor(f"{name}.scale", factors[name])
        writer.add_tensor(f"{name}.input_scale", factors[name])
    writer.add_tensor("router.weight", scales(2, 2))
    writer.add_tensor("router.scale", scales(2))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    (tmp_path / "config.json").write_text('{"quantization_config": {"quant_method": "modelopt"}}')

    unscaled = gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType.NVFP4)
    checkpoint = ckptool.open(tmp_path / "model.gguf")
    assert list(checkpoint) == ["router.scale", "router.weight", "up.weight", "up_exps.weight"]
    np.testing.assert_array_equal(checkpoint["up.weight"][...], unscaled[0] * factors["up"])
    np.testing.assert_array_equal(checkpoint["up_exps.weight"][1:, 1], (unscaled[1:, 1] * factors["up_exps"][1]))
    np.testing.assert_array_equal(ckptool.open(checkpoint.path, dequantize=False)["up.weight"][...], unscaled[0])
    assert ckptool.info(checkpoint.path).model.quantization == "nvfp4"


def mlx_weight(module, *shape):
    """Return the stored tensors of an 8-bit weight with one group of 64 in each row, and its values."""
    codes = RNG.integers(256, size=(*shape, 64), dtype=np.uint8)
    scale, bias = scales(*shape, 1), scales(*shape, 1)
    tensors = {f"{module}.weight": codes.view(np.uint32), f"{module}.scales": scale, f"{module}.biases": bias}
    return tensors, codes * scale + bias


@pytest.mark.parametrize("own", [True, {"bits": 8, "group_size": None, "mode": "affine"}])
def test_a_layer_of_mlx_may_leave_its_settings_open(tmp_path, own):
    tensors, values = mlx_weight("lm_head", 3)
    settings = {"bits": 8, "group_size": 64 if own is True else 32, "lm_head": own, "model.norm": False}
    assert_same(dequantize(tmp_path, tensors, {}, quantization=settings)["lm_head.weight"], values)


@pytest.mark.parametrize(("model_type", "projection"), [("mixtral", "w3"), ("qwen3_moe", "up_proj")])
def test_the_experts_that_mlx_stacks_get_their_own_names_back(tmp_path, model_type, projection):
    tensors, values = mlx_weight("mlp.switch_mlp.up_proj", 2, 3)
    found = dequantize(tmp_path, tensors, {}, quantization={"bits": 8}, model_type=model_type)
    assert list(found) == [f"mlp.experts.{expert}.{projection}.weight" for expert in range(2)]
    assert_same(np.stack(list(found.values())), values)


def test_modelopt_drops_the_axes_of_the_scale_of_a_single_block(tmp_path):
    tensors = {"a.weight": fp8(128, 128), "a.weight_scale": scales()}
    found = dequantize(tmp_path, tensors, {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"})
    assert_same(found["a.weight"], tensors["a.weight"].astype(np.float32) * tensors["a.weight_scale"])


@pytest.mark.parametrize(
    ("fixture", "keys"),
    [
        ("gptq-auto-round", {"damp_percent": 0.1, "true_sequential": True, "model_file_base_name": "model"}),
        ("gptq-auto-round", {"dataset": "c4", "use_exllama": True, "exllama_config": {"version": 1}, "batch_size": 1}),
        (
            "gptq-auto-round",
            {"dynamic": {"-:.*attn.*": {}, "+:a": {"mse": 2.0}}, "meta": {"uri": "a"}, "lm_head": True},
        ),
        ("awq-gemm", {"backend": "autoawq", "do_fuse": True, "zero_point": True, "modules_to_not_convert": ["gate"]}),
        ("fp8-blocks", {"fmt": "e4m3", "scale_fmt": "ue8m0", "ignored_layers": ["a"], "kv_cache_scheme": "static"}),
        (
            "compressed-ragged",
            {"version": "0.9", "global_compression_ratio": 1.5, "sparsity_config": {"format": "dense"}},
        ),
    ],
)
def test_the_other_settings_of_published_models_change_nothing(tmp_path, fixture, keys):
    case = QuantizedCase(fixture)
    for name, values in dequantize(tmp_path, case.read_stored(), case.read_settings() | keys).items():
        case.assert_close(values, case.arrays[name])


@pytest.mark.parametrize(("model_type", "cause"), [("gpt2", '"gpt2" models'), ("deepseek_v3", "embed_q")])
def test_a_layout_that_only_mlx_loads_is_exported_to_a_file_but_to_no_folder(tmp_path, model_type, cause):
    tensors, values = mlx_weight("embed_q", 2, 3) if cause == "embed_q" else mlx_weight("embed_q", 3)
    (tmp_path / "model").mkdir()
    model = save_model(tmp_path / "model", tensors, {}, quantization={"bits": 8}, model_type=model_type)
    with pytest.raises(ckptool.UnsupportedError, match=cause):
        ckptool.export(model, f"{tmp_path}/out/", dtype="float32")
    assert not (tmp_path / "out").exists()
    ckptool.export(model, tmp_path / "out.safetensors")
    assert_same(ckptool.open(tmp_path / "out.safetensors")["embed_q.weight"][...], values)


def test_a_state_dict_in_memory_is_dequantized():
    tensors = {"a.weight": fp8(4, 8), "a.weight_scale": scales(4, 1)}
    assert_same(
        ckptool.open(tensors)["a.weight"][...], tensors["a.weight"].astype(np.float32) * tensors["a.weight_scale"]
    )


def test_each_part_of_a_pipeline_has_its_own_settings(tmp_path):
    case = QuantizedCase("awq-gemm")
    (tmp_path / "model_index.json").write_text(json.dumps({"unet": ["diffusers", "U"], "vae": ["diffusers", "V"]}))
    case.copy_to(tmp_path).folder.rename(tmp_path / "unet")
    (tmp_path / "vae").mkdir()
    plain = {"a.weight": scales(2, 2), "a.input_scale": scales(1)}
    save_model(tmp_path / "vae", plain, {})
    checkpoint = ckptool.open(tmp_path)
    assert list(checkpoint) == ["unet.proj.weight", "vae.a.input_scale", "vae.a.weight"]
    assert checkpoint.catalog().stored_parts["unet.proj.qweight"] == "unet.proj.weight"
    case.assert_close(checkpoint["unet.proj.weight"][...], case.arrays["proj.weight"])


LARGE = {
    "fp8": ({"weight": fp8(1024, 1024), "weight_scale_inv": scales(8, 8)}, {"quant_method": "fp8"}),
    "gptq": (
        {"qweight": words(128, 4096), "qzeros": words(8, 512), "scales": scales(8, 4096)},
        {"quant_method": "gptq", "bits": 4, "group_size": 128},
    ),
    "awq": (
        {"qweight": words(1024, 512), "qzeros": words(8, 512), "scales": scales(8, 4096)},
        {"quant_method": "awq", "group_size": 128},
    ),
}


@pytest.mark.parametrize("scheme", LARGE)
def test_a_listing_and_a_slice_read_few_bytes(tmp_path, reads, scheme):
    tensor = ckptool.open(save_model(tmp_path, *LARGE[scheme]))["weight"]
    assert sum(reads) < tensor.nbytes / 20
    reads.clear()
    corner = tensor[130:134, 250:260]
    assert sum(reads) < tensor.nbytes / 30
    assert_same(corner, tensor[...][130:134, 250:260])


@pytest.mark.parametrize("scheme", ["gptq", "awq"])
def test_transposed_codes_are_not_read_again_for_each_block(tmp_path, reads, monkeypatch, scheme):
    monkeypatch.setattr(packed_codes, "_MIN_BLOCK_BYTES", 20_000)
    checkpoint = ckptool.open(save_model(tmp_path, *LARGE[scheme]))
    data = read_bytes(checkpoint, "weight", run=ckptool.Run(threads=1, block_bytes=500_000))
    assert sum(reads) < 4 * checkpoint["weight"].nbytes
    reads.clear()
    assert data == checkpoint["weight"][...].tobytes()
    assert sum(reads) < 3 * checkpoint["weight"].nbytes
    monkeypatch.setattr(packed_codes, "_MIN_BLOCK_BYTES", 2**40)
    assert data == checkpoint["weight"][...].tobytes()


def test_a_band_of_codes_is_read_once_and_freed_though_blocks_share_its_words(tmp_path, reads, monkeypatch):
    monkeypatch.setattr(packed_codes, "_MIN_BLOCK_BYTES", 20_000)
    tensor = ckptool.open(save_model(tmp_path, *LARGE["awq"]))["weight"]
    reads.clear()
    for start in range(0, 4096, 407):  # Eight rows share a word, and the last block is too small for a band.
        tensor[start : start + 407]
    assert sum(reads) < 4 * tensor.nbytes
    assert not [item for item in gc.get_objects() if type(item) is Band and item._region[0] == range(512)]
