"""Decides whether a checkpoint is one that `from_pretrained` would load, and gives its misfits their commands."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from ckptool.assembly.catalog import Catalog
from ckptool.assembly.quantized.step import as_values
from ckptool.assembly.side_files import read_side_file
from ckptool.conventions import ADAPTER_CONFIG_NAME, CONFIG_NAME
from ckptool.discovery.source import Source
from ckptool.errors import CkptoolError, short_path
from ckptool.jobs.command_lines import format_command
from ckptool.jobs.fit.misfit import Config, Misfit, Shapes
from ckptool.patterns import compile_lazily
from ckptool.reader.checkpoint import Checkpoint
from ckptool.tensors.dtypes import CODE_DTYPES

_SAFETENSORS_NAMES = ("model.safetensors", "model.safetensors.index.json")
_TORCH_NAMES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
_VARIANT = compile_lazily(r"\.(fp16|bf16|fp32)")
_SHARD_NUMBERS = compile_lazily(r"-\d+-of-(\d+)")


def find_misfits(shapes: Shapes, config: Mapping[str, Any]) -> list[Misfit]:
    """Return how a whole model's tensors are not what its `config.json` promises. Extra tensors are no misfit."""
    settings = Config(config)
    if not settings.is_for_transformers:
        return []
    from ckptool.jobs.fit.rules import apply_rules  # A plain file is spared compiling their patterns.

    return apply_rules(shapes, settings)


def list_misfits(checkpoint: Checkpoint) -> list[Misfit]:
    """Return the misfits of a model that transformers would load with the `config.json` beside it, and else none."""
    if not _is_loaded_by_transformers(checkpoint):
        return []
    config = read_side_file(checkpoint.catalog(), CONFIG_NAME, tolerated=(CkptoolError,)).content
    if not config:
        return []
    catalog = as_values(checkpoint.catalog())
    if _is_adapter(catalog):
        return []
    misfits = find_misfits(list_shapes(catalog), config | catalog.config_changes)
    for misfit in misfits:
        if misfit.kind == "peft" and not misfit.renames and _can_merge(catalog):
            misfit.hint = "An export to a folder merges it."
            misfit.command = _format_export(checkpoint.source)
        elif misfit.kind == "placeholder" and (save := _find_zero_save(checkpoint)):
            misfit.hint = "The values are in DeepSpeed's own files."
            misfit.command = _format_export(replace(checkpoint.source, name=short_path(save)))
        elif all(other.renames for other in misfits):
            misfit.command = _format_export(checkpoint.source)
    return misfits


def list_shapes(catalog: Catalog) -> Shapes:
    """Return the shape of the values of each of the model's tensors, or None where the stored one may not be that."""
    catalog = as_values(catalog)
    shapes: Shapes = {
        name: None if entry.error or entry.dtype in CODE_DTYPES else entry.shape
        for name, entry in catalog.entries.items()
        if catalog.role_of(name) in ("weight", "buffer")
    }
    return {**dict.fromkeys(catalog.lost), **shapes}


def _format_export(source: Source) -> str:
    """Return the export to a folder, which itself does whatever makes the model fit."""
    return format_command("export", replace(source, dequantize=None), ["mended/"])


def _can_merge(catalog: Catalog) -> bool:
    has_lora = any(".lora_A." in name for name in catalog.entries)
    return has_lora and read_side_file(catalog, ADAPTER_CONFIG_NAME, tolerated=(CkptoolError,)).exists


def _find_zero_save(checkpoint: Checkpoint) -> str | None:
    """Return the one folder of ZeRO's files that a Trainer has saved beside the model, if there is one."""
    store = checkpoint.store
    folder = store.parent(checkpoint.source.shards[0])
    names = [name for name in store.list_folder(folder) if name.startswith("global_step")] if store.is_local else []
    return posixpath.join(folder, names[0]) if len(names) == 1 else None


def _is_loaded_by_transformers(checkpoint: Checkpoint) -> bool:
    """Return whether the files are named as `from_pretrained` wants, are all the shards, and hide no tensor's name."""
    source = checkpoint.source
    if source.format not in ("safetensors", "torch") or source.has_ranks or source.parts:
        return False
    path = (source.indexes or source.shards)[0]
    numbers = _SHARD_NUMBERS.search(os.path.basename(path))
    if not source.indexes and len(source.shards) != (int(numbers[1]) if numbers else 1):
        return False
    name = _VARIANT.sub("", _SHARD_NUMBERS.sub("", os.path.basename(path)))
    if name not in (*_SAFETENSORS_NAMES, *_TORCH_NAMES) or len(source.indexes) > 1 or checkpoint.listing_error:
        return False
    store = checkpoint.store
    return name in _SAFETENSORS_NAMES or not store.find_existing(store.parent(path), _SAFETENSORS_NAMES)


def _is_adapter(catalog: Catalog) -> bool:
    """Return whether it holds a LoRA without the weights that it adapts."""
    modules = [name.partition(".lora_")[0] for name in catalog.entries if ".lora_" in name]
    weights = (f"{module}.{ending}" for module in modules for ending in ("weight", "base_layer.weight"))
    return bool(modules) and catalog.entries.keys().isdisjoint(weights)
