"""Describes how the values of a tensor A lie in a tensor B, and maps parts of one to parts of the other."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Literal, TypeAlias

from msgspec import Struct

from ckptool.tensors.selection import Region, Shape

LayoutKind: TypeAlias = Literal["same", "transposed", "reshaped", "permuted"]


class Layout(Struct, frozen=True, gc=False):
    """How A becomes B: `A.reshape(factors).transpose(order).reshape(B.shape)`. States save its fields by name.

    Each axis of A is a run of the factors, and each axis of B is a run of the factors in their new order.
    A layout without factors keeps the values in their order.
    """

    kind: LayoutKind
    factors: Shape = ()
    order: tuple[int, ...] = ()

    @property
    def reordered_factors(self) -> Shape:
        """The factors in the order that they have in B."""
        return tuple(self.factors[factor] for factor in self.order)

    def keeps_axes(self, shape_b: Shape) -> bool:
        """Return whether each axis of B is one of A, in which case a slice of one is a slice of the other."""
        return self.kind == "same" or (self.kind != "reshaped" and len(self.factors) == len(shape_b))

    def restore_order(self, region: Region) -> Region:
        """Return a region of the reordered factors as one of the factors in A's order."""
        return _restore_order(self.order, region)

    def group_factors(self, shape_a: Shape, shape_b: Shape) -> list[list[int]] | None:
        """Return the factors of each axis of A and B, as positions in B's order, or None if the shapes do not fit."""
        runs_a = find_runs(self.factors, shape_a)
        runs_b = find_runs(self.reordered_factors, shape_b)
        if runs_a is None or runs_b is None:
            return None
        groups_a = [[self.order.index(factor) for factor in run] for run in runs_a]
        return groups_a + [list(run) for run in runs_b]


@lru_cache(maxsize=1024)
def _restore_order(order: tuple[int, ...], region: Region) -> Region:
    return tuple(region[order.index(factor)] for factor in range(len(order)))


SAME = Layout("same")
RESHAPED = Layout("reshaped")


def swap_last_axes(shape: Shape) -> Layout:
    """Return the layout that swaps the last two axes of a tensor."""
    *leading, rows, columns = range(len(shape))
    return Layout("transposed", shape, (*leading, columns, rows))


@lru_cache(maxsize=1024)
def find_runs(factors: Shape, shape: Shape) -> tuple[range, ...] | None:
    """Return which consecutive factors multiply to each axis of `shape`, or None if they do not."""
    if factors == shape:
        return tuple(range(axis, axis + 1) for axis in range(len(shape)))
    runs = []
    stop = 0
    for length in shape:
        start = stop
        while stop < len(factors) and prod(factors[start:stop]) < length:
            stop += 1
        if prod(factors[start:stop]) != length:
            return None
        runs.append(range(start, stop))
    return tuple(runs) if stop == len(factors) else None


@lru_cache(maxsize=1024)  # Many small tensors have the same shapes.
def join_factors(region: Region, factors: Shape, shape: Shape) -> Region:
    """Return the region of a tensor of `shape` that holds a region of its factors.

    Within each axis, the indices must be evenly spaced. They are if only one factor takes several, or if all the
    factors after the first are whole.
    """
    runs = find_runs(factors, shape)
    assert runs is not None
    joined = []
    for run in runs:
        start = 0
        step = 1
        count = 1
        for factor in run:
            indices = region[factor]
            start = start * factors[factor] + indices.start
            step = indices.step if len(indices) > 1 else step * factors[factor]
            count *= len(indices)
        if count <= 1:
            step = 1
        joined.append(range(start, start + count * step, step))
    return tuple(joined)


@lru_cache(maxsize=1024)
def find_smallest_tile(layout: Layout, shape_a: Shape, shape_b: Shape) -> Shape:
    """Return the smallest tile of the reordered factors that is a box in both A and B.

    Only a factor that leads its axis on both sides can be cut, so the tile takes the others whole.
    """
    lengths = layout.reordered_factors
    tile = [1] * len(lengths)
    for group in layout.group_factors(shape_a, shape_b) or []:
        for position in group[1:]:
            tile[position] = lengths[position]
    return tuple(tile)


def grow_tile(layout: Layout, smallest: Shape, lengths: Shape, max_values: int, sides: Sequence[int]) -> Shape:
    """Return a tile of up to `max_values` values whose runs of neighbouring values are long on `sides`: 0 is A, 1 is B.

    Whole rows of B would be thin columns of a transposed A, and each would cost a pass over all of it.
    States count these tiles, so a change here needs a new state version.
    """
    if prod(lengths) <= max_values:
        return lengths
    tile = list(smallest)
    positions_in_a = [layout.order.index(factor) for factor in range(len(tile))]
    positions_of_side = (positions_in_a, list(range(len(tile))))
    while 2 * prod(tile) <= max_values and tuple(tile) != lengths:
        _, position = min(_measure_run(tile, lengths, positions_of_side[side]) for side in sides)
        tile[position] = min(lengths[position], 2 * tile[position])
    return tuple(tile)


def _measure_run(tile: list[int], lengths: Shape, positions: list[int]) -> tuple[int, int]:
    """Return how many values of a tile lie side by side in one tensor, and the factor whose cut ends that run."""
    run_values = 1
    for position in reversed(positions):
        run_values *= tile[position]
        if tile[position] < lengths[position]:
            break
    return run_values, position
