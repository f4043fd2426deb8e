"""Writes a file or a folder under a temporary name, and gives it its own only once it is whole and durable."""

from __future__ import annotations

import io
import os
import posixpath
import shutil
import stat
import sys
from bisect import bisect_right
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack, suppress
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias

from ckptool.errors import CkptoolError, MissingError, UsageError, short_path
from ckptool.storage.durability import LockingUnsupportedError, open_locked, start_writeback, sync_folder, sync_stream
from ckptool.storage.local import LOCAL
from ckptool.storage.os_errors import retry_while_in_use
from ckptool.storage.outputs.stream import StreamOutput, translate_write_errors

_LOCK_SUFFIX = ".partial.lock"

_WRITEBACK_BYTES = 32 * 1024 * 1024
"""The disk is given work each time that an output has grown by this much."""

FileStamp: TypeAlias = tuple[int, int]
"""A file's size and modification time, by which it is known again after a rename."""

_INNER_NAME = ".export"
"""The start of the temporary names within a folder that exists."""


class Staging(NamedTuple):
    """How a staged output is named, what it may replace, and what earlier runs of its job have done to it."""

    token: str
    """The part of the temporary name that belongs to this job."""
    state_path: str | None
    accepted_bytes: int
    sealed_stamps: list[FileStamp]
    """The stamp of each of the output's files, if an earlier run sealed it."""
    force: bool
    """Whether it may replace what has its name."""

    @property
    def is_resumable(self) -> bool:
        """Whether a later run may continue the output, which must then survive a power cut under its temporary name."""
        return self.state_path is not None

    def partial_path(self, path: str) -> str:
        """Return the temporary name of the output at `path`."""
        return f"{path}.{self.token}.partial"


class FolderContents(NamedTuple):
    """The files of a folder that is to be written, and what they do to the files of one that exists."""

    sizes: Mapping[str, int]
    """The size of each file by its path within the folder, in the order of writing."""
    is_entry: Callable[[str], bool]
    """Whether a loader finds the others through this file. Such a file arrives last, and an older one goes first."""
    list_removed: Callable[[], Collection[str]]
    """The old files that must go. A name that ends in `/` follows the files in it, and goes if no other is left."""


class LostOutputError(MissingError):
    """A partial file that an earlier run wrote is gone, or shorter than that run left it."""


class StagedOutput(StreamOutput):
    """What a staged file and a staged folder have in common."""

    def __init__(self, stream: io.BytesIO | io.RawIOBase, name: str, accepted_bytes: int) -> None:
        super().__init__(stream, name, accepted_bytes)
        self._locks = ExitStack()

    def read_stamps(self) -> list[FileStamp | None]:
        """Return the stamp of each of the output's files, under whichever name it has now."""
        raise NotImplementedError

    def write(self, data: memoryview) -> None:
        start = self.accepted_bytes
        super().write(data)
        if self.accepted_bytes // _WRITEBACK_BYTES > start // _WRITEBACK_BYTES:
            start_writeback(self._stream)

    def seal(self) -> None:
        self.flush(durable=True)
        with self._remembering_lost_writes():
            self._stream.close()

    def abandon(self, *, keep_partial: bool) -> None:
        with suppress(OSError):
            self._stream.close()
        if not keep_partial:
            with suppress(OSError):
                self._remove_partial()
        with suppress(OSError):
            self._locks.close()

    def _lock(self, path: str) -> None:
        """Keep other jobs from the output until it is published or abandoned, by a lock on a file beside `path`."""
        lock_path = path + _LOCK_SUFFIX
        # Without locks, there is still the check for an existing output just before the rename.
        with suppress(LockingUnsupportedError):
            lock = open_locked(lock_path)
            if lock is None:
                hint = "Wait for it to end, or name another."
                raise UsageError("another job is writing this output", path=self._name, hint=hint)
            self._locks.enter_context(lock)
            self._locks.callback(retry_while_in_use, os.unlink, lock_path)

    def _translate_failed_write(self, error: OSError) -> CkptoolError:
        # On a network file system, it may be an earlier write that has failed.
        self._lost_write_error = super()._translate_failed_write(error)
        return self._lost_write_error

    def _remove_partial(self) -> None:
        raise NotImplementedError


