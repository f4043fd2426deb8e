"""Decodes the weights whose file itself says which codes, scales and zero points make them, as ONNX and TFLite do."""

from __future__ import annotations

from msgspec.structs import replace

from ckptool.assembly.catalog import Catalog
from ckptool.assembly.derived import Operand
from ckptool.assembly.quantized.codes import count_blocks, scale_blocks
from ckptool.assembly.views import reshape
from ckptool.errors import CorruptError
from ckptool.tables.table import Entry, ScaledCodes


def decode_declared(catalog: Catalog) -> Catalog:
    """Return the catalog with the values of each weight that its tables declare, in the place of its stored parts."""
    declared = {name: weight for table in catalog.tables for name, weight in table.scaled_codes.items()}
    used: dict[str, str | None] = {name: None for table in catalog.tables for name in table.activation_scales}
    used |= {stored: name for name, weight in declared.items() for stored in weight.stored_names}
    entries = {name: entry for name, entry in catalog.entries.items() if name not in used}
    entries |= {name: _decode(name, weight, catalog.path) for name, weight in declared.items()}
    return replace(
        catalog,
        entries=entries,
        boxes={name: index for name, index in catalog.boxes.items() if name not in used},
        quantization=catalog.tables[0].format,
        stored_parts=used,
    )


def _decode(name: str, weight: ScaledCodes, path: str) -> Entry:
    parts = [part for part in (weight.codes, weight.scales, weight.zero_points) if part]
    nbytes = sum(part.nbytes or 0 for part in parts)
    listed = Entry(f"scaled_{weight.codes.dtype}", weight.codes.shape, (), nbytes, "float32", role=weight.codes.role)
    if error := next((part.error for part in parts if part.error), None):
        return replace(listed, error=error)
    try:
        values = _scale(name, weight)
    except CorruptError as misfit:
        return replace(listed, error=CorruptError(misfit.cause, path=path))
    return replace(listed, shape=values.shape, pieces=values.entry.pieces)


def _scale(name: str, weight: ScaledCodes) -> Operand:
    codes = Operand(name, weight.codes)
    if 0 in codes.shape:
        return Operand(name, Entry("float32", codes.shape, ()))
    rows = reshape(codes, codes.shape or (1,))
    block = weight.block or rows.shape
    grid = count_blocks(rows.shape, block)
    scales = reshape(Operand(f"scale of {name}", weight.scales), grid)
    zero_points = weight.zero_points and reshape(Operand(f"zero point of {name}", weight.zero_points), grid)
    return reshape(scale_blocks(rows, scales, block, zero_points=zero_points), codes.shape)
