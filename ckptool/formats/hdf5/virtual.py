"""This module reads virtual datasets, whose values are mapped from other datasets, called their sources.

The library reads a lost source as fill values, with no error. So each source is checked first.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from math import prod
from typing import Any

import h5py

from ckptool import limits
from ckptool.errors import CorruptError, MissingError, UnsupportedError
from ckptool.formats.hdf5.container import Container, Node, translate_h5py_errors
from ckptool.formats.hdf5.datasets import diagnose_unstored_values, make_piece, name_dtype, require_filters
from ckptool.formats.hdf5.library_piece import LibraryPiece
from ckptool.formats.hdf5.links import LinkResolver
from ckptool.storage.files import File
from ckptool.storage.sources import ByteSource
from ckptool.tables.table import BrokenPiece, Piece
from ckptool.tensors.boxes import BoxIndex
from ckptool.tensors.dtypes import Array
from ckptool.tensors.selection import Region, Shape, region_shape


class _VirtualPiece(LibraryPiece):
    """A part of a local virtual dataset whose sources have been found whole. The library reads it."""

    sources: tuple[ByteSource, ...] = ()

    def read(self, region: Region) -> Array:
        paths = sorted({source.path for source in self.sources})
        try:
            with translate_h5py_errors(self.container.source), _open_by_path(self.container.path, paths) as root:
                return self._read_from(root[self.name], region)
        finally:
            # These reads raise if a file has changed, which the library would miss or call damage.
            for source in (self.container.source, *self.sources):
                source.read(0, 1)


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
    """It equals `shape`, apart from axes of length 1."""

    def read(self, region: Region) -> Array:
        long_axes = iter([axis for axis, size in zip(region, self.shape, strict=True) if size > 1])
        source_region = []
        for start, size in zip(self.source_start, self.source_shape, strict=True):
            axis = next(long_axes) if size > 1 else range(1)
            source_region.append(range(start + axis.start, start + axis.stop, axis.step))
        return self.source.read(tuple(source_region)).reshape(region_shape(region))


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
    all_sources: list[ByteSource] = []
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
            sources = _check_source(links, container, mapping, depth=0)
            all_sources += sources
            if not _can_library_open(container):
                piece = _make_copied_piece(links, container, mapping, start=start, shape=shape, dtype=dtype)
            else:
                piece = _VirtualPiece(
                    sources[0].path, start, shape, container=container, name=name, dtype=dtype, sources=sources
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
        unstored_error=diagnose_unstored_values(node, covered_values * dataset.dtype.itemsize),
        sources=tuple(all_sources),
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


def _check_source(links: LinkResolver, container: Container, mapping: Any, depth: int) -> tuple[ByteSource, ...]:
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
    files = [node.container.source]
    if node.item.is_virtual:
        for inner_mapping in node.item.virtual_sources():
            files += _check_source(links, node.container, inner_mapping, depth + 1)
    else:
        require_filters(node)
        if error := diagnose_unstored_values(node, node.container.source.size):
            raise error
    return tuple(files)


def _has_all_mapped_values(source: h5py.Dataset, mapping: Any) -> bool:
    if mapping.src_space.get_select_type() == h5py.h5s.SEL_ALL:
        return bool(source.size == mapping.vspace.get_select_npoints())
    _, last = mapping.src_space.get_select_bounds()
    return len(last) == source.ndim and all(index < size for index, size in zip(last, source.shape, strict=True))
