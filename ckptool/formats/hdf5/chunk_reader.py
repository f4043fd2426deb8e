"""This module reads plain and gzip chunks without the library, which serves one thread and is slow for each chunk.

It only takes a short cut. A chunk that is unwritten, unusual or damaged is left to the library.
"""

from __future__ import annotations

import zlib
from array import array
from math import prod
from typing import Any, NamedTuple

import h5py
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ckptool.errors import CorruptError
from ckptool.formats.hdf5.container import Container, Node, translate_h5py_errors
from ckptool.kernels.reordering import make_contiguous
from ckptool.storage.locks import ProcessLock, cached_property
from ckptool.storage.sources import ByteSource
from ckptool.tables.pieces import c_strides
from ckptool.tensors.chunk_grid import count_chunks
from ckptool.tensors.dtypes import Array
from ckptool.tensors.selection import Region, Shape
from ckptool.tensors.tiling import divide_rounding_up

_GZIP = [h5py.h5z.FILTER_DEFLATE]
_SHUFFLED_GZIP = [h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_DEFLATE]
_MAX_PLAIN_CHUNK_BYTES = 1024 * 1024
"""The library reads a slice of a larger one without the rest."""
_MAX_GZIP_CHUNK_BYTES = 64 * 1024 * 1024
"""The library holds fewer copies of a larger one."""
_MAX_GAP_BYTES = 4096
"""A node of the index, which may lie between two chunks, is about this large."""
_CHUNKS_PER_READ_CHUNK = 32
"""The places of all chunks are listed once the reads have touched one chunk in this many."""
_ADDRESS_BYTES = 8


class _ChunkIndex(NamedTuple):
    """The place of each chunk in the file, in arrays of the shape of the grid. A size of 0 marks a chunk to leave."""

    offsets: Array
    sizes: Array


def make_chunk_reader(node: Node) -> ChunkReader | None:
    """Return a reader for a dataset whose numbers are stored as in NumPy, or None if only the library will do."""
    container, dataset = node
    if not dataset.chunks or len(dataset.chunks) != dataset.ndim or not hasattr(dataset.id, "chunk_iter"):
        return None
    # Some releases of the library list chunks wrongly behind a user block, or where a later axis can grow.
    if container.root.userblock_size or dataset.maxshape[1:] != dataset.shape[1:]:
        return None
    settings = dataset.id.get_create_plist()
    filters = [settings.get_filter(position)[0] for position in range(settings.get_nfilters())]
    if filters not in ([], _GZIP, _SHUFFLED_GZIP):
        return None
    if filters == _SHUFFLED_GZIP and settings.get_filter(0)[2] != (dataset.dtype.itemsize,):
        return None
    if prod(dataset.chunks) * dataset.dtype.itemsize > (_MAX_GZIP_CHUNK_BYTES if filters else _MAX_PLAIN_CHUNK_BYTES):
        return None
    return ChunkReader(container, dataset, filters)


