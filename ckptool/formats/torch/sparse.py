"""Describes torch's sparse tensors, and reads them as the values of their `to_dense()`.

A read takes their indices and stored values a bounded chunk at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from math import prod
from typing import TYPE_CHECKING, Any

from msgspec import field

from ckptool import limits
from ckptool.errors import CkptoolError, CorruptError, UnsupportedError
from ckptool.formats.torch.containers import Container
from ckptool.formats.torch.storages import make_unsupported_entry, parse_shape
from ckptool.formats.unpickling.pickle_objects import PickledObject
from ckptool.tables.checksums import PartialCrc
from ckptool.tables.sparse import SparsePiece
from ckptool.tables.table import Entry, Piece, count_values
from ckptool.tensors.dtypes import DTYPES, array_dtype
from ckptool.tensors.selection import Region, Shape, region_shape

if TYPE_CHECKING:
    from ckptool.tensors.dtypes import Array

CHUNK_VALUES = 128 * 1024
"""About this many indices or stored values are in memory at once."""

_COO = "torch.sparse_coo"
_LAYOUTS = (_COO, "torch.sparse_csr", "torch.sparse_csc", "torch.sparse_bsr", "torch.sparse_bsc")
_INDEX_DTYPES = ("int32", "int64")


def describe_sparse(
    container: Container, tensor: PickledObject, describe_part: Callable[[Container, Any], Entry]
) -> Entry:
    """Describe `_rebuild_sparse_tensor(layout, data)`. `describe_part` describes the tensors in `data`.

    The data is (indices, values, shape, ...) in the COO layout, and starts with the compressed indices in the others.
    """
    path = container.path
    pickled_layout, data = tensor.args[:2]
    layout = pickled_layout.args[0] if type(pickled_layout) is PickledObject else pickled_layout.name
    if layout not in _LAYOUTS:
        return make_unsupported_entry(path, "unknown", (), cause="it is a sparse tensor in an unknown layout")
    part_count = 2 if layout == _COO else 3
    parts = [describe_part(container, part) for part in data[:part_count]]
    shape = parse_shape(data[part_count])
    count_values(shape, path)
    dtype = parts[-1].dtype
    nbytes = sum(part.nbytes or 0 for part in parts)

    if error := next((part.error for part in parts if part.error), None):
        if isinstance(error, CorruptError):
            return Entry(dtype, shape, pieces=(), nbytes=nbytes, error=error)
        return make_unsupported_entry(path, dtype, shape, cause=error.cause, nbytes=nbytes)
    if any(part.dtype not in _INDEX_DTYPES for part in parts[:-1]) or DTYPES[dtype].kind == "string":
        raise ValueError("its indices are no integers, or its values no numbers")
    for part in parts:
        # A view that repeats its values without bound would make even the smallest slice take any time.
        if isinstance(refusal := part.pieces[0].damage(), UnsupportedError):
            return make_unsupported_entry(path, dtype, shape, cause=refusal.cause, nbytes=nbytes)
    if layout == _COO:
        piece = _make_coo_piece(path, shape, *parts)
    else:
        piece = _make_compressed_piece(path, layout, shape, *parts)
    return Entry(dtype, shape, pieces=(piece,), nbytes=nbytes)


def _make_coo_piece(path: str, shape: Shape, indices: Entry, values: Entry) -> _SparsePiece:
    sparse_axes, count = indices.shape
    if sparse_axes > len(shape) or values.shape != (count, *shape[sparse_axes:]):
        raise ValueError("its indices and values do not fit its shape")
    origin = (0,) * len(shape)
    return _CooPiece(path, origin, shape, dtype=values.dtype, indices=indices.pieces[0], values=values.pieces[0])


def _make_compressed_piece(
    path: str, layout: str, shape: Shape, pointers: Entry, indices: Entry, values: Entry
) -> _SparsePiece:
    *batch_shape, count = indices.shape
    rows, columns, *dense_shape = shape[len(batch_shape) :]
    by_columns = layout.endswith(("csc", "bsc"))
    block_shape = None
    if layout.endswith(("bsr", "bsc")):
        block_shape = (values.shape[len(indices.shape)], values.shape[len(indices.shape) + 1])
    height, width = block_shape or (1, 1)
    line_count = columns // width if by_columns else rows // height
    if (
        rows % height
        or columns % width
        or shape[: len(batch_shape)] != tuple(batch_shape)
        or pointers.shape != (*batch_shape, line_count + 1)
        or values.shape != (*batch_shape, count, *(block_shape or ()), *dense_shape)
    ):
        raise ValueError("its indices and values do not fit its shape")
    return _CompressedPiece(
        path,
        (0,) * len(shape),
        shape,
        dtype=values.dtype,
        indices=indices.pieces[0],
        values=values.pieces[0],
        pointers=pointers.pieces[0],
        by_columns=by_columns,
        block_shape=block_shape,
    )


class _SparsePiece(SparsePiece):
    """A tensor that is zero but for its stored values. Those with the same index are summed, as torch sums them."""

    dtype: str
    indices: Piece
    values: Piece

    @property
    def parts(self) -> Sequence[Piece]:
        return self.indices, self.values

    def add_stored_values(self, region: Region, dense: Array) -> None:
        """Add the stored values that lie in `region` to `dense`, which has the region's shape."""
        raise NotImplementedError

    def read(self, region: Region) -> Array:
        import numpy as np

        try:
            dense = np.zeros(region_shape(region), array_dtype(self.dtype))
        except MemoryError as error:
            cause = "its dense values do not fit in memory"
            raise UnsupportedError(cause, path=self.file, hint="Read it in slices.") from error
        with np.errstate(all="ignore"):
            self.add_stored_values(region, dense)
        return dense

    def check(self, spans: Sequence[PartialCrc]) -> None:
        for part in self.parts:
            part.check(())

    def damage(self) -> CkptoolError | None:
        dense_bytes = prod(self.shape) * DTYPES[self.dtype].item_bytes
        if dense_bytes > limits.MAX_OMITTED_BYTES:
            return limits.limit_error(dense_bytes, limits.MAX_OMITTED_BYTES, "bytes as a dense tensor", self.file)
        return next((error for part in self.parts if (error := part.damage())), None)

    @property
    def has_checksum(self) -> bool:
        stored_parts = [part for part in self.parts if 0 not in part.shape]
        return bool(stored_parts) and all(part.has_checksum for part in stored_parts)

    @property
    def is_cheap_to_check(self) -> bool:
        return all(part.is_cheap_to_check for part in self.parts if part.has_checksum)

    @property
    def position(self) -> int:
        return self.indices.position

    def _require_within(self, indices: Array, size: int) -> tuple[int, int]:
        """Return the least and the greatest of `indices`, or raise if one lies outside an axis of this size."""
        least, greatest = int(indices.min()), int(indices.max())
        if least < 0 or greatest >= size:
            cause = f"it is a sparse tensor with the index {least if least < 0 else greatest} on an axis of size {size}"
            raise CorruptError(cause, path=self.file)
        return least, greatest


