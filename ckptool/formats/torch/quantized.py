"""Describe torch's own quantized tensors, which read as the float32 values of their `dequantize()`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from ckptool.formats.torch.arguments import parse_shape
from ckptool.formats.torch.containers import Container
from ckptool.formats.torch.pieces import QuantizedPiece, ViewPiece
from ckptool.formats.torch.storages import PACKED_DTYPE_BITS, StorageId
from ckptool.formats.torch.unsupported import make_unsupported_entry
from ckptool.formats.torch.views import describe_pickled_view
from ckptool.formats.unpickling.pickle_objects import PickledObject
from ckptool.tables.pieces import PackedPiece, c_strides
from ckptool.tables.table import Entry, Piece, count_values
from ckptool.tensors.dtypes import DTYPES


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
    if len(quantizer) == 3:
        axis = 0
        scale = float(quantizer[1])
        zero_point = float(quantizer[2])
    else:
        channels = codes.shape[quantizer[3]]
        axis = quantizer[3] % len(codes.shape)
        scale = _require_channel_values(describe_part(container, quantizer[1]), channels)
        zero_point = _require_channel_values(describe_part(container, quantizer[2]), channels)
    origin = (0,) * len(codes.shape)
    piece = QuantizedPiece(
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
