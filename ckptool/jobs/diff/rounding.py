"""Tells the differences that a cast or a quantization explains from the rest.

Both put each value on a grid, so the test is the same: the error must be less than the grid's step. A float has the
step of its exponent. A quantizer spreads its levels between the largest value of a block and its negative.
"""

from __future__ import annotations

import math
from functools import cache

import ml_dtypes
import numpy as np

from ckptool.assembly.quantized.declared import find_steps
from ckptool.jobs.diff.comparing import find_quantized_side
from ckptool.jobs.diff.comparison import Comparison
from ckptool.kernels.comparison import Difference
from ckptool.kernels.moments import Norms
from ckptool.patterns import compile_lazily
from ckptool.reader.views import TensorView
from ckptool.tensors.dtypes import DTYPES, array_dtype

_GGUF_TYPE = compile_lazily(r"i?q(\d)_\w+")
_BITS_IN_NAME = compile_lazily(r"(?:int|fp|nf|float)(\d+)")
_MAX_BITS_WITH_SHARED_SCALE = 5
"""One scale may serve a whole row or tensor, whose outliers then use up the further bits."""
_MAX_CHANNELS = 2**20
"""The scales of so many channels are read at once."""
_MAX_BIAS = 1 / 3
"""The share of its error by which a quantizer may change the norm, as it does by clipping."""
_ERROR_OF_SCALES = 2**-8
"""Scales may be stored in bfloat16."""
_ERROR_OF_ARITHMETIC = 2**-20
"""A few operations in float32 leave less than this."""


def is_within_rounding(comparison: Comparison, difference: Difference, *, is_computed: bool = False) -> bool:
    """Return whether the dtypes of a pair explain its difference.

    `is_computed` says that each side has computed the values in its own way, as by merging an adapter.
    """
    if difference.norms is None or difference.max_abs == math.inf:
        return False
    if side := find_quantized_side(comparison):
        if (is_on_grid := _is_within_steps(comparison, side, difference)) is not None:
            return is_on_grid
        return _is_quantization(comparison, difference, difference.norms)
    float_count, precision, smallest_step = _find_coarser_grid(comparison.a.dtype, comparison.b.dtype)
    if float_count < (1 if is_computed else 2):
        return False
    underflow = smallest_step * math.sqrt(comparison.selection_b.size)
    if difference.distance > max(precision, is_computed * _ERROR_OF_ARITHMETIC) * difference.norms.b + underflow:
        return False
    # Two values of the coarser dtype are a whole step apart, so a tensor that was trained on does not pass for a cast.
    smaller = max(0.0, difference.magnitude - difference.max_abs)
    power_of_two = math.ldexp(0.5, math.frexp(smaller)[1]) if smaller else 0.0
    return is_computed or difference.max_abs < max(precision * power_of_two, smallest_step)


@cache
def _find_coarser_grid(*dtypes: str) -> tuple[int, float, float]:
    """Return how many distinct floats are among the dtypes, the largest step at 1, and the largest step at 0."""
    floats = {dtype for dtype in dtypes if dtype in DTYPES and DTYPES[dtype].kind in ("float", "complex")}
    all_limits = [ml_dtypes.finfo(array_dtype(dtype)) for dtype in floats]
    precision = max((float(limits.eps) for limits in all_limits), default=0.0)
    return len(floats), precision, max((float(limits.smallest_subnormal) for limits in all_limits), default=0.0)


def _is_within_steps(comparison: Comparison, side: str, difference: Difference) -> bool | None:
    """Return whether the error is within half a step overall and a whole step everywhere, if the steps are known.

    They are if the file declares a scale for a tensor or for each channel, and the other side is not quantized. An
    outlier anywhere sets such a step, so the values nearby would not tell it.
    """
    quantized, source = (comparison.a, comparison.b) if side == "a" else (comparison.b, comparison.a)
    scales = find_steps(quantized.entry)
    if scales is None or source.dtype not in DTYPES or difference.norms is None:
        return None
    if math.prod(scales.shape) > _MAX_CHANNELS or sum(size > 1 for size in scales.shape) > 1:
        return None
    steps = np.abs(scales.read().astype(np.float64))
    largest = float(steps.max())
    is_whole = comparison.is_whole and not isinstance(quantized, TensorView)
    typical = math.sqrt(np.mean(steps**2)) if is_whole else largest
    source_norm = difference.norms.b if side == "a" else difference.norms.a
    # Only a bias, whose step is the product of two other scales, may be lost in it.
    if not quantized.dtype.endswith(("int32", "int64")) and difference.distance >= source_norm:
        return None
    precision = max(_find_coarser_grid(source.dtype, scales.dtype)[1], _ERROR_OF_ARITHMETIC)
    has_no_outlier = difference.max_abs <= largest + precision * difference.magnitude
    allowed = typical / 2 * math.sqrt(comparison.selection_b.size) + precision * source_norm
    return has_no_outlier and difference.distance <= allowed


def _is_quantization(comparison: Comparison, difference: Difference, norms: Norms) -> bool:
    """Return whether the error is within half a step overall and a whole step in each stretch, and is no scaling."""
    stretches = difference.stretches
    source_norm = norms.a if find_quantized_side(comparison) == "b" else norms.b
    if stretches is None or not source_norm:
        return False
    overlap = (norms.a**2 + norms.b**2 - difference.distance**2) / 2
    if difference.distance >= source_norm and abs(overlap / source_norm**2 - 1) >= 1 / 2:
        return False  # Zeros would be as near, and not because of noise, which leaves the values in place beneath it.
    # Stretches run along B's rows, and so across the blocks of an A that is transposed.
    is_across = comparison.layout.kind == "transposed"
    half_step = _find_half_step(comparison.a.dtype, is_across=is_across) + _find_half_step(comparison.b.dtype)
    if difference.distance > half_step * stretches.peak_norm or stretches.worst_error > 2 * half_step:
        return False
    # Noise changes the norm by half its square, and by chance. Scaling changes it by the whole error.
    chance = 3 / math.sqrt(comparison.selection_b.size)
    share = _MAX_BIAS + difference.distance / source_norm / 2 + chance
    return abs(norms.a - norms.b) <= share * difference.distance + _ERROR_OF_SCALES * source_norm


def _find_half_step(dtype: str, *, is_across: bool = False) -> float:
    """Return half the step between a quantized dtype's levels, as a share of the largest value nearby."""
    if dtype in DTYPES:
        return 0.0
    if dtype.startswith(("tq", "q2_0")):
        return 1 / 2  # The levels are -1, 0 and 1.
    gguf_type = _GGUF_TYPE.fullmatch(dtype)
    named = gguf_type or _BITS_IN_NAME.search(dtype)
    bits = int(named[1]) if named else 8
    if is_across or not gguf_type:  # The blocks may be larger than a stretch, and GPTQ adds error on purpose.
        bits = max(1, min(bits - 1, _MAX_BITS_WITH_SHARED_SCALE))
    return 1 / ((1 << bits) - 1)
