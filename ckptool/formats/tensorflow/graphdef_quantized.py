"""Finds the quantized constants of a frozen graph, and turns the range of each into a scale and a zero point."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Mapping
from math import copysign, floor, inf, prod

from msgspec.structs import replace

from ckptool import limits
from ckptool.errors import CorruptError, UnsupportedError
from ckptool.formats.protobuf.wire import FieldReader
from ckptool.formats.tensorflow.graphdef_nodes import Node
from ckptool.storage.sources import MemorySource
from ckptool.tables.pieces import StridedPiece
from ckptool.tables.table import Entry, ScaledCodes

# The numbers of the fields of AttrValue.
_TEXT = 2
_BOOLEAN = 5

_INPUTS_OF_OPERATOR = {
    "Dequantize": (0, 1, 2),
    "QuantizedConv2D": (1, 4, 5),
    "QuantizedMatMul": (1, 4, 5),
    "QuantizedBiasAdd": (1, 4, 5),
}
"""The positions of some codes, and of the least and the greatest value that they can stand for."""
_RANGE_OF_CODES = {
    "quint8": range(2**8),
    "qint8": range(-(2**7), 2**7),
    "quint16": range(2**16),
    "qint16": range(-(2**15), 2**15),
}


def find_scaled_codes(
    reader: FieldReader, nodes: Iterable[Node], entries: Mapping[str, Entry]
) -> dict[str, ScaledCodes | UnsupportedError]:
    """Return each weight whose codes are taken by `nodes`, under the name of its `Dequantize` if it has one."""
    weights: dict[str, ScaledCodes | UnsupportedError] = {}
    causes = {}
    for node in nodes:
        inputs = node.read_inputs(reader)
        for name in inputs:
            if name in entries and entries[name].dtype.startswith("q"):
                causes[name] = f"this use of quantized codes by {node.operator} is not supported"
        names = [inputs[position] for position in _INPUTS_OF_OPERATOR.get(node.operator, ()) if position < len(inputs)]
        are_constants = len(names) == 3 and all(name in entries for name in names)
        if are_constants and (weight := _describe_weight(reader, node, names, entries)):
            weights[node.name if node.operator == "Dequantize" else names[0]] = weight
    decoded = {weight.stored_names[0] for weight in weights.values() if isinstance(weight, ScaledCodes)}
    path = reader.source.path
    return weights | {name: UnsupportedError(cause, path=path) for name, cause in causes.items() if name not in decoded}


def _describe_weight(
    reader: FieldReader, node: Node, names: list[str], entries: Mapping[str, Entry]
) -> ScaledCodes | None:
    """Return a weight as TensorFlow's `dequantize_op.cc` computes it, or None if it has no single, proper range."""
    codes, low, high = entries[names[0]], _read_number(entries[names[1]]), _read_number(entries[names[2]])
    if codes.dtype not in _RANGE_OF_CODES or low is None or high is None or not -inf < low < high < inf:
        return None
    first, last = _RANGE_OF_CODES[codes.dtype][0], _RANGE_OF_CODES[codes.dtype][-1]
    scale = (high - low) / (last - first)
    match _read_mode(reader, node):
        case "MIN_COMBINED":
            zero_point = first - low / scale
        case "MIN_FIRST":  # It moves the range so that zero has a code. A half rounds away from zero.
            zero_point = first - copysign(floor(abs(low / scale) + 0.5), low)
        case "SCALED":
            narrow = "narrow_range" in node.attributes and reader.find(node.attributes["narrow_range"], _BOOLEAN)
            first += reader.read_integer(narrow) if narrow and first else 0
            scale, zero_point = max(low / first, high / last) if first else high / last, 0
        case _:
            return None
    path = reader.source.path
    return ScaledCodes(
        stored_names=names,
        codes=replace(codes, dtype=codes.dtype.removeprefix("q")),
        scales=_make_number(path, scale),
        zero_points=_make_number(path, zero_point),
    )


def _read_mode(reader: FieldReader, node: Node) -> str:
    if node.operator != "Dequantize":
        return "MIN_FIRST"
    mode = reader.find(node.attributes["mode"], _TEXT) if "mode" in node.attributes else None
    return reader.read_text(mode, limits.MAX_KEY_BYTES) if mode else "MIN_COMBINED"


def _read_number(entry: Entry) -> float | None:
    if entry.error or entry.dtype != "float32" or prod(entry.shape) != 1:
        return None
    try:
        return float(entry.pieces[0].read(tuple(map(range, entry.shape))).item())
    except CorruptError:
        return None


def _make_number(path: str, value: float) -> Entry:
    source = MemorySource(path, struct.pack("<f", value))
    return Entry("float32", (), (StridedPiece(path, (), (), source, 0, "float32"),))
