"""Computes `(code - zero point) * scale + bias`, where the codes of a block share the other three."""

from __future__ import annotations

from collections.abc import Iterable
from math import prod
from typing import TYPE_CHECKING, Literal, TypeAlias

from ckptool.assembly.derived import DerivedPiece, Operand, derive, require_shape
from ckptool.assembly.quantized.codes import UnpackedPiece
from ckptool.assembly.views import reinterpret, reshape
from ckptool.errors import CorruptError
from ckptool.tensors.selection import Region, Shape
from ckptool.tensors.tiling import divide_rounding_up

if TYPE_CHECKING:
    from ckptool.tensors.dtypes import Array

_Operation: TypeAlias = Literal["subtract", "multiply", "divide", "add"]
"""An operation is named as its NumPy function is."""


def full_block(shape: Shape, block: Shape) -> Shape:
    """Return `block` with an axis for each of `shape`, and no longer than it. Leading axes get the length 1."""
    padded = ((1,) * len(shape) + block)[-len(shape) :]
    return tuple(map(min, padded, shape))


def count_blocks(shape: Shape, block: Shape) -> Shape:
    """Return the number of blocks along each axis of `shape`. Those at the far edges may be cut short."""
    return tuple(map(divide_rounding_up, shape, full_block(shape, block)))


def choose_group_size(columns: int, group_count: int, sizes: Iterable[int]) -> int:
    """Return the one of `sizes` that cuts `columns` into `group_count` groups. The size -1 stands for a whole row."""
    stated = sorted({columns if size < 1 else min(size, columns) for size in sizes})
    fitting = [size for size in stated if divide_rounding_up(columns, size) == group_count]
    if len(fitting) != 1:
        listed = " or ".join(map(str, stated))
        raise CorruptError(f"the group size {listed} does not fit its {group_count} scales for {columns} columns")
    return fitting[0]


def decode_exponents(scales: Operand) -> Operand:
    """Return `scales`, reading bytes as the E8M0 powers of two that libraries store in them."""
    return reinterpret(scales, "float8_e8m0fnu") if scales.dtype == "uint8" else scales


def scale_blocks(
    codes: Operand,
    scales: Operand,
    block: Shape,
    *,
    zero_points: Operand | None = None,
    biases: Operand | None = None,
    group_of_column: Operand | None = None,
    divides: bool = False,
) -> Operand:
    """Return the weights of `codes`. The scales, zero points and biases have an item for each block.

    `block` gives the last axes of a block. With `group_of_column`, the columns of a block need not be neighbours.
    With `divides`, the codes are divided by the scales.
    """
    scaling: _Operation = "divide" if divides else "multiply"
    steps: dict[_Operation, Operand | None] = {"subtract": zero_points, scaling: scales, "add": biases}
    operands = [codes]
    operations = []
    for operation, factors in steps.items():
        if factors:
            operands.append(require_shape(factors, count_blocks(codes.shape, block)))
            operations.append(operation)
    if group_of_column:
        operands.append(require_shape(group_of_column, codes.shape[-1:]))
    block = full_block(codes.shape, block)
    return derive(_ScaledPiece, operands, codes.shape, "float32", block=block, operations=tuple(operations))


def apply_scalar(values: Operand, operation: _Operation, scalar: Operand) -> Operand:
    """Return `values` combined with a tensor of one item, or with one that has an item for each stacked matrix."""
    grid = (1,) * len(values.shape)
    if prod(scalar.shape) != 1 and len(values.shape) > 2:
        grid = (*values.shape[:-2], 1, 1)
    block = tuple(size // count for size, count in zip(values.shape, grid, strict=True))
    operands = [values, reshape(scalar, grid)]
    return derive(_ScaledPiece, operands, values.shape, "float32", block=block, operations=(operation,))


class _ScaledPiece(DerivedPiece):
    """The operands are the codes, the factors of each operation, and then the group of each column if it is stored."""

    block: Shape
    operations: tuple[_Operation, ...]

    def compute(self, box: Region) -> Array:
        import numpy as np

        from ckptool.kernels.unpacking import apply_to_blocks, copy_as_float32

        codes = self.operands[0]
        values = codes.read(box)
        # Only an unpacked array is sure to be ours to overwrite.
        if not isinstance(codes.entry.pieces[0], UnpackedPiece):
            values = copy_as_float32(values)

        block = self.block
        blocks = []
        for axis, size in zip(box, block, strict=True):
            blocks.append(range(axis.start // size, divide_rounding_up(axis.stop, size)))
        groups = self._read_reordered_groups(box[-1])
        if groups is not None:
            blocks[-1] = range(int(groups.min()), int(groups.max()) + 1)
            block = (*block[:-1], 1)
        for operation, operand in zip(self.operations, self.operands[1:], strict=False):
            factors = copy_as_float32(operand.read(tuple(blocks)))
            if groups is not None:
                factors = factors.take(groups - blocks[-1].start, axis=-1)
            apply_to_blocks(getattr(np, operation), values, factors, box=box, block=block)
        return values

    def _read_reordered_groups(self, columns: range) -> Array | None:
        """Return the group of each of `columns`, or None if the groups are runs of neighbouring columns."""
        import numpy as np

        if len(self.operands) == 1 + len(self.operations):
            return None
        index = self.operands[-1]
        groups = index.read((columns,))
        if np.array_equal(groups, np.arange(columns.start, columns.stop) // self.block[-1]):
            return None
        group_count = self.operands[1].shape[-1]
        if groups.min() < 0 or groups.max() >= group_count:
            raise CorruptError(f'"{index.name}" names a group outside the {group_count} that have scales')
        return groups
