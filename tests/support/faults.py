"""A disk that a test can watch and break: every I/O call under one folder, by Python and by SQLite.

SQLite's calls are taken at its VFS (https://sqlite.org/vfs.html), as its own fault tests do.
"""

import _sqlite3
import ctypes
import errno
import io
import os
import sqlite3
from contextlib import ExitStack, contextmanager, suppress
from ctypes import CFUNCTYPE, POINTER, c_int, c_int64, c_void_p
from unittest import mock

_BY_PATH = {
    "stat": "stat",
    "lstat": "stat",
    "listdir": "list",
    "scandir": "list",
    "mkdir": "create",
    "rename": "rename",
    "replace": "rename",
    "unlink": "unlink",
    "rmdir": "unlink",
    "fstat": "stat",
}
_TAKE_ROOM = ("create", "write", "sync", "rename")
_fsync, _FileIO = os.fsync, io.FileIO

_sqlite = ctypes.CDLL(getattr(_sqlite3, "__file__", None))
REACHES_SQLITE = hasattr(_sqlite, "sqlite3_vfs_find")
"""False in a Python that has SQLite built in and hides its symbols."""


class Disk:
    """Lists the calls, as (kind, path). Subclasses step in through `before` and `sync`."""

    really_syncs = False

    def __init__(self, root):
        self.root = os.path.join(root, "")
        self.calls = []
        self._paths = {}

    def before(self, kind, path):
        """Raise an OSError to fail the call, or return True to cut a read or write short."""

    def sync(self, path):
        """Told of each sync that succeeds."""

    def __enter__(self):
        patches = {name: self._by_path(getattr(os, name), kind) for name, kind in _BY_PATH.items()}
        patches |= {"open": self._opener(os.open), "preadv": self._reader(os.preadv), "fsync": self._fsync}
        with ExitStack() as stack:
            stack.enter_context(mock.patch.multiple(os, **patches))
            stack.enter_context(mock.patch.object(io, "FileIO", self._file_class()))
            if REACHES_SQLITE:
                stack.enter_context(_sqlite_on(self))
            self._patches = stack.pop_all()
        return self

    def __exit__(self, *exception):
        self._patches.close()

    def call(self, kind, target, dir_fd=None):
        path = self._path_of(target, dir_fd)
        if not path.startswith(self.root):
            return False
        self.calls.append((kind, path))
        return self.before(kind, path)

    def _path_of(self, target, dir_fd=None):
        if isinstance(target, int):
            return self._paths.get(target, "")
        return os.path.join(self._paths.get(dir_fd, ""), os.fsdecode(target))

    def _by_path(self, real, kind):
        def patched(target, *arguments, **options):
            self.call(kind, target, options.get("dir_fd"))
            return real(target, *arguments, **options)

        return patched

    def _opener(self, real):
        def patched(path, *arguments, **options):
            descriptor = self._by_path(real, "open")(path, *arguments, **options)
            self._paths[descriptor] = self._path_of(path, options.get("dir_fd"))
            return descriptor

        return patched

    def _reader(self, real):
        def patched(descriptor, buffers, offset):
            return real(descriptor, [_half(buffers[0])] if self.call("read", descriptor) else buffers, offset)

        return patched

    def _fsync(self, descriptor):
        self.call("sync", descriptor)
        if self.really_syncs:
            _fsync(descriptor)
        self.sync(self._path_of(descriptor))

    def _file_class(disk):
        class FileIO(_FileIO):
            def __init__(self, path, mode="r"):
                disk.call("open" if mode == "r" else "create", path)
                super().__init__(path, mode)
                disk._paths[self.fileno()] = os.fspath(path)

            def read(self, size):
                return super().read(-(-size // 2) if disk.call("read", self.name) else size)

            def write(self, data):
                return super().write(_half(data) if disk.call("write", self.name) else data)

            def truncate(self, size):
                disk.call("truncate", self.name)
                return super().truncate(size)

        return FileIO


def _half(buffer):
    return buffer[: -(-len(buffer) // 2)]


class FailingDisk(Disk):
    """Fails call number `first`, and if `lasting`, all later ones. Without a `code`, it cuts them short instead."""

    def __init__(self, root, first, code=errno.EIO, lasting=False):
        super().__init__(root)
        self._first, self._code, self._lasting = first, code, lasting
        self._synced_bytes = {}

    @staticmethod
    def can_fail(kind, code):
        return code == errno.EIO or kind in (_TAKE_ROOM if code else ("read", "write"))

    def before(self, kind, path):
        number = len(self.calls) - 1
        if kind == "write" and path not in self._synced_bytes:
            self.sync(path)
        if not (number == self._first or (self._lasting and number > self._first)):
            return False
        if not self._code or not self.can_fail(kind, self._code):
            return not self._code
        if kind == "sync" and path in self._synced_bytes:
            # As Linux does: what could not be written back is lost, and the next sync succeeds.
            with open(path, "r+b") as file:
                size = file.seek(0, os.SEEK_END)
                file.truncate(min(size, self._synced_bytes[path]))
                file.truncate(size)
        raise OSError(self._code, os.strerror(self._code), path)

    def sync(self, path):
        with suppress(IsADirectoryError), open(path, "rb") as file:
            self._synced_bytes[path] = file.seek(0, os.SEEK_END)


_Open = CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p, c_int, c_void_p)
_Delete = CFUNCTYPE(c_int, c_void_p, c_void_p, c_int)
_Transfer = CFUNCTYPE(c_int, c_void_p, c_void_p, c_int, c_int64)
_Truncate = CFUNCTYPE(c_int, c_void_p, c_int64)
_Sync = CFUNCTYPE(c_int, c_void_p, c_int)


class _Vfs(ctypes.Structure):
    _fields_ = (
        ("sizes", c_int * 3),
        ("next", c_void_p),
        ("name", ctypes.c_char_p),
        ("data", c_void_p),
        ("open", _Open),
        ("delete", _Delete),
        ("others", c_void_p * 14),
    )


class _Methods(ctypes.Structure):
    _fields_ = (
        ("version", c_int),
        ("close", c_void_p),
        ("read", _Transfer),
        ("write", _Transfer),
        ("truncate", _Truncate),
        ("sync", _Sync),
        ("others", c_void_p * 13),
    )


_SQLITE_OPEN_CREATE = 4
_SQLITE_IOERR_CORRUPTFS = sqlite3.SQLITE_IOERR | 33 << 8
"""What SQLite makes of EIO in a read."""


@contextmanager
def _sqlite_on(disk):
    """Connections that are made inside must be closed inside."""
    _sqlite.sqlite3_vfs_find.restype = POINTER(_Vfs)
    real = _sqlite.sqlite3_vfs_find(None).contents
    files, wrapped, created = {}, {}, set()

    def attempt(kind, path, proceed):
        try:
            is_short = disk.call(kind, path)
        except OSError as error:
            codes = {"read": _SQLITE_IOERR_CORRUPTFS, "open": sqlite3.SQLITE_CANTOPEN}
            return sqlite3.SQLITE_FULL if error.errno == errno.ENOSPC else codes.get(kind, sqlite3.SQLITE_IOERR)
        return proceed(is_short)

    def wrap(methods):
        def read(file, *arguments):  # SQLite itself goes on after a short read
            return attempt("read", files[file], lambda _: methods.read(file, *arguments))

        def write(file, data, size, offset):
            def proceed(is_short):
                code = methods.write(file, data, size // 2 if is_short else size, offset)
                return sqlite3.SQLITE_FULL if is_short else code

            return attempt("write", files[file], proceed)

        def truncate(file, size):
            return attempt("truncate", files[file], lambda _: methods.truncate(file, size))

        def sync(file, flags):
            def proceed(_):
                disk.sync(files[file])
                if file in created:  # the first sync of a new journal is also one of its folder
                    created.remove(file)
                    disk.sync(os.path.dirname(files[file]))
                return methods.sync(file, flags) if disk.really_syncs else 0

            return attempt("sync", files[file], proceed)

        copy = _Methods.from_buffer_copy(methods)
        copy.read, copy.write = _Transfer(read), _Transfer(write)
        copy.truncate, copy.sync = _Truncate(truncate), _Sync(sync)
        return copy

    def open_file(vfs, name, file, flags, result):
        slot = c_void_p.from_address(file)
        slot.value = None
        path = files[file] = os.fsdecode(ctypes.string_at(name)) if name else ""
        is_new = flags & _SQLITE_OPEN_CREATE
        (created.add if is_new else created.discard)(file)
        code = attempt("create" if is_new else "open", path, lambda _: real.open(vfs, name, file, flags, result))
        if slot.value:
            if slot.value not in wrapped:
                wrapped[slot.value] = wrap(_Methods.from_address(slot.value))
            slot.value = ctypes.addressof(wrapped[slot.value])
        return code

    def delete(vfs, name, syncs_folder):
        return attempt("unlink", ctypes.string_at(name), lambda _: real.delete(vfs, name, syncs_folder))

    vfs = _Vfs.from_buffer_copy(real)
    vfs.name, vfs.open, vfs.delete = b"faults", _Open(open_file), _Delete(delete)
    _sqlite.sqlite3_vfs_register(ctypes.byref(vfs), 1)
    try:
        yield
    finally:
        _sqlite.sqlite3_vfs_unregister(ctypes.byref(vfs))
        _sqlite.sqlite3_vfs_register(ctypes.byref(real), 1)
