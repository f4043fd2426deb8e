"""Decodes the FP8, int8, MXFP8 and NVFP4 weights of ComfyUI, as comfy-kitchen computes them.

Each layer has settings of its own. They are JSON in a tensor called `comfy_quant`, or in the file's metadata.
"""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Struct

from ckptool.assembly.derived import DerivedPiece, Operand, as_derived, derive, require_shape
from ckptool.assembly.quantized.codes import (
    apply_scalar,
    count_blocks,
    decode_exponents,
    scale_blocks,
    scale_columns,
    unpack_floats,
)
from ckptool.assembly.quantized.config import (
    COMFYUI_SETTINGS,
    FP8_SETTINGS,
    QuantizationConfig,
    find_unknown_setting,
)
from ckptool.assembly.quantized.fp8 import scale_by_shape
from ckptool.assembly.quantized.modelopt import refuse_comfyui_export
from ckptool.assembly.quantized.scheme import FLOATS, SCALES, Layer, Scheme, Weight, read_descriptor
from ckptool.assembly.views import reinterpret, slice_axis
from ckptool.errors import CorruptError, UnsupportedError
from ckptool.tensors.dtypes import FLOAT8
from ckptool.tensors.selection import Region, Shape
from ckptool.tensors.tiling import divide_rounding_up

if TYPE_CHECKING:
    from ckptool.tensors.dtypes import Array

_METADATA_KEY = "_quantization_metadata"
_GROUP_SIZE_OF_FORMAT = {"nvfp4": 16, "mxfp8": 32}
_TILE_ROWS = 128
_TILE_COLUMNS = 4
_JSON_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


class _Metadata(Struct):
    layers: dict[str, dict[str, Any]] = {}


def is_in_metadata(weight: str, config: QuantizationConfig) -> bool:
    """Return whether the file's metadata has settings for a weight. Raise if it cannot be read."""
    return _find_in_metadata(weight, config) is not None


def _decode(layer: Layer) -> Weight:
    settings = _read_settings(layer)
    if unknown := [part for part in layer.parts if not SCHEME.has_parts([part])]:
        raise UnsupportedError(f'its part "{unknown[0]}" belongs to no known format of ComfyUI')
    stored_format = str(settings.get("format")).lower()
    if stored_format in _GROUP_SIZE_OF_FORMAT:
        weight = Weight(stored_format, _decode_tiled(layer, stored_format, settings))
    else:
        code_name, dtypes = ("int8", {"int8"}) if stored_format.startswith("int8") else ("fp8", FLOAT8)
        scales = layer.require("scale_weight" if "scale_weight" in layer.parts else "weight_scale", FLOATS)
        weight = scale_by_shape(layer.require("weight", dtypes, axis_counts=range(1, 6)), scales, code_name)
    return Weight(weight.dtype, scale_columns(weight.values, layer.find("pre_quant_scale", FLOATS)))


def _decode_tiled(layer: Layer, stored_format: str, settings: dict[str, Any]) -> Operand:
    """Return the values of a matrix, or of a stack of experts, whose scales lie in tiles."""
    if "comfy_quant" not in layer.parts:
        refuse_comfyui_export(layer)
    group_size = _GROUP_SIZE_OF_FORMAT[stored_format]
    if settings.get("group_size") not in (None, group_size):
        raise UnsupportedError(f'ComfyUI\'s {stored_format} is supported only with a "group_size" of {group_size}')
    tiles = layer.require("weight_scale", SCALES)
    if stored_format == "mxfp8":
        codes = layer.require("weight", FLOAT8, axis_counts=(2, 3))
        scales = _untile(decode_exponents(tiles), count_blocks(codes.shape, (group_size,)))
    else:
        words = layer.require("weight", ("uint8",), axis_counts=(2, 3))
        codes = unpack_floats(words, "float4_e2m1fn", high_first=True)
        tiles = reinterpret(tiles, "float8_e4m3fn") if tiles.dtype == "uint8" else tiles
        scales = _untile(tiles, count_blocks(codes.shape, (group_size,)))
        scales = apply_scalar(scales, "multiply", layer.require("weight_scale_2", FLOATS))
    return _cut_padding(scale_blocks(codes, scales, (group_size,)), settings.get("orig_shape"), group_size)


