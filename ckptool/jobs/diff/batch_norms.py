"""Folds A's batch norms into the layers before them, where B has done so, as ONNX's and TFLite's converters do.

No name says which layer a norm follows, or what the folded tensors are called. So each candidate's first value in each
channel is folded and looked for in B. The pairs that this finds are then compared in full.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from math import prod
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
from ckptool.tensors.layouts import RESHAPED, SAME, Layout, swap_last_axes
from ckptool.tensors.selection import Shape, select_all

_EPSILONS = (1e-5, 1e-3, 1e-4, 1e-6)
"""A checkpoint does not hold a norm's epsilon. These are the usual ones."""
_MAX_MISFIT = 0.01
"""A candidate this near is taken for the partner. The full comparison decides whether it is right."""
_MAX_QUANTIZED_MISFIT = 0.2
_SHARE_OF_QUANTIZED_MISFIT = 1e-3
"""So much does a quantized kernel count beside its bias in choosing the epsilon."""

_NORM_PARTS = (
    ("weight", "bias", "running_mean", "running_var"),
    ("gamma", "beta", "moving_mean", "moving_variance"),
    ("vars/0", "vars/1", "vars/2", "vars/3"),
    ("no scale", "vars/0", "vars/1", "vars/2"),
)
"""A norm's scale, shift, mean and variance in PyTorch, in Keras 2, and in Keras 3, which numbers those that it has."""
_BIAS_OF_KERNEL = {"weight": "bias", "depthwise_kernel": "bias", "kernel": "bias", "vars/0": "vars/1"}
_NAME = compile_lazily(
    r"(.*?)(running_var|moving_variance|vars/\d|weight|(?:depthwise_)?kernel)(:0|/\.ATTRIBUTES/VARIABLE_VALUE|)"
)
"""The module, the part and TensorFlow's suffix in the name of a variance or a kernel."""


def _fold(factors: Array, offsets: Array, operand: Operand) -> Operand:
    """Return a layer's weight or bias with a factor and an offset for each channel. Both broadcast to its shape."""
    return map_values(_multiply_and_add, operand, "float32", factors, offsets)


def _multiply_and_add(values: Array, factors: Array, offsets: Array) -> Array:
    return np.asarray(values.astype(np.float64) * factors + offsets, np.float32)


class _Placement(NamedTuple):
    """How a kernel of A may lie in B, and the axes along which its output channels run on each side."""

    layout: Layout
    shape_b: Shape
    axes_a: tuple[int, ...]
    axes_b: tuple[int, ...]


def _iter_placements(shape: Shape, *, is_keras: bool) -> Iterator[_Placement]:
    """Yield the ways in which a kernel is stored. PyTorch's and TFLite's begin with the outputs, Keras's end so."""
    last = len(shape) - 1
    if not is_keras:
        yield _Placement(SAME, shape, (0,), (0,))
        return
    yield _Placement(SAME, shape, (last,), (last,))
    if len(shape) == 2:
        yield _Placement(swap_last_axes(shape), shape[::-1], (1,), (0,))
    elif len(shape) == 3:  # TFLite's convolutions have two axes in space.
        yield _Placement(Layout("permuted", shape, (2, 0, 1)), (shape[2], 1, *shape[:2]), (2,), (0,))
    elif len(shape) == 4:  # The convolution may be ordinary, transposed or depthwise.
        height, width, third, fourth = shape
        yield _Placement(Layout("permuted", shape, (3, 0, 1, 2)), (fourth, height, width, third), (3,), (0,))
        yield _Placement(Layout("permuted", shape, (2, 0, 1, 3)), (third, height, width, fourth), (2,), (0,))
        yield _Placement(RESHAPED, (1, height, width, third * fourth), (2, 3), (3,))
        yield _Placement(SAME, shape, (2, 3), (2, 3))


