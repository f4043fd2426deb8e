"""The step of assembly that shows quantized weights as their values. A plain model passes through untouched."""

from __future__ import annotations

from ckptool.assembly.catalog import Catalog
from ckptool.assembly.quantized.code_dtypes import CODE_DTYPES

_TELLING_WORDS = ("weight_scale", "_scale_inv", "proj_scale", "weight.quant_", "comfy_quant", "SCB", "nbits", "bitmask")
"""One of these is in the name of a part of each quantized weight whose codes are no matrix of `CODE_DTYPES`."""


def dequantize(catalog: Catalog) -> Catalog:
    """Return the catalog with one tensor for each quantized weight, and without the scales of activations."""
    if not may_be_quantized(catalog):
        return catalog
    if catalog.parts:  # Each part of a pipeline has settings of its own.
        from ckptool.assembly.parts import join_parts

        return join_parts(catalog.path, {name: dequantize(part) for name, part in catalog.parts.items()})
    from ckptool.assembly.quantized.decoding import decode_model

    return decode_model(catalog)


def may_be_quantized(catalog: Catalog) -> bool:
    """Return False if the names and dtypes rule out quantized weights. This reads nothing."""
    if not catalog.tables:
        return False
    if catalog.lost:
        return True
    entries = catalog.entries
    codes = [name for name, entry in entries.items() if entry.dtype in CODE_DTYPES and len(entry.shape) > 1]
    if any(catalog.role_of(name) == "weight" for name in codes):
        return True
    other_names = "\n".join([name for name in entries if not name.endswith(".weight")])
    words = (".scale",) if catalog.tables[0].format == "gguf" else _TELLING_WORDS
    return any(word in other_names for word in words)
