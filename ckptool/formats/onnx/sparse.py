"""This module reads a sparse tensor as its dense values."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from typing import TYPE_CHECKING

from ckptool.errors import CkptoolError, CorruptError
from ckptool.tables.pieces import EncodedPiece, c_strides
from ckptool.tables.table import Piece
from ckptool.tensors.dtypes import array_dtype

if TYPE_CHECKING:
    from ckptool.tensors.dtypes import Array

_BATCH_VALUES = 16384


class SparsePiece(EncodedPiece):
    """A tensor that is zero, or the empty string, but for `values` at `indices`, which ascend.

    Each index is a position in C order, or a row with a number for each axis. The first read checks them all, and notes
    where each batch of them begins.
    """

    dtype: str
    values: Piece
    indices: Piece
    first_positions: list[int] | None = None

    def damage(self) -> CkptoolError | None:
        return self.values.damage() or self.indices.damage()

    @property
    def position(self) -> int:
        return self.values.position

    def read_run(self, start: int, stop: int) -> Array:
        import numpy as np

        first_positions = self._load_first_positions()
        dense = np.zeros(stop - start, array_dtype(self.dtype))
        if self.dtype == "string":
            dense[:] = b""
        for batch in range(max(0, bisect_right(first_positions, start) - 1), bisect_left(first_positions, stop)):
            first = batch * _BATCH_VALUES
            positions = self._read_positions(first)
            low, high = np.searchsorted(positions, [start, stop]).tolist()
            if low < high:
                dense[positions[low:high] - start] = self.values.read((range(first + low, first + high),))
        return dense

    def _read_positions(self, first: int) -> Array:
        """Return the positions in C order of the batch of values that begins with the value numbered `first`."""
        import numpy as np

        count, *axes = self.indices.shape
        rows = range(first, min(first + _BATCH_VALUES, count))
        indices = self.indices.read((rows, *map(range, axes))).astype(np.int64)
        bounds = self.shape if axes else np.prod(self.shape)
        if (indices < 0).any() or (indices >= bounds).any():
            raise CorruptError(f"a sparse index lies outside the shape {list(self.shape)}", path=self.file)
        return indices @ np.array(c_strides(self.shape), np.int64) if axes else indices

    def _load_first_positions(self) -> list[int]:
        if self.first_positions is None:
            first_positions = []
            previous = -1
            for first in range(0, self.values.shape[0], _BATCH_VALUES):
                positions = self._read_positions(first)
                if positions[0] <= previous or (positions[1:] <= positions[:-1]).any():
                    raise CorruptError("its sparse indices do not ascend", path=self.file)
                first_positions.append(int(positions[0]))
                previous = int(positions[-1])
            self.first_positions = first_positions
        return self.first_positions
