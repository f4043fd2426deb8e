"""This module takes one chunk out of a shard of zarr 3, so that the rest of a remote shard need not be fetched.

A shard holds its chunks in any order. Its index has an offset and a size for each, and then perhaps a CRC32C.
"""

import struct
from math import prod

from ckptool.errors import CorruptError
from ckptool.formats.zarr.kvstores import StoredValue
from ckptool.formats.zarr.layout import Layout, ShardIndex
from ckptool.storage.sources import SubSource
from ckptool.tables.checksums import CRC32C
from ckptool.tensors.selection import Shape

_MAX_WHOLE_SHARD_BYTES = 1024 * 1024
"""A shard of up to this size is fetched whole, which takes one request rather than two."""
_ENTRY = struct.Struct("<QQ")
_ABSENT = b"\xff" * _ENTRY.size
_CRC_BYTES = 4


def read_for_chunk(stored: StoredValue, layout: Layout, chunk_start: Shape) -> bytes:
    """Return the stored value, or a smaller one in which the chunk that begins at `chunk_start` is the same."""
    form = layout.shard_index
    count = prod(layout.stored_chunk) // prod(layout.chunk)
    if form is None or count == 1 or stored.size <= _MAX_WHOLE_SHARD_BYTES or stored.in_node:
        return stored.read()
    number = 0
    for start, shard_size, chunk_size in zip(chunk_start, layout.stored_chunk, layout.chunk, strict=True):
        number = number * (shard_size // chunk_size) + start % shard_size // chunk_size

    shard = SubSource(stored.file, stored.offset, stored.size)
    index_bytes = count * _ENTRY.size + _CRC_BYTES * form.has_crc
    index = shard.read(0 if form.is_at_start else shard.size - index_bytes, index_bytes)
    if index != _seal(index[: count * _ENTRY.size], form):
        raise CorruptError("the index of a shard fails its checksum", path=shard.path)
    entry = index[number * _ENTRY.size : (number + 1) * _ENTRY.size]
    chunk = b""
    if entry != _ABSENT:
        chunk = shard.read(*_ENTRY.unpack(entry))
        entry = _ENTRY.pack(index_bytes if form.is_at_start else 0, len(chunk))
    index = _seal(_ABSENT * number + entry + _ABSENT * (count - number - 1), form)
    return index + chunk if form.is_at_start else chunk + index


def _seal(entries: bytes, form: ShardIndex) -> bytes:
    """Return the index that has these entries."""
    return entries + CRC32C.compute(entries).to_bytes(_CRC_BYTES, "little") if form.has_crc else entries
