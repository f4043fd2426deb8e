"""Recognises Orbax's folders.

A tree folder holds one pytree. A step folder is a tree folder, or has a folder for each item that was saved.
"""

import os
import posixpath
from contextlib import suppress

from ckptool.errors import CorruptError
from ckptool.formats.detection import UnfinishedError
from ckptool.formats.zarr.folders import ARRAY_METADATA
from ckptool.patterns import compile_lazily
from ckptool.storage.documents import read_json
from ckptool.storage.files import File
from ckptool.storage.store import Store

TREE_METADATA = "_METADATA"
STEP_METADATA = "_CHECKPOINT_METADATA"
MANIFEST = "manifest.ocdbt"
AGGREGATE = "checkpoint"
"""The file in which older checkpoints hold the whole tree as msgpack."""
_TEMPORARY = ".orbax-checkpoint-tmp"
PLACEHOLDER = "PLACEHOLDER://"
"""In the msgpack tree, a string that starts so stands for an array that is stored in zarr."""

_MAX_SEARCHED_BYTES = 1024 * 1024
_COMMIT_MARKER = "commit_success.txt"
_HOST_FOLDER = compile_lazily(r"ocdbt\.process_\w+")


def _has_file(store: Store, folder: str, name: str) -> bool:
    return store.is_file(posixpath.join(folder, name))


def is_tree(store: Store, folder: str) -> bool:
    """Return whether `folder` holds one pytree."""
    if _has_file(store, folder, MANIFEST):
        return True
    if _has_file(store, folder, TREE_METADATA):
        # Parquet datasets have a `_metadata`, which is the same name on some file systems.
        file = File(store, posixpath.join(folder, TREE_METADATA))
        if file.read(0, min(file.size, 4)) != b"PAR1":
            return True
    if not any(_has_file(store, folder, name) for name in (AGGREGATE, STEP_METADATA, "_sharding")):
        return False
    if not store.can_list(folder):  # The arrays cannot be seen, but an old tree has placeholders for them.
        file = File(store, posixpath.join(folder, AGGREGATE))
        return file.exists and PLACEHOLDER.encode() in file.read(0, min(file.size, _MAX_SEARCHED_BYTES))
    for subfolder in store.list_folder(folder):
        if any(_has_file(store, posixpath.join(folder, subfolder), name) for name in ARRAY_METADATA):
            return True
    return False


def find_folder(store: Store, path: str) -> str | None:
    """Return the tree or step folder that `path` is, or whose metadata or manifest it is. Otherwise return None."""
    parent, name = os.path.split(path.rstrip("/") or path)
    if name in (TREE_METADATA, STEP_METADATA, MANIFEST, AGGREGATE) and store.is_file(path):
        parent = parent or "."
        if name == AGGREGATE and not is_tree(store, parent):  # TensorFlow and Flax use this name too.
            return None
        return find_folder(store, parent)
    if not store.is_folder(path):
        return None
    if _HOST_FOLDER.fullmatch(os.path.basename(store.real_path(path))):
        return _find_tree_of_host(store, path)
    if is_tree(store, path) or _has_file(store, path, STEP_METADATA):
        require_finished(store, path)
        return path
    if any(_HOST_FOLDER.fullmatch(child) for child in store.list_folder(path)):
        raise _unmerged_error(path)
    return None


def _find_tree_of_host(store: Store, host_folder: str) -> str:
    """Return the tree folder that holds `host_folder`, in which one host has written its share."""
    folder = store.parent(store.real_path(host_folder))
    if not _has_file(store, folder, MANIFEST):
        raise _unmerged_error(folder)
    require_finished(store, folder)
    return folder


def _unmerged_error(folder: str) -> UnfinishedError:
    cause = f"an unfinished Orbax save, or a partial copy: it has the shares of single hosts, but no {MANIFEST}"
    return UnfinishedError(cause, path=folder)


def require_finished(store: Store, folder: str) -> None:
    """Raise unless the save has been committed, which Orbax does by renaming the step or with a marker file."""
    real = store.real_path(folder)
    possible_steps = [real]
    if not _has_file(store, real, STEP_METADATA):  # It may be one item of a step.
        possible_steps.append(store.parent(real))
    for step in possible_steps:
        if _TEMPORARY in os.path.basename(step):
            cause = f"an unfinished Orbax save ({_TEMPORARY} is in its name)"
            raise UnfinishedError(cause, path=folder, hint="Wait for it to finish, or use an earlier step.")
        if (
            _has_file(store, step, STEP_METADATA)
            and not _has_file(store, step, _COMMIT_MARKER)
            and _lacks_commit_time(store, step)
        ):
            cause = f"an unfinished Orbax save ({STEP_METADATA} has no commit time)"
            hint = f"Use an earlier step. If you know that it is whole, create {_COMMIT_MARKER} beside that file."
            raise UnfinishedError(cause, path=folder, hint=hint)


def _lacks_commit_time(store: Store, step: str) -> bool:
    with suppress(CorruptError):  # The damage is reported when the step is opened.
        metadata = read_json(File(store, posixpath.join(step, STEP_METADATA)))
        return (
            isinstance(metadata, dict)
            and "init_timestamp_nsecs" in metadata
            and not metadata.get("commit_timestamp_nsecs")
        )
    return False
