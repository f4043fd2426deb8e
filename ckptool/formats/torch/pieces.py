"""These pieces read torch's tensors: views of a storage, and values that are computed from such views."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from math import prod
from typing import TYPE_CHECKING

from ckptool import limits
from ckptool.errors import CkptoolError
from ckptool.tables.checksums import Checksum, PartialCrc
from ckptool.tables.pieces import StridedPiece, WrappedPiece
from ckptool.tables.table import Piece
from ckptool.tensors.dtypes import DTYPES, array_dtype
from ckptool.tensors.selection import Region

if TYPE_CHECKING:
    from ckptool.tensors.dtypes import Array


class ViewPiece(StridedPiece):
    """This piece is a strided view of a storage, which other tensors may share."""

    covers_storage: bool = True
    """A view that covers only a part of its storage has the storage's CRC checked only on request."""

    def damage(self) -> CkptoolError | None:
        """Also refuse to read a view whole if it repeats its values, as `expand` does, to far beyond its storage."""
        if self.strides:
            repeated_bytes = prod(self.shape) * DTYPES[self.dtype].item_bytes - self.source.size
            if repeated_bytes > limits.MAX_UNSTORED_BYTES:
                what = "bytes more than its storage"
                return limits.limit_error(repeated_bytes, limits.MAX_UNSTORED_BYTES, what, self.file)
        return super().damage()

    @property
    def checked_on_read(self) -> bool:
        return self.covers_storage


class FlaggedPiece(WrappedPiece):
    """This piece conjugates or negates the stored values. torch does both lazily, and saves only a flag."""

    conjugate: bool
    negate: bool

    def convert(self, values: Array, region: Region) -> Array:
        import numpy as np

        if self.conjugate and values.dtype.kind == "c":
            values = np.asarray(np.conjugate(values))
        if self.negate and values.dtype.kind != "b":
            values = np.asarray(np.negative(values))
        return values


class CastPiece(WrappedPiece):
    """This piece casts the stored values to another dtype."""

    dtype: str

    def convert(self, values: Array, region: Region) -> Array:
        import numpy as np

        with np.errstate(all="ignore"):
            return values.astype(array_dtype(self.dtype))


class QuantizedPiece(WrappedPiece):
    """This piece computes `(stored - zero_point) * scale`, and rounds as `Tensor.dequantize` does."""

    scale: float | Piece
    """The scale and the zero point are each one number, or a piece with a number for each index along `axis`."""
    zero_point: float | Piece
    axis: int

    def convert(self, values: Array, region: Region) -> Array:
        import numpy as np

        scale = self._read_parameter(self.scale, region)
        zero_point = self._read_parameter(self.zero_point, region)
        with np.errstate(all="ignore"):
            # torch multiplies by a single scale in float32, but by the scales of channels in their own precision.
            if not isinstance(self.scale, Piece):
                scale = scale.astype(np.float32)
            return np.asarray((values.astype(np.float32) - zero_point.astype(np.float32)) * scale, np.float32)

    def check(self, spans: Sequence[PartialCrc]) -> None:
        self.stored.check(spans)
        for parameter in (self.scale, self.zero_point):
            if isinstance(parameter, Piece):
                parameter.check(())

    def _read_parameter(self, parameter: float | Piece, region: Region) -> Array:
        """Return the scale or the zero point for `region`, in a shape that broadcasts against its values."""
        import numpy as np

        if not isinstance(parameter, Piece):
            return np.asarray(parameter)
        later_axes = (1,) * (len(region) - self.axis - 1)
        return parameter.read((region[self.axis],)).reshape(-1, *later_axes)


class PickledArrayPiece(WrappedPiece):
    """This piece is a NumPy array that only the CRC of the whole pickle covers.

    The stored piece does not get that CRC itself, because its offsets are not those of the pickle.
    """

    pickle_checksum: Checksum
    is_worth_checking: bool
    """This is true if the array makes up so much of the pickle that reading it whole should check the CRC."""

    def convert(self, values: Array, region: Region) -> Array:
        return values

    def checksum(self) -> Checksum:
        return self.pickle_checksum

    def check(self, spans: Sequence[PartialCrc]) -> None:
        self.pickle_checksum.check(spans)

    def is_under_checksums(self, covered_files: Collection[str]) -> bool:
        return True

    @property
    def has_checksum(self) -> bool:
        return True

    @property
    def is_cheap_to_check(self) -> bool:
        return self.pickle_checksum.is_small

    @property
    def checked_on_read(self) -> bool:
        return self.is_worth_checking
