"""Parses the metadata and the list of tensors at the start of a GGUF file.

Nothing says where the list begins, so listing has to step through the metadata, though it need not decode it.
"""

from __future__ import annotations

import struct
from collections.abc import Container
from typing import Any, NamedTuple

from ckptool import limits
from ckptool.errors import CorruptError, UnsupportedError
from ckptool.storage.sources import ByteSource
from ckptool.tensors.selection import Shape
from ckptool.tensors.tiling import divide_rounding_up

MAGIC = b"GGUF"
_DEFAULT_ALIGNMENT = 32
_MIN_READ_BYTES = 4096
_MAX_READ_BYTES = 1024 * 1024

# The types of metadata values. A number's type maps to its code in the `struct` module.
_STRING = 8
_ARRAY = 9
_NUMBER_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_LAYOUT_KEYS = {"general.alignment", "split.no", "split.count", "split.tensors.count"}


class TensorType(NamedTuple):
    """A ggml type, which stores its values in blocks of one size. A plain type has blocks of one value."""

    dtype: str
    block_values: int
    block_bytes: int
    decodable: bool = True
    scale_offsets: tuple[int, ...] | None = None
    """The offsets of a block's float16 scales, the only fields that a big-endian file swaps.

    It is None for the types that `gguf-convert-endian` does not convert, whose big-endian form is not settled.
    """

    def size_bytes(self, value_count: int) -> int:
        """Return the bytes that so many values take."""
        return value_count // self.block_values * self.block_bytes


Q2_0_ID = 42
Q2_0_G128 = TensorType("q2_0_g128", 128, 34)
"""PrismML's fork of llama.cpp writes this under the number of Q2_0. It differs only in the length of a block."""
TENSOR_TYPES = {
    0: TensorType("float32", 1, 4),
    1: TensorType("float16", 1, 2),
    2: TensorType("q4_0", 32, 18, scale_offsets=(0,)),
    3: TensorType("q4_1", 32, 20),
    6: TensorType("q5_0", 32, 22),
    7: TensorType("q5_1", 32, 24),
    8: TensorType("q8_0", 32, 34, scale_offsets=(0,)),
    9: TensorType("q8_1", 32, 40, decodable=False),
    10: TensorType("q2_k", 256, 84),
    11: TensorType("q3_k", 256, 110),
    12: TensorType("q4_k", 256, 144, scale_offsets=(0, 2)),
    13: TensorType("q5_k", 256, 176),
    14: TensorType("q6_k", 256, 210, scale_offsets=(208,)),
    15: TensorType("q8_k", 256, 292, decodable=False),
    16: TensorType("iq2_xxs", 256, 66),
    17: TensorType("iq2_xs", 256, 74),
    18: TensorType("iq3_xxs", 256, 98),
    19: TensorType("iq1_s", 256, 50),
    20: TensorType("iq4_nl", 32, 18),
    21: TensorType("iq3_s", 256, 110),
    22: TensorType("iq2_s", 256, 82),
    23: TensorType("iq4_xs", 256, 136),
    24: TensorType("int8", 1, 1),
    25: TensorType("int16", 1, 2),
    26: TensorType("int32", 1, 4),
    27: TensorType("int64", 1, 8),
    28: TensorType("float64", 1, 8),
    29: TensorType("iq1_m", 256, 56),
    30: TensorType("bfloat16", 1, 2),
    34: TensorType("tq1_0", 256, 54),
    35: TensorType("tq2_0", 256, 66),
    39: TensorType("mxfp4", 32, 17, scale_offsets=()),
    40: TensorType("nvfp4", 64, 36, scale_offsets=()),
    41: TensorType("q1_0", 128, 18),
    Q2_0_ID: TensorType("q2_0", 64, 18),
    43: TensorType("float8_e4m3fn", 1, 1),
}
"""ggml's types by their numbers. The `gguf` package has such a table too, but importing it imports NumPy."""


class TensorInfo(NamedTuple):
    """One tensor, as the header describes it."""

    shape: Shape
    """The axes in NumPy's order, which is the reverse of the file's."""
    type_id: int
    offset_bytes: int
    """The offset from the start of the data, and not of the file."""


