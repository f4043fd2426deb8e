"""Makes the entry of a `TensorProto`, whose values are raw bytes or a list that may stop short of its shape."""

from __future__ import annotations

import io
from math import prod
from typing import TYPE_CHECKING

from ckptool import limits
from ckptool.errors import CorruptError, UnsupportedError
from ckptool.formats.protobuf.pieces import RepeatedField, StringsPiece, VarintIndex, VarintPiece, require_count
from ckptool.formats.protobuf.wire import Field, FieldReader, read_varint
from ckptool.formats.tensorflow import messages
from ckptool.storage.os_errors import translate_parser_errors
from ckptool.storage.sources import ByteSource
from ckptool.tables.pieces import BytesPiece, EncodedPiece, StridedPiece
from ckptool.tables.table import Entry, Piece, count_values
from ckptool.tensors.dtypes import DTYPES, array_dtype, string_array
from ckptool.tensors.selection import Shape

if TYPE_CHECKING:
    from ckptool.tensors.dtypes import Array

# The numbers of the fields of TensorProto.
_DTYPE = 1
_SHAPE = 2
_CONTENT = 4
_VALUE_FIELDS = {
    **messages.VALUE_FIELDS,
    **dict.fromkeys(["qint16", "int4", "uint4", "int2", "uint2"], 7),
    "bfloat16": 13,
    **{dtype: 18 for dtype in DTYPES if dtype.startswith(("float8", "float4"))},
}
_VARINT_FIELDS = (7, 10, 11, 13, 16, 17)


def read_shape(reader: FieldReader, message: Field) -> Shape:
    """Return the sizes in a `TensorShapeProto`."""
    if message.size > limits.MAX_KEY_BYTES:
        raise ValueError(f"a shape of {message.size} bytes at byte {message.start}")
    data = reader.read_bytes(message.start, message.size)
    return messages.shape_of(messages.parse("Shape", data, reader.source.path))


def make_entry(reader: FieldReader, message: Field) -> Entry:
    """Return the entry of a tensor. One that is damaged or cannot be decoded has the error in it."""
    file = reader.source
    entry = Entry(messages.dtype_name(0), (), ())
    shape: Shape = ()
    lists: dict[int, RepeatedField] = {}
    for field in reader.iter_message(message):
        if field.number == _DTYPE:
            entry.dtype = messages.dtype_name(reader.read_integer(field))
        elif field.number == _SHAPE:
            shape = read_shape(reader, field)
        elif field.number in lists:
            lists[field.number].add(field)
        else:
            lists[field.number] = RepeatedField(file, field)
    try:
        count = count_values(shape, file.path)
        entry.shape = shape
        if entry.dtype not in _VALUE_FIELDS:
            raise UnsupportedError(f"values of dtype {entry.dtype} cannot be decoded", path=file.path)
        content = lists.get(_CONTENT)
        if content and content.size:
            values: RepeatedField | None = content
            entry.pieces = (_make_content_piece(content, entry.dtype, shape),)
        else:
            values = lists.get(_VALUE_FIELDS[entry.dtype])
            entry.pieces = (_make_list_piece(file, message, values, entry.dtype, shape),)
    except (CorruptError, UnsupportedError) as error:
        entry.error = error.without_traceback()
        return entry
    if entry.dtype == "string":
        entry.nbytes = values.size if values else 0
    else:
        entry.nbytes = count * DTYPES[entry.dtype].item_bytes
    return entry


def _make_content_piece(content: RepeatedField, dtype: str, shape: Shape) -> Piece:
    place = (content.path, (0,) * len(shape), shape)
    if dtype == "string":
        if content.size < prod(shape):
            raise CorruptError(f"{content.size} bytes cannot be its {prod(shape)} strings", path=content.path)
        return _JoinedStrings(*place, *content.locate(), content.size)
    require_count(content.size / DTYPES[dtype].item_bytes, prod(shape), content.path)
    return StridedPiece(*place, *content.locate(), dtype)


def _make_list_piece(file: ByteSource, message: Field, values: RepeatedField | None, dtype: str, shape: Shape) -> Piece:
    place = (file.path, (0,) * len(shape), shape)
    item_bytes = DTYPES[dtype].item_bytes
    unstored_bytes = (prod(shape) - (values.size if values else 0)) * item_bytes
    limits.require_within(unstored_bytes, limits.MAX_UNSTORED_BYTES, "bytes of values that are not stored", file.path)
    piece = _ShortList(*place, dtype=dtype, message=message)
    if values is None:
        return piece
    if dtype == "string":
        flat = (file.path, (0,), (values.count,))
        piece.stored = StringsPiece(*flat, file, message.start, message.size, field_number=values.first.number)
    elif values.first.number in _VARINT_FIELDS:
        piece.varints = values
    elif values.size % item_bytes:
        raise CorruptError(f"{values.size} bytes cannot be values of dtype {dtype}", path=file.path)
    else:
        piece.stored = StridedPiece(file.path, (0,), (values.size // item_bytes,), *values.locate(), dtype)
    return piece


class _ShortList(EncodedPiece):
    """A list whose last value repeats to fill the shape. An empty one stands for zeros, or for empty strings."""

    dtype: str
    message: Field
    stored: Piece | None = None
    """The values in the list, flat."""
    varints: RepeatedField | None = None
    """The list, if only a pass over it tells its length. The first read then makes `stored`."""

    def read_run(self, start: int, stop: int) -> Array:
        import numpy as np

        stored = self._load_stored()
        if stored is None or stored.shape == (0,):
            return np.full(stop - start, b"" if self.dtype == "string" else 0, array_dtype(self.dtype))
        count = stored.shape[0]
        require_count(max(count, prod(self.shape)), prod(self.shape), self.file)
        values = stored.read((range(min(start, count - 1), min(stop, count)),))
        if len(values) == stop - start:
            return values
        return np.concatenate([values, values[-1:].repeat(stop - start - len(values))])

    def _load_stored(self) -> Piece | None:
        if self.stored is None and self.varints:
            from ckptool.formats.protobuf.varints import iter_batches

            index = VarintIndex.from_batches(iter_batches(self.varints))
            flat = (self.file, (0,), (index.value_count,))
            self.stored = VarintPiece(*flat, *self.varints.locate(), self.varints.size, dtype=self.dtype, index=index)
        return self.stored

    @property
    def position(self) -> int:
        return self.message.start


class _JoinedStrings(BytesPiece):
    """The length of each string as a varint, and then all their bytes. Constant folding writes strings so."""

    def read_run(self, start: int, stop: int) -> Array:
        stream = self.data.stream(io.DEFAULT_BUFFER_SIZE)
        with translate_parser_errors(self.file, "list of strings"):
            lengths = [read_varint(stream) for _ in range(prod(self.shape))]
        if stream.tell() + sum(lengths) != self.nbytes:
            raise CorruptError("the lengths of its strings do not fit their bytes", path=self.file)
        stream.seek(sum(lengths[:start]), io.SEEK_CUR)
        return string_array([stream.read(length) for length in lengths[start:stop]])
