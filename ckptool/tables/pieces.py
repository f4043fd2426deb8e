"""The kinds of piece that most tensors are made of: raw values, encoded values, and those that wrap another piece."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from math import prod
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from ckptool.errors import CkptoolError
from ckptool.storage.os_errors import translate_parser_errors
from ckptool.storage.read_context import report_read
from ckptool.storage.sources import ByteSource, SubSource
from ckptool.storage.store import Extent
from ckptool.tables.checksums import Checksum, PartialCrc
from ckptool.tables.table import Entry, Piece
from ckptool.tensors.dtypes import DTYPES, array_dtype, string_array
from ckptool.tensors.selection import Region, Shape, region_shape
from ckptool.tensors.tiling import divide_rounding_up

if TYPE_CHECKING:
    import numpy as np

    from ckptool.tensors.dtypes import Array

_MAX_TRUSTED_BYTES = 64 * 1024


@lru_cache(maxsize=1024)
def c_strides(shape: Shape) -> Shape:
    """Return the strides, in values, of an array whose last axis varies fastest."""
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


def fortran_strides(shape: Shape) -> Shape:
    """Return the strides, in values, of an array whose first axis varies fastest."""
    return c_strides(shape[::-1])[::-1]


def _locate_run(region: Region, strides: Shape) -> tuple[int, int | None]:
    """Return the position of the first value of `region`, and its length if its values are consecutive, else None."""
    first = 0
    length = 1
    consecutive = True
    number = len(region)
    while number:
        number -= 1
        axis, stride = region[number], strides[number]
        first += axis.start * stride
        if len(axis) > 1:
            consecutive = consecutive and axis.step * stride == length
            length *= len(axis)
    return first, length if consecutive else None


class EncodedPiece(Piece):
    """A piece whose values are in C order, in an encoding from which any run of them can be decoded."""

    def read_run(self, start: int, stop: int) -> Array:
        """Return the values from `start` to `stop`, counted in C order, as a flat array."""
        raise NotImplementedError

    def read(self, region: Region) -> Array:
        import numpy as np

        from ckptool.tables.gather import gather

        strides = c_strides(self.shape)
        first, length = _locate_run(region, strides)
        if length is not None:
            return self.read_run(first, first + length).reshape(region_shape(region))

        def fetch(starts: list[int], length: int) -> Array:
            return np.concatenate([self.read_run(start, start + length) for start in starts])

        return gather(fetch, region, strides, max_gap=16384, max_fetch=256 * 1024)


class StridedPiece(Piece):
    """A piece of raw values. The value at index `i` lies `sum(i * strides)` values after `offset_bytes`."""

    source: ByteSource
    offset_bytes: int
    dtype: str
    """One of `DTYPES`, or a name like NumPy's `V18` for items of 18 bytes that the format decodes further."""
    strides: Shape | None = None
    """The strides count values, and are never negative. None stands for C order."""
    big_endian: bool = False
    stored_checksum: Checksum | None = None
    source_position: int = 0
    """Roughly where `source` lies in its file, as for a member of an archive."""

    def checksum(self) -> Checksum | None:
        return self.stored_checksum

    def crc_of_values(self) -> int | None:
        checksum = self.stored_checksum
        if checksum is None or self.strides or self.big_endian or self.dtype not in DTYPES:
            return None
        return checksum.expected if checksum.size == prod(self.shape) * DTYPES[self.dtype].item_bytes else None

    def damage(self) -> CkptoolError | None:
        if 0 in self.shape:
            return None
        strides = self.strides or c_strides(self.shape)
        last = sum((size - 1) * stride for size, stride in zip(self.shape, strides, strict=True))
        item_bytes = DTYPES[self.dtype].item_bytes if self.dtype in DTYPES else int(self.dtype[1:])
        return self.source.missing_bytes_error(self.offset_bytes + (last + 1) * item_bytes)

    @property
    def position(self) -> int:
        return self.source_position + self.offset_bytes

    @property
    def axes(self) -> Sequence[int]:
        axes = range(len(self.shape))
        strides = self.strides
        return sorted(axes, key=lambda axis: -strides[axis]) if strides else axes

    @property
    def sequential(self) -> bool:
        return self.source.sequential

    def list_sources(self, region: Region) -> Sequence[ByteSource]:
        return [self.source]

    def read(self, region: Region) -> Array:
        return self._read(region, None)[0]

    def read_with_crc(self, region: Region) -> tuple[Array, PartialCrc | None]:
        return self._read(region, self.checksum())

    def _read(self, region: Region, checksum: Checksum | None) -> tuple[Array, PartialCrc | None]:
        """Return the values in `region`. If they are one run and `checksum` is given, also return their CRC."""
        dtype = _item_dtype(self.dtype)
        axes: Sequence[int] = ()
        if self.strides:
            # With the axes in storage order, a block of a transposed view is one run too.
            axes = self.axes
            region = tuple(region[axis] for axis in axes)
            strides = tuple(self.strides[axis] for axis in axes)
        else:
            strides = c_strides(self.shape)
        first, length = _locate_run(region, strides)
        span = None
        if length is None:
            values = self._gather(region, strides)
        else:
            offset = self.offset_bytes + first * dtype.itemsize
            data = _read_bytes(self.source, offset, length * dtype.itemsize)
            if checksum:
                span = checksum.span(offset, data)
            else:
                report_read(self.source, offset, data)
            values = data.view(dtype).reshape(region_shape(region))
        if self.big_endian:
            values = values.byteswap() if dtype.kind == "c" else _swap_bytes(values)
        if axes:
            values = values.transpose([axes.index(axis) for axis in range(len(axes))])
        return values, span

    def _gather(self, region: Region, strides: Shape) -> Array:
        """Read a region whose values are not consecutive."""
        import numpy as np

        from ckptool.tables.gather import gather

        dtype = _item_dtype(self.dtype)
        width = dtype.itemsize
        last = sum(axis[-1] * stride for axis, stride in zip(region, strides, strict=True))
        self.source.require_range(self.offset_bytes + last * width, width)  # This precedes allocating the result.

        def fetch(starts: list[int], length: int) -> Array:
            data = np.empty(len(starts) * length * width, np.uint8)
            offsets = [self.offset_bytes + start * width for start in starts]
            self.source.read_runs(offsets, length * width, data.data)
            return data.view(dtype)

        return gather(
            fetch, region, strides, max_gap=self.source.max_gap_bytes // width, max_fetch=max(1, 2**20 // width)
        )