class FileOutput(StagedOutput):
    """One file, written as `NAME.TOKEN.partial` and renamed at the end. A later run may repeat any step.

    If NAME is a link, the link is replaced. What it leads to may be shared, as a blob of the hub's cache is.
    """

    def __init__(self, path: str, staging: Staging) -> None:
        refuse_existing_file(path, staging)
        self._staging = staging
        self._path = LOCAL.normalise(path)
        self._partial_path = staging.partial_path(self._path)
        partial_stamp = _read_file_stamp(self._partial_path)
        self._was_renamed = partial_stamp is None and staging.sealed_stamps == [_read_file_stamp(self._path)]
        if not self._was_renamed:
            _require_partial_bytes(self._partial_path, partial_stamp, staging.accepted_bytes)
        super().__init__(io.BytesIO(), path, staging.accepted_bytes)
        with translate_write_errors(path):
            try:
                self._lock(self._path)
                if not self._was_renamed:
                    self._open_partial()
            except BaseException:
                self.abandon(keep_partial=staging.accepted_bytes > 0)
                raise

    def read_stamps(self) -> list[FileStamp | None]:
        return [_read_file_stamp(self._path if self._was_renamed else self._partial_path)]

    def publish(self) -> None:
        with translate_write_errors(self._name):
            if not self._was_renamed:
                _inherit_permissions(self._partial_path, self._path)
                refuse_existing_file(self._name, self._staging)  # One may have appeared since the job began.
                retry_while_in_use(os.replace, self._partial_path, self._path)
            self._locks.close()
            sync_folder(os.path.dirname(self._path))

    def _open_partial(self) -> None:
        if LOCAL.exists(self._path):  # That file may be private, so this one is until it gets the same mode.
            with suppress(OSError):
                os.chmod(self._partial_path, 0o600)
            os.close(os.open(self._partial_path, os.O_WRONLY | os.O_CREAT, 0o600))
        self._stream = io.FileIO(self._partial_path, "a")
        self._stream.truncate(self._staging.accepted_bytes)
        if self._staging.is_resumable:
            sync_folder(os.path.dirname(self._path))

    def _remove_partial(self) -> None:
        retry_while_in_use(os.unlink, self._partial_path)


