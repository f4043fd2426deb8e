"""Measure how two blocks of values, A and B, differ. Any difference is found, whatever their dtypes."""

from __future__ import annotations

import math
from functools import reduce

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from ckptool.kernels.moments import compute_l2_norm, is_exact_in_float32
from ckptool.kernels.norms import Norms, measure_norms, merge_norms
from ckptool.kernels.reordering import make_contiguous
from ckptool.tensors.dtypes import Array, widen_to_numpy

_CHUNK_VALUES = 256 * 1024
"""Only this many values are compared at a time, since their float64 copies take up to eight times their size."""
_MAX_SPARSE_SHARE = 1 / 16
"""If at most this share of two blocks differs, the differing values are picked out and compared alone."""
_BITS_BEYOND_FLOAT64 = 2**11 - 1
"""This masks the low 11 bits of a 64-bit integer. float64 holds the other 53 exactly."""


class Difference(Struct, frozen=True, gc=False):
    """This describes how some values of A differ from those of B. States save its fields by name."""

    changed: int = 0
    """This many values differ by more than the tolerances."""
    max_abs: float = 0.0
    """This is the largest difference. It is infinite where a NaN or an infinity meets another value."""
    where: int | None = None
    """This is the position, in C order, of the first largest difference."""
    distance: float = 0.0
    """This is the L2 norm of the differences."""
    norms: Norms | None = None
    """The norms of the two sides, if they are known."""
    magnitude: float = 0.0
    """This is the larger magnitude of the two values at `where`, which says how much rounding may have moved them."""

    def compute_cosine(self) -> float | None:
        """Return the cosine of the angle between A and B, or None if either is zero or they are infinitely apart."""
        norms = self.norms
        if norms is None or not (0 < norms.a < math.inf and 0 < norms.b < math.inf and self.distance < math.inf):
            return None
        if 2 * self.distance > min(norms.a, norms.b):
            return max(-1.0, min(1.0, norms.cosine))
        # Near 1, the law of cosines keeps the digits that the rounding of a dot product loses.
        norm_gap = min(abs(norms.a - norms.b), self.distance)
        return 1 - ((self.distance - norm_gap) / norms.a) * ((self.distance + norm_gap) / norms.b) / 2


def merge_differences(first: Difference, second: Difference) -> Difference:
    """Return the difference over two sets of values, given that of each."""
    largest = first
    if second.where is not None:
        is_earlier = first.where is None or second.where < first.where
        if second.max_abs > first.max_abs or (second.max_abs == first.max_abs and is_earlier):
            largest = second
    return Difference(
        changed=first.changed + second.changed,
        max_abs=largest.max_abs,
        where=largest.where,
        distance=math.hypot(first.distance, second.distance),
        norms=merge_norms(first.norms, second.norms) if first.norms and second.norms else None,
        magnitude=largest.magnitude,
    )


def compare_blocks(a: Array, b: Array, *, atol: float, rtol: float) -> Difference:
    """Compare two blocks of equal size, in C order.

    A value counts as changed if `|a - b| > atol + rtol * |b|`. A NaN equals a NaN.
    """
    if not a.size:
        return Difference(norms=Norms())
    a = make_contiguous(a).reshape(-1)
    b = make_contiguous(b).reshape(-1)
    if object in (a.dtype, b.dtype):
        return _compare_strings(a, b)
    with np.errstate(all="ignore"):
        can_compare_bytes = a.dtype == b.dtype and a.dtype.kind != "c"
        positions = _find_sparse_changes(a, b) if can_compare_bytes else None
        if positions is None:
            return _compare_all(a, b, atol=atol, rtol=rtol)
        if not positions.size:
            return Difference(norms=measure_norms(b, b))
        difference = _compare_all(a[positions], b[positions], atol=atol, rtol=rtol)
        where = None if difference.where is None else int(positions[difference.where])
        return replace(difference, where=where, norms=measure_norms(a, b))


def subtract_blocks(minuend: Array, subtrahend: Array) -> Array:
    """Return the differences of two blocks of one shape, in double precision. A NaN or an infinity cancels its like."""
    with np.errstate(all="ignore"):
        a, a_remainders = _round_to_float64(widen_to_numpy(minuend.reshape(-1)))
        b, b_remainders = _round_to_float64(widen_to_numpy(subtrahend.reshape(-1)))
        differences: Array = (a - b) + (a_remainders - b_remainders)
        differences[~np.isfinite(a) & equal_or_both_nan(a, b)] = 0.0
    return differences.reshape(minuend.shape)


def _compare_strings(a: Array, b: Array) -> Difference:
    """Compare two blocks of which at least one holds strings. No string equals a number."""
    is_unequal = a != b if a.dtype == b.dtype else np.ones(a.size, bool)
    if not is_unequal.any():
        return Difference(norms=Norms())
    return Difference(changed=int(is_unequal.sum()), where=int(is_unequal.argmax()), norms=Norms())


