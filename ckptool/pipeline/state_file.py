"""The file under a `Journal`: SQLite, with a CRC for each value and a lock that ends with its process.

SQLite takes no locks of its own here; `storage/durability.py` says why those would not do.
"""

from __future__ import annotations

import io
import os
import sqlite3
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress

from ckptool.errors import StateError, StorageError
from ckptool.storage import pathnames, urls
from ckptool.storage.durability import LockingUnsupportedError, open_locked, sync_folder, sync_stream
from ckptool.storage.local import LOCAL
from ckptool.storage.os_errors import retry_while_in_use
from ckptool.version import STATE_VERSION

# The fields of SQLite's header are in section 1.3 of https://sqlite.org/fileformat.html.
_HEADER_BYTES = 100
_FORMAT_VERSIONS_FIELD = slice(18, 20)
_USER_VERSION_FIELD = slice(60, 64)
_APPLICATION_ID_FIELD = slice(68, 72)
_MAGIC = b"SQLite format 3\0"
_USES_ROLLBACK_JOURNAL = b"\1\1"
_APPLICATION_ID = b"ckpt"
_SCHEMA = "CREATE TABLE entries (key TEXT PRIMARY KEY, value BLOB, crc INTEGER)"
_TOTAL_KEY = ""
"""The key of the row that holds the sum of all other CRCs, which shows a row that is lost or out of date."""


