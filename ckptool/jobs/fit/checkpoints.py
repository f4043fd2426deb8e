"""Decides whether a checkpoint is one that `from_pretrained` would load, and gives its misfits their commands."""

from __future__ import annotations

import os
import posixpath
import re

from msgspec.structs import replace

from ckptool.assembly.catalog import Catalog
from ckptool.assembly.quantized.step import as_values
from ckptool.assembly.side_files import read_side_file
from ckptool.conventions import ADAPTER_CONFIG_NAME, CONFIG_NAME
from ckptool.discovery.source import Source
from ckptool.errors import CkptoolError, short_path
from ckptool.jobs.command_lines import format_command
from ckptool.jobs.fit.misfit import Misfit, Shapes
from ckptool.jobs.fit.rules import find_misfits
from ckptool.reader.checkpoint import Checkpoint
from ckptool.tensors.dtypes import CODE_DTYPES

_LOADED_NAME = re.compile(r"(model|pytorch_model)(\.\w+)?(-\d+-of-(?P<total>\d+))?(\.\w+)?\.(safetensors|bin)")
"""The files that `from_pretrained` looks for, with a variant such as `fp16` or without."""


def list_misfits(checkpoint: Checkpoint) -> list[Misfit]:
    """Return the misfits of a model that transformers would load with the `config.json` beside it, and else none."""
    if not _is_loaded_by_transformers(checkpoint):
        return []
    catalog = checkpoint.catalog()
    config = read_side_file(catalog, CONFIG_NAME, tolerated=(CkptoolError,)).content
    if not config:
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
    return format_command("export", source, ["mended/"])


def _can_merge(catalog: Catalog) -> bool:
    has_lora = any(".lora_A." in name for name in catalog.entries)
    return has_lora and read_side_file(catalog, ADAPTER_CONFIG_NAME, tolerated=(CkptoolError,)).exists


def _find_zero_save(checkpoint: Checkpoint) -> str | None:
    """Return the one folder of ZeRO's files that a Trainer has saved beside the model, if there is one."""
    store = checkpoint.store
    folder = store.parent(checkpoint.source.shards[0])
    names = [name for name in store.list_names(folder) if name.startswith("global_step")] if store.is_local else []
    return posixpath.join(folder, names[0]) if len(names) == 1 else None


def _is_loaded_by_transformers(checkpoint: Checkpoint) -> bool:
    """Return False too for only some of a model's shards, and where damage hides names."""
    source = checkpoint.source
    if source.format not in ("safetensors", "torch") or source.has_ranks or source.parts or checkpoint.listing_error:
        return False
    if source.indexes:
        return len(source.indexes) == 1 and os.path.basename(source.indexes[0]).startswith(("model.", "pytorch_model."))
    match = _LOADED_NAME.fullmatch(os.path.basename(source.shards[0]))
    return match is not None and len(source.shards) == int(match["total"] or 1)
