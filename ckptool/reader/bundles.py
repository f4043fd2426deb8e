"""Reads many small tensors as one, since a trip through the pipeline would cost each more than its values do.

A bundle has a *side* for each checkpoint that takes part: one for `scan` and `verify`, and two for `diff`.
Each of its members has one tensor on every side, and those have one shape, or a layout that
leads from the first to the second.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ckptool.assembly.derived import read_whole
from ckptool.reader.blocks import Block, ChecksumProgress, Order
from ckptool.reader.tensor import Tensor
from ckptool.storage.store import Extent, Store
from ckptool.tables.checksums import PartialCrc
from ckptool.tables.pieces import join_neighbours
from ckptool.tensors.dtypes import DTYPES, Array
from ckptool.tensors.layouts import Layout
from ckptool.tensors.selection import Region, Selection, Shape

# States count bundles, so these constants and the rule of `plan_bundles` belong to the state's version.
MEMBERS = 128
MAX_MEMBER_VALUES = 2048
_MEMBER_DTYPES = frozenset(name for name, dtype in DTYPES.items() if dtype.kind not in ("string", "complex"))
_STREAM_BYTES_PER_BUNDLE = 2 * 1024 * 1024
"""Decompressing this many bytes takes about as long as a bundle saves."""


class MemberGroup(NamedTuple):
    """The values of those members of a bundle that have the same dtypes."""

    members: Sequence[int]
    """Their numbers within the bundle."""
    shapes: Sequence[Shape]
    values: Sequence[Array]
    """A flat array for each side, in which the members' values lie end to end, each in C order."""


class Bundle:
    """Whole tensors of one piece each, read as one block, which fails if any of them does."""

    def __init__(self, sides: Sequence[Sequence[Tensor]], layouts: Sequence[Layout] = ()) -> None:
        """`layouts` has that of each member. The values of the first side are given in the order of the second."""
        self._sides = [_Side(tensors) for tensors in sides]
        self._layouts = layouts if any(layout.factors for layout in layouts) else ()
        self._shapes = [tensor.entry.shape for tensor in sides[0]]
        self.nbytes = sum(side.nbytes for side in self._sides)
        self.sequential = any(piece.sequential for side in self._sides for piece in side.pieces)

    def __reduce__(self) -> tuple[Any, ...]:
        return Bundle, ([side.tensors for side in self._sides], self._layouts)

    @property
    def names(self) -> list[str]:
        return [tensor.name for side in self._sides for tensor in side.tensors]

    @property
    def stores(self) -> Sequence[Store]:
        return [store for side in self._sides for store in side.tensors[0].stores]

    def iter_blocks(self, selection: Selection, order: Order, block_bytes: int, first: int = 0) -> Iterator[Block]:
        if first == 0:
            yield Block(selection.region, self.nbytes, last=True, sequential=self.sequential, tensors=MEMBERS)

    def locate(self, region: Region) -> Sequence[Extent]:
        return [extent for side in self._sides for extent in side.locate()]

    def read_block(self, selection: Selection, region: Region, verify: bool) -> tuple[Any, Sequence[ChecksumProgress]]:
        """Return a `MemberGroup` for each combination of dtypes."""
        if not self._layouts and all(side.has_one_dtype for side in self._sides):
            values = [side.read_concatenated(verify) for side in self._sides]
            return [MemberGroup(range(len(self._shapes)), self._shapes, values)], ()

        members_of_dtypes: dict[tuple[str | None, ...], list[int]] = defaultdict(list)
        for member, dtypes in enumerate(zip(*[side.dtypes for side in self._sides], strict=True)):
            members_of_dtypes[dtypes].append(member)
        arrays_of_sides = [side.read_members(verify) for side in self._sides]
        for member, layout in enumerate(self._layouts):
            if layout.factors:
                arrays_of_sides[0][member] = (
                    arrays_of_sides[0][member].reshape(layout.factors).transpose(layout.order).ravel()
                )
        groups = []
        for members in members_of_dtypes.values():
            values = [np.concatenate([arrays[member] for member in members]) for arrays in arrays_of_sides]
            groups.append(MemberGroup(members, [self._shapes[member] for member in members], values))
        return groups, ()

    def advance_checksum(self, progress: ChecksumProgress) -> Sequence[PartialCrc]:
        return ()


