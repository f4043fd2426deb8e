"""Decodes the FP8, MX and NVFP4 weights of AutoRound's own format. Its integers are stored as GPTQ's or AWQ's."""

from __future__ import annotations

from msgspec import Struct

from ckptool.assembly.quantized import fp8
from ckptool.assembly.quantized.codes import (
    apply_scalar,
    choose_group_size,
    decode_exponents,
    scale_blocks,
    unpack_floats,
)
from ckptool.assembly.quantized.config import AUTO_ROUND_FLOAT_SETTINGS, AUTO_ROUND_METHODS
from ckptool.assembly.quantized.scheme import FLOATS, Layer, Scheme, Weight
from ckptool.errors import UnsupportedError
from ckptool.tensors.dtypes import FLOAT8


class _Settings(Struct):
    bits: int | None = None
    group_size: int | None = None
    data_type: str | None = None
    extra_config: dict[str, _Settings] | None = None
    """The settings of particular layers. A layer's parts and shapes show which it has, so no name is matched."""


def _decode(layer: Layer) -> Weight:
    if layer.config.settings.get("fmt"):  # Only its exporter for FP8 writes this.
        return fp8.SCHEME.decode(layer)
    settings = layer.config.parse(_Settings)
    quantized = [each for each in (settings, *(settings.extra_config or {}).values()) if (each.bits or 0) <= 8]
    for data_type in [settings.data_type or "int", *(each.data_type for each in quantized if each.data_type)]:
        if "mx_fp" not in data_type and "nv_fp" not in data_type:  # Its MX integers have the same parts.
            raise UnsupportedError(f'the AutoRound "data_type" "{data_type}" is not supported in this layout')
    if "weight_packed" in layer.parts:
        dtype = "mxfp4"
        codes = unpack_floats(layer.require("weight_packed", ("uint8",), axis_counts=(2,)), "float4_e2m1fn")
    else:
        dtype = "mxfp8"
        codes = layer.require("weight", FLOAT8, axis_counts=(2,))
    scales = layer.require("weight_scale", ("uint8", "float8_e4m3fn"), axis_counts=(2,))
    if scales.dtype == "uint8":
        scales = decode_exponents(scales)
    else:
        dtype = "nvfp4"
        scales = apply_scalar(scales, "divide", layer.require("weight_global_scale", FLOATS))
    sizes = [settings.group_size or 32, *(each.group_size for each in quantized if each.group_size)]
    group_size = choose_group_size(codes.shape[1], scales.shape[1], sizes)
    return Weight(dtype, layer.orient(scale_blocks(codes, scales, (group_size,))))


SCHEME = Scheme(
    name="auto-round",
    methods=AUTO_ROUND_METHODS,
    codes=("weight_packed", "weight"),
    parts=("weight_scale", "weight_scale_inv", "weight_global_scale"),
    settings=AUTO_ROUND_FLOAT_SETTINGS,
    decode=_decode,
)
