"""Parses NumPy's basic indices, and reduces each to one range of indices for each axis of a tensor."""

from __future__ import annotations

import operator
from functools import lru_cache
from math import prod
from typing import Any, TypeAlias

from msgspec import Struct

from ckptool.errors import SelectionError

Shape: TypeAlias = tuple[int, ...]
Region: TypeAlias = tuple[range, ...]
"""The indices that are taken along each axis of a tensor. A range may descend."""


class Selection(Struct, frozen=True, gc=False):
    """What an index takes from a tensor: which values, and the shape that they come in."""

    region: Region
    shape: Shape
    """The shape that NumPy gives: without the axes that an integer took, and with those that `None` added."""

    @property
    def size(self) -> int:
        """How many values are selected."""
        return prod(self.shape)

    def flat_index(self, index: Shape) -> int:
        """Return the position among the selected values, in C order, of the tensor's value at `index`."""
        position = 0
        for axis, index_on_axis in zip(self.region, index, strict=True):
            position = position * len(axis) + axis.index(index_on_axis)
        return position


def region_shape(region: Region) -> Shape:
    """Return how many indices a region takes along each axis."""
    return tuple(map(len, region))


def has_unit_steps(region: Region) -> bool:
    """Return whether a region is a box, taken in ascending order."""
    for axis in region:  # noqa: SIM110  A loop over rows asks this for each, and `all` takes three times as long.
        if axis.step != 1:
            return False
    return True


@lru_cache(maxsize=1024)  # The many tensors of a checkpoint have few distinct shapes.
def select_all(shape: Shape) -> Selection:
    """Return the selection of a whole tensor."""
    return Selection(tuple(map(range, shape)), shape)


def unravel(flat: int, shape: Shape) -> Shape:
    """Return the index of the value at position `flat`, counted in C order, of an array of `shape`."""
    index = []
    for size in reversed(shape):
        flat, position = divmod(flat, size)
        index.append(position)
    return tuple(reversed(index))


def select(shape: Shape, index: object) -> Selection:
    """Return what `array[index]` takes from an array of `shape`, or raise `SelectionError`."""
    region = list(select_all(shape).region)
    selected_shape: list[int] = []
    axis = 0
    for item in _expand_ellipsis(shape, index):
        if item is None:
            selected_shape.append(1)
            continue
        if isinstance(item, slice):
            region[axis] = _slice_axis(shape[axis], item)
            selected_shape.append(len(region[axis]))
        else:
            region[axis] = _pick_from_axis(shape, axis, item)
        axis += 1
    return Selection(tuple(region), (*selected_shape, *shape[axis:]))


def _expand_ellipsis(shape: Shape, index: object) -> tuple[object, ...]:
    """Return the items of an index, with a whole slice for each axis that it leaves to its ellipsis."""
    items = index if isinstance(index, tuple) else (index,)
    ellipsis_position = None
    indexed_axes = 0
    for position, item in enumerate(items):
        if item is ...:
            if ellipsis_position is not None:
                raise SelectionError("an index can have only one ellipsis")
            ellipsis_position = position
        elif item is not None:
            indexed_axes += 1
    if indexed_axes > len(shape):
        raise SelectionError(f"too many indices: {indexed_axes} for shape {list(shape)}")
    if ellipsis_position is None:
        return items
    whole_slices = [slice(None)] * (len(shape) - indexed_axes)
    return (*items[:ellipsis_position], *whole_slices, *items[ellipsis_position + 1 :])


def _slice_axis(size: int, item: slice) -> range:
    """Return the indices that a slice takes from an axis. Where it takes one or none, the range has a step of 1."""
    try:
        taken = range(size)[item]
    except (TypeError, ValueError) as error:
        raise SelectionError(str(error)) from error
    if len(taken) > 1:
        return taken
    return range(taken[0], taken[0] + 1) if taken else range(0)


def _pick_from_axis(shape: Shape, axis: int, item: Any) -> range:
    """Return the one index that an integer takes from an axis, as a range."""
    try:
        if isinstance(item, bool):
            raise TypeError("a bool is a mask")
        position = range(shape[axis])[operator.index(item)]
    except TypeError as error:
        raise SelectionError(
            f"an index of type {type(item).__name__} is not a basic index", hint="Use integers, slices, ... and None."
        ) from error
    except IndexError:
        raise SelectionError(f"index {item} is out of range for axis {axis} of shape {list(shape)}") from None
    return range(position, position + 1)


def parse_index(text: str) -> tuple[object, ...]:
    """Parse an index as it is written between NumPy's brackets, such as `100:104, ::2`."""
    if text.strip() in ("", "()"):
        return ()
    try:
        return tuple(_parse_item(item.strip()) for item in text.strip().removesuffix(",").split(","))
    except (TypeError, ValueError):
        raise SelectionError(
            f"[{text}] is not a basic index", hint="Write it as in NumPy: [3], [100:104, ::2], [-1, ...]."
        ) from None


def _parse_item(item: str) -> object:
    if item == "...":
        return ...
    if item == "None":
        return None
    if ":" not in item:
        return int(item)
    bounds = [None if bound.strip() in ("", "None") else int(bound) for bound in item.split(":")]
    return slice(*bounds)
