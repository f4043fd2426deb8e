"""Shows tensors transposed, sliced, concatenated, stacked, reshaped or as another dtype, without reading them.

A view takes operands and gives one, so views can be chained, computed with, listed in a catalog, or read by a job
(`TensorView`). Reading a box of it reads the boxes of its inputs that hold those values. The first four only
rearrange the pieces of their inputs, which keep their checksums and their order of storage.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import lcm, prod
from operator import mul
from typing import TYPE_CHECKING, TypeVar

from msgspec.structs import replace

from ckptool.assembly.derived import DerivedPiece, Operand, derive, map_values, misfit_error, require_shape
from ckptool.errors import CorruptError
from ckptool.tables.pieces import RearrangedPiece, StridedPiece, c_strides
from ckptool.tables.table import Piece
from ckptool.tensors.boxes import intersect, subregion
from ckptool.tensors.dtypes import DTYPES, array_dtype
from ckptool.tensors.selection import Region, Shape, region_shape, select_all

if TYPE_CHECKING:
    from ckptool.tensors.dtypes import Array

T = TypeVar("T")


def transpose(operand: Operand) -> Operand:
    """Return `operand` with its last two axes swapped."""
    ndim = len(operand.shape)
    axes = swap_last_two(tuple(range(ndim)))
    pieces = [
        RearrangedPiece(piece.file, swap_last_two(piece.start), swap_last_two(piece.shape), piece, axes, (0,) * ndim)
        for piece in operand.entry.pieces
    ]
    return _make_view(operand, swap_last_two(operand.shape), pieces, operand.entry.nbytes)


def swap_last_two(axes: tuple[T, ...]) -> tuple[T, ...]:
    """Return a shape, a start or a region as it is in the transposed tensor."""
    return (*axes[:-2], axes[-1], axes[-2])


def slice_axis(operand: Operand, axis: int, start: int, stop: int) -> Operand:
    """Return the indices from `start` up to `stop` along one axis, or as many of them as it has."""
    box = select_all(operand.shape).region
    box = with_axis(box, axis, box[axis][start:stop])
    pieces = []
    for piece in operand.entry.pieces:
        if (positions := intersect(box, piece)) is not None:
            held = zip(subregion(box, positions), piece.start, strict=True)
            piece_box = tuple(range(indices.start - first, indices.stop - first) for indices, first in held)
            pieces.append(slice_piece(piece, piece_box, start=tuple(within.start for within in positions)))
    shape = region_shape(box)
    nbytes = operand.entry.nbytes
    return _make_view(operand, shape, pieces, nbytes and nbytes * prod(shape) // prod(operand.shape))


def slice_groups(operand: Operand, axis: int, groups: int, start: int, stop: int) -> Operand:
    """Return the indices from `start` up to `stop` of each of so many equal groups along one axis, end to end."""
    if groups == 1:
        return slice_axis(operand, axis, start, stop)
    shape = operand.shape
    grouped = reshape(operand, (*shape[:axis], groups, shape[axis] // groups, *shape[axis + 1 :]))
    return reshape(slice_axis(grouped, axis + 1, start, stop), with_axis(shape, axis, groups * (stop - start)))


def slice_piece(piece: Piece, box: Region, *, start: Shape) -> Piece:
    """Return a box of a piece, counted from the piece's own start, as a piece that lies at `start`."""
    shape = region_shape(box)
    if shape == piece.shape:
        return replace(piece, start=start)
    origin = tuple(indices.start for indices in box)
    skipped_bytes = 0
    if isinstance(piece, StridedPiece) and piece.dtype in DTYPES:
        strides = piece.strides or c_strides(piece.shape)
        skipped_values = sum(index * stride for index, stride in zip(origin, strides, strict=True))
        skipped_bytes = skipped_values * DTYPES[piece.dtype].item_bytes
    return RearrangedPiece(piece.file, start, shape, piece, tuple(range(len(box))), origin, skipped_bytes)


def concatenate(operands: Sequence[Operand], axis: int) -> Operand:
    """Return `operands` end to end along an axis, under the name of the first. Raise if they do not fit together."""
    first = operands[0]
    pieces: list[Piece] = []
    length = 0
    for operand in operands:
        if operand.dtype != first.dtype and not (operand.entry.error or first.entry.error):
            raise CorruptError(f'"{operand.name}" does not fit: its dtype is {operand.dtype}, not {first.dtype}')
        if len(operand.shape) != len(first.shape):
            raise misfit_error(operand, first.shape)
        require_shape(operand, with_axis(first.shape, axis, operand.shape[axis]))
        for piece in operand.entry.pieces:
            pieces.append(replace(piece, start=with_axis(piece.start, axis, piece.start[axis] + length)))
        length += operand.shape[axis]
    sizes = [operand.entry.nbytes for operand in operands if operand.entry.nbytes is not None]
    nbytes = sum(sizes) if len(sizes) == len(operands) else None
    joined = _make_view(first, with_axis(first.shape, axis, length), pieces, nbytes)
    joined.entry.error = next((operand.entry.error for operand in operands if operand.entry.error), None)
    return joined


def stack(operands: Sequence[Operand]) -> Operand:
    """Return `operands` along a new first axis."""
    return concatenate([_add_first_axis(operand) for operand in operands], 0)


