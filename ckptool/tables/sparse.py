"""Defines `SparsePiece`, the base of each format's sparse tensors, which can be checked without their zeros."""

from __future__ import annotations

from collections.abc import Sequence

from ckptool.tables.table import Piece
from ckptool.tensors.selection import select_all
from ckptool.tensors.tiling import iter_tiles, storage_order_tile

_BLOCK_VALUES = 512 * 1024


class SparsePiece(Piece):
    """A tensor that is zero but for some stored values, and reads as its dense values."""

    @property
    def parts(self) -> Sequence[Piece]:
        """The stored arrays that make it up: its indices and its values."""
        raise NotImplementedError

    def check_indices(self) -> None:
        """Raise if any index would make a read of the dense values fail."""
        raise NotImplementedError

    def check_stored(self) -> None:
        """Raise for any fault that a read of the dense values would find, at the cost of reading what is stored."""
        for part in self.parts:
            if error := part.damage():
                raise error
            if part.has_checksum:
                part.check(())
            elif 0 not in part.shape:
                tile = storage_order_tile(part.shape, _BLOCK_VALUES, part.axes, part.chunk)
                for region in iter_tiles(select_all(part.shape).region, tile, part.axes):
                    part.read(region)
        self.check_indices()
