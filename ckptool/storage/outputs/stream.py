"""Writes to a stream or a device, counting exactly the bytes accepted, and keeps any output off the job's own files."""

from __future__ import annotations

import io
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from ckptool.errors import CkptoolError, UsageError
from ckptool.patterns import compile_lazily
from ckptool.storage import pathnames, urls
from ckptool.storage.durability import sync_stream
from ckptool.storage.files import File
from ckptool.storage.local import LOCAL
from ckptool.storage.os_errors import translate_os_error
from ckptool.storage.standard_streams import raise_if_pipe_is_closed, wait_for_room

_DESCRIPTOR_PATH = compile_lazily(r"(/dev|/proc/\d+(/task/\d+)?)/fd/\d+")
_MAX_LINKS = 40


class StreamOutput:
    """An output to a stream that the caller owns, and the base of all other outputs.

    A job calls `write` any number of times, then `seal` and `publish`. If it stops before that, it calls `abandon`.
    """

    def __init__(self, stream: BinaryIO | io.RawIOBase, name: str, accepted_bytes: int) -> None:
        """`name` is for messages, and `accepted_bytes` is how much earlier runs of the job have written."""
        self._stream = stream
        self._name = name
        self._write_counts = [accepted_bytes]
        self._lost_write_error: CkptoolError | None = None

    @property
    def accepted_bytes(self) -> int:
        """How many bytes the system has accepted, in this run and earlier ones."""
        return sum(self._write_counts)

    def write(self, data: memoryview) -> None:
        """Append all of `data`, however many calls that takes."""
        start = self.accepted_bytes
        while rest := data[self.accepted_bytes - start :]:
            try:
                # This is one call into C, which both writes and records the count. A signal's handler runs only
                # between Python's own steps, so it cannot come after the one and before the other.
                self._write_counts.extend(filter(None, map(self._stream.write, [rest])))
            except OSError as error:
                raise_if_pipe_is_closed(error, self._stream)
                raise self._translate_failed_write(error) from error
            if len(self._write_counts) == 1:  # Nothing was written: this is a full pipe that does not block.
                wait_for_room(self._stream)
            self._write_counts = [self.accepted_bytes]

    def flush(self, *, durable: bool) -> None:
        """Hand the buffered bytes to the system. With `durable`, also wait until a file has them on its disk."""
        if self._lost_write_error:
            raise self._lost_write_error
        if self._stream.closed:
            return
        with self._remembering_lost_writes():
            self._stream.flush()
            if durable:
                sync_stream(self._stream)

    def seal(self) -> None:
        """End the writing, once every byte has been written."""
        self.flush(durable=False)

    def publish(self) -> None:
        """Make the sealed output appear under its name. A stream's bytes have appeared already."""

    def abandon(self, *, keep_partial: bool) -> None:
        """Give up an unfinished output. This raises nothing, since an error would hide why the job stopped."""

    def _translate_failed_write(self, error: OSError) -> CkptoolError:
        return translate_os_error(error, self._name, "write")

    @contextmanager
    def _remembering_lost_writes(self) -> Iterator[None]:
        """Make a failure inside the block fail every later flush too.

        Linux drops the bytes that it failed to write back, and says so only once. A second sync would succeed.
        """
        try:
            yield
        except OSError as error:
            raise_if_pipe_is_closed(error, self._stream)
            self._lost_write_error = translate_os_error(error, self._name, "write")
            raise self._lost_write_error from error


class DeviceOutput(StreamOutput):
    """An output in place to a device or a named pipe, which a rename would destroy."""

    def __init__(self, path: str, accepted_bytes: int) -> None:
        with translate_write_errors(path):
            # Behind `/dev/stdout` may be a file to which the shell appends.
            super().__init__(io.FileIO(path, "a" if LOCAL.is_file(path) else "w"), path, accepted_bytes)

    def publish(self) -> None:
        with translate_write_errors(self._name):
            self._stream.close()

    def abandon(self, *, keep_partial: bool) -> None:
        with suppress(OSError):
            self._stream.close()


@contextmanager
def translate_write_errors(path: str) -> Iterator[None]:
    """Turn an `OSError` inside the block into our error for a failed write to `path`."""
    try:
        yield
    except OSError as error:
        raise translate_os_error(error, path, "write") from error


def is_device(path: str) -> bool:
    """Return whether `path` leads to a device, a named pipe or, as `/dev/stdout` does, a file that is open already."""
    if not LOCAL.is_file(path):
        return LOCAL.exists(path) and not LOCAL.is_folder(path)
    for _ in range(_MAX_LINKS):
        path = LOCAL.normalise(path)
        if _DESCRIPTOR_PATH.fullmatch(path):
            return True
        if not os.path.islink(path):
            break
        path = pathnames.follow(os.path.dirname(path), os.readlink(path))
    return False


def refuse_overwriting(path: str, *, inputs: Iterable[File] = (), state: str | None = None) -> None:
    """Raise if the output file `path` is a folder, an input or the state, by any spelling or link."""
    urls.require_local(path)
    if LOCAL.is_folder(path):
        raise UsageError("the output is a folder", path=path, hint="Name a file.")
    files_on_disk = [file.outermost for file in inputs if file.outermost.store.is_local]
    protected = {file.path: "one of the inputs" for file in files_on_disk}
    if state:
        protected[state] = "the state file"
    for protected_path, description in protected.items():
        with translate_write_errors(path):
            is_same = pathnames.is_same_file(path, protected_path)
        if is_same:
            raise UsageError(f"the output is {description}", path=path, hint="Give it another name.")
