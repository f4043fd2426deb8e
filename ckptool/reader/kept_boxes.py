"""Spares a loop over slices decoding the same values again and again, by keeping the box around each slice.

Jobs do not come here: they read each value once, and trust nothing that was read before.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import TYPE_CHECKING

from ckptool.assembly.derived import read_part
from ckptool.errors import CkptoolError
from ckptool.storage.caching import ByteCache
from ckptool.storage.sources import ByteSource
from ckptool.tables.table import Piece
from ckptool.tensors.selection import Region, Shape, region_shape
from ckptool.tensors.tiling import c_order_tile

if TYPE_CHECKING:
    from ckptool.tensors.dtypes import Array

_MAX_BOX_BYTES = 64 * 1024 * 1024
_READ_AHEAD_VALUES = 512 * 1024
_READ_AHEAD_ROWS = 256
"""A piece that can decode a row alone has boxes of up to so many values and rows."""
_MAX_READ_AHEAD_SOURCES = 8
"""Each use of a box checks its files, which for many would cost more than reading ahead saves."""

_boxes: ByteCache[tuple[Array, Sequence[ByteSource]]] = ByteCache(_MAX_BOX_BYTES)
"""The values of each box, with the local sources that must not have changed. All checkpoints share this bound."""
_ENTRY_BYTES = 1024
"""About what an entry takes besides its values."""


class KeptBoxes:
    """A reader of the slices of one piece that `is_costly_to_decode`. Any thread may use it."""

    def __init__(self, piece: Piece, item_bytes: int) -> None:
        self._piece = piece
        self._max_values = _MAX_BOX_BYTES // item_bytes
        chunk = piece.chunk
        self._reads_ahead = not chunk or (len(chunk) > 1 and prod(chunk[:-1]) == 1)
        """Whether its boxes hold more than the chunks that have to be decoded anyway."""
        max_values = min(_READ_AHEAD_VALUES, _READ_AHEAD_ROWS * piece.shape[-1])
        self._unit = chunk if chunk and not self._reads_ahead else c_order_tile(piece.shape, max_values, chunk)
        self._key = object()
        """Its mark in the cache, which must not keep the piece itself alive."""
        self._last_box: Region | None = None
        self._can_keep = True

    def read(self, region: Region) -> Array:
        """Return the values in `region`, in an array that is the caller's own."""
        found = _find_box(region, self._unit, self._piece.shape) if self._can_keep else None
        if found is None:
            return self._read(region)
        box, index = found
        if kept := _boxes.get((self._key, box)):
            values, sources = kept
            for source in sources:
                source.require_unchanged()
            return values[index].copy()

        # Decoding ahead pays only once the reads stay in one box.
        is_worthwhile = not self._reads_ahead or box == self._last_box
        self._last_box = box
        if not is_worthwhile or box == region or prod(region_shape(box)) > self._max_values:
            return self._read(region)
        try:
            sources = self._piece.list_sources(box)
            if not sources or (self._reads_ahead and len(sources) > _MAX_READ_AHEAD_SOURCES):
                self._can_keep = False
                return self._read(region)
            values = self._read(box)
        except CkptoolError:
            if not self._reads_ahead:
                raise
            return self._read(region)  # The fault may lie beside the slice.
        local_sources = [source for source in sources if not source.is_remote]
        _boxes.put((self._key, box), (values, local_sources), values.nbytes + _ENTRY_BYTES)
        return values[index].copy()

    def _read(self, region: Region) -> Array:
        return read_part(self._piece, region, with_crc=False)[0]


def _find_box(region: Region, unit: Shape, shape: Shape) -> tuple[Region, tuple[slice, ...]] | None:
    """Return the box of whole units around `region`, and its index in that. One that descends or skips has none."""
    box = []
    index = []
    for number, axis in enumerate(region):
        length = unit[number]
        if not 0 < axis.step <= length:
            return None
        start = axis.start - axis.start % length
        last = axis[-1]
        box.append(range(start, min(shape[number], last - last % length + length)))
        index.append(slice(axis.start - start, last + 1 - start, axis.step))
    return tuple(box), tuple(index)
