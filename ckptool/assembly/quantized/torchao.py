"""Decodes torchao's int8 and float8 weights, each of which is a subclass of torch's tensor around its codes and scales.

torch.save pickles the subclass, so `X.weight` is listed with `X.weight.qdata`. For safetensors it is taken apart into
`X._weight_qdata`, and described in the metadata. Either way a part is named as the attribute that holds it.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from math import prod
from typing import Any

import msgspec
from msgspec import Struct

from ckptool.assembly.derived import Operand
from ckptool.assembly.quantized.codes import count_blocks, full_block, scale_blocks, scale_columns
from ckptool.assembly.quantized.config import TORCHAO_ATTRIBUTES, TORCHAO_SETTINGS, PositiveInt, find_unknown_setting
from ckptool.assembly.quantized.scheme import FLOATS, Layer, Scheme, Weight
from ckptool.assembly.views import reshape
from ckptool.errors import UnsupportedError
from ckptool.patterns import compile_lazily
from ckptool.tables.pieces import get_subclass
from ckptool.tables.table import Entry
from ckptool.tensors.dtypes import FLOAT8
from ckptool.tensors.selection import Shape

_CODES_OF_CLASS = {
    "Int8Tensor": "qdata",
    "Float8Tensor": "qdata",
    "PlainAQTTensorImpl": "int_data",
    "Float8AQTTensorImpl": "float8_data",
}
_INNER_TENSOR_OF_CLASS = {
    "LinearActivationQuantizedTensor": "original_weight_tensor",
    "AffineQuantizedTensor": "tensor_impl",
}
"""The first version of torchao's configs wraps its codes in these."""
_PARTS = ("scale", "zero_point", "act_pre_scale", "act_quant_scale", "act_quant_zero_point")
_PARTS_OF_OTHER_CLASSES = ("scale_and_zero", "per_tensor_scale", "act_per_tensor_scale")
_FLATTENED_NAME = compile_lazily(r"(.*\.|)_([^.]+)_qdata|(.*\.|)_(weight)_scale")
"""The groups are the module and the parameter. A scale shows a weight whose codes are gone."""


class _Description(Struct):
    class_name: str = msgspec.field(name="_type")
    attributes: dict[str, Any] = msgspec.field(name="_data")
    parts: list[str] = msgspec.field(name="_tensor_data_names", default_factory=list)


def iter_weights(entries: Mapping[str, Entry], names: Collection[str]) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield each weight with the names of its parts, which are among `names`. Other pickled classes stay as listed."""
    for name in names:
        if name.endswith(("_qdata", "_weight_scale")) and (match := _FLATTENED_NAME.fullmatch(name)):
            module, parameter = match[1] or match[3] or "", match[2] or match[4]
            parts = ("qdata", *_PARTS, *_PARTS_OF_OTHER_CLASSES)
            stored = {part: f"{module}_{parameter}_{part}" for part in parts}
            yield module + parameter, {part: name for part, name in stored.items() if name in names}
        elif _name_class(entries.get(name)) and not _name_class(entries.get(name.rpartition(".")[0])):
            yield from _iter_pickled_weight(entries, name)


def _iter_pickled_weight(entries: Mapping[str, Entry], weight: str) -> Iterator[tuple[str, dict[str, str]]]:
    stored = {"weight": weight}
    name = weight
    while (class_name := _name_class(entries.get(name))) in _INNER_TENSOR_OF_CLASS:
        part = _INNER_TENSOR_OF_CLASS[class_name]
        stored[part] = name = f"{name}.{part}"
    if class_name in _CODES_OF_CLASS:
        stored |= {"qdata": f"{name}.{_CODES_OF_CLASS[class_name]}"} | {part: f"{name}.{part}" for part in _PARTS}
        yield weight, {part: name for part, name in stored.items() if name in entries}


def _name_class(entry: Entry | None) -> str:
    """Return the name of the class of torchao's that an entry stands for, or nothing."""
    subclass = get_subclass(entry) if entry else None
    return subclass.name.rpartition(".")[2] if subclass and subclass.name.startswith("torchao.") else ""


def _decode(layer: Layer) -> Weight:
    attributes = _read_attributes(layer)
    if setting := find_unknown_setting(attributes, TORCHAO_ATTRIBUTES):
        raise UnsupportedError(f"its torchao attribute {setting} is not supported")
    codes = layer.require("qdata", FLOAT8 | {"int8"}, axis_counts=range(1, 6))
    scales = layer.require("scale", FLOATS)
    zero_points = layer.find("zero_point", ("int8", "int32", "int64"))
    block = _find_block(codes, scales, attributes.get("block_size"))
    grid = count_blocks(codes.shape, block)
    values = scale_blocks(codes, reshape(scales, grid), block, zero_points=zero_points and reshape(zero_points, grid))
    strategy = "tensor" if prod(grid) == 1 else "channel" if 1 in grid[-2:] and 1 in block[-2:] else "block"
    dtype = f"{'int8' if codes.dtype == 'int8' else 'fp8'}_{strategy}"
    return Weight(dtype, scale_columns(values, layer.find("act_pre_scale", FLOATS)))


def _read_attributes(layer: Layer) -> dict[str, Any]:
    """Return the attributes of a weight's class, and of those that it wraps. Refuse the classes of other layouts."""
    if "weight" in layer.parts:
        subclasses = [get_subclass(operand.entry) for operand in layer.parts.values()]
        return {key: value for subclass in subclasses if subclass for key, value in subclass.attributes.items()}
    try:
        description = msgspec.json.decode(str(layer.config.metadata.get(layer.name)), type=_Description)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise UnsupportedError('its file\'s metadata does not say which layout of "torchao" it has') from error
    if description.class_name not in _CODES_OF_CLASS:
        raise UnsupportedError(f'the torchao layout "{description.class_name}" is not supported')
    for part in description.parts:
        if part not in ("qdata", *_PARTS):
            raise UnsupportedError(f'its torchao part "{part}" is not supported')
        if part not in layer.parts:
            raise layer.missing_error(f"{layer.parts['qdata'].name.removesuffix('qdata')}{part}")
    return description.attributes


def _find_block(codes: Operand, scales: Operand, block_size: object) -> Shape:
    """Return the shape of the blocks that share a scale. A float8 weight need not state it."""
    if prod(scales.shape) == 1:
        return codes.shape
    if not isinstance(block_size, list) and len(scales.shape) == len(codes.shape):
        block_size = [size // count for size, count in zip(codes.shape, scales.shape, strict=True)]
    try:
        return full_block(codes.shape, msgspec.convert(block_size, tuple[PositiveInt, ...]))
    except msgspec.ValidationError as error:
        raise UnsupportedError(f'its torchao attribute "block_size" is not understood ({error})') from error


SCHEME = Scheme(name="torchao", methods=("torchao",), codes=(), parts=(), settings=TORCHAO_SETTINGS, decode=_decode)
