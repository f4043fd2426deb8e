"""Summarises blocks of values by their extremes, moments and counts of special values, and merges those.

A large block is summarised alone. Small blocks of one dtype and size are stacked as the rows of a matrix and summarised
together, since the cost of calling NumPy for each would far exceed that of the arithmetic.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.lib.stride_tricks import sliding_window_view

from ckptool.kernels.moments import (
    Moments,
    compute_l2_norm,
    compute_moments,
    derive_l2_norm,
    merge_moments,
)
from ckptool.tensors.dtypes import DTYPES, Array, widen_to_numpy
from ckptool.tensors.selection import Region, Selection, Shape, select_all, unravel

_SIGNED_AND_UNSIGNED = {1: (np.int8, np.uint8), 2: (np.int16, np.uint16), 4: (np.int32, np.uint32)}
"""The two integer dtypes of each size in bytes."""
_SEGMENT_VALUES = 16 * 1024
"""Minima are taken for each segment of this length, which costs no more and tells where to look for zeros."""

_FLOATS_NARROWER_THAN_A_BYTE = ("float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn")
"""The sign of these is not the top bit of their byte, so their extremes cannot be found from their bits."""
_MIN_STACKED_STD = 1e-140
_MAX_STACKED_STD = 1e140
"""Outside these bounds the squares of a stacked row may have vanished or overflowed, so it is summarised alone."""


class PlacedBlock(Struct, gc=False):
    """A block of values, with its place in the selection that it is part of."""

    values: Any
    """An array, or None if the values cannot be decoded."""
    region: Region
    selection: Selection


class Magnitudes(Struct, frozen=True, gc=False):
    """The L2 norm and the largest modulus of some complex numbers. States save its fields by name."""

    l2: float = 0.0
    abs_max: float | None = None


class Summary(Struct, frozen=True, gc=False):
    """The statistics of some values. States save its fields by name."""

    finite: int = 0
    """The number of values that `min`, `max` and `moments` cover."""
    min: int | float | None = None
    max: int | float | None = None
    moments: Moments | None = None
    zeros: int = 0
    nan: int = 0
    inf: int = 0
    first_nonfinite: int | None = None
    """The position of the first NaN or infinity in the selection, in C order."""
    magnitudes: Magnitudes | None = None
    """The figures of the finite complex values. It is None for other dtypes, and if it is unknown for any part."""

    @property
    def mean(self) -> float | None:
        """The mean of the finite values, or None if there are none."""
        return self.moments.pivot + self.moments.offset if self.moments else None

    @property
    def std(self) -> float | None:
        """The population standard deviation of the finite values, or None if there are none."""
        return self.moments.std if self.moments else None

    @property
    def l2_norm(self) -> float:
        """The L2 norm of the finite values."""
        if self.moments:
            return derive_l2_norm(self.finite, self.moments.pivot + self.moments.offset, self.moments.std)
        return self.magnitudes.l2 if self.magnitudes else 0.0

    @property
    def abs_max(self) -> int | float | None:
        """The largest magnitude among the finite values, or None if there are none."""
        if self.min is None or self.max is None:
            return self.magnitudes.abs_max if self.magnitudes else None
        return max(abs(self.min), abs(self.max))


class Extremes(NamedTuple):
    """The smallest and the largest of some finite values, and how many of the values are zero."""

    low: float
    high: float
    zeros: int


# Summaries


def summarise_blocks(blocks: Sequence[PlacedBlock], max_stacked_values: int) -> list[Summary]:
    """Return a summary of each block. Those with at most `max_stacked_values` values are summarised together.

    A block's summary does not depend on which others come with it.
    """
    numbers_by_dtype_and_size: dict[tuple[Any, int], list[int]] = defaultdict(list)
    for number, block in enumerate(blocks):
        values = block.values
        # Strings ("O") and complex numbers ("c") have no order, and are not stacked.
        if values is not None and 0 < values.size <= max_stacked_values and values.dtype.kind not in "Oc":
            numbers_by_dtype_and_size[values.dtype, values.size].append(number)
    summaries: list[Summary | None] = [None] * len(blocks)
    with np.errstate(all="ignore"):
        for (_, size), numbers in numbers_by_dtype_and_size.items():
            rows = np.concatenate([blocks[number].values for number in numbers], axis=None).reshape(-1, size)
            for number, summary in zip(numbers, _summarise_rows(rows), strict=True):
                summaries[number] = summary
        return [
            _summarise_block(block) if summary is None else summary
            for summary, block in zip(summaries, blocks, strict=True)
        ]


def summarise_concatenated(values: Array, shapes: Sequence[Shape]) -> list[Summary]:
    """Return what `summarise_blocks` would for each of some small tensors, which lie end to end in `values`."""
    sizes = np.array([math.prod(shape) for shape in shapes])
    starts = sizes.cumsum() - sizes

    def summarise_alone(number: int) -> Summary:
        shape = shapes[number]
        tensor_values = values[starts[number] : starts[number] + sizes[number]].reshape(shape)
        selection = select_all(shape)
        return _summarise_block(PlacedBlock(tensor_values, selection.region, selection))

    summaries: list[Summary | None] = [None] * len(shapes)
    with np.errstate(all="ignore"):
        for size in set(sizes.tolist()):
            numbers = np.flatnonzero(sizes == size)
            rows = sliding_window_view(values, size)[starts[numbers]]
            for number, summary in zip(numbers.tolist(), _summarise_rows(rows), strict=True):
                summaries[number] = summary
        return [summarise_alone(number) if summary is None else summary for number, summary in enumerate(summaries)]


def merge_summaries(a: Summary, b: Summary) -> Summary:
    """Return the summary of two parts of a selection together, given that of each."""
    if a.moments and b.moments:
        assert a.min is not None and a.max is not None and b.min is not None and b.max is not None
        of_finite_values = Summary(
            finite=a.finite + b.finite,
            min=min(a.min, b.min),
            max=max(a.max, b.max),
            moments=merge_moments(a.moments, a.finite, b.moments, b.finite),
        )
    else:
        of_finite_values = a if a.moments else b
    nonfinite_positions = [part.first_nonfinite for part in (a, b) if part.first_nonfinite is not None]
    return replace(
        of_finite_values,
        zeros=a.zeros + b.zeros,
        nan=a.nan + b.nan,
        inf=a.inf + b.inf,
        first_nonfinite=min(nonfinite_positions, default=None),
        magnitudes=_merge_magnitudes(a.magnitudes, b.magnitudes),
    )


def _merge_magnitudes(a: Magnitudes | None, b: Magnitudes | None) -> Magnitudes | None:
    if a is None or b is None:
        return None
    maxima = [part.abs_max for part in (a, b) if part.abs_max is not None]
    return Magnitudes(l2=math.hypot(a.l2, b.l2), abs_max=max(maxima, default=None))


def _summarise_rows(rows: Array) -> list[Summary | None]:
    """Summarise each row of a matrix, by two passes in float64.

    A row gets None if it must be summarised alone, since some of its values are not finite, or are huge or tiny.
    """
    rows = widen_to_numpy(rows)
    if rows.dtype == np.bool_:
        rows = rows.astype(np.uint8)
    size = rows.shape[1]
    deviations = rows.astype(np.float64)
    pivots = deviations.sum(axis=1) / size
    deviations -= pivots[:, None]
    offsets = deviations.sum(axis=1) / size
    stds = np.sqrt((deviations * deviations).sum(axis=1) / size - offsets * offsets)
    zero_counts = size - np.count_nonzero(rows, axis=1)
    columns = [rows.min(axis=1), rows.max(axis=1), pivots, offsets, stds, zero_counts]

    # This loop runs once for each small tensor, so it passes the fields by position, which is faster.
    summaries: list[Summary | None] = []
    for low, high, pivot, offset, std, zeros in zip(*[column.tolist() for column in columns], strict=True):
        if low < high and _MIN_STACKED_STD < std < _MAX_STACKED_STD:
            summaries.append(Summary(size, low, high, Moments(pivot, offset, std), zeros))
        elif low == high and math.isfinite(low):
            summaries.append(Summary(size, low, high, Moments(float(low), 0.0, 0.0), zeros))
        else:
            summaries.append(None)
    return summaries


def _summarise_block(block: PlacedBlock) -> Summary:
    """Summarise one block of any dtype and any values."""
    values = block.values
    if values is None or values.dtype == object or not values.size:
        return Summary()
    is_complex = values.dtype.kind == "c"
    if not is_complex:
        summary = _summarise_if_finite(values.ravel("K"))
        if summary is not None:
            return summary

    values = widen_to_numpy(values)
    if values.dtype == np.float16:
        values = values.astype(np.float32)
    is_finite = np.isfinite(values)
    finite_values = values[is_finite]
    if is_complex:
        zeros = int(finite_values.size - np.count_nonzero(finite_values))
        summary = Summary(zeros=zeros, magnitudes=_measure_magnitudes(finite_values))
    elif not finite_values.size:
        summary = Summary()
    else:
        summary = _summarise_if_finite(finite_values)
        assert summary is not None
    if finite_values.size == values.size:
        return summary
    nan_count = int(np.count_nonzero(np.isnan(values)))
    return replace(
        summary,
        nan=nan_count,
        inf=values.size - finite_values.size - nan_count,
        first_nonfinite=_find_first_nonfinite(is_finite, block),
    )


def _measure_magnitudes(values: Array) -> Magnitudes:
    """Return the magnitudes of a flat, contiguous array of finite complex numbers."""
    if not values.size:
        return Magnitudes()
    parts = values.view(values.real.dtype)
    l2 = compute_l2_norm(parts, max_magnitude=max(float(parts.max()), -float(parts.min())))
    # The modulus of a complex64 may be too large for a float32.
    return Magnitudes(l2=l2, abs_max=float(np.abs(values.astype(np.complex128, copy=False)).max()))


def _find_first_nonfinite(is_finite: Array, block: PlacedBlock) -> int:
    """Return the position in the selection, in C order, of the block's first value that is not finite."""
    # A block that was read in storage order may run against the selection, so such axes are reversed first.
    directions = []
    for in_block, selected in zip(block.region, block.selection.region, strict=True):
        runs_same_way = (in_block.step > 0) == (selected.step > 0)
        directions.append(slice(None, None, 1 if runs_same_way else -1))
    index_in_block = unravel(int(is_finite[tuple(directions)].argmin()), is_finite.shape)
    index_in_tensor = tuple(
        axis[direction][position]
        for axis, direction, position in zip(block.region, directions, index_in_block, strict=True)
    )
    return block.selection.flat_index(index_in_tensor)