class Header(NamedTuple):
    """What listing needs of everything that comes before the values."""

    big_endian: bool
    layout: dict[str, int]
    """The metadata keys that say where the data lies, and which part of a split model the file is."""
    tensors: dict[str, TensorInfo]
    size: int
    alignment: int

    def align(self, offset: int) -> int:
        """Round `offset` up to a multiple of the file's alignment."""
        return divide_rounding_up(offset, self.alignment) * self.alignment

    @property
    def data_offset(self) -> int:
        """The offset in the file at which the values begin."""
        return self.align(self.size)


def read_header(source: ByteSource) -> Header:
    """Read the list of tensors, stepping over the metadata that listing does not need."""
    parser = _HeaderParser(source)
    layout = parser.read_metadata(_LAYOUT_KEYS)
    for key, value in layout.items():
        if type(value) is not int:
            raise parser.damage_error(f"{key} is not an integer")
    tensors = parser.read_tensors()
    alignment = layout.get("general.alignment", _DEFAULT_ALIGNMENT)
    if alignment < 1 or alignment.bit_count() != 1:
        raise CorruptError(f"damaged GGUF header (its alignment, {alignment}, is no power of two)", path=source.path)
    return Header(big_endian=parser.big_endian, layout=layout, tensors=tensors, size=parser.offset, alignment=alignment)


def read_metadata(source: ByteSource) -> dict[str, Any]:
    """Return all the metadata. A string that is not UTF-8, as some tokens are not, stays `bytes`."""
    return _HeaderParser(source).read_metadata(None)


