"""Reads sorted tables in LevelDB's layout. A V1 file and a V2 index are both such tables."""

from __future__ import annotations

import io
from bisect import bisect_left
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from ckptool import limits
from ckptool.errors import CkptoolError, CorruptError
from ckptool.formats.detection import Probe
from ckptool.formats.protobuf.wire import read_varint
from ckptool.storage.os_errors import translate_parser_errors
from ckptool.storage.sources import ByteSource, MemorySource, SubSource, truncation_error
from ckptool.tables.checksums import CRC32C, Checksum
from ckptool.tensors.tiling import divide_rounding_up

_MAGIC = bytes.fromhex("57fb808b247547db")
_FOOTER_BYTES = 48
_TRAILER_BYTES = 5
_SNAPPY = 1
_MASK_DELTA = 0xA282EAD8
_RESTART_INTERVAL = 16
_PEEK_BYTES = 256
"""Walking a block reads this much at each entry, so that it passes over large values unread."""

V1_FIRST_BYTE = b"\x0a"
V2_FIRST_BYTE = b"\x08"
"""The value under the empty key is a different protobuf message in V1 and V2, and its first byte tells which."""
_VERSION_BY_FIRST_BYTE = {V1_FIRST_BYTE: 1, V2_FIRST_BYTE: 2}


def mask(crc: int) -> int:
    """Return a CRC in the scrambled form in which LevelDB and TensorFlow store it."""
    return ((crc >> 15 | crc << 17) + _MASK_DELTA) & 0xFFFFFFFF


def unmask(masked: int) -> int:
    """Return the CRC that a stored, masked one stands for."""
    rotated = (masked - _MASK_DELTA) & 0xFFFFFFFF
    return (rotated >> 17 | rotated << 15) & 0xFFFFFFFF


def _iter_entries(stream: io.BufferedIOBase, end: int) -> Iterator[tuple[bytes, int, int]]:
    """Yield each key with the offset and size of its value, from where `stream` stands up to `end`.

    A key is stored as the length of the prefix that it shares with the key before, and the bytes that follow that.
    """
    start = stream.tell()
    position = start
    key = b""
    total_key_bytes = 0
    while position < end:
        shared_bytes = read_varint(stream)
        unshared_bytes = read_varint(stream)
        size = read_varint(stream)
        offset = stream.tell() + unshared_bytes
        position = offset + size
        if shared_bytes > len(key) or offset > end:
            raise ValueError("a key that does not fit its block")
        total_key_bytes += shared_bytes + unshared_bytes
        if total_key_bytes > limits.MAX_NAME_RATIO * (offset - start):
            raise ValueError("its keys share prefixes far longer than the block")
        key = key[:shared_bytes] + stream.read(unshared_bytes)
        yield key, offset, size
        stream.seek(position)
    if position > end:
        raise ValueError("a value that does not fit its block")


def _entries_end(block: ByteSource) -> int:
    """Return where a block's entries end. The restart points that follow them serve only binary search."""
    restart_count = int.from_bytes(block.read(block.size - 4, 4), "little")
    end = block.size - 4 - 4 * restart_count
    if end < 0:
        raise ValueError("more restart points than bytes")
    return end


class Block:
    """One block of a table: sorted keys and their values, perhaps compressed, under one checksum."""

    def __init__(self, file: ByteSource, offset: int, size: int) -> None:
        self.offset = offset
        self._stored = SubSource(file, offset, size)
        trailer = file.read(offset + size, _TRAILER_BYTES)
        self.is_compressed = trailer[0] == _SNAPPY
        covered = SubSource(file, offset, size + 1)  # The CRC also covers the byte that names the compression.
        expected = unmask(int.from_bytes(trailer[1:], "little"))
        self.checksum = Checksum(covered, offset=0, size=covered.size, expected=expected, crc=CRC32C)
        self._value_ranges: dict[bytes, tuple[int, int]] | None = None

    def load(self) -> bytes:
        """Return the whole content, checked and decompressed."""
        stored = self.checksum.source.read(0, self.checksum.size)
        self.checksum.check([self.checksum.span(0, stored)])
        if not self.is_compressed:
            return stored[:-1]
        import cramjam

        with translate_parser_errors(self._stored.path, "compressed block", cramjam.DecompressionError):
            if read_varint(io.BytesIO(stored)) > len(stored) * limits.MAX_SNAPPY_RATIO:
                raise ValueError("an impossible size")
            return bytes(cramjam.snappy.decompress_raw(memoryview(stored)[:-1]))

    def iter_items(self) -> Iterator[tuple[bytes, bytes]]:
        """Yield each key and its value, after checking the block."""
        content = self.load()
        with translate_parser_errors(self._stored.path, "table block"):
            end = _entries_end(MemorySource(self._stored.path, content))
            for key, offset, size in _iter_entries(io.BytesIO(content), end):
                yield key, content[offset : offset + size]

    def find(self, key: bytes) -> SubSource | None:
        """Return the value of `key` unread, or None if it is absent. In a plain block, nothing has checked it yet."""
        content = _DecompressedBlock(self) if self.is_compressed else self._stored
        with translate_parser_errors(content.path, "table block"):
            if self._value_ranges is None:
                entries = _iter_entries(content.stream(_PEEK_BYTES), _entries_end(content))
                if not key:  # The empty key comes first, so the other entries need not be read.
                    first, offset, size = next(entries, (None, 0, 0))
                    return SubSource(content, offset, size) if first == key else None
                self._value_ranges = {key: (offset, size) for key, offset, size in entries}
        return SubSource(content, *self._value_ranges[key]) if key in self._value_ranges else None


