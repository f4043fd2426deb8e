"""Reads gzip chunks and tiny plain ones without the library, which serves one thread and takes 5 µs for each chunk.

This is only a short cut. Whatever is unwritten, unusual or damaged is left to the library.
"""

from __future__ import annotations

import zlib
from array import array
from math import prod
from typing import Any

import h5py
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ckptool.errors import CorruptError
from ckptool.formats.hdf5.container import Node, translate_h5py_errors
from ckptool.kernels.reordering import make_contiguous
from ckptool.storage.system import ProcessLock, cached_property
from ckptool.tensors.dtypes import Array
from ckptool.tensors.selection import Region, Shape, has_unit_steps
from ckptool.tensors.tiling import count_chunks, divide_rounding_up

_MAX_CHUNK_BYTES = {(): 1024, (h5py.h5z.FILTER_DEFLATE,): 64 * 1024 * 1024}
"""The filters that are read here, with the size up to which that gains."""
_MIN_CHUNKS = 4
_MIN_BYTES = 64 * 1024
"""The library is the faster for a read that has fewer chunks and fewer bytes."""
_MAX_SPAN_BYTES = 8 * 1024 * 1024
"""The plain chunks of a region are taken from one read, if they lie within this many bytes."""
_CHUNKS_PER_READ_CHUNK = 32
"""The places of all chunks are listed once the reads have touched one chunk in this many."""
_ADDRESS_BYTES = 8
_MAX_LISTED_NUMBERS = 64 * 1024


def make_chunk_reader(node: Node) -> ChunkReader | None:
    """Return a reader for a dataset whose numbers are stored as in NumPy, or None if only the library will do."""
    container, dataset = node
    if not dataset.chunks or len(dataset.chunks) != dataset.ndim or container.source.is_remote:
        return None
    # Some releases of the library list chunks wrongly behind a user block, or where a later axis can grow.
    if container.root.userblock_size or dataset.maxshape[1:] != dataset.shape[1:]:
        return None
    properties = dataset.id.get_create_plist()
    filters = tuple(properties.get_filter(position)[0] for position in range(properties.get_nfilters()))
    if prod(dataset.chunks) * dataset.dtype.itemsize > _MAX_CHUNK_BYTES.get(filters, 0):
        return None
    return ChunkReader(node, is_gzip=bool(filters)) if hasattr(dataset.id, "chunk_iter") else None


class ChunkReader:
    """A reader of one dataset's chunks, which any thread may use. Its index takes 16 bytes for each chunk."""

    def __init__(self, node: Node, is_gzip: bool) -> None:
        self._container, dataset = node
        self._name = h5py.h5i.get_name(dataset.id)
        self._is_gzip = is_gzip
        self._dtype = dataset.dtype
        self._chunk: Shape = dataset.chunks
        self._chunk_bytes = prod(self._chunk) * self._dtype.itemsize
        self._grid = tuple(map(divide_rounding_up, dataset.shape, self._chunk))
        self._touched_chunks = 0
        self._lock = ProcessLock()

    def expect(self, chunk_count: int) -> None:
        """Take note of how many chunks are about to be read, in one call or in several."""
        self._touched_chunks += chunk_count

    def read(self, region: Region) -> Array | None:
        """Return the values in `region` in the stored dtype, or None if the library must read them."""
        count = count_chunks(region, self._chunk)
        if count < _MIN_CHUNKS and count * self._chunk_bytes < _MIN_BYTES:
            return None
        if not has_unit_steps(region) or self._touched_chunks * _CHUNKS_PER_READ_CHUNK < prod(self._grid):
            return None
        with self._lock:
            index = self._index
        if index is None:
            return None
        axes = list(zip(region, self._chunk, strict=True))
        places = index[tuple(slice(axis.start // length, axis[-1] // length + 1) for axis, length in axes)]
        offsets, sizes = places.reshape(-1, 2).T
        if not sizes.all():
            return None
        chunks = self._inflate(offsets, sizes) if self._is_gzip else self._read_plain(offsets)
        if chunks is None:
            return None
        counts = places.shape[:-1]
        side_by_side = [axis + half for axis in range(len(region)) for half in (0, len(region))]
        values = make_contiguous(chunks.view(self._dtype).reshape(*counts, *self._chunk).transpose(side_by_side))
        values = values.reshape(np.multiply(counts, self._chunk))
        return values[tuple(slice(axis.start % length, axis.start % length + len(axis)) for axis, length in axes)]

    @cached_property
    def _index(self) -> Array | None:
        """The offset and size of each chunk, in the shape of the grid. Those left to the library have the size 0."""
        source = self._container.source
        if prod(self._grid) * _ADDRESS_BYTES > source.size:  # Most chunks are unwritten.
            return None
        index = np.zeros((*self._grid, 2), np.int64)
        listed = array("Q")

        def store_listed() -> None:
            rows = np.array(listed).reshape(-1, len(self._grid) + 3)
            del listed[:]
            cells, remainders = np.divmod(rows[:, :-3], np.array(self._chunk, np.uint64))
            if remainders.any() or (cells >= self._grid).any():
                raise ValueError("a chunk lies off the grid")
            skipped_filters, offset, size = rows[:, -3:].T
            is_usual = size <= 2 * self._chunk_bytes + 64 if self._is_gzip else size == self._chunk_bytes
            is_usual &= (skipped_filters == 0) & (offset < source.size) & (offset + size <= source.size)
            index[tuple(cells[is_usual].T)] = rows[is_usual, -2:]

        def list_chunk(chunk: Any) -> None:
            start, skipped_filters, offset, size = chunk
            listed.extend((*start, skipped_filters, offset, size))
            if len(listed) > _MAX_LISTED_NUMBERS:
                store_listed()

        try:
            with translate_h5py_errors(source):
                self._container.root[self._name].id.chunk_iter(list_chunk)
                store_listed()
        except CorruptError:
            return None
        return index

    def _read_plain(self, offsets: Array) -> Array | None:
        """Return the bytes of these chunks, or None if they lie far apart."""
        start = int(offsets.min())
        span_bytes = int(offsets.max()) + self._chunk_bytes - start
        if span_bytes > min(_MAX_SPAN_BYTES, len(offsets) * self._container.source.max_gap_bytes):
            return None
        data = np.frombuffer(self._container.source.read(start, span_bytes), np.uint8)
        return np.asarray(sliding_window_view(data, self._chunk_bytes)[offsets - start])

    def _inflate(self, offsets: Array, sizes: Array) -> Array | None:
        """Return the bytes of these chunks, or None if one is damaged."""
        chunks = np.empty((len(offsets), self._chunk_bytes), np.uint8)
        for chunk, offset, size in zip(chunks, offsets.tolist(), sizes.tolist(), strict=True):
            inflater = zlib.decompressobj()
            try:
                data = inflater.decompress(self._container.source.read(offset, size), self._chunk_bytes + 1)
            except zlib.error:
                return None
            if not inflater.eof or len(data) != self._chunk_bytes:
                return None
            chunk.data[:] = data
        return chunks
