"""Finds in a model's graph which codes, scales and zero points make each quantized weight.

The operators say what belongs together, and along which axis. Names say nothing: optimizers share equal scales and
zero points between weights. A name is used only to show the weight under the one that it had before.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from math import prod
from typing import NamedTuple

from msgspec.structs import replace

from ckptool.errors import UnsupportedError
from ckptool.formats.onnx.entries import EntryMaker
from ckptool.formats.onnx.graph import ModelContents, Operation, StoredTensor, is_quantized_operator
from ckptool.patterns import compile_lazily
from ckptool.storage.files import File
from ckptool.storage.sources import MemorySource
from ckptool.tables.pieces import RearrangedPiece, StridedPiece
from ckptool.tables.table import Entry, ScaledCodes, channel_block
from ckptool.tensors.dtypes import CODE_DTYPES
from ckptool.tensors.selection import Shape
from ckptool.tensors.tiling import divide_rounding_up

_CODE_SUFFIX = compile_lazily(r"(?P<transposed>_Transposed)?(_quantized|(_DQ)?_Q\d(G\d+)?|_Bnb4)(?=(#\d+)?$)")
"""ONNX Runtime's quantizers add this to a weight's name. They transpose that of a `Gemm` to make it a `MatMul`."""

_CONTRIB_DOMAIN = "com.microsoft."
_COPYING = ("Identity", "Cast")
_REARRANGING = ("Gather", "GatherElements", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Split")
_TRACED = frozenset((*_COPYING, *_REARRANGING, "Add", "Mul"))
_MAX_STEPS = 16
"""A value is followed through so many nodes at the most, since a damaged graph may have a cycle."""


class _Inputs(NamedTuple):
    """The positions of some codes, their scale and their zero point among the inputs of a node."""

    codes: int | None
    """It is None for the scale and zero point of an output."""
    scale: int | None
    """It is None if a later node applies the scale."""
    zero_point: int
    axis: int | None = None
    """The axis of the codes along which there may be a scale for each index."""


_UNARY = (_Inputs(0, 1, 2), _Inputs(None, 3, 4))
_BINARY = (_Inputs(0, 1, 2), _Inputs(3, 4, 5), _Inputs(None, 6, 7))
_INPUTS_OF_OPERATOR = {
    "QuantizeLinear": (_Inputs(None, 1, 2),),
    "DequantizeLinear": (_Inputs(0, 1, 2),),
    "MatMulInteger": (_Inputs(0, None, 2), _Inputs(1, None, 3, axis=-1)),
    "ConvInteger": (_Inputs(0, None, 2), _Inputs(1, None, 3, axis=0)),
    "DynamicQuantizeMatMul": (_Inputs(1, 2, 3, axis=-1),),
    "MatMulIntegerToFloat": (_Inputs(0, 2, 4), _Inputs(1, 3, 5, axis=-1)),
    "DynamicQuantizeLSTM": (_Inputs(1, 8, 9), _Inputs(2, 10, 11)),
    "QAttention": (_Inputs(0, 3, 6), _Inputs(1, 4, 7, axis=-1)),
    "QEmbedLayerNormalization": tuple(_Inputs(2 + table, 8 + table, 13 + table) for table in range(5)),
    "QLinearMatMul": (_Inputs(0, 1, 2), _Inputs(3, 4, 5, axis=-1), _Inputs(None, 6, 7)),
    "QLinearConv": (_Inputs(0, 1, 2), _Inputs(3, 4, 5, axis=0), _Inputs(None, 6, 7)),
    "QGemm": (_Inputs(0, 1, 2), _Inputs(3, 4, 5, axis=1), _Inputs(None, 7, 8)),
    "QLinearWhere": (_Inputs(1, 2, 3), _Inputs(4, 5, 6), _Inputs(None, 7, 8)),
    "QLinearAdd": _BINARY,
    "QLinearMul": _BINARY,
    "QLinearSigmoid": _UNARY,
    "QLinearLeakyRelu": _UNARY,
    "QLinearSoftmax": _UNARY,
    "QLinearAveragePool": _UNARY,
    "QLinearGlobalAveragePool": _UNARY,
    "MatMulNBits": (_Inputs(1, 2, 3),),
    "GatherBlockQuantized": (_Inputs(0, 2, 3),),
}
_BIAS_OF_OPERATOR = {"QLinearConv": 8, "QGemm": 6}
"""The position of an int32 bias, whose scale is the product of the inputs at 1 and 4."""


class QuantizedWeights(NamedTuple):
    """What a model's quantized operators say about its tensors."""

    weights: dict[str, ScaledCodes | UnsupportedError]
    """By the names that they had before they were quantized, unless they are refused."""
    parameters: set[str]
    """The names of all scales and zero points, those of activations too."""


