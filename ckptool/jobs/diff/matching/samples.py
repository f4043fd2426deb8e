"""Reads the few values that show whether two tensors agree, under each layout that a conversion may have used.

`list_layouts` gives the layouts that fit two shapes, `plan_probe` the positions that test one, and `read_samples` their
values. The reading is a fold, so a state keeps the samples.

The positions lie near the first corner of both tensors, which takes little reading under any layout. Counting them from
the end commutes with every layout, so the same positions serve for the opposite corner.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import permutations
from math import prod
from typing import NamedTuple

import numpy as np

from ckptool.errors import CkptoolError
from ckptool.jobs.diff.matching.names import Name
from ckptool.pipeline.engine import Engine
from ckptool.pipeline.records import Fold, Record, WorkUnit
from ckptool.reader.tensor import Tensor
from ckptool.tensors.dtypes import Array, widen_to_numpy
from ckptool.tensors.layouts import RESHAPED, SAME, Layout, find_runs, swap_last_axes
from ckptool.tensors.selection import Selection, Shape

_MAX_PERMUTED_AXES = 5
_MIN_HEAD_SIZE = 4
_MAX_HEAD_SIZE = 256
_MAX_HEADS = 256
_ROTARY_ORDER = (0, 2, 1)

_VALUES_PER_CORNER = 256
MAX_WHOLE_VALUES = 2 * _VALUES_PER_CORNER
"""A tensor of up to this many values is taken whole. States hold samples, so a change here needs a new version."""

_SAMPLE_DTYPE = np.dtype("<f4")


class Probe(NamedTuple):
    """The flat positions of some values in A, and those of the same values in B."""

    positions_a: Array
    positions_b: Array


class Samples:
    """Some values of the tensors of one checkpoint. They take a few kilobytes a tensor, whatever its size."""

    def __init__(
        self, positions: Mapping[Shape, Array], values: Mapping[str, Array], errors: dict[str, CkptoolError]
    ) -> None:
        """`values` has a row for each corner of a tensor, and a column for each of its shape's sorted `positions`."""
        self._positions = positions
        self._values = values
        self._initial = {name for name, rows in values.items() if rows.tobytes() in _list_initial_samples(rows.size)}
        self.errors = errors
        """The tensors that could not be read, and so have no sample."""

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def take(self, names: Sequence[str], shape: Shape, positions: Array) -> Array:
        """Return a row for each of some tensors of one shape, with its values at `positions` from either end."""
        columns = self._positions[shape].searchsorted(positions)
        values = np.array([self._values[name] for name in names])
        return values[:, :, columns].reshape(len(names), -1).astype(np.float64)

    def is_blank(self, name: str) -> bool:
        """Return whether every sampled value is zero or not finite."""
        return not self._values[name].any()

    def is_initial(self, name: str) -> bool:
        """Return whether the sample is all zeros or all ones, as that of any untrained bias or norm is."""
        return name in self._initial


class _Corner(NamedTuple):
    """The box at a tensor's first corner that holds all the wanted values, and their flat positions in that box."""

    shape: Shape
    positions: Array


class _CornerRead(NamedTuple):
    """The reading of one corner of one tensor."""

    name: str
    unit: WorkUnit
    picks: Array
    """The sorted flat positions in the corner that are kept."""


@lru_cache(maxsize=4096)
def list_layouts(shape_a: Shape, shape_b: Shape, may_be_rotary: bool = False) -> tuple[Layout, ...]:
    """Return the layouts that fit two shapes, the likeliest first. No two put the values in the same order.

    With `may_be_rotary`, they include llama.cpp's order of the rows of a query or key, and its inverse.
    """
    if prod(shape_a) != prod(shape_b):
        return ()
    if not prod(shape_a):
        return (SAME if shape_a == shape_b else RESHAPED,)
    layouts = [SAME] if shape_a == shape_b else []
    if sorted(shape_a) == sorted(shape_b):
        layouts += [*_iter_axis_orders(shape_a, shape_b), RESHAPED]
    else:
        layouts += [RESHAPED, *_iter_regroupings(drop_unit_axes(shape_a), drop_unit_axes(shape_b))]
    distinct: dict[tuple[Shape, Shape], Layout] = {}
    for layout in layouts:
        distinct.setdefault(_describe_movement(layout), layout)
    rotary = _iter_rotary_layouts(shape_a) if may_be_rotary and shape_a == shape_b else ()
    return (*distinct.values(), *rotary)


def is_query_or_key(name: Name) -> bool:
    """Return whether a name is that of a query or key projection, whose rows llama.cpp may reorder."""
    return name.tokens[-2:-1] in (("query",), ("key",))


