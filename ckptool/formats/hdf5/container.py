"""Opens HDF5 files with h5py, which gets their bytes through ckptool's own reads, and follows their links.

The HDF5 library trusts a file too far. It would open any file that a link names, so `LinkResolver` follows links in its
place. Some damage makes it crash, spin or allocate gigabytes, so `CheckedStream` looks at those structures first.
"""

from __future__ import annotations

import gc
import os
import posixpath
import re
import struct
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import lru_cache, partial
from typing import Any, NamedTuple

import h5py

from ckptool import limits
from ckptool.errors import CkptoolError, CorruptError, MissingError, UnsupportedError
from ckptool.storage import pathnames
from ckptool.storage.caching import BufferedSource
from ckptool.storage.files import File
from ckptool.storage.os_errors import translate_parser_errors
from ckptool.storage.sources import ByteSource, MemorySource, RawStream, SubSource

_SUPERBLOCK_BYTES = 96
_MAX_OPEN_DATASETS = 8

_HEAP_SIGNATURE = b"GCOL\x01"
_HEAP_HEADER_BYTES = 16
"""The size of a global heap's header, and of the header of each object in it."""
_FIRST_READ_BYTES = 512

# Types of the messages in an object's header.
_OLD_FILL = 0x04
_FILL = 0x05
_LAYOUT = 0x08
_ATTRIBUTE = 0x0C
_CONTINUATION = 0x10

_SHARED_MESSAGE_FLAG = 0x02
_VIRTUAL_LAYOUT_CLASS = 3
_VARIABLE_LENGTH_TYPE_CLASS = 9

# Flags of a version 2 object header. Each one adds a field.
_HAS_CREATION_ORDER = 0x04
_HAS_ATTRIBUTE_THRESHOLDS = 0x10
_HAS_TIMES = 0x20

# The parameters of the lookup3 hash.
_WORD_MASK = 0xFFFFFFFF
_MIX_ROTATIONS = (4, 6, 8, 16, 19, 4)
_FINAL_ROTATIONS = (14, 11, 25, 16, 4, 14, 24)

_gc_lock = threading.RLock()


class FileLimitError(UnsupportedError):
    """A limit that a file exceeds as a whole. Unlike other errors, this one ends the listing."""


class Container:
    """One open HDF5 file. If it is cut short it still opens, and `damage` says so."""

    def __init__(self, source: ByteSource) -> None:
        self.source = source
        self.path = source.path
        self.damage: CkptoolError | None = None
        # The library reads chunk by chunk, which would take a request for each.
        self.stream = CheckedStream(BufferedSource(source, min_window_bytes=4096) if source.is_remote else source)
        with translate_h5py_errors(source):
            self.root = self._open()
            # Closing later than Python's own exit would call back into a dead interpreter.
            weakref.finalize(self, self.root.close)
            self.stream.use_superblock(self.root)
        self.open_filtered = lru_cache(_MAX_OPEN_DATASETS)(partial(_open_without_chunk_cache, self.root))
        """Gives a filtered dataset by its name. The latest stay open, since opening costs more than reading a row."""

    def _open(self) -> h5py.File:
        try:
            return h5py.File(self.stream, "r")
        except OSError as error:
            sizes = re.search(r"truncated file.*base_addr = (?P<base>\d+), stored_eof = (?P<end>\d+)", str(error))
            if not sizes:
                if self.source.size < _SUPERBLOCK_BYTES:
                    self.source.require_range(0, _SUPERBLOCK_BYTES)
                raise
        # The library refuses a short file outright. Shown the full size, it reads what is there.
        expected_bytes = max(int(sizes["end"]), self.source.size + 1)
        self.damage = self.source.missing_bytes_error(expected_bytes)
        self.stream = CheckedStream(SubSource(self.source, 0, expected_bytes + int(sizes["base"])))
        try:
            return h5py.File(self.stream, "r")
        except (CorruptError, OSError) as error:
            if self.damage:
                raise self.damage from error
            raise


