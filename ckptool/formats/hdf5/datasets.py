"""Finds the dtype of an HDF5 dataset, and makes the pieces that read its values.

Plain bytes are read in place, and everything else through the library. A virtual dataset maps its values from other
datasets, which HDF5 calls its sources. The library reads a lost source as fill values, with no error, so each source
is checked first.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import product
from math import prod
from typing import Any

import h5py
import numpy as np

from ckptool import limits
from ckptool.errors import CkptoolError, CorruptError, MissingError, UnsupportedError
from ckptool.formats.hdf5.chunks import ChunkReader, make_chunk_reader
from ckptool.formats.hdf5.container import Container, LinkResolver, Node, translate_h5py_errors
from ckptool.storage.files import File
from ckptool.storage.sources import ByteSource, ConcatenatedSource, SubSource, checksum_error
from ckptool.tables.pieces import StridedPiece
from ckptool.tables.table import BrokenPiece, Piece
from ckptool.tensors.boxes import BoxIndex, subregion
from ckptool.tensors.dtypes import DTYPES, Array, array_dtype, string_array
from ckptool.tensors.selection import Region, Shape, region_shape
from ckptool.tensors.tiling import count_chunks, divide_rounding_up, iter_chunk_groups

_MAX_GROUP_CHUNKS = 2048
"""Chunks are read in groups, since the library takes about 4 KB of memory for each chunk of a read."""
_MAX_GROUP_BYTES = 4 * 1024 * 1024
_MAX_WHOLE_CHUNK_BYTES = 1024 * 1024
"""The library reads a plain chunk of up to this size whole, even for a slice of it."""


class MissingFilterError(UnsupportedError):
    """A dataset's filter for which the library has no plugin."""


def name_dtype(node: Node) -> str:
    """Return ckptool's name for the dataset's type. It is not in `DTYPES` if the values cannot be decoded."""
    try:
        dtype = node.item.dtype
    except (TypeError, ValueError):
        return "unknown"
    if h5py.check_string_dtype(dtype):
        return "string"
    if dtype.names or dtype.shape:
        return "compound"
    if dtype.kind == "O":
        return "reference" if h5py.check_ref_dtype(dtype) else "ragged"
    if dtype.kind != "V":
        return str(dtype.name)
    # Keras 3 stores bfloat16 as opaque bytes, and names the dtype in an attribute.
    attribute = dict(node.iter_attributes()).get("dtype")
    name = attribute.decode(errors="replace") if isinstance(attribute, bytes) else str(attribute)
    is_number = name in DTYPES and name != "string" and DTYPES[name].item_bytes == dtype.itemsize
    return name if is_number else f"opaque{8 * dtype.itemsize}"


def make_piece(links: LinkResolver, node: Node, dtype: str) -> Piece:
    """Return a piece for all of a dataset that is not virtual. Plain bytes are read in place, without the library."""
    container, dataset = node
    path = container.path
    origin = (0,) * dataset.ndim
    source = container.source
    offset = dataset.id.get_offset()
    stored_bytes = dataset.id.get_storage_size()  # This walks the whole index of a chunked dataset.
    if dataset.external:
        source = ConcatenatedSource(path, _list_external_parts(links, node))
        offset = 0
    elif stored_bytes != dataset.nbytes:  # It was never written, and reads as the fill value.
        offset = None
    is_plain = dtype != "string" and _is_stored_as_in_numpy(dataset)
    if offset is not None and is_plain:
        big_endian = dataset.dtype.byteorder == ">"
        return StridedPiece(
            path, origin, dataset.shape, source=source, offset_bytes=offset, dtype=dtype, big_endian=big_endian
        )
    if dataset.external:
        raise UnsupportedError("only plain numbers are read from external storage", path=path)
    _require_filters(node)
    return _LibraryPiece(
        file=path,
        start=origin,
        shape=dataset.shape,
        container=container,
        name=h5py.h5i.get_name(dataset.id),
        dtype=dtype,
        chunks=dataset.chunks,
        is_filtered=dataset.id.get_create_plist().get_nfilters() > 0,
        fletcher32=dataset.fletcher32,
        chunk_reader=make_chunk_reader(node) if is_plain else None,
        unstored_error=_diagnose_unstored_values(node, min(stored_bytes, container.source.size)),
    )


def _require_filters(node: Node) -> None:
    """Raise `MissingFilterError` if the dataset's first stored chunk needs a filter that is not available.

    A writer may skip an optional filter for any chunk, and such a chunk reads without it.
    """
    container, dataset = node
    if _diagnose_missing_filter(dataset, container.path) and dataset.id.get_storage_size():
        skipped_filters = dataset.id.get_chunk_info(0).filter_mask
        if error := _diagnose_missing_filter(dataset, container.path, skipped_filters):
            raise error