class _Candidate:
    """A weight that may take part in a folding."""

    def __init__(self, row: DiffRow, tensor: Tensor) -> None:
        self.row = row
        self.tensor = tensor
        self._columns: dict[tuple[int, ...], Array] = {}

    def read_column(self, axes: tuple[int, ...]) -> Array:
        """Return its first value in each channel, where those run along `axes`. They are NaN if it cannot be read."""
        if axes not in self._columns:
            index = tuple(slice(None) if axis in axes else 0 for axis in range(self.tensor.ndim))
            self._columns[axes] = np.full(1, np.nan)
            with skipping_bad_input():
                self._columns[axes] = self.tensor.read(index).astype(np.float64).reshape(-1)
        return self._columns[axes]

    @property
    def max_misfit(self) -> float:
        return _MAX_MISFIT if self.tensor.dtype in DTYPES else _MAX_QUANTIZED_MISFIT


def fold_batch_norms(names: PairedNames, rows: list[DiffRow]) -> tuple[list[Pair], list[DiffRow]]:
    """Return the pairs to compare anew, and all the rows as they now are. Those of the folded norms are excused."""
    row_of_name = {row.name: row for row in rows if row.name and row.dtype_a and row.status != "error"}
    unpaired = (name for name, row in row_of_name.items() if row.status == "only_a" and row.index is None)
    norms = [norm for name in unpaired if (norm := _find_norm(name, row_of_name))]
    if not norms:
        return [], rows
    in_a, in_b = (_list_candidates(names, rows, side) for side in (0, 1))
    pairs: list[Pair] = []
    for norm in norms:
        with skipping_bad_input():  # A norm that cannot be read stays without a partner.
            if found := list(_fold_one(names, norm, row_of_name, in_a, in_b)):
                for row in filter(None, norm):
                    _reset(row, None)
                for row, view, partner, layout in found:
                    _reset(row, partner.tensor, layout)
                    pairs.append(Pair(row, Comparison(view, partner.tensor, layout, select_all(partner.tensor.shape))))
    # Some of B's tensors have now found a partner, and some may have lost the one that matching gave them.
    taken = {pair.row.name_b for pair in pairs}
    rows = [row for row in rows if not (row.status == "only_b" and row.name_b in taken)]
    listed = {row.name_b for row in rows}
    for tensor in (each.tensor for group in in_b.values() for each in group if each.tensor.name not in listed):
        row = DiffRow(tensor.name, "only_b", None, tensor.dtype, None, tensor.shape, role=tensor.role, layout=None)
        row.name_b = tensor.name
        rows.append(row)
    return pairs, rows


class _Norm(NamedTuple):
    scale: DiffRow | None
    shift: DiffRow
    mean: DiffRow
    variance: DiffRow


def _find_norm(name: str, row_of_name: Mapping[str, DiffRow]) -> _Norm | None:
    """Return the rows of the batch norm whose variance is called `name`, if there is one. It may have no scale."""
    match = _NAME.fullmatch(name)
    parts = next((parts for parts in _NORM_PARTS if match and parts[-1] == match[2]), None)
    if match is None or parts is None or (match[2] == "vars/2" and f"{match[1]}vars/3" in row_of_name):
        return None
    scale, shift, mean, variance = (row_of_name.get(match[1] + part + match[3]) for part in parts)
    if not (shift and mean and variance) or len(variance.shape_a or ()) != 1:
        return None
    norm = _Norm(scale, shift, mean, variance)
    return norm if all(row.shape_a == variance.shape_a for row in norm if row) else None


def _list_candidates(names: PairedNames, rows: list[DiffRow], side: int) -> dict[Shape, list[_Candidate]]:
    candidates = defaultdict(list)
    for row in rows:
        tensor = names.look_up(row.name)[side] if row.name and row.layout != "part" and row.status != "error" else None
        if isinstance(tensor, Tensor) and tensor.ndim and tensor.size and tensor.role == "weight":
            candidates[tensor.shape].append(_Candidate(row, tensor))
    return candidates