class PaddedStrings(StridedPiece):
    """NumPy's `S` and `U` strings, which are padded with NULs to one width. They read unpadded, and text as UTF-8."""

    encoding: str | None = None

    def _read(self, region: Region, checksum: Checksum | None) -> tuple[Array, PartialCrc | None]:
        items, span = super()._read(region, checksum)
        padded = items.reshape(-1).tolist()
        if self.encoding:
            with translate_parser_errors(self.file, "string"):
                padded = [item.decode(self.encoding, "surrogatepass").encode(errors="surrogatepass") for item in padded]
        return string_array([item.rstrip(b"\0") for item in padded]).reshape(items.shape), span


class BytesPiece(EncodedPiece):
    """A piece that is a range of bytes. Unless a subclass decodes them, it can only tell whether they are whole."""

    source: ByteSource
    offset_bytes: int
    nbytes: int
    stored_checksum: Checksum | None = None
    source_position: int = 0

    @property
    def data(self) -> SubSource:
        """A source of the piece's bytes alone."""
        return SubSource(self.source, self.offset_bytes, self.nbytes)

    def checksum(self) -> Checksum | None:
        return self.stored_checksum

    def damage(self) -> CkptoolError | None:
        return self.source.missing_bytes_error(self.offset_bytes + self.nbytes) if self.nbytes else None

    @property
    def position(self) -> int:
        return self.source_position + self.offset_bytes


