"""This module describes torch's sparse tensors, which read as the values of their `to_dense()`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ckptool.errors import CorruptError, UnsupportedError
from ckptool.formats.torch.arguments import parse_shape
from ckptool.formats.torch.containers import Container
from ckptool.formats.torch.sparse_pieces import CompressedPiece, CooPiece, SparsePiece
from ckptool.formats.torch.unsupported import make_unsupported_entry
from ckptool.formats.unpickling.pickle_objects import PickledObject
from ckptool.tables.table import Entry, count_values
from ckptool.tensors.dtypes import DTYPES
from ckptool.tensors.selection import Shape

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


def _make_coo_piece(path: str, shape: Shape, indices: Entry, values: Entry) -> SparsePiece:
    sparse_axes, count = indices.shape
    if sparse_axes > len(shape) or values.shape != (count, *shape[sparse_axes:]):
        raise ValueError("its indices and values do not fit its shape")
    origin = (0,) * len(shape)
    return CooPiece(path, origin, shape, dtype=values.dtype, indices=indices.pieces[0], values=values.pieces[0])


def _make_compressed_piece(
    path: str, layout: str, shape: Shape, pointers: Entry, indices: Entry, values: Entry
) -> SparsePiece:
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
    return CompressedPiece(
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
