"""Takes the mean of one block of several checkpoints, with only the sum and one of the blocks in memory."""

from __future__ import annotations

from collections.abc import Collection, Iterable

import numpy as np

from ckptool.kernels.casting import copy_as_float32
from ckptool.tensors.dtypes import DTYPES, Array

_MAX_NARROW_TERMS = 2**13
"""float32 has 13 more bits than float16, so it holds the sum of this many equal values exactly."""
_MAX_FLOAT32_TERMS = 16
"""The rounding errors of a sum grow with its terms. More than these are worth float64, which takes twice as long."""


def choose_sum_dtype(dtypes: Collection[str], target: str, count: int) -> str:
    """Return the dtype in which to sum `count` terms of these `dtypes`, for a mean that is written as `target`."""
    if DTYPES[target].kind == "complex":
        return "complex128"
    if "float64" in (*dtypes, target):
        return "float64"
    return "float32" if count <= (_MAX_FLOAT32_TERMS if "float32" in dtypes else _MAX_NARROW_TERMS) else "float64"


def average_blocks(blocks: Iterable[Array], count: int, dtype: str) -> Array:
    """Return the mean of `count` blocks, in `dtype`. It is not finite where a term is not, or the sum overflows."""
    terms = iter(blocks)
    first = next(terms)
    total = copy_as_float32(first) if dtype == "float32" else _decode(first).astype(dtype, order="C")
    # In a sum that is no wider than its terms, a third of three equal values may not be that value.
    may_be_frozen = first.dtype == total.dtype
    is_frozen: Array | np.bool_ | None = None
    with np.errstate(all="ignore"):
        for term in map(_decode, terms):
            np.add(total, term, out=total, dtype=dtype)
            if may_be_frozen:
                is_frozen = term == first if is_frozen is None else is_frozen & (term == first)
                may_be_frozen = bool(is_frozen.any())
        total /= count
    if may_be_frozen and is_frozen is not None:
        np.copyto(total, first, where=is_frozen)
    return total


def average_huge_blocks(blocks: Iterable[Array], count: int, dtype: str) -> Array:
    """Do what `average_blocks` does, more slowly and with no overflow. The mean is in float64 or complex128."""
    wide = np.result_type(dtype, np.float64)
    scale = 2.0 ** count.bit_length()
    with np.errstate(all="ignore"):
        mean = average_blocks((block.astype(wide) / scale for block in blocks), count, wide.name)
        mean *= scale
    return mean


def _decode(values: Array) -> Array:
    """Return floats in a dtype that NumPy adds quickly."""
    return copy_as_float32(values) if values.itemsize == 1 or values.dtype == np.float16 else values