class FolderOutput(StagedOutput):
    """A folder whose files are written one after another. A later run may repeat any step.

    They are written into a `.partial` folder. `publish` renames that or, if the folder exists, removes the old files
    and moves the new ones in.

    It follows no link within the folder: one that stands in the place of a file or a subfolder is replaced.
    """

    def __init__(self, path: str, contents: FolderContents, staging: Staging) -> None:
        super().__init__(io.BytesIO(), path, staging.accepted_bytes)
        self._path = LOCAL.real_path(path)
        self._contents = contents
        self._staging = staging
        self._subfolders = sorted({folder for name in contents.sizes for folder in _list_parents(name)})
        self._sealed_stamps = dict(zip(contents.sizes, staging.sealed_stamps, strict=False))
        self._has_removed_old_files = False
        self._existed = LOCAL.is_folder(self._path)
        # The folder may be a mount point, into which nothing can be renamed from outside.
        beside = posixpath.join(self._path, _INNER_NAME) if self._existed else self._path
        self._partial_path = staging.partial_path(self._path)
        if not LOCAL.exists(self._partial_path):
            self._partial_path = staging.partial_path(beside)
        with translate_write_errors(path):
            try:
                self._lock(beside)
                # Another job may have begun before the folder was there.
                if self._existed and LOCAL.exists(self._path + _LOCK_SUFFIX):
                    self._lock(self._path)
                self._require_replaceable()
                self._open_partial_files()
            except BaseException:
                self.abandon(keep_partial=staging.accepted_bytes > 0)
                raise

    def read_stamps(self) -> list[FileStamp | None]:
        return [
            _read_file_stamp(self._partial(name)) or _read_file_stamp(self._final(name))
            for name in self._contents.sizes
        ]

    def publish(self) -> None:
        try:
            with translate_write_errors(self._name):
                if not LOCAL.is_folder(self._path):
                    retry_while_in_use(os.rename, self._partial_path, self._path)
                elif LOCAL.exists(self._partial_path):
                    if not self._existed:
                        self._lock(posixpath.join(self._path, _INNER_NAME))
                    self._require_replaceable()  # Files may have appeared since the job began.
                    self._move_into_existing_folder()
                self._locks.close()
                sync_folder(self._path)
                sync_folder(os.path.dirname(self._path))
        except CkptoolError as error:
            if self._has_removed_old_files and not self._staging.is_resumable:
                error.hint = f"The files that have not arrived are in {short_path(self._partial_path)}."
            raise

    def _final(self, name: str) -> str:
        return posixpath.join(self._path, name)

    def _partial(self, name: str) -> str:
        return posixpath.join(self._partial_path, name)

    def _has_arrived(self, name: str) -> bool:
        """Return whether an earlier run of the job has given this file its final name."""
        if name not in self._sealed_stamps or LOCAL.exists(self._partial(name)):
            return False
        return self._sealed_stamps[name] == _read_file_stamp(self._final(name))

    def _require_replaceable(self) -> None:
        """Raise if the folder holds anything but this job's own files and hidden ones, unless `force` is given."""
        if not self._staging.force:
            state = self._staging.state_path
            own = {LOCAL.real_path(state), f"{LOCAL.real_path(state)}-journal"} if state else set()
            # An earlier run makes the subfolders once it has sealed the output.
            own_folders = self._subfolders if self._sealed_stamps else []
            for folder in ("", *own_folders):
                for name in LOCAL.list_folder(self._final(folder)):
                    path = posixpath.join(folder, name)
                    is_hidden = name.startswith(".") or name == "lost+found"
                    if not (is_hidden or path in own_folders or self._final(path) in own or self._has_arrived(path)):
                        hint = "Add `force=True` to replace the model in it."
                        raise UsageError("the output exists already, and is not empty", path=self._name, hint=hint)
        for name in self._contents.sizes:
            if _is_plain_folder(self._final(name)):
                raise UsageError("this is a folder, and a file is to be written", path=self._final(name))

    def _open_partial_files(self) -> None:
        sizes = self._contents.sizes
        accepted_bytes = self._staging.accepted_bytes
        starts = list(accumulate(sizes.values(), initial=0))
        for name, start in zip(sizes, starts, strict=False):
            if not self._has_arrived(name):
                path = self._partial(name)
                _require_partial_bytes(path, _read_file_stamp(path), min(sizes[name], accepted_bytes - start))
        self._stream = _MultiFileStream([self._partial(name) for name in sizes], starts, accepted_bytes)
        if accepted_bytes:
            return
        if LOCAL.exists(self._partial_path):
            shutil.rmtree(self._partial_path)
        # The files to be replaced may be private, so the new ones are until they get the same modes.
        os.mkdir(self._partial_path, 0o700 if self._partial_path.startswith(self._final("")) else 0o777)
        for folder in self._subfolders:
            os.mkdir(self._partial(folder))
        for name, size in sizes.items():
            if size == 0:  # No byte of the stream would create it.
                io.FileIO(self._partial(name), "w").close()
        for folder in self._subfolders:
            sync_folder(self._partial(folder))
        sync_folder(self._partial_path)
        if self._staging.is_resumable:
            sync_folder(os.path.dirname(self._partial_path))

    def _move_into_existing_folder(self) -> None:
        """Replace the old files, with a sync between the steps so that not even a power cut mixes old and new."""
        sizes, is_entry, _ = self._contents
        waiting = [name for name in sizes if LOCAL.exists(self._partial(name))]
        self._remove_old_files(waiting)
        for folder in self._subfolders:
            if not LOCAL.is_folder(self._final(folder)):
                os.mkdir(self._final(folder))
        self._sync_folders_of(self._subfolders)
        for entries in (False, True):
            arriving = [name for name in waiting if is_entry(name) == entries]
            for name in arriving:
                retry_while_in_use(os.rename, self._partial(name), self._final(name))
            self._sync_folders_of(sizes)
        shutil.rmtree(self._partial_path)

    def _remove_old_files(self, waiting: list[str]) -> None:
        """Clear the way for the `waiting` files, which first get the modes of the old ones."""
        sizes, is_entry, list_removed = self._contents
        listed = list_removed() if self._staging.force else []
        old_folders = [name[:-1] for name in listed if name.endswith("/")]
        old_names = [name for name in listed if name not in sizes and not name.endswith("/")]
        old_names += [name for name in waiting if os.path.lexists(self._final(name))]
        self._pass_on_permissions(waiting, old_names)
        not_folders = [name for name in self._subfolders if not _is_plain_folder(self._final(name))]
        old_names += [name for name in not_folders if os.path.lexists(self._final(name))]
        # What lies behind a link to a folder is not ours to remove.
        old_names = [name for name in dict.fromkeys(old_names) if set(_list_parents(name)).isdisjoint(old_names)]

        self._has_removed_old_files = True
        for entries in (True, False):
            removed = [name for name in old_names if is_entry(name) == entries]
            for name in removed:
                retry_while_in_use(os.unlink, self._final(name))
            self._sync_folders_of(removed)
        for folder in old_folders:
            if folder not in self._subfolders and not LOCAL.list_folder(self._final(folder)):
                os.rmdir(self._final(folder))

    def _pass_on_permissions(self, names: list[str], old_names: list[str]) -> None:
        """Give each new file the mode of its namesake. One that has none gets that of the most private old file."""
        old_files = [name for name in old_names if LOCAL.is_file(self._final(name))]
        most_private = min(old_files, key=lambda name: os.stat(self._final(name)).st_mode & 0o077, default=None)
        for name in names:
            if old_name := name if name in old_files else most_private:
                _inherit_permissions(self._partial(name), self._final(old_name))

    def _sync_folders_of(self, names: Collection[str]) -> None:
        for folder in dict.fromkeys(posixpath.dirname(self._final(name)) for name in names):
            sync_folder(folder)

    def _remove_partial(self) -> None:
        # Once the old files are gone, the partial folder holds the only weights that are left.
        if not self._has_removed_old_files:
            shutil.rmtree(self._partial_path)