class _Side:
    """The tensors that a bundle has of one checkpoint. They are read in the order in which they lie in the files."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = tensors
        self.dtypes = [tensor.value_dtype for tensor in tensors]
        self.has_one_dtype = len(set(self.dtypes)) == 1
        own_pieces = [tensor.entry.pieces[0] for tensor in tensors]
        self.pieces = join_neighbours(own_pieces)
        """Each of these holds one member, or several that lie end to end."""
        self._order = list(range(len(tensors)))
        """The members that the pieces hold, one after another."""
        if len(self.pieces) > 1:
            places = [(piece.file, piece.position) for piece in own_pieces]
            if places != sorted(places):
                self._order.sort(key=places.__getitem__)
                self.pieces = join_neighbours([own_pieces[member] for member in self._order])
        self._piece_bytes = self._measure_pieces()
        self.nbytes = sum(self._piece_bytes)

    def locate(self) -> list[Extent]:
        """Return roughly where the pieces lie."""
        extents = []
        for piece, nbytes in zip(self.pieces, self._piece_bytes, strict=True):
            position = piece.position
            extents.append((piece.file, position, position + nbytes))
        return extents

    def read_concatenated(self, verify: bool) -> Array:
        """Return the values of all the members end to end. They must have one dtype."""
        if self._order != sorted(self._order):
            return np.concatenate(self.read_members(verify))
        return np.concatenate([read_whole(piece, verify) for piece in self.pieces], axis=None)

    def read_members(self, verify: bool) -> list[Array]:
        """Return a flat array for each member."""
        arrays: list[Any] = [None] * len(self.tensors)
        members = iter(self._order)
        for piece in self.pieces:
            values = read_whole(piece, verify).ravel()
            start = 0
            while start < values.size:
                member = next(members)
                stop = start + prod(self.tensors[member].entry.shape)
                arrays[member] = values[start:stop]
                start = stop
        return arrays

    def _measure_pieces(self) -> list[int]:
        """Return how many bytes the values of each piece take once they are read."""
        if self.has_one_dtype:
            item_bytes = self.tensors[0].estimate_bytes(1)
            return [item_bytes * prod(piece.shape) for piece in self.pieces]
        piece_bytes = []
        tensors = (self.tensors[member] for member in self._order)
        for piece in self.pieces:
            count = prod(piece.shape)
            tensor = next(tensors)
            piece_bytes.append(tensor.estimate_bytes(count))
            while count > tensor.size:
                count -= tensor.size
                tensor = next(tensors)
        return piece_bytes


def can_be_member(tensor: Tensor) -> bool:
    """Return whether a tensor may be in a bundle, if it is small enough."""
    return tensor.single_piece is not None and tensor.value_dtype in _MEMBER_DTYPES


def plan_bundles(
    sides: Sequence[Sequence[Tensor | None]], max_bytes: int, layouts: Sequence[Layout] = ()
) -> list[tuple[list[int], Bundle]]:
    """Return the bundles that small neighbours can form, each after the positions of its members.

    The tensors come in the order of storage. None stands for one that is not wanted whole.
    A bundle never reaches across such a tensor or a large one, so that its reads stay close together. It passes over
    small ones that cannot be members: strings, complex numbers, and those that are empty, damaged or in several pieces.
    """
    unfit_positions = set()
    for tensors in sides:
        for position, tensor in enumerate(tensors):
            if tensor is None or not can_be_member(tensor):
                unfit_positions.add(position)

    bundles = []
    members: list[int] = []
    for position, tensor in enumerate(sides[0]):
        if tensor is None or prod(tensor.entry.shape) > MAX_MEMBER_VALUES:
            members = []
            continue
        if position not in unfit_positions:
            members.append(position)
        if len(members) == MEMBERS:
            tensors_of_sides: list[list[Any]] = [[side[member] for member in members] for side in sides]
            bundle = Bundle(tensors_of_sides, [layouts[member] for member in members] if layouts else ())
            if bundle.nbytes <= max_bytes:
                bundles.append((members, bundle))
            members = []
    return _drop_costly_bundles_in_streams(bundles, sides)


def _drop_costly_bundles_in_streams(
    bundles: list[tuple[list[int], Bundle]], sides: Sequence[Sequence[Tensor | None]]
) -> list[tuple[list[int], Bundle]]:
    """Return the bundles without those in compressed streams, if these would cost more than they save.

    The bundles are read before the other tensors, so a stream that holds both is decompressed twice.
    """
    count_in_streams = sum(bundle.sequential for _, bundle in bundles)
    if not count_in_streams:
        return bundles
    stream_bytes = 0
    for tensor in chain.from_iterable(sides):
        if tensor is not None and tensor.size > MAX_MEMBER_VALUES:
            is_in_stream = any(piece.sequential for piece in tensor.entry.pieces)
            stream_bytes += tensor.estimate_bytes(tensor.size) if is_in_stream else 0
    if stream_bytes <= count_in_streams * _STREAM_BYTES_PER_BUNDLE:
        return bundles
    return [(positions, bundle) for positions, bundle in bundles if not bundle.sequential]
