"""Reads a box that several ranks have each saved, and refuses it where their copies differ."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ckptool.errors import CorruptError, short_path
from ckptool.tables.pieces import WrappedPiece
from ckptool.tables.table import Piece
from ckptool.tensors.boxes import find_index
from ckptool.tensors.selection import Region, region_shape
from ckptool.tensors.tiling import iter_flat_parts

if TYPE_CHECKING:
    from ckptool.tensors.dtypes import Array

MIXED_SAVES_HINT = "Are the files from different steps, or does each rank have its own, as with experts?"
_MAX_COMPARED_VALUES = 4 * 1024 * 1024
"""The most values of a copy that are in memory at once."""


class CopiesDifferError(CorruptError):
    """Different values, shapes or dtypes that the ranks have under one name."""


class ReplicatedPiece(WrappedPiece):
    """A piece that reads as `stored`, and only where the `copies` on other ranks have the very same bits."""

    copies: Sequence[Piece]
    hint: str
    """What the user can do if the copies differ."""
    trusts_equal_crcs: bool = True
    """Whether a copy is left unread if its stored CRC is that of the original."""

    def for_verifying(self) -> Piece:
        return replace(self, trusts_equal_crcs=False)

    def convert(self, values: Array, region: Region) -> Array:
        self._compare_copies(values, region)
        return values

    def find_known_difference(self) -> CopiesDifferError | None:
        """Return an error if the stored CRCs show that a copy differs. No value is read."""
        crc = self.stored.crc_of_values()
        for copy in self.copies:
            if crc is not None and copy.crc_of_values() not in (None, crc):
                return self._difference_error(copy)
        return None

    def _compare_copies(self, values: Array, region: Region) -> None:
        if error := self.find_known_difference():
            raise error
        has_crc = self.stored.crc_of_values() is not None
        for copy in self.copies:
            if self.trusts_equal_crcs and has_crc and copy.crc_of_values() is not None:
                continue
            if not _holds(copy, region, values):
                # A damaged copy is the better explanation, where a checksum shows one.
                self.stored.check(())
                copy.check(())
                raise self._difference_error(copy)

    def _difference_error(self, copy: Piece) -> CopiesDifferError:
        cause = f"its copies differ between {short_path(self.file)} and {short_path(copy.file)}"
        return CopiesDifferError(cause, hint=self.hint)


def _holds(piece: Piece, region: Region, values: Array) -> bool:
    """Return whether a region of the piece has the bits of `values`, so that equal NaNs are no difference."""
    count = prod(region_shape(region))
    for start in range(0, count, _MAX_COMPARED_VALUES):
        for part in iter_flat_parts(region, start, min(count, start + _MAX_COMPARED_VALUES)):
            expected = values if part == region else values[find_index(part, region)]
            if _to_comparable(piece.read(part)) != _to_comparable(expected):
                return False
    return True


def _to_comparable(values: Array) -> object:
    return values.tolist() if values.dtype == object else values.tobytes()


def replicate(copies: Sequence[Piece], *, hint: str = MIXED_SAVES_HINT) -> Piece:
    """Return one piece for the copies of a box. Those that are known to be damaged are left out, if any other is."""
    if len(copies) == 1 or 0 in copies[0].shape:
        return copies[0]
    original, *others = [copy for copy in copies if copy.damage() is None] or copies[:1]
    if not others:
        return original
    return ReplicatedPiece(original.file, original.start, original.shape, stored=original, copies=others, hint=hint)
