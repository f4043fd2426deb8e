"""Tensors beside the codes that change what the codes mean, under names that are no part of the weight's own."""

import ml_dtypes
import numpy as np
import pytest

import ckptool
from tests.support.quantized import QuantizedCase, save_model

FP8 = np.full((4, 32), 448, ml_dtypes.float8_e4m3fn)


@pytest.mark.parametrize("case", ["awq-gemm", "awq-gemv"])
@pytest.mark.parametrize(("activation", "layer"), [("act", "c_proj"), ("gelu_impl", "dense_4h_to_h")])
def test_the_divisor_of_an_awq_activation_goes_into_the_next_layer(case, activation, layer, tmp_path):
    case = QuantizedCase(case)
    name, weight = next(iter(case.arrays.items()))
    module = name.removesuffix("weight")
    parts = {key.removeprefix(module): values for key, values in case.read_stored().items() if key.startswith(module)}
    divisors = np.linspace(0.5, 3, weight.shape[1], dtype=np.float32)
    tensors = {f"mlp.{owner}.{part}": values for owner in ("c_fc", layer) for part, values in parts.items()}
    model = ckptool.open(save_model(tmp_path, tensors | {f"mlp.{activation}.scales": divisors}, case.read_settings()))
    assert set(model) == {"mlp.c_fc.weight", f"mlp.{layer}.weight"}
    case.assert_close(model["mlp.c_fc.weight"][...], weight)
    case.assert_close(model[f"mlp.{layer}.weight"][...], weight / divisors)


@pytest.mark.parametrize("codes", [FP8, np.full((4, 32), 127, np.int8)])
@pytest.mark.parametrize("scale", ["weight_scaler", "weight.scale", "w_scale", "_scale"])
def test_codes_beside_a_scale_of_unknown_name_are_refused(codes, scale, tmp_path):
    save_model(tmp_path, {"a.b.weight": codes, f"a.b.{scale}": np.full(4, 1e-4, np.float32)})
    with pytest.raises(ckptool.UnsupportedError, match=scale):
        ckptool.open(tmp_path)["a.b.weight"][...]


@pytest.mark.parametrize("scale", ["a.input_scale", "a.norm.scale", "logit_scale"])
def test_a_scale_that_is_not_the_weights_leaves_it_as_stored(scale, tmp_path):
    save_model(tmp_path, {"a.weight": FP8, scale: np.float32(2)})
    assert (ckptool.open(tmp_path)["a.weight"][...] == 448).all()


@pytest.mark.parametrize(
    "settings",
    [
        {"store_dtype": "mxfp4", "mxfp4_block_size": 32},
        {"quant_algo": "MIXED_PRECISION", "moe_quant_algo": "NVFP4", "group_size": 16},
    ],
)
def test_fp8_layers_read_beside_experts_of_another_kind(settings, tmp_path):
    tensors = {"a.weight": FP8, "a.weight_scale_inv": np.float32([[0.5]])}
    save_model(tmp_path, tensors, {"quant_method": "fp8", "weight_block_size": [128, 128], **settings})
    assert (ckptool.open(tmp_path)["a.weight"][...] == 224).all()
