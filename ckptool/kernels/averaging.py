"""Takes the mean of one block of several checkpoints, with only the sum and one of the blocks in memory."""

from __future__ import annotations

from collections.abc import Collection, Iterable

import numkong
import numpy as np

from ckptool.kernels.casting import cast_floats
from ckptool.tensors.dtypes import DTYPES, Array

_MAX_TERMS_IN_FLOAT32 = 2**13
"""float32 has 13 more bits than float16, so it holds the sum of this many equal values exactly."""


def choose_sum_dtype(dtypes: Collection[str], target: str, count: int) -> str:
    """Return a dtype so much wider than the terms' `dtypes` that the mean of a frozen weight is that weight."""
    if DTYPES[target].kind == "complex":
        return "complex128"
    are_narrow = all(DTYPES[dtype].item_bytes <= 2 for dtype in dtypes)
    return "float32" if are_narrow and target != "float64" and count <= _MAX_TERMS_IN_FLOAT32 else "float64"


def average_blocks(blocks: Iterable[Array], count: int, dtype: str) -> Array:
    """Return the mean of `count` blocks, in `dtype`. It is not finite where a term is not, or the sum overflows."""
    terms = map(_decode, blocks)
    first = next(terms)
    total = first.astype(dtype, order="C")
    # Nothing is wider than float64, in which a third of three equal values may not be that value.
    is_frozen = np.ones(first.shape, bool) if first.dtype in (np.float64, np.complex128) else None
    with np.errstate(all="ignore"):
        for term in terms:
            np.add(total, term, out=total, dtype=dtype)
            if is_frozen is not None:
                is_frozen &= term == first
        total /= count
    if is_frozen is not None:
        np.copyto(total, first, where=is_frozen & np.isfinite(total))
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
    if values.itemsize == 1:
        return cast_floats(values, "float32")[0]
    if values.dtype == np.float16 and values.ndim and values.size:
        return np.asarray(numkong.astype(np.require(values, np.float16, ["C", "A"]), "float32"))
    return values