class PackedPiece(EncodedPiece):
    """Values of fewer `bits` than a byte has, which fill the bytes of the flat piece `packed` from the low bits up."""

    packed: Piece
    dtype: str
    bits: int

    def read_run(self, start: int, stop: int) -> Array:

        from ckptool.kernels.unpacking import unpack_bit_stream

        skipped = start % 8  # Every eighth value begins a byte, whatever the width.
        data = self.packed.read((range(start // 8 * self.bits, divide_rounding_up(stop * self.bits, 8)),))
        codes = unpack_bit_stream(data, self.bits)
        return codes[skipped : skipped + stop - start].view(array_dtype(self.dtype))

    def checksum(self) -> Checksum | None:
        return self.packed.checksum()

    def damage(self) -> CkptoolError | None:
        return self.packed.damage()

    @property
    def position(self) -> int:
        return self.packed.position


class WrappedPiece(Piece):
    """A piece that reads the piece `stored`, and is checked and placed as that is. A subclass defines `convert`."""

    stored: Piece

    def find_stored(self, region: Region) -> Region:
        """Return the region of `stored` that holds `region`."""
        return region

    def convert(self, values: Array, region: Region) -> Array:
        """Return this piece's values in `region`, given the stored values that hold them."""
        raise NotImplementedError

    def read(self, region: Region) -> Array:
        return self.convert(self.stored.read(self.find_stored(region)), region)

    def read_with_crc(self, region: Region) -> tuple[Array, PartialCrc | None]:
        values, crc = self.stored.read_with_crc(self.find_stored(region))
        return self.convert(values, region), crc

    def for_verifying(self) -> Piece:
        stored = self.stored.for_verifying()
        return self if stored is self.stored else replace(self, stored=stored)

    def check(self, spans: Sequence[PartialCrc]) -> None:
        self.stored.check(spans)

    def checksum(self) -> Checksum | None:
        return self.stored.checksum()

    def damage(self) -> CkptoolError | None:
        return self.stored.damage()

    def is_under_checksums(self, covered_files: Collection[str]) -> bool:
        return self.stored.is_under_checksums(covered_files)

    def locate(self, nbytes: int) -> Sequence[Extent]:
        return self.stored.locate(nbytes)

    @property
    def has_checksum(self) -> bool:
        return self.stored.has_checksum

    @property
    def checked_on_read(self) -> bool:
        return self.stored.checked_on_read

    @property
    def is_cheap_to_check(self) -> bool:
        return self.stored.is_cheap_to_check

    @property
    def position(self) -> int:
        return self.stored.position

    @property
    def axes(self) -> Sequence[int]:
        return self.stored.axes

    @property
    def sequential(self) -> bool:
        return self.stored.sequential

    def list_sources(self, region: Region) -> Sequence[ByteSource]:
        return self.stored.list_sources(self.find_stored(region))


class RearrangedPiece(WrappedPiece):
    """A box of another piece, with its axes in any order. `assembly/views.py` makes these."""

    stored_axes: tuple[int | None, ...]
    """The axis of `stored` that each axis is, or None for a new one. Of any other axis, one index is taken."""
    origin: Shape
    """The index in `stored` of the first value."""
    skipped_bytes: int = 0
    """How far that value lies from the first of `stored`, where that is known."""

    def find_stored(self, region: Region) -> Region:
        stored_region = [range(first, first + 1) for first in self.origin]
        for indices, axis in zip(region, self.stored_axes, strict=True):
            if axis is not None:
                first = self.origin[axis]
                stored_region[axis] = range(first + indices.start, first + indices.stop, indices.step)
        return tuple(stored_region)

    def convert(self, values: Array, region: Region) -> Array:
        kept = [axis for axis in self.stored_axes if axis is not None]
        dropped = [axis for axis in range(values.ndim) if axis not in kept]
        return values.transpose(dropped + kept).reshape(region_shape(region))

    @property
    def _is_whole(self) -> bool:
        return prod(self.shape) == prod(self.stored.shape)

    def locate(self, nbytes: int) -> Sequence[Extent]:
        return self.stored.locate(nbytes) if self._is_whole else Piece.locate(self, nbytes)

    @property
    def checked_on_read(self) -> bool:
        return self._is_whole and self.stored.checked_on_read

    @property
    def position(self) -> int:
        return self.stored.position + self.skipped_bytes

    @property
    def axes(self) -> Sequence[int]:
        new_axes = [axis for axis, stored_axis in enumerate(self.stored_axes) if stored_axis is None]
        return new_axes + [self.stored_axes.index(axis) for axis in self.stored.axes if axis in self.stored_axes]

    @property
    def is_costly_to_decode(self) -> bool:
        return self.stored.is_costly_to_decode

    @property
    def chunk(self) -> Shape | None:
        chunk = self.stored.chunk
        return chunk and tuple(1 if axis is None else chunk[axis] for axis in self.stored_axes)


def join_neighbours(pieces: Iterable[Piece]) -> list[Piece]:
    """Replace each run of plain pieces that lie end to end with one flat piece, keeping the order of the values."""
    joined: list[Piece] = []
    run = None
    count = 0
    item_bytes = 0
    for piece in pieces:
        if type(piece) is not StridedPiece or piece.strides or piece.stored_checksum or piece.big_endian:
            joined.append(piece)
            run = None
            continue
        if (
            run is None
            or piece.offset_bytes != run.offset_bytes + count * item_bytes
            or piece.source is not run.source
            or piece.dtype != run.dtype
        ):
            run = replace(piece, start=(0,))
            count = 0
            item_bytes = _item_dtype(piece.dtype).itemsize
            joined.append(run)
        count += prod(piece.shape)
        run.shape = (count,)
    return joined


@lru_cache(maxsize=256)
def _item_dtype(name: str) -> np.dtype[Any]:
    import numpy as np

    return array_dtype(name) if name in DTYPES else np.dtype(name)


def _read_bytes(source: ByteSource, offset: int, size: int) -> Array:
    import numpy as np

    if size > _MAX_TRUSTED_BYTES:
        source.require_range(offset, size)  # A damaged size must not lead to a huge allocation.
    data = np.empty(size, np.uint8)
    source.read_into(offset, data.data)
    return data


def _swap_bytes(values: Array) -> Array:
    """Reverse the bytes of each value. It views them as integers, since some ml_dtypes releases do not swap theirs."""
    return values.view(f"u{values.dtype.itemsize}").byteswap().view(values.dtype)


class SubclassPiece(Piece):
    """The place of a subclass of torch's tensor that has no storage. The tensors in it are entries of their own."""

    name: str
    """The name of the class, with its module."""
    attributes: dict[str, Any]
    """Those that are no tensors. An object is given as the name of its class."""


def get_subclass(entry: Entry) -> SubclassPiece | None:
    """Return the subclass that an entry stands for, if it does."""
    piece = entry.pieces[0] if entry.error and entry.pieces else None
    return piece if isinstance(piece, SubclassPiece) else None
