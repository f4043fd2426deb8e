"""Unpacks the codes of quantized weights, and applies the scales and zero points that blocks of them share."""

from collections.abc import Sequence

import numkong
import numpy as np

from ckptool.kernels.casting import cast_byte_floats, look_up
from ckptool.tensors.dtypes import DTYPES, Array, array_dtype
from ckptool.tensors.selection import Region, Shape

_E4M3 = array_dtype("float8_e4m3fn")


def copy_as_float32(values: Array) -> Array:
    """Return `values` as a new float32 array in C order."""
    if values.dtype == _E4M3:  # numkong has vector instructions for the commonest codes.
        result = np.empty(values.shape, np.float32)
        numkong.astype(np.ascontiguousarray(values), "float32", out=result)
        return result
    if values.itemsize == 1 and DTYPES[values.dtype.name].kind == "float":
        return cast_byte_floats(values, "float32")
    return values.astype(np.float32, order="C")


def decode_bit_stream(words: Array, bits: int, levels: Array, *, high_first: bool = False) -> Array:
    """Return the level of each code of `bits` bits along the last axis of `words`. Padding is decoded too.

    The codes fill each row's bytes from the lowest bit up, and may straddle bytes. With `high_first` they fill each
    byte from the top instead, which needs a width that divides 8.
    """
    data = np.ascontiguousarray(words).view(np.uint8)
    mask = 2**bits - 1
    if 8 % bits == 0:
        shifts = np.arange(0, 8, bits)
        if high_first:
            shifts = shifts[::-1]
        levels_of_byte = levels[(np.arange(256)[:, None] >> shifts) & mask]
        return look_up(levels_of_byte, data.reshape(-1)).reshape(*words.shape[:-1], -1)

    # Eight codes take `bits` whole bytes. Those are widened to one 64-bit integer, and looked up two at a time.
    if padding := -data.shape[-1] % bits:
        data = np.pad(data, [(0, 0)] * (data.ndim - 1) + [(0, padding)])
    octets = np.zeros((data.size // bits, 8), np.uint8)
    octets[:, :bits] = data.reshape(-1, bits)
    integers = octets.view("<i8").reshape(-1)
    pairs = np.empty((len(integers), 4), np.uint16)
    for position in range(4):
        pairs[:, position] = (integers >> (2 * bits * position)) & (4**bits - 1)
    levels_of_pair = levels[(np.arange(4**bits)[:, None] >> np.array([0, bits])) & mask]
    return look_up(levels_of_pair, pairs.reshape(-1)).reshape(*words.shape[:-1], -1)


def split_nibbles_into_rows(words: Array, order: Sequence[int]) -> Array:
    """Return a row of uint8 codes for each nibble of each row of `words`.

    `order` gives the nibble of each of those rows, counted from the lowest.
    """
    *leading, rows, columns = words.shape
    data = np.ascontiguousarray(words).view(np.uint8).reshape(*words.shape, words.itemsize)
    codes = np.empty((*leading, rows, len(order), columns), np.uint8)
    for byte in range(words.itemsize):
        plane = np.ascontiguousarray(data[..., byte])
        np.bitwise_and(plane, 15, out=codes[..., order.index(2 * byte), :])
        np.right_shift(plane, 4, out=codes[..., order.index(2 * byte + 1), :])
    return codes.reshape(*leading, -1, columns)


def apply_to_blocks(operation: np.ufunc, values: Array, factors: Array, *, box: Region, block: Shape) -> None:
    """Combine each of `values`, in place, with the factor of its block.

    `values` is the part `box` of a tensor that is cut into blocks of the shape `block`. `factors` has an item for
    each block that the box touches.
    """
    for axis in range(values.ndim - 1):
        factors = _repeat_over_blocks(factors, axis, box[axis], block[axis])
    columns = box[-1]
    width = block[-1]
    if width > 1 and columns.start % width == 0 and columns.stop % width == 0:
        # Splitting an axis never copies, and it lets NumPy broadcast the factors.
        values = values.reshape(*values.shape[:-1], -1, width)
        factors = factors[..., None]
    else:
        factors = _repeat_over_blocks(factors, values.ndim - 1, columns, width)
    with np.errstate(all="ignore"):
        operation(values, factors, out=values)


def _repeat_over_blocks(factors: Array, axis: int, indices: range, block_length: int) -> Array:
    """Return `factors` with an item along `axis` for each of `indices`, or with one that they all share."""
    if block_length == 1 or factors.shape[axis] == 1:
        return factors
    blocks = np.arange(indices.start, indices.stop) // block_length
    return np.take(factors, blocks - int(blocks[0]), axis=axis)
