"""Reads the files by which a trainer or a cache says which save of a folder is the current one."""

import os
import posixpath
import re
from collections.abc import Collection
from typing import NamedTuple

from ckptool.discovery.file_names import is_auxiliary, is_document, is_unfinished
from ckptool.discovery.finder import SourceFinder
from ckptool.discovery.source import Source
from ckptool.discovery.step_names import read_counts
from ckptool.errors import CorruptError, MissingError, redact
from ckptool.formats import registry
from ckptool.formats.shards import glob_shards
from ckptool.storage.documents import detect_encoding
from ckptool.storage.files import File
from ckptool.storage.store import Store

_POINTER_LABELS = {
    "latest": "the file latest",  # DeepSpeed
    "latest_checkpointed_iteration.txt": "latest_checkpointed_iteration.txt",  # Megatron and verl
    "last_checkpoint": "the file last_checkpoint",  # MMEngine and Detectron2
}
_MAX_POINTER_BYTES = 256


class Pointer(NamedTuple):
    """A file that names the current entry of a folder."""

    path: str
    label: str
    """What a note calls the file."""
    target_name: str
    """A path below the folder, which never leads up."""

    def broken_error(self, *, is_there: bool) -> MissingError:
        """Return the error for a target that is gone, or that holds no model."""
        fault = "holds no finished model" if is_there else "is missing"
        cause = f'it names "{redact(self.target_name)}", which {fault}'
        return MissingError(cause, path=self.path, hint="Restore that save, or name another.")


def read_pointer(store: Store, folder: str, names: Collection[str]) -> Pointer | None:
    """Return the file or the link in `folder` that names its current save, if it has one."""
    parent, folder_name = os.path.split(folder.rstrip("/"))
    if name := next((name for name in _POINTER_LABELS if name in names), None):
        path, label = posixpath.join(folder, name), _POINTER_LABELS[name]
        linked_folder, linked_name = os.path.split(store.real_path(path))
        leads_to_sibling = linked_name != name and linked_folder == store.real_path(folder) and store.is_folder(path)
        if leads_to_sibling or not store.exists(path):
            return Pointer(path, f"the link {name}", linked_name)
    elif folder_name == "snapshots":
        path, label = posixpath.join(parent, "refs", "main"), "refs/main"
    else:
        return None
    text = read_short_text(store, path)
    return Pointer(path, label, _find_target(text, names)) if text else None


def _find_target(text: str, names: Collection[str]) -> str:
    """Return the name that a pointer's text means. It may be a step's number, or a path from before a move."""
    if text.isdecimal() and text not in names:
        steps = [name for name in names if not (is_auxiliary(name) or is_document(name) or is_unfinished(name))]
        steps = [name for name in steps if read_counts(name)[-1:] == (int(text),)]
        # Megatron's `iter_0000200` may have a converted copy beside it, under a longer name.
        return min(steps, key=len, default=text)
    parts = text.replace("\\", "/").rstrip("/").split("/")
    for place in reversed(range(len(parts))):
        if parts[place] in names and not {"", ".", ".."} & set(parts[place:]):
            return "/".join(parts[place:])
    return parts[-1]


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
