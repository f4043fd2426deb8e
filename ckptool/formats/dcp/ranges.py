"""Open a byte range of a DCP data file. Each range is itself a torch.save or safetensors file."""

from __future__ import annotations

from msgspec import Struct

from ckptool import limits
from ckptool.errors import CorruptError, UnsupportedError
from ckptool.formats import safetensors
from ckptool.formats.dcp.hugging_face import read_chunk_starts
from ckptool.formats.dcp.templates import Templates
from ckptool.formats.torch.containers import Container, open_container
from ckptool.storage.caching import ByteCache
from ckptool.storage.files import File
from ckptool.storage.sources import ByteSource, SubSource
from ckptool.tables.pickle_globals import PickleGlobals
from ckptool.tables.table import Entry, Table
from ckptool.tensors.selection import Shape

_CONTAINER_BYTES = 64 * 1024
"""The torch.save file of one chunk takes no more than this beside its values."""
_MAX_CACHED_BYTES = 64 * 1024 * 1024
_SAFETENSORS_LENGTH_BYTES = 8


class ByteRange(Struct, frozen=True):
    """This is where one chunk, or one item that is no tensor, lies in a data file."""

    file: File
    offset: int
    length: int
    transforms: tuple[str, ...]
    """The bytes were written through these stream extensions, such as `stream.zstd/1`."""


class RangeOpener:
    """This opens the ranges of one checkpoint, and caches the headers and decompressed bytes that reads share."""

    def __init__(self) -> None:
        self._safetensors_headers: dict[tuple[File, int], tuple[Table, dict[str, Shape]]] = {}
        """This holds the table and the chunks' starts of each safetensors file, by its data file and offset."""
        self._decompressed: ByteCache[memoryview] = ByteCache(_MAX_CACHED_BYTES)
        self.templates = Templates()

    def open_container(self, byte_range: ByteRange, found_globals: PickleGlobals, max_value_bytes: int) -> Container:
        """Parse a range that torch.save wrote."""
        return open_container(self.open_range(byte_range, max_value_bytes), found_globals)

    def open_range(self, byte_range: ByteRange, max_value_bytes: int) -> SubSource:
        """Return the content of a range. `max_value_bytes` bounds the values that a compressed one may hold."""
        file = byte_range.file
        transforms = byte_range.transforms
        file.require_range(byte_range.offset, byte_range.length)
        if not transforms:
            return SubSource(file, byte_range.offset, byte_range.length)
        if len(transforms) > 1 or not transforms[0].startswith("stream.zstd/1"):
            cause = f"it is stored through {', '.join(transforms)}, and only stream.zstd/1 can be undone"
            raise UnsupportedError(cause, path=file.path)
        capacity = min(max_value_bytes + _CONTAINER_BYTES, byte_range.length * limits.MAX_ZSTD_RATIO)
        content = _DecompressedSource(self, byte_range, capacity)
        return SubSource(content, 0, content.size)

    def find_safetensors_chunk(self, byte_range: ByteRange, name: str, start: Shape) -> Entry:
        """Return the entry of the chunk of tensor `name` at `start`, from the safetensors file in the range."""
        file = byte_range.file
        key = (file, byte_range.offset)
        if key not in self._safetensors_headers:
            file.require_range(byte_range.offset, _SAFETENSORS_LENGTH_BYTES)
            # No size is recorded. A window without an end leaves it to the file to say that it is cut short.
            table = safetensors.read_table(SubSource(file, byte_range.offset, 2**63))
            self._safetensors_headers[key] = (table, read_chunk_starts(file.path, table))
        table, starts = self._safetensors_headers[key]
        if starts.get(name) != start:
            raise CorruptError(f"the file lacks the chunk at {list(start)}", path=file.path)
        return table.entries[name]

    def read_decompressed(self, byte_range: ByteRange, capacity: int) -> memoryview:
        """Return the content of a compressed range, which may take up to `capacity` bytes."""
        nbytes = max(capacity, _CONTAINER_BYTES)  # Many tiny ranges must not pile up.
        return self._decompressed.get_or_make(byte_range, nbytes, lambda: _decompress(byte_range, capacity))


class _DecompressedSource(ByteSource):
    """This source reads through the opener's cache, so that a chunk which has been read does not stay in memory."""

    def __init__(self, opener: RangeOpener, byte_range: ByteRange, capacity: int) -> None:
        self.path = byte_range.file.path
        self.size = len(opener.read_decompressed(byte_range, capacity))
        self._opener = opener
        self._byte_range = byte_range
        self._capacity = capacity

    def _fill(self, offset: int, buffer: memoryview) -> None:
        self._byte_range.file.require_unchanged()
        data = self._opener.read_decompressed(self._byte_range, self._capacity)
        buffer[:] = data[offset : offset + len(buffer)]


def _decompress(byte_range: ByteRange, capacity: int) -> memoryview:
    import cramjam
    import numpy as np

    path = byte_range.file.path
    try:
        # Unlike a bytearray, an empty array takes memory only as it is filled.
        stored = np.empty(byte_range.length, np.uint8)
        output = np.empty(capacity, np.uint8)
    except MemoryError as error:
        raise UnsupportedError(f"a compressed chunk of {capacity} bytes does not fit in memory", path=path) from error
    byte_range.file.read_into(byte_range.offset, stored.data)
    try:
        size = cramjam.zstd.decompress_into(stored.data, output.data)
    except cramjam.DecompressionError as error:
        if "failed to write whole buffer" in str(error):
            cause = f"a compressed chunk holds over {capacity} bytes, which is more than a plain tensor of its shape"
            raise UnsupportedError(cause, path=path) from error
        raise CorruptError(f"damaged compressed data ({error})", path=path) from error
    output.resize(size, refcheck=False)  # This gives back the address space that was not needed.
    return output.data
