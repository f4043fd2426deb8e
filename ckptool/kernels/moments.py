"""Computes the mean, standard deviation and L2 norms of many values, at the speed of vector dot products."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import ml_dtypes
import numkong
import numpy as np
from msgspec import Struct

from ckptool.kernels.casting import as_float32, copy_as_floats
from ckptool.tensors.dtypes import Array, widen_to_numpy

_ROW_VALUES = 512
"""Without vector instructions, rows of twice this length would put a standard deviation off by more than 1e-5."""
_NUMKONG_NAMES: dict[type, Any] = {
    np.float16: "float16",
    ml_dtypes.bfloat16: "bfloat16",
    ml_dtypes.float8_e5m2: "float8_e5m2",
    ml_dtypes.float8_e4m3fn: "float8_e4m3",
    np.int8: "int8",
    np.uint8: "uint8",
}

_MAX_PASSES = 3
_VALUES_PER_CONVERSION = 256 * 1024
"""Only this many values are converted at a time, so that the copy stays in the processor's cache."""

_DIRECT_TYPES = (np.float64, np.float32, np.float16, ml_dtypes.bfloat16)
"""The dtypes that are multiplied as they are stored, and whose NaNs and infinities show in the result."""
_MIN_MEAN_SQUARE = 1e-28
_MAX_SUM_OF_SQUARES = 1e36
"""Beyond these two limits, products may have vanished or overflowed in float32."""


class Moments(Struct, frozen=True, gc=False):
    """The mean and the standard deviation of some values. Renaming a field breaks saved states.

    The mean is `pivot + offset`. Kept apart, the two lose no digits when the mean is far larger than `std`.
    """

    pivot: float
    offset: float
    std: float


class Norms(Struct, frozen=True, gc=False):
    """The L2 norms of some values of A and of B, and their cosine. States save its fields by name."""

    a: float = 0.0
    b: float = 0.0
    cosine: float = 0.0
    """0 if either norm is. It stands in for the dot product, which could overflow."""


# The moments of one array


def compute_moments(values: Array, low: float, high: float) -> Moments:
    """Return the moments of a flat, contiguous array of finite values, whose extremes are `low` and `high`.

    A variance from the sums of the values and of their squares is inaccurate if the mean is far from zero. So a *pivot*
    near the mean is subtracted from each value first. If the mean turns out to lie more than one standard deviation
    from the pivot, the pivot moves to the mean and the sums are taken again. That keeps the relative error near 1e-6
    for any data.
    """
    if float(low) == float(high):
        return Moments(pivot=float(low), offset=0.0, std=0.0)
    scale = _choose_scale(values, max_magnitude=max(abs(low), abs(high)))
    # The pivot is rounded to the dtype in which it is subtracted, so that adding it back is exact.
    working_dtype = _choose_working_dtype(values)
    # Values of one sign are sure to need a pivot if they lie farther from zero than half of their spread.
    is_far_from_zero = abs(high - low) < 2 * min(abs(low), abs(high)) and low * high > 0
    pivot = float(working_dtype(low * scale)) if is_far_from_zero else 0.0
    for pass_number in range(1, _MAX_PASSES + 1):
        total, total_of_squares = _sum_deviations(values, scale=scale, pivot=pivot)
        offset = total / values.size
        variance = total_of_squares / values.size - offset * offset
        if offset * offset <= variance or pass_number == _MAX_PASSES:
            break
        pivot = float(working_dtype(pivot + offset))
    return Moments(pivot=pivot / scale, offset=offset / scale, std=math.sqrt(max(variance, 0.0)) / scale)


def merge_moments(a: Moments, a_count: int, b: Moments, b_count: int) -> Moments:
    """Return the moments of two sets of values together, given the moments and the size of each.

    No square is formed, so that nothing overflows or vanishes at the ends of float64's range.
    """
    a_share = a_count / (a_count + b_count)
    b_share = b_count / (a_count + b_count)
    # Near the ends of the range, the distance between the means would overflow unless all is halved first.
    is_huge = max(abs(a.pivot), abs(b.pivot), abs(a.offset), abs(b.offset)) > 1e300
    scale = 0.5 if is_huge else 1.0
    scaled_distance = (b.pivot * scale - a.pivot * scale) + (b.offset * scale - a.offset * scale)
    std_of_means = math.sqrt(a_share * b_share) * scaled_distance / scale
    std = math.hypot(math.sqrt(a_share) * a.std, math.sqrt(b_share) * b.std, std_of_means)
    scaled_offset = a.offset * scale + scaled_distance * b_share
    if is_huge:
        return Moments(pivot=(a.pivot * scale + scaled_offset) / scale, offset=0.0, std=std)
    return Moments(pivot=a.pivot, offset=scaled_offset, std=std)


