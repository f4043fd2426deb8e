"""The pieces that compute a merged tensor. The first operand of each is the tensor that it changes.

The two factors of a LoRA layer are read only as far as the wanted part of the weight needs them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from math import prod
from typing import TYPE_CHECKING, TypeAlias

from msgspec import Struct, field

from ckptool.assembly.derived import DerivedPiece, Operand
from ckptool.storage.system import ProcessLock
from ckptool.tensors.dtypes import array_dtype
from ckptool.tensors.selection import Region, Shape, region_shape
from ckptool.tensors.tiling import divide_rounding_up

if TYPE_CHECKING:
    from ckptool.tensors.dtypes import Array

_MAX_FACTOR_VALUES = 1024 * 1024
"""No more of a factor than this is read at once."""
_MAX_CACHED_FACTORS = 8
_NORM_BLOCK_VALUES = 1024 * 1024
"""The norms of columns are summed over blocks of rows that have about this many values."""

FactorCache: TypeAlias = "Callable[[LowRankUpdate, range], Array]"
"""A function that returns some columns of an update's right factor, which every block of rows needs again."""


def make_factor_cache() -> FactorCache:
    """Return a cache for all the updates of one adapter. It holds 32 MiB at most, and is freed with the catalog."""
    return lru_cache(_MAX_CACHED_FACTORS)(LowRankUpdate.read_right_tiles)


class LowRankUpdate(Struct, eq=False, kw_only=True):
    """The matrix `scale * B @ A`, or its transpose. A convolution's kernel axes count as columns."""

    a: Operand
    b: Operand
    scale: float
    is_transposed: bool = False
    """Whether the weight is stored as [inputs, outputs]."""
    experts: int = 1
    """The number of stacked experts whose updates the factors hold."""
    expert: int = 0
    outputs: range
    """The rows of B that the weight has: half of them where the adapter targets two weights that are fused."""
    cache: FactorCache

    @property
    def rank(self) -> int:
        return self.a.shape[0] // self.experts

    def add_to(self, weight: Array, rows: range, columns: range, out: Array) -> None:
        """Store in `out` the sum of `weight` and the update's values in `rows` and `columns`."""
        from ckptool.kernels import low_rank

        height, width = low_rank.choose_tile(self.rank)
        for row_span, row_positions in self._iter_spans(rows, height):
            left = low_rank.tile_left(self._read_a(row_span).T if self.is_transposed else self._read_b(row_span))
            for column_span, column_positions in self._iter_spans(columns, width):
                low_rank.add_product(
                    weight[row_positions, column_positions],
                    left,
                    self.cache(self, column_span),
                    scale=self.scale,
                    corner=(max(0, rows.start - row_span.start), max(0, columns.start - column_span.start)),
                    out=out[row_positions, column_positions],
                )

    def read_right_tiles(self, columns: range) -> Array:
        """Return some columns of the right factor, cut into tiles."""
        from ckptool.kernels import low_rank

        return low_rank.tile_right(self._read_b(columns).T if self.is_transposed else self._read_a(columns))

    def _iter_spans(self, wanted: range, tile: int) -> Iterator[tuple[range, slice]]:
        """Yield spans of whole tiles that cover `wanted`, each with the positions in `wanted` that it holds."""
        length = max(1, _MAX_FACTOR_VALUES // (self.rank * tile)) * tile
        end = divide_rounding_up(wanted.stop, tile) * tile
        for start in range(wanted.start - wanted.start % tile, end, length):
            stop = min(end, start + length)
            yield range(start, stop), slice(max(0, start - wanted.start), stop - wanted.start)

    def _read_a(self, inputs: range) -> Array:
        """Return those columns of A that exist, as [rank, inputs]. Each expert has a run of A's rows."""
        channels, *kernel = self.a.shape[1:]
        kernel_size = prod(kernel)
        first_channel, skipped = divmod(inputs.start, kernel_size)
        end_channel = min(channels, divide_rounding_up(inputs.stop, kernel_size))
        ranks = range(self.expert * self.rank, (self.expert + 1) * self.rank)
        values = self.a.read((ranks, range(first_channel, end_channel), *[range(size) for size in kernel]))
        return values.reshape(self.rank, -1)[:, skipped : skipped + len(inputs)]

    def _read_b(self, outputs: range) -> Array:
        """Return those rows of B that exist, as [outputs, rank]. The experts take turns in B's columns."""
        ranks = range(self.expert, self.b.shape[1], self.experts)
        kernel = [range(1)] * (len(self.b.shape) - 2)
        return self.b.read((self.outputs[outputs.start : outputs.stop], ranks, *kernel)).reshape(-1, self.rank)


class MergedPiece(DerivedPiece):
    """A tensor that an adapter has changed."""


class LoraPiece(MergedPiece):
    """The weight of a linear layer, an embedding or a convolution, plus its update."""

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
    """A weight plus its update, with each row scaled to a trained length. A value needs its whole row."""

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
    """DoRA on a weight whose columns are its outputs. The first read takes a pass over it for their norms."""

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
    """A stack of weights along the first axis, each plus its own update."""

    updates: Sequence[LowRankUpdate]

    def compute(self, box: Region) -> Array:
        import numpy as np

        weights = self.operands[0].read(box)
        totals = np.empty(weights.shape, weights.dtype)
        for expert, weight, total in zip(box[0], weights, totals, strict=True):
            self.updates[expert].add_to(weight, box[1], box[2], total)
        return totals


class BiasPiece(MergedPiece):
    """A bias plus `scale` times the second operand, which is the bias of B."""

    scale: float

    def compute(self, box: Region) -> Array:
        from ckptool.kernels.low_rank import add_scaled

        return add_scaled(self.operands[0].read(box), self.operands[1].read(box), self.scale)


class TokenRowsPiece(MergedPiece):
    """An embedding in which the rows `tokens` are replaced by those of the second operand."""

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
    """A tensor that the adapter holds whole, in the dtype of the base's tensor that it replaces."""

    dtype: str

    def compute(self, box: Region) -> Array:
        from ckptool.kernels.casting import cast_floats

        values = self.operands[0].read(box)
        return values if self.operands[0].dtype == self.dtype else cast_floats(values, self.dtype)[0]
