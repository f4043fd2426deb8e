"""Shows an operand reshaped, cut or as another dtype, without reading it."""

from __future__ import annotations

from math import lcm, prod
from typing import TYPE_CHECKING, Any

from ckptool.assembly.derived import DerivedPiece, Operand
from ckptool.errors import CorruptError
from ckptool.tables.table import Entry
from ckptool.tensors.dtypes import array_dtype
from ckptool.tensors.selection import Region, Shape, region_shape

if TYPE_CHECKING:
    from ckptool.tensors.dtypes import Array


def derive(piece_type: type[DerivedPiece], operands: list[Operand], shape: Shape, dtype: str, **fields: Any) -> Operand:
    """Return the operand that a piece of `piece_type` computes. It keeps the name of the first of `operands`."""
    main = operands[0]
    file = main.entry.pieces[0].file if main.entry.pieces else ""
    piece = piece_type(file, (0,) * len(shape), shape, operands, **fields)
    return Operand(main.name, Entry(dtype, shape, [piece]))


def reshape(operand: Operand, shape: Shape) -> Operand:
    """Return the values of `operand`, in C order, with another shape."""
    if shape == operand.shape:
        return operand
    if prod(shape) != prod(operand.shape):
        raise misfit_error(operand, shape)
    return derive(_ReshapedPiece, [operand], shape, operand.dtype)


def crop_columns(operand: Operand, count: int) -> Operand:
    """Return the first `count` items along the last axis of `operand`, or all of them if it has no more."""
    shape = (*operand.shape[:-1], min(count, operand.shape[-1]))
    return derive(_CroppedPiece, [operand], shape, operand.dtype)


def take_matrix(stack: Operand, index: int) -> Operand:
    """Return `stack[index]`."""
    return derive(_TakenPiece, [stack], stack.shape[1:], stack.dtype, index=index)


def reinterpret(operand: Operand, dtype: str) -> Operand:
    """Return the bits of `operand` as another dtype of the same size."""
    return derive(_ReinterpretedPiece, [operand], operand.shape, dtype, dtype_name=dtype)


def require_shape(operand: Operand, shape: Shape) -> Operand:
    """Return `operand`, or raise if it has another shape."""
    if operand.shape != shape:
        raise misfit_error(operand, shape)
    return operand


def misfit_error(operand: Operand, expected: Shape) -> CorruptError:
    """Return the error for a part of a weight whose shape disagrees with the other parts or with the settings."""
    return CorruptError(f'"{operand.name}" does not fit: its shape is {list(operand.shape)}, not {list(expected)}')


class _CroppedPiece(DerivedPiece):
    def compute(self, box: Region) -> Array:
        return self.operands[0].read(box)


class _TakenPiece(DerivedPiece):
    index: int

    def compute(self, box: Region) -> Array:
        matrix: Array = self.operands[0].read((range(self.index, self.index + 1), *box))[0]
        return matrix


class _ReinterpretedPiece(DerivedPiece):
    dtype_name: str

    def compute(self, box: Region) -> Array:
        return self.operands[0].read(box).view(array_dtype(self.dtype_name))


class _ReshapedPiece(DerivedPiece):
    """Axes of length 1 are ignored, and leading axes that both shapes share map to each other.

    The remaining axes hold one run of values in both shapes, which is cut only along the first of them.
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
