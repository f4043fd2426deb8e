"""Lets a job read a view of tensors, a tensor as one flat row, or two tensors side by side in any layout."""

from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any

from msgspec.structs import replace

from ckptool.assembly.derived import Operand
from ckptool.assembly.views import swap_last_two, transpose
from ckptool.reader.blocks import Block, ChecksumProgress, Order
from ckptool.reader.tensor import Tensor
from ckptool.storage.store import Extent, Store
from ckptool.tables.checksums import PartialCrc
from ckptool.tensors.boxes import BoxIndex
from ckptool.tensors.dtypes import Array
from ckptool.tensors.layouts import Layout, find_smallest_tile, grow_tile, join_factors
from ckptool.tensors.names import Role
from ckptool.tensors.selection import Region, Selection, Shape, region_shape, select_all
from ckptool.tensors.tiling import c_order_tile, count_tiles, iter_flat_parts, iter_tiles

_BLOCKS_PER_TILE = 4
"""A tile of reordered values is larger than a block, since each of its rows may take a read of its own."""


class TensorView(Tensor):
    """The tensor that `make_view` makes of some tensors of one checkpoint, with the views of `assembly/views.py`.

    `make_view` is given an operand for each. It must be picklable for the tensor to be.
    """

    def __init__(self, make_view: Callable[..., Operand], *tensors: Tensor) -> None:
        self._make_view = make_view
        self._tensors = tensors
        for tensor in tensors:
            if tensor.name in tensor._catalog.boxes:
                tensor._open_other_shards()
        view = make_view(*(Operand(tensor.name, tensor.entry) for tensor in tensors))
        pieces = view.entry.pieces
        boxes = {} if len(pieces) == 1 and pieces[0].shape == view.shape else {view.name: BoxIndex(pieces)}
        catalog = replace(tensors[0]._catalog, entries={view.name: view.entry}, boxes=boxes)
        super().__init__(tensors[0]._checkpoint, view.name, catalog)

    def __reduce__(self) -> tuple[Any, ...]:
        return TensorView, (self._make_view, *self._tensors)

    def view_alike(self, *operands: Operand) -> Operand:
        """Return the same view of other operands."""
        return self._make_view(*operands)

    @property
    def role(self) -> Role:
        return self._tensors[0].role

    def _open_other_shards(self) -> bool:
        return False  # Its inputs have done so.


