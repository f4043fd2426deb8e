"""This module gives the values of a repeated field as one run of bytes, however its writer has laid them out."""

from __future__ import annotations

from bisect import bisect_right

from ckptool.errors import CkptoolError
from ckptool.formats.protobuf.wire import Field, FieldReader
from ckptool.storage.os_errors import translate_parser_errors
from ckptool.storage.sources import ByteSource

_FIELDS_PER_SEEK_POINT = 1024


class RepeatedField(ByteSource):
    """The payloads of all occurrences of one field of a message, end to end.

    A writer may pack numbers into one field, give each a field of its own, or mix the two. Joined, the payloads are
    the packed form in every case.
    """

    def __init__(self, source: ByteSource, first: Field) -> None:
        self.source = source
        self.path = source.path
        self.is_remote = source.is_remote
        self.first = first
        self.last = first
        self.count = 1
        """The field occurs so many times."""
        self.size = first.size
        self._seek_points = [(0, first)]
        """Each is an offset in this source, with the field whose payload begins there."""

    def add(self, field: Field) -> None:
        """Take in the next occurrence."""
        if self.count % _FIELDS_PER_SEEK_POINT == 0:
            self._seek_points.append((self.size, field))
        self.last = field
        self.count += 1
        self.size += field.size

    def add_neighbours(self, stop: int) -> None:
        """Take in, many at a time, the floats that follow the first with no other field between. A few may be left."""
        tag = self.source.read(self.first.start - 1, 1)
        step_bytes = 1 + self.first.size
        while (end := self.last.stop + step_bytes * _FIELDS_PER_SEEK_POINT) <= stop:
            if self.source.read(self.last.stop, end - self.last.stop)[::step_bytes] != tag * _FIELDS_PER_SEEK_POINT:
                return
            self.count += _FIELDS_PER_SEEK_POINT - 1
            self.size += (_FIELDS_PER_SEEK_POINT - 1) * self.first.size
            self.add(Field(self.first.number, self.first.wire_type, end - self.first.size, end))

    def locate(self) -> tuple[ByteSource, int]:
        """Return a source and the offset of the bytes in it. That is the file itself, if they lie there in one run."""
        return (self.source, self.first.start) if self.count == 1 else (self, 0)

    def missing_bytes_error(self, stop: int) -> CkptoolError | None:
        return self.source.missing_bytes_error(self.last.stop) or super().missing_bytes_error(stop)

    def _fill(self, offset: int, buffer: memoryview) -> None:
        point = bisect_right(self._seek_points, offset, key=lambda seek_point: seek_point[0]) - 1
        position, field = self._seek_points[point]
        reader = FieldReader(self.source)
        later = (each for each in reader.iter_fields(field.stop, self.last.stop) if each.number == self.first.number)
        with translate_parser_errors(self.path, "repeated field", StopIteration):
            while buffer:
                while position + field.size <= offset:
                    position += field.size
                    field = next(later)
                size = min(len(buffer), position + field.size - offset)
                buffer[:size] = reader.read_bytes(field.start + offset - position, size)
                offset += size
                buffer = buffer[size:]
