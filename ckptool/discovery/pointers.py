"""Reads the files by which a trainer or a cache says which save of a folder is the current one."""

import os
import posixpath
import re
from collections.abc import Collection
from typing import NamedTuple

from ckptool.discovery.finder import SourceFinder
from ckptool.discovery.source import Source
from ckptool.errors import CorruptError, MissingError, redact
from ckptool.formats import registry
from ckptool.formats.shards import glob_shards
from ckptool.storage.documents import detect_encoding
from ckptool.storage.files import File
from ckptool.storage.store import Store

_MEGATRON_TRACKER = "latest_checkpointed_iteration.txt"
_MAX_POINTER_BYTES = 256


class Pointer(NamedTuple):
    """A file that names the current entry of a folder."""

    path: str
    label: str
    """What a note calls the file."""
    target_name: str
    """A name that is only ever compared with the folder's listing, and so cannot lead outside."""

    def broken_error(self, *, is_there: bool) -> MissingError:
        """Return the error for a target that is gone, or that holds no model."""
        fault = "holds no finished model" if is_there else "is missing"
        cause = f'it names "{redact(self.target_name)}", which {fault}'
        return MissingError(cause, path=self.path, hint="Restore that save, or name another.")


def read_pointer(store: Store, folder: str, names: Collection[str]) -> Pointer | None:
    """Return DeepSpeed's `latest`, Megatron's tracker or the hub's `refs/main`, if `folder` has one."""
    parent, folder_name = os.path.split(folder.rstrip("/"))
    if "latest" in names:
        path, label = posixpath.join(folder, "latest"), "the file latest"
        if not store.exists(path):  # It is a link to a step that is gone.
            return Pointer(path, "the link latest", os.path.basename(store.real_path(path)))
    elif _MEGATRON_TRACKER in names:
        path, label = posixpath.join(folder, _MEGATRON_TRACKER), _MEGATRON_TRACKER
    elif folder_name == "snapshots":
        path, label = posixpath.join(parent, "refs", "main"), "refs/main"
    else:
        return None
    text = read_short_text(store, path)
    if label == _MEGATRON_TRACKER and text.isdecimal():
        verl_name = f"global_step_{int(text)}"
        is_verl = any(name.startswith("global_step_") for name in names)
        text = verl_name if is_verl else f"iter_{int(text):07}"
    return Pointer(path, label, text) if text else None


def read_short_text(store: Store, path: str) -> str:
    """Return the one line of a small text file, or nothing if `path` is anything else."""
    if not store.is_file(path):
        return ""
    file = File(store, path)
    if file.size > _MAX_POINTER_BYTES:
        return ""
    data = file.read(0, file.size)
    text = data.decode(detect_encoding(data), "replace").strip()
    return text if text.isprintable() else ""


def follow_state_file(finder: SourceFinder, path: str) -> Source | None:
    """Return the checkpoint that `path` names, if it is a format's own pointer, such as TensorFlow's `checkpoint`."""
    store = finder.store
    for format in registry.iter_formats():
        if format.resolve_pointer and (target := format.resolve_pointer(store, path)):
            if re.search(r"[*?]", target) and not store.exists(target):
                target = next(iter(glob_shards(store, target)), target)
            if store.is_remote:
                finder.forget_listings()  # Where a server lists no folders, the target has only now been seen.
            source = finder.find_containing(target) if store.is_file(target) else finder.find_by_prefix(target)
            if source is None:
                raise CorruptError(f'it names "{os.path.basename(target)}", which is no checkpoint', path=path)
            return source
    return None
