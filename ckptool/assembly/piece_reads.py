"""Reads and joins the parts of pieces that a selection takes. Regions here count from the start of the whole tensor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import TYPE_CHECKING, TypeAlias

from ckptool.errors import InternalError
from ckptool.tables.checksums import PartialCrc
from ckptool.tables.table import Piece
from ckptool.tensors.boxes import count_positions, positions_within
from ckptool.tensors.dtypes import array_dtype
from ckptool.tensors.selection import Region, Shape, region_shape, select_all

if TYPE_CHECKING:
    from ckptool.tensors.dtypes import Array

Positions: TypeAlias = tuple[slice, ...]
Hit: TypeAlias = tuple[Piece, Positions]
"""A hit is a piece that holds some of a region, and the positions within the region that it holds."""


def count_absent(region: Region, hits: Sequence[Hit]) -> int:
    """Return how many values of `region` none of the hits holds."""
    return prod(region_shape(region)) - sum([prod(count_positions(positions)) for _, positions in hits])


def join_hits(region: Region, hits: Sequence[Hit], dtype: str, read_hit: Callable[[Piece, Positions], Array]) -> Array:
    """Return the values in `region`, which the hits fill. Those of a single hit are handed on without a copy."""
    import numpy as np

    if len(hits) == 1:
        return read_hit(*hits[0])
    values = np.empty(region_shape(region), array_dtype(dtype))
    for piece, positions in hits:
        values[positions] = read_hit(piece, positions)
    return values


def read_whole(piece: Piece, verify: bool) -> Array:
    """Return all the values of a piece, and check its checksum if that is its own or small, or with `verify`."""
    region = select_all(piece.shape).region
    if verify:
        piece = piece.for_verifying()
    if not (piece.has_checksum and (verify or piece.checked_on_read or piece.is_cheap_to_check)):
        return piece.read(region)
    values, crc = piece.read_with_crc(region)
    piece.check([crc] if crc else [])
    return values


def read_part(piece: Piece, part: Region, *, with_crc: bool) -> tuple[Array, PartialCrc | None]:
    """Return the values in `part`, which lies within the piece, and on request the CRC of the bytes read.

    Whoever asks for the CRC checks the piece. Otherwise it is checked here, if that is cheap.
    """
    if not with_crc and piece.is_cheap_to_check:
        piece.check(())
    # A piece takes only ascending ranges, which count from its own start.
    ranges = []
    for axis, start in zip(part, piece.start, strict=True):
        ascending = axis if axis.step > 0 else axis[::-1]
        ranges.append(range(ascending.start - start, ascending[-1] + 1 - start, ascending.step))
    values, crc = piece.read_with_crc(tuple(ranges)) if with_crc else (piece.read(tuple(ranges)), None)
    require_shape(piece, values, region_shape(part))
    if any(axis.step < 0 for axis in part):
        values = values[tuple(slice(None, None, 1 if axis.step > 0 else -1) for axis in part)]
    return values, crc


def require_shape(piece: Piece, values: Array, shape: Shape) -> Array:
    """Return the values that a piece gave, or raise unless they have the shape that was asked for."""
    if values.shape != shape:
        raise InternalError(f"a piece gave shape {values.shape} for a region of {shape}", path=piece.file)
    return values


def selected_part_of(piece: Piece, selected: Region) -> Region:
    """Return the part of `selected` that lies within the piece."""
    axes = zip(selected, piece.start, piece.shape, strict=True)
    return tuple([axis[positions_within(axis, start, start + size)] for axis, start, size in axes])


def is_covered(piece: Piece, selected: Region) -> bool:
    """Return whether `selected` takes every value of the piece."""
    if selected and len(selected[0]) < piece.shape[0]:  # A loop over rows asks this for each.
        return False
    return region_shape(selected_part_of(piece, selected)) == piece.shape


def is_checked(piece: Piece, selected: Region, verify: bool) -> bool:
    """Return whether reading `selected` checks the piece's checksum."""
    return piece.has_checksum and (verify or (piece.checked_on_read and is_covered(piece, selected)))


def ends_selection(part: Region, selected_part: Region) -> bool:
    """Return whether `part` holds the corner of `selected_part` that blocks reach last when they go its way."""
    for axis, selected in zip(part, selected_part, strict=True):
        low, high = sorted((selected[0], selected[-1]))
        if axis[-1] != (high if axis.step > 0 else low):
            return False
    return True
