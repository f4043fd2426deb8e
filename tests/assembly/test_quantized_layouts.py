"""The layouts that describe each weight in its own file: ComfyUI's, torchao's and GGUF's."""

import json
from contextlib import nullcontext
from types import SimpleNamespace

import gguf
import ml_dtypes
import numpy as np
import pytest

import ckptool
from ckptool import MissingError, UnsupportedError
from ckptool.pipeline.migrations.refusals import require_continuable
from tests.support import pickles
from tests.support.cases import assert_same
from tests.support.files import save
from tests.support.quantized import QuantizedCase, save_model

COMFYUI = QuantizedCase("comfyui-layers")
FLATTENED = QuantizedCase("torchao-flattened")
PICKLED = QuantizedCase("torchao-pickled")
RNG = np.random.default_rng(0)
CODES = (RNG.standard_normal((4, 32)) * 50).astype(ml_dtypes.float8_e4m3fn)


def marker(**settings):
    return np.frombuffer(json.dumps(settings).encode(), np.uint8)


def read_metadata(path):
    data = path.read_bytes()
    return json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]


def save_with_comfyui_metadata(path, without=None, **metadata):
    stored = COMFYUI.read_stored()
    markers = [name for name in stored if name.endswith("comfy_quant")]
    layers = {name.rpartition(".")[0]: json.loads(stored.pop(name).tobytes()) for name in markers}
    stored.pop(without, None)
    return save(path, stored, metadata={"_quantization_metadata": json.dumps({"layers": layers}), **metadata})


@pytest.mark.parametrize(("case", "method"), [(COMFYUI, "comfyui"), (FLATTENED, "torchao"), (PICKLED, "torchao")])
@pytest.mark.parametrize("dequantize", [False, True])
def test_info_names_the_scheme_and_counts_the_weights(case, method, dequantize):
    info = ckptool.info(case.path, dequantize=dequantize)
    assert info.model.quantization == method
    assert info.parameters == sum(values.size for values in case.arrays.values())


def test_comfyui_settings_may_be_in_the_metadata(tmp_path):
    checkpoint = ckptool.open(save_with_comfyui_metadata(tmp_path / "m.safetensors"))
    assert checkpoint.keys() == COMFYUI.arrays.keys()
    for name, values in COMFYUI.arrays.items():
        COMFYUI.assert_close(checkpoint[name][...], values)


def test_a_weight_that_only_the_metadata_shows_to_be_codes_needs_its_scale(tmp_path):
    checkpoint = ckptool.open(save_with_comfyui_metadata(tmp_path / "m.safetensors", without="rows.weight_scale"))
    with pytest.raises(MissingError, match="weight_scale"):
        checkpoint["rows.weight"][...]


def test_modelopt_does_not_pass_for_comfyui(tmp_path):
    checkpoint = ckptool.open(save_with_comfyui_metadata(tmp_path / "m.safetensors", quantization_config="{}"))
    with pytest.raises(UnsupportedError, match="ModelOpt"):
        checkpoint["nvfp4.weight"][...]


def test_comfyui_padding_is_cut_off_where_it_is_recorded_and_inputs_are_scaled(tmp_path):
    inputs = RNG.random(70, np.float32)
    changed = {"nvfp4.comfy_quant": marker(format="nvfp4", orig_shape=[130, 70]), "nvfp4.pre_quant_scale": inputs}
    values = ckptool.open(save_model(tmp_path, COMFYUI.read_stored() | changed))["nvfp4.weight"][...]
    COMFYUI.assert_close(values, COMFYUI.arrays["nvfp4.weight"][:130, :70] * inputs)


def test_comfyui_stacks_experts(tmp_path):
    stored = COMFYUI.read_stored()
    tensors = {name: np.stack([stored[name]] * 2) for name in ("nvfp4.weight", "nvfp4.weight_scale")}
    tensors["nvfp4.weight_scale_2"] = stored["nvfp4.weight_scale_2"] * np.float32([1, 2])
    tensors["nvfp4.comfy_quant"] = marker(format="nvfp4", num_experts=2)
    one = COMFYUI.arrays["nvfp4.weight"]
    COMFYUI.assert_close(ckptool.open(save_model(tmp_path, tensors))["nvfp4.weight"][...], np.stack([one, 2 * one]))


