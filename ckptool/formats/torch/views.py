"""Describe the ordinary tensor of torch: an offset, a shape and strides into a storage."""

from __future__ import annotations

from typing import Any

from ckptool import limits
from ckptool.errors import CorruptError
from ckptool.formats.torch.arguments import parse_shape
from ckptool.formats.torch.containers import Container
from ckptool.formats.torch.pieces import FlaggedPiece, ViewPiece
from ckptool.formats.torch.storages import Storage, StorageId
from ckptool.formats.torch.unsupported import make_unsupported_entry
from ckptool.formats.unpickling.pickle_objects import get_named_items
from ckptool.tables.pieces import c_strides
from ckptool.tables.table import Entry, Piece, count_values
from ckptool.tensors.dtypes import DTYPES
from ckptool.tensors.selection import Shape

_UNDECODED_ITEM_BYTES = {"complex32": 4, "bits16": 2, "bits8": 1, "float4_e2m1fn_x2": 1}
"""ckptool knows the size of these dtypes, though it does not decode them."""
_ORIGINS = [(0,) * rank for rank in range(limits.MAX_RANK + 1)]
"""All the pieces of one rank share their start, which saves memory in a file of many tensors."""


def describe_pickled_view(
    container: Container, args: tuple[Any, ...], *, dtype: str | None = None, flags: Any = None
) -> Entry:
    """Return the entry of a view whose pickled `args` start with its storage, offset, shape and strides.

    The view has the storage's dtype unless `dtype` is given. `flags` is the pickled dict with `conj` and `neg`.
    """
    reference, offset, pickled_shape, pickled_strides = args[:4]
    storage_id = StorageId.parse(reference.args[0])
    shape = parse_shape(pickled_shape)
    strides = parse_shape(pickled_strides)
    if type(offset) is not int or offset < 0 or len(strides) != len(shape):
        raise ValueError("its offset and strides do not fit its shape")
    entry = describe_view(
        container.path,
        container.storages.get(storage_id.key),
        storage_key=storage_id.key,
        dtype=dtype if dtype else storage_id.dtype,
        offset=storage_id.window_start + offset,
        shape=shape,
        strides=strides,
        big_endian=container.big_endian,
    )
    flags = get_named_items(flags)
    if flags and not entry.error and entry.nbytes:
        [view] = entry.pieces
        conjugate = flags.get("conj") is True
        negate = flags.get("neg") is True
        entry.pieces = (FlaggedPiece(view.file, view.start, shape, stored=view, conjugate=conjugate, negate=negate),)
    return entry


def describe_view(
    path: str,
    storage: Storage | None,
    *,
    storage_key: str,
    dtype: str,
    offset: int,
    shape: Shape,
    strides: Shape,
    big_endian: bool,
) -> Entry:
    """Return the entry of a view of `storage`, which is None if the file lacks it. Offset and strides count values."""
    count = count_values(shape, path)
    if dtype not in DTYPES or dtype == "string":
        known_bytes = count * _UNDECODED_ITEM_BYTES[dtype] if dtype in _UNDECODED_ITEM_BYTES else None
        cause = f"values of dtype {dtype} cannot be decoded"
        return make_unsupported_entry(path, dtype, shape, cause=cause, nbytes=known_bytes)
    origin = _ORIGINS[len(shape)]
    if not count:
        return Entry(dtype, shape, pieces=(Piece(path, origin, shape),), nbytes=0)

    last_index = 0
    is_c_order = True
    for size, stride, c_stride in zip(shape, strides, c_strides(shape), strict=True):
        last_index += (size - 1) * stride
        if size > 1 and stride != c_stride:
            is_c_order = False
    item_bytes = DTYPES[dtype].item_bytes
    nbytes = count * item_bytes
    offset_bytes = offset * item_bytes
    span_bytes = (last_index + 1) * item_bytes
    if storage is None or offset_bytes + span_bytes > storage.source.size:
        fault = f"has {storage.source.size} bytes" if storage else "is missing"
        cause = f'it reaches to byte {offset_bytes + span_bytes} of storage "{storage_key}", which {fault}'
        return Entry(dtype, shape, pieces=(), nbytes=nbytes, error=CorruptError(cause, path=path))

    piece = ViewPiece(
        path,
        origin,
        shape,
        source=storage.source,
        offset_bytes=offset_bytes,
        dtype=dtype,
        strides=None if is_c_order else _clear_unused_strides(shape, strides),
        big_endian=big_endian,
        stored_checksum=storage.checksum,
        source_position=storage.position,
        covers_storage=min(span_bytes, nbytes) >= storage.source.size,
    )
    return Entry(dtype, shape, pieces=(piece,), nbytes=nbytes, storage=storage.source)


def _clear_unused_strides(shape: Shape, strides: Shape) -> Shape:
    """Set the stride of each axis of size 1 to 0. It is never used, so a file may give any number for it."""
    return tuple(stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True))
