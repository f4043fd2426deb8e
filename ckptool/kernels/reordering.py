"""Copies values between arrays whose axes lie in memory in different orders, faster than NumPy does in one go."""

from collections.abc import Sequence
from itertools import cycle, product
from math import prod
from typing import Any

import numpy as np

from ckptool.tensors.dtypes import Array

_CACHE_LINE_BYTES = 64
_BOX_BYTES = 256 * 1024
"""A box of this size stays in the processor's cache while it is reordered."""
_MIN_VALUES_FOR_BOXES = 32 * 1024
_ROWS_WORTH_WORDS = range(16, 1025)


def make_contiguous(values: Array) -> Array:
    """Return the values in C order."""
    if values.flags.c_contiguous:
        return values
    result = np.empty(values.shape, values.dtype)
    copy_values(result, values)
    return result


def make_empty(shape: Sequence[int], dtype: np.dtype[Any], axes: Sequence[int]) -> Array:
    """Return a new array whose values lie in memory with the last of `axes` varying fastest."""
    stored = np.empty([shape[axis] for axis in axes], dtype)
    return stored.transpose([axes.index(axis) for axis in range(len(shape))])


def copy_values(target: Array, values: Array) -> None:
    """Do `target[...] = values` for arrays of one shape and dtype."""
    if values.dtype == object or values.itemsize not in (1, 2, 4, 8):
        target[...] = values
        return
    # As plain integers, the dtypes that NumPy does not know are copied as fast as its own.
    target = target.squeeze().view(f"u{values.itemsize}")
    values = values.squeeze().view(target.dtype)
    if values.size < _MIN_VALUES_FOR_BOXES or _list_fastest_axes(target)[0] == _list_fastest_axes(values)[0]:
        target[...] = values
    elif values.ndim == 2 and values.itemsize == values.strides[0] == 1 and len(values) in _ROWS_WORTH_WORDS:
        _transpose_bytes(target, values)
    else:
        _copy_in_boxes(target, values)


def _transpose_bytes(target: Array, values: Array) -> None:
    """Move four rows at a time as words, and then split those. NumPy takes as long to move a byte as a word."""
    stop = len(values) // 4 * 4
    target[stop:] = values[stop:]
    words = make_contiguous(values[:stop].T.view("<u4").T)
    for byte in range(4):
        target[byte:stop:4] = words >> 8 * byte if byte else words


def _list_fastest_axes(values: Array) -> list[int]:
    """Return the axes, from the one that varies fastest in memory to the slowest."""
    return sorted(range(values.ndim), key=lambda axis: abs(values.strides[axis]))


def _copy_in_boxes(target: Array, values: Array) -> None:
    """Copy one box at a time, first as it lies into a padded buffer, and from there in the target's order."""
    source_axes = _list_fastest_axes(values)
    box = _plan_box(values.shape, [_list_fastest_axes(target), source_axes], _BOX_BYTES // values.itemsize)
    buffer = _make_padded_buffer(box, source_axes, values)
    slices_by_axis = []
    for size, length in zip(values.shape, box, strict=True):
        slices_by_axis.append([slice(start, start + length) for start in range(0, size, length)])
    for index in product(*slices_by_axis):
        part = values[index]
        padded = buffer[tuple(map(slice, part.shape))]
        padded[...] = part
        target[index] = padded


def _plan_box(shape: Sequence[int], orders: Sequence[Sequence[int]], min_values: int) -> list[int]:
    """Return a box whose values make long runs in each order, by doubling it along the fastest axis of each in turn."""
    box = [1] * len(shape)
    turns = cycle(orders)
    while prod(box) < min(min_values, prod(shape)):
        axis = next(axis for axis in next(turns) if box[axis] < shape[axis])
        box[axis] = min(2 * box[axis], shape[axis])
    return box


def _make_padded_buffer(shape: Sequence[int], fastest_axes: Sequence[int], like: Array) -> Array:
    """Return an array of the dtype of `like`, none of whose strides is a large power of two.

    Values that lie so far apart compete for the same few lines of the cache, which makes a copy several times as slow.
    """
    strides = [0] * len(shape)
    nbytes = like.itemsize
    for axis in fastest_axes:
        if nbytes % (4 * _CACHE_LINE_BYTES) == 0:
            nbytes += _CACHE_LINE_BYTES
        strides[axis] = nbytes
        nbytes *= shape[axis]
    return np.ndarray(tuple(shape), like.dtype, np.empty(nbytes, np.uint8), strides=strides)