def _cut_padding(values: Operand, shape: Any, multiple: int) -> Operand:
    """Return a matrix without the padding that made its sizes multiples, if its converter recorded its `shape`."""
    if not shape or shape == list(values.shape):
        return values
    is_matrix = isinstance(shape, list) and [type(size) for size in shape] == [int, int]
    if not is_matrix or tuple(divide_rounding_up(size, multiple) * multiple for size in shape) != values.shape:
        raise CorruptError(f'its "orig_shape" does not fit its {list(values.shape)} codes')
    return as_derived(slice_axis(slice_axis(values, 0, 0, shape[0]), 1, 0, shape[1]))


def _untile(tiles: Operand, shape: Shape) -> Operand:
    """Return the scales of `shape` that are stored in cuBLAS's tiles, which are padded to be whole."""
    rows = divide_rounding_up(shape[-2], _TILE_ROWS) * _TILE_ROWS
    columns = divide_rounding_up(shape[-1], _TILE_COLUMNS) * _TILE_COLUMNS
    return derive(_UntiledPiece, [require_shape(tiles, (*shape[:-2], rows, columns))], shape, tiles.dtype)


class _UntiledPiece(DerivedPiece):
    """Scales that are stored one tile of 128 x 4 after another, with its rows in the order 0, 32, 64, 96, 1, 33..."""

    @property
    def alignment(self) -> Shape:
        return (1,) * (len(self.shape) - 2) + (_TILE_ROWS, self.shape[-1])

    def compute(self, box: Region) -> Array:
        tiles = self.operands[0]
        rows = range(box[-2].start, divide_rounding_up(box[-2].stop, _TILE_ROWS) * _TILE_ROWS)
        stored = tiles.read((*box[:-2], rows, range(tiles.shape[-1])))
        # The axes are the row of tiles, the tile in it, the row in a quarter of the tile, the quarter and the column.
        split = stored.reshape(-1, tiles.shape[-1] // _TILE_COLUMNS, _TILE_ROWS // 4, 4, _TILE_COLUMNS)
        return split.swapaxes(1, 3).reshape(stored.shape)[..., : len(box[-2]), : len(box[-1])]


def _read_settings(layer: Layer) -> dict[str, Any]:
    """Return the settings of a layer, or refuse those that say more than is implemented, such as a rotation."""
    if marker := layer.find("comfy_quant", ("uint8",)):
        place = "comfy_quant"
        try:
            settings = msgspec.json.decode(bytes(read_descriptor(marker)), type=dict[str, Any])
        except _JSON_ERRORS as error:
            raise UnsupportedError(f"its ComfyUI settings cannot be read ({error})") from error
    else:
        place, settings = f"file's {_METADATA_KEY}", _find_in_metadata(layer.name, layer.config) or {}
    if setting := find_unknown_setting(settings, COMFYUI_SETTINGS):
        reason = ": the weight is stored rotated" if "convrot" in setting else ""
        raise UnsupportedError(f"the setting {setting} in its {place} is not supported{reason}")
    return settings


def _find_in_metadata(weight: str, config: QuantizationConfig) -> dict[str, Any] | None:
    if _METADATA_KEY not in config.metadata:
        return None
    try:
        layers = _parse_metadata(str(config.metadata[_METADATA_KEY])).layers
    except _JSON_ERRORS as error:
        raise UnsupportedError(f"its ComfyUI settings cannot be read ({error})") from error
    module = weight.removesuffix(".weight")
    while layers and module and module not in layers:  # The metadata may leave out a prefix such as `model.`.
        module = module.partition(".")[2]
    return layers.get(module)


@lru_cache(maxsize=1)
def _parse_metadata(text: str) -> _Metadata:
    return msgspec.json.decode(text, type=_Metadata)


SCHEME = Scheme(
    name="comfyui",
    methods=(),
    codes=("weight",),
    parts=("comfy_quant", "weight_scale", "scale_weight", "weight_scale_2", "pre_quant_scale"),
    settings=FP8_SETTINGS,
    decode=_decode,
)
