"""Defines byte sources: files, and parts or joins of them, that any thread can read at any offset."""

from __future__ import annotations

import io
import re
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

from ckptool.errors import CkptoolError, CorruptError

_BYTE_RANGE_NAME = r"[-_.](part|split)[-_.]?(\d+(of\d+)?|[a-z]{1,2})(\.gguf)?$|\.gguf\.(a[a-z]|\d+)$"


def advise_joining(path: str) -> str | None:
    """Return a hint if the file is named as one of the byte ranges into which uploaders cut a large file."""
    if re.search(_BYTE_RANGE_NAME, path):
        return "By its name, one file was cut into byte ranges. Get them all, and join them in order with `cat`."
    return None


def truncation_error(path: str, present_bytes: int, expected_bytes: int) -> CorruptError:
    """Return the error for a file that is shorter than its own header says."""
    return CorruptError(
        f"the file is cut short: it has {present_bytes} bytes, and at least {expected_bytes} are expected",
        path=path,
        hint=advise_joining(path) or "Copy or download it again.",
    )


def checksum_error(path: str, hint: str | None = None) -> CorruptError:
    """Return the error for data in the file at `path` that does not match its checksum."""
    if hint is None:
        hint = "The file is damaged: copy or download it again."
    return CorruptError("the data does not match its stored checksum", path=path, hint=hint)


class ByteSource:
    """A sequence of bytes that is read by offset. A read gives every byte that was asked for, or raises."""

    path: str
    size: int
    max_gap_bytes = 8192
    """Reading this many unwanted bytes costs about as much as one more read."""
    is_remote = False
    """Whether a read may have to wait for a server."""
    sequential = False
    """Whether reads are cheap only in ascending order."""

    @property
    def packed_bytes(self) -> int:
        """The most that it can take on the disk or the server, where it may lie compressed."""
        return self.size

    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fill `buffer` with the bytes from `offset` on."""
        self.require_range(offset, len(buffer))
        self._fill(offset, buffer)

    def read(self, offset: int, size: int) -> bytes:
        """Return `size` bytes from `offset`."""
        self.require_range(offset, size)  # The check comes before allocating, since sizes come from files.
        buffer = bytearray(size)
        self._fill(offset, memoryview(buffer))
        return bytes(buffer)

    def read_available(self, offset: int, size: int) -> bytes:
        """Return `size` bytes from `offset`, or fewer if the source ends before."""
        return self.read(offset, min(size, self.size - offset)) if offset < self.size else b""

    def read_runs(self, offsets: Sequence[int], run_bytes: int, buffer: memoryview) -> None:
        """Fill `buffer` with `run_bytes` from each of `offsets`, as for the same columns of several rows."""
        for number, offset in enumerate(offsets):
            self.read_into(offset, buffer[number * run_bytes : (number + 1) * run_bytes])

    def missing_bytes_error(self, stop: int) -> CkptoolError | None:
        """Return the error for reading up to `stop`, or None if all those bytes are there. This does no I/O."""
        if stop <= self.size:
            return None
        return CorruptError(f"data up to byte {stop} of a part of {self.size} bytes", path=self.path)

    def require_range(self, offset: int, size: int) -> None:
        """Raise unless there are `size` bytes at `offset`."""
        if offset < 0 or size < 0:
            raise CorruptError(f"a range of {size} bytes at offset {offset}", path=self.path)
        if error := self.missing_bytes_error(offset + size):
            raise error

    def require_unchanged(self) -> None:
        """Raise `ChangedError` if a read would now find another version of the file. Trying one byte tells."""
        self.read_available(0, 1)

    def stream(self, buffer_bytes: int = 4096) -> io.BufferedReader:
        """Return a file object, for parsers that want one. Only one thread may use it."""
        return io.BufferedReader(RawStream(self), buffer_bytes)

    def _fill(self, offset: int, buffer: memoryview) -> None:
        """Do the work of `read_into` for a range that has been checked."""
        raise NotImplementedError


class SubSource(ByteSource):
    """The `size` bytes that begin at `offset` of another source."""

    def __init__(self, source: ByteSource, offset: int, size: int) -> None:
        self.path = source.path
        self.size = size
        self.max_gap_bytes = source.max_gap_bytes
        self.sequential = source.sequential
        self.is_remote = source.is_remote
        self.source = source
        self.offset = offset

    @property
    def packed_bytes(self) -> int:
        return min(self.size, self.source.packed_bytes)

    def missing_bytes_error(self, stop: int) -> CkptoolError | None:
        if stop > self.size:
            return super().missing_bytes_error(stop)
        return self.source.missing_bytes_error(self.offset + stop)

    def read_runs(self, offsets: Sequence[int], run_bytes: int, buffer: memoryview) -> None:
        self.require_range(max(offsets), run_bytes)
        self.source.read_runs([self.offset + offset for offset in offsets], run_bytes, buffer)

    def require_unchanged(self) -> None:
        self.source.require_unchanged()

    def _fill(self, offset: int, buffer: memoryview) -> None:
        self.source.read_into(self.offset + offset, buffer)


class MemorySource(ByteSource):
    """Bytes of the file at `path` that are already in memory."""

    def __init__(self, path: str, data: bytes | memoryview) -> None:
        self.path = path
        self.size = len(data)
        self._data = memoryview(data)

    def _fill(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = self._data[offset : offset + len(buffer)]


class ConcatenatedSource(ByteSource):
    """The bytes of several sources, one after the other."""

    def __init__(self, path: str, parts: Iterable[ByteSource]) -> None:
        self._parts = list(parts)
        self._starts = list(accumulate((part.size for part in self._parts), initial=0))
        self.path = path
        self.size = self._starts[-1]
        self.sequential = any(part.sequential for part in self._parts)

    def missing_bytes_error(self, stop: int) -> CkptoolError | None:
        for start, part in zip(self._starts, self._parts, strict=False):
            if start < stop and (error := part.missing_bytes_error(min(part.size, stop - start))):
                return error
        return super().missing_bytes_error(stop)

    def _fill(self, offset: int, buffer: memoryview) -> None:
        while buffer:
            number = bisect_right(self._starts, offset) - 1
            size = min(len(buffer), self._starts[number + 1] - offset)
            self._parts[number].read_into(offset - self._starts[number], buffer[:size])
            offset += size
            buffer = buffer[size:]


class RawStream(io.RawIOBase):
    """An unbuffered file object that reads from a byte source."""

    def __init__(self, source: ByteSource) -> None:
        self._source = source
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._source.size}
        position = origins[whence] + offset
        if position < 0:
            raise OSError("a seek to before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: max(0, self._source.size - self._position)]
        if view:
            self._source.read_into(self._position, view)
            self._position += len(view)
        return len(view)
