"""Cuts a selection into blocks, and defines the interface through which the record reader reads them.

States count blocks, so a change to their edges needs a new state version.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from msgspec import Struct

from ckptool.assembly.derived import Hit
from ckptool.storage.store import Extent, Store
from ckptool.tables.checksums import PartialCrc
from ckptool.tensors import tiling
from ckptool.tensors.boxes import subregion
from ckptool.tensors.selection import Region, Selection, Shape, region_shape

Order: TypeAlias = Literal["c", "storage"]
"""The order of blocks: either the C order of the values, or the order in which they lie in the files."""


class Block(Struct, gc=False):
    """A few MiB of a selection. Its edges depend only on the selection, the dtype and the stored layout."""

    region: Region
    nbytes: int
    last: bool
    sequential: bool = False
    """Whether it must be read after the block before it, and not beside it."""
    tensors: int = 1
    """How many tensors the block holds, which is more than one only for a bundle."""


class ChecksumProgress(NamedTuple):
    """What one block has read towards the checksum of a piece that spans several blocks."""

    piece: Shape
    """The start of the piece, which no other piece of the tensor has."""
    spans: Sequence[PartialCrc]
    final: bool
    """Whether no later block touches the piece."""


class Readable(Protocol):
    """A tensor, or something that a job makes of tensors, such as a pair or a bundle."""

    @property
    def stores(self) -> Sequence[Store]:
        """The stores that it reads from."""

    def iter_blocks(self, selection: Selection, order: Order, block_bytes: int, first: int = 0) -> Iterator[Block]:
        """Yield the blocks from number `first` on. Every selection has at least one."""

    def locate(self, region: Region) -> Sequence[Extent]:
        """Return roughly where the small pieces lie that a block takes whole, so that their reads can be merged."""

    def read_block(self, selection: Selection, region: Region, verify: bool) -> tuple[Any, Sequence[ChecksumProgress]]:
        """Return the values in one block's region. Any thread may call this, in any order."""

    def advance_checksum(self, progress: ChecksumProgress) -> Sequence[PartialCrc]:
        """Check the checksum of a piece if `progress` is final. Otherwise return its CRCs so far, joined up."""


class _Grid(NamedTuple):
    """A region that is cut into tiles of one shape. The last of `axes` varies fastest."""

    region: Region
    tile: Shape
    axes: Sequence[int]


def iter_block_regions(
    region: Region, hits: Sequence[Hit], order: Order, max_values: int, first: int
) -> Iterator[tuple[Region, bool]]:
    """Yield the region of each block from number `first` on, and whether it is the last."""
    if order == "c":
        first_piece = hits[0][0]
        tile = tiling.c_order_tile(region_shape(region), max_values, first_piece.chunk)
        grids = [_Grid(region, tile, range(len(region)))]
    else:
        grids = _plan_storage_order(region, hits, max_values)
    counts = [tiling.count_tiles(grid.region, grid.tile) for grid in grids]
    remaining = sum(counts) - first
    for grid, count in zip(grids, counts, strict=True):
        for tile_region in tiling.iter_tiles(grid.region, grid.tile, grid.axes, first):
            remaining -= 1
            yield tile_region, remaining == 0
        first = max(0, first - count)


def _plan_storage_order(region: Region, hits: Sequence[Hit], max_values: int) -> list[_Grid]:
    """Return a grid for each piece, such that every file is read from front to back."""
    grids = []
    for piece, positions in sorted(hits, key=lambda hit: (hit[0].file, hit[0].position)):
        part = tuple(axis if axis.step > 0 else axis[::-1] for axis in subregion(region, positions))
        if prod(region_shape(part)) <= max_values and not piece.chunk:
            # It is one block whatever the order of its axes, which a piece may have to read its header to tell.
            grids.append(_Grid(part, region_shape(part), range(len(part))))
            continue
        tile = tiling.storage_order_tile(region_shape(part), max_values, piece.axes, piece.chunk)
        grids.append(_Grid(part, tile, piece.axes))
    return grids
