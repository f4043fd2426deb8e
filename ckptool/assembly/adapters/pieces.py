"""These pieces compute a merged tensor. The first operand of each is the tensor that it changes."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import TYPE_CHECKING

from msgspec import field

from ckptool.assembly.adapters.update import LowRankUpdate
from ckptool.assembly.derived import DerivedPiece, Operand
from ckptool.storage.locks import ProcessLock
from ckptool.tensors.dtypes import array_dtype
from ckptool.tensors.selection import Region, Shape, region_shape

if TYPE_CHECKING:
    from ckptool.tensors.dtypes import Array

_NORM_BLOCK_VALUES = 1024 * 1024
"""The norms of columns are summed over blocks of rows that have about this many values."""


class MergedPiece(DerivedPiece):
    """A tensor that an adapter has changed."""


class LoraPiece(MergedPiece):
    """This is the weight of a linear layer, an embedding or a convolution, plus its update."""

    update: LowRankUpdate

    @property
    def alignment(self) -> Shape:
        return (1, 1, *self.shape[2:])

    def compute(self, box: Region) -> Array:
        return self._add_update(box, self.operands[0].dtype).reshape(region_shape(box))

    def _add_update(self, box: Region, dtype: str) -> Array:
        """Return the sums in `box` as a matrix of `dtype`."""
        import numpy as np

        kernel_size = prod(self.shape[2:])
        columns = range(box[1].start * kernel_size, box[1].stop * kernel_size)
        weight = self.operands[0].read(box).reshape(len(box[0]), len(columns))
        total = np.empty(weight.shape, array_dtype(dtype))
        self.update.add_to(weight, box[0], columns, total)
        return total

    @property
    def _sum_dtype(self) -> str:
        return "float64" if self.operands[0].dtype == "float64" else "float32"


class RowDoraPiece(LoraPiece):
    """This is a weight plus its update, with each row scaled to a trained length. A value needs its whole row."""

    magnitudes: Operand

    @property
    def alignment(self) -> Shape:
        return (1, *self.shape[1:])

    def compute(self, box: Region) -> Array:
        from ckptool.kernels.low_rank import rescale, sum_squares

        total = self._add_update(box, self._sum_dtype)
        # A convolution's magnitudes have the shape [1, outputs, 1, ...].
        part = [box[0] if size > 1 else range(1) for size in self.magnitudes.shape]
        magnitudes = self.magnitudes.read(tuple(part)).reshape(-1, 1)
        squared_norms = sum_squares(total, axis=1).reshape(-1, 1)
        return rescale(total, magnitudes, squared_norms, array_dtype(self.operands[0].dtype)).reshape(region_shape(box))


class ColumnDoraPiece(LoraPiece, dict=True):
    """This is DoRA on a weight whose columns are its outputs. The first read takes a pass over it for their norms."""

    magnitudes: Operand
    lock: ProcessLock = field(default_factory=ProcessLock)
    squared_norms: Array | None = None

    def compute(self, box: Region) -> Array:
        from ckptool.kernels.low_rank import rescale

        with self.lock:
            if self.squared_norms is None:
                self.squared_norms = self._sum_column_squares()
        return rescale(
            self._add_update(box, self._sum_dtype),
            magnitudes=self.magnitudes.read((box[1],)),
            squared_norms=self.squared_norms[box[1].start : box[1].stop],
            dtype=array_dtype(self.operands[0].dtype),
        )

    def _sum_column_squares(self) -> Array:
        import numpy as np

        from ckptool.kernels.low_rank import sum_squares

        rows, columns = self.shape
        step = max(1, _NORM_BLOCK_VALUES // columns)
        sums = np.zeros(columns)
        for start in range(0, rows, step):
            box = (range(start, min(rows, start + step)), range(columns))
            sums += sum_squares(self._add_update(box, self._sum_dtype), axis=0)
        return sums


class StackedExpertsPiece(MergedPiece):
    """This is a stack of weights along the first axis, each plus its own update."""

    updates: Sequence[LowRankUpdate]

    def compute(self, box: Region) -> Array:
        import numpy as np

        weights = self.operands[0].read(box)
        totals = np.empty(weights.shape, weights.dtype)
        for expert, weight, total in zip(box[0], weights, totals, strict=True):
            self.updates[expert].add_to(weight, box[1], box[2], total)
        return totals


class BiasPiece(MergedPiece):
    """This is a bias plus `scale` times the second operand, which is the bias of B."""

    scale: float

    def compute(self, box: Region) -> Array:
        from ckptool.kernels.low_rank import add_scaled

        return add_scaled(self.operands[0].read(box), self.operands[1].read(box), self.scale)


class TokenRowsPiece(MergedPiece):
    """This is an embedding in which the rows `tokens` are replaced by those of the second operand."""

    tokens: Sequence[int]

    def compute(self, box: Region) -> Array:
        import numpy as np

        embedding, trained = self.operands
        values = embedding.read(box).copy()
        tokens = np.asarray(self.tokens)
        positions = np.flatnonzero((box[0].start <= tokens) & (tokens < box[0].stop))
        # Neighbouring rows of the adapter are read together.
        for run in np.split(positions, np.flatnonzero(np.diff(positions) > 1) + 1):
            if len(run):
                rows = trained.read((range(int(run[0]), int(run[-1]) + 1), box[1]))
                with np.errstate(all="ignore"):
                    values[tokens[run] - box[0].start] = rows
        return values


class PaddedPiece(MergedPiece):
    """A bias whose last axis is cut short or filled up with zeros, to fit another vocabulary."""

    @property
    def alignment(self) -> Shape:
        return self.shape

    def compute(self, box: Region) -> Array:
        import numpy as np

        stored = self.operands[0].read()[..., : self.shape[-1]]
        values = np.zeros(self.shape, stored.dtype)
        values[..., : stored.shape[-1]] = stored
        return values


class SavedPiece(MergedPiece):
    """This is a tensor that the adapter holds whole, in the dtype of the base's tensor that it replaces."""

    dtype: str

    def compute(self, box: Region) -> Array:
        from ckptool.kernels.casting import cast_floats

        values = self.operands[0].read(box)
        return values if self.operands[0].dtype == self.dtype else cast_floats(values, self.dtype)[0]
