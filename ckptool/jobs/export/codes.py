"""Tells whether an export may copy the stored codes of quantized weights, which mean nothing without their settings."""

from __future__ import annotations

from collections.abc import Sequence

from ckptool.assembly.catalog import Catalog
from ckptool.assembly.quantized.detection import find_quantized_tensors
from ckptool.jobs.export.plan import PlannedTensor, TensorOptions
from ckptool.jobs.export.wrappers import drop_torch_wrappers


def explain_misfit(catalog: Catalog, plan: Sequence[PlannedTensor], *, keeps_metadata: bool) -> str | None:
    """Return why the planned codes would no longer fit their settings, or None if they would.

    `catalog` shows the checkpoint as values, and `plan` is of the stored tensors.
    """
    weight_of_name = _find_weights(catalog)
    taken = {tensor.selected.tensor.name for tensor in plan}
    taken_weights = {weight_of_name[name] for name in taken if name in weight_of_name}
    if not taken_weights:
        return None
    method = catalog.quantization
    tables = [table for table in catalog.tables if table.format == "safetensors"]
    if method in ("gguf", "onnx") or (method == "torchao" and not tables):
        return "the settings of its codes are part of its file"
    keys = [key for table in tables for key in table.read_metadata()]
    if not keeps_metadata and (method == "torchao" or any("quantization" in key for key in keys)):
        return "the settings of its codes are in its metadata"
    for name, weight in weight_of_name.items():
        if weight in taken_weights and name not in taken and name in catalog.stored_parts:
            return f'"{weight}" would lack "{name}"'
    for tensor in plan:
        source = tensor.selected.tensor
        if source.name in weight_of_name and (tensor.readable is not source or tensor.selected.index is not None):
            return f'"{source.name}" would be sliced or transposed'
        if tensor.is_renamed:  # Settings name layers, the ones that are not quantized too.
            return f'"{source.name}" would be renamed'
    return None


def takes_the_selected_weights(catalog: Catalog, plan: Sequence[PlannedTensor], options: TensorOptions) -> bool:
    """Return whether the plan has codes, and those of just the weights that the selection means by their own names.

    It need not: `*.weight` matches none of GPTQ's stored names.
    """
    weight_of_name = _find_weights(catalog)
    taken = {weight_of_name.get(tensor.selected.tensor.name) for tensor in plan} - {None}
    prefix = drop_torch_wrappers(plan[0].selected.tensor.name).removesuffix(plan[0].name) if options.model else ""
    weights = {}
    for weight in set(weight_of_name.values()):
        name = drop_torch_wrappers(weight) if options.model else weight
        if name.startswith(prefix):
            weights[name.removeprefix(prefix)] = weight
    return bool(taken) and taken == {weights[name] for name in options.selectors.would_match(catalog, weights)}


def _find_weights(catalog: Catalog) -> dict[str, str]:
    """Return the quantized weight to which each stored tensor belongs, be it a scale of the layer's activations."""
    weight_of_name = find_quantized_tensors(catalog)
    for name in catalog.stored_parts:
        if (weight := f"{name.rpartition('.')[0]}.weight") in weight_of_name:
            weight_of_name.setdefault(name, weight)
    return weight_of_name
