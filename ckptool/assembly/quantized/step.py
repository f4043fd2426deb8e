"""The step of assembly that shows quantized weights as their values. A plain model passes through untouched.

The same step tells how a checkpoint is quantized, even one that is shown as stored.
"""

from __future__ import annotations

from collections.abc import Container

from ckptool.assembly.catalog import Catalog, join_parts
from ckptool.tensors.dtypes import CODE_DTYPES

_TELLING_WORDS = ("weight_scale", "_scale_inv", "proj_scale", "weight.quant_", "comfy_quant", "SCB", "nbits", "bitmask")
"""One of these is in the name of a part of each quantized weight whose codes are no matrix of `CODE_DTYPES`."""


def dequantize(catalog: Catalog) -> Catalog:
    """Return the catalog with one tensor for each quantized weight, and without the scales of activations.

    This only describes the weights. Their values are computed when they are read.
    """
    if not may_be_quantized(catalog):
        return catalog
    if catalog.parts:  # Each part of a pipeline has settings of its own.
        return join_parts(catalog.path, {name: dequantize(part) for name, part in catalog.parts.items()})
    if any(table.scaled_codes for table in catalog.tables):
        from ckptool.assembly.quantized.declared import decode_declared

        return decode_declared(catalog)
    from ckptool.assembly.quantized.decoding import decode_model

    return decode_model(catalog)


def may_be_quantized(catalog: Catalog) -> bool:
    """Return False if the names and dtypes rule out quantized weights. This reads nothing."""
    if not catalog.tables:
        return False
    if catalog.lost or any(table.scaled_codes for table in catalog.tables):
        return True
    entries = catalog.entries
    codes = [name for name, entry in entries.items() if entry.dtype in CODE_DTYPES and len(entry.shape) > 1]
    if any(catalog.role_of(name) == "weight" for name in codes):
        return True
    other_names = "\n".join([name for name in entries if not name.endswith(".weight")])
    words = (".scale",) if catalog.tables[0].format == "gguf" else _TELLING_WORDS
    return any(word in other_names for word in words)


def as_values(catalog: Catalog) -> Catalog:
    """Return the catalog with its quantized weights dequantized, unless they are already."""
    return catalog if catalog.quantization else dequantize(catalog)


def name_quantization(catalog: Catalog) -> str | None:
    """Return the method by which some weights are quantized, or None if none is."""
    return as_values(catalog).quantization


def find_quantized_tensors(catalog: Catalog) -> dict[str, str]:
    """Return the weight to which each stored code, scale and zero point belongs, by their names and by its own."""
    weight_of_part = {name: weight for name, weight in as_values(catalog).stored_parts.items() if weight}
    return {weight: weight for weight in weight_of_part.values()} | weight_of_part


def find_codes_of(weight: str, names: Container[str]) -> str | None:
    """Return the one of `names` that would hold the codes of a weight that is not among them."""
    from ckptool.assembly.quantized.groups import CODE_PARTS
    from ckptool.assembly.quantized.scheme import stored_name

    candidates = (stored_name(weight, part) for part in CODE_PARTS)
    return next((name for name in candidates if name in names), None)
