"""Reads the values of a repeated protobuf field, as bytes, varints or strings, however its writer has laid them out."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import islice
from math import prod
from typing import TYPE_CHECKING, NamedTuple

from ckptool.errors import CkptoolError, CorruptError
from ckptool.formats.protobuf.wire import Field, FieldReader
from ckptool.storage.os_errors import translate_parser_errors
from ckptool.storage.sources import ByteSource
from ckptool.tables.pieces import BytesPiece
from ckptool.tensors.dtypes import DTYPES, array_dtype, string_array

if TYPE_CHECKING:
    from ckptool.tensors.dtypes import Array

_FIELDS_PER_SEEK_POINT = 1024

_STRINGS_PER_SEEK_POINT = 1024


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
        """How often the field occurs."""
        self.size = first.size
        self._seek_points = [(0, first)]
        """Offsets in this source, each with the field whose payload begins there."""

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


class VarintIndex(NamedTuple):
    """The number of the first value and the offset of each batch of varints, and how many values there are in all."""

    first_values: list[int]
    offsets: list[int]
    value_count: int

    @classmethod
    def from_batches(cls, batches: Iterable[tuple[int, Array]]) -> VarintIndex:
        """Return the index of the batches that `varints.iter_batches` yields."""
        import numpy as np

        first_values = []
        offsets = []
        count = 0
        for offset, data in batches:
            first_values.append(count)
            offsets.append(offset)
            count += int(np.count_nonzero(data < 0x80))
        return cls(first_values, offsets, count)


class VarintPiece(BytesPiece, kw_only=True):
    """Values that are the low bits of varints. These allow no seeking, so the first read makes an index of them."""

    dtype: str
    index: VarintIndex | None = None

    def read_run(self, start: int, stop: int) -> Array:
        import numpy as np

        from ckptool.formats.protobuf import varints

        index = self.load_index()
        values = np.empty(stop - start, f"u{DTYPES[self.dtype].item_bytes}")
        batch = bisect_right(index.first_values, start) - 1
        position = index.first_values[batch]
        for _, data in varints.iter_batches(self.data, index.offsets[batch]):
            decoded = varints.decode(data, varints.find_ends(data)[: stop - position], values.itemsize)
            wanted = decoded[max(0, start - position) :]
            position += len(decoded)
            values[position - len(wanted) - start : position - start] = wanted
            if position >= stop:
                break
        return values.view(array_dtype(self.dtype))

    def load_index(self) -> VarintIndex:
        """Return the index, which the first call builds."""
        if self.index is None:
            self.index = self.build_index()
        return self.index

    def build_index(self) -> VarintIndex:
        """Read all the varints to index them, and check their number."""
        from ckptool.formats.protobuf import varints

        index = VarintIndex.from_batches(varints.iter_batches(self.data))
        require_count(index.value_count, prod(self.shape), self.file)
        return index


class StringsPiece(BytesPiece, kw_only=True):
    """Strings, each of which is a field of the message that the piece's bytes are.

    The first read walks them all, and notes where some begin.
    """

    field_number: int
    seek_points: list[int] | None = None

    def read_run(self, start: int, stop: int) -> Array:
        point, skipped = divmod(start, _STRINGS_PER_SEEK_POINT)
        with translate_parser_errors(self.file, "tensor record"):
            from_point = self._iter_strings(self._load_seek_points()[point])
            fields = list(islice(from_point, skipped, skipped + stop - start))
        first = fields[0].start
        data = self.data.read(first, fields[-1].stop - first)
        return string_array([data[field.start - first : field.stop - first] for field in fields])

    def _iter_strings(self, offset: int) -> Iterator[Field]:
        """Yield the field of each string from `offset` on."""
        fields = FieldReader(self.data).iter_fields(offset, self.nbytes)
        return (field for field in fields if field.number == self.field_number)

    def _load_seek_points(self) -> list[int]:
        """Return the offsets of strings at regular intervals. The first call finds them, and checks their number."""
        if self.seek_points is None:
            seek_points = [0]
            count = 0
            for count, field in enumerate(self._iter_strings(0), 1):
                if count % _STRINGS_PER_SEEK_POINT == 0:
                    seek_points.append(field.stop)
            require_count(count, prod(self.shape), self.file)
            self.seek_points = seek_points
        return self.seek_points


def require_count(found: float, expected: int, path: str) -> None:
    """Raise unless as many values were found as the shape calls for."""
    if found != expected:
        raise CorruptError(f"it has {found:.0f} stored values where its shape needs {expected}", path=path)
