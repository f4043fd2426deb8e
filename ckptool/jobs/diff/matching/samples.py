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
from itertools import groupby, permutations
from math import prod
from typing import NamedTuple

import numpy as np

from ckptool.errors import CkptoolError
from ckptool.jobs.bundling import BundleFold, fold_with_bundles
from ckptool.jobs.selections import order_by_storage
from ckptool.pipeline.engine import Engine
from ckptool.pipeline.records import Fold, Record, WorkUnit
from ckptool.reader.bundles import MemberGroup
from ckptool.reader.tensor import Tensor
from ckptool.tensors.dtypes import Array, widen_to_numpy
from ckptool.tensors.layouts import RESHAPED, SAME, Layout, find_runs, swap_last_axes
from ckptool.tensors.selection import Selection, Shape, select_all

_MAX_PERMUTED_AXES = 5
_MIN_HEAD_SIZE = 4
_MAX_HEAD_SIZE = 256
_MAX_HEADS = 256
_ROTARY_ORDER = (0, 2, 1)

_VALUES_PER_CORNER = 256
MAX_WHOLE_VALUES = 2 * _VALUES_PER_CORNER
"""A tensor of up to this many values is taken whole. States hold samples, so a change here needs a new version."""
_MAX_VALUES_TO_READ_WHOLE = 16 * 1024
"""One read of so many values costs less than those of two corners."""

_SAMPLE_DTYPE = np.dtype("<f4")


class Probe(NamedTuple):
    """The flat positions of some values in A, and those of the same values in B."""

    positions_a: Array
    positions_b: Array


class Samples:
    """Some values of the tensors of one checkpoint. They take a few kilobytes a tensor, whatever its size."""

    def __init__(
        self, positions: Mapping[Shape, Array], values: Mapping[str, bytes], errors: dict[str, CkptoolError]
    ) -> None:
        """`values` has those at the sorted `positions` of each tensor's shape."""
        self._positions = positions
        self._values = values
        self.errors = errors
        """The tensors that could not be read, and so have no sample."""

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def take(self, names: Sequence[str], shape: Shape, positions: Array) -> Array:
        """Return a row for each of some tensors of one shape, with its values at `positions` from either end."""
        columns = self._positions[shape].searchsorted(_add_last_corner(shape, positions))
        values = np.frombuffer(b"".join([self._values[name] for name in names]), _SAMPLE_DTYPE)
        return _take_columns(values.reshape(len(names), -1), columns).astype(np.float64)

    def is_blank(self, name: str) -> bool:
        """Return whether every sampled value is zero or not finite."""
        return not np.frombuffer(self._values[name], _SAMPLE_DTYPE).any()

    def is_initial(self, name: str) -> bool:
        """Return whether the sample is all zeros or all ones, as that of any untrained bias or norm is."""
        sample = self._values[name]
        return sample in _list_initial_samples(len(sample))


