"""Checks a stored CRC, from the parts of its bytes that different blocks, threads and runs have read."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from fastcrc import crc32
from msgspec import Struct

from ckptool.errors import CorruptError
from ckptool.storage.read_context import get_read_context
from ckptool.storage.sources import ByteSource, checksum_error

if TYPE_CHECKING:
    from ckptool.storage.zip_archive import Member

MAX_SMALL_BYTES = 2 * 1024 * 1024
"""Checking this much takes under a millisecond from a disk, and little longer than any request from a server."""
_READ_BYTES = 1024 * 1024
_POLYNOMIAL_ONE = 0x80000000
"""The polynomial 1. Both of our CRCs keep their bits reflected, with the lowest power in the highest bit."""


class PartialCrc(NamedTuple):
    """The CRC of the bytes of a source from `start` up to `stop`. Such a range of bytes is called a span."""

    start: int
    stop: int
    crc: int

    def is_possible(self) -> bool:
        """Return whether the numbers, which came from a saved state, are in their ranges."""
        return 0 <= self.start <= self.stop < 2**63 and 0 <= self.crc < 2**32


class Crc(NamedTuple):
    """One kind of 32-bit CRC."""

    compute: Callable[..., int]
    """A function that takes the data and, optionally, the CRC of what came before."""
    polynomial: int

    def concatenate(self, first: int, second: int, second_bytes: int) -> int:
        """Return the CRC of two runs of bytes one after the other, from the CRC of each."""
        return _multiply(first, _compute_shift_factor(second_bytes, self.polynomial), self.polynomial) ^ second


CRC32C = Crc(crc32.iscsi, 0x82F63B78)
CRC32 = Crc(crc32.iso_hdlc, 0xEDB88320)


def _multiply(a: int, b: int, polynomial: int) -> int:
    """Return the product of two polynomials over GF(2), modulo `polynomial`."""
    product = 0
    for bit in range(31, -1, -1):
        if (a >> bit) & 1:
            product ^= b
        b = (b >> 1) ^ polynomial if b & 1 else b >> 1
    return product


@lru_cache(maxsize=1024)
def _compute_shift_factor(nbytes: int, polynomial: int) -> int:
    """Return x to the power 8·`nbytes`, which is the factor by which that many more bytes multiply a CRC."""
    if nbytes < 2:
        return _POLYNOMIAL_ONE >> (8 * nbytes)
    half = _compute_shift_factor(nbytes // 2, polynomial)
    odd_byte = _compute_shift_factor(nbytes % 2, polynomial)
    return _multiply(_multiply(half, half, polynomial), odd_byte, polynomial)


class Checksum(Struct):
    """A stored CRC over `size` bytes of `source`. Pieces that lie under one CRC share one of these.

    It never holds the result of a check. That belongs to a run, and is kept in the run's `ReadContext`.
    """

    source: ByteSource
    offset: int
    size: int
    expected: int
    crc: Crc
    explain: Callable[[], str | None] | None = None
    """A function that gives a better hint for a mismatch, if it has one."""
    affects_tensors: bool = True
    """False for bytes that no tensor depends on, such as the configuration in a Keras archive."""

    @property
    def is_small(self) -> bool:
        """Whether it covers so little that a read of any part of its bytes checks it."""
        return self.size <= MAX_SMALL_BYTES

    def span(self, offset: int, data: Any) -> PartialCrc:
        """Return the CRC of `data`, which was read from the source at `offset`."""
        return PartialCrc(offset, offset + len(data), self.crc.compute(data))

    def join(self, spans: Iterable[PartialCrc]) -> list[PartialCrc]:
        """Return the spans in order, with neighbours made one. A span that overlaps an earlier one is dropped."""
        joined: list[PartialCrc] = []
        for span in sorted(spans):
            if joined and joined[-1].stop == span.start:
                crc = self.crc.concatenate(joined[-1].crc, span.crc, span.stop - span.start)
                joined[-1] = PartialCrc(joined[-1].start, span.stop, crc)
            elif not joined or joined[-1].stop < span.start:
                joined.append(span)
        return joined

    def find_gaps(self, joined_spans: Iterable[PartialCrc]) -> list[range]:
        """Return the ranges of its bytes that the result of `join` leaves out."""
        gaps = []
        position = self.offset
        for span in joined_spans:
            gaps.append(range(position, span.start))
            position = span.stop
        gaps.append(range(position, self.offset + self.size))
        return [gap for gap in gaps if gap]

    def matches(self, spans: Sequence[PartialCrc] = ()) -> bool:
        """Return whether the bytes have the stored CRC. Those that `spans` leave out are read, once in a run."""
        if len(spans) == 1 and spans[0].stop - spans[0].start == self.size:
            return spans[0].crc == self.expected
        checksum_matches = get_read_context().checksum_matches
        matches = checksum_matches.get(self)
        if matches is None:
            matches = checksum_matches[self] = self._compute_crc(spans) == self.expected
        return matches

    def check(self, spans: Sequence[PartialCrc] = ()) -> None:
        """Raise unless the bytes have the stored CRC."""
        if not self.matches(spans):
            raise self.mismatch_error()

    def mismatch_error(self) -> CorruptError:
        """Return the error for bytes that do not have the stored CRC."""
        return checksum_error(self.source.path, self.explain() if self.explain else None)

    def extend(self, crc: int, start: int, stop: int) -> int:
        """Return `crc`, continued over these bytes of the source."""
        if start < stop:
            buffer = memoryview(bytearray(min(_READ_BYTES, stop - start)))
            for offset in range(start, stop, _READ_BYTES):
                part = buffer[: stop - offset]
                self.source.read_into(offset, part)
                crc = self.crc.compute(part, crc)
        return crc

    def _compute_crc(self, spans: Sequence[PartialCrc]) -> int:
        position = self.offset
        crc = 0
        for span in self.join(spans):
            crc = self.extend(crc, position, span.start)
            crc = self.crc.concatenate(crc, span.crc, span.stop - span.start) if crc else span.crc
            position = span.stop
        return self.extend(crc, position, self.offset + self.size)


def checksum_of(member: Member, content: ByteSource) -> Checksum | None:
    """Return the checksum that covers a zip member's content, or None if the writer left the CRC out."""
    if not member.crc:
        return None
    return Checksum(content, offset=0, size=content.size, expected=member.crc, crc=CRC32)