class Transposed(TensorView):
    """A tensor with its last two axes swapped, in the blocks that states of `export` count."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(transpose, tensor)

    def __reduce__(self) -> tuple[Any, ...]:
        return Transposed, self._tensors

    @staticmethod
    def stored_selection(selection: Selection) -> Selection:
        """Return what a selection takes of the tensor as it is stored."""
        region = swap_last_two(selection.region)
        return Selection(region, region_shape(region))

    def iter_blocks(self, selection: Selection, order: Order, block_bytes: int, first: int = 0) -> Iterator[Block]:
        if not selection.size:
            yield Block(selection.region, nbytes=0, last=True)
            return
        sequential = any(piece.sequential for piece in self.entry.pieces)
        max_values = max(1, _BLOCKS_PER_TILE * block_bytes // self.estimate_bytes(1))
        tile = c_order_tile(region_shape(selection.region), max_values)
        last_number = count_tiles(selection.region, tile) - 1
        for number, region in enumerate(iter_tiles(selection.region, tile, range(len(tile)), first), first):
            yield Block(region, self.estimate_bytes(prod(region_shape(region))), number == last_number, sequential)

    def read_block(
        self, selection: Selection, region: Region, verify: bool, *, side: int = 0
    ) -> tuple[Any, Sequence[ChecksumProgress]]:
        from ckptool.kernels.reordering import make_contiguous

        values, progress = super().read_block(selection, region, verify, side=side)
        # States know a piece by its start in the stored tensor.
        return make_contiguous(values), [step._replace(piece=swap_last_two(step.piece)) for step in progress]

    def advance_checksum(self, progress: ChecksumProgress) -> Sequence[PartialCrc]:
        return self._tensors[0].advance_checksum(progress)


class Flattened:
    """A selection, read as one row, in blocks of exactly `block_values` whatever its shape.

    A block's value is a list of arrays, which hold its values one after another.
    """

    def __init__(self, tensor: Tensor, selection: Selection, block_values: int) -> None:
        self._tensor = tensor
        self._inner = selection
        self._block_values = block_values
        self.selection = select_all((selection.size,))

    @property
    def stores(self) -> Sequence[Store]:
        return self._tensor.stores

    def iter_blocks(self, selection: Selection, order: Order, block_bytes: int, first: int = 0) -> Iterator[Block]:
        sequential = next(self._tensor.iter_blocks(self._inner, "c", block_bytes)).sequential
        end = max(1, selection.size)  # An empty selection has one block too.
        for start in range(first * self._block_values, end, self._block_values):
            taken = range(start, min(selection.size, start + self._block_values))
            nbytes = self._tensor.estimate_bytes(len(taken))
            yield Block((taken,), nbytes, last=taken.stop == selection.size, sequential=sequential)

    def locate(self, region: Region) -> Sequence[Extent]:
        parts = iter_flat_parts(self._inner.region, region[0].start, region[0].stop)
        return [extent for part in parts for extent in self._tensor.locate(part)]

    def read_block(self, selection: Selection, region: Region, verify: bool) -> tuple[Any, Sequence[ChecksumProgress]]:
        arrays = []
        all_progress: list[ChecksumProgress] = []
        for part in iter_flat_parts(self._inner.region, region[0].start, region[0].stop):
            values, progress = self._tensor.read_block(self._inner, part, verify)
            arrays.append(values)
            all_progress += progress
        return arrays, all_progress

    def advance_checksum(self, progress: ChecksumProgress) -> Sequence[PartialCrc]:
        return self._tensor.advance_checksum(progress)


class Paired:
    """Two tensors of one shape, read in step. A block's value is their two arrays. A subclass may take more."""

    def __init__(self, *tensors: Tensor) -> None:
        self._tensors = tensors

    @property
    def stores(self) -> Sequence[Store]:
        return [store for tensor in self._tensors for store in tensor.stores]

    def estimate_bytes(self, count: int) -> int:
        return sum([tensor.estimate_bytes(count) for tensor in self._tensors])

    def iter_blocks(self, selection: Selection, order: Order, block_bytes: int, first: int = 0) -> Iterator[Block]:
        for tensor in self._tensors:
            tensor.require_values(selection)
        smaller, larger = sorted(self._tensors, key=lambda tensor: tensor.estimate_bytes(selection.size))
        sequential = next(smaller.iter_blocks(selection, "c", block_bytes)).sequential
        for block in larger.iter_blocks(selection, "c", block_bytes, first):
            nbytes = self.estimate_bytes(prod(region_shape(block.region)))
            yield Block(block.region, nbytes, block.last, sequential or block.sequential)

    def locate(self, region: Region) -> Sequence[Extent]:
        extents: list[Extent] = []
        for side, tensor in enumerate(self._tensors):
            for part in self._find_parts(side, region):
                extents += tensor.locate(part)
        return extents

    def read_block(self, selection: Selection, region: Region, verify: bool) -> tuple[Any, Sequence[ChecksumProgress]]:
        progress: list[ChecksumProgress] = []
        return tuple(self._iter_sides(selection, region, verify, progress)), progress

    def _iter_sides(
        self, selection: Selection, region: Region, verify: bool, all_progress: list[ChecksumProgress]
    ) -> Iterator[Array]:
        """Yield each tensor's values of a block, and add what they bring to its checksums to `all_progress`."""
        for side, tensor in enumerate(self._tensors):
            own_selection = self._find_selection(side, selection)
            parts = []
            for part in self._find_parts(side, region):
                values, progress = tensor.read_block(own_selection, part, verify, side=side)
                parts.append(values)
                # The side goes in front of each piece's start, which tells the pieces of the tensors apart.
                all_progress += [step._replace(piece=(side, *step.piece)) for step in progress]
            yield _join_parts(parts)

    def _iter_tiles(self, selection: Selection, tile: Shape, first: int) -> Iterator[Block]:
        """Yield a block for each tile of the selection, from number `first` on."""
        sequential = False
        for side, tensor in enumerate(self._tensors):
            own_selection = self._find_selection(side, selection)
            tensor.require_values(own_selection)
            sequential |= any(piece.sequential for piece in tensor.entry.pieces)
        if first == 0 and tile == region_shape(selection.region):
            yield Block(selection.region, self.estimate_bytes(selection.size), last=True, sequential=sequential)
            return
        last_number = count_tiles(selection.region, tile) - 1
        for number, region in enumerate(iter_tiles(selection.region, tile, range(len(tile)), first), first):
            yield Block(region, self.estimate_bytes(prod(region_shape(region))), number == last_number, sequential)

    def _find_selection(self, side: int, selection: Selection) -> Selection:
        """Return what a selection of the pair takes from one tensor. Side 0 is A, and side 1 is B."""
        return selection

    def _find_parts(self, side: int, region: Region) -> list[Region]:
        """Return the regions of one tensor that hold a block of the pair."""
        return [region]

    def advance_checksum(self, progress: ChecksumProgress) -> Sequence[PartialCrc]:
        side, *start = progress.piece
        return self._tensors[side].advance_checksum(progress._replace(piece=tuple(start)))