def _find_sparse_changes(a: Array, b: Array) -> Array | None:
    """Return the positions of the values that may differ, or None if there are many.

    The bytes are compared in words of up to eight, which is faster than comparing values. All the values in a word
    that differs are returned.
    """
    word_dtype = f"u{math.gcd(a.nbytes, 8)}"
    is_unequal = a.view(word_dtype) != b.view(word_dtype)
    unequal_count = np.count_nonzero(is_unequal)
    if unequal_count == 0:
        return np.empty(0, np.intp)
    if unequal_count > is_unequal.size * _MAX_SPARSE_SHARE:
        return None
    values_per_word = a.size // is_unequal.size
    word_starts = np.flatnonzero(is_unequal) * values_per_word
    positions: Array = (word_starts[:, None] + np.arange(values_per_word)).ravel()
    return positions


def _compare_all(a: Array, b: Array, *, atol: float, rtol: float) -> Difference:
    """Compare every value, a chunk at a time: in float32 where that is enough, and otherwise in float64."""
    may_use_float32 = not atol and not rtol and is_exact_in_float32(a) and is_exact_in_float32(b)
    differences = []
    for start in range(0, a.size, _CHUNK_VALUES):
        chunk_a = widen_to_numpy(a[start : start + _CHUNK_VALUES])
        chunk_b = widen_to_numpy(b[start : start + _CHUNK_VALUES])
        difference = _compare_in_float32(chunk_a, chunk_b, start) if may_use_float32 else None
        if difference is None:
            difference = _compare_in_float64(chunk_a, chunk_b, offset=start, atol=atol, rtol=rtol)
        differences.append(difference)
    return reduce(merge_differences, differences)


def _compare_in_float32(a: Array, b: Array, offset: int) -> Difference | None:
    """Compare without tolerances, or return None if a value or a difference is not finite.

    A difference is rounded in float32, but it is still zero only between equal values.
    """
    a = a.astype(np.float32, copy=False)
    b = b.astype(np.float32, copy=False)
    gaps = a - b
    np.abs(gaps, out=gaps)
    max_gap = float(gaps.max())
    if not math.isfinite(max_gap):
        return None
    if not max_gap:
        return Difference(norms=measure_norms(b, b))
    # Several differences may have been rounded to the largest, so those are computed again in float64.
    candidates = np.flatnonzero(gaps == max_gap)
    exact_gaps = np.abs(a[candidates].astype(np.float64) - b[candidates])
    position = int(candidates[exact_gaps.argmax()])
    return Difference(
        changed=int(np.count_nonzero(gaps.view(np.uint32))),  # NumPy counts integers faster than floats.
        max_abs=float(exact_gaps.max()),
        where=offset + position,
        distance=compute_l2_norm(gaps, max_magnitude=max_gap),
        norms=measure_norms(a, b),
        magnitude=float(max(abs(a[position]), abs(b[position]))),
    )


def _compare_in_float64(a: Array, b: Array, *, offset: int, atol: float, rtol: float) -> Difference:
    a, a_remainders = _round_to_float64(a)
    b, b_remainders = _round_to_float64(b)
    gaps = np.abs((a - b) + (a_remainders - b_remainders))
    b_magnitudes = np.abs(b)
    if not np.isfinite(gaps).all():
        # A NaN or an infinity is no distance from its like, and infinitely far from any other value.
        is_equal = equal_or_both_nan(a.real, b.real) & equal_or_both_nan(a.imag, b.imag)
        is_equal &= a_remainders == b_remainders
        gaps[np.isnan(gaps)] = np.inf
        gaps[is_equal] = 0.0
        b_magnitudes[~np.isfinite(b_magnitudes)] = 0.0
    position = int(gaps.argmax())
    max_gap = float(gaps[position])
    is_changed = (gaps > atol + rtol * b_magnitudes) | (gaps == np.inf)
    return Difference(
        changed=int(np.count_nonzero(is_changed)),
        max_abs=max_gap,
        where=offset + position if max_gap else None,
        distance=compute_l2_norm(gaps, max_magnitude=max_gap) if math.isfinite(max_gap) else math.inf,
        norms=measure_norms(a, b),
        magnitude=float(max(abs(a[position]), abs(b[position]))),
    )


def _round_to_float64(values: Array) -> tuple[Array, Array | float]:
    """Return the nearest float64 or complex128 values, and what that rounding took from 64-bit integers."""
    if values.dtype.kind == "c":
        return values.astype(np.complex128), 0.0
    if values.dtype.kind not in "iu" or values.itemsize < 8:
        return values.astype(np.float64), 0.0
    low_bits = values & _BITS_BEYOND_FLOAT64
    high_part = (values - low_bits).astype(np.float64)
    low_part = low_bits.astype(np.float64)
    nearest = high_part + low_part
    return nearest, high_part - nearest + low_part


def equal_or_both_nan(a: Array, b: Array) -> Array:
    """Return for each pair of values whether they count as equal, which two NaNs do."""
    is_equal: Array = (a == b) | (np.isnan(a) & np.isnan(b))
    return is_equal
