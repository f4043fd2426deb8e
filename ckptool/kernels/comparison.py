"""Measures how values of A and B differ. Any difference is found, whatever their dtypes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from ckptool.kernels.moments import Norms, compute_l2_norm, is_exact_in_float32, measure_norms, merge_norms
from ckptool.kernels.reordering import make_contiguous
from ckptool.tensors.dtypes import Array, widen_to_numpy

_BLOCK_VALUES_PER_STEP = 256 * 1024
"""Only this many values are compared at a time, since their float64 copies take up to eight times their size."""
_MAX_SPARSE_SHARE = 1 / 16
"""If at most this share of two blocks differs, the differing values are picked out and compared alone."""
_BITS_BEYOND_FLOAT64 = 2**11 - 1
"""A mask of the low 11 bits of a 64-bit integer. float64 holds the other 53 exactly."""

_CONCATENATED_VALUES_PER_STEP = 64 * 1024
"""Small tensors are compared this many values at a time, so that their copies stay in the processor's cache."""
_MIN_MAGNITUDE = 1e-140
_MAX_MAGNITUDE = 1e140
"""If a tensor's largest magnitude lies outside these bounds, its squares may vanish or overflow in float64."""
_MIN_INEXACT_INTEGER = 2**53
"""From this magnitude on, a float64 may be a rounded integer."""


_STRETCH_VALUES = 256
"""The longest block that llama.cpp quantizes with one scale. Its other lengths divide this."""
_MAX_ERROR_OF_UNDERFLOW = 2**-14
"""A block of values this small may become zeros, since its scale is a float16."""


class Stretches(Struct, frozen=True, gc=False):
    """How a quantized tensor departs from its source, in stretches of neighbouring values. States save its fields."""

    peak_norm: float
    """The norm that the source would have if each value were as large as the largest of its stretch."""
    worst_error: float
    """The largest root mean square error of a stretch, as a share of its largest value."""


class Difference(Struct, frozen=True, gc=False):
    """How some values of A differ from those of B. States save its fields by name."""

    changed: int = 0
    """The number of values that differ by more than the tolerances."""
    max_abs: float = 0.0
    """The largest difference. It is infinite where a NaN or an infinity meets another value."""
    where: int | None = None
    """The position, in C order, of the first largest difference."""
    distance: float = 0.0
    """The L2 norm of the differences."""
    norms: Norms | None = None
    """The norms of the two sides, if they are known."""
    magnitude: float = 0.0
    """The larger magnitude of the two values at `where`, which says how much rounding may have moved them."""
    stretches: Stretches | None = None
    """Set only on request, if a side is quantized."""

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
    stretches = None
    if first.stretches and second.stretches:
        stretches = Stretches(
            math.hypot(first.stretches.peak_norm, second.stretches.peak_norm),
            max(first.stretches.worst_error, second.stretches.worst_error),
        )
    return Difference(
        changed=first.changed + second.changed,
        max_abs=largest.max_abs,
        where=largest.where,
        distance=math.hypot(first.distance, second.distance),
        norms=merge_norms(first.norms, second.norms) if first.norms and second.norms else None,
        magnitude=largest.magnitude,
        stretches=stretches,
    )


# Two blocks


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


