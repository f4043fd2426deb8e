"""Describes and reads the ordinary tensor of torch, a view with an offset, a shape and strides into a storage.

Some tensors are computed from such views. Among them are torch's own quantized ones, which read as the float32 values
of their `dequantize()`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from math import prod
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from ckptool import limits
from ckptool.errors import CkptoolError, CorruptError
from ckptool.formats.torch.containers import Container
from ckptool.formats.torch.storages import PACKED_DTYPE_BITS, Storage, StorageId, make_unsupported_entry, parse_shape
from ckptool.formats.unpickling.pickle_objects import PickledObject, get_named_items
from ckptool.tables.checksums import Checksum, PartialCrc
from ckptool.tables.pieces import PackedPiece, StridedPiece, WrappedPiece, c_strides
from ckptool.tables.table import Entry, Piece, count_values
from ckptool.tensors.dtypes import DTYPES, array_dtype
from ckptool.tensors.selection import Region, Shape

if TYPE_CHECKING:
    from ckptool.tensors.dtypes import Array

_UNDECODED_ITEM_BYTES = {"complex32": 4, "bits16": 2, "bits8": 1, "float4_e2m1fn_x2": 1}
"""The sizes of the dtypes that ckptool knows but does not decode."""
_ORIGINS = [(0,) * rank for rank in range(limits.MAX_RANK + 1)]
"""A start for each number of axes. Pieces share it, which saves memory in a file of many tensors."""


def describe_pickled_view(
    container: Container, args: tuple[Any, ...], *, dtype: str | None = None, flags: Any = None
) -> Entry:
    """Return the entry of a view whose pickled `args` start with its storage, offset, shape and strides.

    The view has the storage's dtype unless `dtype` is given. `flags` is the pickled dict with `conj` and `neg`.
    """
    reference, offset, pickled_shape, pickled_strides = args[:4]
    storage_id = StorageId.parse(reference.args[0])
    shape = parse_shape(pickled_shape)
    strides = parse_shape(pickled_strides)
    if type(offset) is not int or offset < 0 or len(strides) != len(shape):
        raise ValueError("its offset and strides do not fit its shape")
    entry = describe_view(
        container.path,
        container.storages.get(storage_id.key),
        storage_key=storage_id.key,
        dtype=dtype if dtype else storage_id.dtype,
        offset=storage_id.window_start + offset,
        shape=shape,
        strides=strides,
        big_endian=container.big_endian,
    )
    flags = get_named_items(flags)
    if flags and not entry.error and entry.nbytes:
        [view] = entry.pieces
        conjugate = flags.get("conj") is True
        negate = flags.get("neg") is True
        entry.pieces = (_FlaggedPiece(view.file, view.start, shape, stored=view, conjugate=conjugate, negate=negate),)
    return entry


def describe_view(
    path: str,
    storage: Storage | None,
    *,
    storage_key: str,
    dtype: str,
    offset: int,
    shape: Shape,
    strides: Shape,
    big_endian: bool,
) -> Entry:
    """Return the entry of a view of `storage`, which is None if the file lacks it. Offset and strides count values."""
    count = count_values(shape, path)
    if dtype not in DTYPES or dtype == "string":
        known_bytes = count * _UNDECODED_ITEM_BYTES[dtype] if dtype in _UNDECODED_ITEM_BYTES else None
        cause = f"values of dtype {dtype} cannot be decoded"
        return make_unsupported_entry(path, dtype, shape, cause=cause, nbytes=known_bytes)
    origin = _ORIGINS[len(shape)]
    if not count:
        return Entry(dtype, shape, pieces=(Piece(path, origin, shape),), nbytes=0)

    last_index = 0
    is_c_order = True
    for size, stride, c_stride in zip(shape, strides, c_strides(shape), strict=True):
        last_index += (size - 1) * stride
        if size > 1 and stride != c_stride:
            is_c_order = False
    item_bytes = DTYPES[dtype].item_bytes
    nbytes = count * item_bytes
    offset_bytes = offset * item_bytes
    span_bytes = (last_index + 1) * item_bytes
    if storage is None or offset_bytes + span_bytes > storage.source.size:
        fault = f"has {storage.source.size} bytes" if storage else "is missing"
        cause = f'it reaches to byte {offset_bytes + span_bytes} of storage "{storage_key}", which {fault}'
        return Entry(dtype, shape, pieces=(), nbytes=nbytes, error=CorruptError(cause, path=path))

    piece = ViewPiece(
        path,
        origin,
        shape,
        source=storage.source,
        offset_bytes=offset_bytes,
        dtype=dtype,
        strides=None if is_c_order else _clear_unused_strides(shape, strides),
        big_endian=big_endian,
        stored_checksum=storage.checksum,
        source_position=storage.position,
        covers_storage=min(span_bytes, nbytes) >= storage.source.size,
    )
    return Entry(dtype, shape, pieces=(piece,), nbytes=nbytes, storage=storage.source)


def _clear_unused_strides(shape: Shape, strides: Shape) -> Shape:
    """Set the stride of each axis of size 1 to 0. It is never used, so a file may give any number for it."""
    return tuple(stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True))


def get_decoded_dtype(dtype: str) -> str | None:
    """Return the dtype in which a tensor of a quantized dtype reads, or None if `dtype` is not quantized."""
    return "float32" if dtype.startswith(("qint", "quint")) else None


def describe_quantized(
    container: Container, tensor: PickledObject, describe_part: Callable[[Container, Any], Entry]
) -> Entry:
    """Describe `_rebuild_qtensor(storage, offset, shape, strides, quantizer, ...)`.

    The quantizer is (scheme, scale, zero point) or (scheme, scales, zero points, axis). `describe_part` describes
    the tensors in the second form.
    """
    codes = _describe_codes(container, tensor)
    if codes.error:
        return codes
    quantizer = tensor.args[4]
    scale: float | Piece
    zero_point: float | Piece
    is_per_tensor = len(quantizer) == 3
    if is_per_tensor:
        axis = 0
        scale = float(quantizer[1])
        zero_point = float(quantizer[2])
    else:
        channels = codes.shape[quantizer[3]]
        axis = quantizer[3] % len(codes.shape)
        scale = _require_channel_values(describe_part(container, quantizer[1]), channels)
        zero_point = _require_channel_values(describe_part(container, quantizer[2]), channels)
    origin = (0,) * len(codes.shape)
    piece = _QuantizedPiece(
        container.path, origin, codes.shape, stored=codes.pieces[0], scale=scale, zero_point=zero_point, axis=axis
    )
    return replace(codes, pieces=(piece,), reads_as="float32")


def _describe_codes(container: Container, tensor: PickledObject) -> Entry:
    """Return the entry of the integers that a quantized tensor stores."""
    reference, offset, pickled_shape, pickled_strides = tensor.args[:4]
    dtype = StorageId.parse(reference.args[0]).dtype
    if dtype not in PACKED_DTYPE_BITS:
        return describe_pickled_view(container, tensor.args)

    path = container.path
    shape = parse_shape(pickled_shape)
    count = count_values(shape, path)
    if offset or parse_shape(pickled_strides) != c_strides(shape):
        return make_unsupported_entry(path, dtype, shape, cause=f"a view of packed {dtype} values cannot be decoded")
    bits = PACKED_DTYPE_BITS[dtype]
    nbytes = (count * bits + 7) // 8
    entry = describe_pickled_view(container, (reference, 0, (nbytes,), (1,)), dtype="uint8")
    # An empty or damaged tensor has no view to unpack.
    if entry.pieces and isinstance(entry.pieces[0], ViewPiece):
        entry.pieces = (PackedPiece(path, (0,) * len(shape), shape, packed=entry.pieces[0], dtype="uint8", bits=bits),)
    return replace(entry, dtype=dtype, shape=shape)


def _require_channel_values(entry: Entry, channels: int) -> Piece:
    """Return the piece of a tensor that must hold one number for each channel."""
    if entry.error or entry.shape != (channels,) or DTYPES[entry.dtype].kind not in ("float", "int"):
        raise ValueError("it lacks a scale and a zero point for each channel")
    return entry.pieces[0]


class ViewPiece(StridedPiece):
    """A strided view of a storage, which other tensors may share."""

    covers_storage: bool = True
    """Whether the view spans all of its storage. If not, the storage's CRC is checked only on request."""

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


class _FlaggedPiece(WrappedPiece):
    """The stored values, conjugated or negated. torch does both lazily, and saves only a flag."""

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
    """The stored values, cast to another dtype."""

    dtype: str

    def convert(self, values: Array, region: Region) -> Array:
        import numpy as np

        with np.errstate(all="ignore"):
            return values.astype(array_dtype(self.dtype))


class _QuantizedPiece(WrappedPiece):
    """The values `(stored - zero_point) * scale`, rounded as `Tensor.dequantize` rounds them."""

    scale: float | Piece
    """One number, or a piece with a number for each index along `axis`. So is the zero point."""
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
    """A NumPy array that only the CRC of the whole pickle covers.

    The stored piece does not get that CRC itself, because its offsets are not those of the pickle.
    """

    pickle_checksum: Checksum
    is_worth_checking: bool
    """Whether the array makes up so much of the pickle that reading it whole should check the CRC."""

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