class _Corners(NamedTuple):
    """How to read the sample of a tensor of some shape."""

    boxes: list[Selection]
    picks: list[Array]
    """The sorted flat positions to keep of each box."""
    order: Array
    """Which of all the picked values make up the sample. The boxes may overlap."""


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
def _list_initial_samples(nbytes: int) -> tuple[bytes, bytes]:
    return bytes(nbytes), np.ones(nbytes // _SAMPLE_DTYPE.itemsize, _SAMPLE_DTYPE).tobytes()


def read_samples(
    engine: Engine, key: str, tensors: Mapping[str, Tensor], wanted: Iterable[tuple[Shape, Array]]
) -> Samples:
    """Read of each tensor the positions that are `wanted` for its shape, from either end."""
    first_corners = _merge_positions(wanted)
    positions = {shape: np.unique(_add_last_corner(shape, corner)) for shape, corner in first_corners.items()}
    order = order_by_storage(list(tensors.values()))
    given_names = list(tensors)
    names = [given_names[position] for position in order]
    stored = [tensors[name] for name in names]

    def read_singly(numbers: list[int]) -> list[bytes | CkptoolError]:
        return _read_corners(engine, key, [stored[number] for number in numbers], first_corners)

    values, errors = {}, {}
    results = fold_with_bundles(engine, key, [stored], _BundleSampleFold(positions), read_singly)
    for name, result in zip(names, results, strict=True):
        if isinstance(result, CkptoolError):
            errors[name] = result
        else:
            values[name] = result
    return Samples(positions, values, errors)


def _merge_positions(wanted: Iterable[tuple[Shape, Array]]) -> dict[Shape, Array]:
    arrays_of_shape = defaultdict(list)
    for shape, positions in wanted:
        arrays_of_shape[shape].append(positions)
    return {shape: np.unique(np.concatenate(arrays)) for shape, arrays in arrays_of_shape.items()}


def _add_last_corner(shape: Shape, positions: Array) -> Array:
    """Return the positions, and the same counted from the end unless the tensor is small enough to be taken whole."""
    size = prod(shape)
    return positions if size <= MAX_WHOLE_VALUES else np.concatenate([positions, size - 1 - positions])


def _read_corners(
    engine: Engine, key: str, tensors: Sequence[Tensor], first_corners: Mapping[Shape, Array]
) -> list[bytes | CkptoolError]:
    """Return the sample of each tensor, for which only the box at each of its corners is read."""
    plans = {shape: _plan_corners(shape, first_corners[shape]) for shape in {tensor.shape for tensor in tensors}}
    units = [WorkUnit(tensor, tensor.name, box) for tensor in tensors for box in plans[tensor.shape].boxes]
    picks = [picks for tensor in tensors for picks in plans[tensor.shape].picks]
    results = iter(engine.fold(key, _SampleFold(picks), units))
    samples: list[bytes | CkptoolError] = []
    for tensor in tensors:
        plan = plans[tensor.shape]
        corners = [next(results) for _ in plan.boxes]
        if errors := [corner for corner in corners if isinstance(corner, CkptoolError)]:
            samples.append(errors[0])
        else:
            picked = b"".join(corner for corner in corners if isinstance(corner, bytes))
            samples.append(np.frombuffer(picked, _SAMPLE_DTYPE)[plan.order].tobytes())
    return samples


def _plan_corners(shape: Shape, positions: Array) -> _Corners:
    if prod(shape) <= _MAX_VALUES_TO_READ_WHOLE:
        picks = np.unique(_add_last_corner(shape, positions))
        return _Corners([select_all(shape)], [picks], np.arange(len(picks)))
    indices = np.unravel_index(positions, shape)
    box = tuple(int(axis.max()) + 1 for axis in indices)
    picks = np.ravel_multi_index(indices, box)
    last_region = tuple(range(stop - length, stop) for stop, length in zip(shape, box, strict=True))
    _, order = np.unique(np.concatenate([positions, prod(shape) - 1 - positions[::-1]]), return_index=True)
    return _Corners([select_all(box), Selection(last_region, box)], [picks, prod(box) - 1 - picks[::-1]], order)


def _take_columns(rows: Array, columns: Array) -> Array:
    """Return some columns. Of small tensors all are mostly wanted, which needs no copy."""
    return rows if np.array_equal(columns, np.arange(rows.shape[1])) else rows.take(columns, axis=1)


def _to_sample(values: Array) -> Array:
    """Return values as float32. A NaN or an infinity becomes zero."""
    with np.errstate(over="ignore"):
        sample: Array = widen_to_numpy(values).real.astype(_SAMPLE_DTYPE)
    sample[~np.isfinite(sample)] = 0
    return sample


class _BundleSampleFold(BundleFold[bytes]):
    """Picks the sample of each member of a bundle of small tensors."""

    partial_type = list[bytes]
    result_type = list[bytes]
    counts_as_progress = False

    def __init__(self, positions: Mapping[Shape, Array]) -> None:
        self._positions = positions

    def can_run_on_cluster(self, work: int) -> bool:
        return False

    def transform_group(self, group: MemberGroup) -> Sequence[bytes]:
        values = _to_sample(group.values[0])
        samples: list[bytes] = []
        for shape, run in groupby(group.shapes):
            count, size = len(list(run)), prod(shape)
            rows, values = values[: count * size].reshape(count, size), values[count * size :]
            samples += map(np.ndarray.tobytes, _take_columns(rows, self._positions[shape]))
        return samples


class ValuesFold(Fold[bytes, bytes]):
    """Gives the values of each work unit as float32. A NaN or an infinity becomes zero."""

    partial_type = bytes
    result_type = bytes
    counts_as_progress = False
    keeps_values = False

    def can_run_on_cluster(self, work: int) -> bool:
        return False

    def transform(self, records: list[Record]) -> list[bytes]:
        return [_to_sample(record.value).tobytes() for record in records]

    def merge(self, partial: bytes | None, record: Record) -> bytes:
        values: bytes = record.value
        return (partial or b"") + values

    def finish(self, work: int, partial: bytes) -> bytes:
        return partial


class _SampleFold(ValuesFold):
    """Picks some values of each work unit."""

    def __init__(self, picks: Sequence[Array]) -> None:
        """`picks` has the sorted flat positions to keep of each unit."""
        self._picks = picks

    def transform(self, records: list[Record]) -> list[bytes]:
        return [self._pick(record) for record in records]

    def _pick(self, record: Record) -> bytes:
        positions = self._picks[record.work]
        if record.offset or not record.last:
            start, stop = positions.searchsorted([record.offset, record.offset + record.size])
            positions = positions[start:stop] - record.offset
        return _to_sample(record.value.take(positions)).tobytes()
