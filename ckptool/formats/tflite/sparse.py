"""Reads the sparse tensors of pruned models as their dense values.

The stored values are the leaves of a tree, with a level for each axis and then one for each axis of a block. In a dense
level each node has every index. In any other, node `n` has those from `indices[segments[n]]` to the next node's.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import TYPE_CHECKING, NamedTuple

from ckptool import limits
from ckptool.errors import CkptoolError, CorruptError
from ckptool.formats.tflite.fields import DimensionMetadata, IndexVector, Sparsity
from ckptool.formats.tflite.flatbuffer import FlatTable
from ckptool.storage.files import File
from ckptool.tables.pieces import StridedPiece, c_strides
from ckptool.tables.sparse import SparsePiece
from ckptool.tables.table import Piece
from ckptool.tensors.dtypes import DTYPES
from ckptool.tensors.selection import Region, Shape

if TYPE_CHECKING:
    from ckptool.tensors.dtypes import Array

_INDEX_DTYPES = {1: "int32", 2: "uint16", 3: "uint8"}


class _Level(NamedTuple):
    size: int
    stride: int
    """How far a step of its index leads in the dense values."""
    segments: Piece | None = None
    indices: Piece | None = None


def make_sparse_piece(
    file: File, sparsity: FlatTable, dtype: str, shape: Shape, make_values: Callable[[Shape], Piece]
) -> Piece:
    """Return the piece of a sparse tensor. `make_values` gives that of the stored values, for their shape."""
    order = sparsity.read_integers(Sparsity.TRAVERSAL_ORDER, 2 * limits.MAX_RANK)
    block_map = sparsity.read_integers(Sparsity.BLOCK_MAP, limits.MAX_RANK)
    dimensions = sparsity.read_tables(Sparsity.DIM_METADATA)
    sizes = list(shape)
    strides = list(c_strides(shape))
    if sorted(order) != list(range(len(shape) + len(block_map))) or len(dimensions) != len(order):
        raise _misfit_error(file.path, shape)
    for axis in block_map:
        block_size = dimensions[order.index(len(sizes))].read_integer(DimensionMetadata.DENSE_SIZE)
        if not 0 <= axis < len(shape) or not block_size or sizes[axis] % block_size:
            raise _misfit_error(file.path, shape)
        sizes.append(block_size)
        strides.append(strides[axis])
        sizes[axis] //= block_size
        strides[axis] *= block_size

    levels = []
    count = 1
    for axis, dimension in zip(order, dimensions, strict=True):
        if dimension.read_integer(DimensionMetadata.FORMAT, 1):
            segments = _locate_indices(file, dimension, DimensionMetadata.SEGMENTS_TYPE)
            indices = _locate_indices(file, dimension, DimensionMetadata.INDICES_TYPE)
            if segments.shape != (count + 1,) or indices.shape[0] > count * sizes[axis]:
                raise _misfit_error(file.path, shape)
            levels.append(_Level(sizes[axis], strides[axis], segments, indices))
            count = indices.shape[0]
        else:
            levels.append(_Level(sizes[axis], strides[axis]))
            count *= sizes[axis]
    dense_bytes = prod(shape) * DTYPES[dtype].item_bytes
    limits.require_within(dense_bytes, limits.MAX_UNSTORED_BYTES, "bytes in a sparse tensor", file.path)
    return _SparsePiece(file.path, (0,) * len(shape), shape, levels=levels, values=make_values((count,)))


def _locate_indices(file: File, dimension: FlatTable, type_field: int) -> Piece:
    dtype = _INDEX_DTYPES.get(dimension.read_integer(type_field, 1))
    vector = dimension.read_table(type_field + 1)
    if dtype is None or vector is None:
        raise CorruptError("a sparse axis has no indices", path=file.path)
    start, length = vector.locate_vector(IndexVector.VALUES)
    file.require_range(start, length * DTYPES[dtype].item_bytes)
    return StridedPiece(file.path, (0,), (length,), file, start, dtype)


def _misfit_error(path: str, shape: Shape) -> CorruptError:
    return CorruptError(f"its sparse indices do not fit the shape {list(shape)}", path=path)


def _read_flat(piece: Piece) -> Array:
    import numpy as np

    return piece.read((range(piece.shape[0]),)) if piece.shape[0] else np.empty(0, np.int64)


class _SparsePiece(SparsePiece):
    """A tensor that is zero but for `values`. Its axes may be stored in any order, so it is decoded as one chunk."""

    levels: list[_Level]
    values: Piece

    @property
    def parts(self) -> Sequence[Piece]:
        return [*(part for level in self.levels for part in (level.segments, level.indices) if part), self.values]

    def check_indices(self) -> None:
        self._read_positions()

    def read(self, region: Region) -> Array:
        import numpy as np

        values = _read_flat(self.values)
        dense = np.zeros(self.shape, values.dtype)
        dense.reshape(-1)[self._read_positions()] = values
        return np.array(dense[tuple(slice(axis.start, axis.stop, axis.step) for axis in region)])

    def _read_positions(self) -> Array:
        """Return where each stored value belongs, in C order."""
        import numpy as np

        positions: Array = np.zeros(1, np.int64)
        for level in self.levels:
            if level.segments is None or level.indices is None:
                positions = np.add.outer(positions, np.arange(level.size) * level.stride).reshape(-1)
                continue
            counts: Array = np.diff(_read_flat(level.segments).astype(np.int64))
            indices = _read_flat(level.indices).astype(np.int64)
            if (counts < 0).any() or counts.sum() != len(indices) or ((indices < 0) | (indices >= level.size)).any():
                raise _misfit_error(self.file, self.shape)
            positions = np.repeat(positions, counts) + indices * level.stride
        return positions

    def damage(self) -> CkptoolError | None:
        return self.values.damage()

    @property
    def position(self) -> int:
        return self.values.position

    @property
    def chunk(self) -> Shape:
        return self.shape
