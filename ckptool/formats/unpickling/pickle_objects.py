"""Defines the inert objects that stand for what a pickle would have imported or built.

A string of bytes among them is read in place, however the protocol of its pickle spells it.
"""

from __future__ import annotations

import codecs
import re
from bisect import bisect_right
from collections.abc import Iterator
from itertools import chain
from typing import Any

from msgspec import Struct

from ckptool.errors import CorruptError
from ckptool.storage.os_errors import translate_parser_errors
from ckptool.storage.sources import ByteSource, MemorySource, SubSource

PERSISTENT_ID = "persistent id"
"""The kind of an object that refers to something outside the pickle. Its one argument is the id."""
_MAX_UNCACHED_ITEMS = 16

UNICODE_ESCAPES = "raw-unicode-escape"
PYTHON2_ESCAPES = "unicode-escape"
"""Protocol 0 spells a string as a line in one of these encodings. The second reads the `repr` of Python 2."""
_MAX_SPELLING_BYTES = {"utf-8": 2, UNICODE_ESCAPES: 6, PYTHON2_ESCAPES: 4}
"""The encodings in which one byte may take several, and how many."""
_TEXT_BLOCK_BYTES = 64 * 1024
_BYTES_CONSTRUCTORS = ("_codecs.encode", "builtins.bytes", "builtins.bytearray")


class Global(Struct, frozen=True):
    """A class, function or constant that a pickle names."""

    name: str
    """The name with its module, as in `torch.float32`."""


class Blob(Struct, frozen=True):
    """A string that stays in the file, because it is too long to keep in memory."""

    source: SubSource
    encoding: str | None
    """None for a string of bytes."""


class PickledObject(Struct, eq=False):
    """A dict, or a call in a pickle together with all that the pickle then does to its result.

    A pickle may have millions of these, so one has no lists until something is put into them.
    """

    kind: str
    """The dotted name of the class or function that is called, or `dict`."""
    args: tuple[Any, ...] = ()
    state: Any = None
    """What the pickle would have passed to the object's `__setstate__`."""
    keys_and_values: list[Any] | tuple[()] = ()
    """Keys and values by turns. It is no dict, since hashing a key from a file could take any time."""
    elements: list[Any] | tuple[()] = ()
    """What the pickle would have appended to the object."""
    _named_items: dict[str, Any] | None = None

    def __repr__(self) -> str:
        """Leave out the content, which shared objects can make endless."""
        return f"<pickled {self.kind}>"

    def iter_items(self) -> Iterator[tuple[Any, Any]]:
        """Return each key with its value, in stored order."""
        keys_and_values = iter(self.keys_and_values)
        items = zip(keys_and_values, keys_and_values)  # noqa: B905 (The count is even, and `strict` is slow.)
        # Python 2 passes the items of an OrderedDict to its constructor, as a list of pairs.
        if self.args and self.kind == "collections.OrderedDict" and type(self.args[0]) is list:
            pairs = ((pair[0], pair[1]) for pair in self.args[0] if type(pair) in (list, tuple) and len(pair) == 2)
            return chain(pairs, items)
        return items

    @property
    def named_items(self) -> dict[str, Any]:
        """The items whose keys are text.

        Those of a large dict are kept, since any number of objects may share it. Small dicts are too many for that.
        """
        if self.args or len(self.keys_and_values) > 2 * _MAX_UNCACHED_ITEMS:
            if self._named_items is None:
                self._named_items = {key: value for key, value in self.iter_items() if type(key) is str}
            return self._named_items
        named_items = {}
        keys_and_values = iter(self.keys_and_values)
        for key in keys_and_values:
            value = next(keys_and_values)
            if type(key) is str:
                named_items[key] = value
        return named_items


def get_kind(value: Any) -> str:
    """Return the kind of a pickled object, or an empty string for any other value."""
    return value.kind if isinstance(value, PickledObject) else ""


def get_named_items(value: Any) -> dict[str, Any]:
    """Return the items of a pickled dict whose keys are text. Any other value has none."""
    return value.named_items if isinstance(value, PickledObject) else {}


def get_attributes(value: Any) -> dict[str, Any]:
    """Return the attributes of a pickled object. Any other value has none."""
    if type(value) is not PickledObject:
        return {}
    return value.state.named_items if type(value.state) is PickledObject else parse_state(value.state)


def parse_state(state: Any) -> dict[str, Any]:
    """Return the attributes in an object's pickled state: those of its `__dict__`, or else its slots."""
    if type(state) is tuple and len(state) == 2:
        instance_dict, slots = state
        attributes = get_named_items(instance_dict)
        return attributes if attributes else get_named_items(slots)
    return get_named_items(state)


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