def _diagnose_missing_filter(dataset: h5py.Dataset, path: str, skipped_filters: int = 0) -> MissingFilterError | None:
    """Return an error if the dataset has a filter that is not available.

    `skipped_filters` has a bit for each filter, which is set if that one is not needed.
    """
    properties = dataset.id.get_create_plist()
    for position in range(properties.get_nfilters()):
        filter_id, _, _, name = properties.get_filter(position)
        if not skipped_filters & (1 << position) and not h5py.h5z.filter_avail(filter_id):
            shown_name = name.decode(errors="replace")[:40] or "unnamed"
            cause = f"it needs the HDF5 filter {filter_id} ({shown_name})"
            return MissingFilterError(cause, path=path, hint="Point HDF5_PLUGIN_PATH at its plugin.")
    return None


def _diagnose_unstored_values(node: Node, stored_bytes: int) -> CkptoolError | None:
    """Return an error if the dataset is too much larger than the `stored_bytes` that it has in the file.

    A few bytes can describe any number of fill values, and the library keeps a record for each chunk of a read.
    """
    container, dataset = node
    ratio = limits.MAX_ZSTD_RATIO if dataset.id.get_create_plist().get_nfilters() else 1
    unstored_bytes = dataset.nbytes - ratio * stored_bytes
    if unstored_bytes > limits.MAX_UNSTORED_BYTES:
        what = "bytes of values that are not stored"
        return limits.limit_error(unstored_bytes, limits.MAX_UNSTORED_BYTES, what, container.path)
    if dataset.chunks:
        chunk_count = prod(
            divide_rounding_up(size, edge) for size, edge in zip(dataset.shape, dataset.chunks, strict=False)
        )
        unstored_chunks = chunk_count - stored_bytes  # A stored chunk takes at least one byte.
        if unstored_chunks > limits.MAX_UNSTORED_CHUNKS:
            what = "chunks that are not stored"
            return limits.limit_error(unstored_chunks, limits.MAX_UNSTORED_CHUNKS, what, container.path)
    return None


def _is_stored_as_in_numpy(dataset: h5py.Dataset) -> bool:
    """Return whether the stored type is the NumPy dtype bit for bit, so that nothing needs converting."""
    native = h5py.h5t.py_create(dataset.dtype, logical=True)
    return bool(dataset.dtype.kind == "V" or dataset.id.get_type() == native)


def _list_external_parts(links: LinkResolver, node: Node) -> list[ByteSource]:
    """Return the ranges of other files that hold the dataset's bytes, in order."""
    parts: list[ByteSource] = []
    remaining = node.item.nbytes
    for name, offset, size in node.item.external:
        if remaining:
            parts.append(SubSource(links.find_file(node.container, name, raw=True), offset, min(size, remaining)))
            remaining -= parts[-1].size
    return parts