def unstack(operand: Operand) -> list[Operand]:
    """Return what lies at each index of the first axis."""
    count, shape = operand.shape[0], operand.shape[1:]
    axes = tuple(range(1, len(operand.shape)))
    pieces_at_index: list[list[Piece]] = [[] for _ in range(count)]
    for piece in operand.entry.pieces:
        for row in range(piece.shape[0]):
            origin = (row,) + (0,) * len(shape)
            taken = RearrangedPiece(piece.file, piece.start[1:], piece.shape[1:], piece, axes, origin)
            pieces_at_index[piece.start[0] + row].append(taken)
    nbytes = operand.entry.nbytes
    return [_make_view(operand, shape, pieces, nbytes and nbytes // count) for pieces in pieces_at_index]


def take_rows(operand: Operand, index: Shape, rows: range | None = None) -> Operand:
    """Return what lies at an index of the leading axes, or some rows of that. Plain bytes stay one plain piece."""
    shape = operand.shape[len(index) :]
    pieces = operand.entry.pieces
    piece = pieces[0] if len(pieces) == 1 and pieces[0].shape == operand.shape else None
    if type(piece) is not StridedPiece or piece.strides or piece.checksum() or piece.dtype not in DTYPES:
        for position in index:
            [operand] = unstack(slice_axis(operand, 0, position, position + 1))
        return slice_axis(operand, 0, rows.start, rows.stop) if rows else operand
    if rows:
        index, shape = (*index, rows.start), (len(rows), *shape[1:])
    item_bytes = DTYPES[piece.dtype].item_bytes
    skipped_bytes = item_bytes * sum(map(mul, index, c_strides(operand.shape)))
    taken = replace(piece, start=(0,) * len(shape), shape=shape, offset_bytes=piece.offset_bytes + skipped_bytes)
    return _make_view(operand, shape, [taken], item_bytes * prod(shape))


def reshape(operand: Operand, shape: Shape) -> Operand:
    """Return the values of `operand`, in C order, with another shape."""
    if shape == operand.shape:
        return operand
    if prod(shape) != prod(operand.shape):
        raise misfit_error(operand, shape)
    return derive(_ReshapedPiece, [operand], shape, operand.dtype)


def reinterpret(operand: Operand, dtype: str) -> Operand:
    """Return the bits of `operand` as another dtype of the same size."""
    return map_values(partial(_view_as, dtype), operand, dtype)


def with_axis(items: tuple[T, ...], axis: int, item: T) -> tuple[T, ...]:
    """Return a shape, a start or a region with another item for one axis."""
    changed = list(items)
    changed[axis] = item
    return tuple(changed)


def _add_first_axis(operand: Operand) -> Operand:
    ndim = len(operand.shape)
    pieces = [
        RearrangedPiece(piece.file, (0, *piece.start), (1, *piece.shape), piece, (None, *range(ndim)), (0,) * ndim)
        for piece in operand.entry.pieces
    ]
    return _make_view(operand, (1, *operand.shape), pieces, operand.entry.nbytes)


def _make_view(operand: Operand, shape: Shape, pieces: Sequence[Piece], nbytes: int | None) -> Operand:
    return Operand(operand.name, replace(operand.entry, shape=shape, pieces=pieces, nbytes=nbytes, storage=None))


def _view_as(dtype: str, values: Array) -> Array:
    return values.view(array_dtype(dtype))


class _ReshapedPiece(DerivedPiece):
    """Its operand in another shape.

    Axes of length 1 are ignored, and leading axes that both shapes share map to each other. The remaining axes hold one
    run of values in both shapes, which is cut only along the first of them.
    """

    def _match_axes(self) -> tuple[list[tuple[int, int]], list[int], list[int]]:
        """Return the pairs of shared axes, then the remaining axes of this piece and those of the operand."""
        stored_shape = self.operands[0].shape
        own_axes = [axis for axis, size in enumerate(self.shape) if size != 1]
        stored_axes = [axis for axis, size in enumerate(stored_shape) if size != 1]
        shared = []
        while own_axes and self.shape[own_axes[0]] == stored_shape[stored_axes[0]]:
            shared.append((own_axes.pop(0), stored_axes.pop(0)))
        return shared, own_axes, stored_axes

    @property
    def alignment(self) -> Shape:
        _, own_axes, stored_axes = self._match_axes()
        alignment = [1] * len(self.shape)
        if own_axes:
            own_stride = prod(self.shape[own_axes[0] + 1 :])
            stored_stride = prod(self.operands[0].shape[stored_axes[0] + 1 :])
            alignment[own_axes[0]] = lcm(own_stride, stored_stride) // own_stride
            for axis in own_axes[1:]:
                alignment[axis] = self.shape[axis]
        return tuple(alignment)

    def compute(self, box: Region) -> Array:
        stored = self.operands[0]
        shared, own_axes, stored_axes = self._match_axes()
        stored_box = [range(size) for size in stored.shape]
        for own_axis, stored_axis in shared:
            stored_box[stored_axis] = box[own_axis]
        if own_axes:
            own_stride = prod(self.shape[own_axes[0] + 1 :])
            stored_stride = prod(stored.shape[stored_axes[0] + 1 :])
            run = box[own_axes[0]]
            start = run.start * own_stride // stored_stride
            stored_box[stored_axes[0]] = range(start, run.stop * own_stride // stored_stride)
        return stored.read(tuple(stored_box)).reshape(region_shape(box))
