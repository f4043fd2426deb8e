"""Reads the JSON files that libraries save beside the weights, such as `config.json`."""

import os
import posixpath
import re
from typing import Any

from msgspec import Struct

from ckptool.assembly.catalog import Catalog
from ckptool.discovery.rank_names import parse_zero_name
from ckptool.storage.documents import read_settings
from ckptool.storage.files import File

CONFIG_NAME = "config.json"
ADAPTER_CONFIG_NAME = "adapter_config.json"
LANGUAGE_MODEL_KEYS = ("text_config", "llm_config", "language_config")
"""The config of a multimodal model keeps the settings of its language model under one of these keys."""

_FSDP_FOLDER = re.compile(r"pytorch_model_fsdp_\d+")


class SideFile(Struct):
    """A JSON file beside a checkpoint. A step that depends on it adds `file` to its catalog's `side_files`."""

    file: File
    content: dict[str, Any]
    """This is empty if there is no such file."""


def read_side_file(catalog: Catalog, name: str) -> SideFile:
    """Return the file called `name` beside the checkpoint's first shard, or where the writer of its ranks puts it."""
    store = catalog.shards[0].file.store
    files = [File(store, posixpath.join(folder, name)) for folder in list_side_folders(catalog)]
    file = next((found for found in files if found.is_regular), files[0])
    return SideFile(file, read_settings(file) if file.is_regular else {})


def list_side_folders(catalog: Catalog) -> list[str]:
    """Return the folders in which the checkpoint's side files may lie, the nearest first."""
    first = catalog.shards[0].file
    folder = first.store.parent(first.path)
    if catalog.parts:  # The files beside a part are about that part alone.
        return [first.store.parent(folder)]
    if os.path.basename(folder) == "onnx":  # A repository on the hub keeps the exports of its model there.
        return [folder, first.store.parent(folder)]
    has_folder_per_rank = catalog.is_joined and first.store.parent(catalog.shards[-1].file.path) != folder
    # A Trainer has DeepSpeed and FSDP save into subfolders of their own.
    is_in_subfolder = parse_zero_name(os.path.basename(first.path)) or _FSDP_FOLDER.fullmatch(os.path.basename(folder))
    if has_folder_per_rank or is_in_subfolder:
        return [folder, first.store.parent(folder)]
    if not catalog.is_joined:
        return [folder]
    return [folder, posixpath.join(folder, "huggingface")]  # This is verl's layout.
