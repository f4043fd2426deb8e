"""Decodes the formats of compressed-tensors, which llm-compressor writes.

Config groups name their layers by class, which a checkpoint does not record. So a weight takes the settings of the
group that its dtypes and shapes fit. Ignored layers are stored as plain floats, and need no list.
"""

from __future__ import annotations

from math import prod
from typing import Any

from msgspec import Struct

from ckptool.assembly.derived import Operand, require_shape
from ckptool.assembly.quantized.codes import (
    apply_scalar,
    decode_exponents,
    full_block,
    scale_blocks,
    unpack_floats,
    unpack_integers,
)
from ckptool.assembly.quantized.config import COMPRESSED_TENSORS_SETTINGS, PositiveInt
from ckptool.assembly.quantized.scheme import FLOATS, SCALES, Layer, Scheme, Weight, read_descriptor
from ckptool.assembly.views import reshape, transpose
from ckptool.errors import CkptoolError, CorruptError, MissingError, UnsupportedError
from ckptool.tensors.dtypes import FLOAT8
from ckptool.tensors.selection import Shape

_FORMATS = (
    "dense",
    "mixed-precision",
    "naive-quantized",
    "int-quantized",
    "float-quantized",
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp6-pack-quantized",
    "mxfp8-quantized",
)
_PACKED_FLOATS = {4: "float4_e2m1fn", 6: "float6_e2m3fn"}
_STRATEGY_OF_GROUP_SIZE = {0: "tensor", -1: "channel"}
"""The library infers these where the settings give no strategy."""
_FUSED_TRANSFORMS = ("weight_input", "weight_output")
"""A rotation at these places is part of the weights. At any other, the model must apply it as it runs."""
_SPARSE_PARTS = ("bitmask", "row_offsets", "shape", "scale_packed", "meta")
_AXIS_COUNTS = (2, 3)
"""A weight is a matrix, or a stack of experts' matrices."""


class _Arguments(Struct):
    """How the weights of one config group are quantized."""

    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[PositiveInt, PositiveInt] | None = None
    actorder: str | bool | None = None


class _ConfigGroup(Struct):
    weights: _Arguments | None = None
    format: str | None = None


class _Placement(Struct):
    location: str


class _Transform(Struct):
    apply: list[_Placement] = []


class _Transforms(Struct):
    config_groups: dict[str, _Transform] = {}


class _CompressedSettings(Struct):
    config_groups: dict[str, _ConfigGroup] = {}
    format: str = "dense"
    sparsity_config: dict[str, Any] | None = None
    transform_config: _Transforms | None = None


def is_compressed(settings: dict[str, Any]) -> bool:
    """Return whether the weights were saved as codes. Before that, they are floats with their scales beside them."""
    return settings.get("quantization_status") == "compressed" and settings.get("format") not in ("dense", "fakequant")


def _decode(layer: Layer) -> Weight:
    settings = layer.config.parse(_CompressedSettings)
    _refuse_sparse_or_rotated(layer, settings)
    fitting: dict[tuple[int, Shape], Weight] = {}
    errors: list[CkptoolError] = []
    for group in settings.config_groups.values():
        if group.weights is None:
            continue
        try:
            _require_format(layer, group.format or settings.format)
            weight, block = _decode_as(layer, group.weights)
            # Codes that are not packed take a byte each, and mean the same whatever their range.
            stored_bits = group.weights.num_bits if "weight_packed" in layer.parts else 8
            fitting.setdefault((stored_bits, block), weight)
        except (CorruptError, MissingError, UnsupportedError) as error:
            errors.append(error)
    if len(fitting) > 1:
        raise UnsupportedError("several of its config groups fit it, and they give different values")
    if fitting:
        return next(iter(fitting.values()))
    if len({error.cause for error in errors}) == 1:
        raise errors[0]
    causes = "".join(f"; {error.cause}" for error in errors)
    raise CorruptError(f"it does not fit any config group of its settings{causes}")


def _refuse_sparse_or_rotated(layer: Layer, settings: _CompressedSettings) -> None:
    if any(part in layer.parts for part in _SPARSE_PARTS):
        name = (settings.sparsity_config or {}).get("format") if "bitmask" in layer.parts else settings.format
        raise UnsupportedError(f'the sparse compressed-tensors format "{name}" is not supported')
    transforms = settings.transform_config or _Transforms()
    for name, transform in transforms.config_groups.items():
        if any(placement.location not in _FUSED_TRANSFORMS for placement in transform.apply):
            raise UnsupportedError(f'the model rotates its activations by the transform "{name}", which is not undone')


def _require_format(layer: Layer, stored_format: str) -> None:
    if stored_format not in _FORMATS:
        raise UnsupportedError(f'the compressed-tensors format "{stored_format}" is not supported')
    if stored_format.endswith("-quantized") and ("pack" in stored_format) != ("weight_packed" in layer.parts):
        raise CorruptError(f'its tensors do not fit the format "{stored_format}"')