def compute_l2_norm(values: Array, max_magnitude: float) -> float:
    """Return the L2 norm of a flat, contiguous array of finite values, whose largest magnitude is given."""
    if not max_magnitude:
        return 0.0
    scale = _choose_scale(values, max_magnitude)
    _, total_of_squares = _sum_deviations(values, scale=scale, pivot=0.0)
    return math.sqrt(total_of_squares) / scale


def derive_l2_norm(count: int, mean: float, std: float) -> float:
    """Return the L2 norm of `count` values from their mean and population standard deviation, forming no square."""
    return math.sqrt(count) * math.hypot(mean, std)


def is_exact_in_float32(values: Array) -> bool:
    """Return whether float32 holds every value of the array's dtype exactly."""
    return values.itemsize <= 2 or values.dtype == np.float32


def _choose_working_dtype(values: Array) -> type[np.floating[Any]]:
    return np.float32 if is_exact_in_float32(values) else np.float64


def _choose_scale(values: Array, max_magnitude: float) -> float:
    """Return a power of two by which to multiply the values, so that their squares neither overflow nor vanish."""
    # These lie a little inside the range of exponents of float32 and of float64.
    max_exponent = 120 if is_exact_in_float32(values) else 1000
    _, exponent = math.frexp(max_magnitude)
    # Squaring doubles an exponent. The rest of the range is room for sums, and for values far below the largest.
    lowest_safe_exponent = -max_exponent // 4
    highest_safe_exponent = max_exponent // 3
    if lowest_safe_exponent < exponent < highest_safe_exponent:
        return 1.0
    clamped_exponent = max(-max_exponent, min(max_exponent, exponent))
    return 2.0**-clamped_exponent


def _sum_deviations(values: Array, *, scale: float, pivot: float) -> tuple[float, float]:
    """Return the sum of `values * scale - pivot`, and the sum of its squares."""
    if scale == 1.0 and pivot == 0.0 and _can_multiply_as_stored(values):
        return sum_values_and_squares(values)
    total = 0.0
    total_of_squares = 0.0
    for start in range(0, values.size, _VALUES_PER_CONVERSION):
        deviations = copy_as_floats(values[start : start + _VALUES_PER_CONVERSION], _choose_working_dtype(values))
        if scale != 1.0:
            deviations *= scale
        deviations -= pivot
        chunk_total, chunk_total_of_squares = sum_values_and_squares(deviations)
        total += chunk_total
        total_of_squares += chunk_total_of_squares
    return total, total_of_squares


# The norms of two arrays, and the cosine between them


def measure_norms(a: Array, b: Array) -> Norms:
    """Return the norms of two flat, contiguous arrays of equal size, in which a NaN or an infinity counts as zero.

    If `a is b`, that takes a third of the work.
    """
    if a.dtype == b.dtype and a.dtype.type in _DIRECT_TYPES and (norms := _measure_as_stored(a, b)):
        return norms
    may_use_float32 = is_exact_in_float32(a) and is_exact_in_float32(b)
    total = Norms()
    for start in range(0, a.size, _VALUES_PER_CONVERSION):
        chunk_a = a[start : start + _VALUES_PER_CONVERSION]
        chunk_b = b[start : start + _VALUES_PER_CONVERSION]
        norms = None
        if may_use_float32:
            floats_a = as_float32(chunk_a)
            norms = _measure_as_stored(floats_a, floats_a if a is b else as_float32(chunk_b))
        total = merge_norms(total, norms or _measure_with_scaling(chunk_a, chunk_b))
    return total


def merge_norms(first: Norms, second: Norms) -> Norms:
    """Return the norms of two sets of values together, given those of each."""
    a = math.hypot(first.a, second.a)
    b = math.hypot(first.b, second.b)
    if not (0 < a < math.inf and 0 < b < math.inf):
        return Norms(a, b)
    cosine = sum(part.cosine * (part.a / a) * (part.b / b) for part in (first, second))
    return Norms(a, b, cosine)


