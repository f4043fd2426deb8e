"""Works out which indices of a distributed tensor each of its shards holds. It does no I/O."""

from __future__ import annotations

from functools import lru_cache
from itertools import accumulate, product
from operator import mul
from typing import TypeAlias

from ckptool.tables.rank_shares import ListedLayout, MeshLayout, Split
from ckptool.tensors.selection import Shape
from ckptool.tensors.tiling import divide_rounding_up

Runs: TypeAlias = list[list[range]]
"""For each axis, a shard holds these runs of indices, end to end. Only a strided split gives more than one."""


@lru_cache(maxsize=64)  # The layers of a model repeat a few shapes.
def list_shards(layout: MeshLayout | ListedLayout, shape: Shape, *, as_fully_shard: bool) -> list[tuple[Shape, Runs]]:
    """Return the key and the indices of each shard that is not empty.

    With `as_fully_shard`, a strided split cuts what the splits after it have left to a rank, and does not come first.
    """
    shards = []
    if isinstance(layout, ListedLayout):
        for start, sizes in layout.boxes:
            if 0 not in sizes:
                shards.append((start, [[range(first, first + size)] for first, size in zip(start, sizes, strict=True)]))
    elif 0 not in shape:
        cuts = _nest_strided_splits(layout.splits) if as_fully_shard else list(enumerate(layout.splits))
        for chunk_numbers in product(*(range(split.chunk_count) for split in layout.splits)):
            runs = [[range(size)] for size in shape]
            for position, split in cuts:
                runs[split.axis] = _take_split(runs[split.axis], split, chunk_numbers[position])
            if all(runs):
                shards.append((chunk_numbers, runs))
    return shards


def measure_shard(runs: Runs) -> Shape:
    """Return the shape in which a shard is stored."""
    return tuple(sum(len(run) for run in axis) for axis in runs)


def _nest_strided_splits(splits: tuple[Split, ...]) -> list[tuple[int, Split]]:
    """Return the splits with their positions, with each strided one as a plain one after those that make its factor."""
    cuts: list[tuple[int, Split]] = []
    for position, split in reversed(list(enumerate(splits))):
        factors = [other.chunk_count if other.axis == split.axis else 1 for _, other in cuts]
        part_counts = list(accumulate(factors, mul, initial=1))
        if split.split_factor not in part_counts:  # No split made its parts, as with the parts of a fused weight.
            return list(enumerate(splits))
        cuts.insert(part_counts.index(split.split_factor), (position, split._replace(split_factor=1)))
    return cuts


def _take_split(runs: list[range], split: Split, number: int) -> list[range]:
    """Return the indices that chunk `number` of a split takes from `runs`."""
    positions = range(sum(len(run) for run in runs))
    taken: list[range] = []
    for part in range(min(split.split_factor, len(positions))):
        chunk = _take_chunk(_take_chunk(positions, split.split_factor, part), split.chunk_count, number)
        offset = 0
        for run in runs:
            if indices := run[max(0, chunk.start - offset) : max(0, chunk.stop - offset)]:
                taken.append(indices)
            offset += len(run)
    return taken


def _take_chunk(positions: range, count: int, number: int) -> range:
    """Cut as `torch.chunk` does: the chunks have one size, except that the last ones may be shorter or empty."""
    size = divide_rounding_up(len(positions), count)
    return positions[number * size : (number + 1) * size]
