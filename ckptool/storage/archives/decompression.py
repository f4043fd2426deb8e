"""Gives the content of a compressed file, which may be several streams in a row, as parallel compressors write.

gzip and zlib are read in place. The other codecs cannot carry on from the middle of a stream, so their content goes to
a temporary file. The standard library decodes them all, with its backport for zstd before Python 3.14.
"""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Iterator
from typing import Any, TypeAlias

from ckptool import limits
from ckptool.errors import CkptoolError, CorruptError, StorageError, UnsupportedError
from ckptool.storage.archives.signatures import HEAD_BYTES, detect_archive
from ckptool.storage.caching import BufferedSource
from ckptool.storage.files import File
from ckptool.storage.inflated import ArchiveStream, Cursor, find_next_stream
from ckptool.storage.sources import ByteSource
from ckptool.storage.temporary_files import TemporaryFile

_INPUT_BYTES = 64 * 1024
_OUTPUT_BYTES = 1024 * 1024
_MAX_WINDOW_BITS = 28
"""A decoder may keep 256 MiB of earlier content. `xz -9` needs 64 MiB, and `zstd --ultra -22` or `--long` 128 MiB."""
_MAX_BLOCK_CONTENT_BYTES = 1024 * 1024
"""One block of a deflate stream seldom holds more."""
_HINT = "Copy or download it again."


class _InflatedContent(ArchiveStream):
    """The content of a gzip or zlib file. Until a read has met its end, its size is the largest possible."""

    has_headers = True
    max_recent_cursors = 64  # A job may read many files of a tar side by side, such as those of ranks.

    def __init__(self, file: File) -> None:
        super().__init__(file, sys.maxsize)
        self.damage: CkptoolError | None = None
        self.is_checked = False
        self._file = file

    def _note_seek_point(self, cursor: Cursor) -> None:
        super()._note_seek_point(cursor)
        require_plausible_expansion(cursor.offset, self.packed_bytes, self.path)

    def _note_end(self, cursor: Cursor) -> None:
        if self.size == sys.maxsize:
            if not cursor.is_at_proper_end and _ends_with_size_near(self._file, cursor.offset - cursor.stream_start):
                raise CorruptError("damaged compressed data (its last block has no end)", path=self.path, hint=_HINT)
            self.size = cursor.offset
            self.is_checked = cursor.is_at_proper_end
            self.damage = _diagnose_end(self._file, cursor.input_offset if cursor.is_at_proper_end else None)


class _CopiedContent(ByteSource):
    """The content of a bzip2, xz, lzma or zstd file, in a temporary file that has no name."""

    def __init__(self, file: File, codec: str) -> None:
        self.path = file.path
        self._file = file
        streams = _Streams(file, codec)
        try:
            self._copy = TemporaryFile(streams.iter_content(_OUTPUT_BYTES))
        except OSError as error:
            raise self._storage_error(error) from error
        self.size = self._copy.size
        self.damage = _diagnose_end(file, streams.end_offset)
        self.is_checked = streams.have_checksums and streams.end_offset is not None

    @property
    def packed_bytes(self) -> int:
        return self._file.packed_bytes

    def _fill(self, offset: int, buffer: memoryview) -> None:
        if not self._file.is_remote:  # The copy is of one version, so it is not worth a request for each read.
            self._file.require_unchanged()
        try:
            self._copy.read_into(offset, buffer)
        except OSError as error:
            raise self._storage_error(error) from error

    def _storage_error(self, error: OSError) -> StorageError:
        cause = f"cannot unpack it into {tempfile.tempdir or 'a temporary file'}: {error.strerror or error}"
        return StorageError(cause, path=self.path, hint="Set TMPDIR to a folder with room for its content.")


Content: TypeAlias = _InflatedContent | _CopiedContent
"""The content of a compressed file. After `read_to_end`, these are known:

- `size`;
- `damage`, the error if the file is cut short or other bytes follow its last stream;
- `is_checked`, whether checksums have confirmed all of the content.
"""


def open_content(file: File, codec: str) -> Content:
    """Return the content of a compressed file. A failed checksum raises, since nothing tells which bytes are wrong."""
    return _InflatedContent(file) if codec in ("gzip", "zlib") else _CopiedContent(file, codec)


def read_to_end(content: Content) -> None:
    """Decompress whatever no read has reached yet, which checks it."""
    content.read_available(max(0, content.size - 1), 1)


def read_head(file: File, codec: str) -> bytes:
    """Return the first bytes of a compressed file's content, at the least cost."""
    if codec in ("gzip", "zlib"):
        return Cursor(file, has_headers=True).advance(HEAD_BYTES)
    return next(_Streams(file, codec).iter_content(HEAD_BYTES), b"")


