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
    region: list[range] = []
    selected_shape: list[int] = []
    for item in _expand_ellipsis(shape, index):
        axis = len(region)
        if item is None:
            selected_shape.append(1)
        elif isinstance(item, slice):
            indices = _slice_axis(shape[axis], item)
            region.append(indices)
            selected_shape.append(len(indices))
        else:
            region.append(_pick_from_axis(shape, axis, item))
    return Selection(tuple(region), tuple(selected_shape))


def _expand_ellipsis(shape: Shape, index: object) -> list[object]:
    """Return the items of an index, with a whole slice for each axis that it leaves to its ellipsis or to its end."""
    items = list(index) if isinstance(index, tuple) else [index]
    ellipsis_positions = [position for position, item in enumerate(items) if item is ...]
    if len(ellipsis_positions) > 1:
        raise SelectionError("an index can have only one ellipsis")
    indexed_axes = sum(item is not None and item is not ... for item in items)
    if indexed_axes > len(shape):
        raise SelectionError(f"too many indices: {indexed_axes} for shape {list(shape)}")
    position = ellipsis_positions[0] if ellipsis_positions else len(items)
    whole_slices = [slice(None)] * (len(shape) - indexed_axes)
    return [*items[:position], *whole_slices, *items[position + 1 :]]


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
