"""Unpacks the codes of quantized weights, and applies the scales and zero points that blocks of them share."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from ckptool.kernels.casting import look_up
from ckptool.tensors.dtypes import Array
from ckptool.tensors.selection import Region, Shape

_MIN_BYTES_FOR_PAIRS = 128 * 1024
_MIN_VALUES_PER_RUN = 16 * 1024
"""With this many values under one row of factors, a call for each such row is cheaper than repeating it."""


def unpack_bit_stream(words: Array, bits: int, *, high_first: bool = False) -> Array:
    """Return a new array with a byte for each code of `bits` bits along the last axis of `words`, padding included.

    The codes fill each row's bytes from the lowest bit up, and may straddle bytes. With `high_first` they fill each
    byte from the top instead, which needs a width that divides 8.
    """
    data = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return data.copy()
    if bits == 4:
        pairs = data.astype("<u2")
        if high_first:
            pairs *= 0x1001  # This puts a copy of the low nibble at the top.
            pairs >>= 4
        else:
            pairs |= pairs << 4
            pairs &= 0x0F0F
        return pairs.view(np.uint8)
    mask = 2**bits - 1
    if 8 % bits == 0:
        shifts = np.arange(0, 8, bits, dtype=np.uint8)
        codes_of_byte = (np.arange(256, dtype=np.uint8)[:, None] >> (shifts[::-1] if high_first else shifts)) & mask
        return look_up(codes_of_byte, data.reshape(-1)).reshape(*words.shape[:-1], -1)

    # Eight codes take `bits` whole bytes. Those are widened to one 64-bit integer, and taken two at a time.
    if padding := -data.shape[-1] % bits:
        data = np.pad(data, [(0, 0)] * (data.ndim - 1) + [(0, padding)])
    octets = np.zeros((data.size // bits, 8), np.uint8)
    octets[:, :bits] = data.reshape(-1, bits)
    integers = octets.view("<i8").reshape(-1)
    pairs = np.empty((len(integers), 4), np.uint16)
    for position in range(4):
        pairs[:, position] = (integers >> (2 * bits * position)) & (4**bits - 1)
    codes: Array = (pairs & mask) | (pairs >> bits << 8)
    return codes.astype("<u2", copy=False).view(np.uint8).reshape(*words.shape[:-1], -1)


def decode_with_codebook(words: Array, bits: int, levels: Array) -> Array:
    """Return the float32 level of each code along the last axis of `words`. The first is in a byte's highest bits."""
    data = np.ascontiguousarray(words).view(np.uint8).reshape(-1)
    if len(data) >= _MIN_BYTES_FOR_PAIRS and len(data) % 2 == 0:
        data = data.view(np.uint16)
    table = _tabulate_levels(levels.astype(np.float32).tobytes(), bits, data.itemsize)
    return look_up(table, data).reshape(*words.shape[:-1], -1)


@lru_cache(maxsize=4)
def _tabulate_levels(levels: bytes, bits: int, index_bytes: int) -> Array:
    """Return the levels that each run of one or two bytes stands for. A model's weights share their codebooks."""
    every_index = np.arange(256**index_bytes, dtype=f"u{index_bytes}")[:, None]
    return np.frombuffer(levels, np.float32)[unpack_bit_stream(every_index, bits, high_first=True)]


def split_nibbles_into_rows(words: Array, order: Sequence[int]) -> Array:
    """Return a row of uint8 codes for each nibble of each row of `words`.

    `order` gives the nibble of each of those rows, counted from the lowest.
    """
    *leading, rows, columns = words.shape
    codes = np.empty((*leading, rows, len(order), columns), np.uint8)
    for byte in range(words.itemsize):
        plane = (words >> 8 * byte if byte else words).astype(np.uint8, copy=False)
        np.bitwise_and(plane, 15, out=codes[..., order.index(2 * byte), :])
        np.right_shift(plane, 4, out=codes[..., order.index(2 * byte + 1), :])
    return codes.reshape(*leading, -1, columns)


def can_subtract_as_bytes(codes: Array, zero_points: Array) -> bool:
    """Return whether both are integers of one byte, whose differences all fit int8."""
    if codes.dtype not in (np.int8, np.uint8) or zero_points.dtype not in (np.int8, np.uint8):
        return False
    return int(codes.min()) - int(zero_points.max()) >= -128 and int(codes.max()) - int(zero_points.min()) <= 127


def apply_to_blocks(operation: np.ufunc, values: Array, factors: Array, *, box: Region, block: Shape) -> None:
    """Combine each of `values`, in place, with the factor of its block.

    `values` is the part `box` of a tensor that is cut into blocks of the shape `block`. `factors` has an item for
    each block that the box touches.
    """
    columns = box[-1]
    width = block[-1]
    with np.errstate(all="ignore"):
        if values.ndim > 1 and min(block[-2], len(box[-2])) * len(columns) >= _MIN_VALUES_PER_RUN and block[-2] > 1:
            for axis in (*range(values.ndim - 2), values.ndim - 1):
                factors = _repeat_over_blocks(factors, axis, box[axis], block[axis])
            np.setbufsize(1024)  # NumPy would copy shorter rows than its buffer. `errstate` restores the size.
            for row, start in enumerate(range(-(box[-2].start % block[-2]), len(box[-2]), block[-2])):
                run = values[..., max(start, 0) : start + block[-2], :]
                operation(run, factors[..., row : row + 1, :], out=run)
            return
        for axis in range(values.ndim - 1):
            factors = _repeat_over_blocks(factors, axis, box[axis], block[axis])
        if width > 1 and columns.start % width == 0 and columns.stop % width == 0 and values.itemsize > 1:
            # Splitting an axis never copies, and it lets NumPy broadcast the factors. Bytes are faster repeated.
            values = values.reshape(*values.shape[:-1], -1, width)
            factors = factors[..., None]
        else:
            factors = _repeat_over_blocks(factors, values.ndim - 1, columns, width)
        operation(values, factors, out=values)


def _repeat_over_blocks(factors: Array, axis: int, indices: range, block_length: int) -> Array:
    """Return `factors` with an item along `axis` for each of `indices`, or with one that they all share."""
    if block_length == 1 or factors.shape[axis] == 1:
        return factors
    if indices.start % block_length == 0 and indices.stop % block_length == 0:
        return factors.repeat(block_length, axis)
    edges = np.arange(factors.shape[axis] + 1) * block_length - indices.start % block_length
    return factors.repeat(np.diff(edges.clip(0, len(indices))), axis)
