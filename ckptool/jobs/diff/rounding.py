"""Tells the differences that a cast or a quantization explains from the rest."""

from __future__ import annotations

import math
import re
from statistics import median

import ml_dtypes

from ckptool.errors import CkptoolError
from ckptool.jobs.diff.matching.names import (
    group_by,
)
from ckptool.jobs.diff.row import DiffRow
from ckptool.kernels.comparison import Difference
from ckptool.tensors.dtypes import DTYPES, array_dtype

_BITS_IN_NAME = re.compile(r"(?:q|int|fp|nf)(\d)")
_MAX_ERROR_OF_BITS = {1: 0.7, 2: 0.6, 3: 0.35, 4: 0.2, 5: 0.1, 6: 0.06, 7: 0.06, 8: 0.06}
"""A quantization to so many bits leaves a `rel_l2` below this. The usual one is at most half as large."""
_MAX_ERROR_OF_DTYPE = {"q8_0": 0.02}
_MAX_NORM_CHANGE = 0.2
"""Rounding errors go both ways, so they change the norm by at most this share of the largest `rel_l2`."""
_MAX_TIMES_MEDIAN = 2
_MIN_TENSORS_FOR_MEDIAN = 3


def mark_rounding(rows: list[DiffRow], differences: list[Difference | CkptoolError]) -> None:
    """Set `within_rounding` in each changed row."""
    for row, difference in zip(rows, differences, strict=True):
        if row.status == "changed" and isinstance(difference, Difference):
            row.within_rounding = _is_within_rounding(row, difference)
    _reject_unusual_errors(rows)


def _is_within_rounding(row: DiffRow, difference: Difference) -> bool:
    """Return whether the two dtypes of a changed row explain its difference."""
    if not (row.dtype_a and row.dtype_b and isinstance(row.rel_l2, float) and difference.norms):
        return False
    if row.dtype_a == row.dtype_b or difference.max_abs == math.inf:
        return False
    dtypes = (row.dtype_a, row.dtype_b)
    if all(dtype in DTYPES for dtype in dtypes):
        return difference.max_abs <= sum(_find_cast_error(dtype, difference.magnitude) for dtype in dtypes)
    max_error = sum(_find_quantization_error(dtype) for dtype in dtypes)
    norm_change = abs(difference.norms.a - difference.norms.b)
    return row.rel_l2 <= max_error and norm_change <= _MAX_NORM_CHANGE * max_error * difference.norms.b


def _reject_unusual_errors(rows: list[DiffRow]) -> None:
    """Take `within_rounding` from the quantized tensors whose error is far above that of the others of their dtypes."""
    quantized = [row for row in rows if row.within_rounding is True and not {row.dtype_a, row.dtype_b} <= DTYPES.keys()]
    for alike in group_by(quantized, lambda row: (row.dtype_a, row.dtype_b)).values():
        errors = [row.rel_l2 for row in alike if isinstance(row.rel_l2, float)]
        if len(errors) >= _MIN_TENSORS_FOR_MEDIAN:
            max_error = _MAX_TIMES_MEDIAN * median(errors)
            for row, error in zip(alike, errors, strict=True):
                row.within_rounding = error <= max_error


def _find_cast_error(dtype: str, magnitude: float) -> float:
    """Return the gap between two neighbouring values of `dtype` at that magnitude, or a little more."""
    if DTYPES[dtype].kind != "float":
        return 0
    limits = ml_dtypes.finfo(array_dtype(dtype))
    return float(limits.eps) * max(magnitude, float(limits.smallest_normal))


def _find_quantization_error(dtype: str) -> float:
    """Return the largest `rel_l2` that storing values as `dtype` explains."""
    if dtype in DTYPES:
        return _find_cast_error(dtype, magnitude=1)
    bits = _BITS_IN_NAME.search(dtype)
    return _MAX_ERROR_OF_DTYPE.get(dtype) or _MAX_ERROR_OF_BITS.get(int(bits[1]) if bits else 8, 0)