def find_quantized_weights(
    file: File,
    contents: ModelContents,
    tensors: Mapping[str, StoredTensor],
    entries: Mapping[str, Entry],
    maker: EntryMaker,
) -> QuantizedWeights:
    """Return the weights whose codes are among `tensors`, each of which has its entry in `entries`."""
    operators = {name for name in contents.operators if name in _TRACED or is_quantized_operator(name)}
    return _WeightFinder(file, contents.read_operations(operators), tensors, entries, maker).find()


class _WeightFinder:
    def __init__(
        self,
        file: File,
        operations: list[Operation],
        tensors: Mapping[str, StoredTensor],
        entries: Mapping[str, Entry],
        maker: EntryMaker,
    ) -> None:
        self._file = file
        self._operations = operations
        self._tensors = tensors
        self._entries = entries
        self._maker = maker
        self._name_of_tensor = {id(tensor): name for name, tensor in tensors.items()}
        self._consumers: dict[int, list[Operation]] = defaultdict(list)
        for operation in operations:
            for position in range(len(operation.inputs)):
                self._consumers[id(operation.find_input(position))].append(operation)
        self._parameters: set[str] = set()
        self._uses: dict[tuple[object, ...], ScaledCodes] = {}
        """One for each way in which some codes are scaled. An optimizer may have merged the codes of two weights."""
        self._refusals: dict[str, str] = {}

    def find(self) -> QuantizedWeights:
        for operation in self._operations:
            if operation.operator not in _TRACED:
                self._examine(operation)
        for name, entry in self._entries.items():
            is_int8_matrix = entry.dtype == "int8" and len(entry.shape) > 1
            if is_int8_matrix or (entry.dtype in CODE_DTYPES and prod(entry.shape) > 1 and _CODE_SUFFIX.search(name)):
                self._refusals.setdefault(name, "the graph does not show the scale of its codes")
        found = QuantizedWeights(self._name_weights(), self._parameters)
        used = self._parameters | {weight.stored_names[0] for weight in self._uses.values()}
        for name, cause in self._refusals.items():
            if name not in used:
                found.weights[name] = UnsupportedError(cause, path=self._file.path)
        return found

    def _name_weights(self) -> dict[str, ScaledCodes | UnsupportedError]:
        """Give each weight the name and layout that it had, unless another tensor still has that name."""
        weights: dict[str, ScaledCodes | UnsupportedError] = {}
        use_counts: Counter[str] = Counter()
        for weight in sorted(self._uses.values(), key=lambda weight: len(weight.stored_names[0])):
            codes = weight.stored_names[0]
            use_counts[codes] += 1
            name = codes if use_counts[codes] == 1 else f"{codes}#{use_counts[codes]}"
            suffix = _CODE_SUFFIX.search(name)
            original = _CODE_SUFFIX.sub("", name)
            if suffix and original and original not in weights and original not in self._entries:
                name = original
                weight.is_transposed ^= bool(suffix["transposed"]) and len(weight.codes.shape) == 2
            weights[name] = weight
        return weights

    # Following values

    def _trace(self, operation: Operation, position: int, through: tuple[str, ...]) -> StoredTensor | Operation | None:
        """Return where an input comes from, going back through the first inputs of some operators."""
        source = operation.find_input(position)
        for _ in range(_MAX_STEPS):
            if not isinstance(source, Operation) or source.operator not in through:
                break
            source = source.find_input(0)
        return source

    def _find_constant(self, operation: Operation, position: int, through: tuple[str, ...] = _COPYING) -> str | None:
        """Return the name of the tensor that an input is, or None if it is computed or absent."""
        return self._name_of_tensor.get(id(self._trace(operation, position, through)))

    def _find_later_scales(self, operation: Operation) -> tuple[str | None, str | None]:
        """Return the scales of both operands of an operator whose result is in integers.

        That result, after any bias and a cast, is multiplied by the product of the two scales. An activation's is
        most often computed. If both are constants, they have the order of the operands, as the quantizer writes them.
        """
        step = operation
        for _ in range(_MAX_STEPS):
            consumer = next(iter(self._consumers[id(step)]), None)
            if consumer is None or consumer.operator not in ("Add", "Mul", *_COPYING):
                break
            if consumer.operator == "Mul":
                product = self._trace(consumer, 1 if consumer.find_input(0) is step else 0, _COPYING)
                if not isinstance(product, Operation) or product.operator != "Mul":
                    break
                first, second = self._find_constant(product, 0), self._find_constant(product, 1)
                if not (first and second):
                    return first or second, first or second
                quantizer = operation.find_input(0)
                is_swapped = isinstance(quantizer, Operation) and self._find_constant(quantizer, 1) == second
                return (second, first) if is_swapped else (first, second)
            step = consumer
        return None, None

    # Reading operators

    def _examine(self, operation: Operation) -> None:
        operator = operation.operator.removeprefix(_CONTRIB_DOMAIN)
        for inputs in _iter_inputs(operator, operation):
            if inputs.scale is None:
                scale = self._find_later_scales(operation)[inputs.codes or 0]
            else:
                scale = self._find_constant(operation, inputs.scale)
            zero_point = self._find_constant(operation, inputs.zero_point)
            self._parameters.update(name for name in (scale, zero_point) if name)
            if inputs.codes is not None and scale and (zero_point or not operation.has_input(inputs.zero_point)):
                self._add_weight(operation, inputs.codes, inputs.axis, scale, zero_point)
        if operator in _BIAS_OF_OPERATOR:
            self._add_bias(operation, _BIAS_OF_OPERATOR[operator])
        for position in range(len(operation.inputs)):
            name = self._find_constant(operation, position, ("Identity", *_REARRANGING))
            if name and self._entries[name].dtype in CODE_DTYPES - {"int32"}:
                self._refusals[name] = f"this use of quantized codes by {operation.operator} is not supported"

    def _add_weight(self, operation: Operation, position: int, axis: int | None, scale: str, zero: str | None) -> None:
        scales = self._entries[scale]
        # Codes that share one scale mean the same however they are rearranged on their way.
        through = ("Identity", *_REARRANGING) if prod(scales.shape) == 1 else ("Identity",)
        codes = self._find_constant(operation, position, through)
        if codes is None:
            return
        weight = ScaledCodes(
            stored_names=[name for name in (codes, scale, zero) if name],
            codes=replace(self._entries[codes], storage=None),
            scales=scales,
            zero_points=self._entries[zero] if zero else None,
        )
        operator = operation.operator.removeprefix(_CONTRIB_DOMAIN)
        if operator == "MatMulNBits":
            if not self._unpack(operation, weight):
                return
        elif (block := _find_block(operator, operation, weight, axis)) is None:
            return
        else:
            weight.block = block
            weight.is_transposed = operator == "DynamicQuantizeLSTM"
        self._uses.setdefault((*weight.stored_names, weight.block), weight)

    def _add_bias(self, operation: Operation, position: int) -> None:
        codes, input_scale, scale = (self._find_constant(operation, at) for at in (position, 1, 4))
        if not (codes and input_scale and scale):
            return
        bias = ScaledCodes(
            stored_names=[codes], codes=replace(self._entries[codes], storage=None), scales=self._entries[scale]
        )
        bias.factors = [self._entries[input_scale]]
        if alpha := operation.floats.get("alpha"):  # QGemm applies it to the bias too.
            bias.factors.append(_make_scalar(StridedPiece(self._file.path, (), (), self._file, alpha.start, "float32")))
        if prod(bias.scales.shape) > 1:
            bias.block = channel_block(bias.codes.shape, len(bias.codes.shape) - 1)
        self._uses.setdefault((codes, input_scale, scale), bias)

    def _unpack(self, operation: Operation, weight: ScaledCodes) -> bool:
        """Describe the bytes of a `MatMulNBits` as one code each. Return False if they have another layout.

        It has a row for each output, whose inputs are padded to whole blocks, and whose zero points to whole bytes.
        """
        rows, columns, size = (operation.integers.get(name, 0) for name in ("N", "K", "block_size"))
        bits = operation.integers.get("bits", 4)
        is_reordered = operation.has_input(4) or operation.integers.get("weight_prepacked", 0)
        if is_reordered or bits not in (2, 4, 8) or min(rows, columns, size) < 1 or weight.codes.dtype != "uint8":
            return False
        block_count = divide_rounding_up(columns, size)
        weight.codes = self._read_rows(weight.stored_names[0], bits, (rows, columns), block_count * size)
        if weight.zero_points is None:
            middle = MemorySource(self._file.path, bytes([2 ** (bits - 1)]))
            weight.zero_points = _make_scalar(StridedPiece(self._file.path, (), (), middle, 0, "uint8"))
        elif weight.zero_points.dtype == "uint8":
            padded = divide_rounding_up(block_count * bits, 8) * 8 // bits
            weight.zero_points = self._read_rows(weight.stored_names[2], bits, (rows, block_count), padded)
        weight.block = (1, size)
        weight.is_transposed = True
        return True

    def _read_rows(self, name: str, bits: int, shape: Shape, padded_columns: int) -> Entry:
        """Return the entry of the packed codes in a tensor of bytes, without the padding of its rows."""
        padded = self._maker.make_entry(
            replace(self._tensors[name], dtype=f"uint{bits}", shape=(shape[0], padded_columns))
        )
        pieces = [RearrangedPiece(piece.file, (0, 0), shape, piece, (0, 1), (0, 0)) for piece in padded.pieces]
        return replace(
            padded, shape=shape, pieces=pieces, storage=None, error=self._entries[name].error or padded.error
        )