def _measure_as_stored(a: Array, b: Array) -> Norms | None:
    """Measure two arrays of one float dtype, or return None if their values are too large, too small or not finite."""
    with np.errstate(all="ignore"):
        square_a = _sum_products(a, a)
        square_b = square_a if a is b else _sum_products(b, b)
    for values, square in ((a, square_a), (b, square_b)):
        is_in_range = values.size * _MIN_MEAN_SQUARE < square < _MAX_SUM_OF_SQUARES
        if not is_in_range and (square != 0 or values.view(np.uint8).any()):
            return None
    norm_a = math.sqrt(square_a)
    norm_b = math.sqrt(square_b)
    if not norm_a or not norm_b:
        return Norms(norm_a, norm_b)
    return Norms(norm_a, norm_b, cosine=1.0 if a is b else _sum_products(a, b) / norm_a / norm_b)


def _measure_with_scaling(a: Array, b: Array) -> Norms:
    scaled_a, scale_a = _divide_by_largest(a)
    scaled_b, scale_b = _divide_by_largest(b)
    norm_a = math.sqrt(np.vdot(scaled_a, scaled_a).real)
    norm_b = math.sqrt(np.vdot(scaled_b, scaled_b).real)
    cosine = float(np.vdot(scaled_a, scaled_b).real) / norm_a / norm_b if norm_a and norm_b else 0.0
    return Norms(norm_a * scale_a, norm_b * scale_b, cosine)


def _divide_by_largest(values: Array) -> tuple[Array, float]:
    """Return the finite values over their largest magnitude, in double precision, and that magnitude."""
    scaled = widen_to_numpy(values).astype(np.complex128 if values.dtype.kind == "c" else np.float64)
    scaled[~np.isfinite(scaled)] = 0
    parts = scaled.view(np.float64)
    largest = float(np.abs(parts).max())
    if largest:
        parts /= largest
    return scaled, largest


# Dot products, in the dtype in which the values are stored
#
# The products are summed in short rows, so that rounding errors cannot build up, and the sums of the rows are added in
# float64. NumPy multiplies float32 and float64 with vector instructions. For the narrower dtypes it would convert one
# value at a time, so NumKong multiplies those.


def _can_multiply_as_stored(values: Array) -> bool:
    """Return whether the sums below take the array's dtype."""
    return values.dtype.type in (np.float32, np.float64) or values.dtype.type in _NUMKONG_NAMES


def _sum_products(a: Array, b: Array) -> float:
    """Return the dot product of two flat, contiguous arrays of one dtype and size."""
    rows_a, rest_a = _split_into_rows(a)
    rows_b, rest_b = (rows_a, rest_a) if a is b else _split_into_rows(b)
    total = _sum_row_products(rows_a, rows_b)
    if rest_a.size:
        total += float(np.dot(rest_a.astype(np.float64), rest_b.astype(np.float64)))
    return total


def sum_values_and_squares(values: Array) -> tuple[float, float]:
    """Return the sum of a flat, contiguous array, and the sum of its squares."""
    rows, rest = _split_into_rows(values)
    total = _sum_row_products(rows, _make_row_of_ones(values.dtype))
    total_of_squares = _sum_row_products(rows, rows)
    if rest.size:
        rest = rest.astype(np.float64)
        total += float(rest.sum())
        total_of_squares += float(np.dot(rest, rest))
    return total, total_of_squares


def _split_into_rows(values: Array) -> tuple[Array, Array]:
    """Return as many whole rows as the values fill, and the values that are left over."""
    if not values.flags.aligned:  # NumKong refuses such a buffer.
        values = values.copy()
    rows_stop = values.size - values.size % _ROW_VALUES
    return values[:rows_stop].reshape(-1, _ROW_VALUES), values[rows_stop:]


def _sum_row_products(rows_a: Array, rows_b: Array) -> float:
    """Return the sum of the dot products of each pair of rows. `rows_b` may be one row, which serves for all."""
    if not rows_a.size:
        return 0.0
    return float(np.add.reduce(multiply_rows(rows_a, rows_b), dtype=np.float64))


def multiply_rows(rows_a: Array, rows_b: Array) -> Array:
    """Return the dot product of each pair of aligned, contiguous rows, to the precision of float32 or better."""
    numkong_name = _NUMKONG_NAMES.get(rows_a.dtype.type)
    if numkong_name is None:
        return np.asarray(np.vecdot(rows_a, rows_b))
    # NumKong is given the bits, since Python's buffers have no names for most of these dtypes.
    bits = np.uint8 if rows_a.itemsize == 1 else np.uint16
    return np.asarray(numkong.dot(rows_a.view(bits), rows_b.view(bits), numkong_name)).reshape(-1)


@cache
def _make_row_of_ones(dtype: np.dtype[Any]) -> Array:
    """Return the row whose dot product with any other is that row's sum."""
    return np.ones((1, _ROW_VALUES), dtype)
