"""Joins the pieces of one tensor into any selection, whole or block by block."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Sequence
from math import prod
from typing import TYPE_CHECKING, Any, Protocol
from weakref import WeakKeyDictionary

from ckptool.assembly.catalog import Catalog
from ckptool.assembly.derived import (
    Hit,
    Positions,
    count_absent,
    ends_selection,
    is_checked,
    is_covered,
    join_hits,
    read_part,
    read_whole,
    require_returned_shape,
    selected_part_of,
)
from ckptool.assembly.roles import depends_on_other_tensors
from ckptool.errors import CkptoolError, MissingError, UnsupportedError
from ckptool.reader.blocks import Block, ChecksumProgress, Order, iter_block_regions
from ckptool.storage.read_context import IdentityMap, ReadContext, get_read_context
from ckptool.storage.store import Extent, Store
from ckptool.tables.checksums import Checksum, PartialCrc
from ckptool.tables.table import Piece
from ckptool.tensors.boxes import count_positions, subregion
from ckptool.tensors.dtypes import DTYPES
from ckptool.tensors.names import Role
from ckptool.tensors.selection import Region, Selection, Shape, region_shape, select, select_all

if TYPE_CHECKING:
    from ckptool.reader.kept_boxes import KeptBoxes
    from ckptool.tensors.dtypes import Array

_MAX_IDLE_BANDS = 2
"""A loop over the rows of a quantized weight shares its bands too. Threads may work on both sides of a band's edge."""

_STRING_OBJECT_BYTES = 64
"""Python needs about this much memory for each string, besides its text."""
_MAX_SMALL_PIECE_BYTES = 256 * 1024
"""Pieces up to this size are worth reading together with their neighbours."""


class _Checkpoint(Protocol):
    """As much as a tensor needs of the checkpoint that holds it."""

    shard_count: int

    @property
    def path(self) -> str: ...
    @property
    def stores(self) -> Sequence[Store]: ...
    def catalog(self) -> Catalog: ...