def measure_stretches(source: Array, quantized: Array, *, may_grow: bool = False) -> Stretches:
    """Measure the error of two blocks of equal size in each stretch, which sets it against the quantizer's step.

    `may_grow` is for GPTQ, which adds each error to the values still to come, and fits its levels to those sums.
    """
    source, quantized = (make_contiguous(values).reshape(-1) for values in (source, quantized))
    if not source.size or {source.dtype.kind, quantized.dtype.kind} & {"O", "c"}:
        return Stretches(0.0, 0.0)
    measures = []
    with np.errstate(all="ignore"):
        for start in range(0, source.size, _CONCATENATED_VALUES_PER_STEP):
            step = slice(start, start + _CONCATENATED_VALUES_PER_STEP)
            a, b = _cut_into_stretches(source[step]), _cut_into_stretches(quantized[step])
            gaps = a - b
            products = [np.einsum("ij,ij->i", *factors) for factors in ((gaps, gaps), (a, a), (gaps, a))]
            peaks = _find_peaks(a)
            measures.append((peaks, _find_peaks(b) if may_grow else peaks, *products))
        columns = np.nan_to_num(np.concatenate(measures, axis=1).astype(np.float64))
        peaks, grown_peaks, squared_errors, squared_norms, overlaps = columns
        errors = np.sqrt(squared_errors / _STRETCH_VALUES)
        # Small values may share their scale with larger ones nearby.
        floor = peaks.mean() / 2
        shares = errors / np.maximum(np.maximum(peaks, grown_peaks), floor)
        # Zeros would be as near. GPTQ's error can be that large too, but it does not lie along the values.
        is_lost = (squared_errors >= squared_norms) & (2 * np.abs(overlaps) >= squared_norms)
        shares[is_lost & (peaks > floor)] = math.inf
        worst_error = shares.max(initial=0.0, where=errors > _MAX_ERROR_OF_UNDERFLOW)
        mean_square = min(np.square(peaks).mean(), np.square(grown_peaks).mean())  # Lost outliers excuse no error.
        return Stretches(math.sqrt(mean_square * source.size), float(worst_error))


def _find_peaks(stretches: Array) -> Array:
    # The bits of magnitudes sort as they do, and NumPy finds the largest integer faster.
    peaks: Array = np.abs(stretches).view(np.int32).max(axis=1).view(np.float32)
    return peaks


def _cut_into_stretches(values: Array) -> Array:
    floats = widen_to_numpy(values).astype(np.float32, copy=False)
    if missing := -floats.size % _STRETCH_VALUES:
        floats = np.pad(floats, (0, missing))
    return floats.reshape(-1, _STRETCH_VALUES)


def subtract_blocks(minuend: Array, subtrahend: Array) -> Array:
    """Return the differences of two blocks of one shape, in double precision. A NaN or an infinity cancels its like."""
    with np.errstate(all="ignore"):
        a, a_remainders = _round_to_float64(widen_to_numpy(minuend.reshape(-1)))
        b, b_remainders = _round_to_float64(widen_to_numpy(subtrahend.reshape(-1)))
        differences: Array = (a - b) + (a_remainders - b_remainders)
        differences[~np.isfinite(a) & _equal_or_both_nan(a, b)] = 0.0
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
    for start in range(0, a.size, _BLOCK_VALUES_PER_STEP):
        chunk_a = widen_to_numpy(a[start : start + _BLOCK_VALUES_PER_STEP])
        chunk_b = widen_to_numpy(b[start : start + _BLOCK_VALUES_PER_STEP])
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
        is_equal = _equal_or_both_nan(a.real, b.real) & _equal_or_both_nan(a.imag, b.imag)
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


def _equal_or_both_nan(a: Array, b: Array) -> Array:
    """Return for each pair of values whether they count as equal, which two NaNs do."""
    is_equal: Array = (a == b) | (np.isnan(a) & np.isnan(b))
    return is_equal


# Many small tensors at once, whose values lie end to end in one flat array
#
# Calling NumPy for each would cost far more than the arithmetic. No tensor may be empty, or hold strings or complex
# numbers. A tensor's result does not depend on which others come with it.


