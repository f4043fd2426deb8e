"""Decodes the FP8, NVFP4, MX and int8 weights that NVIDIA's ModelOpt exports."""

from __future__ import annotations

from msgspec import Struct

from ckptool.assembly.quantized.codes import (
    apply_scalar,
    count_blocks,
    decode_exponents,
    scale_blocks,
    scale_columns,
    unpack_floats,
)
from ckptool.assembly.quantized.config import MODELOPT_SETTINGS
from ckptool.assembly.quantized.fp8 import scale_by_shape
from ckptool.assembly.quantized.scheme import FLOATS, SCALES, Layer, Scheme, Weight
from ckptool.assembly.views import reshape
from ckptool.errors import UnsupportedError
from ckptool.tensors.dtypes import FLOAT8

_FP8 = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN")
_INT8 = ("W8A16", "W8A8_SQ_PER_CHANNEL")
_NVFP4 = ("NVFP4", "W4A16_NVFP4", "NVFP4_AWQ", "W4A8_NVFP4_FP8")
_MXFP4 = ("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8")


class _ModelOptSettings(Struct):
    quant_algo: str | None = None
    group_size: int | None = None
    quantized_layers: dict[str, _ModelOptSettings] = {}
    """The settings of each module, under the algorithm `MIXED_PRECISION`."""

    def of_module(self, module: str) -> _ModelOptSettings:
        """Return the settings of `module`, or of the nearest module around it that has any."""
        while module and module not in self.quantized_layers:
            module = module.rpartition(".")[0]
        return self.quantized_layers.get(module, self)


def _decode(layer: Layer) -> Weight:
    settings = layer.config.parse(_ModelOptSettings).of_module(layer.name)
    weight = _decode_algorithm(layer, settings)
    return Weight(weight.dtype, scale_columns(weight.values, layer.find("pre_quant_scale", FLOATS)))


def refuse_comfyui_export(layer: Layer) -> None:
    """Refuse a file whose weights ModelOpt may have padded, and whose scales it may have tiled. It records neither.

    Only that export copies the settings into the metadata. Tiled scales mostly have the shape of plain ones.
    """
    if "quantization_config" in layer.config.metadata:
        raise UnsupportedError("ModelOpt exported it for ComfyUI, and does not record whether its scales are tiled")


def _decode_algorithm(layer: Layer, settings: _ModelOptSettings) -> Weight:
    algorithm = settings.quant_algo
    if algorithm not in (*_FP8, *_INT8, *_NVFP4, *_MXFP4, "FP8_PB_WO", "MXFP8"):
        raise UnsupportedError(f'the ModelOpt algorithm "{algorithm}" is not supported')
    scales = decode_exponents(layer.require("weight_scale", SCALES))
    group_size = max(0, settings.group_size or 0)
    if algorithm in _INT8:
        return scale_by_shape(layer.require("weight", ("int8",), axis_counts=(2,)), scales, "int8")
    if algorithm in (*_NVFP4, *_MXFP4):
        codes = unpack_floats(layer.require("weight", ("uint8",), axis_counts=(2,)), "float4_e2m1fn")
        if algorithm in _MXFP4:
            return Weight("mxfp4", scale_blocks(codes, scales, (group_size or 32,)))
        refuse_comfyui_export(layer)
        # This global scale multiplies, whereas that of compressed-tensors divides.
        scales = apply_scalar(
            layer.require("weight_scale", FLOATS), "multiply", layer.require("weight_scale_2", FLOATS)
        )
        return Weight("nvfp4", scale_blocks(codes, scales, (group_size or 16,)))

    codes = layer.require("weight", FLOAT8, axis_counts=(2,))
    if algorithm == "MXFP8":
        return Weight("mxfp8", scale_blocks(codes, scales, (group_size or 32,)))
    if algorithm == "FP8_PB_WO":
        block = (group_size or 128,) * 2
        if len(scales.shape) == 4:  # The axes within a block are kept, with the length 1.
            scales = reshape(scales, (scales.shape[0], scales.shape[2]))
        elif len(scales.shape) < 2:  # Or all axes of that length are dropped.
            scales = reshape(scales, count_blocks(codes.shape, block))
        return Weight("fp8_block", scale_blocks(codes, scales, block))
    return scale_by_shape(codes, scales, "fp8")


SCHEME = Scheme(
    name="modelopt",
    methods=("modelopt", "modelopt_fp4", "modelopt_fp8"),
    codes=("weight",),
    parts=("weight_scale", "weight_scale_2", "pre_quant_scale"),
    settings=MODELOPT_SETTINGS,
    decode=_decode,
)
