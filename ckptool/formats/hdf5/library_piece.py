"""This module reads through h5py the datasets whose values are not plain bytes in the file."""

from __future__ import annotations

from contextlib import suppress
from itertools import product
from math import prod

import h5py
import numpy as np

from ckptool.errors import CkptoolError, UnsupportedError
from ckptool.formats.hdf5.container import Container, translate_h5py_errors
from ckptool.storage.sources import checksum_error
from ckptool.tables.pieces import StridedPiece
from ckptool.tables.table import Piece
from ckptool.tensors.boxes import subregion
from ckptool.tensors.chunk_grid import count_chunks, iter_chunk_groups
from ckptool.tensors.dtypes import Array, array_dtype, string_array
from ckptool.tensors.selection import Region, Shape, region_shape

_MAX_GROUP_CHUNKS = 2048
"""Chunks are read in groups, since the library takes about 4 KB of memory for each chunk of a read."""
_MAX_GROUP_BYTES = 4 * 1024 * 1024


class MissingFilterError(UnsupportedError):
    """A dataset is encoded with a filter for which the library has no plugin."""


def diagnose_missing_filter(dataset: h5py.Dataset, path: str, skipped_filters: int = 0) -> MissingFilterError | None:
    """Return an error if the dataset has a filter that is not available.

    `skipped_filters` has a bit for each filter, which is set if that one is not needed.
    """
    settings = dataset.id.get_create_plist()
    for position in range(settings.get_nfilters()):
        filter_id, _, _, name = settings.get_filter(position)
        if not skipped_filters & (1 << position) and not h5py.h5z.filter_avail(filter_id):
            shown_name = name.decode(errors="replace")[:40] or "unnamed"
            cause = f"it needs the HDF5 filter {filter_id} ({shown_name})"
            return MissingFilterError(cause, path=path, hint="Point HDF5_PLUGIN_PATH at its plugin.")
    return None


class LibraryPiece(Piece):
    """A piece whose values are chunked, filtered, of variable length or otherwise left to the library to decode."""

    container: Container
    name: bytes
    dtype: str
    chunks: Shape | None = None
    fletcher32: bool = False
    unstored_error: CkptoolError | None = None
    """It is set if the file stores next to none of the values. A slice still reads."""

    def damage(self) -> CkptoolError | None:
        return self.unstored_error

    @property
    def chunk(self) -> Shape | None:
        return self.chunks

    @property
    def has_checksum(self) -> bool:
        return self.fletcher32  # The library checks it on every read.

    def read(self, region: Region) -> Array:
        if not self.chunks:
            return self._read_with_library(region)
        dtype = array_dtype(self.dtype)
        max_chunks = max(1, min(_MAX_GROUP_CHUNKS, _MAX_GROUP_BYTES // (prod(self.chunks) * dtype.itemsize)))
        if count_chunks(region, self.chunks) <= max_chunks:
            return self._read_with_library(region)
        values = np.empty(region_shape(region), dtype)
        for positions in iter_chunk_groups(region, self.chunks, max_chunks):
            values[positions] = self._read_with_library(subregion(region, positions))
        return values

    def _read_with_library(self, region: Region) -> Array:
        with translate_h5py_errors(self.container.source):
            dataset = self.container.root[self.name]
            if dataset.dtype == object:
                self._check_strings(dataset, region)
            return self._read_from(dataset, region)

    def _check_strings(self, dataset: h5py.Dataset, region: Region) -> None:
        """Check the lengths of strings that are contiguous or in plain chunks. gzip and Fletcher-32 see damage."""
        stream = self.container.stream
        if dataset.id.get_offset() is not None and dataset.id.get_storage_size():
            references = StridedPiece(
                file=self.file,
                start=self.start,
                shape=self.shape,
                source=self.container.source,
                offset_bytes=dataset.id.get_offset(),
                dtype=f"V{stream.string_bytes}",
            )
            stream.check_strings(references.read(region).tobytes())
        elif self.chunks and not dataset.id.get_create_plist().get_nfilters():
            starts_by_axis = []
            for axis, size in zip(region, self.chunks, strict=True):
                starts_by_axis.append(sorted({index - index % size for index in axis}))
            for start in product(*starts_by_axis):
                # The chunk may never have been written. If it is damaged, the read will say so.
                with suppress(RuntimeError, OSError):
                    stream.check_strings(dataset.id.read_direct_chunk(start)[1])

    def _read_from(self, dataset: h5py.Dataset, region: Region) -> Array:
        index = tuple(
            slice(start + axis.start, start + axis[-1] + 1, axis.step)
            for start, axis in zip(self.start, region, strict=True)
        )
        try:
            values = np.asarray(dataset[index] if index else dataset[...])
        except OSError as error:
            if missing_filter := diagnose_missing_filter(dataset, self.file):
                raise missing_filter from error
            if self.fletcher32:
                raise checksum_error(self.file) from error
            raise
        return self._convert(values).reshape(region_shape(region))

    def _convert(self, values: Array) -> Array:
        """Return values of h5py's dtype in ckptool's."""
        if self.dtype == "string":
            return string_array(values.reshape(-1).tolist())
        if values.dtype.kind == "V":
            return values.view(array_dtype(self.dtype))
        return values.astype(array_dtype(self.dtype), copy=False)
