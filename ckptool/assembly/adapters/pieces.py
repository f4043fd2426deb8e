"""The pieces that compute a merged tensor. The first operand of each is the tensor that it changes.

The two factors of a LoRA layer are read only as far as the wanted part of the weight needs them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from math import prod
from typing import TYPE_CHECKING, TypeAlias

from msgspec import Struct, field
from msgspec.structs import replace

from ckptool.assembly.derived import DerivedPiece, Operand
from ckptool.assembly.views import slice_axis
from ckptool.storage.system import ProcessLock, cached_property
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


class Update(Struct, eq=False, kw_only=True, dict=True):
    """A matrix that is added to a weight. A convolution's kernel axes count as columns."""

    scale: float
    alpha: Operand | None = None
    """A stored number that multiplies `scale`. It is read with the first values, since a file has thousands."""

    @property
    def operands(self) -> list[Operand]:
        """The tensors from which it is computed."""
        return [self.alpha] if self.alpha else []

    @cached_property
    def whole_scale(self) -> float:
        return self.scale * float(self.alpha.read().item()) if self.alpha else self.scale

    def take_outputs(self, outputs: range) -> Update:
        """Return the update of some of its outputs."""
        raise NotImplementedError

    def add_to(self, weight: Array, rows: range, columns: range, out: Array) -> None:
        """Store in `out` the sum of `weight` and the update's values in `rows` and `columns`."""
        raise NotImplementedError


class DenseUpdate(Update, eq=False, kw_only=True):
    """The matrix `scale * matrix`, which is computed from factors in some other way than as their product."""

    matrix: Operand

    @property
    def operands(self) -> list[Operand]:
        return [self.matrix, *super().operands]

    def take_outputs(self, outputs: range) -> Update:
        return replace(self, matrix=slice_axis(self.matrix, 0, outputs.start, outputs.stop))

    def add_to(self, weight: Array, rows: range, columns: range, out: Array) -> None:
        from ckptool.kernels.low_rank import add_matrix

        add_matrix(weight, self.matrix.read((rows, columns)), scale=self.whole_scale, out=out)


class LowRankUpdate(Update, eq=False, kw_only=True):
    """The matrix `scale * B @ A`, or its transpose."""

    a: Operand
    b: Operand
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

    @property
    def operands(self) -> list[Operand]:
        return [self.a, self.b, *super().operands]

    def take_outputs(self, outputs: range) -> Update:
        return replace(self, outputs=self.outputs[outputs.start : outputs.stop])

    def add_to(self, weight: Array, rows: range, columns: range, out: Array) -> None:
        from ckptool.kernels import low_rank

        height, width = low_rank.choose_tile(self.rank)
        for row_span, row_positions in self._iter_spans(rows, height):
            left = low_rank.tile_left(self._read_a(row_span).T if self.is_transposed else self._read_b(row_span))
            for column_span, column_positions in self._iter_spans(columns, width):
                low_rank.add_product(
                    weight[row_positions, column_positions],
                    left,
                    self.cache(self, column_span),
                    scale=self.whole_scale,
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

    update: Update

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


class Magnitudes(Struct):
    """The lengths to which DoRA scales the rows or the columns of a weight plus its update."""

    lengths: Operand
    """A vector, whatever axes of size 1 it has."""
    are_of_columns: bool
    epsilon: float = 0.0
    """LyCORIS adds this to each norm."""

    def read(self, positions: range) -> Array:
        return self.lengths.read(tuple(positions if size > 1 else range(1) for size in self.lengths.shape)).ravel()


class DoraPiece(LoraPiece):
    """A weight plus its update, scaled to trained lengths."""

    magnitudes: Magnitudes
    strength: float
    """How far the result is along the line from the base's weight, at 0, to the trained one, at 1."""

    def _rescale(self, box: Region, total: Array, lengths: Array, squared_norms: Array) -> Array:
        from ckptool.kernels.low_rank import interpolate, rescale

        weight = self.operands[0]
        dtype = array_dtype(weight.dtype if self.strength == 1 else self._sum_dtype)
        trained = rescale(total, lengths, squared_norms, self.magnitudes.epsilon, dtype).reshape(region_shape(box))
        return trained if self.strength == 1 else interpolate(weight.read(box), trained, self.strength)


class RowDoraPiece(DoraPiece):
    """DoRA with a length for each row. A value needs its whole row."""

    @property
    def alignment(self) -> Shape:
        return (1, *self.shape[1:])

    def compute(self, box: Region) -> Array:
        from ckptool.kernels.low_rank import sum_squares

        total = self._add_update(box, self._sum_dtype)
        return self._rescale(box, total, self.magnitudes.read(box[0])[:, None], sum_squares(total, axis=1)[:, None])


class ColumnDoraPiece(DoraPiece, dict=True):
    """DoRA with a length for each index of the second axis. The first read takes a pass over it for their norms."""

    lock: ProcessLock = field(default_factory=ProcessLock)
    squared_norms: Array | None = None

    def compute(self, box: Region) -> Array:
        with self.lock:
            if self.squared_norms is None:
                self.squared_norms = self._sum_column_squares()
        kernel_size = prod(self.shape[2:])
        lengths = self.magnitudes.read(box[1]).repeat(kernel_size)
        squared_norms = self.squared_norms[box[1].start : box[1].stop].repeat(kernel_size)
        return self._rescale(box, self._add_update(box, self._sum_dtype), lengths, squared_norms)

    def _sum_column_squares(self) -> Array:
        import numpy as np

        from ckptool.kernels.low_rank import sum_squares

        rows, columns = self.shape[0], prod(self.shape[1:])
        step = max(1, _NORM_BLOCK_VALUES // columns)
        sums = np.zeros(columns)
        for start in range(0, rows, step):
            box = (range(start, min(rows, start + step)), *map(range, self.shape[1:]))
            sums += sum_squares(self._add_update(box, self._sum_dtype), axis=0)
        sums_of_channels: Array = sums.reshape(self.shape[1], -1).sum(axis=1)
        return sums_of_channels


class StackedExpertsPiece(MergedPiece):
    """A stack of weights along the first axis, each plus its own update."""

    updates: Sequence[Update]

    def compute(self, box: Region) -> Array:
        import numpy as np

        weights = self.operands[0].read(box)
        totals = np.empty(weights.shape, weights.dtype)
        for expert, weight, total in zip(box[0], weights, totals, strict=True):
            self.updates[expert].add_to(weight, box[1], box[2], total)
        return totals


class DifferencePiece(MergedPiece):
    """A tensor plus a multiple of the second operand: a whole difference, or the bias of B."""

    update: Update
    """Only its scale counts."""

    def compute(self, box: Region) -> Array:
        from ckptool.kernels.low_rank import add_scaled

        return add_scaled(self.operands[0].read(box), self.operands[1].read(box), self.update.whole_scale)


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
    """Its operand in the dtype of the merged tensor: one that the adapter holds whole, or one joined from parts."""

    dtype_name: str

    def compute(self, box: Region) -> Array:
        from ckptool.kernels.casting import cast_floats

        values = self.operands[0].read(box)
        return values if self.operands[0].dtype == self.dtype_name else cast_floats(values, self.dtype_name)[0]
