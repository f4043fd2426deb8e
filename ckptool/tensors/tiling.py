"""Cuts a region of a tensor into the blocks that a job reads one at a time, or between the chunks that hold it.

A *tile* is the shape that those blocks have; the last along an axis may be shorter. A *chunk* is the unit in which a
format stores and decodes values. Saved states count blocks, so a change here needs a new state version.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod

from ckptool.tensors.boxes import positions_within
from ckptool.tensors.selection import Region, Shape, region_shape, unravel

_MAX_GROWTH = 8
"""A C-order tile may be this many times larger than was asked for, in order to end where the stored chunks end."""


def c_order_tile(shape: Shape, max_values: int, chunk: Shape | None = None) -> Shape:
    """Return a tile of about `max_values` values whose blocks, one after another, give those of `shape` in C order.

    It takes the last axes whole, a part of the axis before them, and one index of each earlier axis.
    """
    tile = [1] * len(shape)
    max_length = max_values
    for axis in reversed(range(len(shape))):
        if shape[axis] <= max_length:
            tile[axis] = shape[axis]
            max_length //= shape[axis]
            continue
        chunk_length = min(chunk[axis], shape[axis]) if chunk else 1
        if chunk_length <= max_length * _MAX_GROWTH:
            whole_chunks = max(1, max_length // chunk_length)
            tile[axis] = whole_chunks * chunk_length
        else:
            tile[axis] = max_length
        break
    return tuple(tile)


def storage_order_tile(shape: Shape, max_values: int, axes: Sequence[int], chunk: Shape | None) -> Shape:
    """Return a tile of as many whole chunks as fit in `max_values` values, and of at least one.

    `axes` are in storage order. The tile grows first along the last of them, whose values lie next to each other.
    """
    tile = [1] * len(shape)
    if chunk:
        tile = [min(chunk_length, length) for chunk_length, length in zip(chunk, shape, strict=False)]
    for axis in reversed(axes):
        repeats = max(1, max_values // prod(tile))
        tile[axis] = min(shape[axis], tile[axis] * repeats)
        if tile[axis] < shape[axis]:
            break
    return tuple(tile)


def divide_rounding_up(dividend: int, divisor: int) -> int:
    """Return how many parts of length `divisor` it takes to cover the length `dividend`."""
    return (dividend + divisor - 1) // divisor


def count_tiles(region: Region, tile: Shape) -> int:
    """Return how many blocks `iter_tiles` cuts `region` into."""
    return prod(divide_rounding_up(len(axis), length) for axis, length in zip(region, tile, strict=True))


def iter_tiles(region: Region, tile: Shape, axes: Sequence[int], first: int = 0) -> Iterator[Region]:
    """Yield the region of each block, from block number `first` on. The last of `axes` varies fastest."""
    grid_shape = tuple(divide_rounding_up(len(region[axis]), tile[axis]) for axis in axes)
    for number in range(first, prod(grid_shape)):
        block = list(region)
        for axis, position in zip(axes, unravel(number, grid_shape), strict=True):
            block[axis] = region[axis][position * tile[axis] : (position + 1) * tile[axis]]
        yield tuple(block)


def iter_flat_parts(region: Region, start: int, stop: int) -> Iterator[Region]:
    """Yield the few regions that together hold the values of `region` from `start` up to `stop`, counted in C order."""
    if not region:
        yield ()
        return
    # A row is all that lies at one index of the first axis.
    rows = region[0]
    row_region = region[1:]
    row_size = prod(region_shape(row_region))
    while start < stop:
        row, start_in_row = divmod(start, row_size)
        whole_rows = (stop - start) // row_size if start_in_row == 0 else 0
        if whole_rows:
            yield (rows[row : row + whole_rows], *row_region)
            start += whole_rows * row_size
        else:
            stop_in_row = min(row_size, start_in_row + stop - start)
            for part in iter_flat_parts(row_region, start_in_row, stop_in_row):
                yield (rows[row : row + 1], *part)
            start += stop_in_row - start_in_row


def iter_grid_slices(axis: range, origin: int, length: int) -> Iterator[slice]:
    """Yield the positions in `axis` for each cell that it touches, of a grid that has an edge at `origin`."""
    position = 0
    while position < len(axis):
        low = axis[position] - (axis[position] - origin) % length
        positions = positions_within(axis, low, low + length)
        yield positions
        position = positions.stop


def count_chunks(region: Region, chunk: Shape) -> int:
    """Return how many chunks hold some of `region`, whose ranges ascend."""
    return prod(map(_count_cells, region, chunk))


def iter_chunk_groups(region: Region, chunk: Shape, max_chunks: int) -> Iterator[tuple[slice, ...]]:
    """Cut an ascending `region` between chunks, and yield the positions of parts that touch about `max_chunks`."""
    slices_by_axis = []
    for axis, length in zip(reversed(region), reversed(chunk), strict=True):
        count = _count_cells(axis, length)
        if count <= max_chunks:
            slices_by_axis.append([slice(0, len(axis))])
        else:
            group_length = divide_rounding_up(max_chunks * max(length, axis.step), length) * length
            slices_by_axis.append(list(iter_grid_slices(axis, 0, group_length)))
        max_chunks = max(1, max_chunks // count)
    return product(*reversed(slices_by_axis))


def _count_cells(axis: range, length: int) -> int:
    return min(len(axis), axis[-1] // length - axis[0] // length + 1)
