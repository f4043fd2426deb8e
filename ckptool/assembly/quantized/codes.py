"""Shows the codes that are packed into the words of a stored tensor as one value each."""

from __future__ import annotations

from math import lcm, prod
from typing import TYPE_CHECKING

from ckptool.assembly.derived import DerivedPiece, Operand, derive, misfit_error, require_shape
from ckptool.assembly.views import transpose
from ckptool.storage.urls import is_url
from ckptool.tensors.dtypes import DTYPES, array_dtype
from ckptool.tensors.selection import Region, Shape, region_shape, select_all
from ckptool.tensors.tiling import divide_rounding_up

if TYPE_CHECKING:
    from ckptool.tensors.dtypes import Array

_MIN_BLOCK_BYTES = 64 * 1024
"""A read of fewer stored bytes is a slice and no block of a job, and takes only what it needs."""


def word_bits(words: Operand) -> int:
    """Return the number of bits in one stored item."""
    return 8 * DTYPES[words.dtype].item_bytes


def unpack_integers(words: Operand, bits: int, *, count: int | None = None, offset: int = 0) -> Operand:
    """Return the unsigned codes along the last axis of `words`, plus `offset`, as float32.

    Each row holds `count` codes and then padding, or by default is full. The first code is in the lowest bits.
    """
    return _unpack([words], bits, count, offset=offset)


def unpack_floats(words: Operand, dtype: str) -> Operand:
    """Return the floats of 4, 6 or 8 bits along the last axis of `words` as float32. The first is the lowest."""
    bits = int(dtype.removeprefix("float")[0])
    return _unpack([words], bits, None, float_dtype=dtype)


def unpack_with_codebook(words: Operand, codebook: Operand, bits: int, *, count: int) -> Operand:
    """Return the item of `codebook` for each code along the last axis of `words`. The first is in the highest bits."""
    return _unpack([words, require_shape(codebook, (2**bits,))], bits, count, high_first=True)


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


def _unpack(operands: list[Operand], bits: int, count: int | None, **fields: object) -> Operand:
    words = operands[0]
    if count is None:
        count = divide_rounding_up(words.shape[-1] * word_bits(words), bits)
    expected = (*words.shape[:-1], divide_rounding_up(count * bits, word_bits(words)))
    if words.shape != expected:
        raise misfit_error(words, expected)
    return derive(UnpackedPiece, operands, (*words.shape[:-1], count), "float32", bits=bits, **fields)


class UnpackedPiece(DerivedPiece):
    """This piece decodes codes into a new array. A second operand is the codebook, which has the level of each code."""

    bits: int
    offset: int = 0
    """This is added to integer codes."""
    float_dtype: str | None = None
    """The codes are floats of this dtype, if it is given."""
    high_first: bool = False

    @property
    def alignment(self) -> Shape:
        codes_in_whole_words = lcm(self.bits, word_bits(self.operands[0])) // self.bits
        return (1,) * (len(self.shape) - 1) + (codes_in_whole_words,)

    def compute(self, box: Region) -> Array:
        from ckptool.kernels.unpacking import decode_bit_stream

        words = self.operands[0]
        columns = box[-1]
        first_word = columns.start * self.bits // word_bits(words)
        stop_word = divide_rounding_up(columns.stop * self.bits, word_bits(words))
        stored = words.read((*box[:-1], range(first_word, stop_word)))
        values = decode_bit_stream(stored, self.bits, self._read_levels(), high_first=self.high_first)
        return values[..., : len(columns)]

    def _read_levels(self) -> Array:
        """Return the float32 value of each code."""
        import numpy as np

        if len(self.operands) > 1:
            return self.operands[1].read().astype(np.float32)
        codes = np.arange(2**self.bits, dtype=np.uint8)
        if self.float_dtype:
            return codes.view(array_dtype(self.float_dtype)).astype(np.float32)
        return codes.astype(np.float32) + self.offset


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
