"""Adds the product of two thin matrices to a weight, with the same bits whatever part of the weight is asked for.

BLAS sums in an order that depends on the shapes that it is given. So every product here has the shape of one tile, and
the tiles lie on a grid that starts at the weight's corner. A tile is also too small for BLAS to start threads for it.
"""

from __future__ import annotations

from math import isqrt

import numkong
import numpy as np

from ckptool.kernels.casting import as_float32, copy_as_float32
from ckptool.tensors.dtypes import Array

_MAX_TILE_MULTIPLICATIONS = 2**18
"""OpenBLAS computes a product of up to this many multiplications on the thread that asks for it."""
_MAX_TILE_ROWS = 32
_MAX_TILE_COLUMNS = 256
_VALUES_PER_STEP = 128 * 1024
"""So many values are summed at a time, to stay in the processor's cache."""


def choose_tile(rank: int) -> tuple[int, int]:
    """Return the rows and columns of a tile. They are powers of two."""
    values = max(1, _MAX_TILE_MULTIPLICATIONS // rank)
    rows = min(_MAX_TILE_ROWS, _floor_to_power_of_two(isqrt(values)))
    return rows, min(_MAX_TILE_COLUMNS, _floor_to_power_of_two(values // rows))


def _floor_to_power_of_two(number: int) -> int:
    return 1 << (number.bit_length() - 1)


def tile_left(left: Array) -> Array:
    """Return a factor of shape [rows, rank] as float32 tiles of shape [count, 1, tile rows, rank]."""
    rank = left.shape[1]
    height, _ = choose_tile(rank)
    return _pad_rows(left, height).reshape(-1, 1, height, rank)


def tile_right(right: Array) -> Array:
    """Return a factor of shape [rank, columns] as float32 tiles of shape [count, rank, tile columns]."""
    rank = right.shape[0]
    _, width = choose_tile(rank)
    return np.ascontiguousarray(_pad_rows(right.T, width).reshape(-1, width, rank).transpose(0, 2, 1))


def _pad_rows(matrix: Array, multiple: int) -> Array:
    padded = np.zeros((len(matrix) + -len(matrix) % multiple, matrix.shape[1]), np.float32)
    with np.errstate(all="ignore"):
        padded[: len(matrix)] = matrix
    return padded


def add_product(weight: Array, left: Array, right: Array, *, scale: float, corner: tuple[int, int], out: Array) -> None:
    """Store `weight + scale * left @ right` in `out`. The sum is taken in float32, or in float64 for such a weight.

    The factors are tiled. Their product covers the weight, which begins at the row and column `corner` of it.
    """
    height, width = left.shape[2], right.shape[2]
    top, first_column = corner
    columns = slice(first_column, first_column + weight.shape[1])
    tiles_per_step = min(len(left), max(1, _VALUES_PER_STEP // (height * width * len(right))))
    buffer = np.empty((tiles_per_step, height, len(right), width), np.float32)
    with np.errstate(all="ignore"):
        for first_tile in range(0, len(left), tiles_per_step):
            tiles = left[first_tile : first_tile + tiles_per_step]
            product = buffer[: len(tiles)]
            np.matmul(tiles, right, out=product.transpose(0, 2, 1, 3))
            product *= np.float32(scale)
            step_start = first_tile * height - top
            start, stop = max(0, step_start), min(len(weight), step_start + len(tiles) * height)
            update = product.reshape(len(tiles) * height, -1)[start - step_start : stop - step_start, columns]
            _store_sum(weight[start:stop], update, out[start:stop])


def add_matrix(weight: Array, matrix: Array, *, scale: float, out: Array) -> None:
    """Store `weight + scale * matrix` in `out`, summed as `add_product` does. The matrix is float32."""
    rows_per_step = max(1, _VALUES_PER_STEP // weight.shape[1])
    with np.errstate(all="ignore"):
        for start in range(0, len(weight), rows_per_step):
            rows = slice(start, start + rows_per_step)
            _store_sum(weight[rows], matrix[rows] * np.float32(scale), out[rows])


def _store_sum(weight: Array, update: Array, out: Array) -> None:
    """Store `weight + update` in `out`. This may overwrite `update`."""
    if weight.dtype == np.float64:
        update = update.astype(np.float64)
    update += _widen_float16(weight)
    out[...] = _narrow_float16(update, out.dtype)


def _widen_float16(values: Array) -> Array:
    """Return float16 values as float32, and any others as they are. NumPy converts float16 ten times as slowly."""
    if values.dtype != np.float16:
        return values
    return copy_as_float32(values)


def _narrow_float16(values: Array, dtype: np.dtype[np.generic]) -> Array:
    """Return float32 values as float16 if that is `dtype`. NumKong is not used for bfloat16, where it loses NaNs."""
    if dtype != np.float16:
        return values
    return np.asarray(numkong.astype(values, "float16"))


def add_scaled(values: Array, update: Array, scale: float) -> Array:
    """Return `values + scale * update` in the dtype of `values`. The sum is taken in float32 at the least."""
    with np.errstate(all="ignore"):
        total = np.asarray(_widen_float16(values) + as_float32(update) * np.float32(scale))
        return _narrow_float16(total, values.dtype).astype(values.dtype, copy=False)


def multiply(first: Array, second: Array, out: Array | None = None) -> Array:
    """Return the products of the values, as float32. The arrays broadcast."""
    with np.errstate(all="ignore"):
        product: Array = np.multiply(as_float32(first), as_float32(second), out=out)
    return product


def contract_core(core: Array, factor: Array) -> Array:
    """Return a Tucker core [rank, inner, kernel] times a factor [inner, channels], as [rank, channels, kernel].

    The terms are added one by one, so that no value depends on how many channels are asked for.
    """
    total = np.zeros((core.shape[0], core.shape[2], factor.shape[1]), np.float32)
    with np.errstate(all="ignore"):
        for inner, row in enumerate(factor):
            total += multiply(core[:, inner, :, None], row)
    return total.transpose(0, 2, 1)


def interpolate(start: Array, end: Array, share: float) -> Array:
    """Return `start + share * (end - start)` in the dtype of `start`."""
    with np.errstate(all="ignore"):
        return add_scaled(start, end - _widen_float16(start), share)


def sum_squares(matrix: Array, axis: int) -> Array:
    """Return the sums of squares along one axis, as float64. A row's sum does not depend on the other rows."""
    with np.errstate(all="ignore"):
        sums: Array = np.square(matrix).sum(axis=axis)
    return sums.astype(np.float64)


def rescale(
    matrix: Array, magnitudes: Array, squared_norms: Array, epsilon: float, dtype: np.dtype[np.generic]
) -> Array:
    """Return `matrix * magnitudes / (norms + epsilon)` as `dtype`, overwriting `matrix`. The vectors broadcast."""
    with np.errstate(all="ignore"):
        norms = np.where(np.isinf(squared_norms), np.nan, np.sqrt(squared_norms))  # Zeros would hide the overflow.
        matrix *= magnitudes.astype(matrix.dtype) / (norms + epsilon).astype(matrix.dtype)
        return _narrow_float16(matrix, dtype).astype(dtype, copy=False)