@pytest.mark.parametrize("blocks", [1, 4])
def test_fp8_scales_may_keep_the_axis_within_a_block(tmp_path, blocks):
    scales = RNG.random((4, blocks, 1), np.float32)
    checkpoint = ckptool.open(save_model(tmp_path, {"a.weight": CODES, "a.scale_weight": scales}))
    assert_same(checkpoint["a.weight"][...], (CODES.astype(np.float32).reshape(4, blocks, -1) * scales).reshape(4, 32))


@pytest.mark.parametrize(
    ("group_size", "part", "shape"), [(0, "scale", (1,)), (-1, "scale", (4,)), ([2, 16], "scale_inv", (2, 2))]
)
def test_auto_round_scales_fp8_by_tensor_row_or_block(tmp_path, group_size, part, shape):
    scales = RNG.random(shape, np.float32)
    settings = {"quant_method": "auto-round", "group_size": group_size, "fmt": "e4m3", "activation_scheme": "dynamic"}
    settings["weight_block_size"] = group_size if part == "scale_inv" else None
    checkpoint = ckptool.open(save_model(tmp_path, {"a.weight": CODES, f"a.weight_{part}": scales}, settings))
    factors = scales.reshape(-1, 1) if part == "scale" else scales.repeat(2, 0).repeat(16, 1)
    assert_same(checkpoint["a.weight"][...], CODES.astype(np.float32) * factors)


@pytest.mark.parametrize("codes", [CODES, CODES.view(np.uint8), CODES.view(np.int32)])
def test_codes_whose_scale_is_in_a_quantizer_module_are_not_taken_for_weights(tmp_path, codes):
    checkpoint = ckptool.open(save_model(tmp_path, {"a.weight": codes, "a.weight_quantizer._scale": np.ones(1, "f4")}))
    with pytest.raises(UnsupportedError, match="weight_quantizer"):
        checkpoint["a.weight"][...]


def test_auto_round_integers_are_not_taken_for_floats(tmp_path):
    case = QuantizedCase("auto-round-floats")
    settings = case.read_settings() | {"extra_config": {"mxfp4": {"data_type": "mx_int"}}}
    with pytest.raises(UnsupportedError, match="mx_int"):
        ckptool.open(save_model(tmp_path, case.read_stored(), settings))["mxfp4.weight"][...]


@pytest.mark.parametrize(
    ("old", "new", "without", "error", "words"),
    [
        ("Int8Tensor", "Int4Tensor", None, UnsupportedError, "Int4Tensor"),
        ('"reduce_range": false', '"shuffled": true', None, UnsupportedError, "shuffled"),
        ("", "", "asymmetric._weight_zero_point", MissingError, "_weight_zero_point"),
        ("", "", "asymmetric._weight_scale", MissingError, "_weight_scale"),
        ("", "", "asymmetric._weight_qdata", MissingError, "codes are missing"),
    ],
)
def test_a_torchao_weight_is_held_to_its_description(tmp_path, old, new, without, error, words):
    metadata = read_metadata(FLATTENED.folder / "model.safetensors")
    metadata["asymmetric.weight"] = metadata["asymmetric.weight"].replace(old, new)
    stored = {name: values for name, values in FLATTENED.read_stored().items() if name != without}
    checkpoint = ckptool.open(save(tmp_path / "m.safetensors", stored, metadata=metadata))
    with pytest.raises(error, match=words):
        checkpoint["asymmetric.weight"][...]
    FLATTENED.assert_close(checkpoint["fp8_rows.weight"][...], FLATTENED.arrays["fp8_rows.weight"])


def subclass(name, **attributes):
    kind = pickles.Named(f"torchao.{name}")
    rebuild = pickles.Named("torch._utils._rebuild_wrapper_subclass")
    arguments = (kind, pickles.Named("torch.float32"), (4, 8), (8, 1), 0)
    return pickles.Call("torch._tensor._rebuild_from_type_v2", rebuild, kind, arguments, attributes)


