"""Walks the fields of protobuf messages, and skips their payloads rather than reading them.

A field is a varint that holds its number and wire type, and then a varint, 4 or 8 bytes, or a length and so many bytes.
Bad bytes raise `ValueError` or `EOFError`, which the caller translates.
"""

from __future__ import annotations

import io
from collections.abc import Iterator

from msgspec import Struct

from ckptool.storage.sources import ByteSource

# The wire types.
VARINT = 0
FIXED64 = 1
LENGTH_PREFIXED = 2
FIXED32 = 5

MAX_VARINT_BYTES = 10
CONTINUATION_BYTES = bytes(range(0x80, 0x100))
"""Every byte of a varint but its last is one of these."""
_BYTES_OF_FIXED_WIRE_TYPE = {FIXED64: 8, FIXED32: 4}


def read_varint(stream: io.BufferedIOBase) -> int:
    """Read an unsigned number that is stored 7 bits to a byte, with the top bit set in all but the last."""
    return _read_varint_at(stream, 0)[0]


def _read_varint_at(stream: io.BufferedIOBase, position: int) -> tuple[int, int]:
    """Return the next varint, and `position` moved past it. To ask the stream for its position is slow."""
    value = shift = 0
    while shift < 7 * MAX_VARINT_BYTES:
        byte = stream.read(1)
        if not byte:
            raise EOFError("it ends inside a number")
        position += 1
        if byte[0] < 0x80:
            return value | byte[0] << shift, position
        value |= (byte[0] & 0x7F) << shift
        shift += 7
    raise ValueError(f"a number of over {MAX_VARINT_BYTES} bytes")


class Field(Struct, gc=False):
    """One field of a message. Its payload, without its tag and length, is the bytes from `start` to `stop`."""

    number: int
    wire_type: int
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


class FieldReader:
    """A reader of the fields of the messages in `source`, through one buffer. Only one thread may use it."""

    def __init__(self, source: ByteSource, buffer_bytes: int = 4096) -> None:
        self.source = source
        self._stream = source.stream(buffer_bytes)

    def iter_fields(self, start: int, stop: int, *, may_be_cut: bool = False) -> Iterator[Field]:
        """Yield the fields from `start` to `stop`. With `may_be_cut`, the last one may end beyond `stop`."""
        stream = self._stream
        while start < stop:
            stream.seek(start)
            tag, payload = _read_varint_at(stream, start)
            number, wire_type = tag >> 3, tag & 7
            if wire_type == LENGTH_PREFIXED:
                size, payload = _read_varint_at(stream, payload)
            elif wire_type == VARINT:
                _, size = _read_varint_at(stream, 0)
            elif wire_type in _BYTES_OF_FIXED_WIRE_TYPE:
                size = _BYTES_OF_FIXED_WIRE_TYPE[wire_type]
            else:
                raise ValueError(f"a field of the unknown wire type {wire_type} at byte {start}")
            if not number:
                raise ValueError(f"a field with no number at byte {start}")
            if payload + size > stop and not may_be_cut:
                raise ValueError(f"a field that does not fit its message at byte {start}")
            start = payload + size
            yield Field(number, wire_type, payload, start)

    def iter_message(self, field: Field) -> Iterator[Field]:
        """Yield the fields of the message that is the payload of `field`."""
        _require_wire_type(field, LENGTH_PREFIXED)
        return self.iter_fields(field.start, field.stop)

    def find(self, message: Field, number: int) -> Field | None:
        """Return the first field of `message` that has this number, if there is one."""
        return next((field for field in self.iter_message(message) if field.number == number), None)

    def read_integer(self, field: Field) -> int:
        """Return the value of an int32, int64 or enum field."""
        _require_wire_type(field, VARINT)
        return next(self.iter_integers(field))

    def iter_integers(self, field: Field) -> Iterator[int]:
        """Yield the values in one occurrence of a repeated int64 field, which may be packed or not."""
        if field.wire_type != VARINT:
            _require_wire_type(field, LENGTH_PREFIXED)
        position = field.start
        while position < field.stop:
            self._stream.seek(position)
            value, position = _read_varint_at(self._stream, position)
            value %= 2**64
            if position > field.stop:
                raise ValueError(f"a number that does not fit its field at byte {field.start}")
            yield value - 2**64 if value >= 2**63 else value

    def read_text(self, field: Field, max_bytes: int) -> str:
        """Return the value of a string field, keeping any bytes that are not UTF-8."""
        _require_wire_type(field, LENGTH_PREFIXED)
        if field.size > max_bytes:
            raise ValueError(f"a string of {field.size} bytes at byte {field.start}")
        return self.read_bytes(field.start, field.size).decode(errors="surrogateescape")

    def read_bytes(self, offset: int, size: int) -> bytes:
        """Return `size` bytes from `offset`."""
        self.source.require_range(offset, size)
        self._stream.seek(offset)
        return self._stream.read(size)


def _require_wire_type(field: Field, wire_type: int) -> None:
    if field.wire_type != wire_type:
        raise ValueError(f"a field of the wrong wire type at byte {field.start}")
