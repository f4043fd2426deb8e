"""This module finds the dtype of an HDF5 dataset, and how its values are to be read."""

from __future__ import annotations

from math import prod

import h5py

from ckptool import limits
from ckptool.errors import CkptoolError, UnsupportedError
from ckptool.formats.hdf5.container import Node
from ckptool.formats.hdf5.library_piece import LibraryPiece, diagnose_missing_filter
from ckptool.formats.hdf5.links import LinkResolver
from ckptool.storage.sources import ByteSource, ConcatenatedSource, SubSource
from ckptool.tables.pieces import StridedPiece
from ckptool.tables.table import Piece
from ckptool.tensors.dtypes import DTYPES
from ckptool.tensors.tiling import divide_rounding_up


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
    require_filters(node)
    return LibraryPiece(
        file=path,
        start=origin,
        shape=dataset.shape,
        container=container,
        name=h5py.h5i.get_name(dataset.id),
        dtype=dtype,
        chunks=dataset.chunks,
        fletcher32=dataset.fletcher32,
        unstored_error=diagnose_unstored_values(node, min(stored_bytes, container.source.size)),
    )


def require_filters(node: Node) -> None:
    """Raise `MissingFilterError` if the dataset's first stored chunk needs a filter that is not available.

    A writer may skip an optional filter for any chunk, and such a chunk reads without it.
    """
    container, dataset = node
    if diagnose_missing_filter(dataset, container.path) and dataset.id.get_storage_size():
        skipped_filters = dataset.id.get_chunk_info(0).filter_mask
        if error := diagnose_missing_filter(dataset, container.path, skipped_filters):
            raise error


def diagnose_unstored_values(node: Node, stored_bytes: int) -> CkptoolError | None:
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