class StateFile:
    """An open and locked state. Opening it undoes a save that was cut short, and changes nothing else."""

    def __init__(self, path: str, *, restart: bool = False) -> None:
        self.path = path
        self.values: dict[str, bytes] = {}
        """What the file held when it was opened."""
        self.version = STATE_VERSION
        """The version that the file had when it was opened."""
        urls.require_local(path)
        if LOCAL.exists(path) and not LOCAL.is_file(path):
            raise self._not_a_state_error()
        self._real_path = LOCAL.real_path(path)
        self._journal_path = f"{self._real_path}-journal"
        self._database: sqlite3.Connection | None = None
        with self._translate_errors("open"):
            self._locked_file = self._take_lock()
            try:
                self._require_our_format()
                if restart:
                    self._locked_file.truncate(0)  # SQLite ignores the journal of an empty file.
                    sync_stream(self._locked_file)
                self._load()
            except BaseException:
                self.close()
                raise

    def refusal_error(self, cause: str) -> StateError:
        """Return the error for a state from which the job cannot continue."""
        return StateError(cause, path=self.path, hint="Add `restart=True` to discard it and begin again.")

    def commit(
        self, values: Mapping[str, bytes], drop_prefixes: Iterable[str] = (), *, version: int | None = None
    ) -> None:
        """Drop the keys with those prefixes and write `values`, all or nothing, and durably.

        The cost follows what it is given, and not what the file holds. The file becomes one of `version`, if given.
        """
        with self._translate_errors("save"):
            database = self._connect()
            database.rollback()  # A signal may have cut the last commit short.
            database.execute("BEGIN")
            if not database.execute("SELECT 1 FROM sqlite_master").fetchall():
                database.execute(f"PRAGMA application_id = {int.from_bytes(_APPLICATION_ID)}")
                database.execute(f"PRAGMA user_version = {STATE_VERSION}")
                database.execute(_SCHEMA)
            if version is not None and version != self.version:
                database.execute(f"PRAGMA user_version = {version}")
            total = _delete_keys(database, _TOTAL_KEY, _TOTAL_KEY)
            total -= sum(_delete_keys(database, prefix, prefix + "\x7f") for prefix in drop_prefixes)
            total -= sum(_delete_keys(database, key, key) for key in values)
            rows = [(key, value, _crc(key, value)) for key, value in values.items()]
            rows.append((_TOTAL_KEY, b"", total + sum(crc for _, _, crc in rows)))
            database.executemany("INSERT INTO entries VALUES (?, ?, ?)", rows)
            database.commit()

    def close(self) -> None:
        """Release the file. One to which nothing was ever committed is not left behind."""
        with suppress(OSError), self._locked_file:
            self._disconnect()
            if not os.fstat(self._locked_file.fileno()).st_size:
                self._unlink()

    def remove(self) -> None:
        """Delete the file, and release it."""
        with self._translate_errors("remove"), self._locked_file:
            self._disconnect()
            self._unlink()
        with suppress(OSError):  # At worst, a power cut brings back the state of a finished job.
            sync_folder(os.path.dirname(self._real_path))

    def _take_lock(self) -> io.FileIO:
        try:
            locked_file = open_locked(self._real_path)
        except LockingUnsupportedError as error:
            cause = f"its file system cannot lock files ({error.strerror})"
            hint = "Give `state=` a file on a local disk, or mount this one with support for flock."
            raise StorageError(cause, path=self.path, hint=hint) from error
        if locked_file is None:
            raise StateError("another process is using this state", path=self.path, hint="Wait for it to end.")
        return locked_file

    def _read_header(self) -> bytes:
        self._locked_file.seek(0)
        header = b""
        while len(header) < _HEADER_BYTES:
            more = self._locked_file.read(_HEADER_BYTES - len(header))
            if not more:
                break
            header += more
        return header

    def _require_our_format(self) -> None:
        """Refuse another program's file before SQLite sees it, and plays a journal or a write-ahead log into it."""
        header = self._read_header()
        if header and not any(header) and LOCAL.exists(self._journal_path):
            self._connect().execute("PRAGMA user_version")  # This undoes a first save that a power cut tore.
            self._disconnect()
            header = self._read_header()
        # An empty file is new, made by `mktemp`, or of a run killed before its first save.
        if header and not (header.startswith(_MAGIC) and header[_APPLICATION_ID_FIELD] == _APPLICATION_ID):
            raise self._not_a_state_error()

    def _load(self) -> None:
        header = self._read_header()
        if not header:
            return
        version = int.from_bytes(header[_USER_VERSION_FIELD])
        if version > STATE_VERSION:
            raise self.refusal_error(
                f"the state has version {version}, from a newer ckptool; this one reads {STATE_VERSION}"
            )
        if version < 1 or header[_FORMAT_VERSIONS_FIELD] != _USES_ROLLBACK_JOURNAL:
            raise self.refusal_error("the state is damaged")
        if not self._read_values():
            # SQLite reports a read that fails with EIO as damage.
            # Reading the file ourselves raises that error, or shows that the failure has passed.
            self._disconnect()
            while self._locked_file.read(1024 * 1024):
                pass
            if not self._read_values():
                raise self.refusal_error("the state is damaged")

    def _read_values(self) -> bool:
        """Read the version and the values, and return whether they are sound."""
        try:
            database = self._connect()
            schema = database.execute("SELECT sql FROM sqlite_master WHERE sql IS NOT NULL").fetchall()
            if not os.fstat(self._locked_file.fileno()).st_size:  # The first save has just been undone.
                return True
            if schema != [(_SCHEMA,)] or database.execute("PRAGMA integrity_check").fetchall() != [("ok",)]:
                return False
            rows = database.execute("SELECT key, value, crc FROM entries").fetchall()
            # The header may have shown the version of a save that has now been undone.
            [(self.version,)] = database.execute("PRAGMA user_version").fetchall()
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code in (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
                raise
            return False
        self.values = {key: value for key, value, _ in rows if key and type(key) is str and type(value) is bytes}
        expected = [(key, value, _crc(key, value)) for key, value in self.values.items()]
        expected.append((_TOTAL_KEY, b"", sum(crc for _, _, crc in expected)))
        return set(rows) == set(expected)

    def _connect(self) -> sqlite3.Connection:
        if self._database is None:
            uri = f"{pathnames.to_file_url(self._real_path)}?mode=rw&nolock=1"
            self._database = sqlite3.connect(uri, uri=True, isolation_level=None)
            # The rollback journal, SQLite's default, works on network file systems; its write-ahead log does not.
            # In this mode a commit ends by clearing and syncing the journal, and so needs no sync of the folder.
            self._database.execute("PRAGMA locking_mode = EXCLUSIVE")
            self._database.execute("PRAGMA synchronous = FULL")
            self._database.execute("PRAGMA fullfsync = ON")  # Only macOS needs this, and only there does it act.
        return self._database

    def _disconnect(self) -> None:
        database = self._database
        self._database = None
        if database:
            database.close()

    def _unlink(self) -> None:
        """Delete the journal and then the locked file. Once that is gone, a new process may take both names."""
        for path in (self._journal_path, self._real_path):
            with suppress(FileNotFoundError):
                retry_while_in_use(os.unlink, path)

    def _not_a_state_error(self) -> StateError:
        return StateError("this is not a ckptool state file", path=self.path, hint="Give `state=` another name.")

    @contextmanager
    def _translate_errors(self, action: str) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            cause = getattr(error, "strerror", None) or error
            hint = "Its folder must exist, have room and be writable."
            # Some damage shows only when a page is changed. SQLite gives the same code for a read that has failed.
            if getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_CORRUPT:
                hint = "If it fails again, the state is damaged: add `restart=True` to begin again."
            raise StorageError(f"cannot {action} the state: {cause}", path=self.path, hint=hint) from error


def _delete_keys(database: sqlite3.Connection, first: str, last: str) -> int:
    """Delete a range of keys, and return the sum of their CRCs."""
    [(total,)] = database.execute("SELECT sum(crc) FROM entries WHERE key BETWEEN ? AND ?", (first, last))
    database.execute("DELETE FROM entries WHERE key BETWEEN ? AND ?", (first, last))
    return int(total or 0)


def _crc(key: str, value: bytes) -> int:
    """Return the checksum of a row. SQLite checks its own structure, but not what the rows hold."""
    return zlib.crc32(value, zlib.crc32(key.encode()))