def compare_concatenated(a: Array, b: Array, sizes: Sequence[int], *, atol: float, rtol: float) -> list[Difference]:
    """Return how each tensor of A differs from that of B, by the rules of `compare_blocks`."""
    differences = []
    tensors_per_step = max(1, _CONCATENATED_VALUES_PER_STEP // max(sizes))
    start = 0
    for first in range(0, len(sizes), tensors_per_step):
        step_sizes = sizes[first : first + tensors_per_step]
        stop = start + sum(step_sizes)
        differences += _compare_in_one_step(a[start:stop], b[start:stop], step_sizes, atol=atol, rtol=rtol)
        start = stop
    return differences


def _compare_in_one_step(a: Array, b: Array, sizes: Sequence[int], *, atol: float, rtol: float) -> list[Difference]:
    size_array = np.array(sizes)
    starts = size_array.cumsum() - size_array
    with np.errstate(all="ignore"):
        floats_a = widen_to_numpy(a).astype(np.float64)
        floats_b = widen_to_numpy(b).astype(np.float64)
        gaps = _find_gaps_and_clear_nonfinite(floats_a, floats_b)
        differences = _measure_differences(floats_a, floats_b, gaps, starts, size_array, atol=atol, rtol=rtol)
        # Only dtypes of eight bytes have values that float64 cannot hold, or whose squares it cannot.
        needs_care = np.zeros(len(sizes), bool)
        for stored, floats in ((a, floats_a), (b, floats_b)):
            if stored.itemsize == 8:
                max_magnitude = _MAX_MAGNITUDE if stored.dtype.kind == "f" else _MIN_INEXACT_INTEGER
                needs_care |= _find_extreme_tensors(np.abs(floats), starts, max_magnitude)
                needs_care |= _find_extreme_tensors(gaps, starts, _MAX_MAGNITUDE)
    for number in np.flatnonzero(needs_care).tolist():
        taken = slice(starts[number], starts[number] + sizes[number])
        differences[number] = compare_blocks(a[taken], b[taken], atol=atol, rtol=rtol)
    return differences


def _find_gaps_and_clear_nonfinite(a: Array, b: Array) -> Array:
    """Return `|a - b|`, and set each NaN and infinity of the two arrays to zero, as which it counts in their norms.

    Such a value is no distance from its like, and infinitely far from any other value.
    """
    gaps: Array = np.abs(a - b)
    if not np.isfinite(gaps).all():
        gaps[np.isnan(gaps)] = np.inf
        gaps[_equal_or_both_nan(a, b)] = 0.0
        a[~np.isfinite(a)] = 0.0
        b[~np.isfinite(b)] = 0.0
    return gaps


def _find_extreme_tensors(magnitudes: Array, starts: Array, max_magnitude: float) -> Array:
    """Return for each tensor whether its largest magnitude is tiny but not zero, or at least `max_magnitude`."""
    largest = np.maximum.reduceat(magnitudes, starts)
    is_extreme: Array = ((largest > 0) & (largest < _MIN_MAGNITUDE)) | (largest >= max_magnitude)
    return is_extreme


def _measure_differences(
    a: Array, b: Array, gaps: Array, starts: Array, sizes: Array, *, atol: float, rtol: float
) -> list[Difference]:
    """Return the difference of each tensor, given finite values in float64 and the gaps between them."""
    norms_b = np.sqrt(np.add.reduceat(b * b, starts))
    if not gaps.any():
        return [_describe_equal_tensors(norm) for norm in norms_b.tolist()]
    norms_a = np.sqrt(np.add.reduceat(a * a, starts))
    cosines = np.add.reduceat(a * b, starts) / norms_a / norms_b
    cosines[~np.isfinite(cosines)] = 0.0
    distances = np.sqrt(np.add.reduceat(gaps * gaps, starts))
    is_changed = (gaps > atol + rtol * np.abs(b)) | (gaps == np.inf) if atol or rtol else gaps > 0
    changed_counts = np.add.reduceat(is_changed, starts, dtype=np.intp)

    max_gaps = np.maximum.reduceat(gaps, starts)
    positions_of_maxima = np.flatnonzero(gaps == np.repeat(max_gaps, sizes))
    first_positions = positions_of_maxima[np.searchsorted(positions_of_maxima, starts)]
    magnitudes = np.maximum(np.abs(a[first_positions]), np.abs(b[first_positions]))

    # This loop runs once for each small tensor, so it passes the fields by position, which is faster.
    columns = [changed_counts, max_gaps, first_positions - starts, distances, norms_a, norms_b, cosines, magnitudes]
    differences = []
    for figures in zip(*[column.tolist() for column in columns], strict=True):
        changed, max_gap, where, distance, norm_a, norm_b, cosine, magnitude = figures
        if max_gap:
            differences.append(Difference(changed, max_gap, where, distance, Norms(norm_a, norm_b, cosine), magnitude))
        else:
            differences.append(_describe_equal_tensors(norm_b))
    return differences


def _describe_equal_tensors(norm: float) -> Difference:
    return Difference(norms=Norms(norm, norm, 1.0 if norm else 0.0))


# How alike the rows of two matrices are. Both hold finite float64 values.
