"""Finds the values of a V1 record, which are a protobuf field, and reads them without parsing it whole."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice
from math import prod

import numpy as np

from ckptool.formats.protobuf import varints
from ckptool.formats.protobuf.pieces import StringsPiece, VarintIndex, VarintPiece, require_count
from ckptool.formats.protobuf.wire import LENGTH_PREFIXED, Field, FieldReader
from ckptool.formats.tensorflow import messages
from ckptool.formats.tensorflow.sstable import Block
from ckptool.storage.os_errors import translate_parser_errors
from ckptool.storage.read_context import get_read_context
from ckptool.storage.sources import MemorySource, SubSource
from ckptool.tables.checksums import PartialCrc
from ckptool.tables.pieces import StridedPiece
from ckptool.tables.table import Piece
from ckptool.tensors.dtypes import DTYPES, Array, raw_bytes

# The numbers of the fields that lead from a record to its values.
_SAVED_SLICE = 2
_TENSOR_PROTO = 3
_STRING_FIELD = 8
_FIXED_WIDTH_FIELDS = {5: "float32", 6: "float64", 9: "float32", 11: "bool", 12: "float64"}

_BUFFER_BYTES = 128


def locate_values(stored: Piece, *, dtype: str, field: int, block: Block, record: SubSource) -> Piece:
    """Return a piece with the start and shape of `stored`, which reads the values in the `field` of `record`."""
    place = (stored.file, stored.start, stored.shape)
    count = prod(stored.shape)
    with translate_parser_errors(stored.file, "tensor record"):
        proto = _find_submessage(_find_submessage(record, _SAVED_SLICE), _TENSOR_PROTO)
        if field == _STRING_FIELD:
            return StringsPiece(*place, proto.source, proto.offset, proto.size, block.checksum, field_number=field)
        occurrences = (each for each in _iter_fields(proto) if each.number == field)
        runs = list(islice(occurrences, 2))  # A second one is enough to show that there are several.
    if len(runs) != 1 or runs[0].wire_type != LENGTH_PREFIXED:
        parsed = _parse_whole(proto, field, dtype, count)
        return _ParsedPiece(*place, source=parsed, offset_bytes=0, dtype=dtype, stored_checksum=block.checksum)
    offset = proto.offset + runs[0].start
    if field not in _FIXED_WIDTH_FIELDS:
        return _CheckedVarintPiece(*place, proto.source, offset, runs[0].size, block.checksum, dtype=dtype, block=block)
    require_count(runs[0].size / DTYPES[dtype].item_bytes, count, stored.file)
    checksum = None if block.is_compressed else block.checksum  # Decompressing a block has checked it.
    return StridedPiece(*place, source=proto.source, offset_bytes=offset, dtype=dtype, stored_checksum=checksum)


def _iter_fields(message: SubSource) -> Iterator[Field]:
    return FieldReader(message, _BUFFER_BYTES).iter_fields(0, message.size)


def _find_submessage(message: SubSource, number: int) -> SubSource:
    """Return the bytes of the message in the field of this number, which are empty if it is absent."""
    for field in _iter_fields(message):
        if (field.number, field.wire_type) == (number, LENGTH_PREFIXED):
            return SubSource(message.source, message.offset + field.start, field.size)
    return SubSource(message.source, message.offset, 0)


def _parse_whole(proto: SubSource, field: int, dtype: str, count: int) -> MemorySource:
    """Return as raw bytes the values that are not one packed run. TensorFlow reads such records, but writes none."""
    listed = getattr(messages.parse("Values", proto.read(0, proto.size), proto.path), f"f{field}")
    width = DTYPES[dtype].item_bytes
    if field in _FIXED_WIDTH_FIELDS:
        values = np.array(listed, _FIXED_WIDTH_FIELDS[field])
    else:
        values = np.array(listed, "uint64" if dtype == "uint64" else "int64").astype(f"u{width}")
    require_count(values.nbytes / width, count, proto.path)
    return MemorySource(proto.path, raw_bytes(values))


class _ParsedPiece(StridedPiece):
    """A piece whose values have been parsed into memory."""

    def read_with_crc(self, region: tuple[range, ...]) -> tuple[Array, None]:
        return self.read(region), None  # Not the bytes that the checksum covers.


class _CheckedVarintPiece(VarintPiece, kw_only=True):
    """Varints under the checksum of their block, whose CRC is taken while they are indexed."""

    block: Block

    def check(self, spans: Sequence[PartialCrc]) -> None:
        self.load_index()
        # Building the index read all the values, but their CRC counts only in the run that did so.
        crc = get_read_context().index_crcs.get(self)
        if crc is None or self.block.is_compressed:
            self.block.checksum.check()
        else:
            self.block.checksum.check([PartialCrc(self.offset_bytes, self.offset_bytes + self.nbytes, crc)])

    def build_index(self) -> VarintIndex:
        crc = 0

        def iter_batches() -> Iterator[tuple[int, Array]]:
            nonlocal crc
            for offset, data in varints.iter_batches(self.data):
                crc = self.block.checksum.crc.compute(data, crc)
                yield offset, data

        index = VarintIndex.from_batches(iter_batches())
        if index.value_count != prod(self.shape):
            self.block.checksum.check()  # A failed checksum is the clearer message.
        require_count(index.value_count, prod(self.shape), self.file)
        get_read_context().index_crcs[self] = crc
        return index
