"""Works out how a region of a tensor meets the boxes in which the tensor is stored.

A *box* is a rectangular part of a tensor. A *region* takes a range of indices along each axis, with any step. An
*index* counts along the tensor's axis, and a *position* counts along such a range: in `range(10, 20, 2)`, index 14 is
at position 2.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Generic, Protocol, TypeVar

from ckptool.tensors.selection import Region, Shape


class Box(Protocol):
    """Any object that gives a rectangular part of a tensor by its first index and its shape."""

    @property
    def start(self) -> Shape: ...
    @property
    def shape(self) -> Shape: ...


BoxT = TypeVar("BoxT", bound=Box)


def format_box(box: Box) -> str:
    """Return a box as a NumPy index, such as `[0:4, 8:16]`."""
    slices = [f"{start}:{start + size}" for start, size in zip(box.start, box.shape, strict=True)]
    return f"[{', '.join(slices)}]"


def positions_within(axis: range, low: int, high: int) -> slice:
    """Return the positions in `axis` of the indices from `low` up to, but not including, `high`."""
    if axis.step > 0:
        entry_index = low
        exit_index = high
    else:
        entry_index = high - 1
        exit_index = low - 1
    # Each of these is `(index - axis.start) / axis.step`, rounded up.
    start = max(0, -((axis.start - entry_index) // axis.step))
    stop = min(len(axis), -((axis.start - exit_index) // axis.step))
    return slice(start, max(start, stop))


def find_index(part: Region, region: Region) -> tuple[slice, ...]:
    """Return the positions in `region` of `part`, which has the same steps. This is the inverse of `subregion`."""
    starts = [axis.index(taken[0]) for taken, axis in zip(part, region, strict=True)]
    return tuple(slice(start, start + len(taken)) for start, taken in zip(starts, part, strict=True))


def intersect(region: Region, box: Box) -> tuple[slice, ...] | None:
    """Return the positions along each axis of `region` that fall in `box`, or None if the two do not meet."""
    positions = []
    for axis, start, size in zip(region, box.start, box.shape, strict=True):
        if axis.step == 1 and axis.start <= start and start + size <= axis.stop:  # This is by far the commonest case.
            within = slice(start - axis.start, start - axis.start + size)
        else:
            within = positions_within(axis, start, start + size)
        if within.start == within.stop:
            return None
        positions.append(within)
    return tuple(positions)


def count_positions(positions: Sequence[slice]) -> Shape:
    """Return how many positions `intersect` has found along each axis."""
    return tuple([within.stop - within.start for within in positions])


def subregion(region: Region, positions: Sequence[slice]) -> Region:
    """Return the part of `region` that lies at the given positions along each axis."""
    return tuple([axis[within] for axis, within in zip(region, positions, strict=True)])


def _boxes_overlap(a: Box, b: Box) -> bool:
    for a_start, a_size, b_start, b_size in zip(a.start, a.shape, b.start, b.shape, strict=True):
        if a_start >= b_start + b_size or b_start >= a_start + a_size:
            return False
    return True


class BoxIndex(Generic[BoxT]):
    """A tree that finds the boxes that meet a region, or each other, without looking at every box or pair of boxes.

    A node splits its boxes into children wherever a plane across one axis passes between them, and each child does the
    same. The boxes need not form a grid: those that no plane separates stay together in a leaf. A child with one box
    is that box itself, since a tensor that is sharded over many ranks would otherwise have a node for each.
    """

    _MAX_DEPTH = 32

    def __init__(self, boxes: Sequence[BoxT], depth: int = 0) -> None:
        # Only a leaf holds boxes. Any other node has children, each with its extent along `_split_axis`.
        self._boxes = [box for box in boxes if 0 not in box.shape]
        self._split_axis = 0
        self._children: list[BoxIndex[BoxT] | BoxT] = []
        self._child_starts: list[int] = []
        self._child_stops: list[int] = []
        if len(self._boxes) > 1 and depth < self._MAX_DEPTH:
            for axis in range(len(self._boxes[0].shape)):
                if self._try_split(axis, depth):
                    break

    def _try_split(self, axis: int, depth: int) -> bool:
        """Move the boxes into children if planes across `axis` separate them, and return whether any does."""
        groups: list[list[BoxT]] = []
        group_starts: list[int] = []
        group_stops: list[int] = []
        for box in sorted(self._boxes, key=lambda box: box.start[axis]):
            start = box.start[axis]
            stop = start + box.shape[axis]
            if not groups or start >= group_stops[-1]:
                groups.append([box])
                group_starts.append(start)
                group_stops.append(stop)
            else:
                groups[-1].append(box)
                group_stops[-1] = max(group_stops[-1], stop)
        if len(groups) == 1:
            return False
        self._boxes = []
        self._split_axis = axis
        self._children = [BoxIndex(group, depth + 1) if len(group) > 1 else group[0] for group in groups]
        self._child_starts = group_starts
        self._child_stops = group_stops
        return True

    def iter_hits(self, region: Region) -> Iterator[tuple[BoxT, tuple[slice, ...]]]:
        """Yield each box that holds some of `region`, with the positions in `region` that it holds."""
        for box in self._boxes:
            positions = intersect(region, box)
            if positions is not None:
                yield box, positions
        if not self._children or not region[self._split_axis]:
            return
        indices = region[self._split_axis]
        lowest, highest = sorted((indices[0], indices[-1]))
        first_child = bisect_right(self._child_stops, lowest)
        stop_child = bisect_left(self._child_starts, highest + 1)
        for child in self._children[first_child:stop_child]:
            if isinstance(child, BoxIndex):
                yield from child.iter_hits(region)
            elif (positions := intersect(region, child)) is not None:
                yield child, positions

    def find_overlap(self) -> tuple[BoxT, BoxT] | None:
        """Return two boxes that overlap, or None if no two do."""
        for a, b in combinations(self._boxes, 2):
            if _boxes_overlap(a, b):
                return a, b
        for child in self._children:
            if isinstance(child, BoxIndex) and (pair := child.find_overlap()):
                return pair
        return None
