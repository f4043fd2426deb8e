"""Write one value for a cell of the grid."""

import cmath
from typing import Any

from ckptool.browse.lines import fit
from ckptool.figures import format_number
from ckptool.render.terminal import Style
from ckptool.tensors.dtypes import DTYPES
from ckptool.text import escape_value

_WIDTH_OF_KIND = {"bool": 5, "float": 10, "complex": 22, "string": 24}
_WIDTH_OF_INTEGER_BYTES = {1: 4, 2: 6, 4: 11, 8: 11}


def measure_cell(value_dtype: str | None) -> int:
    """Return how many columns the longest text for a value of this dtype takes."""
    dtype = DTYPES[value_dtype or "float32"]
    if value_dtype in ("float64", "complex128"):
        return _WIDTH_OF_KIND[dtype.kind] + 2  # An exponent may have three digits.
    return _WIDTH_OF_KIND.get(dtype.kind) or _WIDTH_OF_INTEGER_BYTES[dtype.item_bytes]


def format_cell(value: Any, width: int) -> tuple[str, Style | None]:
    """Return a value in `width` columns, a number to four digits, with the style in which it stands out or recedes."""
    if isinstance(value, bytes):
        return fit(escape_value(value[: 4 * width + 4]), width), None
    style: Style | None = None
    if not cmath.isfinite(value):
        style = "error"
    elif value == 0:
        style = "dim"
    return format_number(value).rjust(width), style