def test_the_first_version_of_torchao_nests_its_classes_and_other_layouts_stay_as_stored(tmp_path):
    codes, scales = RNG.integers(-128, 128, (4, 8), np.int8), RNG.random(4, np.float32)

    def affine(layout):
        inner = subclass(layout, int_data=pickles.tensor(codes), scale=pickles.tensor(scales), zero_point=None)
        return subclass("AffineQuantizedTensor", tensor_impl=inner, block_size=(1, 8))

    dynamic = subclass("LinearActivationQuantizedTensor", original_weight_tensor=affine("PlainAQTTensorImpl"))
    path = pickles.save(tmp_path / "m.pt", {"a.weight": dynamic, "b.weight": affine("SemiSparseAQTTensorImpl")})
    checkpoint = ckptool.open(path)
    assert_same(checkpoint["a.weight"][...], codes * scales[:, None])
    assert [name for name in checkpoint if name.startswith("a.")] == ["a.weight"]
    with pytest.raises(UnsupportedError, match="AffineQuantizedTensor"):
        checkpoint["b.weight"][...]
    assert ckptool.info(path).parameters == 64


def test_torchao_descriptions_go_with_codes_and_not_with_values(tmp_path):
    ckptool.export(FLATTENED.path, tmp_path / "values.safetensors")
    assert read_metadata(tmp_path / "values.safetensors").keys() == {"format"}
    ckptool.export(FLATTENED.path, f"{tmp_path}/codes/")
    assert "fp8_rows._weight_qdata" in ckptool.open(tmp_path / "codes", dequantize=False)
    assert ckptool.diff(FLATTENED.path, tmp_path / "codes").exit_code == 0


def test_pickled_torchao_weights_go_into_a_folder_as_values(tmp_path):
    ckptool.export(PICKLED.path, f"{tmp_path}/out/")
    exported = ckptool.open(tmp_path / "out", dequantize=False)
    for name, values in PICKLED.arrays.items():
        PICKLED.assert_close(exported[name][...], values)


@pytest.mark.parametrize("name", ["torchao-pickled", "comfyui-layers", "auto-round-floats", "gptq-auto-round"])
def test_an_earlier_job_goes_on_only_if_it_saw_the_same_weights(name):
    journal = SimpleNamespace(first_version=3, refusal_error=ValueError, load=lambda *_: None)
    path = QuantizedCase(name).path
    require_continuable(journal, ckptool.open(path, dequantize=False))
    with nullcontext() if name.startswith("gptq") else pytest.raises(ValueError, match="could not decode"):
        require_continuable(journal, ckptool.open(path))


def test_an_earlier_job_goes_on_if_it_selected_no_quantized_weight(tmp_path):
    tensors = {"fc.weight": np.ones((4, 32), np.int8), "fc.weight_scale": np.ones((), np.float32)}
    tensors |= {"fc.comfy_quant": marker(format="int8_tensorwise"), "fc.bias": np.ones(4, np.float32)}
    checkpoint = ckptool.open(save(tmp_path / "model.safetensors", tensors))
    for glob in ("*.bias", "*.weight", "*_scale"):
        job = {"selection": {"include": [glob]}}
        journal = SimpleNamespace(first_version=3, refusal_error=ValueError, load=lambda *_, job=job: job)
        with nullcontext() if glob == "*.bias" else pytest.raises(ValueError, match="could not decode"):
            require_continuable(journal, checkpoint)


def test_gguf_scales_multiply_fp8_and_what_llama_quantize_makes_of_it(tmp_path):
    values = CODES.astype(np.float32)
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    writer.add_tensor("attn_q.weight", CODES.view(np.int8), raw_dtype=43)  # The package does not know F8_E4M3 yet.
    writer.add_tensor("attn_k.weight", values.astype(np.float16))
    factors = {"attn_q": [0.5], "attn_k": [0.25]}
    for name in ("blk.0.ffn_up_exps", "blk.0.ffn_down_exps", "blk.1.ffn_down_exps"):  # The last one's is learned.
        writer.add_tensor(f"{name}.weight", np.stack([values, values]))
        factors[name] = [2, 4]
    for name, factor in factors.items():
        writer.add_tensor(f"{name}.scale", np.float32(factor))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    checkpoint = ckptool.open(tmp_path / "model.gguf")
    assert [name for name in checkpoint if name.endswith("scale")] == ["blk.1.ffn_down_exps.scale"]
    assert_same(checkpoint["attn_q.weight"][...], values / 2)
    assert_same(checkpoint["attn_k.weight"][...], values / 4)
    assert_same(checkpoint["blk.0.ffn_down_exps.weight"][1], values * 4)
    assert_same(ckptool.open(checkpoint.path, dequantize=False)["attn_q.weight"][...], CODES)
    assert ckptool.info(checkpoint.path).model.quantization == "fp8_tensor"
