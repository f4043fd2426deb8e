"""Reads the values that the probes need of each tensor. The reading is a fold, so a state keeps the samples."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np

from ckptool.errors import CkptoolError
from ckptool.jobs.diff.matching.probes import MAX_WHOLE_VALUES
from ckptool.pipeline.engine import Engine
from ckptool.pipeline.fold import Fold
from ckptool.pipeline.records import Record
from ckptool.pipeline.work_units import WorkUnit
from ckptool.reader.tensor import Tensor
from ckptool.tensors.dtypes import Array, widen_to_numpy
from ckptool.tensors.selection import Selection, Shape

_SAMPLE_DTYPE = np.dtype("<f4")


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
        """These tensors could not be read, and so have no sample."""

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


@lru_cache(maxsize=256)
def _list_initial_samples(size: int) -> tuple[bytes, bytes]:
    return np.zeros(size, _SAMPLE_DTYPE).tobytes(), np.ones(size, _SAMPLE_DTYPE).tobytes()


class _Corner(NamedTuple):
    """The box at a tensor's first corner that holds all the wanted values, and their flat positions in that box."""

    shape: Shape
    positions: Array


class _CornerRead(NamedTuple):
    """The reading of one corner of one tensor."""

    name: str
    unit: WorkUnit
    picks: Array
    """These sorted flat positions in the corner are kept."""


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