def _summarise_if_finite(values: Array) -> Summary | None:
    """Summarise a flat array of real numbers, or return None if one of them is not finite."""
    dtype_name = values.dtype.name
    kind = DTYPES[dtype_name].kind
    if kind == "float" and values.itemsize <= 4 and dtype_name not in _FLOATS_NARROWER_THAN_A_BYTE:
        extremes = find_extremes_by_bits(values)
    else:
        values = values.astype(np.uint8) if kind == "bool" else widen_to_numpy(values)
        extremes = _find_extremes(values)
    if extremes is None:
        return None
    low, high, zeros = extremes
    return Summary(finite=values.size, min=low, max=high, moments=compute_moments(values, low, high), zeros=zeros)


# Extremes


def _find_extremes(values: Array) -> Extremes | None:
    """Return the extremes of a flat array in a dtype of NumPy's own, or None if a value is not finite."""
    low = values.min().item()
    high = values.max().item()
    if not (math.isfinite(low) and math.isfinite(high)):
        return None
    return Extremes(low, high, zeros=int(np.count_nonzero(values == 0)) if low <= 0 <= high else 0)


def find_extremes_by_bits(values: Array) -> Extremes | None:
    """Return the extremes of a flat array of floats of up to 32 bits, or None if one of them is not finite.

    NumPy compares narrow floats one at a time, but integers with vector instructions, and floats of one sign are
    ordered as their bits are. So the extremes, both zeros, and any NaN or infinity are all among four bit patterns:
    the smallest and the largest, read as signed and as unsigned integers.
    """
    signed_dtype, unsigned_dtype = _SIGNED_AND_UNSIGNED[values.itemsize]
    signed = values.view(signed_dtype)
    unsigned = values.view(unsigned_dtype)
    segment_starts = np.arange(0, values.size, _SEGMENT_VALUES)
    signed_minima = np.minimum.reduceat(signed, segment_starts)
    unsigned_minima = np.minimum.reduceat(unsigned, segment_starts)
    patterns = [signed_minima.min(), unsigned_minima.min(), signed.max(), unsigned.max()]
    # The cast turns a negative integer into the unsigned one that has the same bits.
    candidates = np.array(patterns).astype(unsigned_dtype).view(values.dtype).astype(np.float64).tolist()
    if not all(map(math.isfinite, candidates)):
        return None
    # Negative zero is the smallest of all signed patterns, and positive zero the smallest of all unsigned ones.
    zeros = 0
    if candidates[0] == 0 and patterns[0] < 0:
        zeros += _count_minimum(signed, signed_minima)
    if candidates[1] == 0 and patterns[1] == 0:
        zeros += _count_minimum(unsigned, unsigned_minima)
    return Extremes(min(candidates), max(candidates), zeros)


def _count_minimum(integers: Array, segment_minima: Array) -> int:
    """Return how often the smallest of some integers occurs. Zeros are rare in weights, so most segments are spared."""
    minimum = segment_minima.min()
    segments = np.flatnonzero(segment_minima == minimum)
    span = integers[segments[0] * _SEGMENT_VALUES : (segments[-1] + 1) * _SEGMENT_VALUES]
    if minimum == 0:
        return span.size - int(np.count_nonzero(span))  # This is twice as fast as comparing.
    return int(np.count_nonzero(span == minimum))
