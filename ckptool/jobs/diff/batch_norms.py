"""Folds A's batch norms into the layers before them, where B has done so, as ONNX's exporters do.

No name says which layer a norm follows, or what the folded tensors are called. So each candidate's first value in each
channel is folded and looked for in B. The pairs that this finds are then compared in full.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from ckptool.assembly.derived import DerivedPiece, Operand, derive
from ckptool.errors import CkptoolError
from ckptool.jobs.diff.comparison import Comparison
from ckptool.jobs.diff.pairing import Pair, PairedNames
from ckptool.jobs.diff.row import DiffRow
from ckptool.reader.tensor import Tensor
from ckptool.reader.views import TensorView
from ckptool.tensors.dtypes import Array
from ckptool.tensors.layouts import SAME
from ckptool.tensors.selection import Region, Shape, select_all

_EPSILONS = (1e-5, 1e-3, 1e-4, 1e-6)
"""A checkpoint does not hold a norm's epsilon. These are the usual ones."""
_MAX_MISFIT = 0.01
"""A candidate this near is taken for the partner. The full comparison decides whether it is right."""
_PARTS = ("weight", "bias", "running_mean", "running_var")


class _Folded(DerivedPiece):
    """A layer's weight or bias, with a factor and an offset for each channel."""

    factors: Array
    offsets: Array

    def compute(self, box: Region) -> Array:
        channels = (slice(box[0].start, box[0].stop), *[np.newaxis] * (len(box) - 1))
        values = self.operands[0].read(box).astype(np.float64) * self.factors[channels] + self.offsets[channels]
        return np.asarray(values, np.float32)


def _fold(factors: Array, offsets: Array, operand: Operand) -> Operand:
    return derive(_Folded, [operand], operand.shape, "float32", factors=factors, offsets=offsets)


class _Candidate(NamedTuple):
    """A weight that may take part in a folding."""

    row: DiffRow
    tensor: Tensor
    column: Array
    """Its first value in each channel."""


def fold_batch_norms(names: PairedNames, rows: list[DiffRow]) -> tuple[list[Pair], list[DiffRow]]:
    """Return the pairs to compare anew, and all the rows as they now are. Those of the folded norms are excused."""
    row_of_name = {row.name: row for row in rows}
    modules = [
        name.removesuffix("running_var")
        for name, row in row_of_name.items()
        if name and name.endswith("running_var") and row.status == "only_a" and row.index is None
    ]
    if not modules:
        return [], rows
    in_a, in_b = (_list_candidates(names, rows, side) for side in (0, 1))
    pairs: list[Pair] = []
    for module in modules:
        norm_rows = [
            row for part in _PARTS if (row := row_of_name.get(module + part)) and row.dtype_a and row.status != "error"
        ]
        with suppress(CkptoolError):  # A norm that cannot be read stays without a partner.
            if len(norm_rows) == len(_PARTS) and (found := list(_fold_one(names, module, row_of_name, in_a, in_b))):
                for row in norm_rows:
                    _reset(row, None)
                for row, view, partner in found:
                    _reset(row, partner.tensor)
                    pairs.append(Pair(row, Comparison(view, partner.tensor, SAME, select_all(view.shape))))
    # Some of B's tensors have now found a partner, and some may have lost the one that matching gave them.
    taken = {pair.row.name_b for pair in pairs}
    rows = [row for row in rows if not (row.status == "only_b" and row.name_b in taken)]
    listed = {row.name_b for row in rows}
    for tensor in (each.tensor for group in in_b.values() for each in group if each.tensor.name not in listed):
        row = DiffRow(tensor.name, "only_b", None, tensor.dtype, None, tensor.shape, role=tensor.role, layout=None)
        row.name_b = tensor.name
        rows.append(row)
    return pairs, rows


def _list_candidates(names: PairedNames, rows: list[DiffRow], side: int) -> dict[Shape, list[_Candidate]]:
    candidates = defaultdict(list)
    for row in rows:
        tensor = names.look_up(row.name)[side] if row.name and row.layout != "part" and row.status != "error" else None
        if isinstance(tensor, Tensor) and tensor.ndim and tensor.size and tensor.role == "weight":
            with suppress(CkptoolError):
                column = tensor.read((slice(None), *[0] * (tensor.ndim - 1))).astype(np.float64)
                candidates[tensor.shape].append(_Candidate(row, tensor, column))
    return candidates


def _fold_one(
    names: PairedNames,
    module: str,
    row_of_name: dict[str | None, DiffRow],
    in_a: dict[Shape, list[_Candidate]],
    in_b: dict[Shape, list[_Candidate]],
) -> Iterator[tuple[DiffRow, Tensor, _Candidate]]:
    """Yield the folded weight and bias, each with its row and its partner, if B has both."""
    scale, shift, mean, variance = (_get_a(names, module + part).read().astype(np.float64) for part in _PARTS)
    if not scale.shape == shift.shape == mean.shape == variance.shape or scale.ndim != 1:
        return
    trials = [
        (_measure_misfit(layer.column * factors, partner.column), layer, partner, factors)
        for factors in (scale / np.sqrt(np.abs(variance) + epsilon) for epsilon in _EPSILONS)
        for shape, layers in in_a.items()
        if len(shape) > 1 and shape[0] == len(scale)
        for layer in layers
        for partner in in_b.get(shape, ())
        if partner.tensor.name == layer.row.name or layer.row.name not in names.b
    ]
    if not trials or not in_b.get(scale.shape):
        return
    misfit, layer, partner, factors = min(trials, key=lambda trial: trial[0])
    offsets = shift - mean * factors
    bias_row = row_of_name.get(str(layer.row.name).removesuffix("weight") + "bias")
    if bias_row and bias_row.shape_a == scale.shape:
        bias = TensorView(partial(_fold, factors, offsets), _get_a(names, str(bias_row.name)))
    else:
        bias_row = row_of_name[module + "bias"]
        bias = TensorView(partial(_fold, np.zeros_like(factors), offsets), _get_a(names, module + "bias"))
    values = bias.read()
    bias_partner = min(in_b[scale.shape], key=lambda each: _measure_misfit(values, each.column))
    if max(misfit, _measure_misfit(values, bias_partner.column)) <= _MAX_MISFIT:
        in_a[layer.tensor.shape] = [each for each in in_a[layer.tensor.shape] if each is not layer]
        yield layer.row, TensorView(partial(_fold, factors, np.zeros_like(factors)), layer.tensor), partner
        yield bias_row, bias, bias_partner


def _get_a(names: PairedNames, name: str) -> Tensor:
    return names.a[names.stored_names_a[name]]


def _measure_misfit(expected: Array, found: Array) -> float:
    return float(np.nan_to_num(np.linalg.norm(expected - found) / (np.linalg.norm(expected) or 1), nan=np.inf))


def _reset(row: DiffRow, partner: Tensor | None) -> None:
    """Make a row that of a tensor of A with this partner, or without one, whatever matching had found."""
    fresh = DiffRow(row.name, "only_a", row.dtype_a, None, row.shape_a, None, role=row.role, name_b=None, layout=None)
    if partner is None:
        fresh.excused = "folded"
    else:
        fresh.name_b, fresh.dtype_b, fresh.shape_b, fresh.layout = partner.name, partner.dtype, partner.shape, "same"
    for field in DiffRow.__struct_fields__:
        setattr(row, field, getattr(fresh, field))
