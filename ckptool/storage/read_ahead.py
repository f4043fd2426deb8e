"""Serves many small reads that lie close together from one large read."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Protocol, TypeAlias

from msgspec import Struct

from ckptool.storage.identity import Identity

Extent: TypeAlias = tuple[str, int, int]
"""An extent is a range of a file: its path, its first byte and the byte after its last."""

_MAX_GAP_BYTES = 4096


class _Readable(Protocol):
    """The part of `File` that a read-ahead uses. `File` itself imports this module."""

    path: str
    size: int
    identity: Identity | None

    def read_directly(self, offset: int, buffer: memoryview) -> None: ...


class MergedRange(Struct):
    """A range of bytes that covers several others, and the gaps between them."""

    start: int
    stop: int
    numbers: list[int]
    """The positions of those others among the ranges that were merged, in the order of their starts."""


def merge_ranges(
    ranges: Sequence[tuple[int, int]], max_gap_bytes: int, max_merged_bytes: float = math.inf
) -> list[MergedRange]:
    """Return, in order, the reads that cover `ranges`, each a start and a stop. Near ones share a read."""
    merged: list[MergedRange] = []
    for number in sorted(range(len(ranges)), key=ranges.__getitem__):
        start, stop = ranges[number]
        last = merged[-1] if merged else None
        if last and start - last.stop <= max_gap_bytes and stop - last.start <= max_merged_bytes:
            last.stop = max(last.stop, stop)
            last.numbers.append(number)
        else:
            merged.append(MergedRange(start, stop, [number]))
    return merged


class ReadAhead:
    """The ranges that one batch of reads is about to touch. An extent that is wrong costs only time.

    It holds each range from its first use until the batch ends, so the batch's size bounds its memory.
    """

    def __init__(self, extents: Iterable[Extent]) -> None:
        ranges_of_path: dict[str, list[tuple[int, int]]] = defaultdict(list)
        for path, start, stop in dict.fromkeys(extents):  # Tied tensors share an extent.
            ranges_of_path[path].append((start, stop))
        self._ranges: dict[str, list[MergedRange]] = {}
        self._starts: dict[str, list[int]] = {}
        for path, ranges in ranges_of_path.items():
            # An extent with no neighbour is best read straight into its own buffer.
            shared = [merged for merged in merge_ranges(ranges, _MAX_GAP_BYTES) if len(merged.numbers) > 1]
            if shared:
                self._ranges[path] = shared
                self._starts[path] = [merged.start for merged in shared]
        self._contents: dict[tuple[str, int], tuple[Identity | None, memoryview]] = {}
        """The version of the file and the bytes of each range that has been read, by its path and start."""

    def __bool__(self) -> bool:
        return bool(self._ranges)

    def serve(self, file: _Readable, offset: int, buffer: memoryview) -> bool:
        """Fill `buffer` from `offset` of `file` if those bytes lie in a merged range, and return whether they do."""
        position = bisect_right(self._starts.get(file.path, ()), offset) - 1
        if position < 0:
            return False
        found = self._ranges[file.path][position]
        stop = offset + len(buffer)
        if stop > found.stop:
            return False
        key = (file.path, found.start)
        if key not in self._contents:
            data = memoryview(bytearray(min(file.size, found.stop) - found.start))
            file.read_directly(found.start, data)
            self._contents[key] = (file.identity, data)
        identity, data = self._contents[key]
        if identity != file.identity:
            return False
        buffer[:] = data[offset - found.start : stop - found.start]
        return True
