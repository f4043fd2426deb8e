"""Tells how a checkpoint is quantized, even if it is shown as stored."""

from __future__ import annotations

from collections.abc import Container

from ckptool.assembly.catalog import Catalog
from ckptool.assembly.quantized.step import dequantize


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
