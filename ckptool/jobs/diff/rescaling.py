"""Repeats the rescaling of channels by which AWQ and SmoothQuant prepare a model for quantization.

They divide each output of a norm or a projection by a factor, and multiply that input of the next layers by it, so the
model computes the same. The factors are not stored. They are read off the first layer, and the next ones must agree.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ckptool.assembly.derived import Operand, map_values
from ckptool.errors import skipping_bad_input
from ckptool.jobs.diff.comparison import Comparison
from ckptool.jobs.diff.pairing import Pair, PairedNames
from ckptool.jobs.diff.row import DiffRow
from ckptool.patterns import compile_lazily
from ckptool.reader.tensor import Tensor
from ckptool.reader.views import TensorView
from ckptool.tensors.dtypes import DTYPES, Array
from ckptool.tensors.layouts import SAME
from ckptool.tensors.selection import select_all
from ckptool.text import format_count

_NEXT_LAYERS = {
    "input_layernorm": r"self_attn\.(q|k|v|qkv)_proj",
    "post_attention_layernorm": r"mlp\.(gate|up|gate_up)_proj",
    "self_attn.v_proj": r"self_attn\.o_proj",
    "mlp.up_proj": r"mlp\.down_proj",
}
"""The modules of a block that take each one's output. Norms come first, since they rescale the projections' inputs."""
_BLOCK = compile_lazily(r"(.*\.\d+\.)(.+)")
_SAMPLED_COLUMNS = 1024


def _scale(factors_of_axis: dict[int, Array], operand: Operand) -> Operand:
    """Return a vector or a matrix times a factor for each index of some axes."""
    last = len(operand.shape) - 1
    along_axes = [factors.reshape(-1, *[1] * (last - axis)) for axis, factors in factors_of_axis.items()]
    return map_values(_multiply, operand, "float32", *along_axes)


def _multiply(values: Array, *all_factors: Array) -> Array:
    products = values.astype(np.float32)
    for factors in all_factors:
        products *= factors
    return products


class _Weight(NamedTuple):
    """A pair, and the factors that have been found for each axis of its source."""

    row: DiffRow
    source: Tensor
    converted: Tensor
    factors: dict[int, Array]

    def view_scaled(self) -> Tensor:
        return TensorView(partial(_scale, dict(self.factors)), self.source)


def repeat_rescaling(names: PairedNames, rows: Sequence[DiffRow]) -> list[Pair]:
    """Return the pairs to compare anew, if one side may have rescaled the other's channels."""
    quantized = [row for row in rows if row.status == "changed" and {row.dtype_a, row.dtype_b} - DTYPES.keys()]
    if not any(row.within_rounding is False or "awq_int4" in (row.dtype_a, row.dtype_b) for row in quantized):
        return []
    is_b_converted = quantized[0].dtype_a in DTYPES
    blocks: dict[str, dict[str, _Weight]] = defaultdict(dict)
    for row in rows:
        is_plain = row.layout == "same" and row.index is None and row.status in ("same", "changed")
        if is_plain and (found := _BLOCK.fullmatch(str(row.name))):
            a, b = names.look_up(found[0])
            if isinstance(a, Tensor) and isinstance(b, Tensor):
                blocks[found[1]][found[2]] = _Weight(row, *((a, b) if is_b_converted else (b, a)), {})
    pairs = []
    for block in filter(_may_be_rescaled, blocks.values()):
        with skipping_bad_input():  # The first comparison stands.
            _find_factors(block)
            for weight in (weight for weight in block.values() if weight.factors):
                sides = weight.view_scaled(), weight.converted
                a, b = sides if is_b_converted else sides[::-1]
                pairs.append(Pair(weight.row, Comparison(a, b, SAME, select_all(b.shape))))
    return pairs


def settle_rescaling(rows: Sequence[DiffRow], unscaled_rows: Sequence[DiffRow]) -> list[str]:
    """Give rows their first figures back unless rescaling explains most of them, and return remarks for the verdict."""
    # A fine-tune changes norms and projections too. Norms prove nothing, since the factors are read off them.
    before, after = (
        sum(row.within_rounding is False and len(row.shape_a or ()) > 1 for row in each)
        for each in (unscaled_rows, rows)
    )
    if any("awq_int4" in (row.dtype_a, row.dtype_b) for row in rows) or after < before / 2:
        return [f"Compared {format_count(len(rows), 'tensor')} with their channels rescaled, as AWQ does"]
    for row, unscaled in zip(rows, unscaled_rows, strict=True):
        for field in row.__struct_fields__ if row.status != "error" else ():
            setattr(row, field, getattr(unscaled, field))
    return []


def _may_be_rescaled(block: dict[str, _Weight]) -> bool:
    """Return whether a block is AWQ's, or has both a norm and a projection that rounding does not explain."""
    # Otherwise a slightly wrong norm would pass, since the next layers' noise hides small factors.
    changed = [weight for weight in block.values() if weight.row.within_rounding is False]
    is_awq = any(weight.converted.dtype == "awq_int4" for weight in block.values())
    dimensions = {weight.source.ndim for weight in changed}
    return is_awq or dimensions >= {1, 2}


def _find_factors(block: dict[str, _Weight]) -> None:
    for module, pattern in _NEXT_LAYERS.items():
        first = [block[name] for name in (f"{module}.weight", f"{module}.bias") if name in block]
        following = [weight for name, weight in block.items() if re.fullmatch(rf"{pattern}\.weight", name)]
        widths = {weight.source.shape[:1] for weight in first} | {weight.source.shape[1:] for weight in following}
        if not (first and following) or len(widths) > 1 or () in widths:  # Grouped queries share their values.
            continue
        # A vector is not quantized, so it gives the factors exactly.
        factors = _measure_factors(min(first, key=lambda weight: weight.source.ndim))
        for weight in first:
            weight.factors[0] = factors
        for weight in following:
            weight.factors[1] = 1 / factors


def _measure_factors(weight: _Weight) -> Array:
    """Return by how much each row has grown. Where that is not a positive number, it is no rescaling, and 1."""
    index = (slice(None), slice(_SAMPLED_COLUMNS))[: weight.source.ndim]
    source, converted = (
        tensor.read(index).astype(np.float32).reshape(len(tensor), -1)
        for tensor in (weight.view_scaled(), weight.converted)
    )
    with np.errstate(all="ignore"):
        factors = np.einsum("ij,ij->i", source, converted) / np.einsum("ij,ij->i", source, source)
        return np.where(np.isfinite(factors) & (factors > 0), factors, np.float32(1))
