"""The two operations of which a scheme makes a weight: unpacking its codes, and scaling them.

Unpacking shows the codes in the words of a stored tensor as one value each. Scaling computes
`(code - zero point) * scale + bias`, where the codes of a block share the other three.
"""

from __future__ import annotations

from collections.abc import Iterable
from math import lcm, prod
from typing import TYPE_CHECKING, Literal, TypeAlias

from ckptool.assembly.derived import DerivedPiece, Operand, derive, misfit_error, require_shape
from ckptool.assembly.views import reinterpret, reshape, transpose
from ckptool.errors import CorruptError
from ckptool.storage.urls import is_url
from ckptool.tensors.dtypes import DTYPES, array_dtype, widen_to_numpy
from ckptool.tensors.selection import Region, Shape, region_shape, select_all
from ckptool.tensors.tiling import divide_rounding_up

if TYPE_CHECKING:
    from ckptool.tensors.dtypes import Array

_MIN_BLOCK_BYTES = 64 * 1024
"""A read of fewer stored bytes is a slice and no block of a job, and takes only what it needs."""

_Operation: TypeAlias = Literal["subtract", "multiply", "divide", "add"]
"""The name of a NumPy function."""


# Unpacking


def word_bits(words: Operand) -> int:
    """Return the number of bits in one stored item."""
    return 8 * DTYPES[words.dtype].item_bytes


def unpack_integers(words: Operand, bits: int, *, count: int | None = None, offset: int = 0) -> Operand:
    """Return the unsigned codes along the last axis of `words`, as uint8, or plus `offset` as int8.

    Each row holds `count` codes and then padding, or by default is full. The first code is in the lowest bits.
    """
    return _unpack([words], bits, count, "int8" if offset else "uint8", offset=offset)


def unpack_floats(words: Operand, dtype: str, *, high_first: bool = False) -> Operand:
    """Return the floats of 4, 6 or 8 bits along the last axis of `words`, by default the lowest first."""
    bits = int(dtype.removeprefix("float")[0])
    return _unpack([words], bits, None, dtype, high_first=high_first)


def unpack_with_codebook(words: Operand, codebook: Operand, bits: int, *, count: int) -> Operand:
    """Return the item of `codebook` for each code along the last axis of `words`. The first is in the highest bits."""
    return _unpack([words, require_shape(codebook, (2**bits,))], bits, count, "float32")


def unpack_rows(words: Operand, order: tuple[int, ...]) -> Operand:
    """Return the 4-bit codes of `words` as uint8, where each word holds codes of several consecutive rows.

    `order` gives the nibble of each of those rows, counted from the lowest.
    """
    shape = (*words.shape[:-2], words.shape[-2] * len(order), words.shape[-1])
    return derive(_UnpackedRowsPiece, [words], shape, "uint8", order=order)


def transpose_codes(words: Operand) -> Operand:
    """Return `words` transposed, and read in bands, since each block of its rows needs a little of every stored row."""
    transposed = transpose(words)
    return derive(_BandedPiece, [transposed], transposed.shape, words.dtype)


def _unpack(operands: list[Operand], bits: int, count: int | None, dtype: str, **fields: object) -> Operand:
    words = operands[0]
    if count is None:
        count = divide_rounding_up(words.shape[-1] * word_bits(words), bits)
    expected = (*words.shape[:-1], divide_rounding_up(count * bits, word_bits(words)))
    if words.shape != expected:
        raise misfit_error(words, expected)
    return derive(_UnpackedPiece, operands, (*words.shape[:-1], count), dtype, bits=bits, reads_as=dtype, **fields)


class _UnpackedPiece(DerivedPiece):
    """Codes, decoded into a new array. A second operand is the codebook, which has the level of each code."""

    bits: int
    reads_as: str
    offset: int = 0
    """What is added to integer codes."""
    high_first: bool = False

    @property
    def alignment(self) -> Shape:
        codes_in_whole_words = lcm(self.bits, word_bits(self.operands[0])) // self.bits
        return (1,) * (len(self.shape) - 1) + (codes_in_whole_words,)

    def compute(self, box: Region) -> Array:
        from ckptool.kernels.unpacking import decode_with_codebook, unpack_bit_stream

        words = self.operands[0]
        columns = box[-1]
        first_word = columns.start * self.bits // word_bits(words)
        stop_word = divide_rounding_up(columns.stop * self.bits, word_bits(words))
        stored = words.read((*box[:-1], range(first_word, stop_word)))
        if len(self.operands) > 1:
            return decode_with_codebook(stored, self.bits, self.operands[1].read())[..., : len(columns)]
        codes = unpack_bit_stream(stored, self.bits, high_first=self.high_first).view(array_dtype(self.reads_as))
        if self.offset:
            codes += self.offset
        return codes[..., : len(columns)]


