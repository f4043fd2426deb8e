"""Makes the entries of a TFLite model's constant tensors, and declares how the quantized ones become values."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from math import prod
from typing import TYPE_CHECKING

from ckptool import limits
from ckptool.errors import CorruptError, UnsupportedError
from ckptool.formats.tflite.fields import BlockwiseQuantization, Quantization, Tensor
from ckptool.formats.tflite.flatbuffer import FlatTable, Vector
from ckptool.formats.tflite.sparse import make_sparse_piece
from ckptool.storage.files import File
from ckptool.tables.pieces import BytesPiece, PackedPiece, StridedPiece
from ckptool.tables.table import Entry, Piece, ScaledCodes, channel_block, count_values
from ckptool.tensors.dtypes import DTYPES, string_array
from ckptool.tensors.names import SavedRole
from ckptool.tensors.selection import Shape
from ckptool.tensors.tiling import divide_rounding_up

if TYPE_CHECKING:
    from ckptool.tensors.dtypes import Array

# In the order of the enum `TensorType`.
_DTYPE_NAMES = (
    "float32 float16 int32 uint8 int64 string bool int16 complex64 int8 float64 complex128 uint64 resource variant "
    "uint32 uint16 int4 bfloat16 int2 uint4 float8_e4m3fn float8_e5m2"
)
_DTYPES = dict(enumerate(_DTYPE_NAMES.split()))
_BITS_OF_PACKED_DTYPE = {"int2": 2, "int4": 4, "uint4": 4}
_BLOCKWISE = 2
"""A type of the union `QuantizationDetails`."""


def read_dtype(tensor: FlatTable) -> str:
    """Return ckptool's name for the type of a tensor."""
    number = tensor.read_integer(Tensor.TYPE, 1)
    return _DTYPES.get(number, f"tflite_dtype_{number}")


def make_entry(file: File, tensor: FlatTable, buffers: Sequence[Vector]) -> Entry | None:
    """Return the entry of a tensor, or None if the model computes its values. An error costs only this entry."""
    buffer_number = tensor.read_integer(Tensor.BUFFER)
    if buffer_number >= max(1, len(buffers)):
        raise ValueError(f"a tensor in buffer {buffer_number} of {len(buffers)}")
    data = buffers[buffer_number] if buffers else Vector()
    is_external = tensor.read_integer(Tensor.EXTERNAL_BUFFER) != 0
    sparsity = tensor.read_table(Tensor.SPARSITY)
    if not (data.length or is_external):
        return None
    entry = Entry(read_dtype(tensor), (), ())
    try:
        shape = tensor.read_integers(Tensor.SHAPE, limits.MAX_RANK)
        count_values(shape, file.path)
        entry.shape = shape
        entry.role = _find_role(entry)
        if is_external:
            raise UnsupportedError("its values are in an external buffer, which is not supported", path=file.path)
        if entry.dtype not in DTYPES:
            raise UnsupportedError(f"values of dtype {entry.dtype} cannot be decoded", path=file.path)
        make_values = partial(_make_piece, file, data, entry.dtype)
        piece = make_sparse_piece(file, sparsity, entry.dtype, shape, make_values) if sparsity else make_values(shape)
    except (CorruptError, UnsupportedError) as error:
        entry.error = error.without_traceback()
        return entry
    entry.pieces = (piece,)
    entry.nbytes = data.length
    entry.storage = None if sparsity else (file.path, data.start, entry.dtype)
    return entry


def _find_role(entry: Entry, *, is_quantized: bool = False) -> SavedRole:
    """Return `buffer` for the shapes, indices and plain numbers of the graph, or else `model` to let the name decide.

    The converter calls weights and these alike `arith.constant`. A vector of one value is the bias of a single output.
    """
    is_float = entry.dtype not in DTYPES or DTYPES[entry.dtype].kind in ("float", "complex")
    is_number = prod(entry.shape) == 1 and len(entry.shape) != 1
    return "model" if (is_float or is_quantized) and not is_number else "buffer"


def _make_piece(file: File, data: Vector, dtype: str, shape: Shape) -> Piece:
    origin = (0,) * len(shape)
    if dtype == "string":
        if data.length < 4 * (prod(shape) + 2):
            raise CorruptError(f"{data.length} bytes cannot be its {prod(shape)} strings", path=file.path)
        return _StringsPiece(file.path, origin, shape, file, data.start, data.length)
    bits = _BITS_OF_PACKED_DTYPE.get(dtype, 8 * DTYPES[dtype].item_bytes)
    nbytes = divide_rounding_up(prod(shape) * bits, 8)
    if data.length != nbytes:
        raise CorruptError(f"it has {data.length} bytes of values where its shape needs {nbytes}", path=file.path)
    if bits < 8:
        packed = StridedPiece(file.path, (0,), (nbytes,), file, data.start, "uint8")
        return PackedPiece(file.path, origin, shape, packed=packed, dtype=dtype, bits=bits)
    return StridedPiece(file.path, origin, shape, file, data.start, dtype)