class Tensor:
    """A tensor of a checkpoint. Its attributes cost no I/O, and indexing it reads the selected values alone."""

    __slots__ = ("_catalog", "_checkpoint", "entry", "name", "single_piece", "value_dtype")

    def __init__(self, checkpoint: _Checkpoint, name: str, catalog: Catalog) -> None:
        self._checkpoint = checkpoint
        self._catalog = catalog
        self.name = name
        entry = self.entry = catalog.entries[name]
        dtype = entry.reads_as or entry.dtype
        self.value_dtype = dtype if dtype in DTYPES and not isinstance(entry.error, UnsupportedError) else None
        """Its values read as this dtype, which is None if they cannot be decoded."""
        is_usual = name not in catalog.boxes and self.value_dtype and not entry.error and 0 not in entry.shape
        self.single_piece = entry.pieces[0] if is_usual else None
        """Most tensors are one sound piece, which is given here. They are spared the search and the joining."""

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, (self._checkpoint, self.name)

    def __repr__(self) -> str:
        return f"<Tensor {self.name!r} {self.dtype} {list(self.shape)}>"

    @property
    def dtype(self) -> str:
        """The name of the stored dtype."""
        return self.entry.dtype

    @property
    def shape(self) -> Shape:
        """The length of each axis."""
        return self.entry.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.entry.shape)

    @property
    def size(self) -> int:
        """The number of values."""
        return prod(self.entry.shape)

    @property
    def nbytes(self) -> int | None:
        """Its size in the stored dtype and before compression, or None where that is unknown."""
        entry = self.entry
        if self.name not in self._catalog.boxes or entry.nbytes is None:
            return entry.nbytes
        stored = sum(prod(piece.shape) for piece in entry.pieces)
        return entry.nbytes * self.size // stored if stored else None

    @property
    def stores(self) -> Sequence[Store]:
        """The stores that its values are read from."""
        return self._checkpoint.stores

    @property
    def role(self) -> Role:
        """What it is for: `weight`, `buffer`, `optimizer` or `trainer`."""
        catalog = self._catalog
        if len(catalog.shards) < self._checkpoint.shard_count and depends_on_other_tensors(self.name):
            catalog = self._checkpoint.catalog()
        return catalog.other_roles.get(self.name, "weight")

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a scalar has no length")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: object) -> Array:
        return self.read(index)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        values = self.read()
        return values if dtype is None else values.astype(dtype, copy=False)

    def read(self, index: object = (), *, verify: bool = False) -> Array:
        """Return `tensor[index]`. With `verify`, large pieces that it reads only in part are checked too."""
        selection = self.select(index)
        shared = _get_slice_context(self._checkpoint)
        read_context = get_read_context(None if verify else shared.read_context)
        pieces = self.entry.pieces
        size = prod(selection.shape)
        is_part = size < prod(self.entry.shape)
        is_part_of_one_piece = self.single_piece and is_part and size and not verify
        if not is_part_of_one_piece:
            self.require_values(selection)
        values: Array
        try:
            if is_part_of_one_piece:
                values = read_context.call(self._read_part, pieces[0], selection.region, shared)
            # Only a loop over rows, or over the views of one storage, would check the same bytes again and again.
            elif is_part or not all(piece.checked_on_read for piece in pieces):
                values, _ = read_context.call(self.read_block, selection, selection.region, verify)
            else:
                values, _ = self.read_block(selection, selection.region, verify)
            for checksum in shared.list_small_checksums(self._catalog, pieces):
                if not read_context.call(checksum.matches):
                    raise self._name_error(checksum.mismatch_error())
        except CkptoolError:
            shared.forget()  # The fault may pass, so it is not remembered.
            raise
        return values.reshape(selection.shape)

    def _read_part(self, piece: Piece, region: Region, shared: _SliceContext) -> Array:
        """Return some of the values of a tensor that is one piece, as a loop over its rows asks for them."""
        try:
            if piece.is_costly_to_decode and get_read_context() is shared.read_context:
                return shared.get_kept_boxes(piece, str(self.value_dtype)).read(region)
            return read_part(piece, region, with_crc=False)[0]
        except CkptoolError as error:
            raise self._name_error(error) from error.__cause__

    def select(self, index: object = ()) -> Selection:
        """Return the selection that a NumPy index makes in this tensor, without reading it."""
        try:
            return select(self.shape, index)
        except CkptoolError as error:
            raise self._name_error(error) from None

    def require_values(self, selection: Selection) -> None:
        """Raise now for whatever is sure to make reading `selection` fail."""
        if self.value_dtype is None:
            raise self.explain_undecoded()
        self._find_intact_pieces(selection.region)

    def explain_undecoded(self) -> CkptoolError:
        """Return why its values cannot be read, if it has no `value_dtype`."""
        return self._name_error(self.entry.error or UnsupportedError(f"values of dtype {self.dtype} cannot be decoded"))

    def estimate_bytes(self, count: int) -> int:
        """Return about how many bytes `count` of its values take once they are read."""
        dtype = self.value_dtype
        if dtype is not None and dtype != "string":
            return count * DTYPES[dtype].item_bytes
        stored = (self.entry.nbytes or 0) * count // (self.size or 1)
        return stored + (count * _STRING_OBJECT_BYTES if dtype else 0)

    # The methods from here on make it a `Readable`, which describes them.

    def iter_blocks(self, selection: Selection, order: Order, block_bytes: int, first: int = 0) -> Iterator[Block]:
        nbytes = self.estimate_bytes(selection.size)
        if self.single_piece and nbytes <= block_bytes and first == 0:
            return iter([Block(selection.region, nbytes, last=True, sequential=self.single_piece.sequential)])
        return self._iter_blocks(selection.region, nbytes, order, block_bytes, first)

    def _iter_blocks(self, region: Region, nbytes: int, order: Order, block_bytes: int, first: int) -> Iterator[Block]:
        hits = self._find_intact_pieces(region)
        sequential = any(piece.sequential for piece, _ in hits)
        if nbytes <= block_bytes or self.value_dtype is None:
            if first == 0:
                yield Block(region, nbytes, last=True, sequential=sequential)
            return
        max_values = max(1, block_bytes // self.estimate_bytes(1))
        for tile, is_last in iter_block_regions(region, hits, order, max_values, first):
            yield Block(tile, self.estimate_bytes(prod(region_shape(tile))), last=is_last, sequential=sequential)

    def locate(self, region: Region) -> Sequence[Extent]:
        nbytes = self.entry.nbytes
        if not nbytes or self.entry.error:
            return ()
        if piece := self.single_piece:
            if nbytes > _MAX_SMALL_PIECE_BYTES or region != select_all(piece.shape).region:
                return ()
            return piece.locate(nbytes)
        if self.name not in self._catalog.boxes:
            return ()
        extents: list[Extent] = []
        size = self.size
        for piece, positions in self._catalog.boxes[self.name].iter_hits(region):
            piece_bytes = nbytes * prod(piece.shape) // size
            if piece_bytes <= _MAX_SMALL_PIECE_BYTES and count_positions(positions) == piece.shape:
                extents += piece.locate(piece_bytes)
        return extents

    def read_block(
        self, selection: Selection, region: Region, verify: bool, *, side: int = 0
    ) -> tuple[Any, Sequence[ChecksumProgress]]:
        """Return the values in `region`, or None if they cannot be decoded. Checksums are checked either way.

        `side` tells apart the two tensors of a pair, which may be the same one, so that each has its own bands.
        """
        try:
            if self.single_piece and region == select_all(self.entry.shape).region:
                return read_whole(self.single_piece, verify), ()
            return self._read_block(selection.region, region, verify, side)
        except CkptoolError as error:
            raise self._name_error(error) from error.__cause__

    def advance_checksum(self, progress: ChecksumProgress) -> Sequence[PartialCrc]:
        [(piece, _)] = self._find_pieces(tuple(range(start, start + 1) for start in progress.piece))
        try:
            if progress.final:
                piece.check(progress.spans)
                return ()
            checksum = piece.checksum()
        except CkptoolError as error:
            raise self._name_error(error) from error.__cause__
        return checksum.join(progress.spans) if checksum else ()

    def _read_block(
        self, selected: Region, region: Region, verify: bool, side: int
    ) -> tuple[Array | None, list[ChecksumProgress]]:
        dtype, hits = self.value_dtype, self._find_pieces(region)
        if dtype is None:
            for piece, _ in hits:
                piece.check(())
            return None, []
        if region == selected or dtype == "string":
            return self._read_pieces(selected, region, hits, verify)
        from ckptool.assembly.bands import BandReader, Traversal

        is_remote = any(store.is_remote for store in self.stores)
        traversal = Traversal(selected, dtype, is_remote, verify, takes_crcs=True, side=side)
        from_bands = BandReader(self.entry, self._find_pieces, traversal).read(region, hits)
        if from_bands is None:
            return self._read_pieces(selected, region, hits, verify)
        values, crcs = from_bands
        progress = []
        for piece, positions in hits:
            # Most blocks of a band add nothing to a piece's check. The last block of a piece always ends a tile.
            if piece.start in crcs and is_checked(piece, selected, verify):
                progress += _check_or_defer(piece, subregion(region, positions), selected, crcs[piece.start])
        return values, progress

    def _read_pieces(
        self, selected: Region, region: Region, hits: Sequence[Hit], verify: bool
    ) -> tuple[Array | None, list[ChecksumProgress]]:
        """Read a block straight from the pieces that hold it."""
        progress: list[ChecksumProgress] = []
        # A tensor that many ranks saved has many small pieces, and they need no working out of their parts.
        takes_whole_pieces = len(hits) > 1 and all(axis.step > 0 for axis in region)

        def read_hit(piece: Piece, positions: Positions) -> Array:
            if takes_whole_pieces and count_positions(positions) == piece.shape:
                return require_returned_shape(piece, read_whole(piece, verify), piece.shape)
            part = subregion(region, positions)
            with_crc = is_checked(piece, selected, verify)
            values, crc = read_part(piece.for_verifying() if verify else piece, part, with_crc=with_crc)
            if with_crc:
                progress.extend(_check_or_defer(piece, part, selected, [crc] if crc else []))
            return values

        return join_hits(region, hits, str(self.value_dtype), read_hit), progress

    def _find_pieces(self, region: Region) -> list[Hit]:
        """Return the pieces that hold `region`, or raise if they do not hold all of it."""
        if self.entry.error and not isinstance(self.entry.error, UnsupportedError):
            raise self._name_error(self.entry.error)
        boxes = self._catalog.boxes.get(self.name)
        if boxes is None:
            return [(self.entry.pieces[0], tuple(slice(0, len(axis)) for axis in region))] if all(region) else []
        hits = list(boxes.iter_hits(region))
        absent = count_absent(region, hits)
        if not absent or (self.entry.error and not self.entry.pieces):
            return hits
        if self._open_other_shards():
            return self._find_pieces(region)
        gap = MissingError(f"its stored slices leave a gap: {absent} of the selected values are missing")
        raise self._name_error(self._catalog.listing_error or gap)

    def _open_other_shards(self) -> bool:
        """Return whether only a preferred shard was open. The entry then gains the pieces that the others hold."""
        catalog = self._checkpoint.catalog()
        if catalog is self._catalog:
            return False
        self._catalog = catalog
        self.entry = catalog.entries[self.name]
        return True

    def _find_intact_pieces(self, region: Region) -> list[Hit]:
        """Return the pieces that hold `region`, or raise if one that it takes whole is known to be damaged.

        The start of a piece that is cut short can still be read, so a piece that is taken in part passes.
        """
        hits = self._find_pieces(region)
        for piece, _ in hits:
            if (error := piece.damage()) and is_covered(piece, region):
                raise self._name_error(error)
        return hits

    def _name_error(self, error: CkptoolError) -> CkptoolError:
        """Return a copy of `error` that names this tensor, and the checkpoint if it names no file yet."""
        error = error.for_tensor(self.name)
        error.path = error.path or self._checkpoint.path
        return error


def _check_or_defer(piece: Piece, part: Region, selected: Region, crcs: list[PartialCrc]) -> list[ChecksumProgress]:
    """Check a piece now if `part` is all that is selected of it. Otherwise return what the block adds to its check."""
    selected_part = selected_part_of(piece, selected)
    if region_shape(part) == region_shape(selected_part):
        piece.check(crcs)
        return []
    return [ChecksumProgress(piece.start, crcs, final=ends_selection(part, selected_part))]


class _SliceContext:
    """The checks, bands and boxes that the slices of one open checkpoint share. No job or `verify=True` uses it.

    A read outside any job checks the small checksums that cover it. With this, a loop of such reads checks each once.
    """

    def __init__(self) -> None:
        self.forget()
        self._index: tuple[Catalog, dict[str, list[Checksum]]] | None = None
        """The small checksums of a catalog's tables, by the files whose tensors they cover."""

    def forget(self) -> None:
        """Start anew, so that each checksum is checked again."""
        self.read_context = ReadContext(_MAX_IDLE_BANDS)
        self._kept_boxes: IdentityMap[KeptBoxes] = IdentityMap()

    def get_kept_boxes(self, piece: Piece, dtype: str) -> KeptBoxes:
        """Return the reader of a piece's slices."""
        boxes = self._kept_boxes.get(piece)
        if boxes is None:
            from ckptool.reader.kept_boxes import KeptBoxes

            boxes = self._kept_boxes[piece] = KeptBoxes(piece, DTYPES[dtype].item_bytes)
        return boxes

    def list_small_checksums(self, catalog: Catalog, pieces: Iterable[Piece]) -> list[Checksum]:
        """Return the small checksums that cover the whole file of a piece, such as that of a zip archive's member."""
        index = self._index
        if index is None or len(index[0].shards) < len(catalog.shards):
            index = self._index = (catalog, _index_small_checksums(catalog))
        _, checksums_of_file = index
        if not checksums_of_file:
            return []
        files = {piece.file for piece in pieces}
        return [checksum for file in files for checksum in checksums_of_file.get(file, ())]


_slice_contexts: WeakKeyDictionary[object, _SliceContext] = WeakKeyDictionary()


def _get_slice_context(checkpoint: object) -> _SliceContext:
    """Return what the slices of a checkpoint share, which is freed with it."""
    return _slice_contexts.get(checkpoint) or _slice_contexts.setdefault(checkpoint, _SliceContext())


def _index_small_checksums(catalog: Catalog) -> dict[str, list[Checksum]]:
    checksums_of_file: dict[str, list[Checksum]] = {}
    for shard in catalog.shards:
        for checksum in shard.table.checksums if shard.table else ():
            if checksum.affects_tensors and checksum.is_small:
                for path in {shard.file.path, checksum.source.path}:
                    checksums_of_file.setdefault(path, []).append(checksum)
    return checksums_of_file