class ChunkReader:
    """Reads the chunks of one dataset. Any thread may use it. Its index takes 12 bytes for each chunk."""

    def __init__(self, container: Container, dataset: h5py.Dataset, filters: list[int]) -> None:
        self._container = container
        self._name = h5py.h5i.get_name(dataset.id)
        self._filters = filters
        self._dtype = dataset.dtype
        self._chunk: Shape = dataset.chunks
        self._chunk_bytes = prod(self._chunk) * self._dtype.itemsize
        self._grid = tuple(map(divide_rounding_up, dataset.shape, self._chunk))
        self._touched_chunks = 0
        self._index_lock = ProcessLock()

    def expect(self, region: Region) -> None:
        """Take note of a region that is about to be read, in one part or in several."""
        self._touched_chunks += count_chunks(region, self._chunk)

    def read(self, region: Region) -> Array | None:
        """Return the values in `region` in the stored dtype, or None if the library must read them."""
        if self._touched_chunks * _CHUNKS_PER_READ_CHUNK < prod(self._grid):
            return None
        with self._index_lock:
            index = self._index
        if index is None:
            return None
        cells = [_list_cells(axis, length) for axis, length in zip(region, self._chunk, strict=True)]
        offsets = index.offsets[np.ix_(*cells)].reshape(-1)
        sizes = index.sizes[np.ix_(*cells)].reshape(-1)
        if not sizes.all():
            return None
        data, starts = _read_ranges(self._container.source, offsets, offsets + sizes)
        if not self._filters:
            return self._pick(sliding_window_view(data, self._chunk_bytes)[starts], cells, region)
        chunks = self._inflate(data, starts, sizes)
        if chunks is None:
            return None
        return self._pick(chunks, cells, region)

    @cached_property
    def _index(self) -> _ChunkIndex | None:
        """This is None for a dataset that is mostly unwritten, or whose index is damaged."""
        file_bytes = self._container.source.size
        if prod(self._grid) * _ADDRESS_BYTES > file_bytes:
            return None
        offsets = np.zeros(self._grid, np.int64)
        sizes = np.zeros(self._grid, np.int32)
        listed = array("Q")

        def store_listed() -> None:
            rows = np.array(listed).reshape(-1, len(self._grid) + 3)
            del listed[:]
            cells, remainders = np.divmod(rows[:, :-3], np.array(self._chunk, np.uint64))
            skipped_filters, offset, size = rows[:, -3:].T
            if remainders.any() or (cells >= self._grid).any():
                raise ValueError("a chunk lies off the grid")
            is_usual = size <= 2 * self._chunk_bytes + 64 if self._filters else size == self._chunk_bytes
            is_usual &= (skipped_filters == 0) & (offset < file_bytes) & (offset + size <= file_bytes)
            numbers = cells[is_usual].astype(np.int64) @ c_strides(self._grid)
            offsets.flat[numbers] = offset[is_usual]
            sizes.flat[numbers] = size[is_usual]

        def note_chunk(chunk: Any) -> None:
            start, skipped_filters, offset, size = chunk
            listed.extend((*start, skipped_filters, offset, size))
            if len(listed) > 2**16:
                store_listed()

        try:
            with translate_h5py_errors(self._container.source):
                self._container.root[self._name].id.chunk_iter(note_chunk)
                store_listed()
        except CorruptError:
            return None
        return _ChunkIndex(offsets, sizes)

    def _inflate(self, data: Array, starts: Array, sizes: Array) -> Array | None:
        """Return a row of bytes for each chunk, or None if one is damaged."""
        inflated = []
        stored = data.data
        for start, size in zip(starts.tolist(), sizes.tolist(), strict=True):
            inflater = zlib.decompressobj()
            try:
                inflated.append(inflater.decompress(stored[start : start + size], self._chunk_bytes + 1))
            except zlib.error:
                return None
            if not inflater.eof or len(inflated[-1]) != self._chunk_bytes:
                return None
        chunks = np.frombuffer(b"".join(inflated), np.uint8).reshape(len(inflated), -1)
        if self._filters != _SHUFFLED_GZIP:
            return chunks
        # A shuffled chunk has the first byte of every value, then the second byte of every value, and so on.
        planes = chunks.reshape(len(chunks), self._dtype.itemsize, -1)
        return np.stack(list(planes.swapaxes(0, 1)), axis=-1).reshape(chunks.shape)

    def _pick(self, chunks: Array, cells: list[Array], region: Region) -> Array:
        """Put the chunks of these cells side by side, and return the values of `region` among theirs."""
        rank = len(region)
        counts = [len(axis_cells) for axis_cells in cells]
        interleaved_axes = [axis + half for axis in range(rank) for half in (0, rank)]
        values = make_contiguous(chunks.view(self._dtype).reshape(*counts, *self._chunk).transpose(interleaved_axes))
        values = values.reshape([count * length for count, length in zip(counts, self._chunk, strict=True)])
        for axis, (indices, length) in enumerate(zip(region, self._chunk, strict=True)):
            if indices.step <= length:
                first = indices.start % length
                taken = slice(first, first + indices[-1] - indices.start + 1, indices.step)
                values = values[(slice(None),) * axis + (taken,)]
            else:
                positions = [number * length + index % length for number, index in enumerate(indices)]
                values = values.take(positions, axis)
        return values


def _list_cells(axis: range, chunk_length: int) -> Array:
    """Return the numbers of the chunks that hold some of `axis`."""
    if axis.step <= chunk_length:
        return np.arange(axis.start // chunk_length, axis[-1] // chunk_length + 1)
    return np.array([index // chunk_length for index in axis])


def _read_ranges(source: ByteSource, starts: Array, stops: Array) -> tuple[Array, Array]:
    """Read some ranges of bytes, with one read for those that are close. Return the bytes, and where each starts."""
    order = np.argsort(starts)
    starts = starts[order]
    stops = np.maximum.accumulate(stops[order])
    is_first = np.append(True, starts[1:] > stops[:-1] + _MAX_GAP_BYTES)
    run_starts = starts[is_first]
    run_sizes = stops[np.roll(is_first, -1)] - run_starts
    run_positions = np.cumsum(run_sizes) - run_sizes
    data = np.empty(run_sizes.sum(), np.uint8)
    for start, position, size in zip(run_starts.tolist(), run_positions.tolist(), run_sizes.tolist(), strict=True):
        source.read_into(start, data[position : position + size].data)
    positions = np.empty_like(starts)
    positions[order] = starts + (run_positions - run_starts)[np.cumsum(is_first) - 1]
    return data, positions
