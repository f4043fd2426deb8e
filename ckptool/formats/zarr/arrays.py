"""Makes the entries of zarr arrays: finds the chunks of each, and reads regions of it through tensorstore."""

from __future__ import annotations

import struct
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from math import prod
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import msgspec

from ckptool import limits
from ckptool.errors import CkptoolError, CorruptError, MissingError, UnsupportedError, join_abridged
from ckptool.formats.zarr import kvstores
from ckptool.formats.zarr.folders import ARRAY_METADATA
from ckptool.formats.zarr.kvstores import KeyValueStore, StoredValue
from ckptool.formats.zarr.layout import Layout, ShardIndexForm, parse_layout, reduce_metadata
from ckptool.patterns import compile_lazily
from ckptool.storage.caching import ByteCache
from ckptool.storage.files import File
from ckptool.storage.os_errors import translate_parser_errors
from ckptool.storage.sources import SubSource
from ckptool.storage.system import MAX_REQUESTS, cached_property
from ckptool.tables.checksums import CRC32C
from ckptool.tables.table import Entry, Piece
from ckptool.tensors.boxes import subregion
from ckptool.tensors.dtypes import DTYPES, array_dtype
from ckptool.tensors.selection import Region, Shape, region_shape
from ckptool.tensors.tiling import count_chunks, iter_chunk_groups, iter_grid_slices

if TYPE_CHECKING:
    from ckptool.tensors.dtypes import Array

OmittedChunks: TypeAlias = Literal["none", "if listed", "all"]
"""Which absent chunks held only the fill value, so that the writer left them out.

`all` is zarr's own rule. With `none` the writer stores every chunk. `if listed` is for a writer that mostly does: its
absent chunks are filled only if the store proves that it has lost no key.
"""

_DECODING_BYTES = 8 * 1024 * 1024
"""One read decodes chunks of up to so many bytes at once. Larger chunks go one at a time, whatever the threads."""
_MAX_DECODING_CHUNKS = 256
_MAX_GROUPED_CHUNK_BYTES = 64 * 1024
"""Local chunks up to this size are read many to a call."""
_MAX_GROUP_CHUNKS = 2048
_MAX_TRUSTED_CHUNK_BYTES = 64 * 1024 * 1024
"""A larger chunk is decoded only if its stored bytes could hold that much."""
_MAX_FILL_CHUNK_BYTES = 4 * 1024**3
_LIKE_CHUNK_KEY = compile_lazily(r"c$|(c[./])?[0-9]")
_HINTS_FOR_MISSING_CHUNK = {
    "none": "The save or the copy is incomplete.",
    "if listed": "This writer left out chunks of zeros, but a chunk that was lost would look the same.",
}

_MAX_IDLE_BYTES = 32 * 1024 * 1024
"""Chunks that the current read does not need are evicted until the cache holds no more than this."""
_MAX_CACHED_BYTES = 2 * 1024**3
_decoded_chunks: ByteCache[Any] = ByteCache(_MAX_CACHED_BYTES)
"""The chunks that a read took only in part, as futures, so that threads share one decoding.

Orbax makes a chunk of each device's share, of up to 2 GB. A caller who walks through it in slices would otherwise
decode it once for each slice.
"""

_MAX_WHOLE_SHARD_BYTES = 1024 * 1024
"""A shard of up to this size is fetched whole, which takes one request rather than two."""
_INDEX_ENTRY = struct.Struct("<QQ")
_ABSENT_ENTRY = b"\xff" * _INDEX_ENTRY.size
_CRC_BYTES = 4


