"""Decodes the NF4, FP4 and int8 weights of bitsandbytes. Their tensors describe them, so they need no settings."""

from __future__ import annotations

from functools import partial
from math import prod
from typing import TYPE_CHECKING, Annotated

import msgspec
from msgspec import Meta, Struct

from ckptool.assembly.derived import Operand, map_values, require_shape
from ckptool.assembly.quantized.codes import scale_blocks, unpack_with_codebook
from ckptool.assembly.quantized.config import BITSANDBYTES_SETTINGS, PositiveInt
from ckptool.assembly.quantized.scheme import FLOATS, Layer, Scheme, Weight, read_descriptor
from ckptool.assembly.views import reshape
from ckptool.errors import CorruptError, MissingError, UnsupportedError

if TYPE_CHECKING:
    from ckptool.tensors.dtypes import Array

_STATE_PARTS = ("weight.quant_state.bitsandbytes__nf4", "weight.quant_state.bitsandbytes__fp4")
_STORAGE_DTYPES = ("uint8", "int8", "float16", "bfloat16", "float32", "float64")
"""FSDP shards only floats, so the bytes of the codes may be stored as any of these."""


class _QuantState(Struct):
    """The JSON that a 4-bit weight keeps in a tensor of bytes."""

    quant_type: str
    blocksize: PositiveInt
    shape: Annotated[tuple[PositiveInt, ...], Meta(min_length=1, max_length=8)]
    nested_blocksize: PositiveInt | None = None
    """The size of the scales' blocks, if they are quantized too."""
    nested_offset: float = 0.0


def _decode(layer: Layer) -> Weight:
    if any(part.startswith("weight.") for part in layer.parts):
        return _decode_4bit(layer)
    return _decode_int8(layer)


def _decode_int8(layer: Layer) -> Weight:
    codes = layer.require("weight", ("int8",), axis_counts=(2,))
    rows, columns = codes.shape
    layout = layer.find("weight_format", ("uint8",))
    if layout and read_descriptor(layout) != [0]:
        raise UnsupportedError("its bitsandbytes weight_format is a tiled layout of one GPU, which is not supported")
    row_maxima = reshape(require_shape(layer.require("SCB", FLOATS), (rows,)), (rows, 1))
    values = scale_blocks(codes, _adjust(row_maxima, factor=1 / 127), (columns,))
    return Weight("bnb_int8", layer.orient(values))


def _decode_4bit(layer: Layer) -> Weight:
    """Return a 4-bit weight. Its blocks run over the flattened values, and may span rows."""
    state = _read_state(layer)
    words = layer.require("weight", _STORAGE_DTYPES)
    flat_words = reshape(words, (prod(words.shape),))
    codes = unpack_with_codebook(flat_words, layer.require("weight.quant_map", FLOATS), 4, count=prod(state.shape))
    if state.nested_blocksize:
        scale_bytes = layer.require("weight.absmax", ("uint8",), axis_counts=(1,))
        codebook = layer.require("weight.nested_quant_map", FLOATS)
        scale_codes = unpack_with_codebook(scale_bytes, codebook, 8, count=scale_bytes.shape[0])
        centred = scale_blocks(scale_codes, layer.require("weight.nested_absmax", FLOATS), (state.nested_blocksize,))
        scales = _adjust(centred, offset=state.nested_offset)
    else:
        scales = layer.require("weight.absmax", FLOATS)
    values = reshape(scale_blocks(codes, scales, (state.blocksize,)), state.shape)
    return Weight(f"bnb_{state.quant_type}", layer.orient(values) if len(state.shape) == 2 else values)


def _read_state(layer: Layer) -> _QuantState:
    part = next((part for part in _STATE_PARTS if part in layer.parts), None)
    if part is None:
        raise MissingError("its bitsandbytes quant_state for NF4 or FP4 is missing, so it cannot be dequantized")
    stored = layer.require(part, ("uint8",))
    try:
        state = msgspec.json.decode(bytes(read_descriptor(stored)), type=_QuantState)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise CorruptError(f'"{stored.name}" is damaged ({error})') from error
    if state.quant_type not in ("nf4", "fp4"):
        raise UnsupportedError(f'the bitsandbytes quant_type "{state.quant_type}" is not supported')
    return state


def _adjust(scales: Operand, *, factor: float = 1.0, offset: float = 0.0) -> Operand:
    """Return `scales * factor + offset`."""
    return map_values(partial(_multiply_and_add, factor, offset), scales, "float32")


def _multiply_and_add(factor: float, offset: float, values: Array) -> Array:
    import numpy as np

    with np.errstate(all="ignore"):
        return values.astype(np.float32) * factor + offset


SCHEME = Scheme(
    name="bitsandbytes",
    methods=("bitsandbytes", "bitsandbytes_4bit", "bitsandbytes_8bit"),
    self_describing_dtypes=_STORAGE_DTYPES,
    codes=("weight",),
    parts=(
        "SCB",
        "weight_format",
        "weight.absmax",
        "weight.quant_map",
        "weight.nested_absmax",
        "weight.nested_quant_map",
        *_STATE_PARTS,
    ),
    settings=BITSANDBYTES_SETTINGS,
    decode=_decode,
)