def _open_without_chunk_cache(root: h5py.File, name: bytes) -> h5py.Dataset:
    """Open a dataset that keeps no values, so that each read of it comes from the file."""
    access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
    access.set_chunk_cache(0, 0, 1.0)
    return h5py.Dataset(h5py.h5d.open(root.id, name, access), readonly=True)


class Node(NamedTuple):
    """A group or dataset, with the file that holds it."""

    container: Container
    item: Any

    @property
    def address(self) -> int:
        """The address of the object's header, which identifies it within its file."""
        return int(h5py.h5o.get_info(self.item.id).addr)

    def iter_attributes(self) -> Iterator[tuple[str, Any]]:
        """Yield the name and value of each attribute, as plain data.

        References and ragged arrays are left out: they mean nothing outside the file, and can crash the library.
        """
        attributes = self.item.attrs
        if len(attributes):
            self.container.stream.check_attributes(self.address)
        for key in attributes:
            with suppress(OSError, TypeError):  # h5py cannot represent every type.
                dtype = attributes.get_id(key).dtype
                if not dtype.hasobject or h5py.check_string_dtype(dtype):
                    value = attributes[key]
                    if hasattr(value, "tolist"):
                        value = value.tolist()
                    yield str(key), value


class LinkResolver:
    """A follower of one HDF5 file's links, which keeps in `files` every file that they have led to."""

    def __init__(self, file: File, main: Container) -> None:
        self._store = file.store
        self.files = {file.path: file}
        self._containers = {main.path: main}
        self._extra_paths = 0

    def count_extra_path(self, path: str) -> None:
        """Count one more way to an object, and raise at the limit. A small file can have exponentially many."""
        self._extra_paths += 1
        if self._extra_paths > limits.MAX_EXTRA_PATHS:
            cause = f"its links make over {limits.MAX_EXTRA_PATHS} more names, which is the limit"
            raise FileLimitError(cause, path=path)

    def find_file(self, container: Container, name: str, raw: bool = False) -> File:
        """Return the file that `container` refers to by `name`. `raw` says that its bytes will be taken as values.

        As in the library, an absolute name that leads nowhere is looked for beside the container.
        """
        if pathnames.is_anchored(name) and not (self._store.may_follow(name) and self._store.exists(name)):
            name = os.path.basename(name)
        path = self._store.resolve_reference(container.path, name, raw=raw)
        if path not in self.files:
            self.files[path] = File(self._store, path)
        return self.files[path]

    def open_root(self, container: Container, name: str) -> Node:
        """Return the root group of the file that `container` refers to by `name`, in which `.` is itself."""
        if name != ".":
            file = self.find_file(container, name)
            if file.path not in self._containers:
                file.require_range(0, 1)
                self._containers[file.path] = Container(file)
            container = self._containers[file.path]
        return Node(container, container.root)

    def follow_link(self, group: Node, name: bytes, followed: list[bytes] | None = None) -> Node | None:
        """Return what the link `name` in `group` leads to, or None if it loops, or dangles within its file.

        `followed` gathers all the links that one name leads through.
        """
        if followed is None:
            followed = []
        links = group.item.id.links
        if len(followed) > limits.MAX_LINK_HOPS or not links.exists(name):
            return None
        link = links.get_info(name)
        if link.type == h5py.h5l.TYPE_HARD:
            group.container.stream.check_object(address=link.u)
            return Node(group.container, group.item[name])
        followed.append(name)
        if link.type == h5py.h5l.TYPE_EXTERNAL:
            file_name, target = links.get_val(name)
            root = self.open_root(group.container, os.fsdecode(file_name))
            node = self.follow_path(root, target, followed)
            if node is None and len(followed) <= limits.MAX_LINK_HOPS:
                cause = f'a link leads to "{os.fsdecode(target)}" in this file, which has no such name'
                raise MissingError(cause, path=root.container.path, hint="The files may come from different saves.")
            return node
        if link.type == h5py.h5l.TYPE_SOFT:
            return self.follow_path(group, links.get_val(name), followed)
        return None

    def follow_path(self, start: Node, path: bytes, followed: list[bytes] | None = None) -> Node | None:
        """Return the object at `path`, which counts from `start` unless it is absolute, or None if there is none."""
        if followed is None:
            followed = []
        node = Node(start.container, start.container.root) if posixpath.isabs(path) else start
        for name in path.split(b"/"):
            if name in (b"", b"."):
                continue
            if not isinstance(node.item, h5py.Group):
                return None
            child = self.follow_link(node, name, followed)
            if child is None:
                return None
            node = child
        return node