def find_head_size(layout: Layout, shape_a: Shape) -> int | None:
    """Return the number of rows in a head if the layout is llama.cpp's for queries and keys, and otherwise None."""
    is_rotary = layout.kind == "permuted" and len(layout.factors) > len(shape_a)
    return layout.factors[1] * layout.factors[2] if is_rotary else None


def drop_unit_axes(shape: Shape) -> Shape:
    """Return a shape without its axes of length 1."""
    return tuple(length for length in shape if length != 1)


def _iter_axis_orders(shape_a: Shape, shape_b: Shape) -> Iterator[Layout]:
    if len(shape_a) < 2:
        return
    swap = swap_last_axes(shape_a)
    if swap.reordered_factors == shape_b:
        yield swap
    if len(shape_a) <= _MAX_PERMUTED_AXES:
        for order in permutations(range(len(shape_a))):
            layout = Layout("permuted", shape_a, order)
            if layout.reordered_factors == shape_b:
                yield layout


def _iter_regroupings(shape_a: Shape, shape_b: Shape) -> Iterator[Layout]:
    """Yield the layouts that reorder axes and also split or merge some, as for the heads of an attention kernel."""
    if min(len(shape_a), len(shape_b)) < 2 or max(len(shape_a), len(shape_b)) > _MAX_PERMUTED_AXES:
        return
    if len(shape_a) >= len(shape_b):
        for order in permutations(range(len(shape_a))):
            layout = Layout("reshaped", shape_a, order)
            if find_runs(layout.reordered_factors, shape_b):
                yield layout
    else:
        for axes_of_b in permutations(range(len(shape_b))):
            factors = tuple(shape_b[axis] for axis in axes_of_b)
            if find_runs(factors, shape_a):
                yield Layout("reshaped", factors, tuple(axes_of_b.index(axis) for axis in range(len(shape_b))))


def _describe_movement(layout: Layout) -> tuple[Shape, Shape]:
    """Return what two layouts share exactly if they put the values in the same order.

    That is the length and the stride in A of each group of factors that stay neighbours, in the order of B.
    """
    lengths: list[int] = []
    strides: list[int] = []
    for factor in layout.order:
        length = layout.factors[factor]
        stride = prod(layout.factors[factor + 1 :])
        if strides and strides[-1] == length * stride:
            lengths[-1] *= length
            strides[-1] = stride
        elif length > 1:
            lengths.append(length)
            strides.append(stride)
    return (tuple(lengths), tuple(strides)) if len(lengths) > 1 else ((), ())