def require_plausible_expansion(size: int, packed_bytes: int, path: str) -> None:
    """Raise if `packed_bytes` of the outermost file are to stand for `size` bytes, far more than weights expand to."""
    if size > limits.ARCHIVE_ALLOWANCE_BYTES + limits.MAX_ARCHIVE_RATIO * packed_bytes:
        cause = f"it expands to over {limits.MAX_ARCHIVE_RATIO} times its size, which is ckptool's limit"
        raise UnsupportedError(cause, path=path, hint="If you trust it, unpack it first.")


class _Streams:
    """One pass over the streams of a bzip2, xz, lzma or zstd file."""

    def __init__(self, file: File, codec: str) -> None:
        self._file = BufferedSource(file) if file.is_remote else file
        self._codec = codec
        self._content_bytes = 0
        self.have_checksums = True
        self.end_offset: int | None = 0
        """Where the last stream and its padding end. It is None if the file ends inside a stream."""

    def iter_content(self, step_bytes: int) -> Iterator[bytes]:
        """Yield the content in parts of at most `step_bytes`."""
        count = 0
        while self.end_offset is not None:
            head = self._file.read_available(self.end_offset, HEAD_BYTES)
            if detect_archive(head) != self._codec:
                return
            self.have_checksums &= _has_checksum(self._codec, head)
            yield from self._iter_stream(self.end_offset, step_bytes)
            count += 1
            if self.end_offset is not None:
                self.end_offset = find_next_stream(self._file, self.end_offset, count, self._content_bytes)

    def _iter_stream(self, offset: int, step_bytes: int) -> Iterator[bytes]:
        """Yield the content of the stream at `offset`, and then set `end_offset`."""
        decompressor, codec_error = _make_decompressor(self._codec)
        data = b""
        while not decompressor.eof:
            compressed = b"" if data else self._file.read_available(offset, _INPUT_BYTES)
            if not data and not compressed:
                self.end_offset = None
                return
            offset += len(compressed)
            try:
                data = decompressor.decompress(compressed, step_bytes)
            except codec_error as error:
                raise self._translate(error) from error
            self._content_bytes += len(data)
            require_plausible_expansion(self._content_bytes, self._file.packed_bytes, self._file.path)
            if data:
                yield data
        self.end_offset = offset - len(decompressor.unused_data)

    def _translate(self, error: Exception) -> CkptoolError:
        path = self._file.path
        if "memory" in str(error).lower():
            cause = f"decoding it takes over {2**_MAX_WINDOW_BITS} bytes of memory, which is ckptool's limit"
            return UnsupportedError(cause, path=path, hint="Unpack it first.")
        if "Dictionary" in str(error):
            return UnsupportedError("it was compressed with a dictionary", path=path, hint="Unpack it first.")
        return CorruptError(f"damaged {self._codec} data ({error})", path=path, hint=_HINT)


def _make_decompressor(codec: str) -> tuple[Any, type[Exception]]:
    """Return a decompressor for one stream, and the error that it raises."""
    if codec == "bzip2":
        import bz2

        return bz2.BZ2Decompressor(), OSError
    if codec == "zstd":
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd

        options: dict[int, int] = {zstd.DecompressionParameter.window_log_max: _MAX_WINDOW_BITS}
        return zstd.ZstdDecompressor(options=options), zstd.ZstdError
    import lzma

    return lzma.LZMADecompressor(memlimit=2**_MAX_WINDOW_BITS), lzma.LZMAError


def _has_checksum(codec: str, head: bytes) -> bool:
    """Return whether a checksum covers the content of the stream that starts with `head`."""
    if codec == "xz":
        return head[7:8] != b"\0"  # This is the kind of check, among the stream's flags.
    if codec == "zstd":
        is_skippable_frame = head[0] != 0x28
        return is_skippable_frame or bool(int.from_bytes(head[4:5]) & 0b100)
    return codec == "bzip2"


def _ends_with_size_near(file: File, content_bytes: int) -> bool:
    """Return whether a file ends as a whole gzip stream does: with about the size of its content, modulo 2**32.

    Damage to the last block can hide the stream's end. It then seems cut short, but has given wrong bytes.
    """
    last_bytes = file.read_available(max(0, file.size - 4), 4)
    excess = (int.from_bytes(last_bytes, "little") - content_bytes + 2**31) % 2**32 - 2**31
    return -content_bytes < excess < 16 * content_bytes and abs(excess) <= _MAX_BLOCK_CONTENT_BYTES


def _diagnose_end(file: File, end_offset: int | None) -> CorruptError | None:
    """Return an error unless the streams end where the file does. `end_offset` is None if it ends inside one."""
    if end_offset is None:
        cause = f"the file is cut short: its compressed data stops after {file.size} bytes"
    elif end_offset < file.size:
        cause = f"its compressed data ends {file.size - end_offset} bytes before the file does"
    else:
        return None
    return CorruptError(cause, path=file.path, hint=_HINT)
