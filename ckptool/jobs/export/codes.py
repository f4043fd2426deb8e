"""Decides whether an export writes quantized weights as values, or copies their stored codes.

Codes mean nothing without their settings. So unless the user asks for them, they go only into a folder, which gets the
settings too, and only whole and under their own names.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence

from msgspec.structs import replace

from ckptool.assembly.catalog import Catalog
from ckptool.assembly.quantized.config import read_config
from ckptool.assembly.quantized.detection import as_values, find_quantized_tensors
from ckptool.errors import NotFoundError, UsageError
from ckptool.jobs.export import old_plans
from ckptool.jobs.export.plan import PlannedTensor, plan_tensors
from ckptool.jobs.export.request import Request
from ckptool.jobs.export.wrappers import drop_torch_wrappers
from ckptool.reader.checkpoint import Checkpoint


def may_copy_codes(request: Request) -> bool:
    """Return whether the arguments leave a chance for that. If so, the checkpoint is first opened as it is stored."""
    changes_values = request.dtype or request.transpose or request.selectors.index or request.target.options.adapter
    return request.destination.is_folder and not changes_values and not request.renames.rules


def plan_codes_or_values(checkpoint: Checkpoint, request: Request) -> tuple[Checkpoint, list[PlannedTensor]]:
    """Return the checkpoint as it is written, which is opened anew if its codes will not do, and the plan for it."""
    if checkpoint.source.shows_values:
        return checkpoint, plan_tensors(checkpoint, request)
    values = as_values(checkpoint.catalog())
    if not values.quantization:
        return checkpoint, plan_tensors(checkpoint, request)
    if request.keeps_old_plan:
        plan = plan_tensors(checkpoint, request)
        casts = [tensor.selected.tensor for tensor in plan if tensor.cast_to]
        old_plans.require_uncast_codes(values, [tensor.name for tensor in casts if tensor.dtype != request.dtype])
        return checkpoint, plan
    if request.dequantize is False:
        return checkpoint, _plan_demanded_codes(checkpoint, values, request)
    if codes := _plan_codes_if_they_fit(checkpoint, values, request):
        return checkpoint, codes
    source = replace(checkpoint.source, dequantize=True)
    dequantized = request.target.open_source(request.target.new_store(), source)
    return dequantized, plan_tensors(dequantized, request)


def _plan_demanded_codes(stored: Checkpoint, values: Catalog, request: Request) -> list[PlannedTensor]:
    if request.dtype:
        cause = "`dtype=` would cast its codes and scales as if they were weights"
        raise UsageError(cause, path=stored.path, hint="Leave out `dequantize=False`, or `dtype=`.")
    plan = plan_tensors(stored, request)
    if request.destination.is_folder and (misfit := _explain_misfit(values, plan, request)):
        hint = "Leave out `dequantize=False` to write values, or write the codes to a file."
        raise UsageError(f"the folder's codes and settings would not fit: {misfit}", path=stored.path, hint=hint)
    return plan


def _plan_codes_if_they_fit(stored: Checkpoint, values: Catalog, request: Request) -> list[PlannedTensor] | None:
    try:
        plan = plan_tensors(stored, request)
    except (NotFoundError, UsageError):  # The selection may name weights that are stored under other names.
        return None
    fits = not _explain_misfit(values, plan, request) and _takes_the_selected_weights(values, plan, request)
    return plan if fits else None


def _explain_misfit(catalog: Catalog, plan: Sequence[PlannedTensor], request: Request) -> str | None:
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
    if not request.keeps_metadata and (method == "torchao" or any("quantization" in key for key in keys)):
        return "the settings of its codes are in its metadata"
    if not _has_settings_beside(catalog, taken_weights):
        return "no config.json beside the weights says how they are quantized"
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


def _has_settings_beside(catalog: Catalog, weights: Collection[str]) -> bool:
    """Return whether the folder gets side files with the settings of these weights, which loaders need."""
    if catalog.parts:
        parts = {weight.partition(".")[0] for weight in weights}
        return all(read_config(catalog.parts[part]).settings for part in parts)
    is_one_model = catalog.is_joined or len({os.path.dirname(shard.file.path) for shard in catalog.shards}) == 1
    return is_one_model and bool(read_config(catalog).settings)


def _takes_the_selected_weights(catalog: Catalog, plan: Sequence[PlannedTensor], request: Request) -> bool:
    """Return whether the plan has codes, and those of just the weights that the selection means by their own names.

    It need not: `*.weight` matches none of GPTQ's stored names.
    """
    weight_of_name = _find_weights(catalog)
    taken = {weight_of_name.get(tensor.selected.tensor.name) for tensor in plan} - {None}
    prefix = drop_torch_wrappers(plan[0].selected.tensor.name).removesuffix(plan[0].name) if request.model else ""
    weights = {}
    for weight in set(weight_of_name.values()):
        name = drop_torch_wrappers(weight) if request.model else weight
        if name.startswith(prefix):
            weights[name.removeprefix(prefix)] = weight
    return bool(taken) and taken == {weights[name] for name in request.selectors.would_match(catalog, weights)}


def _find_weights(catalog: Catalog) -> dict[str, str]:
    """Return the quantized weight to which each stored tensor belongs, be it a scale of the layer's activations."""
    weight_of_name = find_quantized_tensors(catalog)
    for name in catalog.stored_parts:
        if (weight := f"{name.rpartition('.')[0]}.weight") in weight_of_name:
            weight_of_name.setdefault(name, weight)
    return weight_of_name
