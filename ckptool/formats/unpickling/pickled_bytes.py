"""Read a string of bytes in place, however the protocol of its pickle spells it."""

from __future__ import annotations

import codecs
import re
from bisect import bisect_right
from typing import Any

from ckptool.errors import CorruptError
from ckptool.formats.unpickling.pickle_objects import Blob, get_kind
from ckptool.storage.os_errors import translate_parser_errors
from ckptool.storage.sources import ByteSource, MemorySource

UNICODE_ESCAPES = "raw-unicode-escape"
PYTHON2_ESCAPES = "unicode-escape"
"""Protocol 0 spells a string as a line in one of these encodings. The second reads the `repr` of Python 2."""
_MAX_SPELLING_BYTES = {"utf-8": 2, UNICODE_ESCAPES: 6, PYTHON2_ESCAPES: 4}
"""The encodings in which one byte may take several, and how many."""
_TEXT_BLOCK_BYTES = 64 * 1024
_BYTES_CONSTRUCTORS = ("_codecs.encode", "builtins.bytes", "builtins.bytearray")


def open_pickled_bytes(path: str, value: Any, size: int) -> ByteSource:
    """Return the bytes that the unpickled `value` stands for. Raise `ValueError` unless there are `size` of them."""
    literal = get_literal(value)
    if literal is None:
        raise ValueError("its values are no string of bytes")
    if type(literal) is Blob and literal.encoding in _MAX_SPELLING_BYTES:
        if not size <= literal.source.size <= _MAX_SPELLING_BYTES[literal.encoding] * size:
            raise ValueError(f"it has a text of {literal.source.size} bytes for {size}")
        return _SpelledBytes(literal.source, literal.encoding, size)
    source = literal.source if isinstance(literal, Blob) else open_literal(path, literal)
    if source.size != size:
        raise ValueError(f"it has {source.size} bytes for {size}")
    return source


def get_literal(value: Any) -> str | bytes | Blob | None:
    """Return the string in the pickle that spells a value of bytes, or None if `value` is made in any other way."""
    # Two calls can be nested, as in `bytearray(encode(text, "latin1"))`.
    for _ in range(2):
        if get_kind(value) in _BYTES_CONSTRUCTORS:
            if value.args[1:] not in ((), ("latin1",), ("latin-1",)) or value.elements or value.keys_and_values:
                return None
            value = value.args[0] if value.args else b""
    return value if isinstance(value, str | bytes | Blob) else None


def open_literal(path: str, literal: str | bytes | Blob) -> ByteSource:
    """Return the bytes that a string spells, where their number is not known.

    Counting those of a long text would mean reading all of it. Its source claims the most that there can be, and a
    read past their real end raises.
    """
    if isinstance(literal, Blob):
        if literal.encoding not in _MAX_SPELLING_BYTES:
            return literal.source
        text = literal.source
        if text.size > _TEXT_BLOCK_BYTES:
            return _SpelledBytes(text, literal.encoding, text.size)
        size = len(decode_text(text.read(0, text.size), literal.encoding)[0])
        return _SpelledBytes(text, literal.encoding, size)
    return MemorySource(path, literal.encode("latin-1") if isinstance(literal, str) else literal)


def decode_text(data: bytes, encoding: str, is_final: bool = True) -> tuple[str, int]:
    """Return the text and the bytes that it took. Unless `is_final`, an unfinished character at the end is left."""
    size = len(data)
    if encoding == PYTHON2_ESCAPES and re.search(rb"\\[^'tnrx]", data.replace(b"\\\\", b"")):
        if not is_final:  # Nothing shows whether an octal escape at the end is finished.
            raise ValueError("a long string has an escape that Python does not write")
        # Python keeps the backslash of an escape that a string of bytes does not have.
        data = re.sub(rb"""(\\[\\'"abfnrtvx0-3])|\\""", lambda match: match[1] or b"\\\\", data)
    decoder = codecs.getincrementaldecoder(encoding)()
    text = decoder.decode(data, is_final)
    return text, size - len(decoder.getstate()[0])


class _SpelledBytes(ByteSource):
    """Bytes that protocols 0 to 2 have taken for Latin-1 text, and have stored in another encoding.

    Some bytes are stored as several, so finding one means counting all before it. The count is kept for each block of
    the text.
    """

    sequential = True
    max_gap_bytes = _TEXT_BLOCK_BYTES

    def __init__(self, text: ByteSource, encoding: str, size: int) -> None:
        self.path = text.path
        self.size = size
        self._text = text
        self._encoding = encoding
        self._block_starts = [(0, 0)]
        """The decoded offset, and the offset in the text, of each block that has been reached so far."""

    def _fill(self, offset: int, buffer: memoryview) -> None:
        starts = self._block_starts
        while buffer:
            block = bisect_right(starts, offset, key=lambda start: start[0]) - 1
            start, text_start = starts[block]
            data, text_stop = self._decode_block(text_start)
            if start + len(data) > self.size or (start + len(data) == self.size and text_stop < self._text.size):
                raise CorruptError(f"an array in the pickle has more than its {self.size} bytes", path=self.path)
            # Assigning to a slice appends or replaces in one atomic step, and every thread assigns the same value.
            starts[block + 1 : block + 2] = [(start + len(data), text_stop)]
            part = data[offset - start : offset - start + len(buffer)]
            buffer[: len(part)] = part
            offset += len(part)
            buffer = buffer[len(part) :]

    def _decode_block(self, offset: int) -> tuple[bytes, int]:
        """Return the bytes of the block at `offset` of the text, and the offset of the next block."""
        if offset >= self._text.size:
            raise CorruptError(f"an array in the pickle ends before its {self.size} bytes", path=self.path)
        data = self._text.read_available(offset, _TEXT_BLOCK_BYTES)
        with translate_parser_errors(self.path, "array in the pickle"):
            text, text_bytes = decode_text(data, self._encoding, is_final=offset + len(data) == self._text.size)
            return text.encode("latin-1"), offset + text_bytes
