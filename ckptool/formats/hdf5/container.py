"""This module opens one HDF5 file with h5py, which gets its bytes through ckptool's own reads."""

from __future__ import annotations

import gc
import re
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

import h5py

from ckptool.errors import CkptoolError, CorruptError
from ckptool.formats.hdf5.checked_stream import CheckedStream
from ckptool.storage.caching import BufferedSource
from ckptool.storage.os_errors import translate_parser_errors
from ckptool.storage.sources import ByteSource, SubSource

_SUPERBLOCK_BYTES = 96
_gc_lock = threading.RLock()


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


class Node(NamedTuple):
    """A group or dataset, with the file that holds it."""

    container: Container
    item: Any

    @property
    def address(self) -> int:
        """The object's header lies at this address, which identifies it within its file."""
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
