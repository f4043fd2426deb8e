"""Finds TensorFlow checkpoints by their prefix, their SavedModel folder or the `checkpoint` state file."""

import os
import posixpath
import re
from contextlib import suppress
from typing import Any

from ckptool import limits
from ckptool.conventions import STEP_KEYS
from ckptool.errors import CorruptError, MissingError, NotFoundError, redact
from ckptool.formats.shards import ShardName, any_set_pattern, glob_shards
from ckptool.storage import pathnames
from ckptool.storage.documents import detect_encoding
from ckptool.storage.files import File
from ckptool.storage.os_errors import translate_parser_errors
from ckptool.storage.store import Store
from ckptool.tables.table import Entry

_SAVED_MODEL_GRAPHS = ("saved_model.pb", "saved_model.pbtxt")
_VARIABLE_SUFFIX = "/.ATTRIBUTES/VARIABLE_VALUE"
_STEP_NAMES = (*STEP_KEYS, "optimizer/iter", "optimizer/_iterations")


def prefix_of(index: str) -> str:
    """Return the prefix by which TensorFlow names the V2 checkpoint that has this index."""
    return index.removesuffix(".index")


def find_index(store: Store, path: str) -> str | None:
    """Return the V2 index that belongs to a prefix, a data file or a SavedModel, or None if `path` is none of these."""
    shard = ShardName.parse(path)
    if shard and shard.prefix.endswith(".data-") and not shard.suffix:
        index = f"{shard.prefix.removesuffix('.data-')}.index"
        if store.exists(path) and not store.exists(index):
            hint = "A data file has no names or shapes of its own, and cannot be read without it."
            raise MissingError("the index of this checkpoint is missing", path=index, hint=hint)
        return index if store.exists(index) else None
    # The root of a server is no prefix: with a suffix, it would name another host.
    is_root = not store.is_local and store.parent(path) == store.real_path(path)
    if not is_root and not store.is_file(path) and store.is_file(f"{path}.index"):
        return f"{path}.index"
    folder = os.path.dirname(path) if os.path.basename(path) in _SAVED_MODEL_GRAPHS else path
    if any(store.is_file(posixpath.join(folder, name)) for name in _SAVED_MODEL_GRAPHS):
        index = posixpath.join(folder, "variables", "variables.index")
        if not store.exists(index):
            hint = "Constants frozen into the graph are not a checkpoint."
            raise NotFoundError("this SavedModel has no variables/variables.index", path=path, hint=hint)
        return index
    return None


def follow_pointer(store: Store, path: str) -> str | None:
    """Return the checkpoint that a `.meta` graph belongs to or a state file calls current, if `path` is either."""
    if path.endswith(".meta") and store.is_file(path):
        prefix = path.removesuffix(".meta")
        return prefix if _checkpoint_exists(store, prefix) else None
    if os.path.basename(path) != "checkpoint" or not store.is_file(path):
        return None
    current = _read_current_name(File(store, path))
    if current is None:
        return None
    # The search begins beside the state file, since in a copied folder the path as written may hold other weights.
    folder = os.path.dirname(path)
    for name in (re.split(r"[/\\]", current)[-1], current):
        if not store.may_follow(name):
            continue  # No file may send us to a host, and a remote file may not send us out of its folder.
        target = pathnames.follow(folder, name) if store.is_local else posixpath.join(folder, name)
        if name and _checkpoint_exists(store, target):
            return target
    hint = "Restore that checkpoint, or name another."
    raise MissingError(f'it names "{redact(current)}", which is missing', path=path, hint=hint)


def _checkpoint_exists(store: Store, prefix: str) -> bool:
    if store.is_file(prefix) or store.is_file(f"{prefix}.index"):
        return True
    pattern = prefix if "?" in os.path.basename(prefix) else any_set_pattern(prefix)
    return bool(glob_shards(store, pattern))


def _read_current_name(file: File) -> str | None:
    """Return the checkpoint that a state file calls current.

    Return None if the file is no state file, since Orbax and Flax use the same name.
    """
    head = file.read(0, min(file.size, 4096))
    encoding = detect_encoding(head)  # Editors on Windows save this file in UTF-16, or with a byte-order mark.
    if file.size > limits.MAX_DOCUMENT_BYTES or "model_checkpoint_path" not in head.decode(encoding, "replace"):
        return None
    from google.protobuf import text_format

    from ckptool.formats.tensorflow.messages import MESSAGES

    with translate_parser_errors(file.path, "state file", text_format.ParseError):
        text = file.read(0, file.size).decode(encoding)
        state = text_format.Merge(text, MESSAGES["State"](), allow_unknown_field=True)
    return os.fsdecode(state.model_checkpoint_path) or None


def read_step(entries: dict[str, Entry]) -> dict[str, Any]:
    """Return the training step as metadata. TensorFlow keeps it in a scalar tensor, under one of a few usual names."""
    for name in _STEP_NAMES:
        entry = entries.get(name) or entries.get(name + _VARIABLE_SUFFIX)
        if entry and entry.dtype in ("int32", "int64") and not entry.shape and entry.pieces:
            with suppress(CorruptError, MissingError):
                return {"step": entry.pieces[0].read(()).item()}
    return {}