class _StringsPiece(BytesPiece):
    """The number of strings, the offset of each and that of their end, all as int32, and then their bytes."""

    def read_run(self, start: int, stop: int) -> Array:
        import numpy as np

        count = int.from_bytes(self.data.read(0, 4), "little")
        offsets = np.frombuffer(self.data.read(4 + 4 * start, 4 * (stop - start + 1)), "<u4").tolist()
        if count != prod(self.shape) or offsets[0] < 4 * (count + 2) or offsets != sorted(offsets):
            raise CorruptError(f"the offsets of its strings do not fit the shape {list(self.shape)}", path=self.file)
        first = offsets[0]
        text = self.data.read(first, offsets[-1] - first)
        return string_array([text[low - first : high - first] for low, high in pairwise(offsets)])


def declare_codes(file: File, tensor: FlatTable, codes: Entry, constants: dict[int, Entry]) -> ScaledCodes | None:
    """Return how a tensor's codes become values, or None if it is not quantized. The caller fills in the names.

    `constants` are the entries of its subgraph by their index, since blockwise scales are a tensor of their own.
    """
    quantization = tensor.read_table(Tensor.QUANTIZATION)
    if quantization is None:
        return None
    try:
        if quantization.read_integer(Quantization.DETAILS_TYPE, 1):
            weight = _declare_blocks(file, quantization, codes, constants)
        elif _has_scales(file, quantization, codes):
            weight = _declare_channels(file, quantization, codes)
        else:
            return None
    except (CorruptError, UnsupportedError) as error:
        weight = ScaledCodes(stored_names=(), codes=codes, scales=Entry("float32", (), (), error=error))
    codes.role = _find_role(codes, is_quantized=True)
    for part in filter(None, (weight.scales, weight.zero_points)):
        part.role = "buffer"
    return weight


def _has_scales(file: File, quantization: FlatTable, codes: Entry) -> bool:
    """Return whether the scales apply. Old converters leave some on floats, and give plain integers a scale of 0."""
    start, length = quantization.locate_vector(Quantization.SCALE)
    if not length or codes.dtype not in DTYPES or (DTYPES[codes.dtype].kind == "float" and "8" not in codes.dtype):
        return False
    return length > 1 or codes.dtype not in ("int32", "int64") or any(file.read(start, 4))


def _declare_channels(file: File, quantization: FlatTable, codes: Entry) -> ScaledCodes:
    scales = _make_vector_entry(file, quantization.locate_vector(Quantization.SCALE), "float32")
    weight = ScaledCodes(stored_names=(), codes=codes, scales=scales)
    if scales.shape != (1,):
        # Old converters give a bias the axis of its kernel.
        axis = quantization.read_integer(Quantization.QUANTIZED_DIMENSION) if len(codes.shape) > 1 else 0
        if codes.shape[axis : axis + 1] != scales.shape:
            cause = f"its {scales.shape[0]} scales do not fit axis {axis} of the shape {list(codes.shape)}"
            raise CorruptError(cause, path=file.path)
        weight.block = channel_block(codes.shape, axis)
    zero_points = quantization.locate_vector(Quantization.ZERO_POINT)
    if zero_points.length not in (0, 1, scales.shape[0]):
        raise CorruptError(f"it has {zero_points.length} zero points for {scales.shape[0]} scales", path=file.path)
    if zero_points.length:
        weight.zero_points = _make_vector_entry(file, zero_points, "int64")
    return weight


def _make_vector_entry(file: File, vector: Vector, dtype: str) -> Entry:
    shape = (vector.length,)
    nbytes = vector.length * DTYPES[dtype].item_bytes
    file.require_range(vector.start, nbytes)
    return Entry(dtype, shape, (StridedPiece(file.path, (0,), shape, file, vector.start, dtype),), nbytes)


def _declare_blocks(file: File, quantization: FlatTable, codes: Entry, constants: dict[int, Entry]) -> ScaledCodes:
    details = quantization.read_table(Quantization.DETAILS)
    is_blockwise = quantization.read_integer(Quantization.DETAILS_TYPE, 1) == _BLOCKWISE
    if not (details and is_blockwise) or details.locate_vector(BlockwiseQuantization.BLOCK_SHAPE).length:
        raise UnsupportedError("its quantization is custom, or has scales along several axes", path=file.path)
    size = details.read_integer(BlockwiseQuantization.BLOCK_SIZE)
    scales = constants.get(details.read_integer(BlockwiseQuantization.SCALES))
    zero_points_index = details.read_integer(BlockwiseQuantization.ZERO_POINTS, signed=True)
    zero_points = constants.get(zero_points_index)
    if scales is None or (zero_points is None and zero_points_index != -1):
        raise UnsupportedError("the scales or zero points of its blocks are not constants", path=file.path)
    block = (*[1] * (len(codes.shape) - 1), size)
    if not (size and codes.shape) or scales.shape != (*codes.shape[:-1], codes.shape[-1] / size):
        cause = f"its scales of the shape {list(scales.shape)} are not those of blocks of {size} along its last axis"
        raise UnsupportedError(cause, path=file.path)
    return ScaledCodes(stored_names=(), codes=codes, scales=scales, zero_points=zero_points, block=block)
