"""Defines `TemporaryFile`, which holds decoded content that is costly to decode again and too large for memory."""

import os
import shutil
import threading
import weakref
from collections.abc import Iterable

_STEP_BYTES = 1024 * 1024


def measure_free_bytes() -> int:
    """Return how much room there is for temporary files, which is none if no folder takes them."""
    import tempfile

    try:
        return shutil.disk_usage(tempfile.gettempdir()).free
    except OSError:
        return 0


class TemporaryFile:
    """A file that any thread may read by position. It is gone once its last user lets go, or the process ends."""

    def __init__(self, content: Iterable[bytes] = ()) -> None:
        import tempfile

        with tempfile.TemporaryFile() as file:
            self.size = sum(map(file.write, content))
            file.flush()
            self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._position_lock = threading.Lock()

    def append(self, data: memoryview) -> int:
        """Write `data` at the end, and return the offset at which it begins. A full disk raises `OSError`."""
        with self._position_lock:
            offset = os.lseek(self._descriptor, self.size, os.SEEK_SET)
            while data:
                count = os.write(self._descriptor, data)
                self.size += count
                data = data[count:]
            return offset

    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fill `buffer` with the bytes from `offset` on."""
        for start in range(0, len(buffer), _STEP_BYTES):
            part = buffer[start : start + _STEP_BYTES]
            part[:] = self._read(offset + start, len(part))

    def _read(self, offset: int, size: int) -> bytes:
        if hasattr(os, "pread"):  # A forked child shares the descriptor's position, but not the lock.
            data: bytes = os.pread(self._descriptor, size, offset)
            return data
        with self._position_lock:
            os.lseek(self._descriptor, offset, os.SEEK_SET)
            return os.read(self._descriptor, size)
