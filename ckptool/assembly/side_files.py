"""Reads the JSON files that libraries save beside the weights, such as `config.json`."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterator
from itertools import chain
from typing import Any, TypeAlias

from msgspec import Struct

from ckptool.assembly.catalog import Catalog
from ckptool.conventions import CONFIG_NAME, CONFIG_OF_STEM, SIDE_FILE_NAMES, TRAINER_STATE_NAME
from ckptool.discovery.rank_names import parse_zero_name
from ckptool.errors import CkptoolError, raise_if_system_failed
from ckptool.patterns import compile_lazily
from ckptool.storage import urls
from ckptool.storage.documents import read_settings
from ckptool.storage.files import File

_ErrorTypes: TypeAlias = tuple[type[CkptoolError], ...]

_FSDP_FOLDER = compile_lazily(r"pytorch_model_fsdp_\d+")
_COMPARED_BYTES = 64


class SideFile(Struct):
    """The content of a JSON file beside a checkpoint."""

    path: str
    files: list[File] = []
    """The file, even if absent, for the `side_files` of a catalog that depends on it. Empty if none can appear."""
    content: dict[str, Any] = {}
    """Empty if the file is absent, or has an error."""
    error: CkptoolError | None = None

    @classmethod
    def read(cls, file: File, *, tolerated: _ErrorTypes = ()) -> SideFile:
        """Read a file that may be absent. An error of a `tolerated` type is kept, unless the system has failed."""
        try:
            return cls(file.path, [file], read_settings(file) if file.is_regular else {})
        except tolerated as error:
            raise_if_system_failed(error)
            return cls(file.path, [file], error=error)

    @property
    def exists(self) -> bool:
        return any(file.is_regular for file in self.files)


def read_side_file(catalog: Catalog, name: str, *, tolerated: _ErrorTypes = ()) -> SideFile:
    """Return the file called `name` beside the checkpoint's first shard, or where the writer of its ranks puts it."""
    store = catalog.shards[0].file.store
    try:
        files = [File(store, posixpath.join(folder, name)) for folder in list_side_folders(catalog)]
    except tolerated as error:
        raise_if_system_failed(error)
        return SideFile(name, error=error)
    if not files:
        return SideFile(name)
    return SideFile.read(next((file for file in files if file.is_regular), files[0]), tolerated=tolerated)


def iter_local_side_files(catalog: Catalog) -> Iterator[File]:
    """Yield the side files on the local disk that a checkpoint and its parts may be read with."""
    if catalog.shards and (store := catalog.shards[0].file.store).is_local:
        for folder in list_side_folders(catalog):
            for name in chain([TRAINER_STATE_NAME], CONFIG_OF_STEM.values(), *SIDE_FILE_NAMES.values()):
                if store.is_file(path := posixpath.join(folder, name)):
                    yield File(store, path)
    for part in catalog.parts.values():
        yield from iter_local_side_files(part)


def list_side_folders(catalog: Catalog) -> list[str]:
    """Return the folders in which the checkpoint's side files may lie, the nearest first."""
    first = catalog.shards[0].file
    folder = first.store.parent(first.path)
    if _is_picked_by_query(first):
        return []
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


def _is_picked_by_query(weights: File) -> bool:
    """Return whether a URL's query decides what the server gives, so that nothing lies beside the file."""
    if not urls.is_url(weights.path):
        return False
    if "=" in urls.split(weights.path)[0]:  # As in `https://versionId=7@host/model.pt`. No other file has that version.
        return True
    if "?" not in urls.with_secrets(weights.path):
        return False
    # Other queries may be mere signatures. One that picks the file gets the weights under any name.
    config = File(weights.store, posixpath.join(weights.store.parent(weights.path), CONFIG_NAME))
    head_bytes = min(weights.size, _COMPARED_BYTES)
    return (
        config.is_regular and config.size == weights.size and config.read(0, head_bytes) == weights.read(0, head_bytes)
    )
