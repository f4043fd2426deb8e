"""A chunk is the box of a tensor that one rank saved. Its range of the data file is opened when it is first read."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from ckptool import limits
from ckptool.errors import CkptoolError, CorruptError, MissingError, UnsupportedError
from ckptool.formats.dcp.ranges import ByteRange, RangeOpener
from ckptool.formats.torch.containers import open_container
from ckptool.formats.torch.pieces import ViewPiece
from ckptool.formats.torch.quantized import get_decoded_dtype
from ckptool.formats.torch.tensors import describe_tensor
from ckptool.formats.unpickling.pickle_objects import PickledObject
from ckptool.storage.read_ahead import Extent
from ckptool.storage.sources import SubSource
from ckptool.tables.checksums import Checksum, PartialCrc
from ckptool.tables.pickle_globals import PickleGlobals, list_dangerous_globals, warn_of_dangerous_globals
from ckptool.tables.table import Entry, Piece
from ckptool.tensors.selection import Region

if TYPE_CHECKING:
    from ckptool.tensors.dtypes import Array

_FILE_ERRORS = (CorruptError, MissingError, UnsupportedError)


class Chunk(Piece):
    """This piece is a chunk as the metadata describes it. It passes reads on to the piece in its byte range."""

    opener: RangeOpener
    byte_range: ByteRange
    tensor_name: str
    dtype: str
    nbytes: int
    """This is the size of its values, or 0 if its dtype is unknown."""
    stored: Piece | None = None
    """This is the piece in the byte range, once that has been opened."""

    @property
    def is_safetensors(self) -> bool:
        """Return whether the range is as long as the values alone, which leaves no room for torch.save's archive."""
        return self.byte_range.length == self.nbytes and not self.byte_range.transforms

    def read(self, region: Region) -> Array:
        return self._open().read(region)

    def read_with_crc(self, region: Region) -> tuple[Array, PartialCrc | None]:
        return self._open().read_with_crc(region)

    def checksum(self) -> Checksum | None:
        return self._open().checksum()

    def crc_of_values(self) -> int | None:
        return self._open().crc_of_values()

    def check(self, spans: Sequence[PartialCrc]) -> None:
        self._open().check(spans)

    @property
    def has_checksum(self) -> bool:
        # A chunk that does not open must fail the read of its own tensor, and not a question about all tensors.
        with suppress(*_FILE_ERRORS):
            return self._open().has_checksum
        return False

    def damage(self) -> CkptoolError | None:
        byte_range = self.byte_range
        max_ratio = limits.MAX_ZSTD_RATIO if byte_range.transforms else 1
        is_too_short = self.nbytes > byte_range.length * max_ratio + limits.MAX_UNSTORED_BYTES
        # A quantized subclass rightly takes less room than its values.
        if is_too_short and not self.find_decoding_error():
            return CorruptError(f"{byte_range.length} bytes cannot hold a chunk of {self.nbytes}", path=self.file)
        return byte_range.file.missing_bytes_error(byte_range.offset + byte_range.length)

    @property
    def position(self) -> int:
        return self.byte_range.offset

    def locate(self, nbytes: int) -> Sequence[Extent]:
        start = self.byte_range.offset
        if self.is_safetensors:
            with suppress(CkptoolError):  # Reading the chunk will report it.
                start += self._open().position
            return ((self.file, start, start + nbytes),)
        stop = start + self.byte_range.length
        if self.byte_range.file.is_remote:
            # An archive takes several reads. As two extents, it comes in one request even if it has no neighbour.
            return (self.file, start, start + 1), (self.file, start + 1, stop)
        return ((self.file, start, stop),)

    @property
    def axes(self) -> Sequence[int]:
        # A chunk that is decompressed whole reads as fast in any order.
        if not self.byte_range.transforms and not self.damage():
            with suppress(*_FILE_ERRORS):  # Reading the chunk will report these.
                return self._open().axes
        return range(len(self.shape))

    @property
    def sequential(self) -> bool:
        return bool(self.byte_range.transforms)

    def find_decoding_error(self) -> UnsupportedError | None:
        """Open the chunk, and return why its values cannot be decoded. Damage is left for a read to report."""
        with suppress(*_FILE_ERRORS):
            stored = self._open()
            if isinstance(stored, _UndecodablePiece):
                return stored.error
        return None

    def _open(self) -> Piece:
        """Return the piece in the byte range."""
        if self.stored is None:
            self.stored = self._open_safetensors() if self.is_safetensors else self._open_torch_file()
        return self.stored

    def _open_safetensors(self) -> Piece:
        return self._require_match(self.opener.find_safetensors_chunk(self.byte_range, self.tensor_name, self.start))

    def _open_torch_file(self) -> Piece:
        archive = self.opener.open_range(self.byte_range, self.nbytes)
        return self.opener.templates.match(archive, self.dtype, self.shape) or self._parse_torch_file(archive)

    def _parse_torch_file(self, archive: SubSource) -> Piece:
        """Return the piece in `archive`, and leave a template for like chunks if it is a plain and harmless one."""
        # The folder's globals leave the chunks out, or they would depend on which of them had been read.
        found_globals = PickleGlobals()
        try:
            container = open_container(archive, found_globals)
        finally:
            dangers = list_dangerous_globals(found_globals)
            warn_of_dangerous_globals(self.file, dangers)
        if container.damage or type(container.root) is not PickledObject:
            raise CorruptError(f"the chunk at byte {self.byte_range.offset} is damaged", path=self.file)
        entry = describe_tensor(container, container.root)
        if isinstance(entry.error, UnsupportedError):
            # The hint would speak of inner tensors, which are listed only in a torch.save file.
            error = UnsupportedError(entry.error.cause, path=self.file)
            checksums = [storage.checksum for storage in container.storages.values() if storage.checksum]
            return _UndecodablePiece(self.file, self.start, self.shape, error=error, checksums=checksums)
        piece = self._require_match(entry)
        if container.kind == "zip" and type(piece) is ViewPiece and not dangers:
            self.opener.templates.learn(archive, piece)
        return piece

    def _require_match(self, entry: Entry) -> Piece:
        """Return the piece of `entry`, and refuse it unless it is what the metadata describes."""
        if entry.error:
            raise entry.error
        if entry.dtype != self.dtype or entry.shape != self.shape or entry.reads_as != get_decoded_dtype(self.dtype):
            found = f"{entry.dtype} {list(entry.shape)}"
            expected = f"{self.dtype} {list(self.shape)}"
            hint = "Do the metadata and the data files come from different saves?"
            raise CorruptError(f"a chunk is {found}, but the metadata says {expected}", path=self.file, hint=hint)
        return entry.pieces[0]


class _UndecodablePiece(Piece):
    """The values of this piece cannot be decoded, but the storages behind them can still be checked."""

    error: UnsupportedError
    checksums: list[Checksum]

    def read(self, region: Region) -> Array:
        raise self.error.for_tensor(None)

    def check(self, spans: Sequence[PartialCrc]) -> None:
        for checksum in self.checksums:
            checksum.check()

    @property
    def has_checksum(self) -> bool:
        return bool(self.checksums)
