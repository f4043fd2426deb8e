"""Reads a deflate stream, such as a compressed member of a zip file, at any offset."""

from __future__ import annotations

import copy
import weakref
import zlib
from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from typing import ClassVar

from ckptool import limits
from ckptool.errors import CkptoolError, CorruptError
from ckptool.storage.caching import BufferedSource
from ckptool.storage.sources import ByteSource, checksum_error
from ckptool.storage.system import ProcessLock
from ckptool.storage.temporary_files import TemporaryFile, measure_free_bytes

_MAX_ACTIVE_STREAMS = 8
SPILL_SLACK_BYTES = 32 * 1024 * 1024
"""A stream moves to a temporary file once reads have inflated twice its size and this much more."""
_WASTE_SLACK_BYTES = 4 * 1024 * 1024
"""An archive's stream does so once seeking back has wasted a sixteenth of its size and this much more."""
_MIN_FREE_BYTES_PER_COPIED_BYTE = 4
_MIN_INPUT_BYTES = 512
_MAX_INPUT_BYTES = 64 * 1024
_STEP_BYTES = 1024 * 1024
_MAX_SEEK_POINTS = 64
_MAX_SHARED_SEEK_POINTS = 384
_HEADER_WBITS = 32 + zlib.MAX_WBITS
"""With this setting, zlib reads the header of a gzip or zlib stream, and checks the checksum at its end."""
_STREAM_STARTS = (b"\x1f\x8b", b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda")
_FREE_STREAMS = 10_000
_MIN_MEAN_STREAM_BYTES = 1024
"""Past `_FREE_STREAMS`, a file's streams must hold this much each. Those of bgzip, the smallest in use, hold 64 kB."""


def find_next_stream(file: ByteSource, offset: int, stream_count: int, content_bytes: int) -> int:
    """Return where the zeros that may pad a compressed stream end, given where the stream does.

    Raise if the streams so far are too many for their content, since starting one costs more than reading it.
    """
    max_streams = _FREE_STREAMS + content_bytes // _MIN_MEAN_STREAM_BYTES
    limits.require_within(stream_count, max_streams, "tiny compressed streams or more", file.path)
    step_bytes = _MIN_INPUT_BYTES
    while data := file.read_available(offset, step_bytes):
        if rest := data.lstrip(b"\0"):
            return offset + len(data) - len(rest)
        offset += len(data)
        step_bytes = _MAX_INPUT_BYTES
    return offset


class Cursor:
    """A place in the stream from which inflating can carry on. It takes about 100 kB.

    With `has_headers`, the input is gzip or zlib streams in a row, as bgzip and `cat` write. Otherwise it is bare.
    """

    def __init__(self, deflated: ByteSource, has_headers: bool = False) -> None:
        self._deflated = deflated
        self.offset = 0
        self.input_offset = 0
        self.stream_start = 0
        """The offset at which the content of the present stream began."""
        self._inflater = zlib.decompressobj(_HEADER_WBITS if has_headers else -zlib.MAX_WBITS)
        self._stream_count = 1
        self._may_have_more_streams = has_headers

    @property
    def is_at_proper_end(self) -> bool:
        """Whether the stream itself has said that it ends here."""
        return self._inflater.eof

    def copy(self) -> Cursor:
        """Return a cursor at the same place, which moves on its own."""
        cursor = copy.copy(self)
        cursor._inflater = self._inflater.copy()
        return cursor

    def advance(self, max_bytes: int) -> bytes:
        """Inflate and return the next bytes, at most `max_bytes`. There are none only at the end of the input."""
        while not self._inflater.eof or self._start_next_stream():
            compressed = self._inflater.unconsumed_tail
            if not compressed:
                compressed = self._read_input(max_bytes)
            try:
                data = self._inflater.decompress(compressed, max_bytes)
            except zlib.error as error:
                if "incorrect data check" in str(error):
                    raise checksum_error(self._deflated.path) from error
                cause = f"damaged compressed data ({error})"
                raise CorruptError(cause, path=self._deflated.path, hint="Copy or download the file again.") from error
            if data or not compressed:
                self.offset += len(data)
                return data
        return b""

    def _start_next_stream(self) -> bool:
        """Go on to the stream that follows, if one does. Otherwise leave `input_offset` after the padding."""
        if not self._may_have_more_streams:
            return False
        end = self.input_offset - len(self._inflater.unused_data)
        start = find_next_stream(self._deflated, end, self._stream_count, self.offset)
        self._may_have_more_streams = self._deflated.read_available(start, 2).startswith(_STREAM_STARTS)
        self.input_offset = start
        if self._may_have_more_streams:
            self._inflater = zlib.decompressobj(_HEADER_WBITS)
            self._stream_count += 1
            self.stream_start = self.offset
        return self._may_have_more_streams

    def _read_input(self, wanted_bytes: int) -> bytes:
        """Read more compressed bytes: few for a small read, and none beyond the end of a file that is cut short."""
        count = min(max(wanted_bytes, _MIN_INPUT_BYTES), _MAX_INPUT_BYTES, self._deflated.size - self.input_offset)
        while count and self._deflated.missing_bytes_error(self.input_offset + count):
            count //= 2
        data = self._deflated.read(self.input_offset, count) if count else b""
        self.input_offset += count
        return data


def _early_end_error(deflated: ByteSource, inflated_bytes: int) -> CkptoolError:
    cause = f"compressed data ends early, after giving {inflated_bytes} bytes"
    return deflated.missing_bytes_error(deflated.size) or CorruptError(cause, path=deflated.path)


class _TemporaryCopy:
    """The stretches of a stream that have been asked for, in a file that has no name. Each is inflated once.

    A stretch reaches from one of the `cursors` to the next. The file is closed when its last user lets go.
    """

    def __init__(self, deflated: ByteSource, size: int, cursors: Sequence[Cursor]) -> None:
        self._deflated = deflated
        self._edges = [*(cursor.offset for cursor in cursors), size]
        self._stretches: list[Cursor | int] = list(cursors)
        """For each stretch, the cursor at its start until it is copied, and then where it begins in the file."""
        self._file = TemporaryFile()

    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fill `buffer` with the bytes from `offset` on. A full disk raises `OSError`."""
        while buffer:
            number = bisect_right(self._edges, offset) - 1
            start, stop = self._edges[number : number + 2]
            place = self._stretches[number]
            if isinstance(place, Cursor):
                place = self._stretches[number] = self._append(place.copy(), stop)
            self._file.read_into(place + offset - start, buffer[: stop - offset])
            buffer = buffer[stop - offset :]
            offset = stop

    def _append(self, cursor: Cursor, stop: int) -> int:
        """Copy the content from `cursor` to `stop`, and return where it begins in the file."""
        place = self._file.size
        while cursor.offset < stop:
            data = cursor.advance(min(_STEP_BYTES, stop - cursor.offset))
            if not data:
                raise _early_end_error(self._deflated, cursor.offset)
            self._file.append(memoryview(data))
        return place


class _SeekIndex:
    """The places that earlier reads of a stream have passed, from which later reads can start."""

    def __init__(self, spacing_bytes: int, max_recent_cursors: int) -> None:
        self.spacing_bytes = spacing_bytes
        self.seek_points: dict[int, Cursor] = {}
        """A cursor for each stretch of `spacing_bytes` that has been inflated, by the stretch's number."""
        self.recent: deque[Cursor] = deque(maxlen=max_recent_cursors)
        """The cursors that stand where the latest reads ended."""
        self.inflated_bytes = 0
        self.wasted_bytes = 0
        """What reads that went back have inflated only to reach their start, less what reads have given since."""
        self.temporary_copy: _TemporaryCopy | None = None
        self.may_copy = True

    def find_nearest(self, offset: int) -> Cursor | None:
        """Return the last cursor that does not lie after `offset`."""
        if self.recent and self.recent[-1].offset == offset:
            return self.recent[-1]
        earlier = [cursor for cursor in (*self.seek_points.copy().values(), *self.recent) if cursor.offset <= offset]
        return max(earlier, key=lambda cursor: cursor.offset, default=None)

    def thin_out(self) -> None:
        """Drop every other seek point. Any thread may call this."""
        self.spacing_bytes *= 2
        last_first = reversed(self.seek_points.copy().values())
        kept = {cursor.offset // self.spacing_bytes: cursor for cursor in last_first}
        self.seek_points = dict(sorted(kept.items()))


class InflatedSource(ByteSource):
    """The content of a deflate stream. Deflate cannot seek, so a read starts at the nearest earlier place it knows.

    Reads in ascending order inflate each byte once. Reads that keep going back, as the rows of a
    Fortran-order array do, would take quadratic time: the stream then moves to a temporary file.
    """

    sequential = True
    has_headers = False
    max_recent_cursors = 2
    max_active_streams = _MAX_ACTIVE_STREAMS
    _active_streams: ClassVar[deque[weakref.ref[InflatedSource]]] = deque()
    """Only these streams, oldest first, keep their seek index, so that memory does not grow with an archive's size."""

    def __init__(self, deflated: ByteSource, size: int) -> None:
        self.path = deflated.path
        self.size = size
        self.is_remote = deflated.is_remote
        self._deflated = deflated
        self._index: _SeekIndex | None = None
        self._lock = ProcessLock()

    @property
    def packed_bytes(self) -> int:
        return self._deflated.packed_bytes

    def missing_bytes_error(self, stop: int) -> CkptoolError | None:
        """Report a file that is cut short only for the last byte. Of the others, only inflating can tell."""
        if stop >= self.size and (truncation := self._deflated.missing_bytes_error(self._deflated.size)):
            return truncation
        return super().missing_bytes_error(stop)

    def read_runs(self, offsets: Sequence[int], run_bytes: int, buffer: memoryview) -> None:
        self.require_range(max(offsets, default=0), run_bytes)
        with self._lock:
            index = self._index
            if index and self._read_copy(index, offsets, run_bytes, buffer):
                return
        super().read_runs(offsets, run_bytes, buffer)

    def require_unchanged(self) -> None:
        self._deflated.require_unchanged()

    def read_available(self, offset: int, size: int) -> bytes:
        buffer = bytearray(max(0, min(size, self.size - offset)))
        return bytes(buffer[: self._fill_available(offset, memoryview(buffer))]) if buffer else b""

    def _fill(self, offset: int, buffer: memoryview) -> None:
        count = self._fill_available(offset, buffer)
        if count < len(buffer):
            raise _early_end_error(self._deflated, offset + count)

    def _fill_available(self, offset: int, buffer: memoryview) -> int:
        """Fill as much of `buffer` as the stream has bytes for, and return how many those are."""
        with self._lock:
            index = self._index
            if index is None:
                index = self._create_index()
            if self._read_copy(index, (offset,), len(buffer), buffer):
                return len(buffer)
            return self._inflate(index, offset, buffer)

    def _read_copy(self, index: _SeekIndex, offsets: Sequence[int], run_bytes: int, buffer: memoryview) -> bool:
        """Do what `read_runs` does through the temporary copy, if one is worth having. Return whether that was done."""
        if not (index.temporary_copy or (index.may_copy and self._is_worth_copying(index))):
            return False
        self._deflated.require_unchanged()
        try:
            if index.temporary_copy is None:
                cursors = [Cursor(self._deflated, self.has_headers), *index.seek_points.copy().values()]
                cursors.sort(key=lambda cursor: cursor.offset)
                index.temporary_copy = _TemporaryCopy(self._deflated, self.size, cursors)
            for number, offset in enumerate(offsets):
                index.temporary_copy.read_into(offset, buffer[number * run_bytes : (number + 1) * run_bytes])
        except (OSError, CorruptError):
            # If there is no room for a copy, or the stream is damaged further on, reads are only slower.
            index.temporary_copy, index.may_copy = None, False
        return index.may_copy

    def _is_worth_copying(self, index: _SeekIndex) -> bool:
        return index.inflated_bytes > 2 * self.size + SPILL_SLACK_BYTES

    def _create_index(self) -> _SeekIndex:
        """Give this stream an empty seek index, and take the oldest stream's away if too many have one."""
        index = _SeekIndex(self._choose_spacing(), self.max_recent_cursors)
        self._index = index
        self._active_streams.append(weakref.ref(self))
        if len(self._active_streams) > self.max_active_streams:
            oldest = self._active_streams.popleft()()
            if oldest is not None:
                oldest._index = None
        return index

    def _choose_spacing(self) -> int:
        return max(4 * _STEP_BYTES, self.size // _MAX_SEEK_POINTS)

    def _inflate(self, index: _SeekIndex, offset: int, buffer: memoryview) -> int:
        """Do what `_fill_available` does, from the nearest place before `offset`, and add seek points on the way."""
        nearest = index.find_nearest(offset)
        cursor = nearest.copy() if nearest else Cursor(self._deflated, self.has_headers)
        stop = offset + len(buffer)
        goes_back = bool(index.recent) and offset < index.recent[-1].offset
        index.wasted_bytes = max(0, index.wasted_bytes + (offset - cursor.offset if goes_back else 0) - len(buffer))
        while cursor.offset < stop:
            start = cursor.offset
            is_skipping = start < offset
            remaining_bytes = offset - start if is_skipping else stop - start
            data = cursor.advance(min(_STEP_BYTES, remaining_bytes))
            if not data:
                self._note_end(cursor)
                break
            index.inflated_bytes += len(data)
            if not is_skipping:
                buffer[start - offset : cursor.offset - offset] = data
            stretch = cursor.offset // index.spacing_bytes
            if stretch and stretch not in index.seek_points:
                index.seek_points[stretch] = cursor.copy()
                self._note_seek_point(cursor)
        index.recent.append(cursor)
        return max(0, cursor.offset - offset)

    def _note_seek_point(self, cursor: Cursor) -> None:
        """Let a subclass act on a new seek point."""

    def _note_end(self, cursor: Cursor) -> None:
        """Let a subclass act on the end of the input."""


class ArchiveStream(InflatedSource):
    """A stream that holds whole checkpoints. It has more seek points, from a budget that all such streams share.

    It may be larger than any free disk, so it moves to a file only if reads in no order are mostly spent on seeking, as
    those of many small tensors are, and if that leaves ample room for the job's output.
    """

    max_recent_cursors = 4
    max_active_streams = 128  # The files of this many ranks can be read side by side.
    _active_streams: ClassVar[deque[weakref.ref[InflatedSource]]] = deque()

    def __init__(self, deflated: ByteSource, size: int) -> None:
        super().__init__(BufferedSource(deflated) if deflated.is_remote else deflated, size)

    def _choose_spacing(self) -> int:
        return _STEP_BYTES

    def _is_worth_copying(self, index: _SeekIndex) -> bool:
        if index.wasted_bytes <= self.size // 16 + _WASTE_SLACK_BYTES:
            return False
        index.wasted_bytes = 0
        return measure_free_bytes() > _MIN_FREE_BYTES_PER_COPIED_BYTE * self.size

    def _note_seek_point(self, cursor: Cursor) -> None:
        streams = [reference() for reference in self._active_streams.copy()]
        indexes = [index for stream in streams if stream and (index := stream._index)]
        if sum(len(index.seek_points) for index in indexes) > _MAX_SHARED_SEEK_POINTS:
            max(indexes, key=lambda index: len(index.seek_points)).thin_out()
