"""Collects the scattered values of a region with few reads, without holding all that lies between them."""

from collections.abc import Callable, Iterator
from math import prod
from typing import TypeAlias

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ckptool.tensors.dtypes import Array
from ckptool.tensors.selection import Region, Shape, region_shape

Fetch: TypeAlias = Callable[[list[int], int], Array]
"""A function that takes the starts of some runs and their common length, and returns their values as one flat array."""

_MIN_LONG_RUN = 64
_MAX_DIRECT_FETCHES = 16


def gather(fetch: Fetch, region: Region, strides: Shape, max_gap: int, max_fetch: int) -> Array:
    """Return the values of `region`. All sizes count values, and `strides` must descend.

    A gap of up to `max_gap` is read rather than skipped. One call of `fetch` asks for about `max_fetch` at the most,
    or for some times that if it reads long runs and no gaps.
    """
    outer_axes, length = _plan_runs(region, strides, max_gap)
    has_no_gaps = length == prod(region_shape(region[outer_axes:]))
    if has_no_gaps and length >= _MIN_LONG_RUN and prod(region_shape(region)) <= _MAX_DIRECT_FETCHES * max_fetch:
        return _fetch_part(fetch, region, strides, max_gap)  # What is fetched is the result, which saves a copy.
    result: Array | None = None
    for positions, part in _iter_parts(region, strides, max_gap, max_fetch):
        values = _fetch_part(fetch, part, strides, max_gap)
        if result is None:
            result = np.empty(region_shape(region), values.dtype)
        result[positions] = values
    assert result is not None
    return result


def _plan_runs(region: Region, strides: Shape, max_gap: int) -> tuple[int, int]:
    """Return how many leading axes need a run for each index, and the length of a run that spans the other axes."""
    outer_axes = len(region)
    length = 1
    while outer_axes:
        axis = region[outer_axes - 1]
        step = axis.step * strides[outer_axes - 1]
        if len(axis) > 1 and step - length > max_gap:
            break
        length += (len(axis) - 1) * step
        outer_axes -= 1
    return outer_axes, length


def _iter_parts(
    region: Region, strides: Shape, max_gap: int, max_fetch: int, index: tuple[slice, ...] = ()
) -> Iterator[tuple[tuple[slice, ...], Region]]:
    """Cut `region` along its slowest axes into parts small enough to fetch, and yield each after its result index.

    `index` has a slice for each axis that has been cut already.
    """
    outer_axes, length = _plan_runs(region, strides, max_gap)
    fetched_values = prod(region_shape(region[:outer_axes])) * length
    if fetched_values <= max_fetch:
        yield index, region
        return
    axis = len(index)
    size = len(region[axis])
    indices_per_part = max(1, size * max_fetch // fetched_values)
    for first in range(0, size, indices_per_part):
        within = slice(first, first + indices_per_part)
        part = (*region[:axis], region[axis][within], *region[axis + 1 :])
        if indices_per_part == 1:
            yield from _iter_parts(part, strides, max_gap, max_fetch, (*index, within))
        else:
            yield (*index, within), part


def _fetch_part(fetch: Fetch, region: Region, strides: Shape, max_gap: int) -> Array:
    """Fetch the runs that cover `region`, and pick its values out of them."""
    outer_axes, length = _plan_runs(region, strides, max_gap)
    steps = [axis.step * stride if len(axis) > 1 else 0 for axis, stride in zip(region, strides, strict=True)]
    starts = [sum(axis.start * stride for axis, stride in zip(region, strides, strict=True))]
    for axis, step in zip(region[:outer_axes], steps, strict=False):  # Each index of an outer axis starts a run.
        starts = [start + position * step for start in starts for position in range(len(axis))]
    runs = fetch(starts, length)
    plain = runs if runs.dtype == object else runs.view(f"V{runs.itemsize}")  # as_strided refuses ml_dtypes.
    shape = (len(starts), *region_shape(region[outer_axes:]))
    strides_bytes = [step * runs.itemsize for step in (length, *steps[outer_axes:])]
    return as_strided(plain, shape, strides_bytes).reshape(region_shape(region)).view(runs.dtype)
