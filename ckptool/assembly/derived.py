"""Reads a region of a tensor from its pieces, and defines the pieces that are computed from other tensors.

Dequantized and merged weights are such *derived* pieces. They are pieces like any other, so slices, resuming and
clusters need no code for them. Regions here count from the start of the whole tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from math import prod
from typing import TYPE_CHECKING, Any, TypeAlias

from msgspec import Struct

from ckptool.errors import CkptoolError, CorruptError, InternalError, MissingError, UnsupportedError
from ckptool.storage.read_context import get_read_context
from ckptool.storage.sources import ByteSource
from ckptool.storage.system import cached_property
from ckptool.tables.checksums import PartialCrc
from ckptool.tables.pieces import RearrangedPiece
from ckptool.tables.table import Entry, Piece
from ckptool.tensors.boxes import BoxIndex, count_positions, positions_within, subregion
from ckptool.tensors.dtypes import DTYPES, array_dtype
from ckptool.tensors.selection import Region, Shape, has_unit_steps, region_shape, select_all

if TYPE_CHECKING:
    from ckptool.tensors.dtypes import Array

Positions: TypeAlias = tuple[slice, ...]
Hit: TypeAlias = tuple[Piece, Positions]
"""A piece that holds some of a region, and the positions within the region that it holds."""

_MAX_BOX_VALUES = 1024 * 1024
"""No more values than this are computed at once, which bounds the memory of the temporary arrays."""
_MAX_WASTED_VALUES = 64 * 1024
"""A strided selection is computed whole and then thinned, unless that would compute this many values for nothing."""


# Reading pieces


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
    if not with_crc and not any(piece.start) and has_unit_steps(part):
        return require_returned_shape(piece, piece.read(part), region_shape(part)), None
    ranges = []
    for axis, start in zip(part, piece.start, strict=True):
        ascending = axis if axis.step > 0 else axis[::-1]
        ranges.append(range(ascending.start - start, ascending[-1] + 1 - start, ascending.step))
    values, crc = piece.read_with_crc(tuple(ranges)) if with_crc else (piece.read(tuple(ranges)), None)
    require_returned_shape(piece, values, region_shape(part))
    if any(axis.step < 0 for axis in part):
        values = values[tuple(slice(None, None, 1 if axis.step > 0 else -1) for axis in part)]
    return values, crc


def require_returned_shape(piece: Piece, values: Array, shape: Shape) -> Array:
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


# Deriving pieces


class Operand(Struct, dict=True):
    """A named entry, of which views and derived pieces are made. It may be a view or a derived tensor itself."""

    name: str
    entry: Entry

    @property
    def shape(self) -> Shape:
        return self.entry.shape

    @property
    def dtype(self) -> str:
        """The dtype that its values read as."""
        return self.entry.reads_as or self.entry.dtype

    def read(self, box: Region | None = None) -> Array:
        """Return its values in `box`, or all of them. A piece that is read whole has its checksum checked."""
        region = select_all(self.shape).region if box is None else box
        pieces = self.entry.pieces
        if len(pieces) == 1 and pieces[0].shape == self.shape and all(region) and not self._refusal():
            return _read_piece(pieces[0], region)
        hits = self.find_hits(region)
        return join_hits(region, hits, self.dtype, lambda piece, at: _read_piece(piece, subregion(region, at)))

    def find_hits(self, region: Region) -> list[Hit]:
        """Return the pieces that hold `region`, or raise if they do not hold all of it."""
        if error := self._refusal():
            raise error
        hits = list(self._boxes.iter_hits(region))
        if count_absent(region, hits):
            raise MissingError(f'it is computed from "{self.name}", whose stored slices leave a gap')
        return hits

    def damage(self) -> CkptoolError | None:
        """Return why it cannot be read whole, if that is known without reading it."""
        errors = (piece.damage() for piece in self.entry.pieces)
        return self._refusal() or next((error for error in errors if error), None)

    def _refusal(self) -> CkptoolError | None:
        if self.entry.error:
            error = self.entry.error.for_tensor(None)
            error.cause = f'it is computed from "{self.name}": {error.cause}'
            return error
        if self.dtype not in DTYPES:
            return UnsupportedError(f'it is computed from "{self.name}", whose dtype {self.dtype} cannot be decoded')
        return None

    @cached_property
    def _boxes(self) -> BoxIndex[Piece]:
        return BoxIndex(self.entry.pieces)


class DerivedPiece(Piece):
    """A whole tensor that is computed from others. A subclass gives `compute`, and `alignment` if it needs one."""

    operands: Sequence[Operand]
    """The first is the main one, whose place in its file orders the reads."""

    def compute(self, box: Region) -> Array:
        """Return the values in `box`, reading only what they need of the operands. Any thread may call this.

        The box has steps of 1. Its edges are multiples of `alignment`, or else the ends of the tensor.
        """
        raise NotImplementedError

    @property
    def alignment(self) -> Shape:
        """The smallest box that can be computed, such as the values that are packed into one word."""
        return (1,) * len(self.shape)

    def read(self, region: Region) -> Array:
        box = self._enclosing_box(region)
        if box == region and prod(region_shape(box)) <= _MAX_BOX_VALUES:
            return self.compute(box)
        with get_read_context().in_use():  # The boxes share their bands, outside a run too.
            return self._compute_in_boxes(region)

    def _compute_in_boxes(self, region: Region) -> Array:
        import numpy as np

        values = None
        for positions in self._split(region, tuple(slice(0, len(axis)) for axis in region)):
            part = subregion(region, positions)
            box = self._enclosing_box(part)
            computed = _crop(self.compute(box), box, part)
            if part == region:
                return computed
            if values is None:
                values = np.empty(region_shape(region), computed.dtype)
            values[positions] = computed
        assert values is not None
        return values

    def _split(self, region: Region, positions: tuple[slice, ...]) -> Iterator[tuple[slice, ...]]:
        """Yield parts of `positions` within `region`, halving them until each is cheap enough to compute as a box."""
        part = subregion(region, positions)
        box = self._enclosing_box(part)
        box_values = prod(region_shape(box))
        # Halving helps only along an axis on which the box is longer than the smallest that can be computed.
        axes = [axis for axis, size in enumerate(self.alignment) if len(part[axis]) > 1 and len(box[axis]) > 2 * size]
        skips_rows = bool(axes) and part[axes[0]].step > 2 * self.alignment[axes[0]] and axes[0] < len(part) - 1
        if not axes or box_values <= (_MAX_WASTED_VALUES if skips_rows else _MAX_BOX_VALUES):
            yield positions
            return
        axis = axes[0]
        start, stop = positions[axis].start, positions[axis].stop
        for half in (slice(start, (start + stop) // 2), slice((start + stop) // 2, stop)):
            yield from self._split(region, (*positions[:axis], half, *positions[axis + 1 :]))

    def _enclosing_box(self, region: Region) -> Region:
        box = []
        for axis, unit, size in zip(region, self.alignment, self.shape, strict=True):
            box.append(range(axis.start // unit * unit, min(size, (axis[-1] // unit + 1) * unit)))
        return tuple(box)

    def damage(self) -> CkptoolError | None:
        errors = (operand.damage() for operand in self.operands)
        return next((error for error in errors if error), None)

    @property
    def has_checksum(self) -> bool:
        """Whether any operand has a checksum. A base may have them while its adapter has none."""
        return any(piece.has_checksum for piece in self._stored_pieces)

    def is_under_checksums(self, covered_files: Collection[str]) -> bool:
        return all(piece.is_under_checksums(covered_files) for piece in self._stored_pieces)

    @property
    def checked_on_read(self) -> bool:
        return all(piece.checked_on_read for piece in self._stored_pieces)

    def check(self, spans: Sequence[PartialCrc]) -> None:
        """Check the operands' checksums. This reads them again, since one block may need bytes from all over them."""
        for piece in self._stored_pieces:
            piece.check(())

    @property
    def position(self) -> int:
        return self._stored_pieces[0].position if self._stored_pieces else 0

    @property
    def sequential(self) -> bool:
        return any(piece.sequential for piece in self._stored_pieces)

    @property
    def is_costly_to_decode(self) -> bool:
        return True

    def list_sources(self, region: Region) -> Sequence[ByteSource]:
        by_piece = [piece.list_sources(select_all(piece.shape).region) for piece in self._stored_pieces]
        return list({source for sources in by_piece for source in sources}) if all(by_piece) else ()

    @property
    def _stored_pieces(self) -> list[Piece]:
        return [_unwrap(piece) for operand in self.operands for piece in operand.entry.pieces]


