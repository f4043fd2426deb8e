"""Decodes the 4-bit weights of AutoAWQ, in its GEMM and GEMV layouts."""

from __future__ import annotations

from collections.abc import Iterable

from msgspec import Struct

from ckptool.assembly.derived import Operand, require_shape
from ckptool.assembly.quantized.codes import (
    choose_group_size,
    scale_blocks,
    transpose_codes,
    unpack_integers,
    unpack_rows,
)
from ckptool.assembly.quantized.config import INTEGER_SETTINGS
from ckptool.assembly.quantized.scheme import FLOATS, Layer, Scheme, Weight
from ckptool.assembly.views import reshape, slice_axis, transpose
from ckptool.errors import UnsupportedError
from ckptool.tensors.tiling import divide_rounding_up

ACTIVATION_DIVISOR = "act.scales"
"""AutoAWQ divides an activation such as GELU by this vector, and the part belongs to the layer that comes next."""

_GEMM_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)
"""A word of the GEMM layout holds eight outputs. This has the nibble of each."""


class _AwqSettings(Struct):
    bits: int = 4
    group_size: int = 128
    version: str | None = None
    format: str | None = None
    backend: str | None = None
    w_bit: int | None = None
    """AutoAWQ's own file has other names for the bits and the group size."""
    q_group_size: int | None = None


def _decode(layer: Layer) -> Weight:
    settings = layer.config.parse(_AwqSettings)
    layout = "llm-awq" if settings.backend == "llm-awq" else (settings.version or settings.format or "gemm").lower()
    group_size = settings.q_group_size or settings.group_size
    if (bits := settings.w_bit or settings.bits) != 4:
        raise UnsupportedError(f"AWQ with {bits} bits is not supported")
    if layout == "gemm":
        return decode_gemm(layer, [group_size])
    if layout == "gemv":
        return _decode_gemv(layer, group_size)
    raise UnsupportedError(f'the AWQ layout "{layout}" is not supported')


def decode_gemm(layer: Layer, group_sizes: Iterable[int]) -> Weight:
    """Return a weight whose codes are [inputs, outputs] with the outputs packed, and has one of `group_sizes`."""
    words = layer.require("qweight", ("int32",), axis_counts=(2,))
    scales = layer.require("scales", FLOATS, axis_counts=(2,))
    inputs, words_per_row = words.shape
    group_count = scales.shape[0]
    require_shape(scales, (group_count, words_per_row * len(_GEMM_ORDER)))
    zero_words = require_shape(layer.require("qzeros", ("int32",)), (group_count, words_per_row))
    codes = unpack_rows(transpose_codes(words), _GEMM_ORDER)
    zero_points = unpack_rows(transpose(zero_words), _GEMM_ORDER)
    block = (choose_group_size(inputs, group_count, group_sizes),)
    return _finish(layer, scale_blocks(codes, transpose(scales), block, zero_points=zero_points))


def _decode_gemv(layer: Layer, group_size: int) -> Weight:
    """Return a weight whose codes are [outputs, inputs] with the inputs packed. Its groups are padded."""
    codes = unpack_integers(layer.require("qweight", ("int32",), axis_counts=(2,)), 4)
    padded_zero_points = unpack_integers(layer.require("qzeros", ("int32",), axis_counts=(2,)), 4)
    padded_scales = require_shape(layer.require("scales", FLOATS), padded_zero_points.shape)
    if group_size < 1:
        group_size = codes.shape[1]
    group_count = divide_rounding_up(codes.shape[1], group_size)
    scales = slice_axis(padded_scales, -1, 0, group_count)
    zero_points = slice_axis(padded_zero_points, -1, 0, group_count)
    return _finish(layer, scale_blocks(codes, scales, (group_size,), zero_points=zero_points))


def _finish(layer: Layer, values: Operand) -> Weight:
    """Return the weight as the plain model has it. Dividing a layer's inputs is the same as dividing its columns."""
    if divisors := layer.find(ACTIVATION_DIVISOR, FLOATS):
        rows, columns = values.shape
        values = scale_blocks(values, reshape(divisors, (1, columns)), (rows, 1), divides=True)
    return Weight("awq_int4", layer.orient(values))


SCHEME = Scheme(
    name="awq",
    methods=("awq", "awq_marlin"),
    codes=("qweight",),
    parts=("qzeros", "scales", ACTIVATION_DIVISOR),
    settings=INTEGER_SETTINGS,
    decode=_decode,
)