def _iter_inputs(operator: str, operation: Operation) -> Iterator[_Inputs]:
    yield from _INPUTS_OF_OPERATOR.get(operator, ())
    if operator == "QLinearConcat":
        yield _Inputs(None, 0, 1)
        yield from (_Inputs(first, first + 1, first + 2) for first in range(2, len(operation.inputs), 3))


def _find_block(operator: str, operation: Operation, weight: ScaledCodes, axis: int | None) -> Shape | None:
    """Return the shape of the codes that share a scale, or None if the scales have a layout that is not known."""
    shape, scale_shape = weight.codes.shape, weight.scales.shape
    size = 0
    if operator == "DynamicQuantizeLSTM":  # The codes are [directions, inputs, gates], and the scales lack the middle.
        return (1, shape[1], shape[2] if len(scale_shape) < 2 else 1) if len(shape) == 3 else None
    if operator == "GatherBlockQuantized":
        if weight.codes.dtype not in ("int4", "uint4"):  # Bytes hold several codes.
            return None
        axis, size = operation.integers.get("quantize_axis", 1), operation.integers.get("block_size", 128)
    elif operator == "DequantizeLinear":
        axis, size = operation.integers.get("axis", 1), operation.integers.get("block_size", 0)
    elif operator == "QGemm" and axis and operation.integers.get("transB", 0):
        axis = 0
    if prod(scale_shape) == 1:
        return ()
    if operation.has_unknown_attribute or axis is None or not -len(shape) <= axis < len(shape) or size < 0:
        return None
    axis %= len(shape)
    if size:
        return tuple(size if index == axis else 1 for index in range(len(shape)))
    # The scales of ConvInteger are broadcast against its output, whose channels come before the spatial axes.
    channel_axis = 1 - len(shape) if operator == "ConvInteger" else -1
    if len(scale_shape) < -channel_axis or scale_shape[channel_axis] != prod(scale_shape):
        return None
    return channel_block(shape, axis)


def _make_scalar(piece: StridedPiece) -> Entry:
    return Entry(piece.dtype, (), (piece,))