class _UnpackedRowsPiece(DerivedPiece):
    order: tuple[int, ...]

    @property
    def alignment(self) -> Shape:
        return (1,) * (len(self.shape) - 2) + (len(self.order), 1)

    def compute(self, box: Region) -> Array:
        from ckptool.kernels.unpacking import split_nibbles_into_rows

        word_rows = range(box[-2].start // len(self.order), box[-2].stop // len(self.order))
        return split_nibbles_into_rows(self.operands[0].read((*box[:-2], word_rows, box[-1])), self.order)


class _BandedPiece(DerivedPiece):
    """Its operand, read in bands. Being far below the selection, it takes a second large read as a sign of more."""

    has_served_block: bool = False

    def compute(self, box: Region) -> Array:
        words = self.operands[0]
        if len(box[-1]) < self.shape[-1] or region_shape(box) == self.shape:
            return words.read(box)
        from ckptool.assembly.bands import BandReader, Traversal

        traversal = Traversal(select_all(self.shape).region, words.dtype, is_url(self.file), has_small_blocks=True)
        bands = BandReader(words.entry, words.find_hits, traversal)
        is_block = prod(region_shape(box)) * traversal.item_bytes >= _MIN_BLOCK_BYTES
        if is_block and self.has_served_block:
            from_bands = bands.read(box, words.find_hits(box))
            return from_bands[0] if from_bands else words.read(box)
        self.has_served_block |= is_block
        bands.pass_over(box, words.find_hits(box))
        return words.read(box)


# Scaling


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


def scale_columns(values: Operand, input_scales: Operand | None) -> Operand:
    """Return `values` with any scales by which AWQ or SmoothQuant multiply a layer's inputs, and thus its columns."""
    if input_scales is None:
        return values
    leading = values.shape[:-1]
    return scale_blocks(values, reshape(input_scales, (1,) * len(leading) + values.shape[-1:]), (*leading, 1))


class _ScaledPiece(DerivedPiece):
    """Scaled codes. The operands are the codes, each operation's factors, and then any stored group of each column."""

    block: Shape
    operations: tuple[_Operation, ...]

    def compute(self, box: Region) -> Array:
        import numpy as np

        from ckptool.kernels.casting import copy_as_float32
        from ckptool.kernels.unpacking import apply_to_blocks, can_subtract_as_bytes

        codes = self.operands[0]
        values = codes.read(box)
        # Only an unpacked array is sure to be ours to overwrite.
        is_ours = isinstance(codes.entry.pieces[0], _UnpackedPiece | _UnpackedRowsPiece)

        block = self.block
        blocks = []
        for axis, size in zip(box, block, strict=True):
            blocks.append(range(axis.start // size, divide_rounding_up(axis.stop, size)))
        groups = self._read_reordered_groups(box[-1])
        if groups is not None:
            blocks[-1] = range(int(groups.min()), int(groups.max()) + 1)
            block = (*block[:-1], 1)
        for operation, operand in zip(self.operations, self.operands[1:], strict=False):
            factors = operand.read(tuple(blocks))
            if operation == "subtract" and codes.dtype in ("int2", "uint2", "int4", "uint4"):
                values, factors, is_ours = widen_to_numpy(values), widen_to_numpy(factors), True
            if operation == "subtract" and can_subtract_as_bytes(values, factors):
                values = (values if is_ours else values.copy()).view(np.int8)
                factors = factors.astype(np.int8, order="C")
            else:
                if not is_ours or values.dtype != np.float32:
                    values = copy_as_float32(values)
                factors = copy_as_float32(factors)
            is_ours = True
            if groups is not None:
                factors = factors.take(groups - blocks[-1].start, axis=-1)
            apply_to_blocks(getattr(np, operation), values, factors, box=box, block=block)
        return values.astype(np.float32, copy=False)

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