def derive(piece_type: type[DerivedPiece], operands: list[Operand], shape: Shape, dtype: str, **fields: Any) -> Operand:
    """Return the operand that a piece of `piece_type` computes. It keeps the name of the first of `operands`."""
    main = operands[0]
    file = main.entry.pieces[0].file if main.entry.pieces else ""
    piece = piece_type(file, (0,) * len(shape), shape, operands, **fields)
    return Operand(main.name, Entry(dtype, shape, [piece]))


def map_values(function: Callable[..., Array], operand: Operand, dtype: str, *arrays: Array) -> Operand:
    """Return the operand of `dtype` that `function` makes of `operand`, value by value.

    It is given a box of the values, which it must not overwrite, and that box of each of `arrays`, which broadcast.
    """
    return derive(_MappedPiece, [operand], operand.shape, dtype, function=function, arrays=arrays)


def as_derived(view: Operand) -> Operand:
    """Return a view of a derived tensor as one derived piece, whose blocks are in C order as those of any other are."""
    return map_values(_keep, view, view.dtype)


def require_shape(operand: Operand, shape: Shape) -> Operand:
    """Return `operand`, or raise if it has another shape."""
    if operand.shape != shape:
        raise misfit_error(operand, shape)
    return operand


def misfit_error(operand: Operand, expected: Shape) -> CorruptError:
    """Return the error for a part of a weight whose shape disagrees with the other parts or with the settings."""
    return CorruptError(f'"{operand.name}" does not fit: its shape is {list(operand.shape)}, not {list(expected)}')


class _MappedPiece(DerivedPiece):
    function: Callable[..., Array]
    arrays: tuple[Array, ...]

    def compute(self, box: Region) -> Array:
        import numpy as np

        index = tuple(slice(axis.start, axis.stop) for axis in box)
        parts = [np.broadcast_to(array, self.shape)[index] for array in self.arrays]
        return self.function(self.operands[0].read(box), *parts)


def _keep(values: Array) -> Array:
    return values


def _unwrap(piece: Piece) -> Piece:
    """Return the piece that a view shows."""
    while isinstance(piece, RearrangedPiece):
        piece = piece.stored
    return piece


def _read_piece(piece: Piece, part: Region) -> Array:
    # A derived piece checks its own operands as it reads them.
    if region_shape(part) == piece.shape and not isinstance(_unwrap(piece), DerivedPiece):
        return read_whole(piece, verify=False)
    return read_part(piece, part, with_crc=False)[0]


def _crop(values: Array, box: Region, part: Region) -> Array:
    """Return those of a box's values that lie in `part`."""
    if part == box:
        return values
    index = []
    for wanted, computed in zip(part, box, strict=True):
        index.append(slice(wanted.start - computed.start, wanted[-1] + 1 - computed.start, wanted.step))
    return values[tuple(index)]
