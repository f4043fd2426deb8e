"""The matrices that LyCORIS makes of its factors. They are float32, and are computed a part at a time."""

from __future__ import annotations

from functools import cache
from math import prod
from typing import TYPE_CHECKING

from ckptool.assembly.adapters.pieces import LowRankUpdate
from ckptool.assembly.derived import DerivedPiece, Operand, derive
from ckptool.tensors.selection import Region, Shape, region_shape, select_all
from ckptool.tensors.tiling import divide_rounding_up

if TYPE_CHECKING:
    from ckptool.tensors.dtypes import Array


def multiply_out(update: LowRankUpdate) -> Operand:
    """Return the matrix `B @ A`."""
    shape = (update.b.shape[0], prod(update.a.shape[1:]))
    return derive(_ProductPiece, update.operands, shape, "float32", update=update)


def hadamard(first: Operand, second: Operand) -> Operand:
    """Return the products of the values of two matrices of one shape."""
    return derive(_HadamardPiece, [first, second], first.shape, "float32")


def kronecker(outer: Operand, inner: Operand) -> Operand:
    """Return the matrix that has a multiple of `inner` in the place of each value of `outer`."""
    shape = (outer.shape[0] * inner.shape[0], outer.shape[1] * inner.shape[1])
    return derive(_KroneckerPiece, [outer, inner], shape, "float32")


def contract(core: Operand, factor: Operand) -> Operand:
    """Return the A that a Tucker core [rank, inner, *kernel] and a factor [inner, inputs] stand for."""
    return derive(_TuckerPiece, [core, factor], (core.shape[0], factor.shape[1], *core.shape[2:]), "float32")


class _ProductPiece(DerivedPiece):
    update: LowRankUpdate

    def compute(self, box: Region) -> Array:
        import numpy as np

        product = np.zeros(region_shape(box), np.float32)
        self.update.add_to(product, box[0], box[1], product)
        return product


class _HadamardPiece(DerivedPiece):
    def compute(self, box: Region) -> Array:
        from ckptool.kernels.low_rank import multiply

        first, second = (operand.read(box) for operand in self.operands)
        return multiply(first, second, out=first)  # A product is computed anew for each read.


class _KroneckerPiece(DerivedPiece):
    @property
    def alignment(self) -> Shape:
        return (1, self.operands[1].shape[1])

    def compute(self, box: Region) -> Array:
        import numpy as np

        from ckptool.kernels.casting import as_float32
        from ckptool.kernels.low_rank import multiply

        outer, inner = self.operands
        height, width = inner.shape
        rows, columns = box
        outer_rows = range(rows.start // height, divide_rounding_up(rows.stop, height))
        multiples = outer.read((outer_rows, range(columns.start // width, columns.stop // width)))
        read_inner = cache(lambda wanted: as_float32(inner.read((wanted, range(width)))))
        product = np.empty((len(rows), multiples.shape[1], width), np.float32)
        for row, row_multiples in zip(outer_rows, multiples, strict=True):
            top = row * height
            start, stop = max(rows.start, top), min(rows.stop, top + height)
            values = read_inner(range(start - top, stop - top))
            multiply(row_multiples[:, None], values[:, None, :], out=product[start - rows.start : stop - rows.start])
        return product.reshape(region_shape(box))


class _TuckerPiece(DerivedPiece):
    @property
    def alignment(self) -> Shape:
        return (1, 1, *self.shape[2:])

    def compute(self, box: Region) -> Array:
        from ckptool.kernels.low_rank import contract_core

        core, factor = self.operands
        inner = factor.shape[0]
        cores = core.read((box[0], *select_all(core.shape[1:]).region)).reshape(len(box[0]), inner, -1)
        channels = factor.read((range(inner), box[1], *select_all(factor.shape[2:]).region)).reshape(inner, -1)
        return contract_core(cores, channels).reshape(region_shape(box))
