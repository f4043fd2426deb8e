"""Names zarr's files, and recognises its folders."""

import os
import posixpath
import re
from collections.abc import Container

from ckptool.storage.files import File
from ckptool.storage.store import Store

SUFFIX = ".zarr"
VERSION3_METADATA = "zarr.json"
"""The one file that describes an array or a group in zarr 3."""
VERSION2_ATTRIBUTES = ".zattrs"
VERSION2_CONSOLIDATED = ".zmetadata"
ARRAY_METADATA = {".zarray": "zarr", VERSION3_METADATA: "zarr3"}
"""tensorstore's driver for each name of a file that describes an array."""
NODE_METADATA = (*ARRAY_METADATA, ".zgroup", VERSION2_CONSOLIDATED)
"""The files that make a folder an array or a group."""


def find_folder(store: Store, path: str) -> str | None:
    """Return the group or array that `path` is, or whose metadata it is. Otherwise return None."""
    parent, name = os.path.split(path)
    if name in NODE_METADATA and store.is_file(path):
        return parent or "."
    if not store.is_folder(path):
        return None
    names = set(store.list_folder(path))
    return path if not names.isdisjoint(NODE_METADATA) or is_megatron_save(store, path, names) else None


def is_megatron_save(store: Store, folder: str, names: Container[str]) -> bool:
    """Return whether a folder that holds `names` is a save of Megatron's: an array for each tensor, and no group."""
    if "metadata.json" not in names or "common.pt" not in names:
        return False
    file = File(store, posixpath.join(folder, "metadata.json"))
    return re.search(rb'"sharded_backend"\s*:\s*"zarr"', file.read(0, min(file.size, 4096))) is not None