def _join_parts(parts: list[Array]) -> Array:
    """Return the values of some arrays, one after another. A single array keeps its shape, and is not copied."""
    import numpy as np

    if not parts:
        return np.empty(0)
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=None)


class Subtracted(Paired):
    """Two tensors of numbers, read as their difference. A block's value is one array, B - A."""

    def read_block(self, selection: Selection, region: Region, verify: bool) -> tuple[Any, Sequence[ChecksumProgress]]:
        from ckptool.kernels.comparison import subtract_blocks

        (a, b), progress = super().read_block(selection, region, verify)
        return subtract_blocks(b, a), progress


class ReshapedPair(Paired):
    """All of two tensors of one size, each read as one flat row."""

    def iter_blocks(self, selection: Selection, order: Order, block_bytes: int, first: int = 0) -> Iterator[Block]:
        if not selection.size:
            return iter([Block(selection.region, nbytes=0, last=True)])
        block_values = max(1, 2 * block_bytes // max(1, self.estimate_bytes(1)))
        return self._iter_tiles(selection, (block_values,), first)

    def _find_selection(self, side: int, selection: Selection) -> Selection:
        return select_all(self._tensors[side].shape)

    def _find_parts(self, side: int, region: Region) -> list[Region]:
        whole = select_all(self._tensors[side].shape).region
        return list(iter_flat_parts(whole, region[0].start, region[0].stop))


class ReorderedPair(Paired):
    """Two tensors whose values lie in different orders, read in tiles that give those of A in the order of B.

    Its axes are the reordered factors of the layout. It can be sliced only if those are the axes of both tensors.
    """

    def __init__(self, a: Tensor, b: Tensor, layout: Layout) -> None:
        super().__init__(a, b)
        self._layout = layout

    def iter_blocks(self, selection: Selection, order: Order, block_bytes: int, first: int = 0) -> Iterator[Block]:
        a, b = self._tensors
        max_values = 2 * _BLOCKS_PER_TILE * block_bytes // max(1, self.estimate_bytes(1))
        smallest = find_smallest_tile(self._layout, a.shape, b.shape)
        sides = [side for side, tensor in enumerate(self._tensors) if is_costly_to_skip_in(tensor)] or [0, 1]
        tile = grow_tile(self._layout, smallest, region_shape(selection.region), max_values, sides)
        return self._iter_tiles(selection, tile, first)

    def read_block(self, selection: Selection, region: Region, verify: bool) -> tuple[Any, Sequence[ChecksumProgress]]:
        (a, b), progress = super().read_block(selection, region, verify)
        a = a.reshape(region_shape(self._layout.restore_order(region)))
        return (a.transpose(self._layout.order), b), progress

    def _find_selection(self, side: int, selection: Selection) -> Selection:
        [region] = self._find_parts(side, selection.region)
        return Selection(region, region_shape(region))

    def _find_parts(self, side: int, region: Region) -> list[Region]:
        a, b = self._tensors
        if side == 0:
            return [join_factors(self._layout.restore_order(region), self._layout.factors, a.shape)]
        if self._layout.keeps_axes(b.shape):
            return [region]
        return [join_factors(region, self._layout.reordered_factors, b.shape)]


def is_costly_to_skip_in(tensor: Tensor) -> bool:
    """Return whether a part of each row costs as much as the whole, as it does in a download or a compressed stream."""
    return any(store.is_remote for store in tensor.stores) or any(piece.sequential for piece in tensor.entry.pieces)
