"""Decodes FP8 weights with a scale for the tensor, for each channel or for each block.

DeepSeek, transformers, FBGEMM, AutoFP8, Mistral and older ComfyUI differ only in what they call the scale.
Whatever its name, it multiplies the codes. Only GPTQModel divides by it, and its settings say so.
"""

from __future__ import annotations

from functools import partial
from math import prod
from typing import TYPE_CHECKING

from msgspec import Struct

from ckptool.assembly.derived import Operand, map_values
from ckptool.assembly.quantized.codes import apply_scalar, count_blocks, decode_exponents, scale_blocks, unpack_floats
from ckptool.assembly.quantized.config import FP8_SETTINGS, PositiveInt
from ckptool.assembly.quantized.scheme import SCALES, STORED_VIEW_HINT, Layer, Scheme, Weight
from ckptool.assembly.views import reshape
from ckptool.errors import CorruptError, UnsupportedError
from ckptool.tensors.dtypes import FLOAT8
from ckptool.tensors.selection import Shape

if TYPE_CHECKING:
    from ckptool.tensors.dtypes import Array

_SCALE_PARTS = ("weight_scale_inv", "weight_scale", "scale", "scale_weight", "qscale_weight")
_DEFAULT_BLOCK = (128, 128)
_MX_BLOCK = (1, 32)
_MAX_MULTIPLIER = 16
"""A scale above this would make weights of over 7,000. One that divides is above it for any weight under 28."""


class _Fp8Settings(Struct):
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None
    weight_scale_method: str | None = None
    weight_scale_semantics: str | None = None
    """GPTQModel's only choice, and its default, is `inverse`."""


def _decode(layer: Layer) -> Weight:
    codes = layer.require("weight", FLOAT8 | {"int8", "float4_e2m1fn"}, axis_counts=range(1, 6))
    scales = _find_scales(layer, codes)
    if codes.dtype not in FLOAT8:  # DeepSeek keeps the experts of an FP8 model in MXFP4.
        values = unpack_floats(codes, "float4_e2m1fn") if codes.dtype == "int8" else codes
        return Weight("mxfp4", scale_blocks(values, scales, _MX_BLOCK))

    settings = layer.config.parse(_Fp8Settings)
    divides = bool(settings.weight_scale_semantics or settings.weight_scale_method)
    if settings.weight_block_size and len(scales.shape) > 1:
        return Weight("fp8_block", scale_blocks(codes, scales, settings.weight_block_size, divides=divides))
    if layer.config.method == "mxfp8":
        return Weight("mxfp8", scale_blocks(codes, scales, _MX_BLOCK))
    return scale_by_shape(codes, scales, "fp8", divides=divides)


def _find_scales(layer: Layer, codes: Operand) -> Operand:
    """Return the scales as floats, with their axes in the order of those of `codes`."""
    scale_parts = [part for part in _SCALE_PARTS if part in layer.parts]
    if len(scale_parts) > 1:
        raise CorruptError(f"it has several scales: {', '.join(scale_parts)}")
    scales = decode_exponents(layer.require(scale_parts[0] if scale_parts else "weight_scale", SCALES))
    method = layer.config.method
    if method is None and scale_parts == ["weight_scale_inv"]:
        return map_values(partial(_require_multipliers, scales.name), scales, scales.dtype)
    # FBGEMM's experts are [experts, inputs, outputs], yet it saves the scales of these as [experts, outputs, 1].
    if layer.name.endswith("down_proj") and len(codes.shape) == 3:
        experts, rows, columns = codes.shape
        if scales.shape == (experts, columns, 1) and columns > 1:
            if method is None and rows == columns:
                raise UnsupportedError("without the model's config.json, ckptool cannot tell which axis is scaled")
            if method in (None, "fbgemm_fp8"):
                return reshape(scales, (experts, 1, columns))
    return scales


def _require_multipliers(name: str, scales: Array) -> Array:
    """Return scales of which no settings say whether they multiply, or raise if their size shows that they divide."""
    values = scales.astype("float32")
    if ((values > _MAX_MULTIPLIER) & (values < float("inf"))).any():
        cause = f'"{name}" seems to divide, which cannot be decoded without the model\'s config.json'
        raise UnsupportedError(cause, hint=STORED_VIEW_HINT)
    return scales


def scale_by_shape(codes: Operand, scales: Operand, code_name: str, *, divides: bool = False) -> Weight:
    """Return the weight of `codes` for which no setting gives the blocks, so that the shape of `scales` must."""
    shape = codes.shape
    if prod(scales.shape) == 1 or (len(shape) > 2 and scales.shape in (shape[:-2], (*shape[:-2], 1, 1))):
        return Weight(f"{code_name}_tensor", apply_scalar(codes, "divide" if divides else "multiply", scales))
    if len(shape) == 2 and scales.shape == shape[:1]:
        scales = reshape(scales, (shape[0], 1))
    if len(shape) == 2 and len(scales.shape) == 3 and scales.shape[::2] == (shape[0], 1):
        count = scales.shape[1]  # musubi-tuner scales a view of [rows, blocks, columns of a block].
        if count > 1 and shape[1] % count == 0:
            grid = reshape(scales, (shape[0], count))
            return Weight(f"{code_name}_block", scale_blocks(codes, grid, (shape[1] // count,), divides=divides))
        scales = reshape(scales, (shape[0], 1)) if count == 1 else scales
    block = _infer_block(shape, scales.shape)
    if block is None:
        cause = f'"{scales.name}" of shape {list(scales.shape)} does not fit its codes of shape {list(shape)}'
        raise UnsupportedError(f"{cause} in any known way, and no config.json gives a block size")
    strategy = "channel" if 1 in block[-2:] else "block"
    return Weight(f"{code_name}_{strategy}", scale_blocks(codes, scales, block, divides=divides))


def _infer_block(shape: Shape, grid: Shape) -> Shape | None:
    """Return the block of which `shape` has `grid`, if it is one that a library uses without saying so."""
    if len(shape) < 2:
        return None
    rows, columns = shape[-2:]
    blocks = [(1, columns), (rows, 1), _DEFAULT_BLOCK]
    if len(shape) > 2 and rows % 2 == 0:  # The gate and the up projection of an expert each keep their own scale.
        blocks.append((rows // 2, columns))
    return next((block for block in blocks if count_blocks(shape, block) == grid), None)


SCHEME = Scheme(
    name="fp8",
    methods=("fp8", "fbgemm_fp8", "mxfp8"),
    self_describing_dtypes=FLOAT8 | {"float4_e2m1fn"},
    codes=("weight",),
    parts=_SCALE_PARTS,
    settings=FP8_SETTINGS,
    decode=_decode,
)