def _decode_as(layer: Layer, arguments: _Arguments) -> tuple[Weight, Shape]:
    """Return the weight and the shape of its blocks under one config group, or raise if it does not fit that."""
    codes = _find_codes(layer, arguments)
    block = _find_block(codes.shape, arguments)
    stored_scales = layer.require("weight_scale", SCALES)
    scales = _add_axes(decode_exponents(stored_scales), codes.shape)
    if arguments.strategy == "tensor_group" or "weight_global_scale" in layer.parts:
        scales = apply_scalar(scales, "divide", layer.require("weight_global_scale", FLOATS))
    zero_points = None
    if not arguments.symmetric or "weight_zero_point" in layer.parts:
        zero_points = _find_zero_points(layer, arguments, codes.shape)
    group_of_column = None
    if "weight_g_idx" in layer.parts or arguments.actorder in (True, "group", "dynamic"):
        group_of_column = layer.require("weight_g_idx", ("int32", "int64"))
    if prod(scales.shape) == 1 and block[-2:] == codes.shape[-2:]:  # Stacked experts may share their one scale.
        block = codes.shape
    values = scale_blocks(codes, scales, block, zero_points=zero_points, group_of_column=group_of_column)
    return Weight(_name_dtype(arguments, stored_scales.dtype), values), block


def _name_dtype(arguments: _Arguments, scale_dtype: str) -> str:
    if arguments.type == "int":
        return f"compressed_int{arguments.num_bits}"
    if scale_dtype in ("uint8", "float8_e8m0fnu"):
        return f"mxfp{arguments.num_bits}"
    return "nvfp4" if arguments.num_bits == 4 else f"compressed_fp{arguments.num_bits}"


def _find_codes(layer: Layer, arguments: _Arguments) -> Operand:
    bits = arguments.num_bits
    if arguments.type == "float" and bits == 8:
        return layer.require("weight", FLOAT8, axis_counts=_AXIS_COUNTS)
    if arguments.type == "float" and bits in _PACKED_FLOATS:
        return unpack_floats(layer.require("weight_packed", ("uint8",), axis_counts=_AXIS_COUNTS), _PACKED_FLOATS[bits])
    if arguments.type != "int" or not 1 <= bits <= 8:
        raise UnsupportedError(
            f'compressed-tensors weights of type "{arguments.type}" and {bits} bits are not supported'
        )
    if "weight_packed" not in layer.parts:
        return layer.require("weight", ("int8",), axis_counts=_AXIS_COUNTS)
    words = layer.require("weight_packed", ("int32",), axis_counts=_AXIS_COUNTS)
    shape = tuple(read_descriptor(layer.require("weight_shape", ("int32", "int64"))))
    codes = unpack_integers(words, bits, count=shape[-1], offset=-(2 ** (bits - 1)))
    return require_shape(codes, shape)


def _find_block(shape: Shape, arguments: _Arguments) -> Shape:
    """Return the shape of the blocks that share a scale."""
    group_size = arguments.group_size or 0
    strategy = arguments.strategy
    if strategy is None:
        strategy = _STRATEGY_OF_GROUP_SIZE.get(group_size, "group")
    if strategy == "tensor":
        return full_block(shape, shape[-2:])
    if strategy == "channel":
        return full_block(shape, shape[-1:])
    if strategy in ("group", "tensor_group") and group_size > 0:
        return full_block(shape, (group_size,))
    if strategy == "block" and arguments.block_structure:
        return full_block(shape, arguments.block_structure)
    raise UnsupportedError(f'the compressed-tensors strategy "{strategy}" is unknown, or lacks its size')


def _find_zero_points(layer: Layer, arguments: _Arguments, shape: Shape) -> Operand:
    stored = layer.require("weight_zero_point", FLOATS | {"int8", "uint8", "int32"})
    if stored.dtype == "int32" and "weight_packed" in layer.parts and len(stored.shape) > 1:
        # These are packed along the rows, unlike the codes.
        bits = arguments.num_bits
        return transpose(unpack_integers(transpose(stored), bits, count=shape[-2], offset=-(2 ** (bits - 1))))
    return _add_axes(stored, shape)


def _add_axes(factors: Operand, shape: Shape) -> Operand:
    """Return `factors` with as many axes as `shape`. The library leaves out trailing axes of length 1."""
    return reshape(factors, factors.shape + (1,) * (len(shape) - len(factors.shape)))


SCHEME = Scheme(
    name="compressed-tensors",
    methods=("compressed-tensors", "compressed_tensors"),
    codes=("weight", "weight_packed", "compressed"),
    parts=(
        "weight_scale",
        "weight_global_scale",
        "weight_zero_point",
        "weight_g_idx",
        "weight_shape",
        "weight_codebook",
        *_SPARSE_PARTS,
    ),
    settings=COMPRESSED_TENSORS_SETTINGS,
    decode=_decode,
)