def _iter_rotary_layouts(shape: Shape) -> Iterator[Layout]:
    """Yield, for each size that a head may have, the layout that interleaves its two halves, and the inverse."""
    if len(shape) not in (1, 2):
        return
    rows, *columns = shape
    order = (*_ROTARY_ORDER, 3) if columns else _ROTARY_ORDER
    for head_size in range(_MIN_HEAD_SIZE, _MAX_HEAD_SIZE + 1, 2):
        heads, remainder = divmod(rows, head_size)
        if not remainder and heads <= _MAX_HEADS:
            yield Layout("permuted", (heads, 2, head_size // 2, *columns), order)
            if head_size > _MIN_HEAD_SIZE:  # With two pairs of rows, the layout is its own inverse.
                yield Layout("permuted", (heads, head_size // 2, 2, *columns), order)


@lru_cache(maxsize=1024)
def plan_probe(layout: Layout, shape_a: Shape, shape_b: Shape) -> Probe:
    """Return the probe for two shapes that `layout` fits."""
    size = prod(shape_a)
    if not layout.factors:
        # A square of a matrix says more than a part of its first row, which in an embedding is often zero.
        has_same_axes = drop_unit_axes(shape_a) == drop_unit_axes(shape_b)
        factors = (drop_unit_axes(shape_a) if has_same_axes else ()) or (size,)
        layout = Layout(layout.kind, factors, tuple(range(len(factors))))
    lengths = layout.reordered_factors
    box = lengths if size <= MAX_WHOLE_VALUES else _choose_box(layout, shape_a, shape_b)
    indices = list(np.indices(box).reshape(len(box), -1))
    indices_in_a = [indices[layout.order.index(factor)] for factor in range(len(box))]
    return Probe(np.ravel_multi_index(indices_in_a, layout.factors), np.ravel_multi_index(indices, lengths))


def _choose_box(layout: Layout, shape_a: Shape, shape_b: Shape) -> Shape:
    """Return how many indices to take of each reordered factor: two at least, so that the layout shows.

    A factor that does not end its axis grows last, since each of its steps skips many rows or columns.
    """
    lengths = layout.reordered_factors
    axes = layout.group_factors(shape_a, shape_b) or []
    outer = {position for axis in axes for position in axis[:-1]}
    box = [min(2, length) for length in lengths]
    while prod(box) < _VALUES_PER_CORNER:
        growable = [position for position, length in enumerate(lengths) if box[position] < length]
        position = min(growable, key=lambda position: (position in outer, box[position]))
        box[position] = min(lengths[position], 2 * box[position])
    return tuple(box)


@lru_cache(maxsize=256)
def _list_initial_samples(size: int) -> tuple[bytes, bytes]:
    return np.zeros(size, _SAMPLE_DTYPE).tobytes(), np.ones(size, _SAMPLE_DTYPE).tobytes()


def read_samples(
    engine: Engine, key: str, tensors: Mapping[str, Tensor], wanted: Iterable[tuple[Shape, Array]]
) -> Samples:
    """Read of each tensor the positions that are `wanted` for its shape."""
    positions = _merge_positions(wanted)
    corners = {shape: _find_corner(shape, shape_positions) for shape, shape_positions in positions.items()}
    reads = [_plan_first_corner(name, tensor, corners[tensor.shape]) for name, tensor in tensors.items()]
    for name, tensor in tensors.items():
        if tensor.size > MAX_WHOLE_VALUES:
            reads.append(_plan_last_corner(name, tensor, corners[tensor.shape]))
    results = engine.fold(key, _SampleFold([read.picks for read in reads]), [read.unit for read in reads])

    values: dict[str, Array] = {}
    errors = {}
    for (name, _, _), result in zip(reads, results, strict=True):
        if isinstance(result, CkptoolError):
            errors[name] = result
            continue
        row = np.frombuffer(result, _SAMPLE_DTYPE)[np.newaxis]
        if name in values:  # This is the last corner, whose positions count from the end.
            values[name] = np.concatenate([values[name], row[:, ::-1]])
        else:
            values[name] = row
    return Samples(positions, {name: rows for name, rows in values.items() if name not in errors}, errors)


def _plan_first_corner(name: str, tensor: Tensor, corner: _Corner) -> _CornerRead:
    region = tuple(range(length) for length in corner.shape)
    return _CornerRead(name, WorkUnit(tensor, tensor.name, Selection(region, corner.shape)), corner.positions)


def _plan_last_corner(name: str, tensor: Tensor, corner: _Corner) -> _CornerRead:
    region = tuple(range(stop - length, stop) for stop, length in zip(tensor.shape, corner.shape, strict=True))
    picks = prod(corner.shape) - 1 - corner.positions[::-1]
    return _CornerRead(name, WorkUnit(tensor, tensor.name, Selection(region, corner.shape)), picks)


def _merge_positions(wanted: Iterable[tuple[Shape, Array]]) -> dict[Shape, Array]:
    arrays_of_shape = defaultdict(list)
    for shape, positions in wanted:
        arrays_of_shape[shape].append(positions)
    return {shape: np.unique(np.concatenate(arrays)) for shape, arrays in arrays_of_shape.items()}


def _find_corner(shape: Shape, positions: Array) -> _Corner:
    if not shape:
        return _Corner(shape, positions)
    indices = np.unravel_index(positions, shape)
    corner_shape = tuple(int(axis.max()) + 1 for axis in indices)
    return _Corner(corner_shape, np.ravel_multi_index(indices, corner_shape))


class _SampleFold(Fold[bytes, bytes]):
    """Picks some values of each work unit, as float32. A NaN or an infinity becomes zero."""

    partial_type = bytes
    result_type = bytes
    counts_as_progress = False
    keeps_values = False

    def __init__(self, picks: Sequence[Array]) -> None:
        """`picks` has the sorted flat positions to keep of each unit."""
        self._picks = picks

    def can_run_on_cluster(self, work: int) -> bool:
        return False

    def transform(self, records: list[Record]) -> list[bytes]:
        with np.errstate(over="ignore"):
            return [self._pick(record) for record in records]

    def _pick(self, record: Record) -> bytes:
        positions = self._picks[record.work]
        if record.offset or not record.last:
            start, stop = positions.searchsorted([record.offset, record.offset + record.size])
            positions = positions[start:stop] - record.offset
        values = widen_to_numpy(record.value.take(positions)).real.astype(_SAMPLE_DTYPE)
        values[~np.isfinite(values)] = 0
        return values.tobytes()

    def merge(self, partial: bytes | None, record: Record) -> bytes:
        picked: bytes = record.value
        return (partial or b"") + picked

    def finish(self, work: int, partial: bytes) -> bytes:
        return partial
