"""A weight that cannot be dequantized is refused by name, and costs no other tensor."""

import json

import ml_dtypes
import numpy as np
import pytest

import ckptool
from ckptool import CorruptError, MissingError, UnsupportedError
from tests.support.cases import Case, assert_same
from tests.support.files import save
from tests.support.jobs import command
from tests.support.quantized import CASES_OF_PLAIN_TENSORS, QUANTIZED_CASES, QuantizedCase, save_model

AMBIGUOUS = {
    "gptq-overrides": ("int2.g_idx", "int3.g_idx", "int4.qweight", "int4.scales", "int8.qweight"),
    "comfyui-layers": ("mxfp8.weight",),
}
"""Without these parts, or with half of them, a layer fits the settings of another."""
NORM = {"norm.weight": np.ones(4, np.float32)}
CODES = np.ones((4, 32), ml_dtypes.float8_e4m3fn)
FLOATS = np.ones((4, 32), np.float16)
BYTES = np.ones((4, 32), np.uint8)
SCALE = np.float32([[0.5]])
ROTATION = {"config_groups": {"r4": {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": "input"}]}}}


def assert_refused(folder, name, error, words):
    checkpoint = ckptool.open(folder)
    with pytest.raises(error, match=words) as caught:
        checkpoint[name][...]
    assert caught.value.tensor == name
    if error is UnsupportedError:  # Nothing is wrong with the file.
        assert name in checkpoint
        assert checkpoint.problems == []
        assert "`dequantize=False`" in str(caught.value)
    assert ckptool.info(folder).parameters is None
    assert checkpoint["norm.weight"][...].size


@pytest.mark.parametrize("case", CASES_OF_PLAIN_TENSORS, ids=repr)
def test_no_part_can_be_missing_or_cut_short_and_leave_wrong_values(case, tmp_path):
    stored = case.read_stored()
    case = case.copy_to(tmp_path)
    for name, values in stored.items():
        if name in AMBIGUOUS.get(case.name, ()):
            continue
        variants = [{other: stored[other] for other in stored if other != name}]
        if values.size > 1 and name not in ("norm.weight", "head.weight", "fp8.weight", "tensor.weight"):
            variants.append(stored | {name: values[: len(values) // 2]})
        for tensors in variants:
            ckptool.ReaderCache.shared().clear()
            checkpoint = ckptool.open(save_model(case.folder, tensors))
            listed = checkpoint.keys() & case.arrays.keys()
            weights = {weight for weight in listed if not checkpoint[weight].entry.error}
            assert len(weights) >= len(case.arrays) - 1
            # Only the scales of codes that are gone altogether may be left as stored.
            assert all("scale" in other or "biases" in other for other in checkpoint.keys() - listed), name
            for weight in weights:
                case.assert_close(checkpoint[weight][...], case.arrays[weight])


@pytest.mark.parametrize(
    ("fixture", "name", "change", "error", "words"),
    [
        ("awq-gemm", "proj.weight", {"quant_method": "hqq"}, UnsupportedError, 'method "hqq"'),
        ("awq-gemm", "proj.weight", {"version": "gemv_fast"}, UnsupportedError, 'layout "gemv_fast"'),
        ("awq-gemm", "proj.weight", {"bits": 3}, UnsupportedError, "3 bits"),
        ("awq-gemm", "proj.weight", {"bits": "four"}, UnsupportedError, "awq settings .*bits"),
        ("awq-gemm", "proj.weight", {"group_size": 16}, CorruptError, "group size 16 does not fit"),
        ("awq-gemm", "proj.weight", {"quant_method": "gptq"}, CorruptError, "does not fit"),
        ("awq-gemm", "proj.weight", {"quant_method": "fp8"}, UnsupportedError, 'no known layout of "fp8"'),
        ("awq-gemm", "proj.weight", None, UnsupportedError, "config.json"),
        ("gptq-auto-round", "int4.weight", {"quant_method": "gptq", "format": "bitblas"}, UnsupportedError, "bitblas"),
        ("gptq-auto-round", "int4.weight", {"is_marlin_format": True}, UnsupportedError, "marlin"),
        ("gptq-auto-round", "int4.weight", {"desc_act": True}, MissingError, "int4.g_idx"),
        ("gptq-auto-round", "int5.weight", {"extra_config": {}}, CorruptError, "of 4 bits"),
        ("fp8-blocks", "proj.weight", {"weight_block_size": [16, 16]}, CorruptError, "weight_scale_inv. does not fit"),
        ("fp8-blocks", "proj.weight", None, UnsupportedError, "block size"),
        ("compressed-ragged", "block.weight", {"transform_config": ROTATION}, UnsupportedError, '"r4"'),
        ("compressed-ragged", "block.weight", {"config_groups": {}}, CorruptError, "config group"),
    ],
)
def test_settings_that_are_unknown_or_do_not_fit(tmp_path, fixture, name, change, error, words):
    case = QuantizedCase(fixture)
    settings = None if change is None else case.read_settings() | change
    assert_refused(save_model(tmp_path, case.read_stored() | NORM, settings), name, error, words)


def test_the_codes_of_an_unknown_method_are_refused_whatever_their_names(tmp_path):
    save_model(tmp_path, {"a.codes": np.zeros((4, 4), np.uint8)} | NORM, {"quant_method": "aqlm"})
    assert_refused(tmp_path, "a.codes", UnsupportedError, '"aqlm"')


def test_sparse_formats_are_refused_by_name(tmp_path):
    tensors = {"a.compressed": np.ones((2, 4), np.float16), "a.bitmask": np.zeros((2, 1), np.uint8), "a.shape": [2, 8]}
    settings = {"quant_method": "compressed-tensors", "sparsity_config": {"format": "sparse-24-bitmask"}}
    assert_refused(save_model(tmp_path, tensors | NORM, settings), "a.weight", UnsupportedError, "sparse-24-bitmask")


@pytest.mark.parametrize("group", [-1, 2])
def test_a_column_in_a_group_without_a_scale_is_damage(tmp_path, group):
    case = QuantizedCase("gptq-overrides").copy_to(tmp_path)
    stored = case.read_stored()
    stored["int3.g_idx"][5] = group
    with pytest.raises(CorruptError, match=r'"int3\.weight": "int3\.g_idx" names a group outside'):
        ckptool.open(save_model(case.folder, stored))["int3.weight"][...]


@pytest.mark.parametrize("fixture", ["safetensors-dtypes", "gguf-types", "torch-quantized", "tf2-dtypes"])
def test_a_checkpoint_with_nothing_to_dequantize_is_unchanged(fixture):
    case = Case(fixture)
    checkpoint = ckptool.open(case.path)
    assert {name: (tensor.dtype, tensor.shape) for name, tensor in checkpoint.items()} == case.listing
    stored = ckptool.open(case.path, dequantize=False)
    assert (checkpoint.files, checkpoint.notes) == (stored.files, stored.notes)
    for name, values in case.arrays.items():
        assert_same(checkpoint[name][...], values)


@pytest.mark.parametrize("groups", [1, 2])
def test_int8_codes_without_settings_are_not_taken_for_mxfp4(tmp_path, groups):
    tensors = {"a.weight": np.ones((4, 32), np.int8), "a.weight_scale": np.ones((4, groups), np.float32)}
    assert_refused(save_model(tmp_path, tensors | NORM), "a.weight", UnsupportedError, "config.json")


@pytest.mark.parametrize(
    ("scale", "settings"),
    [
        ("a.weight_scale_inv", None),
        ("a.weight_scale_inv", {"quant_method": "fp8"}),
        ("a.weight_scale", {"quant_method": "fbgemm_fp8"}),
        ("a.weight_scale", {"quant_method": "bitnet"}),
        ("a.weight_scale", {"quant_method": "compressed-tensors", "quantization_status": "compressed"}),
    ],
)
def test_floats_that_may_be_cast_codes_are_refused(tmp_path, scale, settings):
    save_model(tmp_path, {"a.weight": FLOATS, scale: SCALE} | NORM, settings)
    assert_refused(tmp_path, "a.weight", UnsupportedError, "scale has been applied|bitnet")


@pytest.mark.parametrize("case", [case for case in QUANTIZED_CASES if any(case.folder.glob("*.json"))], ids=repr)
def test_every_method_refuses_an_unknown_key_only_if_it_is_set(case, tmp_path):
    case = case.copy_to(tmp_path)
    path = sorted(case.folder.glob("*config.json"))[-1]
    content = json.loads(path.read_text())
    settings = content.get("quantization") or content.get("quantization_config") or content
    settings |= {"a": None, "b": False, "c": {}, "d": []}
    path.write_text(json.dumps(content))
    for name, tensor in ckptool.open(case.path).items():
        case.assert_close(tensor[...], case.arrays[name])

    settings["permuted"] = True
    path.write_text(json.dumps(content))
    checkpoint = ckptool.open(case.path)
    assert {name: tensor.shape for name, tensor in checkpoint.items()} == {
        name: values.shape for name, values in case.arrays.items()
    }
    for name in checkpoint.keys() - {"norm.weight", "head.weight"}:
        with pytest.raises(UnsupportedError, match=f'{path.name}: tensor "{name}".*"permuted"'):
            checkpoint[name][...]


@pytest.mark.parametrize(
    ("fixture", "name", "change", "key"),
    [
        ("gptq-auto-round", "int4.weight", {"rotation": "hadamard"}, '"rotation"'),
        ("gptq-auto-round", "int4.weight", {"rotation_config": {"block_size": 32}}, '"rotation_config"'),
        ("gptq-auto-round", "int4.weight", {"spinquant_config": {"r1": True}}, '"spinquant_config"'),
        ("gptq-auto-round", "int4.weight", {"data_type": "nf4"}, "data_type.*nf4"),
        ("gptq-auto-round", "int4.weight", {"extra_config": {"a": {"super_bits": 6}}}, '"extra_config.a.super_bits"'),
        ("awq-gemm", "proj.weight", {"dynamic": {"+:a": {"rotation": "random"}}}, "a.rotation"),
        ("awq-gemm", "proj.weight", {"adapter": {"name": "lora", "rank": 32}}, '"adapter"'),
        ("fp8-blocks", "proj.weight", {"weight_scale_semantics": "log"}, "weight_scale_semantics.*log"),
        ("fp8-blocks", "proj.weight", {"scale_fmt": "ue5m3"}, "scale_fmt"),
        ("compressed-ragged", "block.weight", {"config_groups": {"0": {"weights": {"x": 1}}}}, "0.weights.x"),
    ],
)
def test_a_refusal_names_the_key_wherever_it_is(tmp_path, fixture, name, change, key):
    case = QuantizedCase(fixture)
    save_model(tmp_path, case.read_stored() | NORM, case.read_settings() | change)
    assert_refused(tmp_path, name, UnsupportedError, f"config.json: .*{key}")


@pytest.mark.parametrize(
    ("method", "tensors"),
    [
        ("hqq", {"a.W_q": BYTES, "a.scale": FLOATS, "a.zero": FLOATS, "a.nbits": np.int32(4)}),
        ("hqq", {"a.W_q": FLOATS, "a.scale": FLOATS, "a.zero": FLOATS, "a.nbits": np.int32(4)}),
        ("quanto", {"a.weight._data": CODES, "a.weight._scale": SCALE, "a.input_scale": SCALE}),
        ("quanto", {"a.weight._data._data": BYTES, "a.weight._scale": SCALE, "a.weight._shift": SCALE}),
        ("torchao", {"a._weight_qdata": CODES, "a._weight_scale": SCALE}),
    ],
)
def test_state_dicts_that_are_not_decoded_are_known_without_settings(tmp_path, method, tensors):
    assert_refused(save_model(tmp_path, tensors | NORM), "a.weight", UnsupportedError, f'"{method}"')
    listing = command("ls", tmp_path).stdout.decode()
    assert [line.split()[:2] for line in listing.splitlines()] == [
        ["a.weight", f"{method}_codes"],
        ["norm.weight", "float32"],
    ]
    assert ckptool.info(tmp_path).model.quantization == method


@pytest.mark.parametrize("in_metadata", [False, True])
@pytest.mark.parametrize(
    ("settings", "refusal"),
    [
        ({"format": "float8_e4m3fn", "full_precision_matrix_mult": True}, None),
        ({"format": "awq_w4a16"}, "awq_w4a16"),
        ({"format": "int8_tensorwise", "params": {"convrot": True}}, "rotated"),
        ({"format": "float8_e4m3fn", "convrot": True}, "convrot"),
    ],
)
def test_comfyui_weights_decode_only_if_their_settings_are_known(tmp_path, in_metadata, settings, refusal):
    tensors = {"model.a.weight": CODES, "model.a.weight_scale": SCALE} | NORM
    metadata = {"_quantization_metadata": json.dumps({"layers": {"a": settings} if in_metadata else {}})}
    if not in_metadata:
        tensors["model.a.comfy_quant"] = np.frombuffer(json.dumps(settings).encode(), np.uint8)
    save(tmp_path / "model.safetensors", tensors, metadata=metadata)
    if refusal:
        assert_refused(tmp_path, "model.a.weight", UnsupportedError, refusal)
    else:
        assert_same(ckptool.open(tmp_path)["model.a.weight"][...], np.full((4, 32), 0.5, np.float32))


def test_modelopt_scales_that_may_be_tiled_are_refused(tmp_path):
    settings = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    tensors = {"a.weight": BYTES, "a.weight_scale": CODES[:, :4], "a.weight_scale_2": SCALE} | NORM
    assert ckptool.open(save_model(tmp_path, tensors, settings))["a.weight"][0, 0] == 0.25
    save(tmp_path / "model.safetensors", tensors, metadata={"quantization_config": json.dumps(settings)})
    assert_refused(tmp_path, "a.weight", UnsupportedError, "tiled")


@pytest.mark.parametrize(
    ("name", "tensors"),
    [
        ("a.weight", {"a.weight": CODES, "a.weight_scale_inv": np.full(4, 5000, np.float32)}),
        ("e.down_proj", {"e.down_proj": CODES.reshape(8, 4, 4), "e.down_proj_scale": np.ones((8, 4, 1), np.float32)}),
    ],
)
def test_fp8_that_only_its_settings_explain_is_not_guessed(tmp_path, name, tensors):
    with pytest.raises(UnsupportedError, match=r"without the model's config\.json"):
        ckptool.open(save_model(tmp_path, tensors))[name][...]


@pytest.mark.parametrize("text", ["{", "[]"])
def test_a_broken_config_costs_only_quantized_weights(tmp_path, text):
    (tmp_path / "config.json").write_text(text)
    assert_same(ckptool.open(save_model(tmp_path, {"a.weight": CODES}))["a.weight"][...], CODES)
    save_model(tmp_path, {"a.weight": CODES, "a.weight_scale": SCALE} | NORM)
    assert_refused(tmp_path, "a.weight", UnsupportedError, r"config\.json: .*without this file")


@pytest.mark.parametrize("settings", [None, {"quant_method": "fp8"}])
def test_one_shard_that_splits_a_weight_is_not_damaged(tmp_path, settings):
    whole = {"a.weight": CODES, "a.weight_scale_inv": SCALE}
    save_model(tmp_path, whole | {"b.weight": CODES, "c.weight_scale_inv": SCALE} | NORM, settings)
    shard = (tmp_path / "model.safetensors").rename(tmp_path / "model-00002-of-00003.safetensors")
    assert_refused(shard, "b.weight", UnsupportedError, "Another shard")
    assert ckptool.open(shard)["a.weight"][0, 0] == ckptool.open(shard)["c.weight_scale_inv"][0, 0] == 0.5


GPTQ = {"quant_method": "gptq", "bits": 4}
FAKE_QUANTIZED = {"quant_method": "compressed-tensors", "format": "dense", "quantization_status": "frozen"}
PLAIN = {
    "learned scales": ({"a.weight": FLOATS, "a.scale": SCALE, "a.scales": SCALE, "a.weight_scale": SCALE}, None),
    "a lone scale": ({"a.weight_scale": SCALE, "b.input_scale": SCALE, "attn.k_scale": SCALE} | NORM, None),
    "tables": ({"lut": BYTES, "lut_scale": SCALE, "image": BYTES, "image_shape": np.int64([4, 32])} | NORM, None),
    "a mask": ({"a.weight": FLOATS, "a.bitmask": BYTES}, None),
    "attention": ({"a.W_q": FLOATS, "a.scale": SCALE, "a.B": FLOATS, "b.weight": BYTES}, None),
    "cast to FP8": ({"a.weight": CODES, "b.weight": CODES, "b.scale": CODES[:, 0], "norm.scale": CODES[0]}, None),
    "fake quantization": ({"a.weight": FLOATS, "a.weight_scale": SCALE, "a.input_scale": SCALE}, FAKE_QUANTIZED),
    "8-bit Adam": ({"optimizer.state.0.weight": BYTES, "optimizer.state.0.weight.absmax": SCALE} | NORM, GPTQ),
    "a LoRA": ({"a.lora_A.weight": FLOATS, "a.lora_B.weight": FLOATS}, GPTQ),
    "data": ({"images": BYTES, "labels": np.ones((4, 2), np.int32)}, {"quant_method": "aqlm"}),
    "a table in a model": ({"a.index": BYTES} | NORM, GPTQ),
}


@pytest.mark.parametrize("kind", PLAIN)
def test_plain_tensors_with_such_names_are_shown_as_stored(tmp_path, kind):
    tensors, settings = PLAIN[kind]
    for source in (save_model(tmp_path, tensors, settings), tensors):
        checkpoint = ckptool.open(source)
        assert checkpoint.keys() == tensors.keys()
        assert checkpoint.problems == checkpoint.notes == []
        assert checkpoint.catalog().quantization is None
        for name, values in tensors.items():
            assert_same(checkpoint[name][...], values)