class ArrayEntries:
    """A maker of entries, which collects the files that they depend on and their damage."""

    def __init__(self, kvstore: KeyValueStore, omitted_chunks: OmittedChunks) -> None:
        self._kvstore = kvstore
        self._omitted_chunks = omitted_chunks
        self.files: list[File] = []
        self.problems: list[CkptoolError] = []

    def make_entry(self, key: str, name: str) -> Entry:
        """Return the entry of the array whose metadata is under `key`, or raise if that metadata is of no use."""
        metadata = self._kvstore.values[key]
        file_name = key.rpartition("/")[2]
        self.files.append(metadata.file)
        if metadata.data is None:
            limits.require_within(metadata.size, limits.MAX_DOCUMENT_BYTES, "bytes of JSON", metadata.file.path)
        layout = parse_layout(metadata.read(), ARRAY_METADATA[file_name], metadata.file.path)
        if layout.dtype not in DTYPES or layout.dtype == "string":
            error = UnsupportedError(f"values of dtype {layout.dtype} cannot be decoded", path=self._kvstore.folder)
            return Entry(layout.dtype, layout.shape, (), error=error)
        nbytes = prod(layout.shape) * DTYPES[layout.dtype].item_bytes
        array = ZarrArray(self._kvstore, key.removesuffix(file_name), metadata, layout, self._omitted_chunks)
        self.files += dict.fromkeys(value.file for value in array.values)
        if array.damage:
            self.problems.append(array.damage.for_tensor(name))
        piece = ZarrPiece(array.path, (0,) * len(layout.shape), layout.shape, array)
        return Entry(layout.dtype, layout.shape, (piece,), nbytes=nbytes, error=array.diagnose_codecs())


class ZarrPiece(Piece):
    """A piece that is a whole zarr array."""

    array: ZarrArray

    def read(self, region: Region) -> Array:
        return self.array.read(region)

    def damage(self) -> CkptoolError | None:
        return self.array.damage

    @property
    def has_checksum(self) -> bool:
        """Whether every chunk has a checksum. tensorstore checks these as it decodes, so `check` need not."""
        if self.array.omitted_count and not self.array.kvstore.lists_every_key:
            return False
        return self.array.layout.checksummed or all(value.in_node for value in self.array.values)

    @property
    def position(self) -> int:
        return self.array.values[0].offset if self.array.values else 0

    @property
    def chunk(self) -> Shape:
        return self.array.layout.chunk

    @property
    def sequential(self) -> bool:
        return self.array.chunk_bytes > _DECODING_BYTES

    @property
    def is_costly_to_decode(self) -> bool:
        return self.array.chunk_bytes <= _DECODING_BYTES  # The array itself keeps larger chunks.

    def list_sources(self, region: Region) -> Sequence[File]:
        return list({*self.array.find_files(region), self.array.listing_file})


