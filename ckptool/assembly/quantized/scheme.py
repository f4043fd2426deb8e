"""Defines what a quantization scheme declares, what it is given, and what it returns."""

from __future__ import annotations

import struct
from collections.abc import Callable, Collection
from math import prod
from typing import Any, NamedTuple

from msgspec import Struct

from ckptool.assembly.derived import Operand, as_derived
from ckptool.assembly.quantized.config import AllowList, QuantizationConfig
from ckptool.assembly.views import transpose
from ckptool.conventions import CONV1D_MODEL_TYPES, has_conv1d_name
from ckptool.errors import CorruptError, MissingError, UnsupportedError
from ckptool.tables.pieces import StridedPiece
from ckptool.tensors.dtypes import DTYPES, STRUCT_CODES

FLOATS = frozenset(name for name, dtype in DTYPES.items() if dtype.kind == "float")
SCALES = FLOATS | {"uint8"}
"""A scale is a float, or a byte that holds an exponent."""
STORED_VIEW_HINT = "`dequantize=False` shows the stored codes and scales."

_MAX_DESCRIPTOR_VALUES = 4096


class Weight(NamedTuple):
    """A weight that a scheme has recognised. Its values are computed when they are read."""

    dtype: str
    """The name of the scheme, as in `gptq_int4`."""
    values: Operand


class Layer(Struct):
    """The stored tensors of one quantized weight, with the settings of its checkpoint."""

    name: str
    """The name of the weight in the unquantized model."""
    parts: dict[str, Operand]
    """Each stored tensor, under the name that it has within its module, such as `qzeros`."""
    config: QuantizationConfig

    def require(self, part: str, dtypes: Collection[str], *, axis_counts: Collection[int] | None = None) -> Operand:
        """Return a part, or raise if it is absent, empty, or has another dtype or number of axes."""
        if part not in self.parts:
            raise self.missing_error(stored_name(self.name, part))
        operand = self.parts[part]
        if operand.dtype not in dtypes or 0 in operand.shape or (axis_counts and len(operand.shape) not in axis_counts):
            described = f"{operand.entry.dtype} {list(operand.shape)}"
            raise UnsupportedError(f'"{operand.name}" is {described}, which does not fit its quantization scheme')
        return operand

    def find(self, part: str, dtypes: Collection[str], *, axis_counts: Collection[int] | None = None) -> Operand | None:
        """Return what `require` does, or None if the part is absent."""
        return self.require(part, dtypes, axis_counts=axis_counts) if part in self.parts else None

    def missing_error(self, name: str) -> MissingError:
        """Return the error for the absence of one of the weight's stored tensors."""
        return MissingError(f'"{name}" is missing, so it cannot be dequantized')

    def orient(self, linear_weight: Operand) -> Operand:
        """Return a weight of the shape [outputs, inputs] as the unquantized model has it.

        Models like GPT-2 keep their weights as [inputs, outputs], and quantizers turn those into linear layers.
        """
        if self.config.model_type in CONV1D_MODEL_TYPES and has_conv1d_name(self.name.removesuffix(".weight")):
            return as_derived(transpose(linear_weight))
        return linear_weight


class Scheme(Struct, frozen=True, kw_only=True):
    """One library's way to store a weight as several tensors.

    Parts are named as within a module whose weight is called `weight`. One that starts with that word is found beside
    a tensor of any name: `weight_scale` also stands for `gate_up_proj_scale`.
    """

    name: str
    methods: Collection[str]
    """The values of `quant_method` under which it applies."""
    self_describing_dtypes: Collection[str] = ()
    """The dtypes of the codes to which it applies even if there are no settings."""
    codes: Collection[str]
    """The parts of which one holds the codes."""
    parts: Collection[str]
    """The other parts that may belong to a weight."""
    settings: AllowList = {}
    """The settings that it implements, and those that cannot change what the codes mean."""
    decode: Callable[[Layer], Weight]
    """A function that checks a layer and describes how its weight is computed. It computes no value yet."""

    def has_parts(self, parts: Collection[str]) -> bool:
        """Return whether each of `parts` may belong to a weight of this scheme."""
        return all(part in self.codes or part in self.parts for part in parts)


def stored_name(weight: str, part: str) -> str:
    """Return the name of the tensor that holds one part of a weight."""
    if part.startswith("weight"):
        return weight + part.removeprefix("weight")
    return weight.removesuffix("weight") + part


def read_descriptor(operand: Operand) -> list[Any]:
    """Return the values of a tiny tensor that describes a weight. Listing needs them, so raw ones do without NumPy."""
    count = prod(operand.shape)
    if count > _MAX_DESCRIPTOR_VALUES:
        raise CorruptError(f'"{operand.name}" has {count} values, which is too many to describe a weight')
    if error := operand.damage():
        raise error
    pieces = operand.entry.pieces
    if len(pieces) == 1 and type(piece := pieces[0]) is StridedPiece:
        is_plain = piece.shape == operand.shape and not (piece.strides or piece.big_endian or piece.has_checksum)
        if is_plain:
            layout = struct.Struct(f"<{count}{STRUCT_CODES[operand.dtype]}")
            return list(layout.unpack(piece.source.read(piece.offset_bytes, layout.size)))
    values: list[Any] = operand.read().reshape(-1).tolist()
    return values
