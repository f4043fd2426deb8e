"""Buffer the instructions of a pickle, and pass over its long strings without reading them."""

from __future__ import annotations

from ckptool import limits
from ckptool.errors import UnsupportedError
from ckptool.formats.unpickling.pickle_objects import Blob
from ckptool.storage.sources import ByteSource, SubSource

MAX_INLINE_BYTES = 4096
"""A longer string stays in the file, as a `Blob`."""
_MAX_LINE_BYTES = MAX_INLINE_BYTES // 2
"""An instruction has at most two lines, which together must fit where a string would."""
_MAX_INSTRUCTION_BYTES = MAX_INLINE_BYTES + 16
_BUFFER_BYTES = 32 * 1024
_MAX_SEARCH_BYTES = 1024 * 1024


class PickleStream:
    """A stream is a position in a source of pickles, with a buffer of the bytes that follow it."""

    def __init__(self, source: ByteSource, max_parsed_bytes: int) -> None:
        self.source = source
        self.buffer = b""
        self.cursor = 0
        """The next byte to be parsed has this index in the buffer."""
        self.refill_after = -1
        """An instruction that starts after this index may reach past the end of the buffer."""
        self.skipped_bytes = 0
        """This counts the bytes of the long strings that were left in the file."""
        self._buffer_offset = 0
        self._max_parsed_bytes = min(max_parsed_bytes, limits.MAX_PICKLE_BYTES)

    @property
    def offset(self) -> int:
        """Return the offset in the source of the next byte to be parsed."""
        return self._buffer_offset + self.cursor

    @property
    def parsed_bytes(self) -> int:
        """Return how many bytes were parsed. The objects that were read take memory in proportion to this."""
        return self.offset - self.skipped_bytes

    def refill(self, size: int = _BUFFER_BYTES) -> None:
        """Make the buffer start at the cursor, and hold a whole instruction unless the source ends first."""
        source = self.source
        offset = self.offset
        source.require_range(offset, 1)
        if self.parsed_bytes > self._max_parsed_bytes:
            cause = f"its pickle takes over {self._max_parsed_bytes} bytes, not counting arrays"
            raise UnsupportedError(cause, path=source.path)
        unparsed = self.buffer[self.cursor :]
        read_offset = offset + len(unparsed)
        self.buffer = unparsed + source.read(read_offset, min(size, source.size - read_offset))
        self._buffer_offset = offset
        self.cursor = 0
        has_more = offset + len(self.buffer) < source.size
        self.refill_after = len(self.buffer) - (_MAX_INSTRUCTION_BYTES if has_more else 1)

    def read_bytes(self, size: int) -> bytes:
        """Return the next bytes of the current instruction."""
        start = self.cursor
        self.cursor += size
        if self.cursor > len(self.buffer):
            self.source.require_range(self._buffer_offset + start, size)
        return self.buffer[start : self.cursor]

    def read_line(self) -> bytes:
        """Return the next line of the current instruction, without its end."""
        stop = self.buffer.find(b"\n", self.cursor, self.cursor + _MAX_LINE_BYTES)
        if stop < 0:
            # A line that the end of the file cuts off is reported as a file that is cut short.
            self.source.require_range(self.offset, min(len(self.buffer) - self.cursor + 1, _MAX_LINE_BYTES))
            raise ValueError("a line has no end")
        return self.read_bytes(stop + 1 - self.cursor)[:-1]

    def read_text_line(self, encoding: str) -> bytes | Blob:
        """Return the next line, in which protocol 0 spells a string. A long one is searched for its end, and left."""
        if self.buffer.find(b"\n", self.cursor, self.cursor + _MAX_LINE_BYTES) >= 0:
            return self.read_line()
        start = self.offset
        while (stop := self.buffer.find(b"\n", self.cursor)) < 0:
            self.skipped_bytes += len(self.buffer) - self.cursor
            self.cursor = len(self.buffer)
            self.refill(min(_BUFFER_BYTES + self.offset - start, _MAX_SEARCH_BYTES))
        self.skipped_bytes += stop - self.cursor
        self.cursor = stop + 1
        return Blob(SubSource(self.source, start, self.offset - 1 - start), encoding)

    def skip_blob(self, size: int, encoding: str | None) -> Blob:
        """Pass over the next bytes without reading them, and return where they are."""
        self.source.require_range(self.offset, size)
        blob = Blob(SubSource(self.source, self.offset, size), encoding)
        self.cursor += size
        self.skipped_bytes += size
        return blob