class ZarrArray:
    """One zarr array, whose keys in `kvstore` all begin with `prefix`."""

    def __init__(
        self, kvstore: KeyValueStore, prefix: str, metadata: StoredValue, layout: Layout, omitted_chunks: OmittedChunks
    ) -> None:
        self.kvstore = kvstore
        self.prefix = prefix
        self.metadata = metadata
        self.listing_file = kvstore.manifest or metadata.file
        """The file that any new save of the array rewrites."""
        self.layout = layout
        self.chunk_bytes = prod(layout.chunk) * DTYPES[layout.dtype].item_bytes
        self._stored_chunk_bytes = prod(layout.stored_chunk) * DTYPES[layout.dtype].item_bytes
        self._omitted_chunks = omitted_chunks if layout.omits_fill else "none"
        is_whole = self._omitted_chunks == "all" or (self._omitted_chunks == "if listed" and kvstore.lists_every_key)
        self.fills_missing_chunks = is_whole and self.chunk_bytes <= _MAX_FILL_CHUNK_BYTES
        """Whether an absent chunk is known to be one that held only the fill value."""
        self.values: list[StoredValue] = []
        self.omitted_count = 0
        self.damage = self._find_chunks()

    def _find_chunks(self) -> CkptoolError | None:
        """Collect the stored chunks in `values`, and return the first damage among them.

        The shape may be damaged, so this tries only as many chunks as there are keys, and a bounded number more.
        """
        grid = self.layout.grid
        if prod(grid) > len(self.kvstore.values) + limits.MAX_UNSTORED_CHUNKS:
            return MissingError(f"most of its {prod(grid)} chunks are missing", path=self.kvstore.folder)
        if 0 in grid:
            return None
        damage = None
        for cell in product(*(range(count) for count in grid)):
            if value := self.kvstore.values.get(self.prefix + self.layout.key(cell)):
                self.values.append(value)
            else:
                self.omitted_count += 1
            if damage is None:
                damage = self._diagnose_chunk(cell, value)
            if damage and self.omitted_count > len(self.values) + 64:
                break
        omitted_bytes = self.omitted_count * self._stored_chunk_bytes
        if not damage and omitted_bytes > limits.MAX_OMITTED_BYTES:
            return limits.limit_error(
                omitted_bytes, limits.MAX_OMITTED_BYTES, "bytes in omitted chunks", self.kvstore.folder
            )
        return damage

    def _diagnose_chunk(self, cell: Shape, value: StoredValue | None) -> CkptoolError | None:
        """Return an error if the chunk at `cell`, which is stored as `value`, is lost or impossibly small."""
        if value is None and not self.fills_missing_chunks:
            if self.kvstore.problems:  # Damage to the store is the likelier cause.
                return self.kvstore.problems[0]
            cause = f"the chunk {self.prefix}{self.layout.key(cell)} is missing"
            return MissingError(
                cause, path=self.kvstore.folder, hint=_HINTS_FOR_MISSING_CHUNK.get(self._omitted_chunks)
            )
        if value is None:
            return self._doubt_about_absent_chunks
        if error := value.damage():
            return error
        if self.chunk_bytes > max(_MAX_TRUSTED_CHUNK_BYTES, 2 * value.size * limits.MAX_ZSTD_RATIO):
            return CorruptError(f"{value.size} bytes cannot hold a chunk of {self.chunk_bytes}", path=value.file.path)
        packed = prod(self.layout.stored_chunk) // prod(self.layout.chunk)
        if packed > max(2**16, value.size):
            return CorruptError(f"{value.size} bytes cannot hold {packed} chunks", path=value.file.path)
        return None

    @cached_property
    def _doubt_about_absent_chunks(self) -> CkptoolError | None:
        """An error, if something shows that the absent chunks may have been lost rather than left out."""
        if self.metadata.file.archive_damage:
            return self.metadata.file.archive_damage.without_traceback()
        if self.kvstore.problems:
            return self.kvstore.problems[0]
        for key in self.kvstore.list_keys_under(self.prefix):
            if _LIKE_CHUNK_KEY.match(key) and not self.layout.is_key(key):
                cause = f'some chunks are absent, and "{self.prefix}{key}" may be one of them under another name'
                hint = "A save or copy may be unfinished, or the metadata may lack its `dimension_separator`."
                return MissingError(cause, path=self.kvstore.folder, hint=hint)
        return None

    def diagnose_codecs(self) -> UnsupportedError | None:
        """Return an error if the array has a codec that tensorstore lacks. Only an unusual one costs a try."""
        if not self.layout.unusual_codecs:
            return None
        try:
            self._open(self.kvstore.open_in_memory({}))
        except (ValueError, CorruptError, OverflowError):
            cause = f"tensorstore cannot decode chunks encoded with {join_abridged(self.layout.unusual_codecs)}"
            return UnsupportedError(cause, path=self.metadata.file.path)
        return None

    def _cell_of(self, parts: tuple[_AxisPart, ...]) -> Shape:
        """Return the position in the grid of the stored chunk that holds a chunk."""
        return tuple(part.chunk_start // size for part, size in zip(parts, self.layout.stored_chunk, strict=True))

    def find_files(self, region: Region) -> set[File]:
        """Return the files that hold the chunks of `region`, and raise if one of those chunks is lost."""
        # A damaged shape could make the loop below all but endless.
        max_chunks = len(self.kvstore.values) + limits.MAX_UNSTORED_CHUNKS
        if self.damage and count_chunks(region, self.layout.stored_chunk) > max_chunks:
            raise self.damage.for_tensor(None)
        files = set()
        for parts in _iter_chunks(region, self.layout.stored_chunk, self.layout.shape):
            cell = self._cell_of(parts)
            value = self.kvstore.values.get(self.prefix + self.layout.key(cell))
            if self.damage and (error := self._diagnose_chunk(cell, value)):
                raise error
            if value:
                files.add(value.file)
        return files

    def read(self, region: Region) -> Array:
        """Return the values in `region`."""
        kvstores.import_tensorstore(self.kvstore.folder)
        files = self.find_files(region)
        path = next(iter(files)).path if len(files) == 1 else self.path
        try:
            with kvstores.translate_tensorstore_errors(path, "a chunk"):
                if self.chunk_bytes <= _MAX_GROUPED_CHUNK_BYTES and not self.kvstore.is_remote:
                    return self._decode_in_groups(region)
                return self._decode(region)
        finally:
            # This follows the read, so that bytes of two versions never mix. A request checks that for itself.
            if not self.kvstore.is_remote:
                for file in {*files, self.listing_file}:
                    file.require_unchanged()

    @cached_property
    def path(self) -> str:
        """The one file that holds the array, or else the nearest folder that holds all of its files."""
        files = [value.file.path for value in self.values] or [self.metadata.file.path]
        return self.metadata.file.store.common_path(files)

    @cached_property
    def _opened(self) -> Any:
        return self._open(self.kvstore.opened + self.prefix)

    def _open(self, kvstore: Any) -> Any:
        """Open the array whose chunks are in `kvstore`. tensorstore takes our metadata, and not what is stored."""
        with translate_parser_errors(self.metadata.file.path, "zarr metadata", msgspec.MsgspecError, TypeError):
            metadata = reduce_metadata(self._metadata_bytes, self.layout.driver)
        # A shard's index says which of its chunks were left out, and a lost shard is refused before it is read.
        fills = self.fills_missing_chunks or (self.layout.is_sharded and self._omitted_chunks != "none")
        spec = {"driver": self.layout.driver, "fill_missing_data_reads": fills, "metadata": metadata}
        opening = kvstores.import_tensorstore(self.path).open(
            spec, kvstore=kvstore, context=self.kvstore.context, open=True, read=True, assume_metadata=True
        )
        return opening.result()

    @cached_property
    def _metadata_bytes(self) -> bytes:
        return self.metadata.read()

    def _start_reading(self, parts: tuple[_AxisPart, ...]) -> Any:
        """Return a future of all the values of one chunk."""
        box = tuple(slice(part.chunk_start, part.chunk_stop) for part in parts)
        if not self.kvstore.is_remote:
            return self._opened[box].read()
        key = self.layout.key(self._cell_of(parts))

        def fetch_and_decode() -> Any:
            values = {}
            if stored := self.kvstore.values.get(self.prefix + key):
                values[key] = _read_for_chunk(stored, self.layout, tuple(part.chunk_start for part in parts))
            return self._open(self.kvstore.open_in_memory(values))[box].read().result()

        pool = ThreadPoolExecutor(1, "ckptool-request")
        future = pool.submit(fetch_and_decode)
        pool.shutdown(wait=False)
        return future

    def _decode_in_groups(self, region: Region) -> Array:
        """Have tensorstore read many small chunks in each call, since a call costs more than one of them."""
        import numpy as np

        values = np.empty(region_shape(region), array_dtype(self.layout.dtype))
        max_chunks = min(_MAX_GROUP_CHUNKS, _DECODING_BYTES // self.chunk_bytes)
        for positions in iter_chunk_groups(region, self.layout.chunk, max_chunks):
            index = tuple(slice(axis.start, axis[-1] + 1, axis.step) for axis in subregion(region, positions))
            values[positions] = self._opened[index].read().result()
        return values

    def _decode(self, region: Region) -> Array:
        """Decode the chunks that `region` touches, several at a time, and collect its values from them."""
        import numpy as np

        shape = region_shape(region)
        chunks = list(_iter_chunks(region, self.layout.chunk, self.layout.shape))
        cache_keys = [(self, tuple(part.chunk_start for part in parts)) for parts in chunks]
        _decoded_chunks.shrink(_MAX_IDLE_BYTES, needed=cache_keys)
        # If more were offered than fit, each would be evicted just before the next block asks for it.
        max_cached_chunks = max(1, _MAX_CACHED_BYTES // self.chunk_bytes)
        # The blocks of a selection differ along the axes up to the first long one, and agree along the rest.
        leading_axes = next((number for number, size in enumerate(shape, 1) if size > 1), len(shape))

        def start_chunk(number: int) -> Any:
            parts = chunks[number]
            is_needed_again = not all(part.is_exhaustive for part in parts[:leading_axes])
            if not is_needed_again or number >= max_cached_chunks:
                return self._start_reading(parts)
            return _decoded_chunks.get_or_make(cache_keys[number], self.chunk_bytes, lambda: self._start_reading(parts))

        def wait_for_chunk(number: int, future: Any) -> Any:
            if future.exception():
                _decoded_chunks.discard(cache_keys[number])  # Another try may succeed.
            return future.result()

        if len(chunks) == 1 and shape == tuple(part.chunk_stop - part.chunk_start for part in chunks[0]):
            return np.asarray(wait_for_chunk(0, start_chunk(0)))
        values = np.empty(shape, array_dtype(self.layout.dtype))
        max_chunks = MAX_REQUESTS if self.kvstore.is_remote else _MAX_DECODING_CHUNKS
        at_once = max(1, min(max_chunks, _DECODING_BYTES // self.chunk_bytes))
        futures = deque(start_chunk(number) for number in range(min(at_once - 1, len(chunks))))
        for number, parts in enumerate(chunks):
            if number + at_once <= len(chunks):
                futures.append(start_chunk(number + at_once - 1))
            in_result = tuple(part.in_result for part in parts)
            in_chunk = tuple(part.in_chunk for part in parts)
            # No variable holds the chunk, so that it is freed before the next one is decoded.
            values[in_result] = wait_for_chunk(number, futures.popleft())[in_chunk]
        return values


class _AxisPart(NamedTuple):
    """The part of a selection that lies in one chunk, along one axis."""

    chunk_start: int
    chunk_stop: int
    in_result: slice
    in_chunk: slice
    is_exhaustive: bool
    """Whether the selection would take nothing more from the chunk if it went on in both directions."""


def _iter_axis_parts(axis: range, chunk_size: int, axis_size: int) -> Iterator[_AxisPart]:
    for in_result in iter_grid_slices(axis, 0, chunk_size):
        indices = axis[in_result]
        start = indices[0] // chunk_size * chunk_size
        stop = min(start + chunk_size, axis_size)
        yield _AxisPart(
            chunk_start=start,
            chunk_stop=stop,
            in_result=in_result,
            in_chunk=slice(indices[0] - start, indices[-1] + 1 - start, axis.step),
            is_exhaustive=indices[0] - axis.step < start and indices[-1] + axis.step >= stop,
        )


def _iter_chunks(region: Region, chunk_shape: Shape, shape: Shape) -> Iterator[tuple[_AxisPart, ...]]:
    """Yield, for each chunk that `region` touches, the region's part of it along every axis."""
    return product(*map(_iter_axis_parts, region, chunk_shape, shape))


def _read_for_chunk(stored: StoredValue, layout: Layout, chunk_start: Shape) -> bytes:
    """Return the stored value, or a smaller one in which the chunk that begins at `chunk_start` is the same.

    That spares fetching the rest of a remote shard of zarr 3. A shard holds its chunks in any order. Its index has an
    offset and a size for each, and then perhaps a CRC32C.
    """
    form = layout.shard_index
    count = prod(layout.stored_chunk) // prod(layout.chunk)
    if form is None or count == 1 or stored.size <= _MAX_WHOLE_SHARD_BYTES or stored.in_node:
        return stored.read()
    number = 0
    for start, shard_size, chunk_size in zip(chunk_start, layout.stored_chunk, layout.chunk, strict=True):
        number = number * (shard_size // chunk_size) + start % shard_size // chunk_size

    shard = SubSource(stored.file, stored.offset, stored.size)
    index_bytes = count * _INDEX_ENTRY.size + _CRC_BYTES * form.has_crc
    index = shard.read(0 if form.is_at_start else shard.size - index_bytes, index_bytes)
    if index != _seal(index[: count * _INDEX_ENTRY.size], form):
        raise CorruptError("the index of a shard fails its checksum", path=shard.path)
    entry = index[number * _INDEX_ENTRY.size : (number + 1) * _INDEX_ENTRY.size]
    chunk = b""
    if entry != _ABSENT_ENTRY:
        chunk = shard.read(*_INDEX_ENTRY.unpack(entry))
        entry = _INDEX_ENTRY.pack(index_bytes if form.is_at_start else 0, len(chunk))
    index = _seal(_ABSENT_ENTRY * number + entry + _ABSENT_ENTRY * (count - number - 1), form)
    return index + chunk if form.is_at_start else chunk + index


def _seal(entries: bytes, form: ShardIndexForm) -> bytes:
    """Return the index that has these entries."""
    return entries + CRC32C.compute(entries).to_bytes(_CRC_BYTES, "little") if form.has_crc else entries