class _CooPiece(_SparsePiece):
    """A tensor whose `indices` have a column for each stored value: its place on the first axes. Others are dense."""

    chunk_bounds: dict[int, list[tuple[int, int]]] = field(default_factory=dict)
    """For each chunk that has been read, by its start, the least and greatest index on each sparse axis.

    Where the indices are sorted, a later read thus passes over all but a few chunks.
    """

    def check_indices(self) -> None:
        for chunk in _split(range(self.indices.shape[1]), CHUNK_VALUES):
            self._read_indices(chunk)

    def _read_indices(self, chunk: range) -> list[Array]:
        """Return a chunk's indices on each sparse axis and note their bounds, or raise if one is out of range."""
        sparse_axes = self.indices.shape[0]
        indices = list(self.indices.read((range(sparse_axes), chunk))) if sparse_axes else []
        self.chunk_bounds[chunk.start] = list(map(self._require_within, indices, self.shape))
        return indices

    def add_stored_values(self, region: Region, dense: Array) -> None:
        sparse_axes, count = self.indices.shape
        for chunk in _split(range(count), CHUNK_VALUES):
            bounds = zip(self.chunk_bounds.get(chunk.start, ()), region, strict=False)
            if any(greatest < axis[0] or least > axis[-1] for (least, greatest), axis in bounds):
                continue
            places = _find_places(self._read_indices(chunk), region[:sparse_axes], (len(chunk),))
            dense_region = region[sparse_axes:]
            for part in _split(range(len(chunk)), CHUNK_VALUES // prod(region_shape(dense_region))):
                part_places = places[part.start : part.stop]
                if part_places.max() >= 0:
                    values = self.values.read((chunk[part.start : part.stop], *dense_region))
                    _add_at(dense, part_places, values)


class _CompressedPiece(_SparsePiece):
    """A matrix in the layout CSR, CSC, BSR or BSC. Batch axes may come before its two, and dense axes after.

    A *line* is a row or, if `by_columns`, a column. Line `n` has the stored values from `pointers[n]` up to
    `pointers[n + 1]`, and `indices` gives the place of each within the line. With blocks, all of these count blocks.
    """

    pointers: Piece
    by_columns: bool
    block_shape: tuple[int, int] | None

    @property
    def parts(self) -> Sequence[Piece]:
        return self.pointers, self.indices, self.values

    @property
    def axes(self) -> Sequence[int]:
        axes = list(range(len(self.shape)))
        if self.by_columns:
            row_axis = len(self.pointers.shape) - 1
            axes[row_axis : row_axis + 2] = [row_axis + 1, row_axis]
        return axes

    def check_indices(self) -> None:
        batch_shape = self.pointers.shape[:-1]
        matrix = tuple(map(range, self.shape[len(batch_shape) :]))
        for place in product(*map(range, batch_shape)):
            batch = tuple(range(number, number + 1) for number in place)
            for _ in self._iter_chunks(batch, matrix, CHUNK_VALUES):
                pass

    def add_stored_values(self, region: Region, dense: Array) -> None:
        batch_axes = len(self.pointers.shape) - 1
        for place in product(*(range(len(axis)) for axis in region[:batch_axes])):
            batch = tuple(axis[number : number + 1] for axis, number in zip(region, place, strict=False))
            self._add_matrix(batch, region[batch_axes:], dense[place])

    def _add_matrix(self, batch: Region, region: Region, dense: Array) -> None:
        """Add the stored values of one matrix of the batch. `region` and `dense` have no batch axes."""
        import numpy as np

        height, width = self.block_shape or (1, 1)
        dense_region = region[2:]
        max_places = max(1, CHUNK_VALUES // prod(region_shape(dense_region)))
        # A block that is larger than a chunk is taken in tiles.
        tiles = list(product(_split(range(height), max_places // width), _split(range(width), max_places)))
        for chunk, rows, columns in self._iter_chunks(batch, region, max_places // (height * width)):
            for tile_rows, tile_columns in tiles:
                if self.block_shape:
                    row_indices = rows[:, None, None] * height + np.arange(tile_rows.start, tile_rows.stop)[:, None]
                    column_indices = columns[:, None, None] * width + np.arange(tile_columns.start, tile_columns.stop)
                    shape = (len(chunk), len(tile_rows), len(tile_columns))
                    places = _find_places([row_indices, column_indices], region[:2], shape)
                else:
                    places = _find_places([rows, columns], region[:2], (len(chunk),))
                if places.max() >= 0:
                    tile = (tile_rows, tile_columns) if self.block_shape else ()
                    _add_at(dense, places, self.values.read((*batch, chunk, *tile, *dense_region)))

    def _iter_chunks(self, batch: Region, region: Region, max_count: int) -> Iterator[tuple[range, Array, Array]]:
        """Yield the stored values of the lines that `region` spans, as ranges, with the row and column of each."""
        import numpy as np

        block_shape = self.block_shape or (1, 1)
        line_axis, other_axis = (1, 0) if self.by_columns else (0, 1)
        line_length = self.shape[len(batch) + other_axis] // block_shape[other_axis]
        selected = region[line_axis]
        spanned = range(selected[0] // block_shape[line_axis], selected[-1] // block_shape[line_axis] + 1)
        for lines in _split(spanned, CHUNK_VALUES):
            pointers = self._read_pointers(batch, lines)
            for chunk in _split(range(pointers[0], pointers[-1]), max_count):
                indices = self.indices.read((*batch, chunk)).reshape(-1).astype(np.int64, copy=False)
                self._require_within(indices, line_length)
                counts = np.diff(np.clip(pointers, chunk.start, chunk.stop))
                line_numbers = np.repeat(np.arange(lines.start, lines.stop), counts)
                yield (chunk, indices, line_numbers) if self.by_columns else (chunk, line_numbers, indices)

    def _read_pointers(self, batch: Region, lines: range) -> Array:
        """Return the pointer to the start of each of `lines` and to the end of the last, or raise if they are wrong."""
        pointers = self.pointers.read((*batch, range(lines.start, lines.stop + 1))).reshape(-1).astype("int64")
        count = self.indices.shape[-1]
        has_wrong_start = pointers[0] != 0 if lines.start == 0 else pointers[0] < 0
        has_wrong_end = pointers[-1] != count if lines.stop + 1 == self.pointers.shape[-1] else pointers[-1] > count
        if has_wrong_start or has_wrong_end or (pointers[1:] < pointers[:-1]).any():
            cause = f"it is a sparse tensor whose compressed indices do not rise from 0 to its {count} stored values"
            raise CorruptError(cause, path=self.file)
        return pointers


def _split(whole: range, max_length: int) -> Iterator[range]:
    """Yield the consecutive parts of `whole`, each of `max_length` or less, but at least of 1."""
    length = max(1, max_length)
    for start in range(0, len(whole), length):
        yield whole[start : start + length]


def _find_places(indices: Sequence[Array], region: Region, shape: tuple[int, ...]) -> Array:
    """Return where in `region` each index lies, counted in C order, or -1.

    `indices` has an array for each axis, which broadcasts to `shape`. The result is flat.
    """
    import numpy as np

    # Where the indices are unsorted, few lie within the region's bounds, and the rest are spared the arithmetic.
    is_within_bounds = np.ones(shape, bool)
    for axis_indices, axis in zip(indices, region, strict=True):
        is_within_bounds &= (axis_indices >= axis[0]) & (axis_indices <= axis[-1])
    numbers = np.flatnonzero(is_within_bounds)
    found: Any = np.zeros(len(numbers), np.int64)
    is_on_step = np.ones(len(numbers), bool)
    for axis_indices, axis in zip(indices, region, strict=True):
        positions = np.broadcast_to(axis_indices, shape).reshape(-1)[numbers].astype(np.int64) - axis.start
        if axis.step > 1 and len(axis) > 1:
            positions, remainders = np.divmod(positions, axis.step)
            is_on_step &= remainders == 0
        found = found * len(axis) + positions
    places = np.full(prod(shape), -1, np.int64)
    places[numbers] = np.where(is_on_step, found, -1)
    return places


def _add_at(dense: Array, places: Array, values: Array) -> None:
    """Add each of `values` to its place in `dense`, and pass over those whose place is -1."""
    import numpy as np

    numbers = np.flatnonzero(places >= 0)
    selected_values = values.reshape(len(places), -1)[numbers]
    places = places[numbers]
    width = selected_values.shape[1]
    if width == 1:
        np.add.at(dense.reshape(-1), places, selected_values.reshape(-1))
    elif (places[1:] > places[:-1]).all():  # No place repeats, so the much quicker way gives the same sums.
        dense.reshape(-1, width)[places] += selected_values
    else:
        np.add.at(dense.reshape(-1, width), places, selected_values)