@contextmanager
def translate_h5py_errors(source: ByteSource) -> Iterator[None]:
    """Turn what h5py raises while it reads `source` into ckptool's errors, which name the file."""
    with (
        translate_parser_errors(source.path, "HDF5 data", OSError, RuntimeError, TypeError),
        _gc_paused() if source.is_remote else nullcontext(),
    ):
        yield


@contextmanager
def _gc_paused() -> Iterator[None]:
    """Pause garbage collection, as h5py's manual advises for remote files.

    h5py holds its lock while a read waits for the thread that makes requests, and takes the same lock to free an
    object. A collection on that thread would deadlock.
    """
    with _gc_lock:  # The lock costs nothing, since h5py serves one thread at a time.
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_enabled:
                gc.enable()


class CheckedStream(RawStream):
    """The stream through which h5py reads a file. It checks each global heap that is read, and more on request.

    Most of what it checks leads into the global heap, which holds strings and virtual mappings and has no checksum. The
    layouts are those of the HDF5 File Format Specification, version 3. A failed check raises `ValueError`.
    """

    def __init__(self, source: ByteSource) -> None:
        super().__init__(source)
        self._checked_heaps: set[int] = set()
        self._base = 0  # Addresses count from this offset, which is the size of the user block.
        self._address_bytes = 8
        self._length_bytes = 8

    def use_superblock(self, root: Any) -> None:
        """Take the base address and the sizes of addresses and lengths from the opened file."""
        properties = root.id.get_create_plist()
        self._base = properties.get_userblock()
        self._address_bytes, self._length_bytes = properties.get_sizes()

    def readinto(self, buffer: Any) -> int:
        offset = self.tell()
        count = super().readinto(buffer)
        data = memoryview(buffer).cast("B")[:count]
        if data[: len(_HEAP_SIGNATURE)] == _HEAP_SIGNATURE and offset not in self._checked_heaps:
            for _ in self._iter_heap_objects(offset, bytes(data)):
                pass
            self._checked_heaps.add(offset)
        return count

    def check_object(self, address: int) -> None:
        """Check an object before it is opened. The library would decode virtual mappings before their checksum."""
        messages = list(self._iter_messages(address))
        for kind, _, message in messages:
            if kind == _LAYOUT and message[0] >= 4 and message[1] == _VIRTUAL_LAYOUT_CLASS:
                for other_kind, flags, other_message in messages:
                    if other_kind in (_OLD_FILL, _FILL) and not _is_sound_fill(other_kind, flags, other_message):
                        raise ValueError("the fill value of a virtual dataset is malformed")
                heap_address = _uint_at(message, 2, self._address_bytes)
                undefined_address = 256**self._address_bytes - 1
                if heap_address != undefined_address:
                    self._check_mappings(self._base + heap_address, index=_uint_at(message, 2 + self._address_bytes, 4))

    def check_attributes(self, address: int) -> None:
        """Check the strings among an object's attributes. Those in dense storage have a checksum, and need no check."""
        for kind, _, message in self._iter_messages(address):
            if kind != _ATTRIBUTE:
                continue
            version = message[0]
            sizes = struct.unpack_from("<3H", message, 2)
            if version == 1:
                sizes = tuple(_pad_to_8(size) for size in sizes)
            name_bytes, type_bytes, space_bytes = sizes
            name_offset = 9 if version == 3 else 8
            type_offset = name_offset + name_bytes
            is_shared = version > 1 and message[1] & 0b11
            if not is_shared and message[type_offset] & 0x0F == _VARIABLE_LENGTH_TYPE_CLASS:
                space_offset = type_offset + type_bytes
                values_offset = space_offset + space_bytes
                count = self._count_values(message[space_offset:])
                self.check_strings(message[values_offset : values_offset + count * self.string_bytes])

    @property
    def string_bytes(self) -> int:
        """The size of a reference to a string of variable length: its length, and its place in the heap."""
        return 8 + self._address_bytes

    def check_strings(self, references: bytes) -> None:
        """Refuse a string that is longer than the file. The library would allocate and fill that many bytes first."""
        whole_references = references[: len(references) - len(references) % self.string_bytes]
        (longest,) = max(struct.iter_unpack(f"<I{self.string_bytes - 4}x", whole_references), default=(0,))
        if longest > self._source.size:
            raise ValueError(f"a string of {longest} bytes")

    def _count_values(self, dataspace: bytes) -> int:
        version, rank = dataspace[:2]
        sizes_offset = 8 if version == 1 else 4
        count = 1
        for axis in range(rank):
            count *= _uint_at(dataspace, sizes_offset + axis * self._length_bytes, self._length_bytes)
        return count

    def _check_mappings(self, heap_offset: int, index: int) -> None:
        """Check the checksum of a virtual dataset's mappings, which are the object `index` of a global heap."""
        head = self._source.read(heap_offset, _HEAP_HEADER_BYTES)
        for object_index, position, size in self._iter_heap_objects(heap_offset, head):
            if object_index == index:
                limits.require_within(size, limits.MAX_DOCUMENT_BYTES, "bytes of virtual mappings", self._source.path)
                mappings = self._source.read(heap_offset + position, size)
                if size > 4 and _lookup3(mappings[:-4]) == _uint_at(mappings, size - 4, 4):
                    return
                break
        raise ValueError("the mappings of a virtual dataset do not match their checksum")

    def _iter_heap_objects(self, offset: int, head: bytes) -> Iterator[tuple[int, int, int]]:
        """Yield the index, position and size of each object in the global heap at `offset`, which starts with `head`.

        Each must fit the heap. Free space of size 0 would make the library spin.
        """
        heap_bytes = _uint_at(head, 8, self._length_bytes)
        self._source.require_range(offset, heap_bytes)
        if heap_bytes <= len(head):
            stream = MemorySource(self._source.path, head).stream()
        else:
            stream = SubSource(self._source, offset, heap_bytes).stream()
        position = _HEAP_HEADER_BYTES
        while position + _HEAP_HEADER_BYTES <= heap_bytes:
            stream.seek(position)
            header = stream.read(_HEAP_HEADER_BYTES)
            index = _uint_at(header, 0, 2)
            size = _uint_at(header, 8, self._length_bytes)
            # Index 0 is the free space, whose size includes its header.
            total_bytes = size if index == 0 else _HEAP_HEADER_BYTES + _pad_to_8(size)
            if not _HEAP_HEADER_BYTES <= total_bytes <= heap_bytes - position:
                raise ValueError("an object does not fit its global heap")
            yield index, position + _HEAP_HEADER_BYTES, size
            position += total_bytes

    def _iter_messages(self, address: int) -> Iterator[tuple[int, int, bytes]]:
        """Yield the type, flags and content of each message in the header of the object at `address`."""
        source = self._source
        offset = self._base + address
        source.require_range(offset, 16)
        head = source.read(offset, 16 if source.missing_bytes_error(offset + _FIRST_READ_BYTES) else _FIRST_READ_BYTES)
        is_version_2 = head.startswith(b"OHDR")
        if is_version_2:
            flags = head[5]
            size_offset = 6
            if flags & _HAS_TIMES:
                size_offset += 16
            if flags & _HAS_ATTRIBUTE_THRESHOLDS:
                size_offset += 4
            size_bytes = 1 << (flags & 0b11)
            if len(head) < size_offset + size_bytes:
                head = source.read(offset, size_offset + size_bytes)
            blocks = [(offset + size_offset + size_bytes, _uint_at(head, size_offset, size_bytes))]
            message_header = struct.Struct("<BHB2x" if flags & _HAS_CREATION_ORDER else "<BHB")
        elif head[0] == 1:
            blocks = [(offset + 16, _uint_at(head, 8, 4))]
            message_header = struct.Struct("<HHB3x")
        else:
            raise ValueError("an object header of no known version")

        budget_bytes = min(source.size, limits.MAX_DOCUMENT_BYTES)
        for start, size in blocks:  # Each continuation message adds a block to this list.
            budget_bytes -= max(size, message_header.size)
            if budget_bytes < 0:
                raise ValueError("an object header that has no end")
            is_in_head = offset <= start <= start + size <= offset + len(head)
            block = head[start - offset : start - offset + size] if is_in_head else source.read(start, size)
            position = 0
            while position + message_header.size <= size:
                kind, length, message_flags = message_header.unpack_from(block, position)
                position += message_header.size
                message = block[position : position + length]
                position += length
                if kind == _CONTINUATION:
                    blocks.append(self._parse_continuation(message, is_version_2))
                yield kind, message_flags, message

    def _parse_continuation(self, message: bytes, is_version_2: bool) -> tuple[int, int]:
        """Return the offset and size of the further messages to which a continuation message points."""
        start = self._base + _uint_at(message, 0, self._address_bytes)
        size = _uint_at(message, self._address_bytes, self._length_bytes)
        if is_version_2:  # They lie between a signature and a checksum of 4 bytes each.
            return start + 4, size - 8
        return start, size


