"""Decodes the weights whose file itself says which codes, scales and zero points make them, as ONNX and TFLite do."""

from __future__ import annotations

from math import prod
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ckptool.assembly.catalog import Catalog
from ckptool.assembly.derived import DerivedPiece, Operand, derive
from ckptool.assembly.quantized.codes import apply_scalar, count_blocks, full_block, scale_blocks, transpose_codes
from ckptool.assembly.views import reshape, swap_last_two, transpose
from ckptool.errors import CkptoolError, CorruptError, UnsupportedError
from ckptool.tables.pieces import RearrangedPiece
from ckptool.tables.table import Entry, Piece, ScaledCodes
from ckptool.tensors.dtypes import DTYPES
from ckptool.tensors.selection import Region

if TYPE_CHECKING:
    from ckptool.tensors.dtypes import Array

_DTYPE_PREFIX = "scaled_"


def decode_declared(catalog: Catalog) -> Catalog:
    """Return the catalog with the values of each weight that its tables declare, in the place of its stored parts."""
    used: dict[str, str | None] = {name: None for table in catalog.tables for name in table.activation_scales}
    weights = {}
    for table in catalog.tables:
        for name, weight in table.scaled_codes.items():
            if isinstance(weight, UnsupportedError):
                codes = table.entries[name]
                used[name] = name
                weights[name] = _refuse(replace(codes, dtype=f"{table.format}_codes"), codes.error or weight)
            else:
                used |= dict.fromkeys(weight.stored_names, name)
                weights[name] = _decode(name, weight, catalog.path)
    return replace(
        catalog,
        entries={name: entry for name, entry in catalog.entries.items() if name not in used} | weights,
        boxes={name: index for name, index in catalog.boxes.items() if name not in used},
        quantization=next(table.format for table in catalog.tables if table.scaled_codes),
        stored_parts=used,
    )


def find_steps(entry: Entry) -> Operand | None:
    """Return the scales of the declared weight that `entry` shows, if its codes are integers: the steps of its grid."""
    piece = entry.pieces[0] if len(entry.pieces) == 1 and entry.dtype.startswith(_DTYPE_PREFIX) else None
    while isinstance(piece, RearrangedPiece):
        piece = piece.stored
    return piece.scales if isinstance(piece, _DeclaredPiece) and "int" in entry.dtype else None


def _decode(name: str, weight: ScaledCodes, path: str) -> Entry:
    parts = [part for part in (weight.codes, weight.scales, weight.zero_points) if part]
    shape = swap_last_two(weight.codes.shape) if weight.is_transposed else weight.codes.shape
    nbytes = sum(part.nbytes or 0 for part in parts)
    entry = replace(
        weight.codes,
        dtype=_DTYPE_PREFIX + weight.codes.dtype,
        shape=shape,
        pieces=(),
        nbytes=nbytes,
        reads_as="float32",
    )
    for part in (*parts, *weight.factors):
        if part.error:
            return _refuse(entry, part.error)
        if part.dtype not in DTYPES or DTYPES[part.dtype].kind not in ("int", "uint", "float"):
            return _refuse(entry, CorruptError(f"a quantized weight cannot have a part of {part.dtype}", path=path))
    try:
        return entry if 0 in shape else replace(entry, pieces=_scale(name, weight, entry).entry.pieces)
    except CorruptError as misfit:
        return _refuse(entry, CorruptError(misfit.cause, path=path))


def _refuse(entry: Entry, error: CkptoolError) -> Entry:
    """Return an entry that is listed as `entry` is, and whose reading raises `error`."""
    if isinstance(error, UnsupportedError):
        from ckptool.assembly.quantized.scheme import STORED_VIEW_HINT

        error = UnsupportedError(error.cause, path=error.path, hint=error.hint or STORED_VIEW_HINT)
    whole = Piece(error.path or "", (0,) * len(entry.shape), entry.shape)
    return replace(entry, pieces=(whole,), reads_as=None, error=error)


def _scale(name: str, weight: ScaledCodes, listed: Entry) -> Operand:
    codes = reshape(Operand(name, weight.codes), weight.codes.shape or (1,))
    block = full_block(codes.shape, weight.block or codes.shape)
    grid = count_blocks(codes.shape, block)
    scales = reshape(Operand(f"scale of {name}", weight.scales), grid)
    for factor in weight.factors:
        scales = apply_scalar(scales, "multiply", reshape(Operand(f"factor of {name}", factor), (1,)))
    zero_points = None
    if weight.zero_points:
        stored = Operand(f"zero point of {name}", weight.zero_points)
        is_shared = prod(stored.shape) == 1 < prod(grid)
        zero_points = derive(_RepeatedPiece, [stored], grid, stored.dtype) if is_shared else reshape(stored, grid)
    if weight.is_transposed:
        codes, scales, block = transpose_codes(codes), transpose(scales), swap_last_two(block)
        zero_points = zero_points and transpose(zero_points)
    values = reshape(scale_blocks(codes, scales, block, zero_points=zero_points), listed.shape)
    return derive(_DeclaredPiece, [values], listed.shape, "float32", scales=scales)


class _DeclaredPiece(DerivedPiece):
    """The values of a weight, which are its operand, with the scales that made them."""

    scales: Operand

    def compute(self, box: Region) -> Array:
        return self.operands[0].read(box)


class _RepeatedPiece(DerivedPiece):
    """The one value of its operand, everywhere."""

    def compute(self, box: Region) -> Array:
        import numpy as np

        return np.broadcast_to(self.operands[0].read().reshape(()), tuple(map(len, box)))