class _MultiFileStream(io.RawIOBase):
    """A stream that fills files of known sizes one after another, and has only one of them open."""

    def __init__(self, paths: list[str], starts: list[int], position: int) -> None:
        """`starts` has the position in the stream at which each file begins, and then the stream's end."""
        self._paths = paths
        self._starts = starts
        self._position = position
        self._open_file: io.FileIO | None = None

    def write(self, data: Any) -> int:
        number = bisect_right(self._starts, self._position) - 1
        file_end = self._starts[number + 1]
        if self._open_file is None:
            self._open_file = io.FileIO(self._paths[number], "a")
            self._open_file.truncate(self._position - self._starts[number])
            sync_folder(os.path.dirname(self._paths[number]))
        count = self._open_file.write(data[: file_end - self._position])
        self._position += count
        if self._position == file_end:
            sync_stream(self._open_file)
            self._close_file()
        return count

    def fileno(self) -> int:
        return self._open_file.fileno() if self._open_file else super().fileno()

    def close(self) -> None:
        super().close()
        self._close_file()

    def _close_file(self) -> None:
        file = self._open_file
        self._open_file = None
        if file:
            file.close()


def refuse_existing_file(path: str, staging: Staging) -> None:
    """Raise if a file or link has the output's name, unless it may be replaced or an earlier run of the job made it."""
    if not staging.force and os.path.lexists(path) and staging.sealed_stamps != [_read_file_stamp(path)]:
        raise UsageError("the output exists already", path=path, hint="Add `force=True` to replace it.")


def _read_file_stamp(path: str) -> FileStamp | None:
    """Return the stamp of the file at `path`, or None if there is no file."""
    identity = LOCAL.identity(path)
    return (identity.size, identity.modified_ns) if identity else None


def _require_partial_bytes(path: str, stamp: FileStamp | None, nbytes: int) -> None:
    """Raise unless the partial file with this stamp still holds the `nbytes` that earlier runs wrote."""
    size = stamp[0] if stamp else 0
    if size < nbytes:
        raise LostOutputError(f"the unfinished output {short_path(path)} is gone or cut short")


def _inherit_permissions(path: str, old_path: str) -> None:
    """Give a new file the mode and group of the one that it replaces, as far as the system lets us."""
    with suppress(OSError):
        old = os.stat(old_path)
        # What a link leads to may be read-only because it is in a store, which the new file is not.
        os.chmod(path, old.st_mode & 0o777 | (stat.S_IWUSR if os.path.islink(old_path) else 0))
        if sys.platform != "win32":
            os.chown(path, -1, old.st_gid)


def _list_parents(name: str) -> list[str]:
    """Return `a` and `a/b` for `a/b/c`."""
    return list(accumulate(name.split("/")[:-1], posixpath.join))


def _is_plain_folder(path: str) -> bool:
    return LOCAL.is_folder(path) and not os.path.islink(path)