def _fold_one(
    names: PairedNames,
    norm: _Norm,
    row_of_name: Mapping[str, DiffRow],
    in_a: dict[Shape, list[_Candidate]],
    in_b: dict[Shape, list[_Candidate]],
) -> Iterator[tuple[DiffRow, Tensor, _Candidate, Layout]]:
    """Yield the folded weight and bias, each with its row, its partner and its layout, if B has both."""
    scale, shift, mean, variance = (_get_a(names, row).read().astype(np.float64) if row else np.ones(1) for row in norm)
    all_factors = [scale / np.sqrt(np.abs(variance) + epsilon) for epsilon in _EPSILONS]

    def measure(factors: Array, layer: _Candidate, partner: _Candidate, placement: _Placement) -> float:
        return _measure_misfit(layer.read_column(placement.axes_a) * factors, partner.read_column(placement.axes_b))

    trials = [
        (layer, partner, placement)
        for shape, layers in in_a.items()
        if len(shape) > 1
        for placement in _iter_placements(shape, is_keras=not str(norm.variance.name).endswith("running_var"))
        if prod(shape[axis] for axis in placement.axes_a) == len(shift)
        for layer in layers
        for partner in in_b.get(placement.shape_b, ())
        if partner.tensor.name == layer.row.name or layer.row.name not in names.b
    ]
    if not trials or not in_b.get(shift.shape):
        return
    layer, partner, placement = min(trials, key=lambda trial: min(measure(factors, *trial) for factors in all_factors))
    bias_row = row_of_name.get(_name_bias(str(layer.row.name)))
    has_bias = bias_row is not None and bias_row.shape_a == shift.shape
    bias_row = bias_row if bias_row and has_bias else norm.shift
    bias = _get_a(names, bias_row)
    bias_values = bias.read().astype(np.float64) * has_bias

    def measure_bias(factors: Array, candidate: _Candidate) -> float:
        return _measure_misfit(shift + (bias_values - mean) * factors, candidate.read_column((0,)))

    # A quantized kernel is too coarse to tell the epsilon, but its bias is not.
    share = 1 if partner.tensor.dtype in DTYPES else _SHARE_OF_QUANTIZED_MISFIT
    factors, bias_partner = min(
        ((factors, candidate) for factors in all_factors for candidate in in_b[shift.shape]),
        key=lambda trial: share * measure(trial[0], layer, partner, placement) + measure_bias(*trial),
    )
    fits = measure(factors, layer, partner, placement) <= partner.max_misfit
    if fits and measure_bias(factors, bias_partner) <= bias_partner.max_misfit:
        in_a[layer.tensor.shape].remove(layer)
        channels = [size if axis in placement.axes_a else 1 for axis, size in enumerate(layer.tensor.shape)]
        kernel = TensorView(partial(_fold, factors.reshape(channels), np.zeros(())), layer.tensor)
        yield layer.row, kernel, partner, placement.layout
        yield bias_row, TensorView(partial(_fold, factors * has_bias, shift - mean * factors), bias), bias_partner, SAME


def _name_bias(kernel: str) -> str:
    match = _NAME.fullmatch(kernel)
    return match[1] + _BIAS_OF_KERNEL[match[2]] + match[3] if match and match[2] in _BIAS_OF_KERNEL else ""


def _get_a(names: PairedNames, row: DiffRow) -> Tensor:
    return names.a[names.stored_names_a[str(row.name)]]


def _measure_misfit(expected: Array, found: Array) -> float:
    return float(np.nan_to_num(np.linalg.norm(expected - found) / (np.linalg.norm(expected) or 1), nan=np.inf))


def _reset(row: DiffRow, partner: Tensor | None, layout: Layout = SAME) -> None:
    """Make a row that of a tensor of A with this partner, or without one, whatever matching had found."""
    fresh = DiffRow(row.name, "only_a", row.dtype_a, None, row.shape_a, None, role=row.role, name_b=None, layout=None)
    if partner is None:
        fresh.excused = "folded"
    else:
        fresh.name_b, fresh.dtype_b, fresh.shape_b = partner.name, partner.dtype, partner.shape
        fresh.layout = layout.kind
    for field in DiffRow.__struct_fields__:
        setattr(row, field, getattr(fresh, field))
