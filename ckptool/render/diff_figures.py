"""Put the figures of `diff` into words, for its table and for the lines that end it."""

import math

from ckptool.figures import format_shape
from ckptool.jobs.diff.row import DiffRow

_NOTABLE_NORM_RATIO = 1.5


def describe_scale(row: DiffRow) -> str:
    """Return what `rel_l2` hides or blurs: that one side is many times as large, or all zero."""
    if not (isinstance(row.l2_a, float) and isinstance(row.l2_b, float)) or row.max_abs == math.inf:
        return ""
    smaller, larger = sorted((row.l2_a, row.l2_b))
    if larger <= smaller * _NOTABLE_NORM_RATIO:
        return ""
    larger_side, smaller_side = ("A", "B") if row.l2_a > row.l2_b else ("B", "A")
    if not smaller:
        return f"{smaller_side} is all zero"
    ratio = larger / smaller
    rounded = f"{ratio:.2g}"
    times = f"{float(rounded):,.0f}" if 10 <= ratio < 1e12 else rounded
    return f"{larger_side} is {times} times as large"


def describe_change(row: DiffRow) -> str:
    """Return in a few words how a changed tensor differs."""
    if row.max_abs == math.inf:
        return "NaN or infinity on one side"
    if not isinstance(row.rel_l2, float):
        return "changed"
    size = describe_scale(row) or f"rel L2 {row.rel_l2:.2g}"
    return f"{size}, cosine {format_cosine(row)}" if isinstance(row.cosine, float) else size


def describe_shapes(row: DiffRow) -> str:
    """Return both shapes of a tensor whose shape has changed."""
    return f"{format_shape(row.shape_a)} -> {format_shape(row.shape_b)}"


def format_cosine(row: DiffRow) -> str:
    """Return a row's cosine to four decimals, or `-` if it has none."""
    return f"{row.cosine:.4f}" if isinstance(row.cosine, float) else "-"