class _LibraryPiece(Piece):
    """A piece whose values are chunked, filtered, of variable length or otherwise left to the library to decode."""

    container: Container
    name: bytes
    dtype: str
    chunks: Shape | None = None
    is_filtered: bool = False
    fletcher32: bool = False
    chunk_reader: ChunkReader | None = None
    unstored_error: CkptoolError | None = None
    """An error if the file stores next to none of the values. A slice still reads."""

    def damage(self) -> CkptoolError | None:
        return self.unstored_error

    @property
    def chunk(self) -> Shape | None:
        return self.chunks

    @property
    def has_checksum(self) -> bool:
        return self.fletcher32  # The library checks it on every read.

    @property
    def is_costly_to_decode(self) -> bool:
        if not self.chunks or self.dtype == "string":
            return False
        return self.is_filtered or prod(self.chunks) * DTYPES[self.dtype].item_bytes <= _MAX_WHOLE_CHUNK_BYTES

    def list_sources(self, region: Region) -> Sequence[ByteSource]:
        return [self.container.source]

    def read(self, region: Region) -> Array:
        if not self.chunks:
            return self._read_with_library(region)
        dtype = array_dtype(self.dtype)
        max_chunks = max(1, min(_MAX_GROUP_CHUNKS, _MAX_GROUP_BYTES // (prod(self.chunks) * dtype.itemsize)))
        chunk_count = count_chunks(region, self.chunks)
        if self.chunk_reader:
            self.chunk_reader.expect(chunk_count)
        if chunk_count <= max_chunks:
            return self._read_chunks(region)
        values = np.empty(region_shape(region), dtype)
        for positions in iter_chunk_groups(region, self.chunks, max_chunks):
            values[positions] = self._read_chunks(subregion(region, positions))
        return values

    def _read_chunks(self, region: Region) -> Array:
        stored = self.chunk_reader.read(region) if self.chunk_reader else None
        return self._read_with_library(region) if stored is None else self._convert(np.ascontiguousarray(stored))

    def _read_with_library(self, region: Region) -> Array:
        container = self.container
        with translate_h5py_errors(container.source):
            dataset = container.open_filtered(self.name) if self.is_filtered else container.root[self.name]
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
        elif self.chunks and not self.is_filtered:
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
            if missing_filter := _diagnose_missing_filter(dataset, self.file):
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


def grows_with_sources(dataset: h5py.Dataset) -> bool:
    """Return whether a virtual dataset has a mapping of unlimited size."""
    for mapping in dataset.virtual_sources():
        space = mapping.vspace
        if space.get_select_type() == h5py.h5s.SEL_HYPERSLABS and space.is_regular_hyperslab():
            _, _, counts, blocks = space.get_regular_hyperslab()
            if h5py.h5s.UNLIMITED in (*counts, *blocks):
                return True
    return False


def make_virtual_pieces(links: LinkResolver, node: Node, dtype: str) -> list[Piece]:
    """Return a piece for each mapping if they tile the dataset, and otherwise one piece for all of it."""
    container, dataset = node
    name = h5py.h5i.get_name(dataset.id)
    pieces: list[Piece] = []
    own_file = links.files[container.path]
    all_source_files: list[File] = []
    are_boxes = True
    for mapping in dataset.virtual_sources():
        bounds = mapping.vspace.get_select_bounds() if mapping.vspace.get_simple_extent_ndims() else ((), ())
        if bounds is None:
            continue
        start, shape = _box_from_bounds(*bounds)
        if mapping.vspace.get_select_npoints() != prod(shape):
            are_boxes = False
        piece: Piece
        try:
            source_files = _check_source(links, container, mapping, depth=0)
            all_source_files += source_files
            if not _can_library_open(container):
                piece = _make_copied_piece(links, container, mapping, start=start, shape=shape, dtype=dtype)
            else:
                piece = _VirtualPiece(
                    file=source_files[0].path,
                    start=start,
                    shape=shape,
                    container=container,
                    name=name,
                    dtype=dtype,
                    own_file=own_file,
                    source_files=source_files,
                )
        except (CorruptError, MissingError) as error:
            piece = BrokenPiece(error.path or container.path, start, shape, error)
        pieces.append(piece)
    covered_values = sum(prod(piece.shape) for piece in pieces)
    if are_boxes and covered_values == dataset.size and not BoxIndex(pieces).find_overlap():
        return pieces

    # The mappings interleave or overlap, or leave parts to the fill value.
    origin = (0,) * dataset.ndim
    for piece in pieces:
        if damage := piece.damage():
            return [BrokenPiece(container.path, origin, dataset.shape, damage)]
    if not _can_library_open(container):
        raise _needs_download_error(container)
    whole = _VirtualPiece(
        file=container.path,
        start=origin,
        shape=dataset.shape,
        container=container,
        name=name,
        dtype=dtype,
        unstored_error=_diagnose_unstored_values(node, covered_values * dataset.dtype.itemsize),
        own_file=own_file,
        source_files=tuple(all_source_files),
    )
    return [whole]


def _box_from_bounds(first: Shape, last: Shape) -> tuple[Shape, Shape]:
    """Return the start and shape of a box, given the indices of its first and last values."""
    return first, tuple(high - low + 1 for low, high in zip(first, last, strict=True))


def _make_copied_piece(
    links: LinkResolver, container: Container, mapping: Any, *, start: Shape, shape: Shape, dtype: str
) -> Piece:
    """Return a piece that reads a remote source directly, since the library opens sources only by a local path."""
    node = _find_source(links, container, mapping)
    if mapping.src_space.get_select_type() == h5py.h5s.SEL_ALL:
        source_start = (0,) * node.item.ndim
        source_shape = node.item.shape
    else:
        source_start, source_shape = _box_from_bounds(*mapping.src_space.get_select_bounds())
    is_copy = [size for size in source_shape if size != 1] == [size for size in shape if size != 1]
    if not is_copy or node.item.is_virtual or name_dtype(node) != dtype:
        raise _needs_download_error(container)
    return _CopiedPiece(
        file=node.container.path,
        start=start,
        shape=shape,
        source=make_piece(links, node, dtype),
        source_start=source_start,
        source_shape=source_shape,
    )


def _can_library_open(container: Container) -> bool:
    """Return whether the HDF5 library can open the file by its path, as it must to resolve a virtual dataset."""
    source = container.source
    return not source.is_remote and not (isinstance(source, File) and source.archive)


def _needs_download_error(container: Container) -> UnsupportedError:
    if not container.source.is_remote:
        cause = "a virtual dataset in an archive is read only where it is tiled by plain copies of its sources"
        return UnsupportedError(cause, path=container.path, hint="Unpack the archive.")
    cause = "a remote virtual dataset is read only where it is tiled by plain copies of its sources"
    return UnsupportedError(cause, path=container.path, hint="Download the file with its sources.")


def _find_source(links: LinkResolver, container: Container, mapping: Any) -> Node:
    """Return the dataset from which a mapping takes its values."""
    root = links.open_root(container, mapping.file_name)
    node = links.follow_path(root, mapping.dset_name.encode(errors="surrogateescape"))
    if node is None or not isinstance(node.item, h5py.Dataset):
        raise MissingError(f'its source dataset "{mapping.dset_name}" is missing', path=root.container.path)
    return node


def _check_source(links: LinkResolver, container: Container, mapping: Any, depth: int) -> tuple[File, ...]:
    """Raise if the library would make up values for a mapping. Return the files that it reads, the nearest first."""
    if not isinstance(container.source, File):
        raise UnsupportedError("a virtual dataset inside an archive cannot be read", path=container.path)
    if depth > limits.MAX_VIRTUAL_DEPTH or "%" in mapping.file_name + mapping.dset_name:
        cause = "its virtual sources are named by a pattern, or nest too deeply"
        raise UnsupportedError(cause, path=container.path)
    node = _find_source(links, container, mapping)
    if node.container.damage:
        raise node.container.damage
    if not _has_all_mapped_values(node.item, mapping):
        raise MissingError(f'a part of its source "{mapping.dset_name}" is missing', path=node.container.path)
    if node.item.external:
        raise UnsupportedError("a virtual source in external storage cannot be read", path=node.container.path)
    if depth:
        links.count_extra_path(container.path)
    files = [links.files[node.container.path]]
    if node.item.is_virtual:
        for inner_mapping in node.item.virtual_sources():
            files += _check_source(links, node.container, inner_mapping, depth + 1)
    else:
        _require_filters(node)
        if error := _diagnose_unstored_values(node, node.container.source.size):
            raise error
    return tuple(files)


def _has_all_mapped_values(source: h5py.Dataset, mapping: Any) -> bool:
    if mapping.src_space.get_select_type() == h5py.h5s.SEL_ALL:
        return bool(source.size == mapping.vspace.get_select_npoints())
    _, last = mapping.src_space.get_select_bounds()
    return len(last) == source.ndim and all(index < size for index, size in zip(last, source.shape, strict=True))


class _VirtualPiece(_LibraryPiece, kw_only=True):
    """A part of a local virtual dataset whose sources have been found whole. The library reads it."""

    own_file: File
    source_files: tuple[File, ...]

    def read(self, region: Region) -> Array:
        paths = sorted({file.path for file in self.source_files})
        try:
            with translate_h5py_errors(self.container.source), _open_by_path(self.container.path, paths) as root:
                return self._read_from(root[self.name], region)
        finally:
            for file in (self.own_file, *self.source_files):
                file.require_unchanged()  # The library would miss a change, or call it damage.


@contextmanager
def _open_by_path(path: str, source_paths: Sequence[str]) -> Iterator[h5py.File]:
    """Have the library open a file by its path, without which it cannot reach the sources of a virtual dataset.

    A source that the library failed to open would read as fill values, so they are opened here too.
    """
    paths = (path, *source_paths)
    with ExitStack() as stack:
        try:
            roots = [stack.enter_context(h5py.File(name, "r", locking=False)) for name in paths]
        except OSError:  # This process has one of them open already, and the library wants the same locking.
            stack.close()
            roots = [stack.enter_context(h5py.File(name, "r")) for name in paths]
        yield roots[0]


class _CopiedPiece(Piece):
    """A part of a remote virtual dataset that is a plain copy of a box of its source."""

    source: Piece
    source_start: Shape
    source_shape: Shape
    """The same as `shape`, apart from axes of length 1."""

    def read(self, region: Region) -> Array:
        long_axes = iter([axis for axis, size in zip(region, self.shape, strict=True) if size > 1])
        source_region = []
        for start, size in zip(self.source_start, self.source_shape, strict=True):
            axis = next(long_axes) if size > 1 else range(1)
            source_region.append(range(start + axis.start, start + axis.stop, axis.step))
        return self.source.read(tuple(source_region)).reshape(region_shape(region))
