"""This module makes the entry of a tensor, with the piece that reads its values from wherever they lie."""

from __future__ import annotations

from math import prod

from ckptool import limits
from ckptool.errors import CorruptError, UnsupportedError
from ckptool.formats.onnx.external import ExternalData
from ckptool.formats.onnx.sparse import SparsePiece
from ckptool.formats.onnx.tensors import StoredTensor, has_varints
from ckptool.formats.protobuf.pieces import StringsPiece, VarintPiece, require_count
from ckptool.formats.protobuf.repeated import RepeatedField
from ckptool.formats.protobuf.wire import MAX_VARINT_BYTES
from ckptool.storage.files import File
from ckptool.storage.sources import ByteSource
from ckptool.tables.pieces import PackedPiece, StridedPiece
from ckptool.tables.table import Entry, Piece, count_values
from ckptool.tensors.dtypes import DTYPES
from ckptool.tensors.selection import Shape
from ckptool.tensors.tiling import divide_rounding_up

_BITS_OF_PACKED_DTYPE = {
    "int2": 2,
    "uint2": 2,
    "int4": 4,
    "uint4": 4,
    "float4_e2m1fn": 4,
    "float6_e2m3fn": 6,
    "float6_e3m2fn": 6,
}


class EntryMaker:
    """Makes the entries of the tensors of `model`."""

    def __init__(self, model: File, external_data: ExternalData) -> None:
        self._model = model
        self._path = model.path
        self._external_data = external_data

    def make_entry(self, tensor: StoredTensor) -> Entry:
        """Return the entry of a tensor. One that is damaged or cannot be decoded has the error in it."""
        try:
            count_values(tensor.shape, self._path)
        except CorruptError as error:
            return Entry(tensor.dtype, (), (), error=error)
        try:
            piece = self._make_piece(tensor)
        except (CorruptError, UnsupportedError) as error:
            return Entry(tensor.dtype, tensor.shape, (), error=error.without_traceback())
        storage = (piece.file, piece.position) if tensor.external else None
        return Entry(tensor.dtype, tensor.shape, (piece,), nbytes=_count_bytes(tensor), storage=storage)

    def _make_piece(self, tensor: StoredTensor) -> Piece:
        if tensor.dtype == "undefined":
            raise CorruptError("it has no dtype", path=self._path)
        if tensor.dtype not in DTYPES:
            raise UnsupportedError(f"values of dtype {tensor.dtype} cannot be decoded", path=self._path)
        if tensor.is_segment:
            raise UnsupportedError("it is stored in segments, which ONNX itself does not read", path=self._path)
        if tensor.sparse:
            return self._make_sparse_piece(tensor, *tensor.sparse)
        if tensor.dtype == "string":
            return self._make_strings_piece(tensor)
        if tensor.typed and has_varints(tensor.dtype):
            return self._make_varint_piece(tensor, tensor.typed)
        source, offset = self._locate_bytes(tensor)
        if tensor.dtype in _BITS_OF_PACKED_DTYPE:
            return _unpack(tensor, StridedPiece(source.path, (0,), (_count_bytes(tensor),), source, offset, "uint8"))
        return StridedPiece(source.path, _origin(tensor.shape), tensor.shape, source, offset, tensor.dtype)

    def _locate_bytes(self, tensor: StoredTensor) -> tuple[ByteSource, int]:
        """Return the source and offset of values that are stored as they lie in memory, and check their size."""
        nbytes = _count_bytes(tensor)
        if tensor.external is not None and nbytes:
            return self._external_data.locate(tensor.external, nbytes)
        stored = tensor.typed or tensor.raw
        stored_bytes = stored.size if stored else 0
        if stored_bytes != nbytes:
            raise CorruptError(f"it has {stored_bytes} bytes of values where its shape needs {nbytes}", path=self._path)
        if tensor.typed:
            return tensor.typed.locate()
        return self._model, (tensor.raw or tensor.message).start

    def _make_varint_piece(self, tensor: StoredTensor, varints: RepeatedField) -> Piece:
        """Each varint holds one value, or one byte of packed 2-bit or 4-bit values."""
        is_packed = _BITS_OF_PACKED_DTYPE.get(tensor.dtype) in (2, 4)
        dtype, shape = ("uint8", (_count_bytes(tensor),)) if is_packed else (tensor.dtype, tensor.shape)
        count = prod(shape)
        if not count <= varints.size <= count * MAX_VARINT_BYTES:
            raise CorruptError(f"{varints.size} bytes cannot be its {count} stored values", path=self._path)
        source, offset = varints.locate()
        piece = VarintPiece(self._path, _origin(shape), shape, source, offset, varints.size, dtype=dtype)
        return _unpack(tensor, piece) if is_packed else piece

    def _make_strings_piece(self, tensor: StoredTensor) -> Piece:
        require_count(tensor.typed.count if tensor.typed else 0, prod(tensor.shape), self._path)
        return StringsPiece(
            self._path,
            _origin(tensor.shape),
            tensor.shape,
            source=self._model,
            offset_bytes=tensor.message.start,
            nbytes=tensor.message.size,
            field_number=tensor.typed.first.number if tensor.typed else 0,
        )

    def _make_sparse_piece(self, tensor: StoredTensor, values: StoredTensor, indices: StoredTensor) -> Piece:
        count = count_values(values.shape, self._path)
        fitting_shapes = [(count,), (count, len(tensor.shape))] if tensor.shape else [(count,)]
        has_integer_indices = indices.dtype in ("int8", "int16", "int32", "int64")
        if values.shape != (count,) or indices.shape not in fitting_shapes or not has_integer_indices:
            cause = f"its sparse indices, {indices.dtype} {list(indices.shape)}, do not fit its {count} values"
            raise CorruptError(cause, path=self._path)
        zero_bytes = (prod(tensor.shape) - count) * DTYPES[tensor.dtype].item_bytes
        limits.require_within(zero_bytes, limits.MAX_UNSTORED_BYTES, "bytes of zeros that are not stored", self._path)
        values_piece = self._make_piece(values)
        return SparsePiece(
            values_piece.file,
            _origin(tensor.shape),
            tensor.shape,
            dtype=tensor.dtype,
            values=values_piece,
            indices=self._make_piece(indices),
        )


def _origin(shape: Shape) -> Shape:
    return (0,) * len(shape)


def _count_bytes(tensor: StoredTensor) -> int:
    """Return the size of the values as `raw_data` would hold them, or that of the text of strings.

    That of a sparse tensor is the size of its stored values and their indices.
    """
    if tensor.sparse:
        return sum(map(_count_bytes, tensor.sparse))
    if tensor.dtype == "string":
        return tensor.typed.size if tensor.typed else 0
    bits = _BITS_OF_PACKED_DTYPE.get(tensor.dtype, 8 * DTYPES[tensor.dtype].item_bytes)
    return divide_rounding_up(prod(tensor.shape) * bits, 8)


def _unpack(tensor: StoredTensor, packed: Piece) -> Piece:
    bits = _BITS_OF_PACKED_DTYPE[tensor.dtype]
    return PackedPiece(packed.file, _origin(tensor.shape), tensor.shape, packed=packed, dtype=tensor.dtype, bits=bits)