def _is_sound_fill(kind: int, flags: int, message: bytes) -> bool:
    """Return whether the message that gives a fill value is well formed.

    The library reads it last, and if it fails then, it keeps its hold on our stream, which crashes Python's exit.
    """
    if flags & _SHARED_MESSAGE_FLAG:
        return message.startswith(b"\3\1")  # The value is in the file's heap of shared messages.
    if kind == _OLD_FILL:
        has_value = True
        size_offset = 0
    elif message[0] in (1, 2):  # The first byte is the message's version.
        has_value = bool(message[3])
        size_offset = 4
    elif message[0] == 3 and message[1] < 0x30:
        has_value = bool(message[1] & 0x20)
        size_offset = 2
    else:
        return False
    return not has_value or size_offset + 4 + _uint_at(message, size_offset, 4) <= len(message)


def _uint_at(data: bytes, offset: int, size: int) -> int:
    return int.from_bytes(data[offset : offset + size], "little")


def _pad_to_8(size: int) -> int:
    return size + -size % 8


def _lookup3(data: bytes) -> int:
    """Return Bob Jenkins's lookup3 hash of `data`, which must not be empty.

    HDF5 uses it as the checksum of its metadata, and h5py does not expose it.
    """
    a = b = c = (0xDEADBEEF + len(data)) & _WORD_MASK
    blocks = list(struct.iter_unpack("<3I", data + bytes(-len(data) % 12)))
    # Each step does the same to the next of the three words, so the words change places after every step.
    for number, (x, y, z) in enumerate(blocks, 1):
        a = (a + x) & _WORD_MASK
        b = (b + y) & _WORD_MASK
        c = (c + z) & _WORD_MASK
        if number < len(blocks):
            for bits in _MIX_ROTATIONS:
                mixed = ((a - c) ^ _rotate_left(c, bits)) & _WORD_MASK
                a, b, c = b, (c + b) & _WORD_MASK, mixed
    for bits in _FINAL_ROTATIONS:
        mixed = ((c ^ b) - _rotate_left(b, bits)) & _WORD_MASK
        a, b, c = b, mixed, a
    return b


def _rotate_left(word: int, bits: int) -> int:
    return ((word << bits) | (word >> (32 - bits))) & _WORD_MASK