class _HeaderParser:
    """A parser that reads forwards through the header, with a buffer of bounded size."""

    def __init__(self, source: ByteSource) -> None:
        self._source = source
        self._buffer = b""
        self._buffer_offset = 0  # The buffer begins here in the file.
        self._position = 0  # The next unread byte is here in the buffer. Skipping may move it past the buffer's end.
        if self._read_bytes(4) != MAGIC:
            hint = "If one GGUF file was cut into byte ranges and this is a later one, join them with `cat`."
            raise CorruptError("it does not start as a GGUF file does", path=source.path, hint=hint)
        stored = self._read_bytes(4)
        self.big_endian = stored[:2] == b"\0\0"
        version = int.from_bytes(stored, "big" if self.big_endian else "little")
        if version not in (1, 2, 3):
            raise UnsupportedError(f"GGUF version {version} is unknown", path=source.path, hint="Upgrade ckptool.")
        self._byte_order = ">" if self.big_endian else "<"
        self._size_code = "I" if version == 1 else "Q"
        self._size_struct = struct.Struct(self._byte_order + self._size_code)
        self._tensor_count = self._read_size()
        self._key_count = self._read_size()
        if max(self._tensor_count, self._key_count) > limits.MAX_TENSORS:
            raise self.damage_error(
                f"it claims {self._tensor_count} tensors and {self._key_count} keys, over the limit"
            )

    @property
    def offset(self) -> int:
        """The offset in the file of the next unread byte."""
        return self._buffer_offset + self._position

    def damage_error(self, cause: str) -> CorruptError:
        """Return the error for a header that is damaged where the parser stands."""
        cause = f"damaged GGUF header near byte {self.offset} ({cause})"
        return CorruptError(cause, path=self._source.path, hint="Copy or download it again.")

    def read_metadata(self, wanted: Container[str] | None) -> dict[str, Any]:
        """Step through all the metadata, and return the `wanted` keys, or every key if that is None."""
        metadata: dict[str, Any] = {}
        for _ in range(self._key_count):
            key = self._read_name()
            [value_type] = self._read_numbers("I")
            if wanted is None or key in wanted:
                metadata.setdefault(key, self._read_values(value_type, 1)[0])
            else:
                self._skip_values(value_type, 1)
        return metadata

    def read_tensors(self) -> dict[str, TensorInfo]:
        """Read the list of tensors, which follows the metadata."""
        tensors: dict[str, TensorInfo] = {}
        for _ in range(self._tensor_count):
            name = self._read_name()
            [rank] = self._read_numbers("I")
            if name in tensors:
                raise self.damage_error(f'it names "{name}" twice')
            if rank > limits.MAX_RANK:
                raise self.damage_error(f'"{name}" has {rank} axes')
            *sizes, type_id, offset = self._read_numbers(f"{rank}{self._size_code}IQ")
            tensors[name] = TensorInfo(tuple(reversed(sizes)), type_id, offset)
        return tensors

    def _read_values(self, value_type: int, count: int, depth: int = 0) -> list[Any]:
        self._require_bytes(count * self._min_value_bytes(value_type, depth))
        if value_type == _STRING:
            return [_decode_if_utf8(self._read_bytes(self._read_size())) for _ in range(count)]
        if value_type == _ARRAY:
            return [self._read_values(*self._read_array_start(), depth + 1) for _ in range(count)]
        return list(self._read_numbers(f"{count}{_NUMBER_CODES[value_type]}"))

    def _skip_values(self, value_type: int, count: int, depth: int = 0) -> None:
        min_bytes = count * self._min_value_bytes(value_type, depth)
        self._require_bytes(min_bytes)
        if value_type == _STRING:
            self._skip_strings(count)
        elif value_type == _ARRAY:
            for _ in range(count):
                self._skip_values(*self._read_array_start(), depth + 1)
        else:
            self._position += min_bytes

    def _skip_strings(self, count: int) -> None:
        """Step over `count` strings. Listing spends most of its time here: a tokenizer has hundreds of thousands."""
        unpack = self._size_struct.unpack_from
        width = self._size_struct.size
        while count:
            self._fill_buffer(width)
            buffer = self._buffer
            position = self._position
            last = len(buffer) - width
            while count and position <= last:
                position += width + unpack(buffer, position)[0]
                count -= 1
            self._position = position
        self._require_bytes(0)

    def _min_value_bytes(self, value_type: int, depth: int) -> int:
        """Return the fewest bytes that a value of this type takes, and refuse an unknown type or deep nesting."""
        if depth > limits.MAX_DEPTH:
            raise self.damage_error(f"arrays nest more than {limits.MAX_DEPTH} deep")
        if value_type in (_STRING, _ARRAY):
            return self._size_struct.size
        if value_type not in _NUMBER_CODES:
            raise self.damage_error(f"metadata of the unknown type {value_type}")
        return struct.calcsize(_NUMBER_CODES[value_type])

    def _read_array_start(self) -> tuple[int, int]:
        """Read the type and the number of an array's items."""
        value_type, count = self._read_numbers(f"I{self._size_code}")
        return value_type, count

    def _read_name(self) -> str:
        length = self._read_size()
        if length > limits.MAX_KEY_BYTES:
            raise self.damage_error(f"a name of {length} bytes")
        return self._read_bytes(length).decode(errors="backslashreplace")

    def _read_size(self) -> int:
        size: int = self._size_struct.unpack(self._read_bytes(self._size_struct.size))[0]
        return size

    def _read_numbers(self, codes: str) -> tuple[Any, ...]:
        layout = self._byte_order + codes
        return struct.unpack(layout, self._read_bytes(struct.calcsize(layout)))

    def _read_bytes(self, count: int) -> bytes:
        self._fill_buffer(count)
        self._position += count
        return self._buffer[self._position - count : self._position]

    def _fill_buffer(self, count: int) -> None:
        """Make sure that the buffer has the next `count` bytes. Reads grow with the header, so a small one is cheap."""
        if self._position + count > len(self._buffer):
            self._require_bytes(count)
            offset = self.offset
            ahead_bytes = min(max(offset, _MIN_READ_BYTES), _MAX_READ_BYTES, self._source.size - offset)
            self._buffer = self._source.read(offset, max(count, ahead_bytes))
            self._buffer_offset = offset
            self._position = 0

    def _require_bytes(self, count: int) -> None:
        """Raise unless `count` more bytes lie within the file and within the limit on a header."""
        if self.offset + count > limits.MAX_HEADER_BYTES:
            raise self.damage_error(f"it would take {self.offset + count} bytes, over the limit")
        self._source.require_range(self.offset, count)


def _decode_if_utf8(data: bytes) -> str | bytes:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data