@lru_cache(maxsize=2)
def _load_cached(block: Block) -> bytes:
    return block.load()


class _DecompressedBlock(ByteSource):
    """The content of a block in snappy, which cannot be read in part. Only the blocks used last stay in memory."""

    sequential = True

    def __init__(self, block: Block) -> None:
        self._block = block
        self.path = block.checksum.source.path
        self.size = len(_load_cached(block))

    def _fill(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = memoryview(_load_cached(self._block))[offset : offset + len(buffer)]


class _BlockHandle(NamedTuple):
    """The place of a block in its file."""

    last_key: bytes
    """A key that no key of the block exceeds."""
    offset: int
    size: int


class SSTable:
    """A sorted table. One that is cut short still gives the blocks that are whole, and `damage` then says so."""

    def __init__(self, file: ByteSource) -> None:
        self.file = file
        self.damage: CkptoolError | None = None
        self._blocks: dict[int, Block] = {}
        self._handles = list(self._iter_blocks_from_index() if _has_footer(file) else self._iter_blocks_by_walking())

    def iter_items(self) -> Iterator[tuple[bytes, bytes]]:
        """Yield every key and its value, in order."""
        for handle in self._handles:
            yield from Block(self.file, handle.offset, handle.size).iter_items()

    def offset_of(self, key: bytes) -> int:
        """Return the offset of the block that can hold `key`, without reading anything."""
        number = self._block_number(key)
        return self._handles[number].offset if number < len(self._handles) else self.file.size

    def _block_number(self, key: bytes) -> int:
        return bisect_left(self._handles, key, key=lambda handle: handle.last_key)

    def is_lost(self, key: bytes) -> bool:
        """Return whether `key` would lie past the place where the file was cut."""
        return self.damage is not None and self._block_number(key) == len(self._handles)

    def find(self, key: bytes) -> tuple[Block, SubSource]:
        """Return the block that holds `key` and its unread value, or raise if it is not there."""
        number = self._block_number(key)
        if number < len(self._handles):
            if number not in self._blocks:
                handle = self._handles[number]
                # Threads that race here must all end up with the same block.
                self._blocks.setdefault(number, Block(self.file, handle.offset, handle.size))
            block = self._blocks[number]
            if value := block.find(key):
                return block, value
            block.checksum.check()
        elif self.damage:
            raise self.damage.for_tensor(None)
        raise CorruptError("the table lacks a record that it lists", path=self.file.path)

    def _iter_blocks_from_index(self) -> Iterator[_BlockHandle]:
        with translate_parser_errors(self.file.path, "table index"):
            footer = io.BytesIO(self.file.read(self.file.size - _FOOTER_BYTES, _FOOTER_BYTES))
            # The footer begins with the place of a block that TensorFlow does not use.
            _, _, offset, size = (read_varint(footer) for _ in range(4))
            limits.require_within(min(size, self.file.size), limits.MAX_HEADER_BYTES, "bytes of index", self.file.path)
            previous_end = 0
            for key, value in Block(self.file, offset, size).iter_items():
                numbers = io.BytesIO(value)
                handle = _BlockHandle(last_key=key, offset=read_varint(numbers), size=read_varint(numbers))
                if handle.offset < previous_end:
                    raise ValueError("its blocks overlap")
                previous_end = handle.offset + handle.size + _TRAILER_BYTES
                yield handle

    def _iter_blocks_by_walking(self) -> Iterator[_BlockHandle]:
        """Find the plain blocks of a table that has lost its index, and then set `damage`.

        A block's entries end at its first restart point, which is 0 and so reads as an empty entry.
        """
        stream = self.file.stream(_PEEK_BYTES)
        start = previous_end = 0
        try:
            while True:
                stream.seek(start)
                keys: list[bytes] = []
                for key, offset, size in _iter_entries(stream, self.file.size):
                    if not key and not size:
                        break
                    keys.append(key)
                    previous_end = offset + size
                restarts = divide_rounding_up(len(keys), _RESTART_INTERVAL)
                stop = previous_end + 4 * restarts + 4
                if not keys or stop + _TRAILER_BYTES > self.file.size:
                    break
                # A plain block ends with its count of restart points, and a 0 for no compression follows.
                if self.file.read(stop - 4, 5) != restarts.to_bytes(5, "little"):
                    break
                yield _BlockHandle(keys[-1], start, stop - start)
                start = previous_end = stop + _TRAILER_BYTES
        except (EOFError, ValueError):
            pass  # The walk has met the cut or a compressed block, and ends either way.
        self.damage = truncation_error(
            self.file.path, self.file.size, max(previous_end + _FOOTER_BYTES, self.file.size + 1)
        )


def _has_footer(file: ByteSource) -> bool:
    return file.size >= _FOOTER_BYTES and file.read(file.size - len(_MAGIC), len(_MAGIC)) == _MAGIC


def table_version(probe: Probe) -> int | None:
    """Return 1 for a V1 file, 2 for a V2 index, and None for a file that is no such table."""
    head = io.BytesIO(probe.head)
    try:
        # A plain first block begins with the two lengths of the empty key, and then the size of its value.
        if head.read(2) == b"\0\0" and read_varint(head):
            version = _VERSION_BY_FIRST_BYTE.get(head.read(1))
            if version:
                return version
        if not _has_footer(probe.file):
            return None
        _, value = SSTable(probe.file).find(b"")
        return _VERSION_BY_FIRST_BYTE.get(value.read(0, 1), 1)
    except (CorruptError, EOFError, ValueError):
        if not _has_footer(probe.file):
            return None
        return 2 if probe.file.path.endswith(".index") else 1
