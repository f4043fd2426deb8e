"""Decodes long runs of protobuf varints with NumPy, in batches of bounded size."""

from collections.abc import Iterator

import numpy as np

from ckptool.errors import CorruptError
from ckptool.formats.protobuf.wire import CONTINUATION_BYTES
from ckptool.storage.sources import ByteSource
from ckptool.tensors.dtypes import Array

_BATCH_BYTES = 256 * 1024


def iter_batches(source: ByteSource, offset: int = 0) -> Iterator[tuple[int, Array]]:
    """Yield the offset and bytes of each batch from `offset` on. A batch holds only whole varints."""
    while offset < source.size:
        batch = source.read(offset, min(_BATCH_BYTES, source.size - offset))
        whole_bytes = len(batch.rstrip(CONTINUATION_BYTES))
        if not whole_bytes:
            raise CorruptError("a number that never ends", path=source.path)
        data = np.frombuffer(batch, np.uint8, whole_bytes)
        yield offset, data
        offset += len(data)


def find_ends(data: Array) -> Array:
    """Return the position of the last byte of each varint."""
    return np.flatnonzero(data < 0x80)


def decode(data: Array, ends: Array, item_bytes: int) -> Array:
    """Return the low `item_bytes` of the varints that end at `ends`, as unsigned integers."""
    dtype = np.dtype(f"u{item_bytes}")
    starts = np.concatenate([[0], ends[:-1] + 1])
    if item_bytes <= 2:
        return _decode_short(data, starts).astype(dtype, copy=False)
    values: Array = (data[starts] & 0x7F).astype(dtype)
    continues = data[starts] >= 0x80
    for shift in range(7, 8 * item_bytes, 7):
        if not continues.any():
            break
        starts += 1
        byte = data.take(starts, mode="clip")
        values |= ((byte & 0x7F) * continues).astype(dtype) << shift
        continues &= byte >= 0x80
    return values


def _decode_short(data: Array, starts: Array) -> Array:
    """Return the low 16 bits of the varints at `starts`, which lie in their first three bytes.

    Decoding a varint at every byte and then picking is faster than picking three times.
    """
    wide = np.zeros(len(data) + 2, np.uint16)
    wide[:-2] = data
    low = wide & 0x7F
    continues = wide >> 7
    two_bytes = low[1:-1] | low[2:] * continues[1:-1] * np.uint16(0x80)
    values: Array = (low[:-2] | two_bytes * continues[:-2] * np.uint16(0x80)).take(starts)
    return values
